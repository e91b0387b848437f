"""Loads a config, applies overrides, and checks the result before any work starts."""

import copy
import importlib
import pkgutil
import runpy
import traceback
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from comem_jax import presets
from comem_jax.common.dotted import flattened
from comem_jax.common.errors import UserError
from comem_jax.config.keys import converted
from comem_jax.data.streams.sources import listed
from comem_jax.presets.retrieval import all_defaults

BUILT_IN = [module.name for module in pkgutil.iter_modules(presets.__path__)]
_OVERRIDDEN = "_overridden"  # an attribute beside a config's fields, and so no setting


def load_config(spec: str = "retrieval", overrides: Mapping[str, Any] | None = None) -> ConfigDict:
    """Loads a config, and checks it.

    Args:
        spec: `FILE[:PRESET]`, or the name of a config that ships with the package.
        overrides: values by dotted key. Text is converted to the setting's type.
    """
    return with_overrides(_from_spec(spec), overrides)


def built_in(name: str, preset: str) -> ConfigDict:
    """Loads one of the `BUILT_IN` configs, unchecked."""
    return importlib.import_module(f"{presets.__name__}.{name}").get_config(preset)


def overridden(config: ConfigDict) -> set[str]:
    """The keys that `load_config` was given, which count as named even at their usual values."""
    return vars(config).get(_OVERRIDDEN, set())


def naming_all(config: ConfigDict, changes: Mapping[str, Any]) -> ConfigDict:
    """A changed copy, of which every setting counts as named."""
    return with_overrides(copy.deepcopy(config), settings_of(config) | dict(changes))


def settings_of(config: ConfigDict) -> dict[str, Any]:
    """Every setting by its dotted key."""
    return flattened(config.to_dict())


def check_config(config: ConfigDict) -> None:
    """Raises `UserError` for an unknown key, or a value that cannot work."""
    if not isinstance(config, ConfigDict):
        raise UserError(f"{config!r} is not a config. Make one with load_config.")
    from comem_jax.config.checks import check_values  # it imports the methods and the readers

    add_missing(config, all_defaults())
    check_values(config)
    if config.privacy.epsilon:  # held-out images are not covered, so only the user may pick them
        config.data.held_out_share = 0.0


def with_absolute_paths(config: ConfigDict) -> ConfigDict:
    """A copy that means the same from any working directory."""
    named, config = overridden(config), copy.deepcopy(config)
    vars(config)[_OVERRIDDEN] = named
    for section, key in ((config, "backbone"), (config.concepts, "model")):  # or a hub name
        if (folder := Path(section[key]).expanduser()).is_dir() and section[key] != "tiny":
            section[key] = str(folder.absolute())
    for section, key in (
        (config.data, "root"),
        (config.data, "interleave"),
        (config.data, "images"),
        (config.data.svlc, "splits"),
        (config.concepts, "vocabulary"),
        (config.privacy, "classes"),
        (config.rivals, "reference"),
        (config.rivals.get("engine", {"descriptions": ""}), "descriptions"),
    ):
        if path := section[key]:
            section[key] = str(Path(path).expanduser().absolute())
    watched = (Path(path).expanduser().absolute() for path in listed(config.evaluate.watch))
    config.evaluate.watch = ",".join(map(str, watched))
    return config


def with_overrides(config: ConfigDict, overrides: Mapping[str, Any] | None) -> ConfigDict:
    """Changes and checks `config`, in place."""
    add_missing(config, all_defaults())
    overrides = {key: converted(key, value) for key, value in (overrides or {}).items()}
    if overrides.get("train.epochs", config.train.epochs) != config.train.epochs:
        overrides.setdefault("train.epochs_for", "")  # they are meant for every task
    config.update_from_flattened_dict(overrides)
    vars(config)[_OVERRIDDEN] = overridden(config) | overrides.keys()
    check_config(config)
    return config


def add_missing(config: ConfigDict, defaults: Mapping[str, Any]) -> None:
    """Gives `config` the defaults that it lacks, so an old one works once there are more."""
    for key, default in defaults.items():
        if key not in config:
            with config.unlocked():
                config[key] = default
        elif isinstance(default, Mapping) and isinstance(config[key], ConfigDict):
            add_missing(config[key], default)


def _from_spec(spec: str) -> ConfigDict:
    name, colon, preset = spec.rpartition(":")
    if not colon or preset.endswith(".py"):  # a Windows drive has a colon too
        name, preset = spec, ""
    if (path := Path(name)).is_file():
        return _from_file(path, preset)
    if path.stem not in BUILT_IN or path.parent not in (Path(), Path("configs")):
        raise UserError(
            f"There is no config file {path}. The built-in ones: {', '.join(BUILT_IN)}."
        )
    return built_in(path.stem, preset)


def _from_file(path: Path, preset: str) -> ConfigDict:
    try:
        get_config = path.suffix == ".py" and runpy.run_path(str(path)).get("get_config")
        config = get_config and (get_config(preset) if preset else get_config())
    except UserError:
        raise
    except Exception as error:  # the file is the user's own code
        frames = traceback.extract_tb(error.__traceback__)
        lines = [f", line {frame.lineno}" for frame in frames if frame.filename == str(path)]
        cause = " ".join(str(error).split())
        raise UserError(f"{path}{''.join(lines[-1:])}: {type(error).__name__}: {cause}") from error
    if not isinstance(config, ConfigDict):
        raise UserError(f"{path} must be a Python file whose get_config(preset) returns a config.")
    return config
