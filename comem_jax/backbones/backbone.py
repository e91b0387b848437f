"""A loaded model, with the rules for its inputs."""

import hashlib
import json
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import jax
import numpy as np
from flax import nnx
from PIL import Image

from comem_jax.backbones.layers import ModelShape
from comem_jax.backbones.model import DualEncoder
from comem_jax.backbones.preprocess import ImageRules, tokenize


@dataclass(frozen=True)
class Backbone:
    """A pretrained dual encoder. Training copies its heads and never changes it.

    Attributes:
        logit_scale, logit_bias: the checkpoint's own; the training loss has a separate scale.
    """

    name: str
    model: DualEncoder
    shape: ModelShape
    image_rules: ImageRules
    tokenizer: Any
    logit_scale: float
    logit_bias: float

    def image_features(self, images: Sequence[Image.Image]) -> tuple[jax.Array, jax.Array]:
        """RGB images to pooled features [N, Di] and regions [N, P, Di] at the cut."""
        pixels = np.stack([self.image_rules.pixels(image) for image in images])
        return _run_image_trunk(self.model.image_trunk, pixels, self.image_rules, self.shape)

    def text_features(self, texts: Sequence[str]) -> jax.Array:
        """Raw text to features [N, Dt] at the cut."""
        ids = tokenize(self.tokenizer, texts, self.shape.context)
        return _run_text_trunk(self.model.text_trunk, ids)

    @cached_property
    def trunk_fingerprint(self) -> str:
        """A hash of all that decides the features at the cut, and of nothing above it."""
        vocabulary = sorted(self.tokenizer.get_vocab().items())
        digest = hashlib.sha256(
            json.dumps([str(self.shape), str(self.image_rules), vocabulary]).encode()
        )
        for weight in jax.tree.leaves(nnx.state((self.model.image_trunk, self.model.text_trunk))):
            digest.update(np.ascontiguousarray(weight).data)
        return digest.hexdigest()[:24]


@partial(jax.jit, static_argnames=("rules", "shape"))
def _run_image_trunk(
    trunk: Any, pixels: jax.Array, rules: ImageRules, shape: ModelShape
) -> tuple[jax.Array, jax.Array]:
    pooled, tokens = trunk(rules.normalise(pixels))
    side, grid = math.isqrt(shape.patches), math.isqrt(shape.regions)
    cells = np.arange(side) * grid // side
    members = (cells[:, None] * grid + cells).ravel() == np.arange(shape.regions)[:, None]
    return pooled, members / members.sum(axis=1, keepdims=True) @ tokens


@jax.jit
def _run_text_trunk(trunk: Any, ids: jax.Array) -> jax.Array:
    return trunk(ids)
