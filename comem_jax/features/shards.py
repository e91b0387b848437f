"""The cache's files. A shard is two `.npy` files: its rows, and an index with an entry for each.

Only the process that began a shard adds to it, and rows go in before their entries. So runs share
a folder without locks, and one that is killed leaves shards that are whole up to its last batch.
"""

import logging
import os
import time
import uuid
import zlib
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np

from comem_jax.data.keys import KEY

logger = logging.getLogger(__name__)

ENTRY = np.dtype([("key", KEY), ("crc32", "<u4")])  # the CRC-32 is of the key and then the row
ROWS, INDEX = ".rows.npy", ".index.npy"


class Shard(NamedTuple):
    """A shard as it was when it was opened. Both arrays are memory-mapped."""

    path: Path  # of its rows
    entries: np.ndarray
    values: np.ndarray


class GrowingShard:
    """A new shard in `folder`. Names sort by time, so that a later row replaces a damaged one."""

    def __init__(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.path = folder / f"{time.time_ns()}-{uuid.uuid4().hex[:8]}{ROWS}"
        self.count = self.nbytes = 0
        self._partial = index_of(self.path).with_suffix(".partial")
        self._rows, self._index = self.path.open("w+b"), self._partial.open("wb")
        self._values = np.zeros(0)

    @property
    def values(self) -> np.ndarray:
        """The rows so far. They can be read even if the shard has been removed."""
        if len(self._values) < self.count:
            self._rows.seek(0)
            np.lib.format.read_magic(self._rows)
            shape, _, dtype = np.lib.format.read_array_header_1_0(self._rows)
            self._values = np.asarray(np.memmap(self._rows, dtype, "r", self._rows.tell(), shape))
        return self._values

    @property
    def is_removed(self) -> bool:
        return not os.fstat(self._rows.fileno()).st_nlink

    def append(self, keys: np.ndarray, values: np.ndarray, crcs: np.ndarray) -> np.ndarray:
        """Adds rows, and returns their positions."""
        entries, first = np.empty(len(keys), ENTRY), self.count
        entries["key"], entries["crc32"] = keys, crcs
        _append(self._rows, values, first)
        _append(self._index, entries, first)
        if not first:
            self._partial.replace(index_of(self.path))
        self.count += len(keys)
        self.nbytes = sum(file.seek(0, os.SEEK_END) for file in (self._rows, self._index))
        return np.arange(first, self.count)

    def __del__(self) -> None:
        for name in ("_rows", "_index"):
            with suppress(AttributeError, OSError):
                getattr(self, name).close()


def checksums(keys: np.ndarray, values: np.ndarray) -> np.ndarray:
    pairs = zip(keys.tolist(), np.ascontiguousarray(values), strict=True)
    return np.array([zlib.crc32(row.data, zlib.crc32(key)) for key, row in pairs], np.uint32)


def shards_in(folder: Path) -> Iterator[Shard]:
    """Opens the shards of a folder, oldest first. One that is cut short or garbled is removed."""
    for index_path in sorted(folder.glob(f"*{INDEX}")):
        path = index_path.with_name(index_path.name.removesuffix(INDEX) + ROWS)
        try:
            index, values = (np.lib.format.open_memmap(file, "r") for file in (index_path, path))
            if index.dtype != ENTRY or index.ndim != 1 or len(values) < len(index):
                raise ValueError
        except OSError:  # another run may be removing it
            continue
        except Exception:  # NumPy's parser of headers fails in several ways
            warn_of_damage(path)
            with suppress(OSError):
                remove(path)
            continue
        yield Shard(path, np.asarray(index), np.asarray(values))


def rewrite_without(shard: Shard, unwanted: np.ndarray) -> None:
    """Replaces a shard with one that lacks the rows whose flag is set."""
    if len(kept := np.flatnonzero(~unwanted)):
        new = GrowingShard(shard.path.parent)
        for rows in np.array_split(kept, 1 + shard.values.nbytes // 2**26):
            new.append(shard.entries["key"][rows], shard.values[rows], shard.entries["crc32"][rows])
    remove(shard.path)


def remove(path: Path) -> None:
    """Removes the shard whose rows are at `path`."""
    for file in (index_of(path), index_of(path).with_suffix(".partial"), path):
        file.unlink(missing_ok=True)


def index_of(path: Path) -> Path:
    return path.with_name(path.name.removesuffix(ROWS) + INDEX)


def warn_of_damage(path: Path) -> None:
    logger.warning("The cache entry %s is damaged, and will be encoded again.", path)


def _append(file: IO[bytes], values: np.ndarray, before: int) -> None:
    """Adds rows to a `.npy` file. NumPy leaves room in the header for their number to grow."""
    header = np.lib.format.header_data_from_array_1_0(values := np.ascontiguousarray(values))
    header["shape"] = (before + len(values), *values.shape[1:])
    if not before:
        np.lib.format.write_array_header_1_0(file, header)
    file.seek(0, os.SEEK_END)
    file.write(values.view(np.uint8).data)
    file.seek(0)
    np.lib.format.write_array_header_1_0(file, header)
    file.flush()
