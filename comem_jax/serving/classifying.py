"""Classifies a user's images, among the learned classes or among the labels that they give."""

from collections.abc import Iterable, Sequence
from typing import Any

from comem_jax.common.errors import UserError
from comem_jax.data.examples import Example, ImageSource
from comem_jax.data.labels import TEMPLATE, prompt, readable
from comem_jax.features import Feature, FeatureSet
from comem_jax.model import Predictor
from comem_jax.model.classifying import rank_classes


def classify(
    predictor: Predictor,
    images: Sequence[ImageSource],
    labels: Iterable[str] | None,
    template: str,
    top: int,
) -> list[dict[str, Any]]:
    """See `Learner.classify`. `template` makes the prompts of labels that were never learned."""
    classes = predictor.model.classes
    if top < 1:
        raise UserError(f"top={top} must be at least 1.")
    if labels is None and not classes.prompts:
        raise UserError(
            "This model has learned no classes. Name the ones to choose among, with --labels or "
            "labels=, or learn a folder of them with `comem learn`."
        )
    spellings = by_class(classes.prompts if labels is None else labels, list(classes.prompts))
    if not images:
        return []
    needs, examples = (
        [] if classes.are_in_the_heads else [Feature.MIDDLE],
        [Example(i, ()) for i in images],
    )
    features = FeatureSet.encode(examples, predictor.encoder, needs, is_query=True)
    candidates = {name: prompt(template or TEMPLATE, name) for name in spellings}
    ranking = rank_classes(predictor, features, candidates)
    return ranking._replace(names=list(spellings.values())).as_records(top)


def by_class(labels: Iterable[str], learned: Sequence[str]) -> dict[str, str]:
    """The labels as they are spelled, by the class that each one means."""
    given = [] if isinstance(labels, str) else list(labels)
    if not given or not all(isinstance(label, str) and label.strip() for label in given):
        raise UserError('labels must be a list of names, such as ["cat", "dog"], with none blank.')
    known = {name.casefold(): name for name in learned} | {name: name for name in learned}
    found: dict[str, str] = {}
    for label in given:
        name = (
            known.get(label) or known.get(readable(label)) or known.get(readable(label).casefold())
        )
        found.setdefault(name or readable(label), label)
    return found
