"""Zero-shot Antidote to Forgetting (Gao et al., 2024)."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from comem_jax.common.randomness import Seeds
from comem_jax.losses import masked_mean
from comem_jax.methods.base import Params, Scalars, Statistics, Step, Trained, served
from comem_jax.methods.rivals.shared.base import blend, embedded
from comem_jax.methods.rivals.shared.reference import ReferenceRival
from comem_jax.tasks import Model


class ZAF(ReferenceRival):
    """Keeps the match probabilities of unpaired outside data near those of a slow copy."""

    kinds, term_names = ("matching",), ("stability",)

    def carry(self, start: Params) -> Params:
        return start

    def draw(self, seeds: Seeds, step: int) -> tuple[Any, Statistics]:
        size, rate = self.config.train.batch_size, 1 if self.is_first else self.settings.rate
        rows = self.reference.unpaired_rows(size, seeds.rng("reference", step))
        return (self.reference.batch(rows, size), np.float32(rate)), {}

    def terms(self, step: Step) -> tuple[Scalars, Scalars]:
        def chance(model: Model, pairs: Any) -> jax.Array:
            return jax.nn.softmax(model.fusions["matching"](*embedded(model, pairs)))[:, 1]

        reference, _ = step.drawn
        fast = chance(step.student, reference.now(step.trunks))
        slow = chance(Model.of(step.carried), reference.now(step.trunks_of(step.carried)))
        return {"stability": masked_mean(jnp.abs(fast - slow), reference.pairs.mask)}, {}

    def advance(self, step: Step) -> Params:
        return blend(step.carried, served(step.params), step.drawn[1] * step.ends_epoch)

    def consolidate(self, trained: Trained) -> Params:
        return trained.carried
