"""Scores each candidate by the vectors that a run has stored."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial

import numpy as np

from comem_jax.common.records import StoredVectors
from comem_jax.privacy import membership
from comem_jax.privacy.candidates import Candidates, Rows
from comem_jax.privacy.findings import Scores

_CHUNK = 512  # vectors at a time
_TESTS: dict[str, Callable[[np.ndarray, np.ndarray], np.ndarray]] = {
    "nearest vector": membership.nearest_scores,
    "whitened match": membership.whitened_scores,
    "sharply whitened match": partial(membership.whitened_scores, floor=0.5),
    "least squares": membership.fitted_weights,
}


def stored_scores(
    parts: Sequence[StoredVectors], candidates: Candidates, of_regions: bool = False
) -> Scores:
    """Tests each sort of vector apart, and those of the pairs together too.

    Args:
        of_regions: whether the vectors of pairs are made of single regions.
    """
    found, rows_in = defaultdict(list), cache(candidates.rows)
    regions = candidates.regions() if of_regions and parts else None
    image_width = candidates.pretrained.encoder.backbone.shape.image.width
    for part in (part for part in parts if part.vectors.size):
        rows, whole = rows_in(part.space), part.vectors.shape[1]
        names = [f"the {part.name}"]
        names += ["all vectors"] * (part.space == "pairs" and not part.are_directions)
        # The text's half can mislead: it may be of one caption, or of one label's.
        for width in sorted({whole, image_width if part.space == "pairs" else whole}):
            half = "" if width == whole else ", less their texts"
            narrow = part._replace(vectors=part.vectors[:, :width].astype(np.float32))
            scores = list(_scores(narrow, rows._replace(values=rows.values[:, :width]), candidates))
            if regions is not None and part.space == "pairs":
                scores.append(("nearest region", membership.region_scores(part.vectors, regions)))
            for test, each in scores:
                for name in names:
                    found[test, name + half].append(each)
    return {key: np.max(each, axis=0) for key, each in found.items()}


def _scores(
    part: StoredVectors, rows: Rows, candidates: Candidates
) -> Iterator[tuple[str, np.ndarray]]:
    """Yields tests, each with a score for every image: that of its best row."""

    def by_image(scores: np.ndarray) -> np.ndarray:
        best = np.full(len(candidates.examples), -1.0)
        np.maximum.at(best, rows.owners, scores)
        return best

    if part.are_directions:
        labels, centred = np.array(candidates.labels)[rows.owners], rows.values.copy()
        for label in set(labels):
            centred[labels == label] -= centred[labels == label].mean(axis=0)
        yield "span", by_image(membership.span_scores(part.vectors, centred))
        return
    vectors, values = membership.standardised(part.vectors, rows.values)
    if part.classes:
        places = {name: row for row, name in enumerate(part.classes)}
        own = np.array([places.get(label, -1) for label in candidates.labels])
        yield "own class", membership.class_scores(vectors, values, own)
    for start in range(0, len(vectors), _CHUNK):
        for test, score in _TESTS.items():
            if test != "least squares" or part.space != "tokens":  # those are too many to fit
                yield test, by_image(score(vectors[start : start + _CHUNK], values).max(axis=0))
