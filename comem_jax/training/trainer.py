"""Trains one model, one stage after another. A stage is one task, or all of them for `joint`."""

import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from ml_collections import ConfigDict

from comem_jax.backbones import Backbone, Heads
from comem_jax.concepts import warn_of_idle_gates
from comem_jax.data.pairs import Pairs
from comem_jax.methods import METHODS
from comem_jax.methods.base import Statistics
from comem_jax.progress import progress_bar
from comem_jax.randomness import Seeds
from comem_jax.training.mesh import replicated, shard
from comem_jax.training.step import Batch, TrainState, cosine_rate, make_optimizer, make_step
from comem_jax.types import Encoder, Task, UserError

Log = Callable[[int, Statistics], None]  # the step within the run, and what it measured


class NonFiniteLoss(UserError):
    """Training diverged."""


class Trainer:
    """Holds the model and the method's state, and no data.

    Attributes:
        params: what trains, by optimizer group.
        position: how many stages are finished.
        steps: how many steps those took.
    """

    def __init__(
        self, config: ConfigDict, backbone: Backbone, encoder: Encoder, mesh: Mesh
    ) -> None:
        self.config, self.encoder, self.mesh = config, encoder, mesh
        self.method = METHODS[config.method](config, backbone.shape, encoder)
        self.pretrained = backbone.model.heads
        networks = jax.jit(self.method.networks)(Seeds(config.seed, 0).key("networks"))
        self.params = {"student": self.pretrained, **networks}
        self.position = self.steps = 0
        self.optimizer = make_optimizer(config)
        self.step = make_step(config, self.method, self.optimizer, mesh)

    @property
    def student(self) -> Heads:
        return self.params["student"]

    def learn(self, tasks: Sequence[Task], log: Log) -> Statistics:
        """Trains one stage, and returns its statistics, with those of the steps averaged."""
        seeds, name = Seeds(self.config.seed, self.position), " + ".join(t.name for t in tasks)
        teacher = self.pretrained if self.config.teacher.kind == "initial" else self.student
        statistics: Statistics = {}
        for task in tasks:
            statistics |= self.method.start_task(task, teacher, seeds)
        splits = [Pairs.encode(task.train, self.encoder) for task in tasks]
        train = self.config.train
        total = train.epochs * sum(split.batch_count(train.batch_size) for split in splits)

        state, history = self._fresh_state(teacher), defaultdict(list)
        with progress_bar(f"learning {name}", total) as bar:
            clock = time.perf_counter()
            for step, (batch, drawn) in enumerate(self._batches(splits, seeds, total)):
                state, on_device = self.step(state, shard(batch, self.mesh))
                metrics = _checked(jax.device_get(on_device), name, step) | drawn
                clock, before = time.perf_counter(), clock
                metrics["pairs_per_second"] = float(batch.pairs.mask.sum()) / (clock - before)
                metrics["learning_rate"] = float(batch.rate) * train.learning_rate
                log(self.steps + step + 1, metrics)
                for key, value in metrics.items():
                    history[key].append(value)
                bar.set_postfix(loss=f"{metrics['loss/total']:.3f}", refresh=False)
                bar.update()

        self.params = state.params
        statistics |= {key: float(np.mean(values)) for key, values in history.items()}
        statistics |= self.method.end_task(self.student, seeds)
        warn_of_idle_gates(statistics, name)
        self.position, self.steps = self.position + 1, self.steps + total
        return statistics

    def _fresh_state(self, teacher: Heads) -> TrainState:
        """Copies, since the step consumes its state. Adam starts over, as the schedule does."""
        state = TrainState(self.params, self.optimizer.init(self.params), teacher)
        return jax.device_put(jax.tree.map(jnp.copy, state), replicated(self.mesh))

    def _batches(
        self, splits: Sequence[Pairs], seeds: Seeds, total: int
    ) -> Iterator[tuple[Batch, Statistics]]:
        train = self.config.train
        size = math.ceil(train.batch_size / self.mesh.size) * self.mesh.size
        for epoch in range(train.epochs):
            rng = seeds.rng("order", epoch)
            batches = [
                (pairs, rows) for pairs in splits for rows in pairs.epoch(train.batch_size, rng)
            ]
            weights = {name: np.float32(w) for name, w in self.method.weights(epoch).items()}
            for step, index in enumerate(rng.permutation(len(batches)), start=epoch * len(batches)):
                pairs, rows = batches[index]
                drawn, statistics = self.method.draw(seeds, step)
                yield (
                    Batch(pairs.batch(rows, size), drawn, weights, cosine_rate(step, total)),
                    statistics,
                )


def _checked(metrics: Mapping[str, Any], task: str, step: int) -> Statistics:
    """`metrics` as floats, less those that were not measured. A non-finite loss stops the run."""
    broken = [name for name, value in metrics.items() if not np.isfinite(value)]
    terms = [name for name in broken if name.startswith("loss/") and name != "loss/total"]
    if culprits := terms or [name for name in broken if name.startswith(("loss/", "gradient/"))]:
        raise NonFiniteLoss(
            f"Not finite at step {step + 1} of {task!r}: {', '.join(culprits)}. "
            "Lower train.learning_rate, or that term's weight under loss."
        )
    return {name: float(value) for name, value in metrics.items() if name not in broken}
