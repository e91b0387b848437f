"""Decides whether a word such as "test" in a file's or a folder's name means a split."""

import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from itertools import takewhile
from pathlib import PurePath
from typing import NamedTuple

from comem_jax.data.splits import SPLIT_WORDS, WORD, split_of

SHARD_OF = r"\d+-of-\d+(-[0-9a-f]+)?"
# These say what a file holds and not what it is about, so `test_images` says no more than `test`.
_FILLER = re.compile(
    r"(set|data|dataset|split|image|img|caption|annotation|text|batch|shard|part|file|v)s?"
)


class Named(NamedTuple):
    """The split that a path names, if any.

    Attributes:
        doubtful: a name in the path that has a split's word and could be taken either way.
    """

    split: str = ""
    doubtful: str = ""


def splits_among(paths: Sequence[PurePath], are_files: bool) -> list[Named]:
    """The split of each of one task's relative `paths`, by the nearest name that has one.

    A name is a split if it says nothing else (`test`, `val2017`, `train_images`), or if it differs
    from another in the split alone (`maps_train`, `maps_test`). `test tubes` is neither.
    """
    names = [[*p.parts[:-1], bare_name(p.name)] if are_files else p.parts for p in paths]
    splits_on = defaultdict(set)
    for name in {name for parts in names for name in parts}:
        splits_on[subject(name)].add(split_of(PurePath(name)))
    words = set(map(split_of, paths))

    def is_likely(name: str, is_file: bool) -> bool:
        """`maps` and `maps_test`; `train_clean` and `val_final`; `holdout_test.csv`."""
        opposed = len(words - {""}) > 1 and (is_file or "" not in words)
        ends_in_it = is_file and _words(name)[-1] in SPLIT_WORDS
        return " " not in name and ("" in splits_on[subject(name)] or opposed or ends_in_it)

    def named(parts: Sequence[str]) -> Named:
        doubtful = ""
        for index, name in enumerate(reversed(parts)):
            if not (split := split_of(PurePath(name))):
                continue
            if not subject(name) or len(splits_on[subject(name)] - {""}) > 1:
                return Named(split)
            if is_likely(name, are_files and not index):
                return Named(split, name)
            doubtful = name
        return Named("", doubtful)

    return list(map(named, names))


def splits_of_folders(folders: Collection[str]) -> dict[str, str]:
    """The split of each folder of images; empty unless some are held out and others are not.

    Only a whole name counts, the folder's own or its parent's, below what all the paths share.
    """
    paths = {folder: folder.lower().split("/") for folder in folders}
    levels = zip(*paths.values(), strict=False)
    shared = len(list(takewhile(lambda names: len(set(names)) == 1, levels)))
    splits = {
        folder: next(filter(None, map(SPLIT_WORDS.get, parts[shared:][:-3:-1])), "train")
        for folder, parts in paths.items()
    }
    return splits if len(set(splits.values())) > 1 else {}


def subject(name: str) -> tuple[str, ...]:
    """What a name says besides a split, numbers and words such as "images"."""
    return tuple(word for word in _words(name) if word not in SPLIT_WORDS)


def bare_name(file: str) -> str:
    """`a.csv` and `a.tar.gz` are both "a"."""
    return PurePath(re.sub(r"(?i)\.gz$", "", file)).stem


def _words(name: str) -> list[str]:
    words = (word.lower() for word in WORD.findall(re.sub(SHARD_OF, "", name)))
    return [word for word in words if not _FILLER.fullmatch(word)]
