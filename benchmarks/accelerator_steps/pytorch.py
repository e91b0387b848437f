"""Times the step of `speed` in PyTorch, eager and compiled, on the same weights and pairs."""

import gc
import time
from importlib.util import find_spec

import numpy as np
from PIL import Image

from comem_jax.backbones import load_tokenizer
from comem_jax.backbones.preprocess import tokenize
from comem_jax.backbones.tuning import TrunkInputs

from .inputs import photo_task
from .job import Failed, Job, Skipped
from .speed import timed

LOSS_TOLERANCE = 0.02  # relative; each side rounds to bfloat16 in its own places


def run(job: Job) -> str:
    if not find_spec("torch"):
        raise Skipped("PyTorch is not installed")
    import torch
    import versus_pytorch as versus

    on_gpu = job.platform == "gpu"
    if job.platform != "cpu" and not (on_gpu and torch.cuda.is_available()):
        raise Skipped(f"PyTorch {torch.__version__} cannot use this {job.platform.upper()}")
    versus.configure_pytorch(on_gpu)
    tokenizer, context = load_tokenizer(str(job.model))
    work = versus.load_workload(str(job.model), job.batch)
    examples = photo_task(job.photos, job.batch).train
    pixels = np.stack([work.rules.pixels(Image.open(example.image)) for example in examples])
    tokens = tokenize(tokenizer, [example.texts[0] for example in examples], context)
    work = work._replace(pairs=TrunkInputs(pixels, tokens))
    half = job.figures_of("setup")["compute"]["dtype"] == "bfloat16"

    modes = {}
    for name, mode in (("eager", "eager"), ("compiled", "default")):
        step = versus.pytorch_contender(work, "train", mode, "cuda" if on_gpu else "cpu", half).run
        started, loss = time.perf_counter(), float(step())
        first = {"first_step_seconds": time.perf_counter() - started, "first_loss": loss}
        modes[name] = first | timed(job, step, lambda losses: float(losses[-1]))
        job.note(**{name: modes[name]})
        del step
        gc.collect()
        torch.cuda.empty_cache()

    rates = {name: figures["pairs_per_second"] for name, figures in modes.items()}
    summary = f"{rates['compiled']:,.1f} pairs/s compiled, {rates['eager']:,.1f} eager"
    if "pairs_per_second" not in (ours := job.figures_of("speed")):
        return f"{summary}; `speed` gave nothing to compare with"
    error = float(np.max([abs(m["first_loss"] / ours["first_loss"] - 1) for m in modes.values()]))
    ratio = ours["pairs_per_second"] / max(rates.values())
    job.note(loss_error=error, ours_over_their_best=ratio)
    if fed := ours.get("fed_pairs_per_second"):  # PyTorch's batch is on the device all the same
        job.note(fed_over_their_best=fed / max(rates.values()))
    if not error <= LOSS_TOLERANCE:
        raise Failed(f"The first loss differs from ours by {error:.1%}, so the work is not alike.")
    return f"{summary}; our rate is {ratio:.2f} times their best"
