"""Zero-shot Antidote to Forgetting (Gao et al., 2024)."""

from typing import Annotated, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from comem_jax.common.randomness import Seeds
from comem_jax.losses import masked_mean
from comem_jax.methods.base import Scalars, StageEnd, Statistics, Step
from comem_jax.methods.rivals.shared.base import blend
from comem_jax.methods.rivals.shared.reference import ReferenceRival
from comem_jax.model import Model, Params


class Settings(NamedTuple):
    stability: float = 1.0
    rate: Annotated[float, "at most 1"] = 0.15  # at which the slow copy follows, in each epoch


class ZAF(ReferenceRival):
    """Keeps the match probabilities of unpaired outside data near those of a slow copy."""

    settings = Settings()
    kinds, term_names = ("matching",), ("stability",)

    def carry(self, start: Params) -> Params:
        return start

    def draw(self, seeds: Seeds, step: int) -> tuple[Any, Statistics]:
        size, rate = self.config.train.batch_size, 1 if self.is_first else self.settings.rate
        images, texts = self.unpaired(seeds, step)
        return (self.reference.batch(images, size, texts), np.float32(rate)), {}

    def terms(self, step: Step) -> tuple[Scalars, Scalars]:
        reference, _ = step.drawn

        def chance(model: Model) -> jax.Array:
            return jax.nn.softmax(model.outputs("matching", step.encode(model, reference)))[:, 1]

        gaps = jnp.abs(chance(step.student) - chance(Model.of(step.carried)))
        return {"stability": masked_mean(gaps, reference.mask)}, {}

    def advance(self, step: Step) -> Params:
        return blend(step.carried, step.student.params, step.drawn[1] * step.ends_epoch)

    def consolidate(self, stage: StageEnd) -> Params:
        return stage.carried
