"""The confined change against plain ridge regression, and what it spares."""

import jax
import numpy as np
import pytest

from comem_jax.backbones import image_embeddings, text_embeddings
from comem_jax.common.trees import named_arrays
from comem_jax.methods.comem.confining import confined, confined_change
from comem_jax.model.drift import moved
from tests.support import quick_config, read_stream
from tests.training.trainers import make_trainer, train


@pytest.mark.parametrize("rank", [3, 12, 99])
def test_it_is_ridge_regression_within_the_leading_directions(rank):
    rng = np.random.default_rng(0)
    inputs, change = rng.normal(1, 1, (12, 20)).astype("f"), rng.normal(size=(20, 5)).astype("f")
    basis = np.linalg.svd(inputs, full_matrices=False)[2][:rank].T
    seen, penalty = inputs @ basis, 0.3 * np.square(inputs - inputs.mean(0)).sum(1).mean()
    fit = np.linalg.solve(seen.T @ seen + penalty * np.eye(seen.shape[1]), seen.T @ inputs @ change)
    np.testing.assert_allclose(confined_change(change, inputs, 0.3, rank), basis @ fit, atol=1e-4)


def test_both_heads_keep_the_change_on_the_task_and_lose_most_of_it_elsewhere(tiny):
    rng, start = np.random.default_rng(0), tiny.model.heads
    end = jax.tree.map(lambda x: x + (x.ndim > 1) * rng.normal(0, 0.03, x.shape).astype("f"), start)
    own, other = rng.normal(size=(2, 6, 64)).astype("f")
    heads = confined(start, end, own, own, 1e-4, 6)
    for embed in (image_embeddings, text_embeddings):
        np.testing.assert_allclose(embed(heads, own), embed(end, own), atol=2e-3)
        whole, left = (np.linalg.norm(embed(h, other) - embed(start, other)) for h in (end, heads))
        assert left < 0.6 * whole


def test_a_protected_run_moves_only_the_matrices_and_in_few_directions(tiny, stream):
    run = train(make_trainer(tiny, quick_config(train__protection=0.3)), read_stream(stream)[:1])
    before, after = named_arrays(tiny.model.heads), named_arrays(run.model.heads)
    ranks = {name: np.linalg.matrix_rank(after[name] - before[name], 1e-5) for name in before}
    assert ranks == {name: 10 * ("kernel" in name) for name in before}  # 48 images, in fives


def test_a_move_is_the_sine_between_the_two_tables_of_cosines(tiny):
    rng, old = np.random.default_rng(0), tiny.model.heads
    new = jax.tree.map(lambda x: x + rng.normal(0, 0.02, x.shape).astype("f"), old)
    pairs = rng.normal(size=(30, 128)).astype("f")
    first, second = (
        (image_embeddings(h, pairs[:, :64]) @ text_embeddings(h, pairs[:, 64:]).T).ravel()
        for h in (old, new)
    )
    residual = second - np.polyval(np.polyfit(first, second, 1), first)
    assert moved(old, new, pairs, 64) == pytest.approx(100 * residual.std() / second.std(), 1e-3)
    assert moved(old, old, pairs, 64) == 0
