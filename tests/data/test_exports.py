"""Nested, keyed and chat-style records, shops' tables, and the names that they give to files."""

import json
import unicodedata
from pathlib import Path
from urllib.parse import quote

import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from comem_jax import UserError
from comem_jax.data.reading import ReadOptions
from comem_jax.data.screening import screened
from comem_jax.data.task_reader import read_task
from tests.data.writers import picture, put, put_images, table


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("exports")
    put_images(folder, range(4))
    return folder


def read(folder, content, name="t.json", **options):
    return read_task(put(folder / name, content), ReadOptions(**options), whole=True)


def found(examples):
    def shown(text, answers):
        return (text, *answers.given) if hasattr(answers, "given") else text

    return {Path(str(e.image)).name: [shown(*pair) for pair in e.pairs] for e in examples}


def wrapped(value, steps):
    for step in steps:
        value = [value] if step is list else {step: value}
    return value


STEPS = st.lists(st.sampled_from(["data", "result", "value", list]), max_size=4)
TEXTS = st.lists(st.text("ab é", min_size=1).map(str.strip).filter(bool), min_size=1, max_size=3)


@settings(max_examples=150)
@given(
    texts=st.lists(TEXTS, min_size=1, max_size=3),
    image_steps=STEPS,
    text_steps=STEPS,
    image_key=st.sampled_from(["image", "file_name", "captioning"]),
    outer=st.sampled_from(["list", "lines", "keyed", "envelope"]),
)
def test_columns_are_found_at_any_depth(folder, texts, image_steps, text_steps, image_key, outer):
    records = [
        {
            "id": n,
            "input": wrapped({image_key: f"{n}.jpg", "width": 8}, image_steps),
            "output": wrapped({"text": each, "id": 5}, text_steps),
        }
        for n, each in enumerate(texts)
    ]
    content = {
        "list": records,
        "lines": "\n".join(map(json.dumps, records)),
        "keyed": {f"{n}": record for n, record in enumerate(records)},
        "envelope": {"status": "ok", "response": {"items": records}},
    }[outer]
    task = read(folder, content, "t.jsonl" if outer == "lines" else "t.json")
    assert found(task.train) == {f"{n}.jpg": each for n, each in enumerate(texts)}


@pytest.mark.parametrize(
    "document",
    [
        {"7": {"filename": "0.jpg", "caption": "a"}, "8": {"filename": "1.jpg", "caption": "b"}},
        {"0": {"caption": "a"}, "1": {"caption": "b"}},
        {"version": 2, "captions by file": {"0.jpg": "a", "1.jpg": "b"}},
        {"columns": ["image", "text"], "index": [0, 1], "data": [["0.jpg", "a"], ["1.jpg", "b"]]},
        {
            "image": {"0": "0.jpg", "1": "1.jpg"},
            "text": {"0": "a", "1": "b"},
            "valid": {"0": 1, "1": 1},
        },
        {"shot": {"0": "0.jpg", "1": "1.jpg"}, "text": {"0": "a", "1": "b"}},
        [{"image": {"url": "0.jpg"}, "text": "a"}, {"image": {"url": "1.jpg"}, "text": "b"}],
    ],
)
def test_keyed_documents(folder, document):
    assert found(read(folder, document).train) == {"0.jpg": ["a"], "1.jpg": ["b"]}


def test_records_may_be_keyed_within_each_split(folder):
    task = read(folder, {"train": {"0.jpg": "a"}, "test": {"1.jpg": "b"}, "extra": {"2.jpg": "c"}})
    assert (found(task.train), found(task.test)) == ({"0.jpg": ["a"]}, {"1.jpg": ["b"]})
    assert "Not read in t.json: 'extra'." in task.origin.notes


def test_a_split_that_first_appears_late_in_nested_records_is_kept(folder):
    records = [{"data": {"image": "0.jpg", "text": "a"}}] * 300
    task = read(folder, [*records, {"data": {"image": "1.jpg", "text": "b"}, "split": "test"}])
    assert found(task.test) == {"1.jpg": ["b"]} and list(found(task.train)) == ["0.jpg"]


def test_each_nested_question_keeps_its_own_answers(folder):
    asked = [
        {"question": "Who?", "given": [{"answer": "Jo"}, {"answer": "Al"}]},
        {"question": "Why?", "given": [{"answer": "rain"}]},
    ]
    task = read(folder, [{"image": "0.jpg", "qas": asked}])
    assert found(task.train) == {"0.jpg": [("Who?", "Jo", "Al"), ("Why?", "rain")]}


def test_a_models_predictions_are_never_mixed_with_annotations(folder):
    def task(number, annotations, predictions):
        return {
            "annotations": annotations,
            "predictions": predictions,
            "data": {"x": f"{number}.jpg"},
        }

    def result(text, **more):
        return {"result": [{"value": {"text": [text]}}], **more}

    records = [
        task(0, [], [result("a guess")]),
        task(1, [result("a cup"), result("junk", was_cancelled=True), result("a mug")], []),
    ]
    column = "annotations.result.value.text"
    with pytest.raises(UserError, match=rf"'predictions.result.value.text'.*'{column}'"):
        read(folder, records)
    chosen = read(folder, records, caption_column=column)
    assert found(chosen.train) == {"1.jpg": ["a cup", "a mug"]}
    assert chosen.origin.skipped[0].endswith("record 1: no caption")


TURNS = [("Who?", "Jo"), ("Why?", "rain")]
LLAVA = {
    "image": "0.jpg",
    "chat": [
        {"from": speaker, "value": text}
        for question, answer in TURNS
        for speaker, text in (("human", f"<image>\n{question}"), ("gpt", answer))
    ],
}
MESSAGES = {
    "chat": [
        {"role": "system", "content": "Be brief."},
        {
            "role": "user",
            "content": [{"image_url": {"url": "0.jpg"}}, {"type": "text", "text": "Who?"}],
        },
        {"role": "assistant", "content": [{"type": "text", "text": "Jo"}]},
        {"role": "user", "content": "Why?"},
        {"role": "assistant", "content": "rain"},
    ]
}


@pytest.mark.parametrize("record", [LLAVA, MESSAGES])
def test_a_chat_gives_questions_or_captions(folder, record):
    task = read(folder, [record])
    assert found(task.train) == {"0.jpg": TURNS}
    assert "data.caption_column=chat" in " ".join(task.origin.notes)
    assert found(read(folder, [record], caption_column="chat").train) == {"0.jpg": ["Jo", "rain"]}


def test_a_prefix_and_a_suffix_are_a_question_and_its_answer(folder):
    task = read(folder, [{"image": "0.jpg", "prefix": "Who?", "suffix": "Jo"}])
    assert found(task.train) == {"0.jpg": [("Who?", "Jo")]}


def test_a_products_further_rows_take_its_text_and_no_other_products(folder):
    rows = [
        ("Handle", "Title", "Variant Image", "Image Src"),
        ("red", "Red Mug", "3.jpg", "0.jpg"),
        ("red", "", "", "1.jpg"),
        ("red", "", "", ""),
        ("blue", "", "", "2.jpg"),
    ]
    task = read(folder, table(rows), "t.csv")
    assert found(task.train) == {"0.jpg": ["Red Mug"], "1.jpg": ["Red Mug"]}
    assert task.origin.skipped == (f"{folder}/t.csv, line 5: no caption",)
    assert "Rows that add no image or text to their product: 1." in task.origin.notes


@pytest.mark.parametrize("cell", ["0.jpg, 1.jpg", "0.jpg|1.jpg|", "['0.jpg', '1.jpg']"])
def test_a_cell_may_list_several_images(folder, cell):
    task = read(folder, table([("Images", "Description"), (cell, "a")]), "t.csv")
    assert found(task.train) == {"0.jpg": ["a"], "1.jpg": ["a"]}


def test_images_may_be_in_a_column_called_webp(folder):
    rows = pyarrow.Table.from_pylist([{"caption": "a", "webp": picture(0, "WEBP")}])
    pyarrow.parquet.write_table(rows, folder / "t.parquet")
    assert read_task(folder / "t.parquet").train[0].image.read_bytes() == picture(0, "WEBP")


@settings(max_examples=60)
@given(
    stem=st.text("aé한 ,%+", min_size=1, max_size=5).map(lambda stem: f"x{stem}"),
    forms=st.tuples(*[st.sampled_from(["NFC", "NFD"])] * 2),
    spelled=st.sampled_from(
        [
            "img/{plain}",
            "img/{quoted}",
            "https://a.invalid/s/{quoted}?v=1",
            "/files/?d=img/{quoted}",
        ]
    ),
)
def test_a_file_is_found_however_its_name_is_spelled(tmp_path_factory, stem, forms, spelled):
    folder = tmp_path_factory.mktemp("names")
    on_disk, name = (unicodedata.normalize(form, f"{stem}.jpg") for form in forms)
    put(folder / "img" / on_disk, picture(1))
    rows = [("image", "text"), (spelled.format(plain=name, quoted=quote(name)), "a")]
    assert read(folder, table(rows), "t.csv").train[0].image.read_bytes() == picture(1)


def test_a_name_is_taken_as_it_is_written_before_it_is_decoded(tmp_path):
    put(tmp_path / "a%20b.jpg", picture(1))
    put(tmp_path / "a b.jpg", picture(2))
    assert read(tmp_path, {"a%20b.jpg": "a"}).train[0].image.read_bytes() == picture(1)


def test_addresses_share_a_file_only_if_they_differ_by_their_query(folder):
    names = ["2024/0.jpg?v=1", "2024/0.jpg?v=2", "2025/1.jpg", "red/2.jpg", "blue/2.jpg"]
    rows = [("image", "text"), *((f"https://a.invalid/{name}", name) for name in names)]
    task = screened(read(folder, table([*rows, ("3.jpg", "local")]), "t.csv"))
    assert found(task.train) == {"0.jpg": names[:2], "1.jpg": names[2:3], "3.jpg": ["local"]}
    assert [line.rpartition(": ")[2] for line in task.origin.skipped] == ["missing"] * 2


def test_addresses_are_found_in_as_many_folders_as_they_have(tmp_path):
    for number in range(8):
        put(tmp_path / f"site/{number}/main.jpg", picture(number))
    task = read(tmp_path, {f"https://a.invalid/up/{n}/main.jpg": "a" for n in range(8)})
    assert [e.image.read_bytes() for e in task.train] == [picture(n) for n in range(8)]


def test_absolute_paths_may_have_a_split_column(folder):
    rows = [
        ("image", "text", "split"),
        (folder / "0.jpg", "a", "train"),
        (folder / "1.jpg", "b", "test"),
    ]
    assert found(read(folder, table(rows), "t.csv").test) == {"1.jpg": ["b"]}
