"""Arrays in a file each: a `.npy` file followed by its CRC-32.

A language model's answers are kept so, as they have no fixed size. So were features, in caches
from before there were shards, and those are moved into shards as they are used.
"""

import io
import uuid
import zlib
from pathlib import Path

import numpy as np

from comem_jax.features.shards import warn_of_damage


def read_entry(path: Path) -> np.ndarray | None:
    """The array, or None if it is missing or damaged."""
    try:
        stored = path.read_bytes()
    except OSError:
        return None
    if len(stored) <= 4 or _checksum(stored[:-4]) != stored[-4:]:
        warn_of_damage(path)
        return None
    return np.load(io.BytesIO(stored), allow_pickle=False)


def write_entry(path: Path, array: np.ndarray) -> int:
    """Writes the file whole or not at all, and returns its size."""
    np.save(buffer := io.BytesIO(), array, allow_pickle=False)
    partial = path.with_suffix(f".{uuid.uuid4().hex}.partial")
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        size = partial.write_bytes(buffer.getvalue() + _checksum(buffer.getvalue()))
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
    return size


def _checksum(data: bytes) -> bytes:
    return zlib.crc32(data).to_bytes(4, "little")
