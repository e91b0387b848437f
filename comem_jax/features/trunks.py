"""A backbone's trunks, divided into the part that may train and the frozen blocks below it."""

from collections.abc import Callable, Generator, Iterable
from contextlib import closing
from dataclasses import replace
from functools import cached_property, partial
from itertools import tee
from typing import Any, Self

import jax
import numpy as np
from ml_collections import ConfigDict

from comem_jax.backbones import Backbone, Compute, Tuning
from comem_jax.backbones.flops import pair_flops
from comem_jax.backbones.preprocess import tokenize
from comem_jax.backbones.tuning import Frozen, TrunkInputs, TrunkWeights, lora_rank_within
from comem_jax.common.randomness import Seeds
from comem_jax.data.examples import ImageSource
from comem_jax.data.keys import Keyed
from comem_jax.data.pixels import Pixels
from comem_jax.devices.compiling import Jitted
from comem_jax.devices.mesh import LocalDevices
from comem_jax.features.cache import FeatureCache
from comem_jax.features.rows import Rows, each_once, scratch_array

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
        self,
        backbone: Backbone,
        cache: FeatureCache,
        tuning: Tuning,
        seed: int = 0,
        pixels: Pixels | None = None,
    ) -> None:
        self.backbone, self.cache, self.tuning = backbone, cache, tuning
        self.initial, self.frozen = tuning.split(backbone.model, Seeds(seed, 0).rng("adapters"))
        self.caches_lower_blocks = tuning.blocks is not None and cache.limit_bytes > 0
        self.devices = LocalDevices()
        self.pixels = pixels or Pixels(backbone.image_rules.resizing, cache.limit_bytes)

    @classmethod
    def for_training(cls, config: ConfigDict, backbone: Backbone, cache: FeatureCache) -> Self:
        """Divides the trunks as `tune` and the `trunk` settings ask."""
        trunk, blocks = config.trunk, config.trunk.blocks or None
        compute = replace(Compute.as_asked(trunk.float32, trunk.bfloat16), remat=trunk.remat)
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

    def inputs(
        self,
        images: Keyed[ImageSource],
        texts: Keyed[str],
        batches: Iterable[tuple[np.ndarray, np.ndarray]],
        window: int = 0,
    ) -> Generator[TrunkInputs]:
        """Yields what training steps need to encode their pairs themselves.

        Args:
            batches: for each step, the rows of its images and of its texts.
            window: see `Pixels.batches`.
        """
        (first, second), cached = tee(batches), self.caches_lower_blocks
        pixels = self.image_inputs(images, (rows for rows, _ in first), cached, window)
        tokens = self.text_inputs(texts, (rows for _, rows in second), cached)
        with closing(pixels):
            for seen, said in zip(pixels, tokens, strict=True):
                yield TrunkInputs(seen, *said)

    def image_inputs(
        self,
        images: Keyed[ImageSource],
        batches: Iterable[np.ndarray],
        cached: bool,
        window: int = 0,
    ) -> Generator[np.ndarray]:
        """Yields the pixels of each batch of rows; or, if `cached`, the lower blocks' output."""
        pixels = partial(self.pixels.batches, images, window=window)
        if cached:
            yield from (self._states("image", images, rows, pixels) for rows in batches)
        else:
            yield from pixels(batches)

    def text_inputs(
        self, texts: Keyed[str], batches: Iterable[np.ndarray], cached: bool
    ) -> Generator[tuple[np.ndarray, Any]]:
        """Yields the token ids; and, if `cached`, the lower blocks' output.

        A text is tokenized once, however many of the batches have it.
        """
        context = self.backbone.shape.context
        ids, is_known = scratch_array((len(texts), context), np.int32), np.zeros(len(texts), bool)
        for rows in batches:
            if len(new := np.unique(rows[~is_known[rows]])):
                some = [texts[row] for row in new.tolist()]
                ids[new], is_known[new] = tokenize(self.backbone.tokenizer, some, context), True
            raw = partial(map, ids.__getitem__)
            yield ids[rows], self._states("text", texts, rows, raw) if cached else None

    @cached_property
    def _lower_on_devices(self) -> Frozen:
        return self.devices.copies(self.frozen._replace(upper={}))

    def _states(
        self, tower: str, items: Keyed, rows: np.ndarray, raw: Callable[..., Iterable[np.ndarray]]
    ) -> np.ndarray:
        """The lower blocks' output. `raw` gives their input, for batches that are not cached."""
        tuning, size, backbone = self.tuning, self.devices.batch_size(), self.backbone
        column = f"{backbone.feature_fingerprint}/below-{tuning.blocks}-{tuning.compute.dtype}"
        column += f"-{backbone.input_fingerprint[:8]}/text" if tower == "text" else "/image"

        def fill(states: Rows) -> None:
            lacking = each_once(states.keys, states.missing)
            batches = [lacking[start : start + size] for start in range(0, len(lacking), size)]
            inputs = raw([padded(rows[some], size) for some in batches])
            for some, batch in zip(batches, inputs, strict=True):
                found = _LOWER_BLOCKS[tower](
                    tuning, self._lower_on_devices, self.devices.split(batch)
                )
                self.cache.keep(column, states, some, np.asarray(found, np.float32)[: len(some)])
            states.fill_from(states)

        states = Rows(items.keys[rows], self.state_shapes[tower], np.float32)
        states.refill = fill
        self.cache.find(column, states)
        fill(states)
        return states[:]

    @cached_property
    def state_shapes(self) -> dict[str, tuple[int, ...]]:
        """The shape of the lower blocks' output for one image, and for one text."""
        shape = self.backbone.shape
        has_class_token = self.backbone.model.image_trunk.embeddings.class_embedding is not None
        return {
            "image": (shape.patches + has_class_token, shape.image.width),
            "text": (shape.context, shape.text.width),
        }


def padded(rows: np.ndarray, size: int) -> np.ndarray:
    """Repeats the first row up to `size`, so that a trunk need not compile for another size."""
    return np.concatenate([rows, np.full(size - len(rows), rows[0])])
