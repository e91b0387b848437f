"""What one task leaves in the memory, and how that shrinks as later tasks need room."""

from collections import defaultdict
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from itertools import compress
from typing import Any, Self

import numpy as np

from comem_jax.common.budgets import fair_share
from comem_jax.common.records import Concept, StoredVectors
from comem_jax.common.snapshots import Snapshot
from comem_jax.data.examples import CLASSIFICATION, SEGMENTATION

STORED = np.float16


@dataclass(frozen=True)
class Episode:
    """Every vector and count from one task, each with the number of images behind it.

    Concepts, edges and anchors are each sorted with the most valuable first, so that eviction
    only ever cuts a tail.
    """

    task: int  # position in the stream
    domain: str  # the task's name, which later tasks may share
    images: int  # how many the evidence covered
    concepts: tuple[Concept, ...]
    counts: np.ndarray  # [C] images that show each concept
    prototypes: np.ndarray  # [C, Di]
    cooccurrences: np.ndarray  # [pairs, 3] concept, a later concept, images that show both
    edges: np.ndarray  # [edges, 4] head, relation, tail, images that show it
    edge_embeddings: np.ndarray  # [embedded, D] for the first few edges
    anchors: np.ndarray  # [A, D]
    anchor_images: np.ndarray  # [A] images averaged into each
    reservoirs: np.ndarray  # [memberships, 2] anchor, a concept that most of its images show
    kind: str = "retrieval"  # of the task, which says what task head to replay
    glimpses: np.ndarray | None = None  # [A, J] each anchor's, if that head sees glimpses

    @classmethod
    def of_classes(cls, task: int, domain: str, sizes: Mapping[str, int]) -> Self:
        """An episode of names and counts alone, for classes whose vectors a classifier holds."""
        names, nothing = sorted(sizes, key=lambda name: -sizes[name]), np.zeros((0, 0), STORED)
        return cls(
            task=task,
            domain=domain,
            images=sum(sizes.values()),
            concepts=tuple(Concept(name, "entity") for name in names),
            counts=np.array([sizes[name] for name in names], np.int32),
            prototypes=np.zeros((len(names), 0), STORED),
            cooccurrences=np.zeros((0, 3), np.int32),
            edges=np.zeros((0, 4), np.int32),
            edge_embeddings=nothing,
            anchors=nothing,
            anchor_images=np.zeros(0, np.int32),
            reservoirs=np.zeros((0, 2), np.int32),
            kind=CLASSIFICATION,
        )

    @property
    def has_tokens(self) -> bool:
        """Whether its anchors are a decoder's tokens, and not features at the cut."""
        return self.kind == SEGMENTATION

    @property
    def anchor_bytes(self) -> int:
        return self.anchors.nbytes + (0 if self.glimpses is None else self.glimpses.nbytes)

    @property
    def vector_bytes(self) -> int:
        """The size of the vectors, which is what counts against the budget."""
        return self.anchor_bytes + self.prototypes.nbytes + self.edge_embeddings.nbytes

    @property
    def count_bytes(self) -> int:
        """The size of the names and counts, which is reported beside the budget."""
        tables = (self.counts, self.cooccurrences, self.edges, self.anchor_images, self.reservoirs)
        return sum(t.nbytes for t in tables) + sum(len(c.name.encode()) for c in self.concepts)

    def reservoir(self, node: int) -> np.ndarray:
        """Returns the rows of the anchors that serve the concept at position `node`."""
        anchors, starts = self._by_concept
        return anchors[starts[node] : starts[node + 1]]

    def nodes_of(self, anchor: int) -> list[int]:
        """Returns the positions of the concepts that an anchor serves."""
        return self.reservoirs[self.reservoirs[:, 0] == anchor, 1].tolist()

    @cached_property
    def _by_concept(self) -> tuple[np.ndarray, np.ndarray]:
        anchors, nodes = self.reservoirs[np.argsort(self.reservoirs[:, 1], kind="stable")].T
        return anchors, nodes.searchsorted(np.arange(len(self.concepts) + 1))

    def stored_vectors(self) -> list[StoredVectors]:
        anchors, prototypes = ("tokens", "class tokens") if self.has_tokens else ("pairs", "pairs")
        parts = [
            ("token anchors" if self.has_tokens else "anchors", self.anchors, anchors),
            ("prototypes", self.prototypes, prototypes),
            ("edge embeddings", self.edge_embeddings, "pairs"),
            ("glimpses", self.glimpses, "glimpses"),
        ]
        return [
            StoredVectors(self.task, name, vectors, space)
            for name, vectors, space in parts
            if vectors is not None and vectors.size
        ]

    def snapshot(self) -> Snapshot:
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        arrays = {name: value for name, value in values.items() if isinstance(value, np.ndarray)}
        return Snapshot(
            arrays, {n: v for n, v in values.items() if n not in arrays and v is not None}
        )

    def without(
        self,
        concepts: Container[Concept],
        relations: Sequence[int] = (),
        anchors: Sequence[int] = (),
    ) -> Self:
        """Returns a copy without these, or any count or vector that stands for one of them."""
        stays = np.array([concept not in concepts for concept in self.concepts], bool)
        members, owners = self.reservoirs.T
        kept = ~np.isin(np.arange(len(self.anchors)), [*members[~stays[owners]], *anchors])
        node, anchor = np.cumsum(stays, dtype=np.int32) - 1, np.cumsum(kept, dtype=np.int32) - 1

        pairs = self.cooccurrences[stays[self.cooccurrences[:, :2]].all(axis=1)]
        lasts = stays[self.edges[:, [0, 2]]].all(axis=1) & ~np.isin(self.edges[:, 1], relations)
        edges = self.edges[lasts]
        pairs[:, :2], edges[:, [0, 2]] = node[pairs[:, :2]], node[edges[:, [0, 2]]]
        return replace(
            self,
            concepts=tuple(compress(self.concepts, stays)),
            counts=self.counts[stays],
            prototypes=self.prototypes[stays],
            cooccurrences=pairs,
            edges=edges,
            edge_embeddings=self.edge_embeddings[lasts[: len(self.edge_embeddings)]],
            anchors=self.anchors[kept],
            glimpses=None if self.glimpses is None else self.glimpses[kept],
            anchor_images=self.anchor_images[kept],
            reservoirs=np.column_stack([anchor[members], node[owners]])[kept[members]],
        )

    def within(self, budget: int, prototype_share: float, edge_share: float) -> Self:
        """Returns a copy cut to `budget` bytes. Anchors get all that the other vectors leave."""
        if self.vector_bytes <= budget:
            return self
        spare = budget - self.anchor_bytes - int(edge_share * budget)
        prototypes = _first_rows(self.prototypes, max(int(prototype_share * budget), spare))
        kept = len(prototypes)

        edge_survives = np.maximum(self.edges[:, 0], self.edges[:, 2]) < kept
        embeddings = self.edge_embeddings[edge_survives[: len(self.edge_embeddings)]]
        spare = budget - self.anchor_bytes - prototypes.nbytes
        embeddings = _first_rows(embeddings, max(int(edge_share * budget), spare))

        room = budget - prototypes.nbytes - embeddings.nbytes  # for the anchors and their glimpses
        anchors = _first_rows(self.anchors, room * self.anchors.nbytes // max(self.anchor_bytes, 1))
        return replace(
            self,
            concepts=self.concepts[:kept],
            counts=self.counts[:kept].copy(),
            prototypes=prototypes,
            cooccurrences=self.cooccurrences[self.cooccurrences[:, 1] < kept],
            edges=self.edges[edge_survives],
            edge_embeddings=embeddings,
            anchors=anchors,
            glimpses=None if self.glimpses is None else self.glimpses[: len(anchors)].copy(),
            anchor_images=self.anchor_images[: len(anchors)].copy(),
            reservoirs=self.reservoirs[(self.reservoirs < (len(anchors), kept)).all(axis=1)],
        )


def packed(episodes: Sequence[Episode]) -> Snapshot:
    return Snapshot.of(**{f"task{episode.task}": episode.snapshot() for episode in episodes})


def unpacked(snapshot: Snapshot) -> list[Episode]:
    episodes = []
    for arrays, facts in map(snapshot.part, snapshot.facts):
        values: dict[str, Any] = facts | arrays
        values["concepts"] = tuple(Concept(*concept) for concept in facts["concepts"])
        episodes.append(Episode(**values))
    return sorted(episodes, key=lambda episode: episode.task)


def _first_rows(vectors: np.ndarray, budget: int) -> np.ndarray:
    kept = vectors[: budget // (vectors.shape[1] * vectors.itemsize)]
    # A slice keeps the evicted rows alive, but a copy at every write would cost the whole memory.
    held = getattr(kept.base, "nbytes", np.inf)
    return kept if kept.nbytes > 0.9 * held else kept.copy()


def byte_shares(episodes: Sequence[Episode], budget: int) -> list[int]:
    """Gives each episode its bytes. Domains share the budget equally, however often each came."""
    sizes = defaultdict(list)
    for episode in episodes:
        sizes[episode.domain].append(episode.vector_bytes)
    share = fair_share([sum(steps) for steps in sizes.values()], budget)
    return [fair_share(sizes[episode.domain], share) for episode in episodes]
