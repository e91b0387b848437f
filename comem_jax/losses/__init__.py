"""The paper's losses, as pure functions of arrays. Each ignores padding."""

from comem_jax.losses.classification import cross_entropy
from comem_jax.losses.composition import product_of_experts, relation_contrast
from comem_jax.losses.contrastive import info_nce
from comem_jax.losses.coverage import coverage_radius
from comem_jax.losses.distillation import (
    candidate_entropy,
    feature_distillation,
    logit_distillation,
    similarity_distillation,
)
from comem_jax.losses.generation import (
    hull_distance,
    relation_mmd,
    relative_error,
    sinkhorn_divergence,
    support_hull,
)
from comem_jax.losses.masking import is_ruled_out, masked_mean, masked_softmax
from comem_jax.losses.segmentation import pixel_cross_entropy, pixel_distillation
