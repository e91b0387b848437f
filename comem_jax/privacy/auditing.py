"""Measures what a run gives away about the images that it was trained on."""

import logging
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from comem_jax.common.errors import UserError
from comem_jax.common.randomness import Seeds
from comem_jax.data.examples import SEGMENTATION, Example, Task
from comem_jax.data.spooled import fingerprint
from comem_jax.data.streams import sources
from comem_jax.devices.progress import progress_bar
from comem_jax.methods.comem.observing import sampled_rows
from comem_jax.methods.comem.tokens import MOST_IMAGES
from comem_jax.privacy.candidates import Candidates
from comem_jax.privacy.findings import Scores, Tested, findings
from comem_jax.privacy.stored import stored_scores
from comem_jax.privacy.weights import weight_scores
from comem_jax.runs import intake
from comem_jax.runs.run import Run

logger = logging.getLogger(__name__)


def audit(run: Run, trained: Path | None = None, unseen: Path | None = None) -> dict[str, Any]:
    """Measures the figures of `docs/privacy.md`, as percentages.

    Given no data, each task is audited on its own files. Given data is tried on every task's
    vectors, and the worst task counts.
    """
    if (trained is None) != (unseen is None):
        raise UserError("Give both --trained and --unseen, or neither for each task's own files.")
    if not run.stages:
        raise UserError("This model has learned nothing yet, so there is nothing to audit.")
    own, classifier = run.method.stored_vectors(), run.model.classes.classifier
    if own is None:
        logger.warning("What method=%s stores has no test, and is left out.", run.config.method)
    stored = [*(own or ()), *(classifier.stored_vectors() if classifier else ())]
    of_regions = run.config.method == "comem" and not run.config.memory.paired
    given = given_sides(run, trained, unseen) if trained and unseen else None
    tasks, by_weights = [], dict[Any, Scores]()
    with progress_bar("auditing", len(run.learned)) as bar:
        for position, (*sides, kind) in _cases(run, given):
            stage = min(position, len(run.stages) - 1)  # `joint` has one
            writer = (run.encoder.tunable and run.ranker(stage + 1)) or run.predictor
            candidates = Candidates(sides[0], sides[1], kind, writer, run.pretrained)
            parts = [part for part in stored if part.task in (position, None)]
            with run.cache.on_behalf_of(owner := run.stages[stage]["data"]):
                if (key := "given" if given else position) not in by_weights:
                    by_weights[key] = weight_scores(run.predictor, candidates)
                scores = {"memory": stored_scores(parts, candidates, of_regions)}
            if not run.config.keep_features:
                run.cache.drop(owner)
            scores["weights"] = by_weights[key]
            tasks.append(Tested(run.learned[position].name, candidates.trained, scores))
            bar.update()
    if not tasks:
        raise UserError(
            "No task's files are where they were, with images that were held out. Give --trained "
            "and --unseen."
        )
    return findings(tasks, bool(given), ["memory"] if own is None else [])


Sides = tuple[Sequence[Example], Sequence[Example], str]  # trained, unseen, and their kind


def given_sides(run: Run, trained: Path, unseen: Path) -> Sides:
    members = intake.examples_to_score(run, trained, "train")
    others = intake.examples_to_score(run, unseen, "test")
    if members.kind != others.kind:
        raise UserError(
            f"--trained is {members.kind} data, and --unseen is {others.kind} data. Give unseen "
            "images that are like the trained ones."
        )
    return members.test, others.test, members.kind


def _cases(run: Run, given: Sides | None) -> Iterator[tuple[int, Sides]]:
    for position, column in enumerate(run.learned):
        if given:
            yield position, given
            continue
        task = sources.reopen(column.source, True)
        # Neither `joint` nor a run with a guarantee has a hash of one task's training data.
        is_hashed = not (run.method.all_at_once or run.config.privacy.epsilon)
        is_same = task and (
            not is_hashed or fingerprint(task.train) == run.stages[position]["data"]
        )
        if task and is_same and task.train and (task.val or task.test):
            yield position, (_looked_at(run, position, task), [*task.val, *task.test], task.kind)
        else:
            logger.warning(
                "%r is left out: its files have gone or changed, or none is held out.", column.name
            )


def _looked_at(run: Run, position: int, task: Task) -> Sequence[Example]:
    """The sample of a large task that CoMem remembers. The rest would water the figures down."""
    most = run.config.verifier.images
    most = min(most, MOST_IMAGES) if task.kind == SEGMENTATION else most
    if run.config.method != "comem" or run.method.solves(task) or len(task.train) <= most:
        return task.train
    seed = run.workdir.newest(position + 1)[1].facts["run"]["config"]["seed"]  # before any branch
    rows = sampled_rows(len(task.train), most, Seeds(seed, position).rng("induction"))
    return [task.train[row] for row in rows]
