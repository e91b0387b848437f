"""A run that was saved without data.split_column keeps its tasks and their splits."""

import gzip
from types import SimpleNamespace

import pytest

from comem_jax.data.reading import ReadOptions
from comem_jax.data.screening import PLAIN
from comem_jax.data.splits.making import split_by_hash
from comem_jax.data.spooled import fingerprint
from comem_jax.data.streams.sources import Stream, reopen
from comem_jax.runs import intake
from comem_jax.runs.scoreboard import Column
from tests.data.test_layouts import captions
from tests.data.test_splits import put_parts
from tests.data.writers import picture, put, table
from tests.support import quick_config

COUNT = 40


def stored(path):
    return {"path": str(path), "options": {"held_out_share": 0.1}, "years": "", "whole": False}


@pytest.fixture(params=["folders", "a column", "two columns", "a gzipped table"])
def task(request, tmp_path):
    """A folder with splits that are not legacy ones, and the captions that a hash holds out."""
    folder, splits = tmp_path / "stream/task", ["train", "test"] * (COUNT // 2)
    names = [f"{s if request.param == 'folders' else 'all'}/{n}.jpg" for n, s in enumerate(splits)]
    for number, name in enumerate(names):
        put(folder / name, picture(number))
    more = {"a column": ["set"], "two columns": ["fold1", "fold2"]}.get(request.param, [])
    rows = [(name, n, *[splits[n]] * len(more)) for n, name in enumerate(names)]
    put(folder / "train.csv", table([("image", "caption", *more), *rows]))
    if request.param == "a gzipped table":
        put(folder / "test.csv.gz", gzip.compress(f"image,caption\n{names[1]},1".encode()))
    return folder, {str(n) for n, name in enumerate(names) if split_by_hash(name, 0.1) == "test"}


def run_of(folder, data="", is_finished=True):
    """As much of a run as `intake` looks at."""
    column = Column(folder.name, stored(folder), "")
    return SimpleNamespace(
        config=quick_config(folder.parent),
        learned=[column] * is_finished,
        stages=[{"data": data}] * is_finished,
        unfinished=not is_finished,
        screener=PLAIN,
        board=SimpleNamespace(tasks=[column]),
        method=SimpleNamespace(all_at_once=False),
    )


def test_a_finished_task_is_scored_on_what_was_held_out(task):
    folder, held_out = task
    stream = Stream(quick_config(folder.parent).data, {"task": stored(folder)})
    assert captions(reopen(stored(folder)).test) == held_out
    assert captions(intake.examples_to_score(run_of(folder), folder, "test").test) == held_out
    assert captions(stream.to_score("task").test) == held_out
    assert captions(reopen(stream.to_score("task").source).test) == held_out


def test_a_task_is_resumed_or_repeated_as_it_was_begun(task, monkeypatch):
    folder, held_out = task
    monkeypatch.setattr(intake, "_trainable", lambda _, task: task)
    begun = run_of(folder, is_finished=False)
    [resumed] = intake.rest_of_stream(begun)
    assert captions(resumed.test) == held_out
    for run in (begun, run_of(folder, fingerprint(resumed.train))):
        assert captions(intake.task_to_learn(run, folder, None, ()).test) == held_out
    assert not intake._as_last_read(run_of(folder, "other data"), folder, ReadOptions()).is_legacy


@pytest.mark.parametrize("names", [["00001.csv", "00002.csv"], ["maps", "maps_test"]])
def test_a_stream_keeps_its_tasks(tmp_path, names):
    put_parts(tmp_path, names)
    data, tasks = quick_config(tmp_path).data, [name.removesuffix(".csv") for name in names]
    assert len(Stream(data).names) == 1
    assert Stream(data, {tasks[0]: stored(tmp_path / names[0])}).names == tasks
