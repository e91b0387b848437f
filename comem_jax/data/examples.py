"""What the readers give: examples, and the tasks that they make up."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Protocol

Scoring = Literal["vqa", "vqacl", "normalised", "tdiuc"]  # `tasks/answers.py` has each one's rules
Triplets = tuple[tuple[str, str, str], ...]  # each is (head, relation, tail)


class ImageSource(Protocol):
    """Anything that yields an encoded image on demand. A `pathlib.Path` is one."""

    @property
    def name(self) -> str:
        """The same wherever the data is moved. Splits are made by it."""

    def read_bytes(self) -> bytes: ...


class Truth(NamedTuple):
    """The target of a statement: whether it is true of its image.

    Attributes:
        foil: the false statement that a true one is paired with, which the image also lists.
    """

    true: bool
    foil: str = ""


class Answers(NamedTuple):
    """The target of a question: the answers that people gave, as they spelled them."""

    given: tuple[str, ...]
    question_type: str = ""
    answer_type: str = ""
    scoring: Scoring = "normalised"


class Example(NamedTuple):
    """An image with all of its texts.

    Attributes:
        targets: what the data says is right for each text. It is empty for retrieval.
        triplets: those that the data gives for each text, or None. It is empty if no text has any.
    """

    image: ImageSource
    texts: tuple[str, ...]
    targets: tuple[Any, ...] = ()
    triplets: tuple[Triplets | None, ...] = ()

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
        kind: such as "retrieval", "matching" or "vqa". It says what the targets are.
    """

    name: str
    train: Sequence[Example]
    val: Sequence[Example]
    test: Sequence[Example]
    source: Mapping[str, Any] = field(default_factory=dict)  # how to find it again, as JSON
    origin: Origin = field(default_factory=Origin)
    unseen: Sequence[Example] = ()
    kind: str = "retrieval"
