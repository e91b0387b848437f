"""Parquet tables, whose images are paths or are held in the table, as on the Hugging Face hub."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from comem_jax.common.errors import UserError
from comem_jax.data.reading import BadRecord, Format, Reading, Row, refusal
from comem_jax.data.splits.columns import COLUMN_WORDS
from comem_jax.data.tables.columns import find_columns
from comem_jax.data.tables.records import record_rows

_BATCH = 64  # rows in memory at once
_STATUS = "status"  # img2dataset keeps a row, without an image, for each failed download


class _Cursor:
    """Reads images forward, a batch at a time. Going back starts the row group again.

    A task's files share one, so that only one is open.
    """

    _values: Any

    def __init__(self) -> None:
        self._start(None, iter(()))

    def read(self, path: Path, column: str, group: int, row: int) -> bytes:
        with _errors(path):
            if (path, group) != self._place or row < self._first:
                self._start((path, group), _open(path).iter_batches(_BATCH, [group], [column]))
            while row >= self._first + len(self._values):
                self._first += len(self._values)
                self._values = next(self._batches).column(0)
            return _content(self._values[row - self._first].as_py()) or b""

    def _start(self, place: tuple[Path, int] | None, batches: Iterator[Any]) -> None:
        self._place, self._batches, self._first = place, batches, 0
        self._values = ()


@dataclass(frozen=True, slots=True)
class _Cell:
    """An image in a table. It is named by its hash, since paths there are often absent or alike."""

    name: str
    cursor: _Cursor = field(compare=False)
    address: tuple[Path, str, int, int] = field(compare=False)
    number: int = field(compare=False)
    saved_as: str = field(compare=False)  # the path that the table has for it, if any

    def read_bytes(self) -> bytes:
        return self.cursor.read(*self.address)

    def __str__(self) -> str:
        return f"{self.address[0]}, row {self.number}"


def read_parquet(path: Path, reading: Reading) -> Iterator[Row]:
    return record_rows(_records(path, reading), path, reading)


def _records(path: Path, reading: Reading) -> Iterator[tuple[str, dict[str, Any]]]:
    cursor, number = reading.shared.setdefault("parquet", _Cursor()), 0
    with _errors(path):
        file = _open(path)
        ways = find_columns(tuple(file.schema_arrow.names), reading.options)
        columns, texts = ways[0], (name for way in ways for name in way.texts)
        used = {columns.image, *texts, *columns.optional.values()}
        for note in columns.notes:  # on the columns that are left unread
            reading.note(note)
        used |= {_STATUS, *_possible_splits(file, used, reading)}
        wanted = [name for name in file.schema_arrow.names if name in used]
        for group in range(file.num_row_groups):
            batches = file.iter_batches(_BATCH, [group], wanted)
            for row, record in enumerate(r for batch in batches for r in batch.to_pylist()):
                number += 1
                if record[columns.image] is None and str(record.get(_STATUS)).startswith("failed"):
                    reading.drop("Rows left out because their download failed")
                    continue
                if (content := _content(record[columns.image])) is not None:
                    name, address = hashlib.sha256(content).hexdigest(), (path, columns.image)
                    cell = record[columns.image]
                    saved_as = str(cell.get("path") or "") if isinstance(cell, dict) else ""
                    record[columns.image] = _Cell(
                        name, cursor, (*address, group, row), number, saved_as
                    )
                yield f"row {number}", record


def _possible_splits(file: Any, used: set[str], reading: Reading) -> list[str]:
    """The other columns of text that start with a split's name or with nothing."""
    spare = [f.name for f in file.schema_arrow if f.name not in used and _is_text(f.type)]
    if reading.split_column or reading.options.split_column:
        return spare
    first = next(file.iter_batches(_BATCH, columns=spare), None) if spare else None
    starts = first.to_pydict().items() if first is not None else ()
    return [
        name
        for name, values in starts
        if not any(values) or any(v and v.strip().lower() in COLUMN_WORDS for v in values)
    ]


def _is_text(kind: Any) -> bool:
    is_category = hasattr(kind, "index_type")
    return str(kind.value_type if is_category else kind) in ("string", "large_string")


def _content(value: Any) -> bytes | None:
    value = value.get("bytes") if isinstance(value, dict) else value
    return value if isinstance(value, bytes) else None


def _open(path: Path) -> Any:
    try:
        from pyarrow import parquet
    except ImportError as error:
        raise UserError(
            f"Reading {path} needs pyarrow. Install it with: pip install 'comem-jax[parquet]'"
        ) from error
    return parquet.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False)


@contextmanager
def _errors(path: Path) -> Iterator[None]:
    try:
        yield
    except BadRecord as error:
        raise refusal(path, "", error) from error
    except (OSError, ValueError, TypeError, NotImplementedError, StopIteration) as error:
        cause = " ".join(str(error).split())[:120]
        raise refusal(
            path, "", f"is not a whole Parquet file ({cause}). Fetch it again."
        ) from error


PARQUET = Format(lambda path: path.suffix.lower() == ".parquet", read_parquet)
