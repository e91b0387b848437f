"""WebDataset: tar shards, in which neighbouring members with one base name are one sample.

Members are read where they lie in the shard. Nothing is unpacked.
"""

import re
import tarfile
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path

from comem_jax.data.columns import described_captions
from comem_jax.data.images import MAX_BYTES, SUFFIXES
from comem_jax.data.reading import BadRecord, Format, Reading, Row, refusal
from comem_jax.data.text_files import MAX_LINE, parse_json


@dataclass(frozen=True, slots=True)
class _Member:
    name: str
    shard: Path
    offset: int
    size: int

    def read_bytes(self) -> bytes:
        if self.size > MAX_BYTES:
            raise ValueError(f"larger than the limit of {MAX_BYTES:,} bytes")
        with self.shard.open("rb") as file:
            file.seek(self.offset)
            return file.read(self.size)

    def __str__(self) -> str:
        return f"{self.shard}, {self.name}"


def read_shard(path: Path, reading: Reading) -> Iterator[Row]:
    # CLIP_benchmark's retrieval shards have a caption on each line.
    marks = (folder / "dataset_type.txt" for folder in path.parents[:2])
    by_line = any(mark.is_file() and b"retrieval" in mark.read_bytes() for mark in marks)
    for key, members in groupby(_members(path), key=_base_name):
        sample = {member.name.removeprefix(key).lower(): member for member in members}
        kinds = sorted((kind for kind in sample if kind.endswith(SUFFIXES)), key=len)
        image = sample[kinds[0]] if kinds else None  # ".jpg" before ".depth.png"
        try:
            captions = _captions(sample, by_line, reading)
        except ValueError as error:
            raise refusal(path, ascii(key), error) from error
        yield Row(image, captions, ascii(key))


def _base_name(member: _Member) -> str:
    return re.sub(r"\.[^/]*$", "", member.name)


def _members(path: Path) -> Iterator[_Member]:
    try:
        with tarfile.open(path, "r:") as shard:
            for member in shard:
                hidden = member.name.rpartition("/")[2].startswith(".")
                if member.isreg() and not member.issparse() and not hidden:
                    yield _Member(member.name, path, member.offset_data, member.size)
            # tarfile takes a header that is cut or damaged for the end of the archive.
            if _Member("", path, shard.offset, 512).read_bytes() != bytes(512):
                raise tarfile.ReadError("it stops short")
    except (tarfile.TarError, OSError, ValueError, OverflowError, MemoryError) as error:
        cause = f"is not a whole, uncompressed tar file ({error}). Fetch it again."
        raise refusal(path, "", cause) from error


def _captions(sample: dict[str, _Member], by_line: bool, reading: Reading) -> tuple[str, ...]:
    options = reading.options
    if ".txt" in sample and options.caption_column in ("", "txt"):
        text = _text(sample[".txt"], options.encoding)
        return tuple(filter(None, map(str.strip, text.split("\n") if by_line else [text])))
    if ".json" not in sample:
        return ()
    if not isinstance(record := parse_json(_text(sample[".json"], options.encoding)), dict):
        raise BadRecord('its JSON is not a record such as {"caption": "a cat"}.')
    return described_captions(record, options)


def _text(member: _Member, encoding: str) -> str:
    if member.size > MAX_LINE:
        raise BadRecord(f"its text is longer than the limit of {MAX_LINE:,} bytes. Shorten it.")
    try:
        return member.read_bytes().decode(encoding or "utf-8-sig")
    except UnicodeError as error:
        raise BadRecord("its text is not UTF-8. Name its encoding with data.encoding.") from error


WEBDATASET = Format(
    lambda p: p.suffix.lower() == ".tar", read_shard, several="parts", streamed=True
)
