"""WebDataset: tar shards, in which the members with one base name are one sample."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import groupby
from pathlib import Path
from typing import Any

from comem_jax.data.examples import Text
from comem_jax.data.files.text_files import MAX_LINE, parse_json
from comem_jax.data.formats.tar_files import TEXTS, Member, members
from comem_jax.data.images import SUFFIXES
from comem_jax.data.reading import (
    LEGACY,
    BadRecord,
    Format,
    NoColumns,
    Reading,
    ReadOptions,
    Row,
    refusal,
)
from comem_jax.data.splits.columns import COLUMN_WORDS, NO_COLUMN, split_in
from comem_jax.data.tables.columns import described_captions

_GZIPPED = re.compile(r"\.(tar\.gz|tgz)$", re.IGNORECASE)
_PLAIN_TEXTS = (".txt", ".caption")
_GLANCE = 64  # samples of a shard, after which their JSON is only read if it has named a split

_Fields = dict[str, Member]  # by what follows the sample's key, such as ".jpg"


def read_shard(path: Path, reading: Reading) -> Iterator[Row]:
    # CLIP_benchmark's retrieval shards have a caption on each line.
    marks = [m for folder in path.parents[:2] if (m := folder / "dataset_type.txt").is_file()]
    by_line = any(b"retrieval" in mark.read_bytes() for mark in marks)
    reading.use(*marks)
    rows, options = list[tuple[int, Row]](), reading.options
    has_splits = bool(reading.split_column) or options.split_column not in ("", NO_COLUMN, LEGACY)
    for key, sample in (s for group in _groups(members(path, reading)) for s in _samples(*group)):
        fields = {member.name[len(key) :].lower(): member for member in sample}
        image = _image(fields, options)
        try:
            text, captions = _captions(fields, by_line, options)
            facts = _facts(fields, options) if has_splits or len(rows) < _GLANCE else {}
            split = split_in(facts, reading) if facts or has_splits else ""
            has_splits = has_splits or any(str(v).lower() in COLUMN_WORDS for v in facts.values())
        except ValueError as error:
            raise refusal(path, ascii(key), error) from error
        for spare in (m for m in sample if m is not image and m is not text):
            cause = "Members of shards not read, as their sample's image or caption is another"
            reading.drop(cause, example=spare.name)
        rows.append(((image or sample[0]).offset, Row(image, captions, ascii(key), split)))
    # In the order of the images, so that a gzipped shard is only ever read forward.
    return (row for _, row in sorted(rows, key=lambda placed: placed[0]))


def is_gzipped(path: Path) -> bool:
    return bool(_GZIPPED.search(path.name))


def _groups(found: Iterable[Member]) -> list[tuple[str, list[Member]]]:
    """Members by their name up to its first dot, wherever in the shard they are.

    A name that comes again with an image and a text of its own is another sample.
    """
    groups, latest = [], dict[str, list[Member]]()
    for key, neighbours in groupby(found, key=lambda m: re.sub(r"\.[^/]*$", "", m.name)):
        run = list(neighbours)
        if key in latest and not (_is_whole(run) and _is_whole(latest[key])):
            latest[key] += run
        else:
            latest[key] = run
            groups.append((key, run))
    return groups


def _is_whole(group: list[Member]) -> bool:
    """Whether it has an image and a text that differ in nothing but the suffix."""
    return bool(_captioned(group, TEXTS))


def _captioned(group: list[Member], texts: tuple[str, ...]) -> set[str]:
    """The names, less the suffix, of the images that have a text of the same name."""
    written = {_stem(m.name) for m in group if m.name.lower().endswith(texts)}
    images = (m.name for m in group if m.name.lower().endswith(SUFFIXES))
    return {_stem(name) for name in images if name in written or _stem(name) in written}


def _samples(key: str, group: list[Member]) -> Iterable[tuple[str, list[Member]]]:
    """The group as one sample; or as several, where the dots are a part of the images' names."""
    if len(group) < 4:
        return [(key, group)]
    has_text = any(_stem(m.name) == key and m.name.lower().endswith(TEXTS) for m in group)
    if len(stems := _captioned(group, _PLAIN_TEXTS if has_text else TEXTS)) < 2:
        return [(key, group)]
    samples = defaultdict(list)
    for member in group:
        stem = _stem(member.name)
        while stem not in stems and len(stem) > len(key):
            stem = _stem(stem)
        samples[stem if stem in stems else _stem(member.name)].append(member)
    return samples.items()


def _image(fields: _Fields, options: ReadOptions) -> Member | None:
    """The one that is named; or with a text of its own; or ".jpg" before ".depth.png"."""
    if named := fields.get(f".{options.image_column.lower()}"):
        return named
    kinds = sorted((kind for kind in fields if kind.endswith(SUFFIXES)), key=len)
    if len(kinds) > 1 and not fields.keys() & TEXTS:
        kinds.sort(key=lambda kind: not any(_stem(kind) + text in fields for text in TEXTS))
    return fields[kinds[0]] if kinds else None


def _captions(
    fields: _Fields, by_line: bool, options: ReadOptions
) -> tuple[Member | None, tuple[Text, ...]]:
    """From the field that is named; or `.txt`; or `.json`; or the only other text."""

    def plain(kind: str) -> tuple[Member, tuple[str, ...]]:
        text = _text(fields[kind], options.encoding)
        lines = text.split("\n") if by_line else [text]
        return fields[kind], tuple(filter(None, map(str.strip, lines)))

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


def _facts(fields: _Fields, options: ReadOptions) -> dict[str, Any]:
    """The record in a sample's JSON. Beside a text, it need not have one."""
    with suppress(ValueError):
        if ".json" in fields:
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


def _claims(path: Path) -> bool:
    if is_gzipped(path):  # unless it has been unpacked, and kept
        return not path.with_name(_GZIPPED.sub(".tar", path.name)).exists()
    return path.suffix.lower() == ".tar"


WEBDATASET = Format(_claims, read_shard, several="parts", streamed=True)
