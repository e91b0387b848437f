"""Confines a task's change of the heads to the directions that its own features take.

Adam moves a matrix in every direction, though the task only asks for those that its inputs span.
The rest of the change does nothing for the task, and is what disturbs all other data.
"""

import jax
import numpy as np
from flax import nnx
from scipy import linalg

from comem_jax.backbones import Heads
from comem_jax.backbones.layers import ACTIVATIONS
from comem_jax.common.records import Array
from comem_jax.devices.compiling import in_float32


def confined_change(change: np.ndarray, inputs: np.ndarray, ridge: float, rank: int) -> np.ndarray:
    """The least matrix [I, O] that does to `inputs` [N, I] nearly what `change` does.

    It minimises |inputs (M - change)|^2 + penalty |M|^2 within the inputs' top `rank` directions.
    With all the directions, its own would be those of single examples, and would give them away.

    Args:
        ridge: the penalty, in units of an input's mean squared distance from their centre.
    """
    penalty, count = ridge * inputs.var(axis=0).sum(), len(inputs)
    gram = (inputs @ inputs.T).astype(float)
    energies, mixes = linalg.eigh(gram, subset_by_index=(max(count - rank, 0), count - 1))
    energies = np.maximum(energies, 1e-6 * energies[-1] + 1e-12)
    directions = inputs.T @ (mixes / np.sqrt(energies * (1 + penalty / energies))).astype(
        np.float32
    )
    return directions @ (directions.T @ change)


def confined(
    start: Heads, end: Heads, images: np.ndarray, texts: np.ndarray, ridge: float, rank: int
) -> Heads:
    """`end`, with each matrix's change from `start` confined to what the features bring to it.

    Args:
        images, texts: [N, Di] and [N, Dt], at the cut.
    """
    heads = jax.tree.map(lambda x: x, end)

    def confine(layer: nnx.Linear, before: nnx.Linear, inputs: Array) -> None:
        old = np.asarray(before.kernel[...])
        change = confined_change(
            np.asarray(layer.kernel[...]) - old, np.asarray(inputs), ridge, rank
        )
        layer.kernel.set_value(old + change)

    confine(heads.text, start.text, texts)
    if isinstance(heads.image, nnx.Linear):  # CLIP's
        confine(heads.image, start.image, images)
        return heads
    with in_float32():
        mlp, normalised = heads.image.mlp, heads.image.layernorm(images)
        confine(mlp.fc1, start.image.mlp.fc1, normalised)
        confine(mlp.fc2, start.image.mlp.fc2, ACTIVATIONS[mlp.activation](mlp.fc1(normalised)))
    return heads
