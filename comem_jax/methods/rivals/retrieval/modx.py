"""Mod-X (Ni et al., 2023)."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from comem_jax.losses.masking import masked_kl
from comem_jax.methods.base import Scalars, Step
from comem_jax.methods.rivals.shared.base import Rival


class Settings(NamedTuple):
    alignment: float = 20.0


class ModX(Rival):
    """Keeps each row of raw cosines as the teacher has it, where the teacher gets that row right.

    The sum is over rows, so the term's strength grows with the batch.
    """

    settings = Settings()
    kinds, term_names = ("retrieval",), ("alignment",)

    def terms(self, step: Step) -> tuple[Scalars, Scalars]:
        mask = step.pairs.mask

        def divergence(old: jax.Array, new: jax.Array) -> jax.Array:
            is_right = old.diagonal() >= jnp.where(mask, old, -jnp.inf).max(axis=1)
            return (masked_kl(old, new, mask) * (is_right & mask)).sum()

        old, new = step.teacher.cosines(step.teacher_pairs), step.student.cosines(step.pairs)
        return {"alignment": (divergence(old, new) + divergence(old.T, new.T)) / 2}, {}
