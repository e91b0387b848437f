"""Examples from Python objects."""

import io
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from comem_jax.data.images import BadImage, as_viewed
from comem_jax.types import Example, ImageSource, UserError

ImageLike = str | os.PathLike | Image.Image | np.ndarray
Captioned = Iterable[tuple[ImageLike, str | Sequence[str]]]


@dataclass(frozen=True)
class _EncodedImage:
    content: bytes
    name: str = "an image in memory"

    def read_bytes(self) -> bytes:
        return self.content


def as_image_source(image: ImageLike) -> ImageSource:
    """A path, a Pillow image, or uint8 pixels [H, W] or [H, W, 3 or 4]."""
    if isinstance(image, str | os.PathLike):
        return Path(image).expanduser()
    if isinstance(image, np.ndarray):
        if image.dtype != np.uint8 or image.ndim < 2 or image.shape[2:] not in ((), (3,), (4,)):
            raise UserError(
                f"Pixels must be uint8 [H, W, 3], not {image.dtype} {list(image.shape)}."
            )
        image = Image.fromarray(image)
    if not isinstance(image, Image.Image):
        raise UserError(
            f"An image is a path, a Pillow image or an array, not {type(image).__name__}."
        )
    buffer = io.BytesIO()
    try:
        as_viewed(image).save(buffer, "PNG", compress_level=1)
    except (OSError, ValueError) as error:  # Pillow reads a file only now
        raise BadImage(
            getattr(image, "filename", "") or "An image", "truncated or damaged"
        ) from error
    return _EncodedImage(buffer.getvalue())


def as_examples(rows: Captioned) -> list[Example]:
    """Rows of (image, one caption or several). Rows that share an image are merged."""
    merged: dict[ImageSource, list[str]] = {}
    for index, row in enumerate(rows):
        if not isinstance(row, tuple | list) or len(row) != 2:
            raise UserError(
                f"Row {index} is not a pair. Give (image, caption) or (image, [captions])."
            )
        texts: list[Any] = list(row[1]) if isinstance(row[1], tuple | list) else [row[1]]
        if not texts or not all(isinstance(text, str) and text.strip() for text in texts):
            raise UserError(f"Row {index} needs a caption, or a list of them, but has {row[1]!r}.")
        merged.setdefault(as_image_source(row[0]), []).extend(text.strip() for text in texts)
    return [Example(image, tuple(texts)) for image, texts in merged.items()]
