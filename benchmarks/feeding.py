"""How fast the host feeds trunks that train, from JPEGs of 640 by 480, with the device asleep.

    python benchmarks/feeding.py FOLDER [--images 20000] [--grain]

The run is SigLIP B/16's, with its tokenizer and its 224 pixels, on synthetic WebDataset shards.
"The first epoch" runs from the listed examples to that epoch's last step, so it includes the
screening and the teacher's pass. The serial cost is the processor time of all the main process's
threads together, apart from its pools. `--grain` also times the same decoding under Grain, which
must be installed.
"""

import argparse
import io
import tempfile
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

BATCH, EPOCHS, SIDE = 256, 3, 224
POOLS = ("comem-images", "comem-copies")  # the names of threads that work side by side


def bare_pixels(image: Any) -> np.ndarray:
    opened = Image.open(io.BytesIO(image.read_bytes()))
    return np.asarray(opened.resize((SIDE, SIDE), Image.Resampling.BICUBIC))


def bare_seconds(images: Sequence[Any]) -> float:
    start = time.perf_counter()
    for image in images:
        bare_pixels(image)
    return time.perf_counter() - start


def bare_rate(images: Sequence[Any], cores: int) -> float:
    """Images a second, when each core reads, decodes and resizes, and does nothing else."""
    with ProcessPoolExecutor(cores, get_context("spawn")) as pool:
        shares = [images[core::cores] for core in range(cores)]
        return len(images) / max(pool.map(bare_seconds, shares))


def serial_seconds() -> float:
    """The processor time of this process, less that of its pools of threads and of XLA's."""
    serial = {t.native_id for t in threading.enumerate() if not t.name.startswith(POOLS)}
    others = (task for task in Path("/proc/self/task").iterdir() if int(task.name) not in serial)
    parallel = sum(int((task / "schedstat").read_text().split()[0]) for task in others)
    return time.process_time() - parallel / 1e9


def timed(name: str, count: int, work: Callable[[], object]) -> None:
    start, used, serial = time.perf_counter(), time.process_time(), serial_seconds()
    work()
    rate = count / (time.perf_counter() - start)
    costs = (time.process_time() - used) / count, (serial_seconds() - serial) / count
    print(f"| {name} | {rate:,.0f} | {1e3 * costs[0]:.3f} | {1e3 * costs[1]:.3f} |", flush=True)


def under_grain(images: Sequence[Any], cores: int) -> None:
    import grain

    batches = grain.MapDataset.source(images).map(bare_pixels).batch(BATCH)
    batches = batches.to_iter_dataset(grain.ReadOptions(num_threads=0, prefetch_buffer_size=0))
    for batch in batches.mp_prefetch(grain.MultiprocessingOptions(cores, per_worker_buffer_size=2)):
        np.array(batch)  # out of shared memory, as a copy to the device would


def epochs(task: Any, names: Sequence[str]) -> None:
    from accelerator_steps.inputs import next_stage, tuned_run
    from stand_ins import SleepingDevice

    from comem_jax.data.screening import screened

    settings = {"tune": "lora", "train.epochs": len(names)}
    run = tuned_run("google/siglip-base-patch16-224", BATCH, settings)
    run.trainer.step, count, state = SleepingDevice(0), len(task.train), {}
    run.encoder.tunable.devices.batch_size = lambda _=0: BATCH  # as on several GPUs
    list(next_stage(run, type(task)("warm-up", task.train[:BATCH], (), ())).train())

    def epoch() -> None:
        if not state:
            stage = next_stage(run, screened(task, screener=run.screener))
            stage.lead = 2  # as on an accelerator
            state.update(steps=stage.train(), length=stage.total // len(names))
        for _ in range(state["length"]):
            next(state["steps"])

    with run.encoder.pixels.keeping():
        for name in names:
            timed(name, count, epoch)
        state["steps"].close()


def main() -> None:
    from accelerator_steps.inputs import write_photos
    from stand_ins import replace_trunks, write_shards

    from comem_jax.data.reading import ReadOptions
    from comem_jax.data.task_reader import read_task
    from comem_jax.data.workers import cores
    from comem_jax.devices.allocator import keep_freed_memory

    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--images", type=int, default=20_000)
    parser.add_argument("--grain", action="store_true")
    options = parser.parse_args()
    if not (data := options.folder / f"photos-{options.images}").exists():
        with tempfile.TemporaryDirectory() as scratch:
            write_photos(photos := Path(scratch, "photos"), 200)
            images = [(photos / f"{index}.jpg").read_bytes() for index in range(200)]
            texts = [(photos / f"{index}.txt").read_text() for index in range(200)]
        write_shards(data, options.images, images, texts)
    task = read_task(data, ReadOptions(held_out_share=0))
    sources = [example.image for example in task.train]
    replace_trunks()
    keep_freed_memory()  # as the commands do
    print(f"{cores()} cores, {np.mean([source.size for source in sources]) / 1e3:.0f} KB an image")
    print(
        "| What | Pairs a second | Main process, ms a pair | Of that, serial |\n|---|---|---|---|"
    )
    print(f"| decoding alone | {bare_rate(sources[:4000], cores()):,.0f} | | |", flush=True)
    epochs(task, ["the first epoch", *["a later epoch"] * (EPOCHS - 1)])
    print(f"| decoding alone, again | {bare_rate(sources[-4000:], cores()):,.0f} | | |", flush=True)
    if options.grain:
        timed("decoding alone, under Grain", len(sources), lambda: under_grain(sources, cores()))


if __name__ == "__main__":
    main()
