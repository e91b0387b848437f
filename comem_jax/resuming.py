"""Which settings a saved run goes on with.

A setting that the user did not name is the run's own, so a default or a preset may change between
versions and lock nobody out.
"""

import copy
import logging
from collections.abc import Mapping
from functools import cache
from typing import Any

from flax.traverse_util import flatten_dict
from ml_collections import ConfigDict

from comem_jax import config as configs
from comem_jax.presets.retrieval import PRESETS

logger = logging.getLogger(__name__)

# These say what to learn now, or suit one start. `data.builtin` tells the config files apart.
_ALWAYS_NAMED = {"data.builtin", *configs.NOT_REMEMBERED}
_READING = [key for key in configs.NOT_REMEMBERED if key.startswith("data.")]


def with_own_settings(config: ConfigDict, stored: Mapping[str, Any]) -> ConfigDict:
    """`config`, with the saved run's value for each setting that the user did not name.

    A setting is named if it was an override, or if it differs from the built-in config that
    `config` is closest to. A preset that the run was not made with names all of them.
    """
    given = configs.settings_of(config)
    own = configs.DEFAULT_SETTINGS | flatten_dict(stored, sep=".")
    unnamed = given.keys() - configs.overridden(config) - _ALWAYS_NAMED
    if all(given[key] == own[key] for key in unnamed):
        return config
    preset, built_in = _closest(given, unnamed)
    unnamed = {key for key in unnamed if given[key] == built_in[key]}
    if preset and preset != _closest(own, unnamed)[0]:
        return config
    # The run's list of tasks goes with its data, and that must be read as it was.
    if "data.root" not in unnamed or not own["data.root"] or any(own[key] for key in _READING):
        unnamed -= {"data.root", "data.tasks"}

    kept = {key: own[key] for key in sorted(unnamed) if given[key] != own[key]}
    if kept:
        listing = ", ".join(f"{key}={value!r}" for key, value in kept.items())
        logger.warning("The run keeps its own %s.", listing)
    config = copy.deepcopy(config)
    config.update_from_flattened_dict(kept)
    return config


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
