"""Image-text retrieval: its loss and its scores."""

from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from comem_jax.common.display import REPEATED
from comem_jax.features import FeatureSet, PairBatch
from comem_jax.losses import info_nce
from comem_jax.model import Model, Predictor
from comem_jax.model.hubs import Hubs
from comem_jax.tasks.base import Kind, Scores, by_image

_MANY_REPEATS = 0.1  # the share of captions that several images have
_CUTOFFS = (1, 5, 10)
_QUERY_CHUNK = 256
_TIE = 1e-6  # equal embeddings can differ by rounding after a matrix product


class Retrieval(Kind):
    """Ranks texts for an image, and images for a text, by the cosine of their embeddings."""

    name, metric = "retrieval", "mR"

    def loss(self, model: Model, batch: PairBatch, scale: float) -> jax.Array:
        """InfoNCE on real pairs: both the task loss of Eq. 12 and the real half of Eq. 13."""
        images, texts = model.embed(batch)
        return info_nce(images, texts, batch.mask, batch.text_ids[:, None] == batch.text_ids, scale)

    def assess(self, predictor: Predictor, features: FeatureSet) -> tuple[Scores, np.ndarray]:
        images, texts = predictor.embeddings(features)
        words = [text.lower() for text in features.texts]  # as the tokenizer reads them
        owners, texts = features.pair_images, texts[features.pair_texts]
        return retrieval_scores(images, texts, owners, words, predictor.hubs)


def retrieval_scores(
    images: np.ndarray,
    texts: np.ndarray,
    owners: np.ndarray,
    words: Any = None,
    hubs: Hubs | None = None,
) -> tuple[Scores, np.ndarray]:
    """R@1, R@5, R@10 and mAP in both directions, and their means mR and mAP, as percentages.

    The second result is each image's share of mR.

    An image's query is a hit when a text that equals one of its captions is in the top K. A text's
    query is a hit only with its own image, as in the published protocol. A wrong item that ties
    with a right one ranks above it, so a model that cannot tell items apart earns nothing.

    Args:
        images: [N, J] unit vectors.
        texts: [captions, J] unit vectors.
        owners: [captions] the image of each.
        words: [captions] values that are equal where the captions are; by default none is.
    """
    numbers: dict[Any, int] = {}
    words = range(len(texts)) if words is None else words
    ids = np.array([numbers.setdefault(word, len(numbers)) for word in words])
    off_images = hubs.image_discounts(images) if hubs else 0.0
    off_texts = hubs.text_discounts(texts) if hubs else 0.0
    for_images = _ranks(images, texts, off_texts, lambda i: np.isin(ids, ids[owners == i]))
    for_texts = _ranks(texts, images, off_images, lambda t: owners[t])

    scores, shares = Scores(), np.zeros(len(images))
    for direction, askers, ranks in (
        ("image_to_text", np.arange(len(images)), list(for_images)),
        ("text_to_image", owners, list(for_texts)),
    ):
        hits = _hits(ranks)
        shares += by_image(hits.mean(axis=1), askers) / 2
        precisions = [np.mean(np.arange(1, len(query) + 1) / query) for query in ranks]
        scores |= _recalls(direction, hits) | {f"{direction}/mAP": 100 * float(np.mean(precisions))}
    means = {
        Retrieval.metric: float(np.mean([value for name, value in scores.items() if "R@" in name])),
        "mAP": float(np.mean([value for name, value in scores.items() if "mAP" in name])),
    }
    images_with = np.bincount(np.unique([ids, owners], axis=1)[0])
    if (repeated := float(np.mean(images_with[ids] > 1))) >= _MANY_REPEATS:
        ranks = list(_ranks(texts, images, off_images, lambda t: owners[ids == ids[t]]))
        scores |= _recalls("text_to_any_image", _hits(ranks)) | {REPEATED: 100 * repeated}
    return means | scores, shares


def _hits(ranks: list[np.ndarray]) -> np.ndarray:
    """[queries, cutoffs] whether a right item is within each cutoff."""
    return np.array([query[0] for query in ranks])[:, None] <= _CUTOFFS


def _recalls(direction: str, hits: np.ndarray) -> Scores:
    shares = zip(_CUTOFFS, hits.mean(axis=0).tolist(), strict=True)
    return {f"{direction}/R@{cutoff}": 100 * share for cutoff, share in shares}


def _ranks(
    queries: np.ndarray,
    items: np.ndarray,
    discounts: np.ndarray | float,
    right_for: Callable[[int], Any],
) -> Iterator[np.ndarray]:
    """For each query, the ranks (from 1, rising) of the items that `right_for` it selects."""
    for start in range(0, len(queries), _QUERY_CHUNK):
        table = queries[start : start + _QUERY_CHUNK] @ items.T - discounts
        for query, similarities in enumerate(table, start):
            right = np.zeros(len(items), bool)
            right[right_for(query)] = True
            targets = -np.sort(-similarities[right])
            # Counting what is not clearly below also ranks a NaN last.
            wrong = np.sort(similarities[~right])
            below = np.searchsorted(wrong, np.nan_to_num(targets - _TIE, nan=-np.inf))
            yield len(wrong) - below + np.arange(1, len(targets) + 1)
