"""Draws plausible, diverse and connected sets of concepts (Eq. 6 and 7, section 3.3)."""

from collections.abc import Sequence
from itertools import combinations

import igraph
import numpy as np

from comem_jax.memory.episode import Episode
from comem_jax.memory.settings import SamplerSettings

_CANDIDATES = 12  # how many neighbours of the seed the DPP chooses among
_NPMI_FLOOR = 0.02  # so that an implausible neighbour is rare, not impossible


class TaskGraph:
    """The part of the concept graph in which one task has anchors, with that task's prototypes.

    Counts come from all tasks, but anchors and prototypes from one, since "green" does not look
    the same in every domain. Nodes are numbered as the episode's concepts are.
    """

    def __init__(self, graph: igraph.Graph, episode: Episode, settings: SamplerSettings) -> None:
        self.episode, self.settings = episode, settings
        vertex = {concept: index for index, concept in enumerate(graph.vs["concept"])}
        self.vertices = np.array([vertex[concept] for concept in episode.concepts], dtype=int)
        self.reservoirs: list[list[int]] = [[] for _ in episode.concepts]
        self.anchor_nodes: list[list[int]] = [[] for _ in episode.anchors]
        for anchor, node in episode.reservoirs.tolist():
            self.reservoirs[node].append(anchor)
            self.anchor_nodes[anchor].append(node)
        self.unnamed = [anchor for anchor, nodes in enumerate(self.anchor_nodes) if not nodes]
        self.anchored = np.unique(episode.reservoirs[:, 1])
        embedded = episode.edges[: len(episode.edge_embeddings), :3].tolist()
        self.embedded_edges = {tuple(edge): row for row, edge in enumerate(embedded)}

        node_of = {int(self.vertices[node]): int(node) for node in self.anchored}
        links = graph.es.select(_within=list(node_of))
        ends = [(node_of[link.source], node_of[link.target]) for link in links]
        self.graph = igraph.Graph(len(episode.concepts), ends)
        self.graph.es["cost"] = [1 / (1 + link["typed"]) for link in links]
        self._npmi: list[dict[int, float]] = [{} for _ in episode.concepts]
        self._edges: dict[tuple[int, int], list[tuple[float, int, int, int]]] = {}
        for (first, second), link in zip(ends, links, strict=True):
            self._npmi[first][second] = self._npmi[second][first] = link["npmi"]
            self._edges[min(first, second), max(first, second)] = [
                (count, node_of[head], relation, node_of[tail])
                for (head, relation, tail), count in link["relations"].items()
            ]

        counts = np.array(graph.vs["count"])[self.vertices]
        self._quality = np.sqrt(counts / counts.max(initial=0))
        self._prototypes = episode.prototypes.astype(np.float64)
        spread = _square_distances(self._prototypes[:256])  # a sample is enough for a median
        self._bandwidth = float(np.median(spread[spread > 0])) if (spread > 0).any() else 1.0
        self._pools: dict[int, tuple[np.ndarray, np.ndarray]] = {}
        self._paths: dict[tuple[int, int], tuple[float, list[int]]] = {}

    def sample(self, seed: int, rng: np.random.Generator) -> tuple[list[int], bool]:
        """At most `max_nodes` nodes, `seed` first, and whether the proposal was accepted.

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
        """log q(S): plausibility (Eq. 6) plus diversity (Eq. 7), as far as each is switched on."""
        settings, value = self.settings, 0.0
        if settings.npmi and len(nodes) > 1:
            # NPMI(c; the others) is the mean over the others, so each pair counts twice.
            pairs = sum(self._npmi[a].get(b, 0.0) for a, b in combinations(nodes, 2))
            value += settings.npmi_weight * 2 * pairs / (len(nodes) - 1)
            value += settings.edge_weight * sum(np.log1p(edge[0]) for edge in self.edges(nodes))
        if settings.dpp:
            value += np.linalg.slogdet(self.kernel(nodes))[1] / 2
        return value

    def kernel(self, nodes: Sequence[int]) -> np.ndarray:
        """The DPP kernel of Eq. 7."""
        quality = self._quality[list(nodes)]
        likeness = np.exp(-_square_distances(self._prototypes[list(nodes)]) / self._bandwidth)
        return quality[:, None] * (likeness + 1e-9 * np.eye(len(nodes))) * quality

    def edges(self, nodes: Sequence[int]) -> list[tuple[float, int, int, int]]:
        """The typed edges among `nodes` as (count, head, relation, tail), most frequent first."""
        pairs = combinations(sorted(nodes), 2)
        return sorted((edge for pair in pairs for edge in self._edges.get(pair, ())), reverse=True)

    def steiner_tree(self, terminals: Sequence[int]) -> list[int]:
        """The terminals, then the nodes that join them in a cheap tree (Kou et al., 1981)."""
        paths = [self._path(*pair) for pair in combinations(terminals, 2)]
        tree = igraph.Graph.Full(len(terminals)).spanning_tree(
            [cost for cost, _ in paths], return_tree=False
        )
        return list(
            dict.fromkeys([*terminals, *(node for link in tree for node in paths[link][1])])
        )

    def _propose(self, seed: int, size: int, rng: np.random.Generator) -> list[int]:
        pool, log_weights = self._pool(seed)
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

    def _pool(self, seed: int) -> tuple[np.ndarray, np.ndarray]:
        """The nodes that may join `seed`, and their log-weights."""
        if seed not in self._pools:
            if self.settings.steiner:
                pool = np.array(self.graph.neighborhood(seed, order=2, mindist=1), dtype=int)
            else:
                pool = self.anchored[self.anchored != seed]
            npmi = np.array([self._npmi[seed].get(node, 0.0) for node in pool.tolist()])
            self._pools[seed] = pool, np.log(self.settings.npmi * npmi + _NPMI_FLOOR)
        return self._pools[seed]

    def _path(self, source: int, target: int) -> tuple[float, list[int]]:
        if (source, target) not in self._paths:
            links = self.graph.es[
                self.graph.get_shortest_path(source, target, "cost", output="epath")
            ]
            nodes = [node for link in links for node in link.tuple]
            self._paths[source, target] = sum(links["cost"]), nodes
        return self._paths[source, target]


def greedy_dpp(kernel: np.ndarray, size: int) -> list[int]:
    """Up to `size` rows, row 0 first, each adding the most to the log-determinant.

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


def _square_distances(points: np.ndarray) -> np.ndarray:
    gram = points @ points.T
    return np.maximum(gram.diagonal()[:, None] + gram.diagonal() - 2 * gram, 0)
