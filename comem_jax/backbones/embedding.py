"""Runs a head over any number of features, in chunks of one size so that it compiles once."""

from collections.abc import Callable

import numpy as np

from comem_jax.backbones.model import Heads
from comem_jax.devices.compiling import Jitted

_CHUNK = 128
_embed_images, _embed_texts = Jitted(Heads.embed_images), Jitted(Heads.embed_texts)


def image_embeddings(heads: Heads, features: np.ndarray) -> np.ndarray:
    """Features [..., Di] at the cut to unit vectors [..., J]."""
    return _in_chunks(_embed_images, heads, features)


def text_embeddings(heads: Heads, features: np.ndarray) -> np.ndarray:
    """Features [..., Dt] at the cut to unit vectors [..., J]."""
    return _in_chunks(_embed_texts, heads, features)


def _in_chunks(embed: Callable, heads: Heads, features: np.ndarray) -> np.ndarray:
    rows, chunks = features.reshape(-1, features.shape[-1]), []
    for start in range(0, max(len(rows), 1), _CHUNK):
        chunk = rows[start : start + _CHUNK].astype(np.float32)
        chunks.append(np.asarray(embed(heads, np.pad(chunk, [(0, _CHUNK - len(chunk)), (0, 0)]))))
    embeddings = np.concatenate(chunks)[: len(rows)]
    return embeddings.reshape(*features.shape[:-1], embeddings.shape[-1])
