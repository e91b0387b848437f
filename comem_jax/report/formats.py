"""One table as text, Markdown, CSV or LaTeX. In each, a cell's text is never taken for markup."""

import csv
import io
import re
import statistics
from collections.abc import Callable, Sequence
from typing import NamedTuple, Self

from comem_jax.common.display import printable


class Spread(NamedTuple):
    """A mean, and the sample standard deviation if there was more than one value."""

    mean: float
    deviation: float | None = None

    @classmethod
    def of(cls, values: Sequence[float | None]) -> Self | None:
        """Returns None if a value is missing."""
        known = [value for value in values if value is not None]
        if not known or len(known) < len(values):
            return None
        return cls(statistics.fmean(known), statistics.stdev(known) if known[1:] else None)


class FineSpread(Spread):
    """A `Spread` shown to four decimals, for a rate or a distance that two would hide."""


Cell = str | int | float | Spread | None
Rows = Sequence[Sequence[Cell]]  # the first is the header

_LATEX = {character: f"\\{character}" for character in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",  # after the end of a row, these two would be read as its options
    "*": "{*}",
    "±": r"$\pm$",
}


def as_text(rows: Rows) -> str:
    cells = [list(map(_cell_text, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    lines = [
        "  ".join([label.ljust(widths[0]), *map(str.rjust, others, widths[1:])]).rstrip()
        for label, *others in cells
    ]
    return "\n".join([lines[0], "-" * len(lines[0]), *lines[1:]])


def as_markdown(rows: Rows) -> str:
    def escaped(cell: Cell) -> str:
        return re.sub(r"[\\`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", _cell_text(cell))

    lines = ["| " + " | ".join(map(escaped, row)) + " |" for row in rows]
    return "\n".join([lines[0], "|---" * len(rows[0]) + "|", *lines[1:]])


def as_latex(rows: Rows) -> str:
    """Formats a `tabular`, which needs the booktabs package."""
    table = str.maketrans(_LATEX)
    lines = [" & ".join(_cell_text(cell).translate(table) for cell in row) + r" \\" for row in rows]
    start = rf"\begin{{tabular}}{{l{'r' * (len(rows[0]) - 1)}}}"
    rules = [r"\toprule", lines[0], r"\midrule", *lines[1:], r"\bottomrule"]
    return "\n".join([start, *rules, r"\end{tabular}"])


def as_csv(rows: Rows) -> str:
    """Formats CSV, with two columns for a `Spread`. What a spreadsheet would run is quoted."""
    columns: list[Sequence[Cell]] = []
    for name, *cells in zip(*rows, strict=True):
        if any(isinstance(cell, Spread) for cell in cells):
            means, deviations = zip(*(cell or (None, None) for cell in cells), strict=True)
            columns += [[name, *means], [f"{name} deviation", *deviations]]
        else:
            columns.append([name, *cells])

    def inert(cell: Cell) -> Cell:
        if not isinstance(cell, str):
            return cell
        return "'" * cell.lstrip().startswith(tuple("=+-@")) + printable(cell)

    text = io.StringIO()
    lines = (map(inert, row) for row in zip(*columns, strict=True))
    csv.writer(text, lineterminator="\n").writerows(lines)
    return text.getvalue().removesuffix("\n")


# By name: the file's suffix, and the writer.
FORMATS: dict[str, tuple[str, Callable[[Rows], str]]] = {
    "text": ("txt", as_text),
    "markdown": ("md", as_markdown),
    "csv": ("csv", as_csv),
    "latex": ("tex", as_latex),
}


def _cell_text(cell: Cell) -> str:
    if isinstance(cell, FineSpread):
        return " ± ".join(f"{part:.4f}" for part in cell if part is not None)
    if isinstance(cell, Spread):
        return " ± ".join(_cell_text(part) for part in cell if part is not None)
    if isinstance(cell, float):
        return f"{cell:.2f}"
    return "" if cell is None else printable(cell) if isinstance(cell, str) else f"{cell:,}"
