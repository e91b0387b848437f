"""IncCLIP (Yan et al., 2022). It keeps raw images and texts."""

from typing import Annotated, NamedTuple

import jax
import jax.numpy as jnp

from comem_jax.backbones import Heads
from comem_jax.common.records import Array
from comem_jax.losses import masked_mean, similarity_distillation
from comem_jax.losses.masking import masked_log_softmax
from comem_jax.methods.base import Scalars, Step
from comem_jax.methods.rivals.er import ER

_NEWTON_STEPS = 3


class Settings(NamedTuple):
    replay: float = 0.1
    distillation: float = 1.0
    # How far a negative's cosine is on the way from another caption's to the image's own.
    hardness: Annotated[float, "at most 1"] = 0.7


class IncCLIP(ER):
    """Replays stored pairs against negative texts that the teacher makes, and distils on them."""

    settings = Settings()
    kinds, term_names = ("retrieval",), ("replay", "distillation")

    def terms(self, step: Step) -> tuple[Scalars, Scalars]:
        if not step.drawn:
            return {}, {}
        stored, scale = step.drawn["retrieval"], self.config.train.logit_scale
        before, now = (step.encode(model, stored) for model in (step.teacher, step.student))
        old_images, old_texts = step.teacher.embed(before)
        images, texts = step.student.embed(now)
        hard = hard_negatives(step.teacher.heads, old_images, before.texts, self.settings.hardness)
        logits, mask = scale * images @ texts.T, stored.mask
        against = scale * images @ step.student.heads.embed_texts(hard).T

        others = mask & (
            jnp.eye(len(mask), dtype=bool) | (stored.text_ids[:, None] != stored.text_ids)
        )
        # A negative that was made from an image's own caption still describes that image.
        is_wrong = mask & (stored.text_ids[:, None] != jnp.roll(stored.text_ids, 1))
        with_hard = jnp.hstack([others, is_wrong])
        to_text = masked_log_softmax(jnp.hstack([logits, against]), with_hard).diagonal()
        to_image = masked_log_softmax(logits.T, others).diagonal()
        return {
            "replay": -masked_mean((to_text + to_image) / 2, mask),
            "distillation": similarity_distillation(scale * old_images @ old_texts.T, logits, mask),
        }, {}


def hard_negatives(heads: Heads, images: jax.Array, texts: Array, hardness: float) -> jax.Array:
    """Text features [N, Dt] that start as other captions, and are moved towards the images.

    Args:
        images, texts: [N, J] embeddings, and [N, Dt] the features of their own captions.
    """

    def cosines(features: Array) -> jax.Array:
        return (heads.embed_texts(features) * images).sum(axis=1)

    negatives = jnp.roll(texts, 1, axis=0)
    wanted = cosines(negatives) + hardness * (cosines(texts) - cosines(negatives))
    for _ in range(_NEWTON_STEPS):
        found, backward = jax.vjp(cosines, negatives)
        [slopes] = backward(jnp.ones_like(found))
        negatives += slopes * ((wanted - found) / (jnp.square(slopes).sum(1) + 1e-12))[:, None]
    return jax.lax.stop_gradient(negatives)
