"""Compatible momentum contrast with Topology Preservation (Zhu et al., 2023)."""

from typing import Annotated, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from comem_jax.common.randomness import Seeds
from comem_jax.losses import masked_mean, similarity_distillation
from comem_jax.losses.masking import masked_kl, masked_log_softmax
from comem_jax.methods.base import Scalars, Statistics, Step
from comem_jax.methods.rivals.shared.base import Rival, blend
from comem_jax.model import Model, Params

# What the momentum copy takes from the student and from the teacher in each step.
_FIRST_RATES, _LATER_RATES = (0.005, 0.0), (0.05, 0.05)


class Settings(NamedTuple):
    momentum: float = 1.0
    topology: float = 1.0
    queue: Annotated[int, "at most 1,048,576"] = 1024


class CTP(Rival):
    """Contrasts against a momentum copy and its queue, and keeps the teacher's similarities."""

    settings = Settings()
    kinds = ("retrieval",)

    def carry(self, start: Params) -> dict[str, Any]:
        size = self.settings.queue
        empty = np.zeros((size, self.shape.embedding_width), np.float32)
        ids = np.full(size, -1, np.int32)
        return {"heads": start["student"], "images": empty, "texts": empty, "text_ids": ids}

    def weights(self, epoch: int) -> dict[str, float]:
        topology = 0 if self.is_first else self.settings.topology
        return {"momentum": self.settings.momentum, "topology": topology}

    def draw(self, seeds: Seeds, step: int) -> tuple[np.ndarray, Statistics]:
        return np.array(_FIRST_RATES if self.is_first else _LATER_RATES, np.float32), {}

    def terms(self, step: Step) -> tuple[Scalars, Scalars]:
        scale, mask = self.config.train.logit_scale, step.pairs.mask
        images, texts = step.student.embed(step.pairs)
        old_images, old_texts = step.teacher.embed(step.teacher_pairs)
        keys, own = self._queued(step), jnp.eye(len(mask), dtype=bool)
        # A small task comes round again within the queue, and its own pair is no negative.
        others = (keys["text_ids"] >= 0) & (keys["text_ids"] != keys["text_ids"][: len(mask), None])
        candidates = others | jnp.eye(len(mask), others.shape[1], dtype=bool)

        def contrast(queries: jax.Array, keys: jax.Array) -> jax.Array:
            log_p = masked_log_softmax(scale * queries @ keys.T, candidates)
            return -masked_mean(log_p.diagonal(), mask)

        def within(old: jax.Array, new: jax.Array) -> jax.Array:
            return masked_mean(
                masked_kl(scale * old @ old.T, scale * new @ new.T, mask & ~own), mask
            )

        across = scale * old_images @ old_texts.T, scale * images @ texts.T
        return {
            "momentum": (contrast(images, keys["texts"]) + contrast(texts, keys["images"])) / 2,
            "topology": similarity_distillation(*across, mask)
            + (within(old_images, images) + within(old_texts, texts)) / 2,
        }, {}

    def advance(self, step: Step) -> dict[str, Any]:
        from_student, from_teacher = step.drawn
        target = blend(step.student.heads, step.teacher.heads, from_teacher / step.drawn.sum())
        heads = blend(step.carried["heads"], target, from_student + from_teacher)
        queue = {name: rows[: self.settings.queue] for name, rows in self._queued(step).items()}
        return queue | {"heads": heads}

    def _queued(self, step: Step) -> dict[str, jax.Array]:
        """This batch as the momentum copy sees it, and then the queue."""
        pairs = jax.lax.stop_gradient(step.pairs)
        images, texts = Model(step.carried["heads"]).embed(pairs)
        ids = jnp.where(pairs.mask, pairs.text_ids, -1)
        new = {"images": images, "texts": texts, "text_ids": ids}
        return {name: jnp.concatenate([rows, step.carried[name]]) for name, rows in new.items()}
