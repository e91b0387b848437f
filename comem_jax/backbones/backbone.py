"""A loaded model, with the rules for its inputs."""

import hashlib
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax
import numpy as np

from comem_jax.backbones.compute import PLAIN, Compute
from comem_jax.backbones.layers import ModelShape
from comem_jax.backbones.model import DualEncoder, Family
from comem_jax.backbones.preprocess import ImageRules, tokenize
from comem_jax.devices.compiling import float32_precision

PROBE = "A photo of 2 red boots, and it's raining!"  # stored fingerprints depend on this text


@dataclass(frozen=True)
class Backbone:
    """A pretrained dual encoder. Training copies its heads and never changes it.

    Attributes:
        config, image_settings: the checkpoint's transformers config and its image processor's.
        logit_scale, logit_bias: the checkpoint's own; the training loss has a separate scale.
        fingerprints: hashes of the weights of the "trunks" and of the "heads".
        compute: how the trunks run while they are frozen.
    """

    name: str
    family: Family
    model: DualEncoder
    shape: ModelShape
    config: Any
    image_settings: dict[str, Any]
    tokenizer: Any
    logit_scale: float
    logit_bias: float
    fingerprints: dict[str, str]
    compute: Compute = PLAIN

    @cached_property
    def image_rules(self) -> ImageRules:
        return ImageRules.from_settings(self.image_settings, self.family, self.shape.image_size)

    @cached_property
    def input_fingerprint(self) -> str:
        """A hash of how images and texts are prepared. Runs store it, so it must never change."""
        rules, ids = self.image_rules, tokenize(self.tokenizer, [PROBE], self.shape.context)
        numbers = np.hstack([rules.size, rules.resize, rules.resample, rules.mean, rules.std])
        vocabulary = sorted(self.tokenizer.get_vocab().items())
        described = ascii((numbers.astype(float).round(6).tolist(), ids.tolist(), vocabulary))
        return hashlib.sha256(described.encode()).hexdigest()[:24]

    @cached_property
    def feature_fingerprint(self) -> str:
        """A hash of all that decides the features at the cut, and of nothing above it."""
        inputs = (self.shape, self.image_rules, sorted(self.tokenizer.get_vocab().items()))
        described = ascii((self.fingerprints["trunks"], inputs))
        if self.compute.dtype != PLAIN.dtype:
            described += self.compute.dtype
        if jax.default_backend() != "cpu" and float32_precision() not in ("highest", "float32"):
            described += float32_precision()
        return hashlib.sha256(described.encode()).hexdigest()[:24]
