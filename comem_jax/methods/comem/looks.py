"""The two looks that CoMem takes at a task: as it begins, and as it ends."""

import logging

from ml_collections import ConfigDict

from comem_jax import concepts
from comem_jax.common.randomness import Seeds
from comem_jax.common.records import Evidence
from comem_jax.data.examples import CLASSIFICATION, SEGMENTATION, Task
from comem_jax.methods.base import Statistics
from comem_jax.methods.comem.classes import (
    labelled_evidence,
)
from comem_jax.methods.comem.observing import observe
from comem_jax.methods.comem.tokens import token_evidence, warn_of_rare_classes
from comem_jax.model import Predictor
from comem_jax.tasks import KINDS
from comem_jax.tasks.choosing import Choosing

logger = logging.getLogger(__name__)

Findings = tuple[Evidence | None, Statistics]  # None if there is nothing new to remember


class Looks:
    """Gathers one task's evidence, in the way that its kind needs. It goes when the task ends."""

    sample: concepts.Sample  # of a task with texts, from the first look

    def __init__(
        self, config: ConfigDict, extractor: concepts.Extractor, verifier: concepts.Verifier
    ) -> None:
        self._config, self._extractor, self._verifier = config, extractor, verifier

    def first(self, task: Task, teacher: Predictor, seeds: Seeds) -> Findings:
        """Finds and verifies the task's concepts. The teacher is frozen, so once is enough."""
        most, rng = self._verifier.settings.images, seeds.rng("induction")
        if task.kind == CLASSIFICATION:
            return labelled_evidence(task, teacher, most, rng), {}
        if task.kind == SEGMENTATION:
            evidence = token_evidence(task, teacher.encoder, most, rng)
            warn_of_rare_classes(evidence, self._config.memory.pool_size)
            return evidence, {}
        sample = self.sample = self._observe(task, teacher, seeds)
        warning = concepts.parser_warning(sample.triplet_share)
        if warning and task.kind != "vqa":  # a question seldom states a relation
            logger.warning("%r: %s", task.name, warning)
        embedded = self._verifier.fit(sample, teacher.model.heads, seeds)
        self._verdict = self._verifier.verify(sample, teacher.model.heads, embedded)
        statistics = self._verdict.statistics | {"parser/triplet_share": sample.triplet_share}
        return self._verdict.evidence(sample), statistics

    def second(self, task: Task, student: Predictor, seeds: Seeds) -> Findings:
        """Rechecks the rejected claims with the next teacher. Moved trunks look at all afresh."""
        settings, has_moved = self._verifier.settings, self._config.tune != "head"
        if task.kind in (CLASSIFICATION, SEGMENTATION):
            return self.first(task, student, seeds) if has_moved else (None, {})
        if not (has_moved or settings.recheck or settings.model == "student"):
            return None, {}
        sample = self._observe(task, student, seeds) if has_moved else self.sample
        verdict = self._verifier.verify(sample, student.model.heads)
        if not (has_moved or settings.model == "student"):
            verdict = self._verdict.rechecked(verdict)
        return verdict.evidence(sample), verdict.statistics

    def _observe(self, task: Task, model: Predictor, seeds: Seeds) -> concepts.Sample:
        rng = seeds.rng("induction")
        glimpses = isinstance(KINDS[task.kind], Choosing) and self._config.fusion.head != "pooled"
        return observe(task, model.encoder, self._extractor, self._verifier.settings, rng, glimpses)
