"""A saved run's config: how it is read back, and which of its settings may change."""

from collections.abc import Mapping
from dataclasses import fields
from typing import Any

from ml_collections import ConfigDict

from comem_jax.common.dotted import flattened
from comem_jax.common.errors import UserError
from comem_jax.config.keys import SHARED, converted, default_of, is_of_a_method
from comem_jax.config.loading import add_missing, settings_of, with_absolute_paths, with_overrides
from comem_jax.data.reading import ReadOptions
from comem_jax.presets.retrieval import DEFAULTS, all_defaults

# These may differ each time a run is opened. Weights and data are checked by content instead.
_FREE = {"backbone", "cache_gb", "data.root", "data.tasks", "evaluate.watch"}
_FREE |= {"checkpoint.every_steps", "checkpoint.keep", "data.interleave", "data.svlc.splits"}
_FREE |= {"mesh.fsdp", "trunk.micro_batch", "trunk.remat", "profile_steps"}
_FREE |= {"keep_features", "report", "deterministic", "evaluate.every", "evaluate.keep_held_out"}
_FREE |= {"classes.classifier"}  # until there are classes, which the method then checks
_FREE |= {"privacy.classes"}
_FREE |= {f"data.{field.name}" for field in fields(ReadOptions)}
# These describe one dataset, and would misread the next, so an opened run does not bring them.
_OF_ONE_DATASET = """format image_column caption_column label_column images encoding split_column
    keep_splits whole_texts one_task template""".split()  # noqa: SIM905
NOT_REMEMBERED = {f"data.{name}": SHARED[f"data.{name}"] for name in _OF_ONE_DATASET}
NOT_REMEMBERED |= {"privacy.classes": ""}
# Nor does it bring these, which suit one machine or one start.
NOT_REMEMBERED |= {"mesh.fsdp": 1, "profile_steps": 0}
# These may differ in a run that starts from another's state.
_TUNABLE = tuple(
    """seed hub_discount train. loss. teacher. gate. sampler. memory.budget_mb fusion.learning_rate
    trunk.learning_rate trunk.lora_rate trunk.float32 trunk.bfloat16 rivals.reference
    classes.logit_scale decoder.batch_size decoder.learning_rate decoder.jitter
    fusion.jitter fusion.crossed fusion.fewest_steps fusion.trains_embeddings
    fusion.new_answers fusion.spread concepts.parser concepts.model concepts.vocabulary""".split()  # noqa: SIM905
)
# What a run did before there was such a setting, where that is not the setting's default.
BEFORE_IT_EXISTED = {
    "data.held_out_most": 0,
    "memory.full_pool": 0,
    "memory.head_share": 1.0,
    "train.noise": 0.0,
    "classes.noise": 0.0,
    "train.keep": "all",
    "train.protection": 0.0,
    "fusion.head": "pooled",
    "fusion.fewest_steps": 0,
    "fusion.crossed": False,
    "fusion.trains_embeddings": True,
}


def stored_config(stored: Mapping[str, Any]) -> ConfigDict:
    """A saved run's config. A setting that is newer than the run keeps the run as it was.

    Only the shared keys are checked here, so that a model opens without the methods' code.
    """
    for key, value in flattened(stored).items():
        if not is_of_a_method(key):
            converted(key, value)
    add_missing(config := ConfigDict(stored), DEFAULTS)
    config.update_from_flattened_dict(_implied(stored))
    return config.lock()


def reopened_config(stored: Mapping[str, Any], overrides: Mapping[str, Any] | None) -> ConfigDict:
    """The config to use a saved run with, after any `overrides` that it can take."""
    config = stored_config(stored)
    config.update_from_flattened_dict(NOT_REMEMBERED)
    config = with_absolute_paths(with_overrides(config, overrides) if overrides else config)
    if fixed := [key for key in changed_settings(stored, config) if not key.startswith(_TUNABLE)]:
        raise UserError(
            f"{', '.join(fixed)} cannot change once a run has begun. Drop that, or start a new run."
        )
    return config


def stored_settings(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Every setting of a saved run by its dotted key, with values for those that it lacks."""
    return flattened(all_defaults()) | _implied(stored) | flattened(stored)


def _implied(stored: Mapping[str, Any]) -> dict[str, Any]:
    """The settings that a saved run lacks, and whose defaults would change what it does."""
    own = flattened(stored)
    return {key: value for key, value in BEFORE_IT_EXISTED.items() if key not in own}


def changed_settings(stored: Mapping[str, Any], config: ConfigDict) -> dict[str, str]:
    """Describes how `config` differs from a saved run's, in the settings that affect its result."""
    own, changes = _implied(stored) | flattened(stored), {}
    for key, value in settings_of(config).items():
        before = own[key] if key in own else default_of(key)
        if value != before and key not in _FREE and _is_in_use(key, stored, config):
            changes[key] = f"{key} ({before!r} there, {value!r} here)"
    return changes


def _is_in_use(key: str, stored: Mapping[str, Any], config: ConfigDict) -> bool:
    if key.startswith(("trunk.", "loss.trunk")):
        return config.tune != "head"
    if key == "fusion.crossed" and config.method != "comem":
        return False
    if key.startswith(("fusion.", "loss.outputs")):
        return "fusion" in stored  # a run from before there were task heads has none yet
    if key == "privacy.delta":
        return bool(config.privacy.epsilon)
    if key.startswith(("classes.", "decoder.")) and key != "classes.noise":
        return key.partition(".")[0] in stored  # likewise
    if key.startswith("rivals.reference"):
        from comem_jax.methods import METHODS

        return METHODS[config.method].uses_reference
    return not is_of_a_method(key) or key.startswith(f"rivals.{config.method}.")
