"""What matching and VQA share: a fusion head that chooses among labels."""

from abc import abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from ml_collections import ConfigDict

from comem_jax.backbones import ModelShape
from comem_jax.common.records import Array
from comem_jax.data.examples import Example
from comem_jax.devices import hosts
from comem_jax.features import Encoder, Feature, FeatureSet, PairBatch
from comem_jax.losses import cross_entropy, is_ruled_out, logit_distillation
from comem_jax.model import Model, Predictor
from comem_jax.model.glimpses import with_glimpses
from comem_jax.tasks.base import CENTRED_ON, Kind
from comem_jax.tasks.fusion import AttendingFusion, Fusion

_MOST_RIGHT_LABELS = 10  # as many as VQA has people


class Choosing(Kind):
    """A kind whose task head gives a logit for each label, from an image and a text together."""

    has_head = True

    @abstractmethod
    def credits(
        self, targets: Iterable[Any], labels: Sequence[str]
    ) -> Iterable[Mapping[int, float]]:
        """For each target, the credit that each right label would earn, by the label's position."""

    def features_for(self, encoder: Encoder) -> tuple[Feature, ...]:
        return (Feature.REGIONS,)

    def encode(
        self, examples: Sequence[Example], encoder: Encoder, is_query: bool = False
    ) -> FeatureSet:
        return with_glimpses(super().encode(examples, encoder, is_query), encoder)

    def trains_embeddings(self, config: ConfigDict) -> bool:
        """Only if that is asked for, or a setting is on that could do nothing without it."""
        terms = config.loss.poe, config.loss.relation, config.loss.replay_contrast
        return config.fusion.trains_embeddings or config.tune != "head" or any(terms)

    def centres(self, student: Predictor, features: FeatureSet) -> np.ndarray:
        glimpses = hosts.from_lead(features.sample)(Feature.GLIMPSE, CENTRED_ON)
        return np.vstack([super().centres(student, features), glimpses.mean(0, np.float32)])

    def centres_shape(self, shape: ModelShape) -> tuple[int, ...]:
        return 3, shape.embedding_width

    def new_head(self, config: ConfigDict, centres: np.ndarray, rng: np.random.Generator) -> Fusion:
        fusion = config.fusion
        if fusion.head == "pooled":
            return Fusion(centres[:2], fusion.hidden, fusion.blind, rng)
        return AttendingFusion(centres, fusion.hidden, fusion.blind, rng)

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
        has_labels = ~is_ruled_out(old.max())  # else the teacher's head is new
        return logit_distillation(old, new, mask & has_labels, head.in_use)

    def logits(self, predictor: Predictor, features: FeatureSet) -> Iterator[np.ndarray]:
        """Yields the logits [n, labels] of each pair, some pairs at a time."""
        count = len(predictor.model.labels[self.name])
        return (outputs[:, :count] for outputs in predictor.outputs(self.name, features))
