"""Brings a snapshot that an earlier version stored up to the present format."""

import copy
from collections.abc import Callable

from comem_jax.common.snapshots import Snapshot

FORMAT_VERSION = 3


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


def _add_confusions(snapshot: Snapshot) -> Snapshot:
    """Adds the lists of mistakes that came with classes. A model without classes stores none."""
    facts = copy.deepcopy(snapshot.facts)
    for columns in facts["scores"].values():
        for column in columns:
            column["confusions"] = []
    return snapshot._replace(facts=facts)


# Entry n turns a snapshot of format n into one of format n + 1.
MIGRATIONS: dict[int, Callable[[Snapshot], Snapshot]] = {1: _add_kinds, 2: _add_confusions}
