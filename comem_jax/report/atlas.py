"""A saved memory, as people read it: its concepts, their neighbours and their anchors."""

import difflib
from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np

from comem_jax.common.errors import UserError
from comem_jax.common.snapshots import Snapshot
from comem_jax.data.labels import readable
from comem_jax.memory import ConceptMemory, MemorySettings
from comem_jax.memory.graph import ConceptGraph
from comem_jax.model.classes import Classes
from comem_jax.model.classifiers.prototypes import Prototypes


class Appearance(NamedTuple):
    """What one task has stored of a concept."""

    task: int  # its position
    images: int
    anchors: list[int]  # rows of that task's anchors


class Neighbour(NamedTuple):
    vertex: int
    images: int  # that show both, or the commonest edge between them if that is more
    phrases: list[str]  # the typed edges between the two, in words


class Atlas:
    """Looks up a memory's concepts. Counts are of images, over all tasks, and never decayed."""

    def __init__(
        self, memory: ConceptMemory, relations: Sequence[str], classes: Classes | None = None
    ) -> None:
        classifier = classes and classes.classifier
        self.domains = classifier.domains if isinstance(classifier, Prototypes) else ()
        self.classifier_bytes = classifier.nbytes if classifier else 0
        self.memory, self.concepts = memory, memory.concepts
        self.relations = relations  # the names of the schema's relations
        self.episodes = {episode.task: episode for episode in memory.episodes}
        self.graph = ConceptGraph(memory.episodes, half_life=np.inf)

    @classmethod
    def of(cls, checkpoint: Snapshot, settings: MemorySettings) -> Self | None:
        """Reads the memory in a checkpoint, or returns None if its method has no graph."""
        method = checkpoint.part("trainer").part("method")
        if "memory" not in method.facts:
            return None
        memory = ConceptMemory(settings)
        memory.restore(method.part("memory"))
        relations = [name for name, *_ in method.facts["extractor"]["relations"]]
        return cls(memory, relations, Classes.stored_in(checkpoint.part("trainer")))

    def find(self, name: str) -> list[int]:
        """Returns the vertices with that name: an attribute, an entity, or both."""
        names = [concept.name.casefold() for concept in self.concepts]
        spellings = name.strip().casefold(), readable(name).casefold()
        if found := [vertex for vertex, own in enumerate(names) if own in spellings]:
            return found
        close = difflib.get_close_matches(name.casefold(), dict.fromkeys(names))
        hint = f"Did you mean: {', '.join(close)}?" if close else "`comem memory --csv` lists them."
        raise UserError(f"The memory has no concept {name!r}. {hint}")

    @cached_property
    def appearances(self) -> list[list[Appearance]]:
        """For each vertex, what each task stored of it, oldest first."""
        found: list[list[Appearance]] = [[] for _ in self.concepts]
        for task, episode in self.episodes.items():
            for node, vertex in enumerate(self.graph.vertices[task].tolist()):
                anchors = episode.reservoir(node).tolist()
                found[vertex].append(Appearance(task, int(episode.counts[node]), anchors))
        return found

    def main_task(self, vertex: int) -> int:
        """Returns the task in which the most images show the concept."""
        return max(self.appearances[vertex], key=lambda each: each.images).task

    def phrase(self, head: int, relation: int, tail: int) -> str:
        """Puts an edge into words, such as "red car" or "man riding horse"."""
        first, second = self.concepts[head], self.concepts[tail]
        middle = [] if first.kind == "attribute" else [self.relations[relation]]
        return " ".join([first.name, *middle, second.name])

    def neighbours(self, vertex: int, most: int) -> list[Neighbour]:
        """Lists the concepts that are seen with `vertex` most often."""
        ends, starts = self._by_vertex
        rows = ends[starts[vertex] : starts[vertex + 1]][:most].tolist()
        return [Neighbour(other, images, self.phrases[link]) for _, other, images, link in rows]

    def degree(self, vertex: int) -> int:
        return int(np.diff(self._by_vertex[1][vertex : vertex + 2])[0])

    @cached_property
    def link_images(self) -> np.ndarray:
        """Each link's number of images [L], counted as `Neighbour.images` is."""
        images = self.graph.together.copy()
        np.maximum.at(images, self.graph.edge_links, self.graph.edge_counts)
        return images.round().astype(int)

    @cached_property
    def phrases(self) -> list[list[str]]:
        """Each link's typed edges in words, the commonest first."""
        graph, found = self.graph, [list[str]() for _ in self.graph.links]
        order = np.argsort(-graph.edge_counts, kind="stable")
        for link, edge in zip(graph.edge_links[order], graph.edges[order].tolist(), strict=True):
            if (phrase := self.phrase(*edge)) not in found[link]:
                found[link].append(phrase)
        return found

    @cached_property
    def _by_vertex(self) -> tuple[np.ndarray, Any]:
        """Rows of vertex, neighbour, images and link, sorted; and where each vertex's start."""
        links = self.graph.links
        facts = np.column_stack([self.link_images, np.arange(len(links))])
        ends = np.concatenate([np.column_stack([side, facts]) for side in (links, links[:, ::-1])])
        ends = ends[np.lexsort((-ends[:, 2], ends[:, 0]))]
        return ends, ends[:, 0].searchsorted(np.arange(len(self.concepts) + 1))
