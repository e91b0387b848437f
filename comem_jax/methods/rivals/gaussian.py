"""Distillation on draws from one low-rank Gaussian for each task."""

import logging

import numpy as np
from ml_collections import ConfigDict

from comem_jax.common.randomness import Seeds
from comem_jax.common.records import StoredVectors
from comem_jax.common.snapshots import Snapshot
from comem_jax.data.examples import Task
from comem_jax.devices import hosts
from comem_jax.methods.base import Scalars, Statistics, Step
from comem_jax.methods.rivals.shared import feature_replay
from comem_jax.methods.rivals.shared.base import Rival
from comem_jax.methods.rivals.shared.feature_replay import FeaturePairs
from comem_jax.methods.rivals.shared.reservoir import STORED
from comem_jax.model import Predictor
from comem_jax.model.hubs import QUERIES_PER_TASK, RememberedPairs

logger = logging.getLogger(__name__)

_MOST_PAIRS = 8192  # for the fit


class Gaussian(Rival):
    """Tasks share the budget equally, and shed their least directions as more arrive.

    Attributes:
        fits: for each task, its kind and [1 + rank, Di + Dt]: the mean, then the scaled directions.
    """

    settings = feature_replay.Settings()
    stores_data = keeps_pairs = True
    term_names = ("distillation", "outputs")

    def __init__(self, config: ConfigDict, pretrained: Predictor) -> None:
        super().__init__(config, pretrained)
        self.fits: list[tuple[str, np.ndarray]] = []

    def prepare(self, student: Predictor) -> None:
        self._factors = [(kind, fit.astype(np.float32)) for kind, fit in self.fits if len(fit)]

    def draw(self, seeds: Seeds, step: int) -> tuple[FeaturePairs | None, Statistics]:
        if not self._factors:
            return None, {}
        size, rng = feature_replay.replay_size(self.config), seeds.rng("replay", step)
        counts = np.bincount(np.resize(rng.permutation(len(self._factors)), size))
        features, kinds = [], []
        for (kind, fit), count in zip(self._factors, counts, strict=False):
            features.append(_drawn(fit, count, rng))
            kinds += [kind] * count
        return FeaturePairs.of(np.concatenate(features), kinds, self.shape.image.width, size), {}

    def terms(self, step: Step) -> tuple[Scalars, Scalars]:
        return feature_replay.distillation_terms(step, self.config), {}

    def end_task(self, task: Task, student: Predictor, seeds: Seeds) -> Statistics:
        features = student.encode(task.train)
        fit = _fitted(feature_replay.joined(features, seeds.rng("captions"))[:_MOST_PAIRS])
        fits = [*self.fits, (task.kind, fit)]
        rows = self.budget_bytes // (len(fits) * fit[0].nbytes)
        if not rows:
            logger.warning("Not even the means fit in memory.budget_mb, so nothing is replayed.")
        self.fits = [(kind, fit[:rows].copy()) for kind, fit in fits]
        del self._factors
        return {}

    def remembered_pairs(self, tasks: int) -> list[RememberedPairs]:
        rng, width = Seeds(self.config.seed, 0).rng("queries"), self.shape.image.width
        return [
            RememberedPairs.of(_drawn(fit, QUERIES_PER_TASK, rng), width, 1 / QUERIES_PER_TASK)
            for kind, fit in self.fits
            if kind == "retrieval" and len(fit)
        ]

    def stored_vectors(self) -> list[StoredVectors]:
        means = [StoredVectors(task, "means", fit[:1]) for task, (_, fit) in enumerate(self.fits)]
        return means + [
            StoredVectors(task, "directions", fit[1:], are_directions=True)
            for task, (_, fit) in enumerate(self.fits)
        ]

    def snapshot(self) -> Snapshot:
        arrays = {f"task{index}": fit for index, (_, fit) in enumerate(self.fits)}
        return Snapshot(arrays, {"kinds": [kind for kind, _ in self.fits]})

    def restore(self, snapshot: Snapshot) -> None:
        kinds = enumerate(snapshot.facts["kinds"])
        self.fits = [(kind, snapshot.arrays[f"task{index}"]) for index, kind in kinds]

    def memory_summary(self) -> dict[str, int]:
        return {"bytes": sum(fit.nbytes for _, fit in self.fits)}


def _drawn(fit: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    return fit[0] + rng.standard_normal((count, len(fit) - 1), "f") @ fit[1:]


@hosts.from_lead
def _fitted(features: np.ndarray) -> np.ndarray:
    mean = features.mean(axis=0)
    _, sizes, directions = np.linalg.svd(features - mean, full_matrices=False)
    return np.vstack([mean, sizes[:, None] * directions / np.sqrt(len(features))]).astype(STORED)
