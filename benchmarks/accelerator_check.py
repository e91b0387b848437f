"""Checks that this machine's accelerator trains correctly, and how fast. It needs no network.

python benchmarks/accelerator_check.py [--out FOLDER] [--only STEP ...] [--minutes N]

Each step is a module of `accelerator_steps`, and runs in a process of its own. This process never
imports JAX, so it holds none of the device's memory. docs/accelerator-check.md explains the output.
"""

import argparse
import dataclasses
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from accelerator_steps.job import REPOSITORY, Job, write_json

# The most seconds that each step may take of a run of `MINUTES`. Most take less, so the sum is
# higher than the run's limit, which holds whatever the steps do.
LIMITS = {"setup": 90, "tests": 200, "precision": 200, "resume": 200, "speed": 200, "pytorch": 180}
MINUTES = 8
UNTIMED = ("tests", "precision", "resume")  # mostly compilation, so they may share the device
ON_ONE_DEVICE = ("precision", "speed", "pytorch")
SECONDS_TO_END = 10  # for stopping the last step and removing the scratch folder


class RunningStep:
    """One step's process, with any that it starts."""

    def __init__(self, job: Job, seconds: float) -> None:
        self.job, self.seconds, self.started = job, seconds, time.monotonic()
        description = json.dumps(dataclasses.asdict(job), default=str)
        with job.log.open("w") as log:
            self.process = subprocess.Popen(
                [sys.executable, "-m", "accelerator_steps", description],
                env=environment_of(job),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=subprocess.STDOUT,
                process_group=0,
            )

    def record(self) -> dict[str, Any]:
        """What the step has found so far, and its outcome. One that is out of time is stopped."""
        code, taken = self.process.poll(), time.monotonic() - self.started
        record = self.job.read() | {"seconds": round(taken, 1)}
        if code is None and taken < self.seconds:
            return record | {"outcome": "running"}
        if code is None:
            self.process.send_signal(signal.SIGUSR1)  # it logs where it is
            time.sleep(0.3)
            record |= {"outcome": "failed", "summary": "out of time; --minutes gives it more"}
        elif code or "outcome" not in record:
            ending = signal.Signals(-code).name if code < 0 else f"exit code {code}"
            record |= {"outcome": "failed", "summary": f"its process ended with {ending}"}
        self.stop()
        return record

    def stop(self) -> None:
        if self.process.returncode != 0:
            with suppress(ProcessLookupError, PermissionError):  # the whole group has gone
                os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()


def environment_of(job: Job) -> dict[str, str]:
    """The user's own, with caches that start empty, so that every run does the same work."""
    paths = [REPOSITORY, REPOSITORY / "benchmarks", os.environ.get("PYTHONPATH")]
    alone = {name: value for name, value in os.environ.items() if name != "COMEM_COORDINATOR"}
    environment = alone | {
        "PYTHONPATH": os.pathsep.join(map(str, filter(None, paths))),
        "PYTHONUNBUFFERED": "1",
        "HF_HUB_OFFLINE": "1",
        "COMEM_CACHE": str(job.scratch / "cache"),
        "JAX_COMPILATION_CACHE_DIR": str(job.scratch / "compiled"),
        "TORCHINDUCTOR_CACHE_DIR": str(job.scratch / "inductor"),
    }
    if job.step != "speed":  # which runs alone, and as a real run does
        environment["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    if job.step in ON_ONE_DEVICE:
        first = os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0]
        environment |= {"CUDA_VISIBLE_DEVICES": first, "JAX_NUM_CPU_DEVICES": "1"}
    if job.step == "tests" and job.platform == "cpu":
        environment.setdefault("JAX_NUM_CPU_DEVICES", "2")
    if job.step == "pytorch":
        environment["JAX_PLATFORMS"] = "cpu"
    return environment


class Check:
    """Runs steps, and keeps `results.json` up to date, so that a run that is cut off leaves it."""

    def __init__(self, out: Path, steps: Sequence[str]) -> None:
        self.out, self.started = out, time.monotonic()
        self.records: dict[str, dict[str, Any]] = {step: {"outcome": "waiting"} for step in steps}

    @property
    def failed(self) -> list[str]:
        fine = ("passed", "skipped")
        return [step for step, record in self.records.items() if record["outcome"] not in fine]

    def run(self, job: Job, steps: Sequence[str], minutes: float) -> None:
        """Runs `steps` side by side, and prints a line as each ends."""
        left = 60 * minutes - SECONDS_TO_END - (time.monotonic() - self.started)
        if left <= 0:
            self.give_up(steps, "no time was left; --minutes gives more")
            return
        with ExitStack() as cleanup:
            running = {}
            for step in steps:
                seconds = min(LIMITS[step] * minutes / MINUTES, left)
                running[step] = RunningStep(dataclasses.replace(job, step=step), seconds)
                cleanup.callback(running[step].stop)
            while running:
                time.sleep(0.5)
                for step in list(running):
                    self._note(step, running[step].record())
                    if self.records[step]["outcome"] != "running":
                        del running[step]
            cleanup.pop_all()

    def give_up(self, steps: Sequence[str], reason: str) -> None:
        for step in steps:
            self._note(step, self.records[step] | {"outcome": "failed", "summary": reason})

    def _note(self, step: str, record: dict[str, Any]) -> None:
        self.records[step], seconds = record, round(time.monotonic() - self.started, 1)
        results = {"passed": not self.failed, "seconds": seconds, "steps": self.records}
        write_json(self.out / "results.json", results)
        if record["outcome"] != "running":
            outcome = record["outcome"].replace("failed", "FAILED")
            taken = f"{record.get('seconds', 0):4.0f} s"
            print(f"{step:10}{outcome:8}{taken}  {record['summary']}", flush=True)


def run_all(check: Check, job: Job, arguments: argparse.Namespace) -> None:
    check.run(job, ["setup"], arguments.minutes or MINUTES)
    steps = [step for step in check.records if step != "setup"]
    if check.records["setup"]["outcome"] != "passed":
        check.give_up(steps, "it needs setup")
        return
    job = dataclasses.replace(job, **check.records["setup"]["figures"]["plan"])
    is_quick = job.side_by_side and job.platform == "gpu"
    minutes = arguments.minutes or (MINUTES if is_quick else 3 * MINUTES)
    together = [step for step in steps if job.side_by_side and step in UNTIMED]
    for group in [together, *([step] for step in steps if step not in together)]:
        check.run(job, group, minutes)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    steps = [step for step in LIMITS if step != "setup"]
    parser.add_argument(
        "--out",
        type=Path,
        default=time.strftime("runs/accelerator-check-%Y%m%d-%H%M%S"),
        help="for results.json, the profile and the logs (default: a new folder under runs/)",
    )
    parser.add_argument("--only", nargs="+", choices=steps, default=steps, help="after setup")
    parser.add_argument(
        "--minutes",
        type=float,
        help=f"the whole run's limit (default: {MINUTES} on a large GPU, else {3 * MINUTES})",
    )
    parser.add_argument("--size", choices=["tiny", "full"], help="default: tiny on a CPU only")
    parser.add_argument("--batch", type=int, help="pairs in the timed step (default: by memory)")
    parser.add_argument(
        "--side-by-side",
        action=argparse.BooleanOptionalAction,
        help="whether the untimed steps share the device (default: if there is room)",
    )
    arguments = parser.parse_args()
    if arguments.minutes is not None and not arguments.minutes > 0:
        parser.error("--minutes must be above 0")
    if arguments.batch is not None and arguments.batch < 2:
        parser.error("--batch must be at least 2")
    try:
        arguments.out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        parser.error(f"cannot write to {arguments.out} ({error.strerror}). Give another --out")
    return arguments


def main() -> int:
    arguments = parse_arguments()
    out = arguments.out.absolute()
    check = Check(out, [step for step in LIMITS if step in ("setup", *arguments.only)])
    for number in (signal.SIGTERM, signal.SIGHUP):  # or the steps would outlive this process
        signal.signal(number, signal.default_int_handler)
    with tempfile.TemporaryDirectory(prefix="comem-check-", ignore_cleanup_errors=True) as scratch:
        chosen = {"size": arguments.size or "", "batch": arguments.batch or 0}
        job = Job("setup", out, Path(scratch), side_by_side=arguments.side_by_side, **chosen)
        try:
            run_all(check, job, arguments)
        except KeyboardInterrupt:
            unfinished = [s for s in check.failed if check.records[s]["outcome"] != "failed"]
            check.give_up(unfinished, "the check was stopped")
    verdict = f"FAILED: {', '.join(check.failed)}" if check.failed else "No step failed"
    print(f"\n{verdict}. results.json and each step's log are in {arguments.out}.")
    return 1 if check.failed else 0


if __name__ == "__main__":
    sys.exit(main())
