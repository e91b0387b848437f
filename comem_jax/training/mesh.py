"""The device mesh, and how arrays are laid out on it."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec


def data_mesh(devices: Sequence[Any] | None = None) -> Mesh:
    """All devices, or the given ones, along one axis named `data`."""
    return Mesh(np.array(devices or jax.devices()), ("data",))


def replicated(mesh: Mesh) -> NamedSharding:
    return NamedSharding(mesh, PartitionSpec())


def shard(batch: Any, mesh: Mesh) -> Any:
    """Splits each array's first axis over `data`, or copies the array where that does not divide.

    Either way the step computes over the global batch, so the layout never changes the result.
    """

    def layout(array: Any) -> NamedSharding:
        divides = np.ndim(array) > 0 and len(array) % mesh.size == 0
        return NamedSharding(mesh, PartitionSpec("data")) if divides else replicated(mesh)

    return jax.device_put(batch, jax.tree.map(layout, batch))
