"""JSON Lines, and JSON files that hold a list of records or map images to captions."""

import json
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from comem_jax.data.cells import split_named
from comem_jax.data.images import SUFFIXES
from comem_jax.data.reading import BadRecord, Format, NoColumns, Reading, Row, refusal
from comem_jax.data.records import record_rows
from comem_jax.data.splits import SPLIT_WORDS
from comem_jax.data.text_files import filled_lines, parse_json, peek, read_json
from comem_jax.types import UserError


def read_json_lines(path: Path, reading: Reading) -> Iterator[Row]:
    if peek(path).startswith(("[", "{\n", "{\r")) and not _has_a_value_a_line(path, reading):
        return _document_rows(path, reading)
    return record_rows(_lines(path, reading), path, reading)


def read_json_file(path: Path, reading: Reading) -> Iterator[Row]:
    """People and libraries mix up the two suffixes, so the content decides."""
    if _has_a_value_a_line(path, reading):
        return record_rows(_lines(path, reading), path, reading)
    return _document_rows(path, reading)


def numbered(records: list[Any]) -> Iterator[tuple[str, Any]]:
    return ((f"record {number}", record) for number, record in enumerate(records, start=1))


def each_record(
    document: Any, key: str, path: Path, read: Callable[[Any, str], Any]
) -> Iterator[Any]:
    """`read(record, place)` for the list under `key`, or for the document itself if that is ""."""
    records = (document.get(key) if isinstance(document, dict) else None) if key else document
    of_key = f" of {key!r}" if key else ""
    if not isinstance(records, list):
        cause = f"has no list{of_key or ' of records'}. Name its format with data.format."
        raise refusal(path, "", cause)
    for place, record in numbered(records):
        place += of_key
        try:
            yield read(record, place)
        except BadRecord as error:
            raise refusal(path, place, error) from error
        except KeyError as error:
            found = ", ".join(map(repr, record))
            cause = f"no {error}. Found: {found}. Add it, or check that this is the right file."
            raise refusal(path, place, cause) from error
        except (TypeError, AttributeError, ValueError) as error:
            raise refusal(path, place, "not a record of this format. See data.format.") from error


def _lines(path: Path, reading: Reading) -> Iterator[tuple[str, Any]]:
    for place, line in filled_lines(path, reading.options.encoding):
        try:
            yield place, parse_json(line)
        except json.JSONDecodeError as error:
            cause = f"not JSON ({error.msg}, column {error.colno}). Put one record on each line."
            raise refusal(path, place, cause) from error
        except ValueError as error:
            raise refusal(path, place, error) from error


def _has_a_value_a_line(path: Path, reading: Reading) -> bool:
    try:
        return len(list(islice(_lines(path, reading), 2))) == 2
    except UserError:
        return False


def _document_rows(path: Path, reading: Reading) -> Iterator[Row]:
    document = read_json(path, reading.options.encoding)
    if not isinstance(document, dict):
        records = document if isinstance(document, list) else [document]
        yield from record_rows(numbered(records), path, reading)
    elif any(key.lower().endswith(SUFFIXES) for key in document):
        by_image = ((ascii(name), _named(name, value)) for name, value in document.items())
        yield from record_rows(by_image, path, reading)
    else:
        for key, records in _lists_of_records(document, path).items():
            split = split_named(key) if key.lower() in SPLIT_WORDS else ""
            for row in record_rows(numbered(records), path, reading):
                yield row._replace(split=row.split or split)


def _named(image: str, value: Any) -> dict[str, Any]:
    return (
        {**value, "image": image} if isinstance(value, dict) else {"image": image, "caption": value}
    )


def _lists_of_records(document: dict[str, Any], path: Path) -> dict[str, list[Any]]:
    """`{"data": [...]}`, a list for each split, or else a document that is one record."""
    lists = {k: v for k, v in document.items() if v and type(v) is list and type(v[0]) is dict}
    if splits := {key: lists[key] for key in lists if key.lower() in SPLIT_WORDS}:
        return splits
    if len(lists) > 1:
        cause = f"has several lists of records ({', '.join(map(repr, lists))}). Keep one of them."
        raise refusal(path, "", NoColumns(cause))
    return lists or {"": _by_row(document)}


def _by_row(document: dict[str, Any]) -> list[Any]:
    """The records of a table that pandas wrote column by column; else the document itself."""
    columns = [dict(enumerate(v)) if type(v) is list else v for v in document.values()]
    if not columns or any(type(c) is not dict or c.keys() != columns[0].keys() for c in columns):
        return [document]
    return [dict(zip(document, (c[row] for c in columns), strict=True)) for row in columns[0]]


JSON_LINES = Format(lambda path: path.suffix.lower() in (".jsonl", ".ndjson"), read_json_lines)
JSON = Format(lambda path: path.suffix.lower() == ".json", read_json_file)
