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
    noise: float
    secret_noise: bool
    keep_unnamed: bool
    prototype_rate: float
    anchor_decay: float
    count_half_life: float
    merge_text_cosine: float
    merge_prototype_cosine: float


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
