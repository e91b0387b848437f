"""Images as Python holds them, in the form that the readers give."""

import io
import os
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image

from comem_jax.common.errors import UserError
from comem_jax.data.examples import (
    ImageSource,
)
from comem_jax.data.images import BadImage, HashedImage, as_viewed

ImageLike = str | os.PathLike | bytes | Image.Image | np.ndarray | HashedImage


@dataclass(frozen=True)
class EncodedImage:
    content: bytes
    name: str = "an image in memory"

    def read_bytes(self) -> bytes:
        return self.content

    def __str__(self) -> str:
        return self.name


def as_image_source(image: ImageLike) -> ImageSource:
    """Wraps a path, a file's bytes, a Pillow image, or uint8 pixels [H, W] or [H, W, 3 or 4]."""
    if isinstance(image, HashedImage):
        return image
    if isinstance(image, str | os.PathLike):
        return Path(image).expanduser()
    if isinstance(image, bytes):
        return EncodedImage(image)
    if isinstance(image, np.ndarray):
        if image.dtype != np.uint8 or image.ndim < 2 or image.shape[2:] not in ((), (3,), (4,)):
            given = f"{image.dtype} {list(image.shape)}"
            raise UserError(f"Pixels must be uint8 [H, W, 3], not {given}.")
        image = Image.fromarray(image)
    if not isinstance(image, Image.Image):
        given = type(image).__name__
        raise UserError(f"An image is a path, bytes, a Pillow image or an array, not {given}.")
    buffer = io.BytesIO()
    try:
        as_viewed(image).save(buffer, "PNG", compress_level=1)
    except (OSError, ValueError) as error:  # Pillow reads a file only now
        name = getattr(image, "filename", "") or "An image"
        raise BadImage(name, "truncated or damaged") from error
    return EncodedImage(buffer.getvalue())
