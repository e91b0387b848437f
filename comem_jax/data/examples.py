"""Defines what the readers give: examples, and the tasks that they make up."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Protocol

Scoring = Literal["vqa", "vqacl", "normalised", "tdiuc"]  # `tasks/answers.py` has each one's rules
Triplets = tuple[tuple[str, str, str], ...]  # each is (head, relation, tail)
CLASSIFICATION = "classification"  # the kind whose examples each have one prompt and one `Label`
SEGMENTATION = "segmentation"  # the kind whose examples each have one `Mask`


class ImageSource(Protocol):
    """Anything that yields an encoded image on demand. A `pathlib.Path` is one."""

    @property
    def name(self) -> str:
        """A name that stays the same wherever the data is moved, since splits are made by it."""

    def read_bytes(self) -> bytes: ...


class Truth(NamedTuple):
    """The target of a statement: whether it is true of its image."""

    true: bool
    foil: str = ""  # the false statement that a true one is paired with, which the image also has


class Answers(NamedTuple):
    """The target of a question: the answers that people gave, as they spelled them."""

    given: tuple[str, ...]
    question_type: str = ""
    answer_type: str = ""
    scoring: Scoring = "normalised"


class Label(NamedTuple):
    """The target of a prompt: the readable name of its image's class."""

    name: str


class Mask(NamedTuple):
    """The target of an image to segment. `masks/packing.py` makes one, and reads it."""

    classes: tuple[str, ...]  # the readable names of all that its task labels
    height: int
    width: int
    runs: str


class Example(NamedTuple):
    """An image with all of its texts. A target is what the data says is right for a text."""

    image: ImageSource
    texts: tuple[str, ...]
    targets: tuple[Any, ...] = ()  # one for each text; empty for retrieval
    triplets: tuple[Triplets | None, ...] = ()  # one for each text; empty if the data gives none

    @property
    def pairs(self) -> Iterator[tuple[str, Any]]:
        """Each text with its target, which is None if the example has no targets."""
        return zip(self.texts, self.targets or (None,) * len(self.texts), strict=True)


class Annotated(NamedTuple):
    """A text with what the data says about it, on its way from a reader into an `Example`."""

    text: str
    target: Any = None
    triplets: Triplets | None = None


Text = str | Annotated


def with_foil(true: str, false: str) -> list[Annotated]:
    """Pairs a true statement with the false one that is its foil."""
    return [Annotated(true, Truth(True, false)), Annotated(false, Truth(False))]


def example_of(image: ImageSource, texts: Sequence[Text]) -> Example:
    """Makes an example of the texts that a reader found for an image."""
    if Annotated not in map(type, texts):
        return Example(image, tuple(texts))  # type: ignore[arg-type]
    annotated = (Annotated(text) if isinstance(text, str) else text for text in texts)
    plain, targets, triplets = zip(*annotated, strict=True)
    return Example(
        image, plain, () if targets[0] is None else targets, triplets if any(triplets) else ()
    )


class Origin(NamedTuple):
    """What the user is told about how a task's files were read."""

    format: str = ""
    notes: tuple[str, ...] = ()  # the choices that were made on the user's behalf
    skipped: tuple[str, ...] = ()  # each image or row that cannot be used, with the cause
    usable: int = 0  # how many images were opened and found whole
    ignored: tuple[tuple[str, int], ...] = ()  # how many files and records each cause leaves out
    template: str = ""  # what made the prompts, in a task of classes
    folders: tuple[str, ...] = ()  # those outside the task in which a file was read
    classes: tuple[str, ...] = ()  # those that have a folder, even an empty one


@dataclass(frozen=True)
class Task:
    """One step of a stream. A split that the data lacks is empty."""

    name: str
    train: Sequence[Example]
    val: Sequence[Example]
    test: Sequence[Example]
    source: Mapping[str, Any] = field(default_factory=dict)  # how to find it again, as JSON
    origin: Origin = field(default_factory=Origin)
    unseen: Sequence[Example] = ()  # test examples that combine concepts as no training one does
    kind: str = "retrieval"  # or "matching", "vqa" and so on. It says what the targets are.
