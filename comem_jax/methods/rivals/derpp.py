"""Dark Experience Replay++ (Buzzega et al., 2020). It keeps raw images and texts."""

from typing import Any

import jax.numpy as jnp
import numpy as np

from comem_jax.common.randomness import Seeds
from comem_jax.data.examples import Task
from comem_jax.features.sets import Pairs
from comem_jax.losses import masked_mean
from comem_jax.methods.base import Scalars, Statistics, Step
from comem_jax.methods.rivals.er import ER
from comem_jax.methods.rivals.shared.base import cosines
from comem_jax.methods.rivals.shared.reservoir import Item, packed_vectors
from comem_jax.tasks import Predictor


class DERpp(ER):
    """ER, and on a second batch the squared error from the logits of the stored embeddings."""

    kinds, term_names = ("retrieval",), ("replay", "logits")

    def prepare(self, task: Task, teacher: Predictor) -> None:
        super().prepare(task, teacher)
        if self.items:
            stored = [item.matrix(self.shape.embedding_width) for item in self.items]
            pairs = self._rehearsals["retrieval"].pairs
            texts = np.empty((len(pairs.texts), self.shape.embedding_width), np.float32)
            texts[pairs.caption_texts] = np.concatenate([rows[1:] for rows in stored])
            self._then = pairs._replace(images=np.stack([rows[0] for rows in stored]), texts=texts)

    def draw(self, seeds: Seeds, step: int) -> tuple[Any, Statistics]:
        if not self.items:
            return None, {}
        size, rehearsal = self.config.train.batch_size, self._rehearsals["retrieval"]
        rows = rehearsal.rows(size, seeds.rng("logits", step))
        second = rehearsal.batch(rows, size), self._then.batch(rows, size)
        return (super().draw(seeds, step)[0], *second), {}

    def terms(self, step: Step) -> tuple[Scalars, Scalars]:
        if step.drawn is None:
            return {}, {}
        first, second, then = step.drawn
        error = cosines(step.student, second.now(step.trunks)) - then.images @ then.texts.T
        squares = jnp.square(self.config.train.logit_scale * error)
        logits = masked_mean(squares, then.mask & then.mask[:, None])
        return super().terms(step._replace(drawn=first))[0] | {"logits": logits}, {}

    def _item(self, index: int, student: Predictor) -> Item:
        pairs = Pairs.encode([self._task.train[index]], self.encoder)
        image, texts = student.embedded(pairs)
        vectors = packed_vectors(image, texts[pairs.caption_texts])
        return super()._item(index, student)._replace(vectors=vectors)
