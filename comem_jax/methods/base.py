"""What the loop asks of a method. The defaults add nothing, which is plain fine-tuning."""

from typing import Any

import jax
import numpy as np
from ml_collections import ConfigDict

from comem_jax.backbones import Heads, ModelShape
from comem_jax.randomness import Seeds
from comem_jax.tasks import Model
from comem_jax.types import Encoder, LabelledBatch, PairBatch, Snapshot, Task

Params = dict[str, Any]  # modules by optimizer group; `Model.of` picks out those that are served
RealBatch = PairBatch | LabelledBatch
Scalars = dict[str, jax.Array]
Statistics = dict[str, float]


class Method:
    """A continual learning method. The loop owns the data, the optimizer and the task loss.

    `terms` runs on the device, inside the jitted step. Everything else runs on the host.
    """

    all_at_once = False  # whether to train on the whole stream together

    def __init__(self, config: ConfigDict, shape: ModelShape, encoder: Encoder) -> None:
        self.config, self.shape, self.encoder = config, shape, encoder

    def check(self) -> None:
        """Raises `UserError` if something that the method will need is missing or wrong."""

    def networks(self, rng: np.random.Generator) -> Params:
        """The method's own trainable modules, by optimizer group. They last across tasks."""
        return {}

    def start_task(self, task: Task, teacher: Heads, seeds: Seeds) -> Statistics:
        return {}

    def draw(self, seeds: Seeds, step: int) -> tuple[Any, Statistics]:
        """What `terms` needs in this step: a pytree whose shapes never change."""
        return None, {}

    def weights(self, epoch: int) -> dict[str, float]:
        """The weight of each of `terms`."""
        return {}

    def terms(
        self, params: Params, teacher: Model, pairs: RealBatch, drawn: Any
    ) -> tuple[Scalars, Scalars]:
        """The loss terms to add to the task's, unweighted, and statistics to log. Pure."""
        return {}, {}

    def trunk_terms(self, before: RealBatch, now: RealBatch) -> Scalars:
        """More terms, where the trunks train. `before` has the features as the task began. Pure."""
        return {}

    def end_task(self, student: Heads, seeds: Seeds) -> Statistics:
        """The last chance to use the task's data. No example may be kept past it.

        Where the trunks train, `encoder` has the student's by now.
        """
        return {}

    def snapshot(self) -> Snapshot:
        """All that the method keeps between tasks, apart from its `networks`."""
        return Snapshot({}, {})

    def restore(self, snapshot: Snapshot) -> None:
        """Goes back to a `snapshot`."""

    def memory_summary(self) -> dict[str, int]:
        """What is stored of earlier tasks. `bytes` counts against `memory.budget_mb`."""
        return {"bytes": 0}
