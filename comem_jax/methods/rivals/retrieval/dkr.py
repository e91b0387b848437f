"""Dynamic Knowledge Rectification (Cui et al., 2024)."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from comem_jax.losses import logit_distillation
from comem_jax.methods.base import Scalars, Step
from comem_jax.methods.rivals.shared.base import Rival

_RULED_OUT = -1e4


class Settings(NamedTuple):
    rectified: float = 1.0


class DKR(Rival):
    """Distils the teacher's affinities, once each row that it gets wrong is repaired.

    The student's own row takes its place if that is right, and else the true pairing does.
    """

    settings = Settings()
    kinds, term_names = ("retrieval",), ("rectified",)

    def terms(self, step: Step) -> tuple[Scalars, Scalars]:
        mask, ids, scale = step.pairs.mask, step.pairs.text_ids, self.config.train.logit_scale
        is_partner = ids[:, None] == ids

        def is_right(logits: jax.Array) -> jax.Array:
            best = jnp.where(mask, logits, -jnp.inf).argmax(axis=1)
            return (jnp.asarray(ids)[best] == ids)[:, None]

        def divergence(old: jax.Array, new: jax.Array) -> jax.Array:
            truth = jnp.where(is_partner, 0, _RULED_OUT)
            repaired = jnp.where(is_right(new), jax.lax.stop_gradient(new), truth)
            return logit_distillation(jnp.where(is_right(old), old, repaired), new, mask, mask)

        old = scale * step.teacher.cosines(step.teacher_pairs)
        new = scale * step.student.cosines(step.pairs)
        return {"rectified": (divergence(old, new) + divergence(old.T, new.T)) / 2}, {}
