"""The contrastive loss, which aligns images with their texts."""

import jax
import jax.numpy as jnp

from comem_jax.common.records import Array
from comem_jax.losses.masking import masked_log_softmax, masked_mean


def info_nce(images: Array, texts: Array, mask: Array, alike: Array, scale: float) -> jax.Array:
    """Symmetric InfoNCE (Eq. 13): each row must pick out its partner, in both directions.

    Args:
        images, texts: [N, J] unit vectors; row i of each is a pair.
        mask: [N], False on padding.
        alike: [N, N], symmetric; True where two rows mean the same, and so are no negatives.
        scale: multiplies the cosines.
    """
    logits = scale * images @ texts.T
    candidates = mask[None] & (jnp.eye(len(mask), dtype=bool) | ~alike)
    to_text = jnp.diagonal(masked_log_softmax(logits, candidates))
    to_image = jnp.diagonal(masked_log_softmax(logits.T, candidates))
    return -masked_mean((to_text + to_image) / 2, mask)
