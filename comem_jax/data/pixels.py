"""Gives batches of resized images, and keeps them for later passes as far as they fit.

They are in one temporary file with no name, so nothing is left however the process ends.
"""

import math
import mmap
import shutil
import tempfile
import threading
import weakref
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from functools import cache, cached_property
from io import FileIO
from itertools import islice
from typing import NamedTuple

import numpy as np

from comem_jax.data import workers
from comem_jax.data.examples import ImageSource
from comem_jax.data.images import BadImage, Resizing
from comem_jax.data.keys import KEY, Keyed, KeySet, as_keys
from comem_jax.data.workers import NOWHERE, Opened, Preread

_ALIGNMENT = 64  # bytes
_CHUNK = 32  # images that a worker takes at once


class _Chunk(NamedTuple):
    """Images that a worker has in hand."""

    future: Future
    slots: list[int]

    def keys_by_slot(self) -> Iterator[tuple[int, bytes]]:
        """Once it has ended, each slot with the key of the image in it; empty if there is none."""
        has_failed = self.future.cancelled() or self.future.exception()
        results = [None] * len(self.slots) if has_failed else self.future.result()
        for slot, found in zip(self.slots, results, strict=True):
            if slot != NOWHERE:
                yield slot, found.digest[: KEY.itemsize] if isinstance(found, Opened) else b""


class _Window(NamedTuple):
    """Some batches, whose images have all been asked for."""

    batches: list[np.ndarray]
    rows: np.ndarray  # of the images, rising
    slots: np.ndarray  # for each of those
    chunks: list[_Chunk]
    absent: np.ndarray  # the positions in `rows` that the chunks decode, in order


class _Store:
    """A file of slots, each of which holds an image's pixels. It goes when nothing refers to it."""

    def __init__(self, resizing: Resizing | None, limit_bytes: int) -> None:
        self._resizing = resizing
        self._shape = (resizing.size, resizing.size, 3) if resizing else (1,)
        self._slot_bytes = math.prod(self._shape)
        self.capacity = limit_bytes // self._slot_bytes
        self.kept: dict[bytes, int] = {}  # slots, by key
        self._free: list[int] = []
        self._mapped = np.zeros(0, np.uint8)
        self._slot_count, self._lock = 0, threading.Lock()

    @cached_property
    def _file(self) -> FileIO:
        weakref.finalize(self, (file := tempfile.TemporaryFile(buffering=0)).close)  # noqa: SIM115
        return file

    @property
    def target(self) -> workers.Target:
        assert self._resizing
        with self._lock:
            return workers.Target(self._file, self._resizing)

    def read(self, slots: np.ndarray) -> np.ndarray:
        """Copies the slots out, on several threads, since fresh memory is slow to touch."""
        if len(images := self._mapped) <= slots.max():
            content = mmap.mmap(self._file.fileno(), 0, access=mmap.ACCESS_READ)
            shape = (len(content) // self._slot_bytes, *self._shape)
            images = self._mapped = np.ndarray(shape, np.uint8, content)
        pixels = _aligned((len(slots), *self._shape))

        def copy(start: int) -> None:
            some = slice(start, start + _CHUNK)
            np.take(images, slots[some], axis=0, out=pixels[some], mode="clip")  # needs no buffer

        list(_copiers().map(copy, range(0, len(slots), _CHUNK)))
        return pixels

    def claim(self, count: int) -> list[int]:
        with self._lock:
            reused = [self._free.pop() for _ in range(min(count, len(self._free)))]
            first, self._slot_count = self._slot_count, self._slot_count + count - len(reused)
            return [*reused, *range(first, self._slot_count)]

    def settle(self, chunks: Iterable[_Chunk]) -> None:
        """Keeps the chunks' pixels while there is room, and frees their other slots."""
        chunks = list(chunks)
        # A slot is free only once no worker can write to it.
        wait([chunk.future for chunk in chunks if not chunk.future.cancel()])
        with self._lock:
            for slot, key in (pair for chunk in chunks for pair in chunk.keys_by_slot()):
                if key and key not in self.kept and len(self.kept) < self.capacity:
                    self.kept[key] = slot
                else:
                    self._free.append(slot)

    def release(self, keys: Iterable[bytes]) -> None:
        with self._lock:
            self._free += [self.kept.pop(key) for key in keys if key in self.kept]


class Pixels:
    """Decodes images ahead of their use. The results never depend on the number of workers.

    Args:
        resizing: None to check images only.
        limit_bytes: the most to keep; and never more than half of the free temporary space.
    """

    def __init__(self, resizing: Resizing | None = None, limit_bytes: int = 0) -> None:
        self._resizing, self._limit_bytes = resizing, limit_bytes
        self._store = _Store(resizing, 0)

    @contextmanager
    def keeping(self) -> Iterator[None]:
        """Keeps pixels within this block, and only there."""
        room = min(self._limit_bytes, shutil.disk_usage(tempfile.gettempdir()).free // 2)
        self._store = _Store(self._resizing, room)
        try:
            yield
        finally:
            self._store = _Store(self._resizing, 0)

    def release(self, keys: np.ndarray) -> None:
        """Lets go of those images, which makes room for others."""
        self._store.release(map(bytes, keys) if self._store.kept else ())

    def screen(
        self,
        sources: Iterable[ImageSource],
        task_size: int,
        unneeded: Callable[[], KeySet] | None = None,
    ) -> Generator[Opened | BadImage]:
        """Yields each image's hash or fault, and keeps its pixels, so that it is read only once.

        Args:
            unneeded: gives the keys whose pixels will be of no use. A large task does not ask.
        """
        store, sources, chunks = self._store, iter(sources), deque[_Chunk]()
        in_processes = workers.uses_processes(task_size)
        spared = unneeded() if unneeded and store.capacity and not in_processes else None

        def started(some: list) -> _Chunk:
            room = store.capacity - len(store.kept) - sum(len(chunk.slots) for chunk in chunks)
            wanted = np.arange(len(some)) < room
            if spared:
                some = [Preread.of(source, is_hashed=True) for source in some]
                wanted &= ~spared.has(as_keys(each.digest or bytes(KEY.itemsize) for each in some))
            slots = np.full(len(some), NOWHERE)
            slots[wanted] = store.claim(int(wanted.sum()))
            target = store.target if wanted.any() else None
            return _Chunk(
                workers.submit(some, slots.tolist(), target, in_processes), slots.tolist()
            )

        try:
            while (some := list(islice(sources, _CHUNK))) or chunks:
                if some:
                    chunks.append(started(some))
                if not some or len(chunks) > 4 * workers.cores():
                    found = workers.finished(chunks[0].future)
                    store.settle([chunks.popleft()])
                    yield from found
        finally:
            store.settle(chunks)

    def batches(
        self, images: Keyed[ImageSource], batches: Iterable[np.ndarray], window: int = 0
    ) -> Generator[np.ndarray]:
        """Yields uint8 [B, size, size, 3] for each of `batches`, which are rows of `images`.

        Args:
            window: so many images are read together, in the order of their rows.
        """
        store, windows = self._store, deque[_Window]()
        try:
            for some in _grouped(batches, max(window, 4 * _CHUNK * workers.cores())):
                windows.append(_requested(store, images, some))
                if len(windows) > 1:
                    yield from _served(store, images, windows[0])
                    store.settle(windows.popleft().chunks)
            for last in windows:
                yield from _served(store, images, last)
        finally:
            store.settle(chunk for each in windows for chunk in each.chunks)


def _requested(store: _Store, images: Keyed[ImageSource], batches: list[np.ndarray]) -> _Window:
    """Has the workers begin on the batches' images that are not kept."""
    rows, in_processes = np.unique(np.concatenate(batches)), workers.uses_processes(len(images))
    slots = np.array([store.kept.get(key, NOWHERE) for key in images.keys[rows].tolist()])
    absent, chunks = np.flatnonzero(slots == NOWHERE), []
    slots[absent] = store.claim(len(absent))
    size = min(_CHUNK, len(absent) // workers.cores() + 1)
    for start in range(0, len(absent), size):
        some = absent[start : start + size]
        sources, taken = [images[row] for row in rows[some].tolist()], slots[some].tolist()
        chunks.append(_Chunk(workers.submit(sources, taken, store.target, in_processes), taken))
    return _Window(batches, rows, slots, chunks, absent)


def _served(store: _Store, images: Keyed[ImageSource], window: _Window) -> Iterator[np.ndarray]:
    """Yields each batch as soon as its own images are decoded."""
    chunks, decoded = iter(window.chunks), 0
    for batch in window.batches:
        positions = np.searchsorted(window.rows, batch)
        while decoded < np.searchsorted(window.absent, positions.max(), side="right"):
            found = workers.finished(next(chunks).future)
            _check(found, images, window.rows[window.absent[decoded : decoded + len(found)]])
            decoded += len(found)
        yield store.read(window.slots[positions])


@cache
def _copiers() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(min(workers.cores(), 16), thread_name_prefix="comem-copies")


def _aligned(shape: tuple[int, ...]) -> np.ndarray:
    """Empty uint8 pixels, placed so that JAX on a CPU takes them without a copy."""
    spare = np.empty(math.prod(shape) + _ALIGNMENT, np.uint8)
    return np.ndarray(shape, np.uint8, spare, -spare.ctypes.data % _ALIGNMENT)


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
