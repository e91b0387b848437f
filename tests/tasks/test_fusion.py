import jax
import numpy as np
import pytest
from scipy import special

from comem_jax.losses import cross_entropy
from comem_jax.tasks.fusion import Fusion
from tests.support import unit_vectors

RNG = np.random.default_rng(0)
IMAGES, TEXTS = unit_vectors(RNG, 2, 5, 8)


def head(labels, blind=False):
    rng = np.random.default_rng(1)
    return Fusion(unit_vectors(rng, 2, 8) / 2, 4, blind, rng).with_labels(labels, rng)


def test_cross_entropy_against_a_loop():
    logits, labels = RNG.normal(size=(4, 6)), RNG.integers(6, size=(4, 3))
    credits = np.array([[1, 0.3, 0], [0.6, 0, 0], [0, 0, 0], [1, 0, 0]])
    log_p = special.log_softmax(logits, axis=1)
    rows = [-(log_p[0, labels[0, 0]] + 0.3 * log_p[0, labels[0, 1]]) / 1.3, -log_p[1, labels[1, 0]]]
    mask = np.array([True, True, True, False])
    assert cross_entropy(logits, labels, credits, mask) == pytest.approx(np.mean(rows), rel=1e-5)


@pytest.mark.parametrize(("before", "after", "slots"), [(2, 3, 512), (3, 512, 512), (9, 513, 1024)])
def test_growing_keeps_the_old_outputs_and_leaves_the_old_head_alone(before, after, slots):
    old = head(before)
    expected = old(IMAGES, TEXTS)[:, :before]
    for new, used in ((old.with_labels(after, RNG), after), (old.with_room_for(after), before)):
        probabilities = jax.nn.softmax(logits := new(IMAGES, TEXTS))
        np.testing.assert_allclose(logits[:, :before], expected, atol=1e-7)
        assert (probabilities > 0).tolist() == [[slot < used for slot in range(slots)]] * 5
    assert old.in_use.sum() == before


def test_an_unused_output_gets_no_gradient():
    gradient = jax.grad(lambda f: jax.nn.log_softmax(f(IMAGES, TEXTS))[:, 0].sum())(head(3))
    assert gradient.in_use.tolist() == [slot < 3 for slot in range(512)]


@pytest.mark.parametrize("blind", [False, True])
def test_the_control_sees_no_image(blind):
    fusion = head(2, blind)
    assert np.array_equal(fusion(IMAGES, TEXTS), fusion(IMAGES[::-1], TEXTS)) == blind
