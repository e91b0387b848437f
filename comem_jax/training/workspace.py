"""Keeps a step's large temporary arrays from one call to the next, on a CPU.

There, XLA asks the system for that memory anew in every call, and pays a page fault for each
4 KB: a fifth of the time, when trunks train. An array that is returned and donated back is spared.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from comem_jax.devices.compiling import Jitted, in_float32

LARGE = 2**20  # values


def pays_off(mesh: Mesh) -> bool:
    """Whether `Recycling` helps. An accelerator pools memory, and several CPUs are for tests."""
    return mesh.size == 1 and [device.platform for device in jax.devices()] == ["cpu"]


class Recycling:
    """Compiles `step`, which gives a state, metrics and temporaries, to give the first two.

    The temporaries travel as the state's `workspace`, so they go when it does. No value in them is
    ever read.
    """

    def __init__(self, step: Callable[..., tuple[Any, Any, Any]]) -> None:
        @partial(jax.jit, static_argnums=3)  # so that it is traced once
        def keeping(*arguments: Any) -> tuple[Any, Any]:
            state, metrics, temporaries = step(*arguments)
            given = set(map(id, jax.tree.leaves(arguments)))
            large = {id(x): x for x in jax.tree.leaves(temporaries) if np.size(x) >= LARGE}
            kept = [large[key] for key in large if key not in given]
            return state._replace(workspace=kept), metrics

        def recycling_step(state: Any, *rest: Any) -> tuple[Any, Any]:
            return keeping(state._replace(workspace=None), *rest)

        self._keeping = keeping
        self._step = Jitted(recycling_step, static_argnums=3, donate_argnums=0, keep_unused=True)

    def __call__(self, state: Any, *rest: Any) -> tuple[Any, Any]:
        if state.workspace is None:
            empty = [jnp.zeros_like(x, device=x.sharding) for x in self._shapes(state, *rest)]
            state = state._replace(workspace=empty)
        return self._step(state, *rest)

    def trace(self, state: Any, *rest: Any) -> Any:
        """Traces the step without allocating the workspace, which may not fit."""
        return self._step.trace(state._replace(workspace=self._shapes(state, *rest)), *rest)

    def _shapes(self, state: Any, *rest: Any) -> list[jax.ShapeDtypeStruct]:
        layout = jax.tree.leaves(state)[0].sharding  # any other would mean compiling twice
        with in_float32():
            shapes = self._keeping.eval_shape(state._replace(workspace=None), *rest)[0].workspace
        return [jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=layout) for x in shapes]
