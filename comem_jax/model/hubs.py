"""Discounts hubs: the images and texts that rank high for many queries, right or wrong.

This is query-bank normalisation (Bogolin et al., 2022), with a method's memory as the bank.
"""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
from scipy.special import logsumexp

from comem_jax.backbones import Heads, image_embeddings, text_embeddings

# How many queries one task's memory stands for. With far more, unknown domains are discounted too.
QUERIES_PER_TASK = 500
_CHUNK = 4096


class RememberedPairs(NamedTuple):
    """What a method keeps of its retrieval tasks, at the cut."""

    images: np.ndarray  # [K, Di]
    texts: np.ndarray  # [K, Dt]
    shares: np.ndarray  # [K] how much of a task each stands for

    @classmethod
    def of(cls, features: np.ndarray, image_width: int, shares: np.ndarray | float) -> Self:
        """From `features` [K, Di + Dt]."""
        images, texts = np.hsplit(features.astype(np.float32), [image_width])
        return cls(images, texts, np.full(len(features), shares))


class Hubs(NamedTuple):
    """Remembered pairs in one model's joint space, to serve as typical queries."""

    images: np.ndarray  # [K, J] unit vectors
    texts: np.ndarray  # [K, J]
    counts: np.ndarray  # [K] the queries that each stands for
    scale: float
    weight: float

    @classmethod
    def of(
        cls, heads: Heads, parts: Sequence[RememberedPairs], scale: float, weight: float
    ) -> Self:
        pairs = RememberedPairs(*map(np.concatenate, zip(*parts, strict=True)))
        images, texts = image_embeddings(heads, pairs.images), text_embeddings(heads, pairs.texts)
        return cls(images, texts, QUERIES_PER_TASK * pairs.shares, scale, weight)

    def image_discounts(self, images: np.ndarray) -> np.ndarray:
        """[N] what to take off any text's cosine with each of `images` [N, J]."""
        return self._discounts(images, self.texts)

    def text_discounts(self, texts: np.ndarray) -> np.ndarray:
        """[N] what to take off any image's cosine with each of `texts` [N, J]."""
        return self._discounts(texts, self.images)

    def _discounts(self, items: np.ndarray, queries: np.ndarray) -> np.ndarray:
        """weight / scale * log(1 + sum_k counts_k exp(scale * (item . query_k - matched))).

        `matched` is a true pair's usual cosine. The 1 is a floor: an item whose cosines are all
        under that by log(sum of counts) / scale, about 0.2, loses next to nothing. It keeps a
        domain that was never learned from being ranked by its likeness to those that were.
        """
        matched = np.average((self.images * self.texts).sum(axis=1), weights=self.counts)
        pulls = [
            logsumexp(self.scale * (chunk @ queries.T - matched), axis=1, b=self.counts)
            for chunk in np.split(items, range(_CHUNK, len(items), _CHUNK))
        ]
        return self.weight / self.scale * np.logaddexp(0, np.concatenate(pulls))
