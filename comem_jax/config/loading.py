"""Loads a config, applies overrides, and checks the result before any work starts."""

import copy
import difflib
import importlib
import math
import numbers
import pkgutil
import runpy
import traceback
from collections.abc import Callable, Mapping
from dataclasses import fields
from pathlib import Path
from typing import Any

from flax.traverse_util import flatten_dict
from ml_collections import ConfigDict

from comem_jax import presets
from comem_jax.common.errors import UserError
from comem_jax.common.records import KIND_NAMES
from comem_jax.data.formats import FORMATS
from comem_jax.data.reading import ReadOptions
from comem_jax.data.scenes.streams import STREAMS
from comem_jax.data.streams.sources import listed
from comem_jax.methods import METHODS
from comem_jax.presets.retrieval import DEFAULTS
from comem_jax.runs.ordering import ORDERS
from comem_jax.training.epochs import epochs_by_name

_DEFAULTS = flatten_dict(DEFAULTS, sep=".")
BUILT_IN = [module.name for module in pkgutil.iter_modules(presets.__path__)]
_BOOLEANS = {"true": True, "1": True, "false": False, "0": False}
_ACCEPTED = {bool: bool, int: numbers.Integral, float: numbers.Real, str: Path}
_TYPE_NAMES = {bool: "true or false", int: "a whole number", float: "a number", str: "text"}
_LARGEST = 3e38  # in float32
_OVERRIDDEN = "_overridden"  # an attribute beside a config's fields, and so no setting

_CHOICES = {
    "method": tuple(METHODS),
    "tune": ("head", "full", "lora"),
    "evaluate.split": ("test", "val"),
    "data.format": ("", *FORMATS),
    "data.kind": ("", *KIND_NAMES),
    "data.builtin": STREAMS,
    "data.order": ("default", *ORDERS),
    "data.vqacl.skills": ("ten", "four"),
    "data.clove.stream": ("scene", "function"),
    "concepts.parser": ("rules", "prompted"),
    "teacher.kind": ("previous", "initial", "ema"),
    "verifier.model": ("teacher", "student"),
    "verifier.projection": ("low_rank", "dense"),
    "replay.generator_loss": ("mmd", "sinkhorn"),
}
# These may differ each time a run is opened. Weights and data are checked by content instead.
_FREE = {"backbone", "cache_gb", "data.root", "data.tasks", "evaluate.watch"}
_FREE |= {"checkpoint.every_steps", "checkpoint.keep", "data.interleave", "data.svlc.splits"}
_FREE |= {"mesh.fsdp", "trunk.micro_batch", "trunk.remat", "profile_steps"}
_FREE |= {"keep_features", "report", "deterministic"}
_FREE |= {f"data.{field.name}" for field in fields(ReadOptions)}
# These describe one dataset, and would misread the next, so an opened run does not bring them.
_OF_ONE_DATASET = """format image_column caption_column label_column images encoding split_column
    keep_splits whole_texts one_task""".split()  # noqa: SIM905
NOT_REMEMBERED = {f"data.{name}": _DEFAULTS[f"data.{name}"] for name in _OF_ONE_DATASET}
# Nor does it bring these, which suit one machine or one start.
NOT_REMEMBERED |= {"mesh.fsdp": 1, "profile_steps": 0}
# These may differ in a run that starts from another's state.
_TUNABLE = tuple(
    """seed hub_discount train. loss. teacher. gate. sampler. memory.budget_mb fusion.learning_rate
    trunk.learning_rate trunk.lora_rate trunk.float32 rivals.reference
    fusion.new_answers fusion.spread concepts.parser concepts.model concepts.vocabulary""".split()  # noqa: SIM905
)
# No number may be negative. These have a narrower range.
_RANGES: dict[str, tuple[Callable[[float], bool], str]] = {
    "above 0": (
        lambda value: value > 0,
        """checkpoint.every_steps checkpoint.keep data.scenes.train data.scenes.test
        train.epochs train.batch_size train.clip_norm
        fusion.hidden fusion.new_answers trunk.lora_rank mesh.fsdp
        train.logit_scale verifier.images verifier.held_out_share verifier.max_concepts
        verifier.rank verifier.temperature gate.tail_weight memory.pool_size memory.anchor_decay
        memory.count_half_life sampler.subgraphs sampler.max_edges sampler.negatives replay.rank
        replay.relation_rank replay.aggregator_hidden replay.edge_hidden replay.generator_hidden
        rivals.reference_images rivals.lwf.temperature rivals.cclip.hidden""",
    ),
    "at least 2": (lambda value: value >= 2, "sampler.max_nodes replay.samples"),
    "at most 1,048,576": (  # each of these is the length of an array
        lambda value: value <= 2**20,
        """train.batch_size fusion.hidden trunk.lora_rank verifier.rank concepts.max_relations
        sampler.subgraphs sampler.max_nodes sampler.max_edges sampler.max_anchors replay.samples
        replay.rank replay.relation_rank replay.aggregator_hidden replay.edge_hidden
        replay.generator_hidden rivals.ctp.queue rivals.cclip.hidden data.length""",
    ),
    "below 1": (lambda value: value < 1, "sampler.current_share"),
    "at most 5": (lambda value: value <= 5, "data.vqacl.unseen_group"),
    "at most 64": (lambda value: value <= 64, "sampler.negatives"),
    "below 0.5": (lambda value: value < 0.5, "data.held_out_share"),
    "at most 1": (
        lambda value: value <= 1,
        """teacher.decay verifier.held_out_share gate.confidence gate.entropy_quantile
        memory.prototype_rate memory.anchor_decay data.max_skipped_share
        rivals.wise_ft.share rivals.cclip.share rivals.zaf.rate hub_discount""",
    ),
}


def load_config(spec: str = "retrieval", overrides: Mapping[str, Any] | None = None) -> ConfigDict:
    """A checked config.

    Args:
        spec: `FILE[:PRESET]`, or the name of a config that ships with the package.
        overrides: values by dotted key. Text is converted to the setting's type.
    """
    config = _from_spec(spec)
    _add_missing(config, DEFAULTS)
    return _with_overrides(config, overrides)


def built_in(name: str, preset: str) -> ConfigDict:
    """One of `BUILT_IN`."""
    return importlib.import_module(f"{presets.__name__}.{name}").get_config(preset)


def overridden(config: ConfigDict) -> set[str]:
    """The keys that `load_config` was given, which count as named even at their usual values."""
    return vars(config).get(_OVERRIDDEN, set())


def naming_all(config: ConfigDict, changes: Mapping[str, Any]) -> ConfigDict:
    """A changed copy, of which every setting counts as named."""
    return _with_overrides(copy.deepcopy(config), settings_of(config) | dict(changes))


def settings_of(config: ConfigDict) -> dict[str, Any]:
    """Every setting by its dotted key."""
    return flatten_dict(config.to_dict(), sep=".")


def stored_settings(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Likewise for a saved run's config. A setting that is newer than the run has its default."""
    return _DEFAULTS | flatten_dict(stored, sep=".")


def check_config(config: ConfigDict) -> None:
    """Raises `UserError` for an unknown key, or a value that cannot work."""
    if not isinstance(config, ConfigDict):
        raise UserError(f"{config!r} is not a config. Make one with load_config.")
    _add_missing(config, DEFAULTS)
    settings = settings_of(config)
    for key, value in settings.items():
        _converted(key, value)
        if key in _CHOICES and value not in _CHOICES[key]:
            choices = ", ".join(filter(None, _CHOICES[key]))
            raise UserError(f"{key}={value} is not available. Choose from: {choices}.")
        if not isinstance(value, str) and not 0 <= value < math.inf:
            raise UserError(f"{key}={value} must be a finite number, 0 or more.")
        if not isinstance(value, str) and value > _LARGEST and key != "seed":
            raise UserError(f"{key}={value} is more than can be computed with. Give a smaller one.")
    for wanted, (holds, keys) in _RANGES.items():
        for key in keys.split():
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
    if config.sampler.max_anchors < config.sampler.max_nodes:
        raise UserError(
            "sampler.max_anchors must be at least sampler.max_nodes: one for each node."
        )


def stored_config(
    stored: Mapping[str, Any], overrides: Mapping[str, Any] | None = None
) -> ConfigDict:
    """A saved run's config. A setting that is newer than the run takes its default."""
    config = load_config(overrides=flatten_dict(stored, sep="."))
    config = with_absolute_paths(_with_overrides(config, overrides))
    if fixed := [key for key in changed_settings(stored, config) if not key.startswith(_TUNABLE)]:
        raise UserError(
            f"{', '.join(fixed)} cannot change once a run has begun. Drop that, or start a new run."
        )
    return config


def changed_settings(stored: Mapping[str, Any], config: ConfigDict) -> dict[str, str]:
    """How `config` differs from a saved run's, in the settings that affect its result."""
    before = stored_settings(stored)
    unused: tuple[str, ...] = ("trunk.", "loss.trunk") if config.tune == "head" else ()
    if "fusion" not in stored:  # it has no such head yet
        unused += ("fusion.", "loss.outputs")
    unused += tuple(f"rivals.{name}." for name in METHODS if name != config.method)
    if config.method not in ("zscl", "zaf"):
        unused += ("rivals.reference",)
    return {
        key: f"{key} ({before[key]!r} there, {value!r} here)"
        for key, value in settings_of(config).items()
        if value != before[key] and key not in _FREE and not key.startswith(unused)
    }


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
        (config.rivals, "reference"),
    ):
        if path := section[key]:
            section[key] = str(Path(path).expanduser().absolute())
    watched = (Path(path).expanduser().absolute() for path in listed(config.evaluate.watch))
    config.evaluate.watch = ",".join(map(str, watched))
    return config


def _with_overrides(config: ConfigDict, overrides: Mapping[str, Any] | None) -> ConfigDict:
    overrides = {key: _converted(key, value) for key, value in (overrides or {}).items()}
    if overrides.get("train.epochs", config.train.epochs) != config.train.epochs:
        overrides.setdefault("train.epochs_for", "")  # they are meant for every task
    config.update_from_flattened_dict(overrides)
    vars(config)[_OVERRIDDEN] = overridden(config) | overrides.keys()
    check_config(config)
    return config


def _add_missing(config: ConfigDict, defaults: Mapping[str, Any]) -> None:
    """A config that was written out in full still works once there are more settings."""
    for key, default in defaults.items():
        if key not in config:
            with config.unlocked():
                config[key] = default
        elif isinstance(default, Mapping) and isinstance(config[key], ConfigDict):
            _add_missing(config[key], default)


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


def _converted(key: str, value: Any) -> Any:
    if key not in _DEFAULTS:
        close = difflib.get_close_matches(key, _DEFAULTS, n=1)
        hint = f"Did you mean {close[0]}?" if close else "See comem_jax/presets/retrieval.py."
        raise UserError(f"There is no setting {key}. {hint}")
    kind = type(_DEFAULTS[key])
    try:
        if isinstance(value, str):
            return _BOOLEANS[value.lower()] if kind is bool else kind(value)
        if isinstance(value, _ACCEPTED[kind]) and isinstance(value, bool) == (kind is bool):
            return kind(value)
    except (KeyError, ValueError, OverflowError):
        pass
    raise UserError(f"{key} takes {_TYPE_NAMES[kind]}, not {value!r}.")
