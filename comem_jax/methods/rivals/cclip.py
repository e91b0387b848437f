"""C-CLIP (Liu et al., 2025)."""

from typing import Annotated, NamedTuple

import jax.numpy as jnp
import numpy as np

from comem_jax.losses import info_nce
from comem_jax.methods.base import Scalars, StageEnd, Step
from comem_jax.methods.rivals.shared.base import Rival, blend
from comem_jax.model import Params
from comem_jax.model.mlp import Mlp

_SAME = 1 - 1e-5  # the cosine of two copies of one image or text


class Settings(NamedTuple):
    consolidation: float = 1.0
    share: Annotated[float, "at most 1"] = 0.5  # of each task's change, that is kept
    hidden: Annotated[int, "above 0", "at most 1,048,576"] = 512


class CClip(Rival):
    """Each projected embedding must pick out the teacher's; a share of the change is then kept."""

    settings = Settings()
    term_names, acts_on_first_task = ("consolidation",), True

    def networks(self, rng: np.random.Generator) -> Params:
        width = self.shape.embedding_width
        return {"projector": Mlp(width, self.settings.hidden, width, rng, silent=True)}

    def terms(self, step: Step) -> tuple[Scalars, Scalars]:
        old = jnp.concatenate(step.teacher.embed(step.teacher_pairs))
        new = jnp.concatenate(step.student.embed(step.pairs))
        new += step.params["projector"](new)
        new /= jnp.linalg.norm(new, axis=1, keepdims=True)
        mask, scale = jnp.tile(step.pairs.mask, 2), self.config.train.logit_scale
        return {"consolidation": 2 * info_nce(new, old, mask, old @ old.T > _SAME, scale)}, {}

    def consolidate(self, stage: StageEnd) -> Params:
        return blend(stage.start, stage.end, self.settings.share)
