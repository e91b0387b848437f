"""Turns the tests' scores into an audit's figures, which are percentages, and into its text."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from comem_jax.common.display import printable
from comem_jax.privacy import membership
from comem_jax.report.formats import Cell, as_text

Scores = dict[tuple[str, str], np.ndarray]  # by test and by what it looked at, one for each image

PARTS = ("memory", "weights")
_FIGURES = ("found", "found_at_1%", "auroc")
_GUESSING = {"found": 0, "found_at_1%": 0, "auroc": 50}
_SHUFFLES, _DRAWS = 400, 20_000
_TAIL = 10  # of the highest unseen scores, which tell how the tail falls off


class Tested(NamedTuple):
    """One task's candidates, once they are scored."""

    name: str
    trained: np.ndarray  # [N]
    scores: dict[str, Scores]  # by part


def findings(
    tasks: Sequence[Tested], worst_counts: bool, untested: Sequence[str]
) -> dict[str, Any]:
    """The figures of `docs/privacy.md`.

    Args:
        worst_counts: the tasks have the same candidates, so they are not averaged.
        untested: the parts that could not be looked at.
    """
    described = list(map(_described, tasks))
    found: dict[str, Any] = {}
    for part in PARTS:
        figures = (None,) * 3 if part in untested else _headline(tasks, part, worst_counts)
        names = (f"{part}_{name}" for name in ("found", "interval", "by_chance"))
        found |= dict(zip(names, figures, strict=True))
    counted = [max(described, key=lambda t: _worst(t["tests"])["found"])]
    whole = _pooled(counted if worst_counts else described)
    return found | {"worst": _worst(whole["tests"]), **whole, "tasks": described}


def audit_text(found: dict[str, Any]) -> str:
    if not found["tests"]:
        return "There is nothing to test: no memory, no classifier and no change of the weights."
    worst, tasks = found["worst"], found["tasks"]
    weakest = max(tasks, key=lambda task: _worst(task["tests"])["found"])
    lead = [
        f"At worst, {worst['found']:.1f}% of the training images are found with no false positive: "
        f"by {worst['test']}, from {worst['vectors']}.",
        *(_sentence(found, part) for part in PARTS),
        f"The most exposed task is {printable(weakest['name'])}, at "
        f"{_worst(weakest['tests'])['found']:.1f}%. One guess finds {found['chance']:.1f}%.",
    ]
    if any(row["part"] == "memory" for row in found["tests"]):
        lead.append(
            f"{found['near_copies']:.1f}% of the training images have a near-copy in the memory, "
            f"and {found['unseen_near_copies']:.1f}% of the unseen ones."
        )
    names = ["found", "at 1% false", "AUROC"]
    by_test: list[list[Cell]] = [["test, at its best, %", *names]]
    for part, test in dict.fromkeys((row["part"], row["test"]) for row in found["tests"]):
        rows = [row for row in found["tests"] if (row["part"], row["test"]) == (part, test)]
        by_test.append([f"{part}: {test}", *(max(row[key] for row in rows) for key in _FIGURES)])
    by_task: list[list[Cell]] = [
        ["task, at its worst, %", "trained", "unseen", *names, "near-copies"]
    ]
    for task in tasks:
        figures = (max(row[key] for row in task["tests"] or [_GUESSING]) for key in _FIGURES)
        by_task.append(
            [task["name"], task["trained"], task["unseen"], *figures, task["near_copies"]]
        )
    caveat = "A stronger test may find more."
    return "\n\n".join(["\n".join(lead), as_text(by_test), as_text(by_task), caveat])


def _sentence(found: dict[str, Any], part: str) -> str:
    if found[f"{part}_found"] is None:
        return f"The {part} could not be tested."
    (low, high), most = found[f"{part}_interval"], found[f"{part}_by_chance"][1]
    return (
        f"From the {part}: {found[f'{part}_found']:.1f}% (95% interval {low:.1f} to {high:.1f}). "
        f"By chance, the same tests would find up to {most:.1f}%."
    )


def _headline(
    tasks: Sequence[Tested], part: str, worst_counts: bool
) -> tuple[float, list[float], list[float]]:
    """What the part's worst test finds, with its interval; and what chance would.

    Chance is the worst of the same tests when the candidates are called trained at random. It is
    given as its mean and its 95th percentile.
    """
    keys = list(dict.fromkeys(key for task in tasks for key in task.scores[part]))
    if not keys:
        return 0.0, [0.0, 0.0], [0.0, 0.0]
    rng, sizes = np.random.default_rng(0), [task.trained.sum() for task in tasks]
    tables = [
        np.stack([task.scores[part].get(key, 0.0 * task.trained) for key in keys]) for task in tasks
    ]

    def shares(sides: Sequence[tuple[np.ndarray, np.ndarray]]) -> np.ndarray:
        each = [
            (table[:, trained] > table[:, unseen].max(axis=1, keepdims=True)).mean(axis=1)
            for table, (trained, unseen) in zip(tables, sides, strict=True)
        ]
        return 100 * (np.max(each, axis=0) if worst_counts else np.average(each, 0, sizes))

    def sides(flags: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return np.flatnonzero(flags), np.flatnonzero(~flags)

    found = shares([sides(task.trained) for task in tasks])
    luck = [
        shares([sides(rng.permutation(t.trained)) for t in tasks]).max() for _ in range(_SHUFFLES)
    ]
    each = [
        _plausible_shares(table[found.argmax()], task.trained, rng)
        for table, task in zip(tables, tasks, strict=True)
    ]
    # The best of many tests is partly luck, so the lower end allows for their number.
    if worst_counts:
        ends = np.quantile(each, [0.025 / len(keys) / len(tasks), 0.975], axis=1).max(axis=1)
    else:
        ends = np.quantile(np.average(each, 0, sizes), [0.025 / len(keys), 0.975])
    (low, high), most = ends.tolist(), float(found.max())
    return most, [min(low, most), max(high, most)], [np.mean(luck), np.quantile(luck, 0.95)]


def _plausible_shares(
    scores: np.ndarray, trained: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Draws [_DRAWS] of the percentage found where 1 in n + 1 of all unseen images would be.

    The highest of n scores may lie on either side of that threshold, while a bootstrap could only
    lower it. So their tail is taken to be exponential, and the gap is its scale times log Exp(1).
    """
    top, members = np.sort(scores[~trained])[-_TAIL - 1 :], np.sort(scores[trained])
    scales = (top - top[0]).sum() / rng.gamma(max(len(top) - 1, 1), size=_DRAWS)
    thresholds = top[-1] + scales * np.log(rng.exponential(size=_DRAWS))
    below = np.searchsorted(members, thresholds, side="right")
    return 100 * rng.beta(len(members) - below + 0.5, below + 0.5)


def _described(task: Tested) -> dict[str, Any]:
    trained, memory = task.trained, task.scores["memory"]
    closest = [each for (test, _), each in memory.items() if test.startswith("nearest")]
    is_copied = np.max([0.0 * trained, *closest], axis=0) >= membership.NEAR_COPY
    return {
        "name": task.name,
        "trained": int(trained.sum()),
        "unseen": int((~trained).sum()),
        "chance": 100 / (1 + int((~trained).sum())),
        "near_copies": 100 * float(is_copied[trained].mean()),
        "unseen_near_copies": 100 * float(is_copied[~trained].mean()),
        "tests": [
            {"part": part, "test": test, "vectors": name, **membership.detection(each, trained)}
            for part, scores in task.scores.items()
            for (test, name), each in scores.items()
        ],
    }


def _pooled(tasks: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """Means over all the training images. A task without such a test counts as guessing."""
    sizes, naming = [task["trained"] for task in tasks], ("part", "test", "vectors")

    def mean(values: Sequence[float]) -> float:
        return float(np.average(values, weights=sizes))

    rows = [{tuple(row[key] for key in naming): row for row in task["tests"]} for task in tasks]
    tests = [
        dict(zip(naming, test, strict=True))
        | {key: mean([own.get(test, _GUESSING)[key] for own in rows]) for key in _FIGURES}
        for test in dict.fromkeys(test for own in rows for test in own)
    ]
    shares = ("chance", "near_copies", "unseen_near_copies")
    return {key: mean([task[key] for task in tasks]) for key in shares} | {"tests": tests}


def _worst(tests: Sequence[dict[str, Any]]) -> dict[str, Any]:
    nothing = {"part": "weights", "test": "guessing", "vectors": "nothing learned", **_GUESSING}
    return max(tests, key=lambda row: (row["found"], row["auroc"]), default=nothing)
