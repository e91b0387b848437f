import os
import tracemalloc
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from comem_jax.report.table import scores_text
from comem_jax.tasks import ranking, retrieval
from tests.support import python, unit_vectors


def retrieval_scores(*arguments, **options):
    return retrieval.retrieval_scores(*arguments, **options)[0]


def naive(similarities, relevant):
    """Sorts each row in full, with the wrong items first among equals.

    A NaN goes last if its item is right, and first if it is wrong.
    """
    similarities = np.where(np.isnan(similarities), np.where(relevant, -1e9, 1e9), similarities)
    hits = [rel[np.lexsort((rel, -row))] for row, rel in zip(similarities, relevant, strict=True)]
    recalls = {f"R@{k}": 100 * np.mean([hit[:k].any() for hit in hits]) for k in (1, 5, 10)}
    precisions = [np.mean([hit[: r + 1].mean() for r in np.flatnonzero(hit)]) for hit in hits]
    return recalls | {"mAP": 100 * np.mean(precisions)}


@given(seed=st.integers(0, 999), count=st.sampled_from([1, 7, 30, 300]), repeats=st.booleans())
def test_scores_agree_with_a_full_sort(seed, count, repeats):
    rng = np.random.default_rng(seed)
    owners = np.repeat(np.arange(count), rng.integers(1, 4, count))
    images, texts = (rng.integers(-9, 9, (n, 4)).astype("f") for n in (count, len(owners)))
    texts += images[owners]
    words = np.arange(len(texts))
    if repeats:
        texts = texts[words := rng.integers(len(texts), size=len(texts)) // 2]
    expected = naive_scores(images, texts, owners, words)
    assert retrieval_scores(images, texts, owners, words) == pytest.approx(expected)


def naive_scores(images, texts, owners, words, off_images=0, off_texts=0):
    similarities, relevant = images @ texts.T, np.arange(len(images))[:, None] == owners
    fitting = relevant.astype("f") @ (words[:, None] == words).astype("f") > 0
    both = {
        "image_to_text": naive(similarities - off_texts, fitting),
        "text_to_image": naive(similarities.T - off_images, relevant.T),
    }
    expected = {f"{way}/{name}": value for way in both for name, value in both[way].items()}
    expected["mR"] = np.mean([way[f"R@{k}"] for way in both.values() for k in (1, 5, 10)])
    expected["mAP"] = np.mean([way["mAP"] for way in both.values()])
    if (shared := np.mean(fitting.sum(axis=0) > 1)) >= 0.1:
        lenient = naive(similarities.T - off_images, fitting.T)
        expected |= {f"text_to_any_image/R@{k}": lenient[f"R@{k}"] for k in (1, 5, 10)}
        expected["repeated captions"] = 100 * shared
    return expected


def awkward_set(seed, count, most_captions=3):
    """Has ties, an image with many captions, a common caption, two spellings, NaNs and hubs.

    Its numbers are whole, so no rounding can excuse a difference.
    """
    rng = np.random.default_rng(seed)
    sizes = rng.integers(1, most_captions + 1, count)
    sizes[0] = 200
    owners = rng.permutation(np.repeat(np.arange(count), sizes))
    images, texts = (rng.integers(-9, 9, (n, 4)).astype("f") for n in (count, len(owners)))
    rows = rng.integers(len(texts), size=len(texts)) * (rng.random(len(texts)) < 0.8)
    texts = (texts + images[owners])[rows]
    images[rng.random(count) < 0.02 * (seed % 2)] = np.nan
    texts[rng.random(len(texts)) < 0.02 * (seed % 3)] = np.nan
    hubs = SimpleNamespace(
        image_discounts=lambda v: v[:, 0] % 7, text_discounts=lambda v: v[:, 1] % 5
    )
    return images, texts, owners, rows // 2, hubs


def assert_as_naive(images, texts, owners, words, hubs):
    found, shares = retrieval.retrieval_scores(images, texts, owners, words, hubs)
    discounts = hubs.image_discounts(images), hubs.text_discounts(texts)
    assert found == pytest.approx(naive_scores(images, texts, owners, words, *discounts))
    assert shares.mean() == pytest.approx(found["mR"])
    return found, shares.tolist()


@pytest.mark.parametrize("seed", range(6))
def test_awkward_sets_agree_with_a_full_sort(seed):
    assert_as_naive(*awkward_set(seed, 170))


@pytest.mark.parametrize("most_captions", [3, 40])
def test_large_tiles_agree_with_a_full_sort(most_captions, monkeypatch):
    monkeypatch.setattr(ranking, "_MOST_FOR_SMALL_TILES", 0)
    monkeypatch.setattr(ranking, "_LARGE_TILE", 72)
    assert_as_naive(*awkward_set(0, 30, most_captions))


def test_an_images_share_is_from_its_own_queries():
    images = np.eye(12, dtype="f")
    texts = images * np.where(np.arange(12) == 3, -1, 1)[:, None]
    shares = retrieval.retrieval_scores(images, texts, np.arange(12))[1]
    assert shares.tolist() == [100] * 3 + [0] + [100] * 8


@pytest.mark.parametrize("error", [0, 1e-5])
def test_wide_equal_vectors_tie_however_a_device_rounds(error, monkeypatch):
    paired = ranking._paired
    monkeypatch.setattr(ranking, "_paired", lambda *vectors: paired(*vectors) + error)
    same = np.full((200, 768), 768**-0.5, np.float32)
    scores = retrieval_scores(same, same, np.arange(200))
    assert scores["mR"] == 0 and scores["mAP"] == pytest.approx(100 / 200)


def test_memory_is_not_the_square_of_a_shared_caption_or_of_an_images_many():
    rng, count = np.random.default_rng(0), 3000
    owners = np.concatenate([np.arange(count), np.zeros(1000, int)])
    words = np.concatenate([np.zeros(count, int), np.arange(1000) + 1])
    arguments = unit_vectors(rng, count, 4), unit_vectors(rng, 1001, 4)[words], owners, words
    retrieval_scores(*arguments)  # compiles
    tracemalloc.start()
    try:
        scores, peak = retrieval_scores(*arguments), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert scores["repeated captions"] == 75 and peak < count * count / 2


def test_small_sets_of_any_size_share_one_shape(monkeypatch):
    shapes, count_tiles = set(), ranking._count_tiles

    def noting(rows, columns):
        shapes.add(tuple(part.shape for part in (*rows, *columns)))
        return count_tiles(rows, columns)

    monkeypatch.setattr(ranking, "_count_tiles", noting)
    for count, captions in ((16, 1), (17, 9), (300, 5), (1000, 1)):
        images, owners = unit_vectors(np.random.default_rng(0), count, 4), np.arange(count)
        retrieval_scores(images, images.repeat(captions, axis=0), owners.repeat(captions))
    assert len(shapes) == 1


ON_THREE_DEVICES = """
from comem_jax.tasks import ranking
from tests.tasks.test_retrieval import assert_as_naive, awkward_set

def on_each_device(rows, columns, count_tiles=ranking._count_tiles):
    counts = count_tiles(rows, columns)
    assert [shard.data.shape[0] for shard in counts[0].addressable_shards] == [1, 1, 1]
    return counts

ranking._count_tiles = on_each_device
assert_as_naive(*awkward_set(1, 500))
"""


def test_several_devices_share_the_rows():
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": "3", "JAX_PLATFORMS": "cpu"}
    process = python("-c", ON_THREE_DEVICES, env=environment)
    assert process.returncode == 0, process.stderr[-2000:]


def test_a_caption_that_equals_an_images_own_is_a_hit():
    words, owners = np.arange(105) % 21, np.arange(105)
    embeddings = unit_vectors(np.random.default_rng(0), 21, 16)[words]
    scores = retrieval_scores(embeddings, embeddings, owners, words)
    assert scores["image_to_text/R@1"] == scores["text_to_any_image/R@1"] == 100
    assert scores["text_to_image/R@1"] == 0 and "many images share" in scores_text(scores)
    constant = retrieval_scores(0 * embeddings, 0 * embeddings, owners, words)
    assert constant["mR"] == constant["text_to_any_image/R@10"] == 0


@pytest.mark.parametrize("value", [0.0, 0.5, np.nan])
def test_constant_embeddings_score_nothing(value):
    embeddings = np.full((20, 4), value, np.float32)
    assert retrieval_scores(embeddings, embeddings, np.arange(20))["mR"] == 0


def test_perfect_embeddings_score_100_with_several_captions_an_image():
    images, owners = unit_vectors(np.random.default_rng(0), 20, 16), np.repeat(np.arange(20), 3)
    assert set(retrieval_scores(images, images[owners], owners).values()) == {100}
