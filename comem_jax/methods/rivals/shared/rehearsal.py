"""Batches of examples that are not the current task's: stored ones, or a reference set."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from comem_jax.common.records import Encoder
from comem_jax.data.examples import Example, kind_of
from comem_jax.features.sets import Pairs
from comem_jax.methods.base import RealBatch, through
from comem_jax.tasks import KINDS, Predictor


class Rehearsed(NamedTuple):
    pairs: RealBatch  # at the cut, as the task began
    inputs: Any  # from `Encoder.inputs`

    def now(self, trunks: Callable | None) -> Any:
        """The pairs at the cut, as `trunks` give them."""
        return through(trunks, self.pairs, self.inputs)


class Rehearsal:
    """Examples of one kind, labelled as `teacher` numbers its outputs."""

    def __init__(self, examples: Sequence[Example], teacher: Predictor, encoder: Encoder) -> None:
        self.examples, self.encoder, kind = examples, encoder, KINDS[kind_of(examples)]
        self.pairs = Pairs.encode(examples, encoder)
        self._supervised = kind.supervised(self.pairs, teacher.labels.get(kind.name, ()))
        self._texts = list(dict.fromkeys(self.pairs.captions))

    def rows(self, size: int, rng: np.random.Generator) -> np.ndarray:
        """At most `size` different ones."""
        return np.concatenate(self._supervised.epoch(size, rng))[:size]

    def unpaired_rows(self, size: int, rng: np.random.Generator) -> np.ndarray:
        """For examples with captions: images, and texts that were drawn apart from them."""
        return np.stack([self.rows(size, rng)[:, side] for side in (0, 1)], axis=1)

    def batch(self, rows: np.ndarray, size: int) -> Rehearsed:
        images, texts = self._supervised.members(rows, size)
        sources = [self.examples[index].image for index in images]
        inputs = self.encoder.inputs(sources, [self._texts[index] for index in texts])
        return Rehearsed(self._supervised.batch(rows, size), inputs)
