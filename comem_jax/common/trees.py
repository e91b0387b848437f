"""Pytrees to named arrays and back. The names are part of the checkpoint format."""

import re
from collections.abc import Mapping
from typing import Any, TypeVar

import jax
import numpy as np
from jax.experimental import multihost_utils

from comem_jax.common.errors import UserError

Tree = TypeVar("Tree")


def named_leaves(tree: Any) -> dict[str, Any]:
    """The leaves under names such as `student.text.kernel`."""
    leaves: dict[str, Any] = {}
    for path, leaf in jax.tree.leaves_with_path(tree):
        if (name := _name(path)) in leaves:
            raise ValueError(f"Two arrays would be stored as {name}. Rename one.")
        leaves[name] = leaf
    return leaves


def named_arrays(tree: Any) -> dict[str, np.ndarray]:
    """Copies of the `named_leaves`, on the host."""
    return {name: on_host(leaf) for name, leaf in named_leaves(tree).items()}


def on_host(array: Any) -> np.ndarray:
    """Copies a whole array to the host. If it spans several, all of them must call this."""
    if isinstance(array, jax.Array) and not array.is_fully_addressable:
        array = multihost_utils.process_allgather(array, tiled=True)
    return np.array(array)


def filled_like(tree: Tree, arrays: Mapping[str, np.ndarray]) -> Tree:
    """Returns `tree` with each leaf replaced by the array of its name."""

    def fetch(path: jax.tree_util.KeyPath, leaf: Any) -> np.ndarray:
        name = _name(path)
        if name not in arrays or arrays[name].shape != leaf.shape:
            raise UserError(
                f"The checkpoint has no {name} of shape {leaf.shape}. "
                "Open it with the settings that it was made with."
            )
        return arrays[name]

    return jax.tree.map_with_path(fetch, tree)


def _name(path: jax.tree_util.KeyPath) -> str:
    # NNX's `value`, and where Adam stands in optax's chains, are theirs to change.
    name = jax.tree_util.keystr(path, simple=True, separator=".").removesuffix(".value")
    return re.sub(r"(?<![^.])(\d+\.)+(?=(count|mu|nu)(\.|$))", "", name)
