"""RAIL's classifier (Xu et al., 2024): kernel ridge regression on stored embeddings."""

from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
from scipy import linalg, special

from comem_jax.common.records import StoredVectors
from comem_jax.common.snapshots import Snapshot
from comem_jax.model.classifiers.base import Classifier, Views
from comem_jax.model.classifiers.domains import positions


@dataclass(frozen=True)
class KernelRidge(Classifier):
    """Regresses one-hot labels under the kernel exp(-gamma |x - y|^2), and blends in the prompts.

    Attributes:
        embeddings, labels, tasks: of each stored image.
        share: of the regression in the blend, for an image whose best prompt is a learned class.
    """

    embeddings: np.ndarray  # [n, J] in 16 bits
    labels: tuple[str, ...]
    tasks: tuple[int, ...]
    gamma: float
    ridge: float
    share: float

    @property
    def names(self) -> list[str]:
        return list(dict.fromkeys(self.labels))

    def predict(
        self, views: Views, names: Sequence[str], scale: float
    ) -> tuple[np.ndarray, np.ndarray]:
        prompts, learned = (
            special.softmax(100 * views.cosines, axis=1),
            positions(self.names, names),
        )
        regressed = np.zeros(prompts.shape)
        regressed[:, learned] = self._kernel(views.embeddings) @ self._coefficients
        is_learned = np.isin(prompts.argmax(axis=1), learned)
        scores = prompts + self.share * (regressed - prompts)
        # The blend is no probability. A softmax keeps its order, and is not calibrated.
        logits = np.where(is_learned[:, None], 10 * scores, 100 * views.cosines)
        return special.log_softmax(logits, axis=1), ~is_learned

    def only(self, rows: Sequence[int]) -> Self:
        """The classifier with just those stored images."""
        labels, tasks = (tuple(self.labels[r] for r in rows), tuple(self.tasks[r] for r in rows))
        return replace(self, embeddings=self.embeddings[list(rows)], labels=labels, tasks=tasks)

    def without(self, is_named: Callable[[str], bool], tasks: Container[int]) -> Self:
        stored = enumerate(zip(self.labels, self.tasks, strict=True))
        return self.only(
            [row for row, (name, task) in stored if not (is_named(name) or task in tasks)]
        )

    def stored_vectors(self) -> list[StoredVectors]:
        return [StoredVectors(None, "embeddings", self.embeddings, "embeddings")]

    def snapshot(self) -> Snapshot:
        facts = {"labels": list(self.labels), "tasks": list(self.tasks)}
        return Snapshot(
            {"embeddings": self.embeddings},
            facts | {"settings": [self.gamma, self.ridge, self.share]},
        )

    @classmethod
    def restored(cls, snapshot: Snapshot) -> Self:
        arrays, facts = snapshot
        return cls(
            arrays["embeddings"], tuple(facts["labels"]), tuple(facts["tasks"]), *facts["settings"]
        )

    def _kernel(self, points: np.ndarray) -> np.ndarray:
        points, stored = points.astype(float), self.embeddings.astype(float)
        lengths = np.square(points).sum(axis=1)[:, None] + np.square(stored).sum(axis=1)
        return np.exp(-self.gamma * (lengths - 2 * points @ stored.T))

    @cached_property
    def _coefficients(self) -> np.ndarray:
        targets = np.eye(len(self.names))[positions(self.labels, self.names)]
        gram = self._kernel(self.embeddings) + self.ridge * np.eye(len(targets))
        return linalg.solve(gram, targets, assume_a="pos")
