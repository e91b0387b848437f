"""Progress bars, which only the lead host draws."""

import sys

from tqdm.auto import tqdm

from comem_jax.common.display import printable
from comem_jax.devices import hosts


def progress_bar(description: str, total: int, done: int = 0, hidden: bool = False) -> tqdm:
    """Starts a bar on standard error. Short work shows none, and a log file gets few lines."""
    interval = 0.2 if sys.stderr.isatty() else 30
    return tqdm(
        desc=printable(description),
        total=total,
        initial=done,
        leave=False,
        mininterval=interval,
        delay=interval,
        dynamic_ncols=True,
        disable=hidden or not hosts.is_lead(),
    )
