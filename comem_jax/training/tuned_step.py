"""A contrastive training step that reaches below the cut."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import optax

from comem_jax.backbones.tuning import Frozen, Trained, Tuning
from comem_jax.losses import info_nce
from comem_jax.types import Array


class RawPairs(NamedTuple):
    """Pairs that have yet to pass through the trained part of the trunks.

    Attributes:
        images: uint8 pixels [B, S, S, 3], or their cached `Tuning.image_states`.
        tokens: token ids [B, L].
        text_ids: [B], equal where two rows have the same caption.
        mask: [B], False on padding.
        text_states: the cached `Tuning.text_states` of `tokens`, if there are any.
    """

    images: Array
    tokens: Array
    text_ids: Array
    mask: Array
    text_states: Array | None = None


class TunedState(NamedTuple):
    params: dict[str, Any]  # "trunks" from `Tuning.split`, and "heads"
    optimizer: optax.OptState


def cut_features(
    tuning: Tuning, trunks: Trained, frozen: Frozen, pairs: RawPairs
) -> tuple[jax.Array, jax.Array]:
    """Image features [B, Di] and text features [B, Dt], in float32."""
    images = tuning.image_features(trunks, frozen, pairs.images)
    return images, tuning.text_features(trunks, frozen, pairs.tokens, pairs.text_states)


def contrastive_loss(
    params: dict[str, Any], frozen: Frozen, pairs: RawPairs, tuning: Tuning, scale: float
) -> jax.Array:
    """InfoNCE through both towers."""
    images, texts = cut_features(tuning, params["trunks"], frozen, pairs)
    heads, alike = params["heads"], pairs.text_ids[:, None] == pairs.text_ids
    return info_nce(heads.embed_images(images), heads.embed_texts(texts), pairs.mask, alike, scale)


def make_tuned_step(
    tuning: Tuning, optimizer: optax.GradientTransformation, scale: float
) -> Callable[[TunedState, Frozen, RawPairs], tuple[TunedState, jax.Array]]:
    """The step takes over its state's buffers, and returns the loss before its update."""

    def step(state: TunedState, frozen: Frozen, pairs: RawPairs) -> tuple[TunedState, jax.Array]:
        differentiate = jax.value_and_grad(contrastive_loss)
        loss, gradients = differentiate(state.params, frozen, pairs, tuning, scale)
        updates, moments = optimizer.update(gradients, state.optimizer, state.params)
        return TunedState(optax.apply_updates(state.params, updates), moments), loss

    return jax.jit(step, donate_argnums=0)
