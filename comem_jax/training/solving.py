"""A stage that a method solves for directly, with no gradient step."""

from collections.abc import Container, Generator

from comem_jax.common.randomness import Seeds
from comem_jax.data.examples import Task
from comem_jax.methods.base import Method, Statistics
from comem_jax.model import Model, Params, Predictor
from comem_jax.training.stage import Chooser, Outcome


class SolvedStage:
    """Stands in for a `Stage`. It has no steps, so it is never saved half done."""

    done = total = lead = 0

    def __init__(
        self, method: Method, model: Model, networks: Params, task: Task, position: int
    ) -> None:
        self.name, self._method, self._task, self._networks = task.name, method, task, networks
        self._student = Predictor.of(model, method.pretrained.encoder)
        self._seeds = Seeds(method.config.seed, position)

    def train(self, pauses: Container[int] = ()) -> Generator[Statistics]:
        yield from ()

    def solved(self) -> Model:
        return self._method.solve(self._task, self._student, self._seeds)

    def finish(self, chooser: Chooser | None = None) -> Outcome:
        before, known = self._student.model, self._method.snapshot()
        model = self.solved()
        if chooser and not chooser.accepts(model):
            self._method.restore(known)
            model = before
        return Outcome(model, self._networks, {})
