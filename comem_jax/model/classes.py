"""The classes that a model has learned, and the form in which a training step sees them."""

import logging
import re
from collections.abc import Callable, Container, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from comem_jax.common.records import RULED_OUT, Array
from comem_jax.common.snapshots import Snapshot
from comem_jax.data.examples import Example
from comem_jax.data.labels import listing
from comem_jax.model.classifiers.base import Classifier
from comem_jax.model.classifiers.class_vectors import ClassVectors
from comem_jax.model.classifiers.kernel_ridge import KernelRidge
from comem_jax.model.classifiers.prototypes import Prototypes

logger = logging.getLogger(__name__)

_CLASSIFIERS: dict[str, type[Classifier]] = {
    "prototypes": Prototypes,
    "kernel_ridge": KernelRidge,
    "class_vectors": ClassVectors,
}
_FEWEST_SLOTS = 128


@jax.tree_util.register_static
@dataclass(frozen=True, eq=False)
class Classes:
    """Every class that a model has learned, by name.

    Attributes:
        prompts: each class's prompt, in the order in which they were learned.
        classifier: what tells them apart; None if the heads have been trained on the prompts.
        scale: what turns those heads' cosines into calibrated logits; 0 until they are trained.
        digests: for each class, a hash of each whole set of images that the classifier has had.
    """

    prompts: Mapping[str, str] = field(default_factory=dict)
    classifier: Classifier | None = None
    scale: float = 0.0
    digests: Mapping[str, tuple[str, ...]] = field(default_factory=dict)

    @property
    def nbytes(self) -> int:
        """What counts against `memory.budget_mb`."""
        return self.classifier.nbytes if self.classifier else 0

    @property
    def are_in_the_heads(self) -> bool:
        """Whether the heads are trained on the prompts, alone or beside the classifier."""
        return not self.classifier or self.classifier.reads_heads

    def added_to(self, memory: dict[str, int]) -> dict[str, int]:
        """A method's `memory_summary`, with the classes and their bytes counted in."""
        own = {"bytes": memory["bytes"] + self.nbytes, "classes": len(self.prompts)}
        return memory | own | {"classifier_bytes": self.nbytes} if self.prompts else memory

    def with_classes_of(self, examples: Iterable[Example]) -> Self:
        """These classes and the examples'. One that comes again takes its newest prompt."""
        prompts = {target.name: text for example in examples for text, target in example.pairs}
        note_kinship(prompts, self.prompts)
        return replace(self, prompts={**self.prompts, **prompts})

    def without(self, is_named: Callable[[str], bool], tasks: Container[int]) -> Self:
        """Less the named classes, and less what the classifier has of those tasks."""
        classifier = self.classifier and self.classifier.without(is_named, tasks)
        kept = set(classifier.names) if classifier else {n for n in self.prompts if not is_named(n)}
        prompts = {name: prompt for name, prompt in self.prompts.items() if name in kept}
        digests = {name: own for name, own in self.digests.items() if name in kept}
        return replace(
            self, prompts=prompts, digests=digests, classifier=classifier if kept else None
        )

    def snapshot(self) -> Snapshot:
        digests = {name: list(own) for name, own in self.digests.items()}
        prompts = list(map(list, self.prompts.items()))
        own = Snapshot({}, {"prompts": prompts, "scale": self.scale, "digests": digests})
        for name, form in _CLASSIFIERS.items():
            if isinstance(self.classifier, form):
                return own.with_part(name, self.classifier.snapshot())
        return own

    @classmethod
    def stored_in(cls, trainer: Snapshot) -> Self:
        """The classes in a checkpoint's `trainer` part, which need not have any."""
        if "classes" not in trainer.facts:
            return cls()
        stored = trainer.part("classes")
        found = (
            form.restored(stored.part(n)) for n, form in _CLASSIFIERS.items() if n in stored.facts
        )
        digests = {name: tuple(own) for name, own in stored.facts["digests"].items()}
        return cls(dict(stored.facts["prompts"]), next(found, None), stored.facts["scale"], digests)


class ClassPrompts(NamedTuple):
    """The classes' prompts on the device, padded so that new classes seldom cause a compilation."""

    vectors: Array  # [slots, Dt] features at the cut, or [slots, J] once they are embedded
    in_use: Array  # [slots]
    scale: np.float32

    @classmethod
    def of(cls, features: np.ndarray, known: int, scale: float) -> Self:
        """From the prompts' `features`, of which only the first `known` count."""
        slots = max(_FEWEST_SLOTS, 1 << (len(features) - 1).bit_length())
        padded = np.pad(features, [(0, slots - len(features)), (0, 0)])
        return cls(padded, np.arange(slots) < known, np.float32(scale))

    def __call__(self, images: jax.Array, texts: jax.Array) -> jax.Array:
        """As a task head: image embeddings [N, J] to logits [N, slots]. It ignores the texts."""
        return jnp.where(self.in_use, self.scale * images @ self.vectors.T, RULED_OUT)


def note_kinship(new: Iterable[str], learned: Iterable[str]) -> None:
    """Tells which classes come again, and warns where a user may have meant it otherwise."""
    old = set(learned)
    folded, again = set(map(str.casefold, old)), [name for name in new if name in old]
    if bare := [name for name in again if not re.search(r"[^\W\d_]{2}|[^\x00-\x7f]", name)]:
        logger.warning(
            "The ids %s are taken for the classes that had them in an earlier task. If they are "
            "other classes, they need other names.",
            listing(bare),
        )
    elif again:
        logger.info("Classes that come again: %d (%s).", len(again), listing(again))
    if alike := [name for name in new if name not in old and name.casefold() in folded]:
        logger.warning(
            "The classes %s differ from earlier ones only in case, and are kept apart from them.",
            listing(alike),
        )
