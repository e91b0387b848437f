"""Runs the trunks, frozen or tuned, on each image and text whose features are not yet known."""

import copy
import logging
import tempfile
from collections.abc import Collection, Iterator, Sequence
from typing import Any, Self

import numpy as np

from comem_jax.backbones import Backbone, Tuning
from comem_jax.backbones.tuning import TrunkWeights
from comem_jax.common.display import printable
from comem_jax.data.examples import ImageSource
from comem_jax.data.images import read_image_bytes
from comem_jax.devices import hosts
from comem_jax.devices.prefetch import ahead
from comem_jax.devices.progress import progress_bar
from comem_jax.features.cache import ArrayCache, content_hash
from comem_jax.features.passes import Feature, image_pass, text_pass
from comem_jax.features.trunks import DividedTrunks, padded

logger = logging.getLogger(__name__)

Columns = dict[Feature, np.ndarray]  # each with a row for each image, or for each text


class Encoder:
    """Turns images and texts into features, with one set of weights that never changes.

    It starts with the pretrained trunks, whose features are cached on disk by content.
    `with_trunks` gives an encoder for trunks that have been trained.

    Attributes:
        tunable: how a run divides the trunks to train them; None if it leaves them frozen.
        encoded: how many images and texts this encoder has run through a trunk.
    """

    def __init__(
        self, backbone: Backbone, cache: ArrayCache, tunable: DividedTrunks | None = None
    ) -> None:
        self.backbone, self.cache, self.tunable = backbone, cache, tunable
        self.encoded = 0
        self._trunks = DividedTrunks(
            backbone, cache, Tuning(backbone.image_rules, backbone.compute)
        )
        self._weights, self._is_tuned = self._trunks.initial, False
        self._recent: dict[str, np.ndarray] | None = None
        self._prompts: dict[str, np.ndarray] = {}
        self._on_devices: dict[str | bool, Any] = {}

    def with_trunks(self, weights: TrunkWeights | None, remember: bool = False) -> Self:
        """An encoder for the trained part of the trunks; this one, if there is no such part.

        Args:
            remember: keep the pooled features in RAM, as the cache cannot hold a tuned trunk's.
        """
        if weights is None or self.tunable is None:
            return self
        other = copy.copy(self)
        other._trunks, other._weights, other._is_tuned = self.tunable, weights, True
        other._recent, other._on_devices, other.encoded = {} if remember else None, {}, 0
        other._prompts = {}
        return other

    def images(self, sources: Sequence[ImageSource], is_query: bool = False) -> np.ndarray:
        """The pooled features [N, Di]."""
        return self.features(sources, [Feature.IMAGE], is_query)[Feature.IMAGE]

    def texts(self, texts: Sequence[str], is_query: bool = False) -> np.ndarray:
        """The pooled features [N, Dt]."""
        return self.features(texts, [Feature.TEXT], is_query)[Feature.TEXT]

    def prompts(self, texts: Sequence[str]) -> np.ndarray:
        """The same for the classes' prompts, which are asked for often, and so are kept in RAM."""
        if new := [text for text in dict.fromkeys(texts) if text not in self._prompts]:
            self._prompts.update(zip(new, self.texts(new), strict=True))
        return np.stack([self._prompts[text] for text in texts])

    def features(
        self, items: Sequence[Any], wanted: Collection[Feature], is_query: bool = False
    ) -> Columns:
        """The `wanted` features of images, or of texts, from at most one pass over each.

        Args:
            is_query: let a few items run as a short batch. That is quicker, but it rounds in its
                own way, so the result is not cached and must not be trained on.
        """
        parts = hosts.in_shares(lambda share: self._of_share(share, wanted, is_query), items)
        if len(parts) == 1:
            return parts[0]
        return {feature: np.concatenate([part[feature] for part in parts]) for feature in wanted}

    def _of_share(
        self, items: Sequence[Any], wanted: Collection[Feature], is_query: bool
    ) -> Columns:
        columns = {feature: self._new_column(feature, len(items)) for feature in wanted}
        are_texts = any(feature.is_of_texts for feature in wanted)
        missing: dict[str, list[int]] = {}  # the rows that have each content
        for row, item in enumerate(items):
            if not self._load(columns, row, digest := content_hash(_content(item, are_texts))):
                missing.setdefault(digest, []).append(row)

        firsts, former_copies = [items[rows[0]] for rows in missing.values()], list[int]()
        results = self._run(firsts, wanted, are_texts, is_query)
        for (digest, rows), (now, features) in zip(missing.items(), results, strict=True):
            for feature, column in columns.items():
                column[rows] = features[feature]
            if now != digest:
                logger.warning(
                    "%s changed while it was being read.", printable(items[rows[0]].name)
                )
                former_copies += rows[1:]
        if former_copies:
            again = self._of_share([items[row] for row in former_copies], wanted, is_query)
            for feature, column in columns.items():
                column[former_copies] = again[feature]
        return columns

    def _run(
        self, items: list[Any], wanted: Collection[Feature], are_texts: bool, is_query: bool
    ) -> Iterator[tuple[str, Columns]]:
        """Encodes and stores each item. It yields the hash of what was read, and the features."""
        if not items:
            return
        trunks, devices = self._trunks, self._trunks.devices
        size = devices.batch_size(16 if are_texts and not self._is_tuned else 8)
        if is_short := is_query and devices.short_batch_size(len(items)) < size:
            size = devices.short_batch_size(len(items))
        # What goes to the cache always comes from the whole pass, so that its bits never vary.
        pooled_only = (is_short or self._is_tuned) and all(f.is_pooled for f in wanted)
        cached = trunks.caches_lower_blocks and not is_short and Feature.MIDDLE not in wanted

        def prepared(some: list[Any]) -> tuple[list[bytes], Any]:
            contents, batch = [_content(item, are_texts) for item in some], padded(some, size)
            if are_texts:
                return contents, devices.split(trunks.text_inputs(batch, cached))
            return contents, devices.split(
                trunks.image_inputs(batch, padded(contents, size), cached)
            )

        run, tower = (text_pass, "text") if are_texts else (image_pass, "image")
        if (layout := tower if is_short else cached) not in self._on_devices:
            frozen = trunks.frozen_in_step if cached else trunks.frozen
            tuning, weights = trunks.tuning, (self._weights, frozen)
            if is_short:
                tuning, weights = trunks.for_queries(self._weights, tower)
            self._on_devices[layout] = tuning, devices.copies(weights)
        tuning, weights = self._on_devices[layout]
        batches = (prepared(items[start : start + size]) for start in range(0, len(items), size))
        with progress_bar(f"encoding {tower}s", len(items), hidden=is_short) as bar:
            for contents, inputs in ahead(batches):
                outputs = run(tuning, self.backbone.shape, pooled_only, weights, inputs)
                kept = {
                    f: np.asarray(outputs[f], f.dtype)
                    for f in outputs
                    if f in wanted or f.is_pooled
                }
                for row, digest in enumerate(map(content_hash, contents)):
                    features = {feature: values[row] for feature, values in kept.items()}
                    if not is_short:
                        self._store(features, digest)
                    yield digest, features
                self.encoded += len(contents)
                bar.update(len(contents))

    def _new_column(self, feature: Feature, count: int) -> np.ndarray:
        shape = (count, *feature.shape(self.backbone.shape))
        if count and feature in (Feature.PATCHES, Feature.TOKENS):  # too large to keep in RAM
            with tempfile.TemporaryFile() as file:
                return np.memmap(file, feature.dtype, "w+", shape=shape)
        return np.empty(shape, feature.dtype)

    def _load(self, columns: Columns, row: int, digest: str) -> bool:
        """Fills one row with what is stored, and says whether all of it was there."""
        get = (self._recent or {}).get if self._is_tuned else self.cache.get
        for feature, column in columns.items():
            if (stored := get(self._key(feature, digest))) is None:
                return False
            column[row] = stored
        return True

    def _store(self, features: Columns, digest: str) -> None:
        for feature, values in features.items():
            if not self._is_tuned:
                self.cache.put(self._key(feature, digest), values)
            elif self._recent is not None and feature.is_pooled:
                self._recent[self._key(feature, digest)] = values

    def _key(self, feature: Feature, digest: str) -> str:
        # Two tokenizers may share a vocabulary, and not their rules.
        rules = f"-{self.backbone.input_fingerprint[:8]}" if feature.is_of_texts else ""
        return f"{self.backbone.feature_fingerprint}/cut/{feature}{rules}/{digest[:2]}/{digest[2:]}"


def _content(item: Any, is_text: bool) -> bytes:
    return item.encode() if is_text else read_image_bytes(item)
