"""Says what splits are called, and makes them where the data has none."""

import hashlib
import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import PurePath
from typing import NamedTuple

import numpy as np

from comem_jax.data.examples import Example
from comem_jax.data.spooled import select

SPLITS = ("train", "val", "test")
HELD_OUT = ("val", "test")
SPLIT_WORDS = {
    **dict.fromkeys(("train", "training", "restval"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev", "eval", "evaluation"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}
WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+|[^\W\d_A-Za-z]+")
_TRAIN, _VAL, _TEST = range(3)
_ALWAYS = -1.0  # the turn of an image that no cap moves; it is below every hash


class MadeSplits(NamedTuple):
    train: Sequence[Example]
    val: Sequence[Example]
    test: Sequence[Example]
    is_capped: bool  # some images train that the hash alone would hold out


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
    """Returns an image's split, as `make_splits` has it for a task that is not tiny or capped."""
    position = _position(name)
    return "test" if position < share else "val" if position < 2 * share else "train"


def make_splits(examples: Sequence[Example], share: float, most: int = 0) -> MadeSplits:
    """Makes train, val and test, of which the last two get about `share` of the images each.

    An image's split follows from a hash of its name. So it stays there when rows are added or
    reordered, or the folder moves, and no training image has to be opened to find the test set.
    If `most` is above 0, val and test each keep only that many, and the rest train.
    """
    positions = np.fromiter((_position(e.image.name) for e in examples), float, len(examples))
    test_end, last = share, positions.max()
    if share and positions.min() < last and not positions.min() < share <= last:
        test_end = np.unique(positions)[:2].mean()  # a tiny task still gets a score
    test_end = test_end if test_end <= last else 0  # and something must be left to train on
    val_end = test_end + share if test_end + share <= last else test_end
    places = np.select([positions < test_end, positions < val_end], [_TEST, _VAL], _TRAIN)
    return _capped(examples, places, positions, most)


def make_class_splits(examples: Sequence[Example], share: float, most: int = 0) -> MadeSplits:
    """Makes train, val and test as `make_splits` does, but within each class.

    However the hashes fall, a class's first image is for train, its second for test and its third
    for val. So every class is learned, and every class that can be is scored, even if that takes
    more than `most` images.
    """
    classes = defaultdict(list)
    for index, example in enumerate(examples):
        classes[example.targets[0]].append((_position(example.image.name), index))
    places, turns = np.full(len(examples), _TRAIN), np.zeros(len(examples))
    for members in classes.values() if share else ():
        positions, indices = zip(*sorted(members), strict=True)
        test_end, val_end = np.searchsorted(positions, [share, 2 * share])
        test_end = min(max(test_end, 1), max(len(members) - 2, 1), len(members) - 1)
        val_end = min(max(val_end, test_end + 1), len(members) - 1)
        places[list(indices[:val_end])] = _VAL
        places[list(indices[:test_end])] = _TEST
        turns[list(indices)] = positions
        turns[[indices[0], indices[test_end]]] = _ALWAYS
    return _capped(examples, places, turns, most)


def _capped(
    examples: Sequence[Example], places: np.ndarray, turns: np.ndarray, most: int
) -> MadeSplits:
    """Puts the examples in their `places`, but holds out only the `most` with the lowest `turns`.

    An image's turn is its hash. So added rows can push an image from val or test into train, but
    cannot bring one that was trained on the other way.
    """
    before = np.count_nonzero(places != _TRAIN)
    for place in (_VAL, _TEST):
        if 0 < most < np.count_nonzero(inside := places == place):
            first_out = np.partition(turns[inside], most)[most]
            places[inside & (turns >= first_out) & (turns != _ALWAYS)] = _TRAIN
    train, val, test = (select(examples, places == place) for place in (_TRAIN, _VAL, _TEST))
    return MadeSplits(train, val, test, is_capped=len(val) + len(test) < int(before))


def _position(name: str) -> float:
    digest = hashlib.sha256(name.encode(errors="replace")).digest()
    return int.from_bytes(digest[:6]) / 2**48
