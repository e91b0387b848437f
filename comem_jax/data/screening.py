"""Opens every image before training starts, and leaves out those that cannot be used."""

import hashlib
import logging
from array import array
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from comem_jax.common.display import printable
from comem_jax.common.errors import UserError
from comem_jax.data.examples import CLASSIFICATION, Example, ImageSource, Task
from comem_jax.data.formats import CLASSES
from comem_jax.data.images import BadImage, decode_bytes, is_nearly_black, read_image_bytes
from comem_jax.data.reading import WARNING
from comem_jax.data.splits.making import SPLITS
from comem_jax.data.streamed import select
from comem_jax.devices import hosts
from comem_jax.devices.progress import progress_bar

logger = logging.getLogger(__name__)

_AT_ONCE = 16
_NAMED = 10  # in a run's log; `comem check` names them all
_CLASHES = 3  # pairs of images in a warning


class _Whole(NamedTuple):
    """An image that can be used."""

    digest: int
    dark: str  # its name, if it is nearly black


def screened(task: Task, splits: Sequence[str] = SPLITS) -> Task:
    """Leaves out the bad images of `splits`, and lists them in `origin`. Test covers `unseen`."""
    skipped, notes = list(task.origin.skipped), list(task.origin.notes)
    kept: dict[int, Sequence[Example]] = {}  # by identity, as val and test may be one
    hashes: dict[int, array] = defaultdict(lambda: array("q"))
    dark: list[str] = []

    def usable(examples: Sequence[Example]) -> Iterator[bool]:
        with progress_bar(f"checking {task.name}", len(examples)) as bar:
            for found in hosts.mapped(_opened, (example.image for example in examples)):
                if isinstance(found, BadImage):
                    skipped.append(found.summary)
                else:
                    hashes[id(examples)].append(found.digest)
                    dark.extend(filter(None, [found.dark]))
                bar.update()
                yield not isinstance(found, BadImage)

    for examples in (getattr(task, split) for split in splits):
        if id(examples) not in kept:
            kept[id(examples)] = select(examples, usable(examples)) if examples else examples
    copies = np.isin(hashes[id(task.test)], hashes[id(task.train)]).sum()
    if copies and task.test is not task.train:
        notes.append(f"Test images with a copy in train, which flatters the scores: {copies:,}.")
    if task.kind == CLASSIFICATION:
        notes += _on_two_labels(
            pair for key in kept for pair in zip(kept[key], hashes[key], strict=True)
        )
    if dark:
        notes.append(
            f"{WARNING}Images of more than 8 bits that look nearly black, to the model too: "
            f"{len(dark):,}, such as {dark[0]}. Scale their values to the whole range."
        )
    changes: dict[str, Any] = {split: kept[id(getattr(task, split))] for split in splits}
    if task.unseen and "test" in splits:
        tested = {example.image for example in task.test}  # these are opened and counted once
        others = [example for example in task.unseen if example.image not in tested]
        kept[id(others)] = select(others, usable(others))
        whole = {example.image for example in (*changes["test"], *kept[id(others)])}
        changes["unseen"] = [example for example in task.unseen if example.image in whole]
    count = sum(map(len, kept.values()))
    origin = task.origin._replace(notes=tuple(notes), skipped=tuple(skipped), usable=count)
    return replace(task, origin=origin, **changes)


def unfit_to_learn(task: Task, split: str) -> str:
    """Says why a run that scores `split` cannot learn the task, or returns "" if it can."""
    if not task.train:
        if task.origin.format == CLASSES:
            return f"{task.name} has no training images. Add a train folder, or only evaluate it."
        return (
            f"{task.name} has no training examples. Add a train file; or give one file as the "
            "task, and it is split by image."
        )
    if task.test and not getattr(task, split):
        return f"{task.name} has no {split} split. Add one, or change evaluate.split."
    return ""


def too_many_skipped(task: Task, limit: float) -> str:
    """Says why a screened task may not be used, or returns "" if it may."""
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
    """Screens a task, tells the user what was chosen and skipped, and refuses it past `limit`."""
    task = screened(task, splits)
    if reason := too_many_skipped(task, limit):
        tell(replace(task, origin=task.origin._replace(skipped=())))
        raise UserError(reason)
    tell(task)
    return task


def tell(task: Task) -> None:
    """Logs the task's notes, with those on what is left out as warnings, and what was skipped."""
    name, skipped = printable(task.name), task.origin.skipped
    causes = tuple(cause for cause, _ in task.origin.ignored)
    for note in task.origin.notes:
        level = logging.WARNING if note.startswith((WARNING, *causes)) else logging.INFO
        logger.log(level, "%s: %s", name, printable(note.removeprefix(WARNING)))
    if skipped:
        more = [f"and {len(skipped) - _NAMED:,} more"] if len(skipped) > _NAMED else []
        listing = "\n  ".join(map(printable, [*skipped[:_NAMED], *more]))
        logger.warning("%s: skipped %d that cannot be used:\n  %s", name, len(skipped), listing)


def _on_two_labels(hashed: Iterable[tuple[Example, int]]) -> list[str]:
    """Warns of images whose bytes are in two classes. Only the user can say which is right."""
    first: dict[int, Example] = {}
    clashes = {}
    for example, digest in hashed:
        if (other := first.setdefault(digest, example)).targets != example.targets:
            clashes[digest] = " and ".join(
                f"{each.image} is {each.targets[0].name!r}" for each in (other, example)
            )
    if not clashes:
        return []
    return [
        f"{WARNING}Images with an identical copy under another label: {len(clashes):,} "
        f"({'; '.join(islice(clashes.values(), _CLASHES))}). Both are kept. Remove the wrong one."
    ]


def _opened(sources: Iterable[ImageSource]) -> Iterator[_Whole | BadImage]:
    """Yields each image's hash or fault. Files are read in order, and decoded in parallel."""
    sources = iter(sources)
    with ThreadPoolExecutor() as threads:
        while batch := list(islice(sources, _AT_ONCE)):
            yield from threads.map(_decoded, batch, [_content(source) for source in batch])


def _content(source: ImageSource) -> bytes | BadImage:
    try:
        return read_image_bytes(source)
    except BadImage as error:
        return error


def _decoded(source: ImageSource, content: bytes | BadImage) -> _Whole | BadImage:
    if isinstance(content, BadImage):
        return content
    try:
        image = decode_bytes(content, source, draft=True)
    except BadImage as error:
        return error
    digest = int.from_bytes(hashlib.sha256(content).digest()[:8], signed=True)
    return _Whole(digest, str(source) if is_nearly_black(image) else "")
