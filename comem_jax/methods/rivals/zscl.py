"""Zero-Shot Continual Learning (Zheng et al., 2023)."""

from typing import Any

import jax.numpy as jnp
import numpy as np
import optax

from comem_jax.common.randomness import Seeds
from comem_jax.data.examples import Task
from comem_jax.devices import hosts
from comem_jax.features.sets import Pairs
from comem_jax.losses import similarity_distillation
from comem_jax.methods.base import Params, Scalars, Statistics, Step, Trained, served
from comem_jax.methods.rivals.shared.base import blend
from comem_jax.methods.rivals.shared.reference import ReferenceRival
from comem_jax.tasks import Predictor

_TEMPERATURE = 2


class ZSCL(ReferenceRival):
    """Matches the pretrained model on outside data, stays near the task's start, and averages."""

    term_names, acts_on_first_task = ("distillation", "penalty"), True

    def prepare(self, task: Task, teacher: Predictor) -> None:
        super().prepare(task, teacher)
        assert self.pretrained.trunks
        original = Pairs.encode(self.reference.examples, self.pretrained.trunks)
        images, texts = hosts.from_lead(self.pretrained.embedded)(original)
        self._original = original._replace(images=images, texts=texts)

    def carry(self, start: Params) -> dict[str, Any]:
        return {"start": start, "mean": start, "count": np.float32(1)}

    def draw(self, seeds: Seeds, step: int) -> tuple[Any, Statistics]:
        size = self.config.train.batch_size
        rows = self.reference.unpaired_rows(size, seeds.rng("reference", step))
        return (self.reference.batch(rows, size), self._original.batch(rows, size)), {}

    def terms(self, step: Step) -> tuple[Scalars, Scalars]:
        reference, original = step.drawn
        images = step.student.heads.embed_images(reference.now(step.trunks).images)
        texts = self.config.train.logit_scale / _TEMPERATURE * original.texts.T  # on both sides
        divergence = similarity_distillation(original.images @ texts, images @ texts, original.mask)
        moved = optax.tree.sub(served(step.params), step.carried["start"])
        return {
            "distillation": 2 * _TEMPERATURE**2 * divergence,
            "penalty": optax.tree.norm(moved, squared=True),
        }, {}

    def advance(self, step: Step) -> dict[str, Any]:
        """The weights join an equal mean after each epoch."""
        count = step.carried["count"] + step.ends_epoch
        mean = blend(
            step.carried["mean"], served(step.params), jnp.float32(step.ends_epoch) / count
        )
        return step.carried | {"mean": mean, "count": count}

    def consolidate(self, trained: Trained) -> Params:
        return trained.carried["mean"]
