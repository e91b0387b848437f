"""Experience Replay (Chaudhry et al., 2019). It keeps raw images and texts."""

from comem_jax.common.randomness import Seeds
from comem_jax.data.examples import Task
from comem_jax.data.images import read_image_bytes
from comem_jax.methods.base import Scalars, Statistics, Step
from comem_jax.methods.rivals.shared.rehearsal import Rehearsal, Rehearsed
from comem_jax.methods.rivals.shared.reservoir import Item, ReservoirRival, packed_texts
from comem_jax.tasks import KINDS, Predictor


class ER(ReservoirRival):
    """Adds the task loss of a batch of stored examples, for each kind that it has stored."""

    term_names: tuple[str, ...] = ("replay",)

    def prepare(self, task: Task, teacher: Predictor) -> None:
        self._task, self._rehearsals = task, {}
        for kind in dict.fromkeys(item.kind for item in self.items):
            examples = [item.example for item in self.items if item.kind == kind]
            self._rehearsals[kind] = Rehearsal(examples, teacher, self.encoder)

    def draw(self, seeds: Seeds, step: int) -> tuple[dict[str, Rehearsed], Statistics]:
        size, rng = self.config.train.batch_size, seeds.rng("replay", step)
        return {kind: r.batch(r.rows(size, rng), size) for kind, r in self._rehearsals.items()}, {}

    def terms(self, step: Step) -> tuple[Scalars, Scalars]:
        losses = [
            KINDS[kind].loss(step.student, batch.now(step.trunks), self.config.train.logit_scale)
            for kind, batch in step.drawn.items()
        ]
        return {"replay": sum(losses[1:], losses[0])} if losses else {}, {}

    def end_task(self, student: Predictor, seeds: Seeds) -> Statistics:
        self.offer(len(self._task.train), lambda index: self._item(index, student), seeds)
        del self._task, self._rehearsals
        return {}

    def _item(self, index: int, student: Predictor) -> Item:
        image, texts = self._task.train[index]
        return Item(self._task.kind, read_image_bytes(image), texts=packed_texts(*texts))
