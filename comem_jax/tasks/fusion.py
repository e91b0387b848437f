"""The heads that matching and VQA add: from what is seen of a pair to a logit for each label."""

import copy
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from comem_jax.common.records import RULED_OUT

_FEWEST_SLOTS = 512
# These bring the centred inputs to a size of about 1, and the image's lower: it overfits sooner.
_IMAGE_GAIN, _TEXT_GAIN, _GLIMPSE_GAIN = 1.25, 2.5, 1.0
_LIKENESS = 10.0  # the logit scale at which an answer's text is compared with what is seen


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

    def __call__(self, images: jax.Array, texts: jax.Array, glimpse: Any = None) -> jax.Array:
        """Unit vectors [N, J] to logits [N, slots]. This head has no use for the `glimpse`."""
        images, texts, product = self._inputs(images, texts)
        mixed = images @ self.image[...] + texts @ self.text[...] + product @ self.product[...]
        return self._logits(jax.nn.gelu(mixed * images.shape[-1] ** 0.5 + self.hidden_bias[...]))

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

    def with_adapter(self, adapter: nnx.Module) -> Self:
        """A head whose centred embeddings first pass through a method's own module."""
        head: Any = copy.deepcopy(self)
        head.adapter = adapter
        return head

    def centred(self, images: jax.Array, texts: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Both embeddings less their centres."""
        image_centre, text_centre = jax.lax.stop_gradient(self.centres[...])[:2]
        images = jnp.zeros_like(images) if self.blind else _IMAGE_GAIN * (images - image_centre)
        return images, _TEXT_GAIN * (texts - text_centre)

    def _inputs(self, images: jax.Array, texts: jax.Array) -> tuple[jax.Array, ...]:
        """The `centred` embeddings after any adapter, and their dot product [N, 1]."""
        images, texts = self.centred(images, texts)
        if hasattr(self, "adapter"):
            images, texts = self.adapter(images, texts)
        return images, texts, (images * texts).sum(axis=-1, keepdims=True) / _IMAGE_GAIN

    def _logits(self, hidden: jax.Array, added: Any = 0) -> jax.Array:
        output = self.output[...]
        return jnp.where(self.in_use, hidden @ output[:-1] + output[-1] + added, RULED_OUT)

    def _with_output(self, output: np.ndarray) -> Self:
        head = copy.deepcopy(self)
        head.output = nnx.Param(output)
        return head


class AttendingFusion(Fusion):
    """A `Fusion` that also sees the pair's glimpse, and in which the text gates all that is seen.

    A label's logit has a share from its text too, which alike answers have in common. So an answer
    with few examples, or none, can still be given.

    Args:
        centres: [3, J], of which the last is a mean glimpse.

    Attributes:
        meanings: [slots, J] each label's text, which stays fixed; 0 where it says nothing.
    """

    def __init__(
        self, centres: np.ndarray, hidden: int, blind: bool, rng: np.random.Generator
    ) -> None:
        super().__init__(centres, hidden, blind, rng)
        width = centres.shape[1]
        self.glimpse = nnx.Param(_random(rng, width, hidden))
        self.gate = nnx.Param(_random(rng, width, hidden))
        self.to_meaning = nnx.Param(0.1 * _random(rng, hidden, width))
        self.meanings = nnx.Param(np.zeros((0, width), np.float32))

    def __call__(self, images: jax.Array, texts: jax.Array, glimpse: Any = None) -> jax.Array:
        """Unit vectors [N, J] to logits [N, slots]. Without a `glimpse`, the image stands in."""
        images, texts, product = self._inputs(images, texts)
        centre, gain = jax.lax.stop_gradient(self.centres[2]), images.shape[-1] ** 0.5
        glimpse = images if glimpse is None or self.blind else _GLIMPSE_GAIN * (glimpse - centre)
        seen = gain * (images @ self.image[...] + glimpse @ self.glimpse[...])
        said = gain * (texts @ self.text[...] + product @ self.product[...])
        gated = seen * (1 + gain * texts @ self.gate[...])
        hidden = jax.nn.gelu(gated + said + self.hidden_bias[...])
        wanted = hidden @ self.to_meaning[...] + _LIKENESS * (images + glimpse)
        return self._logits(hidden, wanted @ jax.lax.stop_gradient(self.meanings[...]).T)

    def with_meanings(self, meanings: np.ndarray) -> Self:
        """A head whose first labels have those `meanings` [labels, J]."""
        head, slots = copy.deepcopy(self), self.output[...].shape[1]
        head.meanings = nnx.Param(np.pad(meanings, [(0, slots - len(meanings)), (0, 0)]))
        return head

    def _with_output(self, output: np.ndarray) -> Self:
        return super()._with_output(output).with_meanings(np.asarray(self.meanings[...]))


def _random(rng: np.random.Generator, inputs: int, outputs: int) -> np.ndarray:
    return (rng.normal(size=(inputs, outputs)) * inputs**-0.5).astype(np.float32)
