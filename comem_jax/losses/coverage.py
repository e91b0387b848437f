"""How well a task's anchors cover its features (Lemma 1). It is only measured, on the host."""

import numpy as np

from comem_jax.losses.generation import HULL_ITERATIONS, TINY

_MOST = 512  # features, and anchors


def coverage_radius(features: np.ndarray, anchors: np.ndarray) -> float:
    """The r_B of Lemma 1: the largest `hull_distance` of `features` [N, D] to `anchors` [A, D].

    It takes at most 512 of each, so that it is cheap.
    """
    spaced = features[np.linspace(0, len(features), min(len(features), _MOST), False, dtype=int)]
    return float(hull_distances(spaced, anchors[:_MOST]).max())


def hull_distances(features: np.ndarray, anchors: np.ndarray) -> np.ndarray:
    """`hull_distance` in NumPy, which needs no padding and sorts many times faster than XLA."""
    features, anchors = features.astype(np.float32), anchors.astype(np.float32)
    centre = anchors.mean(axis=0)
    corners, points = anchors - centre, features - centre
    gram, pull = corners @ corners.T, points @ corners.T
    rate = 1 / (np.linalg.norm(gram) + TINY)
    weights = previous = np.full_like(pull, 1 / len(anchors))
    for step in range(HULL_ITERATIONS):
        ahead = weights + step / (step + 3) * (weights - previous)
        weights, previous = _onto_simplex(ahead - rate * (ahead @ gram - pull)), weights
    gaps = np.square(points - weights @ corners).sum(axis=1)
    return np.sqrt(gaps / (np.square(anchors).sum(axis=1).mean() or 1) + TINY)


def _onto_simplex(rows: np.ndarray) -> np.ndarray:
    """The nearest point to each row whose entries are at least 0 and add up to 1."""
    excess = np.sort(rows)[:, ::-1].cumsum(axis=1) - 1
    shifts = excess / np.arange(1, rows.shape[1] + 1, dtype=rows.dtype)
    return np.maximum(rows - shifts.max(axis=1, keepdims=True), 0)
