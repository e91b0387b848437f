"""Nothing is lost: to a kill, a signal, a full disk, a damaged file or a mistake."""

import asyncio
import gc
import json
import os
import random
import shutil
import signal
import subprocess
import sys

import filelock
import pytest

from comem_jax import Learner, UserError, cli
from comem_jax.cli.terminal import run_command
from comem_jax.main import main
from comem_jax.runs.storage import checkpoints
from comem_jax.runs.storage.checkpoints import Mark
from comem_jax.runs.storage.workdir import Workdir
from tests.support import (
    REPOSITORY,
    WITHOUT_OTHER_FRAMEWORKS,
    assert_same_state,
    interrupt_at,
    last_checkpoint,
    python,
    quick_config,
    quick_flags,
)

pytestmark = pytest.mark.usefixtures("quick_runs")


OFTEN = {"checkpoint__every_steps": 2}


@pytest.fixture(scope="module")
def unbroken(stream, tmp_path_factory):
    workdir = tmp_path_factory.mktemp("unbroken")
    assert main(quick_flags(stream, workdir, **OFTEN)) == 0
    return workdir


@pytest.fixture
def workdir(unbroken, tmp_path):
    return shutil.copytree(unbroken, tmp_path / "run")


def assert_same_run(first, second):
    assert_same_state(last_checkpoint(first), last_checkpoint(second))
    assert (first / "results.json").read_text() == (second / "results.json").read_text()
    timings = dict.fromkeys(("pairs_per_second", "speed/host_wait", "task/seconds"))
    logs = [
        [json.loads(line) | timings for line in (w / "metrics.jsonl").read_text().splitlines()]
        for w in (first, second)
    ]
    assert logs[0] == logs[1]


def files_of(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


# Runs the main job, and signals itself `delay` seconds into the n-th call of one function.
VICTIM = f"""{WITHOUT_OTHER_FRAMEWORKS}
import os, pkgutil, signal, sys, threading
from comem_jax.main import main

place, count, delay, number, *flags = sys.argv[1:]
holder, name = place.rsplit(".", 1)
holder = pkgutil.resolve_name(holder)
original, calls = getattr(holder, name), []

def fatal(*arguments, **options):
    calls.append(name)
    if len(calls) == int(count):
        timer = threading.Timer(float(delay), os.kill, (os.getpid(), int(number)))
        timer.start() if float(delay) else timer.run()
    return original(*arguments, **options)

setattr(holder, name, fatal)
sys.exit(main(flags))
"""
IN_A_SAVE = "comem_jax.runs.storage.checkpoints.Checkpoints.save"
AT_A_BOUNDARY = "comem_jax.training.stage.Stage.finish"
IN_EVALUATION = "comem_jax.tasks.retrieval.Retrieval.assess"
IN_A_STEP = "comem_jax.report.logs.MetricLog.write"
ELSEWHERE = [
    "comem_jax.features.cache.FeatureCache.put",
    "comem_jax.runs.storage.checkpoints.Checkpoints.prune",
    "comem_jax.runs.storage.workdir.Workdir.write_json",
    "comem_jax.memory.ConceptMemory.write",
]


def run_victim(flags, place, count, delay=0.0, number=signal.SIGKILL, **options):
    return python("-c", VICTIM, place, count, delay, int(number), *flags, **options)


@pytest.mark.slow
def test_killed_in_a_save_in_evaluation_and_at_a_boundary_it_ends_the_same(
    stream, unbroken, tmp_path
):
    flags = quick_flags(stream, tmp_path, **OFTEN)
    for moment in ((IN_A_SAVE, 2, 0.02), (IN_EVALUATION, 2), (AT_A_BOUNDARY, 2)):
        process = run_victim(flags, *moment)
        assert process.returncode == -signal.SIGKILL, process.stderr
    assert "Resuming 'a'" in process.stderr
    assert main(flags) == 0
    assert_same_run(tmp_path, unbroken)


@pytest.mark.slow
def test_killed_at_twenty_random_moments_it_ends_the_same(stream, tmp_path):
    rng, settings = random.Random(0), {"train__epochs": 10, "teacher__kind": "ema", **OFTEN}
    settings["data__tasks"] = "a,b,c,a,b,c"
    assert main(quick_flags(stream, tmp_path / "unbroken", **settings)) == 0

    flags, marks = quick_flags(stream, tmp_path / "broken", **settings), set()
    cold = os.environ | {"COMEM_CACHE": str(tmp_path / "cache")}
    places = (
        [IN_A_SAVE] * 5
        + [IN_A_STEP] * 6
        + [AT_A_BOUNDARY] * 2
        + [IN_EVALUATION] * 3
        + ELSEWHERE[1:]
    )
    for place in [ELSEWHERE[0], *rng.sample(places, len(places))]:
        count = rng.randint(1, {IN_A_SAVE: 4, IN_A_STEP: 8, IN_EVALUATION: 4}.get(place, 1))
        process = run_victim(flags, place, count, rng.uniform(0, 0.08), env=cold)
        assert process.returncode == -signal.SIGKILL, (place, process.stderr)
        marks.update(Workdir(tmp_path / "broken").checkpoints.marks()[-1:])
    assert len(marks) >= 10 and max(marks).tasks >= 2
    assert python("-m", "comem_jax.main", *flags, env=cold).returncode == 0
    assert_same_run(tmp_path / "broken", tmp_path / "unbroken")


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_saves_that_very_step(
    stream, unbroken, tmp_path, monkeypatch, capsys, caplog, number
):
    interrupt_at(monkeypatch, 9, lambda: signal.raise_signal(number))
    assert main(quick_flags(stream, tmp_path)) == 128 + number
    assert number.name in capsys.readouterr().err
    assert Workdir(tmp_path).checkpoints.marks() == [Mark(1), Mark(1, 3)]

    with pytest.raises(UserError, match="in the middle of 'b', and this is other data"):
        Learner.load(tmp_path).learn(stream / "c")
    assert "'b' is unfinished" in caplog.text
    Learner.load(tmp_path).save(tmp_path / "branch")
    assert '"task": "b"' not in (tmp_path / "branch/metrics.jsonl").read_text()
    assert main(quick_flags(stream, tmp_path)) == 0
    assert_same_run(tmp_path, unbroken)


# Runs the main job, and never gets through the second task's call of one function.
STUCK = f"""{WITHOUT_OTHER_FRAMEWORKS}
import pkgutil, sys, time
from comem_jax.main import main
from comem_jax.training.stage import Stage

place, *flags = sys.argv[1:]
holder, name = place.rsplit(".", 1)
finish = Stage.finish

def stuck(*arguments):
    print("stuck", flush=True)
    time.sleep(600)

def closing(stage, judge):
    if stage.name == "b":
        setattr(pkgutil.resolve_name(holder), name, stuck)
    return finish(stage, judge)

Stage.finish = closing
sys.exit(main(flags))
"""


@pytest.mark.slow
@pytest.mark.parametrize("place", ["comem_jax.methods.comem.method.CoMem.end_task", IN_EVALUATION])
def test_a_signal_in_a_tasks_closing_work_leaves_a_checkpoint_within_ten_seconds(
    stream, unbroken, tmp_path, place
):
    command = [sys.executable, "-c", STUCK, place, *quick_flags(stream, tmp_path)]
    with subprocess.Popen(command, cwd=REPOSITORY, stdout=subprocess.PIPE, text=True) as job:
        try:
            assert job.stdout.readline() == "stuck\n"
            job.terminate()
            assert job.wait(timeout=10) == 128 + signal.SIGTERM
        finally:
            job.kill()
    assert Workdir(tmp_path).checkpoints.marks() == [Mark(1), Mark(1, 6)]
    assert main(quick_flags(stream, tmp_path)) == 0
    assert_same_run(tmp_path, unbroken)
    assert Workdir(tmp_path).checkpoints.marks() == [Mark(1), Mark(2), Mark(3)]


def test_a_learner_that_failed_in_mid_task_can_try_again(stream, unbroken, monkeypatch, tmp_path):
    learner = Learner(quick_config(stream), tmp_path)
    interrupt_at(monkeypatch, 3, lambda: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        learner.learn_stream()
    interrupt_at(monkeypatch, 9, lambda: 1 / 0)  # this time there is a checkpoint to go back to
    with pytest.raises(ZeroDivisionError):
        learner.learn_stream()
    learner.learn_stream()
    assert_same_run(tmp_path, unbroken)


def test_a_task_added_after_the_data_is_gone_gives_the_same_model(
    stream, unbroken, tmp_path, monkeypatch, capsys
):
    data = shutil.copytree(stream, tmp_path / "data")
    assert main(quick_flags(data, tmp_path / "run", data__tasks="a,b")) == 0
    shutil.rmtree(data / "a")
    shutil.rmtree(data / "b")
    monkeypatch.setenv("COMEM_CACHE", str(tmp_path / "empty cache"))
    monkeypatch.chdir(tmp_path)
    capsys.readouterr()
    assert cli.main(["learn", "run", "--data", "data/c"]) == 0
    assert_same_state(last_checkpoint(tmp_path / "run"), last_checkpoint(unbroken))

    expected, found = (
        json.loads((w / "results.json").read_text()) for w in (unbroken, tmp_path / "run")
    )
    assert found["scores"] == [*expected["scores"][:2], [None, None, expected["scores"][2][2]]]
    assert found["zero_shot"] == expected["zero_shot"] and found["last"] is None
    assert capsys.readouterr().out.splitlines()[5].split()[:4] == ["after", "c", "n/a", "n/a"]


@pytest.mark.parametrize(("tasks", "gone"), [("", "a"), ("a,b,c", "a"), ("", "a/images")])
def test_a_stream_goes_on_without_its_finished_tasks(stream, unbroken, tmp_path, tasks, gone):
    data = shutil.copytree(stream, tmp_path / "data")
    assert main(quick_flags(data, tmp_path / "run", data__tasks="a,b")) == 0
    shutil.rmtree(data / gone)
    for path in (data / "b").rglob("train*"):
        path.unlink()
    assert main(quick_flags(data, tmp_path / "run", data__tasks=tasks)) == 0
    assert_same_state(last_checkpoint(tmp_path / "run"), last_checkpoint(unbroken))
    last_row = Learner.load(tmp_path / "run").results["scores"][2]
    assert last_row == [None, *Learner.load(unbroken).results["scores"][2][1:]]


def test_old_checkpoints_are_pruned_and_the_trunk_is_not_copied(unbroken):
    assert Workdir(unbroken).checkpoints.marks() == [Mark(1), Mark(2), Mark(2, 6), Mark(3)]
    names = last_checkpoint(unbroken).arrays
    assert not any("trunk" in name or "optimizer" in name for name in names)


def test_running_a_finished_run_again_changes_nothing(stream, workdir, unbroken):
    before = files_of(workdir / "checkpoints")
    assert main(quick_flags(stream, workdir)) == 0
    assert files_of(workdir / "checkpoints") == before
    assert_same_run(workdir, unbroken)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"seed": 7, "loss__edge": 0}, "seed (42 there, 7 here)"),
        ({"seed": 7, "loss__edge": 0}, "loss.edge (1.0 there, 0.0 here)"),
        ({"data__tasks": "b,a"}, "has learned ['a', 'b', 'c'], and 'b' is not"),
    ],
)
def test_other_settings_are_refused_by_name(stream, workdir, capsys, change, message):
    before = files_of(workdir)
    assert main(quick_flags(stream, workdir, **change)) == 1
    assert message in capsys.readouterr().err and files_of(workdir) == before


def test_other_backbone_weights_are_refused(workdir, tmp_path):
    Learner.load(workdir).export(tmp_path / "tuned")
    with pytest.raises(UserError, match="not those that this run was made with"):
        Learner.load(workdir, overrides={"backbone": tmp_path / "tuned"})


def test_a_folder_of_other_files_is_not_taken_for_a_workdir(stream, tmp_path, capsys):
    (tmp_path / "config.json").write_text("mine")
    (tmp_path / "checkpoints").mkdir()
    assert main(quick_flags(stream, tmp_path)) == 1
    assert (
        "holds no run" in capsys.readouterr().err
        and (tmp_path / "config.json").read_text() == "mine"
    )


def test_two_runs_cannot_share_a_workdir(stream, workdir):
    first, second = Learner.load(workdir), Learner.load(workdir)
    with (
        filelock.FileLock(workdir / ".lock"),
        pytest.raises(UserError, match="Another run is using"),
    ):
        first.learn(stream / "a")
    first.learn(stream / "a")
    with pytest.raises(UserError, match="Another run has written"):
        second.learn(stream / "b")


@pytest.mark.slow
def test_a_full_disk_is_one_message_and_the_run_goes_on_later(stream, unbroken, tmp_path):
    assert main(quick_flags(stream, tmp_path, data__tasks="a")) == 0
    limited = WITHOUT_OTHER_FRAMEWORKS + (
        "import resource, sys; from comem_jax.main import main; "
        "resource.setrlimit(resource.RLIMIT_FSIZE, (60_000, 60_000)); sys.exit(main(sys.argv[1:]))"
    )
    reading_only = os.environ | {"JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "999"}
    process = python("-c", limited, *quick_flags(stream, tmp_path, **OFTEN), env=reading_only)
    assert process.returncode == 1 and "Traceback" not in process.stderr, process.stderr
    assert "Cannot write a checkpoint" in process.stderr and "free some space" in process.stderr
    assert main(quick_flags(stream, tmp_path)) == 0
    assert_same_state(last_checkpoint(tmp_path), last_checkpoint(unbroken))


@pytest.mark.parametrize(("module", "is_shown"), [("orbax.checkpoint", False), ("other", True)])
def test_only_the_failures_that_orbax_abandons_are_hidden(module, is_shown, caplog):
    """Whether a full disk leaves any is a race, so here one is made."""
    scope = {"__name__": module}
    exec("async def write(): raise ValueError('File too large')", scope)

    async def abandon():
        await asyncio.wait([asyncio.create_task(scope["write"]())])

    assert run_command(lambda: asyncio.run(abandon()), {}) == 0
    gc.collect()
    assert ("never retrieved" in caplog.text) == is_shown


def largest_file(folder):
    return max((p for p in folder.rglob("*") if p.is_file()), key=lambda path: path.stat().st_size)


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 4
    path.write_bytes(content)


def edit_header(folder, old, new):
    header = folder / "header/metadata"
    assert old in header.read_text()
    header.write_text(header.read_text().replace(old, new))


DAMAGE = {
    "one bit": lambda folder: flip_a_bit(largest_file(folder)),
    "cut short": lambda folder: os.truncate(largest_file(folder), 1000),
    "no arrays": lambda folder: shutil.rmtree(folder / "arrays"),
    "empty header": lambda folder: os.truncate(folder / "header/metadata", 0),
    "wrong header": lambda folder: edit_header(folder, '"position": 3', '"position": 2'),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_newest_checkpoint_falls_back_to_the_one_before(
    stream, workdir, unbroken, capsys, damage
):
    DAMAGE[damage](workdir / "checkpoints/task-0003")
    assert main(quick_flags(stream, workdir)) == 0
    assert "task-0003 is damaged" in capsys.readouterr().err
    assert (workdir / "checkpoints/damaged-task-0003-1").is_dir()
    assert_same_run(workdir, unbroken)


def test_a_task_that_damage_took_is_not_dropped_in_silence(stream, workdir, unbroken):
    shutil.rmtree(workdir / "checkpoints/task-0002-step-00000006")
    DAMAGE["empty header"](workdir / "checkpoints/task-0003")
    with pytest.raises(UserError, match="checkpoint after 'c' is damaged"):
        Learner.load(workdir).learn(stream / "a")
    Learner.load(workdir).learn(stream / "c")
    assert_same_run(workdir, unbroken)


def test_every_relative_path_resumes_with_the_same_settings(stream, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "words.toml").write_text('entities = ["star"]')
    (tmp_path / "model").mkdir()
    paths = {"concepts__vocabulary": "words.toml", "concepts__model": "model", "data__images": "."}
    config = quick_config(os.path.relpath(stream), method="finetune", data__tasks="a", **paths)
    assert Learner(config, "run").learn_stream() == Learner(config, "run").learn_stream()


def test_a_newer_format_is_refused_and_left_alone(stream, workdir, capsys):
    edit_header(workdir / "checkpoints/task-0003", '"format": 3', '"format": 4')
    before = files_of(workdir)
    assert main(quick_flags(stream, workdir)) == 1
    assert "in format 4" in capsys.readouterr().err and files_of(workdir) == before


def test_an_older_format_goes_through_its_migrations(workdir, monkeypatch):
    monkeypatch.setattr(checkpoints, "FORMAT_VERSION", 4)
    monkeypatch.setitem(checkpoints.MIGRATIONS, 3, lambda old: old._replace(facts={"new": True}))
    assert last_checkpoint(workdir).facts == {"new": True}


STOP_IN_MID_TASK = (IN_A_STEP, 9, 0, signal.SIGTERM)


@pytest.mark.slow
def test_a_checkpoint_from_four_devices_restores_on_fewer(stream, unbroken, tmp_path):
    def devices(count):
        return os.environ | {"JAX_NUM_CPU_DEVICES": str(count), "JAX_PLATFORMS": "cpu"}

    process = run_victim(quick_flags(stream, tmp_path / "4"), *STOP_IN_MID_TASK, env=devices(4))
    assert process.returncode == 128 + signal.SIGTERM, process.stderr
    expected = last_checkpoint(unbroken).arrays["trainer.params.student.text.kernel"]
    for count in (1, 2):
        workdir = shutil.copytree(tmp_path / "4", tmp_path / str(count))
        process = python("-m", "comem_jax.main", *quick_flags(stream, workdir), env=devices(count))
        assert process.returncode == 0 and "Resuming 'b' at step 2" in process.stderr, (
            process.stderr
        )
        found = last_checkpoint(workdir).arrays["trainer.params.student.text.kernel"]
        assert found == pytest.approx(expected, abs=1e-3)
