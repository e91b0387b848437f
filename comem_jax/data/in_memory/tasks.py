"""Makes tasks of rows and of tables."""

import os
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from comem_jax.common.errors import UserError
from comem_jax.data.collecting import IN_MEMORY, Grouped, as_examples, own_splits, usable
from comem_jax.data.examples import (
    CLASSIFICATION,
    Annotated,
    Answers,
    ImageSource,
    Task,
    Text,
    Truth,
    example_of,
)
from comem_jax.data.files.locating import ImageLocator, Place
from comem_jax.data.images import BadImage
from comem_jax.data.in_memory.frames import Held, Table, is_table, plain, records_by_split
from comem_jax.data.in_memory.masks import row_masks, table_masks
from comem_jax.data.in_memory.pictures import EncodedImage, ImageLike, as_image_source
from comem_jax.data.labels import as_spelled, note_sizes, with_prompts
from comem_jax.data.masks.rows import masks_task
from comem_jax.data.reading import BadRecord, NotCaptions, Reading, ReadOptions
from comem_jax.data.tables.cells import classes_in, is_target, scoring_for
from comem_jax.data.tables.records import record_rows
from comem_jax.data.tables.split_column import reading_by_split_column

_Texts = str | Sequence[str]
_Masked = tuple[ImageLike, ImageLike, Sequence[str] | Mapping[Any, Any]]
Captioned = Iterable[
    tuple[ImageLike, int | _Texts] | tuple[ImageLike, str, float | _Texts] | _Masked
]
InMemory = Captioned | Table


def in_memory(data: Any, options: ReadOptions, name: str, whole: bool) -> Task:
    """Makes a task of a table or rows. If `whole`, data with no held-out rows is each split."""
    if not is_table(data):
        try:
            rows = iter(data)
        except TypeError as error:
            kind = type(data).__name__
            raise UserError(f"Data is a path, a table or a list of rows, not {kind}.") from error
        data = list(rows)
    if masks := list((table_masks if is_table(data) else row_masks)(data, options)):
        return masks_task(masks, Reading(options, format="table" * is_table(data)), name, whole)
    return (table_task if is_table(data) else rows_task)(data, options, name, whole)


def rows_task(rows: Captioned, options: ReadOptions, name: str, whole: bool) -> Task:
    """Makes a task of rows, merging those that share an image. All have one of these forms:

    retrieval   (image, a caption or several)
    classes     (image, a class's name or number), if `options.kind` is "classification"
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
            mixed = " and ".join(sorted(kinds))
            raise UserError(f"Row {index} mixes {mixed}. Give each its own task.")
        merged.setdefault(as_image_source(row[0]), []).extend(texts)
    train = [example_of(image, texts) for image, texts in merged.items()]
    reading, kind = Reading(options), min(kinds, default="retrieval")
    if kind == CLASSIFICATION:
        [train] = map(list, with_prompts({"": train}, reading).values())
        note_sizes([] if whole else train, [], reading)
    held_out = train if whole else []
    return Task(name, train, held_out, held_out, origin=reading.origin(), kind=kind)


def table_task(
    table: Table, options: ReadOptions | None = None, name: str = "the table", whole: bool = False
) -> Task:
    """Reads a table by the column rules of a file. No image is screened.

    No splits are made, since a table has no path by which a later call could keep its trained
    images out of a score. If `whole`, a table without held-out rows is all of each split.
    """
    grouped, reading = _texts_or_labels(table, options or ReadOptions())
    if again := reading_by_split_column(reading, "val" in grouped or "test" in grouped):
        grouped = _grouped(table, reading := again)
    if not grouped:
        first = f" {reading.skipped[0]}." if reading.skipped else ""
        raise UserError(
            f"The table has no image with a caption or a class.{first} Is it the right data?"
        )
    located: Grouped = defaultdict(dict)
    for split, images in grouped.items():
        files = _files([image for image in images if isinstance(image, str)], split, reading)
        for image, texts in images.items():
            located[split].setdefault(files.get(image, image), []).extend(texts)
    found, has_classes = as_examples(located, reading), reading.kind == CLASSIFICATION
    train, val, test = own_splits(with_prompts(found, reading) if has_classes else found, reading)
    if whole and not test:
        val = test = train
    elif has_classes and train:
        note_sizes(train, chain(val, test), reading)
    return Task(name, train, val, test, origin=reading.origin(), kind=reading.kind)


def _texts_or_labels(table: Table, options: ReadOptions) -> tuple[Grouped, Reading]:
    """Groups a table's texts, or its labels if it has no column of texts."""
    try:
        return _grouped(table, reading := Reading(options, format="table")), reading
    except NotCaptions:
        if not options.has_other_kind:
            with suppress(NotCaptions):
                reading = Reading(options.labelled, format="table")
                return _grouped(table, reading), reading
        raise


def _grouped(table: Table, reading: Reading) -> Grouped:
    """Reads a table's rows, and groups their texts."""
    grouped: Grouped = defaultdict(dict)
    held: dict[bytes, ImageSource] = {}  # so that rows with equal images are merged
    for split, records in records_by_split(table):
        placed = ((f"{split} row {n}".lstrip(), record) for n, record in enumerate(records))
        for row in usable(record_rows(placed, IN_MEMORY, reading), IN_MEMORY, reading):
            image, place = row.image, f"{IN_MEMORY}, {row.place}"
            if isinstance(image, Held):
                try:
                    content = as_image_source(image.value).read_bytes()
                except BadImage:
                    reading.skipped.append(f"{place}: truncated or damaged")
                    continue
                image = held.setdefault(content, EncodedImage(content, place))
            grouped[row.split or split].setdefault(image, []).extend(row.texts)
    return grouped


def _files(names: Sequence[str], split: str, reading: Reading) -> dict[str, ImageSource]:
    """Finds named images from data.images, or else from the working folder, without a search."""
    folder = Path(reading.options.images).expanduser().absolute()
    # Path.expanduser would refuse a name such as "~1.jpg".
    paths = [n if "://" in n else os.path.normpath(os.path.expanduser(n)) for n in names]  # noqa: PTH111
    locator = ImageLocator(folder / IN_MEMORY, split, folder, reading)
    located = locator.locate(paths) if reading.options.images else {}
    files = (located.get(path) or Place(folder).image(path) for path in paths)
    return dict(zip(names, files, strict=True))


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
    if len(row) == 2 and options.kind == CLASSIFICATION:
        with suppress(BadRecord):
            if names := classes_in(plain(row[1])):
                return CLASSIFICATION, as_spelled(*names)
        raise UserError(f"Row {index} needs a class's name or number, but has {row[1]!r}.")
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
