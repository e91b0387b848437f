"""Captures a profile of some steps, for TensorBoard or Perfetto."""

import logging
import tempfile
from collections.abc import Generator, Iterator
from itertools import islice
from pathlib import Path
from typing import TypeVar

import jax
from etils import epath

logger = logging.getLogger(__name__)

T = TypeVar("T")


def profiled(steps: Iterator[T], count: int, folder: epath.Path) -> Generator[T]:
    """Yields `steps`, tracing `count` of them into `folder`, but not the first, which compiles."""
    yield from islice(steps, 1)
    with tempfile.TemporaryDirectory() as staging:  # the profiler cannot write to every bucket
        with jax.profiler.trace(staging):
            yield from islice(steps, count)
        for file in filter(Path.is_file, Path(staging).rglob("*")):
            target = folder / file.relative_to(staging).as_posix()
            target.parent.mkdir(parents=True, exist_ok=True)
            target.write_bytes(file.read_bytes())
    logger.info("The profile is in %s.", folder)
    yield from steps
