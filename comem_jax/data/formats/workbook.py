"""Reads Excel workbooks. A sheet follows CSV's rules, and its name may be its split."""

import csv
import io
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from comem_jax.common.errors import UserError
from comem_jax.data.files.text_files import check_unpacked_size
from comem_jax.data.formats.delimited import table_rows
from comem_jax.data.reading import NoColumns, NotCaptions, Reading, Row, refusal
from comem_jax.data.splits.making import SPLIT_WORDS

_LAST_ROW = 1_048_576  # as in Excel. Empty rows take no room, so the size does not limit them.


def read_workbook(path: Path, reading: Reading) -> Iterator[Row]:
    with _errors(path), closing(_open(path)) as book:
        tables, faults = {}, []
        for sheet in (sheet for sheet in book.worksheets if sheet.sheet_state == "visible"):
            try:
                tables[sheet.title] = table_rows(_lines(sheet), path, reading, sheet.title)
            except NotCaptions as error:
                faults.append(error)
        if not tables:
            raise faults[0] if faults else refusal(path, "", NoColumns("shows no sheet. Add one."))
        splits = {name: SPLIT_WORDS.get(name.strip().lower(), "") for name in tables}
        if len(tables) > 1 and not all(splits.values()):
            cause = f"has several tables ({', '.join(map(repr, tables))}). Hide all but one sheet,"
            raise refusal(path, "", f"{cause} or call the sheets train, val and test.")
        if unread := [name for name in book.sheetnames if name not in tables]:
            reading.note(f"Sheets of {path.name} that are not read: {', '.join(unread)}.")
        for name, rows in tables.items():
            yield from (row._replace(split=row.split or splits[name]) for row in rows)


def _open(path: Path) -> Any:
    import openpyxl  # it is slow to import

    with zipfile.ZipFile(path) as archive:  # which never unpacks more than a member declares
        check_unpacked_size(path, sum(member.file_size for member in archive.infolist()))
    with warnings.catch_warnings(action="ignore"):  # on styles, which are not used
        return openpyxl.load_workbook(path, read_only=True, data_only=True, keep_links=False)


def _lines(sheet: Any) -> Iterator[str]:
    """Yields each row of a sheet as a line of a tab-separated file."""
    sheet.reset_dimensions()  # some programs declare too few rows, and the rest would be lost
    for number, row in enumerate(sheet.iter_rows(values_only=True), start=1):
        if number > _LAST_ROW:
            raise ValueError(f"a sheet has more than {_LAST_ROW:,} rows")
        csv.writer(line := io.StringIO(), delimiter="\t").writerow(map(_text, row))
        yield line.getvalue()


def _text(value: Any) -> str:
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return "" if value is None else str(value).replace("_x000D_", "")  # Excel's carriage return


@contextmanager
def _errors(path: Path) -> Iterator[None]:
    try:
        yield
    except (UserError, MemoryError, ImportError):
        raise
    except Exception as error:  # the archive, the XML and each cell fail in their own ways
        cause = f"is not a whole workbook ({str(error)[:120]}). Save it again, without a password."
        raise refusal(path, "", cause) from error
