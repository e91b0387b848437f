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
from comem_jax.types import Example, ImageSource, Question, Statement, UserError, kind_of

ImageLike = str | os.PathLike | Image.Image | np.ndarray
_Texts = str | Sequence[str]
Captioned = Iterable[tuple[ImageLike, _Texts] | tuple[ImageLike, str, bool | _Texts]]


@dataclass(frozen=True)
class EncodedImage:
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
    return EncodedImage(buffer.getvalue())


def as_examples(rows: Captioned) -> list[Example]:
    """Rows that share an image are merged. All have one of these forms:

    retrieval   (image, a caption or several)
    matching    (image, statement, True or False)
    vqa         (image, question, an answer or several)
    """
    merged: dict[ImageSource, list[str]] = {}
    kinds = set()
    for index, row in enumerate(rows):
        texts = _texts(row, index)
        kinds.add(kind_of([Example(Path(), tuple(texts))]))
        if len(kinds) > 1:
            raise UserError(
                f"Row {index} mixes {' and '.join(sorted(kinds))}. Give each its own task."
            )
        merged.setdefault(as_image_source(row[0]), []).extend(texts)
    return [Example(image, tuple(texts)) for image, texts in merged.items()]


def _texts(row: Any, index: int) -> list[str]:
    if not isinstance(row, tuple | list) or len(row) not in (2, 3):
        raise UserError(
            f"Row {index} is not a pair or a triple. Give (image, caption), (image, [captions]), "
            "(image, statement, True or False) or (image, question, answer)."
        )
    if len(row) == 2:
        return _filled(row[1], f"Row {index} needs a caption, or a list of them")
    [text] = _filled([row[1]], f"Row {index} needs one statement or question")
    if isinstance(row[2], bool | np.bool_):
        return [Statement(text.lower(), bool(row[2]))]
    answers = _filled(row[2], f"Row {index} needs True or False, or answers as text")
    return [Question(text, tuple(answers), scoring="vqa" if len(answers) == 10 else "normalised")]


def _filled(value: Any, need: str) -> list[str]:
    texts = list(value) if isinstance(value, tuple | list) else [value]
    if not texts or not all(isinstance(text, str) and text.strip() for text in texts):
        raise UserError(f"{need}, but has {value!r}.")
    return [text.strip() for text in texts]
