"""Prepares images and texts as each backbone saw them in pretraining."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from PIL import Image

from comem_jax.backbones.model import Family
from comem_jax.data.images import Resizing

_WORD_MARK = "\u2581"  # SentencePiece's space
_THREADS = 4


@dataclass(frozen=True)
class ImageRules:
    """How to prepare an image: it is resized on the host as uint8, and normalised on the device."""

    size: int  # the side of the square that the backbone takes
    resize: int | tuple[int, int]  # before the crop: the shorter side, or (width, height)
    resample: int
    mean: tuple[float, ...]
    std: tuple[float, ...]

    @classmethod
    def from_settings(cls, settings: Mapping[str, Any], family: Family, size: int) -> Self:
        """Reads the contents of a `preprocessor_config.json`."""
        resize = settings.get("size", size)
        if isinstance(resize, Mapping):
            resize = resize.get("shortest_edge") or (resize["width"], resize["height"])
        elif not settings.get("do_center_crop", family.crops):
            resize = (resize, resize)
        normalises = settings.get("do_normalize", True)
        return cls(
            size=size,
            resize=resize,
            resample=settings.get("resample", Image.Resampling.BICUBIC.value),
            mean=tuple(settings.get("image_mean", family.pixel_mean)) if normalises else (0.0,),
            std=tuple(settings.get("image_std", family.pixel_std)) if normalises else (1.0,),
        )

    @property
    def resizing(self) -> Resizing:
        return Resizing(self.size, self.resize, self.resample)

    def pixels(self, image: Image.Image) -> np.ndarray:
        """Resizes and crops an RGB image to uint8 [size, size, 3]."""
        return self.resizing.pixels(image)

    def normalise(self, pixels: jax.Array) -> jax.Array:
        """Turns uint8 [..., 3] into the float32 values that the backbone takes."""
        return (pixels / 255 - jnp.asarray(self.mean)) / jnp.asarray(self.std)


def tokenize(tokenizer: Any, texts: Sequence[str], context: int) -> np.ndarray:
    """Returns the lower-cased texts' padded ids [N, context]. A cut text keeps its end token."""
    if type(tokenizer).__name__ == "SiglipTokenizer" and hasattr(tokenizer, "sp_model"):
        return _by_sentencepiece(tokenizer, texts, context)
    return by_transformers(tokenizer, texts, context)


def by_transformers(tokenizer: Any, texts: Sequence[str], context: int) -> np.ndarray:
    encoded = tokenizer(
        [text.lower() for text in texts],
        padding="max_length",
        truncation=True,
        max_length=context,
        split_special_tokens=True,  # "</s>" in a caption is text
    )
    return np.asarray(encoded["input_ids"], np.int32)


def _by_sentencepiece(tokenizer: Any, texts: Sequence[str], context: int) -> np.ndarray:
    """The same ids for SigLIP, whose tokenizer spends nine tenths of its time in Python."""
    # The tokenizer puts its unknown token first, so that the first word has its usual pieces.
    lead, skipped = str(tokenizer.unk_token), tokenizer.unk_token_length
    marked = (_WORD_MARK + text.lower().replace(_WORD_MARK, " ") for text in texts)
    cleaned = [lead + tokenizer.canonicalize_text(text) for text in marked]
    ids, end = (
        np.full((len(texts), context), tokenizer.pad_token_id, np.int32),
        tokenizer.eos_token_id,
    )
    for row, pieces in zip(
        ids, tokenizer.sp_model.encode(cleaned, num_threads=_THREADS), strict=True
    ):
        kept = [*pieces[skipped : skipped + context - 1], end]
        row[: len(kept)] = kept
    return ids
