"""Reads Parquet tables, whose images are paths or are in the table, as on the Hugging Face hub."""

import hashlib
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from comem_jax.common.errors import UserError
from comem_jax.data.files.text_files import parse_json, read_json
from comem_jax.data.reading import BadRecord, Reading, Records, Row, refusal
from comem_jax.data.tables.columns import find_columns
from comem_jax.data.tables.records import record_rows
from comem_jax.data.tables.split_column import names_a_split

_BATCH = 64  # rows in memory at once
_STATUS = "status"  # img2dataset keeps a row, without an image, for each failed download
_UNLABELLED = -1  # as Hugging Face hides a test split's classes


class _Cursor(threading.local):
    """Reads images forward, a batch at a time. Going back starts the row group again.

    A task's files share one, so that each thread has only one open.
    """

    place: tuple[Path, int] | None = None
    batches: Any = None
    batch: Any = ()
    first = 0  # the row that `batch` starts with

    def read(self, path: Path, column: str, group: int, row: int) -> bytes:
        with _errors(path):
            if (path, group) != self.place or row < self.first:
                self.batches = _open(path).iter_batches(_BATCH, [group], [column])
                self.place, self.batch, self.first = (path, group), (), 0
            while row >= self.first + len(self.batch):
                self.first += len(self.batch)
                self.batch = next(self.batches).column(0)
            return _content(self.batch[row - self.first].as_py()) or b""


@dataclass(frozen=True, slots=True)
class _Cell:
    """An image in a table. It is named by its hash, since paths there are often absent or alike."""

    name: str
    cursor: _Cursor = field(compare=False)
    address: tuple[Path, str, int, int] = field(compare=False)
    number: int = field(compare=False)
    saved_as: str = field(compare=False)  # the path that the table has for it, if any

    @property
    def container(self) -> Path:
        return self.address[0]

    def read_bytes(self) -> bytes:
        return self.cursor.read(*self.address)

    def __str__(self) -> str:
        return f"{self.address[0]}, row {self.number}"


def read_parquet(path: Path, reading: Reading) -> Iterator[Row]:
    return record_rows(_records(path, reading), path, reading)


def _records(path: Path, reading: Reading) -> Records:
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
        [label] = columns.roles.get("class", [""])
        classes = _class_names(file, path, label, reading) if label else []
        for group in range(file.num_row_groups):
            batches = file.iter_batches(_BATCH, [group], wanted)
            for row, record in enumerate(r for batch in batches for r in batch.to_pylist()):
                number += 1
                cell, address = record[columns.image], (path, columns.image, group, row)
                if cell is None and str(record.get(_STATUS)).startswith("failed"):
                    reading.drop("Rows left out because their download failed")
                    continue
                if classes and type(index := record[label]) is int:
                    if index == _UNLABELLED:
                        reading.drop(f"Rows left out because their label is {_UNLABELLED}")
                        continue
                    if not 0 <= index < len(classes):
                        cause = f"the label {index} is not one of its {len(classes):,} classes."
                        raise refusal(path, f"row {number}", f"{cause} Save the dataset again.")
                    record[label] = classes[index]
                if (content := _content(cell)) is not None:
                    name = hashlib.sha256(content).hexdigest()
                    saved_as = str(cell.get("path") or "") if isinstance(cell, dict) else ""
                    record[columns.image] = _Cell(name, cursor, address, number, saved_as)
                yield f"row {number}", record


def _class_names(file: Any, path: Path, column: str, reading: Reading) -> list[str]:
    """Finds the names that Hugging Face keeps for a column of numbers, in the file or beside it."""
    with suppress(KeyError, TypeError, ValueError):
        stored = parse_json(file.schema_arrow.metadata[b"huggingface"].decode())
        return list(stored["info"]["features"][column]["names"])
    for info in filter(Path.is_file, (folder / "dataset_info.json" for folder in path.parents[:2])):
        with suppress(KeyError, TypeError):
            names = list(read_json(info, reading)["features"][column]["names"])
            reading.use(info)
            return names
    return []


def _possible_splits(file: Any, used: set[str], reading: Reading) -> list[str]:
    """Lists the other columns of text that start with a split's name or with nothing."""
    spare = [f.name for f in file.schema_arrow if f.name not in used and _is_text(f.type)]
    if reading.split_column:
        return spare
    first = next(file.iter_batches(_BATCH, columns=spare), None) if spare else None
    starts = first.to_pydict().items() if first is not None else ()
    return [name for name, values in starts if not any(values) or any(map(names_a_split, values))]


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
        fix = "Install it with: pip install 'comem-jax[parquet]'"
        raise UserError(f"Reading {path} needs pyarrow. {fix}") from error
    return parquet.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False)


@contextmanager
def _errors(path: Path) -> Iterator[None]:
    try:
        yield
    except BadRecord as error:
        raise refusal(path, "", error) from error
    except (OSError, ValueError, TypeError, NotImplementedError, StopIteration) as error:
        cause = f"is not a whole Parquet file ({' '.join(str(error).split())[:120]})."
        raise refusal(path, "", f"{cause} Fetch it again.") from error
