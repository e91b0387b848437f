"""Takes a run through one stage: its steps, its checkpoints, and the signals that may stop it."""

import copy
import logging
import time
from collections.abc import Callable, Sequence
from contextlib import closing
from typing import Any, NamedTuple

import numpy as np

from comem_jax.common.snapshots import Snapshot
from comem_jax.concepts import warn_of_idle_gates
from comem_jax.data.examples import Task
from comem_jax.devices import hosts
from comem_jax.devices.progress import progress_bar
from comem_jax.report.logs import MetricLog
from comem_jax.report.table import numbered
from comem_jax.report.verdicts import verdict_text
from comem_jax.runs.guarantee.releasing import ReleasedStage, drop_pending_release
from comem_jax.runs.interrupts import Interrupted, deferred_signals
from comem_jax.runs.judging.gate import Rejected
from comem_jax.runs.judging.judge import Judge
from comem_jax.runs.profiling import profiled
from comem_jax.runs.run import Run
from comem_jax.runs.storage.checkpoints import Mark
from comem_jax.runs.storage.versions import versions
from comem_jax.runs.storage.workdir import Finished
from comem_jax.training.solving import SolvedStage
from comem_jax.training.stage import Stage

logger = logging.getLogger(__name__)

_CURVE_POINTS = 10  # how often in a stage its model is scored on val, at most


class Wishes(NamedTuple):
    """What the caller asks of each stage. `Learner.learn` explains both."""

    require_better: bool = False
    callback: Callable[[dict[str, Any]], object] | None = None


def learn_stage(
    run: Run,
    tasks: Sequence[Task],
    identity: Finished,
    before: Snapshot,
    log: MetricLog,
    wishes: Wishes,
) -> None:
    """Learns, scores and saves one stage. `before` is the run's snapshot as the stage begins."""
    started, position = time.perf_counter(), len(run.stages)
    checkpoints, every = run.workdir.checkpoints, run.config.checkpoint.every_steps
    judge = Judge(run, tasks)
    stage: Any
    if run.config.privacy.epsilon:
        stage = ReleasedStage(run, tasks[0])
    elif run.method.solves(tasks[0]) and not run.unfinished:  # one that is begun ends as it began
        stage = SolvedStage(run.method, run.model, run.networks, tasks[0], position)
    else:
        stage = Stage(run.trainer, run.model, run.networks, tasks, position)
    if run.unfinished:
        stage.restore(run.unfinished)
        logger.info("Resuming %r at step %d of %d.", stage.name, stage.done, stage.total)

    # Tuned trunks would have to encode all of val for each point.
    has_curve = judge.chooses and not run.encoder.tunable
    curve = stage.epoch_ends(_CURVE_POINTS) if has_curve and stage.total else []
    steps, stop = stage.train({*curve, *range(every, stage.total, every)}), False
    if run.steps_to_profile and stage.total:
        steps = profiled(steps, run.steps_to_profile, run.workdir.path / "tensorboard")
        run.steps_to_profile = 0
    with (
        closing(steps),
        deferred_signals() as signals,
        progress_bar(f"learning {stage.name}", stage.total, stage.done, not stage.total) as bar,
    ):
        for metrics in steps:
            if stage.done in curve:
                metrics["val/score"] = judge.score(stage.model)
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
        bar.close()
        try:
            with signals.let_through():
                _close(run, stage, judge, len(tasks), identity, log, started, wishes)
        except Interrupted:
            checkpoints.wait()
            raise
        _commit(run, log, spare=Mark(position, stage.total) if stage.total % every else None)
    _announce(run, wishes)


def _close(
    run: Run,
    stage: Any,
    judge: Judge,
    tasks: int,
    identity: Finished,
    log: MetricLog,
    started: float,
    wishes: Wishes,
) -> None:
    """Writes the memory and measures the scores. If it is cut short, it can be done again."""
    board, first = run.board, len(run.stages)
    model, networks, statistics = stage.finish(judge)
    warn_of_idle_gates(statistics, stage.name)
    run.finish_stage(model, networks, stage.total, {**identity._asdict(), "statistics": statistics})
    run.stages[-1]["verdict"] = verdict = judge.verdict(stage.name)
    if wishes.require_better and verdict["verdict"] != "better":
        _announce(run, wishes, is_scored=False)
        raise Rejected(verdict)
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
    if not run.config.privacy.epsilon:  # it would tell of the number of images
        summary["task/seconds"] = time.perf_counter() - started
    known = {name: score for name, score in scores.items() if score is not None}
    log.write(run.steps, stage.name, known | memory | summary)


def _commit(run: Run, log: MetricLog, spare: Mark | None) -> None:
    """Saves the finished stage, and then removes the `spare` checkpoint of its last step."""
    checkpoints = run.workdir.checkpoints
    run.unfinished, run.logged_lines = None, log.lines
    run.keep_held_out()
    _save(run, run.mark, run.snapshot(), log)
    checkpoints.wait()
    if spare and spare in checkpoints.marks():
        checkpoints.remove(spare)
    checkpoints.prune(run.config.checkpoint.keep)
    drop_pending_release(run)
    run.write_results()


def _announce(run: Run, wishes: Wishes, is_scored: bool = True) -> None:
    """Tells the user and any callback of the last stage's verdict."""
    verdict, count = run.stages[-1]["verdict"], len(run.stages)
    logger.info("%s", verdict_text(verdict))
    if wishes.callback and hosts.is_lead():
        columns = [*run.board.tasks, *run.board.watched] if is_scored else []
        names = numbered([column.name for column in columns])
        scores = {name: c.headline(count) for name, c in zip(names, columns, strict=True)}
        known = {name: score for name, score in scores.items() if score is not None}
        event = {"stage": count, "step": run.steps, "scores": known, "verdict": verdict}
        wishes.callback(copy.deepcopy(event))


def _save(run: Run, mark: Mark, snapshot: Snapshot, log: MetricLog) -> None:
    log.publish()
    run.workdir.checkpoints.prune(run.config.checkpoint.keep)
    run.workdir.checkpoints.save(mark, snapshot)
