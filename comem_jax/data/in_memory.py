"""Examples from Python objects: rows of an image and its texts, and tables."""

import io
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from comem_jax.common.errors import UserError
from comem_jax.data.collecting import keep_held_out_apart
from comem_jax.data.examples import (
    Annotated,
    Answers,
    ImageSource,
    Origin,
    Task,
    Text,
    Truth,
    example_of,
)
from comem_jax.data.files.locating import ImageLocator, Place
from comem_jax.data.images import BadImage, as_viewed
from comem_jax.data.reading import Reading, ReadOptions
from comem_jax.data.splits.columns import found_split_column
from comem_jax.data.splits.making import SPLITS
from comem_jax.data.tables.cells import is_target, scoring_for
from comem_jax.data.tables.frames import Held, Table, records_by_split
from comem_jax.data.tables.records import record_rows

ImageLike = str | os.PathLike | bytes | Image.Image | np.ndarray
_Texts = str | Sequence[str]
Captioned = Iterable[tuple[ImageLike, _Texts] | tuple[ImageLike, str, float | _Texts]]

_TABLE = Path("The table")  # in a message, where a file's path would be


@dataclass(frozen=True)
class EncodedImage:
    content: bytes
    name: str = "an image in memory"

    def read_bytes(self) -> bytes:
        return self.content

    def __str__(self) -> str:
        return self.name


def as_image_source(image: ImageLike) -> ImageSource:
    """A path, a file's bytes, a Pillow image, or uint8 pixels [H, W] or [H, W, 3 or 4]."""
    if isinstance(image, str | os.PathLike):
        return Path(image).expanduser()
    if isinstance(image, bytes):
        return EncodedImage(image)
    if isinstance(image, np.ndarray):
        if image.dtype != np.uint8 or image.ndim < 2 or image.shape[2:] not in ((), (3,), (4,)):
            raise UserError(
                f"Pixels must be uint8 [H, W, 3], not {image.dtype} {list(image.shape)}."
            )
        image = Image.fromarray(image)
    if not isinstance(image, Image.Image):
        raise UserError(
            f"An image is a path, bytes, a Pillow image or an array, not {type(image).__name__}."
        )
    buffer = io.BytesIO()
    try:
        as_viewed(image).save(buffer, "PNG", compress_level=1)
    except (OSError, ValueError) as error:  # Pillow reads a file only now
        raise BadImage(
            getattr(image, "filename", "") or "An image", "truncated or damaged"
        ) from error
    return EncodedImage(buffer.getvalue())


def rows_task(rows: Captioned, options: ReadOptions, name: str, whole: bool) -> Task:
    """Makes a task of rows, merging those that share an image. All have one of these forms:

    retrieval   (image, a caption or several)
    matching    (image, statement, True or False)
    vqa         (image, question, an answer or several)
    any other   (image, text, target), with the kind named by `options.kind`
    """
    merged: dict[ImageSource, list[Text]] = {}
    kinds = set()
    for index, row in enumerate(rows):
        kind, texts = _texts(row, index, options)
        kinds.add(kind)
        if len(kinds) > 1:
            raise UserError(
                f"Row {index} mixes {' and '.join(sorted(kinds))}. Give each its own task."
            )
        merged.setdefault(as_image_source(row[0]), []).extend(texts)
    train = [example_of(image, texts) for image, texts in merged.items()]
    held_out = train if whole else []
    return Task(name, train, held_out, held_out, kind=min(kinds, default="retrieval"))


def table_task(
    table: Table, options: ReadOptions | None = None, name: str = "the table", whole: bool = False
) -> Task:
    """The task in a table, by the column rules of a file. No image is screened.

    It has the splits that the table gives, and no others: a table has no path by which a later
    call could know it again, and keep the trained images out of a score.

    Args:
        table: anything for which `frames.is_table` holds.
        whole: a table without held-out rows is all of each split.
    """
    reading, skipped = Reading(options or ReadOptions()), list[str]()
    found = defaultdict[str, dict[ImageSource, list[Text]]](dict)
    kind, by_split = _table_rows(table, reading, skipped)
    if column := found_split_column(reading, "val" in by_split or "test" in by_split):
        reading, skipped = Reading(reading.options, split_column=column), []
        reading.note(f"The splits are in the column {column!r}; data.split_column changes that.")
        kind, by_split = _table_rows(table, reading, skipped)
    for split, rows in by_split.items():
        files = _files([image for image in rows if isinstance(image, str)], split, reading)
        for image, texts in rows.items():
            source = files[image] if isinstance(image, str) else image
            found[split].setdefault(source, []).extend(texts)
    if not found:
        first = f" {skipped[0]}." if skipped else ""
        raise UserError(f"The table has no image with a caption.{first} Is it the right data?")
    keep_held_out_apart(found, reading)
    train, val, test, rest = (
        [example_of(i, t) for i, t in found[s].items()] for s in (*SPLITS, "")
    )
    if train and rest:
        reading.drop("Images that are in no split are left out", len(rest))
    train = train or rest
    if whole and not (val or test):
        val = test = train
    elif val and not test:
        reading.note("It has no test split, so val serves as both.")
    ignored = tuple((+reading.dropped).items())
    origin = Origin("table", reading.all_notes(), tuple(skipped), ignored=ignored)
    return Task(name, train, val, test or val, origin=origin, kind=kind)


def _table_rows(
    table: Table, reading: Reading, skipped: list[str]
) -> tuple[str, Mapping[str, Mapping[str | ImageSource, list[Text]]]]:
    """The texts by split and image. A row that cannot be used is added to `skipped`."""
    rows = defaultdict[str, dict[str | ImageSource, list[Text]]](dict)
    held: dict[bytes, ImageSource] = {}  # so that rows with equal images are merged
    kinds: dict[str, str] = {}
    for split, records in records_by_split(table):
        for row in record_rows(_placed(records, split), _TABLE, reading):
            image, place = row.image, f"{_TABLE}, {row.place}"
            if image is None or not row.texts:
                skipped.append(f"{place}: no {row.lacks if image else 'image'}")
                continue
            kinds.setdefault(row.kind, f"{row.place} is {row.kind} data")
            if len(kinds) > 1:
                raise UserError(f"{_TABLE}: {', but '.join(kinds.values())}. Make two tasks.")
            if isinstance(image, Held):
                try:
                    content = as_image_source(image.value).read_bytes()
                except BadImage:
                    skipped.append(f"{place}: truncated or damaged")
                    continue
                image = held.setdefault(content, EncodedImage(content, place))
            rows[row.split or split].setdefault(image, []).extend(row.texts)
    return min(kinds, default=""), rows


def _placed(records: Iterable[Any], split: str) -> Iterator[tuple[str, Any]]:
    return ((f"{split} row {index}".lstrip(), record) for index, record in enumerate(records))


def _files(names: Sequence[str], split: str, reading: Reading) -> dict[str, ImageSource]:
    """Paths start from data.images, or else from the working folder, which is not searched."""
    folder = Path(reading.options.images).expanduser().absolute()
    # Path.expanduser would refuse a name such as "~1.jpg".
    paths = [n if "://" in n else os.path.normpath(os.path.expanduser(n)) for n in names]  # noqa: PTH111
    located = {}
    if reading.options.images:
        located = ImageLocator(folder, reading).locate(folder / _TABLE, split, paths)
    return {
        name: located.get(path) or Place(folder).image(path)
        for name, path in zip(names, paths, strict=True)
    }


def _texts(row: Any, index: int, options: ReadOptions) -> tuple[str, Sequence[Text]]:
    """Returns the kind of task that a row is for, and its texts."""
    if not isinstance(row, tuple | list) or len(row) not in (2, 3):
        raise UserError(
            f"Row {index} is not a pair or a triple. Give (image, caption), (image, [captions]), "
            "(image, statement, True or False) or (image, question, answer)."
        )
    if options.has_other_kind:
        target = row[-1].item() if isinstance(row[-1], np.generic) else row[-1]
        if len(row) == 2 or not is_target(target):
            raise UserError(
                f"Row {index} needs text, a number or True or False as its {options.kind} target. "
                "Give (image, text, target)."
            )
        texts = _filled(row[1], f"Row {index} needs a text")
        return options.kind, [Annotated(text, target) for text in texts]
    if len(row) == 2:
        return "retrieval", _filled(row[1], f"Row {index} needs a caption, or a list of them")
    [text] = _filled([row[1]], f"Row {index} needs one statement or question")
    if isinstance(row[2], bool | np.bool_):
        return "matching", [Annotated(text.lower(), Truth(bool(row[2])))]
    answers = _filled(row[2], f"Row {index} needs True or False, or answers as text")
    return "vqa", [Annotated(text, Answers(tuple(answers), scoring=scoring_for(answers)))]


def _filled(value: Any, need: str) -> list[str]:
    texts = list(value) if isinstance(value, tuple | list) else [value]
    if not texts or not all(isinstance(text, str) and text.strip() for text in texts):
        raise UserError(f"{need}, but has {value!r}.")
    return [text.strip() for text in texts]
