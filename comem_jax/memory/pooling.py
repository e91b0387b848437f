"""Decides which of a task's images may share an anchor: those of one concept, and of one label."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import islice, zip_longest

import numpy as np

from comem_jax.common.records import Concept, Evidence, LabelledTexts
from comem_jax.memory.anchors import Anchor, Supports, choose_anchors, decayed_gaps, pooled_tokens
from comem_jax.memory.episode import STORED, Episode
from comem_jax.memory.settings import MemorySettings

# Takes all images' features [N, D] and a mask of the unused ones, which it clears as it goes.
_Choose = Callable[[np.ndarray, np.ndarray], list[Anchor]]
_MORE_FOR_TOKENS = 6  # times the anchors of a concept, as a class's patches differ far more


def task_anchors(
    task: int,
    evidence: Evidence,
    features: np.ndarray,
    earlier: Sequence[Episode],
    settings: MemorySettings,
) -> list[Anchor]:
    """Chooses the anchors, most valuable first, from the images' `features` [N, D]."""
    if evidence.tokens is not None:
        return _by_class(evidence.tokens, evidence.mentions, settings)
    old: dict[Concept, list[tuple[np.ndarray, int]]] = {c: [] for c in evidence.concepts}
    for episode in earlier:
        for node, concept in enumerate(episode.concepts):
            if concept in old:
                old[concept].append((episode.anchors[episode.reservoir(node)], task - episode.task))

    choose = partial(_by_concept, evidence, list(old.values()), settings)
    if settings.paired and evidence.labelled is not None:
        return _by_label(choose, evidence.labelled, features, settings.pool_size)
    return choose(features, np.ones(len(features), dtype=bool))


def _by_class(tokens: np.ndarray, mentions: np.ndarray, settings: MemorySettings) -> list[Anchor]:
    """Token anchors, with the classes taking turns, so that eviction leaves each as many."""
    most, groups = _MORE_FOR_TOKENS * settings.anchors_per_concept, []
    for owner in np.unique(mentions[:, 1]).tolist():
        own = mentions[:, 1] == owner
        pools = islice(pooled_tokens(tokens[own], mentions[own, 0], *settings.pools), most)
        groups.append([anchor._replace(owner=owner) for anchor in pools])
    return [anchor for turn in zip_longest(*groups) for anchor in turn if anchor is not None]


def _by_concept(
    evidence: Evidence,
    old: Sequence[Sequence[tuple[np.ndarray, int]]],
    settings: MemorySettings,
    features: np.ndarray,
    unused: np.ndarray,
) -> list[Anchor]:
    supports, owners = [], []
    for index, reservoirs in enumerate(old):
        rows = (evidence.mentions[:, 1] == index) & unused[evidence.mentions[:, 0]]
        if len(images := evidence.mentions[rows, 0]) < settings.pool_size:
            continue
        vectors = features[images] if settings.paired else evidence.grounded[rows]
        gaps = decayed_gaps(vectors, reservoirs, settings.anchor_decay)
        weights = evidence.confidence[rows]
        supports.append(Supports(images, vectors, weights, gaps, settings.anchors_per_concept))
        owners.append(index)

    most = int(settings.budget_mb * 1e6) // (features.shape[1] * STORED().itemsize)
    chosen = islice(choose_anchors(supports, unused, *settings.pools_of_a_concept), most)
    named = [anchor._replace(owner=owners[anchor.owner]) for anchor in chosen]
    if not settings.keep_unnamed or not unused.any():
        return named

    # In a task with few words, most images belong to no concept. They are kept too.
    rest = np.flatnonzero(unused)
    others = Supports(rest, features[rest], np.ones(len(rest)), np.full(len(rest), np.inf), most)
    unnamed = [a._replace(owner=-1) for a in choose_anchors([others], unused, *settings.pools)]
    return _interleaved([named, unnamed])


def _by_label(
    choose: _Choose, texts: LabelledTexts, features: np.ndarray, pool_size: int
) -> list[Anchor]:
    """Pools each label on its own, since a mean of true and false statements would be neither.

    What is left over, such as the rare answers, is pooled together. That is still of use, because
    the teacher labels all that is replayed.
    """
    features, width = features.copy(), texts.features.shape[1]
    left = np.ones(len(texts.images), dtype=bool)

    def pooled(rows: np.ndarray) -> list[Anchor]:
        images = texts.images[rows]
        features[images, -width:] = texts.features[rows]
        unused = np.isin(np.arange(len(features)), images)
        anchors = choose(features, unused)
        left[rows] = unused[images]
        if texts.glimpses is None:
            return anchors
        glimpses = dict(zip(images.tolist(), texts.glimpses[rows], strict=True))
        return [a._replace(glimpse=np.mean([glimpses[i] for i in a.images], 0)) for a in anchors]

    common = np.flatnonzero(np.bincount(texts.labels) >= pool_size)
    groups = [pooled(np.flatnonzero(texts.labels == label)) for label in common]
    rest = np.flatnonzero(left)
    once_each = rest[np.unique(texts.images[rest], return_index=True)[1]]
    return _interleaved([*groups, pooled(once_each)])


def _interleaved(groups: Sequence[Sequence[Anchor]]) -> list[Anchor]:
    """Merges the groups evenly, so that evicting the tail cuts each in proportion."""
    ranks = [(index + 0.5) / len(group) for group in groups for index in range(len(group))]
    anchors = [anchor for group in groups for anchor in group]
    return [anchors[index] for index in np.argsort(ranks, kind="stable")]
