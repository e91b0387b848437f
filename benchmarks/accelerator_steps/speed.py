"""Times the package's own step on the whole model, fed from files and alone, and profiles it."""

import logging
import statistics
import tarfile
import time
from collections.abc import Callable
from dataclasses import replace
from logging.handlers import BufferingHandler
from typing import Any

import jax
from etils import epath
from timing import in_turns

from comem_jax.backbones.flops import peak_tflops
from comem_jax.data.workers import LARGE
from comem_jax.runs.profiling import profiled
from comem_jax.runs.run import Run

from .inputs import next_stage, photo_task, tuned_run
from .job import Failed, Job

STEPS, PROFILED_STEPS, ROUNDS = 14, 3, 5
FED_IMAGES = 2 * LARGE  # on an accelerator: far more than are decoded ahead
# Adam's first steps move every weight by the whole rate. These are too low to overshoot.
SETTINGS = {"trunk.learning_rate": 2e-7, "train.learning_rate": 2e-6}
SETTINGS |= {"train.epochs": STEPS}


class _Watched:
    """A step that keeps its last inputs, which are on the device, so that it can be run again."""

    def __init__(self, step: Callable[..., Any]) -> None:
        self.step, self.last_inputs = step, ()

    def __call__(self, state: Any, *inputs: Any) -> Any:
        self.last_inputs = inputs
        return self.step(state, *inputs)


def run(job: Job) -> str:
    tuned = tuned_run(job.model, job.batch, SETTINGS)
    trainer, trunks = tuned.trainer, tuned.encoder.tunable
    devices, trainer.step = trainer.mesh.size, (watched := _Watched(trainer.step))
    said = BufferingHandler(capacity=1000)  # what the package chooses in order to fit in memory
    logging.getLogger("comem_jax").addHandler(said)
    logging.getLogger("comem_jax").setLevel(logging.INFO)
    stage = next_stage(tuned, photo_task(job.photos, job.batch))
    job.note(batch=job.batch, devices=devices, dtype=trunks.tuning.compute.dtype)

    history, clock = [], [time.perf_counter()]
    for metrics in stage.train():
        history.append(metrics)
        clock.append(time.perf_counter())
        if len(history) == 1:
            job.note(first_step_seconds=clock[1] - clock[0], first_loss=metrics["loss/task"])
            job.note(messages=[record.getMessage() for record in said.buffer])
    job.note(last_loss=history[-1]["loss/task"])

    def step() -> Any:
        stage.state, metrics = watched.step(stage.state, *watched.last_inputs)
        return metrics

    figures = timed(job, step, jax.block_until_ready)
    device, rate = jax.local_devices()[0], figures["pairs_per_second"]
    tflops, peak = rate * trunks.step_flops / devices / 1e12, peak_tflops(device.device_kind)
    used = (device.memory_stats() or {}).get("peak_bytes_in_use")
    share = peak and tflops / peak
    job.note(**figures, tflops=tflops, share_of_peak=share, peak_memory_gb=used and used / 1e9)
    _write_profile(job, lambda: jax.block_until_ready(step()))
    stage.state = None  # the next stage needs its memory
    fed = _fed_rate(job, tuned)
    job.note(fed_share_of_peak=share and share * fed / rate)
    if not history[-1]["loss/task"] < history[0]["loss/task"]:
        raise Failed(f"The loss on one batch did not fall in {len(history)} steps.")
    of_peak = f" ({share:.0%} of peak)" if share else ""
    return f"{rate:,.1f} pairs/s at a batch of {job.batch}{of_peak}; {fed:,.1f} when fed from JPEGs"


def _fed_rate(job: Job, tuned: Run) -> float:
    """The rate over one epoch of the training loop, in which every image is read and decoded."""
    task = photo_task(job.photos, job.batch)
    copies = 4 if job.platform == "cpu" else -(-FED_IMAGES // job.batch)
    tuned.config.train.epochs = 1
    stage = next_stage(tuned, replace(task, train=list(task.train) * copies))
    start = time.perf_counter()
    waits = [metrics["speed/host_wait"] for metrics in stage.train()]
    fed = copies * job.batch / (time.perf_counter() - start)
    job.note(fed_pairs_per_second=fed, host_wait=statistics.median(waits))
    return fed


def timed(job: Job, step: Callable[[], Any], wait: Callable[[Any], Any]) -> dict[str, Any]:
    """The median rate of `step`, and each round's. On an accelerator, a round's calls queue up."""
    calls = 1 if job.platform == "cpu" else 5
    rounds = in_turns({"step": lambda: wait([step() for _ in range(calls)])}, ROUNDS)["step"]
    rates = [calls * job.batch / seconds for seconds in rounds]
    return {"pairs_per_second": statistics.median(rates), "rounds": rates}


def _write_profile(job: Job, step: Callable[[], Any]) -> None:
    folder = job.scratch / "profile"
    list(profiled((step() for _ in range(1 + PROFILED_STEPS)), PROFILED_STEPS, epath.Path(folder)))
    with tarfile.open(job.out / "profile.tar.gz", "w:gz") as archive:
        archive.add(folder, folder.name)
    # Where the profiler cannot reach the device, it still writes the host's side.
    [trace] = folder.rglob("*.xplane.pb")
    planes = jax.profiler.ProfileData.from_file(str(trace)).planes
    job.note(profiled=[plane.name for plane in planes if any(True for _ in plane.lines)])
