"""Refits a checkpoint's logit scale and bias, which no longer suit a model once it is tuned."""

from collections.abc import Sequence

import numpy as np
from scipy import optimize

from comem_jax.backbones import Heads, image_embeddings, text_embeddings
from comem_jax.features import Feature, FeatureSet

MATCH_PRIOR = 0.01  # probabilities are those of a pair that matches one time in a hundred
_EDGES = np.linspace(-1, 1, 401)
_MAX_IMAGES = 1000


def cosine_histograms(heads: Heads, features: FeatureSet) -> np.ndarray:
    """Counts [2, bins] of the cosines of mismatched and of matched pairs.

    They name no example, and are all that a fit needs, so it can be made when the data is gone.
    """
    images = image_embeddings(heads, features.read(Feature.IMAGE, slice(_MAX_IMAGES)))
    used = features.pair_images < _MAX_IMAGES
    texts, columns = np.unique(features.pair_texts[used], return_inverse=True)
    cosines = np.clip(images @ text_embeddings(heads, features.read(Feature.TEXT, texts)).T, -1, 1)
    matched = np.zeros(cosines.shape, dtype=bool)
    matched[features.pair_images[used], columns] = True
    return np.stack([np.histogram(cosines[kind], _EDGES)[0] for kind in (~matched, matched)])


def fit_scale_and_bias(histograms: Sequence[np.ndarray]) -> tuple[float, float] | None:
    """The logistic fit of match against cosine, each task weighing the same; None without data.

    The scale also serves a softmax over candidates, where the bias cancels.
    """
    shares = [h / h.sum(axis=1, keepdims=True) for h in histograms if h.sum(axis=1).all()]
    if not shares:
        return None
    wrong, right = np.mean(shares, axis=0) * [[1 - MATCH_PRIOR], [MATCH_PRIOR]]
    cosines = (_EDGES[1:] + _EDGES[:-1]) / 2
    centre = (right / right.sum()) @ cosines

    def log_loss(fit: np.ndarray) -> float:
        logits = np.exp(fit[0]) * (cosines - centre) + fit[1]
        return (right @ np.logaddexp(0, -logits) + wrong @ np.logaddexp(0, logits)) / MATCH_PRIOR

    # The bounds matter only when the two kinds of pair separate perfectly, or not at all.
    bounds = [(0, np.log(1000)), (None, None)]
    log_scale, offset = optimize.minimize(log_loss, [np.log(20), 0], bounds=bounds).x
    return float(np.exp(log_scale)), float(offset - np.exp(log_scale) * centre)
