"""Reads a saved run without its backbone: its report, and its concept graph."""

import base64
import io
from typing import NamedTuple

from ml_collections import ConfigDict

from comem_jax.common.errors import UserError
from comem_jax.common.snapshots import Snapshot
from comem_jax.config.stored import stored_config
from comem_jax.data.examples import Example
from comem_jax.data.images import decode_bytes, read_image_bytes
from comem_jax.data.spooled import fingerprint
from comem_jax.data.streams import sources
from comem_jax.memory import MemorySettings
from comem_jax.report.atlas import Atlas
from comem_jax.report.moved import Examples, Shown, most_moved
from comem_jax.report.runs import blaming_results
from comem_jax.runs.reporting import write_report
from comem_jax.runs.storage.workdir import Workdir

_THUMBNAIL, _MOST_TEXTS = 144, 3  # pixels; and how many of an image's texts are shown


class SavedMemory(NamedTuple):
    atlas: Atlas
    config: ConfigDict


def saved_memory(workdir: Workdir, after: int | None = None) -> SavedMemory:
    _, checkpoint = workdir.newest(after)
    config = stored_config(checkpoint.facts["run"]["config"])
    if not (atlas := Atlas.of(checkpoint, MemorySettings(**config.memory))):
        raise UserError(f"method={config.method} keeps no concept graph. Only comem does.")
    return SavedMemory(atlas, config)


def rebuild_report(workdir: Workdir, with_examples: bool = False) -> None:
    """It needs no data. A sweep's run whose models were discarded gets a page without the graph."""
    if not (stored := workdir.read_json("config.json")) or "scores" not in workdir.last_results():
        raise UserError(
            f"{workdir.path} lacks a whole config.json and results.json. Give a run's workdir; "
            "if this is one, repeat its last command to write them again."
        )
    checkpoint = workdir.newest()[1] if workdir.checkpoints.marks() else None
    examples = _examples(checkpoint) if with_examples else None
    with blaming_results([workdir.path]):
        write_report(workdir, stored_config(stored), checkpoint, examples)


def _examples(checkpoint: Snapshot | None) -> Examples:
    """Reads the held-out examples that the last update moved most, where they are unchanged."""
    stages = checkpoint.facts["run"]["stages"] if checkpoint else []
    if not (checkpoint and stages and (verdict := stages[-1].get("verdict"))):
        raise UserError(
            "This run has no checkpoint with a verdict, so no query is known to have moved."
        )
    moved = [each for some in most_moved(verdict).values() for each in some]
    columns = [column for group in checkpoint.facts["scores"].values() for column in group]
    homes = {column.get("val") or column["fingerprint"]: column["source"] for column in columns}
    shown: dict[tuple[int, int], Shown] = {}
    for index in {each.set_index for each in moved}:
        key = verdict["sets"][index]["data"]
        task = sources.reopen(homes.get(key, {}))
        for split in (task.val, task.test) if task else ():
            if fingerprint(split) == key:
                shown |= {
                    (index, m.row): _shown(split[m.row]) for m in moved if m.set_index == index
                }
    return shown


def _shown(example: Example) -> Shown:
    image = decode_bytes(read_image_bytes(example.image), example.image)
    image.thumbnail((_THUMBNAIL, _THUMBNAIL))
    image.save(content := io.BytesIO(), "JPEG")
    picture = f"data:image/jpeg;base64,{base64.b64encode(content.getvalue()).decode()}"
    return Shown(picture, example.texts[:_MOST_TEXTS])
