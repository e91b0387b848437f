"""Takes a run through one stage: its steps, its checkpoints, and the signals that may stop it."""

import logging
import time
from collections.abc import Sequence
from contextlib import closing
from typing import Any

import numpy as np

from comem_jax.common.snapshots import Snapshot
from comem_jax.concepts import warn_of_idle_gates
from comem_jax.data.examples import Task
from comem_jax.devices.progress import progress_bar
from comem_jax.report.logs import MetricLog
from comem_jax.runs.interrupts import Interrupted, deferred_signals
from comem_jax.runs.profiling import profiled
from comem_jax.runs.run import Run
from comem_jax.runs.storage.checkpoints import Mark
from comem_jax.runs.storage.versions import versions
from comem_jax.runs.storage.workdir import Finished
from comem_jax.training.solving import SolvedStage
from comem_jax.training.stage import Stage

logger = logging.getLogger(__name__)


def learn_stage(
    run: Run, tasks: Sequence[Task], identity: Finished, before: Snapshot, log: MetricLog
) -> None:
    """Learns, scores and saves one stage. `before` is the run's snapshot as the stage begins."""
    started, position = time.perf_counter(), len(run.stages)
    checkpoints, every = run.workdir.checkpoints, run.config.checkpoint.every_steps
    stage: Any
    if run.method.solves(tasks[0]) and not run.unfinished:  # one that is begun ends as it began
        stage = SolvedStage(run.method, run.model, run.networks, tasks[0], position)
    else:
        stage = Stage(run.trainer, run.model, run.networks, tasks, position)
    if run.unfinished:
        stage.restore(run.unfinished)
        logger.info("Resuming %r at step %d of %d.", stage.name, stage.done, stage.total)

    steps, stop = stage.train(every), False
    if run.steps_to_profile and stage.total:
        steps = profiled(steps, run.steps_to_profile, run.workdir.path / "tensorboard")
        run.steps_to_profile = 0
    with (
        closing(steps),
        deferred_signals() as signals,
        progress_bar(f"learning {stage.name}", stage.total, stage.done, not stage.total) as bar,
    ):
        for metrics in steps:
            log.write(run.steps + stage.done, stage.name, metrics)
            bar.set_postfix(loss=f"{metrics['loss/total']:.3f}", refresh=False)
            bar.update()
            if stop := stop or signals.lately(run.mesh, stage.lead + 1):
                stage.settle()
            if not stage.is_settled:
                continue
            # The last step is always saved, since the closing work may outlast a job's notice.
            if stop or stage.done % every == 0 or stage.done == stage.total:
                progress = stage.snapshot()
                progress.facts.update(identity._asdict(), logged_lines=log.lines)
                _save(run, Mark(position, stage.done), before.with_part("stage", progress), log)
                del progress  # it is as large as the optimizer's state
            if stop:
                checkpoints.wait()
                return
        try:
            with signals.let_through():
                _close(run, stage, len(tasks), identity, log, started)
        except Interrupted:
            checkpoints.wait()
            raise
        _commit(run, log, spare=Mark(position, stage.total) if stage.total % every else None)


def _close(
    run: Run, stage: Any, tasks: int, identity: Finished, log: MetricLog, started: float
) -> None:
    """Writes the memory and measures the scores. If it is cut short, it can be done again."""
    board, first = run.board, len(run.stages)
    model, networks, statistics = stage.finish()
    warn_of_idle_gates(statistics, stage.name)
    run.finish_stage(model, networks, stage.total, {**identity._asdict(), "statistics": statistics})
    board.by_image.clear()
    board.measure(len(run.stages) + 1, run.ranker)
    shares = {key: np.round(values, 3).tolist() for key, values in board.by_image.items()}
    run.workdir.write_json("by_image.json", {"stages": len(run.stages), "scores": shares})
    run.workdir.write_json("versions.json", versions())
    board.note_cosines(run.predictor, first, tasks, lambda *at: stage.split_for(*at))

    columns = [*board.tasks, *board.watched]
    scores = {f"score/{i + 1}-{c.name}": c.headline(first + 1) for i, c in enumerate(columns)}
    memory = {f"memory/{name}": size for name, size in run.memory_summary().items()}
    summary = {f"task/{name}": value for name, value in statistics.items()}
    summary["task/seconds"] = time.perf_counter() - started
    known = {name: score for name, score in scores.items() if score is not None}
    log.write(run.steps, stage.name, known | memory | summary)


def _commit(run: Run, log: MetricLog, spare: Mark | None) -> None:
    """Saves the finished stage, and then removes the `spare` checkpoint of its last step."""
    checkpoints, first = run.workdir.checkpoints, len(run.stages) - 1
    run.unfinished, run.logged_lines = None, log.lines
    _save(run, run.mark, run.snapshot(), log)
    checkpoints.wait()
    if spare and spare in checkpoints.marks():
        checkpoints.remove(spare)
    checkpoints.prune(run.config.checkpoint.keep)
    run.write_results()
    own = run.board.tasks[first]
    if None not in (old_and_new := (own.headline(0), own.headline(first + 1))):
        logger.info("Learned %r: %.2f zero-shot, %.2f now.", own.name, *old_and_new)


def _save(run: Run, mark: Mark, snapshot: Snapshot, log: MetricLog) -> None:
    log.publish()
    run.workdir.checkpoints.prune(run.config.checkpoint.keep)
    run.workdir.checkpoints.save(mark, snapshot)
