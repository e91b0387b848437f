import numpy as np

from comem_jax.common.records import LabelledTexts
from comem_jax.memory.pooling import task_anchors
from tests.support import memory_settings, random_evidence


def anchors_of(images, labels):
    """Each text's feature names its label, so an anchor's text half shows what it averaged."""
    evidence = random_evidence(np.random.default_rng(0), images=60, width=32)
    texts = LabelledTexts(np.array(images), np.array(labels), np.eye(32, dtype="f")[labels])
    features = np.concatenate([evidence.image_features, evidence.text_features], axis=1)
    anchors = task_anchors(0, evidence._replace(labelled=texts), features, [], memory_settings())
    for anchor in anchors:
        assert len(set(anchor.images)) == 5
        expected = evidence.image_features[anchor.images].mean(axis=0)
        np.testing.assert_allclose(anchor.feature[:32], expected, atol=1e-6)
    return anchors


def test_true_and_false_statements_are_pooled_apart_and_evicted_alike():
    anchors = anchors_of([*range(60), *range(60)], [0] * 60 + [1] * 60)
    labels = [anchor.feature[32:].argmax() for anchor in anchors]
    assert all(anchor.feature[32:].max() == 1 for anchor in anchors) and labels == [0, 1] * 12
    for label in (0, 1):
        assert sorted(i for a in anchors[label::2] for i in a.images) == list(range(60))


def test_rare_answers_are_pooled_together_and_never_two_of_one_image():
    anchors = anchors_of([*range(10), *range(10, 20), *range(10, 20)], [0] * 10 + [*range(1, 21)])
    assert sorted(round(float(a.feature[32:].max()), 3) for a in anchors) == [0.2, 0.2, 1, 1]


def test_answers_that_are_all_rare_and_too_few_give_no_anchor():
    assert anchors_of([0, 1, 2, 2, 2, 3], [0, 1, 2, 3, 4, 5]) == []
