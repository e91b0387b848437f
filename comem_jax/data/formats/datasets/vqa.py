"""Questions about COCO's images: VQA v2's and TDIUC's pairs of files, and VQACL's partitions."""

import re
from collections.abc import Iterator
from difflib import SequenceMatcher
from pathlib import Path
from typing import Any

from comem_jax.data.examples import Scoring
from comem_jax.data.files.folders import other_files, subfolders
from comem_jax.data.files.text_files import keys_in, peek, read_json
from comem_jax.data.formats.json_records import each_record
from comem_jax.data.reading import Format, Reading, Row, refusal
from comem_jax.data.splits.making import split_of, without_split
from comem_jax.data.tables.cells import image_in, question_in, texts_in

_TDIUC_TYPES = """absurd activity_recognition attribute color counting object_presence
    object_recognition positional_reasoning scene_recognition sentiment_understanding
    sport_recognition utility_affordance""".split()  # noqa: SIM905
_SUBSET = re.compile(r"(train|val|test)20\d\d")


def read_vqa(path: Path, reading: Reading) -> Iterator[Row]:
    """`path` has the annotations. Their questions are in a file near it."""
    other = _questions_file(path)
    reading.use(other)
    questions = dict(
        each_record(
            read_json(other, reading),
            "questions",
            other,
            lambda record, _: (str(record["question_id"]), texts_in(record["question"])),
        )
    )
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
        asked = question_in(
            questions[key], record["answers"], kind, record.get("answer_type"), scoring
        )
        return Row(image, asked, place, lacks="question or answer", kind="vqa")

    yield from filter(None, each_record(document, "annotations", path, row))
    if not answered:
        raise refusal(path, "", f"has no question_id of {other}. Put its own questions beside it.")
    reading.drop(
        "Questions dropped because they have no annotation", len(questions) - len(answered)
    )


def read_partition(path: Path, reading: Reading) -> Iterator[Row]:
    def row(record: Any, place: str) -> Row:
        image, kind = image_in(record["img_id"]), record.get("question_type")
        asked = question_in(
            record["sent"], record["answers"], kind, record.get("answer_type"), "vqacl"
        )
        return Row(image and f"{image}.jpg", asked, place, lacks="question or answer", kind="vqa")

    return each_record(read_json(path, reading), "", path, row)


def skill_of_partition(path: Path) -> str:
    return without_split(path.stem).rpartition("q_")[2]


def _questions_file(annotations: Path) -> Path:
    """Of the questions of the same split, beside it or in a `Questions` folder, the most alike."""
    near = [f for top in annotations.parents[:2] for f in subfolders(top, depth=1)]
    for folder in (annotations.parent, *(f for f in near if "question" in f.name.lower())):
        files = (f for f in other_files(folder) if {"questions", "question_id"} <= keys_in(f))
        if found := [
            f for f in files if split_of(Path(f.name)) == split_of(Path(annotations.name))
        ]:
            return max(found, key=lambda f: SequenceMatcher(None, f.name, annotations.name).ratio())
    example = "v2_OpenEnded_mscoco_train2014_questions.json"
    cause = f"its questions are missing. Put their file, such as {example}, beside it."
    raise refusal(annotations, "", cause)


def _are_annotations(path: Path) -> bool:
    keys = keys_in(path)  # with a text of its own, it is an ordinary table
    has_text = keys & {"question", "caption", "captions", "text"}
    return {"annotations", "question_id", "image_id", "answers"} <= keys and not has_text


def _is_partition(path: Path) -> bool:
    if re.fullmatch(r"karpathy_(train|val|test)_q_\w+\.json", path.name):
        return True
    return {"img_id", "sent", "answers"} <= keys_in(path) and peek(path).startswith("[")


VQA = Format(_are_annotations, read_vqa)
VQACL = Format(
    _is_partition,
    read_partition,
    several="parts",
    task_of=skill_of_partition,
    inner_folders=("vqa", "Partition_Q"),
)
