"""Snapshots on disk, through Orbax: written in the background, and whole or not at all."""

import errno
import json
import logging
import os
import re
import uuid
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import jax
import numpy as np
import orbax.checkpoint as ocp
from etils import epath

from comem_jax.common.errors import UserError
from comem_jax.common.snapshots import Snapshot
from comem_jax.devices import hosts
from comem_jax.runs.storage.migrations import FORMAT_VERSION, MIGRATIONS

logger = logging.getLogger(__name__)

_NAME = r"task-(\d+)(?:-step-(\d+))?"
_MISPLACED = (FileNotFoundError, IsADirectoryError, NotADirectoryError)
_OF_DAMAGE = {errno.ENOENT, errno.EISDIR, errno.ENOTDIR, errno.EINVAL}


class Mark(NamedTuple):
    """A point in a run: how many tasks are finished, and how many steps of the next."""

    tasks: int
    steps: int = 0

    def __str__(self) -> str:
        return f"task-{self.tasks:04d}" + (f"-step-{self.steps:08d}" if self.steps else "")


class DamagedCheckpoint(UserError):
    """A checkpoint that cannot be read, or whose content is not what was written."""


class Checkpoints:
    """A folder of checkpoints. Those at a task's end are all kept."""

    def __init__(self, folder: epath.Path) -> None:
        self.folder = folder
        self._checkpointer = _checkpointer()

    @hosts.from_lead
    def marks(self) -> list[Mark]:
        """The complete checkpoints, oldest first."""
        found = []
        for path in self.folder.iterdir() if self.folder.exists() else ():
            match = re.fullmatch(_NAME, path.name)
            if match and self._is_complete(path):
                found.append(Mark(int(match[1]), int(match[2] or 0)))
        return sorted(found)

    @hosts.from_lead
    def save(self, mark: Mark, snapshot: Snapshot) -> None:
        """Starts a save, once the one before it is done. The arrays must not change meanwhile."""
        self._save(str(mark), snapshot)

    def replace(self, mark: Mark, snapshot: Snapshot) -> None:
        """Rewrites a checkpoint in a local folder. The old one stays until the new one is whole."""
        self._save(f"new-{mark}", snapshot)
        self.wait()
        self.finish_replacing()

    def is_half_replaced(self) -> bool:
        return any(self.folder.glob("new-task-*")) or any(self.folder.glob("old-task-*"))

    def finish_replacing(self) -> None:
        """Also after a `replace` that was killed at any point."""
        for new in list(self.folder.glob("new-task-*")):
            if not re.fullmatch(_NAME, name := new.name.removeprefix("new-")):
                new.rmtree()  # Orbax had not finished it
                continue
            if (self.folder / name).exists() and (self.folder / f"old-{name}").exists():
                # The run went on without it, and has since made another of that name.
                logger.warning("%s is left from an edit that was cut short, and set aside.", new)
                self._set_aside(new, name)
                continue
            (self.folder / "revision").write_text(uuid.uuid4().hex)
            if (self.folder / name).exists():
                (self.folder / name).rename(self.folder / f"old-{name}")
            new.rename(self.folder / name)
        for old in list(self.folder.glob("old-task-*")):
            old.rmtree()

    @hosts.from_lead
    def revision(self) -> str:
        """Changes whenever a checkpoint is replaced."""
        path = self.folder / "revision"
        return path.read_text() if path.exists() else ""

    @hosts.from_lead
    def remove(self, mark: Mark) -> None:
        self._remove(self.folder / str(mark))

    @hosts.from_lead
    def wait(self) -> None:
        """Blocks until the last save is on disk."""
        self._guarded(self._checkpointer.wait_until_finished)

    @hosts.from_lead
    def load(self, mark: Mark) -> Snapshot:
        """Reads and verifies one checkpoint, as NumPy arrays, which suit any mesh."""
        path = self.folder / str(mark)
        try:
            with self._readable(path) as local:
                header = self._restore(local, header=ocp.args.JsonRestore())
                if header["format"] > FORMAT_VERSION:
                    raise UserError(
                        f"{path} is in format {header['format']}, and this version of comem-jax "
                        f"reads up to {FORMAT_VERSION}. Upgrade comem-jax; nothing was changed."
                    )
                snapshot = _verified(header, self._restore(local, arrays=ocp.args.PyTreeRestore()))
        except (UserError, MemoryError):
            raise
        except Exception as error:  # damage shows as almost any error, from several libraries
            if cause := _failure_to_read(error):
                raise UserError(
                    f"Cannot read {path} ({cause}). Nothing was changed: check its rights and "
                    "its disk, and run the same command again."
                ) from error
            raise DamagedCheckpoint(
                f"The checkpoint {path} is damaged ({_brief(error)})."
            ) from error
        for version in range(header["format"], FORMAT_VERSION):
            snapshot = MIGRATIONS[version](snapshot)
        return snapshot

    def load_newest(self, marks: list[Mark]) -> tuple[Mark, Snapshot] | None:
        """The last of `marks` that is whole; None if there are no marks."""
        for mark in reversed(marks):
            try:
                return mark, self.load(mark)
            except DamagedCheckpoint as error:
                if mark == marks[0]:
                    raise DamagedCheckpoint(
                        f"{error} There is no earlier one. Restore it, or use a new workdir."
                    ) from error
                logger.warning("%s Falling back to the one before it.", error)
        return None

    @hosts.from_lead
    def set_aside(self, mark: Mark) -> None:
        """Renames a checkpoint that could not be read. It may yet be of use to someone."""
        self._set_aside(self.folder / str(mark), str(mark))

    @hosts.from_lead
    def prune(self, keep: int) -> None:
        """Removes what a killed save left, and mid-task checkpoints not among the last `keep`."""
        self.wait()
        kept = {str(mark) for mark in self.marks()[-keep:]}
        for path in list(self.folder.glob("task-*")):
            disposable = re.fullmatch(rf"task-\d+-step-\d+|{_NAME}\.orbax-.*", path.name)
            if disposable and path.name not in kept:
                self._remove(path)

    def _set_aside(self, path: epath.Path, name: str) -> None:
        copies = len(list(self.folder.glob(f"damaged-{name}-*")))
        path.rename(self.folder / f"damaged-{name}-{copies + 1}")

    def _save(self, name: str, snapshot: Snapshot) -> None:
        self.wait()
        arrays = snapshot.arrays
        manifest = {name: [a.dtype.name, a.shape, _checksum(a)] for name, a in arrays.items()}
        content = json.dumps({"arrays": manifest, "facts": snapshot.facts})
        header = {
            "format": FORMAT_VERSION,
            "crc32": zlib.crc32(content.encode()),
            **json.loads(content),
        }
        items = ocp.args.Composite(
            header=ocp.args.JsonSave(header),
            # Orbax refuses an empty array; the manifest says all that there is to say of one.
            arrays=ocp.args.PyTreeSave({name: a for name, a in arrays.items() if a.size}),
        )
        self._guarded(lambda: self._write(self.folder / name, items))

    def _is_complete(self, path: epath.Path) -> bool:
        """Orbax renames a checkpoint into place. One with its own name is whole, or damaged."""
        return path.is_dir()

    def _write(self, path: epath.Path, items: ocp.args.Composite) -> None:
        self._checkpointer.save(path, items, force=True)

    @contextmanager
    def _readable(self, path: epath.Path) -> Iterator[epath.Path]:
        yield path

    def _remove(self, path: epath.Path) -> None:
        path.rmtree()

    def _restore(self, path: epath.Path, **item: Any) -> Any:
        [name] = item
        return self._checkpointer.restore(path, ocp.args.Composite(**item))[name]

    def _guarded(self, write: Callable[[], Any]) -> None:
        try:
            write()
        except (OSError, ValueError) as error:  # TensorStore reports a full disk as a ValueError
            raise UserError(
                f"Cannot write a checkpoint in {self.folder} ({_brief(error)}). The earlier ones "
                "are whole: free some space, and run the same command to go on."
            ) from error


def _checkpointer() -> ocp.AsyncCheckpointer:
    """One that waits for no other host: only the lead writes, and it holds every array whole."""
    host = jax.process_index()
    alone = ocp.options.MultiprocessingOptions(primary_host=host, active_processes={host})
    registry = ocp.handlers.DefaultCheckpointHandlerRegistry()
    for item, handler, uses in (
        ("header", ocp.JsonCheckpointHandler, (ocp.args.JsonSave, ocp.args.JsonRestore)),
        ("arrays", ocp.PyTreeCheckpointHandler, (ocp.args.PyTreeSave, ocp.args.PyTreeRestore)),
    ):
        instance = handler(multiprocessing_options=alone)
        for use in uses:
            registry.add(item, use, instance)
    composite = ocp.CompositeCheckpointHandler(
        composite_options=ocp.CompositeOptions(alone), handler_registry=registry
    )
    return ocp.AsyncCheckpointer(composite, multiprocessing_options=alone)


def _verified(header: dict[str, Any], stored: dict[str, Any]) -> Snapshot:
    content = json.dumps({"arrays": header["arrays"], "facts": header["facts"]})
    if zlib.crc32(content.encode()) != header["crc32"]:
        raise ValueError("its header fails its checksum")
    arrays = {}
    for name, (dtype, shape, checksum) in header["arrays"].items():
        arrays[name] = np.asarray(stored[name] if all(shape) else np.empty(shape), dtype)
        if _checksum(arrays[name]) != checksum:
            raise ValueError(f"{name} fails its checksum")
    return Snapshot(arrays, header["facts"])


def _checksum(array: np.ndarray) -> int:
    return zlib.crc32(array.tobytes())


def _failure_to_read(error: BaseException) -> str | None:
    """What the system said, if the fault is not in the files. TensorStore passes on only that."""
    for code in errno.errorcode.keys() - _OF_DAMAGE:
        if os.strerror(code) in str(error):
            return os.strerror(code)
    if isinstance(error, OSError) and not isinstance(error, _MISPLACED):
        return _brief(error)
    return _failure_to_read(error.__cause__) if error.__cause__ else None


def _brief(error: BaseException) -> str:
    full = re.search("No space left on device|Disk quota exceeded|File too large", str(error))
    return full[0] if full else f"{type(error).__name__}: {str(error).partition(chr(10))[0][:120]}"
