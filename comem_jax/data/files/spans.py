"""Reads and writes a part of a file, such as an image inside a tar shard."""

import gzip
import threading
import zlib
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import IO

from comem_jax.data.images import MAX_BYTES

_lock = threading.Lock()


@dataclass(frozen=True, slots=True)
class Member:
    """A file in a shard. `content` is a gzipped shard's text, kept to save going back for it."""

    name: str
    container: Path
    offset: int
    size: int
    is_packed: bool = False
    content: bytes | None = field(default=None, compare=False)

    def read_bytes(self) -> bytes:
        if self.size > MAX_BYTES:
            raise ValueError(f"larger than the limit of {MAX_BYTES:,} bytes")
        if self.content is not None:
            return self.content
        if not self.is_packed:
            return read_span(self.container, self.offset, self.size)
        with _lock:
            try:
                file = _kept_open(self.container, stamp(self.container))
                file.seek(self.offset)
                return file.read(self.size)
            except (EOFError, zlib.error) as error:
                _kept_open.cache_clear()
                raise ValueError("its shard is damaged") from error

    def __reduce__(self) -> tuple:
        """Pickles five times as fast as a dataclass does, on its way to a worker."""
        return Member, (self.name, self.container, self.offset, self.size, self.is_packed)

    def __str__(self) -> str:
        return f"{self.container}, {self.name}"


def stamp(path: Path) -> tuple[int, int]:
    """Returns what changes when a file does, for the key of a cache."""
    return (found := path.stat()).st_mtime_ns, found.st_size


def read_span(path: Path, offset: int, size: int) -> bytes:
    with path.open("rb") as file:
        file.seek(offset)
        return file.read(size)


def write_at(file: IO[bytes], offset: int, content: memoryview) -> None:
    """Writes to a file that has no buffer, in which a failed write would linger."""
    left = content.cast("B")
    file.seek(offset)
    while left:  # a disk that is nearly full takes a part, and only then fails
        left = left[file.write(left) :]


@lru_cache(maxsize=1)
def _kept_open(shard: Path, _stamp: object) -> gzip.GzipFile:
    """Keeps one gzipped shard open, since reading on is fast and going back starts it again."""
    return gzip.GzipFile(shard)
