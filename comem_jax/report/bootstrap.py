"""Whether two groups of runs differ by more than the choice of test images and seeds explains."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from comem_jax.report.runs import SavedRun

_DRAWS = 4000


class Difference(NamedTuple):
    """The gap between two groups' last scores, with its 95% interval."""

    mean: float
    low: float
    high: float

    @property
    def verdict(self) -> str:
        return "better" if self.low > 0 else "worse" if self.high < 0 else "tie"


def difference(first: Sequence[SavedRun], second: Sequence[SavedRun]) -> Difference | None:
    """Returns `first` less `second`, or None unless every run has scored the same images."""
    sets = sorted(first[0].results.get("held_out_data", ()))
    for run in (*first, *second):
        same = sorted(run.results.get("held_out_data", ())) == sets
        if not (sets and same and run.by_image.keys() >= set(sets)):
            return None
    tasks = Counter(sets)  # the parts of a cut task share one test set, which is drawn once
    ours, theirs = (
        [np.array([run.by_image[key] for run in runs]) for key in tasks] for runs in (first, second)
    )
    seeds = [[run.settings["seed"] for run in runs] for runs in (first, second)]
    return paired_bootstrap(ours, theirs, seeds[0] == seeds[1], list(tasks.values()))


def paired_bootstrap(
    first: Sequence[np.ndarray],
    second: Sequence[np.ndarray],
    same_seeds: bool,
    tasks: Sequence[int] | None = None,
) -> Difference:
    """Draws images within each set, and seeds, with replacement, and the same for both sides.

    A retrieval query keeps the gallery that it had. The draws are fixed, so a table never changes.

    Args:
        first, second: for each test set, scores [seeds, images].
        same_seeds: if not, each side's are drawn on their own.
        tasks: how many are scored on each set; by default one.
    """
    rng = np.random.default_rng(0)

    def weights(count: int) -> np.ndarray:
        return rng.multinomial(count, np.full(count, 1 / count), _DRAWS) / count

    our_seeds = weights(len(first[0]))
    their_seeds = our_seeds if same_seeds else weights(len(second[0]))
    means, draws = [], []
    for ours, theirs in zip(first, second, strict=True):
        images = weights(ours.shape[1])
        means.append(ours.mean() - theirs.mean())
        our_draws = (images @ ours.T * our_seeds).sum(axis=1)
        draws.append(our_draws - (images @ theirs.T * their_seeds).sum(axis=1))
    low, high = np.quantile(np.average(draws, axis=0, weights=tasks), [0.025, 0.975])
    return Difference(float(np.average(means, weights=tasks)), float(low), float(high))
