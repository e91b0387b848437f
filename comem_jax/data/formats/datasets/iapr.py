"""IAPR TC-12: a small `.eng` file for each image. They look like XML, but not all of them parse."""

import html
import re
from collections.abc import Iterator
from pathlib import Path

from comem_jax.data.files.folders import entries
from comem_jax.data.files.text_files import read_lines
from comem_jax.data.reading import Format, Reading, Row, one_caption

_COMPLETE = "annotations_complete_eng"


def read_iapr(folder: Path, reading: Reading) -> Iterator[Row]:
    files = [folder] if folder.is_file() else sorted(map(Path, entries(folder)))
    for file in (file for file in files if file.suffix == ".eng"):
        reading.use(file)
        text = "".join(read_lines(file, reading))
        image = _field(text, "IMAGE") or f"images/{file.parent.name}/{file.stem}.jpg"
        yield Row(image, one_caption(_field(text, "DESCRIPTION").rstrip("; ")), file.name)


def _field(text: str, tag: str) -> str:
    content, closed, _ = text.partition(f"<{tag}>")[2].partition(f"</{tag}>")
    # Only whole entities: html.unescape would also read the "&not" in "ink&notes".
    content = re.sub(r"&#?\w+;", lambda entity: html.unescape(entity[0]), content)
    return " ".join(content.split()) if closed else ""


def _claims(folder: Path) -> bool:
    if not folder.is_dir():
        return False
    # The download has an earlier, partial set of the same files beside the complete one.
    outdone = folder.parent.name != _COMPLETE and (folder.parent.parent / _COMPLETE).is_dir()
    return not outdone and any(entry.name.endswith(".eng") for entry in entries(folder))


IAPR = Format(_claims, read_iapr, several="parts")
