"""One stage of training: a task, or all of them for `joint`."""

import logging
import math
import time
from collections.abc import Generator, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from comem_jax.backbones.flops import peak_tflops
from comem_jax.common.randomness import Seeds
from comem_jax.common.snapshots import Snapshot
from comem_jax.common.trees import filled_like, named_arrays, on_host
from comem_jax.data.examples import Task
from comem_jax.devices.mesh import own_rows, placed, shard, shard_own_rows, weight_layouts
from comem_jax.devices.prefetch import ahead
from comem_jax.features import FeatureSet
from comem_jax.methods.base import StageEnd, Statistics
from comem_jax.model import Model, Params, Predictor
from comem_jax.tasks import KINDS
from comem_jax.training import growing, metrics
from comem_jax.training.epochs import epochs_of
from comem_jax.training.optimizers import cosine_rate
from comem_jax.training.step import Batch, Trainer, TrainState

logger = logging.getLogger(__name__)


class Outcome(NamedTuple):
    """What a finished stage hands on."""

    model: Model
    networks: Params  # the method's own
    statistics: Statistics


class Stage:
    """A stage in progress. Making one encodes the data, and lets the method prepare for it.

    All of that follows from the arguments and the method's snapshot. So a stage is resumed by
    making it again and restoring its `snapshot`, and nothing per example has to be saved.

    Args:
        position: how many stages are finished.

    Attributes:
        done, total: how many steps it has taken, and how many it has.
    """

    def __init__(
        self, trainer: Trainer, model: Model, networks: Params, tasks: Sequence[Task], position: int
    ) -> None:
        self.trainer, self._tasks, self.name = trainer, tasks, stage_name(tasks)
        config, method = trainer.config, trainer.method
        self.seeds, self._kinds = Seeds(config.seed, position), [KINDS[task.kind] for task in tasks]
        known = len(model.classes.prompts)
        for kind, task in zip(self._kinds, tasks, strict=True):
            model = kind.prepare(model, task)
        student = Predictor.of(model, trainer.encoder, remember=True)
        teacher = growing.teacher_of(student, method, position)
        self._statistics: Statistics = {}
        for task in tasks:
            self._statistics |= method.start_task(task, student, teacher, self.seeds)
        # With the teacher's features at hand, a step runs its trunks only if they move.
        splits = [
            (kind, kind.encode(t.train, teacher.encoder))
            for kind, t in zip(self._kinds, tasks, strict=True)
        ]

        def first_split(kind: str) -> FeatureSet:
            index = self._kinds.index(KINDS[kind])
            return splits[index][1] if teacher is student else student.encode(tasks[index].train)

        labels = growing.grown_labels(model, method, splits)
        self._start, old = growing.grown(
            student, teacher.model, labels, first_split, method, self.seeds
        )
        prompts = growing.class_prompts(student, teacher, known, config.classes.logit_scale)
        self._prompts = placed(prompts, weight_layouts(prompts, trainer.mesh))
        self.sets = [kind.training_set(split, self._start) for kind, split in splits]
        self._epoch_steps = sum(some.batch_count(config.train.batch_size) for some in self.sets)
        self._epochs = max(epochs_of(task, config.train) for task in tasks)
        if self._epochs != config.train.epochs:
            logger.info("%r has %d epochs, by train.epochs_for.", self.name, self._epochs)
        self.done, self.total = 0, self._epochs * self._epoch_steps
        self._means: metrics.Means = {}
        start = self._start.params
        self.state = self._placed(trainer.initial_state(start | networks, old, method.carry(start)))

    def train(self) -> Generator[Statistics]:
        """Takes the remaining steps, and yields the metrics of each."""
        frozen, clock = self._frozen(), time.perf_counter()
        for batch, kind, pairs, drawn, rate in ahead(self._batches()):
            waited = time.perf_counter() - clock
            self.state, measured = self.trainer.step(self.state, frozen, batch, kind)
            self._means = metrics.accumulated(self._means, measured | drawn)
            logged = metrics.checked(jax.device_get(measured), self.name, self.done) | drawn
            self.done += 1
            clock, before = time.perf_counter(), clock
            yield logged | {"learning_rate": rate} | self._speed(pairs, clock - before, waited)

    def finish(self) -> Outcome:
        """Lets the method close the stage, once the last step is taken."""
        method, self.state = self.trainer.method, self.state._replace(workspace=None)
        # On the host, the weights no longer depend on the mesh, as they would not after a restart.
        params, carried = jax.tree.map(on_host, (self.state.params, self.state.carried))
        end = StageEnd(self._start.params, Model.of(params).params, carried, self._task_gradients)
        model = self._start.with_params(method.consolidate(end))
        student = Predictor.of(model, self.trainer.encoder, remember=True)
        sums = metrics.sums_of(self._means)
        statistics = self._statistics | {name: total / n for name, (total, n) in sums.items()}
        for kind, task in zip(self._kinds, self._tasks, strict=True):
            student = student._replace(model=kind.conclude(student, task))
            statistics |= method.end_task(task, student, self.seeds)
        return Outcome(
            student.model, {g: params[g] for g in params if g not in end.end}, statistics
        )

    def split_for(self, predictor: Predictor, index: int) -> FeatureSet:
        """One task's training split, as the predictor's trunks give it."""
        is_tuned = predictor.model.trunks is not None
        return predictor.encode(self._tasks[index].train) if is_tuned else self.sets[index].features

    def snapshot(self) -> Snapshot:
        facts = {"done": self.done, "sums": metrics.sums_of(self._means)}
        return Snapshot(named_arrays(_as_stored(self.state)), facts)

    def restore(self, snapshot: Snapshot) -> None:
        # A checkpoint may lack the average of the trunks, which then starts from here.
        arrays = named_arrays({"teacher_trunks": self.state.teacher.trunks}) | snapshot.arrays
        stored = filled_like(_as_stored(self.state), arrays)
        heads, task_heads = stored["teacher"]["heads"], stored["teacher"]["fusions"]
        teacher = Model(heads, stored["teacher_trunks"], task_heads)
        state = TrainState(stored["params"], stored["optimizer"], teacher, stored["carried"])
        self.state, self.done = self._placed(state), snapshot.facts["done"]
        self._means = metrics.means_of(snapshot.facts["sums"])

    def _frozen(self) -> Any:
        tunable = self.trainer.encoder.tunable
        frozen = tunable.frozen_in_step if tunable else None
        return placed(frozen, weight_layouts(frozen, self.trainer.mesh))

    def _placed(self, state: TrainState) -> TrainState:
        # It is copied, since the step consumes its state.
        return placed(jax.tree.map(np.array, state), weight_layouts(state, self.trainer.mesh))

    def _task_gradients(self) -> Iterator[Params]:
        weights, frozen = Model.of(self.state.params).params, self._frozen()
        for task, pairs in self._epoch("importance"):
            batch, kind = self._batch(task, pairs), self._kinds[task].name
            yield jax.tree.map(on_host, self.trainer.task_gradient(weights, frozen, batch, kind))

    def _speed(self, pairs: int, seconds: float, waited: float) -> Statistics:
        """A step's speed. The device `waited` from the last step's result to this one's start."""
        tunable, mesh = self.trainer.encoder.tunable, self.trainer.mesh
        speed = {"pairs_per_second": pairs / seconds, "speed/host_wait": waited / seconds}
        if tunable:
            speed["speed/tflops"] = tunable.step_flops * pairs / seconds / mesh.size / 1e12
            if peak := peak_tflops(mesh.devices.flat[0].device_kind):
                speed["speed/utilisation"] = speed["speed/tflops"] / peak
        return speed

    def _batches(self) -> Iterator[tuple[Batch, str, int, Statistics, float]]:
        """Yields each step's batch, its kind and size, the draw's statistics, and the rate."""
        trainer, first = self.trainer, self.done
        for epoch in range(first // self._epoch_steps, self._epochs):
            weights = {name: np.float32(w) for name, w in trainer.method.weights(epoch).items()}
            batches = self._epoch("order", epoch)
            for step, (task, pairs) in enumerate(batches, epoch * len(batches)):
                if step >= first:
                    drawn, statistics = trainer.method.draw(self.seeds, step)
                    rate, is_last = cosine_rate(step, self.total), (step + 1) % len(batches) == 0
                    rest = {"drawn": drawn, "weights": weights, "rate": rate, "ends_epoch": is_last}
                    batch = self._batch(task, pairs)._replace(**shard(rest, trainer.mesh))
                    logged_rate = float(rate) * trainer.config.train.learning_rate
                    yield batch, self._kinds[task].name, len(pairs), statistics, logged_rate

    def _epoch(self, purpose: str, epoch: int = 0) -> list[tuple[int, np.ndarray]]:
        """The task and the pairs of each batch of an epoch."""
        rng, size = self.seeds.rng(purpose, epoch), self.trainer.config.train.batch_size
        batches = [
            (task, pairs) for task, s in enumerate(self.sets) for pairs in s.epoch(size, rng)
        ]
        return [batches[index] for index in rng.permutation(len(batches))]

    def _batch(self, task: int, pairs: np.ndarray) -> Batch:
        """A batch of the real pairs alone, on the mesh."""
        mesh, tunable = self.trainer.mesh, self.trainer.encoder.tunable
        size = math.ceil(self.trainer.config.train.batch_size / mesh.size) * mesh.size
        batch = shard(self.sets[task].batch(pairs, size), mesh)
        if tunable:  # each host reads and decodes only the images that its own devices take
            own = self.sets[task].features.members(np.resize(pairs, size)[own_rows(size, mesh)])
            batch = batch._replace(inputs=shard_own_rows(tunable.inputs(*own), mesh))
        return Batch(batch, None, {}, np.float32(0), prompts=self._prompts)


def stage_name(tasks: Sequence[Task]) -> str:
    return tasks[0].name if len(tasks) == 1 else "all"


def _as_stored(state: TrainState) -> dict[str, Any]:
    """The state under the names that checkpoints have for its parts."""
    teacher = {"heads": state.teacher.heads, "fusions": state.teacher.task_heads}
    own = {"params": state.params, "optimizer": state.optimizer, "carried": state.carried}
    return own | {"teacher": teacher, "teacher_trunks": state.teacher.trunks}
