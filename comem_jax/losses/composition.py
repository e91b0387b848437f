"""Consistency between a subgraph, its parts and its relations (Eq. 15 and 16)."""

import jax
import jax.numpy as jnp

from comem_jax.common.records import Array
from comem_jax.losses.masking import masked_kl, masked_log_softmax, masked_mean


def product_of_experts(
    whole: Array, first: Array, second: Array, rows: Array, columns: Array
) -> jax.Array:
    """Eq. 15: the KL, both ways, between a subgraph's concepts and the product of its parts'.

    Args:
        whole, first, second: [M, V] concept logits of the subgraphs and of their two parts.
        rows: [M], False where a subgraph has no two parts.
        columns: [V], False on padding.
    """
    product = first + second
    both_ways = masked_kl(whole, product, columns) + masked_kl(product, whole, columns)
    return masked_mean(both_ways, rows)


def relation_contrast(
    positive: Array, negatives: Array, edge_mask: Array, negative_mask: Array
) -> jax.Array:
    """Eq. 16: InfoNCE of each true triplet against its typed negatives, averaged over edges.

    Args:
        positive: [M, E] scores of the true triplets.
        negatives: [M, E, Q] scores of the corrupted ones.
        edge_mask, negative_mask: of the same shapes, False on padding.
    """
    scores = jnp.concatenate([positive[..., None], negatives], axis=-1)
    mask = jnp.concatenate([edge_mask[..., None], negative_mask], axis=-1)
    return -masked_mean(masked_log_softmax(scores, mask)[..., 0], edge_mask)
