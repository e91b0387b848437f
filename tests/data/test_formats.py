"""Each format is recognised and read back, and a wrong file gets a message."""

import gc
import json
import pickle
import sys
import tracemalloc

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from comem_jax import UserError
from comem_jax.data.formats import BENCHMARKS, CLASSES, FORMATS
from comem_jax.data.reading import ReadOptions
from comem_jax.data.screening import screened
from comem_jax.data.task_reader import read_task
from tests.data import writers
from tests.data.writers import picture, put, put_images, put_tar

# For each writer: its format, and what that format cannot hold.
WRITERS = {
    "jsonl": ("jsonl", ""),
    "json_list": ("json", ""),
    "json_by_image": ("json", ""),
    "open_clip": ("csv", ""),
    "imagefolder": ("imagefolder", ""),
    "parquet": ("parquet", ""),
    "workbook": ("xlsx", ""),
    "webdataset": ("webdataset", ""),
    "clip_benchmark": ("webdataset", "breaks"),
    "sidecar": ("sidecar", "breaks"),
    "coco": ("coco", ""),
    "karpathy": ("karpathy", ""),
    "flickr8k": ("flickr", "breaks"),
    "flickr30k_kaggle": ("flickr", "breaks splits"),
    "flickr_benchmark": ("flickr", "breaks"),
    "rsicd": ("rsicd", "breaks"),
    "iapr": ("iapr", "breaks splits several spacing"),
    "ecommerce": ("ecommerce", "breaks"),
    "redcaps": ("redcaps", "splits several"),
}
AWKWARD = st.sampled_from(["NA", "null", "=1+1", '"a" b', 'a, "b"; c|d\te', "红色", "<b>é&amp;"])
CAPTION = AWKWARD | st.text('ab ,;|\t\n"\\é红😀\u2028', min_size=1, max_size=12)


def fitted(data, lacks):
    def caption(text):
        text = text.replace("\n", " ") if "breaks" in lacks else text
        text = " ".join(text.split()).rstrip("; ") if "spacing" in lacks else text
        return text.strip() or "x"

    rows = [[caption(text) for text in texts[: 1 if "several" in lacks else 9]] for texts in data]
    splits = ["train", "val", "test", *["train"] * len(rows)]
    return {
        split: {n: texts for n, texts in enumerate(rows) if splits[n] == split}
        for split in (splits[:3])
    }


def content(examples):
    return {image.read_bytes(): list(captions) for image, captions, *_ in examples}


def test_every_format_has_a_writer():
    assert {name for name, _ in WRITERS.values()} == FORMATS.keys() - BENCHMARKS - {CLASSES}


@pytest.mark.parametrize("writer", WRITERS)
@settings(max_examples=15)
@given(rows=st.lists(st.lists(CAPTION, min_size=1, max_size=3), min_size=3, max_size=6))
def test_what_is_written_is_read_back(tmp_path_factory, writer, rows):
    (name, lacks), folder = WRITERS[writer], tmp_path_factory.mktemp("task")
    data = fitted(rows, lacks)
    getattr(writers, writer)(folder, data)
    if "splits" in lacks:
        data = {"train": data["train"] | data["val"] | data["test"], "val": {}, "test": {}}
    for named in ("", name):
        task = read_task(folder, ReadOptions(format=named, held_out_share=0))
        assert task.origin.format == name and not task.origin.skipped
        for split, images in data.items():
            assert content(getattr(task, split)) == {picture(n): t for n, t in images.items()}


@pytest.mark.parametrize("writer", WRITERS)
@settings(max_examples=25)
@given(data=st.data())
def test_a_damaged_file_is_read_or_refused_but_never_crashes(tmp_path_factory, writer, data):
    folder = tmp_path_factory.mktemp("task")
    getattr(writers, writer)(folder, fitted([["a cat"], ["a dog"], ["a cow"], ["é"]], ""))
    files = sorted(p for p in folder.rglob("*") if p.is_file() and p.suffix != ".jpg")
    file = data.draw(st.sampled_from(files))
    whole = file.read_bytes()
    start = data.draw(st.integers(0, 2**16)) % (len(whole.rstrip(b"\0")) + 1)
    patch = data.draw(st.binary(max_size=3) | st.sampled_from([b'"', b"[", b"1", b"\n", b"null"]))
    file.write_bytes(
        whole[:start] + patch + whole[start + data.draw(st.sampled_from([1, 9, 9999])) :]
    )
    try:
        task = screened(read_task(folder))
    except UserError as error:
        assert str(folder) in str(error)
    else:
        assert all(captions and image.read_bytes() for image, captions, *_ in task.train)


GOOD = b'{"image": "0.jpg", "captions": ["a cat"]}\n'


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b"{", "not JSON"),
        (b"[1]", "not a record"),
        (b'{"image": true, "captions": "a"}', "must be a path"),
        (b'{"image": "0.jpg", "captions": [[1]]}', "must be text"),
        (b'{"image": "0.jpg", "captions": ["\\ud800"]}', "surrogate"),
        (b'{"image": "0.jpg", "caption": "a", "split": "x"}', "'x' is not a split"),
        (b'{"image": "0.jpg", "caption": "a", "triplets": [["a"]]}', "triplets must look like"),
        pytest.param(b"[" * 100_000, "nested deeper than the limit of 32", id="nested"),
        pytest.param(b"x" * 2_000_000, "limit of 1,000,000 characters", id="long"),
    ],
)
def test_a_bad_json_line_is_named_with_its_cause(tmp_path, line, cause):
    with pytest.raises(UserError, match=f"m.jsonl, line 2: .*{cause}"):
        read_task(put(tmp_path / "m.jsonl", GOOD + line))


def test_a_missing_key_is_refused_if_no_record_has_it_and_else_skipped(tmp_path):
    put_images(tmp_path, [0])
    odd = b'{"image": "0.jpg", "Words": 1}\n'
    with pytest.raises(UserError, match=r"line 1: no caption column\. Found: 'image', 'Words'"):
        read_task(put(tmp_path / "m.jsonl", odd + odd))
    for line, text in enumerate((odd + GOOD, GOOD + odd), start=1):
        [skipped] = read_task(put(tmp_path / "m.jsonl", text)).origin.skipped
        assert skipped.endswith(f"line {line}: no caption")


@pytest.mark.parametrize("column", [list, lambda values: dict(enumerate(values))])
def test_json_that_pandas_wrote_by_column(tmp_path, column):
    put_images(tmp_path, [0, 1])
    path = put(tmp_path / "m.json", {"image": column(["0.jpg", "1.jpg"]), "text": column("ab")})
    assert content(read_task(path, whole=True).test) == {picture(0): ["a"], picture(1): ["b"]}


def test_brackets_in_a_caption_are_not_nesting_and_either_suffix_takes_either_json(tmp_path):
    put_images(tmp_path, [0, 1])
    rows = [{"image": f"{n}.jpg", "caption": '\\"' + "[{" * 40} for n in (0, 1)]
    for name in ("m.json", "m.jsonl"):
        for text in (
            json.dumps(rows),
            json.dumps(rows, indent=1),
            "\n".join(map(json.dumps, rows)),
        ):
            task = read_task(put(tmp_path / name, text), whole=True)
            assert [example.texts for example in task.test] == [(rows[0]["caption"],)] * 2


def test_latin_1_and_a_bare_ampersand_in_iapr(tmp_path):
    put_images(tmp_path / "images/02", [5])
    text = "<DOC><DESCRIPTION> ink&notes in Tucumán;  a\nhill; </DESCRIPTION></DOC>"
    put(tmp_path / "annotations_complete_eng/02/5.eng", text.encode("latin-1"))
    assert read_task(tmp_path).train[0].texts == ("ink&notes in Tucumán; a hill",)


def test_rsicd_lists_a_training_image_once_for_five_captions(tmp_path):
    put_images(tmp_path, [0, 1])
    put(tmp_path / "train_filename.txt", "0.jpg\n1.jpg\n")
    put(tmp_path / "train_caps.txt", "\n".join("abcdefghij"))
    task = read_task(tmp_path, whole=True)
    assert [example.texts for example in task.train] == [tuple("abcde"), tuple("fghij")]
    put(tmp_path / "train_caps.txt", "\n".join("abcd"))
    with pytest.raises(UserError, match="has 4 lines for the 2 names"):
        read_task(tmp_path)


def test_ecommerce_is_scored_on_val_as_its_test_split_has_no_images(tmp_path):
    writers.ecommerce(tmp_path, {"train": {0: ["红"]}, "val": {1: ["蓝"]}, "test": {2: ["绿"]}})
    (tmp_path / "T2I_test.img.tsv").unlink()
    task = read_task(tmp_path)
    assert content(task.test) == {picture(1): ["蓝"]} and "val serves" in task.origin.notes[0]


def test_a_shard_is_never_unpacked_and_its_pickles_stay_shut(tmp_path, monkeypatch):
    class Tripwire:
        def __reduce__(self):
            return open, (str(tmp_path / "unpickled"), "w")

    members = [
        ("../up.depth.png", picture(1)),
        ("../up.jpg", picture(0)),
        ("../up.txt", "a"),
        ("../up.pkl", pickle.dumps(Tripwire())),
    ]
    put_tar(tmp_path / "task/0.tar", [*members, ("lone.txt", "no picture")])
    put(tmp_path / "old/train.pkl", pickle.dumps(Tripwire()))
    before = set(tmp_path.rglob("*"))
    monkeypatch.chdir(tmp_path / "task")
    task = screened(read_task(tmp_path / "task"))
    assert (
        content(task.train) == {picture(0): ["a"]} and "'lone': no image" in task.origin.skipped[0]
    )
    with pytest.raises(UserError, match=r"train\.pkl is never opened"):
        read_task(tmp_path / "old")
    assert set(tmp_path.rglob("*")) == before


def test_shards_stay_on_disk_and_index_like_a_list(tmp_path):
    def held(shards):
        for s in range(shards):
            samples = [
                ((f"{n}.jpg", picture(0)), (f"{n}.txt", f"{n} " * 300))
                for n in range(s * 20, s * 20 + 20)
            ]
            put_tar(tmp_path / f"{s:05}.tar", [member for sample in samples for member in sample])
        tracemalloc.start()
        task = screened(read_task(tmp_path))
        gc.collect()
        size = tracemalloc.get_traced_memory()[0]
        tracemalloc.stop()
        return task, size

    (_, few), (task, many) = held(2), held(10)
    assert many - few < 8 * 20 * 600 / 2  # the captions alone would be twice that
    assert len(task.train) + len(task.val) + len(task.test) == 200
    assert task.train[::-7] == list(task.train)[::-7]


def test_parquet_without_pyarrow_names_the_extra(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(UserError, match=r"comem-jax\[parquet\]"):
        read_task(put(tmp_path / "train.parquet", b""))
