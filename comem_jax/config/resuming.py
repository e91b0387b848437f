"""Which settings a saved run goes on with.

A setting that the user did not name is the run's own, so a default or a preset may change between
versions and lock nobody out.
"""

import logging
from collections.abc import Mapping
from functools import cache
from typing import Any

from ml_collections import ConfigDict

from comem_jax.config import loading as configs
from comem_jax.config.stored import BEFORE_IT_EXISTED, NOT_REMEMBERED, stored_settings
from comem_jax.presets.retrieval import PRESETS

logger = logging.getLogger(__name__)

# These say what to learn now, or suit one start. `data.builtin` tells the config files apart.
_ALWAYS_NAMED = {"data.builtin", *NOT_REMEMBERED}
_READING = [key for key in NOT_REMEMBERED if key.startswith("data.")]
# What a released version had otherwise, by preset.
_CHANGED = """loss.hull replay.relation_kernel replay.samples verifier.recheck
    fusion.learning_rate loss.outputs memory.noise loss.distillation"""
_REVISED = dict.fromkeys(("", "smoke"), _CHANGED) | {
    "private": f"{_CHANGED} train.epochs",
    "paper": """tune train.epochs train.epochs_for train.learning_rate trunk.learning_rate
    fusion.learning_rate replay.aggregator_rate replay.generator_rate verifier.temperature
    memory.budget_mb""",
}


def with_own_settings(config: ConfigDict, stored: Mapping[str, Any]) -> ConfigDict:
    """`config`, with the saved run's value for each setting that the user did not name.

    A setting is named if it was an override, or if it differs from the built-in config that
    `config` is closest to. A preset that the run was not made with names all of them.
    """
    if not (kept := _kept(config, stored)):
        return config
    logger.warning("The run keeps its own %s.", listing(kept))
    return configs.naming_all(config, kept)


def former_values(config: ConfigDict, stored: Mapping[str, Any]) -> dict[str, Any]:
    """Those of a saved run's own settings that a later version has given another default."""
    given = configs.settings_of(config)
    revised = _REVISED.get(_closest(given, given.keys() - configs.overridden(config))[0], "")
    return {
        key: value
        for key, value in _kept(config, stored).items()
        if key in revised.split() or (key, value) in BEFORE_IT_EXISTED.items()
    }


def listing(settings: Mapping[str, Any]) -> str:
    return ", ".join(f"{key}={value!r}" for key, value in settings.items())


def _kept(config: ConfigDict, stored: Mapping[str, Any]) -> dict[str, Any]:
    given = configs.settings_of(config)
    own = stored_settings(stored)
    unnamed = given.keys() - configs.overridden(config) - _ALWAYS_NAMED
    if given["memory.secret_noise"]:  # a wish for privacy is never overruled
        unnamed -= {"memory.secret_noise"}
    if all(given[key] == own[key] for key in unnamed):
        return {}
    preset, built_in = _closest(given, unnamed)
    unnamed = {key for key in unnamed if given[key] == built_in[key]}
    dated = {*_REVISED.get(preset, "").split(), *BEFORE_IT_EXISTED}  # these tell no preset apart
    if preset and preset != _closest(own, unnamed - dated | {"memory.secret_noise"})[0]:
        return {}
    # The run's list of tasks goes with its data, and that must be read as it was.
    if "data.root" not in unnamed or not own["data.root"] or any(own[key] for key in _READING):
        unnamed -= {"data.root", "data.tasks"}

    return {key: own[key] for key in sorted(unnamed) if given[key] != own[key]}


def _closest(settings: Mapping[str, Any], keys: set[str]) -> tuple[str, dict[str, Any]]:
    """The preset and the settings of the built-in config that differs in the fewest of `keys`."""
    return min(_built_in(), key=lambda one: sum(one[1][key] != settings[key] for key in keys))


@cache
def _built_in() -> list[tuple[str, dict[str, Any]]]:
    return [
        (preset, configs.settings_of(configs.built_in(name, preset)))
        for preset in ("", *PRESETS)
        for name in configs.BUILT_IN
    ]
