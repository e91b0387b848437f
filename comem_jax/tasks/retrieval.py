"""Image-text retrieval: its loss and its scores."""

from collections.abc import Iterator

import jax
import numpy as np

from comem_jax.data.pairs import Pairs
from comem_jax.losses import info_nce
from comem_jax.tasks.base import Kind, Scores, by_image
from comem_jax.tasks.hubs import Hubs
from comem_jax.tasks.model import Model, Predictor
from comem_jax.types import PairBatch

_CUTOFFS = (1, 5, 10)
_QUERY_CHUNK = 256
_TIE = 1e-6  # equal embeddings can differ by rounding after a matrix product


class Retrieval(Kind):
    name, metric = "retrieval", "mR"

    def loss(self, model: Model, batch: PairBatch, scale: float) -> jax.Array:
        """InfoNCE on real pairs: both the task loss of Eq. 12 and the real half of Eq. 13."""
        images, texts = model.heads.embed_images(batch.images), model.heads.embed_texts(batch.texts)
        return info_nce(images, texts, batch.mask, batch.text_ids[:, None] == batch.text_ids, scale)

    def assess(self, predictor: Predictor, pairs: Pairs) -> tuple[Scores, np.ndarray]:
        images, texts = predictor.embedded(pairs)
        return _assessed(images, texts[pairs.caption_texts], pairs.caption_images, predictor.hubs)


def retrieval_scores(images: np.ndarray, texts: np.ndarray, owners: np.ndarray) -> Scores:
    """R@1, R@5, R@10 and mAP in both directions, and their means mR and mAP, as percentages.

    An image's query is a hit when any of its captions is in the top K. A wrong item that ties with
    a right one ranks above it, so a model that cannot tell items apart earns nothing.

    Args:
        images: [N, J] unit vectors.
        texts: [captions, J] unit vectors.
        owners: [captions] the image of each.
    """
    return _assessed(images, texts, owners)[0]


def _assessed(
    images: np.ndarray, texts: np.ndarray, owners: np.ndarray, hubs: Hubs | None = None
) -> tuple[Scores, np.ndarray]:
    scores, image_ids, shares = {}, np.arange(len(images)), np.zeros(len(images))
    off_images = hubs.image_discounts(images) if hubs else 0.0
    off_texts = hubs.text_discounts(texts) if hubs else 0.0
    for direction, askers, ranks in (
        ("image_to_text", image_ids, list(_ranks(images, image_ids, texts, owners, off_texts))),
        ("text_to_image", owners, list(_ranks(texts, owners, images, image_ids, off_images))),
    ):
        best = np.array([query[0] for query in ranks])
        shares += by_image((best[:, None] <= _CUTOFFS).mean(axis=1), askers) / 2
        for cutoff in _CUTOFFS:
            scores[f"{direction}/R@{cutoff}"] = 100 * float(np.mean(best <= cutoff))
        precisions = [np.mean(np.arange(1, len(query) + 1) / query) for query in ranks]
        scores[f"{direction}/mAP"] = 100 * float(np.mean(precisions))
    return {
        Retrieval.metric: float(np.mean([value for name, value in scores.items() if "R@" in name])),
        "mAP": float(np.mean([value for name, value in scores.items() if "mAP" in name])),
        **scores,
    }, shares


def _ranks(
    queries: np.ndarray,
    query_ids: np.ndarray,
    items: np.ndarray,
    item_ids: np.ndarray,
    discounts: np.ndarray | float,
) -> Iterator[np.ndarray]:
    """For each query, the ranks (from 1, rising) of the items that share its id."""
    for start in range(0, len(queries), _QUERY_CHUNK):
        rows = slice(start, start + _QUERY_CHUNK)
        table = queries[rows] @ items.T - discounts
        for similarities, query_id in zip(table, query_ids[rows], strict=True):
            right = item_ids == query_id
            targets = -np.sort(-similarities[right])
            # Counting what is not clearly below also ranks a NaN last.
            wrong_above = ~(similarities[~right] < targets[:, None] - _TIE)
            yield wrong_above.sum(axis=1) + np.arange(1, len(targets) + 1)
