"""Small tasks, taken along the paths of large ones: spooled, catalogued and read in processes."""

import io
import json
import logging
import os
import shutil
import signal
import tarfile
from collections import Counter
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from comem_jax import Learner, check_data, cli
from comem_jax.data import catalog, workers
from comem_jax.data.catalog import Catalog
from comem_jax.data.examples import Answers, Example, Label, Truth
from comem_jax.data.files.spans import Member
from comem_jax.data.images import HashedImage, ImageFile
from comem_jax.data.reading import ReadOptions
from comem_jax.data.screening import Screener
from comem_jax.data.spooled import Spooled, fingerprint, pairs_of, select, spooled
from comem_jax.data.streams.sources import reopen
from comem_jax.data.task_reader import read_task
from comem_jax.runs.checking import report_text
from comem_jax.runs.interrupts import Interrupted
from tests.support import (
    assert_same_state,
    cached_rows,
    interrupt_at,
    last_checkpoint,
    python,
    quick_config,
    read_stream,
)

pytestmark = pytest.mark.usefixtures("quick_runs")


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("COMEM_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache/features"


def treat_all_as_large(monkeypatch):
    for module in ("data.workers", "data.screening", "data.catalog", "features.sets"):
        monkeypatch.setattr(f"comem_jax.{module}.LARGE", 1)
    monkeypatch.setattr("comem_jax.features.rows.IN_MEMORY", 1000)


def count_reads(monkeypatch):
    counts = Counter()
    for kind in (ImageFile, Member):

        def counted(source, read=kind.read_bytes):
            counts[str(source)] += source.name.endswith(".png")
            return read(source)

        monkeypatch.setattr(kind, "read_bytes", counted)
    return counts


def as_shards(stream, root):
    task = read_stream(stream)[0]
    (root / "a").mkdir(parents=True)
    for name, examples in (
        ("train-0", task.train[:20]),
        ("train-1", task.train[20:]),
        ("test-0", task.test),
    ):
        with tarfile.open(root / f"a/{name}.tar", "w") as shard:
            for index, (image, texts, *_) in enumerate(examples):
                files = {
                    "png": image.read_bytes(),
                    "json": json.dumps({"captions": texts}).encode(),
                }
                for suffix, content in files.items():
                    member = tarfile.TarInfo(f"{name}-{index}.{suffix}")
                    member.size = len(content)
                    shard.addfile(member, io.BytesIO(content))
    return root


TEXT = st.text(st.characters(codec="utf-8"), max_size=5)
TARGET = (
    st.builds(Label, TEXT)
    | st.builds(Truth, st.booleans(), TEXT)
    | st.builds(Answers, st.tuples(TEXT, TEXT))
    | st.floats(0, 1)
)


@st.composite
def examples(draw):
    name, texts = draw(TEXT), tuple(draw(st.lists(TEXT, min_size=1, max_size=3)))
    image = draw(st.sampled_from([ImageFile(name, Path("a"), name), Member(name, Path("b"), 3, 4)]))
    targets = draw(st.just(()) | st.tuples(*[TARGET] * len(texts)))
    triplets = draw(st.sampled_from([(), ((("a", "on", "b"),), *[None] * (len(texts) - 1))]))
    return Example(
        HashedImage(image, draw(st.binary(min_size=32, max_size=32))), texts, targets, triplets
    )


@given(listed=st.lists(examples(), min_size=1, max_size=6), data=st.data())
def test_spooled_examples_are_the_same_as_listed_ones(listed, data):
    flags = data.draw(st.lists(st.booleans(), min_size=len(listed), max_size=len(listed)))
    expected, found = select(listed, flags), select(spooled(listed), flags)
    assert isinstance(found, Spooled) and repr([e[1:] for e in found]) == repr(
        [e[1:] for e in expected]
    )
    assert list(found) == expected and found[::-1] == expected[::-1]
    assert fingerprint(found) == fingerprint(expected)
    ours, theirs = pairs_of(found), pairs_of(expected)
    assert list(map(list, ours)) == list(map(list, theirs))
    assert ours.images.keys.tolist() == theirs.images.keys.tolist()


@pytest.mark.parametrize("tune", ["head", "lora"])
def test_a_run_reads_each_image_once(stream, tmp_path, monkeypatch, tune):
    reads = count_reads(monkeypatch)
    method = "comem" if tune == "head" else "finetune"
    Learner(quick_config(tune=tune, method=method), tmp_path / "run").learn(stream / "a")
    assert Counter(reads.values()) == {1: 48 + 12 + 16}


@pytest.mark.parametrize("in_shards", [False, True], ids=["files", "shards"])
def test_a_large_task_ends_as_a_small_one_and_starts_again_without_reading(
    stream, tmp_path, monkeypatch, cache, in_shards
):
    root = as_shards(stream, tmp_path / "data") if in_shards else stream
    config = quick_config(root, data__tasks="a")
    Learner(config, tmp_path / "small").learn_stream()
    shutil.rmtree(cache)
    treat_all_as_large(monkeypatch)
    interrupt_at(monkeypatch, 2, lambda: signal.raise_signal(signal.SIGTERM), lead=2)
    with pytest.raises(Interrupted):
        Learner(config, tmp_path / "large").learn_stream()
    assert last_checkpoint(tmp_path / "large").facts["stage"]["done"] == 4

    monkeypatch.setattr(workers, "submit", None)
    monkeypatch.setattr("comem_jax.data.streams.sources.read_task", None)
    Learner(config, tmp_path / "large").learn_stream()
    assert_same_state(*(last_checkpoint(tmp_path / name) for name in ("small", "large")))
    lines = (tmp_path / "large/metrics.jsonl").read_text().splitlines()
    assert [json.loads(line)["step"] for line in lines] == [1, 2, 3, 4, 5, 6, 6]

    assert cli.main(["forget", str(tmp_path / "large"), "--task", "a"]) == 0
    assert not list(cache.glob("tasks/*")) and not cached_rows(cache)["cut.image"]


def test_no_text_is_cached_unless_features_may_stay(stream, tmp_path, monkeypatch, cache):
    treat_all_as_large(monkeypatch)
    monkeypatch.setattr(Catalog, "remembered", None)
    Learner(quick_config(keep_features=False), tmp_path / "run").learn(stream / "a")
    assert not cached_rows(cache)["cut.image"]


def test_scoring_a_finished_task_caches_none_of_its_training_texts(stream, tmp_path, monkeypatch):
    monkeypatch.setattr("comem_jax.data.catalog.LARGE", 1)
    shard = as_shards(stream, tmp_path / "data") / "a/train-1.tar"
    task = read_task(shard.rename(tmp_path / "data/pairs.tar"))
    for _ in range(2):
        again = reopen(task.source, screener=Screener(catalog=Catalog(tmp_path / "catalog")))
        assert list(again.test) == list(task.test)
    stored = next(tmp_path.glob("catalog/*")).read_bytes()
    assert [example.image.name.encode() in stored for example in (*task.train, task.test[0])] == [
        *[False] * len(task.train),
        True,
    ]


def test_a_failure_that_may_pass_is_not_remembered(stream, tmp_path, monkeypatch):
    monkeypatch.setattr("comem_jax.data.catalog.LARGE", 1)
    screener, path = Screener(catalog=Catalog(tmp_path)), stream / "a"
    with monkeypatch.context() as patch:
        patch.setattr(ImageFile, "read_bytes", Mock(side_effect=OSError(5, "Input/output error")))
        assert len(screener.read([path], "", lambda: read_task(path)).origin.skipped) == 76
    assert not screener.read([path], "", lambda: read_task(path)).origin.skipped


def test_a_file_that_a_reader_takes_from_beside_the_task_counts_too(stream, tmp_path, monkeypatch):
    monkeypatch.setattr("comem_jax.data.catalog.LARGE", 1)
    (folder := tmp_path / "vqa").mkdir()
    shutil.copy(stream / "a/images/test-0.png", tmp_path / "COCO_val2014_000000000001.jpg")
    ids, screener = (
        {"question_id": 7, "image_id": 1},
        Screener(catalog=Catalog(tmp_path / "catalog")),
    )
    answers = {"answers": [{"answer": "red"}], "multiple_choice_answer": "red"}
    (path := folder / "val2014_annotations.json").write_text(
        json.dumps({"annotations": [ids | answers]})
    )
    for question in ("What colour?", "Which hue?"):
        asked = {"questions": [ids | {"question": question}]}
        (folder / "val2014_questions.json").write_text(json.dumps(asked))
        options = ReadOptions(images=str(tmp_path))
        task = screener.read([path], "", lambda o=options: read_task(path, o, whole=True))
        assert task.test[0].texts == (question,) and list(tmp_path.glob("catalog/*"))


def flip_a_bit(file):
    content = bytearray(file.read_bytes())
    content[len(content) // 2] ^= 1
    file.write_bytes(content)


def replace_keeping_its_time(file):
    before = file.stat()
    flip_a_bit(file)
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))


CHANGES = {
    "nothing": lambda folder: None,
    "a caption": lambda folder: (f := folder / "task/train.jsonl").write_text(f.read_text() + "\n"),
    "a new file": lambda folder: (folder / "task/notes.md").touch(),
    "an image outside": lambda folder: replace_keeping_its_time(folder / "images/train-3.png"),
    "a missing image": lambda folder: (folder / "lost.png").rename(folder / "images/train-0.png"),
    "a template above": lambda folder: (folder / "template.txt").write_text("a {}"),
    "a damaged entry": lambda folder: flip_a_bit(next(folder.glob("catalog/*"))),
    "a cut entry": lambda folder: os.truncate(next(folder.glob("catalog/*")), 3000),
    "an empty entry": lambda folder: os.truncate(next(folder.glob("catalog/*")), 0),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_task_is_read_again_exactly_if_something_has_changed(
    stream, tmp_path, monkeypatch, change
):
    monkeypatch.setattr("comem_jax.data.catalog.LARGE", 1)
    shutil.copytree(stream / "a/images", tmp_path / "images")
    (tmp_path / "images/train-0.png").rename(tmp_path / "lost.png")
    (path := tmp_path / "task").mkdir()
    rows = (stream / "a/train.jsonl").read_text().replace("images/", f"{tmp_path}/images/")
    (path / "train.jsonl").write_text(rows)
    screener, readings = Screener(catalog=Catalog(tmp_path / "catalog")), []

    def task():
        return screener.read([path], "", lambda: readings.append(1) or read_task(path))

    first = task()
    CHANGES[change](tmp_path)
    second = task()
    assert len(readings) == 1 + (change != "nothing")
    if change == "nothing":
        assert (first.origin, first.source, first.kind) == (
            second.origin,
            second.source,
            second.kind,
        )
        for split in ("train", "val", "test"):
            assert list(getattr(first, split)) == list(getattr(second, split))
            assert fingerprint(getattr(first, split)) == fingerprint(list(getattr(second, split)))


def test_a_task_larger_than_the_cache_is_told_so_and_learned_all_the_same(stream, tmp_path, caplog):
    for name, size in (("ample", 1.0), ("small", 1e-5)):
        with caplog.at_level(logging.WARNING):
            Learner(quick_config(cache_gb=size), tmp_path / name).learn(stream / "a")
        assert ("more than cache_gb=" in caplog.text) == (name == "small")
    assert_same_state(*(last_checkpoint(tmp_path / name) for name in ("ample", "small")))


def test_check_foretells_the_disk_space_and_caches_nothing(stream, tmp_path, cache):
    [report] = check_data(stream / "a", quick_config(), estimate=True)
    assert not cache.exists() and "to train" in report_text(report)
    Learner(quick_config(), tmp_path / "run").learn(stream / "a")
    used = sum(np.load(file).nbytes for file in cache.rglob("*.rows.npy"))
    assert report["estimate"]["cache_bytes"] == pytest.approx(used, rel=0.1)
    assert report["estimate"]["encoding_seconds"] > 0 < report["estimate"]["training_seconds"]


SCRIPT = """
import sys
from pathlib import Path
from comem_jax.data import workers
print("started")
[opened] = workers.finished(workers.submit([Path(sys.argv[1])], [workers.NOWHERE], None, True))
print(len(opened.digest), "jax" in sys.modules)
"""


def test_workers_need_no_guard_in_the_users_script_and_no_jax(stream, tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    process = python(tmp_path / "script.py", stream / "a/images/test-0.png")
    assert process.stdout.split() == ["started", "32", "False"], process.stderr


IN_A_CHILD = """
import multiprocessing, sys
from comem_jax.data import workers

def decode():
    workers._IDLE_SECONDS = 10**6
    assert workers.finished(workers.submit([], [], None, in_processes=True)) == []

if __name__ == "__main__":
    child = multiprocessing.get_context(sys.argv[1]).Process(target=decode)
    child.start()
    child.join(120)
    print(child.exitcode)
    child.kill()
"""


@pytest.mark.parametrize("start", ["spawn", "fork"])
def test_a_child_process_ends_without_waiting_for_its_idle_decoders(tmp_path, start):
    (script := tmp_path / "job.py").write_text(IN_A_CHILD)
    ended = python(script, start)
    assert ended.stdout.strip() == "0", ended.stderr


@pytest.mark.filterwarnings("ignore")
def test_no_flipped_bit_in_an_entrys_header_is_an_error(tmp_path):
    with (entry := tmp_path / "entry").open("wb") as file:
        np.save(file, np.arange(16))
        np.save(file, np.zeros(1, int))  # a wrong checksum
    whole = entry.read_bytes()
    for place in range(128):
        for bit in range(8):
            entry.write_bytes(whole[:place] + bytes([whole[place] ^ 1 << bit]) + whole[place + 1 :])
            assert catalog._load(entry, "") is None
