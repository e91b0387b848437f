"""Regression-based Analytic Incremental Learning (Xu et al., 2024), in its dual form."""

import logging
from dataclasses import replace
from typing import Annotated, NamedTuple

import numpy as np

from comem_jax.common.errors import UserError
from comem_jax.common.randomness import Seeds
from comem_jax.data.examples import Task
from comem_jax.methods.base import Method
from comem_jax.model import Model, Predictor
from comem_jax.model.classifiers.kernel_ridge import KernelRidge
from comem_jax.tasks import KINDS

logger = logging.getLogger(__name__)


class Settings(NamedTuple):
    gamma: Annotated[float, "above 0"] = 0.1  # of the kernel
    ridge: Annotated[float, "above 0"] = 0.001
    share: Annotated[float, "at most 1"] = 0.8  # of the regression, beside the prompts


class RAIL(Method):
    """Keeps the pretrained embedding of every training image, and regresses the labels on them."""

    settings = Settings()
    kinds = ("classification",)

    def check(self) -> None:
        if self.config.tune != "head":
            raise UserError("method=rail trains no weights. Set tune=head, or use another method.")
        if self.config.classes.noise:
            raise UserError(
                "method=rail stores each image's embedding as it is. Drop classes.noise."
            )

    def solves(self, task: Task) -> bool:
        return True

    def solve(self, task: Task, student: Predictor, seeds: Seeds) -> Model:
        features = KINDS[task.kind].encode(task.train, student.encoder)
        embeddings = student.embeddings(features)[0].astype(np.float16)
        labels, classes = tuple(target.name for target in features.targets), student.model.classes
        tasks = (seeds.position,) * len(labels)
        if isinstance(old := classes.classifier, KernelRidge):
            embeddings = np.concatenate([old.embeddings, embeddings])
            labels, tasks = old.labels + labels, old.tasks + tasks
        classifier = KernelRidge(embeddings, labels, tasks, *self.settings)
        classes = replace(
            classes.with_classes_of(task.train), classifier=self._within_budget(classifier)
        )
        return student.model._replace(classes=classes)

    def _within_budget(self, classifier: KernelRidge) -> KernelRidge:
        """Keeps as many of each class's first images as fit."""
        room = int(self.config.memory.budget_mb * 1e6) // classifier.embeddings[0].nbytes
        if room >= len(classifier.labels):
            return classifier
        if room < len(classifier.names):
            raise UserError(
                "method=rail has no room for an image of each class. Raise memory.budget_mb."
            )
        logger.warning(
            "Only %d of rail's %d images fit in memory.budget_mb.", room, len(classifier.labels)
        )
        seen, turns = dict.fromkeys(classifier.names, 0), []
        for label in classifier.labels:
            seen[label] += 1
            turns.append(seen[label])
        return classifier.only(np.sort(np.argsort(turns, kind="stable")[:room]).tolist())
