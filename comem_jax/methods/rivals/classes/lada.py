"""The Label-specific ADApter (Luo et al., 2025)."""

from dataclasses import replace
from typing import Annotated, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from comem_jax.common.randomness import Seeds
from comem_jax.common.records import StoredVectors
from comem_jax.common.snapshots import Snapshot
from comem_jax.methods.rivals.shared import vectors
from comem_jax.methods.rivals.shared.solving import FrozenRival
from comem_jax.model.classifiers.class_vectors import ClassVectors
from comem_jax.model.mlp import Mlp

_MEMORIES, _COMPONENTS, _ADAPTER_WIDTH = 16, 4, 16  # the first two are for each class, at most


class Settings(NamedTuple):
    replay: float = 1.0
    rate: float = 1e-3
    epochs: Annotated[int, "above 0"] = 40


class Fixed(NamedTuple):
    """What a task's steps do not change."""

    texts: np.ndarray  # [slots, J] the old classes' final vectors, and the new ones' prompts
    memories: np.ndarray  # [slots, k, J]
    own: np.ndarray  # [slots] whether the class trains
    in_use: np.ndarray  # [slots]
    scale: float
    replay: float


class LADA(FrozenRival):
    """Each class has a tuned text vector and a few memories. Old ones replay Gaussian mixtures.

    As classes arrive, each one's memories and components are merged to fit the budget.
    """

    settings = Settings()

    def fit(
        self, seen: vectors.Labelled, old: ClassVectors, seeds: Seeds
    ) -> tuple[ClassVectors, Snapshot]:
        (count, width), rng, known = seen.prompts.shape, seeds.rng("lada"), len(old.classes)
        memory_count, components = self._rows_for_each(count, width)
        memories = np.zeros((count, memory_count, width), np.float32)
        means, shares = (
            np.zeros((count, components, width), "f"),
            np.zeros((count, components), "f"),
        )
        deviations = np.zeros(count, np.float32)
        for label in range(count):
            if seen.own[label]:
                own = points = seen.of_class(label)
                weights, variance = np.ones(len(points)), 0.0
            else:
                own, kept = old.memories[label], self.kept.arrays
                points, weights = kept["means"][label].astype("f"), kept["shares"][label]
                variance = kept["deviations"][label] ** 2
            memories[label] = (
                own if len(own) == memory_count else vectors.centres(own, memory_count, rng)
            )
            means[label], shares[label], added = mixture(points, weights, components, rng)
            deviations[label] = np.sqrt(variance + added)

        texts = np.vstack([old.vectors, seen.prompts[known:]]).astype(np.float32)
        rows = map(vectors.in_slots, (texts, memories, seen.own, np.ones(count, bool)))
        fixed = Fixed(*rows, old.scale, self.settings.replay)  # type: ignore[call-arg, arg-type]
        weights_of = (shares * ~seen.own[:, None]).ravel().astype(float)
        size = self.config.train.batch_size

        def batch(rows: np.ndarray, mask: np.ndarray) -> tuple:
            chances = weights_of / weights_of.sum() if weights_of.any() else None
            drawn = rng.choice(len(weights_of), size, p=chances)
            noise = deviations[drawn // components, None] * rng.standard_normal((size, width), "f")
            replayed = means.reshape(-1, width)[drawn] + noise, drawn // components
            return (seen.embeddings[rows], seen.labels[rows], mask), (
                *replayed,
                weights_of[drawn] > 0,
            )

        plan = len(seen.labels), size, self.settings.epochs
        start = {"memories": fixed.memories, "text": Mlp(width, _ADAPTER_WIDTH, width, rng, True)}
        batches = (batch(*some) for some in vectors.batches_of(*plan, rng))
        rates = vectors.cosine_rates(self.settings.rate, vectors.step_count(*plan))
        tuned, moved = _in_use(vectors.fitted(loss, start, fixed, batches, rates), fixed)
        new = ClassVectors.of(seen.names, np.asarray(tuned[:count]), old.scale)
        new = replace(new, memories=np.asarray(moved[:count], "e"), memory_weight=_MEMORIES)
        kept = {"means": means.astype("e"), "shares": shares, "deviations": deviations}
        return new, Snapshot(kept, {})

    def stored_vectors(self) -> list[StoredVectors]:
        means = self.kept.arrays["means"][self.kept.arrays["shares"] > 0]
        return [StoredVectors(None, "mixtures' means", means, "embeddings")]

    def _rows_for_each(self, classes: int, width: int) -> tuple[int, int]:
        """How many memories and components each class can have."""
        row, numbers = 2 * width + 4, 4  # a vector with its share or bias; and a deviation
        self.require_room(classes * (3 * row + numbers), "its classes")
        spare = (self.budget_bytes // classes - numbers) // row - 1
        components = min(max(spare * _COMPONENTS // (_MEMORIES + _COMPONENTS), 1), _COMPONENTS)
        return min(spare - components, _MEMORIES), components


def mixture(
    points: np.ndarray, weights: np.ndarray, count: int, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray, float]:
    """The means [count, J], shares [count] and one variance, for `points` [N, J] with `weights`."""
    nearest = vectors.nearest_of(points, vectors.centres(points, count, rng))
    members = np.eye(count)[nearest].T * weights
    means = members @ points / members.sum(axis=1, keepdims=True).clip(1e-12)
    variance = np.average(np.square(points - means[nearest]).mean(axis=1), weights=weights)
    return means, members.sum(axis=1) / weights.sum(), variance


def loss(weights: dict[str, Any], fixed: Fixed, batch: tuple) -> jax.Array:
    """Cross-entropy over all classes, on the real images and on the replayed ones."""
    texts, memories = _in_use(weights, fixed)

    def on(embeddings: jax.Array, labels: jax.Array, mask: jax.Array) -> jax.Array:
        kernels = jnp.exp(jnp.einsum("nj,ckj->nck", embeddings, memories) - 1)
        logits = fixed.scale * embeddings @ texts.T + _MEMORIES * kernels.mean(axis=2)
        return vectors.label_loss(logits, labels, mask, fixed.in_use)

    return on(*batch[0]) + fixed.replay * on(*batch[1])


def _in_use(weights: dict[str, Any], fixed: Fixed) -> tuple[jax.Array, jax.Array]:
    """Each class's text vector and memories. Only the task's own classes take the `weights`."""
    tuned = vectors.unit(fixed.texts + weights["text"](fixed.texts))
    texts = jnp.where(fixed.own[:, None], tuned, fixed.texts)
    return texts, jnp.where(fixed.own[:, None, None], weights["memories"], fixed.memories)
