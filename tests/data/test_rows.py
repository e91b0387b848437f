import numpy as np
import pytest
from PIL import Image

from comem_jax import UserError
from comem_jax.data.images import decode_image
from comem_jax.data.in_memory import rows_task
from comem_jax.data.reading import ReadOptions


def as_examples(rows):
    return rows_task(rows, ReadOptions(), "rows", whole=True).train


def test_rows_in_memory_take_arrays_and_pillow_images_alike():
    pixels = np.random.default_rng(0).integers(256, size=(5, 6, 3), dtype=np.uint8)
    [example] = as_examples([(pixels, "one"), (Image.fromarray(pixels), ["two", "three"])])
    assert example.texts == ("one", "two", "three")
    np.testing.assert_array_equal(decode_image(example.image), pixels)
    for row, message in [
        ((pixels / 255, "x"), "uint8"),
        ((pixels, []), "needs a caption"),
        (pixels, "not a pair"),
        ((3, "x"), "not int"),
    ]:
        with pytest.raises(UserError, match=message):
            as_examples([row])
