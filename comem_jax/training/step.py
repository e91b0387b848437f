"""The one jitted training step, for every method."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh
from ml_collections import ConfigDict

from comem_jax.backbones.tuning import Frozen, TrunkInputs, Tuning
from comem_jax.devices import hosts
from comem_jax.devices.compiling import Jitted
from comem_jax.devices.mesh import batch_layout, weight_layouts
from comem_jax.methods.base import Method, Params, RealBatch, Scalars, Step, Trunks, through
from comem_jax.tasks import KINDS, Model
from comem_jax.training import workspace
from comem_jax.training.fitting import Fitted

# A fusion head's centres are constants, and the last row of its output is a bias.
_NEVER_DECAY = {"bias", "scale", "centres", "output"}


class TrainState(NamedTuple):
    params: Params
    optimizer: dict[str, optax.OptState]
    teacher: Model
    carried: Any = None  # the method's own
    workspace: list[jax.Array] | None = None  # see `workspace.py`; never saved
    teacher_trunks: Any = None  # only where they move, as an average of the student's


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
        group: optax.chain(clip, optax.adamw(rate, weight_decay=decay, mask=_decaying))
        for group, rate in rates.items()
    }


def _decaying(weights: Any) -> Any:
    """Weight decay is for matrices. A stack of blocks has an axis more, so names decide too."""

    def decays(path: jax.tree_util.KeyPath, array: jax.Array) -> bool:
        names = jax.tree_util.keystr(path, simple=True, separator=".").split(".")
        return array.ndim > 1 and _NEVER_DECAY.isdisjoint(names)

    return jax.tree.map_with_path(decays, weights)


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
    moving = params.get("trunks") if config.teacher.kind == "ema" else None
    return TrainState(params, moments, teacher, carried, teacher_trunks=moving)


def cosine_rate(step: int, steps: int) -> np.float32:
    return np.float32((1 + np.cos(np.pi * step / steps)) / 2)


def make_step(
    config: ConfigDict, method: Method, mesh: Mesh, tuning: Tuning | None = None
) -> StepFunction:
    """A step on a batch of the named kind of task. It takes over its state's buffers.

    It logs terms as `loss/`, and norms as `gradient/`.
    """

    def compiled(tuning: Tuning | None) -> Any:
        stepped = partial(_stepped, config, method, mesh, tuning)
        if tuning and workspace.pays_off(mesh):
            return workspace.Recycling(stepped)

        def step(*arguments: Any) -> tuple[TrainState, Scalars]:
            return stepped(*arguments)[:2]

        return Jitted(step, donate_argnums=0, static_argnums=3)

    return _on_mesh(compiled, tuning, mesh)


def make_task_gradient(
    config: ConfigDict, mesh: Mesh, tuning: Tuning | None
) -> Callable[..., Params]:
    """The gradient of the task loss alone, from weights, what is frozen, a batch and its kind."""

    def compiled(tuning: Tuning | None) -> Jitted:
        def loss(params: Params, frozen: Frozen | None, batch: Batch, kind: str) -> jax.Array:
            pairs = through(_trunks(tuning, frozen, params), batch.pairs, batch.inputs)
            return KINDS[kind].loss(Model.of(params), pairs, config.train.logit_scale)

        return Jitted(jax.grad(loss), static_argnums=3)

    return _on_mesh(compiled, tuning, mesh)


def _stepped(
    config: ConfigDict,
    method: Method,
    mesh: Mesh,
    tuning: Tuning | None,
    state: TrainState,
    frozen: Frozen | None,
    batch: Batch,
    kind: str,
) -> tuple[TrainState, Scalars, Any]:
    """The next state, the metrics, and the largest arrays that were needed on the way."""
    trunks_of, before = partial(_trunks, tuning, frozen), batch.pairs
    if state.teacher_trunks is not None:
        before = through(trunks_of({"trunks": state.teacher_trunks}), before, batch.inputs)

    def objective(params: Params) -> tuple[Any, tuple[Scalars, RealBatch]]:
        pairs = through(trunks_of(params), batch.pairs, batch.inputs)
        task = KINDS[kind].loss(Model.of(params), pairs, config.train.logit_scale)
        step = Step(params, state.teacher, kind, pairs, before, batch.drawn, state.carried)
        terms, statistics = method.terms(step._replace(trunks_of=trunks_of))
        total = task + sum(batch.weights[name] * term for name, term in terms.items())
        logged = {"task": task, **terms, "total": total}
        return total, ({f"loss/{name}": x for name, x in logged.items()} | statistics, pairs)

    loss: Any = objective  # the annotations of `vjp` do not fit `has_aux`
    _, backward, (metrics, pairs) = jax.vjp(loss, state.params, has_aux=True)
    [gradients] = backward(np.float32(1))
    optimizers, params, moments = make_optimizers(config), {}, {}
    for group, weights in state.params.items():
        updates, moments[group] = optimizers[group].update(
            gradients[group], state.optimizer[group], weights
        )
        params[group] = optax.apply_updates(weights, optax.tree.scale(batch.rate, updates))
    teacher, teacher_trunks = state.teacher, state.teacher_trunks
    if config.teacher.kind == "ema":
        student = Model.of(params), params.get("trunks")
        teacher, teacher_trunks = optax.incremental_update(
            student, (teacher, teacher_trunks), 1 - config.teacher.decay
        )
    norms = {f"gradient/{group}": optax.tree.norm(tree) for group, tree in gradients.items()}
    after = Step(params, state.teacher, kind, pairs, before, batch.drawn, state.carried)
    carried = method.advance(after._replace(ends_epoch=batch.ends_epoch))
    state = TrainState(params, moments, teacher, carried, teacher_trunks=teacher_trunks)
    state = jax.lax.with_sharding_constraint(state, weight_layouts(state, mesh))
    return state, metrics | norms, (backward, gradients)


def _on_mesh(compiled: Callable[[Any], Any], tuning: Tuning | None, mesh: Mesh) -> Any:
    if not tuning:
        return hosts.started_together(compiled(None))
    layout = batch_layout(mesh) if mesh.size > 1 else None
    compute = replace(tuning.compute, batch_layout=layout)
    return Fitted(compiled, replace(tuning, compute=compute), mesh)


def _trunks(tuning: Tuning | None, frozen: Frozen | None, params: Params) -> Trunks | None:
    return partial(tuning.features, params["trunks"], frozen) if tuning and frozen else None
