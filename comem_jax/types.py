"""The records that pass between packages. This module imports nothing from the project."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, Protocol


class UserError(Exception):
    """A mistake in the input. Its message names the cause and the fix, and needs no traceback."""


class ImageSource(Protocol):
    """Anything that yields an encoded image on demand. A `pathlib.Path` is one."""

    def read_bytes(self) -> bytes: ...


class Example(NamedTuple):
    """One image and all of its captions."""

    image: ImageSource
    captions: tuple[str, ...]


@dataclass(frozen=True)
class Task:
    """One step of a stream. `val` may be empty."""

    name: str
    train: Sequence[Example]
    val: Sequence[Example]
    test: Sequence[Example]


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
