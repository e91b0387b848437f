"""What a model asks of such a classifier."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Container, Sequence
from typing import NamedTuple, Self

import numpy as np

from comem_jax.common.records import StoredVectors
from comem_jax.common.snapshots import Snapshot


class Views(NamedTuple):
    """Some images, as the pretrained model sees them."""

    embeddings: np.ndarray  # [N, J] unit vectors
    middle: np.ndarray  # [N, depth, Di] see `Feature.MIDDLE`
    cosines: np.ndarray  # [N, C] with the prompt of each class
    # By the trained heads, for a classifier that reads them: embeddings, and the prompts' logits.
    trained: tuple[np.ndarray, np.ndarray] | None = None


class Classifier(ABC):
    """A value that holds all that is kept of the classes. Learning returns a new one."""

    @property
    def reads_heads(self) -> bool:
        """Whether it needs `Views.trained`."""
        return False

    @abstractmethod
    def predict(
        self, views: Views, names: Sequence[str], scale: float
    ) -> tuple[np.ndarray, np.ndarray]:
        """Log-probabilities [N, C], and whether each image [N] is unlike all that was learned.

        Args:
            names: the classes of `views.cosines`. All that it has learned are among them.
            scale: turns those cosines into the pretrained model's logits.
        """

    @abstractmethod
    def without(self, is_named: Callable[[str], bool], tasks: Container[int]) -> Self:
        """The classifier less the named classes, and less all that those tasks went into."""

    @property
    @abstractmethod
    def names(self) -> list[str]:
        """The classes that it has learned."""

    @abstractmethod
    def stored_vectors(self) -> list[StoredVectors]:
        """The vectors for `comem audit` to test."""

    @abstractmethod
    def snapshot(self) -> Snapshot: ...

    @classmethod
    @abstractmethod
    def restored(cls, snapshot: Snapshot) -> Self: ...

    @property
    def nbytes(self) -> int:
        """What counts against `memory.budget_mb`: every array that it stores."""
        return sum(array.nbytes for array in self.snapshot().arrays.values())
