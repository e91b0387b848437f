"""CoMem's distillation, with no gate, on feature pairs from a simpler memory than its graph."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
from ml_collections import ConfigDict

from comem_jax import losses
from comem_jax.common.records import KIND_NAMES, Array
from comem_jax.features.sets import Pairs
from comem_jax.methods.base import Scalars, Step
from comem_jax.methods.rivals.shared.base import embedded


class FeaturePairs(NamedTuple):
    images: Array  # [N, Di]
    texts: Array  # [N, Dt]
    kinds: Array  # [N] positions in `KIND_NAMES`
    mask: Array  # [N]

    @classmethod
    def of(cls, features: np.ndarray, kinds: Sequence[str], image_width: int, size: int) -> Self:
        """From `features` [n, Di + Dt], padded to `size`."""
        images, texts = np.hsplit(np.resize(features, (size, features.shape[1])), [image_width])
        numbers = np.resize(np.array([KIND_NAMES.index(kind) for kind in kinds], np.int32), size)
        return cls(images, texts, numbers, np.arange(size) < len(features))


def replay_size(config: ConfigDict) -> int:
    """As many as CoMem generates in a step."""
    return config.sampler.subgraphs * config.replay.samples


def joined(pairs: Pairs, rng: np.random.Generator) -> np.ndarray:
    """[N, Di + Dt] each image with one of its texts."""
    images, texts = pairs.epoch(len(pairs.images), rng)[0].T
    return np.concatenate([pairs.images[images], pairs.texts[texts]], axis=1)


def distillation_terms(step: Step, config: ConfigDict) -> Scalars:
    """Eq. 14 on `step.drawn`, which is `FeaturePairs`, or None while nothing is stored."""
    if (pairs := step.drawn) is None:
        return {}
    old, new = embedded(step.teacher, pairs), embedded(step.student, pairs)
    logits = (config.train.logit_scale * images @ texts.T for images, texts in (old, new))
    total = losses.similarity_distillation(next(logits), next(logits), pairs.mask)
    for before, now in zip(old, new, strict=True):
        total += config.loss.feature_weight * losses.feature_distillation(before, now, pairs.mask)
    terms = {"distillation": total}
    for kind, head in step.student.fusions.items():
        rows = pairs.mask & (pairs.kinds == KIND_NAMES.index(kind))
        outputs = step.teacher.fusions[kind](*old), head(*new)
        divergence = losses.logit_distillation(*outputs, rows, head.in_use)
        terms["outputs"] = terms.get("outputs", 0) + divergence
    return terms
