"""How long each task trains."""

import re

from ml_collections import ConfigDict

from comem_jax.common.errors import UserError
from comem_jax.data.examples import Task
from comem_jax.data.streams.sources import listed


def epochs_of(task: Task, train: ConfigDict) -> int:
    """Those given for its name, else for its files' format, else for its kind, else for all."""
    given = epochs_by_name(train.epochs_for)
    names = task.name, task.source.get("part_of", ""), task.origin.format, task.kind
    return next((given[name] for name in map(str.casefold, names) if name in given), train.epochs)


def epochs_by_name(text: str) -> dict[str, int]:
    """Reads `train.epochs_for`."""
    entries = [re.fullmatch(r"(.*\S)\s*=\s*0*([1-9][0-9]*)", entry) for entry in listed(text)]
    epochs = {entry[1].casefold(): int(entry[2]) for entry in entries if entry}
    if len(epochs) < len(entries):
        raise UserError(
            f"train.epochs_for={text} must give each name once, with a whole number above 0, "
            "as in maps=6,shoes=2."
        )
    return epochs
