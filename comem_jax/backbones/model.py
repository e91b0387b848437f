"""A dual encoder as two trunks and two heads. The trunks end at the *cut*, where replay enters."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import jax
from flax import nnx

from comem_jax.backbones.layers import ModelShape
from comem_jax.common.records import Array


def _unit(x: jax.Array) -> jax.Array:
    # With the floor inside the root, a zero vector (padding) has a finite gradient.
    return x * jax.lax.rsqrt((x * x).sum(-1, keepdims=True) + 1e-12)


class Heads(nnx.Module):
    """The paper's `g`: from features at the cut to unit vectors in the joint space."""

    def __init__(self, image: Any, text: Any) -> None:
        self.image, self.text = image, text

    def embed_images(self, features: Array) -> jax.Array:
        """[..., Di] to [..., E]."""
        return _unit(self.image(features))

    def embed_texts(self, features: Array) -> jax.Array:
        """[..., Dt] to [..., E]."""
        return _unit(self.text(features))


class DualEncoder(nnx.Module):
    """A whole image-text model.

    For training, a trunk also runs in pieces. `stem` embeds the input as states [B, L, D], with
    the layers named in `STEM`; `encoder` is the stack of blocks; and `pooled` takes states through
    that stack to the pooled feature, skipping whatever the feature does not depend on. An image
    trunk's `outputs` gives the patch tokens too.

    Attributes:
        image_trunk: normalised pixels [B, S, S, 3] to a pooled feature [B, Di] and patch tokens
            [B, patches, Di], both at the cut.
        text_trunk: token ids [B, L] to a pooled feature [B, Dt].
        heads: the layers above the cut.
    """

    def __init__(self, image_trunk: Any, text_trunk: Any, heads: Heads) -> None:
        self.image_trunk, self.text_trunk, self.heads = image_trunk, text_trunk, heads


@dataclass(frozen=True)
class Family:
    """What sets one kind of checkpoint apart.

    Attributes:
        build: makes the model, with random weights.
        embedding_width: reads the joint space's width from a transformers config.
        prefixes: our parameter paths to the checkpoint's; the first match wins.
        crops: whether images are centre-cropped when the checkpoint does not say.
        pixel_mean, pixel_std: the normalisation when the checkpoint does not say.
        has_bias: whether the logits have a bias as well as a scale.
    """

    build: Callable[[ModelShape, nnx.Rngs], DualEncoder]
    embedding_width: Callable[[Any], int]
    prefixes: Mapping[str, str]
    crops: bool
    pixel_mean: tuple[float, float, float]
    pixel_std: tuple[float, float, float]
    has_bias: bool
