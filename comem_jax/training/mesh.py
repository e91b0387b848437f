"""The device mesh, and how arrays are laid out on it.

Whatever the layout, the step computes over the global batch, so it never changes the result.
"""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from comem_jax.types import UserError

_AXES = ("data", "fsdp")


def data_mesh(devices: Sequence[Any] | None = None, fsdp: int = 1) -> Mesh:
    """All devices, or the given ones. Each `fsdp` of them share one copy of the weights."""
    devices = devices or jax.devices()
    if len(devices) % fsdp:
        raise UserError(
            f"mesh.fsdp={fsdp} does not divide the number of devices, {len(devices)}. "
            "Give a number that does."
        )
    return Mesh(np.reshape(devices, (-1, fsdp)), _AXES)


def weight_layouts(weights: Any, mesh: Mesh) -> Any:
    """For each array, its longest axis that `fsdp` divides is split; with none, it is copied."""
    parts = mesh.shape["fsdp"]

    def layout(array: Any) -> NamedSharding:
        lengths = [length * (length % parts == 0) for length in np.shape(array)]
        if parts == 1 or not any(lengths):
            return NamedSharding(mesh, PartitionSpec())
        return NamedSharding(mesh, PartitionSpec(*[None] * int(np.argmax(lengths)), "fsdp"))

    return jax.tree.map(layout, weights)


def shard(batch: Any, mesh: Mesh) -> Any:
    """Splits each array's first axis over all devices, or copies it where that does not divide."""

    def layout(array: Any) -> NamedSharding:
        divides = np.ndim(array) > 0 and len(array) % mesh.size == 0
        return NamedSharding(mesh, PartitionSpec(_AXES) if divides else PartitionSpec())

    return jax.device_put(batch, jax.tree.map(layout, batch))
