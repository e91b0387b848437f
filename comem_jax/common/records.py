"""The records that pass between the concepts, the memory and the training step.

Shapes use the same letters everywhere:

    N   images, or pairs in a batch     Di, Dt  widths of image and text features at the cut
    P   regions of an image             D       width of an anchor: Di + Dt if paired, else Di
    C   concepts                        J       width of the joint embedding space
    M   subgraphs in a batch            K, E    nodes and typed edges in a subgraph
    A   anchors                         S       samples drawn from a subgraph
    V   concepts in a replay batch      Q       negatives for an edge
    R   relations in the schema         L       right labels of one pair
"""

import zlib
from typing import Literal, NamedTuple, Protocol

import jax
import numpy as np

Array = np.ndarray | jax.Array  # built on the host, then used on the device
RULED_OUT = -1e9  # the logit of what cannot be chosen; -inf would make a whole row of them NaN


def kind_code(kind: str) -> int:
    """A number that stands for a kind of task on the device, where there are no strings."""
    return zlib.crc32(kind.encode()) >> 1


class ArrayStore(Protocol):
    """A cache, which may lose anything at any time."""

    def get(self, key: str) -> np.ndarray | None: ...

    def put(self, key: str, array: np.ndarray) -> None: ...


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


class LabelledTexts(NamedTuple):
    """A row for each image and each label that its texts have."""

    images: np.ndarray  # [n]
    labels: np.ndarray  # [n]
    features: np.ndarray  # [n, Dt] the mean of those texts
    glimpses: np.ndarray | None = None  # [n, J] the mean of theirs, if a head sees glimpses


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
    tokens: np.ndarray | None = None  # [mentions, few, 2 Di] in segmentation, to make anchors of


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
    glimpses: Array  # [M, A, J] those of the anchors; of width 0 if the memory has none
    anchor_mask: Array  # [M, A] a subgraph with no anchor is padding
    anchor_nodes: Array  # [M, A, K] whether the anchor is in the node's reservoir
    finished: Array  # [M] whether the anchors are from a finished task
    kinds: Array  # [M] that task's kind, as its `kind_code`


class StoredVectors(NamedTuple):
    """Vectors that a run keeps of its data, for `comem audit` to test.

    Attributes:
        task: the position of the task that they are from, if that is known.
        space: what they are made of. `privacy/candidates.py` has each one.
        classes: the class of each, if each is of one.
        are_directions: whether they are directions in which the data varies, and not points.
    """

    task: int | None
    name: str
    vectors: np.ndarray
    space: str = "pairs"
    classes: tuple[str, ...] = ()
    are_directions: bool = False
