"""QUestion-only replay with Attention Distillation (Marouf et al., 2025), less the attention."""

from typing import Any, NamedTuple

import jax.numpy as jnp

from comem_jax.common.randomness import Seeds
from comem_jax.data.examples import Task
from comem_jax.losses import logit_distillation
from comem_jax.methods.base import Scalars, Statistics, Step
from comem_jax.methods.rivals.shared.reservoir import Item, ReservoirRival, packed_texts
from comem_jax.model import Predictor


class Settings(NamedTuple):
    questions: float = 1.0


class QUAD(ReservoirRival):
    """Asks stored questions of the current images, and matches the teacher's answers."""

    settings = Settings()
    kinds, term_names = ("vqa",), ("questions",)

    def prepare(self, student: Predictor) -> None:
        self._stored = student.encoder.texts([item.example.texts[0] for item in self.items])

    def draw(self, seeds: Seeds, step: int) -> tuple[Any, Statistics]:
        if not self.items:
            return None, {}
        return seeds.rng("replay", step).choice(self._stored, self.config.train.batch_size), {}

    def terms(self, step: Step) -> tuple[Scalars, Scalars]:
        if step.drawn is None:
            return {}, {}
        texts = jnp.resize(step.drawn, step.pairs.texts.shape)  # the mesh may have padded the batch
        old = step.teacher.outputs("vqa", step.teacher_pairs._replace(texts=texts))
        new = step.student.outputs("vqa", step.pairs._replace(texts=texts))
        in_use = step.student.task_heads["vqa"].in_use
        return {"questions": logit_distillation(old, new, step.pairs.mask, in_use)}, {}

    def end_task(self, task: Task, student: Predictor, seeds: Seeds) -> Statistics:
        asked = [(text, None) for example in task.train for text in example.texts]
        self.offer(len(asked), lambda index: Item("vqa", texts=packed_texts([asked[index]])), seeds)
        del self._stored
        return {}
