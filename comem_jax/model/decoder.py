"""The head of segmentation: from each patch's tokens to the classes of the cells around it."""

import copy
import math
from collections.abc import Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from comem_jax.common.records import RULED_OUT, Array
from comem_jax.model.mlp import random_weights, zero_weights

CELLS = 4  # along the side of a patch
_WINDOW = 2 * CELLS
_SLOTS_AT_ONCE = 16


def joined_tokens(middle_patches: Array, patches: Array) -> jax.Array:
    """[..., 2 Di] each patch's middle token, which knows where, and its last, which knows what."""
    return jnp.concatenate([middle_patches, jax.nn.standardize(patches.astype(jnp.float32))], -1)


class Decoder(nnx.Module):
    """One hidden layer on each patch, which votes on a window of twice its side.

    A cell's logits are the sum of the four windows over it. So neighbours agree on their edges,
    and yet a lone token has an output of its own, which replay can distil.

    Args:
        centres: [2 Di] a mean token, which stays fixed.

    Attributes:
        in_use, background: [slots] constants, 1 for each class and for the background. Slots come
            in sixteens, so that new classes seldom make the step compile again.
        settled: [slots] 1 for the classes of tasks that had no background. Such a domain has no
            room for new classes, so a later task's background is not taken to hide these.
    """

    def __init__(self, centres: np.ndarray, hidden: int, rng: np.random.Generator) -> None:
        self.centres = nnx.Param(centres.astype(np.float32))
        self.kernel, self.bias = random_weights(rng, len(centres), hidden), zero_weights(hidden)
        self.output = zero_weights(hidden + 1, _WINDOW, _WINDOW, 0)  # the last row is the bias
        self.in_use, self.background, self.settled = (zero_weights(0) for _ in range(3))

    def __call__(self, *embeddings: Any, middle_patches: Array, patches: Array) -> jax.Array:
        """Tokens [N, patches, Di] to logits [N, cells, cells, slots]. It ignores embeddings."""
        count, side = len(patches), math.isqrt(patches.shape[1])
        votes = self._votes(joined_tokens(middle_patches, patches))
        quarters = votes.reshape(count, side, side, 2, CELLS, 2, CELLS, -1)

        def shifted(down: int, across: int) -> jax.Array:
            cells = quarters[:, :, :, down, :, across].swapaxes(2, 3)
            cells = cells.reshape(count, side * CELLS, side * CELLS, -1)
            edges = [(CELLS * at - CELLS // 2, CELLS // 2 - CELLS * at, 0) for at in (down, across)]
            return jax.lax.pad(cells, np.float32(0), [(0, 0, 0), *edges, (0, 0, 0)])

        return self._of_classes(shifted(0, 0) + shifted(0, 1) + shifted(1, 0) + shifted(1, 1))

    def windows(self, tokens: Array) -> jax.Array:
        """Lone `joined_tokens` [N, 2 Di] to their votes [N, window, window, slots]."""
        return self._of_classes(self._votes(tokens))

    def with_labels(self, labels: int, rng: np.random.Generator | None = None) -> Self:
        """A decoder with room for so many classes. With `rng` all are in use, the new near 0."""
        head, used = copy.deepcopy(self), int(self.in_use[...].sum())
        more = -(-labels // _SLOTS_AT_ONCE) * _SLOTS_AT_ONCE - len(self.in_use[...])
        output = np.pad(self.output[...], [(0, 0)] * 3 + [(0, more)])
        in_use, *flags = (
            np.pad(x[...], (0, more)) for x in (self.in_use, self.background, self.settled)
        )
        if rng:
            new = output[..., used:labels]
            new[:], in_use[:labels] = 0.05 * len(output) ** -0.5 * rng.normal(size=new.shape), 1
        head.output, head.in_use, head.background, head.settled = map(
            nnx.Param, (output, in_use, *flags)
        )
        return head

    def with_background(self, position: int) -> Self:
        head = copy.deepcopy(self)
        head.background = nnx.Param(np.eye(1, len(self.in_use[...]), position, np.float32)[0])
        return head

    def with_settled(self, positions: Sequence[int], are_settled: bool) -> Self:
        head, settled = copy.deepcopy(self), np.array(self.settled[...])
        settled[list(positions)] = are_settled
        head.settled = nnx.Param(settled)
        return head

    def _votes(self, tokens: Array) -> jax.Array:
        centred, output = tokens - jax.lax.stop_gradient(self.centres[...]), self.output[...]
        hidden = jax.nn.gelu(centred @ self.kernel[...] + self.bias[...])
        return jnp.tensordot(hidden, output[:-1], 1) + output[-1]

    def _of_classes(self, logits: jax.Array) -> jax.Array:
        return jnp.where(self.in_use[...] > 0, logits, RULED_OUT)
