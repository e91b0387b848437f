"""Chooses a task's anchors: weighted k-center within each concept (Eq. 5), pooled over images."""

import heapq
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np


@dataclass
class Supports:
    """The images that show one concept."""

    images: np.ndarray  # [n] their positions in the task
    features: np.ndarray  # [n, D] what an anchor would store of each
    weights: np.ndarray  # [n] the verifier's confidence in each
    gaps: np.ndarray  # [n] the distance to the concept's nearest anchor; inf if it has none
    limit: int  # the most anchors that the concept may take


class Anchor(NamedTuple):
    """The mean feature of a few similar images, which the memory keeps in their place."""

    feature: np.ndarray  # [D]
    images: np.ndarray  # those averaged into it
    owner: int  # which of the `Supports` it came from
    glimpse: np.ndarray | None = None  # [J] the mean of the same pairs' glimpses


def decayed_gaps(
    features: np.ndarray, earlier: Sequence[tuple[np.ndarray, int]], decay: float
) -> np.ndarray:
    """Returns each feature's distance to the nearest anchor in `earlier`: (anchors, age) pairs.

    Distances are divided by `decay ** age`, so an old anchor covers less than a fresh one.
    """
    if not earlier:
        return np.full(len(features), np.inf)
    # In 64 bits, a matrix product gives the distances as exactly as the 32-bit features allow.
    new, old = features.astype(float), np.concatenate([a for a, _ in earlier], dtype=float)
    squares = np.einsum("nd,nd->n", new, new)[:, None] + np.einsum("ad,ad->a", old, old)
    decays = np.repeat([decay**age for _, age in earlier], [len(a) for a, _ in earlier])
    return (np.sqrt((squares - 2 * new @ old.T).clip(0)) / decays).min(axis=1, initial=np.inf)


def choose_anchors(
    concepts: Sequence[Supports], unused: np.ndarray, pool_size: int, full_pool: int = 0
) -> Iterator[Anchor]:
    """Yields anchors, most valuable first, and clears their images in the mask `unused`.

    The next anchor goes to the concept with the most variance per anchor, so that every prefix
    has budgets in proportion to variance. No image is used twice: pools that overlapped could be
    solved for the single images in them. A pool takes `full_pool` images where there are as many.
    """
    variances = [float(concept.features.var(axis=0).sum()) for concept in concepts]
    queue = [(-variance, owner, 0) for owner, variance in enumerate(variances)]
    heapq.heapify(queue)
    while queue:
        _, owner, taken = heapq.heappop(queue)
        concept = concepts[owner]
        free = np.flatnonzero(unused[concept.images])
        if len(free) < pool_size or taken == concept.limit:
            continue
        centre = concept.features[_next_centre(concept, free)]
        nearest = np.argsort(_distances(concept.features[free], centre), kind="stable")
        pool = free[nearest[: max(pool_size, full_pool)]]
        feature = concept.features[pool].mean(axis=0)

        unused[concept.images[pool]] = False
        concept.gaps = np.minimum(concept.gaps, _distances(concept.features, feature))
        heapq.heappush(queue, (-variances[owner] / (taken + 2), owner, taken + 1))
        yield Anchor(feature, concept.images[pool], owner)


def pooled_tokens(
    tokens: np.ndarray, images: np.ndarray, pool_size: int, full_pool: int = 0
) -> Iterator[Anchor]:
    """Yields means of alike tokens, each from another image, and none of them used twice.

    Args:
        tokens: [n, few, D] a random few of one class, from each of its `images` [n].
    """
    tokens, used = tokens.astype(np.float32), np.zeros(tokens.shape[:2], bool)
    squares = np.einsum("ntd,ntd->nt", tokens, tokens)
    for column, row in np.ndindex(used.shape[::-1]):
        if (free := (~used).any(axis=1).sum()) < pool_size:
            return
        if not used[row, column]:
            gaps = np.where(used, np.inf, squares - 2 * tokens @ tokens[row, column])
            size = min(max(pool_size, full_pool), free)
            rows = np.argsort(gaps.min(axis=1), kind="stable")[:size]
            columns = gaps[rows].argmin(axis=1)
            used[rows, columns] = True
            yield Anchor(tokens[rows, columns].mean(axis=0), images[rows], 0)


def _next_centre(concept: Supports, free: np.ndarray) -> int:
    """Picks the image farthest from any anchor, or the most central one if there is none yet."""
    if np.isinf(concept.gaps).all():
        return free[_distances(concept.features[free], concept.features.mean(axis=0)).argmin()]
    return free[(concept.weights * concept.gaps)[free].argmax()]


def _distances(features: np.ndarray, point: np.ndarray) -> np.ndarray:
    return np.linalg.norm(features - point, axis=1)
