"""Decides whether a word such as "test" in a file's or a folder's name means a split."""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from itertools import takewhile
from pathlib import PurePath
from typing import NamedTuple

from comem_jax.data.splits.making import HELD_OUT, SPLIT_WORDS, WORD, split_of

SHARD_OF = r"\d+-of-\d+(-[0-9a-f]+)?"
# These say what a file holds and not what it is about, so `test_images` says no more than `test`.
_FILLER = re.compile(
    r"(set|data|dataset|split|image|img|caption|annotation|text|batch|shard|part|file|v)s?"
)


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
        splits_on[subject(name)].add(split_of(name))
    words, sure = set(map(split_of, paths)), splits_on[()] - {""}

    def is_sure(name: str) -> bool:
        return not subject(name) or len(splits_on[subject(name)] - {""}) > 1

    def is_likely(name: str, split: str, is_file: bool) -> bool:
        """Whether a name such as `test_hard`, `maps_test` or `final test.csv` is a split here."""
        ends_in_it = _words(name)[-1] in SPLIT_WORDS
        if "" in splits_on[subject(name)] or (is_file and ends_in_it):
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
    return min((name for name in held_out if not subject(name)), default="")


def _below_shared(folders: Collection[str], spelled: Callable[[str], str]) -> dict[str, list[str]]:
    """Splits each path into parts, less those that all of them start with."""
    paths = {folder: spelled(folder).split("/") for folder in folders}
    levels = zip(*paths.values(), strict=False)
    shared = len(list(takewhile(lambda names: len(set(names)) == 1, levels)))
    return {folder: parts[shared:] for folder, parts in paths.items()}


def subject(name: str) -> tuple[str, ...]:
    """Returns what a name says besides a split, numbers and words such as "images"."""
    return tuple(word for word in _words(name) if word not in SPLIT_WORDS)


def bare_name(file: str) -> str:
    """Removes a file's suffix: `a.csv` and `a.tar.gz` are both "a"."""
    return PurePath(re.sub(r"(?i)\.gz$", "", file)).stem


def _words(name: str) -> list[str]:
    words = (word.lower() for word in WORD.findall(re.sub(SHARD_OF, "", name)))
    return [word for word in words if not _FILLER.fullmatch(word)]
