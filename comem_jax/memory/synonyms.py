"""Merges concepts that read alike and look alike."""

from collections.abc import Callable, Mapping, Sequence

import igraph
import numpy as np

from comem_jax.common.records import Concept, Evidence


def find_synonyms(
    concepts: Sequence[Concept],
    first_new: int,
    prompts: np.ndarray,
    prototypes: np.ndarray,
    text_cosine: float,
    prototype_cosine: float,
) -> dict[Concept, Concept]:
    """Maps each concept from `first_new` on to the first of its group.

    Two concepts of one kind are joined when their `prompts` [C, J] and their `prototypes` [C, Di]
    are both close. Groups are the connected components of that relation, as in union-find. They
    are grown from the new concepts, so most pairs of old ones are never compared.
    """
    kinds = np.array([concept.kind for concept in concepts])
    text_cosines, image_cosines = _centred_cosines(prompts), _centred_cosines(prototypes)
    groups, reached = igraph.Graph(len(concepts)), np.arange(len(concepts)) >= first_new
    frontier = np.flatnonzero(reached)
    while len(frontier):
        close = text_cosines(frontier, slice(None)) >= text_cosine
        others = np.flatnonzero(close.any(axis=0))
        close = close[:, others] & (kinds[frontier, None] == kinds[others])
        rows, columns = np.nonzero(close & (image_cosines(frontier, others) >= prototype_cosine))
        groups.add_edges(np.column_stack([frontier[rows], others[columns]]).tolist())
        frontier = np.unique(others[columns][~reached[others[columns]]])
        reached[frontier] = True
    group_of = np.array(groups.connected_components().membership)
    firsts = np.unique(group_of, return_index=True)[1][group_of]
    return {concepts[new]: concepts[firsts[new]] for new in range(first_new, len(concepts))}


def rename(evidence: Evidence, names: Mapping[Concept, Concept]) -> Evidence:
    """Gives concepts their merged names. An image still counts once for a concept or an edge."""
    renamed = [names.get(concept, concept) for concept in evidence.concepts]
    position = {concept: index for index, concept in enumerate(dict.fromkeys(renamed))}
    moved = np.array([position[concept] for concept in renamed], dtype=int)

    mentions, triplets = evidence.mentions.copy(), evidence.triplets.copy()
    mentions[:, 1], triplets[:, [1, 3]] = moved[mentions[:, 1]], moved[triplets[:, [1, 3]]]
    mentions, first = np.unique(mentions, axis=0, return_index=True)
    return evidence._replace(
        concepts=tuple(position),
        mentions=mentions,
        confidence=evidence.confidence[first],
        grounded=evidence.grounded[first],
        triplets=np.unique(triplets[triplets[:, 1] != triplets[:, 3]], axis=0),
    )


def _centred_cosines(vectors: np.ndarray) -> Callable[..., np.ndarray]:
    """Compares rows of `vectors` without their mean, which can make every cosine near 1."""
    mean = vectors.mean(axis=0, dtype=np.float32)

    def cosines(rows: np.ndarray, columns: np.ndarray | slice) -> np.ndarray:
        left, right = vectors[rows] - mean, vectors[columns] - mean
        lengths = [np.sqrt(np.einsum("nd,nd->n", side, side)).clip(1e-12) for side in (left, right)]
        return left @ right.T / np.outer(*lengths)

    return cosines
