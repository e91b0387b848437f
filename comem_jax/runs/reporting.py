"""Makes a run's report from its workdir."""

import json
from contextlib import suppress
from typing import Any

from ml_collections import ConfigDict

from comem_jax.common.files import write_files
from comem_jax.common.snapshots import Snapshot
from comem_jax.devices import hosts
from comem_jax.report.moved import Examples
from comem_jax.runs.storage.workdir import Workdir


@hosts.from_lead
def write_report(
    workdir: Workdir,
    config: ConfigDict,
    checkpoint: Snapshot | None,
    examples: Examples | None = None,
) -> None:
    """Writes `report.html` and the plots. Without a `checkpoint`, the page has no concept graph."""
    # These import Matplotlib and igraph, which a run that only predicts does without.
    from comem_jax.memory import MemorySettings
    from comem_jax.report.atlas import Atlas
    from comem_jax.report.page import report_files

    atlas = checkpoint and Atlas.of(checkpoint, MemorySettings(**config.memory))
    results, versions = workdir.last_results(), workdir.read_json("versions.json")
    files = report_files(
        results, logged_metrics(workdir), config.to_dict(), versions, atlas or None, examples
    )
    write_files(workdir.path, files)


def logged_metrics(workdir: Workdir) -> list[dict[str, Any]]:
    """The lines of `metrics.jsonl`, less one that is still being written."""
    path, logged = workdir.path / "metrics.jsonl", []
    for line in path.read_bytes().splitlines() if path.exists() else ():
        with suppress(ValueError):
            logged.append(json.loads(line))
    return logged
