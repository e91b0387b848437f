"""Ranks classes for images, with a model's classifier or else by its heads and the prompts."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy import special

from comem_jax.backbones import image_embeddings, text_embeddings
from comem_jax.features import Encoder, Feature, FeatureSet
from comem_jax.model.classifiers.base import Views
from comem_jax.model.predictor import Predictor


class Ranking(NamedTuple):
    """What a model makes of some images."""

    names: list[str]
    probabilities: np.ndarray  # [N, C] which sum to 1 over `names`
    unfamiliar: np.ndarray | None  # [N] None if the model has no classifier, and so cannot tell

    def best(self, count: int) -> np.ndarray:
        """[N, count] each image's likeliest classes. Equals keep the order of `names`."""
        return np.argsort(-self.probabilities, axis=1, kind="stable")[:, :count]

    def as_records(self, top: int) -> list[dict[str, Any]]:
        """What `Learner.classify` gives."""
        records = []
        for row, best in enumerate(self.best(top)):
            ranked = [
                {"label": self.names[c], "probability": float(self.probabilities[row, c])}
                for c in best
            ]
            unfamiliar = None if self.unfamiliar is None else bool(self.unfamiliar[row])
            records.append({**ranked[0], "unfamiliar": unfamiliar, "top": ranked})
        return records


def rank_classes(
    predictor: Predictor, features: FeatureSet, candidates: Mapping[str, str]
) -> Ranking:
    """Ranks `candidates`, which are prompts by name. A learned class keeps its own prompt."""
    classes, backbone = predictor.model.classes, predictor.encoder.backbone
    prompts = {**candidates, **classes.prompts}
    trained, unfamiliar = None, None
    if classes.are_in_the_heads:
        heads = predictor.model.heads
        texts = text_embeddings(heads, predictor.encoder.prompts(list(prompts.values())))
        embeddings = image_embeddings(heads, features.read(Feature.IMAGE))
        logits = (classes.scale or backbone.logit_scale) * (embeddings @ texts.T)
        trained = embeddings, logits
    if classes.classifier:
        views = views_of(features, list(prompts.values()), predictor.encoder)
        logits, unfamiliar = classes.classifier.predict(
            views._replace(trained=trained), list(prompts), backbone.logit_scale
        )
    probabilities = special.softmax(logits[:, : len(candidates)].astype(float), axis=1)
    return Ranking(list(candidates), probabilities, unfamiliar)


def views_of(features: FeatureSet, prompts: Sequence[str], pretrained: Encoder) -> Views:
    """The images as a classifier takes them. They come from pretrained weights alone."""
    heads = pretrained.backbone.model.heads
    embeddings = image_embeddings(heads, features.read(Feature.IMAGE))
    texts = text_embeddings(heads, pretrained.prompts(prompts))
    has_middle = Feature.MIDDLE in features.columns  # tuned trunks give none
    middle = features.read(Feature.MIDDLE) if has_middle else np.zeros((len(embeddings), 0, 0))
    return Views(embeddings, middle, embeddings @ texts.T)
