"""Users' own matching and VQA tables."""

import json

import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from comem_jax import UserError
from comem_jax.data.reading import ReadOptions
from comem_jax.data.streams.sources import Stream
from comem_jax.data.task_reader import read_task
from tests.data.benchmark_writers import notes_of, tasks_at, texts
from tests.data.writers import put, put_images, table
from tests.support import quick_config


def read(path, **options):
    return read_task(path, ReadOptions(**options), whole=True)


def saved(folder, records, suffix):
    path = folder / f"t.{suffix}"
    if suffix == "parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), path)
        return path
    if suffix == "csv":
        return put(path, table([records[0], *(record.values() for record in records)]))
    return put(path, records if suffix == "json" else "\n".join(map(json.dumps, records)))


SUFFIXES = st.sampled_from(["csv", "json", "jsonl", "parquet"])
WORDS = st.text("aZé 1,'\"", min_size=1, max_size=6).map(str.strip).filter(bool)


@settings(max_examples=60)
@given(
    suffix=SUFFIXES,
    rows=st.lists(st.tuples(WORDS, st.booleans()), min_size=1, max_size=4),
    spelling=st.sampled_from([(0, 1), (0.0, 1.0), (False, True), ("No", "YES"), ("FALSE", "true")]),
)
def test_labelled_statements_however_they_are_saved(folder, suffix, rows, spelling):
    records = [{"image": "0.jpg", "Statement": s, "label": spelling[true]} for s, true in rows]
    found = texts(read(saved(folder, records, suffix)).train)
    assert [(text, text.true) for text in found] == [(s.lower(), true) for s, true in rows]


@settings(max_examples=80)
@given(
    suffix=SUFFIXES,
    text=WORDS,
    answers=st.lists(WORDS, min_size=1, max_size=11) | st.lists(st.integers(0, 9), min_size=1),
    form=st.sampled_from(["list", "records", "columns"]),
)
def test_questions_however_they_are_saved(folder, suffix, text, answers, form):
    given_as = {
        "list": {"answers": answers},
        "records": {"answers": [{"answer": a, "answer_id": n} for n, a in enumerate(answers)]},
        "columns": {f"answer_{n}": answer for n, answer in enumerate(answers)},
    }[form]
    record = {"image": "0.jpg", "question": text, **given_as, "type": "why", "answer_type": "other"}
    [question] = texts(read(saved(folder, [record], suffix)).train)
    assert question == text and vars(question) == {
        "answers": tuple(map(str, answers)),
        "question_type": "why",
        "answer_type": "other",
        "scoring": "vqa" if len(answers) == 10 else "normalised",
    }


def test_pairs_are_lower_cased_and_those_that_say_nothing_are_counted(folder):
    rows = "image,positive,negative\n0.jpg,Cup ON mat,cup under mat\n1.jpg,A,a\n2.jpg,a,"
    task = read(path := put(folder / "t.csv", rows))
    assert [(text, text.true, text.foil) for text in texts(task.train)] == [
        ("cup on mat", True, "cup under mat"),
        ("cup under mat", False, ""),
    ]
    assert "Pairs dropped because their two texts are the same: 1." in task.origin.notes
    assert task.origin.skipped == (f"{path}, line 4: no positive or negative",)


@pytest.mark.parametrize("suffix", ["csv", "jsonl", "parquet"])
@pytest.mark.parametrize(
    ("record", "default", "other"),
    [
        ({"caption": "a", "label": 1}, "retrieval", "matching"),
        ({"caption": "a", "negative_caption": "b"}, "retrieval", "matching"),
        ({"question": "a", "answer": "b", "caption": "c"}, "retrieval", "vqa"),
        ({"caption": "a", "label": "cat"}, "retrieval", ""),
        ({"caption": "a"}, "retrieval", ""),
        ({"question": "a", "answer": "yes"}, "vqa", ""),
        ({"pos": "a", "neg": "b"}, "matching", ""),
    ],
)
def test_data_kind_settles_a_tie_and_changes_nothing_else(folder, suffix, record, default, other):
    path = saved(folder, [{"image": "0.jpg", **record}], suffix)
    task = read(path)
    assert task.kind == default
    assert (f"set data.kind={other}" in " ".join(task.origin.notes)) == bool(other)
    for kind in ("matching", "vqa"):
        assert read(path, kind=kind).kind == (kind if kind == other else default)


def test_other_columns_can_be_named(folder):
    path = put(folder / "t.csv", "image,words,ok\n0.jpg,A cat,no")
    named = {"caption_column": "words", "label_column": "ok"}
    assert texts(read(path, **named).train)[0].true is False
    assert texts(read(path, **named, kind="vqa").train)[0].answers == ("no",)
    with pytest.raises(UserError, match=r"no column 'okay'.*data\.label_column"):
        read(path, caption_column="words", label_column="okay")


@pytest.mark.parametrize(("kind", "gap"), [("", "caption"), ("vqa", "answer")])
def test_a_record_that_lacks_a_value_is_skipped_and_keeps_the_tasks_kind(folder, kind, gap):
    record = {"image": "0.jpg", "caption": "a", "question": "b", "answer": "c"}
    lacking = {key: value for key, value in record.items() if key != gap}
    task = read(saved(folder, [record, lacking, record], "jsonl"), kind=kind)
    assert task.kind == (kind or "retrieval") and len(task.origin.skipped) == 1


def test_captions_beside_questions_are_still_the_task_unless_data_kind_says(tmp_path):
    put_images(tmp_path, [0])
    put(tmp_path / "captions.csv", "image,caption\n0.jpg,a")
    put(tmp_path / "asked.csv", "image,question,answer\n0.jpg,a,b")
    assert read(tmp_path).kind == "retrieval" and read(tmp_path, kind="vqa").kind == "vqa"
    assert "1 (asked.csv)" in read(tmp_path).origin.notes[-1]


@pytest.mark.parametrize(
    ("names", "tasks"),
    [(["captions"], None), (["train"], None), (["maps", "shoes"], ["maps", "shoes"])],
)
def test_questions_beside_captions_change_no_stream_unasked(tmp_path, names, tasks):
    put_images(tmp_path, [0])
    for name in names:
        put(tmp_path / f"{name}.csv", "image,caption\n0.jpg,a")
    put(tmp_path / "qa_test.csv", "image,question,answer\n0.jpg,a,b")
    found = tasks_at(tmp_path)
    assert list(found) == (tasks or [tmp_path.name])
    assert {task.kind for task in found.values()} == {"retrieval"}
    outside = Stream(quick_config(tmp_path).data).notes
    assert "1 (qa_test.csv)" in notes_of(found) + " ".join(outside)
    assert tasks_at(tmp_path, tasks="qa_test")["qa_test"].kind == "vqa"


def test_false_statements_are_not_taken_for_captions_when_the_first_lacks_its_label(folder):
    records = [{"image": "0.jpg", "text": "a"}, {"image": "1.jpg", "text": "b", "label": 0}]
    with pytest.raises(UserError, match="line 1 is retrieval data"):
        read(saved(folder, records, "jsonl"), kind="matching")


def test_a_task_that_mixes_kinds_is_refused(tmp_path):
    put_images(tmp_path, range(2))
    records = [{"image": "0.jpg", "caption": "a"}, {"image": "1.jpg", "pos": "a", "neg": "b"}]
    with pytest.raises(UserError, match=r"line 1 is retrieval data, but .*line 2 is matching"):
        read(saved(tmp_path, records, "jsonl"))
    put(tmp_path / "train.json", records[1:])
    put(tmp_path / "test.csv", "image,question,answer\n0.jpg,a,b")
    with pytest.raises(UserError, match="A task is of one kind"):
        read(tmp_path)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("image,statement,label\n0.jpg,a,1\n1.jpg,b,2", "line 3: the label '2' is neither"),
        ("image,statement\n0.jpg,a", "line 1: no label column.*data.label_column"),
        ("image,positive\n0.jpg,a", "line 1: no negative column"),
        ("image,question,reply\n0.jpg,a,b", "line 1: no answer column.*data.label_column"),
        ("image,asked,answer\n0.jpg,a,b", "line 1: no question column.*data.caption_column"),
        ("image,question,answers\n0.jpg,a,red|pink", "line 2: .* may be one answer or several"),
        ("image,question,answer\n0.jpg,a,b,c", "line 2: has 4 cells"),
    ],
)
def test_what_is_malformed_is_refused_with_its_line_and_cause(folder, text, message):
    with pytest.raises(UserError, match=f"t.csv, {message}"):
        read(put(folder / "t.csv", text))


@pytest.mark.parametrize("suffix", ["pkl", "pickle", "npy", "pt"])
def test_a_pickle_is_refused_with_the_way_round(tmp_path, suffix):
    path = put(tmp_path / f"train.{suffix}", b"\x80\x04")
    for given_path, named in ((path, ""), (path, "json"), (tmp_path, "")):
        with pytest.raises(UserError, match=r"never opened.*save it as JSON Lines"):
            read(given_path, format=named)
