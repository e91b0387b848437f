"""Plots one run's scores, validation, losses, gates, memory and speed."""

from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from comem_jax.report.plots import drawing
from comem_jax.report.table import model_labels, numbered, watched_label

Results = Mapping[str, Any]
Logged = Sequence[Mapping[str, Any]]
_MOST_POINTS = 400  # on a line; a longer one is averaged down
_GATES = {"confidence": "claims", "entropy": "images", "replay": "replayed"}


def run_plots(
    results: Results, logged: Logged, budget_mb: float, suffixes: Sequence[str]
) -> dict[str, bytes]:
    """Draws the plots that have data, from `results.json` and `metrics.jsonl`, as named files."""
    with drawing.styled():
        plots = {"curves": _curves(results), "losses": _losses(logged), "gates": _gates(results)}
        plots |= {"memory": _memory(logged, budget_mb), "speed": _speed(logged)}
        plots |= {"validation": _validation(results, logged)}
        plots = {name: axes for name, axes in plots.items() if axes.lines}
        matrix = {"scores": _matrix(results)} if results["tasks"] else {}
        return drawing.rendered(matrix | plots, suffixes)


def score_rows(results: Results) -> tuple[list[str], np.ndarray]:
    """Returns each model's label, and the scores [models, `column_names`], with NaN for none."""
    tasks = np.array([results["zero_shot"], *results["scores"]], float)
    watched = (np.array([each["zero_shot"], *each["scores"]], float) for each in results["watched"])
    return model_labels(results), np.column_stack([tasks, *watched])


def column_names(results: Results) -> list[str]:
    """The tasks, and then the watched sets."""
    return [*numbered(results["tasks"]), *map(watched_label, results["watched"])]


def gains(scores: np.ndarray) -> np.ndarray:
    """Returns each score less its task's zero-shot one, scaled to lie from -1 to 1."""
    changes = np.nan_to_num(scores - scores[0])
    return changes / max(np.abs(changes).max(initial=0), 1)


def _matrix(results: Results) -> Axes:
    (labels, scores), tasks = score_rows(results), column_names(results)
    size = (min(2.4 + 0.6 * len(tasks), 16), min(1.5 + 0.34 * len(labels), 14))
    axes = drawing.new_axes("Scores", size=size)
    axes.imshow(gains(scores), cmap="RdBu", vmin=-1.7, vmax=1.7, aspect="auto")
    axes.set_xticks(range(len(tasks)), list(map(drawing.label, tasks)), rotation=35, ha="right")
    axes.set_yticks(range(len(labels)), list(map(drawing.label, labels)))
    for (row, column), score in np.ndenumerate(scores if len(tasks) <= 20 else []):
        text = "n/a" if np.isnan(score) else f"{score:.1f}"
        axes.text(column, row, text, ha="center", va="center")
    return axes


def _curves(results: Results) -> Axes:
    axes = _axes_by_task("Each task's score", "score, %")
    scores, lines = score_rows(results)[1], []
    for task, column in enumerate(scores.T):
        is_watched, colour = task >= len(results["tasks"]), drawing.colour(task)
        learned = 0 if is_watched else min(task + 1, len(column) - 1)
        steps = np.flatnonzero(~np.isnan(column))  # a line joins the scores that were measured
        before, after = steps[steps <= learned], steps[steps >= learned]
        axes.plot(before, column[before], ":", color=colour)
        lines += axes.plot(
            after, column[after], "s--" if is_watched else "o-", color=colour, markersize=4
        )
    axes.set_xlabel(
        "tasks learned (dotted: before its turn"
        + "; dashed: watched" * bool(results["watched"])
        + ")"
    )
    drawing.legend(
        axes,
        [drawing.label(name.removesuffix(" (watched)"), 16) for name in column_names(results)],
        lines,
    )
    return axes


def _validation(results: Results, logged: Logged) -> Axes:
    """Each task's gain on val as it trains, and a dot at what was kept."""
    axes = drawing.new_axes(
        "Each task's gain on val, as it trained", "step (dot: what was kept)", "points"
    )
    ends = [0, *(line["step"] for line in logged if "memory/bytes" in line)]
    names, lines = [], []
    stages = zip(
        numbered(results["stages"]), results.get("verdicts", ()), pairwise(ends), strict=False
    )
    for index, (name, verdict, (start, end)) in enumerate(stages):
        steps, scores = _series(
            [line for line in logged if start < line["step"] <= end], "val/score"
        )
        if verdict and len(steps):
            tried, colour = (
                {each["share"]: each["score"] for each in verdict["tried"]},
                drawing.colour(index),
            )
            lines += axes.plot([start, *steps], [0, *(scores - tried[0])], color=colour)
            axes.plot(end, tried[verdict["kept"]] - tried[0], "o", color=colour, markersize=5)
            names.append(drawing.label(name, 16))
    drawing.legend(axes, names, lines)
    return axes


def _losses(logged: Logged) -> Axes:
    axes = drawing.new_axes("Losses, before their weights", "step")
    keys = dict.fromkeys(key for line in logged for key, value in line.items() if value)
    names = [k.removeprefix("loss/") for k in keys if k.startswith("loss/") and k != "loss/total"]
    names.sort(key=lambda name: name != "task")
    for index, name in enumerate(names):
        axes.plot(*_series(logged, f"loss/{name}"), color=drawing.colour(index), linewidth=1)
    axes.set_yscale("symlog", linthresh=0.01)
    axes.yaxis.set_major_formatter("{x:g}")
    drawing.legend(axes, names)
    _mark_task_ends(axes, logged)
    return axes


def _gates(results: Results) -> Axes:
    axes, names = _axes_by_task("What passes the gates", "%"), list[str]()
    for gate, what in _GATES.items():
        rates = np.array([stage.get(f"gate/{gate}_pass") for stage in results["statistics"]], float)
        if not np.isnan(rates).all():
            colour = drawing.colour(len(names))
            axes.plot(np.arange(len(rates)) + 1, 100 * rates, "o-", color=colour)
            names.append(what)
    axes.set_ylim(0, 103)
    drawing.legend(axes, names)
    return axes


def _memory(logged: Logged, budget_mb: float) -> Axes:
    axes = _axes_by_task("Memory against its budget", "MB")
    sizes = [line["memory/bytes"] / 1e6 for line in logged if "memory/bytes" in line]
    if any(sizes):
        bars = axes.bar(np.arange(len(sizes)) + 1, sizes, 0.6, color=drawing.colour(0))
        limit = axes.axhline(budget_mb, color=drawing.colour(3), linestyle="--")
        drawing.legend(axes, ["stored", "budget"], [bars, limit])
    return axes


def _speed(logged: Logged) -> Axes:
    axes = drawing.new_axes("Speed", "step", "pairs a second")
    steps, speeds = _series(logged, "pairs_per_second")
    if len(steps):
        axes.plot(steps, speeds, color=drawing.colour(0), linewidth=1)
        axes.set_ylim(bottom=0)
        _mark_task_ends(axes, logged)
    return axes


def _axes_by_task(title: str, unit: str) -> Axes:
    axes = drawing.new_axes(title, "tasks learned", unit)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    return axes


def _series(logged: Logged, key: str) -> np.ndarray:
    """Returns the steps and values [2, points] that were logged under `key`."""
    points = np.reshape([(line["step"], line[key]) for line in logged if key in line], (-1, 2))
    if len(points) > _MOST_POINTS:
        points = np.array([part.mean(axis=0) for part in np.array_split(points, _MOST_POINTS)])
    return points.T


def _mark_task_ends(axes: Axes, logged: Logged) -> None:
    for step in [line["step"] for line in logged if "memory/bytes" in line][:-1]:
        axes.axvline(step + 0.5, color="0.88", linewidth=0.8, zorder=0)
