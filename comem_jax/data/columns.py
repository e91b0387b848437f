"""Finds the image and the captions in a record, whatever its columns are called."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from comem_jax.data.cells import brief, image_in, texts_in, triplets_in
from comem_jax.data.reading import BadRecord, NoColumns, Reading, ReadOptions, Row, refusal
from comem_jax.data.splits import SPLIT_WORDS
from comem_jax.types import AnnotatedCaption

# In order of preference, and without case, spaces or punctuation: "File Name" is "filename".
IMAGE_NAMES = """image filepath filename imagepath imagefile imagename image.*filename .+filename
    imgpath img path file filenames images photo picture jpg png imageid""".split()  # noqa: SIM905
CAPTION_NAMES = """caption captions text texts sentences sentence caption\\d+ text\\d+
    sentence\\d+ raw title description comment alttext alt prompt txt""".split()  # noqa: SIM905


class Columns(NamedTuple):
    """Which of a record's keys hold what."""

    image: str
    captions: tuple[str, ...]
    split: str | None
    triplets: str | None
    notes: tuple[str, ...]

    def rows(self, record: Mapping[str, Any], place: str) -> Iterator[Row]:
        captions = captions_in(record, self.captions, self.triplets)
        split = split_named(record[self.split]) if self.split else ""
        images = record[self.image]
        for image in images if images and isinstance(images, list) else [images]:
            yield Row(image_in(image), captions, place, split)


def record_rows(records: Iterable[tuple[str, Any]], path: Path, reading: Reading) -> Iterator[Row]:
    """The rows of `records`, each given after its place in the file `path`."""
    keys: tuple[str, ...] | None = None
    for place, record in records:
        try:
            if not isinstance(record, Mapping):
                raise NoColumns('not a record such as {"image": "x.jpg", "caption": "a cat"}.')
            if tuple(record) != keys:
                columns, keys = find_columns(tuple(record), reading.options), tuple(record)
                for note in columns.notes:
                    reading.note(note)
            yield from columns.rows(record, place)
        except BadRecord as error:
            if not (keys and isinstance(error, NoColumns) and isinstance(record, Mapping)):
                raise refusal(path, place, error) from error
            # Earlier records had the columns, so this one merely lacks a value.
            yield Row(str(record.get(columns.image, "")) or None, (), place)


@lru_cache(maxsize=64)
def find_columns(names: tuple[str, ...], options: ReadOptions) -> Columns:
    [image, *_], image_note = _choose(names, "image", options.image_column, IMAGE_NAMES)
    captions, caption_note = _choose(names, "caption", options.caption_column, CAPTION_NAMES)
    notes = tuple(filter(None, (image_note, caption_note)))
    return Columns(image, captions, _only(names, "split"), _only(names, "triplets"), notes)


def described_captions(record: Mapping[str, Any], options: ReadOptions) -> tuple[str, ...]:
    """The captions in a record that describes an image beside it, and so need not name one."""
    names = tuple(record)
    captions, _ = _choose(names, "caption", options.caption_column, CAPTION_NAMES)
    return captions_in(record, captions, _only(names, "triplets"))


def captions_in(
    record: Mapping[str, Any], columns: Sequence[str], triplets: str | None
) -> tuple[str, ...]:
    captions = [text for column in columns for text in texts_in(record[column])]
    if triplets and (supplied := triplets_in(record[triplets])):
        return tuple(AnnotatedCaption(text, supplied) for text in captions)
    return tuple(captions)


def split_named(value: Any) -> str:
    if not (word := "" if value is None else str(value).strip().lower()):
        return ""
    if word not in SPLIT_WORDS:
        raise BadRecord(f"{brief(value)} is not a split. Write train, val or test.")
    return SPLIT_WORDS[word]


def plain_name(name: str) -> str:
    return re.sub(r"[\W_]", "", name.casefold())


def _choose(
    names: Sequence[str], role: str, wanted: str, usual: Sequence[str]
) -> tuple[tuple[str, ...], str]:
    """The columns for `role`, and a note if there were others that it could have been."""
    listed = [wanted] if wanted in names else filter(None, wanted.split(","))
    patterns = ["|".join(re.escape(plain_name(name)) for name in listed)] if wanted else usual
    matches = [[n for n in names if re.fullmatch(p, plain_name(n))] for p in patterns]
    if not (found := list(filter(None, matches))):
        shown = ", ".join(map(brief, names[:20])) or "none"
        missing = f"no column {wanted!r}" if wanted else f"no {role} column"
        raise NoColumns(f"{missing}. Found: {shown}. Name the one with data.{role}_column.")
    chosen = found[0]
    if len({plain_name(name) for name in chosen}) < len(chosen):
        raise BadRecord(f"{' and '.join(map(repr, chosen))} are one name. Rename or remove one.")
    chosen = chosen[:1] if role == "image" else chosen
    others = dict.fromkeys(name for match in found for name in match if name not in chosen)
    note = (
        f"The {role}s are in {', '.join(map(repr, chosen))}, not {', '.join(map(repr, others))}; "
        f"data.{role}_column changes that."
    )
    return tuple(chosen), note if others else ""


def _only(names: Sequence[str], plain: str) -> str | None:
    return next((name for name in names if plain_name(name) == plain), None)
