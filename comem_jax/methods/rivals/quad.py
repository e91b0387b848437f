"""QUestion-only replay with Attention Distillation (Marouf et al., 2025), less the attention."""

from typing import Any

import jax.numpy as jnp

from comem_jax.common.randomness import Seeds
from comem_jax.data.examples import Task
from comem_jax.losses import logit_distillation
from comem_jax.methods.base import Scalars, Statistics, Step
from comem_jax.methods.rivals.shared.base import embedded
from comem_jax.methods.rivals.shared.reservoir import Item, ReservoirRival, packed_texts
from comem_jax.tasks import Predictor


class QUAD(ReservoirRival):
    """Asks stored questions of the current images, and matches the teacher's answers."""

    kinds, term_names = ("vqa",), ("questions",)

    def prepare(self, task: Task, teacher: Predictor) -> None:
        self._task = task
        self._stored = self.encoder.texts([item.example.captions[0] for item in self.items])

    def draw(self, seeds: Seeds, step: int) -> tuple[Any, Statistics]:
        if not self.items:
            return None, {}
        return seeds.rng("replay", step).choice(self._stored, self.config.train.batch_size), {}

    def terms(self, step: Step) -> tuple[Scalars, Scalars]:
        if step.drawn is None:
            return {}, {}
        texts = jnp.resize(step.drawn, step.pairs.texts.shape)  # the mesh may have padded the batch
        head = step.student.fusions["vqa"]
        old = step.teacher.fusions["vqa"](
            *embedded(step.teacher, step.before._replace(texts=texts))
        )
        new = head(*embedded(step.student, step.pairs._replace(texts=texts)))
        return {"questions": logit_distillation(old, new, step.pairs.mask, head.in_use)}, {}

    def end_task(self, student: Predictor, seeds: Seeds) -> Statistics:
        asked = [str(text) for example in self._task.train for text in example.captions]
        self.offer(len(asked), lambda index: Item("vqa", texts=packed_texts(asked[index])), seeds)
        del self._task, self._stored
        return {}
