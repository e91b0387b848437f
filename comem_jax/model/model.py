"""The one object that holds all that is trained and served."""

from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import jax

from comem_jax.backbones import Heads
from comem_jax.backbones.tuning import TrunkWeights
from comem_jax.model.classes import Classes, ClassPrompts

Params = dict[str, Any]  # weights by optimizer group
_NO_CLASSES = Classes()


class Model(NamedTuple):
    """What a run has learned. With the pretrained backbone, it is all that prediction needs.

    Attributes:
        heads: the layers of both towers above the cut.
        trunks: what has been trained below the cut; None if the trunks are frozen.
        task_heads: a head for each kind of task that needs one and has been met. A kind's tasks
            share it, so the model is never told which task an input is from.
        labels: what the outputs of each task head stand for. A jitted function gets a model
            without them, so that a new label does not make it compile again.
        classes: what it has learned from class labels. A jitted function gets `prompts` instead.
    """

    heads: Heads
    trunks: TrunkWeights | None = None
    task_heads: Mapping[str, Any] = {}
    labels: Mapping[str, tuple[str, ...]] = {}
    classes: Classes = _NO_CLASSES
    prompts: ClassPrompts | None = None

    @classmethod
    def of(cls, params: Params, labels: Mapping[str, tuple[str, ...]] | None = None) -> Self:
        """The inverse of `params`. Any other group, such as a method's own, is left out."""
        return cls(params["student"], params.get("trunks"), params.get("fusion", {}), labels or {})

    @property
    def params(self) -> Params:
        """The weights by optimizer group. Checkpoints store them under these names."""
        groups = {"student": self.heads, "trunks": self.trunks, "fusion": self.task_heads}
        return {name: weights for name, weights in groups.items() if weights}

    def with_params(self, params: Params) -> Self:
        """The same model with other weights."""
        return self.of(params, self.labels)._replace(classes=self.classes)

    @property
    def output_heads(self) -> dict[str, Any]:
        """The task heads, and the classes' embedded prompts, which act as one."""
        if not self.prompts:
            return dict(self.task_heads)
        embedded = self.prompts._replace(vectors=self.heads.embed_texts(self.prompts.vectors))
        return {**self.task_heads, "classification": embedded}

    def embed(self, pairs: Any) -> tuple[jax.Array, jax.Array]:
        """Unit vectors [N, J] for the `images` and for the `texts` of a batch of features."""
        return self.heads.embed_images(pairs.images), self.heads.embed_texts(pairs.texts)

    def cosines(self, pairs: Any) -> jax.Array:
        """[N, N] the cosine of each image of a batch, by rows, with each text."""
        images, texts = self.embed(pairs)
        return images @ texts.T

    def outputs(self, kind: str, pairs: Any) -> jax.Array:
        """What that kind's task head gives for each pair of a batch."""
        return self.output_heads[kind](*self.embed(pairs), **pairs.extras or {})
