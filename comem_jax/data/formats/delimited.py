"""Reads CSV and its relatives. The header is the first line that names an image and a text."""

import ast
import csv
import re
import warnings
from collections.abc import Iterator
from itertools import chain, islice, repeat
from pathlib import Path
from typing import Any, NamedTuple

from comem_jax.data.files.text_files import MAX_LINE, inner_suffix, parse_json, peek, read_lines
from comem_jax.data.images import SUFFIX_PATTERN
from comem_jax.data.reading import BadRecord, NoColumns, Reading, ReadOptions, Records, Row, refusal
from comem_jax.data.tables.cells import TEXT_KEYS
from comem_jax.data.tables.columns import Columns, find_columns
from comem_jax.data.tables.records import record_rows
from comem_jax.data.tables.reshaping import SAMPLE, find_shape

_DELIMITERS = "\t,;|"
_OPEN_QUOTE = (
    'a quote opens and does not close in its row. Close it, and write a quote in text as "".'
)
_TITLE_LINES = 20  # the header must be among the first this many
_IMAGE_CELL = re.compile(rf'(?i)({SUFFIX_PATTERN})"? ?[\t,;|]|[\t,;|]\S+({SUFFIX_PATTERN})')
_LITERAL = re.compile(r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+\"""")

_Cells = Iterator[tuple[str, list[str], str]]  # each record's place, cells and last line


class _Header(NamedTuple):
    lines: int  # up to and including it
    delimiter: str
    names: list[str]
    ways: tuple[Columns, ...] = ()  # none if its names alone do not say what the columns hold


def read_delimited(path: Path, reading: Reading) -> Iterator[Row]:
    return table_rows(read_lines(path, reading), path, reading)


def table_rows(text: Iterator[str], path: Path, reading: Reading, sheet: str = "") -> Iterator[Row]:
    """Reads the lines of a file, or of a workbook's `sheet`, whose cells never spill."""
    start, unit = list(islice(text, SAMPLE)), f"sheet {sheet!r}, row" if sheet else "line"
    header = _find_header(start, path, reading.options, unit)
    cells = _cells(chain(start[header.lines :], text), header, path, unit)
    return record_rows(_records(cells, header, path, reading, not sheet), path, reading)


def _find_header(lines: list[str], path: Path, options: ReadOptions, unit: str) -> _Header:
    tried: list[tuple[_Header, BadRecord]] = []
    for number, line in enumerate(lines[:_TITLE_LINES], start=1):
        for delimiter in _DELIMITERS:
            names = [name.strip() for cells in _split([line], delimiter) for name in cells]
            header = _Header(number, delimiter, names)
            try:
                ways = find_columns(tuple(names), options)
            except BadRecord as error:
                tried.append((header, error))
                continue
            if ways[0].image not in ways[0].texts:
                return header._replace(ways=ways)
        if row := re.match(rf'"?[^"\t,;|]+(?:{SUFFIX_PATTERN})"?([\t,;|])', line, re.IGNORECASE):
            width = sum(map(len, _split([line], row[1])))
            if width == 2 and not "".join(lines[: number - 1]).strip():
                names = ["image", options.unnamed_column]
                return _Header(number - 1, row[1], names, find_columns(tuple(names), options))
            # Rows have begun, so the header can only have been one of the lines above.
            tried = [attempt for attempt in tried if attempt[0].lines < number] or tried
            break
    if not any(map(str.strip, lines)):
        raise refusal(path, "", NoColumns("is empty. Give it the columns image and caption."))
    if not tried:
        same = "has one column for both the images and the captions. Name two."
        raise refusal(path, f"{unit} 1", same)
    tried.sort(key=lambda attempt: -sum(map(bool, attempt[0].names)))
    likeliest, cause = tried[0]
    for header, fault in sorted(tried[:_TITLE_LINES], key=lambda attempt: attempt[0].lines):
        rows = _split(lines[header.lines :], header.delimiter)
        if rows and isinstance(fault, NoColumns):
            sample = [dict(zip(header.names, chain(r, repeat("")), strict=False)) for r in rows]
            try:
                find_shape(sample, options)
                return header
            except BadRecord as error:  # which knows the image column by its values
                cause = error if header is likeliest else cause
    raise refusal(path, f"{unit} {likeliest.lines}", cause)


def _split(lines: list[str], delimiter: str) -> list[list[str]]:
    """Splits a few lines by a delimiter that may be the wrong one. It is empty if that fails."""
    try:
        return list(_reader(lines, delimiter, strict=False))
    except csv.Error:
        return []


def _reader(lines: Any, delimiter: str, strict: bool = True) -> Any:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE))
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=strict)


def _cells(lines: Iterator[str], header: _Header, path: Path, unit: str) -> _Cells:
    """Splits lines into cells, and refuses a quote that swallows the rows after it."""
    taken: list[str] = []

    def recorded() -> Iterator[str]:
        for line in lines:
            taken.append(line)
            yield line

    reader, number = _reader(recorded(), header.delimiter), header.lines + 1
    mark = re.escape(header.delimiter)
    another_row = re.compile(rf"(^|{mark})[^\s{mark}]+({SUFFIX_PATTERN})({mark}|$)", re.I)
    while True:
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            if len(taken) > 1 or "end of data" in str(error):
                raise refusal(path, f"line {number}", _OPEN_QUOTE) from error
            cells = _with_bare_quotes(taken[0], header.delimiter)
        # Two stray quotes make one valid record of all the rows between them.
        if len(taken) > 1 and sum(bool(another_row.search(line)) for line in taken) > 1:
            inside = [line for cell in cells if "\n" in cell for line in cell.split("\n")]
            if any(header.delimiter in line and another_row.search(line) for line in inside):
                raise refusal(path, f"line {number}", _OPEN_QUOTE)
        yield f"{unit} {number}", cells, taken[-1]
        number += len(taken)
        taken.clear()


def _with_bare_quotes(line: str, delimiter: str) -> list[str]:
    """Splits a line that is not valid CSV: `x.jpg,"Stop" on a sign`, or spaces after quotes."""
    try:
        padding = rf'" +(?={re.escape(delimiter)}|$)'
        return next(_reader([re.sub(padding, '"', line)], delimiter))
    except csv.Error:
        return line.rstrip("\n").split(delimiter)


def _records(rows: _Cells, header: _Header, path: Path, reading: Reading, spills: bool) -> Records:
    """Names the cells. If the table `spills`, a delimiter without quotes may be part of a text."""
    names, ways = header.names, header.ways
    width = max(number for number, name in enumerate(names, start=1) if name)
    lists = {name for way in ways for name in (way.image, *way.texts)} or set(names[:width])
    lists |= {way.optional["triplets"] for way in ways if "triplets" in way.optional}
    lists -= {name for way in ways for name in way.roles.get("target", ())}
    answers = ways[0].roles.get("answer", ()) if ways else ()
    said: set[str] = set()
    for place, cells, line in rows:
        if not "".join(cells).strip() or cells == names:  # files that were joined repeat the header
            continue
        if len(cells) > width and "".join(cells[width:]).strip():
            if spills and (joined := _rejoined(line, header, width)):
                cells, note = joined, f"A {header.delimiter!r} without quotes is read as text"
            elif spills and "".join(cells[len(names) :]).strip():
                cause = f"has {len(cells)} cells, and the header {len(names)}. Put quotes around a"
                raise refusal(path, place, f"{cause} cell that has {header.delimiter!r} in it.")
            else:
                note = "Cells in a column without a name are not read"
            if note not in said:
                said.add(note)
                reading.note(f"{note}, first in {path.name}, {place}.")
        cells += [""] * (width - len(cells))
        record: dict[str, Any] = dict(zip(names[:width], cells, strict=False))
        for name in lists:
            if record[name].startswith(("[", "(", "{")):
                record[name] = _as_list(record[name], of_anything=name in answers)
        yield place, record


def _rejoined(line: str, header: _Header, width: int) -> list[str] | None:
    """Splits a line with too many cells into `width` of them, if there is only one way to."""
    line, delimiter = line.rstrip("\n"), header.delimiter
    # A comma in prose has a space after it, and one between cells has none.
    cells = re.split(f"{re.escape(delimiter)}(?! )", line)
    if len(header.names) == 2 and header.ways and header.ways[0].texts == (header.names[1],):
        cells = line.split(delimiter, 1)  # the caption is last, and takes the rest
    is_quoted = any(cell.lstrip().startswith('"') for cell in cells)
    fits = len(cells) >= width and not "".join(cells[width:]).strip()
    return cells if fits and not is_quoted else None


def _as_list(cell: str, of_anything: bool) -> Any:
    """Parses a list as JSON, pandas or NumPy writes it in a cell, and leaves other text as it is.

    If `of_anything`, it may hold numbers too, as a list of answers may.
    """
    if cell.startswith("{"):  # as in {"text": ["a cat", "a pet"]}
        found = _parsed(cell, cell)
        return found if isinstance(found, dict) and found.keys() & TEXT_KEYS else cell
    marks = _LITERAL.sub("'", cell)
    if of_anything and cell.startswith("[") and re.search(r"\d", marks):
        return _parsed(cell, cell)
    if not re.fullmatch(r"[\[(][\s\[({]*'[\s\[\]{}:,']*[\])]", marks):
        return cell
    # NumPy writes no commas, and Python would then join the strings into one.
    flat = not re.search(r"[\[{]", marks[1:])
    return _parsed(f"[{','.join(_LITERAL.findall(cell))}]" if flat else cell, cell)


def _parsed(listed: str, otherwise: str) -> Any:
    for parse in (parse_json, ast.literal_eval):
        try:
            with warnings.catch_warnings(action="ignore"):
                return parse(listed)
        except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
            continue
    return otherwise


def is_delimited(path: Path) -> bool:
    if (
        suffix := inner_suffix(path)
    ) == ".txt" and path.is_file():  # as Excel and Kaggle name some tables
        return bool(_IMAGE_CELL.search(peek(path)))
    return suffix in (".csv", ".tsv", ".tab", ".psv")
