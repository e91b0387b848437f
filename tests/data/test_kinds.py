"""Users' own matching and VQA tables."""

import json

import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from comem_jax import UserError
from comem_jax.data.examples import Answers, Truth
from comem_jax.data.in_memory import rows_task, table_task
from comem_jax.data.reading import ReadOptions
from comem_jax.data.spooled import fingerprint
from comem_jax.data.streams.sources import Stream
from comem_jax.data.task_reader import read_task
from tests.data.benchmark_writers import notes_of, pairs, tasks_at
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
    found = pairs(read(saved(folder, records, suffix)).train)
    assert found == [(s.lower(), Truth(true)) for s, true in rows]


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
    scoring = "vqa" if len(answers) == 10 else "normalised"
    target = Answers(tuple(map(str, answers)), "why", "other", scoring)
    assert pairs(read(saved(folder, [record], suffix)).train) == [(text, target)]


def test_pairs_are_lower_cased_and_those_that_say_nothing_are_counted(folder):
    rows = "image,positive,negative\n0.jpg,Cup ON mat,cup under mat\n1.jpg,A,a\n2.jpg,a,"
    task = read(path := put(folder / "t.csv", rows))
    assert pairs(task.train) == [
        ("cup on mat", Truth(True, "cup under mat")),
        ("cup under mat", Truth(False)),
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
    assert read(path, **named).train[0].targets[0].true is False
    assert read(path, **named, kind="vqa").train[0].targets[0].given == ("no",)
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


@pytest.mark.parametrize("suffix", ["csv", "jsonl", "parquet"])
@pytest.mark.parametrize(("column", "named"), [("rating", ""), ("label", ""), ("stars", "stars")])
def test_a_kind_that_the_readers_do_not_know_keeps_its_targets(folder, suffix, column, named):
    records = [{"image": "0.jpg", "text": "A", column: value} for value in (0.0, None, 4.5)]
    options = {"kind": "rating", "label_column": named}
    task = read(saved(folder, records, suffix), **options)
    assert task.kind == "rating" and len(task.origin.skipped) == 1
    assert task.train[0].targets == (("0.0", "4.5") if suffix == "csv" else (0.0, 4.5))
    other = read(saved(folder, [records[0], records[0]], suffix), **options)
    assert fingerprint(other.train) != fingerprint(task.train)


def test_an_unknown_kind_is_read_from_folders_tables_and_rows(tmp_path):
    put_images(tmp_path, [0])
    options, image = ReadOptions(kind="rating"), str(tmp_path / "0.jpg")
    saved(tmp_path, records := [{"image": image, "text": "A", "rating": False}], "json")
    rows = rows_task([(image, "A", False)], options, "rows", whole=True)
    for task in (read(tmp_path, kind="rating"), table_task(records, options), rows):
        assert (task.kind, pairs(task.train)) == ("rating", [("A", False)])
    with pytest.raises(UserError, match=r"Row 0 needs .* as its rating target"):
        rows_task([(image, "A")], options, "rows", whole=True)
    with pytest.raises(UserError, match="row 0: a target must be text, a number"):
        table_task([{"image": image, "text": "A", "rating": [1]}], options)
    with pytest.raises(UserError, match=r"no target column.*data\.label_column"):
        table_task([{"image": image, "text": "A"}], options)


@pytest.mark.parametrize(
    ("records", "stored"),
    [
        ([{"caption": "a cat"}, {"caption": "猫"}], "346a37cbcadf3dd0d16bdcb5"),
        (
            [{"caption": "a"}, {"caption": "b", "triplets": [["x", "on", "y"]]}],
            "d605a4877c257f7e27a01ebf",
        ),
        ([{"pos": "a", "neg": "b"}], "6ed6b33cd3f049a6c637ab91"),
        ([{"statement": "A", "label": 0}], "cef47b26b89eb859ab42c4de"),
        ([{"question": "q?", "answers": ["a", "b"], "type": "why"}], "cef0ffd42d7adf3bc4cc8f14"),
    ],
)
def test_fingerprints_are_those_that_stored_runs_hold(tmp_path, records, stored):
    put(tmp_path / "0.jpg", b"an image")
    path = saved(tmp_path, [{"image": "0.jpg", **record} for record in records], "json")
    assert fingerprint(read(path).train) == stored
