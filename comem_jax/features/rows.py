"""One feature of many items, read by rows from wherever each one is."""

import math
import tempfile
from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import DTypeLike

from comem_jax.data.keys import KeyIndex
from comem_jax.devices import hosts
from comem_jax.devices.mesh import Held
from comem_jax.features.shards import GrowingShard, Shard, checksums, warn_of_damage

IN_MEMORY = 2**26  # bytes; a larger array stays on disk
_MISSING = -1


class _Scratch(NamedTuple):
    """Rows that are in no shard."""

    values: np.ndarray


class Rows:
    """An array [N, ...] whose rows are in shards of the cache, or else in scratch space.

    A shard's row is checked as it is read, so that a large task need not be read whole to start.

    Attributes:
        refill: gives the `missing` rows their values. It is called when damage is found.
    """

    def __init__(self, keys: np.ndarray, shape: tuple[int, ...], dtype: DTypeLike) -> None:
        self.keys, self.shape, self.dtype = keys, (len(keys), *shape), np.dtype(dtype)
        self.is_small = math.prod(self.shape) * self.dtype.itemsize <= IN_MEMORY
        self.has_met_damage = False
        self.refill: Callable[[Rows], object] | None = None
        self._parts: list[Shard | GrowingShard | _Scratch] = []
        self._part = np.full(len(keys), _MISSING, np.int32)
        self._row, self._crc = np.zeros(len(keys), np.int32), np.zeros(len(keys), np.uint32)

    def __len__(self) -> int:
        return len(self.keys)

    def __getitem__(self, rows: np.ndarray | slice) -> np.ndarray:
        positions = np.arange(*rows.indices(len(self))) if isinstance(rows, slice) else rows
        values, damaged = self._read(np.asarray(positions, int))
        if len(damaged):
            self._part[damaged], self.has_met_damage = _MISSING, True
            assert self.refill
            self.refill(self)
            return self[positions]
        return values

    @property
    def missing(self) -> np.ndarray:
        """[N] whether a row has no value yet."""
        return self._part == _MISSING

    def point(self, positions: np.ndarray, part: Any, rows: np.ndarray, crcs: Any = 0) -> None:
        """Notes that the values for `positions` are at those `rows` of a shard."""
        if not any(part is known for known in self._parts):
            self._parts.append(part)
        self._part[positions] = next(i for i, known in enumerate(self._parts) if known is part)
        self._row[positions], self._crc[positions] = rows, crcs

    def hold(self, positions: np.ndarray, values: np.ndarray) -> None:
        """Keeps the values for `positions` in scratch space."""
        self._scratch.values[positions] = values
        self.point(positions, self._scratch, positions)

    def fill_from(self, other: Self) -> None:
        """Gives the missing rows what `other`, which may be itself, has for their keys."""
        wanted, offered = np.flatnonzero(self.missing), np.flatnonzero(~other.missing)
        homes, rows = KeyIndex(self.keys[wanted]).locate([other.keys[offered]])
        wanted, sources = wanted[homes >= 0], offered[rows[homes >= 0]]
        for number in np.unique(parts := other._part[sources]):
            some = sources[parts == number]
            self.point(
                wanted[parts == number], other._parts[number], other._row[some], other._crc[some]
            )

    @cached_property
    def _scratch(self) -> _Scratch:
        return _Scratch(scratch_array(self.shape, self.dtype))

    def _read(self, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The values, and the positions of those that are damaged."""
        values = np.empty((len(positions), *self.shape[1:]), self.dtype)
        parts, is_damaged = self._part[positions], np.zeros(len(positions), bool)
        step = max(IN_MEMORY // 4 // (math.prod(self.shape[1:]) * self.dtype.itemsize), 1)
        for number in np.unique(parts):
            assert number != _MISSING
            part, places = self._parts[number], np.flatnonzero(parts == number)
            for some in np.split(places, range(step, len(places), step)):
                at = positions[some]
                values[some] = found = part.values[self._row[at]]
                if not isinstance(part, _Scratch):
                    is_damaged[some] = checksums(self.keys[at], found) != self._crc[at]
            if not isinstance(part, _Scratch) and is_damaged[places].any():
                warn_of_damage(part.path)
        return values, positions[is_damaged]


class HostRows:
    """An array [N, ...] of which each host has only its `own` consecutive share."""

    def __init__(self, own: np.ndarray | Rows, count: int) -> None:
        self._own, self._share = own, hosts.own_share(count)
        self._bounds = hosts.share_bounds(count)

    def __len__(self) -> int:
        return int(self._bounds[-1])

    def __getitem__(self, rows: np.ndarray | slice) -> np.ndarray:
        """Gathers rows from the hosts, all of which must ask together. A step uses `held`."""
        values, holders = self.held(
            np.arange(*rows.indices(len(self))) if isinstance(rows, slice) else rows
        )
        is_own = holders == hosts.index()
        for host, theirs in enumerate(hosts.from_each(lambda: values[is_own])):
            values[holders == host] = theirs
        return values

    def held(self, rows: np.ndarray) -> Held:
        """This host's part of `rows`, for the devices to put together."""
        is_own = (self._share.start <= rows) & (rows < self._share.stop)
        values = np.zeros((len(rows), *self._own.shape[1:]), self._own.dtype)
        values[is_own] = self._own[rows[is_own] - self._share.start]
        return Held(values, np.searchsorted(self._bounds, rows, side="right") - 1)


Column = np.ndarray | Rows | HostRows


def scratch_array(shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
    """An array in memory, or in a temporary file with no name if it is large."""
    if math.prod(shape) * np.dtype(dtype).itemsize <= IN_MEMORY:
        return np.empty(shape, dtype)
    with tempfile.TemporaryFile() as file:
        return np.asarray(np.memmap(file, dtype, "w+", shape=shape))
