"""Reads the tables of other libraries as plain records, without importing those libraries."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sized
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from PIL import Image

from comem_jax.common.errors import UserError
from comem_jax.data.splits.making import SPLIT_WORDS

_BATCH = 256  # rows
TEXT = (str, bytes)


class Frame(Protocol):
    """A DataFrame, an Arrow table or a Hugging Face dataset."""

    @property
    def shape(self) -> Any: ...


Table = Frame | Iterable[Mapping[str, Any]] | Mapping[str, Any]


@dataclass(frozen=True, eq=False, repr=False)
class Held:
    """An image in a cell. It stands in for a source, so that only the used ones are encoded."""

    value: Any
    name: str = "an image"

    def read_bytes(self) -> bytes:
        raise NotImplementedError

    def __repr__(self) -> str:
        return "bytes" if isinstance(self.value, bytes) else self.name


def is_table(data: Any) -> bool:
    """Whether it is a frame, a list of dicts, a dict of columns, or a dict of tables by split."""
    if isinstance(data, list | tuple):
        return bool(data) and isinstance(data[0], Mapping)
    return isinstance(data, Mapping) or _is_frame(data)


def records_by_split(table: Any) -> Iterator[tuple[str, Iterator[Any]]]:
    """Yields records of plain values, under no split unless the table is a dict of splits."""
    # A list of dicts under a key may be a column too, so the key decides.
    parts = table.items() if isinstance(table, Mapping) else ()
    if not any(_is_frame(p) or (is_table(p) and str(n).lower() in SPLIT_WORDS) for n, p in parts):
        yield "", map(plain, _records(table))
        return
    for name, part in parts:
        if (word := str(name).lower()) not in SPLIT_WORDS:
            raise UserError(f"{name!r} is not a split. Call the tables train, val and test.")
        yield SPLIT_WORDS[word], map(plain, _records(part))


def _is_frame(data: Any) -> bool:
    return any(hasattr(type(data), name) for name in ("columns", "column_names"))


def _records(table: Any) -> Iterable[Any]:
    if isinstance(table, Mapping):
        sized = [c for c in table.values() if isinstance(c, Sized) and not isinstance(c, TEXT)]
        if len(sized) < len(table) or len(set(map(len, sized))) > 1:
            raise UserError("A dict must have a list for each column, all of one length.")
        return (dict(zip(table, row, strict=True)) for row in zip(*table.values(), strict=True))
    if hasattr(type(table), "itertuples"):  # pandas, whose index may be the images' names
        table = table.reset_index() if set(table.index.names) - {None, *table.columns} else table
        rows = table.itertuples(index=False, name=None)
        return (dict(zip(table.columns, row, strict=True)) for row in rows)
    if hasattr(table, "iter_rows"):  # Polars
        return table.iter_rows(named=True)
    if hasattr(table, "to_pylist"):  # Arrow
        starts = range(0, len(table), _BATCH)
        return (row for start in starts for row in table.slice(start, _BATCH).to_pylist())
    return _dataset_records(table) if hasattr(table, "with_format") else table


def _dataset_records(dataset: Any) -> Iterator[Any]:
    """Yields the records of a Hugging Face dataset, with its classes by name and not by number."""
    records = dataset
    if getattr(dataset, "format", {}).get("type", "custom") != "custom":
        # As Arrow, it gives each image as its file, and decodes none.
        batches = dataset.with_format("arrow").iter(_BATCH)
        records = (record for batch in batches for record in _records(batch))
    features = (dataset.features or {}).items()
    classes = {key: dict(enumerate(f.names)) for key, f in features if hasattr(f, "int2str")}
    for record in records:
        numbered = (key for key in classes if isinstance(record.get(key), int | np.integer))
        yield {**record, **{key: classes[key].get(record[key]) for key in numbered}}


def plain(value: Any) -> Any:
    """Converts a value to what JSON would have, except that an image becomes `Held`."""
    if isinstance(value, Mapping):
        if isinstance(value.get("bytes"), bytes) and value.keys() <= {"bytes", "path"}:
            return Held(value["bytes"])
        return {str(key): plain(inner) for key, inner in value.items()}
    if isinstance(value, bytes | bytearray | memoryview):
        return Held(bytes(value))
    if isinstance(value, Image.Image) or (isinstance(value, np.ndarray) and value.ndim > 1):
        return Held(value)
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, list | tuple):
        return list(map(plain, value))
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return None if type(value).__name__ in ("NAType", "NaTType") else value
