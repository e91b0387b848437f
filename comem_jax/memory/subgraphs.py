"""Draws plausible, diverse and connected sets of concepts (Eq. 6 and 7, section 3.3)."""

from collections.abc import Sequence
from functools import cached_property
from itertools import combinations

import igraph
import numpy as np
from scipy.spatial.distance import pdist

from comem_jax.memory.episode import Episode
from comem_jax.memory.graph import ConceptGraph
from comem_jax.memory.settings import SamplerSettings

_CANDIDATES = 12  # how many neighbours of the seed the DPP chooses among
_NPMI_FLOOR = 0.02  # so that an implausible neighbour is rare, not impossible

Pair = tuple[int, int]  # a node and a later one
Edge = tuple[float, int, int, int]  # count, head, relation, tail


class TaskGraph:
    """The part of the concept graph in which one task has anchors, with that task's prototypes.

    Counts come from all tasks, but anchors and prototypes from one, since "green" does not look
    the same in every domain. Nodes are numbered as the episode's concepts are.
    """

    def __init__(self, graph: ConceptGraph, episode: Episode, settings: SamplerSettings) -> None:
        self.whole, self.episode, self.settings = graph, episode, settings
        self.vertices = graph.vertices[episode.task]
        self.anchored = np.flatnonzero(np.bincount(episode.reservoirs[:, 1]))
        named = np.bincount(episode.reservoirs[:, 0], minlength=len(episode.anchors))
        self.unnamed = np.flatnonzero(named == 0)
        self._node_of = np.full(len(graph.concepts), -1)
        self._node_of[self.vertices[self.anchored]] = self.anchored
        counts = graph.counts[self.vertices]
        self._quality = np.sqrt(counts / counts.max(initial=0))
        self._known_candidates: dict[int, tuple[np.ndarray, np.ndarray]] = {}
        self._paths: dict[tuple[int, int], tuple[float, list[int]]] = {}

    # These are costly, so they wait for the first draw, which runs ahead of the device.
    @cached_property
    def graph(self) -> igraph.Graph:
        ends = self._node_of[self.whole.links[self._links]].T.tolist()
        return igraph.Graph(len(self.episode.concepts), zip(*ends, strict=True))

    @cached_property
    def costs(self) -> list[float]:
        """The cost of each link of `graph`."""
        return (1 / (1 + self.whole.typed[self._links])).tolist()

    @cached_property
    def embedded_edges(self) -> dict[tuple[int, ...], int]:
        """The row of each edge that has a stored embedding."""
        embedded = self.episode.edges[: len(self.episode.edge_embeddings), :3].tolist()
        return {tuple(edge): row for row, edge in enumerate(embedded)}

    @cached_property
    def _links(self) -> np.ndarray:
        has_anchors = (self._node_of >= 0)[self.whole.links]
        return np.flatnonzero(has_anchors[:, 0] & has_anchors[:, 1])

    # A subgraph has so few pairs that looking each up is many times faster than a call to NumPy.
    @cached_property
    def _npmi_of(self) -> dict[Pair, float]:
        ends = np.sort(self._node_of[self.whole.links[self._links]]).T.tolist()
        return dict(
            zip(zip(*ends, strict=True), self.whole.npmi[self._links].tolist(), strict=True)
        )

    @cached_property
    def _edges_of(self) -> dict[Pair, list[Edge]]:
        rows = np.flatnonzero(np.isin(self.whole.edge_links, self._links))
        heads, relations, tails = self.whole.edges[rows].T
        columns = (
            self.whole.edge_counts[rows],
            self._node_of[heads],
            relations,
            self._node_of[tails],
        )
        found: dict[Pair, list[Edge]] = {}
        for edge in zip(*(column.tolist() for column in columns), strict=True):
            found.setdefault(_pair(edge[1], edge[3]), []).append(edge)
        return found

    @cached_property
    def _prototypes(self) -> np.ndarray:
        return self.episode.prototypes.astype(np.float32)  # NumPy is slow to widen 16 bits

    @cached_property
    def _bandwidth(self) -> float:
        spread = _square_distances(self.episode.prototypes[:256])  # a sample gives the median
        spread = spread[np.triu(spread > 0)]
        return float(np.median(spread)) if len(spread) else 1.0

    def sample(self, seed: int, rng: np.random.Generator) -> tuple[list[int], bool]:
        """Returns at most `max_nodes` nodes, `seed` first, and whether the proposal won.

        The Metropolis-Hastings step is approximate. It weighs one proposal against another of the
        same seed and size, and leaves out their proposal probabilities, which are intractable.
        """
        size = int(rng.integers(2, self.settings.max_nodes + 1))
        proposal = self._propose(seed, size, rng)
        if not self.settings.metropolis:
            return proposal, True
        current = self._propose(seed, size, rng)
        accepted = -rng.exponential() <= self.log_target(proposal) - self.log_target(current)
        return (proposal if accepted else current), bool(accepted)

    def log_target(self, nodes: Sequence[int]) -> float:
        """Returns log q(S): plausibility (Eq. 6) plus diversity (Eq. 7), where each is on."""
        settings, value = self.settings, 0.0
        if settings.npmi and len(nodes) > 1:
            # NPMI(c; the others) is the mean over the others, so each pair counts twice.
            pairs = sum(self._npmi_of.get(pair, 0.0) for pair in _pairs(nodes))
            value += settings.npmi_weight * 2 * pairs / (len(nodes) - 1)
            value += settings.edge_weight * sum(np.log1p(edge[0]) for edge in self.edges(nodes))
        if settings.dpp:
            value += np.linalg.slogdet(self.kernel(nodes))[1] / 2
        return value

    def kernel(self, nodes: Sequence[int]) -> np.ndarray:
        """Returns the kernel of the determinantal point process (DPP) of Eq. 7."""
        quality = self._quality[list(nodes)]
        distances = _square_distances(self._prototypes[list(nodes)])
        likeness = np.exp(-distances / self._bandwidth)
        return quality[:, None] * (likeness + 1e-9 * np.eye(len(nodes))) * quality

    def prototype_distances(self, nodes: Sequence[int]) -> list[float]:
        """Returns the distance between the unit-length prototypes of every two of `nodes`."""
        looks = self._prototypes[list(nodes)]
        looks /= np.linalg.norm(looks, axis=1, keepdims=True).clip(1e-12)
        return pdist(looks).tolist()

    def edges(self, nodes: Sequence[int]) -> list[Edge]:
        """Lists the edges among `nodes`, most frequent first."""
        found = (edge for pair in _pairs(nodes) for edge in self._edges_of.get(pair, ()))
        return sorted(found, reverse=True)

    def steiner_tree(self, terminals: Sequence[int]) -> list[int]:
        """Lists the terminals, then the nodes that join them cheaply (Kou et al., 1981)."""
        for index, source in enumerate(terminals):
            self._cache_paths(source, terminals[index + 1 :])
        paths = [self._paths[pair] for pair in combinations(terminals, 2)]
        costs = [cost for cost, _ in paths]
        tree = igraph.Graph.Full(len(terminals)).spanning_tree(costs, return_tree=False)
        joining = [node for link in tree for node in paths[link][1]]
        return list(dict.fromkeys([*terminals, *joining]))

    def _propose(self, seed: int, size: int, rng: np.random.Generator) -> list[int]:
        pool, log_weights = self._candidates(seed)
        drawn = pool[np.argsort(-log_weights - rng.gumbel(size=len(pool)))[:_CANDIDATES]]
        nodes = [seed, *drawn.tolist()]
        if self.settings.dpp:
            nodes = [nodes[index] for index in greedy_dpp(self.kernel(nodes), size)]
        terminals = nodes[:size]
        if not self.settings.steiner:
            return terminals
        while len(tree := self.steiner_tree(terminals)) > self.settings.max_nodes:
            terminals.pop()  # the joining nodes count toward the limit
        return tree

    def _candidates(self, seed: int) -> tuple[np.ndarray, np.ndarray]:
        """Returns the nodes that may join `seed`, and their log-weights."""
        if seed not in self._known_candidates:
            if self.settings.steiner:
                pool = np.array(self.graph.neighborhood(seed, order=2, mindist=1), dtype=int)
            else:
                pool = self.anchored[self.anchored != seed]
            npmi = self.whole.npmi_between(self.vertices[seed], self.vertices[pool])
            self._known_candidates[seed] = pool, np.log(self.settings.npmi * npmi + _NPMI_FLOOR)
        return self._known_candidates[seed]

    def _cache_paths(self, source: int, targets: Sequence[int]) -> None:
        if missing := [target for target in targets if (source, target) not in self._paths]:
            found = self.graph.get_shortest_paths(source, missing, self.costs, output="epath")
            for target, links in zip(missing, found, strict=True):
                nodes = [node for link in self.graph.es[links] for node in link.tuple]
                self._paths[source, target] = sum(self.costs[link] for link in links), nodes


def greedy_dpp(kernel: np.ndarray, size: int) -> list[int]:
    """Picks up to `size` rows, row 0 first, each adding the most to the log-determinant.

    After each choice the kernel becomes its Schur complement, whose diagonal holds the gains.
    """
    chosen = [0]
    while len(chosen) < min(size, len(kernel)):
        column = kernel[chosen[-1]]
        kernel = kernel - np.outer(column, column) / column[chosen[-1]]
        gains = kernel.diagonal().copy()
        gains[chosen] = -np.inf
        chosen.append(int(gains.argmax()))
    return chosen


def _pairs(nodes: Sequence[int]) -> list[Pair]:
    return [_pair(*two) for two in combinations(nodes, 2)]


def _pair(first: int, second: int) -> Pair:
    return (first, second) if first < second else (second, first)


def _square_distances(points: np.ndarray) -> np.ndarray:
    points = points.astype(np.float64)
    gram = points @ points.T
    return np.maximum(gram.diagonal()[:, None] + gram.diagonal() - 2 * gram, 0)
