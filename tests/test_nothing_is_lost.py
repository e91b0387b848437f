"""A finished task, or a user's file, never goes without a word."""

import errno
import json
import os
import shutil
import sys
import threading
from contextlib import contextmanager, suppress

import numpy as np
import pytest

from comem_jax import Learner, UserError, cli
from comem_jax.runs.inspecting import saved_memory
from comem_jax.runs.storage.checkpoints import Checkpoints
from comem_jax.runs.storage.workdir import Workdir
from tests.support import last_checkpoint, quick_config, slow

pytestmark = pytest.mark.usefixtures("quick_runs")


@pytest.fixture(scope="module")
def saved(stream, tmp_path_factory):
    workdir = tmp_path_factory.mktemp("saved")
    Learner(quick_config(stream, data__tasks="a,b"), workdir).learn_stream()
    return workdir


@pytest.fixture
def run(saved, tmp_path):
    return shutil.copytree(saved, tmp_path / "run")


@pytest.fixture
def comem(capsys):
    def command(*arguments, code=0):
        assert cli.main(list(map(str, arguments))) == code
        return "".join(capsys.readouterr())

    return command


@pytest.mark.parametrize("also", ["", "results.json", "checkpoints/finished.json"])
def test_a_missing_checkpoint_stops_all_but_its_own_task(run, stream, comem, also):
    shutil.rmtree(run / "checkpoints/task-0002")
    if also:
        (run / also).unlink()
    for name in "bc":
        refusal = comem("learn", run, "--data", stream / "c", "--name", name, code=1)
        assert "after 'b' is damaged or" in refusal
    assert "after 'b' is damaged or" in comem("forget", run, "--task=a", code=1)
    assert "after 'b' is lost" in comem("memory", run)


def test_it_is_still_missed_after_an_attempt_to_learn_it_again(run, stream, monkeypatch):
    shutil.rmtree(run / "checkpoints/task-0002")
    (run / "checkpoints/finished.json").unlink()
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr("comem_jax.runs.stepping.Stage", lambda *_: 1 / 0)
        Learner.load(run).learn(stream / "b")
    with pytest.raises(UserError, match="after 'b' is damaged or missing"):
        Learner.load(run).learn(stream / "c")
    assert Learner.load(run).learn(stream / "b")["stages"] == ["a", "b"]


@pytest.mark.parametrize(
    "error",
    [
        OSError(errno.EIO, os.strerror(errno.EIO)),
        TimeoutError(),
        ValueError(f"UNKNOWN: Error reading file: {os.strerror(errno.ESTALE)} [os_error_code]"),
        ValueError(f"Failed to open: {os.strerror(errno.EMFILE)}"),
    ],
    ids=repr,
)
def test_a_passing_read_error_is_not_damage(run, stream, comem, monkeypatch, error):
    restore, errors = Checkpoints._restore, [error]

    def failing_once(*arguments, **options):
        if errors:
            raise errors.pop()
        return restore(*arguments, **options)

    monkeypatch.setattr(Checkpoints, "_restore", failing_once)
    assert "Nothing was changed" in comem("learn", run, "--data", stream / "b", code=1)
    assert not list(run.glob("checkpoints/damaged-*"))


@contextmanager
def as_if_killed(folder, copies):
    """Yields a list of copies of `folder`, as a kill before each rename or write would leave it."""
    states, lock, is_on = {}, threading.RLock(), [True]

    def hook(event, arguments):
        changes = event in ("os.rename", "os.remove", "os.rmdir", "shutil.rmtree")
        writes = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
        if is_on and (changes or writes) and str(arguments[0]).startswith(str(folder)):
            with lock, suppress(OSError):  # another thread may be removing files
                files = (*folder.glob("*/*"), *folder.glob("*/checkpoints/*"))
                state = frozenset((path, path.is_file() and path.stat().st_size) for path in files)
                if state not in states:
                    states[state] = shutil.copytree(folder, copies / str(len([*copies.iterdir()])))

    copies.mkdir()
    sys.addaudithook(hook)
    try:
        yield states.values()
    finally:
        is_on.clear()


@pytest.mark.parametrize("name", ["forget", "export", slow("learn")])
def test_a_kill_at_any_rename_or_write_loses_no_task(saved, stream, tmp_path, comem, name):
    run = shutil.copytree(saved, tmp_path / "home/run")
    word = saved_memory(Workdir(run)).atlas.concepts[0].name
    flags = {
        "learn": ["--data", stream / "c"],
        "forget": ["--concept", word, "--task=a"],
        "export": [run.parent / "model"],
    }
    with as_if_killed(run.parent, tmp_path / "copies") as homes:
        comem(name, run, *flags[name])
    assert len(homes) > (1 if name == "export" else 8)

    for home in homes:
        reported = json.loads((home / "run/results.json").read_text())["stages"]
        workdir = Workdir(home / "run")
        assert workdir.newest()[0].tasks >= max(2, len(reported)), home
        assert {1, 2} <= {mark.tasks for mark in workdir.checkpoints.marks() if not mark.steps}
        assert not workdir.checkpoints.is_half_replaced()
        exported = [{p.name for p in folder.glob("model/*")} for folder in (home, run.parent)]
        assert exported[0] in (set(), exported[1])
        if name == "forget":
            comem("forget", home / "run", "--task=a")


def test_an_edit_that_the_run_went_on_without_does_not_replace_its_model(run, comem):
    folder = run / "checkpoints"
    for name in ("new", "old"):
        shutil.copytree(folder / "task-0001", folder / f"{name}-task-0002")
    assert "set aside" in comem("memory", run)
    assert len(last_checkpoint(run).facts["run"]["stages"]) == 2
    shutil.rmtree(folder / "damaged-task-0002-1")
    comem("forget", run, "--task=a")


@pytest.mark.parametrize(
    ("command", "name"),
    [
        ("embed {run} --texts {texts} --out {out}/mine.npz", "mine.npz"),
        ("memory {run} --csv {out}/mine.csv", "mine.csv"),
        ("memory {run} --graphml {out}/mine.xml", "mine.xml"),
        slow("compare {run} --out {out}", "table.csv"),
    ],
)
def test_a_command_replaces_its_own_file_and_no_other(saved, tmp_path, comem, command, name):
    (tmp_path / "texts.txt").write_text("a red star")
    arguments = command.format(run=saved, out=tmp_path, texts=tmp_path / "texts.txt").split()
    with (tmp_path / name).open("wb") as file:
        np.savez(file, embeddings=np.ones(3))
    mine = (tmp_path / name).read_bytes()
    assert "--overwrite" in comem(*arguments, code=1) and (tmp_path / name).read_bytes() == mine
    comem(*arguments, "--overwrite")
    assert (tmp_path / name).read_bytes() != mine
    comem(*arguments)


def test_a_users_report_is_not_written_over_by_a_new_run(stream, tmp_path):
    (tmp_path / "report.html").write_text("mine")
    with pytest.raises(UserError, match=r"holds no run, but has a report\.html"):
        Learner(quick_config(), tmp_path).learn(stream / "a")


@pytest.mark.parametrize("value", [None, 3, "x", [[]], [{"a": 1}]], ids=repr)
def test_a_damaged_results_file_is_a_message_at_worst(run, capsys, value):
    whole = json.loads((run / "results.json").read_text())
    for key in whole:
        (run / "results.json").write_text(json.dumps(whole | {key: value}))
        assert [stage.name for stage in Workdir(run).finished_stages()] == ["a", "b"]
        if code := cli.main(["compare", str(run)]):
            assert code == 1 and "damaged" in capsys.readouterr().err, key


@pytest.mark.parametrize("damage", [{"watched": [3]}, {"stages": 3}, {"zero_shot": "x"}], ids=repr)
def test_the_last_command_writes_damaged_results_again(run, stream, comem, damage):
    whole = json.loads((run / "results.json").read_text())
    (run / "results.json").write_text(json.dumps(whole | damage))
    assert "last command" in comem("report", run, code=1)
    comem("learn", run, "--data", stream / "b")
    assert json.loads((run / "results.json").read_text()) == whole


def test_other_preprocessing_has_another_fingerprint_and_is_refused_by_a_run(
    saved, stream, tmp_path, comem
):
    Learner.load(saved).export(model := tmp_path / "model")
    (learner := Learner(quick_config(backbone=str(model)))).save(run := tmp_path / "run")
    released = {"kind": "texts", "names": ["a"], "embeddings": learner.embed_texts(["a"])}
    weights_alone = learner._run.predictor.weights_fingerprint
    np.savez(tmp_path / "old.npz", **released, fingerprint=weights_alone)
    comem("search", run, "--index", tmp_path / "old.npz", "--text=a")

    for name, old, new in (
        ("preprocessor_config.json", '"size"', '"image_mean": [0.4, 0.4, 0.4], "size"'),
        ("tokenizer.json", '"zz":', '"zzz":'),
    ):
        text = (model / name).read_text()
        (model / name).write_text(text.replace(old, new))
        assert Learner(quick_config(backbone=str(model))).fingerprint != learner.fingerprint
        with pytest.raises(UserError, match="tokenizer or image processor"):
            Learner.load(run)
        (model / name).write_text(text)
