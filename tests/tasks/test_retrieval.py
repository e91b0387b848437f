import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from comem_jax.report.table import scores_text
from comem_jax.tasks.retrieval import retrieval_scores
from tests.support import unit_vectors


def naive(similarities, relevant):
    """Sorts each row in full, with the wrong items first among equals."""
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
    similarities, relevant = images @ texts.T, np.arange(count)[:, None] == owners
    fitting = relevant @ (words[:, None] == words)
    both = {
        "image_to_text": naive(similarities, fitting),
        "text_to_image": naive(similarities.T, relevant.T),
    }
    expected = {f"{way}/{name}": value for way in both for name, value in both[way].items()}
    expected["mR"] = np.mean([way[f"R@{k}"] for way in both.values() for k in (1, 5, 10)])
    expected["mAP"] = np.mean([way["mAP"] for way in both.values()])
    if (shared := np.mean(fitting.sum(axis=0) > 1)) >= 0.1:
        lenient = naive(similarities.T, fitting.T)
        expected |= {f"text_to_any_image/R@{k}": lenient[f"R@{k}"] for k in (1, 5, 10)}
        expected["repeated captions"] = 100 * shared
    assert retrieval_scores(images, texts, owners, words) == pytest.approx(expected)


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
