"""Reads text and JSON as people save them, and quickly refuses a file that is past the limits."""

import gzip
import io
import json
import logging
import re
import zlib
from collections.abc import Callable, Iterator
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import chardet
import numpy as np

from comem_jax.data.files.spans import stamp
from comem_jax.data.reading import WARNING, BadRecord, Reading, refusal

logger = logging.getLogger(__name__)

MAX_LINE = 1_000_000  # characters
MAX_NESTING = 32

_BLOCK = 65536  # bytes
# With more code pages to choose from, a few Western accents would be taken for another script.
_ENCODINGS = "ascii utf-8 utf-8-sig utf-16 utf-16-le utf-16-be utf-32 utf-32-le utf-32-be cp1252"
_MOST_WARNINGS = 3  # for a task, which may have a text file for each image
_NAME_THE_ENCODING = "Save it as UTF-8, or name its encoding, as in data.encoding=cp1250."
_JSON_STRING = re.compile(r'"(?:[^"\\]++|\\.)*+"?', re.DOTALL)
_FIRST_ACCENT = re.compile(rb'[\x80-\xff][^\n"]*.?', re.DOTALL)  # and the rest of its line or cell

_AsRecord = Callable[[list[tuple[str, Any]]], Any]

MAX_UNPACKED = 2_000_000_000  # bytes
MAX_RATIO = 100  # of the unpacked size to the file's
ALWAYS_ALLOWED = 50_000_000  # bytes, at any ratio


def read_lines(path: Path, reading: Reading | str = "", limit: int = MAX_LINE) -> Iterator[str]:
    """Yields each line, with "\\n" for any line ending. `limit` is in characters, and -1 for none.

    `reading` takes any warning. Where only an encoding is given, the warning is logged.
    """
    encoding = reading if isinstance(reading, str) else reading.options.encoding
    try:
        encoding = encoding or _encoding_of(path, reading)
        with open_bytes(path) as content, io.TextIOWrapper(content, encoding) as file:
            read = partial(file.readline, limit + 1 if limit > 0 else -1)
            for number, line in enumerate(iter(read, ""), start=1):
                if 0 < limit < len(line) and not line.endswith("\n"):
                    cause = f"longer than the limit of {limit:,} characters. Is it the right file?"
                    raise refusal(path, f"line {number}", cause)
                yield line.removeprefix("\ufeff")  # files that were joined have one in each part
    except OSError as error:
        raise refusal(path, "", f"cannot be read ({error.strerror}). Check the path.") from error
    except (UnicodeError, LookupError) as error:
        place = _first_stray(path) if encoding == "utf-8" else ""
        raise refusal(path, place, f"is not {encoding} text. {_NAME_THE_ENCODING}") from error


def filled_lines(path: Path, reading: Reading | str = "") -> Iterator[tuple[str, str]]:
    """Yields the lines that are not blank, stripped, each after its place in the file."""
    for number, line in enumerate(read_lines(path, reading), start=1):
        if line := line.strip():
            yield f"line {number}", line


def read_json(path: Path, reading: Reading | str = "", as_record: _AsRecord | None = None) -> Any:
    try:
        return parse_json("".join(read_lines(path, reading, limit=-1)), as_record)
    except json.JSONDecodeError as error:
        place = f"line {error.lineno}, column {error.colno}"
        raise refusal(path, place, f"not JSON ({error.msg}). Fix it, or fetch it again.") from error
    except ValueError as error:
        raise refusal(path, "", error) from error


def parse_json(text: str, as_record: _AsRecord | None = None) -> Any:
    if text.count("[") + text.count("{") > MAX_NESTING:
        marks = np.frombuffer(_JSON_STRING.sub("", text).encode(errors="replace"), np.uint8) | 32
        marks = marks[(marks == ord("{")) | (marks == ord("}"))]  # bit 5 turns [ ] into { }
        if np.cumsum(np.where(marks == ord("{"), 1, -1)).max(initial=0) > MAX_NESTING:
            raise BadRecord(f"nested deeper than the limit of {MAX_NESTING}. Flatten it.")
    return json.loads(text, object_pairs_hook=as_record)


def peek(path: Path, at_end: bool = False) -> str:
    """Returns the ASCII in the first or last 64 KB, to recognise a format in any encoding."""
    try:
        with gzip.open(path) if is_gzipped(path) else path.open("rb") as file:
            file.seek(max(path.stat().st_size - _BLOCK, 0) if at_end else 0)
            return file.read(_BLOCK).decode("ascii", "ignore").replace("\0", "").lstrip()
    except (OSError, EOFError, zlib.error):
        return ""


def keys_in(path: Path) -> set[str]:
    """Returns the keys, at any depth, near the start of a `.json` file. Other files have none."""
    return set(re.findall(r'"(\w+)"\s*:', peek(path))) if path.suffix.lower() == ".json" else set()


def _encoding_of(path: Path, reading: Reading | str) -> str:
    """Detects a file's encoding from a sample, with a warning unless it is Unicode.

    The sample ends with the first line that has more than ASCII. So a stray byte further on is
    refused, and does not change how all the other lines are read.
    """
    sample = block = _block(path)
    if b"\0" not in block:  # UTF-16 has no lines until it is decoded
        sample = block[: accent.end()] if (accent := _FIRST_ACCENT.search(block)) else b""
    if (encoding := _detected(sample)) == "cp1252":
        _warn(path, block.decode("cp1252", "replace"), reading)
    return encoding


@lru_cache(maxsize=1)  # a task may have a text file for each image, and all in ASCII
def _detected(sample: bytes) -> str:
    found = chardet.detect(sample, include_encodings=_ENCODINGS.split(), compat_names=False)
    return found["encoding"] or "utf-8"  # it names none for text with many control characters


def _block(path: Path) -> bytes:
    """Returns the first block with more than ASCII, as a table's first accent may come late."""
    with open_bytes(path) as file:
        block = first = file.read(_BLOCK)
        while block and block.isascii():
            block = file.read(_BLOCK)
        return block + file.readline(_BLOCK) if block else first[:1024]


def _first_stray(path: Path) -> str:
    """Returns the place of the first byte that is not UTF-8."""
    with open_bytes(path) as raw, io.TextIOWrapper(raw, "utf-8", "surrogateescape") as file:
        line = 1
        for text in iter(partial(file.read, _BLOCK), ""):
            before, *after = re.split("[\udc80-\udcff]", text, maxsplit=1)
            line += before.count("\n")
            if after:
                return f"line {line}"
    return ""


def _warn(path: Path, text: str, reading: Reading | str) -> None:
    """Warns of Windows-1252, and shows the longest cell with an accent, likely a caption."""
    cells = re.split(r'[\r\n\t,;|"<>]', text)
    cell = max((cell for cell in cells if not cell.isascii()), key=len, default="")
    start = max(next((n for n, letter in enumerate(cell) if not letter.isascii()), 0) - 40, 0)
    warning = (
        f"{path} is not Unicode, so it is read as Windows-1252: {cell[start : start + 80]!r}. If "
        "that looks wrong, name its encoding, as in data.encoding=cp1250."
    )
    if isinstance(reading, str):
        logger.warning("%s", warning)
        return
    (files := reading.shared.setdefault("not unicode", set())).add(path)
    is_early = len(files) <= _MOST_WARNINGS
    reading.note(WARNING + warning if is_early else "More files are not Unicode.")


def is_gzipped(path: Path) -> bool:
    return path.suffix.lower() == ".gz"


def inner_suffix(path: Path) -> str:
    """Returns the suffix that gives the format: ".csv" for both `a.CSV` and `a.csv.gz`."""
    return (path.with_suffix("") if is_gzipped(path) else path).suffix.lower()


def open_bytes(path: Path) -> io.BufferedReader | gzip.GzipFile:
    """Opens a file's content. A gzipped one is measured first, so no reader holds too much."""
    if not is_gzipped(path):
        return path.open("rb")
    _measure(path, stamp(path))
    return gzip.open(path)


def check_unpacked_size(path: Path, size: int) -> None:
    limit = min(MAX_UNPACKED, max(ALWAYS_ALLOWED, MAX_RATIO * path.stat().st_size))
    if size > limit:
        cause = f"unpacks past the limit of {limit:,} bytes for a file of its size."
        raise refusal(path, "", f"{cause} If it is the right file, save it uncompressed.")


@lru_cache(maxsize=256)
def _measure(path: Path, _stamp: object) -> None:
    """Counts the unpacked bytes, because the size that a gzip file declares wraps at 4 GB."""
    try:
        with gzip.open(path) as file:
            while file.read(1 << 20):
                check_unpacked_size(path, file.tell())
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise refusal(path, "", f"is not a whole gzip file ({error}). Fetch it again.") from error
