"""The supervised loss of matching and VQA."""

import jax
import jax.numpy as jnp

from comem_jax.common.records import Array
from comem_jax.losses.masking import masked_mean


def cross_entropy(logits: Array, labels: Array, credits: Array, mask: Array) -> jax.Array:
    """Cross-entropy against a target that is shared among the right labels by their credit.

    Args:
        logits: [N, classes].
        labels, credits: [N, L], with a credit of 0 on padding. A row with no credit is left out.
        mask: [N], False on padding.
    """
    total = credits.sum(axis=1)
    log_p = jnp.take_along_axis(jax.nn.log_softmax(logits), labels, axis=1)
    per_row = (credits * log_p).sum(axis=1) / jnp.maximum(total, 1e-9)
    return -masked_mean(per_row, mask & (total > 0))
