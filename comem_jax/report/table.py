"""The score matrix as text."""

from collections.abc import Mapping, Sequence
from typing import Any

from comem_jax.display import printable
from comem_jax.report.continual import Score, continual_metrics

_SUMMARY = ("last", "average", "transfer", "forgetting", "bwt", "fwt")


def score_table(results: Mapping[str, Any]) -> str:
    """A zero-shot row, a row after each stage, and the continual metrics."""
    labels = ["zero-shot", *(f"after {name}" for name in _numbered(results["stages"]))]
    watched = results["watched"]
    extra = [f"{printable(column['name'])} (watched)" for column in watched]
    rows = [[next(iter(results["metrics"]), ""), *_numbered(results["tasks"]), "mean", *extra]]
    for model, scores in enumerate([results["zero_shot"], *results["scores"]]):
        mean = continual_metrics([scores], scores)["last"]
        others = [[column["zero_shot"], *column["scores"]][model] for column in watched]
        rows.append([labels[model], *map(_number, [*scores, mean, *others])])

    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = [
        "  ".join([label.ljust(widths[0]), *map(str.rjust, cells, widths[1:])])
        for label, *cells in rows
    ]
    lines.insert(1, "-" * len(lines[0]))
    summary = "   ".join(f"{name} {_number(results[name])}" for name in _SUMMARY)
    cost = (
        f"memory {results['memory_bytes'] / 1e6:.2f} MB   "
        f"trainable parameters {results['trainable_parameters']:,}"
    )
    return "\n".join([*lines, "", summary, cost])


def _number(score: Score) -> str:
    return "n/a" if score is None else f"{score:.2f}"


def _numbered(names: Sequence[str]) -> list[str]:
    """A name that comes again is told apart by its turn: "shop", "shop #2"."""
    turns = [names[: index + 1].count(name) for index, name in enumerate(names)]
    return [printable(n) + (f" #{t}" if t > 1 else "") for n, t in zip(names, turns, strict=True)]
