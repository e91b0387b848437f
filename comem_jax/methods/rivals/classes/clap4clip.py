"""Continual LeArning with Probabilistic finetuning for CLIP (Jha et al., 2024)."""

from itertools import chain
from typing import Annotated, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from comem_jax.common.randomness import Seeds
from comem_jax.common.records import Array, StoredVectors
from comem_jax.common.snapshots import Snapshot
from comem_jax.losses import masked_mean
from comem_jax.losses.masking import masked_softmax
from comem_jax.methods.rivals.shared import vectors
from comem_jax.methods.rivals.shared.solving import FrozenRival
from comem_jax.model.classifiers.class_vectors import ClassVectors
from comem_jax.model.mlp import random_weights, zero_weights

_SAMPLES, _ATTENTION_WIDTH = 4, 32
_FIRST_DEVIATION = -3.0  # before the softplus
_BALANCED_RATE = 0.1  # times the rate, in a task's last epoch


class Settings(NamedTuple):
    language: float = 1.0
    prior: float = 0.001
    rate: float = 1e-3
    epochs: Annotated[int, "above 0"] = 40


class Fixed(NamedTuple):
    """What a task's steps do not change."""

    features: np.ndarray  # [slots, J] the old classes' final vectors, and the new ones' prompts
    prompts: np.ndarray  # [slots, J]
    in_use: np.ndarray  # [slots]
    scale: float
    language: float
    prior: float


class Batch(NamedTuple):
    embeddings: np.ndarray  # [N, J]
    labels: np.ndarray  # [N]
    mask: np.ndarray  # [N]
    trains: np.ndarray  # [slots] the classes whose Gaussians may move
    noise: np.ndarray  # [S, slots, J] each about 1 long


class Adapter(nnx.Module):
    """Lets the classes attend to some images, and gives a Gaussian over each class's feature."""

    def __init__(self, slots: int, width: int, rng: np.random.Generator) -> None:
        self.query, self.key, self.value = (
            random_weights(rng, width, _ATTENTION_WIDTH) for _ in "qkv"
        )
        self.output = zero_weights(_ATTENTION_WIDTH, width)
        self.shift, self.deviation = zero_weights(slots, width), zero_weights(slots, 1)

    def __call__(
        self, features: Array, images: Array, mask: Array, trains: Array
    ) -> tuple[jax.Array, jax.Array]:
        """Each class's mean [slots, J], and the length [slots, 1] of a draw's distance from it."""
        logits = (features @ self.query[...]) @ (images @ self.key[...]).T * features.shape[1]
        attention = masked_softmax(logits * _ATTENTION_WIDTH**-0.5, mask)
        seen = attention @ (images @ self.value[...]) @ self.output[...]
        shift, deviation = (
            jnp.where(trains[:, None], own[...], jax.lax.stop_gradient(own[...]))
            for own in (self.shift, self.deviation)
        )
        return features + seen + shift, 0.001 + 0.999 * jax.nn.softplus(
            deviation + _FIRST_DEVIATION
        )


class CLAP4CLIP(FrozenRival):
    """Trains the adapter on the task and on exemplars, and ends with a class-balanced epoch."""

    settings = Settings()

    def fit(
        self, seen: vectors.Labelled, old: ClassVectors, seeds: Seeds
    ) -> tuple[ClassVectors, Snapshot]:
        (count, width), rng, settings = seen.prompts.shape, seeds.rng("clap"), self.settings
        row = 2 * width + 4
        self.require_room(2 * count * row, "a vector and an exemplar of each class")
        kept = self.kept.arrays or {"exemplars": seen.embeddings[:0], "labels": seen.labels[:0]}
        images = np.vstack([kept["exemplars"], seen.embeddings]).astype(np.float32)
        labels = np.concatenate([kept["labels"], seen.labels]).astype(np.int32)
        order = _class_by_class(labels, rng)
        exemplars, balanced = (
            order[: self.budget_bytes // row - count],
            order[: _even(labels, count)],
        )

        features = np.vstack([old.vectors, seen.prompts[len(old.classes) :]]).astype(np.float32)
        slotted = map(vectors.in_slots, (features, seen.prompts, np.ones(count, bool)))
        fixed = Fixed(*slotted, old.scale, settings.language, settings.prior)  # type: ignore[call-arg, arg-type]
        size, shape = self.config.train.batch_size, (_SAMPLES, *fixed.features.shape)

        def batch(rows: np.ndarray, mask: np.ndarray, trains: np.ndarray) -> Batch:
            noise = rng.standard_normal(shape, np.float32) * np.float32(width**-0.5)
            return Batch(images[rows], labels[rows], mask, trains, noise)

        plan, last = (len(labels), size, settings.epochs), (len(balanced), size, 1)
        batches = chain(
            (batch(*some, vectors.in_slots(seen.own)) for some in vectors.batches_of(*plan, rng)),
            (batch(balanced[r], mask, fixed.in_use) for r, mask in vectors.batches_of(*last, rng)),
        )
        rates = [*vectors.cosine_rates(settings.rate, vectors.step_count(*plan))]
        rates += [_BALANCED_RATE * settings.rate] * vectors.step_count(*last)
        adapter = vectors.fitted(loss, Adapter(shape[1], width, rng), fixed, batches, rates)

        # The exemplars stand in for a batch of test images, so that no answer depends on another.
        means, _ = adapter(fixed.features, images[exemplars], exemplars >= 0, fixed.in_use)
        new = ClassVectors.of(seen.names, vectors.unit(np.asarray(means)[:count]), old.scale)
        stored = {"exemplars": images[exemplars].astype(np.float16), "labels": labels[exemplars]}
        return new, Snapshot(stored, {})

    def stored_vectors(self) -> list[StoredVectors]:
        return [StoredVectors(None, "exemplars", self.kept.arrays["exemplars"], "embeddings")]


def loss(adapter: Adapter, fixed: Fixed, batch: Batch) -> jax.Array:
    """Cross-entropy under drawn class features, which must also pick out their own prompts."""
    means, deviations = adapter(fixed.features, batch.embeddings, batch.mask, batch.trains)

    def under(noise: Array) -> jax.Array:
        drawn, classes = vectors.unit(means + deviations * noise), np.arange(len(means))
        logits, spoken = (
            fixed.scale * x for x in (batch.embeddings @ drawn.T, drawn @ fixed.prompts.T)
        )
        language = vectors.label_loss(spoken, classes, batch.trains, fixed.in_use)
        return (
            vectors.label_loss(logits, batch.labels, batch.mask, fixed.in_use)
            + fixed.language * language
        )

    # The divergence from a standard normal, for each value of a feature that is scaled to size 1.
    squares = jnp.square(means).sum(axis=1) + jnp.square(deviations[:, 0])
    divergence = masked_mean((squares - 1) / 2 - jnp.log(deviations[:, 0]), batch.trains)
    return jax.vmap(under)(batch.noise).mean() + fixed.prior * divergence


def _class_by_class(labels: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """All rows, with the classes taking turns, so that any prefix is balanced."""
    turns = np.zeros(len(labels))
    for label in np.unique(labels):
        turns[labels == label] = rng.permutation((labels == label).sum())
    return np.argsort(turns, kind="stable")


def _even(labels: np.ndarray, classes: int) -> int:
    """How many rows there are if each class has as many as the median one."""
    return classes * max(int(np.median(np.bincount(labels, minlength=classes))), 1)
