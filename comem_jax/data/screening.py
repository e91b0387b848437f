"""Opens every image before training starts, and leaves out those that cannot be used."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import islice

from comem_jax.data.images import BadImage, decode_bytes, read_image_bytes
from comem_jax.data.splits import SPLITS
from comem_jax.data.streamed import select
from comem_jax.display import printable, progress_bar
from comem_jax.types import Example, ImageSource, Task, UserError

logger = logging.getLogger(__name__)

_AT_ONCE = 16
_NAMED = 10  # in a run's log; `comem check` names them all


def screened(task: Task, splits: Sequence[str] = SPLITS) -> Task:
    """`task` less the bad images in `splits`, which are added to `origin.skipped`."""
    skipped, kept = list(task.origin.skipped), dict[int, Sequence[Example]]()

    def usable(examples: Sequence[Example]) -> Iterator[bool]:
        with progress_bar(f"checking {task.name}", len(examples)) as bar:
            for problem in _problems(example.image for example in examples):
                skipped.extend(filter(None, [problem]))
                bar.update()
                yield not problem

    for examples in (getattr(task, split) for split in splits):
        if id(examples) not in kept:  # val and test may be one
            kept[id(examples)] = select(examples, usable(examples)) if examples else examples
    changes = {split: kept[id(getattr(task, split))] for split in splits}
    origin = task.origin._replace(skipped=tuple(skipped), usable=sum(map(len, kept.values())))
    return replace(task, origin=origin, **changes)  # type: ignore[arg-type]


def too_many_skipped(task: Task, limit: float) -> str:
    """Why a screened task may not be used; empty if it may."""
    skipped = len(task.origin.skipped)
    total = skipped + task.origin.usable
    if not skipped or (skipped <= limit * total and task.origin.usable):
        return ""
    return (
        f"{task.name}: {skipped:,} of {total:,} images or rows cannot be used, which is more than "
        f"data.max_skipped_share={limit}. Mend them, or raise that; `comem check` lists them. "
        f"The first is {task.origin.skipped[0]}."
    )


def admitted(task: Task, limit: float, splits: Sequence[str] = SPLITS) -> Task:
    """The screened task, after telling the user what was chosen for them and what was skipped."""
    task = screened(task, splits)
    name, skipped = printable(task.name), task.origin.skipped
    for note in task.origin.notes:
        logger.info("%s: %s", name, printable(note))
    if reason := too_many_skipped(task, limit):
        raise UserError(reason)
    if skipped:
        more = [f"and {len(skipped) - _NAMED:,} more"] if len(skipped) > _NAMED else []
        listing = "\n  ".join(map(printable, [*skipped[:_NAMED], *more]))
        logger.warning("%s: skipped %d that cannot be used:\n  %s", name, len(skipped), listing)
    return task


def _problems(sources: Iterable[ImageSource]) -> Iterator[str]:
    """What is wrong with each image, or "". Files are read in order, and decoded in parallel."""
    sources = iter(sources)
    with ThreadPoolExecutor() as threads:
        while batch := list(islice(sources, _AT_ONCE)):
            yield from threads.map(_decoding_problem, batch, [_content(source) for source in batch])


def _content(source: ImageSource) -> bytes | BadImage:
    try:
        return read_image_bytes(source)
    except BadImage as error:
        return error


def _decoding_problem(source: ImageSource, content: bytes | BadImage) -> str:
    if isinstance(content, BadImage):
        return content.summary
    try:
        decode_bytes(content, source, draft=True)
    except BadImage as error:
        return error.summary
    return ""
