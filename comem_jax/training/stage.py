"""One stage of training: a task, or all of them for `joint`."""

import logging
import math
import time
from collections import deque
from collections.abc import Callable, Container, Generator, Iterator, Sequence
from contextlib import closing
from functools import partial
from typing import Any, NamedTuple, Protocol

import jax
import numpy as np

from comem_jax.backbones.flops import peak_tflops
from comem_jax.common.randomness import Seeds
from comem_jax.common.snapshots import Snapshot
from comem_jax.common.trees import filled_like, named_arrays, on_host
from comem_jax.data.examples import Task
from comem_jax.devices.mesh import placed, shard, weight_layouts
from comem_jax.devices.prefetch import ahead
from comem_jax.features import FeatureSet
from comem_jax.methods.base import StageEnd, Statistics
from comem_jax.model import Model, Params, Predictor
from comem_jax.tasks import KINDS
from comem_jax.training import growing, metrics
from comem_jax.training.epochs import epochs_of
from comem_jax.training.feeding import Feeder
from comem_jax.training.optimizers import cosine_rate
from comem_jax.training.step import Batch, Trainer, TrainState

logger = logging.getLogger(__name__)

_LEAD = 2


class Chooser(Protocol):
    """Decides how much of what a stage has learned is kept."""

    def choose_share(self, keeping: Callable[[float], Model]) -> float: ...

    def accepts(self, model: Model) -> bool: ...


class Outcome(NamedTuple):
    """What a finished stage hands on."""

    model: Model
    networks: Params  # the method's own
    statistics: Statistics


class _Fed(NamedTuple):
    """A step's batch, with what the host knows of it."""

    batch: Batch
    kind: str
    pairs: int
    drawn: Statistics
    rate: float


class _Queued(NamedTuple):
    """A step that the device has been given."""

    metrics: dict[str, Any]  # on the device
    known: Statistics  # without waiting for the device
    pairs: int
    waited: float  # the most seconds for which the device can have had no work before it


class Stage:
    """A stage in progress. Making one encodes the data, and lets the method prepare for it.

    All of that follows from the arguments and the method's snapshot. So a stage is resumed by
    making it again and restoring its `snapshot`, and nothing per example has to be saved.

    Args:
        position: how many stages are finished.

    Attributes:
        done, total: how many steps it has reported, and how many it has.
        lead: how many more the device may have been given, so that it never waits for the host.
    """

    def __init__(
        self, trainer: Trainer, model: Model, networks: Params, tasks: Sequence[Task], position: int
    ) -> None:
        self.trainer, self._tasks, self.name = trainer, tasks, stage_name(tasks)
        config, method = trainer.config, trainer.method
        self.seeds, self._kinds = Seeds(config.seed, position), [KINDS[task.kind] for task in tasks]
        known, self._before = len(model.classes.prompts), model
        for kind, task in zip(self._kinds, tasks, strict=True):
            model = kind.prepare(model, task)
        student = Predictor.of(model, trainer.encoder, remember=True)
        teacher = growing.teacher_of(student, method, position)
        self._statistics: Statistics = {}
        for task in tasks:
            self._statistics |= method.start_task(task, student, teacher, self.seeds)
        # With the teacher's features at hand, a step runs its trunks only if they move.
        with teacher.encoder.keeping_shares():
            splits = [
                (kind, kind.encode(t.train, teacher.encoder))
                for kind, t in zip(self._kinds, tasks, strict=True)
            ]

        def first_split(kind: str) -> FeatureSet:
            index = self._kinds.index(KINDS[kind])
            with student.encoder.keeping_shares():
                if teacher is student:
                    return splits[index][1]
                return KINDS[kind].encode(tasks[index].train, student.encoder)

        labels = growing.grown_labels(model, method, splits)
        self._start, old = growing.grown(
            student, teacher.model, labels, first_split, method, self.seeds
        )
        prompts = growing.class_prompts(student, teacher, known, config.classes.logit_scale)
        self._prompts = placed(prompts, weight_layouts(prompts, trainer.mesh))
        starting = student._replace(model=self._start)
        self.sets = [kind.training_set(split, starting) for kind, split in splits]
        tunable = trainer.encoder.tunable
        self._feeder = Feeder(
            self.sets, [k.batch_size(config) for k in self._kinds], trainer.mesh, tunable
        )
        self._epochs = max(epochs_of(task, config.train) for task in tasks)
        fewest = sum(kind.fewest_steps(config) for kind in self._kinds)
        if (enough := math.ceil(fewest / self._feeder.epoch_steps)) > self._epochs:
            logger.info("%r has %d epochs, by fusion.fewest_steps.", self.name, enough)
            self._epochs = enough
        elif self._epochs != config.train.epochs:
            logger.info("%r has %d epochs, by train.epochs_for.", self.name, self._epochs)
        self._epochs = method.epochs(self._epochs)
        self.done, self.total = 0, self._epochs * self._feeder.epoch_steps
        # On a CPU such a step takes every core, and so long that more would delay a stop.
        self.lead = 0 if tunable and jax.default_backend() == "cpu" else _LEAD
        self._queued, self._is_settling = deque[_Queued](), False
        self._means: metrics.Means = {}
        start = self._start.params
        networks = method.networks(Seeds(config.seed, 0).rng("networks")) | networks  # any new too
        self.state = self._placed(trainer.initial_state(start | networks, old, method.carry(start)))

    @property
    def is_settled(self) -> bool:
        """Whether every step that is in `state` has been reported."""
        return not self._queued

    @property
    def model(self) -> Model:
        """The student as it stands."""
        return self._start.with_params(jax.tree.map(on_host, Model.of(self.state.params).params))

    def epoch_ends(self, most: int) -> list[int]:
        """The last steps of at most so many evenly spaced epochs, the last among them."""
        epochs = range(self._epochs, 0, -math.ceil(self._epochs / most))
        return [epoch * self._feeder.epoch_steps for epoch in epochs]

    def settle(self) -> None:
        """Has `train` give the device no more steps until it `is_settled`."""
        self._is_settling = True

    def train(self, pauses: Container[int] = ()) -> Generator[Statistics]:
        """Takes the remaining steps, and yields the metrics of each, up to `lead` steps late.

        Args:
            pauses: it `is_settled` after these steps, and at the end.
        """
        frozen, queued = self._frozen(), self._queued
        reported = seen_busy = time.perf_counter()
        try:
            with closing(self._batches()) as fed, closing(ahead(fed)) as batches:
                for batch, kind, pairs, drawn, rate in batches:
                    is_idle = not queued or queued[-1].metrics["loss/total"].is_ready()
                    waited = is_idle * (time.perf_counter() - seen_busy)
                    self.state, measured = self.trainer.step(self.state, frozen, batch, kind)
                    self._means = metrics.accumulated(self._means, measured | drawn)
                    queued.append(_Queued(measured, drawn | {"learning_rate": rate}, pairs, waited))
                    seen_busy, given = time.perf_counter(), self.done + len(queued)
                    self._is_settling = given == self.total or given in pauses
                    while len(queued) > (0 if self._is_settling else self.lead):
                        step = queued.popleft()
                        logged = metrics.checked(jax.device_get(step.metrics), self.name, self.done)
                        self.done, seen_busy = self.done + 1, time.perf_counter()
                        seconds, reported = seen_busy - reported, seen_busy
                        yield logged | step.known | self._speed(step.pairs, seconds, step.waited)
        finally:
            self.done += len(queued)
            queued.clear()

    def finish(self, chooser: Chooser | None = None) -> Outcome:
        """Lets the method close the stage, once the last step is taken."""
        method, self.state = self.trainer.method, self.state._replace(workspace=None)
        # On the host, the weights no longer depend on the mesh, as they would not after a restart.
        params, carried = jax.tree.map(on_host, (self.state.params, self.state.carried))
        end = StageEnd(self._start.params, Model.of(params).params, carried, self._task_gradients)
        keeping = partial(self._keeping, method.consolidate(end))
        model = keeping(chooser.choose_share(keeping) if chooser else 1)
        student = Predictor.of(model, self.trainer.encoder, remember=True)
        sums = metrics.sums_of(self._means)
        statistics = self._statistics | {name: total / n for name, (total, n) in sums.items()}
        for kind, task in zip(self._kinds, self._tasks, strict=True):
            student = student._replace(model=kind.conclude(student, task))
            student = student._replace(model=method.conclude(task, student, self.seeds))
            statistics |= method.end_task(task, student, self.seeds)
        return Outcome(
            student.model, {g: params[g] for g in params if g not in end.end}, statistics
        )

    def split_for(self, predictor: Predictor, index: int) -> FeatureSet:
        """One task's training split, as the predictor's trunks give it."""
        if predictor.model.trunks is None:
            return self.sets[index].features
        with predictor.encoder.keeping_shares():
            return predictor.encode(self._tasks[index].train)

    def snapshot(self) -> Snapshot:
        facts = {"done": self.done + len(self._queued), "sums": metrics.sums_of(self._means)}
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

    def _keeping(self, trained: Params, share: float) -> Model:
        """The model with that share of the change to `trained`. With none, it has no new head."""
        if not share:
            return self._start._replace(
                task_heads=self._before.task_heads, labels=self._before.labels
            )
        if share < 1:
            trained = jax.tree.map(
                lambda a, b: np.asarray(a + share * (b - a)), self._start.params, trained
            )
        kept = self.trainer.method.with_frozen_tower(self._start.params, trained)
        return self._start.with_params(kept)

    def _frozen(self) -> Any:
        tunable = self.trainer.encoder.tunable
        frozen = tunable.frozen_in_step if tunable else None
        return placed(frozen, weight_layouts(frozen, self.trainer.mesh))

    def _placed(self, state: TrainState) -> TrainState:
        # It is copied, since the step consumes its state.
        return placed(jax.tree.map(np.array, state), weight_layouts(state, self.trainer.mesh))

    def _task_gradients(self) -> Iterator[Params]:
        weights, frozen = Model.of(self.state.params).params, self._frozen()
        batches = self._feeder.batches(lambda: self._feeder.epoch(self.seeds.rng("importance")))
        for task, _, pairs in batches:
            batch, kind = (
                Batch(pairs, None, {}, np.float32(0), prompts=self._prompts),
                self._kinds[task].name,
            )
            yield jax.tree.map(on_host, self.trainer.task_gradient(weights, frozen, batch, kind))

    def _speed(self, pairs: int, seconds: float, waited: float) -> Statistics:
        """The speed of a step whose result came so many `seconds` after the last one's."""
        tunable, mesh = self.trainer.encoder.tunable, self.trainer.mesh
        speed = {"pairs_per_second": pairs / seconds, "speed/host_wait": min(waited / seconds, 1)}
        if tunable:
            speed["speed/tflops"] = tunable.step_flops * pairs / seconds / mesh.size / 1e12
            if peak := peak_tflops(mesh.devices.flat[0].device_kind):
                speed["speed/utilisation"] = speed["speed/tflops"] / peak
        return speed

    def _batches(self) -> Generator[_Fed]:
        """Yields each step's batch. The method draws on a thread of its own, beside the reading."""
        trainer, method, steps = self.trainer, self.trainer.method, range(self.done, self.total)
        plan = partial(self._feeder.plan, self.seeds, self._epochs, self.done)
        draws = ahead(method.draw(self.seeds, step) for step in steps)
        with closing(draws), closing(self._feeder.batches(plan)) as real:
            for step, (drawn, statistics), (task, count, pairs) in zip(
                steps, draws, real, strict=True
            ):
                epoch, within = divmod(step, self._feeder.epoch_steps)
                weights = {name: np.float32(w) for name, w in method.weights(epoch).items()}
                rate, is_last = (
                    cosine_rate(step, self.total),
                    within + 1 == self._feeder.epoch_steps,
                )
                rest = shard((drawn, weights, rate, is_last), trainer.mesh)
                batch = Batch(pairs, *rest, prompts=self._prompts)  # type: ignore[misc]
                logged_rate = float(rate) * trainer.config.train.learning_rate
                yield _Fed(batch, self._kinds[task].name, count, statistics, logged_rate)


def stage_name(tasks: Sequence[Task]) -> str:
    return tasks[0].name if len(tasks) == 1 else "all"


def _as_stored(state: TrainState) -> dict[str, Any]:
    """The state under the names that checkpoints have for its parts."""
    teacher = {"heads": state.teacher.heads, "fusions": state.teacher.task_heads}
    own = {"params": state.params, "optimizer": state.optimizer, "carried": state.carried}
    return own | {"teacher": teacher, "teacher_trunks": state.teacher.trunks}
