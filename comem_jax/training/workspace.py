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

LARGE = 2**20  # values


def pays_off(mesh: Mesh) -> bool:
    """An accelerator has a pool of memory already, and several CPU devices serve only in tests."""
    return [device.platform for device in mesh.devices.flat] == ["cpu"]


def recycling(step: Callable[..., tuple[Any, Any, Any]]) -> Callable[..., tuple[Any, Any]]:
    """Jits `step`, which gives a state, metrics and temporaries, into one that gives the first two.

    The temporaries travel as the state's `workspace`, so they go when it does. No value in them is
    ever read.
    """

    @partial(jax.jit, static_argnums=3)
    def keeping(*arguments: Any) -> tuple[Any, Any]:
        state, metrics, temporaries = step(*arguments)
        given = set(map(id, jax.tree.leaves(arguments)))
        large = {id(x): x for x in jax.tree.leaves(temporaries) if np.size(x) >= LARGE}
        return state._replace(workspace=[large[key] for key in large if key not in given]), metrics

    @partial(jax.jit, static_argnums=3, donate_argnums=0, keep_unused=True)
    def recycling_step(state: Any, frozen: Any, batch: Any, kind: str) -> tuple[Any, Any]:
        return keeping(state._replace(workspace=None), frozen, batch, kind)

    def run(state: Any, frozen: Any, batch: Any, kind: str) -> tuple[Any, Any]:
        if state.workspace is None:
            layout = jax.tree.leaves(state)[0].sharding  # any other would mean compiling twice
            shapes = keeping.eval_shape(state, frozen, batch, kind)[0].workspace
            empty = [jnp.zeros(x.shape, x.dtype, device=layout) for x in shapes]
            state = state._replace(workspace=empty)
        return recycling_step(state, frozen, batch, kind)

    return run
