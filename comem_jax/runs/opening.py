"""Opens the run in a workdir, and sees that going on with it overwrites no other work."""

import logging
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Self

from ml_collections import ConfigDict

from comem_jax.backbones import load_backbone
from comem_jax.common.errors import UserError
from comem_jax.common.snapshots import Snapshot
from comem_jax.config import stored as stored_configs
from comem_jax.config.loading import check_config, load_config, with_absolute_paths
from comem_jax.config.resuming import with_own_settings
from comem_jax.devices import hosts
from comem_jax.report.runs import is_finished
from comem_jax.runs.run import Run
from comem_jax.runs.storage.checkpoints import Mark
from comem_jax.runs.storage.workdir import Workdir

logger = logging.getLogger(__name__)


class OpenRun:
    """A run, with what its workdir held when it was opened, so that a change there is noticed."""

    def __init__(
        self, config: ConfigDict, workdir: Workdir, marks: list[Mark], snapshot: Snapshot | None
    ) -> None:
        self.run = Run(config, load_backbone(config.backbone), workdir)
        self._marks, self._revision = marks, workdir.checkpoints.revision()
        self._refusal: UserError | None = None  # why it may not learn in this workdir
        if snapshot:
            self.run.restore(snapshot)

    @classmethod
    def start(cls, config: ConfigDict | None, path: str | os.PathLike) -> Self:
        """Starts a run, or goes on with the one at `path`. `Learner` explains the arguments."""
        workdir = Workdir(path)
        newest = workdir.checkpoints.load_newest(marks := workdir.checkpoints.marks())
        stored = newest[1].facts["run"]["config"] if newest else None
        if config is None:
            config = stored_configs.stored_config(stored) if stored else load_config()
        check_config(config)
        config = with_absolute_paths(config)
        if stored:
            config = with_own_settings(config, stored)
            if changes := stored_configs.changed_settings(stored, config):
                raise _other_settings(workdir, changes)
        return cls(config, workdir, marks, newest[1] if newest else None)

    @classmethod
    def load(
        cls, path: str | os.PathLike, after: int | None, overrides: Mapping[str, Any] | None
    ) -> Self:
        """Opens a saved run with its own settings. `Learner.load` explains the arguments."""
        workdir = Workdir(path)
        marks = workdir.checkpoints.marks()
        mark, snapshot = workdir.newest(after or None)
        stored = snapshot.facts["run"]["config"]
        config = stored_configs.reopened_config(stored, overrides)
        opened = cls(config, workdir, marks, None if after == 0 else snapshot)
        if after == 0:  # the newest checkpoint only says what the pretrained model is
            opened.run.check_backbone(snapshot)
            mark = Mark(0)
        if unfinished := opened.run.unfinished:
            model = f"that after task {mark.tasks}" if mark.tasks else "the pretrained one"
            name = unfinished.facts["name"]
            logger.warning("%r is unfinished. Until it is finished, the model is %s.", name, model)
        if changes := stored_configs.changed_settings(stored, config):
            opened._refusal = _other_settings(workdir, changes)
        elif after is not None and mark != marks[-1]:
            opened._refusal = UserError(
                f"{workdir.path} has gone on past task {after}. Save this model to a new workdir, "
                "and learn there."
            )
        return opened

    def save(self, path: str | os.PathLike) -> None:
        """Copies the run to a new workdir, where it may learn whatever kept it from that here."""
        target = Workdir(path)
        if target.path == self.run.workdir.path and not self._refusal:
            return
        self._check_not_edited()
        with target.writing():
            if target.checkpoints.marks():
                raise UserError(f"{target.path} already holds a run. Save to a new folder.")
            self.run.move_to(target)
        self._marks, self._revision, self._refusal = target.checkpoints.marks(), "", None

    @contextmanager
    def learning(self, check: Callable[[], None]) -> Iterator[None]:
        """Locks the workdir for the run to go on, if nothing has changed it and `check` passes."""
        workdir, checkpoints = self.run.workdir, self.run.workdir.checkpoints
        if self._refusal:
            raise self._refusal
        with workdir.writing():
            self._check_not_edited()
            if checkpoints.marks() != self._marks:
                raise UserError(f"Another run has written to {workdir.path}. Open it again.")
            if not self._marks and is_finished(workdir.last_results()):
                raise UserError(
                    f"{workdir.path} has a finished run's scores, but its checkpoints are "
                    "gone, so it cannot go on. Use a new workdir."
                )
            check()
            try:
                for mark in self._marks:
                    if mark > self.run.mark:
                        checkpoints.set_aside(mark)
                yield
            except BaseException:
                if hosts.count() == 1:
                    self._marks = checkpoints.marks()
                else:
                    self._refusal = UserError("The hosts are out of step. Start all of them again.")
                raise
            self._marks = checkpoints.marks()

    def _check_not_edited(self) -> None:
        """Refuses a workdir that `forget` has edited, as this run would write it all back."""
        workdir = self.run.workdir
        if workdir.checkpoints.revision() != self._revision:
            raise UserError(f"`comem forget` has edited {workdir.path}. Open it again.")


def _other_settings(workdir: Workdir, changes: Mapping[str, str]) -> UserError:
    return UserError(
        f"{workdir.path} holds a run with other settings: {', '.join(changes.values())}. Use its "
        "settings, or a new workdir; `comem learn NEW --start-from OLD` takes its model along."
    )
