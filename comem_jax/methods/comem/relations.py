"""The networks that know about typed edges: edge anchors (Eq. 10) and triplet scores (Eq. 16)."""

import jax
import numpy as np
from flax import nnx

from comem_jax.common.records import Array
from comem_jax.model.mlp import Mlp, random_weights, zero_weights


class EdgeAnchors(nnx.Module):
    """Predicts the feature of an image that shows an edge, from an anchor of each of its ends."""

    def __init__(self, width: int, hidden: int, rng: np.random.Generator) -> None:
        self.correction = Mlp(2 * width, hidden, width, rng, silent=True)

    def __call__(self, ends: jax.Array) -> jax.Array:
        """Maps the ends' anchors [..., 2, D] to [..., D]. Untrained, it gives their midpoint."""
        return ends.mean(-2) + self.correction(ends.reshape(*ends.shape[:-2], -1))


class RelationMaps(nnx.Module):
    """One matrix per relation, R_r = I + left_r right_r^T."""

    def __init__(self, relations: int, width: int, rank: int, rng: np.random.Generator) -> None:
        self.left = random_weights(rng, relations, width, rank)
        self.right = zero_weights(relations, width, rank)

    def probes(self, heads: Array, relations: Array, tails: Array) -> jax.Array:
        """Returns p such that <g, p> = <R_r g, t_head> + <R_r^T g, t_tail>, the score of Eq. 16.

        `heads`, `tails` and p are [M, E, Q, J], for Q triplets an edge. `relations` is [M, E].
        """
        left, right = self.left[...][relations], self.right[...][relations]
        return heads + tails + (heads @ left) @ right.mT + (tails @ right) @ left.mT
