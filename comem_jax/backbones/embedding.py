"""Runs a head over any number of features, in chunks of one size so that it compiles once."""

from collections.abc import Callable

import jax
import numpy as np

from comem_jax.backbones.model import Heads
from comem_jax.devices.compiling import Jitted

CHUNK = 128
_CHUNKS_AHEAD = 16  # of the one that the host waits for; the device holds no more than these
_embed_images, _embed_texts = Jitted(Heads.embed_images), Jitted(Heads.embed_texts)


def image_embeddings(heads: Heads, features: np.ndarray, chunk: int = CHUNK) -> np.ndarray:
    """Turns features [..., Di] at the cut into unit vectors [..., J]."""
    return _in_chunks(_embed_images, heads, features, chunk)


def text_embeddings(heads: Heads, features: np.ndarray, chunk: int = CHUNK) -> np.ndarray:
    """Turns features [..., Dt] at the cut into unit vectors [..., J]."""
    return _in_chunks(_embed_texts, heads, features, chunk)


def _in_chunks(embed: Callable, heads: Heads, features: np.ndarray, size: int) -> np.ndarray:
    rows, chunks = features.reshape(-1, features.shape[-1]), []
    if len(rows) > size:
        heads = jax.device_put(heads)  # or each call would upload them
    for start in range(0, max(len(rows), 1), size):
        chunk = rows[start : start + size].astype(np.float32)
        chunks.append(embed(heads, np.pad(chunk, [(0, size - len(chunk)), (0, 0)])))
        chunks[-1].copy_to_host_async()
        if (behind := len(chunks) - 1 - _CHUNKS_AHEAD) >= 0:
            chunks[behind] = np.asarray(chunks[behind])
    embeddings = np.concatenate(jax.device_get(chunks))[: len(rows)]
    return embeddings.reshape(*features.shape[:-1], embeddings.shape[-1])
