"""The records that pass between packages. This module imports nothing from the project.

Shapes use the same letters everywhere:

    N   images, or pairs in a batch     Di, Dt  widths of image and text features at the cut
    P   regions of an image             D       width of an anchor: Di + Dt if paired, else Di
    C   concepts                        J       width of the joint embedding space
    M   subgraphs in a batch            K, E    nodes and typed edges in a subgraph
    A   anchors                         S       samples drawn from a subgraph
    V   concepts in a replay batch      Q       negatives for an edge
    R   relations in the schema         L       right labels of one example
"""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Protocol, Self

import jax
import numpy as np

Array = np.ndarray | jax.Array  # built on the host, then used on the device
KIND_NAMES = ("retrieval", "matching", "vqa")
Scoring = Literal["vqa", "vqacl", "normalised", "tdiuc"]  # `tasks/answers.py` has each one's rules

REPEATED = "repeated captions"  # a retrieval score that is there only if many are


class UserError(Exception):
    """A mistake in the input. Its message names the cause and the fix, and needs no traceback."""


class ImageSource(Protocol):
    """Anything that yields an encoded image on demand. A `pathlib.Path` is one."""

    @property
    def name(self) -> str:
        """The same wherever the data is moved. Splits are made by it."""

    def read_bytes(self) -> bytes: ...


class AnnotatedCaption(str):
    """A caption whose manifest also gives its triplets, as (head, relation, tail)."""

    triplets: tuple[tuple[str, str, str], ...]

    def __new__(cls, text: str, triplets: tuple[tuple[str, str, str], ...] = ()) -> Self:
        caption = super().__new__(cls, text)
        caption.triplets = triplets
        return caption


class Statement(str):
    """A text of a matching task, which is true or false of its image.

    Attributes:
        foil: the false statement that a true one is paired with, which the image also lists.
    """

    true: bool
    foil: str

    def __new__(cls, text: str, true: bool = True, foil: str = "") -> Self:
        statement = super().__new__(cls, text)
        statement.true, statement.foil = true, foil
        return statement


class Question(str):
    """A text of a VQA task, with the answers that people gave, as they spelled them."""

    answers: tuple[str, ...]
    question_type: str
    answer_type: str
    scoring: Scoring

    def __new__(
        cls,
        text: str,
        answers: tuple[str, ...] = (),
        question_type: str = "",
        answer_type: str = "",
        scoring: Scoring = "normalised",
    ) -> Self:
        question = super().__new__(cls, text)
        question.answers, question.scoring = answers, scoring
        question.question_type, question.answer_type = question_type, answer_type
        return question


class Example(NamedTuple):
    """One image and all of its texts: captions, `Statement`s or `Question`s, and never a mix."""

    image: ImageSource
    captions: tuple[str, ...]


def kind_of(examples: Sequence[Example]) -> str:
    """The kind of task that the examples make: one of `KIND_NAMES`."""
    text = examples[0].captions[0] if examples else ""
    return {Statement: "matching", Question: "vqa"}.get(type(text), "retrieval")


class Origin(NamedTuple):
    """What reading a task's files found.

    Attributes:
        notes: the choices that were made on the user's behalf.
        skipped: each image or row that cannot be used, with the cause.
        usable: how many images were opened and found whole.
        ignored: how many files and records are left out for each cause. Each cause has a note.
    """

    format: str = ""
    notes: tuple[str, ...] = ()
    skipped: tuple[str, ...] = ()
    usable: int = 0
    ignored: tuple[tuple[str, int], ...] = ()


@dataclass(frozen=True)
class Task:
    """One step of a stream. A split that the data lacks is empty.

    Attributes:
        unseen: test examples of a combination of concepts that no task of the stream trains on.
    """

    name: str
    train: Sequence[Example]
    val: Sequence[Example]
    test: Sequence[Example]
    source: Mapping[str, Any] = field(default_factory=dict)  # how to find it again, as JSON
    origin: Origin = field(default_factory=Origin)
    unseen: Sequence[Example] = ()

    @property
    def kind(self) -> str:
        return kind_of(self.train or self.test or self.val)


class ArrayStore(Protocol):
    """A cache, which may lose anything at any time."""

    def get(self, key: str) -> np.ndarray | None: ...

    def put(self, key: str, array: np.ndarray) -> None: ...

    def on_behalf_of(self, owner: str) -> AbstractContextManager:
        """Notes which entries are used within this, so that they can be dropped together."""


class Encoder(Protocol):
    """The trunks: from images and texts to features at the cut."""

    @property
    def cache(self) -> ArrayStore: ...

    def images(self, sources: Sequence[ImageSource]) -> np.ndarray:
        """[N, Di]."""

    def regions(self, sources: Sequence[ImageSource]) -> np.ndarray:
        """[N, P, Di]."""

    def texts(self, texts: Sequence[str]) -> np.ndarray:
        """[N, Dt]."""

    def inputs(self, images: Sequence[ImageSource], texts: Sequence[str]) -> Any:
        """What a step needs to encode these pairs itself; None if the trunks are frozen."""


class Concept(NamedTuple):
    """A node of the concept graph. "orange" the colour and "orange" the fruit are two concepts."""

    name: str
    kind: Literal["attribute", "entity"]


class Triplet(NamedTuple):
    """A typed edge (Eq. 1): (red, colour, car) or (man, riding, horse). The tail is an entity."""

    head: Concept
    relation: str
    tail: Concept


class Parse(NamedTuple):
    """What one caption says. `concepts` holds both ends of every triplet, and any bare word."""

    concepts: tuple[Concept, ...]
    triplets: tuple[Triplet, ...]


class Snapshot(NamedTuple):
    """State as a checkpoint stores it: named arrays, and facts that JSON can hold."""

    arrays: dict[str, np.ndarray]
    facts: dict[str, Any]

    @classmethod
    def of(cls, **parts: "Snapshot") -> Self:
        """Several snapshots in one, each under its name."""
        return cls(
            {f"{name}.{key}": a for name, part in parts.items() for key, a in part.arrays.items()},
            {name: part.facts for name, part in parts.items()},
        )

    def with_part(self, name: str, part: "Snapshot") -> Self:
        extra = self.of(**{name: part})
        return self._replace(arrays=self.arrays | extra.arrays, facts=self.facts | extra.facts)

    def part(self, name: str) -> "Snapshot":
        prefix = f"{name}."
        arrays = {k.removeprefix(prefix): a for k, a in self.arrays.items() if k.startswith(prefix)}
        return Snapshot(arrays, self.facts[name])


class PairBatch(NamedTuple):
    """Real image-caption pairs, padded to a fixed size."""

    images: Array  # [N, Di]
    texts: Array  # [N, Dt]
    text_ids: Array  # [N] equal where the caption is the same
    mask: Array  # [N] False on padding


class LabelledBatch(NamedTuple):
    """Real images, each with a statement or a question, padded to a fixed size."""

    images: Array  # [N, Di]
    texts: Array  # [N, Dt]
    labels: Array  # [N, L] the right outputs of the task's head
    credits: Array  # [N, L] what each would earn; 0 on padding
    mask: Array  # [N] False on padding


class LabelledTexts(NamedTuple):
    """A row for each image and each label that its texts have."""

    images: np.ndarray  # [n]
    labels: np.ndarray  # [n]
    features: np.ndarray  # [n, Dt] the mean of those texts


class Evidence(NamedTuple):
    """What the verifier accepted from one task: all that the memory is ever shown.

    A *mention* is one concept verified in one image.
    """

    concepts: tuple[Concept, ...]
    image_features: np.ndarray  # [N, Di]
    text_features: np.ndarray  # [N, Dt] the mean over each image's captions
    mentions: np.ndarray  # [mentions, 2] image, concept
    confidence: np.ndarray  # [mentions] Eq. 3
    grounded: np.ndarray  # [mentions, Di] the regions that show the concept (Eq. 4)
    triplets: np.ndarray  # [triplets, 4] image, head concept, relation, tail concept
    kind: str = "retrieval"
    labelled: LabelledTexts | None = None  # where the texts fall into classes


class SubgraphBatch(NamedTuple):
    """Sampled subgraphs and their anchors. Shapes depend on the settings, never on the graph."""

    vocabulary: Array  # [V] positions in the memory's `concepts`
    vocabulary_mask: Array  # [V]
    nodes: Array  # [M, K] positions in `vocabulary`
    node_mask: Array  # [M, K]
    first_part: Array  # [M, K] splits the nodes in two, for Eq. 15
    edges: Array  # [M, E, 3] head slot in K, relation, tail slot in K
    edge_mask: Array  # [M, E]
    edge_embeddings: Array  # [M, E, D]
    embedded: Array  # [M, E] whether the edge has a stored embedding
    edge_ends: Array  # [M, E, 2] slots in A: an anchor of the head and one of the tail
    negatives: Array  # [M, E, Q, 2] head and tail, as positions in `vocabulary`
    negative_mask: Array  # [M, E, Q]
    anchors: Array  # [M, A, D]
    anchor_mask: Array  # [M, A] a subgraph with no anchor is padding
    anchor_nodes: Array  # [M, A, K] whether the anchor is in the node's reservoir
    finished: Array  # [M] whether the anchors are from a finished task
    kinds: Array  # [M] that task's kind, as a position in `KIND_NAMES`
