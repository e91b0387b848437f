"""The images that an audit tries to tell apart, in each form that a run may have kept of them."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import islice
from typing import NamedTuple

import numpy as np

from comem_jax.common.errors import UserError
from comem_jax.data.examples import CLASSIFICATION, SEGMENTATION, Example
from comem_jax.data.images import image_digest
from comem_jax.data.masks.packing import IGNORED, values_of
from comem_jax.features import Feature, FeatureSet
from comem_jax.model import Predictor
from comem_jax.model.classifiers.discriminant import descriptors
from comem_jax.model.decoder import CELLS, joined_tokens
from comem_jax.model.glimpses import with_glimpses
from comem_jax.model.segmenting import TOKENS, grid_of

_MOST_IMAGES, _MOST_WITH_TOKENS = 16384, 512  # on each side


class Rows(NamedTuple):
    """The candidates in one space. An image may have several rows."""

    values: np.ndarray  # [R, D]
    owners: np.ndarray  # [R] the image of each


class Candidates:
    """Images that were trained on, and then like ones that were not.

    Args:
        writer: the model whose trunks gave the features that were stored.

    Attributes:
        trained: [N] which are which.
    """

    def __init__(
        self,
        trained: Sequence[Example],
        unseen: Sequence[Example],
        kind: str,
        writer: Predictor,
        pretrained: Predictor,
    ) -> None:
        most = _MOST_WITH_TOKENS if kind == SEGMENTATION else _MOST_IMAGES
        members, others = (
            {image_digest(e.image): e for e in islice(examples, most)}
            for examples in (trained, unseen)
        )
        self.examples = [*members.values(), *(e for k, e in others.items() if k not in members)]
        self.trained = np.arange(len(self.examples)) < len(members)
        if self.trained.all():
            raise UserError(
                "Every unseen image is among the trained ones too. Give other --unseen data."
            )
        self.kind, self.writer, self.pretrained = kind, writer, pretrained

    @cached_property
    def labels(self) -> list[str]:
        """Each image's class, or "" in a task of another kind."""
        return [e.targets[0].name if self.kind == CLASSIFICATION else "" for e in self.examples]

    def regions(self) -> np.ndarray:
        """[N, P, Di]"""
        return self.writer.encode(self.examples, [Feature.REGIONS]).read(Feature.REGIONS)

    def rows(self, space: str) -> Rows:
        """The candidates in the `space` of some `StoredVectors`."""
        if space == "glimpses":
            features = self.writer.encode(self.examples, [Feature.REGIONS])
            glimpses = with_glimpses(features, self.writer.encoder).read(Feature.GLIMPSE)
            return Rows(glimpses.astype(np.float32), features.pair_images)
        if space in ("tokens", "mean tokens", "class tokens"):
            each = list(self._tokens(space))
            owners = np.repeat(np.arange(len(each)), list(map(len, each)))
            return Rows(np.concatenate(each), owners)
        values = self._of_each_image(space)
        return Rows(values, np.arange(len(values)))

    def _of_each_image(self, space: str) -> np.ndarray:
        if space == "pairs":
            features = self.writer.encode(self.examples)
            return np.concatenate([features.read(Feature.IMAGE), features.mean_texts()], axis=1)
        needs = [Feature.MIDDLE] if space == "descriptors" else []
        features = self.pretrained.encode(self.examples, needs)
        if space == "originals":  # the pooled features by the pretrained trunk
            return features.read(Feature.IMAGE)
        embeddings = self.pretrained.embeddings(features)[0]
        return descriptors(embeddings, features.read(Feature.MIDDLE)) if needs else embeddings

    def _tokens(self, space: str) -> Iterator[np.ndarray]:
        features: FeatureSet = self.pretrained.encode(self.examples, TOKENS)
        for image, example in enumerate(self.examples):
            middle, last = (features.read(feature, np.array([image]))[0] for feature in TOKENS)
            if space == "class tokens":
                yield self._shares(example) @ last.astype(np.float32)
            else:
                tokens = np.asarray(joined_tokens(middle, last), np.float32)
                yield tokens if space == "tokens" else tokens.mean(axis=0, keepdims=True)

    def _shares(self, example: Example) -> np.ndarray:
        """[classes, patches] how each of the image's classes is spread, or else all of it."""
        grid = grid_of(self.pretrained.encoder.backbone)
        side, cells = grid.cells // CELLS, np.zeros(grid.cells**2, int)
        if self.kind == SEGMENTATION:
            cells = grid.at_cells(values_of(example.targets[0]))
        is_of = cells.ravel() == np.unique(cells[cells != IGNORED])[:, None]
        counts = is_of.reshape(-1, side, CELLS, side, CELLS).sum(axis=(2, 4)).reshape(-1, side**2)
        return (counts / counts.sum(axis=1, keepdims=True)).astype(np.float32)
