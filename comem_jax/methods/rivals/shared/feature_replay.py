"""CoMem's distillation, with no gate, on feature pairs from a simpler memory than its graph."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
from ml_collections import ConfigDict

from comem_jax import losses
from comem_jax.common.records import Array, kind_code
from comem_jax.features import FeatureSet
from comem_jax.methods.base import Scalars, Step
from comem_jax.methods.task_heads import output_distillation


class Settings(NamedTuple):
    distillation: float = 10.0
    outputs: float = 10.0


class FeaturePairs(NamedTuple):
    images: Array  # [N, Di]
    texts: Array  # [N, Dt]
    kinds: Array  # [N] the `kind_code` of each
    mask: Array  # [N]

    @classmethod
    def of(cls, features: np.ndarray, kinds: Sequence[str], image_width: int, size: int) -> Self:
        """Splits `features` [n, Di + Dt], padded to `size`."""
        images, texts = np.hsplit(np.resize(features, (size, features.shape[1])), [image_width])
        numbers = np.resize(np.array(list(map(kind_code, kinds)), np.int32), size)
        return cls(images, texts, numbers, np.arange(size) < len(features))


def replay_size(config: ConfigDict) -> int:
    """How many pairs to replay in a step: as many as CoMem generates."""
    return config.sampler.subgraphs * config.replay.samples


def joined(features: FeatureSet, rng: np.random.Generator) -> np.ndarray:
    """[N, Di + Dt] each image's feature, and after it that of one of its texts."""
    batch = features.batch(features.one_pair_of_each_image(rng), features.image_count)
    return np.concatenate([batch.images, batch.texts], axis=1)


def distillation_terms(step: Step, config: ConfigDict) -> Scalars:
    """Eq. 14 on `step.drawn`, which is `FeaturePairs`, or None while nothing is stored."""
    if (pairs := step.drawn) is None:
        return {}
    old, new = step.teacher.embed(pairs), step.student.embed(pairs)
    logits = (config.train.logit_scale * images @ texts.T for images, texts in (old, new))
    total = losses.similarity_distillation(next(logits), next(logits), pairs.mask)
    for before, now in zip(old, new, strict=True):
        total += config.loss.feature_weight * losses.feature_distillation(before, now, pairs.mask)
    terms = {"distillation": total}
    if step.teacher.output_heads:
        models = step.teacher, step.student
        terms["outputs"] = output_distillation(*models, old, new, pairs.kinds, pairs.mask)
    return terms
