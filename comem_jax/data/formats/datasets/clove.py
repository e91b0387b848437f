"""CLOVE's JSON release. Its records are documented; its file names and outer shape are not."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from comem_jax.data.files.text_files import keys_in, read_json
from comem_jax.data.formats.json_records import each_record
from comem_jax.data.images import SUFFIXES
from comem_jax.data.reading import Format, Reading, Row
from comem_jax.data.splits.making import SPLIT_WORDS, split_of, without_split
from comem_jax.data.tables.cells import image_in, question_in

STAGES = {
    "scene": {
        "a": "shop_and_dining",
        "b": "workplace",
        "c": "home_or_hotel",
        "d": "transportation",
        "e": "sport_and_leisure",
        "f": "outdoors",
    },
    "function": {
        "o": "object",
        "a": "attribute",
        "r": "relation",
        "l": "logical",
        "k": "knowledge",
        "s": "scenetext",
    },
}


def read_clove(path: Path, reading: Reading) -> Iterator[Row]:
    named_split = split_of(Path(*path.parts[-2:]))

    def row(record: Any, place: str) -> Row | None:
        if place == "record 1" and not {"question", "image_id"} & record.keys():
            return None  # MMF's files start with a header
        image, kind = image_in(record["image_id"]), record.get("raw_question_type")
        if isinstance(image, str):
            image += "" if image.lower().endswith(SUFFIXES) else ".jpg"
            image = f"{source}/{image}" if (source := record.get("image_source")) else image
        answers = record.get("answers") or record.get("answer")
        asked = question_in(record["question"], answers, kind if type(kind) is str else None)
        split = "" if named_split else SPLIT_WORDS.get(str(record.get("set_name")), "")
        return Row(image, asked, place, split, lacks="question or answer", kind="vqa")

    records = _records(read_json(path, reading))
    return filter(None, each_record(records, "", path, row))


def stage_of(path: Path) -> str:
    """The stage that the file or its folder is named after; empty if none."""
    for name in (path.stem, *(folder.name for folder in path.parents[:2])):
        letters = re.sub("[^a-z]", "", name.lower())
        for stage in (stage for stages in STAGES.values() for stage in stages.values()):
            if stage.replace("_", "") in letters:
                return stage
    return ""


def _records(document: Any) -> Any:
    """A list, bare or under a key; or else records by their ids."""
    if not isinstance(document, dict):
        return document
    if "data" in document:
        return _records(document["data"])
    lists = [value for value in document.values() if value and isinstance(value, list)]
    return lists[0] if len(lists) == 1 else list(document.values())


def _claims(path: Path) -> bool:
    if path.suffix.lower() == ".json" and path.name.startswith("fcl_mmf_"):
        return True
    keys = keys_in(path)
    is_alike = {"question", "image_id", "image_source"} <= keys and "caption" not in keys
    return is_alike and ("stage" in keys or bool(stage_of(path)))


CLOVE = Format(
    _claims,
    read_clove,
    several="parts",
    task_of=lambda path: stage_of(path) or without_split(path.stem),
    folder_is_a_hint=True,
)
