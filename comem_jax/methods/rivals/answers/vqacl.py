"""VQACL's own method (Zhang et al., 2023). It keeps raw images and questions."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from comem_jax.common.randomness import Seeds
from comem_jax.data.examples import Task
from comem_jax.devices import hosts
from comem_jax.methods.base import Statistics
from comem_jax.methods.rivals.er import ER
from comem_jax.methods.rivals.shared.vectors import centres, unit
from comem_jax.model import Model, Predictor
from comem_jax.model.mlp import zero_weights

_SLOTS = 16  # for prototypes of questions, and as many for those of images
_CATEGORIES = 4  # that a task's images are clustered into
_OLD_QUESTIONS, _OLD_IMAGES = 0.5, 0.3  # the old value's weight in each running mean
_NOT_FREE = 1e-6  # the first task's mean is the head's centre, and 0 would read as a free slot


class Settings(NamedTuple):
    replay: float = 1.0


class Prototypes(nnx.Module):
    """Adds to each embedding a learned share of its nearest prototype.

    Attributes:
        centres: [2, slots, J] of the images and of the questions; 0 in a slot that is free.
    """

    def __init__(self, prototypes: np.ndarray, gains: nnx.Param) -> None:
        self.centres, self.scale = nnx.Param(prototypes), gains

    def __call__(self, images: jax.Array, texts: jax.Array) -> tuple[jax.Array, ...]:
        found, fixed = [], jax.lax.stop_gradient(self.centres[...])
        for own, prototypes, gain in zip((images, texts), fixed, self.scale[...], strict=True):
            cosines = jnp.where(prototypes.any(axis=1), own @ unit(prototypes).T, -jnp.inf)
            found.append(own + gain * (jax.nn.one_hot(cosines.argmax(1), _SLOTS) @ prototypes))
        return tuple(found)


class VQACL(ER):
    """Replays stored examples, and keeps a prototype of each sort of question and of image."""

    settings = Settings()
    kinds = ("vqa",)
    _met: tuple[np.ndarray, np.ndarray] | None = None  # the task's own, while it is learned

    @property
    def reserved_bytes(self) -> int:  # type: ignore[override]
        return 2 * _SLOTS * self.shape.embedding_width * 4

    def check(self) -> None:
        self.require_room(self.reserved_bytes, "its prototypes")

    def start_task(
        self, task: Task, student: Predictor, teacher: Predictor, seeds: Seeds
    ) -> Statistics:
        images, texts = hosts.from_lead(student.embeddings)(student.encode(task.train))
        self._met = centres(images, _CATEGORIES, seeds.rng("categories")), texts.mean(0)[None]
        return super().start_task(task, student, teacher, seeds)

    def grow(self, model: Model, stages: int, rng: np.random.Generator) -> Model:
        head, width = model.task_heads["vqa"], self.shape.embedding_width
        fresh = Prototypes(np.zeros((2, _SLOTS, width), np.float32), zero_weights(2, width))
        old = getattr(head, "adapter", fresh)
        prototypes = np.array(old.centres[...])
        for side, weight in enumerate((_OLD_IMAGES, _OLD_QUESTIONS) if self._met else ()):
            for new in self._met[side] - np.asarray(head.centres[side]):  # type: ignore[index]
                prototypes[side] = absorbed(prototypes[side], new + _NOT_FREE, weight)
        adapted = head.with_adapter(Prototypes(prototypes, nnx.Param(old.scale[...])))
        return model._replace(task_heads={"vqa": adapted})

    def end_task(self, task: Task, student: Predictor, seeds: Seeds) -> Statistics:
        self._met = None
        return super().end_task(task, student, seeds)


def absorbed(prototypes: np.ndarray, new: np.ndarray, old_weight: float) -> np.ndarray:
    """`prototypes` [slots, J] with `new` in a free slot, or else in the nearest one's mean."""
    prototypes, free = prototypes.copy(), np.flatnonzero(~prototypes.any(axis=1))
    slot = free[0] if len(free) else (unit(prototypes) @ new).argmax()
    prototypes[slot] = new if len(free) else old_weight * prototypes[slot] + (1 - old_weight) * new
    return prototypes
