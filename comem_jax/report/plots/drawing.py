"""What all plots share. They use Matplotlib's objects alone, so a notebook's state is untouched."""

import io
import textwrap
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from comem_jax.common.display import printable

# Tableau's ten, which the page's graph uses too.
COLOURS = "#4e79a7 #f28e2b #59a14f #e15759 #b07aa1 #76b7b2 #edc948 #ff9da7 #9c755f #8a8582".split()  # noqa: SIM905
_STYLE: Any = {
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlelocation": "left",
    "axes.titleweight": "bold",
    "axes.titlesize": 11,
    "axes.formatter.useoffset": False,
    "font.size": 9,
    "legend.frameon": False,
    "svg.fonttype": "none",  # the viewer has fonts for more scripts than Matplotlib does
    "svg.hashsalt": "comem",
    "text.parse_math": False,  # a name may have dollar signs
    "text.usetex": False,
}


@contextmanager
def styled() -> Iterator[None]:
    """Applies the plots' style. Draw and save them within this block."""
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing|constrained_layout not applied")
        yield


def new_axes(title: str, x: str = "", y: str = "", size: tuple[float, float] = (5.2, 3.3)) -> Axes:
    axes = Figure(size, layout="constrained").add_subplot()
    axes.set(title=title, xlabel=x, ylabel=y)
    return axes


def colour(index: int) -> str:
    return COLOURS[index % len(COLOURS)]


def label(text: str, width: int = 22) -> str:
    """Shortens a name enough to leave room for the plot."""
    text = printable(text)
    return text if len(text) <= width else text[: width - 1] + "…"


def wrapped(text: str) -> str:
    return textwrap.fill(label(text, 90), 45)


def legend(axes: Axes, names: Sequence[str], lines: Sequence[Any] | None = None) -> None:
    """Puts a legend beside the plot, unless there are more lines than colours."""
    if 0 < len(names) <= len(COLOURS):
        place: Any = {"loc": "upper left", "bbox_to_anchor": (1, 1), "handlelength": 1.2}
        axes.legend(lines or axes.lines[: len(names)], names, **place)


def rendered(plots: Mapping[str, Axes], suffixes: Sequence[str]) -> dict[str, bytes]:
    """Returns each plot in each format, by file name."""
    files = {}
    for name, axes in plots.items():
        figure: Any = axes.figure
        for suffix in suffixes:
            undated = {"Date": None} if suffix == "svg" else None
            figure.savefig(content := io.BytesIO(), format=suffix, dpi=150, metadata=undated)
            files[f"{name}.{suffix}"] = content.getvalue()
            figure.set_layout_engine("none")  # once is enough, and it is most of the time
    return files
