"""GIFT (Wu et al., 2025). Its synthetic pairs are those of `rivals.reference`."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from comem_jax.common.randomness import Seeds
from comem_jax.losses import info_nce, similarity_distillation
from comem_jax.methods.base import Scalars, Statistics, Step
from comem_jax.methods.rivals.shared.reference import ReferenceRival
from comem_jax.model import Model, Params

_TEMPERATURE = 2


class Settings(NamedTuple):
    distillation: float = 1.0
    alignment: float = 0.25
    penalty: float = 1.0


class GIFT(ReferenceRival):
    """Matches the teacher on synthetic pairs, and holds the weights that those depend on."""

    settings = Settings()
    term_names, acts_on_first_task = ("distillation", "alignment", "penalty"), True

    def carry(self, start: Params) -> Params:
        return _of_the_towers(start)

    def draw(self, seeds: Seeds, step: int) -> tuple[Any, Statistics]:
        size = self.config.train.batch_size
        return self.reference.batch(self.unpaired(seeds, step)[0], size), {}

    def terms(self, step: Step) -> tuple[Scalars, Scalars]:
        pairs, scale = step.drawn, self.config.train.logit_scale
        old = step.teacher.cosines(step.encode(step.teacher, pairs))

        def on_synthetic(params: Params) -> Scalars:
            images, texts = (model := Model.of(params)).embed(step.encode(model, pairs))
            softened = (scale / _TEMPERATURE * cosines for cosines in (old, images @ texts.T))
            divergence = similarity_distillation(next(softened), next(softened), pairs.mask)
            alike = pairs.text_ids[:, None] == pairs.text_ids
            return {
                "distillation": 2 * _TEMPERATURE**2 * divergence,
                "alignment": 2 * info_nce(images, texts, pairs.mask, alike, scale),
            }

        params = _of_the_towers(step.params)
        terms, backward = jax.vjp(on_synthetic, params)
        [gradients] = backward({name: jnp.float32(getattr(self.settings, name)) for name in terms})
        importance = jax.tree.map(
            lambda g: jnp.square(g) / (jnp.square(g).mean() + 1e-30),
            jax.lax.stop_gradient(gradients),
        )
        moved = jax.tree.map(jnp.square, optax.tree.sub(params, step.carried))
        return terms | {"penalty": jnp.asarray(optax.tree.vdot(importance, moved))}, {}


def _of_the_towers(params: Params) -> Params:
    return {group: params[group] for group in ("student", "trunks") if group in params}
