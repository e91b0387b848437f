"""What matching and VQA share: a fusion head that chooses among labels."""

from abc import abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from ml_collections import ConfigDict

from comem_jax.common.records import Array
from comem_jax.features import FeatureSet, PairBatch
from comem_jax.losses import cross_entropy, logit_distillation
from comem_jax.model import Model, Predictor
from comem_jax.tasks.base import Kind
from comem_jax.tasks.fusion import Fusion

_MOST_RIGHT_LABELS = 10  # as many as VQA has people


class Choosing(Kind):
    """A kind whose task head gives a logit for each label, from an image and a text together."""

    has_head = True

    @abstractmethod
    def credits(
        self, targets: Iterable[Any], labels: Sequence[str]
    ) -> Iterable[Mapping[int, float]]:
        """For each target, the credit that each right label would earn, by the label's position."""

    def new_head(self, config: ConfigDict, centres: np.ndarray, rng: np.random.Generator) -> Fusion:
        return Fusion(centres, config.fusion.hidden, config.fusion.blind, rng)

    def with_labels(self, head: Any, count: int, rng: np.random.Generator | None = None) -> Any:
        return head.with_labels(count, rng) if rng else head.with_room_for(count)

    def target_arrays(
        self, targets: Sequence[Any], labels: Sequence[str]
    ) -> tuple[np.ndarray, np.ndarray]:
        """The right labels [pairs, L] and their credits [pairs, L], which are 0 on padding."""
        right = np.zeros((len(targets), _MOST_RIGHT_LABELS), np.int32)
        credits = np.zeros(right.shape, np.float32)
        for row, earns in enumerate(self.credits(targets, labels)):
            best = sorted(earns, key=lambda label: -earns[label])[:_MOST_RIGHT_LABELS]
            right[row, : len(best)], credits[row, : len(best)] = best, [earns[b] for b in best]
        return right, credits

    def loss(self, model: Model, batch: PairBatch, scale: float) -> jax.Array:
        right, credits = batch.targets
        return cross_entropy(model.outputs(self.name, batch), right, credits, batch.mask)

    def divergence(self, old: jax.Array, new: jax.Array, mask: Array, head: Any) -> jax.Array:
        return logit_distillation(old, new, mask, head.in_use)

    def logits(self, predictor: Predictor, features: FeatureSet) -> Iterator[np.ndarray]:
        """Yields the logits [n, labels] of each pair, some pairs at a time."""
        count = len(predictor.model.labels[self.name])
        return (outputs[:, :count] for outputs in predictor.outputs(self.name, features))
