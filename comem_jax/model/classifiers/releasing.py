"""Sums of a task's descriptors under the Gaussian mechanism, and the domain that is read from them.

`round_sums` alone sees the images. Each image adds a vector of length at most 1 to its result, and
that is the sensitivity.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from comem_jax.model.classifiers.domains import Calibration, Domain, Packed

# Each round's share of the privacy budget: three that find the centre, and that of the classes.
ROUNDS = (0.06, 0.08, 0.1, 0.76)
# The roots of the shares of an image's vector: for its direction, its count and its distance.
_DIRECTION, _COUNT, _DISTANCE = np.sqrt([0.9, 0.05, 0.05])
_LEAST_SIGNAL = 0.3  # the share of a direction's squared length that its class is taken to explain
_SHARPNESS, _PROMPT_WEIGHT, _REACH = 40.0, 0.4, 1.6
_CLEAR = 0.2  # the share of signal below which shrunk means need a greater sharpness
_DROWNED = 0.02  # the share of signal in a class's sum, below which it tells nothing
_SURE = 4.5  # deviations of the noise, by which a count must be above 0 to show any image

Normal = Callable[[int], np.ndarray]  # draws that many values of standard normal noise


class Release(NamedTuple):
    """All that is ever learned of a task's training images. Every number in it has noise."""

    centre: np.ndarray  # [W]
    sums: np.ndarray  # [K, W] of the directions from the centre to each class's images
    counts: np.ndarray  # [K]
    distance: float  # an image's mean distance from the centre
    deviation: float  # of the noise, before the sums are unweighted


def round_sums(
    points: np.ndarray, groups: np.ndarray, count: int, centre: np.ndarray
) -> np.ndarray:
    """Flat and weighted: each group's sum of directions and its size, then the sum of distances.

    Args:
        points: [N, W], and one that is not finite counts as lying at the `centre`.
        groups: [N] each below `count`.
    """
    offsets = np.where(np.isfinite(points).all(axis=1, keepdims=True), points - centre, 0)
    directions, distances = clipped(offsets.astype(float) / _farthest(centre))
    sums = np.zeros((count, len(centre) + 1))
    np.add.at(
        sums, groups, np.pad(_DIRECTION * directions, [(0, 0), (0, 1)], constant_values=_COUNT)
    )
    return np.append(sums, _DISTANCE * distances.sum())


def clipped(offsets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The directions [N, W] of the `offsets` and their lengths [N], neither above 1."""
    lengths = np.linalg.norm(offsets, axis=1)
    return offsets / np.maximum(lengths, 1e-12)[:, None], np.minimum(lengths, 1)


def released(
    points: np.ndarray, labels: np.ndarray, classes: int, noise: float, normal: Normal
) -> Release:
    """Releases `points` [N, W], as privately as one draw of the Gaussian mechanism at `noise`.

    A domain's images lie close together, and far from 0. So the first rounds find their centre, and
    the last spends its sensitivity on what sets them apart.

    Args:
        labels: [N] each image's class, among that many `classes`.
        noise: the noise's deviation, over the sensitivity.
    """

    def one_round(share: float, groups: np.ndarray, count: int, centre: np.ndarray) -> Release:
        exact, deviation = round_sums(points, groups, count, centre), noise / share**0.5
        noised = exact + deviation * normal(len(exact))
        table = noised[:-1].reshape(count, -1)
        counts = table[:, -1] / _COUNT
        relative = np.clip(noised[-1] / _DISTANCE / max(counts.sum(), 1), 0.02, 1)
        distance = relative * _farthest(centre)
        return Release(centre, table[:, :-1] / _DIRECTION, counts, float(distance), deviation)

    centre = np.zeros(points.shape[1])
    for share in ROUNDS[:-1]:
        centre = _moved_centre(one_round(share, np.zeros_like(labels), 1, centre))
    return one_round(ROUNDS[-1], labels, classes, centre)


def domain_of(release: Release, name: str, classes: Sequence[str], task: int) -> Domain:
    """Each class's likeliest mean, given the release. One that the noise drowns is at the centre.

    The prototypes then say nothing of that class, and its prompt decides.
    """
    counts, width = likeliest_counts(release), len(release.centre)
    offsets = release.sums / counts[:, None] - release.sums.sum(axis=0) / counts.sum()
    errors = width * (release.deviation / _DIRECTION / counts) ** 2 + 1e-12
    squares = np.square(offsets).sum(axis=1)
    signal = np.clip(
        np.average(squares - errors * (1 - 1 / len(counts)), weights=errors**-2), _LEAST_SIGNAL, 1
    )
    kept = signal / (signal + errors) * _shows_images(release)
    # Where there is little noise a class keeps its own length, and else it takes the expected one.
    wanted = kept * (kept**2 * squares + (1 - kept) * signal)
    offsets *= release.distance * np.sqrt(wanted / squares.clip(1e-12))[:, None]
    offsets[kept < _DROWNED], best = 0, float(kept.max())
    # A domain that reaches no image leaves all of them to the prompts. Its sharpness is not quite
    # 0, since that multiplies the infinite distance of a class that was never learned.
    reach, sharpness = (
        (_REACH, _SHARPNESS * max(_CLEAR / best, 1)) if best >= _DROWNED else (1e-3, 1e-6)
    )
    return Domain.empty(name, width)._replace(
        classes=tuple(classes),
        tasks=((task,),) * len(classes),
        # Distances are corrected for a mean of few images, which the shrinking has already done.
        counts=np.full(len(classes), max(round(counts.sum()), 100), np.int32),
        centre=_moved_centre(release).astype(np.float16),
        offsets=Packed.of(offsets),
        calibration=Calibration(release.distance**2, reach, sharpness, *[_PROMPT_WEIGHT] * 2),
    )


def likeliest_counts(release: Release) -> np.ndarray:
    """The classes' sizes, drawn towards their mean by as much as the noise explains."""
    counts = release.counts
    kept = max(1 - (release.deviation / _COUNT) ** 2 / max(counts.var(), 1e-12), 0)
    return np.maximum(counts.mean() + kept * (counts - counts.mean()), 1)


def _shows_images(release: Release) -> bool:
    """Whether the counts are more than noise, which could else pass for large, clear classes."""
    counts = release.counts
    most = max(counts.max(), counts.sum() / len(counts) ** 0.5)
    return bool(most > _SURE * release.deviation / _COUNT)


def _moved_centre(release: Release) -> np.ndarray:
    """The centre, moved along the mean direction by the share of that which is not noise."""
    images = max(release.counts.sum(), 1)
    step = release.sums.sum(axis=0) / images
    error = release.sums.size * (release.deviation / _DIRECTION / images) ** 2
    return release.centre + release.distance * max(1 - error / (step @ step + 1e-30), 0) * step


def _farthest(centre: np.ndarray) -> float:
    """The distance at which an image is clipped. From 0, no descriptor is farther than 2."""
    return 1.0 if centre.any() else 2.0
