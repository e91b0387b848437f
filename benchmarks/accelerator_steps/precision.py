"""One step of the whole model in bfloat16, as this device runs it, against one in float32."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from typing import NamedTuple
from unittest import mock

import jax
import numpy as np

from comem_jax.backbones import Compute
from comem_jax.common.trees import named_arrays
from comem_jax.data.examples import Task
from comem_jax.features import Feature
from comem_jax.runs.run import Run

from .inputs import next_stage, photo_task, tuned_run
from .job import Failed, Job, Skipped, log

PAIRS = 16
# bfloat16 rounds each value by up to 0.4%, and a wrong mask or scale errs by tens of percent.
MOST = {"image_feature_error": 0.03, "text_feature_error": 0.03, "loss_error": 0.02}
MOST |= {"gradient_norm_error": 0.05}
LEAST = {"image_gradient_cosine": 0.99, "text_gradient_cosine": 0.99, "worst_matrix_cosine": 0.9}


class FirstStep(NamedTuple):
    """`gradient` is Adam's first moment, which after one step is a multiple of the gradient."""

    images: np.ndarray
    texts: np.ndarray
    loss: float
    gradient_norm: float
    gradient: dict[str, np.ndarray]


def run(job: Job) -> str:
    if job.platform != "cpu" and Compute.for_device().dtype == "float32":
        raise Skipped("this device trains in float32")
    pairs, once = min(PAIRS, job.batch), {"train.epochs": 1}
    task = photo_task(job.photos, pairs)
    emulated = mock.patch.object(Compute, "for_device", return_value=Compute("bfloat16"))
    with emulated if job.platform == "cpu" else nullcontext():
        fast = tuned_run(job.model, pairs, once)
    exact = tuned_run(job.model, pairs, once | {"trunk.float32": True})
    job.note(pairs=pairs, compute=str(fast.encoder.tunable.tuning.compute))
    # Both compile at once. Over several devices, two programs in flight could wait on each other.
    with ThreadPoolExecutor(2 if jax.device_count() == 1 else 1) as pool:
        found, expected = pool.map(_first_step, (fast, exact), (task, task), (None, "highest"))

    figures = compared(found, expected)
    job.note(**figures)
    if faults := out_of_bounds(figures):
        raise Failed("; ".join(faults))
    features = max(figures["image_feature_error"], figures["text_feature_error"])
    cosine = min(figures["image_gradient_cosine"], figures["text_gradient_cosine"])
    return (
        f"bfloat16 is off by {features:.2%} in features and {figures['loss_error']:.2%} in loss; "
        f"gradient cosine {cosine:.4f}"
    )


def compared(found: FirstStep, expected: FirstStep) -> dict[str, float]:
    """Relative errors, and cosines between the gradients."""

    def error(field: str) -> float:
        ours, exact = getattr(found, field), getattr(expected, field)
        return float(np.linalg.norm(ours - exact) / np.linalg.norm(exact))

    products = {}
    for name, exact in expected.gradient.items():
        a, b = (x.astype(np.float64).ravel() for x in (found.gradient[name], exact))
        products[name] = np.array([a @ b, a @ a, b @ b])

    def cosine(part: str) -> float:
        ab, aa, bb = sum(each for name, each in products.items() if part in name)
        return float(ab / np.sqrt(aa * bb))

    return {
        "image_feature_error": error("images"),
        "text_feature_error": error("texts"),
        "loss_error": error("loss"),
        "gradient_norm_error": error("gradient_norm"),
        "image_gradient_cosine": cosine(".image."),
        "text_gradient_cosine": cosine(".text."),
        # The queries' and keys' gradients are too small to move a whole tower's cosine.
        "worst_matrix_cosine": float(np.min([cosine(n) for n in products if n.endswith("kernel")])),
    }


def out_of_bounds(figures: dict[str, float]) -> list[str]:
    """A NaN is out of bounds. So is no error at all, which means that both ran in float32."""
    high = [name for name, most in MOST.items() if not figures[name] <= most]
    low = [name for name, least in LEAST.items() if not figures[name] >= least]
    bounds = MOST | LEAST
    faults = [f"{name} is {figures[name]:.3g}, beyond {bounds[name]}" for name in high + low]
    return faults if figures["image_feature_error"] else ["bfloat16 was not used"]


def _first_step(tuned: Run, task: Task, products: str | None) -> FirstStep:
    with jax.default_matmul_precision(products):
        stage = next_stage(tuned, task)
        [metrics] = stage.train()
    log(f"{tuned.encoder.tunable.tuning.compute}: {metrics}")
    features, moments = stage.sets[0].features, named_arrays(stage.state.optimizer["trunks"])
    gradient = {name: moment for name, moment in moments.items() if name.startswith("mu.")}
    loss, norm = metrics["loss/task"], metrics["gradient/trunks"]
    return FirstStep(
        features.read(Feature.IMAGE), features.read(Feature.TEXT), loss, norm, gradient
    )
