"""Each loss, given padded input, against a naive NumPy version that only sees the real rows."""

from itertools import combinations, permutations

import jax
import numpy as np
import pytest
from scipy import optimize, special

from comem_jax import losses
from comem_jax.losses.coverage import hull_distances
from tests.support import unit_vectors

ROWS = np.array([True, False, True, True, True, False, True])
COLUMNS = np.array([True, True, False, True, True])


@pytest.fixture(params=range(3))
def rng(request):
    return np.random.default_rng(request.param)


def padded(array, mask, axis=0):
    """`array` with large rubbish where `mask` is False."""
    shape = [1] * array.ndim
    shape[axis] = len(mask)
    return np.where(mask.reshape(shape), array, 50 * array + 7).astype(np.float32)


def kl(target, logits):
    p, q = special.softmax(target), special.softmax(logits)
    return np.sum(p * np.log(p / q))


def test_info_nce_leaves_out_padding_and_false_negatives(rng):
    images, texts = unit_vectors(rng, 2, 7, 6)
    groups, real = np.array([0, 1, 2, 0, 3, 3, 4]), np.flatnonzero(ROWS)
    expected = []
    for queries, items in ((images, texts), (texts, images)):
        for i in real:
            rivals = [j for j in real if j == i or groups[j] != groups[i]]
            total = sum(np.exp(5 * queries[i] @ items[j]) for j in rivals)
            expected.append(-np.log(np.exp(5 * queries[i] @ items[i]) / total))
    alike = groups[:, None] == groups
    found = jax.jit(losses.info_nce)(padded(images, ROWS), padded(texts, ROWS), ROWS, alike, 5.0)
    assert found == pytest.approx(np.mean(expected), rel=1e-5)


def test_logit_distillation(rng):
    teacher, student = rng.normal(size=(2, 7, 5))
    expected = np.mean([kl(teacher[i, COLUMNS], student[i, COLUMNS]) for i in np.flatnonzero(ROWS)])
    inputs = [padded(padded(x, ROWS), COLUMNS, axis=1) for x in (teacher, student)]
    assert losses.logit_distillation(*inputs, ROWS, COLUMNS) == pytest.approx(expected, rel=1e-5)


def test_similarity_distillation_goes_both_ways(rng):
    teacher, student = rng.normal(size=(2, 7, 7))
    old, new = teacher[ROWS][:, ROWS], student[ROWS][:, ROWS]
    expected = np.mean([*map(kl, old, new), *map(kl, old.T, new.T)])
    inputs = [padded(padded(x, ROWS), ROWS, axis=1) for x in (teacher, student)]
    assert losses.similarity_distillation(*inputs, ROWS) == pytest.approx(expected, rel=1e-5)


def test_feature_distillation_and_relative_error(rng):
    first, second = rng.normal(size=(2, 7, 6))
    expected = np.mean(
        [np.sum((a - b) ** 2) for a, b in zip(first[ROWS], second[ROWS], strict=True)]
    )
    inputs = padded(first, ROWS), padded(second, ROWS), ROWS
    assert losses.feature_distillation(*inputs) == pytest.approx(expected, rel=1e-5)
    size = np.mean([b @ b for b in second[ROWS]])
    assert losses.relative_error(*inputs) == pytest.approx(expected / size, rel=1e-5)


@pytest.mark.parametrize("concepts", [5, 30])
def test_entropy_is_over_the_eight_likeliest(rng, concepts):
    logits, mask = rng.normal(size=(4, concepts)), np.arange(concepts) != 2
    best = special.softmax(np.sort(logits[:, mask])[:, -8:], axis=1)
    found = losses.candidate_entropy(padded(logits, mask, axis=1), mask)
    np.testing.assert_allclose(found, -(best * np.log(best)).sum(1), rtol=1e-5)


def test_product_of_experts(rng):
    logits, expected = rng.normal(size=(3, 7, 5)), []
    for whole, first, second in logits[:, ROWS][:, :, COLUMNS].swapaxes(0, 1):
        product = np.log(special.softmax(first) * special.softmax(second))
        expected.append(kl(whole, product) + kl(product, whole))
    inputs = padded(padded(logits, ROWS, axis=1), COLUMNS, axis=2)
    found = losses.product_of_experts(*inputs, ROWS, COLUMNS)
    assert found == pytest.approx(np.mean(expected), rel=1e-5)


def test_relation_contrast(rng):
    positive, negatives = rng.normal(size=(3, 4)), rng.normal(size=(3, 4, 5))
    edges, usable = rng.random((3, 4)) < 0.7, rng.random((3, 4, 5)) < 0.6
    expected = [
        np.log(1 + np.exp(negatives[edge][usable[edge]] - positive[edge]).sum())
        for edge in zip(*np.nonzero(edges), strict=True)
    ]
    found = losses.relation_contrast(
        np.where(edges, positive, -99), np.where(usable, negatives, 99), edges, usable
    )
    assert found == pytest.approx(np.mean(expected), rel=1e-5)


def median_square_distance(points):
    return np.median([np.sum((a - b) ** 2) for a, b in combinations(points, 2)])


@pytest.mark.parametrize("weight", [0.0, 0.5])
def test_relation_mmd(rng, weight):
    samples, anchors = rng.normal(size=(4, 6)) + 1, rng.normal(size=(7, 6))
    sample_phi, anchor_phi = rng.normal(size=(4, 2)), rng.normal(size=(7, 2))
    eta, eta_phi = median_square_distance(anchors[ROWS]), median_square_distance(anchor_phi[ROWS])
    xs = list(zip(samples, sample_phi, strict=True))
    ys = list(zip(anchors[ROWS], anchor_phi[ROWS], strict=True))

    def k(u, v):
        return np.exp(
            -np.sum((u[0] - v[0]) ** 2) / eta - weight * np.sum((u[1] - v[1]) ** 2) / eta_phi
        )

    expected = (
        np.mean([k(u, v) for u, v in permutations(xs, 2)])
        + np.mean([k(u, v) for u in ys for v in ys])
        - 2 * np.mean([k(u, v) for u in xs for v in ys])
    )
    found = jax.jit(losses.relation_mmd)(
        samples, padded(anchors, ROWS), ROWS, sample_phi, padded(anchor_phi, ROWS), weight
    )
    assert found == pytest.approx(expected, abs=1e-5)


def test_sinkhorn_divergence(rng):
    samples, anchors = rng.normal(size=(4, 6)) + 0.5, rng.normal(size=(7, 6))
    unit = median_square_distance(anchors[ROWS])

    def transport(xs, ys):
        kernel = np.exp(-((xs[:, None] - ys) ** 2).sum(-1) / unit / 0.1)
        v = np.ones(len(ys))
        for _ in range(5000):
            u = 1 / (kernel @ v / len(ys))
            v = 1 / (u @ kernel / len(xs))
        return 0.1 * (np.log(u).mean() + np.log(v).mean())

    real = anchors[ROWS]
    expected = transport(samples, real) - (transport(samples, samples) + transport(real, real)) / 2
    found = jax.jit(losses.sinkhorn_divergence)(samples, padded(anchors, ROWS), ROWS)
    assert found == pytest.approx(expected, rel=2e-3)


def test_hull_distance_and_margin(rng):
    samples, anchors = rng.normal(size=(4, 6)) + 3, rng.normal(size=(7, 6)) + 3
    real = anchors[ROWS]

    def distance(point):
        return optimize.minimize(
            lambda weights: np.linalg.norm(point - weights @ real),
            np.full(len(real), 1 / len(real)),
            bounds=[(0, 1)] * len(real),
            constraints={"type": "eq", "fun": lambda weights: weights.sum() - 1},
        ).fun

    expected = np.array([*map(distance, samples)]) / np.sqrt(np.mean([a @ a for a in real]))
    found = jax.jit(losses.hull_distance)(samples, padded(anchors, ROWS), ROWS)
    np.testing.assert_allclose(found, expected, atol=1e-3)
    mask, margin = np.array([True, True, False, True]), np.median(expected)
    excess = np.maximum(expected - margin, 0)[mask].mean()
    assert losses.support_hull(found, mask, margin) == pytest.approx(excess, abs=1e-3)


@pytest.mark.parametrize("count", [1, 5, 40])
def test_the_hosts_hull_distances_are_the_devices(rng, count):
    features, anchors = (rng.normal(size=(n, 16)).astype("f") + 1 for n in (30, count))
    expected = jax.jit(losses.hull_distance)(features, anchors, np.ones(count, bool))
    np.testing.assert_allclose(hull_distances(features, anchors), expected, atol=1e-5)
    assert losses.coverage_radius(features, anchors) == pytest.approx(
        float(expected.max()), abs=1e-5
    )


def test_the_hull_is_not_a_cone():
    anchors, mask = np.eye(2, dtype=np.float32), np.ones(2, bool)
    found = losses.hull_distance(np.array([[0.5, 0.5], [1.5, 1.5]]), anchors, mask)
    np.testing.assert_allclose(found, [0, 2**0.5], atol=1e-4)


DEGENERATE = {
    "info_nce": lambda x, m: losses.info_nce(x, x, m, m[:, None] & m, 5.0),
    "logits": lambda x, m: losses.logit_distillation(2 * x, x, m, m),
    "similarity": lambda x, m: losses.similarity_distillation(2 * x, x, m),
    "features": lambda x, m: losses.feature_distillation(2 * x, x, m),
    "relative": lambda x, m: losses.relative_error(2 * x, x, m),
    "poe": lambda x, m: losses.product_of_experts(x, x, x, m, m),
    "relation": lambda x, m: losses.relation_contrast(
        x[:1], x[None], m[None], (m[:, None] & m)[None]
    ),
    "mmd": lambda x, m: losses.relation_mmd(x, x, m, 0 * x, 0 * x, 0.5),
    "sinkhorn": lambda x, m: losses.sinkhorn_divergence(x, jax.lax.stop_gradient(x), m),
    "hull": lambda x, m: losses.hull_distance(x, jax.lax.stop_gradient(x), m).sum(),
}


@pytest.mark.parametrize("name", DEGENERATE)
def test_all_padding_costs_nothing_and_one_row_stays_finite(name):
    run = jax.jit(jax.value_and_grad(DEGENERATE[name]))
    x = np.random.default_rng(0).normal(size=(4, 4)).astype(np.float32)
    for points in (x, 0 * x):
        value, gradient = run(points, np.zeros(4, bool))
        assert value == 0 and not gradient.any()
        value, gradient = run(points, np.arange(4) == 0)
        assert np.isfinite(value) and np.isfinite(gradient).all()
