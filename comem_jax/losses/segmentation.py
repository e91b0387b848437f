"""The losses of segmentation, in which *background* is whatever a task's masks do not name.

So it may be a class of an earlier task, or of a later one, and both losses allow for that, as in
Cermelli et al. (2020). A small `PLAIN_SHARE` of each does not. Without it, nothing would keep the
classes of one domain out of another's background.
"""

import jax
import jax.numpy as jnp

from comem_jax.common.records import RULED_OUT, Array
from comem_jax.losses.masking import masked_mean

PLAIN_SHARE = 0.01  # with 0.1, real tokens outweigh replayed ones, and old classes turn background


def pixel_cross_entropy(
    logits: Array, labels: Array, weights: Array, unnamed: Array, background: Array
) -> jax.Array:
    """The weighted mean cross-entropy of the cells.

    Args:
        logits: [N, H, W, C].
        labels: [N, H, W], below 0 where a cell is ignored.
        weights: [N, C] of a cell of each class, 0 on padding.
        unnamed: [N, C] the classes that the image's background may hide.
        background: [C] which class is the background, if any is.
    """
    log_p = _with_background(logits, unnamed[:, None, None], background)
    shares = jax.nn.one_hot(labels, logits.shape[-1]) * weights[:, None, None]
    return -(shares * log_p).sum() / jnp.maximum(shares.sum(), 1e-9)


def pixel_distillation(
    teacher: Array, student: Array, mask: Array, is_new: Array, background: Array
) -> jax.Array:
    """The KL term of Eq. 14 for logits [N, H, W, C], where `mask` [N] is set.

    Args:
        is_new: [C] the classes that the teacher lacks.
        background: [C] which class is the background, if any is.
    """
    old = jax.nn.log_softmax(teacher)
    gaps = jnp.exp(old) * (old - _with_background(student, is_new, background))
    return masked_mean(gaps.sum(axis=-1).mean(axis=(1, 2)), mask)


def _with_background(logits: Array, others: Array, background: Array) -> jax.Array:
    """Log-probabilities [..., C], of which the background's mostly takes in the `others`."""
    log_p = jax.nn.log_softmax(logits)
    either = jax.nn.logsumexp(jnp.where(others | background, log_p, RULED_OUT), -1, keepdims=True)
    return jnp.where(background, PLAIN_SHARE * log_p + (1 - PLAIN_SHARE) * either, log_p)
