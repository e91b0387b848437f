"""The one jitted training step, for every method."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh
from ml_collections import ConfigDict

from comem_jax import hosts
from comem_jax.backbones.tuning import Frozen, TrunkInputs, Tuning
from comem_jax.methods.base import Method, Params, RealBatch, Scalars, Step, through
from comem_jax.tasks import KINDS, Model
from comem_jax.training import workspace
from comem_jax.training.mesh import weight_layouts


class TrainState(NamedTuple):
    params: Params
    optimizer: dict[str, optax.OptState]
    teacher: Model
    carried: Any = None  # the method's own
    workspace: list[jax.Array] | None = None  # see `workspace.py`; never saved


class Batch(NamedTuple):
    """All that changes from step to step. Schedules are data here, so they cause no compilation."""

    pairs: RealBatch
    drawn: Any  # from `Method.draw`
    weights: dict[str, np.float32]  # from `Method.weights`
    rate: np.float32  # the share of each group's peak learning rate
    inputs: TrunkInputs | None = None  # where the trunks train; `pairs` is then the teacher's
    ends_epoch: bool = False


StepFunction = Callable[[TrainState, Frozen | None, Batch, str], tuple[TrainState, Scalars]]


def make_optimizers(config: ConfigDict) -> dict[str, optax.GradientTransformation]:
    """AdamW for each group. Each is clipped on its own, so none can slow another down."""
    trunk = config.trunk
    rates = {
        "student": config.train.learning_rate,
        "trunks": trunk.lora_rate if config.tune == "lora" else trunk.learning_rate,
        "fusion": config.fusion.learning_rate,
        "projector": config.train.learning_rate,
        "aggregator": config.replay.aggregator_rate,
        "generator": config.replay.generator_rate,
    }
    clip, decay = _clipping(config.train.clip_norm), config.train.weight_decay
    return {
        group: optax.chain(clip, optax.adamw(rate, weight_decay=decay))
        for group, rate in rates.items()
    }


def _clipping(limit: float) -> optax.GradientTransformation:
    """As `optax.clip_by_global_norm`, but by a product, which XLA fuses into Adam's pass."""

    def clipped(gradients: Any, _: Any) -> Any:
        return optax.tree.scale(limit / jnp.maximum(optax.tree.norm(gradients), limit), gradients)

    return optax.stateless(clipped)


def initial_state(
    config: ConfigDict, params: Params, teacher: Model, carried: Any = None
) -> TrainState:
    """The state at the start of a task, on the host. Adam starts over, as the schedule does."""
    optimizers = make_optimizers(config)
    shapes = {group: jax.eval_shape(optimizers[group].init, params[group]) for group in params}
    moments = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), shapes)
    return TrainState(params, moments, teacher, carried)


def cosine_rate(step: int, steps: int) -> np.float32:
    return np.float32((1 + np.cos(np.pi * step / steps)) / 2)


def make_step(
    config: ConfigDict, method: Method, mesh: Mesh, tuning: Tuning | None = None
) -> StepFunction:
    """A step on a batch of the named kind of task. It takes over its state's buffers.

    It logs terms as `loss/`, and norms as `gradient/`.
    """
    optimizers = make_optimizers(config)

    def objective(
        params: Params, state: TrainState, frozen: Frozen | None, batch: Batch, kind: str
    ) -> tuple[Any, tuple[Scalars, RealBatch]]:
        trunks = _trunks(params, frozen, tuning)
        pairs = through(trunks, batch.pairs, batch.inputs)
        task = KINDS[kind].loss(Model.of(params), pairs, config.train.logit_scale)
        step = Step(params, state.teacher, kind, pairs, batch.pairs, batch.drawn, state.carried)
        terms, statistics = method.terms(step._replace(trunks=trunks))
        total = task + sum(batch.weights[name] * term for name, term in terms.items())
        logged = {"task": task, **terms, "total": total}
        return total, ({f"loss/{name}": x for name, x in logged.items()} | statistics, pairs)

    def stepped(
        state: TrainState, frozen: Frozen | None, batch: Batch, kind: str
    ) -> tuple[TrainState, Scalars, Any]:
        loss: Any = partial(objective, state=state, frozen=frozen, batch=batch, kind=kind)
        _, backward, (metrics, pairs) = jax.vjp(loss, state.params, has_aux=True)
        [gradients] = backward(np.float32(1))
        params, moments = {}, {}
        for group, weights in state.params.items():
            updates, moments[group] = optimizers[group].update(
                gradients[group], state.optimizer[group], weights
            )
            params[group] = optax.apply_updates(weights, optax.tree.scale(batch.rate, updates))
        teacher = state.teacher
        if config.teacher.kind == "ema":
            teacher = optax.incremental_update(Model.of(params), teacher, 1 - config.teacher.decay)
        norms = {f"gradient/{group}": optax.tree.norm(tree) for group, tree in gradients.items()}
        after = Step(params, state.teacher, kind, pairs, batch.pairs, batch.drawn, state.carried)
        carried = method.advance(after._replace(ends_epoch=batch.ends_epoch))
        state = TrainState(params, moments, teacher, carried)
        state = jax.lax.with_sharding_constraint(state, weight_layouts(state, mesh))
        return state, metrics | norms, (backward, gradients)

    def step(state: TrainState, frozen: Frozen | None, batch: Batch, kind: str) -> Any:
        return stepped(state, frozen, batch, kind)[:2]

    if tuning and workspace.pays_off(mesh):
        return workspace.recycling(stepped)
    return hosts.started_together(jax.jit(step, donate_argnums=0, static_argnums=3))


def make_task_gradient(config: ConfigDict, tuning: Tuning | None) -> Callable[..., Params]:
    """The gradient of the task loss alone, from weights, what is frozen, a batch and its kind."""

    def loss(params: Params, frozen: Frozen | None, batch: Batch, kind: str) -> jax.Array:
        pairs = through(_trunks(params, frozen, tuning), batch.pairs, batch.inputs)
        return KINDS[kind].loss(Model.of(params), pairs, config.train.logit_scale)

    return hosts.started_together(jax.jit(jax.grad(loss), static_argnums=3))


def _trunks(params: Params, frozen: Frozen | None, tuning: Tuning | None) -> Callable | None:
    return partial(tuning.features, params["trunks"], frozen) if tuning and frozen else None
