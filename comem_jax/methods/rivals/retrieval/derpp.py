"""Dark Experience Replay++ (Buzzega et al., 2020). It keeps raw images and texts."""

from dataclasses import replace
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from comem_jax.common.randomness import Seeds
from comem_jax.data.examples import Example
from comem_jax.features import Feature
from comem_jax.losses import masked_mean
from comem_jax.methods.base import Scalars, Statistics, Step
from comem_jax.methods.rivals.er import ER
from comem_jax.methods.rivals.shared.reservoir import Item, packed_vectors
from comem_jax.model import Predictor


class Settings(NamedTuple):
    replay: float = 0.5
    logits: float = 0.1


class DERpp(ER):
    """ER, and on a second batch the squared error from the logits of the stored embeddings."""

    settings = Settings()
    kinds, term_names = ("retrieval",), ("replay", "logits")

    def prepare(self, student: Predictor) -> None:
        super().prepare(student)
        if self.items:  # the stored embeddings take the place of a feature set's features
            stored = [item.matrix(self.shape.embedding_width) for item in self.items]
            features = self._stored["retrieval"].features
            texts = np.empty(
                (features.pair_texts.max() + 1, self.shape.embedding_width), np.float32
            )
            texts[features.pair_texts] = np.concatenate([rows[1:] for rows in stored])
            images = np.stack([rows[0] for rows in stored])
            self._then = replace(features, columns={Feature.IMAGE: images, Feature.TEXT: texts})

    def draw(self, seeds: Seeds, step: int) -> tuple[Any, Statistics]:
        if not self.items:
            return None, {}
        size, stored = self.config.train.batch_size, self._stored["retrieval"]
        pairs = stored.choose(size, seeds.rng("logits", step))
        second = stored.batch(pairs, size), self._then.batch(pairs, size)
        return (super().draw(seeds, step)[0], *second), {}

    def terms(self, step: Step) -> tuple[Scalars, Scalars]:
        if step.drawn is None:
            return {}, {}
        first, second, then = step.drawn
        now = step.student.cosines(step.encode(step.student, second))
        squares = jnp.square(self.config.train.logit_scale * (now - then.images @ then.texts.T))
        logits = masked_mean(squares, then.mask & then.mask[:, None])
        return super().terms(step._replace(drawn=first))[0] | {"logits": logits}, {}

    def _item(self, example: Example, kind: str, student: Predictor) -> Item:
        image, texts = student.embeddings(features := student.encode([example]))
        vectors = packed_vectors(image, texts[features.pair_texts])
        return super()._item(example, kind, student)._replace(vectors=vectors)
