"""The head that matching and VQA add: from an image's and a text's embedding to class logits."""

import copy
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

_RULED_OUT = -1e9
_FEWEST_SLOTS = 512
# These bring the centred inputs to a size of about 1, and the image's lower: it overfits sooner.
_IMAGE_GAIN, _TEXT_GAIN = 1.25, 2.5


class Fusion(nnx.Module):
    """A hidden layer over both embeddings and their dot product, with an output for each label.

    Outputs are allotted in powers of two, so that a growing vocabulary seldom makes the step
    compile again. One that is not in use has weights of exactly 0, and gets no gradient.

    Args:
        centres: [2, J] a mean image embedding and a mean text embedding, which stay fixed. Most of
            an embedding is that mean, and a head that had to learn so would need far more steps.
        blind: ignore the image. This is the control for what the text alone gives away.
    """

    def __init__(
        self, centres: np.ndarray, hidden: int, blind: bool, rng: np.random.Generator
    ) -> None:
        self.blind, width = blind, centres.shape[1]
        self.centres = nnx.Param(centres.astype(np.float32))
        self.image = nnx.Param(_random(rng, width, hidden))
        self.text = nnx.Param(_random(rng, width, hidden))
        self.product = nnx.Param(_random(rng, 1, hidden))
        self.hidden_bias = nnx.Param(np.zeros(hidden, np.float32))
        self.output = nnx.Param(np.zeros((hidden + 1, 0), np.float32))  # the last row is the bias

    def __call__(self, images: jax.Array, texts: jax.Array) -> jax.Array:
        """Unit vectors [N, J] to logits [N, slots]."""
        image_centre, text_centre = jax.lax.stop_gradient(self.centres[...])
        images = jnp.zeros_like(images) if self.blind else _IMAGE_GAIN * (images - image_centre)
        texts = _TEXT_GAIN * (texts - text_centre)
        product = (images * texts).sum(axis=-1, keepdims=True) / _IMAGE_GAIN
        mixed = images @ self.image[...] + texts @ self.text[...] + product @ self.product[...]
        hidden = jax.nn.gelu(mixed * images.shape[-1] ** 0.5 + self.hidden_bias[...])
        output = self.output[...]
        return jnp.where(self.in_use, hidden @ output[:-1] + output[-1], _RULED_OUT)

    @property
    def in_use(self) -> jax.Array:
        """[slots] whether each output stands for a label."""
        return (self.output[...] != 0).any(axis=0)

    def with_room_for(self, labels: int) -> Self:
        """A head that computes the same, and has a slot for each of that many labels."""
        slots = labels if labels <= 2 else max(_FEWEST_SLOTS, 1 << (labels - 1).bit_length())
        output = np.asarray(self.output[...])
        return self._with_output(np.pad(output, [(0, 0), (0, slots - output.shape[1])]))

    def with_labels(self, labels: int, rng: np.random.Generator) -> Self:
        """A head that has that many outputs in use. The new ones start near 0."""
        output = np.array(self.with_room_for(labels).output[...])
        used = int(self.in_use.sum())
        output[:, used:labels] = 0.01 * _random(rng, len(output), labels - used)
        return self._with_output(output)

    def _with_output(self, output: np.ndarray) -> Self:
        head = copy.deepcopy(self)
        head.output = nnx.Param(output)
        return head


def _random(rng: np.random.Generator, inputs: int, outputs: int) -> np.ndarray:
    return (rng.normal(size=(inputs, outputs)) * inputs**-0.5).astype(np.float32)
