"""The loop over a stream: learn a task, score every task, save. It resumes wherever it stopped."""

import logging
import os
import time
from collections.abc import Sequence
from contextlib import closing, nullcontext, suppress

from comem_jax.common.errors import UserError
from comem_jax.common.snapshots import Snapshot
from comem_jax.data.examples import Task
from comem_jax.data.spooled import fingerprint, pairs_of
from comem_jax.devices import hosts
from comem_jax.report.logs import MetricLog, SilentLog
from comem_jax.runs import intake
from comem_jax.runs.guarantee.ledger import check_terms
from comem_jax.runs.guarantee.public import public_identity, public_prompts
from comem_jax.runs.guarantee.releasing import drop_pending_release
from comem_jax.runs.judging.gate import Rejected, undoing_rejection
from comem_jax.runs.opening import OpenRun
from comem_jax.runs.run import Run
from comem_jax.runs.stepping import Wishes, learn_stage
from comem_jax.runs.storage.workdir import Finished
from comem_jax.training.fitting import advising_on_memory
from comem_jax.training.stage import stage_name

logger = logging.getLogger(__name__)

_NO_WISHES = Wishes()
_REPORT_SECONDS = 120  # before the run's end, the report is written no more often than this


def learn(
    opened: OpenRun,
    tasks: Sequence[Task],
    watch: Sequence[str | os.PathLike] = (),
    wishes: Wishes = _NO_WISHES,
) -> None:
    """Learns `tasks` after the run's finished ones, and from now on scores `watch` too."""
    run = opened.run
    with opened.learning(lambda: _check_nothing_is_lost(run, tasks)):
        watched, stages = intake.sets_to_watch(run, watch), _stages(run, tasks)
        with undoing_rejection(run) if wishes.require_better else nullcontext():
            if stages:
                every = run.config.evaluate.every if len(stages) > 1 else 1  # `joint` has one
                run.board.plan(len(run.stages), tasks, every)
            elif run.stages and not run.unfinished:
                run.board.end_at(len(run.stages))
            for task in watched:
                run.board.watch(task)
            run.board.measure(len(run.stages) + 1, run.ranker)
            run.write_results()
            _learn_stages(run, stages, wishes)
        run.keep_held_out()
        drop_pending_release(run)  # a stop may have come just after the last save
        _drop_features(run)
        run.write_report()
    # A command that is repeated gets the same answer.
    last = run.stages[-1].get("verdict") if wishes.require_better and not stages else None
    if last and last["verdict"] != "better":
        raise Rejected(last, "It was learned without that, and stays.")


def has_just_learned(run: Run, task: Task, is_named: bool) -> bool:
    """Whether `task` is the run's last task over again, as when a command is repeated."""
    data = _identity(run, [task]).data
    same = [
        number
        for number, stage in enumerate(run.stages, start=1)
        if stage["data"] == data and (stage["name"] == task.name or not is_named)
    ]
    if repeated := len(run.stages) in same:
        logger.info("This is the task that was learned last. There is nothing to train.")
        if run.config.privacy.epsilon:
            logger.warning(
                "Under privacy.epsilon the run cannot tell if its training images have changed. "
                "To learn it again, and be charged again, give it another name."
            )
    elif same:
        logger.warning("This data was task %d too, and is now learned again.", same[-1])
    return repeated


def _stages(run: Run, tasks: Sequence[Task]) -> list[Sequence[Task]]:
    """Groups the tasks into stages, and refuses them if the run cannot learn them next."""
    if not tasks:
        return []
    method = run.trainer.method
    if method.all_at_once and run.stages:
        raise UserError("method=joint needs all its data at once, so it cannot add a task.")
    if reason := next(filter(None, map(method.refusal, tasks)), None):
        raise UserError(reason)
    method.check()
    privacy = run.config.privacy
    check_terms(run.ledger, privacy.epsilon, privacy.delta, run.backbone.fingerprints["trunks"])
    for task in tasks if privacy.epsilon else ():
        public_prompts(task, run.config)
        if not (task.val or task.test):
            logger.warning(
                "%r gets no score: under privacy.epsilon no image is held out of train. Give it "
                "a val or test split of images that may be known.",
                task.name,
            )
    stages: list[Sequence[Task]] = [tasks] if method.all_at_once else [[task] for task in tasks]
    begun = run.unfinished.facts if run.unfinished else None
    if begun and _identity(run, stages[0]) != (begun["name"], begun["data"]):
        raise UserError(
            f"{run.workdir.path} stopped in the middle of {begun['name']!r}, and this is other "
            f"data. Finish that task first, or leave it behind with {_branching(run)}."
        )
    return stages


def _learn_stages(run: Run, stages: Sequence[Sequence[Task]], wishes: Wishes) -> None:
    workdir, clock = run.workdir, hosts.from_lead(time.monotonic)
    lines = run.unfinished.facts["logged_lines"] if run.unfinished else run.logged_lines
    new_log, reported = MetricLog if hosts.is_lead() else SilentLog, clock()
    with closing(new_log(workdir.path, workdir.remote, lines, run.steps + run.mark.steps)) as log:
        for tasks in stages:
            before = run.snapshot()
            try:
                identity = _identity(run, tasks)
                advice = advising_on_memory(trunks_train=run.encoder.tunable is not None)
                with run.cache.on_behalf_of(identity.data), advice:
                    learn_stage(run, tasks, identity, before, log, wishes)
            except Rejected:
                _drop_features(run)
                raise
            except BaseException:
                if hosts.count() == 1:  # else the others may be anywhere, or gone
                    _fall_back(run, before)
                raise
            for task in tasks:
                run.encoder.pixels.release(pairs_of(task.train).images.keys)
            _drop_features(run)
            if clock() - reported > _REPORT_SECONDS and tasks is not stages[-1]:
                run.write_report()
                reported = clock()


def _check_nothing_is_lost(run: Run, tasks: Sequence[Task]) -> None:
    """Where a finished task's checkpoint is damaged or gone, lets only that task come next."""
    lost = run.workdir.finished_stages()[len(run.stages) :]
    if not lost or run.method.all_at_once:
        return
    if tasks and lost[0] in (_identity(run, tasks[:1]), (tasks[0].name, "")):
        return
    raise UserError(
        f"The checkpoint after {lost[0].name!r} is damaged or missing. Restore it; or learn "
        "that task again, from the same data; or go on without it, with "
        f"{_branching(run) if run.stages else 'a new workdir'}."
    )


def _drop_features(run: Run) -> None:
    """Takes all finished tasks out of the cache, as scoring may have encoded older ones again."""
    if not run.config.keep_features:
        splits = run.splits_of([*run.learned, *run.board.unseen, *run.board.watched])
        trained = (stage["data"] for stage in run.stages)
        for owner in {*trained, *(split.fingerprint for split in splits)}:
            run.cache.drop(owner)


def _fall_back(run: Run, before: Snapshot) -> None:
    """Makes the run agree with the disk again after a failure, so that it can be tried again."""
    checkpoints = run.workdir.checkpoints
    with suppress(UserError):  # the failure on its way up is the one to report
        checkpoints.wait()
    newest = checkpoints.load_newest(checkpoints.marks())
    run.restore(newest[1] if newest else before)


def _branching(run: Run) -> str:
    return f"`comem learn NEW_WORKDIR --start-from {run.workdir.path} --data ...`"


def _identity(run: Run, tasks: Sequence[Task]) -> Finished:
    """The name of the stage that learns `tasks`, and the hash of its training data if it may."""
    if run.config.privacy.epsilon:
        return Finished(tasks[0].name, public_identity(tasks[0], run.config))
    examples = tasks[0].train if len(tasks) == 1 else (e for task in tasks for e in task.train)
    return Finished(stage_name(tasks), fingerprint(examples))
