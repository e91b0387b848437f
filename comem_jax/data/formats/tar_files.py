"""Reads the members of a tar file, plain or gzipped, where they lie."""

import atexit
import gzip
import tarfile
import threading
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from comem_jax.data.files.text_files import MAX_LINE
from comem_jax.data.images import MAX_BYTES
from comem_jax.data.reading import Reading, refusal

TEXTS = (".txt", ".caption", ".json")
# Images hardly compress, so a real shard is far inside these.
MAX_GROWTH = 20  # times its size on disk
ANY_SHARD_MAY_HAVE = 64_000_000  # bytes, unpacked
MAX_TEXT = 256_000_000  # bytes in one gzipped shard, since they are held in memory

_DAMAGE = (tarfile.TarError, OSError, EOFError, zlib.error, ValueError, OverflowError, MemoryError)


@dataclass(frozen=True, slots=True)
class Member:
    """A file in a shard. `content` is a gzipped shard's text, kept to save going back for it."""

    name: str
    shard: Path
    offset: int
    size: int
    is_packed: bool = False
    content: bytes | None = field(default=None, compare=False)

    def read_bytes(self) -> bytes:
        if self.size > MAX_BYTES:
            raise ValueError(f"larger than the limit of {MAX_BYTES:,} bytes")
        if self.content is not None:
            return self.content
        if self.is_packed:
            return _cursor.read(self)
        with self.shard.open("rb") as file:
            file.seek(self.offset)
            return file.read(self.size)

    def __str__(self) -> str:
        return f"{self.shard}, {self.name}"


def members(path: Path, reading: Reading) -> Iterator[Member]:
    """Yields the regular files in order, and counts the other members, except folders."""
    try:
        with _open(path) as file, tarfile.open(fileobj=file, mode="r:") as shard:
            is_packed, held = isinstance(file, _Bounded), 0
            while member := shard.next():
                shard.members.clear()  # type: ignore[attr-defined]
                name, size, content = member.name, member.size, None
                if not member.isreg() or member.issparse() or name.rpartition("/")[2][:1] == ".":
                    if not member.isdir():
                        reading.drop("Hidden files and links in shards, not read", name=name)
                    continue
                if is_packed and name.lower().endswith(TEXTS) and size <= MAX_LINE:
                    if (held := held + size) > MAX_TEXT:
                        raise _too_large(path, f"{MAX_TEXT:,} bytes of text")
                    content = file.read(size)
                yield Member(name, path, member.offset_data, size, is_packed, content)
            # tarfile takes a header that is cut or damaged for the end of the archive.
            file.seek(shard.offset)
            if file.read(512) != bytes(512):
                raise tarfile.ReadError("it stops short")
            # Reading on checks gzip's sum, and finds a second archive joined to the first.
            while rest := file.read(1 << 20):
                if rest.strip(b"\0"):
                    cause = "goes on past its end, as tar files that were joined do."
                    raise refusal(path, "", f"{cause} Keep each in a file of its own.")
    except _DAMAGE as error:
        raise refusal(path, "", f"is not a whole tar file ({error}). Fetch it again.") from error


class _Bounded(gzip.GzipFile):
    """Refuses to go past the limit before it unpacks anything, so a header is enough to stop it."""

    def __init__(self, path: Path) -> None:
        super().__init__(path, "rb")
        self._path = path
        self._limit = max(ANY_SHARD_MAY_HAVE, MAX_GROWTH * path.stat().st_size)

    def seek(self, offset: int, whence: int = 0) -> int:
        self._check(offset)
        return super().seek(offset, whence)

    def read(self, size: int | None = -1) -> bytes:
        if size is None or not 0 <= size <= 2 * MAX_LINE:  # tarfile reads a long name whole
            raise _too_large(self._path, f"{2 * MAX_LINE:,} bytes in one header")
        self._check(self.tell())
        return super().read(size)

    def _check(self, position: int) -> None:
        if position > self._limit:
            raise _too_large(self._path, f"{self._limit:,} bytes for a file of its size")


class _Cursor:
    """Keeps one gzipped shard open, since reading on is fast and going back starts it again."""

    def __init__(self) -> None:
        self._lock, self._stamp = threading.Lock(), tuple[Any, ...]()
        self._file: gzip.GzipFile | None = None

    def read(self, member: Member) -> bytes:
        found = member.shard.stat()
        with self._lock:
            if (stamp := (member.shard, found.st_mtime_ns, found.st_size)) != self._stamp:
                self.close()
            try:
                self._file, self._stamp = self._file or gzip.GzipFile(member.shard), stamp
                self._file.seek(member.offset)
                return self._file.read(member.size)
            except (EOFError, zlib.error) as error:
                self.close()
                raise ValueError("its shard is damaged") from error

    def close(self) -> None:
        if self._file:
            self._file.close()
        self._file = None


_cursor = _Cursor()
atexit.register(_cursor.close)


def _open(path: Path) -> Any:
    with path.open("rb") as file:
        is_packed = file.read(2) == b"\x1f\x8b"
    return _Bounded(path) if is_packed else path.open("rb")


def _too_large(path: Path, limit: str) -> Exception:
    cause = f"unpacks to more than the limit of {limit}. If you trust it, unpack it with gunzip."
    return refusal(path, "", cause)
