"""What the rivals share."""

from typing import Any

import jax
from ml_collections import ConfigDict

from comem_jax.common.randomness import Seeds
from comem_jax.data.examples import Task
from comem_jax.methods.base import Method, RealBatch, Statistics
from comem_jax.tasks import Model, Predictor


class Rival(Method):
    """A method with its settings under `rivals`, one of which weighs each of its terms."""

    term_names: tuple[str, ...] = ()
    acts_on_first_task = False

    @property
    def settings(self) -> ConfigDict:
        return self.config.rivals[self.config.method]

    def start_task(self, task: Task, teacher: Predictor, seeds: Seeds) -> Statistics:
        self.is_first = not seeds.position
        self.prepare(task, teacher)
        return {}

    def prepare(self, task: Task, teacher: Predictor) -> None:
        """Whatever else has to be done before a task's first step."""

    def weights(self, epoch: int) -> dict[str, float]:
        is_active = self.acts_on_first_task or not self.is_first
        return {name: self.settings[name] * is_active for name in self.term_names}


def embedded(model: Model, pairs: RealBatch | Any) -> tuple[jax.Array, jax.Array]:
    """Unit vectors [N, J] for the images and for the texts."""
    return model.heads.embed_images(pairs.images), model.heads.embed_texts(pairs.texts)


def cosines(model: Model, pairs: RealBatch | Any) -> jax.Array:
    """[N, N], with a row for each image."""
    images, texts = embedded(model, pairs)
    return images @ texts.T


def blend(start: Any, end: Any, share: Any) -> Any:
    """The weights that lie that `share` of the way from `start` to `end`."""
    return jax.tree.map(lambda old, new: old + share * (new - old), start, end)
