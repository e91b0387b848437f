"""Text and JSON as people save them, within limits that make a wrong file a quick refusal."""

import json
import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from comem_jax.data.reading import BadRecord, refusal

MAX_LINE = 1_000_000  # characters
MAX_NESTING = 32

_CHUNK = 1 << 20
_NAME_THE_ENCODING = "Save it as UTF-8, or name its encoding, as in data.encoding=gb18030."
# Bytes that are not UTF-8 arrive as surrogates. Western text has no four in a row.
_NOT_WESTERN = re.compile("[^\0-\x7f\udc80-\udcff]|[\udc80-\udcff]{4}")
_JSON_STRING = re.compile(r'"(?:[^"\\]++|\\.)*+"?', re.DOTALL)


def read_lines(path: Path, encoding: str = "", limit: int = MAX_LINE) -> Iterator[str]:
    """Each line, with "\\n" for any line ending. `limit` is in characters; -1 for none."""
    try:
        encoding = encoding or _encoding_of(path)
        with path.open(encoding=encoding) as file:
            read = partial(file.readline, limit + 1 if limit > 0 else -1)
            for number, line in enumerate(iter(read, ""), start=1):
                if 0 < limit < len(line.rstrip("\n")):
                    cause = f"longer than the limit of {limit:,} characters. Is it the right file?"
                    raise refusal(path, f"line {number}", cause)
                yield line.removeprefix("\ufeff")  # files that were joined have one in each part
    except OSError as error:
        raise refusal(path, "", f"cannot be read ({error.strerror}). Check the path.") from error
    except (UnicodeError, LookupError) as error:
        raise refusal(path, "", f"is not {encoding} text. {_NAME_THE_ENCODING}") from error


def filled_lines(path: Path, encoding: str = "") -> Iterator[tuple[str, str]]:
    """The lines that are not blank, stripped, each after its place in the file."""
    for number, line in enumerate(read_lines(path, encoding), start=1):
        if line := line.strip():
            yield f"line {number}", line


def read_text(path: Path, encoding: str = "") -> str:
    return "".join(read_lines(path, encoding, limit=-1))


def read_json(path: Path, encoding: str = "") -> Any:
    try:
        return parse_json(read_text(path, encoding))
    except json.JSONDecodeError as error:
        place = f"line {error.lineno}, column {error.colno}"
        raise refusal(path, place, f"not JSON ({error.msg}). Fix it, or fetch it again.") from error
    except ValueError as error:
        raise refusal(path, "", error) from error


def parse_json(text: str) -> Any:
    if text.count("[") + text.count("{") > MAX_NESTING:
        marks = np.frombuffer(_JSON_STRING.sub("", text).encode(errors="replace"), np.uint8) | 32
        marks = marks[(marks == ord("{")) | (marks == ord("}"))]  # bit 5 turns [ ] into { }
        if np.cumsum(np.where(marks == ord("{"), 1, -1)).max(initial=0) > MAX_NESTING:
            raise BadRecord(f"nested deeper than the limit of {MAX_NESTING}. Flatten it.")
    return json.loads(text)


def peek(path: Path, at_end: bool = False) -> str:
    """The ASCII in the first or last 64 KB, to recognise a format by. Any encoding will do."""
    try:
        with path.open("rb") as file:
            file.seek(max(path.stat().st_size - 65536, 0) if at_end else 0)
            return file.read(65536).decode("ascii", "ignore").replace("\0", "").lstrip()
    except OSError:
        return ""


def keys_in(path: Path) -> set[str]:
    """The keys, at any depth, near the start of a `.json` file. None for another file."""
    return set(re.findall(r'"(\w+)"\s*:', peek(path))) if path.suffix.lower() == ".json" else set()


def _encoding_of(path: Path) -> str:
    """UTF-8 or 16, or else Windows-1252 as Excel writes it. Any other would be a guess."""
    with path.open("rb") as start:
        encoding = json.detect_encoding(start.read(4))
    if encoding != "utf-8":
        return encoding
    is_western, stray_line, lines = True, 0, 1
    with path.open(encoding="utf-8", errors="surrogateescape") as file:
        for chunk in iter(partial(file.read, _CHUNK), ""):
            if not chunk.isascii():
                if not stray_line and (stray := re.search("[\udc80-\udcff]", chunk)):
                    stray_line = lines + chunk.count("\n", 0, stray.start())
                is_western = is_western and not _NOT_WESTERN.search(chunk)
            lines += chunk.count("\n")
    if stray_line and not is_western:
        cause = f"not UTF-8, and the file is not all Windows-1252 either. {_NAME_THE_ENCODING}"
        raise refusal(path, f"line {stray_line}", cause)
    return "cp1252" if stray_line else "utf-8"
