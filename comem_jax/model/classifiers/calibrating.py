"""Measures how far to trust a domain's prototypes and its prompts, by cross-validation.

It uses the training images alone, so a task needs no `val` split.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import optimize, special

from comem_jax.model.classifiers import discriminant
from comem_jax.model.classifiers.domains import Calibration, Domain, positions

_FOLDS, _ENOUGH_ROWS = 5, 1024
_USUAL_VARIANCE = 0.1  # of a descriptor's squared length, for an image with none to compare it to
_REACH_QUANTILE, _REACH_MARGIN, _LEAST_REACH = 0.95, 1.2, 1.5
# What to expect before looking, which is all that there is to go by with one image a class.
_SHARPNESS_PER_IMAGE, _MOST_IMAGES = 4.0, 16
_SHARPNESS_DOUBT, _WEIGHT_DOUBT = 0.5, 0.1  # deviations of the first's logarithm, and of the second


class Batch(NamedTuple):
    """The images that a task adds to a domain."""

    points: np.ndarray  # [N, W] descriptors
    labels: np.ndarray  # [N] class names
    logits: np.ndarray  # [N, C] the pretrained model's, for each of `names`
    names: Sequence[str]


def calibrated(
    before: Domain, after: Domain, batch: Batch, others: Sequence[Domain]
) -> Calibration:
    """The calibration of `after`, which is `before` with the images of `batch`."""
    rows = positions(batch.labels.tolist(), after.classes)
    logits = batch.logits[:, positions(after.classes, batch.names)]
    nearest = _nearest_without_itself(after, batch.points, rows)
    usual = _USUAL_VARIANCE * float(np.square(batch.points).sum(axis=1).mean())
    usual = min([usual, *(domain.calibration.variance for domain in others)])
    variance = max(float(np.median(nearest)), 1e-3 * usual) if len(nearest) else usual
    reach = _REACH_MARGIN * np.quantile(nearest, _REACH_QUANTILE) / variance if len(nearest) else 0
    trust = optimize.minimize_scalar(lambda t: _loss(t * logits, rows), bounds=(0, 1)).x
    trust *= len(after.classes) > 1

    images = float(np.median(after.counts[rows]))
    # A few images add little to prompts that are seldom wrong.
    missed = (1 + (logits.argmax(axis=1) != rows).sum()) / (1 + len(rows))
    room = (1.5 * missed * (1.2 - trust)) ** (1 / images)
    sharpness = _SHARPNESS_PER_IMAGE * min(images, _MOST_IMAGES) * room
    expected = np.log(sharpness), trust / np.cbrt(images)
    held, distances, own = _cross_validated(batch, others)
    logits, rows_held = (
        batch.logits[held][:, positions(own, batch.names)],
        positions(batch.labels[held].tolist(), own),
    )

    def cost(fit: np.ndarray) -> float:
        scores = fit[1] * logits - np.exp(fit[0]) * distances / variance
        doubt = np.square((fit - expected) / (_SHARPNESS_DOUBT, _WEIGHT_DOUBT)).sum() / 2
        return _loss(scores, rows_held) + doubt

    log_sharpness, weight = optimize.minimize(cost, expected, bounds=[(-5, 10), (0, 1)]).x
    new = variance, max(reach, _LEAST_REACH), np.exp(log_sharpness), trust, weight
    share = len(rows) / after.counts.sum()
    return Calibration(
        *(share * np.array(new) + (1 - share) * np.array(before.calibration)).tolist()
    )


def _nearest_without_itself(domain: Domain, points: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Each image's distance to the nearest prototype, had that image been left out of its own."""
    plain, _ = discriminant.measured(points, domain.prototypes, domain.counts)
    counts = domain.counts[rows].astype(float)
    own = plain[np.arange(len(rows)), rows] * (counts + 1) / np.maximum(counts - 1, 1)
    plain[np.arange(len(rows)), rows] = np.where(counts > 1, own, np.inf)
    return (nearest := plain.min(axis=1))[np.isfinite(nearest)]


def _cross_validated(
    batch: Batch, others: Sequence[Domain]
) -> tuple[np.ndarray, np.ndarray, list[str]]:
    """Some images, their distances [n, K] to prototypes made without them, and the K classes.

    Those prototypes are of the batch alone, since an earlier task may have had the same images.
    """
    classes = list(dict.fromkeys(batch.labels.tolist()))
    rows, empty = positions(batch.labels.tolist(), classes), Domain.empty("", batch.points.shape[1])
    order, turns = np.argsort(rows, kind="stable"), np.empty(len(rows), int)
    turns[order] = np.arange(len(rows)) - np.searchsorted(rows[order], rows[order])  # in its class
    folds = np.where(np.bincount(rows)[rows] > 1, turns % _FOLDS, -1)  # an only image stays in
    held, distances = [np.zeros(0, int)], [np.zeros((0, len(classes)))]
    for fold in range(folds.max() + 1):
        if sum(map(len, held)) >= _ENOUGH_ROWS:
            break
        kept = folds != fold
        rest = empty.with_images(batch.points[kept], batch.labels[kept].tolist(), 0)
        whitening = discriminant.whitening_of(
            np.concatenate([d.directions for d in (*others, rest)])
        )
        _, found = discriminant.measured(
            batch.points[~kept], rest.prototypes, rest.counts, whitening
        )
        held.append(np.flatnonzero(~kept))
        # Sharpness grows with the images, and the prototypes in use will have all of them.
        distances.append(kept.mean() * found[:, positions(classes, rest.classes)])
    return np.concatenate(held), np.concatenate(distances), classes


def _loss(logits: np.ndarray, rows: np.ndarray) -> float:
    """The summed cross-entropy."""
    if not len(rows):
        return 0.0
    return -special.log_softmax(logits, axis=1)[np.arange(len(rows)), rows].sum(dtype=float)
