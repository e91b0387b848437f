"""Lists the held-out images whose scores an update has moved most."""

from collections.abc import Mapping
from typing import NamedTuple

from comem_jax.report.verdicts import Verdict

WITH_EXAMPLES = "report-with-examples.html"
_MOST = 8  # in each direction


class Shown(NamedTuple):
    """A held-out example, for a report that was asked to hold the data."""

    picture: str  # a data URL
    texts: tuple[str, ...]


class Moved(NamedTuple):
    set_index: int  # among the verdict's sets
    set_name: str
    split: str
    row: int  # among the usable images of that split, from 0
    before: float
    after: float


Examples = Mapping[tuple[int, int], Shown]  # by `Moved.set_index` and `Moved.row`


def most_moved(verdict: Verdict) -> dict[str, list[Moved]]:
    """Those that "gained" most, and those that "lost" most, over all the sets."""
    moved = [
        Moved(index, each["name"], each["split"], *entry)
        for index, each in enumerate(verdict["sets"])
        for entry in each.get("moved", ())
    ]
    moved.sort(key=lambda each: each.before - each.after)
    return {
        "gained": [each for each in moved[:_MOST] if each.after > each.before],
        "lost": [each for each in moved[: -_MOST - 1 : -1] if each.after < each.before],
    }
