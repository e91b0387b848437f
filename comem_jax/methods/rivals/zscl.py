"""Zero-Shot Continual Learning (Zheng et al., 2023)."""

from dataclasses import replace
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import optax

from comem_jax.common.randomness import Seeds
from comem_jax.devices import hosts
from comem_jax.features import Feature
from comem_jax.losses import similarity_distillation
from comem_jax.methods.base import Scalars, StageEnd, Statistics, Step
from comem_jax.methods.rivals.shared.base import blend
from comem_jax.methods.rivals.shared.reference import ReferenceRival
from comem_jax.model import Params, Predictor

_TEMPERATURE = 2


class Settings(NamedTuple):
    distillation: float = 1.0
    penalty: float = 1.0


class ZSCL(ReferenceRival):
    """Matches the pretrained model on outside data, stays near the task's start, and averages."""

    settings = Settings()
    term_names, acts_on_first_task = ("distillation", "penalty"), True

    def prepare(self, student: Predictor) -> None:
        super().prepare(student)
        original = self.pretrained.encode(self.reference.examples)
        images, texts = hosts.from_lead(self.pretrained.embeddings)(original)
        self._original = replace(original, columns={Feature.IMAGE: images, Feature.TEXT: texts})

    def carry(self, start: Params) -> dict[str, Any]:
        return {"start": start, "mean": start, "count": np.float32(1)}

    def draw(self, seeds: Seeds, step: int) -> tuple[Any, Statistics]:
        size, (images, texts) = self.config.train.batch_size, self.unpaired(seeds, step)
        original = self._original.batch(images, size, texts)
        return (self.reference.batch(images, size, texts), original), {}

    def terms(self, step: Step) -> tuple[Scalars, Scalars]:
        reference, original = step.drawn
        images = step.student.heads.embed_images(step.encode(step.student, reference).images)
        texts = self.config.train.logit_scale / _TEMPERATURE * original.texts.T  # on both sides
        divergence = similarity_distillation(original.images @ texts, images @ texts, original.mask)
        moved = optax.tree.sub(step.student.params, step.carried["start"])
        return {
            "distillation": 2 * _TEMPERATURE**2 * divergence,
            "penalty": optax.tree.norm(moved, squared=True),
        }, {}

    def advance(self, step: Step) -> dict[str, Any]:
        """The weights join an equal mean after each epoch."""
        count = step.carried["count"] + step.ends_epoch
        mean = blend(
            step.carried["mean"], step.student.params, jnp.float32(step.ends_epoch) / count
        )
        return step.carried | {"mean": mean, "count": count}

    def consolidate(self, stage: StageEnd) -> Params:
        return stage.carried["mean"]
