"""The Gaussian mechanism on a task's descriptors: its sensitivity, its epsilon, and its use."""

import dp_accounting
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from scipy import stats

from comem_jax.model.classifiers import releasing
from comem_jax.model.classifiers.releasing import ROUNDS, domain_of, released, round_sums
from comem_jax.runs.guarantee.accounting import epsilon_of, noise_for
from comem_jax.runs.guarantee.releasing import system_normal

RNG, DELTA = np.random.default_rng, 1e-5
HOSTILE = arrays(np.float32, 6, elements=st.floats(width=32))  # NaN, infinite and huge values too


@given(st.integers(0, 999), st.integers(0, 30), HOSTILE, st.sampled_from([0, 1e-9, 1, 1e6]))
def test_one_image_moves_a_rounds_sums_by_at_most_one(seed, count, extra, scale):
    rng = RNG(seed)
    points, groups = rng.normal(size=(count + 1, 6)).astype("f"), rng.integers(3, size=count + 1)
    points[-1], centre = extra, scale * rng.normal(size=6)
    with_it, without = (round_sums(points[:n], groups[:n], 3, centre) for n in (count + 1, count))
    assert np.linalg.norm(with_it - without) <= 1 + 1e-9


def test_a_far_image_uses_all_of_the_sensitivity():
    sums = round_sums(np.array([[30.0, 40.0]]), np.array([1]), 2, np.ones(2))
    direction = np.array([29, 39]) / np.hypot(29, 39)
    expected = [0, 0, 0, *direction * 0.9**0.5, 0.05**0.5, 0.05**0.5]
    np.testing.assert_allclose(sums, expected)
    assert np.linalg.norm(sums) == pytest.approx(1)


@pytest.mark.parametrize("epsilon", [1, 8])
def test_the_noise_that_is_really_added_composes_to_the_stated_epsilon(epsilon, monkeypatch):
    """With noise of 1 on sums of 0, each round's result shows its deviation."""
    deviations = []

    class Sums(np.ndarray):
        def __add__(self, noise):
            deviations.append(float(noise[0]))
            return np.asarray(self) + noise

    monkeypatch.setattr(releasing, "round_sums", lambda *a: round_sums(*a).view(Sums))
    released(np.zeros((0, 4)), np.zeros(0, int), 3, noise_for(epsilon, DELTA), np.ones)
    accountant = dp_accounting.pld.PLDAccountant(value_discretization_interval=1e-3)
    for deviation in deviations:
        accountant.compose(dp_accounting.GaussianDpEvent(deviation))
    assert len(deviations) == len(ROUNDS)
    assert accountant.get_epsilon(DELTA) == pytest.approx(epsilon, abs=0.01)


def audited_epsilon(epsilon, loudness=1, canaries=100_000):
    """A lower bound at 99.9%, from hostile canaries that each have a class, and are in by a coin.

    The test's two error rates bound the Gaussian trade-off curve, and that bounds epsilon.
    """
    rng = RNG(0)
    points = 5.0 * rng.choice([-1, 1], (canaries, 1)) * np.array([1, 0])
    is_in = rng.random(canaries) < 0.5
    noise, normal = noise_for(epsilon, DELTA), lambda count: loudness * rng.standard_normal(count)
    release = released(points[is_in], np.flatnonzero(is_in), canaries, noise, normal)
    scores = 0.9 * release.sums[:, 0] * np.sign(points[:, 0]) + 0.05 * release.counts
    guessed = scores > 0.5
    found, false = (stats.binomtest(int(guessed[s].sum()), int(s.sum())) for s in (is_in, ~is_in))
    rates = found.proportion_ci(0.999).low, false.proportion_ci(0.999).high
    return epsilon_of([1 / (stats.norm.ppf(rates[0]) - stats.norm.ppf(rates[1]))], DELTA)


@pytest.mark.parametrize("epsilon", [1, 8])
def test_canaries_stay_under_epsilon_and_catch_a_broken_build(epsilon, monkeypatch):
    assert epsilon / 2 < audited_epsilon(epsilon) < epsilon
    assert audited_epsilon(epsilon, loudness=0.5) > epsilon
    monkeypatch.setattr(releasing, "clipped", lambda x: (x, np.linalg.norm(x, axis=1)))
    assert audited_epsilon(epsilon) > epsilon


def test_the_systems_noise_is_standard_normal_and_never_repeats():
    first, second = system_normal(50_000), system_normal(50_000)
    assert stats.kstest(first, "norm").pvalue > 1e-9 and not np.isin(first, second).any()


def clusters(sizes, width=64):
    rng = RNG(0)
    centre = rng.normal(size=width) / width**0.5
    means = centre + 0.3 * rng.normal(size=(len(sizes), width)) / width**0.5
    labels = np.repeat(np.arange(len(sizes)), sizes)
    return means, means[labels] + 0.1 * rng.normal(size=(len(labels), width)) / width**0.5, labels


def domain_at(noise, sizes, seed=1):
    means, points, labels = clusters(sizes)
    release = released(points, labels, len(sizes), noise, RNG(seed).standard_normal)
    return means, domain_of(release, "d", list(map(str, range(len(sizes)))), 0)


def test_with_little_noise_the_prototypes_are_the_classes_means():
    means, domain = domain_at(0.01, [50] * 4)
    assert np.linalg.norm(domain.prototypes - means, axis=1).max() < 0.05


def test_a_class_that_the_noise_drowns_is_left_at_the_centre():
    _, domain = domain_at(3, [2000, 2000, 0])
    first, second, drowned = np.linalg.norm(domain.offsets.vectors, axis=1)
    assert min(first, second) > 0.1 and drowned < 0.3 * first and domain.calibration.sharpness > 0
    assert domain_at(50, [5, 5, 5])[1].calibration.sharpness == 1e-6


@pytest.mark.parametrize("classes", [1, 3, 20])
def test_noise_alone_is_never_taken_for_classes(classes):
    for seed in range(200):
        _, domain = domain_at(300, [5] * classes, seed)
        assert domain.calibration.sharpness == 1e-6 and not domain.offsets.vectors.any()
