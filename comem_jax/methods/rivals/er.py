"""Experience Replay (Chaudhry et al., 2019). It keeps raw images and texts."""

from typing import Any, NamedTuple

from comem_jax.common.randomness import Seeds
from comem_jax.data.examples import Example, Task
from comem_jax.data.images import read_image_bytes
from comem_jax.features import PairBatch
from comem_jax.methods.base import Scalars, Statistics, Step
from comem_jax.methods.rivals.shared.reservoir import Item, ReservoirRival, packed_texts
from comem_jax.methods.rivals.shared.side_set import SideSet
from comem_jax.model import Predictor
from comem_jax.tasks import KINDS


class Settings(NamedTuple):
    replay: float = 1.0


class ER(ReservoirRival):
    """Adds the task loss of a batch of stored examples, for each kind that it has stored."""

    settings: Any = Settings()
    term_names: tuple[str, ...] = ("replay",)

    def prepare(self, student: Predictor) -> None:
        self._stored = {
            kind: SideSet([item.example for item in self.items if item.kind == kind], kind, student)
            for kind in dict.fromkeys(item.kind for item in self.items)
        }

    def draw(self, seeds: Seeds, step: int) -> tuple[dict[str, PairBatch], Statistics]:
        size, rng = self.config.train.batch_size, seeds.rng("replay", step)
        return {kind: s.batch(s.choose(size, rng), size) for kind, s in self._stored.items()}, {}

    def terms(self, step: Step) -> tuple[Scalars, Scalars]:
        student, scale = step.student, self.config.train.logit_scale
        losses = [
            KINDS[kind].loss(student, step.encode(student, batch), scale)
            for kind, batch in step.drawn.items()
        ]
        return {"replay": sum(losses[1:], losses[0])} if losses else {}, {}

    def end_task(self, task: Task, student: Predictor, seeds: Seeds) -> Statistics:
        self.offer(len(task.train), lambda i: self._item(task.train[i], task.kind, student), seeds)
        del self._stored
        return {}

    def _item(self, example: Example, kind: str, student: Predictor) -> Item:
        return Item(kind, read_image_bytes(example.image), texts=packed_texts(example.pairs))
