"""Estimates from the memory alone how far the earlier tasks and the pretrained model have moved."""

import math
from typing import Any

import numpy as np

from comem_jax.model import Model
from comem_jax.model.drift import moved, stand_ins
from comem_jax.runs.run import Run

_FEWEST_ANCHORS = 4


def estimates(run: Run, before: Model) -> dict[str, Any]:
    """How far the earlier `tasks` and the `pretrained` model have `moved`; None where unknown.

    Each update is measured on the anchors that there are then, and moves add up as independent ones
    do, so no earlier checkpoint is needed. Anchors lie above the trunks, and cannot see those move.
    """
    width, heads = run.backbone.shape.image.width, run.model.heads
    anchors = {} if run.encoder.tunable else run.method.retrieval_anchors()
    last = run.stages[-2].get("verdict") if len(run.stages) > 1 else None
    unknown = [None] * (len(run.stages) - 2)  # of a run from before there were estimates
    so_far = [*(last["estimates"]["tasks"] if last else unknown), 0.0][: len(run.stages) - 1]

    def total(task: int, earlier: float | None) -> float | None:
        if earlier is None or task not in anchors or len(anchors[task]) < _FEWEST_ANCHORS:
            return None
        return math.hypot(earlier, moved(before.heads, heads, anchors[task], width))

    pretrained = None
    if sum(map(len, anchors.values())) >= _FEWEST_ANCHORS:
        probes = stand_ins(np.concatenate([*anchors.values()]))
        pretrained = moved(run.pretrained.model.heads, heads, probes, width)
    return {"tasks": [total(*each) for each in enumerate(so_far)], "pretrained": pretrained}
