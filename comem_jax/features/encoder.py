"""Runs the frozen trunks, once for each image and text ever seen."""

import hashlib
import logging
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cached_property
from typing import TypeVar

import numpy as np

from comem_jax.backbones import Backbone
from comem_jax.common.display import printable
from comem_jax.data.examples import ImageSource
from comem_jax.data.images import decode_bytes, read_image_bytes
from comem_jax.devices import hosts
from comem_jax.devices.mesh import LocalDevices
from comem_jax.devices.progress import progress_bar
from comem_jax.features.cache import ArrayCache

logger = logging.getLogger(__name__)

T = TypeVar("T")


class FeatureExtractor:
    """Features at the cut, cached by the trunks' fingerprint and by content, never by file name.

    Attributes:
        encoded: how many images and texts have gone through a trunk.
    """

    def __init__(self, backbone: Backbone, cache: ArrayCache) -> None:
        self.backbone, self.cache = backbone, cache
        self.encoded, self._devices = 0, LocalDevices()

    @hosts.divided
    def images(self, sources: Sequence[ImageSource]) -> np.ndarray:
        """Pooled features [N, Di]."""
        features = np.empty((len(sources), self.backbone.shape.image.width), np.float32)
        self._fill_images(features, sources, "image")
        return features

    @hosts.divided
    def regions(self, sources: Sequence[ImageSource]) -> np.ndarray:
        """[N, P, Di] in 16 bits. Ask for these first: the pooled features then come free."""
        shape = self.backbone.shape
        regions = np.empty((len(sources), shape.regions, shape.image.width), np.float16)
        self._fill_images(regions, sources, "regions")
        return regions

    @hosts.divided
    def texts(self, texts: Sequence[str]) -> np.ndarray:
        """Features [N, Dt]."""
        features = np.empty((len(texts), self.backbone.shape.text.width), np.float32)
        missing = self._load(features, "text", [content_hash(text.encode()) for text in texts])
        size = self._devices.batch_size(on_a_cpu=16)
        for digests in self._batches(list(missing), size, "texts"):
            batch = padded([texts[missing[digest][0]] for digest in digests], size)
            encoded = np.asarray(self._on_devices.text_features(batch))
            for digest, feature in zip(digests, encoded, strict=False):
                self.cache.put(self._key("text", digest), feature)
                features[missing[digest]] = feature
        return features

    def inputs(self, images: Sequence[ImageSource], texts: Sequence[str]) -> None:
        """Frozen trunks never run in a step."""

    @cached_property
    def _on_devices(self) -> Backbone:
        model = self._devices.copies(self.backbone.model)
        return replace(self.backbone, model=model, place=self._devices.split)

    def _fill_images(self, result: np.ndarray, sources: Sequence[ImageSource], kind: str) -> None:
        missing = self._load(result, kind, [content_hash(read_image_bytes(s)) for s in sources])
        size, former_copies = self._devices.batch_size(), list[int]()
        for digests in self._batches(list(missing), size, "images"):
            some = [sources[missing[digest][0]] for digest in digests]
            contents = list(map(read_image_bytes, some))
            with ThreadPoolExecutor() as pool:  # files are read in order, and decoded in parallel
                images = list(pool.map(decode_bytes, contents, some))
            pooled, regions = self._on_devices.image_features(padded(images, size))
            encoded = {"image": np.asarray(pooled)}
            if kind == "regions":
                encoded["regions"] = np.asarray(regions, np.float16)
            # A file may have changed since it was looked up, so the key is of what was decoded.
            for row, (digest, now) in enumerate(
                zip(digests, map(content_hash, contents), strict=True)
            ):
                for name, values in encoded.items():
                    self.cache.put(self._key(name, now), values[row])
                result[missing[digest]] = encoded[kind][row]
                if now != digest:
                    logger.warning("%s changed while it was being read.", printable(some[row].name))
                    former_copies += missing[digest][1:]
        if former_copies:
            again = result[former_copies]
            self._fill_images(again, [sources[row] for row in former_copies], kind)
            result[former_copies] = again

    def _load(self, result: np.ndarray, kind: str, digests: list[str]) -> dict[str, list[int]]:
        """Fills the rows of `result` that are cached, and returns the others, by digest."""
        missing: dict[str, list[int]] = {}
        for row, digest in enumerate(digests):
            if (cached := self.cache.get(self._key(kind, digest))) is None:
                missing.setdefault(digest, []).append(row)
            else:
                result[row] = cached
        return missing

    def _batches(self, digests: list[str], size: int, unit: str) -> Iterator[list[str]]:
        if not digests:
            return
        with progress_bar(f"encoding {unit}", len(digests)) as bar:
            for start in range(0, len(digests), size):
                yield (batch := digests[start : start + size])
                self.encoded += len(batch)
                bar.update(len(batch))

    def _key(self, kind: str, digest: str) -> str:
        if kind == "text":  # two tokenizers may share a vocabulary, and not their rules
            kind += f"-{self.backbone.input_fingerprint[:8]}"
        # "cut" names the boundary between the frozen and the trained layers.
        return f"{self.backbone.feature_fingerprint}/cut/{kind}/{digest[:2]}/{digest[2:]}"


def content_hash(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:32]


def padded(items: list[T], size: int) -> list[T]:
    """Every batch has one size, so that each trunk compiles once."""
    return items + items[:1] * (size - len(items))
