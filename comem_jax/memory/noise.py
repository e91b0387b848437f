"""The noise that is added, once, to each vector that the memory stores."""

import hashlib
from collections import Counter
from collections.abc import Sequence

import numpy as np


class Noise:
    """Draws a vector's noise from a secret, and from which images the vector is made of.

    Two runs on the same data then give a pool that they share the same noise, so there is nothing
    to average out. Different pools get unrelated noise, so there is nothing to cancel either.

    Args:
        level: the noise's deviation, in units of the features' own.
        full_pool: a mean of fewer images is topped up to as many with the mean of all of them, so
            that no image stands out of the noise by more than another.
        rng: gives the secret.
    """

    def __init__(self, level: float, full_pool: int, rng: np.random.Generator) -> None:
        self._level, self._full_pool = level, full_pool
        self._secret, self._times = rng.bytes(32), Counter[bytes]()

    def added_to(
        self, means: np.ndarray, pools: Sequence[np.ndarray], parts: np.ndarray
    ) -> np.ndarray:
        """`means` [V, D] with noise. Each is of the images in its pool, and like `parts` [N, D]."""
        if not (self._level and len(means)):
            return means
        deviations, width = self._level * parts.std(axis=0, dtype=np.float32), means.shape[1]
        if self._full_pool:
            # Many vectors share this mean, and would average out their own noise on it.
            own = self._full_pool / len(parts) * self._rng(np.zeros(0)).standard_normal(width)
            centre = parts.mean(axis=0, dtype=np.float32) + deviations * own
            shares = np.minimum([[len(pool) / self._full_pool] for pool in pools], 1)
            means = centre + shares * (means - centre)
        return means + deviations * [self._rng(pool).standard_normal(width) for pool in pools]

    def _rng(self, pool: np.ndarray) -> np.random.Generator:
        self._times[images := np.sort(pool).astype("<i8").tobytes()] += 1
        what = f"{self._level} {self._full_pool} {self._times[images]} ".encode() + images
        digest = hashlib.blake2b(what, key=self._secret, digest_size=16).digest()
        return np.random.default_rng(int.from_bytes(digest))
