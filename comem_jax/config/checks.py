"""Refuses a value that cannot work, before any work starts."""

import math
from collections.abc import Callable, Iterator
from typing import Any, get_type_hints

from ml_collections import ConfigDict

from comem_jax.common.dotted import flattened
from comem_jax.common.errors import UserError
from comem_jax.config.keys import converted
from comem_jax.data.formats import FORMATS
from comem_jax.data.masks.layouts import MASK_FORMATS
from comem_jax.data.scenes.streams import STREAMS
from comem_jax.methods import METHODS
from comem_jax.tasks import KINDS
from comem_jax.tasks.ordering import ORDERS
from comem_jax.training.epochs import epochs_by_name

_LARGEST = 3e38  # in float32
_CHOICES = {
    "tune": ("head", "full", "lora"),
    "evaluate.split": ("test", "val"),
    "train.towers": ("both", "text", "image"),
    "train.keep": ("auto", "val", "all"),
    "data.format": ("", *FORMATS, *MASK_FORMATS),
    "data.builtin": STREAMS,
    "data.order": ("default", *ORDERS),
    "data.vqacl.skills": ("ten", "four"),
    "data.clove.stream": ("scene", "function"),
    "concepts.parser": ("rules", "prompted"),
    "classes.classifier": ("memory", "heads"),
    "fusion.head": ("attending", "pooled"),
    "teacher.kind": ("previous", "initial", "ema"),
    "verifier.model": ("teacher", "student"),
    "verifier.projection": ("low_rank", "dense"),
    "replay.generator_loss": ("mmd", "sinkhorn"),
}
_EPSILONS = (0.01, 500)
_FOR_A_GUARANTEE = {
    "method": ("comem", "no other method learns from a noised release"),
    "tune": ("head", "trunks that train see the images"),
    "classes.classifier": ("memory", "heads that train see the images"),
    "data.length": (0, "the cuts would depend on the training data"),
    "data.order": ("default", "the order would depend on the training data"),
}
# No number may be negative. These have a narrower range.
RANGES: dict[str, tuple[Callable[[float], bool], str]] = {
    "above 0": (
        lambda value: value > 0,
        """checkpoint.every_steps checkpoint.keep data.scenes.train data.scenes.test
        evaluate.every train.epochs train.batch_size train.clip_norm
        fusion.hidden fusion.new_answers trunk.lora_rank mesh.fsdp
        classes.logit_scale decoder.hidden decoder.batch_size
        train.logit_scale verifier.images verifier.held_out_share verifier.max_concepts
        verifier.rank verifier.temperature gate.tail_weight memory.pool_size memory.anchor_decay
        memory.count_half_life sampler.subgraphs sampler.max_edges sampler.negatives replay.rank
        replay.relation_rank replay.aggregator_hidden replay.edge_hidden replay.generator_hidden
        rivals.reference_images privacy.delta""",
    ),
    "at least 2": (lambda value: value >= 2, "sampler.max_nodes replay.samples"),
    "at most 1,048,576": (  # each of these is the length of an array
        lambda value: value <= 2**20,
        """train.batch_size fusion.hidden trunk.lora_rank verifier.rank concepts.max_relations
        sampler.subgraphs sampler.max_nodes sampler.max_edges sampler.max_anchors replay.samples
        replay.rank replay.relation_rank replay.aggregator_hidden replay.edge_hidden
        replay.generator_hidden data.length decoder.hidden decoder.batch_size""",
    ),
    "below 1": (lambda value: value < 1, "sampler.current_share privacy.delta"),
    "at most 5": (lambda value: value <= 5, "data.vqacl.unseen_group"),
    "at most 64": (lambda value: value <= 64, "sampler.negatives"),
    "below 0.5": (lambda value: value < 0.5, "data.held_out_share"),
    "at most 1": (
        lambda value: value <= 1,
        """teacher.decay verifier.held_out_share gate.confidence gate.entropy_quantile
        memory.prototype_rate memory.anchor_decay data.max_skipped_share
        hub_discount""",
    ),
}


def check_values(config: ConfigDict) -> None:
    """Raises `UserError` for an unknown key, or for a value that is out of its range."""
    settings = flattened(config.to_dict())
    choices = _CHOICES | {"method": tuple(METHODS), "data.kind": ("", *KINDS)}
    for key, value in settings.items():
        converted(key, value)
        if key in choices and value not in choices[key]:
            names = ", ".join(filter(None, choices[key]))
            raise UserError(f"{key}={value} is not available. Choose from: {names}.")
        if not isinstance(value, str) and not 0 <= value < math.inf:
            raise UserError(f"{key}={value} must be a finite number, 0 or more.")
        if not isinstance(value, str) and value > _LARGEST and key != "seed":
            raise UserError(f"{key}={value} is more than can be computed with. Give a smaller one.")
    for wanted, (holds, keys) in RANGES.items():
        for key in (*keys.split(), *_declared(wanted)):
            if not holds(settings[key]):
                raise UserError(f"{key}={settings[key]} must be {wanted}.")
    epochs_by_name(config.train.epochs_for)
    if config.memory.prototype_share + config.memory.edge_share >= 1:
        raise UserError("memory.prototype_share and memory.edge_share must sum to less than 1.")
    try:
        "".encode(config.data.encoding or "utf-8")
    except LookupError as error:
        raise UserError(
            f"data.encoding={config.data.encoding} is unknown. Give one such as gb18030 or cp1251."
        ) from error
    has_pairs = config.memory.paired or config.method != "comem"
    if config.hub_discount and not (METHODS[config.method].keeps_pairs and has_pairs):
        raise UserError(
            "hub_discount needs a memory of feature pairs: method=comem with memory.paired=true, "
            "pair_distill or gaussian. Use one of those, or set hub_discount=0."
        )
    if config.evaluate.keep_held_out and config.tune != "head":
        raise UserError(
            "evaluate.keep_held_out needs tune=head, as trunks that train must see the images. "
            "Keep the held-out files instead."
        )
    if config.privacy.epsilon:
        _check_guarantee(settings)
    if config.sampler.max_anchors < config.sampler.max_nodes:
        raise UserError(
            "sampler.max_anchors must be at least sampler.max_nodes: one for each node."
        )


def _check_guarantee(settings: dict[str, Any]) -> None:
    if not _EPSILONS[0] <= settings["privacy.epsilon"] <= _EPSILONS[1]:
        raise UserError("privacy.epsilon must be from {} to {}, or 0 for none.".format(*_EPSILONS))
    for key, (value, why) in _FOR_A_GUARANTEE.items():
        if settings[key] != value:
            raise UserError(f"privacy.epsilon needs {key}={value}, as {why}.")


def _declared(wanted: str) -> Iterator[str]:
    """The methods' own settings that are annotated with that range."""
    for name, method in METHODS.items():
        hints = get_type_hints(type(method.settings), include_extras=True)
        for field, hint in hints.items():
            if wanted in getattr(hint, "__metadata__", ()):
                yield f"rivals.{name}.{field}"
