"""A method sets its own rates, replaces the task loss and grows the model, under any teacher."""

from functools import cache

import jax
import numpy as np
import pytest
from flax import nnx

from comem_jax.backbones import Heads
from comem_jax.common.trees import named_arrays
from comem_jax.methods import METHODS, Method
from tests.support import quick_config, read_stream
from tests.training.trainers import make_trainer, resumed, train

OWN_RATE, DECAY = 0.25, 0.75
pytestmark = pytest.mark.parametrize("teacher", ["previous", "initial", "ema"])


class Shifted(nnx.Module):
    """A text head with one more bias for each stage."""

    def __init__(self, head, biases):
        self.head, self.biases = head, nnx.Param(biases)

    def __call__(self, features):
        return self.head(features) + self.biases[...].sum(axis=0)


class Hooked(Method):
    """It climbs the kind's loss, and lowers each of its own weights."""

    def networks(self, rng):
        return {"quick": np.zeros(3, np.float32), "usual": np.zeros(3, np.float32)}

    def learning_rates(self):
        return {"quick": OWN_RATE}

    def grow(self, model, stages, rng):
        text, biases = model.heads.text, np.zeros((stages, self.shape.embedding_width), np.float32)
        if isinstance(text, Shifted):
            biases[: len(text.biases[...])], text = text.biases[...], text.head
        return model._replace(heads=Heads(model.heads.image, Shifted(text, biases)))

    def task_loss(self, step):
        return -super().task_loss(step)

    def weights(self, epoch):
        return {"own": 1.0}

    def terms(self, step):
        return {"own": step.params["quick"].sum() + step.params["usual"].sum()}, {}


@pytest.fixture(scope="module", autouse=True)
def hooked():
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(METHODS, "joint", Hooked)  # a name that the settings know
        yield


@pytest.fixture(scope="module")
def runs(tiny):
    """A run that has learned nothing, for each kind of teacher. Go on with a `resumed` copy."""
    settings = {"method": "joint", "teacher__decay": DECAY}
    return cache(lambda kind: make_trainer(tiny, quick_config(**settings, teacher__kind=kind)))


def first_step(run, task):
    """The metrics of one step, and the weights after it."""
    (stage := run.stage(task)).lead = 0
    return next(stage.train()), jax.device_get(stage.state.params)


@pytest.fixture(scope="module")
def plain_step(tiny, stream):
    return first_step(make_trainer(tiny, quick_config(method="finetune")), read_stream(stream)[0])


def test_each_network_moves_at_its_own_rate(runs, stream, teacher):
    """Adam's first step is as long as its rate."""
    _, params = first_step(runs(teacher), read_stream(stream)[0])
    np.testing.assert_allclose(params["quick"], -OWN_RATE, rtol=1e-4)
    np.testing.assert_allclose(params["usual"], -runs(teacher).config.train.learning_rate, 1e-4)


def test_the_methods_task_loss_takes_the_place_of_the_kinds(
    tiny, runs, stream, plain_step, teacher
):
    logged, params = first_step(runs(teacher), read_stream(stream)[0])
    assert logged["loss/task"] == pytest.approx(-plain_step[0]["loss/task"], rel=1e-5)
    start = tiny.model.heads.text.bias[...]
    descent = plain_step[1]["student"].text.bias[...] - start
    assert np.abs(descent).min() > 1e-3
    np.testing.assert_allclose(params["student"].text.head.bias[...] - start, -descent, atol=1e-5)


def test_what_is_grown_trains_and_is_served_and_saved(runs, stream, teacher):
    first, second, _ = read_stream(stream)
    run = train(resumed(runs(teacher)), [first])
    learned = run.model.heads.text.biases[...]
    assert learned.shape == (1, 64) and learned.all() and (run.networks["quick"] < 0).all()

    (stage := run.stage(second)).lead = 0
    expected = np.vstack([learned, 0 * learned])
    np.testing.assert_array_equal(stage.state.params["student"].text.biases[...], expected)
    expected *= teacher != "initial"
    for _ in stage.train():
        if teacher == "ema":
            biases = np.array(stage.state.params["student"].text.biases[...])
            expected = DECAY * expected + (1 - DECAY) * biases
    np.testing.assert_allclose(stage.state.teacher.heads.text.biases[...], expected, atol=1e-6)

    run.finish(stage)
    text = run.model.heads.text
    assert text.biases[...].shape == (2, 64) and text.biases[...].all()
    opened = resumed(run)
    np.testing.assert_equal(named_arrays(opened.params), named_arrays(run.params))
    served = text.head(run.encoder.texts(["a star"])) + text.biases[...].sum(axis=0)
    found = opened.predictor.embed_texts(["a star"])
    np.testing.assert_allclose(found, served / np.linalg.norm(served), atol=1e-5)
