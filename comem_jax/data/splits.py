"""Recognises the names of splits in paths, and makes splits where the data has none."""

import hashlib
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from itertools import takewhile
from pathlib import PurePath
from typing import NamedTuple

import numpy as np

from comem_jax.data.examples import Example
from comem_jax.data.streamed import select

SPLITS = ("train", "val", "test")
HELD_OUT = ("val", "test")
SPLIT_WORDS = {
    **dict.fromkeys(("train", "training", "restval"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev", "eval", "evaluation"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}
WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+|[^\W\d_A-Za-z]+")

SHARD_OF = r"\d+-of-\d+(-[0-9a-f]+)?"
# These say what a file holds and not what it is about, so `test_images` says no more than `test`.
_FILLER = re.compile(
    r"(set|data|dataset|split|image|img|caption|annotation|text|batch|shard|part|file|v)s?"
)


def split_of(path: PurePath | str) -> str:
    """Returns the split whose word is in a relative path, such as `captions_val2017.json`.

    That suits the names that a dataset's authors gave. `splits_among` judges those of users.
    """
    words = (word.lower() for part in PurePath(path).parts[::-1] for word in WORD.findall(part))
    return next((SPLIT_WORDS[word] for word in words if word in SPLIT_WORDS), "")


def without_split(name: str) -> str:
    """Removes the split from a name: `color_train` and `color_val` are both "color"."""
    return "_".join(word for word in re.split(r"[\W_]+", name) if word.lower() not in SPLIT_WORDS)


def split_by_hash(name: str, share: float) -> str:
    """Returns an image's split, as `make_splits` has it for any task that is not tiny."""
    position = _position(name)
    return "test" if position < share else "val" if position < 2 * share else "train"


def make_splits(examples: Sequence[Example], share: float) -> list[Sequence[Example]]:
    """Makes train, val and test, of which the last two get about `share` of the images each.

    An image's split follows from a hash of its name. So it stays there when rows are added or
    reordered, or the folder moves, and no training image has to be opened to find the test set.
    """
    positions = np.fromiter((_position(e.image.name) for e in examples), float, len(examples))
    test_end, last = share, positions.max()
    if share and positions.min() < last and not positions.min() < share <= last:
        test_end = np.unique(positions)[:2].mean()  # a tiny task still gets a score
    test_end = test_end if test_end <= last else 0  # and something must be left to train on
    val_end = test_end + share if test_end + share <= last else test_end
    ranges = ((val_end, 1), (test_end, val_end), (0, test_end))
    return [select(examples, (low <= positions) & (positions < high)) for low, high in ranges]


def _position(name: str) -> float:
    digest = hashlib.sha256(name.encode(errors="replace")).digest()
    return int.from_bytes(digest[:6]) / 2**48


class Named(NamedTuple):
    split: str = ""
    doubtful: str = ""  # a name in the path that has a split's word, and could be taken either way


def splits_among(paths: Sequence[PurePath], are_files: bool, legacy: bool = False) -> list[Named]:
    """Finds the split of each of one task's relative `paths`, by the nearest name that has one.

    A name is a split if it says nothing else (`test`, `val2017`, `train_images`), or if it differs
    from another in the split alone (`maps_train`, `maps_test`). `test tubes` is neither.
    """
    if legacy:
        return [Named(split_of(path)) for path in paths]
    names = [[*p.parts[:-1], bare_name(p.name)] if are_files else p.parts for p in paths]
    splits_on = defaultdict(set)
    for name in {name for parts in names for name in parts}:
        splits_on[_subject(name)].add(split_of(name))
    words, sure = set(map(split_of, paths)), splits_on[()] - {""}

    def is_sure(name: str) -> bool:
        return not _subject(name) or len(splits_on[_subject(name)] - {""}) > 1

    def is_likely(name: str, split: str, is_file: bool) -> bool:
        """Whether a name such as `test_hard`, `maps_test` or `final test.csv` is a split here."""
        ends_in_it = _words(name)[-1] in SPLIT_WORDS
        if "" in splits_on[_subject(name)] or (is_file and ends_in_it):
            return True
        if " " in name and not ends_in_it:  # it reads as a phrase
            return bool(sure - {split}) and (is_file or "" not in words)
        opposed = len(words - {""}) > 1 and (is_file or "" not in words or bool(sure - {split}))
        first = WORD.match(name)
        return opposed or bool(first and SPLIT_WORDS.get(first[0].lower()) in HELD_OUT)

    def named(parts: Sequence[str]) -> Named:
        found = [(name, split) for name in parts[::-1] if (split := split_of(name))]
        if len(sure) > 1:  # `train/test_tubes` is in train
            found = [each for each in found if is_sure(each[0])] or found
        for name, split in found:
            if is_sure(name):
                return Named(split)
            if is_likely(name, split, are_files and name == parts[-1]):
                return Named(split, name)
        return Named("", found[0][0] if found else "")

    return list(map(named, names))


def splits_of_folders(folders: Collection[str]) -> dict[str, str]:
    """Maps each folder of images to its split, if some are held out and others are not.

    Only a whole name counts: the folder's own, its parent's, or the first where the paths differ.
    """
    splits = {
        folder: next(filter(None, map(SPLIT_WORDS.get, [*parts[:-3:-1], *parts[:1]])), "train")
        for folder, parts in _below_shared(folders, str.lower).items()
    }
    return splits if {"train"} < set(splits.values()) else {}


def held_out_folder(folders: Collection[str]) -> str:
    """Finds a name such as `val2017` that only some of the paths have, or returns ""."""
    names = {name for parts in _below_shared(folders, str).values() for name in parts}
    held_out = (name for name in names if split_of(name) in HELD_OUT)
    return min((name for name in held_out if not _subject(name)), default="")


def _below_shared(folders: Collection[str], spelled: Callable[[str], str]) -> dict[str, list[str]]:
    """Splits each path into parts, less those that all of them start with."""
    paths = {folder: spelled(folder).split("/") for folder in folders}
    levels = zip(*paths.values(), strict=False)
    shared = len(list(takewhile(lambda names: len(set(names)) == 1, levels)))
    return {folder: parts[shared:] for folder, parts in paths.items()}


def _subject(name: str) -> tuple[str, ...]:
    """Returns what a name says besides a split, numbers and words such as "images"."""
    return tuple(word for word in _words(name) if word not in SPLIT_WORDS)


def bare_name(file: str) -> str:
    """Removes a file's suffix: `a.csv` and `a.tar.gz` are both "a"."""
    return PurePath(re.sub(r"(?i)\.gz$", "", file)).stem


def _words(name: str) -> list[str]:
    words = (word.lower() for word in WORD.findall(re.sub(SHARD_OF, "", name)))
    return [word for word in words if not _FILLER.fullmatch(word)]
