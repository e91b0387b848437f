"""Scores whether an image shows a concept (Eq. 2), and fits the projection that does it."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

from comem_jax.common.records import Array
from comem_jax.devices.compiling import Jitted, in_float32


class LowRankProjection(nnx.Module):
    """W = I + A B^T, shared by all concepts. It starts as what the backbone already knows."""

    def __init__(self, width: int, rank: int, rng: np.random.Generator) -> None:
        self.a = nnx.Param(jnp.asarray(rng.normal(size=(width, rank)) * width**-0.5, jnp.float32))
        self.b = nnx.Param(jnp.zeros((width, rank)))

    def __call__(self, prompts: Array) -> Array:
        """Returns W^T t for each prompt t [C, J], which is cheaper than W z for each region z."""
        prompts = jnp.asarray(prompts)  # else restored weights would get NumPy's rounding
        with in_float32():
            return prompts + (prompts @ self.a[...]) @ self.b[...].T


class DenseProjection(nnx.Module):
    """Table 3's dense W_c for each concept. Only W_c^T t_c matters, and that is any vector."""

    def __init__(self, columns: int, width: int) -> None:
        self.offsets = nnx.Param(jnp.zeros((columns, width)))

    def __call__(self, prompts: Array) -> Array:
        return prompts + self.offsets[...]


def alignment(regions: Array, queries: Array, temperature: float) -> tuple[jax.Array, jax.Array]:
    """Scores unit `regions` [N, P, J] against projected prompts [C, J], by a soft maximum.

    Returns the scores [N, C] of Eq. 2 before calibration, and each region's share [N, P, C] in
    them, for Eq. 4.
    """
    logits = regions @ queries.T / temperature
    return temperature * jax.nn.logsumexp(logits, axis=1), jax.nn.softmax(logits, axis=1)


@Jitted
def fit_step(
    projection: Any,
    state: optax.OptState,
    regions: Array,
    prompts: Array,
    mentioned: Array,
    temperature: float,
    learning_rate: float,
) -> tuple[Any, optax.OptState]:
    """Takes an Adam step toward ranking the images that mention a concept above the others.

    `regions` [N, P, J] and `prompts` [C, J] are unit embeddings, and `mentioned` is [N, C].
    """

    def ranking_loss(projection: Any) -> jax.Array:
        scores = alignment(regions, projection(prompts), temperature)[0] / temperature
        pairs = mentioned[:, None] & ~mentioned[None]  # [shows it, does not, concept]
        losses = jax.nn.softplus(scores[None] - scores[:, None])
        return (losses * pairs / jnp.maximum(pairs.sum((0, 1)), 1)).sum((0, 1)).mean()

    updates, state = optax.adam(learning_rate).update(jax.grad(ranking_loss)(projection), state)
    return optax.apply_updates(projection, updates), state
