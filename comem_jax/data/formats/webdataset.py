"""Reads WebDataset's tar shards, in which the members with one base name are one sample."""

import gzip
import re
import tarfile
import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import groupby
from pathlib import Path
from typing import Any

from comem_jax.data.examples import CLASSIFICATION, Text
from comem_jax.data.files.spans import Member, read_span
from comem_jax.data.files.text_files import MAX_LINE, parse_json, read_lines
from comem_jax.data.images import SUFFIXES, is_image
from comem_jax.data.labels import as_spelled
from comem_jax.data.reading import BadRecord, NoColumns, Reading, ReadOptions, Row, refusal
from comem_jax.data.tables.columns import described_captions
from comem_jax.data.tables.split_column import COLUMN_WORDS, split_in

GZIPPED_SHARD = re.compile(r"\.(tar\.gz|tgz)$", re.IGNORECASE)
_PLAIN_TEXTS = (".txt", ".caption")
_TEXTS = (*_PLAIN_TEXTS, ".json")
_CLASS = ".cls"
_GLANCE = 64  # samples of a shard, after which their JSON is only read if it has named a split
# Images hardly compress, so a real shard is far inside these.
_MAX_GROWTH = 20  # times its size on disk
_ANY_SHARD_MAY_HAVE = 64_000_000  # bytes, unpacked
MAX_TEXT = 256_000_000  # bytes in one gzipped shard, since they are held in memory

_DAMAGE = (tarfile.TarError, OSError, EOFError, zlib.error, ValueError, OverflowError, MemoryError)


_Captions = tuple[Member | None, Sequence[Text]]  # the member that has them, and the captions
_Fields = dict[str, Member]  # by what follows the sample's key, such as ".jpg"


def read_shard(path: Path, reading: Reading) -> Iterator[Row]:
    # CLIP_benchmark's retrieval shards have a caption on each line.
    marks = [m for folder in path.parents[:2] if (m := folder / "dataset_type.txt").is_file()]
    by_line = any(b"retrieval" in mark.read_bytes() for mark in marks)
    reading.use(*marks)
    rows, options = list[tuple[int, Row]](), reading.options
    has_splits = reading.has_split_column
    groups = _groups(_members(path, reading))
    has_classes = options.kind == CLASSIFICATION and any(
        member.name.lower().endswith(_CLASS) for _, group in groups for member in group
    )
    names = _class_names(path, reading) if has_classes else {}
    lacks, kind = ("class", CLASSIFICATION) if has_classes else ("caption", "retrieval")
    for key, sample in (sample for group in groups for sample in _samples(*group)):
        fields = {member.name[len(key) :].lower(): member for member in sample}
        image = _image(fields, options)
        try:
            if has_classes:
                text, captions = _class(fields, names, options)
            else:
                text, captions = _captions(fields, by_line, options)
            facts = _facts(fields, options) if has_splits or len(rows) < _GLANCE else {}
            split = split_in(facts, reading) if facts or has_splits else ""
            has_splits = has_splits or any(str(v).lower() in COLUMN_WORDS for v in facts.values())
        except ValueError as error:
            raise refusal(path, ascii(key), error) from error
        for spare in (m for m in sample if m is not image and m is not text):
            cause = "Members of shards not read, as their sample's image or caption is another"
            reading.drop(cause, example=spare.name)
        row = Row(image, captions, ascii(key), split, lacks, kind)
        rows.append(((image or sample[0]).offset, row))
    # In the order of the images, so that a gzipped shard is only ever read forward.
    return (row for _, row in sorted(rows, key=lambda placed: placed[0]))


def _groups(found: Iterable[Member]) -> list[tuple[str, list[Member]]]:
    """Groups members by their name up to its first dot, wherever in the shard they are.

    A name that comes again with an image and a text of its own is another sample.
    """
    groups, latest = [], dict[str, list[Member]]()
    for key, neighbours in groupby(found, key=lambda m: re.sub(r"\.[^/]*$", "", m.name)):
        run = list(neighbours)
        if key in latest and not (_captioned(run) and _captioned(latest[key])):
            latest[key] += run
        else:
            latest[key] = run
            groups.append((key, run))
    return groups


def _captioned(group: list[Member], texts: tuple[str, ...] = _TEXTS) -> set[str]:
    """Returns the names, less the suffix, of the images that have a text of the same name."""
    written = {_stem(m.name) for m in group if m.name.lower().endswith(texts)}
    images = (m.name for m in group if is_image(m.name))
    return {_stem(name) for name in images if name in written or _stem(name) in written}


def _samples(key: str, group: list[Member]) -> Iterable[tuple[str, list[Member]]]:
    """Splits a group into several samples, where the dots are a part of the images' names."""
    if len(group) < 4:
        return [(key, group)]
    has_text = any(_stem(m.name) == key and m.name.lower().endswith(_TEXTS) for m in group)
    if len(stems := _captioned(group, _PLAIN_TEXTS if has_text else _TEXTS)) < 2:
        return [(key, group)]
    samples = defaultdict(list)
    for member in group:
        stem = _stem(member.name)
        while stem not in stems and len(stem) > len(key):
            stem = _stem(stem)
        samples[stem if stem in stems else _stem(member.name)].append(member)
    return samples.items()


def _image(fields: _Fields, options: ReadOptions) -> Member | None:
    """Chooses the named image, or one with a text of its own, or ".jpg" before ".depth.png"."""
    if named := fields.get(f".{options.image_column.lower()}"):
        return named
    kinds = sorted((kind for kind in fields if kind.endswith(SUFFIXES)), key=len)
    if len(kinds) > 1 and not fields.keys() & _TEXTS:
        kinds.sort(key=lambda kind: not any(_stem(kind) + text in fields for text in _TEXTS))
    return fields[kinds[0]] if kinds else None


def _captions(fields: _Fields, by_line: bool, options: ReadOptions) -> _Captions:
    """Reads the captions in the named field, or `.txt`, or `.json`, or the only other text."""

    def plain(kind: str) -> _Captions:
        text = _text(fields[kind], options.encoding)
        lines = text.split("\n") if by_line else [text]
        return fields[kind], list(filter(None, map(str.strip, lines)))

    named = f".{options.caption_column.lower() or 'txt'}"
    if named in fields and not named.endswith(".json"):
        return plain(named)
    texts = [] if options.caption_column else [k for k in fields if k.endswith(_PLAIN_TEXTS)]
    for kind in sorted((kind for kind in fields if kind.endswith(".json")), key=len)[:1]:
        if not isinstance(record := parse_json(_text(fields[kind], options.encoding)), dict):
            raise BadRecord('its JSON is not a record such as {"caption": "a cat"}.')
        try:
            return fields[kind], described_captions(record, options)
        except NoColumns:
            if not texts:
                raise
    if len(texts) > 1:
        choices = " or ".join(kind[1:] for kind in texts[:5])
        raise BadRecord(f"it has several texts. Set data.caption_column to {choices}.")
    return plain(texts[0]) if texts else (None, ())


def _class(fields: _Fields, names: dict[str, str], options: ReadOptions) -> _Captions:
    """Reads the class in a sample's `.cls`, which is its name or its number."""
    member = fields.get(_CLASS)
    if not (label := _text(member, options.encoding).strip() if member else ""):
        return member, ()
    if label.isdigit() and names and not names.get(label):
        raise BadRecord(f"classnames.txt has no name for its class, {label}. Add a line for it.")
    return member, as_spelled(names.get(label, label))


def _class_names(shard: Path, reading: Reading) -> dict[str, str]:
    """Maps numbers to names by CLIP_benchmark's `classnames.txt`, if there is one."""
    for file in filter(Path.is_file, (folder / "classnames.txt" for folder in shard.parents[:2])):
        reading.use(file)
        return {str(number): line.strip() for number, line in enumerate(read_lines(file, reading))}
    return {}


def _facts(fields: _Fields, options: ReadOptions) -> dict[str, Any]:
    """Returns the record in a sample's JSON, which it need not have if it has a text."""
    with suppress(KeyError, ValueError):
        record = parse_json(_text(fields[".json"], options.encoding))
        return record if isinstance(record, dict) else {}
    return {}


def _text(member: Member, encoding: str) -> str:
    if member.size > MAX_LINE:
        raise BadRecord(f"its text is longer than the limit of {MAX_LINE:,} bytes. Shorten it.")
    try:
        return member.read_bytes().decode(encoding or "utf-8-sig")
    except UnicodeError as error:
        raise BadRecord("its text is not UTF-8. Name its encoding with data.encoding.") from error


def _stem(name: str) -> str:
    return name.rpartition(".")[0]


def is_shard(path: Path) -> bool:
    if GZIPPED_SHARD.search(path.name):  # unless it has been unpacked, and kept
        return not path.with_name(GZIPPED_SHARD.sub(".tar", path.name)).exists()
    return path.suffix.lower() == ".tar"


def _members(path: Path, reading: Reading) -> Iterator[Member]:
    """Yields the regular files in order, and counts the other members, except folders."""
    try:
        is_packed, held = read_span(path, 0, 2) == b"\x1f\x8b", 0
        opened: Any = _Bounded(path) if is_packed else path.open("rb")
        with opened as file, tarfile.open(fileobj=file, mode="r:") as shard:
            while member := shard.next():
                shard.members.clear()  # type: ignore[attr-defined]
                name, size, content = member.name, member.size, None
                if not member.isreg() or member.issparse() or name.rpartition("/")[2][:1] == ".":
                    if not member.isdir():
                        reading.drop("Hidden files and links in shards, not read", example=name)
                    continue
                if is_packed and name.lower().endswith((*_TEXTS, _CLASS)) and size <= MAX_LINE:
                    if (held := held + size) > MAX_TEXT:
                        raise _too_large(path, f"{MAX_TEXT:,} bytes of text")
                    content = file.read(size)
                yield Member(name, path, member.offset_data, size, is_packed, content)
            # tarfile takes a header that is cut or damaged for the end of the archive.
            file.seek(shard.offset)
            if file.read(512) != bytes(512):
                raise tarfile.ReadError("it stops short")
            # Reading on checks gzip's sum, and finds a second archive joined to the first.
            while rest := file.read(1 << 20):
                if rest.strip(b"\0"):
                    cause = "goes on past its end, as tar files that were joined do."
                    raise refusal(path, "", f"{cause} Keep each in a file of its own.")
    except _DAMAGE as error:
        raise refusal(path, "", f"is not a whole tar file ({error}). Fetch it again.") from error


class _Bounded(gzip.GzipFile):
    """Refuses to go past the limit before it unpacks anything, so a header is enough to stop it."""

    def __init__(self, path: Path) -> None:
        super().__init__(path, "rb")
        self._path = path
        self._limit = max(_ANY_SHARD_MAY_HAVE, _MAX_GROWTH * path.stat().st_size)

    def seek(self, offset: int, whence: int = 0) -> int:
        self._check(offset)
        return super().seek(offset, whence)

    def read(self, size: int | None = -1) -> bytes:
        if size is None or not 0 <= size <= 2 * MAX_LINE:  # tarfile reads a long name whole
            raise _too_large(self._path, f"{2 * MAX_LINE:,} bytes in one header")
        self._check(self.tell())
        return super().read(size)

    def _check(self, position: int) -> None:
        if position > self._limit:
            raise _too_large(self._path, f"{self._limit:,} bytes for a file of its size")


def _too_large(path: Path, limit: str) -> Exception:
    cause = f"unpacks to more than the limit of {limit}. If you trust it, unpack it with gunzip."
    return refusal(path, "", cause)
