"""Condenses one task's evidence into an episode. Nothing per image is left in the result."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from comem_jax.common.records import Evidence
from comem_jax.memory.anchors import Anchor
from comem_jax.memory.episode import STORED, Episode
from comem_jax.memory.noise import Noise
from comem_jax.memory.pooling import task_anchors
from comem_jax.memory.settings import MemorySettings

_MIN_LINK_IMAGES = 2  # one sighting of a pair of concepts is mostly the parser's noise


def write_episode(
    task: int,
    domain: str,
    evidence: Evidence,
    earlier: Sequence[Episode],
    settings: MemorySettings,
    rng: np.random.Generator,
) -> Episode:
    """Builds a task's episode, before the budget cuts it. `rng` gives the noise's secret."""
    evidence = frequent_only(evidence, settings.pool_size)
    shown = np.zeros((len(evidence.image_features), len(evidence.concepts)), dtype=bool)
    shown[tuple(evidence.mentions.T)] = True
    features = evidence.image_features
    if settings.paired:
        features = np.concatenate([features, evidence.text_features], axis=1)

    are_tokens, of_anchors = evidence.tokens is not None, settings
    for_anchors = noise = Noise(settings.noise, settings.full_pool, rng)
    if are_tokens or evidence.labelled:  # full pools would blur the lines between a head's labels
        of_anchors = replace(settings, full_pool=0)
        for_anchors = Noise(settings.head_share * settings.noise, 0, rng)
    anchors = task_anchors(task, evidence, features, earlier, of_anchors)
    parts = features if evidence.tokens is None else evidence.tokens[:, 0].astype(np.float32)
    vectors = np.reshape([anchor.feature for anchor in anchors], (-1, parts.shape[1]))
    edges, shown_by = _edges(evidence.triplets, settings.pool_size)
    embeddings = np.reshape([features[i].mean(axis=0) for i in shown_by], (-1, features.shape[1]))
    pools = [anchor.images for anchor in anchors]
    supports = [np.flatnonzero(images) for images in shown.T]

    def stored(means: np.ndarray, pools: Sequence[np.ndarray], parts: np.ndarray) -> np.ndarray:
        return noise.added_to(means, pools, parts).astype(STORED)

    def as_anchors(means: np.ndarray, parts: np.ndarray) -> np.ndarray:
        return for_anchors.added_to(means, pools, parts).astype(STORED)

    episode = Episode(
        task=task,
        domain=domain,
        images=len(features),
        concepts=evidence.concepts,
        counts=shown.sum(axis=0, dtype=np.int32),
        anchors=as_anchors(vectors, parts),
        prototypes=stored(prototypes(evidence, settings), supports, evidence.grounded),
        cooccurrences=_cooccurrences(shown),
        edges=edges,
        edge_embeddings=stored(embeddings, shown_by, features),
        anchor_images=np.array([len(anchor.images) for anchor in anchors], np.int32),
        reservoirs=_reservoirs(anchors, shown, settings.paired and not are_tokens),
        kind=evidence.kind,
    )
    if not anchors or anchors[0].glimpse is None:
        return episode
    assert evidence.labelled and evidence.labelled.glimpses is not None
    glimpses = np.array([anchor.glimpse for anchor in anchors])
    return replace(episode, glimpses=as_anchors(glimpses, evidence.labelled.glimpses))


def frequent_only(evidence: Evidence, min_images: int) -> Evidence:
    """Drops the concepts of fewer than `min_images` images, and puts the most frequent first."""
    counts = np.bincount(evidence.mentions[:, 1], minlength=len(evidence.concepts))
    order = np.argsort(-counts, kind="stable")[: (counts >= min_images).sum()]
    moved = np.full(len(counts), -1)
    moved[order] = np.arange(len(order))

    mentions, triplets = evidence.mentions.copy(), evidence.triplets.copy()
    mentions[:, 1], triplets[:, [1, 3]] = moved[mentions[:, 1]], moved[triplets[:, [1, 3]]]
    kept = mentions[:, 1] >= 0
    return evidence._replace(
        concepts=tuple(evidence.concepts[index] for index in order),
        mentions=mentions[kept],
        confidence=evidence.confidence[kept],
        grounded=evidence.grounded[kept],
        triplets=triplets[(triplets >= 0).all(axis=1)],
        tokens=None if evidence.tokens is None else evidence.tokens[kept],
    )


def prototypes(evidence: Evidence, settings: MemorySettings) -> np.ndarray:
    """Returns each concept's prototype [C, Di]: a moving average of group means (Eq. 4).

    The rate starts at 1, 1/2, 1/3 ..., or the first group would outweigh all the others.
    """
    result = np.zeros((len(evidence.concepts), evidence.grounded.shape[1]), np.float32)
    for concept, prototype in enumerate(result):
        supports = evidence.grounded[evidence.mentions[:, 1] == concept]
        groups = np.array_split(supports, max(len(supports) // settings.pool_size, 1))
        for seen, group in enumerate(groups, start=1):
            prototype += max(settings.prototype_rate, 1 / seen) * (group.mean(axis=0) - prototype)
    return result


def _reservoirs(anchors: Sequence[Anchor], shown: np.ndarray, whole_images: bool) -> np.ndarray:
    """Lists (anchor, concept) rows: what most of its images show, or a region anchor's owner."""
    member = np.zeros((len(anchors), shown.shape[1]), dtype=bool)
    for row, anchor in zip(member, anchors, strict=True):
        if whole_images:
            row |= shown[anchor.images].mean(axis=0) > 0.5
        elif anchor.owner >= 0:
            row[anchor.owner] = True
    return np.argwhere(member).astype(np.int32)


def _cooccurrences(shown: np.ndarray) -> np.ndarray:
    together = np.triu(shown.T.astype(np.float32) @ shown, 1)
    pairs = np.argwhere(together >= _MIN_LINK_IMAGES)
    return np.column_stack([pairs, together[tuple(pairs.T)]]).astype(np.int32)


def _edges(triplets: np.ndarray, pool_size: int) -> tuple[np.ndarray, list[np.ndarray]]:
    """Returns the typed edges by falling count, and the images that show each common one."""
    edges, edge_of, counts = np.unique(
        triplets[:, 1:], axis=0, return_inverse=True, return_counts=True
    )
    order = np.argsort(-counts, kind="stable")[: (counts >= _MIN_LINK_IMAGES).sum()]
    common = order[counts[order] >= pool_size]
    shown_by = [triplets[edge_of.ravel() == edge, 0] for edge in common]
    return np.column_stack([edges[order], counts[order]]).astype(np.int32), shown_by
