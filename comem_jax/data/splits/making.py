"""Says what splits are called, and makes them where the data has none."""

import hashlib
import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import PurePath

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


def make_class_splits(examples: Sequence[Example], share: float) -> list[Sequence[Example]]:
    """Makes train, val and test as `make_splits` does, but within each class.

    However the hashes fall, a class's first image is for train, its second for test and its third
    for val. So every class is learned, and every class that can be is scored.
    """
    classes = defaultdict(list)
    for index, example in enumerate(examples):
        classes[example.targets[0]].append((_position(example.image.name), index))
    places = np.zeros(len(examples), int)  # in `SPLITS`
    for members in classes.values() if share else ():
        positions, indices = zip(*sorted(members), strict=True)
        test_end, val_end = np.searchsorted(positions, [share, 2 * share])
        test_end = min(max(test_end, 1), max(len(members) - 2, 1), len(members) - 1)
        val_end = min(max(val_end, test_end + 1), len(members) - 1)
        places[list(indices[:val_end])] = SPLITS.index("val")
        places[list(indices[:test_end])] = SPLITS.index("test")
    return [select(examples, places == place) for place in range(len(SPLITS))]


def _position(name: str) -> float:
    digest = hashlib.sha256(name.encode(errors="replace")).digest()
    return int.from_bytes(digest[:6]) / 2**48
