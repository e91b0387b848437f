"""An on-disk store of arrays, one file each, shared between runs and capped in size."""

import contextlib
import hashlib
import io
import logging
import os
import re
import uuid
import zlib
from collections.abc import Iterator
from pathlib import Path

import jax
import numpy as np
import platformdirs

from comem_jax.common.errors import UserError

logger = logging.getLogger(__name__)


def cache_root() -> Path:
    """The folder that `$COMEM_CACHE` names, or else one in the user's cache folder."""
    chosen = os.environ.get("COMEM_CACHE")
    return Path(chosen).expanduser() if chosen else platformdirs.user_cache_path("comem-jax")


def content_hash(content: bytes) -> str:
    """Names an image or a text by what it holds, so that moving a file loses no feature."""
    return hashlib.sha256(content).hexdigest()[:32]


def feature_cache(gigabytes: float) -> "ArrayCache":
    return ArrayCache(cache_root() / "features", int(gigabytes * 1e9))


def keep_compiled_code() -> None:
    """Turns on JAX's persistent cache for an accelerator, unless the user has set it up.

    Code for a CPU is tied to the processor that compiled it, and home folders are often shared.
    """
    # cuDNN's attention on several GPUs puts an address in the program, which differs every time.
    jax.config.update("jax_remove_custom_partitioning_ptr_from_cache_key", True)
    if jax.default_backend() != "cpu" and jax.config.values["jax_compilation_cache_dir"] is None:
        jax.config.update("jax_compilation_cache_dir", str(cache_root() / "compiled"))


class ArrayCache:
    """Arrays by key, which is a relative path. The least recently used go first.

    An entry is a `.npy` file followed by its CRC-32, renamed into place once written. So runs may
    share the folder without locks, and a damaged entry reads as missing. A cache that cannot be
    written costs time, never the run.

    Keys say nothing of whose an entry is, so `owners/` has a list of them for each set of data.
    """

    def __init__(self, folder: Path, limit_bytes: int) -> None:
        self.folder, self.limit_bytes = folder, limit_bytes
        self._used_bytes: int | None = None  # counted at the first write
        self._writable = limit_bytes > 0
        self._owner: tuple[Path, set[str]] | None = None  # the list in use, and what it has

    def get(self, key: str) -> np.ndarray | None:
        path = self._path(key)
        try:
            stored = path.read_bytes()
        except OSError:
            return None
        if len(stored) <= 4 or _checksum(stored[:-4]) != stored[-4:]:
            logger.warning("The cache entry %s is damaged, and will be encoded again.", path)
            return None
        with contextlib.suppress(OSError):
            path.touch()
            self._note(key)
        return np.load(io.BytesIO(stored), allow_pickle=False)

    def put(self, key: str, array: np.ndarray) -> None:
        if not self._writable:
            return
        buffer = io.BytesIO()
        np.save(buffer, array, allow_pickle=False)
        stored = buffer.getvalue() + _checksum(buffer.getvalue())
        path = self._path(key)
        partial = path.with_suffix(f".{uuid.uuid4().hex}.partial")
        try:
            self._note(key)
            path.parent.mkdir(parents=True, exist_ok=True)
            partial.write_bytes(stored)
            partial.replace(path)
        except OSError as error:
            with contextlib.suppress(OSError):
                partial.unlink()
            self._writable = False
            logger.warning(
                "Cannot write to the feature cache %s (%s), so the next run will encode again. "
                "Free some space, or set COMEM_CACHE to another folder.",
                self.folder,
                error.strerror,
            )
            return
        if self._used_bytes is None or self._used_bytes + len(stored) > self.limit_bytes:
            self._evict()
        else:
            self._used_bytes += len(stored)

    @contextlib.contextmanager
    def on_behalf_of(self, owner: str) -> Iterator[None]:
        """Lists every entry that is read or written within this under `owner`, a hash of data."""
        outer, self._owner = self._owner, (self._list(owner), self._keys_of(owner))
        try:
            yield
        finally:
            self._owner = outer

    def drop(self, owner: str) -> int:
        """Removes the entries that are listed under `owner`, and says how many were there."""
        paths = [path for path in map(self._path, self._keys_of(owner)) if path.exists()]
        try:
            for path in (*paths, self._list(owner)):
                path.unlink(missing_ok=True)
        except OSError as error:
            raise UserError(
                f"Cannot remove features from {self.folder} ({error.strerror}). Check its rights."
            ) from error
        self._used_bytes = None
        return len(paths)

    def _note(self, key: str) -> None:
        if self._owner and self.limit_bytes and key not in self._owner[1]:
            listing, keys = self._owner
            listing.parent.mkdir(parents=True, exist_ok=True)
            with listing.open("a") as file:
                file.write(f"{key}\n")
            keys.add(key)

    def _list(self, owner: str) -> Path:
        return self.folder / "owners" / f"{owner}.txt"

    def _keys_of(self, owner: str) -> set[str]:
        try:
            keys = self._list(owner).read_text(errors="replace").split()
        except OSError:
            return set()
        return {key for key in keys if re.fullmatch(r"[\w-]+(/[\w-]+)*", key)}  # none leads outside

    def _path(self, key: str) -> Path:
        return self.folder / f"{key}.npy"

    def _evict(self) -> None:
        entries = []
        for path in self.folder.rglob("*.npy"):
            with contextlib.suppress(OSError):  # another run may be evicting too
                stat = path.stat()
                entries.append((stat.st_mtime_ns, stat.st_size, path))
        self._used_bytes = sum(size for _, size, _ in entries)
        if self._used_bytes <= self.limit_bytes:
            return
        for _, size, path in sorted(entries):
            # Going a tenth below the limit keeps these scans rare.
            if self._used_bytes <= 0.9 * self.limit_bytes:
                break
            path.unlink(missing_ok=True)
            self._used_bytes -= size


def _checksum(data: bytes) -> bytes:
    return zlib.crc32(data).to_bytes(4, "little")
