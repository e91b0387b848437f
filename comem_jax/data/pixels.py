"""Gives batches of resized images, and keeps them for later passes as far as they fit.

They are in one temporary file with no name, so nothing is left however the process ends.
"""

import shutil
import tempfile
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, wait
from contextlib import contextmanager
from functools import cached_property
from io import FileIO
from itertools import islice
from typing import NamedTuple

import numpy as np

from comem_jax.data import workers
from comem_jax.data.examples import ImageSource
from comem_jax.data.images import BadImage, Resizing
from comem_jax.data.keys import KEY, Keyed, as_keys
from comem_jax.data.workers import NOWHERE, Opened, Preread

_CHUNK = 32  # images that a worker takes at once


class _Chunk(NamedTuple):
    """Images that a worker has in hand."""

    future: Future
    slots: list[int]


class _Window(NamedTuple):
    """Some batches, whose images have all been asked for."""

    batches: list[np.ndarray]
    rows: np.ndarray  # of the images, rising
    slots: np.ndarray  # for each of those
    chunks: list[_Chunk]
    absent: np.ndarray  # the positions in `rows` that the chunks decode, in order


class Pixels:
    """Decodes images ahead of their use. The results never depend on the number of workers.

    Args:
        resizing: None to check images only.
        limit_bytes: the most to keep; and never more than half of the free temporary space.
    """

    def __init__(self, resizing: Resizing | None = None, limit_bytes: int = 0) -> None:
        self._resizing, self._limit_bytes = resizing, limit_bytes
        self._shape = (resizing.size, resizing.size, 3) if resizing else (1,)
        self._slot_bytes = int(np.prod(self._shape))
        self._lock = threading.Lock()
        self._kept: dict[bytes, int] = {}  # slots, by key
        self._free: list[int] = []
        self._slot_count = self._capacity = 0

    def screen(
        self,
        sources: Iterable[ImageSource],
        task_size: int,
        needed: Callable[[np.ndarray], np.ndarray] | None = None,
    ) -> Generator[Opened | BadImage]:
        """Yields each image's hash or fault, and keeps its pixels, so that it is read only once.

        Args:
            needed: tells from keys whose pixels will be of use. A large task does not ask.
        """
        sources, chunks = iter(sources), deque[_Chunk]()
        in_processes = workers.uses_processes(task_size)

        def started(some: list) -> _Chunk:
            room = self._capacity - len(self._kept) - sum(len(chunk.slots) for chunk in chunks)
            wanted = np.arange(len(some)) < room
            if needed and room > 0 and not in_processes:
                some = [Preread.of(source, is_hashed=True) for source in some]
                wanted &= needed(as_keys(each.digest or bytes(KEY.itemsize) for each in some))
            slots = np.full(len(some), NOWHERE)
            slots[wanted] = self._claim(int(wanted.sum()))
            target = self._target if wanted.any() else None
            return _Chunk(
                workers.submit(some, slots.tolist(), target, in_processes), slots.tolist()
            )

        try:
            while (some := list(islice(sources, _CHUNK))) or chunks:
                if some:
                    chunks.append(started(some))
                if not some or len(chunks) > 4 * workers.cores():
                    found = workers.finished(chunks[0].future)
                    self._settle([chunks.popleft()])
                    yield from found
        finally:
            self._settle(chunks)

    def batches(
        self, images: Keyed[ImageSource], batches: Iterable[np.ndarray], window: int = 0
    ) -> Generator[np.ndarray]:
        """Yields uint8 [B, size, size, 3] for each of `batches`, which are rows of `images`.

        Args:
            window: so many images are read together, in the order of their rows.
        """
        windows = deque[_Window]()
        try:
            for some in _grouped(batches, max(window, 4 * _CHUNK * workers.cores())):
                windows.append(self._request(images, some))
                if len(windows) > 1:
                    yield from self._serve(images, windows[0])
                    self._settle(windows.popleft().chunks)
            for last in windows:
                yield from self._serve(images, last)
        finally:
            self._settle(chunk for each in windows for chunk in each.chunks)

    @contextmanager
    def keeping(self) -> Iterator[None]:
        """Keeps pixels within this block, and only there. No batch may outlive it."""
        room = min(self._limit_bytes, shutil.disk_usage(tempfile.gettempdir()).free // 2)
        self._capacity = room // self._slot_bytes
        try:
            yield
        finally:
            if file := vars(self).pop("_file", None):
                file.close()
            self._kept, self._free, self._slot_count, self._capacity = {}, [], 0, 0

    def release(self, keys: np.ndarray) -> None:
        """Lets go of those images, which makes room for others."""
        with self._lock:
            slots = (self._kept.pop(key, NOWHERE) for key in (keys.tolist() if self._kept else ()))
            self._free += [slot for slot in slots if slot != NOWHERE]

    @cached_property
    def _file(self) -> FileIO:
        return tempfile.TemporaryFile(buffering=0)

    @property
    def _target(self) -> workers.Target:
        assert self._resizing
        with self._lock:
            return workers.Target(self._file, self._resizing)

    def _request(self, images: Keyed[ImageSource], batches: list[np.ndarray]) -> _Window:
        rows = np.unique(np.concatenate(batches))
        slots = np.array([self._kept.get(key, NOWHERE) for key in images.keys[rows].tolist()])
        absent, chunks = np.flatnonzero(slots == NOWHERE), []
        slots[absent] = self._claim(len(absent))
        size = min(_CHUNK, len(absent) // workers.cores() + 1)
        for start in range(0, len(absent), size):
            some = absent[start : start + size]
            sources, taken = [images[row] for row in rows[some].tolist()], slots[some].tolist()
            future = workers.submit(
                sources, taken, self._target, workers.uses_processes(len(images))
            )
            chunks.append(_Chunk(future, taken))
        return _Window(batches, rows, slots, chunks, absent)

    def _serve(self, images: Keyed[ImageSource], window: _Window) -> Iterator[np.ndarray]:
        chunks, decoded = iter(window.chunks), 0
        for batch in window.batches:
            positions = np.searchsorted(window.rows, batch)
            while decoded < np.searchsorted(window.absent, positions.max(), side="right"):
                found = workers.finished(next(chunks).future)
                _check(found, images, window.rows[window.absent[decoded : decoded + len(found)]])
                decoded += len(found)
            yield self._read(window.slots[positions].tolist())

    def _read(self, slots: Sequence[int]) -> np.ndarray:
        pixels = np.empty((len(slots), *self._shape), np.uint8)
        with workers.file_lock:
            for image, slot in zip(pixels, slots, strict=True):
                self._file.seek(slot * self._slot_bytes)
                self._file.readinto(image.data)
        return pixels

    def _claim(self, count: int) -> list[int]:
        with self._lock:
            reused = [self._free.pop() for _ in range(min(count, len(self._free)))]
            first, self._slot_count = self._slot_count, self._slot_count + count - len(reused)
            return [*reused, *range(first, self._slot_count)]

    def _settle(self, chunks: Iterable[_Chunk]) -> None:
        """Keeps the chunks' pixels while there is room, and frees the other slots."""
        chunks = list(chunks)
        # A slot is free only once no worker can write to it.
        wait([chunk.future for chunk in chunks if not chunk.future.cancel()])
        with self._lock:
            for future, slots in chunks:
                has_failed = future.cancelled() or future.exception()
                for slot, found in zip(
                    slots, slots if has_failed else future.result(), strict=True
                ):
                    key = found.digest[: KEY.itemsize] if isinstance(found, Opened) else b""
                    if slot == NOWHERE:
                        continue
                    if key and key not in self._kept and len(self._kept) < self._capacity:
                        self._kept[key] = slot
                    else:
                        self._free.append(slot)


def _grouped(batches: Iterable[np.ndarray], size: int) -> Iterator[list[np.ndarray]]:
    group, count = [], 0
    for batch in batches:
        group.append(batch)
        if (count := count + len(batch)) >= size:
            yield group
            group, count = [], 0
    if group:
        yield group


def _check(found: Sequence[Opened | BadImage], images: Keyed, rows: np.ndarray) -> None:
    """Refuses an image that is not what it was, or its features would be kept under a wrong key."""
    for each, row, key in zip(found, rows.tolist(), images.keys[rows].tolist(), strict=True):
        if isinstance(each, BadImage):
            raise each
        if not each.digest.startswith(key):
            raise BadImage(
                images[row], "changed while it was in use", "Run the same command again."
            )
