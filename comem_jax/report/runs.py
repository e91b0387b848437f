"""Finds finished runs, and groups those that differ only in their seed."""

import json
import logging
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from etils import epath

from comem_jax.common.display import printable
from comem_jax.common.dotted import flattened
from comem_jax.common.errors import UserError
from comem_jax.common.files import absolute_path, read_json

logger = logging.getLogger(__name__)

VARIANT_FILE = "variant.json"  # what a sweep calls the run
_FORMS = {
    "stages": [str],
    "tasks": [str],
    "scores": [[int | float | None]],
    "watched": [{"path": str}],
}
_NO_EFFECT = (  # the starts of the settings that change no result
    *("seed", "cache_gb", "keep_features", "report", "profile_steps", "deterministic"),
    *("checkpoint.", "mesh.", "trunk.micro_batch", "trunk.remat", "data.root", "evaluate.watch"),
    "evaluate.keep_held_out",
    "data.held_out_most",  # where it matters, the hashes of the data differ
)


class SavedRun(NamedTuple):
    """What a comparison reads from one workdir."""

    path: epath.Path
    results: dict[str, Any]
    settings: dict[str, Any]  # by dotted key
    variant: str
    by_image: dict[str, list[float]]  # the last model's scores, by held-out set's fingerprint

    @property
    def seconds(self) -> float | None:
        """The time that its tasks took, by its log. A task that was resumed counts from there."""
        if not (log := self.path / "metrics.jsonl").exists():
            return None
        ends = (line for line in log.read_bytes().splitlines() if b'"task/seconds"' in line)
        return sum(json.loads(line)["task/seconds"] for line in ends) or None


Groups = dict[str, list[SavedRun]]  # by label, each in the order of its seeds


def read_results(workdir: epath.Path) -> dict[str, Any]:
    """Reads `results.json`. One that is missing, or that no run wrote, reads as empty."""
    results = read_json(workdir / "results.json")
    fits = (has_form(results[key], form) for key, form in _FORMS.items() if key in results)
    return results if all(fits) and results.keys() >= {"stages", "tasks", "scores"} else {}


@contextmanager
def blaming_results(folders: Sequence[Any]) -> Iterator[None]:
    """Reports an error in the block as damage to the results or settings in `folders`."""
    try:
        yield
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise UserError(
            f"A results.json or config.json in {', '.join(map(str, folders))} seems damaged "
            f"({type(error).__name__}: {error}). Repeat that run's last command to write it again."
        ) from error


def is_finished(results: Mapping[str, Any]) -> bool:
    rows = len(results.get("scores", ()))
    return rows > 0 and (results.get("method") == "joint" or rows == len(results.get("tasks", ())))


def find_runs(folders: Sequence[str], defaults: Mapping[str, Any]) -> list[SavedRun]:
    """Reads the finished runs in or below `folders`. A setting newer than a run has its default."""
    runs: list[SavedRun] = []
    for root in [absolute_path(folder) for folder in folders]:
        if not (paths := list(_workdirs(root))):
            raise UserError(f"{root} holds no run. Give workdirs, or the folder of a sweep.")
        for path in paths:
            results, config = read_results(path), read_json(path / "config.json")
            if not is_finished(results) or "seed" not in config:
                shown = printable(str(path))
                logger.warning("%s is unfinished or damaged, and is left out.", shown)
            elif all(path != run.path for run in runs):
                saved = read_json(path / "by_image.json")
                by_image = saved["scores"] if saved.get("stages") == len(results["stages"]) else {}
                variant = str(read_json(path / VARIANT_FILE).get("name", ""))
                settings = {**defaults, **flattened(config)}
                runs.append(SavedRun(path, results, settings, variant, by_image))
    if not runs:
        raise UserError("None of these runs is finished. Run the same command again to finish one.")
    return runs


def grouped(runs: Sequence[SavedRun]) -> Groups:
    """Groups runs that differ only in seed, labelled by name and by what sets them apart."""
    groups = defaultdict(list)
    for run in sorted(runs, key=lambda run: run.settings["seed"]):
        data = [run.results.get(key) for key in ("tasks", "held_out_data", "training_data")]
        name = run.variant or run.results["method"]
        groups[name, json.dumps([_effective(run), data], sort_keys=True)].append(run)
    labelled: Groups = {}
    for (name, _), members in groups.items():
        keys = differing([group[0] for (other, _), group in groups.items() if other == name])
        label = ", ".join([name, *(f"{key}={members[0].settings.get(key)}" for key in keys)])
        labelled[f"{label} ({members[0].path})" if label in labelled else label] = members
    return labelled


def differing(runs: Sequence[SavedRun]) -> list[str]:
    """Lists the settings that affect a result and are not the same in all of `runs`."""
    first, *others = map(_effective, runs)
    return [key for key, value in first.items() if any(o.get(key) != value for o in others)]


def has_form(value: Any, form: Any) -> bool:
    """Whether `value` matches `form`: a type, a list of one form, or a dict of forms."""
    if isinstance(form, list):
        return isinstance(value, list) and all(has_form(item, form[0]) for item in value)
    if isinstance(form, dict):
        return isinstance(value, dict) and all(has_form(value.get(k), f) for k, f in form.items())
    return isinstance(value, form)


def _effective(run: SavedRun) -> dict[str, Any]:
    return {key: value for key, value in run.settings.items() if not key.startswith(_NO_EFFECT)}


def _workdirs(folder: epath.Path) -> Iterator[epath.Path]:
    if (folder / "results.json").exists():
        yield folder
    elif folder.is_dir():
        for child in sorted(folder.iterdir()):
            yield from _workdirs(child)
