"""The one jitted training step, for every method."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
import optax
from jax.sharding import Mesh
from ml_collections import ConfigDict

from comem_jax.backbones import Heads
from comem_jax.methods.base import Method, Params, Scalars
from comem_jax.tasks import retrieval
from comem_jax.training.mesh import replicated
from comem_jax.types import PairBatch


class TrainState(NamedTuple):
    params: Params
    optimizer: optax.OptState
    teacher: Heads


class Batch(NamedTuple):
    """All that changes from step to step. Schedules are data here, so they cause no compilation."""

    pairs: PairBatch
    drawn: Any  # from `Method.draw`
    weights: dict[str, np.float32]  # from `Method.weights`
    rate: np.float32  # the share of each group's peak learning rate


Step = Callable[[TrainState, Batch], tuple[TrainState, Scalars]]


def make_optimizer(config: ConfigDict) -> optax.GradientTransformation:
    """AdamW in three groups. Each is clipped on its own, so none can slow another down."""
    rates = {
        "student": config.train.learning_rate,
        "aggregator": config.replay.aggregator_rate,
        "generator": config.replay.generator_rate,
    }
    groups = {
        group: optax.chain(
            optax.clip_by_global_norm(config.train.clip_norm),
            optax.adamw(rate, weight_decay=config.train.weight_decay),
        )
        for group, rate in rates.items()
    }
    return optax.partition(groups, lambda params: {group: group for group in params})


def cosine_rate(step: int, steps: int) -> np.float32:
    return np.float32((1 + np.cos(np.pi * step / steps)) / 2)


def make_step(
    config: ConfigDict, method: Method, optimizer: optax.GradientTransformation, mesh: Mesh
) -> Step:
    """The step takes over its state's buffers. It logs terms as `loss/`, norms as `gradient/`."""

    def objective(params: Params, teacher: Heads, batch: Batch) -> tuple[jax.Array, Scalars]:
        task = retrieval.loss(params["student"], batch.pairs, config.train.logit_scale)
        terms, statistics = method.terms(params, teacher, batch.pairs, batch.drawn)
        total = task + sum(batch.weights[name] * term for name, term in terms.items())
        logged = {"task": task, **terms, "total": total}
        return total, {f"loss/{name}": value for name, value in logged.items()} | statistics

    def step(state: TrainState, batch: Batch) -> tuple[TrainState, Scalars]:
        gradients, metrics = jax.grad(objective, has_aux=True)(state.params, state.teacher, batch)
        updates, optimizer_state = optimizer.update(gradients, state.optimizer, state.params)
        params = optax.apply_updates(state.params, optax.tree.scale(batch.rate, updates))
        teacher = state.teacher
        if config.teacher.kind == "ema":
            teacher = optax.incremental_update(params["student"], teacher, 1 - config.teacher.decay)
        norms = {f"gradient/{group}": optax.tree.norm(tree) for group, tree in gradients.items()}
        return TrainState(params, optimizer_state, teacher), metrics | norms

    return jax.jit(step, out_shardings=replicated(mesh), donate_argnums=0)
