"""The concept graph: every episode's counts, decayed by age and summed, in igraph."""

from collections import defaultdict
from collections.abc import Sequence

import igraph
import numpy as np

from comem_jax.memory.episode import Episode


def build_graph(episodes: Sequence[Episode], half_life: float) -> igraph.Graph:
    """One vertex for each concept, and one link for each pair of concepts seen together.

    Vertices have `concept` and `count`. Links have `together` (images that show both ends),
    `npmi`, `relations` ({(head, relation, tail): count}, in vertex ids; empty for a pair that
    merely co-occurs) and `typed`, the sum of those counts. Counts halve every `half_life` tasks.
    """
    concepts = list(dict.fromkeys(c for episode in episodes for c in episode.concepts))
    vertex = {concept: index for index, concept in enumerate(concepts)}
    counts, images = np.zeros(len(concepts)), 0.0
    together: dict[tuple[int, int], float] = defaultdict(float)
    relations: dict[tuple[int, int], dict] = defaultdict(lambda: defaultdict(float))

    for episode in episodes:
        # The floor keeps the oldest tasks of a very long stream from rounding to nothing.
        weight = max(0.5 ** ((episodes[-1].task - episode.task) / half_life), 1e-12)
        ids = [vertex[concept] for concept in episode.concepts]
        images += weight * episode.images
        counts[ids] += weight * episode.counts
        for first, second, count in episode.cooccurrences.tolist():
            together[_link(ids[first], ids[second])] += weight * count
        for head, relation, tail, count in episode.edges.tolist():
            edge = (ids[head], relation, ids[tail])
            relations[_link(ids[head], ids[tail])][edge] += weight * count

    links = list(together | relations)
    ends = np.reshape(np.array(links, dtype=int), (-1, 2))
    joint = np.array([together[link] for link in links])
    return igraph.Graph(
        len(concepts),
        links,
        vertex_attrs={"concept": concepts, "count": counts.tolist()},
        edge_attrs={
            "together": joint.tolist(),
            "npmi": npmi(joint, counts[ends[:, 0]], counts[ends[:, 1]], images).tolist(),
            "relations": [dict(relations[link]) for link in links],
            "typed": [sum(relations[link].values()) for link in links],
        },
    )


def npmi(together: np.ndarray, first: np.ndarray, second: np.ndarray, images: float) -> np.ndarray:
    """Normalised pointwise mutual information from counts, add-one smoothed, clipped to [0, 1]."""
    joint, p_first, p_second = ((count + 1) / (images + 2) for count in (together, first, second))
    return np.clip(np.log(joint / (p_first * p_second)) / -np.log(joint), 0, 1)


def _link(first: int, second: int) -> tuple[int, int]:
    return min(first, second), max(first, second)
