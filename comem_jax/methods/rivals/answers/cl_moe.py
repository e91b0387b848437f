"""Continual Learning with a Mixture of Experts (Huai et al., 2025)."""

from typing import Annotated, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from ml_collections import ConfigDict

from comem_jax.common.randomness import Seeds
from comem_jax.common.snapshots import Snapshot
from comem_jax.methods.base import StageEnd, Statistics, Step
from comem_jax.methods.rivals.shared.base import Rival
from comem_jax.model import Model, Params, Predictor
from comem_jax.model.mlp import random_weights, zero_weights

_EXPERTS, _RANK, _FAVOURITES = 8, 4, 2
_ALWAYS_TRAINED = {"adapter", "output"}


class Settings(NamedTuple):
    momentum: Annotated[float, "at most 1"] = 0.7  # of an expert, for the side that favours it


class Experts(nnx.Module):
    """Low-rank changes of both embeddings, which a router mixes for each pair."""

    def __init__(self, width: int, rng: np.random.Generator) -> None:
        self.router = random_weights(rng, 2 * width, _EXPERTS)
        self.down = random_weights(rng, _EXPERTS, 2 * width, _RANK)
        self.up = zero_weights(_EXPERTS, _RANK, 2 * width)

    def shares(self, images: jax.Array, texts: jax.Array) -> jax.Array:
        """[N, experts]"""
        both = jnp.hstack([images, texts])
        return jax.nn.softmax(both @ self.router[...] * both.shape[1] ** 0.5)

    def __call__(self, images: jax.Array, texts: jax.Array) -> list[jax.Array]:
        both, shares = jnp.hstack([images, texts]), self.shares(images, texts)
        hidden = jnp.stack([both @ down for down in self.down[...]], 1) * shares[..., None]
        up = self.up[...].reshape(-1, both.shape[1])
        return jnp.hsplit(both + hidden.reshape(len(both), -1) @ up, 2)


class CLMoE(Rival):
    """After the first task only experts and outputs train, and each expert keeps part of its past.

    Attributes:
        favoured: [experts] whether each was among an earlier task's favourites.
    """

    settings = Settings()
    kinds = ("vqa",)

    def __init__(self, config: ConfigDict, pretrained: Predictor) -> None:
        super().__init__(config, pretrained)
        self.favoured = np.zeros(_EXPERTS, bool)

    def grow(self, model: Model, stages: int, rng: np.random.Generator) -> Model:
        if hasattr(head := model.task_heads["vqa"], "adapter"):
            return model
        experts = Experts(self.shape.embedding_width, rng)
        return model._replace(task_heads={"vqa": head.with_adapter(experts)})

    def carry(self, start: Params) -> np.ndarray:
        return np.zeros(_EXPERTS, np.float32)  # how much each is used

    def draw(self, seeds: Seeds, step: int) -> tuple[Any, Statistics]:
        return np.bool_(self.is_first), {}

    def task_loss(self, step: Step) -> jax.Array:
        """The first task makes the head that stands for the paper's frozen language model."""

        def held(path: jax.tree_util.KeyPath, weights: jax.Array) -> jax.Array:
            trains = step.drawn | (jax.tree_util.keystr(path[1:2], simple=True) in _ALWAYS_TRAINED)
            return jnp.where(trains, weights, jax.lax.stop_gradient(weights))

        heads = jax.tree.map_with_path(held, step.params["fusion"])
        return super().task_loss(step._replace(params=step.params | {"fusion": heads}))

    def advance(self, step: Step) -> jax.Array:
        head = step.student.task_heads["vqa"]
        shares = head.adapter.shares(*head.centred(*step.student.embed(step.pairs)))
        return step.carried + (shares * step.pairs.mask[:, None]).sum(axis=0)

    def consolidate(self, stage: StageEnd) -> Params:
        now = np.isin(np.arange(_EXPERTS), np.argsort(-stage.carried)[:_FAVOURITES])
        before, self.favoured = self.favoured, self.favoured | now
        if self.is_first:
            return stage.end
        momentum, head = (
            self.settings.momentum,
            jax.tree.map(np.asarray, stage.end["fusion"]["vqa"]),
        )
        shares = np.select([now & ~before, before & ~now], [momentum, 1 - momentum], 0.5).astype(
            "f"
        )
        for name in ("down", "up"):
            old, new = (getattr(h.adapter, name) for h in (stage.start["fusion"]["vqa"], head))
            new.set_value(old[...] + shares[:, None, None] * (new[...] - old[...]))
        return stage.end | {"fusion": {"vqa": head}}

    def snapshot(self) -> Snapshot:
        return Snapshot({}, {"favoured": self.favoured.tolist()})

    def restore(self, snapshot: Snapshot) -> None:
        self.favoured = np.array(snapshot.facts["favoured"])
