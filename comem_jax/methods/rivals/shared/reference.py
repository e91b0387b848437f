"""For the rivals that learn from outside data, which counts against no budget."""

from pathlib import Path

import numpy as np
from ml_collections import ConfigDict

from comem_jax.common.errors import UserError
from comem_jax.common.randomness import Seeds
from comem_jax.data.examples import Example
from comem_jax.data.scenes import captioned as scenes
from comem_jax.data.screening import admitted
from comem_jax.data.task_reader import read_task
from comem_jax.methods.rivals.shared.base import Rival
from comem_jax.methods.rivals.shared.side_set import SideSet
from comem_jax.model import Predictor


class ReferenceRival(Rival):
    """A rival that also looks at the examples of `rivals.reference`."""

    uses_reference = True

    def check(self) -> None:
        reference_examples(self.config)

    def prepare(self, student: Predictor) -> None:
        self.reference = SideSet(reference_examples(self.config), "retrieval", student)

    def unpaired(self, seeds: Seeds, step: int) -> tuple[np.ndarray, np.ndarray]:
        """The pairs to take a batch's images from, and others to take its texts from."""
        size, rng = self.config.train.batch_size, seeds.rng("reference", step)
        return self.reference.choose(size, rng), self.reference.choose(size, rng)


def reference_examples(config: ConfigDict) -> list[Example]:
    """Outside images and texts, with no labels. The built-in ones are in no built-in task."""
    path, count = config.rivals.reference, config.rivals.reference_images
    if not path:
        each = -(-count // len(scenes.DOMAINS))
        images = [image for domain in scenes.DOMAINS for image in scenes.spare_images(domain, each)]
        return [Example(image, image.scene.captions) for image in images[:count]]
    try:
        task = read_task(Path(path), whole=True)
        examples = admitted(task, config.data.max_skipped_share).train or task.test
    except UserError as error:
        raise UserError(f"Cannot use rivals.reference. {error}") from error
    chosen = np.linspace(0, len(examples), min(count, len(examples)), endpoint=False, dtype=int)
    return [Example(examples[index].image, examples[index].texts) for index in chosen]
