"""What the replay networks are made of.

They draw their first weights on the host: compiling JAX's initialisers would take longer than
learning a small task does.
"""

import jax
import numpy as np
from flax import nnx


def random_weights(rng: np.random.Generator, *shape: int) -> nnx.Param:
    """Matrices [..., inputs, outputs] that keep the size of their input."""
    return nnx.Param((rng.normal(size=shape) * shape[-2] ** -0.5).astype(np.float32))


def zero_weights(*shape: int) -> nnx.Param:
    return nnx.Param(np.zeros(shape, np.float32))


class Mlp(nnx.Module):
    """Two layers. With `silent` the output starts at 0: a correction to an already good guess."""

    def __init__(
        self, inputs: int, hidden: int, outputs: int, rng: np.random.Generator, silent: bool = False
    ) -> None:
        self.first, self.first_bias = random_weights(rng, inputs, hidden), zero_weights(hidden)
        self.second = (
            zero_weights(hidden, outputs) if silent else random_weights(rng, hidden, outputs)
        )
        self.second_bias = zero_weights(outputs)

    def __call__(self, x: jax.Array) -> jax.Array:
        hidden = jax.nn.gelu(x @ self.first[...] + self.first_bias[...])
        return hidden @ self.second[...] + self.second_bias[...]
