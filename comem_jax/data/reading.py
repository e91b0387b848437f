"""What a reader is given, and what it yields."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple

from comem_jax.types import Example, ImageSource, UserError, kind_of

PICKLES = (".pkl", ".pickle", ".npy", ".pt", ".pth")
_ANY_IMAGE = Path()


@dataclass(frozen=True)
class ReadOptions:
    """The `data` settings that say how to read files. `presets/retrieval.py` explains each."""

    format: str = ""
    image_column: str = ""
    caption_column: str = ""
    images: str = ""
    encoding: str = ""
    held_out_share: float = 0.1
    max_skipped_share: float = 0.05
    label_column: str = ""
    kind: str = ""


@dataclass
class Reading:
    """One task being read.

    Attributes:
        notes: each choice that was made on the user's behalf.
        shared: whatever a reader keeps from one of the task's files to the next.
        dropped: how many records a dataset's own rules leave out, by the reason.
    """

    options: ReadOptions = field(default_factory=ReadOptions)
    notes: list[str] = field(default_factory=list)
    shared: dict[str, Any] = field(default_factory=dict)
    dropped: Counter[str] = field(default_factory=Counter)

    def drop(self, reason: str, count: int = 1) -> None:
        self.dropped[reason] += count

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)


class Row(NamedTuple):
    """One record of a file. One without an image or a caption is skipped and counted.

    Attributes:
        image: a path as the file spells it, or the image itself if the file holds it.
        place: where the record is in its file, such as "line 3".
        split: "train", "val" or "test", if the record says.
        lacks: what to call the missing value, if it has no captions.
    """

    image: str | ImageSource | None
    captions: tuple[str, ...]
    place: str
    split: str = ""
    lacks: str = "caption"

    @property
    def kind(self) -> str:
        return kind_of([Example(_ANY_IMAGE, self.captions)]) if self.captions else ""


class Format(NamedTuple):
    """A way in which datasets are saved.

    Attributes:
        claims: whether a file, or a folder of small files, looks like this format.
        several: what files of one split with different names are: "parts" of it, "copies" of it,
            or "rivals", between which only the user can choose.
        streamed: whether to read each file again when it is needed, and keep nothing of it.
        splits_by_path: whether a word such as "test" in a file's path names its split.
        task_of: for a benchmark of several tasks, the one that a file belongs to.
        inner_folders: those that lie between the dataset's top, where its images are, and a file.
        folder_is_a_hint: whether an image may be elsewhere than in the folder that its name has.
    """

    claims: Callable[[Path], bool]
    read: Callable[[Path, Reading], Iterator[Row]]
    several: Literal["parts", "copies", "rivals"] = "rivals"
    streamed: bool = False
    splits_by_path: bool = True
    task_of: Callable[[Path], str] = lambda _: ""
    inner_folders: tuple[str, ...] = ()
    folder_is_a_hint: bool = False


class BadRecord(ValueError):
    """What is wrong with a record, and the fix. Its reader knows where it is."""


class NoColumns(BadRecord):
    """A record that lacks an image or a caption altogether."""


class NotCaptions(UserError):
    """A file of such records, which may well be about something else."""


def refusal(path: Path, place: str, cause: object) -> UserError:
    kind = NotCaptions if isinstance(cause, NoColumns) else UserError
    return kind(f"{path}, {place}: {cause}" if place else f"{path}: {cause}")


def one_caption(text: str) -> tuple[str, ...]:
    """`text` as a row's captions: none if it is blank."""
    return (text,) if (text := text.strip()) else ()
