"""Ends tuned CoMem runs with SIGKILL and SIGTERM, resumes them, and compares with a whole one."""

import json
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import jax
import numpy as np

from comem_jax.runs.storage.checkpoints import Mark
from comem_jax.runs.storage.workdir import Workdir

from .inputs import write_model
from .job import Failed, Job, log

SETTINGS = {
    "tune": "full",
    "deterministic": True,
    "report": False,
    "data.tasks": "studio,neon",
    "data.scenes.train": 64,
    "data.scenes.val": 16,
    "data.scenes.test": 16,
    "train.batch_size": 32,
    "train.epochs": 4,
    "checkpoint.every_steps": 3,
    "gate.confidence": 0.5,  # a random model is seldom surer than that
}
# A task has 8 steps, and the second replays the first. SIGTERM comes between two saves, and SIGKILL
# after one is whole and the next has begun.
SIGNAL_STEPS = {"SIGTERM": 12, "SIGKILL": 15}
EXIT_CODES = {"SIGTERM": 128 + signal.SIGTERM, "SIGKILL": -signal.SIGKILL}

# The main job, which signals itself: a step on a GPU is too short to aim at from outside.
_SIGNALLING = """
import os, signal, sys
from comem_jax.main import main
from comem_jax.report.logs import MetricLog

name, fatal_step, *flags = sys.argv[1:]
write = MetricLog.write

def write_and_signal(log, step, *arguments):
    write(log, step, *arguments)
    if step == int(fatal_step):
        os.kill(os.getpid(), signal.Signals[name])

MetricLog.write = write_and_signal
sys.exit(main(flags))
"""


def run(job: Job) -> str:
    jax.config.update("jax_platforms", "cpu")  # this process alone; its runs get the device
    model = write_model(job.scratch / "shallow", "siglip", job.size, shallow=True)
    names = ["unbroken", *SIGNAL_STEPS]
    with ThreadPoolExecutor(len(names) if job.side_by_side else 1) as pool:
        unbroken, *resumed = pool.map(partial(_run_to_the_end, job, model), names)

    faults = []
    for name, workdir in zip(SIGNAL_STEPS, resumed, strict=True):
        found = differences(workdir, unbroken)
        job.note(**{f"{name}_differences": found})
        if found:
            faults.append(f"the run that had {name} differs: {found}")
    if faults:
        raise Failed("; ".join(faults))
    return "after SIGKILL and after SIGTERM, a tuned run ends the same bit for bit"


def differences(workdir: Path, expected: Path) -> dict[str, Any]:
    """How two finished runs differ; empty if they do not.

    A `first_step` before the signal's means that the device does not repeat itself. A later one
    means that resuming loses something.
    """
    found: dict[str, Any] = {}
    ours, theirs = (Workdir(w).newest()[1].part("trainer") for w in (workdir, expected))
    gaps = [
        _largest_gap(ours.arrays.get(name), theirs.arrays.get(name))
        for name in ours.arrays.keys() | theirs.arrays.keys()
    ]
    if gaps := [gap for gap in gaps if gap is not None]:
        found |= {"arrays": len(gaps), "largest": max(gaps)}
    losses = _losses(workdir), _losses(expected)
    if losses[0] != losses[1]:
        steps = (a[0] for a, b in zip(*losses, strict=False) if a != b)
        found["first_step"] = next(steps, min(map(len, losses)) + 1)
    results = [Workdir(w).last_results() for w in (workdir, expected)]
    if results[0] != results[1] or ours.facts != theirs.facts:
        found["results"] = True
    return found


def _run_to_the_end(job: Job, model: Path, name: str) -> Path:
    """Each run compiles for itself: shared code would hide a compiler that chooses by timing."""
    folder = job.scratch / name
    flags = ["--config=retrieval", f"--workdir={folder / 'run'}", f"--config.backbone={model}"]
    flags += [f"--config.{key}={value}" for key, value in SETTINGS.items()]
    environment = os.environ | {
        "COMEM_CACHE": str(folder / "cache"),
        "JAX_COMPILATION_CACHE_DIR": str(folder / "compiled"),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
    if name in SIGNAL_STEPS:
        arguments = ["-c", _SIGNALLING, name, str(SIGNAL_STEPS[name]), *flags]
        _python(name, arguments, environment, EXIT_CODES[name])
        marks = Workdir(folder / "run").checkpoints.marks()
        job.note(**{f"{name}_left": [str(mark) for mark in marks]})
        if not marks or not Mark(1) < marks[-1] < Mark(2):
            raise Failed(f"{name} left no checkpoint from the middle of the second task.")
    lines = _python(name, ["-m", "comem_jax.main", *flags], environment, 0)
    if name in SIGNAL_STEPS and not any("Resuming" in line for line in lines):
        raise Failed(f"After {name}, the run started its task again.")
    job.note(**{f"{name}_finished": True})
    return folder / "run"


def _python(name: str, arguments: list[str], environment: dict[str, str], code: int) -> list[str]:
    """Runs Python, which must exit with `code`. Its output is logged as it comes, and returned."""
    lines, streams = [], {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    command = [sys.executable, *arguments]
    with subprocess.Popen(command, env=environment, errors="replace", **streams) as process:
        for raw in process.stdout:
            # A progress bar redraws itself by moving the cursor up.
            if (line := raw.replace("\x1b[A", "").strip()) and not line.startswith("encoding"):
                lines.append(line)
                log(f"{name}: {line}")
    if process.returncode != code:
        last = "".join(lines[-1:])[:300]
        raise Failed(f"The {name} run exited with {process.returncode}, not {code}: {last}")
    return lines


def _largest_gap(ours: np.ndarray | None, theirs: np.ndarray | None) -> float | None:
    """None if the two are the same bit for bit."""
    if ours is None or theirs is None or ours.shape != theirs.shape:
        return np.inf
    if ours.tobytes() == theirs.tobytes():
        return None
    return float(np.abs(ours.astype(np.float64) - theirs).max())


def _losses(workdir: Path) -> list[tuple[int, float]]:
    lines = map(json.loads, (workdir / "metrics.jsonl").read_text().splitlines())
    return [(line["step"], line["loss/total"]) for line in lines if "loss/total" in line]
