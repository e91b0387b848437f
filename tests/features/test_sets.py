"""Feature sets and training sets, on features that name their own rows."""

from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from comem_jax.data.examples import Example
from comem_jax.data.files.spans import Member
from comem_jax.data.in_memory import EncodedImage
from comem_jax.data.keys import KEY, Keyed
from comem_jax.features import Feature, FeatureSet, TrainingSet

EXAMPLES = [
    Example("10", ("1", "2"), ("a", "b")),
    Example("20", ("3",), ("c",)),
    Example("30", ("2", "1", "6"), ("d", "e", "f")),
]
COUNTS = st.lists(st.integers(1, 3), min_size=1, max_size=40)


def numbered(examples, needs=(), tunable=None):
    """Images and texts are numbers, which are their pooled features; the others are negated."""

    def features(items, wanted, is_query):
        numbers = np.array([getattr(item, "name", item) for item in items], float)[:, None]
        return {feature: numbers if feature.is_pooled else -numbers for feature in wanted}

    examples = [e._replace(image=EncodedImage(e.image.encode(), e.image)) for e in examples]
    return FeatureSet.encode(examples, SimpleNamespace(features=features, tunable=tunable), needs)


def with_captions(counts):
    """Image i has the captions i.0, i.1 and so on."""
    return numbered(
        Example(str(i), tuple(f"{i}.{c}" for c in range(count))) for i, count in enumerate(counts)
    )


def test_there_is_a_row_for_each_image_and_for_each_distinct_text():
    features = numbered(EXAMPLES)
    assert features.image_count == 3 and set(features.columns) == {Feature.IMAGE, Feature.TEXT}
    assert features.read(Feature.TEXT).ravel().tolist() == [1, 2, 3, 6]
    assert features.read(Feature.IMAGE, np.array([2, 0, 2])).ravel().tolist() == [30, 10, 30]
    assert features.read(Feature.IMAGE, slice(1, None)).ravel().tolist() == [20, 30]
    assert features.pair_images.tolist() == [0, 0, 1, 2, 2, 2]
    assert features.pair_texts.tolist() == [0, 1, 2, 1, 0, 3]
    assert (features.texts, features.targets) == (list("123216"), list("abcdef"))
    assert features.mean_texts().ravel().tolist() == [1.5, 3, 3]


def test_a_batch_takes_every_feature_from_its_pairs_rows_and_marks_its_padding():
    batch = numbered(EXAMPLES, [Feature.TOKENS, Feature.MIDDLE]).batch(np.array([4, 2, 0]), 4)
    assert batch.images.ravel().tolist() == [30, 20, 10, 30]
    assert batch.texts.ravel().tolist() == [1, 3, 1, 1]
    assert batch.text_ids.tolist() == [0, 2, 0, 0] and batch.mask.tolist() == [1, 1, 1, 0]
    np.testing.assert_equal(batch.extras, {"middle": -batch.images, "tokens": -batch.texts})


def test_texts_may_come_from_other_pairs_and_the_targets_stay_with_the_images():
    training = TrainingSet(numbered(EXAMPLES, [Feature.TOKENS]), {"pair": np.arange(6)})
    batch = training.batch(np.array([2, 0]), 3, texts_from=np.array([5, 1]))
    assert batch.images.ravel().tolist() == [20, 10, 20]
    assert batch.texts.ravel().tolist() == (-batch.extras["tokens"]).ravel().tolist() == [6, 2, 6]
    assert batch.targets["pair"].tolist() == [2, 0, 2]


def test_the_images_themselves_are_kept_only_for_trunks_that_train():
    assert not numbered(EXAMPLES).sources
    features = numbered(EXAMPLES, tunable=True)
    rows = features.rows_of(np.array([5, 1, 2]), 3)
    images, texts = (items.take(some) for items, some in zip(features.sources, rows, strict=True))
    assert ([image.name for image in images], list(texts)) == (["30", "10", "20"], ["6", "2", "3"])


@pytest.mark.parametrize("in_shards", [True, False])
def test_only_a_large_task_in_shards_is_shuffled_a_window_at_a_time(in_shards):
    count, shard = 20_000, Path("0.tar")
    image = Member("a", shard, 0, 0) if in_shards else shard
    sources = Keyed(np.zeros(count, KEY), lambda _: image)
    rows, columns = np.arange(count), {Feature.IMAGE: np.zeros(count)}
    training = TrainingSet(FeatureSet(columns, rows, rows, sources=(sources, sources)))
    first, second = (np.concatenate(training.epoch(100, np.random.default_rng(s))) for s in (0, 1))
    assert sorted(first) == sorted(second) == rows.tolist()
    blocks = [set(order[:8000] // 128) for order in (first, second)]
    assert (len(blocks[0]) <= 64) == in_shards and (blocks[0] != blocks[1]) == in_shards
    assert len(set(first[:100] // 128)) > 40


@given(counts=COUNTS, size=st.integers(1, 50))
def test_an_epoch_has_every_image_once_with_a_caption_of_its_own(counts, size):
    training = TrainingSet(with_captions(counts))
    epoch = training.epoch(size, np.random.default_rng(0))
    batches = [training.batch(pairs, size) for pairs in epoch]
    assert len(batches) == training.batch_count(size) and np.ptp(list(map(len, epoch))) <= 1
    assert all(len(b.mask) == size and (b.images == b.texts // 1).all() for b in batches)
    assert sorted(i for b in batches for i in b.images[b.mask, 0]) == list(range(len(counts)))


@given(counts=COUNTS, size=st.integers(1, 50))
def test_with_targets_an_epoch_has_every_pair_once(counts, size):
    features = with_captions(counts)
    training = TrainingSet(features, np.array(features.texts, float))
    batches = [training.batch(p, size) for p in training.epoch(size, np.random.default_rng(0))]
    assert len(batches) == training.batch_count(size)
    assert all((b.targets == b.texts[:, 0]).all() for b in batches)
    assert sorted(t for b in batches for t in b.targets[b.mask]) == sorted(training.targets)


def test_each_caption_of_an_image_is_as_likely_as_the_others():
    features, rng = with_captions([1, 3, 2]), np.random.default_rng(0)
    drawn = np.concatenate([features.one_pair_of_each_image(rng) for _ in range(1000)])
    assert np.bincount(drawn) / 1000 == pytest.approx([1, *[1 / 3] * 3, 0.5, 0.5], abs=0.05)
