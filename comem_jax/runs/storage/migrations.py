"""Brings a snapshot that an earlier version stored up to the present format."""

import copy
from collections.abc import Callable

from comem_jax.common.snapshots import Snapshot

FORMAT_VERSION = 2


def _add_kinds(snapshot: Snapshot) -> Snapshot:
    """Adds the labels and task heads that format 1, which knew only retrieval, lacked."""
    facts = copy.deepcopy(snapshot.facts)
    facts["trainer"]["params"]["labels"] = {}
    facts["scores"]["unseen"] = []
    arrays = {
        name.replace("stage.teacher.", "stage.teacher.heads."): array
        for name, array in snapshot.arrays.items()
    }
    return Snapshot(arrays, facts)


# Entry n turns a snapshot of format n into one of format n + 1.
MIGRATIONS: dict[int, Callable[[Snapshot], Snapshot]] = {1: _add_kinds}
