"""CSV and its relatives. The header is the first line that names an image and a text column."""

import ast
import csv
import re
import warnings
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

from comem_jax.data.columns import find_columns
from comem_jax.data.images import SUFFIXES
from comem_jax.data.reading import BadRecord, Format, NoColumns, Reading, ReadOptions, Row, refusal
from comem_jax.data.records import record_rows
from comem_jax.data.text_files import MAX_LINE, parse_json, peek, read_lines

_DELIMITERS = "\t,;|"
_TITLE_LINES = 20  # the header must be among the first this many
_IMAGE = "|".join(map(re.escape, SUFFIXES))
_LITERAL = re.compile(r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+\"""")


class _Header(NamedTuple):
    lines: int  # up to and including it
    delimiter: str
    names: list[str]


def read_delimited(path: Path, reading: Reading) -> Iterator[Row]:
    lines = read_lines(path, reading.options.encoding)
    start = list(islice(lines, _TITLE_LINES))
    header = _find_header(start, path, reading.options)
    cells = _cells(chain(start[header.lines :], lines), header, path)
    return record_rows(_records(cells, header, path, reading.options), path, reading)


def _find_header(lines: list[str], path: Path, options: ReadOptions) -> _Header:
    tried = []
    for number, line in enumerate(lines, start=1):
        for delimiter in _DELIMITERS:
            names = [name.strip() for name in next(_reader([line], delimiter, strict=False), [])]
            try:
                columns, *_ = find_columns(tuple(names), options)
            except BadRecord as error:
                tried.append((sum(map(bool, names)), -number, error))
                continue
            if columns.image not in columns.texts:
                return _Header(number, delimiter, names)
        if row := re.match(rf'"?[^"\t,;|]+(?:{_IMAGE})"?([\t,;|])', line, re.IGNORECASE):
            two_columns = len(next(_reader([line], row[1], strict=False))) == 2
            if two_columns and not "".join(lines[: number - 1]).strip():
                return _Header(number - 1, row[1], ["image", "caption"])
            # Rows have begun, so the header can only have been one of the lines above.
            tried = [attempt for attempt in tried if -attempt[1] < number] or tried
            break
    if not any(map(str.strip, lines)):
        raise refusal(path, "", NoColumns("is empty. Give it the columns image and caption."))
    same = (0, -1, BadRecord("has one column for both the images and the captions. Name two."))
    _, negated_number, cause = max(tried, key=lambda attempt: attempt[:2], default=same)
    raise refusal(path, f"line {-negated_number}", cause)


def _reader(lines: Any, delimiter: str, strict: bool = True) -> Any:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE))
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=strict)


def _cells(
    lines: Iterator[str], header: _Header, path: Path
) -> Iterator[tuple[str, list[str], str]]:
    """Each record's place, its cells, and the text that they came from."""
    taken: list[str] = []

    def recorded() -> Iterator[str]:
        for line in lines:
            taken.append(line)
            yield line

    reader, number = _reader(recorded(), header.delimiter), header.lines + 1
    delimiter = re.escape(header.delimiter)
    another_row = re.compile(rf"(^|{delimiter})[^\s{delimiter}]+({_IMAGE})({delimiter}|$)", re.I)
    while True:
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            if len(taken) > 1 or "end of data" in str(error):
                raise _open_quote(path, number) from error
            cells = _with_bare_quotes(taken[0], header.delimiter)
        # Two stray quotes make one valid record of all the rows between them.
        if len(taken) > 1 and sum(bool(another_row.search(line)) for line in taken) > 1:
            inside = [line for cell in cells if "\n" in cell for line in cell.split("\n")]
            if any(header.delimiter in line and another_row.search(line) for line in inside):
                raise _open_quote(path, number)
        yield f"line {number}", cells, taken[-1]
        number += len(taken)
        taken.clear()


def _with_bare_quotes(line: str, delimiter: str) -> list[str]:
    """A line that is not valid CSV: `x.jpg,"Stop" on a sign`, or one with spaces after quotes."""
    try:
        padding = rf'" +(?={re.escape(delimiter)}|$)'
        return next(_reader([re.sub(padding, '"', line)], delimiter))
    except csv.Error:
        return line.rstrip("\n").split(delimiter)


def _records(
    rows: Iterator[tuple[str, list[str], str]], header: _Header, path: Path, options: ReadOptions
) -> Iterator[tuple[str, dict[str, Any]]]:
    names, width = header.names, len(header.names)
    ways = find_columns(tuple(names), options)
    ends_in_caption = ways[0].texts == (names[-1],)
    lists = {name for way in ways for name in way.texts} | {ways[0].optional.get("triplets")}
    answers = ways[0].roles.get("answer", ())
    for place, cells, line in rows:
        if not "".join(cells).strip() or cells == names:  # files that were joined repeat the header
            continue
        if "".join(cells[width:]).strip():
            *before, caption = line.rstrip("\n").split(header.delimiter, width - 1)
            # With more columns, the stray delimiter could be in any of them.
            if width > 2 or not ends_in_caption or '"' in "".join(before) + caption.lstrip()[:1]:
                cause = f"has {len(cells)} cells, and the header {width}. Put quotes around a cell"
                raise refusal(path, place, f"{cause} that has {header.delimiter!r} in it.")
            cells = [*before, caption]
        record: dict[str, Any] = dict(zip(names, chain(cells, [""] * width), strict=False))
        for name in filter(None, lists):
            if record[name].startswith(("[", "(")):
                record[name] = _as_list(record[name], of_anything=name in answers)
        yield place, record


def _as_list(cell: str, of_anything: bool) -> Any:
    """A list as JSON, pandas or NumPy writes it in a cell. Any other text is left as it is.

    Args:
        of_anything: whether it may hold numbers too, as a list of answers may.
    """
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


def _open_quote(path: Path, number: int) -> Exception:
    cause = (
        'a quote opens and does not close in its row. Close it, and write a quote in text as "".'
    )
    return refusal(path, f"line {number}", cause)


def _claims(path: Path) -> bool:
    if path.suffix.lower() == ".txt" and path.is_file():  # as Excel and Kaggle name some tables
        return bool(re.search(rf'({_IMAGE})"? ?[\t,;|]|[\t,;|]\S+({_IMAGE})', peek(path), re.I))
    return path.suffix.lower() in (".csv", ".tsv", ".tab", ".psv")


CSV = Format(_claims, read_delimited)
