"""Summarises a subgraph from the text embeddings of its concepts and relations (Eq. 8)."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

from comem_jax.common.records import Array
from comem_jax.losses import masked_softmax
from comem_jax.model.mlp import Mlp, random_weights, zero_weights


class Summary(NamedTuple):
    condition: jax.Array  # [M, rank] h_S, which conditions the generator
    text: jax.Array  # [M, J] t_S of Eq. 13, a unit vector


class Aggregator(nnx.Module):
    """Single-head attention over a subgraph's nodes, and again over its edges."""

    def __init__(self, width: int, rank: int, hidden: int, rng: np.random.Generator) -> None:
        self.node_projection = random_weights(rng, width, rank)  # U
        self.edge_projection = random_weights(rng, width, rank)  # V
        self.edge_encoder = Mlp(3 * width, hidden, width, rng)  # phi_rel
        self.node_query, self.edge_query = zero_weights(rank), zero_weights(rank)

    def __call__(self, nodes: Array, node_mask: Array, edges: Array, edge_mask: Array) -> Summary:
        """Summarises each subgraph. An empty one gives zeros.

        Args:
            nodes: [M, K, J] unit embeddings of the concepts' prompts.
            edges: [M, E, 3, J] those of each edge's head, relation and tail.
            node_mask, edge_mask: [M, K] and [M, E], False on padding.
        """
        gain = nodes.shape[-1] ** 0.5  # the layers expect entries, not whole vectors, of size 1
        node_values = gain * nodes @ self.node_projection[...]
        triplets = gain * jnp.reshape(edges, (*edges.shape[:2], -1))
        edge_values = self.edge_encoder(triplets) @ self.edge_projection[...]
        node_weights = masked_softmax(node_values @ self.node_query[...], node_mask)[..., None]
        edge_weights = masked_softmax(edge_values @ self.edge_query[...], edge_mask)[..., None]

        condition = (node_weights * node_values).sum(1) + (edge_weights * edge_values).sum(1)
        text = (node_weights * nodes).sum(1) + (edge_weights * edges.mean(2)).sum(1)
        return Summary(condition, text / optax.safe_norm(text, 1e-6, axis=-1, keepdims=True))
