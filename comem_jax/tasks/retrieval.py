"""Image-text retrieval: its loss and its scores."""

from typing import Any

import jax
import numpy as np

from comem_jax.common.display import REPEATED
from comem_jax.features import FeatureSet, PairBatch
from comem_jax.losses import info_nce
from comem_jax.model import Model, Predictor
from comem_jax.model.hubs import Hubs
from comem_jax.tasks.base import Kind, Scores, by_image
from comem_jax.tasks.ranking import Side, wrong_above

_MANY_REPEATS = 0.1  # the share of captions that several images have
_CUTOFFS = (1, 5, 10)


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
    images, texts = np.asarray(images, np.float32), np.asarray(texts, np.float32)
    numbers: dict[Any, int] = {}
    words = range(len(texts)) if words is None else words
    ids = np.array([numbers.setdefault(word, len(numbers)) for word in words])
    stand_ins = _stand_ins(texts, ids)
    copies = np.bincount(stand_ins, minlength=len(texts)).astype(np.int32)
    off_images = hubs.image_discounts(images) if hubs else np.zeros(len(images))
    off_texts = hubs.text_discounts(texts) if hubs else np.zeros(len(texts))
    image_side = Side(images, off_images.astype(np.float32), np.ones(len(images), np.int32))
    text_side = Side(texts, off_texts.astype(np.float32), copies)

    pairs = _right_pairs(owners, ids, np.flatnonzero(copies))
    keys = _key(pairs[0], pairs[1], len(texts))
    own = np.searchsorted(keys, _key(owners, stand_ins, len(texts)))
    wrong = wrong_above(image_side, text_side, pairs, own)
    for_images = _least(wrong.by_pair, pairs[0]), _precisions(wrong.by_pair, pairs, copies)
    for_texts = wrong.by_item, 1 / (wrong.by_item + 1)

    scores, shares = Scores(), np.zeros(len(images))
    for direction, askers, (above_best, precisions) in (
        ("image_to_text", np.arange(len(images)), for_images),
        ("text_to_image", owners, for_texts),
    ):
        hits = _hits(above_best)
        shares += by_image(hits.mean(axis=1), askers) / 2
        scores |= _recalls(direction, hits) | {f"{direction}/mAP": 100 * float(precisions.mean())}
    means = {
        Retrieval.metric: float(np.mean([value for name, value in scores.items() if "R@" in name])),
        "mAP": float(np.mean([value for name, value in scores.items() if "mAP" in name])),
    }
    images_with = np.bincount(pairs[1])[stand_ins]
    if (repeated := float(np.mean(images_with > 1))) >= _MANY_REPEATS:
        hits = _hits(_above_any_image(text_side, image_side, pairs)[stand_ins])
        scores |= _recalls("text_to_any_image", hits) | {REPEATED: 100 * repeated}
    return means | scores, shares


def _stand_ins(texts: np.ndarray, ids: np.ndarray) -> np.ndarray:
    """For each caption, the first with the same words and the same vector.

    That one is ranked for them all, so a caption that N images share makes N pairs and not N * N.
    """
    stand_ins, firsts = np.arange(len(texts)), dict[tuple[int, bytes], int]()
    for caption in np.flatnonzero(np.bincount(ids)[ids] > 1).tolist():
        stand_ins[caption] = firsts.setdefault((ids[caption], texts[caption].tobytes()), caption)
    return stand_ins


def _right_pairs(owners: np.ndarray, ids: np.ndarray, ranked: np.ndarray) -> np.ndarray:
    """[2, pairs] each image with each `ranked` caption that equals one of its own, in order."""
    count = len(ids)
    images, words = np.divmod(np.unique(_key(owners, ids, count)), count)
    # A tokenizer that tells cases apart gives the same words several vectors.
    by_words, spellings = ranked[np.argsort(ids[ranked])], np.bincount(ids[ranked])
    sizes = spellings[words]
    shifts = np.repeat(np.cumsum(spellings)[words] - np.cumsum(sizes), sizes)
    keys = _key(np.repeat(images, sizes), by_words[np.arange(sizes.sum()) + shifts], count)
    return np.stack(np.divmod(np.sort(keys), count))


def _key(first: np.ndarray, second: np.ndarray, limit: int) -> np.ndarray:
    """One number that sorts as the two do. `second` is below `limit`."""
    return np.asarray(first, np.int64) * limit + second


def _above_any_image(texts: Side, images: Side, pairs: np.ndarray) -> np.ndarray:
    """For each caption in `pairs`, the wrong images above the best of those that have it."""
    owners, captions = pairs[:, np.argsort(pairs[1], kind="stable")]
    ranked, asking = np.unique(captions, return_inverse=True)
    wrong = wrong_above(Side(*(part[ranked] for part in texts)), images, np.stack([asking, owners]))
    above = np.zeros(len(texts.vectors), int)
    above[ranked] = _least(wrong.by_pair, asking)
    return above


def _least(wrong: np.ndarray, asking: np.ndarray) -> np.ndarray:
    """For each query, the wrong items above its best right one."""
    return np.minimum.reduceat(wrong, np.flatnonzero(np.diff(asking, prepend=-1)))


def _precisions(wrong: np.ndarray, pairs: np.ndarray, copies: np.ndarray) -> np.ndarray:
    """Each query's mean precision at the ranks of its right items, of which each has `copies`."""
    order = np.lexsort((wrong, pairs[0]))
    asking, wrong, counts = pairs[0][order], wrong[order], copies[pairs[1][order]]
    totals = np.bincount(asking, counts).astype(int)
    last_ranks = wrong + np.cumsum(counts) - (np.cumsum(totals) - totals)[asking]
    # The precision at rank r is 1 - wrong / r, and the copies have consecutive ranks.
    harmonic = np.concatenate([[0], np.cumsum(1 / np.arange(1, last_ranks.max() + 1))])
    sums = counts - wrong * (harmonic[last_ranks] - harmonic[last_ranks - counts])
    return np.bincount(asking, sums) / totals


def _hits(above_best: np.ndarray) -> np.ndarray:
    """[queries, cutoffs] whether a right item is within each cutoff."""
    return above_best[:, None] < _CUTOFFS


def _recalls(direction: str, hits: np.ndarray) -> Scores:
    shares = zip(_CUTOFFS, hits.mean(axis=0).tolist(), strict=True)
    return {f"{direction}/R@{cutoff}": 100 * share for cutoff, share in shares}
