"""Trains one model, one stage after another. A stage is one task, or all of them for `joint`."""

import math
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh
from ml_collections import ConfigDict

from comem_jax.backbones import Backbone, Heads
from comem_jax.data.pairs import Pairs
from comem_jax.methods import METHODS
from comem_jax.methods.base import Statistics
from comem_jax.randomness import Seeds
from comem_jax.training.mesh import replicated, shard
from comem_jax.training.step import Batch, TrainState, cosine_rate, initial_state, make_step
from comem_jax.trees import filled_like, named_arrays
from comem_jax.types import Encoder, Snapshot, Task, UserError


class NonFiniteLoss(UserError):
    """Training diverged."""


class Trainer:
    """The model and the method's state between two stages. It holds no data.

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
        networks = self.method.networks(Seeds(config.seed, 0).rng("networks"))
        self.params = {"student": self.pretrained, **networks}
        self.position = self.steps = 0
        self.step = make_step(config, self.method, mesh)

    @property
    def student(self) -> Heads:
        return self.params["student"]

    def snapshot(self) -> Snapshot:
        facts = {"position": self.position, "steps": self.steps}
        return Snapshot.of(
            params=Snapshot(named_arrays(self.params), facts), method=self.method.snapshot()
        )

    def restore(self, snapshot: Snapshot) -> None:
        arrays, facts = snapshot.part("params")
        self.params = filled_like(self.params, arrays)
        self.position, self.steps = facts["position"], facts["steps"]
        self.method.restore(snapshot.part("method"))


class Stage:
    """A stage in progress. Making one runs the method's start-of-task work, and encodes the data.

    All of that follows from the trainer's state and the data. So a stage is resumed by making it
    again and restoring its `snapshot`, and nothing per example has to be saved.

    Attributes:
        done, total: steps.
    """

    def __init__(self, trainer: Trainer, tasks: Sequence[Task], name: str) -> None:
        self.trainer, self.name = trainer, name
        config = trainer.config
        self.seeds = Seeds(config.seed, trainer.position)
        teacher = trainer.pretrained if config.teacher.kind == "initial" else trainer.student
        self._opening: Statistics = {}
        for task in tasks:
            self._opening |= trainer.method.start_task(task, teacher, self.seeds)
        self.splits = [Pairs.encode(task.train, trainer.encoder) for task in tasks]
        self._epoch_steps = sum(split.batch_count(config.train.batch_size) for split in self.splits)
        self.done, self.total = 0, config.train.epochs * self._epoch_steps
        self._sums: dict[str, tuple[float, int]] = {}
        self.state = self._placed(initial_state(config, trainer.params, teacher))

    def train(self) -> Iterator[Statistics]:
        """Takes the remaining steps, and yields the metrics of each."""
        trainer, batches = self.trainer, self._batches()
        upcoming, clock = next(batches, None), time.perf_counter()
        while upcoming is not None:
            batch, drawn = upcoming
            self.state, on_device = trainer.step(self.state, shard(batch, trainer.mesh))
            upcoming = next(batches, None)  # the host samples while the device works
            metrics = _checked(jax.device_get(on_device), self.name, self.done) | drawn
            self.done += 1
            for key, value in metrics.items():
                total, count = self._sums.get(key, (0.0, 0))
                self._sums[key] = total + value, count + 1

            clock, before = time.perf_counter(), clock
            yield metrics | {
                "learning_rate": float(batch.rate) * trainer.config.train.learning_rate,
                "pairs_per_second": float(batch.pairs.mask.sum()) / (clock - before),
            }

    def finish(self) -> Statistics:
        """Hands the result to the trainer, and returns the stage's statistics."""
        trainer = self.trainer
        # On the host, the weights no longer depend on the mesh, as they would not after a restart.
        trainer.params = jax.tree.map(np.array, self.state.params)
        closing = trainer.method.end_task(trainer.student, self.seeds)
        trainer.position, trainer.steps = trainer.position + 1, trainer.steps + self.total
        means = {key: total / count for key, (total, count) in self._sums.items()}
        return self._opening | means | closing

    def snapshot(self) -> Snapshot:
        return Snapshot(named_arrays(self.state), {"done": self.done, "sums": dict(self._sums)})

    def restore(self, snapshot: Snapshot) -> None:
        self.state = self._placed(filled_like(self.state, snapshot.arrays))
        self.done, self._sums = snapshot.facts["done"], dict(snapshot.facts["sums"])

    def _placed(self, state: TrainState) -> TrainState:
        # Copies, since the step consumes its state.
        return jax.device_put(jax.tree.map(np.array, state), replicated(self.trainer.mesh))

    def _batches(self) -> Iterator[tuple[Batch, Statistics]]:
        trainer, train = self.trainer, self.trainer.config.train
        size = math.ceil(train.batch_size / trainer.mesh.size) * trainer.mesh.size
        first = self.done
        for epoch in range(first // self._epoch_steps, train.epochs):
            rng = self.seeds.rng("order", epoch)
            batches = [(p, rows) for p in self.splits for rows in p.epoch(train.batch_size, rng)]
            weights = {name: np.float32(w) for name, w in trainer.method.weights(epoch).items()}
            for step, index in enumerate(rng.permutation(len(batches)), epoch * len(batches)):
                if step >= first:
                    pairs, rows = batches[index]
                    drawn, statistics = trainer.method.draw(self.seeds, step)
                    rate = cosine_rate(step, self.total)
                    yield Batch(pairs.batch(rows, size), drawn, weights, rate), statistics


def _checked(metrics: Mapping[str, Any], task: str, step: int) -> Statistics:
    """`metrics` as floats, less those that were not measured. A non-finite loss stops the run."""
    broken = [name for name, value in metrics.items() if not np.isfinite(value)]
    terms = [name for name in broken if name.startswith("loss/") and name != "loss/total"]
    if culprits := terms or [name for name in broken if name.startswith(("loss/", "gradient/"))]:
        raise NonFiniteLoss(
            f"Not finite at step {step + 1} of {task!r}: {', '.join(culprits)}. "
            "Lower train.learning_rate, or that term's weight under loss. "
            "To keep the tasks before this one, branch with `comem learn NEW --start-from OLD`."
        )
    return {name: float(value) for name, value in metrics.items() if name not in broken}
