"""One stage of training: a task, or all of them for `joint`."""

import logging
import math
import time
from collections.abc import Generator, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from comem_jax.backbones.flops import peak_tflops
from comem_jax.backbones.tuning import TrunkInputs
from comem_jax.common.errors import UserError
from comem_jax.common.randomness import Seeds
from comem_jax.common.snapshots import Snapshot
from comem_jax.common.trees import filled_like, named_arrays, on_host
from comem_jax.data.examples import Task
from comem_jax.devices.mesh import own_rows, placed, shard, shard_own_rows, weight_layouts
from comem_jax.devices.prefetch import ahead
from comem_jax.features.sets import Pairs
from comem_jax.methods.base import Params, Statistics, Trained, served
from comem_jax.tasks import KINDS, Model, Predictor
from comem_jax.training.epochs import epochs_of
from comem_jax.training.step import (
    Batch,
    TrainState,
    cosine_rate,
    initial_state,
)
from comem_jax.training.trainer import Trainer

logger = logging.getLogger(__name__)


class NonFiniteLoss(UserError):
    """Training diverged."""


class Stage:
    """A stage in progress. Making one runs the method's start-of-task work, and encodes the data.

    All of that follows from the trainer's state and the data. So a stage is resumed by making it
    again and restoring its `snapshot`, and nothing per example has to be saved.

    Attributes:
        splits: each task's training data, as the teacher's trunks give it when the stage begins.
            So a step has to run those trunks only if they move, under `teacher.kind=ema`.
        done, total: steps.
    """

    def __init__(self, trainer: Trainer, tasks: Sequence[Task], name: str) -> None:
        self.trainer, self.name = trainer, name
        config = trainer.config
        self.seeds = Seeds(config.seed, trainer.position)
        teacher = trainer.teacher
        self._opening: Statistics = {}
        with trainer.encoding_once(teacher):
            for task in tasks:
                self._opening |= trainer.method.start_task(task, teacher, self.seeds)
            self.splits = [
                Pairs.encode(task.train, teacher.trunks or trainer.encoder) for task in tasks
            ]
        if trainer.tuned:  # only then does a step go back to the examples
            self._examples = [list(task.train) for task in tasks]
            self._texts = [list(dict.fromkeys(split.captions)) for split in self.splits]
        self._kinds = [KINDS[task.kind] for task in tasks]
        self._labels = self._grown_labels()
        self._supervised = [
            kind.supervised(split, self._labels.get(kind.name, ()))
            for kind, split in zip(self._kinds, self.splits, strict=True)
        ]
        self._epoch_steps = sum(s.batch_count(config.train.batch_size) for s in self._supervised)
        self._epochs = max(epochs_of(task, config.train) for task in tasks)
        if self._epochs != config.train.epochs:
            logger.info("%r has %d epochs, by train.epochs_for.", name, self._epochs)
        self.done, self.total = 0, self._epochs * self._epoch_steps
        self._sums: dict[str, tuple[float, int]] = {}
        self.state = self._placed(self._initial_state(teacher))

    def train(self) -> Generator[Statistics]:
        """Takes the remaining steps, and yields the metrics of each."""
        trainer = self.trainer
        frozen, clock = self._frozen(), time.perf_counter()
        for batch, kind, pairs, logged in ahead(self._batches()):
            waited = time.perf_counter() - clock
            self.state, on_device = trainer.step(self.state, frozen, batch, kind)
            metrics = _checked(jax.device_get(on_device), self.name, self.done) | logged
            self.done += 1
            for key in [key for key in metrics if key != "learning_rate"]:
                total, count = self._sums.get(key, (0.0, 0))
                self._sums[key] = total + metrics[key], count + 1

            clock, before = time.perf_counter(), clock
            yield metrics | self._speed(pairs, clock - before, waited)

    def finish(self) -> Statistics:
        """Hands the result to the trainer, and returns the stage's statistics."""
        trainer = self.trainer
        # On the host, the weights no longer depend on the mesh, as they would not after a restart.
        self.state = self.state._replace(workspace=None)
        params, carried = jax.tree.map(on_host, (self.state.params, self.state.carried))
        trained = Trained(self._start, served(params), carried, self._task_gradients)
        trainer.take(params | trainer.method.consolidate(trained))
        trainer.labels = self._labels
        with trainer.encoding_once(trainer.predictor):
            closing = trainer.method.end_task(trainer.predictor, self.seeds)
        trainer.position, trainer.steps = trainer.position + 1, trainer.steps + self.total
        means = {key: total / count for key, (total, count) in self._sums.items()}
        return self._opening | means | closing

    def current_split(self, index: int) -> Pairs:
        """One of `splits`, as the trainer's trunks give it now."""
        tuned = self.trainer.tuned
        return Pairs.encode(self._examples[index], tuned) if tuned else self.splits[index]

    def snapshot(self) -> Snapshot:
        arrays = named_arrays(self.state._replace(workspace=None))
        return Snapshot(arrays, {"done": self.done, "sums": dict(self._sums)})

    def restore(self, snapshot: Snapshot) -> None:
        arrays = snapshot.arrays
        if not any(name.startswith("teacher_trunks.") for name in arrays):
            # A checkpoint may lack the average of the trunks, which then starts from here.
            arrays = arrays | named_arrays({"teacher_trunks": self.state.teacher_trunks})
        self.state = self._placed(filled_like(self.state, arrays))
        self.done, self._sums = snapshot.facts["done"], dict(snapshot.facts["sums"])

    def _grown_labels(self) -> dict[str, tuple[str, ...]]:
        labels, limit = dict(self.trainer.labels), self.trainer.config.fusion.new_answers
        for kind, split in zip(self._kinds, self.splits, strict=True):
            if grown := kind.labels(labels.get(kind.name, ()), split.captions, limit):
                labels[kind.name] = grown
        return labels

    def _initial_state(self, teacher: Predictor) -> TrainState:
        """The student gets outputs for the new labels, and the teacher only room for them."""
        trainer, old, new = self.trainer, {}, {}
        known = trainer.predictor.model.fusions
        for kind, labels in self._labels.items():
            head = known.get(kind) or trainer.new_fusion(kind, self._first_split(kind, teacher))
            old[kind] = head.with_room_for(len(labels))
            new[kind] = head.with_labels(len(labels), self.seeds.rng(f"{kind} outputs"))
        params = trainer.params | Model(trainer.student, new).groups
        self._start = served(params)
        carried = trainer.method.carry(self._start)
        return initial_state(trainer.config, params, Model(teacher.model.heads, old), carried)

    def _first_split(self, kind: str, teacher: Predictor) -> Pairs:
        """Of that kind, as the student's trunks give it."""
        index = self._kinds.index(KINDS[kind])
        is_shared = teacher.trunks is self.trainer.tuned
        return self.splits[index] if is_shared else self.current_split(index)

    def _frozen(self) -> Any:
        frozen = self.trainer.tuned.frozen if self.trainer.tuned else None
        return placed(frozen, weight_layouts(frozen, self.trainer.mesh))

    def _task_gradients(self) -> Iterator[Params]:
        weights, frozen = served(self.state.params), self._frozen()
        for task, rows in self._epoch("importance"):
            batch, kind = self._batch(task, rows), self._kinds[task].name
            yield jax.tree.map(on_host, self.trainer.task_gradient(weights, frozen, batch, kind))

    def _placed(self, state: TrainState) -> TrainState:
        # Copies, since the step consumes its state.
        return placed(jax.tree.map(np.array, state), weight_layouts(state, self.trainer.mesh))

    def _speed(self, pairs: int, seconds: float, waited: float) -> Statistics:
        """`waited` is from the last step's result to this step's start, when the device is idle."""
        trainer, mesh = self.trainer, self.trainer.mesh
        speed = {"pairs_per_second": pairs / seconds, "speed/host_wait": waited / seconds}
        if trainer.tuned:
            speed["speed/tflops"] = trainer.tuned.step_flops * pairs / seconds / mesh.size / 1e12
            if peak := peak_tflops(mesh.devices.flat[0].device_kind):
                speed["speed/utilisation"] = speed["speed/tflops"] / peak
        return speed

    def _batches(self) -> Iterator[tuple[Batch, str, int, Statistics]]:
        """Each step's batch on the mesh, its kind, its number of pairs, and what to log of it."""
        trainer, train = self.trainer, self.trainer.config.train
        first = self.done
        for epoch in range(first // self._epoch_steps, self._epochs):
            weights = {name: np.float32(w) for name, w in trainer.method.weights(epoch).items()}
            batches = self._epoch("order", epoch)
            for step, (task, rows) in enumerate(batches, epoch * len(batches)):
                if step >= first:
                    drawn, statistics = trainer.method.draw(self.seeds, step)
                    rate, is_last = cosine_rate(step, self.total), (step + 1) % len(batches) == 0
                    rest = {"drawn": drawn, "weights": weights, "rate": rate, "ends_epoch": is_last}
                    batch = self._batch(task, rows)._replace(**shard(rest, trainer.mesh))
                    logged = statistics | {"learning_rate": float(rate) * train.learning_rate}
                    yield batch, self._kinds[task].name, len(rows), logged

    def _epoch(self, purpose: str, epoch: int = 0) -> list[tuple[int, np.ndarray]]:
        """Each batch's task and rows."""
        rng, size = self.seeds.rng(purpose, epoch), self.trainer.config.train.batch_size
        batches = [
            (task, rows)
            for task, pairs in enumerate(self._supervised)
            for rows in pairs.epoch(size, rng)
        ]
        return [batches[index] for index in rng.permutation(len(batches))]

    def _batch(self, task: int, rows: np.ndarray) -> Batch:
        """The real pairs alone, on the mesh."""
        mesh = self.trainer.mesh
        size = math.ceil(self.trainer.config.train.batch_size / mesh.size) * mesh.size
        pairs = shard(self._supervised[task].batch(rows, size), mesh)
        return Batch(pairs, None, {}, np.float32(0), self._inputs(task, rows, size))

    def _inputs(self, task: int, rows: np.ndarray, size: int) -> TrunkInputs | None:
        """Each host reads and decodes only the images that its own devices take."""
        tuned, mesh = self.trainer.tuned, self.trainer.mesh
        if not tuned:
            return None
        images, texts = np.array(self._supervised[task].members(rows, size))[
            :, own_rows(size, mesh)
        ]
        sources = [self._examples[task][index].image for index in images]
        inputs = tuned.inputs(sources, [self._texts[task][index] for index in texts])
        return shard_own_rows(inputs, mesh)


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
