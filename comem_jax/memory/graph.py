"""The concept graph: every episode's counts, decayed by age and summed, as sorted tables."""

from collections.abc import Sequence

import numpy as np

from comem_jax.memory.episode import Episode


class ConceptGraph:
    """One vertex for each concept, and one link for each pair of concepts seen together.

    A link may carry typed edges. Counts halve every `half_life` tasks.

    Attributes:
        concepts: the vertices.
        counts: [C] images that show each.
        vertices: by task, the vertex of each of its episode's concepts.
        links: [L, 2] a vertex and a later one, sorted.
        together: [L] images that show both.
        npmi: [L] how much more often than by chance they are seen together, from 0 to 1.
        typed: [L] the sum of the counts of its edges; 0 for a pair that merely co-occurs.
        edges: [E, 3] head, relation and tail, sorted by link.
        edge_links, edge_counts: [E] the link of each, and the images that show it.
    """

    def __init__(self, episodes: Sequence[Episode], half_life: float) -> None:
        self.concepts = list(dict.fromkeys(c for episode in episodes for c in episode.concepts))
        vertex = {concept: index for index, concept in enumerate(self.concepts)}
        self.vertices = {e.task: np.array([vertex[c] for c in e.concepts], int) for e in episodes}
        self.counts, images = np.zeros(len(vertex)), 0.0
        rows = [(np.zeros(0, int),) * 3 + (np.zeros(0),)]
        for episode in episodes:
            # The floor keeps the oldest tasks of a very long stream from rounding to nothing.
            weight = max(0.5 ** ((episodes[-1].task - episode.task) / half_life), 1e-12)
            ids, pairs, edges = self.vertices[episode.task], episode.cooccurrences, episode.edges
            images += weight * episode.images
            self.counts[ids] += weight * episode.counts
            untyped = np.full(len(pairs), -1)
            rows.append((ids[pairs[:, 0]], untyped, ids[pairs[:, 1]], weight * pairs[:, 2]))
            rows.append((ids[edges[:, 0]], edges[:, 1], ids[edges[:, 2]], weight * edges[:, 3]))
        heads, relations, tails, counts = map(np.concatenate, zip(*rows, strict=True))

        self._keys, link_of = np.unique(self._key(heads, tails), return_inverse=True)
        first, second = np.divmod(self._keys, len(vertex))
        self.links, is_typed = np.column_stack([first, second]), relations >= 0
        self.together = np.bincount(link_of, counts * ~is_typed)
        self.npmi = npmi(self.together, self.counts[first], self.counts[second], images)
        self.typed = np.bincount(link_of, counts * is_typed)

        sizes = (max(len(self.links), 1), relations.max(initial=0) + 1, 2)
        found = link_of[is_typed], relations[is_typed], (heads > tails)[is_typed]
        codes, edge_of = np.unique(np.ravel_multi_index(found, sizes), return_inverse=True)
        self.edge_links, relation, flipped = np.unravel_index(codes, sizes)
        head, tail = (self.links[self.edge_links, side] for side in (flipped, 1 - flipped))
        self.edges = np.column_stack([head, relation, tail])
        self.edge_counts = np.bincount(edge_of, counts[is_typed])

    def npmi_between(self, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        """Returns the NPMI of each pair of vertices, or 0 where they have no link."""
        links, exists = self._find(first, second)
        values = np.zeros(len(links))
        values[exists] = self.npmi[links[exists]]
        return values

    def _find(self, first: np.ndarray, second: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        keys = self._key(first, second)
        links = self._keys.searchsorted(keys)
        return links, links < self._keys.searchsorted(keys, "right")

    def _key(self, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        return np.minimum(first, second) * len(self.concepts) + np.maximum(first, second)


def npmi(together: np.ndarray, first: np.ndarray, second: np.ndarray, images: float) -> np.ndarray:
    """Normalised pointwise mutual information from counts, add-one smoothed, clipped to [0, 1]."""
    joint, p_first, p_second = ((count + 1) / (images + 2) for count in (together, first, second))
    return np.clip(np.log(joint / (p_first * p_second)) / -np.log(joint), 0, 1)
