"""Remembers how a large task was read and screened, so that the next start opens none of it.

An entry holds while the task's files keep their sizes and times, as `make` and git assume too.
"""

import hashlib
import json
import logging
import os
import re
import uuid
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache
from pathlib import Path
from tokenize import TokenError
from typing import IO, Any

import numpy as np
import PIL

from comem_jax.data.examples import Origin, Task
from comem_jax.data.files.folders import walk
from comem_jax.data.images import ImageFile
from comem_jax.data.spooled import Records, Spooled, can_be_spooled, fingerprint, spooled
from comem_jax.data.workers import LARGE
from comem_jax.devices import hosts

logger = logging.getLogger(__name__)

SUFFIX = ".task"
_ALIGNMENT = 64  # bytes; each array starts at a multiple
_SPLITS = ("train", "val", "test", "unseen")
# Why an image or a row was skipped, if that cannot change while its file stays the same.
_LASTING = re.compile(
    r": (missing|empty|not an image|truncated or damaged|no \w+|(more|larger) than .*)$"
)
_DAMAGE = (ValueError, EOFError, KeyError, TypeError, IndexError, SyntaxError, TokenError)


class Catalog:
    """A folder with a file for each task: its facts as JSON, then arrays, all in NumPy's format.

    Args:
        written: is told the size of each new file.
    """

    def __init__(self, folder: Path, written: Callable[[int], None] = lambda _: None) -> None:
        self.folder, self._written = folder, written

    def remembered(
        self,
        paths: Sequence[Path],
        how: object,
        screened_splits: Sequence[str],
        read: Callable[[], Task],
        screen: Callable[[Task], Task],
    ) -> Task:
        """`screen(read())`, of the task at `paths`. `repr(how)` has all else that counts."""
        file = (
            self.folder
            / f"{_hash(paths[0])}-{_hash((paths, how, screened_splits, _readers()))}{SUFFIX}"
        )
        stamp = _stamp(_files_in(paths))
        known = _load(file, stamp)
        if all(hosts.from_each(lambda: known is not None)) and known:
            return known
        task = read()
        splits = [getattr(task, name) for name in _SPLITS]
        if sum(map(len, splits)) < LARGE or not all(map(can_be_spooled, splits)):
            return screen(task)
        outside = sorted(_outside(task, paths))
        facts = {"stamp": stamp, "outside": outside, "outside_stamp": _stamp(_listed(outside))}
        if "train" not in screened_splits:  # it is not wanted, and may have been forgotten
            task = replace(task, train=[])
        task = screen(task)
        if all(_LASTING.search(cause) for cause in task.origin.skipped):
            with suppress(OSError):  # the feature cache is in the same place, and will say so
                self._written(_save(file, task, facts))
        return task

    def drop(self, owners: Collection[str], paths: Iterable[str] = ()) -> int:
        """Removes the tasks at `paths`, and those with a split whose fingerprint is in `owners`."""
        prefixes, count = tuple(_hash(Path(path)) for path in paths), 0
        for unfinished in self.folder.glob("*.partial"):
            unfinished.unlink(missing_ok=True)
        for file in self.folder.glob(f"*{SUFFIX}"):
            try:
                with file.open("rb") as opened:
                    is_theirs = any(s["fingerprint"] in owners for s in _facts(opened)["splits"])
            except _DAMAGE:
                is_theirs = True
            if is_theirs or file.name.startswith(prefixes):
                file.unlink(missing_ok=True)
                count += 1
        return count


def _save(file: Path, task: Task, facts: dict[str, Any]) -> int:
    given = {id(split): split for split in (getattr(task, name) for name in _SPLITS)}
    splits = [spooled(split) for split in given.values()]  # val and test may be one
    if not task.train:  # the records that they share with it have its texts too
        splits = [replace(Spooled.of(split), digests=split.digests) for split in splits]
    tables = {id(split.records): split.records for split in splits}
    arrays = [array for records in tables.values() for array in records[1:]]
    for split in splits:
        arrays += [split.rows, np.zeros(0) if split.digests is None else split.digests]
    facts = facts | {
        "task": {"name": task.name, "source": task.source, "kind": task.kind},
        "origin": task.origin,
        "paths": [list(map(str, records.paths)) for records in tables.values()],
        "splits": [
            {
                "records": list(tables).index(id(split.records)),
                "fingerprint": "" if split.digests is None else fingerprint(split),
            }
            for split in splits
        ],
        "roles": [list(given).index(id(getattr(task, name))) for name in _SPLITS],
    }
    arrays.insert(0, np.frombuffer(json.dumps(facts).encode(), np.uint8))
    partial = file.with_suffix(f".{uuid.uuid4().hex}.partial")
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        with partial.open("wb") as opened:
            for array in (*arrays, _checksums(arrays)):
                np.save(opened, array, allow_pickle=False)
                opened.write(bytes(-opened.tell() % _ALIGNMENT))
        partial.replace(file)
    finally:
        partial.unlink(missing_ok=True)
    return file.stat().st_size


def _load(file: Path, stamp: str) -> Task | None:
    try:
        with file.open("rb") as opened:
            *arrays, checksums = _mapped_arrays(opened)
        if not np.array_equal(_checksums(arrays), checksums):
            raise ValueError
    except OSError:
        return None
    except _DAMAGE:
        logger.warning("The cache entry %s is damaged, so its task is read again.", file)
        return None
    rest = iter(arrays)  # in the order of `_save`
    facts = json.loads(next(rest).tobytes())
    if (stamp, _stamp(_listed(facts["outside"]))) != (facts["stamp"], facts["outside_stamp"]):
        return None
    with suppress(OSError):
        os.utime(file)
    tables = [
        Records(list(map(Path, paths)), *(next(rest) for _ in Records._fields[1:]))
        for paths in facts["paths"]
    ]
    splits = []
    for described in facts["splits"]:
        rows, digests = next(rest), next(rest)
        hashes = digests if len(digests) else None
        splits.append(Spooled(tables[described["records"]], rows, hashes, described["fingerprint"]))
    format_, notes, skipped, usable, ignored, template, folders, *rest = facts["origin"]
    origin = Origin(
        format_,
        tuple(notes),
        tuple(skipped),
        usable,
        tuple(map(tuple, ignored)),
        template,
        tuple(folders),
        *map(tuple, rest),
    )
    roles = {name: splits[index] for name, index in zip(_SPLITS, facts["roles"], strict=True)}
    return Task(origin=origin, **roles, **facts["task"])


def _facts(file: IO[bytes]) -> dict[str, Any]:
    return json.loads(next(_mapped_arrays(file), np.zeros(0)).tobytes())


def _mapped_arrays(file: IO[bytes]) -> Iterator[np.ndarray]:
    content = np.asarray(np.memmap(file, np.uint8, "r"))
    file.seek(0)
    while file.tell() < len(content):
        np.lib.format.read_magic(file)
        shape, _, dtype = np.lib.format.read_array_header_1_0(file)
        yield np.frombuffer(content, dtype, max(shape[0], 0), file.tell())
        end = file.tell() + max(shape[0], 0) * dtype.itemsize
        file.seek(end + -end % _ALIGNMENT)


def _checksums(arrays: Iterable[np.ndarray]) -> np.ndarray:
    return np.array(
        [zlib.crc32(a.view(np.uint8).data, zlib.crc32(a.dtype.str.encode())) for a in arrays]
    )


def _outside(task: Task, paths: Sequence[Path]) -> set[str]:
    """The other folders that have some of its files, or would if they were not missing."""
    splits = (getattr(task, name) for name in _SPLITS)
    listed = (split for split in splits if not isinstance(split, Spooled))  # else they are shards
    images = (example.image for split in listed for example in split)
    folders = {os.path.dirname(image) for image in images if isinstance(image, ImageFile)}  # noqa: PTH120
    folders |= set(task.origin.folders)
    real = [path.resolve() for path in paths]
    return {name for name in folders if not any(map(Path(name).resolve().is_relative_to, real))}


def _files_in(paths: Iterable[Path]) -> Iterator[str]:
    """Every file of a task, and those above it that name its classes or its template."""
    for path in paths:
        yield from (str(file) for above in path.parents[:2] for file in sorted(above.glob("*.txt")))
        if not path.is_dir():
            yield str(path)
        for folder, names in walk(path):
            top = str(folder)
            yield from (f"{top}/{name}" for name in sorted(names))


def _listed(folders: Iterable[str]) -> Iterator[str]:
    for folder in folders:
        with suppress(OSError), os.scandir(folder) as entries:
            yield from sorted(entry.path for entry in entries if not entry.is_dir())


def _stamp(files: Iterable[str]) -> str:
    digest = hashlib.sha256()
    for file in files:
        with suppress(OSError):
            found = os.stat(file)  # noqa: PTH116
            times = f"{found.st_size} {found.st_mtime_ns} {found.st_ctime_ns}\0"
            digest.update(os.fsencode(file) + b"\0" + times.encode())
    return digest.hexdigest()


@cache
def _readers() -> str:
    """A hash of the code that reads, as another version may read the same files otherwise."""
    return _hash(
        [file.read_bytes() for file in sorted(Path(__file__).parent.rglob("*.py"))]
        + [PIL.__version__.encode()]
    )


def _hash(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:16]
