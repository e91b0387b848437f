"""A kind that needs more than the pooled features gets them in its head, to train and to serve."""

from dataclasses import replace

import numpy as np
import pytest
from flax import nnx

from comem_jax.features import Feature
from comem_jax.losses import masked_mean
from comem_jax.tasks import KINDS, Kind
from tests.support import quick_config, read_stream, slow
from tests.training.trainers import make_trainer, resumed, train


class Probe(nnx.Module):
    """Weighs one value of each feature."""

    def __init__(self):
        self.gains = nnx.Param(np.array([1, 2, 3], np.float32))

    def __call__(self, images, texts, *, middle, patches, tokens):
        first, second, third = self.gains[...]
        return first * middle[:, 0, 1] + second * patches[:, 2, 3] + third * tokens[:, 4, 5]


class Probing(Kind):
    """Its target for every pair is 0."""

    name, metric, has_head = "probing", "error", True
    needs = (Feature.MIDDLE, Feature.PATCHES, Feature.TOKENS)

    def new_head(self, config, centres, rng):
        return Probe()

    def target_arrays(self, targets, labels):
        return np.zeros(len(targets), np.float32)

    def loss(self, model, batch, scale):
        return masked_mean((model.outputs(self.name, batch) - batch.targets) ** 2, batch.mask)

    def assess(self, predictor, features):
        raise NotImplementedError


def naive_outputs(predictor, examples, gains):
    """From each pair on its own."""
    outputs = []
    for image, text in ((example.image, text) for example in examples for text in example.texts):
        found = predictor.encoder.features([image], Probing.needs[:2])
        [tokens] = predictor.encoder.features([text], [Feature.TOKENS]).values()
        values = found[Feature.MIDDLE][0, 0, 1], found[Feature.PATCHES][0, 2, 3], tokens[0, 4, 5]
        outputs.append(np.array(values, float) @ gains)
    return np.array(outputs)


@pytest.mark.parametrize(
    "settings",
    [{"method": "finetune"}, slow({"method": "comem"}), slow({"method": "er", "tune": "lora"})],
    ids=str,
)
def test_the_head_gets_the_features_of_its_own_pair(tiny, stream, monkeypatch, settings):
    monkeypatch.setitem(KINDS, "probing", Probing())
    first, second = (
        replace(task, train=task.train[:5], kind="probing") for task in read_stream(stream)[:2]
    )
    run = make_trainer(tiny, quick_config(**settings, memory__budget_mb=1))
    expected = naive_outputs(run.predictor, first.train, [1, 2, 3])
    assert len(expected) <= run.config.train.batch_size  # so that a step has them all
    losses = [step["loss/task"] for step in train(run, [first]).history]
    assert losses[0] == pytest.approx(np.mean(expected**2), rel=1e-4) and losses[1] < losses[0]

    predictor = resumed(train(run, [second])).predictor
    gains = predictor.model.task_heads["probing"].gains[...]
    [found] = predictor.outputs("probing", predictor.encode(first.test[:3], Probing.needs))
    assert (gains != [1, 2, 3]).all()
    np.testing.assert_allclose(found, naive_outputs(predictor, first.test[:3], gains), atol=1e-4)
