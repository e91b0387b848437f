"""The base of the rivals that freeze the whole model, and fit vectors to its embeddings."""

from dataclasses import replace

from comem_jax.common.errors import UserError
from comem_jax.common.randomness import Seeds
from comem_jax.common.snapshots import Snapshot
from comem_jax.data.examples import CLASSIFICATION, Task
from comem_jax.devices import hosts
from comem_jax.methods.rivals.shared.base import Rival
from comem_jax.methods.rivals.shared.vectors import Labelled
from comem_jax.model import Model, Predictor
from comem_jax.model.classifiers.class_vectors import ClassVectors


class FrozenRival(Rival):
    """All that it keeps beside its classifier is `kept`."""

    kinds, stores_data = (CLASSIFICATION,), True
    kept = Snapshot({}, {})

    def check(self) -> None:
        if self.config.tune != "head":
            raise UserError(f"method={self.config.method} freezes the model. Set tune=head.")

    def solves(self, task: Task) -> bool:
        return True

    def solve(self, task: Task, student: Predictor, seeds: Seeds) -> Model:
        classes = student.model.classes.with_classes_of(task.train)
        seen, old = Labelled.of(task, student, classes), classes.classifier
        if not isinstance(old, ClassVectors):
            old = ClassVectors.of((), seen.prompts[:0], self.config.classes.logit_scale)
        classifier, self.kept = hosts.from_lead(self.fit)(seen, old, seeds)
        return student.model._replace(classes=replace(classes, classifier=classifier))

    def fit(self, seen: Labelled, old: ClassVectors, seeds: Seeds) -> tuple[ClassVectors, Snapshot]:
        """The classifier with one more task, and what to keep beside it."""
        raise NotImplementedError

    def snapshot(self) -> Snapshot:
        return self.kept

    def restore(self, snapshot: Snapshot) -> None:
        self.kept = snapshot

    def memory_summary(self) -> dict[str, int]:
        return {"bytes": sum(array.nbytes for array in self.kept.arrays.values())}
