"""Draws features at the cut, conditioned on a subgraph (Eq. 9)."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from comem_jax.common.records import RULED_OUT, Array
from comem_jax.losses import masked_mean
from comem_jax.model.mlp import Mlp


class Generator(nnx.Module):
    """A Gaussian that starts as the anchors' own, and learns a correction to its mean and spread.

    A task may last 50 steps, too few to learn a distribution from nothing.

    Args:
        span_noise: draw noise from the anchors' covariance, not just its diagonal. Samples then
            stay near the anchors' span, and the image and text halves of a pair move together.
    """

    def __init__(
        self, rank: int, hidden: int, width: int, span_noise: bool, rng: np.random.Generator
    ) -> None:
        self.span_noise = span_noise
        self.shift = Mlp(rank, hidden, width, rng, silent=True)
        self.log_spread = Mlp(rank, hidden, width, rng, silent=True)

    def mean(self, condition: jax.Array, anchors: Array, mask: Array) -> jax.Array:
        """Returns the mean [M, D] for `condition` [M, rank], `anchors` [M, A, D], `mask` [M, A]."""
        centre, factor = _moments(anchors, mask)
        return centre + _deviation(factor) * self.shift(condition)

    def noise(
        self, condition: jax.Array, anchors: Array, mask: Array, key: jax.Array, samples: int
    ) -> jax.Array:
        """Draws offsets [M, S, D] from the mean."""
        offsets = self.uncorrected(anchors, mask, key, samples)[1]
        return offsets * jnp.exp(jnp.tanh(self.log_spread(condition)))[:, None]

    def uncorrected(
        self, anchors: Array, mask: Array, key: jax.Array, samples: int
    ) -> tuple[jax.Array, jax.Array]:
        """The mean and the offsets of the anchors' own Gaussian, for anchors of any width.

        Under `span_noise`, one key mixes any two parts of the anchors alike, so they stay matched.
        """
        centre, factor = _moments(anchors, mask)
        subgraphs, slots, width = factor.shape
        if self.span_noise:
            noise = jax.random.normal(key, (subgraphs, samples, slots)) @ factor
        else:
            noise = jax.random.normal(key, (subgraphs, samples, width))
            noise *= _deviation(factor)[:, None]
        return centre, noise


def single_anchors(anchors: Array, mask: Array, key: jax.Array, samples: int) -> jax.Array:
    """Draws anchors [M, S, D], as offsets from their mean. One key picks the same of any width."""
    picked = jax.random.categorical(key, jnp.where(mask, 0, RULED_OUT), shape=(samples, len(mask)))
    offsets = anchors - masked_mean(anchors, mask[..., None], axis=1)[:, None]
    return jax.nn.one_hot(picked.T, mask.shape[1]) @ offsets


def _moments(anchors: Array, mask: Array) -> tuple[jax.Array, jax.Array]:
    """Returns the anchors' mean [M, D], and a factor F [M, A, D] of their covariance F^T F."""
    centre = masked_mean(anchors, mask[..., None], axis=1)
    offsets = jnp.where(mask[..., None], anchors - centre[:, None], 0)
    return centre, offsets / jnp.sqrt(jnp.maximum(mask.sum(1), 1))[:, None, None]


def _deviation(factor: jax.Array) -> jax.Array:
    return jnp.linalg.norm(factor, axis=1)
