"""Randomness that a workdir must not give away, as it would if it came from the seed."""

import hashlib

import numpy as np

from comem_jax.data.examples import Task
from comem_jax.data.spooled import pairs_of


def secret_rng(task: Task, from_system: bool, purpose: str = "") -> np.random.Generator:
    """A generator that only someone with every one of the task's training images could make again.

    Its hash is never saved, and does not follow from the fingerprint that is.

    Args:
        from_system: make one that nobody could, and that so differs from run to run.
    """
    if from_system:
        return np.random.default_rng()
    digest = hashlib.blake2b(pairs_of(task.train).images.keys.tobytes(), person=b"comem noise")
    digest.update(purpose.encode())
    return np.random.default_rng(int.from_bytes(digest.digest()))
