"""Compressed tables, within a limit that makes a file which unpacks without end a quick refusal."""

import gzip
import io
import zlib
from functools import lru_cache
from pathlib import Path

from comem_jax.data.reading import refusal

MAX_UNPACKED = 2_000_000_000  # bytes
MAX_RATIO = 100  # of the unpacked size to the file's
ALWAYS_ALLOWED = 50_000_000  # bytes, at any ratio


def is_gzipped(path: Path) -> bool:
    return path.suffix.lower() == ".gz"


def unpacked(path: Path) -> Path:
    """`train.csv` for `train.csv.gz`. It gives the format and the split, and need not exist."""
    return path.with_suffix("") if is_gzipped(path) else path


def open_bytes(path: Path) -> io.BufferedReader | gzip.GzipFile:
    """The file's content. A gzipped one is measured first, so that no reader holds too much."""
    if not is_gzipped(path):
        return path.open("rb")
    found = path.stat()
    _measure(path, found.st_size, found.st_mtime_ns)
    return gzip.open(path)


def check_unpacked_size(path: Path, size: int) -> None:
    limit = min(MAX_UNPACKED, max(ALWAYS_ALLOWED, MAX_RATIO * path.stat().st_size))
    if size > limit:
        cause = f"unpacks past the limit of {limit:,} bytes for a file of its size."
        raise refusal(path, "", f"{cause} If it is the right file, save it uncompressed.")


@lru_cache(maxsize=256)
def _measure(path: Path, *_version: int) -> None:
    """It counts the bytes, because the size that a gzip file declares wraps at 4 GB."""
    try:
        with gzip.open(path) as file:
            while file.read(1 << 20):
                check_unpacked_size(path, file.tell())
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise refusal(path, "", f"is not a whole gzip file ({error}). Fetch it again.") from error
