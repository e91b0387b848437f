"""Reads the benchmarks' files of statements and questions. `protocols/` makes streams of them."""

import re
from collections.abc import Iterator
from difflib import SequenceMatcher
from pathlib import Path
from typing import Any

from comem_jax.data.examples import Scoring, Text
from comem_jax.data.files.folders import other_files, subfolders
from comem_jax.data.files.text_files import keys_in, peek, read_json
from comem_jax.data.formats.json_records import each_record
from comem_jax.data.images import is_image
from comem_jax.data.reading import BadRecord, Reading, Row, refusal
from comem_jax.data.splits.making import SPLIT_WORDS, split_of, without_split
from comem_jax.data.tables.cells import image_in, paired, question_in, texts_in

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

_TDIUC_TYPES = """absurd activity_recognition attribute color counting object_presence
    object_recognition positional_reasoning scene_recognition sentiment_understanding
    sport_recognition utility_affordance""".split()  # noqa: SIM905
_SUBSET = re.compile(r"(train|val|test)20\d\d")

_SCENES = "shop_and_dining workplace home_or_hotel transportation sport_and_leisure outdoors"
_FUNCTIONS = "object attribute relation logical knowledge scenetext"
STAGES = {  # CLOVE's two streams, each by the letters that give an order of its stages
    "scene": dict(zip("abcdef", _SCENES.split(), strict=True)),
    "function": dict(zip("oarlks", _FUNCTIONS.split(), strict=True)),
}


def read_vl_checklist(path: Path, reading: Reading) -> Iterator[Row]:
    """Reads VL-CheckList's images with true and false texts, which ConStruct-VL uses."""

    def row(record: Any, place: str) -> Row | None:
        if not (type(record) is list and len(record) == 2 and type(record[1]) is dict):
            raise BadRecord(f"not an image and its texts. Write it as {_EXAMPLE}.")
        if missing := [key for key in ("POS", "NEG") if key not in record[1]]:
            raise BadRecord(f"no {missing[0]!r}. Write it as {_EXAMPLE}.")
        image = image_in(record[0])
        true, false = (list(map(_cleaned, texts_in(record[1][key]))) for key in ("POS", "NEG"))
        texts = paired(true, false, reading)
        return None if texts is None else Row(image, texts, place, "", "POS or NEG", "matching")

    return filter(None, each_record(read_json(path, reading), "", path, row))


def _cleaned(text: str) -> str:
    """Cleans a text as the benchmark does. Upper case in POS alone would give a relation away."""
    return " ".join(re.sub(r'[.!"()*#:;~]', " ", text.lower()).split()[:40])


def vl_checklist_task(path: Path) -> str:
    return _TASK_OF.get("/".join(path.parts[-3:])) or without_split(path.stem)


def is_vl_checklist(path: Path) -> bool:
    return {"POS", "NEG"} <= keys_in(path) and bool(re.match(r"\[\s*\[", peek(path)))


def read_vqa(path: Path, reading: Reading) -> Iterator[Row]:
    """Reads VQA v2's or TDIUC's annotations in `path`, with the questions in a file near it."""
    other = _questions_file(path)
    reading.use(other)

    def asked(record: Any, _: str) -> tuple[str, list[str]]:
        return str(record["question_id"]), texts_in(record["question"])

    questions = dict(each_record(read_json(other, reading), "questions", other, asked))
    document, answered = read_json(path, reading), set()
    header = document.get("data_subtype") if isinstance(document, dict) else ""
    subset = _SUBSET.search(f"{header} {path.name} {other.name}")

    def row(record: Any, place: str) -> Row | None:
        if (key := str(record["question_id"])) not in questions:
            reading.drop(f"Annotations dropped because {other.name} lacks their question")
            return None
        answered.add(key)
        image, kind = image_in(record["image_id"]), record.get("question_type")
        if isinstance(image, str) and image.isdecimal():
            image = f"COCO_{subset[0]}_{image:0>12}.jpg" if subset else f"{image:0>12}.jpg"
        scoring: Scoring = "tdiuc" if kind in _TDIUC_TYPES else "vqa"
        types = kind, record.get("answer_type")
        return _row(image, question_in(questions[key], record["answers"], *types, scoring), place)

    yield from filter(None, each_record(document, "annotations", path, row))
    if not answered:
        raise refusal(path, "", f"has no question_id of {other}. Put its own questions beside it.")
    unanswered = len(questions) - len(answered)
    reading.drop("Questions dropped because they have no annotation", unanswered)


def read_partition(path: Path, reading: Reading) -> Iterator[Row]:
    """Reads one of VQACL's files, which each have one skill's questions for one split."""

    def row(record: Any, place: str) -> Row:
        image = image_in(record["img_id"])
        types = record.get("question_type"), record.get("answer_type")
        asked = question_in(record["sent"], record["answers"], *types, "vqacl")
        return _row(image and f"{image}.jpg", asked, place)

    return each_record(read_json(path, reading), "", path, row)


def _row(image: Any, asked: tuple[Text, ...], place: str, split: str = "") -> Row:
    return Row(image, asked, place, split, lacks="question or answer", kind="vqa")


def skill_of_partition(path: Path) -> str:
    return without_split(path.stem).rpartition("q_")[2]


def _questions_file(annotations: Path) -> Path:
    """Finds the likeliest questions of the same split, beside it or in a `Questions` folder."""
    near = [f for top in annotations.parents[:2] for f in subfolders(top, depth=1)]
    for folder in (annotations.parent, *(f for f in near if "question" in f.name.lower())):
        files = (f for f in other_files(folder) if {"questions", "question_id"} <= keys_in(f))
        if found := [f for f in files if split_of(f.name) == split_of(annotations.name)]:
            return max(found, key=lambda f: SequenceMatcher(None, f.name, annotations.name).ratio())
    example = "v2_OpenEnded_mscoco_train2014_questions.json"
    cause = f"its questions are missing. Put their file, such as {example}, beside it."
    raise refusal(annotations, "", cause)


def is_vqa(path: Path) -> bool:
    keys = keys_in(path)  # with a text of its own, it is an ordinary table
    has_text = keys & {"question", "caption", "captions", "text"}
    return {"annotations", "question_id", "image_id", "answers"} <= keys and not has_text


def is_partition(path: Path) -> bool:
    if re.fullmatch(r"karpathy_(train|val|test)_q_\w+\.json", path.name):
        return True
    return {"img_id", "sent", "answers"} <= keys_in(path) and peek(path).startswith("[")


def read_clove(path: Path, reading: Reading) -> Iterator[Row]:
    """Reads CLOVE's JSON release. Its records are documented, but not its names or outer shape."""
    named_split = split_of(Path(*path.parts[-2:]))

    def row(record: Any, place: str) -> Row | None:
        if place == "record 1" and not {"question", "image_id"} & record.keys():
            return None  # MMF's files start with a header
        image, kind = image_in(record["image_id"]), record.get("raw_question_type")
        if isinstance(image, str):
            image += "" if is_image(image) else ".jpg"
            image = f"{source}/{image}" if (source := record.get("image_source")) else image
        answers = record.get("answers") or record.get("answer")
        asked = question_in(record["question"], answers, kind if type(kind) is str else None)
        split = "" if named_split else SPLIT_WORDS.get(str(record.get("set_name")), "")
        return _row(image, asked, place, split)

    records = _clove_records(read_json(path, reading))
    return filter(None, each_record(records, "", path, row))


def stage_of(path: Path) -> str:
    """Returns the CLOVE stage that the file or its folder is named after, or ""."""
    for name in (path.stem, *(folder.name for folder in path.parents[:2])):
        letters = re.sub("[^a-z]", "", name.lower())
        for stage in (stage for stages in STAGES.values() for stage in stages.values()):
            if stage.replace("_", "") in letters:
                return stage
    return ""


def _clove_records(document: Any) -> Any:
    """Finds the records, which are in a list, bare or under a key, or else under their ids."""
    if not isinstance(document, dict):
        return document
    if "data" in document:
        return _clove_records(document["data"])
    lists = [value for value in document.values() if value and isinstance(value, list)]
    return lists[0] if len(lists) == 1 else list(document.values())


def is_clove(path: Path) -> bool:
    if path.suffix.lower() == ".json" and path.name.startswith("fcl_mmf_"):
        return True
    keys = keys_in(path)
    is_alike = {"question", "image_id", "image_source"} <= keys and "caption" not in keys
    return is_alike and ("stage" in keys or bool(stage_of(path)))
