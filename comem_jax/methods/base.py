"""What the loop asks of a method. The defaults add nothing, which is plain fine-tuning."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from ml_collections import ConfigDict

from comem_jax.backbones import ModelShape
from comem_jax.common.randomness import Seeds
from comem_jax.common.records import KIND_NAMES, Array, Encoder, LabelledBatch, PairBatch
from comem_jax.common.snapshots import Snapshot
from comem_jax.data.examples import Task
from comem_jax.model.hubs import RememberedPairs
from comem_jax.tasks import Model, Predictor

Params = dict[str, Any]  # modules by optimizer group
RealBatch = PairBatch | LabelledBatch
Scalars = dict[str, jax.Array]
Statistics = dict[str, float]
Trunks = Callable[[Any], tuple[jax.Array, jax.Array]]  # from `Encoder.inputs` to both features


def served(params: Params) -> Params:
    """The groups that make up the model, as against a method's own networks."""
    return {group: params[group] for group in ("student", "trunks", "fusion") if group in params}


def through(trunks: Trunks | None, pairs: Any, inputs: Any) -> Any:
    """`pairs` with their features from `trunks`. Without those, they are right as they are."""
    if trunks is None:
        return pairs
    images, texts = trunks(inputs)
    return pairs._replace(images=images, texts=texts)


class Step(NamedTuple):
    """What a method sees of one step, on the device."""

    params: Params
    teacher: Model
    kind: str
    pairs: RealBatch
    before: RealBatch  # the same pairs, as the teacher's trunks give them
    drawn: Any = None  # from `Method.draw`
    carried: Any = None  # from `Method.carry`, and then from `Method.advance`
    ends_epoch: Array | bool = False
    trunks_of: Callable[[Params], Trunks | None] = lambda _: None  # None where they do not train

    @property
    def trunks(self) -> Trunks | None:
        """The student's, where they train."""
        return self.trunks_of(self.params)

    @property
    def student(self) -> Model:
        return Model.of(self.params)


class Trained(NamedTuple):
    """A task's training, once its last step is taken.

    Attributes:
        start, end: the `served` weights.
        gradients: yields the task loss's gradient at `end`, for each batch of one epoch.
    """

    start: Params
    end: Params
    carried: Any
    gradients: Callable[[], Iterator[Params]]


class Stored(NamedTuple):
    """Vectors that a method keeps: image features at the cut, and perhaps text features beside."""

    task: int | None  # the position of the task that they are from, if that is known
    name: str
    vectors: np.ndarray


class Method:
    """A continual learning method. The loop owns the data, the optimizer and the task loss.

    `terms` and `advance` are pure, and run inside the jitted step. The rest runs on the host, in
    the order in which it is listed.

    Args:
        pretrained: the model before any task, with its own trunks.
    """

    all_at_once = False  # whether to train on the whole stream together
    stores_data = False  # whether its `snapshot` has anything of the examples
    keeps_pairs = False  # whether it offers `remembered_pairs`
    kinds: tuple[str, ...] = KIND_NAMES  # of task, that it can learn

    def __init__(
        self, config: ConfigDict, shape: ModelShape, encoder: Encoder, pretrained: Predictor
    ) -> None:
        self.config, self.shape, self.encoder, self.pretrained = config, shape, encoder, pretrained

    def check(self) -> None:
        """Raises `UserError` if something that the method will need is missing or wrong."""

    def networks(self, rng: np.random.Generator) -> Params:
        """The method's own trainable modules, by optimizer group. They last across tasks."""
        return {}

    def start_task(self, task: Task, teacher: Predictor, seeds: Seeds) -> Statistics:
        return {}

    def carry(self, start: Params) -> Any:
        """A pytree for the step to keep during this task, given the `served` weights."""
        return None

    def weights(self, epoch: int) -> dict[str, float]:
        """The weight of each of `terms`."""
        return {}

    def draw(self, seeds: Seeds, step: int) -> tuple[Any, Statistics]:
        """What `terms` needs in this step: a pytree whose shapes hold for the whole task."""
        return None, {}

    def terms(self, step: Step) -> tuple[Scalars, Scalars]:
        """The loss terms to add to the task's, unweighted, and statistics to log."""
        return {}, {}

    def advance(self, step: Step) -> Any:
        """What to carry into the next step. `step.params` are updated by now."""
        return step.carried

    def consolidate(self, trained: Trained) -> Params:
        """The `served` weights that the task leaves."""
        return trained.end

    def end_task(self, student: Predictor, seeds: Seeds) -> Statistics:
        """The last chance to use the task's data. `encoder` has the student's trunks by now."""
        return {}

    def snapshot(self) -> Snapshot:
        """All that the method keeps between tasks, apart from its `networks`."""
        return Snapshot({}, {})

    def restore(self, snapshot: Snapshot) -> None:
        """Goes back to a `snapshot`."""

    def memory_summary(self) -> dict[str, int]:
        """What is stored of earlier tasks. `bytes` counts against `memory.budget_mb`."""
        return {"bytes": 0}

    def remembered_pairs(self, tasks: int) -> list[RememberedPairs]:
        """For `hub_discount`: what stands for the retrieval tasks among the `tasks` so far."""
        return []

    def stored_vectors(self) -> list[Stored] | None:
        """For `comem audit`; None if the memory is not of that sort."""
        return None
