"""Matching the teacher on replayed features (Eq. 14)."""

import jax
import jax.numpy as jnp

from comem_jax.common.records import Array
from comem_jax.losses.masking import masked_kl, masked_log_softmax, masked_mean

GATE_CANDIDATES = 8


def candidate_entropy(logits: Array, mask: Array) -> jax.Array:
    """The entropy [...], in nats, over the likeliest few of the concept `logits` [..., C].

    Both entropy gates measure this. Over a whole vocabulary the entropy would grow with the graph,
    and no threshold would last. `mask` [C] is False on padding.
    """
    log_p = masked_log_softmax(logits, mask)
    best, _ = jax.lax.top_k(log_p, min(GATE_CANDIDATES, log_p.shape[-1]))
    best = jax.nn.log_softmax(best)
    return jnp.where(mask.any(), -(jnp.exp(best) * best).sum(-1), 0)


def logit_distillation(teacher: Array, student: Array, rows: Array, columns: Array) -> jax.Array:
    """The KL term of Eq. 14: the mean over `rows` of KL(teacher || student) over `columns`.

    Args:
        teacher, student: [N, C] logits.
        rows: [N], False on padding and on what the gate rejects.
        columns: [C], False on padding.
    """
    return masked_mean(masked_kl(teacher, student, columns), rows)


def similarity_distillation(teacher: Array, student: Array, mask: Array) -> jax.Array:
    """The KL term for replayed pairs: image to text and text to image, averaged.

    Args:
        teacher, student: [N, N] image-text logits.
        mask: [N], False on padding and on what the gate rejects.
    """
    to_text = logit_distillation(teacher, student, mask, mask)
    to_image = logit_distillation(teacher.T, student.T, mask, mask)
    return (to_text + to_image) / 2


def feature_distillation(teacher: Array, student: Array, mask: Array) -> jax.Array:
    """The feature term of Eq. 14: the mean squared distance between embeddings [N, J]."""
    return masked_mean(jnp.square(teacher - student).sum(-1), mask)
