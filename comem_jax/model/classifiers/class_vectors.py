"""The classifier that several rivals serve: vectors for each class, blended with the prompts."""

from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass, replace
from typing import Literal, Self

import numpy as np
from scipy import special

from comem_jax.common.records import StoredVectors
from comem_jax.common.snapshots import Snapshot
from comem_jax.model.classifiers.base import Classifier, Views
from comem_jax.model.classifiers.domains import positions


@dataclass(frozen=True)
class ClassVectors(Classifier):
    """A class's logit is `scale` x.vector + bias + `memory_weight` mean exp(x.memory - 1).

    Those give a `share` of the probability, and the prompts give the rest. An image whose best
    prompt is of a class that was never learned is left to the prompts alone.

    Attributes:
        sees: "pretrained" if x and the prompts are both the pretrained model's, "trained" if both
            are the trained heads', and "both" if only the prompts are.
    """

    classes: tuple[str, ...]
    vectors: np.ndarray  # [C, J] in 16 bits
    bias: np.ndarray  # [C]
    memories: np.ndarray  # [C, k, J] in 16 bits, and k may be 0
    scale: float
    share: float = 1.0
    memory_weight: float = 0.0
    sees: Literal["pretrained", "trained", "both"] = "pretrained"

    @classmethod
    def of(cls, classes: Sequence[str], vectors: np.ndarray, scale: float) -> Self:
        """One with no bias and no memories."""
        stored, memories = np.float16(vectors), np.zeros((len(vectors), 0, vectors.shape[1]), "e")
        return cls(tuple(classes), np.asarray(stored), np.zeros(len(vectors), "f"), memories, scale)

    @property
    def names(self) -> list[str]:
        return list(self.classes)

    @property
    def reads_heads(self) -> bool:
        return self.sees != "pretrained"

    def predict(
        self, views: Views, names: Sequence[str], scale: float
    ) -> tuple[np.ndarray, np.ndarray]:
        embeddings, prompts = views.trained or (views.embeddings, scale * views.cosines)
        x, learned = embeddings if self.sees == "trained" else views.embeddings, self.classes
        logits = self.scale * x @ self.vectors.T.astype(np.float32) + self.bias
        if self.memories.size:
            kernels = np.exp(np.einsum("nj,ckj->nck", x, self.memories.astype("f"), optimize=True))
            logits += self.memory_weight / np.e * kernels.mean(axis=2)
        by_prompts, columns = special.softmax(prompts.astype(float), 1), positions(learned, names)
        blend = (1 - self.share) * by_prompts
        blend[:, columns] += self.share * special.softmax(logits.astype(float), axis=1)
        is_new = ~np.isin(prompts.argmax(axis=1), columns)
        return np.log(np.where(is_new[:, None], by_prompts, blend).clip(1e-300)), is_new

    def without(self, is_named: Callable[[str], bool], tasks: Container[int]) -> Self:
        kept = [row for row, name in enumerate(self.classes) if not is_named(name)]
        arrays = {name: array[kept] for name, array in self.snapshot().arrays.items()}
        return replace(self, classes=tuple(self.classes[row] for row in kept), **arrays)  # type: ignore[arg-type]

    def stored_vectors(self) -> list[StoredVectors]:
        memories = self.memories.reshape(-1, self.vectors.shape[1])
        return [
            StoredVectors(None, "class vectors", self.vectors, "embeddings", self.classes),
            StoredVectors(None, "class memories", memories, "embeddings"),
        ]

    def snapshot(self) -> Snapshot:
        arrays = {name: getattr(self, name) for name in ("vectors", "bias", "memories")}
        facts = {name: getattr(self, name) for name in ("scale", "share", "memory_weight", "sees")}
        return Snapshot(arrays, facts | {"classes": list(self.classes)})

    @classmethod
    def restored(cls, snapshot: Snapshot) -> Self:
        classes = tuple(snapshot.facts["classes"])
        return cls(**snapshot.facts | snapshot.arrays | {"classes": classes})  # type: ignore[arg-type]
