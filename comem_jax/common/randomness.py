"""Every random choice derives from the seed, the task's position, the step and a purpose.

No generator carries state from one step to the next, so any step can be replayed on its own, and
turning one component off leaves the others' choices as they were.
"""

import zlib
from typing import NamedTuple

import jax
import numpy as np


class Seeds(NamedTuple):
    """The randomness of one task in a run."""

    seed: int
    position: int

    def rng(self, purpose: str, step: int = 0) -> np.random.Generator:
        """Returns the NumPy generator for a purpose and a step."""
        return np.random.default_rng([self.seed, self.position, step, zlib.crc32(purpose.encode())])

    def key(self, purpose: str, step: int = 0) -> jax.Array:
        """Returns the JAX key for a purpose and a step."""
        return jax.random.key(self.rng(purpose, step).integers(2**31))
