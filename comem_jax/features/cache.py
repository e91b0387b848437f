"""The on-disk store of features, shared between runs and capped in size."""

import logging
import os
import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import chain
from pathlib import Path

import jax
import numpy as np
import platformdirs

from comem_jax.common.errors import UserError
from comem_jax.data import catalog
from comem_jax.data.keys import KeyIndex, KeySet, as_keys
from comem_jax.devices.progress import progress_bar
from comem_jax.features import shards
from comem_jax.features.entries import read_entry, write_entry
from comem_jax.features.owners import Owner
from comem_jax.features.rows import Rows

logger = logging.getLogger(__name__)

_LARGEST_SHARD = 10**9  # bytes; and a sixteenth of the cache, since a shard is evicted whole
_MOVED_AT_ONCE = 256


def cache_root() -> Path:
    """The folder that `$COMEM_CACHE` names, or else one in the user's cache folder."""
    chosen = os.environ.get("COMEM_CACHE")
    return Path(chosen).expanduser() if chosen else platformdirs.user_cache_path("comem-jax")


def feature_cache(gigabytes: float) -> "FeatureCache":
    return FeatureCache(cache_root() / "features", int(gigabytes * 1e9))


def keep_compiled_code() -> None:
    """Turns on JAX's persistent cache for an accelerator, unless the user has set it up.

    Code for a CPU is tied to the processor that compiled it, and home folders are often shared.
    """
    # cuDNN's attention on several GPUs puts an address in the program, which differs every time.
    jax.config.update("jax_remove_custom_partitioning_ptr_from_cache_key", True)
    if jax.default_backend() != "cpu" and jax.config.values["jax_compilation_cache_dir"] is None:
        jax.config.update("jax_compilation_cache_dir", str(cache_root() / "compiled"))


class FeatureCache:
    """Rows by *column*, which says what made them, and by the key of their image or text.

    The shards that were used least recently go first. A cache that cannot be written costs time,
    never the run.

    Attributes:
        catalog: remembers how large tasks were read, within the same limit.
    """

    def __init__(self, folder: Path, limit_bytes: int) -> None:
        self.folder, self.limit_bytes = folder, limit_bytes
        self.catalog = catalog.Catalog(folder / "tasks", self._count)
        self._used_bytes: int | None = None  # counted at the first write
        self._writable = limit_bytes > 0
        self._owner: Owner | None = None
        self._growing: dict[str, shards.GrowingShard] = {}  # by column
        self._lock = threading.RLock()

    def find(self, column: str, rows: Rows) -> None:
        """Gives `rows` all that the cache has for them. The newest shard with a key counts."""
        index = KeyIndex(rows.keys)
        for shard in shards.shards_in(self._shard_folder(column), newest_first=True):
            if (shard.values.shape[1:], shard.values.dtype) != (rows.shape[1:], rows.dtype):
                continue
            positions, places = index.found_in(shard.entries["key"])
            if (is_new := rows.missing[positions]).any():
                rows.found_in(shard, positions[is_new], places[is_new])
                with suppress(OSError):
                    os.utime(shard.path)
        # They are listed before any is written, so that `drop` can always find them.
        if self._owner and self.limit_bytes:
            with suppress(OSError), self._lock:
                self._owner.note_keys(rows.keys)
        if rows.missing.any() and (self.folder / column).is_dir():
            self._move_entries(column, rows)

    def keys_in(self, column: str) -> KeySet:
        """The keys that the cache is likely to have. Nothing is checked or changed."""
        names = (path.parent.name + path.stem for path in (self.folder / column).glob("??/*.npy"))
        single = as_keys(
            bytes.fromhex(name) for name in names if re.fullmatch("[0-9a-f]{32}", name)
        )
        indexes = (shard.entries["key"] for shard in shards.shards_in(self._shard_folder(column)))
        return KeySet(chain([single], indexes))

    def keep(self, column: str, rows: Rows, positions: np.ndarray, values: np.ndarray) -> bool:
        """Gives `rows` the `values` for those positions, and says whether they are cached too."""
        # With more, it would only evict its own rows.
        if self._writable and rows.written_bytes + values.nbytes <= self.limit_bytes:
            with self._writing():
                before = (shard := self._shard_to_grow(column, rows)).nbytes
                rows.write_to(shard, positions, values)
                self._count(shard.nbytes - before)
                return True
        rows.hold(positions, values)
        return False

    def get(self, key: str) -> np.ndarray | None:
        """An array of any shape that was `put` under `key`, which is a relative path."""
        if (array := read_entry(path := self.folder / f"{key}.npy")) is not None:
            with suppress(OSError):
                path.touch()
                self._note_entry(key)
        return array

    def put(self, key: str, array: np.ndarray) -> None:
        if self._writable:
            with self._writing():
                self._note_entry(key)
                self._count(write_entry(self.folder / f"{key}.npy", array))

    @contextmanager
    def on_behalf_of(self, owner: str) -> Iterator[None]:
        """Lists all that is read or written within this under `owner`, a hash of data."""
        outer = self._owner, self._growing
        self._owner, self._growing = Owner(self.folder / "owners", owner), {}
        try:
            yield
        finally:
            self._owner, self._growing = outer

    def drop(self, owner: str) -> int:
        """Removes all that is listed under `owner`, and says how many rows and entries that was."""
        lists = Owner(self.folder / "owners", owner)
        entries = [p for name in lists.entries() if (p := self.folder / f"{name}.npy").exists()]
        keys, count = KeySet([lists.all_keys()]), len(entries)
        try:
            for folder in (self.folder / "shards").glob("*") if len(keys) else ():
                shards.remove_orphans(folder)
                for shard in shards.shards_in(folder, skips_unreadable=False):
                    if (unwanted := keys.has(shard.entries["key"])).any():
                        shards.rewrite_without(shard, unwanted)
                        count += int(unwanted.sum())
            self.catalog.drop([owner])
            for path in (*entries, *lists.files):
                path.unlink(missing_ok=True)
        except OSError as error:
            raise UserError(
                f"Cannot remove features from {self.folder} ({error.strerror}). Check its rights."
            ) from error
        self._used_bytes = None
        return count

    def stop_writing(self) -> None:
        self._writable = False

    def _shard_folder(self, column: str) -> Path:
        return self.folder / "shards" / column.replace("/", ".")

    def _entry_path(self, column: str, key: bytes) -> Path:
        return self.folder / f"{column}/{key.hex()[:2]}/{key.hex()[2:]}.npy"

    def _shard_to_grow(self, column: str, rows: Rows) -> shards.GrowingShard:
        shard, most = self._growing.get(column), min(_LARGEST_SHARD, self.limit_bytes // 16)
        # Only a shard that is newer than the damaged one takes its place.
        if not shard or shard.nbytes >= most or shard.is_removed or shard.begun < rows.damaged_at:
            shard = self._growing[column] = shards.GrowingShard(self._shard_folder(column))
        return shard

    def _move_entries(self, column: str, rows: Rows) -> None:
        """Moves into shards what a cache from before there were shards has for the missing rows."""
        missing = np.flatnonzero(rows.missing)
        with progress_bar(
            "converting the cache", len(missing), hidden=len(missing) < _MOVED_AT_ONCE
        ) as bar:
            for some in np.split(missing, range(_MOVED_AT_ONCE, len(missing), _MOVED_AT_ONCE)):
                paths = {at: self._entry_path(column, rows.keys[at].tobytes()) for at in some}
                found = {at: row for at in paths if (row := read_entry(paths[at])) is not None}
                if found and self.keep(
                    column, rows, np.array([*found]), np.stack([*found.values()])
                ):
                    for path in map(paths.__getitem__, found):
                        with suppress(OSError):  # a folder goes once it is empty
                            path.unlink()
                            path.parent.rmdir()
                            path.parent.parent.rmdir()
                bar.update(len(some))
        rows.fill_from(rows)

    def _note_entry(self, key: str) -> None:
        if self._owner and self.limit_bytes:
            self._owner.note_entry(key)

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            with self._lock:
                yield
        except OSError as error:
            self.stop_writing()
            logger.warning(
                "Cannot write to the feature cache %s (%s), so the next run will encode again. "
                "Free some space, or set COMEM_CACHE to another folder.",
                self.folder,
                error.strerror,
            )

    def _count(self, new_bytes: int) -> None:
        if self._used_bytes is None or self._used_bytes + new_bytes > self.limit_bytes:
            self._evict()
        else:
            self._used_bytes += new_bytes

    def _evict(self) -> None:
        files = []
        for path in self.folder.rglob("*"):
            if path.suffix in (".npy", ".partial", catalog.SUFFIX) and not path.name.endswith(
                shards.INDEX
            ):
                with suppress(OSError):  # another run may be evicting too
                    found, is_shard = path.stat(), path.name.endswith(shards.ROWS)
                    index = shards.index_of(path)
                    size = found.st_size + (
                        index.stat().st_size if is_shard and index.exists() else 0
                    )
                    files.append((found.st_mtime_ns, size, path, is_shard))
        self._used_bytes = sum(size for _, size, _, _ in files)
        if self._used_bytes <= self.limit_bytes:
            return
        for _, size, path, is_shard in sorted(files):
            # Going a tenth below the limit keeps these scans rare.
            if self._used_bytes <= 0.9 * self.limit_bytes:
                break
            shards.remove(path) if is_shard else path.unlink(missing_ok=True)
            self._used_bytes -= size
