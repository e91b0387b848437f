"""Finds a table's split in a column of any name, by its values."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from comem_jax.data.columns import find_columns, plain_name
from comem_jax.data.reading import BadRecord, Reading
from comem_jax.data.splits import SPLIT_WORDS
from comem_jax.types import UserError

NO_COLUMN = "none"
_FEW = 12  # distinct values; a column with more is not looked at again

_Records = Iterable[tuple[str, Any]]


def with_split_column(records: _Records, reading: Reading) -> _Records:
    """`records`, with the chosen column called "split". Until one is chosen, values are noted."""
    if column := reading.split_column or reading.options.split_column:
        return _renamed(records, column, reading)
    return _watched(records, reading)


def found_split_column(reading: Reading, has_held_out: bool) -> str:
    """The column to read the task again by, now that all of its values have been seen."""
    named, columns = reading.options.split_column, reading.column_values
    is_there = plain_name(named) in map(plain_name, columns)
    if columns and named not in ("", NO_COLUMN) and not is_there:
        raise UserError(
            f"The data has no column {named!r}. Found: {', '.join(list(columns)[:20])}. "
            "Change data.split_column."
        )
    found = []
    for name, values in columns.items():
        words = {value.strip().lower() for value in values}
        splits, others = {SPLIT_WORDS.get(w, "") for w in words}, words - {*SPLIT_WORDS, ""}
        if others and len(splits - {""}) > 1:
            reading.note(
                f"The column {name!r} has the names of splits, but also {min(others)[:40]!r}, so "
                "it is not taken for the split. To use it, write train, val or test in each row."
            )
        elif not others and len(splits) > 1 and splits & {"val", "test"}:
            found.append(name)
    if found and has_held_out:
        reading.note(
            f"The column {found[0]!r} has the names of splits, but the files' own splits are "
            "used. data.split_column changes that."
        )
        return ""
    if len(found) > 1:
        raise UserError(
            f"Both {found[0]!r} and {found[1]!r} have the names of splits. Choose the column with "
            f"data.split_column, or give it {NO_COLUMN}."
        )
    return found[0] if found else ""


def _watched(records: _Records, reading: Reading) -> Iterator[tuple[str, Any]]:
    width, open_columns = -1, list[tuple[str, set[str]]]()
    for placed in records:
        if type(record := placed[1]) is dict:
            if len(record) != width:
                width, open_columns = len(record), _open_columns(record, reading)
            for name, values in open_columns:
                if type(value := record.get(name)) is not str:
                    value = "" if value is None or type(value) is float else type(value).__name__
                if value not in values:
                    values.add(value)
                    width = -1 if len(values) > _FEW else width
        yield placed


def _open_columns(record: Mapping[str, Any], reading: Reading) -> list[tuple[str, set[str]]]:
    """The columns that could still be the split, each with its values so far."""
    try:
        columns = find_columns(tuple(record), reading.options)[0]
    except BadRecord:
        return []
    if "split" in columns.optional:
        return []
    spare = (name for name in record if name != columns.image and name not in columns.texts)
    seen = ((name, reading.column_values.setdefault(name, set())) for name in spare)
    return [(name, values) for name, values in seen if len(values) <= _FEW]


def _renamed(records: _Records, column: str, reading: Reading) -> Iterator[tuple[str, Any]]:
    keys: tuple[str, ...] = ()
    kept, chosen = list[str](), list[str]()
    for place, record in records:
        if isinstance(record, Mapping):
            if tuple(record) != keys:
                keys = tuple(record)
                chosen = [key for key in keys if plain_name(key) == plain_name(column)]
                kept = [key for key in keys if plain_name(key) != "split"]
                for key in keys:
                    reading.column_values.setdefault(key, set())
            split = record[chosen[0]] if chosen else None
            record = {key: record[key] for key in kept} | {"split": split}
        yield place, record
