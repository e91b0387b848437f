"""What a reader is given, and what it yields."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple

from comem_jax.common.errors import UserError
from comem_jax.data.examples import ImageSource, Text

PICKLES = (".pkl", ".pickle", ".npy", ".pt", ".pth")
WARNING = "Warning: "  # starts a note that is more than a choice
LEGACY = "legacy"  # as data.split_column, the rules of runs from before there was that setting
_NAMED = 5  # of the things that are dropped for one reason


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
    split_column: str = ""
    keep_splits: bool = False
    whole_texts: bool = False
    one_task: bool = False

    @classmethod
    def stored_in(cls, source: Mapping[str, Any]) -> "ReadOptions":
        """Those that read the task with this `Task.source` into the splits that it had."""
        options: dict[str, Any] = {"split_column": LEGACY, **source["options"]}
        return cls(**options)

    @property
    def has_other_kind(self) -> bool:
        """Whether `kind` is one that the readers do not know, whose targets are read as is."""
        return self.kind not in ("", "retrieval", "matching", "vqa")

    @property
    def is_legacy(self) -> bool:
        return self.split_column == LEGACY


@dataclass
class Reading:
    """One task being read.

    Attributes:
        notes: each choice that was made on the user's behalf.
        shared: whatever a reader keeps from one of the task's files to the next.
        dropped: how many records and files are left out though nothing is wrong, by the reason.
        examples: the names of the first few of those.
        used: the paths of the files that were read, and of the images that rows name.
        uncaptioned: the file names of the images whose rows are skipped.
        column_values: the first few values in each column that has no role.
        split_column: the one of those that turned out to be the split.
        has_unused_split: whether a note has named something that may be a split, and is not used.
    """

    options: ReadOptions = field(default_factory=ReadOptions)
    notes: list[str] = field(default_factory=list)
    shared: dict[str, Any] = field(default_factory=dict)
    dropped: Counter[str] = field(default_factory=Counter)
    examples: dict[str, list[str]] = field(default_factory=dict)
    used: set[str] = field(default_factory=set)
    uncaptioned: Counter[str] = field(default_factory=Counter)
    column_values: dict[str, set[str]] = field(default_factory=dict)
    split_column: str = ""
    has_unused_split: bool = False

    def drop(self, reason: str, count: int = 1, example: str = "") -> None:
        self.dropped[reason] += count
        if example and len(named := self.examples.setdefault(reason, [])) < _NAMED:
            named.append(example)

    def use(self, *files: Path | str) -> None:
        self.used.update(map(str, files))

    def all_notes(self) -> tuple[str, ...]:
        """The notes, and then one for each reason that something was dropped."""

        def counted(reason: str, count: int) -> str:
            named = self.examples.get(reason, [])
            listing = f" ({', '.join(named)}{' and more' * (count > len(named))})" if named else ""
            return f"{reason}: {count:,}{listing}."

        return *self.notes, *(counted(*item) for item in (+self.dropped).items())

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)

    def note_unused_split(self, text: str) -> None:
        self.has_unused_split = True
        self.note(text)


class Row(NamedTuple):
    """One record of a file. One without an image or a caption is skipped and counted.

    Attributes:
        image: a path as the file spells it, or the image itself if the file holds it.
        place: where the record is in its file, such as "line 3".
        split: "train", "val" or "test", if the record says.
        lacks: what to call the missing value, if it has no texts.
        kind: the kind of task that its texts are for.
    """

    image: str | ImageSource | None
    texts: tuple[Text, ...]
    place: str
    split: str = ""
    lacks: str = "caption"
    kind: str = "retrieval"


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
