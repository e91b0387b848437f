"""The two-layer network that the replay modules are made of."""

import jax
from flax import nnx


class Mlp(nnx.Module):
    """With `silent`, the output starts at zero: for a correction to an already good guess."""

    def __init__(
        self, inputs: int, hidden: int, outputs: int, rngs: nnx.Rngs, *, silent: bool = False
    ) -> None:
        start = nnx.initializers.zeros if silent else nnx.initializers.lecun_normal()
        self.first = nnx.Linear(inputs, hidden, rngs=rngs)
        self.second = nnx.Linear(hidden, outputs, kernel_init=start, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.second(jax.nn.gelu(self.first(x)))
