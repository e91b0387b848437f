"""Defines what a reader is given, what it yields and what it raises."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, NamedTuple

from comem_jax.common.errors import UserError
from comem_jax.data.examples import CLASSIFICATION, SEGMENTATION, ImageSource, Origin, Text

PICKLES = (".pkl", ".pickle", ".npy", ".pt", ".pth")
WARNING = "Warning: "  # starts a note that is more than a choice
NO_COLUMN = "none"  # as data.split_column, no column or folder of images gives the split
LEGACY = "legacy"  # as data.split_column, the rules of runs from before there was that setting
_NAMED = 5  # of the things that are dropped for one reason

Records = Iterator[tuple[str, Any]]  # a file's entries as it has them, each after its place


@dataclass(frozen=True)
class ReadOptions:
    """The `data` settings that say how to read files. The presets explain each."""

    format: str = ""
    image_column: str = ""
    caption_column: str = ""
    images: str = ""
    encoding: str = ""
    held_out_share: float = 0.1
    held_out_most: int = 5000
    max_skipped_share: float = 0.05
    label_column: str = ""
    kind: str = ""
    split_column: str = ""
    keep_splits: bool = False
    whole_texts: bool = False
    one_task: bool = False
    template: str = ""

    @classmethod
    def stored_in(cls, source: Mapping[str, Any]) -> "ReadOptions":
        """Returns the options that read the task with this `Task.source` as it was first read."""
        options: dict[str, Any] = {"split_column": LEGACY, "held_out_most": 0, **source["options"]}
        return cls(**options)

    def splitting_as(self, source: Mapping[str, Any]) -> "ReadOptions":
        """These options, but with the cap and any legacy rules of the task with this `Task.source`.

        A task that a run has begun or learned must keep its splits, whatever later tasks get.
        """
        if "options" not in source:
            return self
        then = self.stored_in(source)
        return replace(self.legacy if then.is_legacy else self, held_out_most=then.held_out_most)

    @property
    def has_other_kind(self) -> bool:
        """Whether `kind` is one that the readers do not know, whose targets are read as is."""
        return self.kind not in ("", "retrieval", "matching", "vqa", CLASSIFICATION, SEGMENTATION)

    @property
    def unnamed_column(self) -> str:
        """What a value beside an image's name is taken for, in a file that does not say."""
        return "label" if self.kind == CLASSIFICATION and not self.caption_column else "caption"

    @property
    def labelled(self) -> "ReadOptions":
        """These options, but with classes preferred to any texts."""
        return replace(self, kind=CLASSIFICATION)

    @property
    def legacy(self) -> "ReadOptions":
        return replace(self, split_column=LEGACY, held_out_most=0)

    @property
    def is_legacy(self) -> bool:
        return self.split_column == LEGACY


@dataclass
class Reading:
    """The state of one task while it is read, from which its `Origin` is made."""

    options: ReadOptions = field(default_factory=ReadOptions)
    notes: list[str] = field(default_factory=list)  # the choices made on the user's behalf
    skipped: list[str] = field(default_factory=list)  # each row that cannot be used, and why
    dropped: Counter[str] = field(default_factory=Counter)  # what is sound but left out, by cause
    names: dict[str, list[str]] = field(default_factory=dict)  # the first few names of those
    kinds: dict[str, str] = field(default_factory=dict)  # where each kind of row was first seen
    format: str = ""
    used: set[str] = field(default_factory=set)  # the files that were read or that rows name
    outside: set[str] = field(default_factory=set)  # see `Origin.folders`
    folders: set[str] = field(default_factory=set)  # the folders that the images are in
    tops: list[Path] = field(default_factory=list)  # where the task's template may be
    template: str = ""  # the one that made its prompts, if it has classes
    classes: set[str] = field(default_factory=set)  # the names of the classes' folders
    uncaptioned: Counter[str] = field(default_factory=Counter)  # the images of skipped rows
    column_values: dict[str, set[str]] = field(default_factory=dict)  # a few of each spare column
    inferred_column: str = ""  # the spare column that turned out to hold the split
    has_unused_split: bool = False  # a note has named a possible split that is not used
    shared: dict[str, Any] = field(default_factory=dict)  # what readers keep from file to file

    @property
    def kind(self) -> str:
        return next(iter(self.kinds), "retrieval")

    @property
    def split_column(self) -> str:
        return self.inferred_column or self.options.split_column

    @property
    def has_split_column(self) -> bool:
        return self.split_column not in ("", NO_COLUMN, LEGACY)

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)

    def note_unused_split(self, text: str) -> None:
        self.has_unused_split = True
        self.note(text)

    def drop(self, cause: str, count: int = 1, example: str = "") -> None:
        """Counts records or files that are sound but left out. `example` names one of them."""
        self.dropped[cause] += count
        if example and len(named := self.names.setdefault(cause, [])) < _NAMED:
            named.append(example)

    def use(self, *files: Path | str) -> None:
        self.used.update(map(str, files))

    def all_notes(self) -> tuple[str, ...]:
        """Returns the notes, and then one for each cause of leaving something out."""
        notes = list(self.notes)
        for cause, count in (+self.dropped).items():
            named = self.names.get(cause, [])
            listing = f" ({', '.join(named)}{' and more' * (count > len(named))})" if named else ""
            notes.append(f"{cause}: {count:,}{listing}.")
        return tuple(notes)

    def origin(self) -> Origin:
        ignored = tuple((+self.dropped).items())
        notes, skipped = self.all_notes(), tuple(self.skipped)
        return Origin(
            self.format,
            notes,
            skipped,
            ignored=ignored,
            template=self.template,
            folders=tuple(sorted(self.outside)),
            classes=tuple(sorted(self.classes)),
        )


class Row(NamedTuple):
    """An image and its texts, as one record gives them. A row that lacks either is skipped."""

    image: str | ImageSource | None  # a path as the file spells it, or an image that it holds
    texts: Sequence[Text]
    place: str  # where the record is in its file, such as "line 3"
    split: str = ""  # "train", "val" or "test", if the record says
    lacks: str = "caption"  # what to call the missing value, if it has no texts
    kind: str = "retrieval"


class Format(NamedTuple):
    """A way in which datasets are saved. `several` says what the files of one split are: parts
    of it, copies of it, or rivals between which only the user can choose."""

    claims: Callable[[Path], bool]  # whether a file, or a folder of small files, looks like it
    read: Callable[[Path, Reading], Iterator[Row]]
    several: Literal["parts", "copies", "rivals"] = "rivals"
    streamed: bool = False  # the examples go to disk file by file, and none stays in memory
    splits_by_path: bool = True  # a word such as "test" in a file's path names its split
    task_of: Callable[[Path], str] = lambda _: ""  # which of a benchmark's tasks a file is for
    inner_folders: tuple[str, ...] = ()  # those between the dataset's top and its files
    folder_is_a_hint: bool = False  # an image may be elsewhere than in the folder in its name


class BadRecord(ValueError):
    """Says what is wrong with a record, and the fix. Its reader adds the place."""


class NoColumns(BadRecord):
    """A record has no column for the image, or none for the text."""


class NotCaptions(UserError):
    """A file's records lack those columns, so it may well be about something else."""


def refusal(path: Path, place: str, cause: object) -> UserError:
    """Makes the error for a fault at a place in a file."""
    kind = NotCaptions if isinstance(cause, NoColumns) else UserError
    return kind(f"{path}, {place}: {cause}" if place else f"{path}: {cause}")
