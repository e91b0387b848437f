"""The randomness with which CoMem hides single images, in its memory and in its weights."""

import hashlib

import jax
import jax.numpy as jnp
import numpy as np

from comem_jax.data.examples import Task
from comem_jax.data.spooled import pairs_of
from comem_jax.features import PairBatch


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


def blurred(pairs: PairBatch, level: float, key: jax.Array) -> PairBatch:
    """`pairs` with fresh noise on every feature, of `level` times its deviation in the batch.

    The weights then cannot fit what only one image has, while what many share still comes through.
    """
    features, structure = jax.tree.flatten((pairs.images, pairs.texts, pairs.extras))
    noised = []
    for rows, own in zip(features, jax.random.split(key, len(features)), strict=True):
        deviations = jnp.reshape(jax.lax.stop_gradient(rows), (-1, rows.shape[-1])).std(0, "f")
        noised.append(rows + level * deviations * jax.random.normal(own, rows.shape))
    images, texts, extras = jax.tree.unflatten(structure, noised)
    return pairs._replace(images=images, texts=texts, extras=extras)
