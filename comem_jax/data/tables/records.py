"""Turns a table's records into rows of captions, classes, statements or questions."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import Any

from comem_jax.data.examples import Annotated, Text, Truth
from comem_jax.data.files.folders import entries, subfolders
from comem_jax.data.labels import as_spelled
from comem_jax.data.reading import LEGACY, BadRecord, NoColumns, Reading, Records, Row, refusal
from comem_jax.data.tables import cells, reshaping
from comem_jax.data.tables.columns import Columns, captions_in, find_columns, plain_name
from comem_jax.data.tables.split_column import watch_of, with_split_column

Record = Mapping[str, Any]
INFERRED = "inferred"  # a key of `Reading.shared`, once a table has needed more than its names


def record_rows(records: Records, path: Path, reading: Reading) -> Iterator[Row]:
    """Turns the records of the file `path` into rows, finding their columns as it goes."""
    keys: tuple[str, ...] | None = None
    watch = None
    records = _plain(records, path, reading)
    if reading.split_column not in ("", LEGACY):
        records = with_split_column(records, reading)
    for place, record in records:
        try:
            if not isinstance(record, Mapping):
                raise NoColumns('not a record such as {"image": "x.jpg", "caption": "a cat"}.')
            if tuple(record) != keys:
                ways = find_columns(tuple(record), reading.options)
                if keys is None:
                    columns = _first_way(ways, record, reading)
                else:
                    columns = _later_way(ways, columns.kind, record.keys() <= {*keys}, reading)
                keys = tuple(record)
                for note in columns.notes:
                    reading.note(note)
                if watch := None if "split" in columns.optional else watch_of(reading):
                    watch.meet(record, (columns.image, *columns.texts))
            if watch and watch.open:
                watch.see(record)
            yield from _rows(columns, record, path, place, reading)
        except BadRecord as error:
            if not (keys and isinstance(error, NoColumns) and isinstance(record, Mapping)):
                raise refusal(path, place, error) from error
            # Earlier records had the columns, so this one merely lacks a value.
            image = str(record.get(columns.image, "")) or None
            yield Row(image, (), place, lacks=" or ".join(columns.roles))


def _plain(records: Records, path: Path, reading: Reading) -> Records:
    """Returns the records as they are if the first has the columns, and else reshapes them."""
    start = list(islice(records, 1))
    if not start or not isinstance(start[0][1], Mapping) or has_columns(start[0][1], reading):
        return chain(start, records)
    reading.shared[INFERRED] = True
    start += islice(records, reshaping.SAMPLE)
    try:
        shape = reshaping.find_shape([record for _, record in start], reading.options)
    except BadRecord as error:
        raise refusal(path, start[0][0], error) from error
    return reshaping.reshaped(chain(start, records), shape, reading)


def has_columns(names: Iterable[str], reading: Reading) -> bool:
    """Whether `names` include an image's and a text's, even if they then clash."""
    try:
        return bool(find_columns(tuple(names), reading.options))
    except BadRecord as error:
        return not isinstance(error, NoColumns)


def _first_way(ways: Sequence[Columns], record: Record, reading: Reading) -> Columns:
    """Chooses how to read a file that starts with `record`, with a note on the other ways."""

    def has_classes(way: Columns) -> bool:
        labels = [record[name] for name in way.roles.get("label", ())]
        return any(cells.is_filled(label) and cells.truth_in(label) is None for label in labels)

    if any(way.kind == "retrieval" for way in ways):  # a label such as "cat" leaves it that
        if has_classes(ways[0]):
            reading.note("The labels are not true or false, so it is read as retrieval.")
        ways = [way for way in ways if not has_classes(way)]
    for other in (way for way in ways if way.kind not in (ways[0].kind, "retrieval")):
        if ways[0].kind != reading.options.kind:
            reading.note(
                f"It is read as {ways[0].kind}. To read {' and '.join(map(repr, other.texts[:3]))} "
                f"as a {other.kind} task, set data.kind={other.kind}."
            )
    if ways[0].kind != "retrieval" and any(way.kind == "retrieval" for way in ways):
        reading.note(f"It is read as {ways[0].kind}, not retrieval, because of data.kind.")
    return ways[0]


def _later_way(ways: Sequence[Columns], kind: str, no_new_key: bool, reading: Reading) -> Columns:
    """Chooses how to read a record with other keys. To lack a value does not change its kind."""
    if ways[0].kind == reading.options.kind and not no_new_key:
        return ways[0]
    alike = [way for way in ways if way.kind == kind]
    if no_new_key and not alike:
        raise NoColumns
    return (alike or ways)[0]


def _rows(columns: Columns, record: Record, path: Path, place: str, reading: Reading) -> list[Row]:
    if (texts := _texts(columns, record, reading)) is None:
        return []
    split = cells.split_named(record[name]) if (name := columns.optional.get("split")) else ""
    lacks = "" if texts else " or ".join(columns.roles)
    images = cells.images_in(cell := record[columns.image])
    if len(images) > 1 and type(cell) is str and _is_one_file(cell.strip(), path, reading):
        images = [cells.image_in(cell)]
    return [Row(image, texts, place, split, lacks, columns.kind) for image in images]


def _is_one_file(name: str, table: Path, reading: Reading) -> bool:
    """Whether what looks like a gallery, such as `shot 1.jpg, final.jpg`, is the name of a file."""
    if reading.options.is_legacy:
        return True
    if (key := f"names like galleries in {table.parent}") not in reading.shared:
        tops = [Path(reading.options.images)] if reading.options.images else []
        tops += [table.parent] if table.is_absolute() else []  # a table in memory has no folder
        folders = (f for top in tops if top.is_dir() for f in (top, *subfolders(top)))
        names = (entry.name for folder in folders for entry in entries(folder))
        reading.shared[key] = set(filter(cells.BETWEEN_IMAGES.search, names))
    if name.rpartition("/")[2] in reading.shared[key]:
        return True
    return os.path.isfile(name if name.startswith("/") else f"{table.parent}/{name}")  # noqa: PTH113


def _texts(columns: Columns, record: Record, reading: Reading) -> Sequence[Text] | None:
    """Reads a record's texts. They are empty if a value is missing, and None if it is dropped."""
    roles = columns.roles
    if "caption" in roles:
        return captions_in(record, roles["caption"], columns.optional.get("triplets", ""))
    if "class" in roles:
        return as_spelled(*cells.classes_in(record[roles["class"][0]]))

    def filled(role: str) -> list[str]:
        return [text for name in roles[role] for text in cells.texts_in(record[name], f"a {role}")]

    if "target" in roles:
        if not cells.is_filled(target := record[roles["target"][0]]):
            return ()
        if not cells.is_target(target):
            cause = f"a target must be text, a number, or true or false, not {cells.brief(target)}."
            raise BadRecord(cause)
        return [Annotated(text, target) for text in filled("text")]
    # Statements are in lower case, so that case cannot give the label away.
    if "negative" in roles:
        true, false = ([text.lower() for text in filled(role)] for role in roles)
        return cells.paired(true, false, reading)
    if "label" in roles:
        if not cells.is_filled(label := record[roles["label"][0]]):
            return ()
        if (is_true := cells.truth_in(label)) is None:
            raise BadRecord(
                f"the label {cells.brief(label)} is neither true nor false. Write 1 or 0, true or "
                "false, or yes or no. If these are answers to questions, set data.kind=vqa; if "
                "they are classes, set data.kind=classification."
            )
        return [Annotated(text.lower(), Truth(is_true)) for text in filled("statement")]
    answers = [answer for name in roles["answer"] for answer in _answers(name, record[name])]
    names = map(columns.optional.get, ("question_type", "answer_type"))
    question_type, answer_type = (record[name] if name else None for name in names)
    scoring = cells.scoring_for(answers)
    return cells.question_in(filled("question"), answers, question_type, answer_type, scoring)


def _answers(column: str, value: Any) -> tuple[str, ...]:
    if isinstance(value, str) and re.search(r"[;|]", value) and plain_name(column) == "answers":
        raise BadRecord(
            f'{cells.brief(value)} may be one answer or several. Write a list, as in ["red", '
            '"pink"], or use the columns answer1, answer2 and so on.'
        )
    return cells.answers_in(value)
