"""A stage's metrics: their running means on the device, and the check that stops a divergence."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from clu.metrics import Average

from comem_jax.common.errors import UserError
from comem_jax.devices.compiling import Jitted
from comem_jax.methods.base import Statistics

Means = dict[str, Average]


class NonFiniteLoss(UserError):
    """Training diverged."""


def accumulated(means: Means, metrics: Mapping[str, Any]) -> Means:
    """Adds one step's metrics to the means, on the device. A NaN counts as not measured."""
    known = {name: means.get(name) or _mean(0, 0) for name in metrics}
    return means | _merged(known, dict(metrics))


def sums_of(means: Means) -> dict[str, tuple[float, int]]:
    """The total and the count of each mean that has a value, as a checkpoint stores them."""
    fetched = jax.device_get(means).items()
    return {name: (float(mean.total), int(mean.count)) for name, mean in fetched if mean.count}


def means_of(sums: Mapping[str, tuple[float, int]]) -> Means:
    """The inverse of `sums_of`."""
    return {name: _mean(total, count) for name, (total, count) in sums.items()}


def checked(metrics: Mapping[str, Any], stage: str, step: int) -> Statistics:
    """`metrics` as floats, less those that were not measured. A non-finite loss stops the run."""
    broken = [name for name, value in metrics.items() if not np.isfinite(value)]
    terms = [name for name in broken if name.startswith("loss/") and name != "loss/total"]
    if culprits := terms or [name for name in broken if name.startswith(("loss/", "gradient/"))]:
        raise NonFiniteLoss(
            f"Not finite at step {step + 1} of {stage!r}: {', '.join(culprits)}. "
            "Lower train.learning_rate, or that term's weight under loss. "
            "To keep the tasks before this one, branch with `comem learn NEW --start-from OLD`."
        )
    return {name: float(value) for name, value in metrics.items() if name not in broken}


def _mean(total: float, count: int) -> Average:
    return Average(total=np.float32(total), count=np.int32(count))


@Jitted
def _merged(means: Means, metrics: dict[str, jax.Array]) -> Means:
    def of_one(value: jax.Array) -> Average:
        return Average.from_model_output(value[None], mask=jnp.isfinite(value)[None])

    return {name: means[name].merge(of_one(jnp.float32(x))) for name, x in metrics.items()}
