"""The loop over a stream: learn a task, score every task, save. It resumes wherever it stopped."""

import logging
import time
from collections.abc import Sequence
from contextlib import closing, suppress
from typing import Any

import numpy as np
from clu import parameter_overview
from ml_collections import ConfigDict

from comem_jax.devices import hosts
from comem_jax.backbones import Backbone
from comem_jax.devices.compiling import require_determinism
from comem_jax.concepts import warn_of_idle_gates
from comem_jax.data.streams import sources
from comem_jax.devices.progress import progress_bar
from comem_jax.report.logs import MetricLog, SilentLog
from comem_jax.tasks import Model, Predictor
from comem_jax.features.cache import feature_cache, keep_compiled_code
from comem_jax.runs.storage.checkpoints import DamagedCheckpoint, Mark
from comem_jax.features.encoder import FeatureExtractor
from comem_jax.training.fitting import advising_on_memory
from comem_jax.runs.interrupts import Interrupted, deferred_signals
from comem_jax.devices.mesh import data_mesh
from comem_jax.runs.profiling import profiled
from comem_jax.runs.reporting import write_report
from comem_jax.runs.scoreboard import Column, Scoreboard
from comem_jax.training.stage import Stage
from comem_jax.training.trainer import Trainer
from comem_jax.runs.versions import versions
from comem_jax.runs.storage.workdir import Finished, Workdir
from comem_jax.common.trees import named_arrays
from comem_jax.common.snapshots import Snapshot
from comem_jax.data.examples import Task
from comem_jax.common.errors import UserError

logger = logging.getLogger(__name__)

_REPORT_SECONDS = 120  # before the run's end, the report is written no more often than this


class Run:
    """A trainer, its scores, and the workdir that keeps both.

    Attributes:
        stages: the name, data fingerprint and statistics of each finished stage.
        unfinished: the saved progress of the stage after those, if it was begun.
        logged_lines: the length of `metrics.jsonl` when the last stage finished.
    """

    def __init__(self, config: ConfigDict, backbone: Backbone, workdir: Workdir) -> None:
        self.config, self.backbone, self.workdir = config, backbone, workdir
        if config.deterministic:
            require_determinism()
        if config.cache_gb:
            keep_compiled_code()
        self.cache = feature_cache(config.cache_gb)
        frozen = FeatureExtractor(backbone, self.cache)
        self.trainer = Trainer(config, backbone, frozen, data_mesh(fsdp=config.mesh.fsdp))
        self.encoder = self.trainer.encoder
        self.board = Scoreboard(config.evaluate.split, frozen, self.trainer.tuned is not None)
        self.stages: list[dict[str, Any]] = []
        self.unfinished: Snapshot | None = None
        self.logged_lines = 0
        self._steps_to_profile = config.profile_steps if hosts.is_lead() else 0

    @property
    def mark(self) -> Mark:
        return Mark(len(self.stages), self.unfinished.facts["done"] if self.unfinished else 0)

    def learn(self, tasks: Sequence[Task], watched: Sequence[Task] = ()) -> None:
        """Learns `tasks` after the finished ones. The caller holds the workdir's lock."""
        trainer, workdir = self.trainer, self.workdir
        if tasks and trainer.method.all_at_once and self.stages:
            raise UserError("method=joint needs all its data at once, so it cannot add a task.")
        stages = [tasks] if tasks and trainer.method.all_at_once else [[task] for task in tasks]
        if unfit := [task for task in tasks if task.kind not in trainer.method.kinds]:
            raise UserError(
                f"{unfit[0].name!r} is a {unfit[0].kind} task, and method={self.config.method} "
                f"learns only {' and '.join(trainer.method.kinds)}. docs/rivals.md has the others."
            )
        if stages:
            trainer.method.check()
            self._check_resumable(_identity(stages[0]) if self.unfinished else {})
            self.board.plan(len(self.stages), tasks)
        for task in watched:
            self.board.watch(task)
        self.board.measure(len(self.stages) + 1, self.model_after)
        self.write_results()

        step = trainer.steps + self.mark.steps
        lines = self.unfinished.facts["logged_lines"] if self.unfinished else self.logged_lines
        clock = hosts.from_lead(time.monotonic)
        kind, reported = MetricLog if hosts.is_lead() else SilentLog, clock()
        with closing(kind(workdir.path, workdir.remote, lines, step)) as log:
            for stage in stages:
                before = self.snapshot()
                try:
                    identity = _identity(stage)
                    advice = advising_on_memory(trunks_train=trainer.tuned is not None)
                    with self.cache.on_behalf_of(identity["data"]), advice:
                        self._learn_stage(stage, identity, before, log)
                except BaseException:
                    if hosts.count() == 1:  # else the others may be anywhere, or gone
                        self._fall_back(before)
                    raise
                self._drop_features()
                is_due = clock() - reported > _REPORT_SECONDS
                if is_due and stage is not stages[-1]:
                    self._write_report()
                    reported = clock()
        self._drop_features()
        self._write_report()

    def model_after(self, stages: int) -> Predictor | None:
        """The model as it was after that many stages; None if its checkpoint is lost."""
        if stages == len(self.stages):
            return self.trainer.ranker
        if not stages:
            return Predictor(Model(self.trainer.pretrained, {}), {})
        try:
            saved = self.workdir.checkpoints.load(Mark(stages)).part("trainer")
        except DamagedCheckpoint as error:
            logger.warning("%s That model's missing scores stay n/a.", error)
            return None
        return self.trainer.ranker_in(saved)

    def results(self) -> dict[str, Any]:
        """The content of `results.json`."""
        params, memory = self.trainer.params, self.trainer.method.memory_summary()
        sizes = {
            g: int(parameter_overview.count_parameters(named_arrays(params[g]))) for g in params
        }
        return {
            "method": self.config.method,
            "stages": [stage["name"] for stage in self.stages],
            "training_data": [stage["data"] for stage in self.stages],
            **self.board.results(len(self.stages), self.trainer.method.all_at_once),
            "memory_bytes": memory.pop("bytes"),
            "memory": memory,
            "trainable_parameters": sum(sizes.pop(g, 0) for g in ("student", "trunks", "fusion")),
            "other_parameters": sizes,
            "answers": len(self.trainer.labels.get("vqa", ())),
            "statistics": [stage["statistics"] for stage in self.stages],
        }

    def write_results(self) -> None:
        self.workdir.note_finished([Finished(s["name"], s["data"]) for s in self.stages])
        self.workdir.write_json("config.json", self.config.to_dict())
        self.workdir.write_json("results.json", self.results())

    def snapshot(self) -> Snapshot:
        """The state between two stages. Pretrained weights are named by their hash, not copied."""
        facts = {
            "config": self.config.to_dict(),
            "backbone": self.backbone.fingerprints,
            "inputs": self.backbone.input_fingerprint,
            "stages": list(self.stages),
            "logged_lines": self.logged_lines,
        }
        parts = {"trainer": self.trainer.snapshot(), "scores": self.board.snapshot()}
        return Snapshot.of(run=Snapshot({}, facts), **parts)

    def restore(self, snapshot: Snapshot) -> None:
        facts = snapshot.facts["run"]
        if facts["backbone"] != self.backbone.fingerprints:
            raise UserError(
                f"The weights of backbone={self.backbone.name} are not those that this run was "
                f"made with, from {facts['config']['backbone']}. Point to the original ones."
            )
        if facts.get("inputs") not in (None, self.backbone.input_fingerprint):
            raise UserError(
                f"The tokenizer or image processor of backbone={self.backbone.name} is not the one "
                "that this run was made with. Point to the original folder."
            )
        self.trainer.restore(snapshot.part("trainer"))
        self.board.restore(snapshot.part("scores"))
        self.stages = list(facts["stages"])
        self.unfinished = snapshot.part("stage") if "stage" in snapshot.facts else None
        self.logged_lines = facts["logged_lines"]

    def move_to(self, target: Workdir) -> None:
        """Copies the finished stages to `target`, which is this run's workdir from then on."""
        source, self.unfinished = self.workdir, None
        self.board.keep_first(len(self.learned))
        # The newest goes first: a copy that is cut short then lacks history, not the model.
        target.checkpoints.save(self.mark, self.snapshot())
        for mark in source.checkpoints.marks():
            if not mark.steps and mark < self.mark:
                with suppress(DamagedCheckpoint):
                    target.checkpoints.save(mark, source.checkpoints.load(mark))
        target.checkpoints.wait()
        if hosts.is_lead() and (metrics := source.path / "metrics.jsonl").exists():
            lines = metrics.read_bytes().splitlines(keepends=True)[: self.logged_lines]
            (target.path / metrics.name).write_bytes(b"".join(lines))
        self.workdir = target
        for name in ("versions.json", "by_image.json"):
            target.write_json(name, source.read_json(name))
        self.write_results()
        self._write_report()

    @property
    def learned(self) -> list[Column]:
        """The columns of the finished tasks."""
        together = self.trainer.method.all_at_once and self.stages
        return self.board.tasks if together else self.board.tasks[: len(self.stages)]

    def has_just_learned(self, task: Task, is_named: bool) -> bool:
        """Whether to take `task` for a repeat of the last command. It says so if it is."""
        data = _identity([task])["data"]
        same = [
            number
            for number, stage in enumerate(self.stages, start=1)
            if stage["data"] == data and (stage["name"] == task.name or not is_named)
        ]
        if repeated := len(self.stages) in same:
            logger.info("This is the task that was learned last. There is nothing to train.")
        elif same:
            logger.warning("This data was task %d too, and is now learned again.", same[-1])
        return repeated

    def check_nothing_is_lost(self, tasks: Sequence[Task]) -> None:
        """Where a finished task's checkpoint is damaged or gone, only that task may come next."""
        lost = self.workdir.finished_stages()[len(self.stages) :]
        if not lost or self.trainer.method.all_at_once:
            return
        if tasks and lost[0] in (Finished(**_identity(tasks[:1])), (tasks[0].name, "")):
            return
        branch = f"`comem learn NEW_WORKDIR --start-from {self.workdir.path} --data ...`"
        raise UserError(
            f"The checkpoint after {lost[0].name!r} is damaged or missing. Restore it; or learn "
            "that task again, from the same data; or go on without it, with "
            f"{branch if self.stages else 'a new workdir'}."
        )

    def _write_report(self) -> None:
        if self.config.report:
            write_report(self.workdir, self.config, self.snapshot())

    def _drop_features(self) -> None:
        """Of all that is finished, since scoring may have encoded older held-out data again."""
        if not self.config.keep_features:
            columns = (*self.learned, *self.board.unseen, *self.board.watched)
            held_out = [column.fingerprint for column in columns]
            for owner in (*(stage["data"] for stage in self.stages), *held_out):
                self.cache.drop(owner)

    def _learn_stage(
        self, tasks: Sequence[Task], identity: dict[str, str], before: Snapshot, log: MetricLog
    ) -> None:
        trainer, started = self.trainer, time.perf_counter()
        checkpoints, every = self.workdir.checkpoints, self.config.checkpoint.every_steps
        stage, position = Stage(trainer, tasks, identity["name"]), len(self.stages)
        if self.unfinished:
            stage.restore(self.unfinished)
            logger.info("Resuming %r at step %d of %d.", stage.name, stage.done, stage.total)

        steps = stage.train()
        if self._steps_to_profile:
            steps = profiled(steps, self._steps_to_profile, self.workdir.path / "tensorboard")
            self._steps_to_profile = 0
        with (
            closing(steps),
            deferred_signals() as signals,
            progress_bar(f"learning {stage.name}", stage.total, stage.done) as bar,
        ):
            for metrics in steps:
                log.write(trainer.steps + stage.done, stage.name, metrics)
                bar.set_postfix(loss=f"{metrics['loss/total']:.3f}", refresh=False)
                bar.update()
                # The last step is always saved, since the closing work may outlast a job's notice.
                stop, is_due = bool(signals.anywhere()), stage.done % every == 0
                if stop or is_due or stage.done == stage.total:
                    progress = stage.snapshot()
                    progress.facts.update(identity, logged_lines=log.lines)
                    self._save(Mark(position, stage.done), before.with_part("stage", progress), log)
                    del progress  # it is as large as the optimizer's state
                if stop:
                    checkpoints.wait()
                    return
            try:
                with signals.let_through():
                    self._close(stage, identity, log, started)
            except Interrupted:
                checkpoints.wait()
                raise
            self._commit(log, spare=Mark(position, stage.total) if stage.total % every else None)

    def _close(
        self, stage: Stage, identity: dict[str, str], log: MetricLog, started: float
    ) -> None:
        """The work after the last step: the memory and the scores. It can be done again."""
        trainer, first, statistics = self.trainer, len(self.stages), stage.finish()
        warn_of_idle_gates(statistics, stage.name)
        self.stages.append({**identity, "statistics": statistics})
        self.board.by_image.clear()
        self.board.measure(len(self.stages) + 1, self.model_after)
        shares = {key: np.round(v, 3).tolist() for key, v in self.board.by_image.items()}
        self.workdir.write_json("by_image.json", {"stages": len(self.stages), "scores": shares})
        self.workdir.write_json("versions.json", versions())
        self.board.note_cosines(trainer.predictor, first, len(stage.splits), stage.current_split)

        columns = [*self.board.tasks, *self.board.watched]
        scores = {f"score/{i + 1}-{c.name}": c.headline(first + 1) for i, c in enumerate(columns)}
        memory = {f"memory/{name}": size for name, size in trainer.method.memory_summary().items()}
        summary = {f"task/{name}": value for name, value in statistics.items()}
        summary["task/seconds"] = time.perf_counter() - started
        known = {name: score for name, score in scores.items() if score is not None}
        log.write(trainer.steps, stage.name, known | memory | summary)

    def _commit(self, log: MetricLog, spare: Mark | None) -> None:
        """Saves the finished stage, and then removes the `spare` checkpoint of its last step."""
        checkpoints, first = self.workdir.checkpoints, len(self.stages) - 1
        self.unfinished, self.logged_lines = None, log.lines
        self._save(self.mark, self.snapshot(), log)
        checkpoints.wait()
        if spare and spare in checkpoints.marks():
            checkpoints.remove(spare)
        checkpoints.prune(self.config.checkpoint.keep)
        self.write_results()
        own = self.board.tasks[first]
        if None not in (old_and_new := (own.headline(0), own.headline(first + 1))):
            logger.info("Learned %r: %.2f zero-shot, %.2f now.", own.name, *old_and_new)

    def _save(self, mark: Mark, snapshot: Snapshot, log: MetricLog) -> None:
        log.publish()
        self.workdir.checkpoints.prune(self.config.checkpoint.keep)
        self.workdir.checkpoints.save(mark, snapshot)

    def _fall_back(self, before: Snapshot) -> None:
        """After a failure, this object is made to agree with the disk again, ready for a retry."""
        checkpoints = self.workdir.checkpoints
        with suppress(UserError):  # the failure on its way up is the one to report
            checkpoints.wait()
        newest = checkpoints.load_newest(checkpoints.marks())
        self.restore(newest[1] if newest else before)

    def _check_resumable(self, identity: dict[str, str]) -> None:
        if self.unfinished and not identity.items() <= self.unfinished.facts.items():
            raise UserError(
                f"{self.workdir.path} stopped in the middle of {self.unfinished.facts['name']!r}, "
                "and this is other data. Finish that task first, or leave it behind with "
                f"`comem learn NEW_WORKDIR --start-from {self.workdir.path} --data ...`."
            )


def _identity(tasks: Sequence[Task]) -> dict[str, str]:
    examples = (example for task in tasks for example in task.train)
    return {
        "name": tasks[0].name if len(tasks) == 1 else "all",
        "data": sources.fingerprint(examples),
    }
