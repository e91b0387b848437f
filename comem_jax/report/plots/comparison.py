"""Plots groups of runs side by side."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from comem_jax.report.comparison import figure
from comem_jax.report.formats import Spread
from comem_jax.report.plots import drawing
from comem_jax.report.runs import Groups, SavedRun, differing

_TITLES = {"last": "Last score", "forgetting": "Forgetting"}
_MARKERS = "os^D"  # each for as many groups as there are colours


def comparison_plots(groups: Groups) -> dict[str, bytes]:
    """Draws the plots as named files. Bars and bands are one standard deviation over seeds."""
    with drawing.styled():
        plots = {key: _dots(groups, key) for key in _TITLES} | {"progress": _progress(groups)}
        plots["score-by-memory"] = _costs(groups, "memory, MB", _megabytes)
        plots["score-by-time"] = _costs(groups, "seconds", lambda run: run.seconds)
        firsts = [members[0] for members in groups.values()]
        for setting in differing(firsts):
            values = {run.settings[setting] for run in firsts}
            if len(values) > 2 and all(isinstance(value, int | float) for value in values):
                plots |= {f"{key}-by-{setting}": _curves(groups, key, setting) for key in _TITLES}
        return drawing.rendered(plots, ("png", "pdf"))


def _spread(runs: Sequence[SavedRun], key: str) -> tuple[float, float]:
    mean, deviation = Spread.of([figure(run, key) for run in runs]) or (np.nan, None)
    return mean, deviation or 0


def _dots(groups: Groups, key: str) -> Axes:
    axes = drawing.new_axes(_TITLES[key], size=(6.5, 1 + 0.32 * len(groups)))
    means, deviations = zip(*(_spread(runs, key) for runs in groups.values()), strict=True)
    axes.errorbar(means, range(len(groups)), xerr=deviations, fmt="o", color=drawing.colour(0))
    axes.set_yticks(range(len(groups)), list(map(drawing.wrapped, groups)))
    axes.set_ylim(len(groups) - 0.5, -0.5)
    axes.grid(axis="x", alpha=0.3)
    return axes


def _megabytes(run: SavedRun) -> float | None:
    """All that it keeps, with EWC's importances. `joint` keeps all the data, which has no size."""
    results = run.results
    size = results["memory_bytes"] + results.get("memory", {}).get("weight_bytes", 0)
    return None if results["method"] == "joint" else size / 1e6


def _costs(groups: Groups, unit: str, cost_of: Callable[[SavedRun], float | None]) -> Axes:
    """Each group's last score against what it costs. The best are at the top left."""
    axes = drawing.new_axes(_TITLES["last"], unit, size=(8, 1.5 + max(2.5, 0.2 * len(groups))))
    points, names = list[Any](), list[Any]()
    for label, runs in groups.items():
        if cost := Spread.of(list(map(cost_of, runs))):
            marker = _MARKERS[len(points) // len(drawing.COLOURS) % len(_MARKERS)]
            mean, deviation = _spread(runs, "last")
            style = {"fmt": marker, "color": drawing.colour(len(points))}
            points.append(axes.errorbar(cost.mean, mean, deviation, **style)[0])  # type: ignore[arg-type]
            names.append(drawing.label(label, 36))
    if points:
        axes.legend(points, names, loc="upper left", bbox_to_anchor=(1, 1), handlelength=1.2)
    axes.grid(alpha=0.3)
    return axes


def _progress(groups: Groups) -> Axes:
    axes = drawing.new_axes("Mean score on the tasks so far", "tasks learned", size=(7, 3.6))
    in_turn = {label: runs for label, runs in groups.items() if runs[0].results.get("progress")}
    best = list(in_turn)[: len(drawing.COLOURS)]
    for index, runs in enumerate(in_turn[label] for label in best):
        scores = np.array([[p["last"] for p in run.results["progress"]] for run in runs], float)
        known = np.flatnonzero(~np.isnan(means := scores.mean(0)))
        axes.plot(known + 1, means[known], "o-", color=drawing.colour(index))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    drawing.legend(axes, [drawing.label(label, 36) for label in best])
    return axes


def _curves(groups: Groups, key: str, setting: str) -> Axes:
    """Plots `key` against `setting`, with a line for the groups that differ in that alone."""
    others = [k for k in differing([runs[0] for runs in groups.values()]) if k != setting]
    lines = defaultdict(list)
    for runs in groups.values():
        settings = runs[0].settings
        lines[tuple(settings[k] for k in others)].append((settings[setting], *_spread(runs, key)))
    curves = {rest: np.array(sorted(points)).T for rest, points in lines.items() if points[1:]}
    axes = drawing.new_axes(_TITLES[key], setting, size=(6.5, 3.4))
    for index, (values, means, deviations) in enumerate(curves.values()):
        colour = drawing.colour(index)
        axes.plot(values, means, "o-", color=colour)
        axes.fill_between(values, means - deviations, means + deviations, color=colour, alpha=0.15)
    if len(curves) > 1:
        drawing.legend(axes, [drawing.label(", ".join(map(str, rest)), 30) for rest in curves])
    return axes
