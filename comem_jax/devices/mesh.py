"""The device mesh, and how arrays are laid out on it.

Whatever the layout, the step computes over the global batch, so only its rounding differs.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from comem_jax.common.errors import UserError

_AXES = ("data", "fsdp")


class Held(NamedTuple):
    """Rows of a batch that are spread over the hosts. A host has zeros where it lacks one."""

    values: np.ndarray
    holders: np.ndarray  # the host that has each


class _Scattered(NamedTuple):
    """Every host's `Held.values` as one array on the mesh, and where each row is in that."""

    values: jax.Array
    places: jax.Array


def data_mesh(devices: Sequence[Any] | None = None, fsdp: int = 1) -> Mesh:
    """A mesh of all devices, or of the given ones. Each `fsdp` of them share the weights."""
    devices = devices or jax.devices()
    if len(devices) % fsdp:
        raise UserError(
            f"mesh.fsdp={fsdp} does not divide the number of devices, {len(devices)}. "
            "Give a number that does."
        )
    return Mesh(np.reshape(devices, (-1, fsdp)), _AXES)


def weight_layouts(weights: Any, mesh: Mesh) -> Any:
    """Layouts that split each array's longest axis that `fsdp` divides, or else copy the array."""
    parts = mesh.shape["fsdp"]

    def layout(array: Any) -> NamedSharding:
        lengths = [length * (length % parts == 0) for length in np.shape(array)]
        if parts == 1 or not any(lengths):
            return NamedSharding(mesh, PartitionSpec())
        return NamedSharding(mesh, PartitionSpec(*[None] * int(np.argmax(lengths)), "fsdp"))

    return jax.tree.map(layout, weights)


def batch_layout(mesh: Mesh) -> NamedSharding:
    """The layout that splits the first axis over all devices."""
    return NamedSharding(mesh, PartitionSpec(_AXES))


def placed(arrays: Any, layouts: Any) -> Any:
    """Puts arrays that every host holds whole on the mesh, with no word between the hosts."""

    def place(array: Any, layout: NamedSharding) -> jax.Array:
        if layout.is_fully_addressable:
            return jax.device_put(array, layout)
        array = array if isinstance(array, jax.Array) else np.asarray(array)
        parts = layout.addressable_devices_indices_map(array.shape).items()
        on_devices = [jax.device_put(array[index], device) for device, index in parts]
        return jax.make_array_from_single_device_arrays(array.shape, layout, on_devices)

    return jax.tree.map(place, arrays, layouts)


def shard(batch: Any, mesh: Mesh) -> Any:
    """Splits each array's first axis over all devices, or copies it where that does not divide.

    No host waits for another here. Rows that are `Held` must still be `assembled` in the step.
    """

    def place(array: Any) -> Any:
        if isinstance(array, Held):
            size, hosts = len(array.values), range(jax.process_count())
            homes = np.stack([own_rows(size * len(hosts), mesh, host) for host in hosts])
            places = homes[array.holders, np.arange(size)].astype(np.int32)
            return _Scattered(shard_own_rows(array.values, mesh), place(places))
        divides = np.ndim(array) > 0 and len(array) % mesh.size == 0
        return placed(
            array, batch_layout(mesh) if divides else NamedSharding(mesh, PartitionSpec())
        )

    return jax.tree.map(place, batch, is_leaf=lambda node: isinstance(node, Held))


def assembled(batch: Any, mesh: Mesh) -> Any:
    """Inside a compiled function, has the devices fetch the rows that other hosts gave `shard`."""

    def gathered(node: Any) -> Any:
        if not isinstance(node, _Scattered):
            return node
        return jax.lax.with_sharding_constraint(node.values[node.places], batch_layout(mesh))

    return jax.tree.map(gathered, batch, is_leaf=lambda node: isinstance(node, _Scattered))


def own_rows(size: int, mesh: Mesh, host: int | None = None) -> np.ndarray:
    """The rows of a batch that `shard` gives to the devices of a host, by default this one."""
    host = jax.process_index() if host is None else host
    is_own = [device.process_index == host for device in mesh.devices.flat]
    return np.flatnonzero(np.repeat(is_own, size // mesh.size))


def shard_own_rows(rows: Any, mesh: Mesh) -> Any:
    """Does what `shard` does, where each host holds only its `own_rows`."""
    return jax.make_array_from_process_local_data(batch_layout(mesh), rows)


class LocalDevices:
    """This host's devices, for encoding: each has all the weights, and a part of every batch."""

    def __init__(self) -> None:
        self._mesh = data_mesh(jax.local_devices())

    def batch_size(self, on_a_cpu: int = 8) -> int:
        """The size of a full batch, over all the devices."""
        return self._mesh.size * (on_a_cpu if jax.default_backend() == "cpu" else 64)

    def short_batch_size(self, count: int) -> int:
        """The least size that holds `count` items, among few enough sizes to compile them all."""
        return self._mesh.size << (-(-count // self._mesh.size) - 1).bit_length()

    def copies(self, weights: Any) -> Any:
        return jax.device_put(weights, NamedSharding(self._mesh, PartitionSpec()))

    def split(self, batch: Any) -> Any:
        return shard(batch, self._mesh)
