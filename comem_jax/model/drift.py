"""Measures on remembered pairs how far a model's heads have moved, where the data is gone."""

import numpy as np

from comem_jax.backbones import Heads, image_embeddings, text_embeddings

_MOST_PAIRS = 256
_PROBE_SPREAD = 2.0  # times that of the anchors, which are means and so lie close together


def moved(old: Heads, new: Heads, pairs: np.ndarray, image_width: int) -> float:
    """The percentage of the spread of the new cosines that the old ones do not explain.

    The cosines are those of each image of `pairs` [K, Di + Dt] with each text. A scale or a shift
    changes no ranking, and so counts for nothing.
    """
    images, texts = np.hsplit(pairs[:: -(-len(pairs) // _MOST_PAIRS)], [image_width])
    before, after = (
        (image_embeddings(heads, images) @ text_embeddings(heads, texts).T).astype(float).ravel()
        for heads in (old, new)
    )
    if np.array_equal(before, after) or not (before.std() and after.std()):
        return 0.0
    return 100 * float(np.sqrt(max(1 - np.corrcoef(before, after)[0, 1] ** 2, 0)))


def stand_ins(anchors: np.ndarray) -> np.ndarray:
    """Noise around the `anchors` [K, D], to stand in for the data that no task had."""
    anchors = anchors.astype(np.float32)
    noise = np.random.default_rng(0).standard_normal((_MOST_PAIRS, anchors.shape[1]), np.float32)
    return anchors.mean(axis=0) + _PROBE_SPREAD * anchors.std(axis=0) * noise
