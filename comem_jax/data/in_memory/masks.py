"""Finds the masks in rows or in a table."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from comem_jax.common.errors import UserError
from comem_jax.data.collecting import IN_MEMORY
from comem_jax.data.examples import (
    SEGMENTATION,
)
from comem_jax.data.in_memory.frames import TEXT, Held, Table, records_by_split
from comem_jax.data.in_memory.pictures import as_image_source
from comem_jax.data.masks.rows import FORM, MaskRow, is_mask
from comem_jax.data.masks.turning import frame_of
from comem_jax.data.reading import NO_COLUMN, BadRecord, Reading, ReadOptions, refusal
from comem_jax.data.tables.cells import split_named
from comem_jax.data.tables.records import has_columns

_MASK_COLUMNS = ("image", "mask", "classes")


def row_masks(rows: Sequence[Any], options: ReadOptions) -> Iterator[MaskRow]:
    """Yields the rows if the first has a mask, and otherwise nothing."""
    for index, row in enumerate(rows):
        cells = row if isinstance(row, tuple | list) else ()
        has_mask = len(cells) > 1 and is_mask(cells[1], options)
        if not index and (not has_mask or (len(cells) == 2 and isinstance(cells[1], TEXT))):
            return
        if not has_mask or len(cells) != 3:
            raise UserError(f"Row {index} lacks its mask or its classes. {FORM}")
        yield _mask_row(f"row {index}", "", *cells)


def table_masks(table: Table, options: ReadOptions) -> Iterator[MaskRow]:
    """Yields the rows if the table has masks and no texts or labels, and otherwise nothing."""
    has_masks = False
    for split, records in records_by_split(table):
        for number, record in enumerate(records):
            place = f"{split} row {number}".lstrip()
            cells = {k.lower(): v for k, v in record.items()} if isinstance(record, dict) else {}
            if not (has_masks := has_masks or _are_masks(cells, options)):
                return
            if lacking := [column for column in _MASK_COLUMNS if cells.get(column) is None]:
                raise UserError(f"The table has no {lacking[0]} in {place}. Fill it in.")
            image, mask, classes = (cells[column] for column in _MASK_COLUMNS)
            image, mask = (c.value if isinstance(c, Held) else c for c in (image, mask))
            if isinstance(image, str):
                image = Path(options.images, image)
            try:
                own = split_named(cells.get("split")) if options.split_column != NO_COLUMN else ""
            except BadRecord as error:
                raise refusal(IN_MEMORY, place, error) from error
            yield _mask_row(place, own or split, image, mask, classes)


def _are_masks(record: Mapping[str, Any], options: ReadOptions) -> bool:
    if not record.keys() >= {*_MASK_COLUMNS}:
        return False
    is_plain = any(has_columns(record, Reading(how)) for how in (options, options.labelled))
    return options.kind == SEGMENTATION or not (is_plain or options.has_other_kind)


def _mask_row(place: str, split: str, image: Any, mask: Any, classes: Any) -> MaskRow:
    if isinstance(mask, list):  # as Arrow gives an array
        with suppress(ValueError):
            mask = np.array(mask)
    if not isinstance(mask, str | os.PathLike | bytes | Image.Image | np.ndarray):
        raise UserError(f"The mask in {place} is not a path, a Pillow image or an array. {FORM}")
    mask = mask if isinstance(mask, Image.Image | np.ndarray) else as_image_source(mask)
    frame = frame_of(image) if isinstance(image, Image.Image) else None
    return MaskRow(place, split, as_image_source(image), frame, mask, classes)
