"""Tests of whether stored vectors tell which images were trained on.

The auditor holds `candidates` [N, D], the features of images that may have been, and scores each.
"""

import numpy as np

from comem_jax.common.ranking import auroc

NEAR_COPY = 0.95  # a cosine, once the candidates' mean is taken off


def standardised(vectors: np.ndarray, candidates: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Rescales both by the candidates' deviations, so the memory's noise is alike everywhere."""
    mean, deviation = candidates.mean(axis=0), candidates.std(axis=0).clip(1e-6)
    return (vectors.astype(np.float32) - mean) / deviation, (candidates - mean) / deviation


def nearest_scores(vectors: np.ndarray, candidates: np.ndarray) -> np.ndarray:
    """Returns the cosine [V, N] of each vector with each candidate."""
    left, right = (
        x / np.linalg.norm(x, axis=1, keepdims=True).clip(1e-9) for x in (vectors, candidates)
    )
    return left @ right.T


def region_scores(vectors: np.ndarray, regions: np.ndarray) -> np.ndarray:
    """Returns the largest cosine [N] of any vector with each candidate's `regions` [N, P, D]."""
    sample = regions[:256].reshape(-1, regions.shape[-1]).astype(np.float32)
    mean, deviation = sample.mean(axis=0), sample.std(axis=0).clip(1e-6)
    vectors = (vectors - mean) / deviation
    return np.array([nearest_scores(vectors, (own - mean) / deviation).max() for own in regions])


def fitted_weights(vectors: np.ndarray, candidates: np.ndarray) -> np.ndarray:
    """Fits each vector as a non-negative sum of the candidates, and returns the weights [V, N].

    One more feature, the same for all, asks for weights that sum to 1, as a mean's do. Accelerated
    projected gradient fits all the vectors at once; SciPy's exact solver takes one at a time.
    """
    targets, parts = (np.pad(x, [(0, 0), (0, 1)], constant_values=1) for x in (vectors, candidates))
    gram = parts @ parts.T if len(parts) <= 2 * parts.shape[1] else None

    def curved(weights: np.ndarray) -> np.ndarray:
        return weights @ parts @ parts.T if gram is None else weights @ gram

    direction = np.random.default_rng(0).standard_normal(len(parts), np.float32)
    for _ in range(30):  # finds the largest curvature
        direction = curved(direction / np.linalg.norm(direction))
    rate, pull = 0.9 / np.linalg.norm(direction), targets @ parts.T
    weights = previous = np.zeros_like(pull)
    for step in range(500):
        ahead = weights + step / (step + 3) * (weights - previous)
        weights, previous = (ahead - rate * (curved(ahead) - pull)).clip(0), weights
    return weights


def detection(scores: np.ndarray, trained: np.ndarray) -> dict[str, float]:
    """Returns the AUROC, and the trained images found at two false-positive rates, in percent."""
    others = np.sort(scores[~trained])[::-1]
    return {
        "found": 100 * float(np.mean(scores[trained] > others[0])),
        "found_at_1%": 100 * float(np.mean(scores[trained] > others[len(others) // 100])),
        "auroc": 100 * auroc(scores, trained),
    }
