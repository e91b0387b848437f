"""Features at the cut when the trunks train: the frozen blocks are cached, and the rest run."""

import copy
from collections.abc import Callable, Hashable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, Self

import jax
import numpy as np
from ml_collections import ConfigDict

from comem_jax.backbones import Backbone, Compute, Tuning
from comem_jax.backbones.backbone import region_means
from comem_jax.backbones.flops import pair_flops
from comem_jax.backbones.preprocess import tokenize
from comem_jax.backbones.tuning import Trained, TrunkInputs, lora_rank_within
from comem_jax.common.randomness import Seeds
from comem_jax.data.examples import ImageSource
from comem_jax.data.images import decode_bytes, read_image_bytes
from comem_jax.devices import hosts
from comem_jax.devices.compiling import Jitted
from comem_jax.devices.mesh import LocalDevices
from comem_jax.devices.prefetch import ahead
from comem_jax.devices.progress import progress_bar
from comem_jax.features.cache import ArrayCache
from comem_jax.features.encoder import content_hash, padded


def tuning_of(config: ConfigDict, backbone: Backbone) -> Tuning:
    trunk, blocks = config.trunk, config.trunk.blocks or None
    compute = Compute() if trunk.float32 else Compute.for_device()
    compute = replace(compute, remat=trunk.remat)
    rank = trunk.lora_rank if config.tune == "lora" else 0
    if rank and trunk.lora_millions:
        rank = lora_rank_within(int(trunk.lora_millions * 1e6), backbone.shape, blocks)
    return Tuning(backbone.image_rules, compute, blocks, rank, trunk.micro_batch)


class TunedExtractor:
    """An `Encoder` whose weights change from task to task.

    Attributes:
        initial: what trains of the trunks, as it was before the first task.
        trained: the same, as it is now.
        frozen: what the step needs of the rest.
    """

    def __init__(self, config: ConfigDict, backbone: Backbone, cache: ArrayCache) -> None:
        self.backbone, self.cache, self.tuning = backbone, cache, tuning_of(config, backbone)
        tuning, rng = self.tuning, Seeds(config.seed, 0).rng("adapters")
        self.initial, self._whole = tuning.split(backbone.model, rng)
        self._is_cached = tuning.blocks is not None and cache.limit_bytes > 0
        self.frozen = self._whole._replace(lower={}) if self._is_cached else self._whole
        self.trained, self._devices = self.initial, LocalDevices()
        self._below = (
            self._devices.copies(self._whole._replace(upper={})) if self._is_cached else None
        )

        self._known: dict[Hashable, np.ndarray] | None = None

        def regions(*arguments: Any) -> tuple[jax.Array, jax.Array]:
            pooled, tokens = tuning.image_outputs(*arguments)
            return pooled, region_means(tokens, backbone.shape)

        self._images, self._regions = Jitted(tuning.image_features), Jitted(regions)
        self._texts = Jitted(tuning.text_features)
        self._lower = {"image": Jitted(tuning.image_states), "text": Jitted(tuning.text_states)}

    @property
    def step_flops(self) -> int:
        """For one pair, less any rematerialisation. Under LoRA the weights need no gradient."""
        shape, model_type = self.backbone.shape, self.backbone.config.model_type
        whole, upper = (pair_flops(shape, model_type, n)[1] for n in (None, self.tuning.blocks))
        return (upper if self._is_cached else whole) + (1 if self.tuning.lora_rank else 2) * upper

    def with_weights(self, trained: Trained) -> Self:
        other = copy.copy(self)
        other.trained, other._known = trained, None
        return other

    def merged(self) -> Any:
        """The backbone's model with the trunks as they are now."""
        return self.tuning.merged(self.trained, self._whole, self.backbone.model.heads)

    def inputs(self, images: Sequence[ImageSource], texts: Sequence[str]) -> TrunkInputs:
        """What the part that trains takes in."""
        (pixels,), (tokens, states) = self._image_inputs(images), self._text_inputs(texts)
        return TrunkInputs(pixels, tokens, states)

    @contextmanager
    def remembering(self) -> Iterator[None]:
        """Within this, a pooled feature is computed only once. The weights must not change."""
        self._known = {}
        try:
            yield
        finally:
            self._known = None

    @hosts.divided
    def images(self, sources: Sequence[ImageSource]) -> np.ndarray:
        keys, width = _image_keys(sources), self.backbone.shape.image.width
        return self._pooled(keys, width, self._images, self._image_inputs, sources, "images")

    @hosts.divided
    def regions(self, sources: Sequence[ImageSource]) -> np.ndarray:
        shape = self.backbone.shape
        pooled = np.empty((len(sources), shape.image.width), np.float32)
        regions = np.empty((len(sources), shape.regions, shape.image.width), np.float16)
        self._fill([pooled, regions], self._regions, self._image_inputs, sources, "images")
        if self._known is not None:
            self._known.update(zip(_image_keys(sources), pooled, strict=True))
        return regions

    @hosts.divided
    def texts(self, texts: Sequence[str]) -> np.ndarray:
        width = self.backbone.shape.text.width
        return self._pooled(texts, width, self._texts, self._text_inputs, texts, "texts")

    def _pooled(
        self,
        keys: Sequence[Hashable],
        width: int,
        upper: Callable,
        inputs: Callable,
        items: Sequence,
        unit: str,
    ) -> np.ndarray:
        known = {} if self._known is None else self._known
        missing = {key: item for key, item in zip(keys, items, strict=True) if key not in known}
        found = np.empty((len(missing), width), np.float32)
        self._fill([found], upper, inputs, list(missing.values()), unit)
        known.update(zip(missing, found, strict=True))
        return np.array([known[key] for key in keys], np.float32).reshape(-1, width)

    def _fill(
        self,
        results: list[np.ndarray],
        upper: Callable,
        inputs: Callable,
        items: Sequence,
        unit: str,
    ) -> None:
        """Writes each of `upper`'s outputs to its array of `results`."""
        if not (items := list(items)):
            return
        devices = self._devices
        weights, size = devices.copies((self.trained, self.frozen)), devices.batch_size()
        starts = range(0, len(items), size)
        batches = (devices.split(inputs(padded(items[at : at + size], size))) for at in starts)
        with progress_bar(f"encoding {unit}", len(items)) as bar:
            for start, batch in zip(starts, ahead(batches), strict=True):
                count, outputs = min(size, len(items) - start), upper(*weights, *batch)
                for result, output in zip(results, jax.tree.leaves(outputs), strict=True):
                    result[start : start + count] = np.asarray(output)[:count]
                bar.update(count)

    def _image_inputs(self, sources: Sequence[ImageSource]) -> tuple[np.ndarray]:
        contents = [read_image_bytes(source) for source in sources]

        def decoded(row: int) -> np.ndarray:
            return self.tuning.rules.pixels(decode_bytes(contents[row], sources[row]))

        def pixels(rows: Sequence[int]) -> np.ndarray:
            with ThreadPoolExecutor() as pool:  # Pillow releases the GIL
                return np.stack(list(pool.map(decoded, rows)))

        if self._is_cached:
            return (self._states("image", contents, pixels),)
        return (pixels(range(len(sources))),)

    def _text_inputs(self, texts: Sequence[str]) -> tuple[np.ndarray, np.ndarray | None]:
        tokens = tokenize(self.backbone.tokenizer, texts, self.backbone.shape.context)
        if not self._is_cached:
            return tokens, None
        return tokens, self._states("text", [text.encode() for text in texts], tokens.__getitem__)

    def _states(
        self, tower: str, contents: list[bytes], raw: Callable[[list[int]], np.ndarray]
    ) -> np.ndarray:
        """The frozen blocks' output. `raw` gives their input, for the rows that are not cached."""
        tuning = self.tuning
        folder = f"{self.backbone.feature_fingerprint}/below-{tuning.blocks}-{tuning.compute.dtype}"
        folder += f"-{self.backbone.input_fingerprint[:8]}" if tower == "text" else ""
        keys = [f"{folder}/{tower}/{name[:2]}/{name[2:]}" for name in map(content_hash, contents)]
        rows = {key: row for row, key in enumerate(keys)}
        found: dict[str, Any] = {key: self.cache.get(key) for key in rows}
        missing = [row for key, row in rows.items() if found[key] is None]
        size = self._devices.batch_size()
        for start in range(0, len(missing), size):
            some = missing[start : start + size]
            states = self._lower[tower](self._below, self._devices.split(raw(padded(some, size))))
            for row, state in zip(some, np.asarray(states, np.float32), strict=False):
                found[keys[row]] = state
                self.cache.put(keys[row], state)
        return np.stack([found[key] for key in keys])


def _image_keys(sources: Sequence[ImageSource]) -> list[bytes]:
    """Bytes, so that no text has the same key."""
    return [content_hash(read_image_bytes(source)).encode() for source in sources]
