"""What the rivals that keep vectors for each class have in common."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple, Self

import jax
import numpy as np
import optax

from comem_jax.backbones import text_embeddings
from comem_jax.common.records import RULED_OUT, Array
from comem_jax.data.examples import Task
from comem_jax.devices.compiling import Jitted
from comem_jax.losses import cross_entropy
from comem_jax.model import Predictor
from comem_jax.model.classes import Classes, ClassPrompts
from comem_jax.model.classifiers.domains import positions

_ADAM = optax.scale_by_adam()


class Labelled(NamedTuple):
    """A task's images as a model embeds them, among all the classes so far."""

    embeddings: np.ndarray  # [N, J]
    labels: np.ndarray  # [N] positions in `names`
    names: list[str]
    prompts: np.ndarray  # [C, J]

    @classmethod
    def of(cls, task: Task, model: Predictor, classes: Classes) -> Self:
        features, names = model.encode(task.train), list(classes.prompts)
        labels = positions([target.name for target in features.targets], names)
        texts = model.encoder.prompts(list(classes.prompts.values()))
        embeddings = model.embeddings(features)[0]
        return cls(embeddings, labels, names, text_embeddings(model.model.heads, texts))

    @property
    def own(self) -> np.ndarray:
        """[C] whether the task has images of each class."""
        return np.isin(np.arange(len(self.names)), self.labels)

    def of_class(self, label: int) -> np.ndarray:
        return self.embeddings[self.labels == label]


def unit(x: Any) -> Any:
    return x / ((x * x).sum(axis=-1, keepdims=True) + 1e-12) ** 0.5


def in_slots(rows: np.ndarray) -> np.ndarray:
    """A row for each class, padded as `ClassPrompts` is, so that a new one seldom recompiles."""
    spare = len(ClassPrompts.of(np.zeros((len(rows), 0)), 0, 1).in_use) - len(rows)
    return np.pad(rows, [(0, spare)] + [(0, 0)] * (rows.ndim - 1))


def label_loss(logits: jax.Array, labels: Array, mask: Array, in_use: Array) -> jax.Array:
    """Cross-entropy for one label [N] a row, among the classes `in_use` [C]."""
    credits = np.ones((len(labels), 1), np.float32)
    return cross_entropy(jax.numpy.where(in_use, logits, RULED_OUT), labels[:, None], credits, mask)


def centres(points: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """[count, J] by k-means. If there are too few `points` [N, J], they are repeated."""
    found = points[np.resize(rng.permutation(len(points)), count)].astype(np.float32)
    for _ in range(10):
        nearest = nearest_of(points, found)
        for centre in np.unique(nearest):
            found[centre] = points[nearest == centre].mean(axis=0, dtype=np.float32)
    return found


def nearest_of(points: np.ndarray, centres: np.ndarray) -> np.ndarray:
    return (np.square(centres).sum(axis=1) - 2 * points @ centres.T).argmin(axis=1)


def batches_of(
    count: int, size: int, epochs: int, rng: np.random.Generator
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yields each batch's rows [size], and which of them are no padding."""
    for _ in range(epochs):
        for rows in np.array_split(rng.permutation(count), -(-count // size)):
            yield np.resize(rows, size), np.arange(size) < len(rows)


def step_count(count: int, size: int, epochs: int) -> int:
    return epochs * -(-count // size)


def fitted(
    loss: Callable[..., jax.Array],
    weights: Any,
    constants: Any,
    batches: Iterable[Any],
    rates: Sequence[float] | np.ndarray,
) -> Any:
    """The `weights` once Adam has lowered `loss(weights, constants, batch)` on each batch."""
    moments, constants = _ADAM.init(weights), jax.device_put(constants)
    for batch, rate in zip(batches, rates, strict=True):
        weights, moments = _stepped(loss, weights, moments, constants, batch, np.float32(rate))
    return jax.device_get(weights)


def cosine_rates(peak: float, steps: int) -> np.ndarray:
    return peak * (1 + np.cos(np.pi * np.arange(steps) / max(steps, 1))) / 2


@partial(Jitted, static_argnums=0)
def _stepped(
    loss: Callable, weights: Any, moments: Any, constants: Any, batch: Any, rate: Array
) -> tuple[Any, Any]:
    updates, moments = _ADAM.update(jax.grad(loss)(weights, constants, batch), moments)
    return optax.apply_updates(weights, optax.tree.scale(-rate, updates)), moments
