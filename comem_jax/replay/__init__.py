"""The networks that turn a subgraph into replayed features."""

from comem_jax.replay.aggregator import Aggregator, Summary
from comem_jax.replay.generator import Generator
from comem_jax.replay.relations import EdgeAnchors, RelationMaps

__all__ = ["Aggregator", "EdgeAnchors", "Generator", "RelationMaps", "Summary"]
