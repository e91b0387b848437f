"""Small random dual encoders, and what the plain path makes of a batch."""

import os
from functools import cache
from pathlib import Path

import jax
import numpy as np
from flax import nnx

from comem_jax.backbones.checkpoints.loading import FAMILIES
from comem_jax.backbones.compute import PLAIN
from comem_jax.backbones.layers import ModelShape, TowerShape
from comem_jax.backbones.preprocess import ImageRules
from comem_jax.backbones.tuning import TrunkInputs
from comem_jax.features import Encoder
from comem_jax.features.cache import FeatureCache

SMALL = ModelShape(
    image=TowerShape(16, 3, 2, 24, "gelu_pytorch_tanh", 1e-6),
    text=TowerShape(16, 2, 2, 24, "quick_gelu", 1e-5),
    image_size=13,  # not a multiple of the patch, as in some real checkpoints
    patch_size=4,
    vocabulary=30,
    context=7,
    embedding_width=16,
    end_token=None,
)


@cache
def random_case(kind, shape=SMALL):
    """A model with no weight at 0 or 1, its image rules, and four pairs."""
    family, rng, side = FAMILIES[kind], np.random.default_rng(0), shape.image_size

    def draw(path, leaf):
        name = jax.tree_util.keystr(path)
        spread = shape.image.width**-0.5 if "kernel" in name else 0.2
        return (rng.normal(0, spread, leaf.shape) + ("scale" in name)).astype(np.float32)

    model = jax.tree.map_with_path(draw, nnx.eval_shape(lambda: family.build(shape, nnx.Rngs(0))))
    pixels = rng.integers(256, size=(4, side, side, 3), dtype=np.uint8)
    tokens = rng.integers(shape.vocabulary, size=(4, shape.context), dtype=np.int32)
    pairs = TrunkInputs(pixels, tokens)
    return jax.device_put(model), ImageRules.from_settings({}, family, side), pairs


def plain_features(trunks, rules, pairs):
    """The pooled features of the whole pass, which skips nothing."""
    image, text = trunks["image"], trunks["text"]
    return (
        image.outputs(image.stem(rules.normalise(pairs.images), PLAIN), PLAIN).pooled,
        text.outputs(text.stem(pairs.tokens, PLAIN), pairs.tokens, PLAIN)[0],
    )


def encoder_of(backbone):
    """An encoder that caches nothing."""
    return Encoder(backbone, FeatureCache(Path(os.devnull), 0))


def trunks_of(model):
    return {"image": model.image_trunk, "text": model.text_trunk}


def relative_error(actual, expected):
    """Over all the leaves of two trees."""
    a, b = (np.concatenate([np.ravel(x) for x in jax.tree.leaves(t)]) for t in (actual, expected))
    return np.linalg.norm(a - b) / np.linalg.norm(b)
