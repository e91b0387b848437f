import errno
import gc
import hashlib
import logging
import os
import shutil
from dataclasses import replace
from itertools import compress
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from tokenizers import normalizers

from comem_jax import UserError
from comem_jax.backbones.checkpoints.tiny import letter_pair_tokenizer
from comem_jax.data.keys import as_keys, text_key
from comem_jax.features import Encoder, Feature, shards
from comem_jax.features.cache import FeatureCache
from comem_jax.features.rows import Rows
from tests.support import cached_rows, read_stream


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


def test_a_cache_with_a_file_for_each_vector_is_read_and_moved_into_shards(tiny, tmp_path):
    (image := tmp_path / "a.ppm").write_bytes(b"P6 4 4 255\n" + bytes(range(0, 240, 5)))
    folder, digest = "689ca7df992605fc0003e1fa/cut", "32/a0c01ea46b47ff3ee52048d05ba1db"
    stored = {
        f"{folder}/image/{digest}": np.full(64, 1, np.float32),
        f"{folder}/regions/{digest}": np.full((tiny.shape.regions, 64), 2, np.float16),
        f"{folder}/text-45527d0a/5e/00ae5306271ee5ea4966395bb5d261": np.full(64, 3, np.float32),
    }
    with (cache := FeatureCache(tmp_path / "cache", 10**9)).on_behalf_of("old task"):
        for key, array in stored.items():
            cache.put(key, array)
    for limit in (0, 10**9, 10**9):  # read only, then moved, then from the shards
        encoder = encoder_in(tiny, cache.folder, limit)
        found = encoder.images([image]), regions(encoder, [image]), encoder.texts(["a red star"])
        np.testing.assert_equal([rows[0] for rows in found], list(stored.values()))
        assert bool(list(cache.folder.glob(f"{folder}/*"))) == (not limit)
    assert cache.drop("old task") == 3 and not cached_rows(cache.folder)

    found = encoder.images([image]), regions(encoder, [image])[:, 5], encoder.texts(["a red star"])
    assert found[0][0, :3] == pytest.approx([-0.625149, -0.715180, 0.974817], abs=1e-4)
    assert found[1][0, :3] == pytest.approx([-0.971, -0.9844, 0.827], abs=2e-3)
    assert found[2][0, :3] == pytest.approx([0.032720, 2.617344, 0.419604], abs=1e-4)


def test_numpy_alone_reads_a_shard_even_while_it_grows(tiny, tmp_path):
    encoder, texts = encoder_in(tiny, tmp_path), [f"caption {i}" for i in range(40)]
    for count in (3, 40):
        expected = encoder.texts(texts[:count])
        [rows], [index] = (list(tmp_path.rglob(f"*.{end}.npy")) for end in ("rows", "index"))
        np.testing.assert_array_equal(np.load(rows, mmap_mode="r"), expected)
        keys = [hashlib.sha256(text.encode()).digest()[:16] for text in texts[:count]]
        assert np.load(index)["key"].tolist() == keys


@pytest.mark.parametrize("limit", [0, 3000, 10**9], ids=["none", "too small", "ample"])
def test_a_large_column_stays_on_disk_and_reads_the_same(tiny, tmp_path, monkeypatch, limit):
    texts = [f"caption {i % 50}" for i in range(70)]
    expected = encoder_in(tiny, tmp_path / "small").texts(texts)
    monkeypatch.setattr("comem_jax.features.rows.IN_MEMORY", 1000)
    for some in (texts[20:30], texts, texts):
        [column] = (
            encoder_in(tiny, tmp_path / "large", limit).features(some, [Feature.TEXT]).values()
        )
    assert isinstance(column, Rows)
    shutil.rmtree(tmp_path / "large", ignore_errors=True)  # as another run may evict it
    rows = np.array([69, 0, 25, 25])
    np.testing.assert_equal((column[:], column[rows]), (expected, expected[rows]))


def test_damage_in_a_large_column_is_mended_when_that_row_is_read(
    tiny, tmp_path, monkeypatch, caplog
):
    monkeypatch.setattr("comem_jax.features.rows.IN_MEMORY", 1000)
    texts = [f"caption {i}" for i in range(20)]
    expected = encoder_in(tiny, tmp_path).texts(texts)
    np.load(next(tmp_path.rglob("*.rows.npy")), mmap_mode="r+")[7, 3] += 1
    [column] = (encoder := encoder_in(tiny, tmp_path)).features(texts, [Feature.TEXT]).values()
    np.testing.assert_array_equal(column[:7], expected[:7])
    assert not caplog.text
    np.testing.assert_array_equal(column[:], expected)
    np.testing.assert_array_equal(encoder.texts(texts), expected)
    assert encoder.encoded == 1 == caplog.text.count("is damaged")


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
        lambda b: b[:-2] + bytes([b[-2] ^ 1]) + b[-1:],
        lambda b: bytes(len(b)),
        lambda b: bytes(4),
    ],
    ids=["empty", "cut", "one bit", "zeroed", "four zeros"],
)
@pytest.mark.parametrize("file", ["rows", "index"])
def test_a_damaged_shard_is_encoded_again(tiny, tmp_path, damage, file, caplog):
    encoder = encoder_in(tiny, tmp_path)
    expected = encoder.texts(["a cat"])
    [entry] = tmp_path.rglob(f"*.{file}.npy")
    entry.write_bytes(damage(entry.read_bytes()))
    for _ in range(2):
        np.testing.assert_array_equal(encoder.texts(["a cat"]), expected)
    assert encoder.encoded == 2 and "is damaged" in caplog.text


def test_an_image_that_changes_while_it_is_read_poisons_nothing(tiny, images, tmp_path, caplog):
    expected = encoder_in(tiny, tmp_path / "clean").images(images[:2])
    contents = [image.read_bytes() for image in images[:2]]
    changing = SimpleNamespace(name="changing.png", read_bytes=iter(contents).__next__)
    encoder = encoder_in(tiny, tmp_path / "shared")
    with pytest.raises(UserError, match=r"changed while it was in use\. Run the same command"):
        encoder.images([changing, images[0]])
    np.testing.assert_array_equal(encoder.images(images[:2]), expected)


def test_a_tokenizer_with_the_same_words_and_other_rules_has_its_own_entries(tiny, tmp_path):
    tokenizer = letter_pair_tokenizer()
    tokenizer.backend_tokenizer.normalizer = normalizers.Replace("a", "e")
    first, second = (
        encoder_in(backbone, tmp_path).texts(["a cat"])
        for backbone in (tiny, replace(tiny, tokenizer=tokenizer))
    )
    assert np.abs(first - second).max() > 1e-3


def rows_for(*names):
    return Rows(as_keys(map(text_key, names)), (250,), np.float32)


def keep(cache, *names):
    cache.find("model/column", rows := rows_for(*names))
    cache.keep("model/column", rows, np.arange(len(names)), np.ones(rows.shape, np.float32))


def known(cache, names):
    return "".join(compress(names, cache.keys_in("model/column").has(rows_for(*names).keys)))


def test_the_least_recently_used_go_first(tmp_path):
    cache = FeatureCache(tmp_path, limit_bytes=6000)
    for name in "abcd":
        keep(cache, name)
    for age, path in enumerate(sorted(tmp_path.rglob("*.rows.npy"))):
        os.utime(path, (age, age))
    cache.find("model/column", rows_for("a"))
    keep(cache, "e")
    assert known(cache, "abcde") == "acde" and len(list(tmp_path.rglob("*.npy"))) == 8


def test_an_owners_rows_leave_the_shards_that_they_share(tmp_path):
    cache = FeatureCache(tmp_path, 10**9)
    keep(cache, *"abc")
    with cache.on_behalf_of("outer"):
        cache.find("model/column", rows_for("b"))
        with cache.on_behalf_of("inner"):
            keep(cache, "d")
        keep(cache, "e")
    assert FeatureCache(tmp_path, 0).drop("outer") == 2
    keep(cache, "f")  # its own shard has been replaced meanwhile
    cache.find("model/column", rows := rows_for(*"acdf"))
    assert known(cache, "abcdef") == "acdf" and rows[:].all()
    assert sum(len(np.load(file)) for file in tmp_path.rglob("*.rows.npy")) == 4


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


def open_files():
    gc.collect()
    return len(list(Path("/dev/fd").iterdir()))


@pytest.mark.parametrize("case", ["many shards", "far too large", "much damage"])
def test_few_files_stay_open(tmp_path, monkeypatch, case):
    monkeypatch.setattr("comem_jax.features.rows.IN_MEMORY", 32_000)
    names, before = list(map(str, range(200))), open_files()
    cache = FeatureCache(tmp_path, 10_000 if case == "far too large" else 10**9)
    if case == "many shards":
        for name in names:
            keep(FeatureCache(tmp_path, 10**9), name)
    if case == "much damage":
        keep(cache, *names)
        np.load(next(tmp_path.rglob("*.rows.npy")), mmap_mode="r+")[:] = 0

    def refill(rows):
        for at in np.flatnonzero(rows.missing)[:, None]:
            cache.keep("model/column", rows, at, np.ones((1, 250), np.float32))

    cache.find("model/column", rows := rows_for(*names))
    rows.refill = refill
    assert rows.missing.all() == (case == "far too large") == rows.missing.any()
    refill(rows)
    assert all(rows[np.array([at])].all() for at in range(200)) and open_files() < before + 30


def test_a_disk_that_fills_up_loses_no_row(tmp_path, monkeypatch):
    monkeypatch.setattr("comem_jax.features.rows.IN_MEMORY", 1000)
    write, cache, rows = shards.write_at, FeatureCache(tmp_path, 10**9), rows_for(*"abcdef")

    def filling(file, offset, content):
        if str(file.name).endswith(".rows.npy") and offset > 3000:
            write(file, offset, content.cast("B")[:10])
            raise OSError(errno.ENOSPC, "No space left on device")
        write(file, offset, content)

    monkeypatch.setattr(shards, "write_at", filling)
    for at in np.arange(6)[:, None]:
        cache.keep("model/column", rows, at, np.full((1, 250), at, np.float32))
    assert rows[:][:, 0].tolist() == list(range(6)) and known(cache, "abcdef") == "abc"
