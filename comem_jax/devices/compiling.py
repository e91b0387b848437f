"""`jax.jit` with this package's rules, which leave the rest of a user's program as it is.

Left alone, a float32 product keeps 8 bits of each factor on a TPU, and 11 on a GPU from Ampere on.
Here it keeps all 24, so that losses and scores mean the same on every device.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import cache, wraps
from typing import Any

import jax

_options: dict[str, bool] = {}


def float32_precision() -> str:
    """Names the precision of products. A user's `jax_default_matmul_precision` comes first."""
    return jax.config.values["jax_default_matmul_precision"] or "highest"


def in_float32() -> AbstractContextManager:
    """Gives full precision to the products in a block that is outside any `Jitted` function."""
    return jax.default_matmul_precision(float32_precision())


def require_determinism() -> None:
    """Makes a GPU add up in a fixed order and time no kernels, for the rest of the process."""
    _options["xla_gpu_exclude_nondeterministic_ops"] = True


def compiler_options() -> dict[str, bool]:
    if not jax.distributed.is_initialized():
        return dict(_options)
    # Hosts that share out the tuning of kernels wait for one that finds the code in its cache.
    return _options | {"xla_gpu_shard_autotuning": False}


def run_prepared(prepared: dict, prepare: Callable[..., Any], *arguments: Any) -> Any:
    """Runs the function that `prepare` gives for such shapes, and keeps it in `prepared`."""
    leaves, tree = jax.tree.flatten(arguments)
    if (key := (tree, *(getattr(leaf, "shape", leaf) for leaf in leaves))) not in prepared:
        prepared[key] = prepare(*arguments)
    return prepared[key](*arguments)


class Jitted:
    """A compiled `function`, to be called from the host. `options` are those of `jax.jit`."""

    def __init__(self, function: Callable[..., Any], **options: Any) -> None:
        @wraps(function)
        def precise(*arguments: Any) -> Any:
            with in_float32():
                return function(*arguments)

        self._variant = cache(lambda **xla: jax.jit(precise, compiler_options=xla, **options))

    def __call__(self, *arguments: Any) -> Any:
        return self._variant(**compiler_options())(*arguments)

    def trace(self, *arguments: Any) -> Any:
        return self._variant(**compiler_options()).trace(*arguments)
