"""All that trains and is served: the backbone's heads, and what the kinds of task add to them."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, Self

import numpy as np

from comem_jax.backbones import Heads, image_embeddings, text_embeddings
from comem_jax.common.records import Encoder
from comem_jax.devices.compiling import Jitted
from comem_jax.features.sets import Pairs
from comem_jax.model.hubs import Hubs
from comem_jax.tasks.fusion import Fusion

_CHUNK = 256
_fuse = Jitted(Fusion.__call__)


class Model(NamedTuple):
    """The weights, as a pytree.

    Attributes:
        fusions: a head for each kind of task that needs one and has been met. Tasks share it, so
            the model is never told which task an example is from.
    """

    heads: Heads
    fusions: dict[str, Fusion]

    @classmethod
    def of(cls, params: Mapping[str, Any]) -> Self:
        """From modules by optimizer group."""
        return cls(params["student"], params.get("fusion", {}))

    @property
    def groups(self) -> dict[str, Any]:
        """The inverse of `of`."""
        return {"student": self.heads} | ({"fusion": self.fusions} if self.fusions else {})


class Predictor(NamedTuple):
    """A model, and what the outputs of each of its fusion heads stand for.

    Attributes:
        trunks: the model's own, if it has trained them. Its `Pairs` must then come from these.
        hubs: if set, retrieval ranks by the cosine less each item's discount.
    """

    model: Model
    labels: dict[str, tuple[str, ...]]
    trunks: Encoder | None = None
    hubs: Hubs | None = None

    def embedded(self, pairs: Pairs) -> tuple[np.ndarray, np.ndarray]:
        """Unit vectors for the images [N, J] and for the distinct texts."""
        heads = self.model.heads
        return image_embeddings(heads, pairs.images), text_embeddings(heads, pairs.texts)

    def logits(self, kind: str, pairs: Pairs) -> Iterator[np.ndarray]:
        """[n, labels] for each text with its image, a chunk at a time."""
        images, texts = self.embedded(pairs)
        rows = np.stack([pairs.caption_images, pairs.caption_texts], axis=1)
        for chunk in np.split(rows, range(_CHUNK, len(rows), _CHUNK)):
            image_rows, text_rows = np.resize(chunk, (_CHUNK, 2)).T
            logits = _fuse(self.model.fusions[kind], images[image_rows], texts[text_rows])
            yield np.asarray(logits)[: len(chunk), : len(self.labels[kind])]
