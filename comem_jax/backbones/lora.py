"""LoRA (Hu et al., 2021) on the four attention projections of a stack of blocks."""

from typing import Any

import jax
import numpy as np

from comem_jax.devices.compiling import in_float32

PROJECTIONS = ("q_proj", "k_proj", "v_proj", "out_proj")

Adapters = dict[str, dict[str, Any]]  # by projection: "down" [N, D, R] and "up" [N, R, D]


def new_adapters(trunk: Any, rank: int, rng: np.random.Generator) -> Adapters:
    """Makes adapters for every block of `trunk`. They change nothing until trained."""
    depth, width, _ = trunk.encoder.layers.self_attn.q_proj.kernel.shape
    return {
        name: {
            "down": rng.normal(0, width**-0.5, (depth, width, rank)).astype(np.float32),
            "up": np.zeros((depth, rank, width), np.float32),
        }
        for name in PROJECTIONS
    }


def adapted(trunk: Any, adapters: Adapters) -> Any:
    """Copies `trunk` with `down @ up` added to each kernel: LoRA with alpha equal to the rank.

    Training runs these sums too, so what is exported is exactly what was trained.
    """
    trunk = jax.tree.map(lambda weights: weights, trunk)
    for name, adapter in adapters.items():
        kernel = getattr(trunk.encoder.layers.self_attn, name).kernel
        with in_float32():
            kernel.set_value(kernel.get_value() + adapter["down"] @ adapter["up"])
    return trunk


def parameters_per_rank(width: int, blocks: int) -> int:
    return 2 * len(PROJECTIONS) * width * blocks
