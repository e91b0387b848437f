import math

import numpy as np
import pytest

from comem_jax.model import hubs as module
from comem_jax.model.hubs import Hubs
from comem_jax.tasks.retrieval import _assessed
from tests.support import unit_vectors


def unit(vectors):
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)


def test_discounts_follow_their_formula_across_chunks(monkeypatch):
    monkeypatch.setattr(module, "_CHUNK", 4)
    rng = np.random.default_rng(0)
    images, texts, items = (unit_vectors(rng, count, 6) for count in (5, 5, 9))
    counts = np.arange(1.0, 6)
    hubs = Hubs(images, texts, counts, 7.0, 0.5)
    matched = sum(n * i @ t for n, i, t in zip(counts, images, texts, strict=True)) / 15

    def naive(item, queries):
        pulls = (
            n * math.exp(7 * (item @ q - matched)) for n, q in zip(counts, queries, strict=True)
        )
        return 0.5 / 7 * math.log(1 + sum(pulls))

    assert hubs.image_discounts(items) == pytest.approx([naive(x, texts) for x in items], abs=1e-6)
    assert hubs.text_discounts(items) == pytest.approx([naive(x, images) for x in items], abs=1e-6)


def test_what_is_far_from_the_memory_loses_nothing():
    axes = np.eye(4)
    hubs = Hubs(axes[:2], axes[:2], np.full(2, 250), 40.0, 1.0)
    assert hubs.image_discounts(axes) == pytest.approx([math.log(251) / 40] * 2 + [0, 0], abs=1e-9)


@pytest.mark.parametrize("direction", ["image_to_text", "text_to_image"])
def test_a_hub_stops_outranking_the_true_matches(direction):
    """Every query shares a last axis, on which the first item lies far out."""
    queries = unit(np.hstack([np.eye(12), np.full((12, 1), 1.2)]))
    items = np.eye(12, 13)
    items[0] = unit(items[0] + 2 * np.eye(13)[-1])
    pairs = (queries, items) if direction == "image_to_text" else (items, queries)
    hubs, key = Hubs(*pairs, np.full(12, 40), 40.0, 1.0), f"{direction}/R@1"
    assert _assessed(*pairs, np.arange(12))[0][key] == pytest.approx(100 / 12)
    assert _assessed(*pairs, np.arange(12), hubs)[0][key] == 100
