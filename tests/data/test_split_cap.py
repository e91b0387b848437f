"""A split that a hash makes has a cap, which no run from before the cap ever gets."""

import json
import shutil
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from comem_jax import Learner, load_config
from comem_jax.config.loading import naming_all
from comem_jax.config.resuming import former_values
from comem_jax.data.examples import Example, Label
from comem_jax.data.reading import ReadOptions
from comem_jax.data.splits.making import make_class_splits, make_splits, split_by_hash
from comem_jax.data.spooled import fingerprint
from comem_jax.data.streams.sources import Stream
from comem_jax.data.task_reader import read_task
from comem_jax.runs import intake
from comem_jax.runs.sweeps import differences
from tests.data.test_legacy import run_of
from tests.data.writers import picture, put, table
from tests.support import REPOSITORY, quick_config


def examples(numbers, label=lambda number: number % 3):
    images = ((n, SimpleNamespace(name=f"{n}.jpg")) for n in numbers)
    return [Example(image, ("text",), (Label(str(label(n))),)) for n, image in images]


def names(splits):
    return [{example.image.name for example in split} for split in splits[:3]]


@pytest.mark.parametrize("make", [make_splits, make_class_splits])
@given(first=st.integers(0, 10**6), most=st.integers(3, 20), added=st.integers(1, 300))
def test_added_rows_never_hold_out_a_trained_image(make, first, most, added):
    before = examples(range(first, first + 400))
    train, val, test = names(made := make(before, 0.2, most))
    assert made.is_capped and (len(train), len(val), len(test)) == (400 - 2 * most, most, most)
    assert {split_by_hash(name, 0.2) for name in val} == {"val"}
    assert {split_by_hash(name, 0.2) for name in test} == {"test"}
    assert names(make(before[::-1], 0.2, most)) == [train, val, test]
    assert train <= names(make(examples(range(first, first + 400 + added)), 0.2, most))[0]


@pytest.mark.parametrize(("most", "size"), [(5, 21), (30, 30)])
def test_every_class_keeps_its_images(most, size):
    made = make_class_splits(examples(range(1000), lambda n: min(n // 3, 20)), 0.1, most)
    assert [len({e.targets for e in split}) for split in made[:3]] == [21] * 3
    assert len(made.val) == len(made.test) == size


def put_task(folder, count, image=picture, name="captions.csv"):
    for number in range(count):
        put(folder / f"{name[:3]}{number}.jpg", image(number))
    rows = [(f"{name[:3]}{number}.jpg", f"text {number}") for number in range(count)]
    put(folder / name, table([("image", "caption"), *rows]))
    return folder


def test_the_user_is_told_and_a_datasets_own_split_is_whole(tmp_path):
    def read(most):
        task = read_task(tmp_path, ReadOptions(held_out_share=0.3, held_out_most=most))
        return len(task.test), "capped at" in " ".join(task.origin.notes)

    put_task(tmp_path, 40, name="train.csv")
    assert read(2) == (2, True) and read(0) == read(39) and not read(0)[1]
    put_task(tmp_path, 9, name="test.csv")
    assert read(2) == (9, False)


def test_a_task_is_resumed_or_repeated_with_the_cap_that_it_had(tmp_path):
    folder = put_task(tmp_path / "task", 40)
    then = read_task(folder, ReadOptions(held_out_most=0))
    for run, most in (
        (run_of(folder, is_finished=False), 0),
        (run_of(folder, fingerprint(then.train)), 0),
        (run_of(folder, "other data"), 1),
    ):
        run.board.tasks[0].source = then.source
        assert intake._as_last_read(run, folder, ReadOptions(held_out_most=1)).held_out_most == most


@pytest.mark.usefixtures("quick_runs")
def test_a_stored_run_from_before_the_cap_has_none(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(REPOSITORY / "tests/fixtures/format-3", tmp_path / "stored"))
    folder = put_task(tmp_path / "stream/large", 11_000, image=lambda _: b"not opened")
    settings = {"data.root": str(folder.parent), "data.held_out_share": 0.49}
    whole = sum(split_by_hash(f"cap{n}.jpg", 0.49) == "test" for n in range(11_000))
    assert len(Stream(quick_config(**settings).data).read("large").test) == 5000 < whole

    resumed = Learner(load_config("retrieval:smoke", settings), "run")._run
    assert len(Stream(resumed.config.data).read("large").test) == whole
    assert Learner.load("run")._run.config.data.held_out_most == 0
    sources = [column.source for column in resumed.board.tasks if "options" in column.source]
    assert [ReadOptions.stored_in(source).held_out_most for source in sources] == [0]


def test_a_sweep_from_before_the_cap_goes_on_without_it():
    config = load_config()
    stored = json.loads(config.to_json())
    del stored["data"]["held_out_most"]
    kept = naming_all(config, former_values(config, stored))
    assert differences(stored, config) and not differences(stored, kept)
    assert former_values(config, kept.to_dict()) == {"data.held_out_most": 0}  # once it is resumed
