"""Mind the Gap (Huang et al., 2025): stop before the gap between images and texts closes."""

from dataclasses import replace
from typing import Annotated, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from ml_collections import ConfigDict

from comem_jax.common.randomness import Seeds
from comem_jax.common.snapshots import Snapshot
from comem_jax.data.examples import CLASSIFICATION, Task
from comem_jax.devices import hosts
from comem_jax.losses import masked_mean
from comem_jax.methods.base import StageEnd, Statistics, Step
from comem_jax.methods.rivals.shared import vectors
from comem_jax.methods.rivals.shared.base import Rival, blend
from comem_jax.model import Model, Params, Predictor
from comem_jax.model.classifiers.class_vectors import ClassVectors

_CLASSIFIER_EPOCHS, _CLASSIFIER_RATE, _CLASSIFIER_BATCH = 3, 5e-4, 32


class Settings(NamedTuple):
    tolerance: float = 0.02  # how far the mean cosine of wrong pairs may move in the first task
    share: Annotated[float, "at most 1"] = 0.8  # of the cosine classifier, beside the prompts


class MGCLIP(Rival):
    """The first task finds how many epochs keep the gap, and every later one has as many."""

    settings = Settings()
    kinds, stores_data = ("retrieval", CLASSIFICATION), True

    def __init__(self, config: ConfigDict, pretrained: Predictor) -> None:
        super().__init__(config, pretrained)
        self.safe_epochs = 0  # until the first task has ended

    def start_task(
        self, task: Task, student: Predictor, teacher: Predictor, seeds: Seeds
    ) -> Statistics:
        names = list(student.model.classes.prompts)
        self.require_room(len(names) * (2 * self.shape.embedding_width + 4), "its classes")
        own = {e.targets[0].name for e in task.train} if task.kind == CLASSIFICATION else set()
        self._own = vectors.in_slots(np.array([name in own for name in names], bool))
        return super().start_task(task, student, teacher, seeds)

    def epochs(self, planned: int) -> int:
        return self.safe_epochs or planned

    def carry(self, start: Params) -> dict[str, Any]:
        counts = dict.fromkeys(("shift", "batches", "epochs", "has_stopped"), np.float32(0))
        return {"kept": start, **counts}

    def draw(self, seeds: Seeds, step: int) -> tuple[Any, Statistics]:
        return (self._own, np.float32(np.inf if self.safe_epochs else self.settings.tolerance)), {}

    def task_loss(self, step: Step) -> jax.Array:
        """For classes, the cross-entropy among the current task's alone."""
        if step.kind != CLASSIFICATION:
            return super().task_loss(step)
        logits, pairs = step.student.outputs(step.kind, step.pairs), step.pairs
        return vectors.label_loss(logits, pairs.targets[:, 0], pairs.mask, step.drawn[0])

    def advance(self, step: Step) -> dict[str, Any]:
        """Keeps the weights of each epoch, up to the last one whose wrong pairs have held still."""
        old, pairs = step.carried, step.pairs
        is_wrong = (pairs.text_ids[:, None] != pairs.text_ids) & pairs.mask & pairs.mask[:, None]
        moved = step.student.cosines(pairs) - step.teacher.cosines(step.teacher_pairs)
        shift, batches = old["shift"] + masked_mean(moved, is_wrong), old["batches"] + 1
        is_off = step.ends_epoch & (jnp.abs(shift / batches) > step.drawn[1])
        keeps = step.ends_epoch & (old["has_stopped"] == 0) & (~is_off | (old["epochs"] == 0))
        return {
            "kept": blend(old["kept"], step.student.params, jnp.float32(keeps)),
            "shift": jnp.where(step.ends_epoch, 0, shift),
            "batches": jnp.where(step.ends_epoch, 0, batches),
            "epochs": old["epochs"] + keeps,
            "has_stopped": jnp.maximum(old["has_stopped"], is_off),
        }

    def consolidate(self, stage: StageEnd) -> Params:
        self.safe_epochs = self.safe_epochs or int(stage.carried["epochs"])
        return stage.carried["kept"]

    def conclude(self, task: Task, student: Predictor, seeds: Seeds) -> Model:
        """Adds the task's classes to a cosine classifier on the tuned embeddings."""
        classes, scale = student.model.classes, self.config.classes.logit_scale
        if task.kind != CLASSIFICATION:
            return student.model
        seen, old = vectors.Labelled.of(task, student, classes), classes.classifier
        rows = np.zeros(seen.prompts.shape, np.float32)
        if isinstance(old, ClassVectors):
            rows[: len(old.classes)] = old.vectors
        rows = np.where(seen.own[:, None], _trained_means(seen, scale, seeds), rows)
        new = ClassVectors.of(seen.names, rows, scale)
        new = replace(new, share=self.settings.share, sees="trained")
        return student.model._replace(classes=replace(classes, classifier=new))

    def snapshot(self) -> Snapshot:
        return Snapshot({}, {"safe_epochs": self.safe_epochs})

    def restore(self, snapshot: Snapshot) -> None:
        self.safe_epochs = snapshot.facts["safe_epochs"]

    def stored_vectors(self) -> list:
        return []  # the classifier has them all


@hosts.from_lead
def _trained_means(seen: vectors.Labelled, scale: float, seeds: Seeds) -> np.ndarray:
    """[C, J] a unit vector for each of the task's classes, which starts at the class's mean."""
    sums = np.eye(len(seen.names), dtype=np.float32)[seen.labels].T @ seen.embeddings
    plan = len(seen.labels), _CLASSIFIER_BATCH, _CLASSIFIER_EPOCHS
    drawn = vectors.batches_of(*plan, seeds.rng("classifier"))
    batches = ((seen.embeddings[rows], seen.labels[rows], mask) for rows, mask in drawn)
    rates = [_CLASSIFIER_RATE] * vectors.step_count(*plan)
    start, constants = vectors.in_slots(vectors.unit(sums)), (vectors.in_slots(seen.own), scale)
    return vectors.unit(vectors.fitted(cosine_loss, start, constants, batches, rates))[: len(sums)]


def cosine_loss(rows: jax.Array, constants: tuple, batch: tuple) -> jax.Array:
    (own, scale), (embeddings, labels, mask) = constants, batch
    return vectors.label_loss(scale * embeddings @ vectors.unit(rows).T, labels, mask, own)
