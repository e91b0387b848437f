"""Opens every image before training starts, and leaves out those that cannot be used."""

import logging
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from comem_jax.common.display import printable
from comem_jax.common.errors import UserError
from comem_jax.data.catalog import Catalog
from comem_jax.data.examples import CLASSIFICATION, Example, Task
from comem_jax.data.formats import CLASSES
from comem_jax.data.images import (
    BadImage,
    HashedImage,
)
from comem_jax.data.keys import KeySet
from comem_jax.data.pixels import Pixels
from comem_jax.data.reading import WARNING
from comem_jax.data.splits.making import SPLITS
from comem_jax.data.spooled import DIGEST, Spooled, can_be_spooled, select, spooled
from comem_jax.data.workers import LARGE
from comem_jax.devices import hosts
from comem_jax.devices.progress import progress_bar

logger = logging.getLogger(__name__)

_NAMED = 10  # in a run's log; `comem check` names them all
_CLASHES = 3  # pairs of images in a warning


class Screener(NamedTuple):
    """What a run lends to screening, so that its work need not be done again.

    Attributes:
        pixels, unneeded: see `Pixels.screen`.
    """

    pixels: Pixels = Pixels()
    unneeded: Callable[[], KeySet] | None = None
    catalog: Catalog | None = None

    def read(
        self,
        paths: Sequence[Path],
        how: object,
        read: Callable[[], Task],
        splits: Sequence[str] = SPLITS,
    ) -> Task:
        """Screens the task that `read` gives, unless `Catalog.remembered` has it."""
        screen = partial(screened, splits=splits, screener=self)
        if not self.catalog:
            return screen(read())
        return self.catalog.remembered(paths, how, splits, read, screen)


PLAIN = Screener()


class _Findings(NamedTuple):
    """What opening some images has shown."""

    digests: np.ndarray  # zeros where the image cannot be used
    skipped: list[str]
    dark: list[str]


def screened(task: Task, splits: Sequence[str] = SPLITS, screener: Screener = PLAIN) -> Task:
    """Leaves out the bad images of `splits`, and lists them in `origin`. Test covers `unseen`.

    The others become a `HashedImage` each.
    """
    skipped, notes = list(task.origin.skipped), list(task.origin.notes)
    kept: dict[int, Sequence[Example]] = {}  # by identity, as val and test may be one
    hashes: dict[int, np.ndarray] = defaultdict(lambda: np.zeros(0, np.int64))
    dark: list[str] = []
    size = sum(len(getattr(task, split)) for split in splits)

    def keep_usable(examples: Sequence[Example]) -> None:
        own = hosts.own_share(len(examples))
        shares = hosts.from_each(lambda: _opened(examples, own, task.name, size, screener))
        digests = np.concatenate([share.digests for share in shares])
        skipped.extend(summary for share in shares for summary in share.skipped)
        dark.extend(name for share in shares for name in share.dark)
        is_whole = digests != np.zeros((), DIGEST)
        kept[id(examples)] = _hashed(select(examples, is_whole), digests[is_whole])
        hashes[id(examples)] = digests[is_whole].view(np.int64)[::4]

    for examples in (getattr(task, split) for split in splits):
        if id(examples) not in kept:
            kept[id(examples)] = examples
            if examples:
                keep_usable(examples)
    copies = np.isin(hashes[id(task.test)], hashes[id(task.train)]).sum()
    if copies and task.test is not task.train:
        notes.append(f"Test images with a copy in train, which flatters the scores: {copies:,}.")
    if task.kind == CLASSIFICATION:
        notes += _on_two_labels(
            pair for key in kept for pair in zip(kept[key], hashes[key].tolist(), strict=True)
        )
    if dark:
        notes.append(
            f"{WARNING}Images of more than 8 bits that look nearly black, to the model too: "
            f"{len(dark):,}, such as {dark[0]}. Scale their values to the whole range."
        )
    changes: dict[str, Any] = {split: kept[id(getattr(task, split))] for split in splits}
    if task.unseen and "test" in splits:
        tested = {example.image for example in task.test}  # these are opened and counted once
        keep_usable(others := [example for example in task.unseen if example.image not in tested])
        whole = {e.image: e.image for e in (*changes["test"], *kept[id(others)])}
        changes["unseen"] = [
            e._replace(image=whole[e.image]) for e in task.unseen if e.image in whole
        ]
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


def admitted(
    task: Task, limit: float, splits: Sequence[str] = SPLITS, screener: Screener = PLAIN
) -> Task:
    """Screens a task, and has it `accepted`."""
    return accepted(screened(task, splits, screener), limit)


def accepted(task: Task, limit: float) -> Task:
    """Tells the user what was chosen and skipped, and refuses a screened task past `limit`."""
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


def _opened(
    examples: Sequence[Example], share: range, name: str, task_size: int, screener: Screener
) -> _Findings:
    """Opens this host's share of the images."""
    found = _Findings(np.zeros(len(share), DIGEST), [], [])
    sources = (example.image for example in islice(examples, share.start, share.stop))
    with progress_bar(f"checking {name}", len(share)) as bar:
        for row, each in enumerate(screener.pixels.screen(sources, task_size, screener.unneeded)):
            if isinstance(each, BadImage):
                found.skipped.append(each.summary)
            else:
                found.digests[row] = each.digest
                if each.is_dark:
                    found.dark.append(str(examples[share[row]].image))
            bar.update()
    return found


def _hashed(examples: Sequence[Example], digests: np.ndarray) -> Sequence[Example]:
    """Gives the images their hashes, and moves a large split to disk."""
    if isinstance(examples, Spooled) or (len(examples) >= LARGE and can_be_spooled(examples)):
        return replace(spooled(examples), digests=digests)
    hashed = zip(examples, digests.tolist(), strict=True)
    return [each._replace(image=HashedImage(each.image, digest)) for each, digest in hashed]
