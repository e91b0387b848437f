"""What is shown in a terminal: progress bars, and users' text made safe."""

import sys

from tqdm.auto import tqdm

from comem_jax import hosts


def progress_bar(description: str, total: int, done: int = 0) -> tqdm:
    """A bar on standard error. In a log file it redraws seldom, to keep the file short."""
    interval = 0.2 if sys.stderr.isatty() else 30
    return tqdm(
        desc=printable(description),
        total=total,
        initial=done,
        leave=False,
        mininterval=interval,
        dynamic_ncols=True,
        disable=not hosts.is_lead(),
    )


def printable(text: str) -> str:
    """Users' text cannot break a row or send codes to the terminal."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
