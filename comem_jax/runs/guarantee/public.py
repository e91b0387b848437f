"""What is known of a task without looking at its training images."""

import hashlib
import json
from pathlib import Path

from ml_collections import ConfigDict

from comem_jax.common.errors import UserError
from comem_jax.data.examples import CLASSIFICATION, Task
from comem_jax.data.labels import TEMPLATE, class_sizes, listing, prompt, read_labels
from comem_jax.data.spooled import fingerprint


def public_prompts(task: Task, config: ConfigDict) -> dict[str, str]:
    """The prompts of the classes that the user has named, by name and in the names' order.

    A name that only a training image has would give that image away, so it is refused.
    """
    if task.kind != CLASSIFICATION:
        raise UserError(
            f"{task.name!r} is a {task.kind} task, and privacy.epsilon covers only classification. "
            "There one noised release is the whole model, while other kinds train weights on their "
            "data. Learn it in another run, such as one with the :private preset."
        )
    file, template = config.privacy.classes, task.origin.template or TEMPLATE
    names = {*task.origin.classes, *class_sizes(task.val), *class_sizes(task.test)}
    names.update(read_labels(Path(file), config.data.encoding) if file else ())
    if unnamed := sorted(class_sizes(task.train).keys() - names):
        raise UserError(
            f"Under privacy.epsilon the names of the classes must be public, and only the training "
            f"rows of {task.name!r} have {listing(unnamed)}. List the task's classes in a file, "
            "one a line, and give it as privacy.classes."
        )
    return {name: prompt(template, name) for name in sorted(names)}


def public_identity(task: Task, config: ConfigDict) -> str:
    """A hash that stands in for that of the training data, to know a task when it comes again."""
    held_out = fingerprint(task.val), fingerprint(task.test)
    described = json.dumps([task.name, public_prompts(task, config), held_out])
    return hashlib.sha256(described.encode()).hexdigest()[:24]
