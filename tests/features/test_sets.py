import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from comem_jax import UserError
from comem_jax.data.images import decode_image
from comem_jax.data.in_memory import as_examples
from comem_jax.features.sets import Pairs


def test_rows_in_memory_take_arrays_and_pillow_images_alike():
    pixels = np.random.default_rng(0).integers(256, size=(5, 6, 3), dtype=np.uint8)
    [example] = as_examples([(pixels, "one"), (Image.fromarray(pixels), ["two", "three"])])
    assert example.captions == ("one", "two", "three")
    np.testing.assert_array_equal(decode_image(example.image), pixels)
    for row, message in [
        ((pixels / 255, "x"), "uint8"),
        ((pixels, []), "needs a caption"),
        (pixels, "not a pair"),
        ((3, "x"), "not int"),
    ]:
        with pytest.raises(UserError, match=message):
            as_examples([row])


@given(counts=st.lists(st.integers(1, 3), min_size=1, max_size=40), size=st.integers(1, 50))
def test_an_epoch_has_every_image_once_with_a_caption_of_its_own(counts, size):
    owners = np.repeat(np.arange(len(counts)), counts)
    pairs = Pairs(
        np.arange(len(counts))[:, None], owners[:, None], np.arange(len(owners)), np.array(counts)
    )
    batches = [pairs.batch(rows, size) for rows in pairs.epoch(size, np.random.default_rng(0))]
    assert len(batches) == pairs.batch_count(size)
    assert all(len(b.mask) == size and (b.images == b.texts).all() for b in batches)
    assert sorted(i for b in batches for i in b.images[b.mask, 0]) == list(range(len(counts)))
