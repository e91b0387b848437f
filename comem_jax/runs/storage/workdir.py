"""A run's folder, which may be local or in a bucket."""

import json
import logging
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import chain, repeat
from typing import Any, NamedTuple

import filelock

from comem_jax.common.errors import UserError
from comem_jax.common.files import absolute_path, is_remote, read_json, write_whole
from comem_jax.common.snapshots import Snapshot
from comem_jax.devices import hosts
from comem_jax.report.runs import has_form, read_results
from comem_jax.runs.storage.buckets import BucketCheckpoints, reaching
from comem_jax.runs.storage.checkpoints import Checkpoints, Mark

logger = logging.getLogger(__name__)

_FINISHED = "checkpoints/finished.json"
_WRITTEN = """config.json results.json metrics.jsonl versions.json by_image.json variant.json
    report.html plots privacy.json""".split()  # noqa: SIM905


class Finished(NamedTuple):
    """A stage that was learned to its end."""

    name: str
    data: str  # the hash of what it trained on; empty if that is not known


class Workdir:
    """Reads and writes a run's files. With several hosts, only the lead touches them."""

    def __init__(self, path: str | os.PathLike) -> None:
        self.remote = is_remote(path)
        self.path = absolute_path(path)  # Orbax takes no other
        store = BucketCheckpoints if self.remote else Checkpoints
        self.checkpoints = store(self.path / "checkpoints")
        if not self.remote:  # a bucket's checkpoints are never replaced
            self._finish_editing()

    @contextmanager
    def writing(self) -> Iterator[None]:
        """Keeps other runs out, and turns a failed write into advice. A bucket has no locks."""
        try:
            with ExitStack() as held:
                self._lock(held)
                yield
        except OSError as error:
            raise UserError(
                f"Cannot write to {self.path} ({error.strerror or error}). What was saved is "
                "whole: free some space or fix the path, and run the same command to go on."
            ) from error

    @hosts.from_lead
    def _finish_editing(self) -> None:
        """Puts back in place any checkpoint that a killed `forget` left under another name."""
        if self.checkpoints.is_half_replaced():
            with self.writing():
                pass
        if (self.checkpoints.folder / "forgetting").exists():
            logger.warning("A `comem forget` on %s has not finished. Run it again.", self.path)

    @hosts.from_lead
    def _lock(self, held: ExitStack) -> None:
        if self.remote:
            with reaching(self.path):
                self._claim()
            return
        self._claim()
        try:
            # The system drops this lock when its holder dies, so it is never left stale.
            held.enter_context(filelock.FileLock(self.path / ".lock", blocking=False))
        except filelock.Timeout as error:
            raise UserError(
                f"Another run is using {self.path}. Wait for it to end, or use another workdir."
            ) from error
        self.checkpoints.finish_replacing()

    def _claim(self) -> None:
        """Marks the folder as a run's, unless another program's files would be overwritten."""
        if (mark := self.checkpoints.folder / "comem-run").exists():
            return
        taken = [name for name in _WRITTEN if (self.path / name).exists()]
        if taken and not self.checkpoints.marks():
            raise UserError(f"{self.path} holds no run, but has a {taken[0]}. Use a new workdir.")
        self.checkpoints.folder.mkdir(parents=True, exist_ok=True)
        mark.write_text("")

    def newest(self, after: int | None = None) -> tuple[Mark, Snapshot]:
        """Loads the newest whole checkpoint, or the one at the end of task `after`."""
        if not (marks := self.checkpoints.marks()):
            raise UserError(f"{self.path} holds no saved run. Give the workdir of one that does.")
        finished = [mark.tasks for mark in marks if not mark.steps]
        if after is not None and after not in finished:
            raise UserError(
                f"{self.path} has no model after task {after}. It has: {sorted({0, *finished})}."
            )
        newest = self.checkpoints.load_newest(marks if after is None else [Mark(after)])
        assert newest is not None
        if after is None and (lost := self.finished_stages()[newest[0].tasks :]):
            logger.warning(
                "The checkpoint after %r is lost, so the model is without it.", lost[0].name
            )
        return newest

    def finished_stages(self) -> list[Finished]:
        """Lists every stage that was ever finished here, even if its checkpoint is gone."""
        longest: list[Finished] = []
        for record in (self.read_json(_FINISHED), self.last_results()):
            names, data = record.get("stages", []), record.get("training_data", [])
            if has_form(names, [str]) and has_form(data, [str]) and len(names) > len(longest):
                longest = list(map(Finished, names, chain(data, repeat(""))))
        return longest

    def note_finished(self, stages: list[Finished]) -> None:
        """Records the stages apart from `results.json`, which follows the checkpoint in use."""
        stages = max(stages, self.finished_stages(), key=len)
        names, data = [stage.name for stage in stages], [stage.data for stage in stages]
        self.write_json(_FINISHED, {"stages": names, "training_data": data})

    @hosts.from_lead
    def last_results(self) -> dict[str, Any]:
        """Reads `results.json`, which may know of more than the newest whole checkpoint does."""
        return read_results(self.path)

    @hosts.from_lead
    def read_json(self, name: str) -> dict[str, Any]:
        return read_json(self.path / name)

    @hosts.from_lead
    def write_json(self, name: str, content: Any) -> None:
        write_whole(self.path / name, json.dumps(content, indent=2, allow_nan=False) + "\n")
