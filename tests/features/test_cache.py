import logging
import os
import shutil
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from tokenizers import normalizers

from comem_jax.backbones.checkpoints.tiny import letter_pair_tokenizer
from comem_jax.features import Encoder, Feature
from comem_jax.features.cache import FeatureCache
from tests.support import read_stream


@pytest.fixture
def images(stream):
    return [example.image for example in read_stream(stream)[0].test[:11]]


def encoder_in(tiny, folder, limit=10**9):
    return Encoder(tiny, FeatureCache(folder, limit))


def regions(encoder, images):
    return encoder.features(images, [Feature.REGIONS])[Feature.REGIONS]


def test_a_second_run_encodes_nothing_even_if_the_files_have_moved(tiny, images, tmp_path):
    cold, warm = encoder_in(tiny, tmp_path / "cache"), encoder_in(tiny, tmp_path / "cache")
    first = regions(cold, images), cold.images(images), cold.texts(["a", "b", "a"])
    moved = [tmp_path / f"{index}.png" for index in range(len(images))]
    for source, target in zip(images, moved, strict=True):
        shutil.copy(source, target)
    np.testing.assert_equal(
        (regions(warm, moved), warm.images(moved), warm.texts(["a", "b", "a"])), first
    )
    assert (cold.encoded, warm.encoded) == (11 + 2, 0)

    shutil.copy(images[1], moved[0])
    np.testing.assert_array_equal(warm.images(moved[:1])[0], first[1][1])


def test_the_keys_are_those_in_users_caches(tiny, tmp_path):
    (image := tmp_path / "a.ppm").write_bytes(b"P6 4 4 255\n" + bytes(range(0, 240, 5)))
    encoder = encoder_in(tiny, tmp_path / "cache")
    regions(encoder, [image]), encoder.texts(["a red star"])
    folder, digest = "689ca7df992605fc0003e1fa/cut", "32/a0c01ea46b47ff3ee52048d05ba1db"
    text = f"{folder}/text-45527d0a/5e/00ae5306271ee5ea4966395bb5d261"
    pooled, by_region, said = map(
        encoder.cache.get, (f"{folder}/image/{digest}", f"{folder}/regions/{digest}", text)
    )
    assert len(list(tmp_path.rglob("*.npy"))) == 3
    assert (pooled.dtype, by_region.dtype, said.dtype) == (np.float32, np.float16, np.float32)
    assert pooled[:3] == pytest.approx([-0.625149, -0.715180, 0.974817], abs=1e-4)
    assert by_region[5, :3] == pytest.approx([-0.971, -0.9844, 0.827], abs=2e-3)
    assert said[:3] == pytest.approx([0.032720, 2.617344, 0.419604], abs=1e-4)


def test_features_do_not_depend_on_what_shares_their_batch(tiny, images, tmp_path):
    uncached, texts = encoder_in(tiny, tmp_path, limit=0), [f"caption {i}" for i in range(19)]
    np.testing.assert_array_equal(uncached.images(images)[3:], uncached.images(images[3:]))
    np.testing.assert_array_equal(uncached.texts(texts)[5:], uncached.texts(texts[5:]))
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize(
    "damage",
    [
        lambda b: b"",
        lambda b: b[:-9],
        lambda b: b[:150] + bytes([b[150] ^ 1]) + b[151:],
        lambda b: bytes(len(b)),
        lambda b: bytes(4),
    ],
    ids=["empty", "cut", "one bit", "zeroed", "four zeros"],
)
def test_a_damaged_entry_is_encoded_again(tiny, tmp_path, damage, caplog):
    encoder = encoder_in(tiny, tmp_path)
    expected = encoder.texts(["a cat"])
    [entry] = tmp_path.rglob("*.npy")
    entry.write_bytes(damage(entry.read_bytes()))
    for _ in range(2):
        np.testing.assert_array_equal(encoder.texts(["a cat"]), expected)
    assert encoder.encoded == 2 and "is damaged" in caplog.text


def test_an_image_that_changes_while_it_is_read_poisons_nothing(tiny, images, tmp_path, caplog):
    expected = encoder_in(tiny, tmp_path / "clean").images(images[:2])
    contents = [image.read_bytes() for image in images[:2]]
    changing = SimpleNamespace(name="changing.png", read_bytes=iter(contents).__next__)
    encoder = encoder_in(tiny, tmp_path / "shared")
    np.testing.assert_allclose(encoder.images([changing, images[0]]), expected[::-1], atol=1e-5)
    np.testing.assert_allclose(encoder.images(images[:2]), expected, atol=1e-5)
    assert "changing.png changed" in caplog.text and encoder.encoded == 2


def test_a_tokenizer_with_the_same_words_and_other_rules_has_its_own_entries(tiny, tmp_path):
    tokenizer = letter_pair_tokenizer()
    tokenizer.backend_tokenizer.normalizer = normalizers.Replace("a", "e")
    first, second = (
        encoder_in(backbone, tmp_path).texts(["a cat"])
        for backbone in (tiny, replace(tiny, tokenizer=tokenizer))
    )
    assert np.abs(first - second).max() > 1e-3


def test_the_least_recently_used_go_first(tmp_path):
    cache = FeatureCache(tmp_path, limit_bytes=5000)
    for index in range(4):
        cache.put(f"k/{index}", np.zeros(250, np.float32))
        os.utime(tmp_path / f"k/{index}.npy", (index, index))
    cache.get("k/0")
    cache.put("k/4", np.zeros(250, np.float32))
    assert sorted(path.stem for path in tmp_path.rglob("*.npy")) == ["0", "3", "4"]


def test_a_cache_that_cannot_be_written_costs_one_warning(tiny, tmp_path, caplog):
    (tmp_path / "file").touch()
    with caplog.at_level(logging.WARNING):
        assert encoder_in(tiny, tmp_path / "file").texts(["a", "b"]).shape == (2, 64)
    assert len(caplog.records) == 1 and "COMEM_CACHE" in caplog.text


def test_what_was_used_for_an_owner_can_be_dropped_and_nothing_else(tmp_path):
    cache, value = FeatureCache(tmp_path / "cache", 10**6), np.zeros(3)
    cache.put("old/read", value), cache.put("old/unread", value)
    with cache.on_behalf_of("outer"):
        cache.get("old/read")
        with cache.on_behalf_of("inner"):
            cache.put("new/inner", value)
        cache.put("new/outer", value)
    np.save(tmp_path / "outside.npy", value)
    with (tmp_path / "cache/owners/outer.txt").open("a") as listing:
        listing.write(f"../outside\n{tmp_path / 'outside'}\n")
    assert FeatureCache(tmp_path / "cache", 0).drop("outer") == 2
    assert {path.stem for path in tmp_path.rglob("*.npy")} == {"unread", "inner", "outside"}
