"""How unsure the teacher is of the anchors, which sets the threshold of the replay gate."""

import numpy as np

from comem_jax.backbones import Heads, image_embeddings, text_embeddings
from comem_jax.devices.compiling import Jitted
from comem_jax.losses import candidate_entropy

_BLOCK = 512
_candidate_entropy = Jitted(candidate_entropy)


def anchor_entropies(
    teacher: Heads, images: np.ndarray, prompts: np.ndarray, scale: float
) -> np.ndarray:
    """[N] from the anchors' image features [N, Di] and the concepts' `prompts` [C, Dt]."""
    return _entropies(
        scale * image_embeddings(teacher, images) @ text_embeddings(teacher, prompts).T
    )


def _entropies(logits: np.ndarray) -> np.ndarray:
    """`candidate_entropy` in blocks of one shape, so that a growing memory seldom recompiles."""
    rows, columns = logits.shape
    padded = np.pad(logits, [(0, -rows % _BLOCK), (0, -columns % _BLOCK)])
    is_concept = np.arange(padded.shape[1]) < columns
    blocks = np.split(padded, len(padded) // _BLOCK)
    return np.concatenate([_candidate_entropy(block, is_concept) for block in blocks])[:rows]
