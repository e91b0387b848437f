"""Makes the student and the teacher that a stage starts with, from the model before it."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from comem_jax.common.randomness import Seeds
from comem_jax.features import FeatureSet
from comem_jax.methods.base import Method
from comem_jax.model import Model, Predictor
from comem_jax.model.classes import ClassPrompts
from comem_jax.tasks import KINDS, Kind


def teacher_of(student: Predictor, method: Method, position: int) -> Predictor:
    """The teacher that `teacher.kind` asks for. The pretrained one borrows the task heads."""
    if method.config.teacher.kind != "initial" or not position:
        return student
    heads, encoder = method.pretrained.model.heads, method.pretrained.encoder
    trunks = encoder.tunable.initial if encoder.tunable else None
    return Predictor.of(student.model._replace(heads=heads, trunks=trunks), encoder, remember=True)


def grown_labels(
    model: Model, method: Method, splits: Sequence[tuple[Kind, FeatureSet]]
) -> dict[str, tuple[str, ...]]:
    """The model's labels, with those that the training splits add."""
    labels = dict(model.labels)
    for kind, split in splits:
        if kind.has_head:
            labels[kind.name] = kind.labels(labels.get(kind.name, ()), split.targets, method.config)
    return labels


def grown(
    student: Predictor,
    teacher: Model,
    labels: Mapping[str, tuple[str, ...]],
    first_split: Callable[[str], FeatureSet],
    method: Method,
    seeds: Seeds,
) -> tuple[Model, Model]:
    """The student with an output for each label, and the teacher with only room for the new ones.

    Args:
        first_split: a kind's first training split, to centre its new head on.
    """
    new, old = dict[str, Any](), dict[str, Any]()
    for name, names in labels.items():
        kind, head = KINDS[name], student.model.task_heads.get(name)
        if head is None:
            centres = kind.centres(student, first_split(name))
            centres = _rounded(centres) if method.config.memory.noise else centres
            head = kind.new_head(method.config, centres, Seeds(seeds.seed, 0).rng(f"{name} head"))
        for heads, rng in ((new, seeds.rng(f"{name} outputs")), (old, None)):
            roomy = kind.with_labels(head, len(names), rng)
            heads[name] = kind.with_names(roomy, names, method.pretrained.encoder)

    def by_method(model: Model) -> Model:
        return method.grow(model, seeds.position + 1, seeds.rng("growth"))

    return (
        by_method(student.model._replace(task_heads=new, labels=labels)),
        by_method(teacher._replace(task_heads=old)),
    )


def class_prompts(
    student: Predictor, teacher: Predictor, known: int, scale: float
) -> tuple[ClassPrompts | None, ...]:
    """The prompts of both, if the heads tell classes apart. The teacher has the first `known`."""
    classes = student.model.classes
    if not classes.are_in_the_heads or not (texts := list(classes.prompts.values())):
        return None, None
    return tuple(
        ClassPrompts.of(model.encoder.prompts(texts), count, scale)
        for model, count in ((student, len(texts)), (teacher, known))
    )


def _rounded(centres: np.ndarray) -> np.ndarray:
    """Coarse values. An exact mean of fewer images than it is wide could be solved for them."""
    step = np.sqrt(np.square(centres).mean(axis=-1, keepdims=True)) / 2 + 1e-12
    return np.round(centres / step) * step
