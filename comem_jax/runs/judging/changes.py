"""How one model's scores differ from another's on the same images, and the word for that."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
from scipy import special

FEWEST_IMAGES = 10  # with fewer, no interval is given and nothing is chosen
_NEGLIGIBLE_LOSS = 1.0  # points. On a large set, even a far smaller one is significant.
_WIDEST_SAME = 5.0  # points on either side; past that, "same" only means that nobody knows


class Change(NamedTuple):
    """The mean of paired differences, in points, and its standard error."""

    mean: float
    error: float
    images: int

    @classmethod
    def between(cls, before: np.ndarray, after: np.ndarray) -> Self:
        """From each image's share of the score [N], as `Kind.assess` gives it."""
        differences = np.asarray(after, float) - before
        spread = differences.std(ddof=1) if len(differences) > 1 else 0.0
        return cls(float(differences.mean()), float(spread / len(before) ** 0.5), len(before))

    @property
    def interval(self) -> tuple[float, float] | None:
        """Student's 95% interval. A query keeps its gallery, so the images are what varies."""
        if self.images < FEWEST_IMAGES:
            return None
        margin = float(special.stdtrit(self.images - 1, 0.975)) * self.error
        return self.mean - margin, self.mean + margin

    @property
    def word(self) -> str:
        low, high = self.interval or (0, 0)
        if low > 0:
            return "better"
        return "worse" if high < 0 and self.mean <= -_NEGLIGIBLE_LOSS else "same"

    @property
    def is_too_vague(self) -> bool:
        """Whether there is too little data to tell."""
        low, high = self.interval or (-np.inf, np.inf)
        return self.word == "same" and (high - low) / 2 > _WIDEST_SAME


def overall(sets: Sequence[Mapping[str, Any]]) -> str:
    """An update is worse if any set is, and else better if the new task is."""
    if any(each["verdict"] == "worse" for each in sets):
        return "worse"
    is_better = any(each["verdict"] == "better" for each in sets if each["role"] == "new")
    return "better" if is_better else "same"
