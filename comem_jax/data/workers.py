"""Reads, hashes and decodes images on every core: in threads, or for many images in processes.

Nothing here imports JAX, so a process starts in a fraction of a second. loky starts them, as it
keeps them between passes and does not run the user's script again, which `multiprocessing` would.
"""

import hashlib
import os
import signal
import sys
import threading
import time
from collections.abc import Sequence
from concurrent.futures import BrokenExecutor, Future, ThreadPoolExecutor
from functools import cache
from multiprocessing.util import Finalize
from pathlib import Path
from typing import IO, NamedTuple, cast

import loky

from comem_jax.common.errors import UserError, temporary_space
from comem_jax.data.examples import ImageSource
from comem_jax.data.files.spans import Member, write_at
from comem_jax.data.images import (
    BadImage,
    ImageFile,
    Resizing,
    as_viewed,
    bare,
    is_nearly_black,
    is_plain,
    opened_image,
    read_image_bytes,
)

LARGE = 10_000  # images. With fewer, processes would take longer to start than they save.
NOWHERE = -1  # as a slot: only check that the image is whole
_IDLE_SECONDS = 300
_file_lock = threading.Lock()  # threads share one position in a target's file


class Opened(NamedTuple):
    """An image that can be used."""

    digest: bytes  # the SHA-256 of its file
    is_dark: bool


class Preread(NamedTuple):
    """An image whose bytes, or the failure to get them, are at hand."""

    name: str
    content: bytes | BadImage
    digest: bytes = b""

    @classmethod
    def of(cls, source: ImageSource, is_hashed: bool = False) -> "Preread":
        try:
            content = read_image_bytes(source)
        except BadImage as error:
            return cls("", error)
        return cls(str(source), content, hashlib.sha256(content).digest() if is_hashed else b"")


class Target(NamedTuple):
    """The file that takes the pixels, in slots of one size. They never pass through a pipe."""

    file: IO[bytes] | Path  # a worker process opens it by a path
    resizing: Resizing


@cache
def cores() -> int:
    """How many this process may use, within any container's or scheduler's limit."""
    return loky.cpu_count()


def uses_processes(images: int) -> bool:
    """Whether a task of that size gets processes. Only Linux lets them open a nameless file."""
    return images >= LARGE and sys.platform == "linux"


def submit(
    sources: Sequence[ImageSource | Preread],
    slots: Sequence[int],
    target: Target | None,
    in_processes: bool,
) -> Future:
    """Starts to open the images. `finished` gives the result.

    An image that can only be reached by reading up to it, as in Parquet, is read here, in order.
    """
    jobs = [source if _can_be_sent(source) else Preread.of(source) for source in map(bare, sources)]
    if target and in_processes and not isinstance(target.file, Path):
        target = target._replace(file=Path(f"/proc/{os.getpid()}/fd/{target.file.fileno()}"))
    return (_processes() if in_processes else _threads()).submit(_open_all, jobs, slots, target)


def finished(future: Future) -> list[Opened | BadImage]:
    try:
        return future.result()
    except BrokenExecutor as error:
        raise UserError(
            "A process that decodes images was killed, most likely for want of memory. Run the "
            "same command again; LOKY_MAX_CPU_COUNT=4 would start only four of them."
        ) from error


@cache
def _threads() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(cores(), thread_name_prefix="comem-images")


def _processes() -> loky.ProcessPoolExecutor:
    executor = loky.get_reusable_executor(
        cores(),
        timeout=_IDLE_SECONDS,
        initializer=_serve,
        initargs=(os.getpid(),),
        env={"OPENBLAS_NUM_THREADS": "1"},
    )
    _stop_at_exit(executor)
    return executor


@cache
def _stop_at_exit(executor: loky.ProcessPoolExecutor) -> None:
    """A child of `multiprocessing` waits for its own children before loky's exit hook can run."""
    Finalize(None, executor.shutdown, exitpriority=100)  # before the queues close


def _serve(parent: int) -> None:
    """Makes a worker live exactly as long as its parent, which needs it to save on a signal."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(1)
        os._exit(1)

    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    threading.Thread(target=watch, daemon=True).start()


def _can_be_sent(source: object) -> bool:
    if isinstance(source, Member):
        return not source.is_packed
    return isinstance(source, ImageFile | Path | Preread)


def _open_all(
    sources: Sequence[ImageSource | Preread], slots: Sequence[int], target: Target | None
) -> list[Opened | BadImage]:
    if target and isinstance(target.file, Path):
        with target.file.open("r+b", buffering=0) as file:
            return _open_all(sources, slots, target._replace(file=file))
    return [_open(source, slot, target) for source, slot in zip(sources, slots, strict=True)]


def _open(source: ImageSource | Preread, slot: int, target: Target | None) -> Opened | BadImage:
    name, content, digest = source if isinstance(source, Preread) else Preread.of(source)
    if isinstance(content, BadImage):
        return content
    try:
        with opened_image(content, name, draft=slot == NOWHERE) as image:
            found = Opened(digest or hashlib.sha256(content).digest(), is_nearly_black(image))
            if target is None or slot == NOWHERE:
                return found
            pixels = target.resizing.pixels(image if is_plain(image) else as_viewed(image))
    except BadImage as error:
        return error
    with temporary_space(), _file_lock:
        write_at(cast(IO[bytes], target.file), slot * pixels.nbytes, pixels.data)
    return found
