"""What trains below the cut: everything, the top blocks, or LoRA on them.

Each trunk is divided into a *lower* part, which is frozen and whose output can be cached, and an
*upper* part, which ends at the cut. Both are copies of the trunk with the other's weights left out.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from comem_jax.backbones import lora
from comem_jax.backbones.compute import PLAIN, Compute
from comem_jax.backbones.layers import ModelShape
from comem_jax.backbones.model import DualEncoder, Heads, ImageOutputs
from comem_jax.backbones.preprocess import ImageRules
from comem_jax.common.errors import UserError
from comem_jax.common.records import Array

TrunkWeights = dict[
    str, Any
]  # what trains, for "image" and "text": the upper part, or its adapters


class Frozen(NamedTuple):
    """The weights that get no gradient, each for "image" and "text" where there are any."""

    lower: dict[str, Any]
    upper: dict[str, Any]  # only under LoRA


class TrunkInputs(NamedTuple):
    """Pairs that have yet to pass through the part that trains."""

    images: Array  # uint8 pixels [B, S, S, 3], or their `Tuning.image_states`
    tokens: Array  # [B, L]
    text_states: Array | None = None  # their `Tuning.text_states`, if those are known


@dataclass(frozen=True)
class Tuning:
    """Divides a model's trunks, runs the parts and joins them again. It holds no weights.

    Attributes:
        rules: the backbone's `image_rules`.
        blocks: how many of each tower's top blocks train, with the final norm and pool; all of
            them in a tower that has fewer. None trains the embeddings too.
        lora_rank: above 0, only adapters of this rank train, on those blocks.
        micro_batch: above 0, `features` runs no more than this many pairs at a time, or one on
            each device if that is more.
    """

    rules: ImageRules
    compute: Compute = PLAIN
    blocks: int | None = None
    lora_rank: int = 0
    micro_batch: int = 0

    def __post_init__(self) -> None:
        if self.blocks is not None and self.blocks < 1:
            raise UserError(f"Cannot train {self.blocks} blocks. Train at least 1, or the heads.")
        if self.lora_rank < 0:
            raise UserError(f"A LoRA rank of {self.lora_rank} is negative. Try 8.")

    def split(self, model: DualEncoder, rng: np.random.Generator) -> tuple[TrunkWeights, Frozen]:
        """`rng` starts the adapters. The parts share `model`'s arrays: copy before donating."""
        lower, upper = {}, {"image": model.image_trunk, "text": model.text_trunk}
        if self.blocks is not None:
            for tower, trunk in upper.items():
                lower[tower], upper[tower] = _divided(trunk, self.blocks)
        if not self.lora_rank:
            return upper, Frozen(lower, {})
        adapters = {tower: lora.new_adapters(upper[tower], self.lora_rank, rng) for tower in upper}
        return adapters, Frozen(lower, upper)

    def merged(self, trained: TrunkWeights, frozen: Frozen, heads: Heads) -> DualEncoder:
        """The inverse of `split`: a plain model, with any adapters added into its weights."""
        image, text = (
            _joined(frozen.lower.get(tower), self._upper(trained, frozen, tower))
            for tower in ("image", "text")
        )
        return DualEncoder(image, text, heads)

    def features(
        self, trained: TrunkWeights, frozen: Frozen, inputs: TrunkInputs
    ) -> tuple[jax.Array, jax.Array]:
        """Image features [B, Di] and text features [B, Dt] at the cut, in float32.

        Micro-batches keep no activations: the backward pass runs each again, and sums the weights'
        gradients. The loss still sees the whole batch, so its gradient is exact.
        """

        def both(inputs: TrunkInputs) -> tuple[jax.Array, jax.Array]:
            inputs = jax.tree.map(self.compute.by_rows, inputs)
            images = self.image_features(trained, frozen, inputs.images)
            texts = self.text_features(trained, frozen, inputs.tokens, inputs.text_states)
            return self.compute.by_rows(images), self.compute.by_rows(texts)

        size = len(inputs.tokens)
        if short := -size % self.compute.devices:  # a batch that a method drew may be of any size
            filled = jax.tree.map(lambda x: jnp.resize(x, (size + short, *x.shape[1:])), inputs)
            return jax.tree.map(lambda x: x[:size], self.features(trained, frozen, filled))
        if (each := self.pairs_at_once(size)) == size:
            return both(inputs)
        # Strided, so that every device has its share of each micro-batch.
        parts = jax.tree.map(lambda x: x.reshape(each, -1, *x.shape[1:]).swapaxes(0, 1), inputs)
        features = jax.lax.map(jax.checkpoint(both, prevent_cse=False), parts)
        return jax.tree.map(lambda x: x.swapaxes(0, 1).reshape(size, -1), features)

    def pairs_at_once(self, size: int) -> int:
        """The largest micro-batch within the limit that divides `size`, and the devices divide."""
        devices = self.compute.devices
        limit = min(self.micro_batch or size, size)
        return max(
            (n for n in range(devices, limit + 1, devices) if size % n == 0), default=devices
        )

    def image_states(self, frozen: Frozen, pixels: Array) -> jax.Array:
        """uint8 [B, S, S, 3] to the lower part's output [B, L, Di]. Needs `blocks`."""
        return self._states(frozen, "image", self.rules.normalise(jnp.asarray(pixels)))

    def text_states(self, frozen: Frozen, ids: Array) -> jax.Array:
        """Token ids [B, L] to the lower part's output [B, L, Dt]. Needs `blocks`."""
        return self._states(frozen, "text", jnp.asarray(ids))

    def image_features(self, trained: TrunkWeights, frozen: Frozen, images: Array) -> jax.Array:
        """uint8 pixels [B, S, S, 3], or their `image_states`, to float32 [B, Di] at the cut."""
        upper = self._upper(trained, frozen, "image")
        return upper.pooled(self._entering(upper, frozen, images), self.compute)

    def image_outputs(self, trained: TrunkWeights, frozen: Frozen, images: Array) -> ImageOutputs:
        """Every feature of the same inputs. From states, `middle` lacks the lower blocks."""
        upper = self._upper(trained, frozen, "image")
        if self.blocks is None or images.ndim == 3:
            return upper.outputs(self._entering(upper, frozen, images), self.compute)
        whole = _joined(frozen.lower["image"], upper)
        pixels = self.rules.normalise(jnp.asarray(images))
        return whole.outputs(whole.stem(pixels, self.compute), self.compute)

    def text_features(
        self, trained: TrunkWeights, frozen: Frozen, ids: Array, states: Array | None = None
    ) -> jax.Array:
        """Token ids [B, L], with their `text_states` if known, to float32 [B, Dt] at the cut."""
        upper = self._upper(trained, frozen, "text")
        return upper.pooled(self._text_entering(upper, frozen, ids, states), ids, self.compute)

    def text_outputs(
        self, trained: TrunkWeights, frozen: Frozen, ids: Array, states: Array | None = None
    ) -> tuple[jax.Array, jax.Array]:
        """The same features, and those of every token [B, L, Dt]."""
        upper = self._upper(trained, frozen, "text")
        return upper.outputs(self._text_entering(upper, frozen, ids, states), ids, self.compute)

    def _text_entering(self, upper: Any, frozen: Frozen, ids: Array, states: Any) -> jax.Array:
        if states is None and self.blocks is None:
            states = upper.stem(ids, self.compute)
        elif states is None:
            states = self.text_states(frozen, ids)
        return jnp.asarray(states, self.compute.dtype)

    def _entering(self, upper: Any, frozen: Frozen, images: Array) -> jax.Array:
        if images.ndim == 3:
            return jnp.asarray(images, self.compute.dtype)
        if self.blocks is None:
            return upper.stem(self.rules.normalise(jnp.asarray(images)), self.compute)
        return self.image_states(frozen, images)

    def _states(self, frozen: Frozen, tower: str, inputs: jax.Array) -> jax.Array:
        if self.blocks is None:
            raise ValueError("With blocks=None there is no frozen lower part to run.")
        lower = frozen.lower[tower]
        return lower.encoder(lower.stem(inputs, self.compute), self.compute)

    def _upper(self, trained: TrunkWeights, frozen: Frozen, tower: str) -> Any:
        if self.lora_rank:
            return lora.adapted(frozen.upper[tower], trained[tower])
        return trained[tower]


def lora_rank_within(budget: int, shape: ModelShape, blocks: int | None = None) -> int:
    """The highest rank whose adapters on the top `blocks` have at most `budget` parameters."""
    per_rank = sum(
        lora.parameters_per_rank(tower.width, min(blocks or tower.depth, tower.depth))
        for tower in (shape.image, shape.text)
    )
    if budget < per_rank:
        raise UserError(
            f"LoRA of rank 1 takes {per_rank:,} parameters, over the budget of {budget:,}. "
            "Raise the budget, or train fewer blocks."
        )
    return budget // per_rank


def _divided(trunk: Any, blocks: int) -> tuple[Any, Any]:
    boundary = max(trunk.encoder.depth - blocks, 0)

    def part(is_lower: bool) -> Any:
        def keep(path: jax.tree_util.KeyPath, weights: Array) -> Array | None:
            layer = jax.tree_util.keystr(path[:1], simple=True)
            if layer == "encoder":
                return weights[:boundary] if is_lower else weights[boundary:]
            return weights if (layer in trunk.STEM) == is_lower else None

        return jax.tree.map_with_path(keep, trunk)

    return part(is_lower=True), part(is_lower=False)


def _joined(lower: Any, upper: Any) -> Any:
    def join(below: Array | None, above: Array | None) -> Array | None:
        if below is None or above is None:
            return above if below is None else below
        return jnp.concatenate([below, above])

    if lower is None:
        return upper
    return jax.tree.map(join, lower, upper, is_leaf=lambda weights: weights is None)
