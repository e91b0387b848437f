"""One split's features at the cut, and the padded batches drawn from them."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from comem_jax.common.records import Encoder, LabelledBatch, PairBatch
from comem_jax.data.examples import Example

_MOST_LABELS = 10  # as many as VQA has people


class Pairs(NamedTuple):
    """Images and their captions, in order. A caption that recurs is held once."""

    images: np.ndarray  # [N, Di]
    texts: np.ndarray  # [distinct captions, Dt]
    caption_texts: np.ndarray  # [captions] rows of `texts`, image by image
    caption_counts: np.ndarray  # [N]
    captions: Sequence[Any] = ()  # the texts themselves, with any labels

    @classmethod
    def encode(cls, examples: Sequence[Example], encoder: Encoder) -> Self:
        examples, rows = list(examples), dict[str, int]()
        caption_texts = [rows.setdefault(text, len(rows)) for e in examples for text in e.captions]
        return cls(
            images=encoder.images([example.image for example in examples]),
            texts=encoder.texts(list(rows)),
            caption_texts=np.array(caption_texts),
            caption_counts=np.array([len(example.captions) for example in examples]),
            captions=[text for example in examples for text in example.captions],
        )

    @property
    def caption_images(self) -> np.ndarray:
        """[captions] the image of each."""
        return np.repeat(np.arange(len(self.images)), self.caption_counts)

    def batch_count(self, batch_size: int) -> int:
        return math.ceil(len(self.images) / batch_size)

    def epoch(self, batch_size: int, rng: np.random.Generator) -> list[np.ndarray]:
        """Every image once, with one of its captions, as batches [n, 2] of (image, text) rows.

        The batches are of even size, since a last one with few negatives would teach little.
        """
        images = rng.permutation(len(self.images))
        starts = np.cumsum(self.caption_counts) - self.caption_counts
        texts = self.caption_texts[starts[images] + rng.integers(self.caption_counts[images])]
        return np.array_split(np.stack([images, texts], axis=1), self.batch_count(batch_size))

    def members(self, rows: np.ndarray, size: int) -> tuple[np.ndarray, np.ndarray]:
        """Which image and which distinct text each row of `batch` has."""
        images, texts = np.resize(rows, (size, 2)).T
        return images, texts

    def batch(self, rows: np.ndarray, size: int) -> PairBatch:
        """The features of `rows` from `epoch`, padded to `size`."""
        images, texts = self.members(rows, size)
        mask = np.arange(size) < len(rows)
        return PairBatch(self.images[images], self.texts[texts], texts.astype(np.int32), mask)


class LabelledPairs(NamedTuple):
    """Pairs that are each an example of their own, with a target, to draw from as from `Pairs`."""

    pairs: Pairs
    images: np.ndarray  # [captions] the image of each
    labels: np.ndarray  # [captions, L]
    credits: np.ndarray  # [captions, L]

    @classmethod
    def of(cls, pairs: Pairs, targets: Iterable[Mapping[int, float]]) -> Self:
        """`targets` gives, for each caption, the credit of each right label."""
        labels = np.zeros((len(pairs.captions), _MOST_LABELS), np.int32)
        credits = np.zeros(labels.shape, np.float32)
        for row, target in enumerate(targets):
            best = sorted(target, key=lambda label: -target[label])[:_MOST_LABELS]
            labels[row, : len(best)], credits[row, : len(best)] = best, [target[b] for b in best]
        return cls(pairs, pairs.caption_images, labels, credits)

    def batch_count(self, batch_size: int) -> int:
        return math.ceil(len(self.labels) / batch_size)

    def epoch(self, batch_size: int, rng: np.random.Generator) -> list[np.ndarray]:
        """Every caption once, as batches [n] of rows."""
        return np.array_split(rng.permutation(len(self.labels)), self.batch_count(batch_size))

    def members(self, rows: np.ndarray, size: int) -> tuple[np.ndarray, np.ndarray]:
        rows = np.resize(rows, size)
        return self.images[rows], self.pairs.caption_texts[rows]

    def batch(self, rows: np.ndarray, size: int) -> LabelledBatch:
        mask, rows = np.arange(size) < len(rows), np.resize(rows, size)
        images, texts = self.members(rows, size)
        features = self.pairs.images[images], self.pairs.texts[texts]
        return LabelledBatch(*features, self.labels[rows], self.credits[rows], mask)
