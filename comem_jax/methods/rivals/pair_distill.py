"""Distillation on stored feature pairs: CoMem without the graph, the pooling and the generator."""

import numpy as np

from comem_jax.common.randomness import Seeds
from comem_jax.common.records import StoredVectors
from comem_jax.data.examples import Task
from comem_jax.methods.base import Scalars, Statistics, Step
from comem_jax.methods.rivals.shared import feature_replay
from comem_jax.methods.rivals.shared.feature_replay import FeaturePairs
from comem_jax.methods.rivals.shared.reservoir import Item, ReservoirRival, packed_vectors
from comem_jax.model import Predictor
from comem_jax.model.hubs import RememberedPairs


class PairDistill(ReservoirRival):
    """Keeps single examples' features at the cut, in 16 bits."""

    settings = feature_replay.Settings()
    keeps_pairs, term_names = True, ("distillation", "outputs")

    def draw(self, seeds: Seeds, step: int) -> tuple[FeaturePairs | None, Statistics]:
        if not self.items:
            return None, {}
        size, width = feature_replay.replay_size(self.config), self.shape.image.width
        items = [
            self.items[i] for i in seeds.rng("replay", step).permutation(len(self.items))[:size]
        ]
        return FeaturePairs.of(self._features(items), [i.kind for i in items], width, size), {}

    def terms(self, step: Step) -> tuple[Scalars, Scalars]:
        return feature_replay.distillation_terms(step, self.config), {}

    def end_task(self, task: Task, student: Predictor, seeds: Seeds) -> Statistics:
        features = feature_replay.joined(student.encode(task.train), seeds.rng("captions"))
        self.offer(
            len(features), lambda i: Item(task.kind, vectors=packed_vectors(features[i])), seeds
        )
        return {}

    def remembered_pairs(self, tasks: int) -> list[RememberedPairs]:
        if not (items := [item for item in self.items if item.kind == "retrieval"]):
            return []
        share = tasks / len(self.items)
        return [RememberedPairs.of(self._features(items), self.shape.image.width, share)]

    def stored_vectors(self) -> list[StoredVectors]:
        return [StoredVectors(None, "pairs", self._features(self.items))]

    def _features(self, items: list[Item]) -> np.ndarray:
        """[len(items), Di + Dt] the stored features."""
        width = self.shape.image.width + self.shape.text.width
        return np.reshape([item.matrix(width) for item in items], (-1, width))
