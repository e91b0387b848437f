"""What the loop asks of a kind of task: its head's labels, its loss and its scores."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from statistics import fmean
from typing import Any

import jax
import numpy as np

from comem_jax.common.records import LabelledBatch
from comem_jax.features.sets import LabelledPairs, Pairs
from comem_jax.losses import cross_entropy
from comem_jax.model.model import Model, Predictor

Scores = dict[str, float]


def by_image(earned: Any, owners: np.ndarray) -> np.ndarray:
    """What each text `earned`, from 0 to 1, as percentages by image that have the same mean."""
    sums = np.bincount(owners, earned)
    return 100 * sums * len(sums) / len(owners)


class Kind(ABC):
    """A kind of task. `loss` runs on the device, inside the jitted step.

    Attributes:
        metric: which of its scores goes into the score matrix.
    """

    name: str
    metric: str

    def labels(self, known: tuple[str, ...], texts: Sequence[Any], limit: int) -> tuple[str, ...]:
        """The `known` outputs of its fusion head, then at most `limit` that `texts` call for.

        A kind with no labels has no such head.
        """
        return ()

    def supervised(self, pairs: Pairs, labels: Sequence[str]) -> Pairs | LabelledPairs:
        """The training split, ready to be drawn from."""
        return pairs

    @abstractmethod
    def loss(self, model: Model, batch: Any, scale: float) -> jax.Array:
        """The task loss of Eq. 12, on a batch from `supervised`."""

    @abstractmethod
    def assess(self, predictor: Predictor, pairs: Pairs) -> tuple[Scores, np.ndarray]:
        """Scores on one split, as percentages, and a figure [N] whose mean is the `metric`."""

    def evaluate(self, predictor: Predictor, pairs: Pairs) -> Scores:
        return self.assess(predictor, pairs)[0]

    def summary(self, tasks: Sequence[Scores]) -> Scores:
        """The scores of several tasks in one: by default their macro-average."""
        shared = [name for name in tasks[0] if all(name in scores for scores in tasks)]
        return {name: fmean(scores[name] for scores in tasks) for name in shared}

    def asserts(self, text: Any) -> str:
        """What a training text says of its image, to take concepts from; empty if nothing."""
        return text

    def label(self, text: Any) -> str:
        """A training text's class. An anchor averages texts of one class where it can."""
        return ""


class Classification(Kind):
    """A kind whose fusion head chooses among labels."""

    @abstractmethod
    def targets(self, texts: Iterable[Any], labels: Sequence[str]) -> Iterable[Mapping[int, float]]:
        """For each text, the credit that each right label would earn."""

    def supervised(self, pairs: Pairs, labels: Sequence[str]) -> LabelledPairs:
        return LabelledPairs.of(pairs, self.targets(pairs.captions, labels))

    def loss(self, model: Model, batch: LabelledBatch, scale: float) -> jax.Array:
        images, texts = model.heads.embed_images(batch.images), model.heads.embed_texts(batch.texts)
        logits = model.fusions[self.name](images, texts)
        return cross_entropy(logits, batch.labels, batch.credits, batch.mask)
