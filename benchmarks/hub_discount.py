"""Scores finished retrieval runs again with `hub_discount`. Nothing is trained for it.

    python benchmarks/hub_discount.py FOLDER...

Each FOLDER is a row, and holds a workdir `seed-N` for each seed. Their data must still be there.
"""

import argparse
from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

import numpy as np

from comem_jax import Learner, UserError
from comem_jax.data.examples import Example
from comem_jax.data.streams.sources import reopen
from comem_jax.report.bootstrap import paired_bootstrap
from comem_jax.report.formats import Cell, Rows, Spread, as_markdown
from comem_jax.tasks import KINDS

WEIGHTS = (0.25, 0.5, 0.75)

ByImage = list[np.ndarray]  # for each task, its images' scores


class Rescored(NamedTuple):
    """One run's scores at each weight, 0 included."""

    val: dict[float, ByImage]
    test: dict[float, ByImage]
    ahead: dict[float, ByImage]  # on test, of the first task's model on the other tasks


def rescored(workdir: Path) -> Rescored:
    run = Learner.load(workdir, overrides={"hub_discount": 1})._run
    tasks = [reopen(column.source) for column in run.board.tasks]
    if len(tasks) < 2 or not all(task and task.val and task.test for task in tasks):
        raise UserError("That takes two tasks or more, each with a val and a test split.")
    val, test = [task.val for task in tasks], [task.test for task in tasks]

    def scores(after: int, splits: list[Sequence[Example]]) -> dict[float, ByImage]:
        model, assess = run.ranker(after), KINDS["retrieval"].assess
        if not model.hubs:
            raise UserError(f"The memory of {workdir} is empty. Raise memory.budget_mb.")
        sets = [model.encode(examples) for examples in splits]
        models = {w: model._replace(hubs=model.hubs._replace(weight=w)) for w in (0, *WEIGHTS)}
        return {w: [assess(models[w], features)[1] for features in sets] for w in models}

    return Rescored(scores(len(tasks), val), scores(len(tasks), test), scores(1, test[1:]))


def discount_table(workdirs: dict[str, list[Path]]) -> Rows:
    """Each method at its best weight on val, tested against its cosines and the first method."""
    header = [
        "",
        "weight",
        "by cosine",
        "discounted",
        "gain",
        "against the first",
        "gain on tasks ahead",
    ]
    return [header, *_rows(workdirs)]


def _rows(workdirs: dict[str, list[Path]]) -> Iterator[list[Cell]]:
    first = None
    for method, seeds in workdirs.items():
        runs = list(map(rescored, seeds))
        weight = max(WEIGHTS, key=lambda w, runs=runs: _last([run.val[w] for run in runs]).mean)
        plain, discounted = ([run.test[w] for run in runs] for w in (0, weight))
        against = _tested(discounted, first) if first else None
        first = first or discounted
        ahead = _tested(*([run.ahead[w] for run in runs] for w in (weight, 0)))
        scores = _last(plain), _last(discounted)
        yield [method, weight, *scores, _tested(discounted, plain), against, ahead]


def _last(seeds: list[ByImage]) -> Spread:
    return Spread.of([fmean(task.mean() for task in tasks) for tasks in seeds])


def _tested(ours: list[ByImage], theirs: list[ByImage]) -> str:
    by_task = ([np.stack(task) for task in zip(*seeds, strict=True)] for seeds in (ours, theirs))
    gap = paired_bootstrap(*by_task, same_seeds=True)
    return f"{gap.mean:.2f} ({gap.low:.2f}, {gap.high:.2f}), {gap.verdict}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", nargs="+", type=Path)
    folders = parser.parse_args().folders
    print(as_markdown(discount_table({f.name: sorted(f.glob("seed-*")) for f in folders})))
