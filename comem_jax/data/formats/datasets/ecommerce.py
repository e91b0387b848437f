"""ECommerce-T2I: for each split, a table of texts and one of base64 images, joined on an id."""

import base64
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from comem_jax.data.files.text_files import filled_lines
from comem_jax.data.reading import Format, Reading, Row, one_caption, refusal
from comem_jax.data.splits.making import split_of

MAX_IMAGE_LINE = 64_000_000  # bytes
_TEXTS = re.compile(r"\.(text|txt)\.tsv$")


@dataclass(frozen=True, slots=True)
class _Field:
    name: str
    table: Path
    span: tuple[int, int] | None  # offset and size; None if the table lacks this id

    def read_bytes(self) -> bytes:
        if not self.span:
            raise FileNotFoundError(self.name)
        with self.table.open("rb") as file:
            file.seek(self.span[0])
            # This takes both alphabets, as both are in use, and the padding may be missing.
            return base64.urlsafe_b64decode(file.read(self.span[1]).strip() + b"==")

    def __str__(self) -> str:
        return f"{self.table}, {self.name}"


def read_ecommerce(path: Path, reading: Reading) -> Iterator[Row]:
    table = path.with_name(_TEXTS.sub("", path.name) + ".img.tsv")
    if not table.is_file():
        if split_of(Path(path.name)) == "test":  # its images were never released
            reading.drop("Texts not read, as they have no table of images", example=path.name)
            return
        raise refusal(path, "", f"its images are missing. Put {table.name} beside it.")
    reading.use(table)
    spans = dict(_spans(table))
    for place, line in filled_lines(path, reading):
        name, _, text = line.partition("\t")
        yield Row(_Field(name, table, spans.get(name)), one_caption(text), place)


def _spans(table: Path) -> Iterator[tuple[str, tuple[int, int]]]:
    with table.open("rb") as file:
        for number, line in enumerate(iter(partial(file.readline, MAX_IMAGE_LINE + 1), b""), 1):
            if len(line) > MAX_IMAGE_LINE:
                cause = f"longer than the limit of {MAX_IMAGE_LINE:,} bytes. Shrink its image."
                raise refusal(table, f"line {number}", cause)
            name, _, image = line.partition(b"\t")
            yield name.decode("utf-8-sig", "replace"), (file.tell() - len(image), len(image))


ECOMMERCE = Format(lambda path: bool(_TEXTS.search(path.name)), read_ecommerce)
