"""Turns raw alignment scores into confidences, and measures how well they separate."""

import numpy as np
from scipy import special

from comem_jax.common.ranking import auroc

_RIDGE = 1e-3  # keeps the fit finite when the classes separate perfectly


def calibrate(scores: np.ndarray, labels: np.ndarray) -> tuple[float, float]:
    """Returns the scale and bias of a logistic fit in which both classes weigh the same.

    Mentions are rare, so an unweighted fit would leave every confidence below any useful gate.
    With one class only there is nothing to tell apart, and every score gets a high confidence.
    """
    scores, labels = scores.ravel().astype(np.float64), labels.ravel()
    if labels.all() or not labels.any():
        return 0.0, 4.0
    centre, deviation = scores.mean(), scores.std() + 1e-9
    inputs = np.stack([(scores - centre) / deviation, np.ones(len(scores))], axis=1)
    weights = np.where(labels, 0.5 / labels.sum(), 0.5 / (~labels).sum())
    fit = np.zeros(2)
    for _ in range(20):  # Newton's method
        p = special.expit(inputs @ fit)
        gradient = inputs.T @ (weights * (p - labels)) + _RIDGE * fit
        curvature = inputs.T * (weights * p * (1 - p)) @ inputs + _RIDGE * np.eye(2)
        fit -= np.linalg.solve(curvature, gradient)
    return fit[0] / deviation, fit[1] - fit[0] * centre / deviation


def mean_auroc(scores: np.ndarray, labels: np.ndarray) -> float | None:
    """Averages the AUROC of the columns of [N, C] that have both labels; None if none has.

    Ranking within a concept gives no credit for knowing which words are frequent.
    """
    scored = np.flatnonzero(labels.any(axis=0) & ~labels.all(axis=0))
    found = [auroc(scores[:, column], labels[:, column]) for column in scored]
    return float(np.mean(found)) if found else None
