"""What a run asks of a method. The defaults add nothing, which is plain fine-tuning."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
from ml_collections import ConfigDict

from comem_jax.common.randomness import Seeds
from comem_jax.common.records import Array, StoredVectors
from comem_jax.common.snapshots import Snapshot
from comem_jax.data.examples import Task
from comem_jax.features import PairBatch
from comem_jax.model import Model, Params, Predictor
from comem_jax.model.classes import ClassPrompts
from comem_jax.model.hubs import RememberedPairs
from comem_jax.tasks import KINDS

Scalars = dict[str, jax.Array]
Statistics = dict[str, float]


class Step(NamedTuple):
    """What a method sees of one step, on the device."""

    params: Params  # the student's weights, and those of the method's own networks
    teacher: Model
    kind: str
    pairs: PairBatch  # as the student's trunks give them
    teacher_pairs: PairBatch  # the same pairs, as the teacher's trunks give them
    drawn: Any = None  # from `Method.draw`
    carried: Any = None  # from `Method.carry`, and then from `Method.advance`
    ends_epoch: Array | bool = False
    # Gives any batch the features of a model's trunks. Frozen trunks leave it as it is.
    encode: Callable[[Model, PairBatch], PairBatch] = lambda model, pairs: pairs
    prompts: ClassPrompts | None = None  # the student's, if its heads are to tell classes apart

    @property
    def student(self) -> Model:
        return Model.of(self.params)._replace(prompts=self.prompts)


class StageEnd(NamedTuple):
    """A stage's training, once its last step is taken.

    Attributes:
        start, end: the model's `params` before the first step and after the last.
        gradients: yields the task loss's gradient at `end`, for each batch of one epoch.
    """

    start: Params
    end: Params
    carried: Any
    gradients: Callable[[], Iterator[Params]]


class Method:
    """A continual learning method. The run owns the data and the optimizer.

    `task_loss`, `terms` and `advance` are pure, and run inside the jitted step. The rest runs on
    the host, in the order in which it is listed.

    Args:
        pretrained: the model before any task.

    Attributes:
        settings: a named tuple of defaults, which users change as `rivals.METHOD.FIELD`. Annotate a
            field with a key of `config.checks.RANGES` to limit it.
    """

    settings: Any = None
    kinds: tuple[str, ...] | None = None  # of task, that it can learn; None for all
    protects_any_head = True  # else it refuses the kinds that stand apart from the embeddings
    all_at_once = False  # whether to train on the whole stream together
    is_careful = False  # whether `train.keep=auto` means "val"
    stores_data = False  # whether its `snapshot` has anything of the examples
    keeps_pairs = False  # whether it offers `remembered_pairs`
    uses_reference = False  # whether it reads `rivals.reference`

    def __init__(self, config: ConfigDict, pretrained: Predictor) -> None:
        self.config, self.pretrained = config, pretrained
        self.shape = pretrained.encoder.backbone.shape
        if self.settings is not None:
            self.settings = self.settings._replace(**config.rivals[config.method])

    @property
    def chooses_on_val(self) -> bool:
        """Whether val decides how much of a task's change is kept."""
        wanted = self.config.train.keep
        return wanted == "val" or (wanted == "auto" and self.is_careful)

    def holds_still(self, name: str) -> bool:
        """Whether the weight of that dotted name, such as `student.text.bias`, is not to train."""
        return False

    def held_still(self, params: Params) -> Params:
        """For each array of `params`, whether `holds_still` or `train.towers` says so."""
        return _by_name(lambda name: self.holds_still(name) or self._is_frozen(name), params)

    def with_frozen_tower(self, start: Params, params: Params) -> Params:
        """`params` with the very bits of `start` in the tower that may not change."""
        frozen = _by_name(self._is_frozen, params)
        return jax.tree.map(lambda is_so, old, new: old if is_so else new, frozen, start, params)

    def _is_frozen(self, name: str) -> bool:
        tower = {"text": "image", "image": "text"}.get(self.config.train.towers)
        return name.startswith((f"student.{tower}.", f"trunks.{tower}."))

    def check(self) -> None:
        """Raises `UserError` if something that the method will need is missing or wrong."""

    def refusal(self, task: Task) -> str:
        """Says why it cannot learn that kind of task, or returns "" if it can."""
        if KINDS[task.kind].stands_apart and self.config.tune != "head":
            return (
                f"{task.name!r} is a {task.kind} task, whose head reads the pretrained trunks. "
                "Learn it in a run with tune=head."
            )
        if KINDS[task.kind].stands_apart and not self.protects_any_head:
            return (
                f"{task.name!r} is a {task.kind} task, and method={self.config.method} cannot "
                "protect its head. docs/rivals.md has the methods that can."
            )
        if not self.kinds or task.kind in self.kinds:
            return ""
        return (
            f"{task.name!r} is a {task.kind} task, and method={self.config.method} learns only "
            f"{' and '.join(self.kinds)}. docs/rivals.md has the others."
        )

    def networks(self, rng: np.random.Generator) -> Params:
        """Its own modules by optimizer group. They train and last, but are not served.

        One that only some tasks need may be left out until `start_task` has seen such a task.
        """
        return {}

    def learning_rates(self) -> dict[str, float]:
        """The peak rate of any group of `networks` that is not to have `train.learning_rate`."""
        return {}

    def solves(self, task: Task) -> bool:
        """Whether it learns that task by `solve` alone, with none of the hooks after that."""
        return False

    def solve(self, task: Task, student: Predictor, seeds: Seeds) -> Model:
        """The model once it has learned the task, with no gradient step."""
        raise NotImplementedError

    def start_task(
        self, task: Task, student: Predictor, teacher: Predictor, seeds: Seeds
    ) -> Statistics:
        """Prepares for a task, before its first step and again whenever it is resumed."""
        return {}

    def grow(self, model: Model, stages: int, rng: np.random.Generator) -> Model:
        """Gives the model any layers that it lacks for its first `stages`, to train and be served.

        The teacher grows too, so new layers must start by changing nothing. A saved model is
        opened by growing the pretrained one, so their shapes may depend on no data.
        """
        return model

    def epochs(self, planned: int) -> int:
        """How many epochs the task is to have, given those that the settings ask for."""
        return planned

    def carry(self, start: Params) -> Any:
        """A pytree for the step to keep during this task, given the model's `params`."""
        return None

    def weights(self, epoch: int) -> dict[str, float]:
        """The weight of each of `terms`."""
        return {}

    def is_off(self, term: str) -> bool:
        """Whether a setting holds that term's weight at 0. The step then leaves out its work."""
        return False

    def draw(self, seeds: Seeds, step: int) -> tuple[Any, Statistics]:
        """Draws what `terms` needs in this step: a pytree whose shapes hold for the whole task."""
        return None, {}

    def task_loss(self, step: Step) -> jax.Array:
        """The loss on the current task's batch. By default it is the kind's own."""
        return KINDS[step.kind].loss(step.student, step.pairs, self.config.train.logit_scale)

    def terms(self, step: Step) -> tuple[Scalars, Scalars]:
        """The loss terms to add to the task's, unweighted, and statistics to log."""
        return {}, {}

    def advance(self, step: Step) -> Any:
        """What to carry into the next step. `step.params` are updated by now."""
        return step.carried

    def consolidate(self, stage: StageEnd) -> Params:
        """The model's `params` as the task is to leave them."""
        return stage.end

    def conclude(self, task: Task, student: Predictor, seeds: Seeds) -> Model:
        """The trained model, with anything that is fitted to it later, such as a classifier."""
        return student.model

    def end_task(self, task: Task, student: Predictor, seeds: Seeds) -> Statistics:
        """Stores what is to be kept of the task. This is the last use of its data."""
        return {}

    def snapshot(self) -> Snapshot:
        """All that the method keeps between tasks, apart from its `networks`."""
        return Snapshot({}, {})

    def restore(self, snapshot: Snapshot) -> None:
        """Goes back to a `snapshot`."""

    def memory_summary(self) -> dict[str, int]:
        """The size of what is stored of earlier tasks. `bytes` counts against the budget."""
        return {"bytes": 0}

    def remembered_pairs(self, tasks: int) -> list[RememberedPairs]:
        """The pairs that stand for the retrieval tasks among the first `tasks`, to find hubs."""
        return []

    def retrieval_anchors(self) -> dict[int, np.ndarray]:
        """By task, pairs [K, Di + Dt] on which to estimate what has been forgotten."""
        return {}

    def stored_vectors(self) -> list[StoredVectors] | None:
        """The vectors for `comem audit` to test; None if what it stores is not of that sort."""
        return None if self.stores_data else []


def _by_name(test: Callable[[str], bool], params: Params) -> Params:
    name_of = partial(jax.tree_util.keystr, simple=True, separator=".")
    return jax.tree.map_with_path(lambda path, _: test(name_of(path)), params)
