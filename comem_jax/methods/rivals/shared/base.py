"""The base of the rivals, and the blending of weights that several of them use."""

from typing import Any

import jax

from comem_jax.common.errors import UserError
from comem_jax.common.randomness import Seeds
from comem_jax.data.examples import Task
from comem_jax.methods.base import Method, Statistics
from comem_jax.model import Predictor


class Rival(Method):
    """A method each of whose loss terms is weighed by the setting of the same name."""

    term_names: tuple[str, ...] = ()
    acts_on_first_task = protects_any_head = False

    def start_task(
        self, task: Task, student: Predictor, teacher: Predictor, seeds: Seeds
    ) -> Statistics:
        self.is_first = not seeds.position
        self.prepare(student)
        return {}

    @property
    def budget_bytes(self) -> int:
        return int(self.config.memory.budget_mb * 1e6)

    def require_room(self, size: int, what: str) -> None:
        """Refuses to go on if that many bytes, which it cannot do without, exceed the budget."""
        if size > self.budget_bytes:
            raise UserError(
                f"method={self.config.method} needs {size / 1e6:.2g} MB for {what}. Raise "
                "memory.budget_mb."
            )

    def prepare(self, student: Predictor) -> None:
        """Does whatever else has to be done before a task's first step."""

    def weights(self, epoch: int) -> dict[str, float]:
        is_active = self.acts_on_first_task or not self.is_first
        return {name: getattr(self.settings, name) * is_active for name in self.term_names}

    def is_off(self, term: str) -> bool:
        return getattr(self.settings, term, None) == 0


def blend(start: Any, end: Any, share: Any) -> Any:
    """The weights that lie that `share` of the way from `start` to `end`."""
    return jax.tree.map(lambda old, new: old + share * (new - old), start, end)
