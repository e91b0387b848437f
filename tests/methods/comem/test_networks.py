import jax
import numpy as np
import pytest
from scipy import special

from comem_jax.methods.comem.aggregator import Aggregator
from comem_jax.methods.comem.generator import Generator
from comem_jax.methods.comem.relations import EdgeAnchors, RelationMaps
from tests.support import unit_vectors


def shaken(module, rng):
    return jax.tree.map(lambda x: (x + 0.3 * rng.normal(size=x.shape)).astype("f"), module)


def test_the_aggregator_is_equation_8_over_the_unmasked_part():
    rng = np.random.default_rng(0)
    net = shaken(Aggregator(width=9, rank=4, hidden=5, rng=rng), rng)
    nodes, edges = unit_vectors(rng, 2, 4, 9), unit_vectors(rng, 2, 3, 3, 9)
    node_mask = np.array([[1, 0, 1, 1], [0, 0, 0, 0]], bool)
    edge_mask = np.array([[1, 1, 0], [0, 0, 0]], bool)
    summary = net(nodes, node_mask, edges, edge_mask)

    ts, triplets = nodes[0, node_mask[0]], edges[0, edge_mask[0]]
    us = 3 * ts @ net.node_projection[...]
    vs = np.asarray(net.edge_encoder(3 * triplets.reshape(2, -1))) @ net.edge_projection[...]
    g_u, g_e = special.softmax(us @ net.node_query[...]), special.softmax(vs @ net.edge_query[...])
    text = g_u @ ts + g_e @ triplets.mean(1)
    np.testing.assert_allclose(summary.condition[0], g_u @ us + g_e @ vs, atol=1e-4)
    np.testing.assert_allclose(summary.text[0], text / np.linalg.norm(text), atol=1e-5)
    assert not summary.condition[1].any() and not summary.text[1].any()


@pytest.mark.parametrize("span_noise", [True, False])
def test_a_new_generator_is_the_anchors_own_gaussian(span_noise):
    rng = np.random.default_rng(0)
    anchors, mask = rng.normal(size=(1, 5, 6)).astype("f"), np.array([[1, 1, 0, 1, 0]], bool)
    generator, inputs = Generator(4, 5, 6, span_noise, rng), (np.ones((1, 4)), anchors, mask)
    noise = np.asarray(generator.noise(*inputs, jax.random.key(0), 40_000))[0]

    covariance = np.cov(anchors[mask].T, bias=True)
    expected = covariance if span_noise else np.diag(covariance.diagonal())
    np.testing.assert_allclose(generator.mean(*inputs)[0], anchors[mask].mean(0), atol=1e-6)
    np.testing.assert_allclose(np.cov(noise.T), expected, atol=0.03)
    assert np.linalg.matrix_rank(noise[:50], tol=1e-3) == (2 if span_noise else 6)


def test_a_trained_generator_depends_on_its_condition():
    rng = np.random.default_rng(0)
    generator, key = shaken(Generator(4, 5, 6, True, rng), rng), jax.random.key(0)
    anchors = rng.normal(size=(1, 5, 6)), np.ones((1, 5), bool)
    first, second = ((h, *anchors) for h in rng.normal(size=(2, 1, 4)))
    assert not np.allclose(generator.mean(*first), generator.mean(*second))
    assert not np.allclose(generator.noise(*first, key, 2), generator.noise(*second, key, 2))


def test_an_edge_anchor_starts_midway_between_its_ends():
    rng = np.random.default_rng(0)
    ends = rng.normal(size=(3, 2, 6)).astype("f")
    np.testing.assert_allclose(EdgeAnchors(6, 4, rng)(ends), ends.mean(1), atol=1e-6)


def test_probes_give_the_trilinear_score_of_equation_16():
    rng = np.random.default_rng(0)
    maps = shaken(RelationMaps(relations=3, width=6, rank=2, rng=rng), rng)
    image, head, tail = unit_vectors(rng, 3, 6)
    matrix = np.eye(6) + maps.left[...][2] @ maps.right[...][2].T
    probe = maps.probes(head.reshape(1, 1, 1, 6), np.array([[2]]), tail.reshape(1, 1, 1, 6))
    expected = (matrix @ image) @ head + (matrix.T @ image) @ tail
    assert probe.ravel() @ image == pytest.approx(expected, abs=1e-5)
