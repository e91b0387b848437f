"""VL-CheckList's files, which are ConStruct-VL's: images, each with a true and a false text."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from comem_jax.data.files.text_files import keys_in, peek, read_json
from comem_jax.data.formats.json_records import each_record
from comem_jax.data.reading import BadRecord, Format, Reading, Row
from comem_jax.data.splits.making import without_split
from comem_jax.data.tables.cells import image_in, paired, texts_in

TASK_FILES = {
    "spatial_relation": ("Relation/vg/spatial.json",),
    "size": ("Attribute/vg/size.json", "Attribute/vaw/size.json"),
    "material": ("Attribute/vg/material.json", "Attribute/vaw/material.json"),
    "action_relation": ("Relation/vg/action.json",),
    "color": ("Attribute/vg/color.json", "Attribute/vaw/color.json"),
    "state": ("Attribute/vg/state.json", "Attribute/vaw/state.json"),
    "action_attribute": ("Attribute/vg/action.json", "Attribute/vaw/action.json"),
}
_TASK_OF = {file: task for task, files in TASK_FILES.items() for file in files}
_EXAMPLE = '["VG_100K/1.jpg", {"POS": ["red car"], "NEG": ["blue car"]}]'


def read_vl_checklist(path: Path, reading: Reading) -> Iterator[Row]:
    def row(record: Any, place: str) -> Row | None:
        if not (type(record) is list and len(record) == 2 and type(record[1]) is dict):
            raise BadRecord(f"not an image and its texts. Write it as {_EXAMPLE}.")
        if missing := [key for key in ("POS", "NEG") if key not in record[1]]:
            raise BadRecord(f"no {missing[0]!r}. Write it as {_EXAMPLE}.")
        image = image_in(record[0])
        true, false = (list(map(_cleaned, texts_in(record[1][key]))) for key in ("POS", "NEG"))
        texts = paired(true, false, reading)
        return (
            None if texts is None else Row(image, texts, place, lacks="POS or NEG", kind="matching")
        )

    return filter(None, each_record(read_json(path, reading), "", path, row))


def _cleaned(text: str) -> str:
    """As the benchmark does. Relations are often upper case in POS alone, which gives it away."""
    return " ".join(re.sub(r'[.!"()*#:;~]', " ", text.lower()).split()[:40])


def _claims(path: Path) -> bool:
    return {"POS", "NEG"} <= keys_in(path) and bool(re.match(r"\[\s*\[", peek(path)))


VL_CHECKLIST = Format(
    _claims,
    read_vl_checklist,
    several="parts",
    task_of=lambda path: _TASK_OF.get("/".join(path.parts[-3:])) or without_split(path.stem),
    inner_folders=("data", "Relation", "Attribute", "vg", "vaw"),
)
