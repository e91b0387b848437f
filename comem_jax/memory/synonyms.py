"""Merges concepts that read alike and look alike."""

from collections.abc import Mapping, Sequence

import igraph
import numpy as np

from comem_jax.types import Concept, Evidence


def find_synonyms(
    concepts: Sequence[Concept],
    prompts: np.ndarray,
    prototypes: np.ndarray,
    text_cosine: float,
    prototype_cosine: float,
) -> dict[Concept, Concept]:
    """Maps each concept to the first of its group.

    Two concepts of one kind are joined when their `prompts` [C, J] and their `prototypes` [C, Di]
    are both close. Groups are the connected components of that relation, as in union-find.
    """
    kinds = np.array([concept.kind for concept in concepts])
    close = (_cosines(prompts) >= text_cosine) & (_cosines(prototypes) >= prototype_cosine)
    links = np.argwhere(np.triu(close & (kinds[:, None] == kinds[None]), 1))
    groups = igraph.Graph(len(concepts), links.tolist()).connected_components()
    return {concepts[member]: concepts[min(group)] for group in groups for member in group}


def rename(evidence: Evidence, names: Mapping[Concept, Concept]) -> Evidence:
    """`evidence` under the merged names. An image still counts once for a concept or an edge."""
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


def _cosines(vectors: np.ndarray) -> np.ndarray:
    # What all share is taken out first. It differs by model, and can make every cosine near 1.
    vectors = vectors - vectors.mean(axis=0, dtype=np.float32)
    unit = vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12)
    return unit @ unit.T
