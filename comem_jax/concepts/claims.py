"""What a task's captions say about its images, as index tables for the verifier to check."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from comem_jax.common.records import Concept, Parse
from comem_jax.concepts.schema import RELATIONS, Relation


def prompt(concept: Concept) -> str:
    """Returns the text that stands for a concept: the paper's p(c)."""
    return f"a photo of {concept.name}"


class Claims(NamedTuple):
    """What captions claim. The verifier scores *columns*: the concepts, then the relations."""

    images: int
    concepts: tuple[Concept, ...]
    relations: tuple[Relation, ...]
    mentions: np.ndarray  # [mentions, 2] image, concept
    triplets: np.ndarray  # [triplets, 4] image, head concept, relation, tail concept

    @property
    def prompts(self) -> list[str]:
        """The text that stands for each column."""
        return [*map(prompt, self.concepts), *(relation.prompt for relation in self.relations)]

    @property
    def types(self) -> np.ndarray:
        """Each column's type: "attribute", "entity" or "relation"."""
        return np.array([*(c.kind for c in self.concepts), *["relation"] * len(self.relations)])

    @property
    def triplet_columns(self) -> np.ndarray:
        """[triplets, 3] the columns of each triplet's head, relation and tail."""
        return self.triplets[:, 1:] + (0, len(self.concepts), 0)

    @property
    def mentioned(self) -> np.ndarray:
        """[N, columns] whether any caption of the image has the concept or relation."""
        table = np.zeros((self.images, len(self.concepts) + len(self.relations)), dtype=bool)
        table[tuple(self.mentions.T)] = True
        table[self.triplets[:, :1], self.triplet_columns] = True
        return table


def read_claims(
    per_image: Sequence[Sequence[Parse]],
    min_images: int,
    max_concepts: int,
    relations: Sequence[Relation] = RELATIONS,
) -> Claims:
    """Collects the claims about the most frequent concepts from each image's parsed captions."""
    slots = {relation.name: slot for slot, relation in enumerate(relations)}
    mentioned = [sorted({c for parse in image for c in parse.concepts}) for image in per_image]
    counts = Counter(concept for concepts in mentioned for concept in concepts)
    frequent = [concept for concept, n in counts.most_common(max_concepts) if n >= min_images]
    index = {concept: position for position, concept in enumerate(frequent)}

    mentions = [
        (image, index[concept])
        for image, concepts in enumerate(mentioned)
        for concept in concepts
        if concept in index
    ]
    triplets = {
        (image, index[head], slots[relation], index[tail])
        for image, image_parses in enumerate(per_image)
        for parse in image_parses
        for head, relation, tail in parse.triplets
        if head in index and tail in index
    }
    mention_rows = np.array(mentions, dtype=int).reshape(-1, 2)
    triplet_rows = np.array(sorted(triplets), dtype=int).reshape(-1, 4)
    return Claims(len(per_image), tuple(frequent), tuple(relations), mention_rows, triplet_rows)
