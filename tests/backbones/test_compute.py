"""Every fast path against the plain one, in value and gradient."""

from dataclasses import replace
from functools import cache
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from comem_jax import UserError
from comem_jax.backbones import Compute, Tuning, precision
from comem_jax.data.scenes.captioned import scene_task
from comem_jax.features import Feature
from tests.backbones.models import (
    SMALL,
    encoder_of,
    plain_features,
    random_case,
    relative_error,
    trunks_of,
)


def features_and_gradients(features, trunks):
    def objective(trunks):
        images, texts = features(trunks)
        return jnp.sin(images).sum() + jnp.sin(texts).sum(), (images, texts)

    return jax.jit(jax.grad(objective, has_aux=True))(trunks)[::-1]


@cache
def plain(kind, shape):
    model, rules, pairs = random_case(kind, shape)
    return features_and_gradients(lambda t: plain_features(t, rules, pairs), trunks_of(model))


def assert_matches_plain(kind, shape, compute, micro_batch=0):
    model, rules, pairs = random_case(kind, shape)
    tuning = Tuning(rules, compute, micro_batch=micro_batch)
    trained, frozen = tuning.split(model, np.random.default_rng(0))
    fast = features_and_gradients(lambda t: tuning.features(t, frozen, pairs), trained)
    assert {leaf.dtype for leaf in jax.tree.leaves(fast)} == {np.dtype("float32")}
    errors = [relative_error(*both) for both in zip(fast, plain(kind, shape), strict=True)]
    if compute.dtype == "float32":
        assert max(errors) < 1e-5
    else:
        assert 1e-4 < errors[0] < 0.02 and errors[1] < 0.05


@pytest.mark.parametrize(
    ("kind", "compute"),
    [
        ("siglip", Compute()),
        ("clip", Compute(remat=True)),
        ("siglip", Compute(unroll=True, remat=True)),
        ("siglip", Compute("bfloat16")),
        ("clip", Compute("bfloat16", unroll=True)),
    ],
    ids=str,
)
def test_a_fast_path_matches_the_plain_one(kind, compute):
    assert_matches_plain(kind, SMALL, compute)


def test_micro_batches_match_the_whole_batch():
    assert_matches_plain("clip", SMALL, Compute(), micro_batch=3)  # which does not divide it


@pytest.mark.skipif(not Compute.for_device().fused_attention, reason="needs a recent NVIDIA GPU")
@pytest.mark.parametrize(
    ("kind", "context", "changes"),
    [("siglip", 64, {}), ("clip", 77, {}), ("clip", 77, {"unroll": False, "remat": True})],
    ids=str,
)
def test_fused_attention_matches_at_the_real_sequence_lengths(kind, context, changes):
    image, text = (replace(tower, width=128) for tower in (SMALL.image, SMALL.text))
    shape = replace(SMALL, image=image, text=text, image_size=14 * 4, context=context)
    assert_matches_plain(kind, shape, replace(Compute.for_device(), **changes))


def test_remat_keeps_far_less_for_the_backward_pass():
    model, rules, pairs = random_case("siglip")

    def kept(compute):
        tuning = Tuning(rules, compute)
        trained, frozen = tuning.split(model, np.random.default_rng(0))
        backward = jax.eval_shape(
            lambda t: jax.vjp(lambda t: tuning.image_features(t, frozen, pairs.images), t)[1],
            trained,
        )
        return sum(leaf.size for leaf in jax.tree.leaves(backward))

    assert kept(Compute(remat=True)) < kept(Compute()) / 2


def test_a_weight_s_gradient_is_summed_in_float32():
    x = jnp.ones((1001, 2), jnp.bfloat16)  # bfloat16 has no 1001
    total = jax.grad(lambda *weights: precision.affine(x, *weights).sum(dtype=float), (0, 1))
    assert all((gradient == 1001).all() for gradient in total(jnp.eye(2), jnp.zeros(2)))


def test_frozen_features_in_bfloat16_are_close_and_cached_apart(tiny):
    half = replace(tiny, compute=Compute("bfloat16"))
    images = [scene_task("mosaic", train=1, val=0, test=0).train[0].image]
    fast, exact = (
        encoder.features(images, [Feature.IMAGE, Feature.REGIONS])
        | encoder.features(["a star"], [Feature.TEXT])
        for encoder in map(encoder_of, (half, tiny))
    )
    for feature, actual in fast.items():
        assert actual.dtype == feature.dtype and 0 < relative_error(actual, exact[feature]) < 0.02
    assert half.feature_fingerprint != tiny.feature_fingerprint


def test_the_float32_fingerprint_is_the_one_in_users_caches(tiny):
    assert tiny.feature_fingerprint == "689ca7df992605fc0003e1fa"
    assert (
        replace(tiny, compute=Compute(remat=True)).feature_fingerprint == "689ca7df992605fc0003e1fa"
    )


@pytest.mark.parametrize(
    ("platform", "capability", "dtype", "fused"),
    [
        ("cpu", "", "float32", False),
        ("tpu", "", "bfloat16", False),
        ("gpu", "7.5", "float32", False),
        ("gpu", "gfx942", "float32", False),
        ("gpu", "8.0", "bfloat16", True),
        ("gpu", "10.0", "bfloat16", True),
    ],
)
def test_each_device_gets_what_it_can_run(platform, capability, dtype, fused):
    compute = Compute.for_device(SimpleNamespace(platform=platform, compute_capability=capability))
    assert (compute.dtype, compute.fused_attention) == (dtype, fused)


@pytest.mark.parametrize("settings", [{"dtype": "float16"}, {"fused_attention": True}], ids=str)
def test_an_impossible_choice_is_refused(settings):
    with pytest.raises(UserError, match="bfloat16"):
        Compute(**settings)
