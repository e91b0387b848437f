"""Reads a saved run without its backbone: its report, and its concept graph."""

from typing import NamedTuple

from ml_collections import ConfigDict

from comem_jax.common.errors import UserError
from comem_jax.config.stored import stored_config
from comem_jax.memory import MemorySettings
from comem_jax.report.atlas import Atlas
from comem_jax.report.runs import blaming_results
from comem_jax.runs.reporting import write_report
from comem_jax.runs.storage.workdir import Workdir


class SavedMemory(NamedTuple):
    atlas: Atlas
    config: ConfigDict


def saved_memory(workdir: Workdir, after: int | None = None) -> SavedMemory:
    _, checkpoint = workdir.newest(after)
    config = stored_config(checkpoint.facts["run"]["config"])
    if not (atlas := Atlas.of(checkpoint, MemorySettings(**config.memory))):
        raise UserError(f"method={config.method} keeps no concept graph. Only comem does.")
    return SavedMemory(atlas, config)


def rebuild_report(workdir: Workdir) -> None:
    """It needs no data. A sweep's run whose models were discarded gets a page without the graph."""
    if not (stored := workdir.read_json("config.json")) or "scores" not in workdir.last_results():
        raise UserError(
            f"{workdir.path} lacks a whole config.json and results.json. Give a run's workdir; "
            "if this is one, repeat its last command to write them again."
        )
    checkpoint = workdir.newest()[1] if workdir.checkpoints.marks() else None
    with blaming_results([workdir.path]):
        write_report(workdir, stored_config(stored), checkpoint)
