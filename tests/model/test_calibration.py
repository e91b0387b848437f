import numpy as np
import pytest

from comem_jax.model.calibration import MATCH_PRIOR, fit_scale_and_bias


def test_the_refit_finds_the_true_log_odds_of_two_gaussians():
    rng, edges = np.random.default_rng(0), np.linspace(-1, 1, 401)
    counts = [np.histogram(rng.normal(mean, 0.05, 10**6), edges)[0] for mean in (0.0, 0.15)]
    scale, bias = fit_scale_and_bias([np.stack(counts)])
    assert scale == pytest.approx(0.15 / 0.05**2, rel=0.02)
    assert bias == pytest.approx(-scale * 0.075 + np.log(MATCH_PRIOR / (1 - MATCH_PRIOR)), abs=0.1)
    assert fit_scale_and_bias([np.stack([0 * counts[0], counts[1]])]) is None
