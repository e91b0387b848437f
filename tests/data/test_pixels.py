"""Decoding ahead, in threads and in processes, against decoding each image on its own."""

import io
from collections import Counter
from itertools import islice
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from comem_jax.data import workers
from comem_jax.data.images import BadImage, Resizing
from comem_jax.data.in_memory import EncodedImage
from comem_jax.data.keys import KEY, KeyIndex, KeySet, distinct, keyed_images
from comem_jax.data.pixels import Pixels
from tests.support import decode_image

RESIZING = Resizing(8, 10, Image.Resampling.BICUBIC)
SLOT = 8 * 8 * 3


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """Plain photographs, and those that a viewer turns, blends or converts."""
    folder, rng, paths = tmp_path_factory.mktemp("images"), np.random.default_rng(0), []
    for index in range(300):
        image = Image.fromarray(rng.integers(256, size=(12, 16, 4), dtype=np.uint8))
        image = image.convert(("RGB", "RGB", "RGBA", "L", "LA")[index % 5])
        (exif := Image.Exif())[274] = 6 if index % 5 == 1 else 1
        image.save(path := folder / f"{index}.{'png' if index % 5 > 1 else 'jpg'}", exif=exif)
        paths.append(path)
    return paths


@pytest.fixture
def reads(monkeypatch):
    counts, read = Counter(), Path.read_bytes
    monkeypatch.setattr(Path, "read_bytes", lambda path: counts.update([path]) or read(path))
    return counts


@pytest.mark.parametrize("room", [0, 70, 1000])
@pytest.mark.parametrize("where", ["one thread", "threads", "processes"])
def test_batches_are_the_same_whoever_decodes_and_whatever_is_kept(files, where, room, monkeypatch):
    monkeypatch.setattr(workers, "LARGE", 1 if where == "processes" else 10**6)
    monkeypatch.setattr(workers, "cores", lambda: 1 if where == "one thread" else 2)
    sources = [*files, EncodedImage(files[0].read_bytes())]
    expected = np.stack([RESIZING.pixels(decode_image(source)) for source in sources])
    plan = np.random.default_rng(0).integers(len(sources), size=(40, 33))
    pixels, images = Pixels(RESIZING, room * SLOT), keyed_images(sources)
    with pixels.keeping():
        list(pixels.screen(sources[:50], len(sources)))
        list(islice(pixels.batches(images, plan[::-1]), 2))  # left with work under way
        np.testing.assert_array_equal(list(pixels.batches(images, plan)), expected[plan])
        assert len(pixels._store.kept) == min(room, len(set(plan.ravel() % 300) | set(range(50))))


def test_a_kept_image_is_not_read_again_until_it_is_released(files, reads):
    pixels, images, plan = Pixels(RESIZING, 10**6), keyed_images(files), [np.arange(300)] * 3
    reads.clear()
    with pixels.keeping():
        list(pixels.screen(files, 300, unneeded=lambda: KeySet([images.keys[5:6]])))
        pixels.release(images.keys[:2])
        list(pixels.batches(images, plan[:1])), list(pixels.batches(images, plan))
    assert reads == Counter([*files, files[0], files[1], files[5]])
    list(pixels.batches(images, plan[:1]))
    assert reads[files[9]] == 2 and not pixels._store.kept


def test_batches_that_are_left_open_spoil_no_later_ones(files):
    pixels, images = Pixels(RESIZING, 10**6), keyed_images(files)
    with pixels.keeping():
        next(left_open := pixels.batches(images, [np.arange(32)]))
    with pixels.keeping():
        list(pixels.batches(images, [np.arange(100, 200)]))
        left_open.close()
        [found] = pixels.batches(images, [np.arange(32)])
    np.testing.assert_array_equal(found, [RESIZING.pixels(decode_image(f)) for f in files[:32]])


def test_a_window_is_read_in_order(files):
    order = []

    class Noted(EncodedImage):
        def read_bytes(self):
            order.append(int(self.name))
            return self.content

    images = keyed_images([Noted(path.read_bytes(), str(i)) for i, path in enumerate(files)])
    order.clear()
    plan = np.random.default_rng(0).permutation(300).reshape(-1, 10)
    list(Pixels(RESIZING).batches(images, plan, window=300))
    assert order == list(range(300))


@pytest.mark.parametrize("large", [1, 10**6], ids=["processes", "threads"])
def test_an_image_that_goes_or_changes_is_named(files, tmp_path, monkeypatch, large):
    monkeypatch.setattr(workers, "LARGE", large)
    (path := tmp_path / "a.png").write_bytes(files[2].read_bytes())
    images = keyed_images([path])
    Image.new("RGB", (9, 9)).save(other := io.BytesIO(), "PNG")
    for content, cause in (
        (other.getvalue(), "changed"),
        (b"x", "not an image"),
        (None, "missing"),
    ):
        path.write_bytes(content) if content else path.unlink()
        with pytest.raises(BadImage, match=rf"a\.png: {cause}"):
            list(Pixels(RESIZING).batches(images, [np.zeros(1, int)]))


SMALL_KEYS = st.lists(st.integers(0, 9), max_size=12)


def as_keys(numbers):
    return np.array([[n, 7] for n in numbers], np.uint64).reshape(-1).view(KEY)


@given(wanted=SMALL_KEYS, others=SMALL_KEYS)
def test_keys_are_found_where_they_came_last(wanted, others):
    last = {number: row for row, number in enumerate(others)}
    found = dict(zip(*KeyIndex(as_keys(wanted)).found_in(as_keys(others)), strict=True))
    assert found == {place: last[n] for place, n in enumerate(wanted) if n in last}
    assert KeySet([as_keys(others)]).has(as_keys(wanted)).tolist() == [n in last for n in wanted]
    firsts, places = distinct(as_keys(wanted))
    assert [wanted[row] for row in firsts] == list(dict.fromkeys(wanted))
    assert [wanted[row] for row in firsts[places]] == wanted


def test_keys_that_only_begin_alike_are_told_apart():
    first, second = np.array([1, 2, 1, 3], np.uint64).view(KEY)[:, None]
    assert not len(KeyIndex(first).found_in(second)[0])
