"""The accelerator check works before there is an accelerator, and fails when it should."""

import json
import os
import signal
import subprocess
import sys
import tarfile
import time
from importlib.util import find_spec

import jax
import numpy as np
import pytest

from benchmarks.accelerator_steps import precision, resume
from comem_jax.main import main
from tests.support import REPOSITORY, python, quick_flags

pytestmark = pytest.mark.slow

SCRIPT = "benchmarks/accelerator_check.py"
ON_THE_CPU = {"JAX_PLATFORMS": "cpu"}


def check(out, *flags, **variables):
    environment = os.environ | ON_THE_CPU | variables
    process = python(SCRIPT, "--out", out, *flags, env=environment, timeout=1800)
    assert "Traceback" not in process.stderr, process.stderr
    return process, results_in(out)


def results_in(out):
    return json.loads((out / "results.json").read_text(), parse_constant=pytest.fail)


def outcomes(results):
    return {step: record["outcome"] for step, record in results["steps"].items()}


def on_start(folder, code):
    """The variable under which every Python process runs `code` first."""
    (folder / "sitecustomize.py").write_text(code)
    return {"PYTHONPATH": str(folder)}


def test_every_step_passes_on_a_cpu(tmp_path):
    process, results = check(tmp_path)
    assert process.returncode == 0 and results["passed"], process.stdout
    expected = dict.fromkeys(("setup", "tests", "precision", "resume", "speed"), "passed")
    assert outcomes(results) == expected | {
        "pytorch": "passed" if find_spec("torch") else "skipped"
    }
    assert len(process.stdout.splitlines()) == len(results["steps"]) + 2

    figures = {step: record.get("figures") for step, record in results["steps"].items()}
    assert figures["setup"]["versions"]["jax"] == jax.__version__
    assert {test["outcome"] for test in figures["tests"]["tests"].values()} == {"passed"}
    assert figures["resume"]["SIGTERM_left"][-1] == "task-0001-step-00000004"
    if find_spec("torch"):
        assert figures["pytorch"]["loss_error"] < 1e-4  # both are in float32 here
    with tarfile.open(tmp_path / "profile.tar.gz") as archive:
        [trace] = [member for member in archive if member.name.endswith(".xplane.pb")]
        assert b"_step" in archive.extractfile(trace).read()


def test_a_crash_and_a_failure_stop_no_other_step_and_a_skip_gives_its_reason(tmp_path):
    sabotage = f"""
import importlib.util, os, sys
find_spec = importlib.util.find_spec
importlib.util.find_spec = lambda name, *rest: None if name == "torch" else find_spec(name, *rest)
if any('"step": "precision"' in word for word in sys.orig_argv):
    os.kill(os.getpid(), {int(signal.SIGKILL)})
"""
    flags = ["--side-by-side", "--only", "tests", "precision", "pytorch"]
    variables = on_start(tmp_path, sabotage) | {"PYTEST_ADDOPTS": "-k no_such_test"}
    process, results = check(tmp_path / "out", *flags, **variables)
    assert process.returncode == 1 and not results["passed"]
    assert list(outcomes(results).values()) == ["passed", "failed", "failed", "skipped"]
    for words in ("ended with SIGKILL", "PyTorch is not installed", "FAILED: tests, precision"):
        assert words in process.stdout


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="JAX sees the accelerator")
def test_a_gpu_that_jax_cannot_see_is_a_failure(tmp_path):
    (tool := tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho 'NVIDIA H100, 81559 MiB'\n")
    tool.chmod(0o755)
    path = f"{tmp_path}{os.pathsep}{os.environ['PATH']}"
    process, results = check(tmp_path / "out", PATH=path, JAX_PLATFORMS="")
    assert process.returncode == 1 and "JAX sees only the CPU" in process.stdout
    assert set(outcomes(results).values()) == {"failed"}


# Importing JAX then starts a second process, and neither ever ends. Both hold the pipe open.
HANGING = """
import os, time
os.fork()
pipe = open(os.environ["PIPE"], "w")
time.sleep(3600)
"""


@pytest.mark.parametrize(("minutes", "summary"), [(0.5, "out of time"), (60, "was stopped")])
def test_a_hanging_step_is_ended_with_its_children_and_recorded(tmp_path, minutes, summary):
    (tmp_path / "jax.py").write_text(HANGING)
    os.mkfifo(pipe := tmp_path / "pipe")
    command = [sys.executable, SCRIPT, "--out", tmp_path / "out", f"--minutes={minutes}"]
    environment = os.environ | {"PYTHONPATH": str(tmp_path), "PIPE": str(pipe)}
    with subprocess.Popen(command, cwd=REPOSITORY, env=environment) as process, pipe.open() as held:
        if summary == "was stopped":
            while not (tmp_path / "out/results.json").exists():
                time.sleep(0.1)
            assert outcomes(results_in(tmp_path / "out"))["setup"] == "running"
            process.terminate()
        assert process.wait() == 1 and held.read() == ""  # which returns once both have ended
    assert summary in results_in(tmp_path / "out")["steps"]["setup"]["summary"]
    if summary == "out of time":
        assert 'jax.py", line' in (tmp_path / "out/setup.log").read_text()


def test_runs_that_part_ways_are_told_apart_and_the_step_is_named(stream, tmp_path):
    for name, rate in (("first", 3e-3), ("same", 3e-3), ("other", 3.1e-3)):
        settings = {"method": "finetune", "data__tasks": "a", "train__learning_rate": rate}
        assert main(quick_flags(stream, tmp_path / name, **settings)) == 0
    assert resume.differences(tmp_path / "same", tmp_path / "first") == {}
    found = resume.differences(tmp_path / "other", tmp_path / "first")
    assert found["first_step"] == 2 and found["arrays"] > 0 and 0 < found["largest"] < 0.01


@pytest.mark.parametrize(
    ("change", "faults"),
    [
        (lambda x: x, []),
        (lambda x: -x, ["worst_matrix_cosine"]),
        (lambda x: x * np.nan, ["text_gradient_cosine", "worst_matrix_cosine"]),
    ],
    ids=["right", "reversed", "not-a-number"],
)
def test_one_small_matrix_with_a_wrong_gradient_is_out_of_bounds(change, faults):
    large = np.random.default_rng(0).normal(size=(8, 8))
    gradient = {"mu.image.fc.kernel": large, "mu.text.fc.kernel": large}
    small = {"mu.text.q.kernel": large / 100}
    exact = precision.FirstStep(large, large, 2.0, 3.0, gradient | small)
    found = exact._replace(images=large * 1.001, gradient=gradient | jax.tree.map(change, small))
    named = precision.out_of_bounds(precision.compared(found, exact))
    assert [fault.split()[0] for fault in named] == faults
    assert precision.out_of_bounds(precision.compared(exact, exact)) == ["bfloat16 was not used"]
