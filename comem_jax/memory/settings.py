"""The settings of the memory and its sampler. `presets/retrieval.py` explains each."""

from dataclasses import dataclass


@dataclass(frozen=True)
class MemorySettings:
    budget_mb: float
    prototype_share: float
    edge_share: float
    anchors_per_concept: int
    paired: bool
    pool_size: int
    full_pool: int
    noise: float
    head_share: float
    secret_noise: bool
    keep_unnamed: bool
    prototype_rate: float
    anchor_decay: float
    count_half_life: float
    merge_text_cosine: float
    merge_prototype_cosine: float

    @property
    def pools(self) -> tuple[int, int]:
        """The fewest and the most images in an anchor."""
        return self.pool_size, max(self.pool_size, self.full_pool)

    @property
    def pools_of_a_concept(self) -> tuple[int, int]:
        """The same for one concept's anchors. A short pool is better filled among all the rest."""
        least, most = self.pools
        return max(least, most // 2) if self.keep_unnamed else least, most


@dataclass(frozen=True)
class SamplerSettings:
    subgraphs: int
    current_share: float
    max_nodes: int
    max_edges: int
    max_anchors: int
    negatives: int
    npmi: bool
    dpp: bool
    steiner: bool
    metropolis: bool
    npmi_weight: float
    edge_weight: float
