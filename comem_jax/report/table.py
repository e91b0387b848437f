"""The score matrix as text."""

from collections.abc import Mapping
from typing import Any

from comem_jax.report.continual import Score, continual_metrics

_SUMMARY = ("last", "average", "transfer", "forgetting", "bwt", "fwt")


def score_table(results: Mapping[str, Any]) -> str:
    """A zero-shot row, a row after each stage, and the continual metrics."""
    labels = ["zero-shot", *(f"after {_printable(stage)}" for stage in results["stages"])]
    rows = [[results["metrics"][0], *map(_printable, results["tasks"]), "mean"]]
    for label, scores in zip(labels, [results["zero_shot"], *results["scores"]], strict=True):
        mean = continual_metrics([scores], scores)["last"]
        rows.append([label, *map(_number, [*scores, mean])])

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


def _printable(name: str) -> str:
    """A name cannot break a row or send codes to the terminal."""
    return name if name.isprintable() else ascii(name)
