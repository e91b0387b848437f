"""Builds `report.html`, one file that loads nothing. The template escapes every text."""

import base64
import hashlib
from collections.abc import Mapping
from importlib import resources
from typing import Any

import jinja2
import numpy as np
from matplotlib import colormaps
from matplotlib.colors import to_hex

from comem_jax.common.display import printable
from comem_jax.common.dotted import flattened
from comem_jax.report import verdicts
from comem_jax.report.atlas import Atlas
from comem_jax.report.continual import continual_metrics
from comem_jax.report.graph_map import graph_map
from comem_jax.report.memory_views import classifier_rows
from comem_jax.report.moved import WITH_EXAMPLES, Examples, most_moved
from comem_jax.report.plots.drawing import colour
from comem_jax.report.plots.run import Logged, Results, column_names, gains, run_plots, score_rows
from comem_jax.report.table import numbered, partial_rows_note, score_text

_MOST_CONFUSIONS = 12


def report_files(
    results: Results,
    logged: Logged,
    config: Mapping[str, Any],
    versions: Mapping[str, str],
    atlas: Atlas | None,
    examples: Examples | None = None,
) -> dict[str, str | bytes]:
    """Returns the page and the plots, by their paths in a workdir.

    With `examples`, the page holds some of the data, and so has a name of its own.
    """
    plots = run_plots(results, logged, config["memory"]["budget_mb"], ("svg", "png"))
    labels, scores = score_rows(results)
    shades = colormaps["RdBu"](0.5 + gains(scores) / 3.4)
    cells = [
        [(None if np.isnan(s) else s, to_hex(shade)) for s, shade in zip(*row, strict=True)]
        for row in zip(scores, shades, strict=True)
    ]
    verdict = next(iter(results.get("verdicts", [])[-1:]), None)
    script = _asset("graph.js")
    page = _template("report.html").render(
        results=results,
        zero_shot=continual_metrics([results["zero_shot"]], results["zero_shot"])["last"],
        tasks=numbered(results["tasks"]),
        columns=column_names(results),
        last_measured=_last_measured(results),
        verdict=verdict,
        wording=verdicts,
        moved=most_moved(verdict) if verdict else {},
        examples=examples,
        rows=list(zip(labels, cells, strict=True)),
        partial_rows_note=partial_rows_note(results),
        plots=_data_urls(plots),
        settings=flattened(config),
        versions=versions,
        atlas=atlas,
        classifier=classifier_rows(atlas) if atlas else [],
        confusions=_commonest(results),
        graph=graph_map(atlas) if atlas and atlas.concepts else None,
        colour=colour,
        style=_asset("style.css"),
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )
    if examples is not None:
        return {WITH_EXAMPLES: page}
    return {"report.html": page} | {f"plots/{name}": image for name, image in plots.items()}


def notebook_html(results: Results, logged: Logged, budget_mb: float, table: str) -> str:
    plots = _data_urls(run_plots(results, logged, budget_mb, ("png",)))
    return _template("notebook.html").render(table=table, plots=plots)


def _last_measured(results: Results) -> float | None:
    """The mean over the learned tasks of each one's newest score that is known."""
    rows, count = results["scores"], len(results["scores"])
    newest = [next((r[j] for r in rows[j:][::-1] if r[j] is not None), None) for j in range(count)]
    known = [score for score in newest if score is not None]
    return float(np.mean(known)) if known else None


def _commonest(results: Results) -> list[tuple[str, str, str, int]]:
    """The mistakes that were made most often, over all tasks: the task, two classes and a count."""
    by_task = zip(numbered(results["tasks"]), results.get("confusions", ()), strict=False)
    rows = [(task, true, taken, count) for task, own in by_task for true, taken, count in own]
    return sorted(rows, key=lambda row: -row[3])[:_MOST_CONFUSIONS]


def _data_urls(plots: Mapping[str, bytes]) -> dict[str, str]:
    found: dict[str, str] = {}  # each plot's first file
    for file, image in plots.items():
        name, suffix = file.split(".")
        kind = "svg+xml" if suffix == "svg" else suffix
        found.setdefault(name, f"data:image/{kind};base64,{base64.b64encode(image).decode()}")
    return found


def _template(name: str) -> jinja2.Template:
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    environment.filters["score"] = score_text
    environment.filters["printable"] = lambda value: printable(str(value))
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    return environment.from_string(_asset(name))


def _asset(name: str) -> str:
    return (resources.files(__package__) / "assets" / name).read_text("utf-8")
