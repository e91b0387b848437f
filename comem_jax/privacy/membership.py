"""Tests of whether stored vectors or weights tell which images were trained on.

The auditor holds `candidates` [N, D], the features of images that may have been, and scores each.
"""

import numpy as np
from scipy import special

from comem_jax.common.ranking import auroc

NEAR_COPY = 0.95  # a cosine, once the candidates' mean is taken off
_SAMPLE = 2048  # candidates, to find how all of them vary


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


def whitened_scores(vectors: np.ndarray, candidates: np.ndarray, floor: float = 3.0) -> np.ndarray:
    """Returns the cosines [V, N] once the directions in which all candidates vary are damped.

    What sets one image apart lies in the other directions. Against noise this is the better test.

    Args:
        floor: the variance from which a direction is damped. More noise calls for a higher one.
    """
    variances, directions = _principal(candidates)
    damped = 1 - (1 + variances / floor) ** -0.5
    left, right = (x - (x @ directions.T * damped) @ directions for x in (vectors, candidates))
    return nearest_scores(left, right)


def class_scores(means: np.ndarray, candidates: np.ndarray, classes: np.ndarray) -> np.ndarray:
    """Returns how far [N] each candidate has pulled its class's mean from that of all candidates.

    Args:
        means: [K, D] those that are stored.
        classes: [N] each candidate's row in them, or -1.
    """
    centres = np.zeros_like(means)
    for row in np.unique(classes[classes >= 0]):
        centres[row] = candidates[classes == row].mean(axis=0)
    # A stored mean may be shrunk towards the others, which says nothing of any one image.
    between = _principal(centres - centres.mean(axis=0))[1]
    pulls = means - centres - (means - centres) @ between.T @ between
    cosines = whitened_scores(pulls - pulls.mean(axis=0), candidates - centres[classes])
    return np.where(classes >= 0, cosines[classes, np.arange(len(classes))], 0)


def span_scores(directions: np.ndarray, candidates: np.ndarray) -> np.ndarray:
    """Returns the share [N] of each candidate that lies in the span of `directions` [R, D].

    Directions that were fitted to a few images hold more of those than of any others. The ones that
    all the candidates share would hide that, and are taken out first.
    """
    common, inside = _principal(candidates)[1][: len(directions) // 4], _principal(directions)[1]
    own = candidates - candidates @ common.T @ common
    return np.square(own @ inside.T).sum(axis=1) / np.square(own).sum(axis=1).clip(1e-12)


def pair_log_probabilities(
    images: np.ndarray, texts: np.ndarray, owners: np.ndarray, scale: float
) -> np.ndarray:
    """Returns each pair's contrastive log-probability [pairs], both ways, among all the others.

    Args:
        images, texts: [N, J] and [pairs, J] unit vectors.
        owners: [pairs] the image of each text.
    """
    logits = scale * texts @ images.T
    own = logits[np.arange(len(texts)), owners]
    return 2 * own - special.logsumexp(logits, axis=1) - special.logsumexp(logits, axis=0)[owners]


def detection(scores: np.ndarray, trained: np.ndarray) -> dict[str, float]:
    """Returns the AUROC, and the trained images found at two false-positive rates, in percent."""
    others = np.sort(scores[~trained])[::-1]
    return {
        "found": 100 * float(np.mean(scores[trained] > others[0])),
        "found_at_1%": 100 * float(np.mean(scores[trained] > others[len(others) // 100])),
        "auroc": 100 * auroc(scores, trained),
    }


def _principal(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The variances [R] of some `rows` about 0, the largest first, and their directions [R, D]."""
    rows = rows[:: -(-len(rows) // _SAMPLE)].astype(np.float32)
    energies, mixes = np.linalg.eigh(rows @ rows.T)
    kept = np.flatnonzero(energies > 1e-6 * energies[-1] + 1e-20)[::-1]
    return energies[kept] / len(rows), (mixes[:, kept] / np.sqrt(energies[kept])).T @ rows
