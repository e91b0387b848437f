"""A backbone's trunks, divided into the part that may train and the frozen blocks below it."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cached_property
from typing import Any, Self, TypeVar

import jax
import numpy as np
from ml_collections import ConfigDict

from comem_jax.backbones import Backbone, Compute, Tuning
from comem_jax.backbones.flops import pair_flops
from comem_jax.backbones.preprocess import tokenize
from comem_jax.backbones.tuning import Frozen, TrunkInputs, TrunkWeights, lora_rank_within
from comem_jax.common.randomness import Seeds
from comem_jax.data.examples import ImageSource
from comem_jax.data.images import decode_bytes, read_image_bytes
from comem_jax.devices.compiling import Jitted
from comem_jax.devices.mesh import LocalDevices
from comem_jax.features.cache import ArrayCache, content_hash

T = TypeVar("T")

_LOWER_BLOCKS = {
    "image": Jitted(Tuning.image_states, static_argnums=0),
    "text": Jitted(Tuning.text_states, static_argnums=0),
}


class DividedTrunks:
    """Holds the weights that never change, and prepares the inputs of those that may.

    Where only the top blocks train, the output of the blocks below them is cached.

    Attributes:
        initial: the weights that may train, as they are before the first task.
        frozen: all the other weights.
    """

    def __init__(
        self, backbone: Backbone, cache: ArrayCache, tuning: Tuning, seed: int = 0
    ) -> None:
        self.backbone, self.cache, self.tuning = backbone, cache, tuning
        self.initial, self.frozen = tuning.split(backbone.model, Seeds(seed, 0).rng("adapters"))
        self.caches_lower_blocks = tuning.blocks is not None and cache.limit_bytes > 0
        self.devices = LocalDevices()

    @classmethod
    def for_training(cls, config: ConfigDict, backbone: Backbone, cache: ArrayCache) -> Self:
        """Divides the trunks as `tune` and the `trunk` settings ask."""
        trunk, blocks = config.trunk, config.trunk.blocks or None
        compute = replace(Compute() if trunk.float32 else Compute.for_device(), remat=trunk.remat)
        rank = trunk.lora_rank if config.tune == "lora" else 0
        if rank and trunk.lora_millions:
            rank = lora_rank_within(int(trunk.lora_millions * 1e6), backbone.shape, blocks)
        tuning = Tuning(backbone.image_rules, compute, blocks, rank, trunk.micro_batch)
        return cls(backbone, cache, tuning, config.seed)

    @property
    def frozen_in_step(self) -> Frozen:
        """The frozen weights that are still to run on `inputs`."""
        return self.frozen._replace(lower={}) if self.caches_lower_blocks else self.frozen

    @property
    def step_flops(self) -> int:
        """What a training step computes for one pair, less any rematerialisation."""
        shape, model_type = self.backbone.shape, self.backbone.config.model_type
        whole, upper = (pair_flops(shape, model_type, n)[1] for n in (None, self.tuning.blocks))
        backward = 1 if self.tuning.lora_rank else 2  # under LoRA the weights need no gradient
        return (upper if self.caches_lower_blocks else whole) + backward * upper

    def for_queries(self, trained: TrunkWeights, tower: str) -> tuple[Tuning, Any]:
        """One whole trunk, laid out to run a few inputs quickly, and the `Tuning` that runs it."""
        model = self.tuning.merged(trained, self.frozen, self.backbone.model.heads)
        trunk = jax.tree.map(lambda x: x, getattr(model, f"{tower}_trunk"))
        trunk.encoder = trunk.encoder.unstacked()
        compute = replace(self.tuning.compute, unroll=True, remat=False)
        return Tuning(self.tuning.rules, compute), ({tower: trunk}, Frozen({}, {}))

    def inputs(self, sources: Sequence[ImageSource], texts: Sequence[str]) -> TrunkInputs:
        """What a training step needs to encode these pairs itself."""
        contents, cached = list(map(read_image_bytes, sources)), self.caches_lower_blocks
        return TrunkInputs(
            self.image_inputs(sources, contents, cached), *self.text_inputs(texts, cached)
        )

    def image_inputs(
        self, sources: Sequence[ImageSource], contents: Sequence[bytes], cached: bool
    ) -> np.ndarray:
        """The pixels of the files' `contents`; or, if `cached`, the lower blocks' output."""

        def decoded(row: int) -> np.ndarray:
            return self.tuning.rules.pixels(decode_bytes(contents[row], sources[row]))

        def pixels(rows: Sequence[int]) -> np.ndarray:
            with ThreadPoolExecutor() as pool:  # Pillow releases the GIL
                return np.stack(list(pool.map(decoded, rows)))

        return self._states("image", contents, pixels) if cached else pixels(range(len(sources)))

    def text_inputs(self, texts: Sequence[str], cached: bool) -> tuple[np.ndarray, Any]:
        """The token ids; and, if `cached`, the lower blocks' output."""
        ids = tokenize(self.backbone.tokenizer, texts, self.backbone.shape.context)
        contents = [text.encode() for text in texts]
        return ids, self._states("text", contents, ids.__getitem__) if cached else None

    @cached_property
    def _lower_on_devices(self) -> Frozen:
        return self.devices.copies(self.frozen._replace(upper={}))

    def _states(
        self, tower: str, contents: Sequence[bytes], raw: Callable[[list[int]], np.ndarray]
    ) -> np.ndarray:
        """The lower blocks' output. `raw` gives their input, for the rows that are not cached."""
        tuning, size = self.tuning, self.devices.batch_size()
        folder = f"{self.backbone.feature_fingerprint}/below-{tuning.blocks}-{tuning.compute.dtype}"
        folder += f"-{self.backbone.input_fingerprint[:8]}" if tower == "text" else ""
        keys = [f"{folder}/{tower}/{name[:2]}/{name[2:]}" for name in map(content_hash, contents)]
        rows = {key: row for row, key in enumerate(keys)}
        found: dict[str, Any] = {key: self.cache.get(key) for key in rows}
        missing = [row for key, row in rows.items() if found[key] is None]
        for start in range(0, len(missing), size):
            some = missing[start : start + size]
            batch = self.devices.split(raw(padded(some, size)))
            states = _LOWER_BLOCKS[tower](tuning, self._lower_on_devices, batch)
            for row, state in zip(some, np.asarray(states, np.float32), strict=False):
                found[keys[row]] = state
                self.cache.put(keys[row], state)
        return np.stack([found[key] for key in keys])


def padded(items: list[T], size: int) -> list[T]:
    """Repeats the first item up to `size`, so that a trunk need not compile for another size."""
    return items + items[:1] * (size - len(items))
