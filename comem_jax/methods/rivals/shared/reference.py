"""For the rivals that learn from outside data, which counts against no budget."""

from pathlib import Path

import numpy as np
from ml_collections import ConfigDict

from comem_jax.common.errors import UserError
from comem_jax.data.examples import Example, Task
from comem_jax.data.scenes import captioned as scenes
from comem_jax.data.screening import admitted
from comem_jax.data.task_reader import read_task
from comem_jax.methods.rivals.shared.base import Rival
from comem_jax.methods.rivals.shared.rehearsal import Rehearsal
from comem_jax.tasks import Predictor


class ReferenceRival(Rival):
    def check(self) -> None:
        reference_examples(self.config)

    def prepare(self, task: Task, teacher: Predictor) -> None:
        self.reference = Rehearsal(reference_examples(self.config), teacher, self.encoder)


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
    return [
        Example(image, tuple(map(str, texts))) for image, texts in (examples[i] for i in chosen)
    ]
