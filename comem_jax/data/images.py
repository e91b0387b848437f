"""From an image source to RGB pixels."""

import io

from PIL import Image, ImageOps

from comem_jax.types import ImageSource, UserError


def read_image_bytes(source: ImageSource) -> bytes:
    try:
        return source.read_bytes()
    except OSError as error:
        raise UserError(
            f"Cannot read the image {source}: {error.strerror}. Restore it, or remove its row."
        ) from error


def decode_image(source: ImageSource) -> Image.Image:
    """The image upright and in RGB, with any transparency shown over white."""
    try:
        image = ImageOps.exif_transpose(Image.open(io.BytesIO(read_image_bytes(source))))
        if image.has_transparency_data:
            white = Image.new("RGBA", image.size, "white")
            image = Image.alpha_composite(white, image.convert("RGBA"))
        return image.convert("RGB")
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise UserError(
            f"{source} is damaged or is not an image ({type(error).__name__}). "
            "Replace it, or remove its row."
        ) from error
