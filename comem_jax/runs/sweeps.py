"""A grid of settings by seeds, from a TOML file, with a workdir for each run."""

import hashlib
import itertools
import json
import logging
import re
import tomllib
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from etils import epath
from ml_collections import ConfigDict

from comem_jax.common.display import printable
from comem_jax.common.dotted import flattened
from comem_jax.common.errors import UserError
from comem_jax.config import loading as configs
from comem_jax.config.resuming import former_values, listing
from comem_jax.config.stored import changed_settings, stored_settings
from comem_jax.devices import hosts
from comem_jax.report.runs import VARIANT_FILE, is_finished
from comem_jax.runs import intake, loop
from comem_jax.runs.opening import OpenRun
from comem_jax.runs.storage.workdir import Workdir

logger = logging.getLogger(__name__)

_SECTIONS = {"config": str, "seeds": list, "settings": dict, "grid": dict, "variants": dict}


class Trial(NamedTuple):
    variant: str
    folder: str  # within the sweep's
    config: ConfigDict


def read_sweep(
    path: Path, base: str | None = None, overrides: Mapping[str, Any] | None = None
) -> list[Trial]:
    """Every variant at every point of the grid, seed by seed. All their configs are checked.

    Args:
        base: in place of the file's `config`.
        overrides: in place of the file's `settings`; a `seed`, in place of its `seeds`.
    """
    sweep, overrides = _sections(path), dict(overrides or {})
    seeds = [overrides.pop("seed")] if "seed" in overrides else sweep.get("seeds", [42, 43, 44])
    if not seeds or len(set(map(str, seeds))) < len(seeds):
        raise UserError(f"{path}: seeds must be different whole numbers, such as [42, 43, 44].")
    shared, variants = flattened(sweep.get("settings", {})) | overrides, _variants(path, sweep)
    if varied := overrides.keys() & {key for changes in variants.values() for key in changes}:
        raise UserError(f"{path} varies {', '.join(sorted(varied))}. Drop that flag, or edit it.")
    if any("seed" in changes for changes in (shared, *variants.values())):
        raise UserError(f"{path}: list the seeds as `seeds = [...]` at the top, and nowhere else.")

    spec, trials = base or _beside(path, sweep.get("config", "retrieval")), []
    for seed, (name, changes) in itertools.product(seeds, variants.items()):
        try:
            config = configs.load_config(spec, shared | changes | {"seed": seed})
        except UserError as error:
            raise UserError(f"{path}, in {name!r}: {error}") from error
        folder = f"{_folder_name(name)}/seed-{config.seed}"
        trials.append(Trial(name, folder, configs.with_absolute_paths(config)))
    _warn_of_twins(trials[: len(variants)])
    return trials


def as_begun(trials: Sequence[Trial], out: str) -> list[Trial]:
    """Where a preset has changed since the sweep in `out` began, every trial keeps the old values.

    Any other difference from a saved run is refused, since a table would mislabel that run.
    """
    former: dict[str, Any] = {}
    for trial in trials:
        if stored := Workdir(_folder(out, trial)).read_json("config.json"):
            former |= former_values(trial.config, stored)
    if former:
        logger.warning("The sweep keeps the values that it began with: %s.", listing(former))

    def kept(config: ConfigDict) -> ConfigDict:
        named = configs.overridden(config)
        return configs.naming_all(config, {k: v for k, v in former.items() if k not in named})

    return [trial._replace(config=kept(trial.config)) for trial in trials]


def differences(stored: Mapping[str, Any], config: ConfigDict) -> list[str]:
    """What keeps a finished run from standing for `config`. Its inputs are not read again."""
    before = stored_settings(stored)
    inputs = {
        key: f"{key} ({before[key]!r} there, {value!r} here)"
        for key, value in configs.settings_of(config).items()
        if key.startswith(("backbone", "data.", "evaluate.")) and value != before[key]
    }
    return sorted((changed_settings(stored, config) | inputs).values())


def part_of(trials: Sequence[Trial], part: str) -> Sequence[Trial]:
    """Part `I/N`, from 1. Trials are dealt out in turn, so each part gets some of the slow ones."""
    match = re.fullmatch(r"(\d+)/(\d+)", part)
    if not match or not 1 <= int(match[1]) <= int(match[2]):
        raise UserError(f"--part {part} must be I/N, with I from 1 to N, as in 3/16.")
    return trials[int(match[1]) - 1 :: int(match[2])]


def run_trials(trials: Sequence[Trial], out: str, keeps_model: Callable[[Trial], bool]) -> None:
    """Runs or resumes each that is not finished. One that fails does not stop the others."""
    failed = []
    for number, trial in enumerate(trials, start=1):
        logger.info("[%d/%d] %s", number, len(trials), trial.folder)
        try:
            run_trial(trial, out, keeps_model(trial))
        except Exception as error:  # a device may run out of memory, for one
            if hosts.count() > 1:  # they may be out of step
                raise
            is_bug = not isinstance(error, UserError)
            logger.error("%s failed. %s", trial.folder, printable(str(error)), exc_info=is_bug)
            failed.append(trial.folder)
    if failed:
        raise UserError(f"{len(failed)} of {len(trials)} runs failed: {', '.join(failed)}.")


def run_trial(trial: Trial, out: str, keep_models: bool) -> None:
    """Runs or resumes it in its folder under `out`, unless it is finished."""
    workdir = Workdir(_folder(out, trial))
    if is_finished(workdir.last_results()):
        if changed := differences(workdir.read_json("config.json"), trial.config):
            raise UserError(
                f"It was run with other settings: {', '.join(changed)}. Use a new --out."
            )
    else:
        opened = OpenRun.start(configs.naming_all(trial.config, {}), workdir.path)
        loop.learn(opened, intake.rest_of_stream(opened.run))
    if workdir.read_json(VARIANT_FILE) != (variant := {"name": trial.variant}):
        with workdir.writing():
            workdir.write_json(VARIANT_FILE, variant)
    if not keep_models and hosts.is_lead():
        for checkpoint in workdir.checkpoints.folder.glob("task-*"):
            checkpoint.rmtree()


def _folder(out: str, trial: Trial) -> epath.Path:
    return epath.Path(out) / trial.folder


def _warn_of_twins(trials: Sequence[Trial]) -> None:
    """Over another base config, a variant may change nothing, and would be taken for a tie."""
    first: dict[str, str] = {}
    for trial in trials:
        name = first.setdefault(trial.config.to_json(sort_keys=True), trial.variant)
        if name != trial.variant:
            logger.warning("%r has the same settings as %r.", trial.variant, name)


def _sections(path: Path) -> dict[str, Any]:
    try:
        sweep = tomllib.loads(path.read_text("utf-8-sig"))
    except OSError as error:
        raise UserError(f"Cannot read {path} ({error.strerror}). See configs/sweeps/.") from error
    except (tomllib.TOMLDecodeError, UnicodeError) as error:
        raise UserError(f"{path} is not TOML in UTF-8: {error}. See docs/sweeps.md.") from error
    for name, value in sweep.items():
        if name not in _SECTIONS:
            raise UserError(f"{path} has {name!r}. A sweep has only: {', '.join(_SECTIONS)}.")
        if not isinstance(value, _SECTIONS[name]):
            raise UserError(f"{path}: {name} = {value!r} has the wrong form. See docs/sweeps.md.")
    return sweep


def _variants(path: Path, sweep: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """The settings of each named variant at each point of the grid, by a name for both."""
    grid, found = flattened(sweep.get("grid", {})), {}
    for key, values in grid.items():
        if not isinstance(values, list) or not values:
            raise UserError(f"{path}: {key} is in the grid, so it needs a list of values.")
    for name, changes in (sweep.get("variants") or {"": {}}).items():
        if not isinstance(changes, dict):
            raise UserError(f"{path}: the variant {name!r} must be like {{ loss.hull = 0 }}.")
        if twice := grid.keys() & flattened(changes).keys():
            raise UserError(f"{path}: {min(twice)} is in both the grid and the variant {name!r}.")
        for values in itertools.product(*grid.values()):
            point = dict(zip(grid, values, strict=True))
            words = [name, *(_described(key, value) for key, value in point.items())]
            found[", ".join(filter(None, words)) or "default"] = flattened(changes) | point
    return found


def _described(key: str, value: Any) -> str:
    text = value if isinstance(value, str) else json.dumps(value, default=str)
    return text if key == "method" else f"{key}={text}"


def _beside(path: Path, spec: str) -> str:
    """A config file is looked for next to the sweep's first."""
    return str(path.parent / spec) if (path.parent / spec.partition(":")[0]).is_file() else spec


def _folder_name(variant: str) -> str:
    """Safe on any file system, and different for different variants."""
    if re.fullmatch(r"[a-z0-9_]{1,60}", variant):
        return variant
    words = re.sub(r"[^a-z0-9_.=]+", "-", variant.lower()).strip("-.")[:60]
    return f"{words}-{hashlib.sha256(variant.encode()).hexdigest()[:6]}".lstrip("-")
