"""What the readers give: examples, and the tasks that they make up."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Protocol, Self

Scoring = Literal["vqa", "vqacl", "normalised", "tdiuc"]  # `tasks/answers.py` has each one's rules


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
