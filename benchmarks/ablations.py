"""Changes CoMem's settings a few at a time, and tests each change against what it started from.

    python -m benchmarks.ablations OUT DATA

DATA has the folders of `real_data.py`. The same command resumes, and the OUT of `standing.py`
already has the default's runs. To run a part, give `--only` a regular expression for the runs'
folders, such as `classes/` or `seed-42`.
"""

import argparse
import re
import sys
from statistics import fmean
from typing import NamedTuple

from benchmarks.real_data import NO_NOISE, SEEDS, STREAMS, command_line, finished, trial
from benchmarks.standing import against, scores_of
from benchmarks.stream import table
from comem_jax.cli.terminal import run_command
from comem_jax.report.runs import SavedRun
from comem_jax.runs.sweeps import Trial, run_trials


class Variant(NamedTuple):
    changes: dict
    base: str | None = "default"
    is_random: bool = True  # else one seed stands for all


BACKWARDS = {"data.tasks": ",".join(reversed(STREAMS["classes"][1].split(",")))}
SLOW_PARTS = {
    "loss.hull": 0.1,
    "replay.relation_kernel": 0.5,
    "verifier.recheck": True,
    "replay.samples": 8,
}
OFF_TERMS = {"loss.replay_contrast": 1, "loss.poe": 0.5, "loss.relation": 0.5}
STRIPPED = {
    "loss.generator": 0,
    "loss.edge": 0,
    "replay.edge_anchors": False,
    "replay.entropy_gate": False,
    **{f"sampler.{part}": False for part in ("npmi", "dpp", "steiner", "metropolis")},
}
NO_ADDITIONS = {
    "memory.paired": False,
    "memory.pool_size": 1,
    "memory.keep_unnamed": False,
    "replay.span_noise": False,
}
VARIANTS = {
    "stream": {
        "default": Variant({}, None),
        "text-tower": Variant({"train.towers": "text"}),
        "no-noise": Variant(NO_NOISE),
        "plain": Variant({"train.keep": "all", "train.protection": 0}, "no-noise"),
        "few-images": Variant({"verifier.images": 75}, "plain"),
        "stripped": Variant(STRIPPED, "plain"),
        "slow-parts": Variant(SLOW_PARTS, "plain"),
        "off-terms": Variant(OFF_TERMS, "plain"),
        "paper-alone": Variant(NO_ADDITIONS | SLOW_PARTS | OFF_TERMS, "plain"),
    },
    "classes": {
        "default": Variant({}, None, is_random=False),
        "reversed": Variant(BACKWARDS, is_random=False),
        "halves": Variant({"data.length": 16}, is_random=False),
        "0.2MB": Variant({"memory.budget_mb": 0.2}, is_random=False),
        "heads": Variant({"classes.classifier": "heads"}),
    },
}


def settings_of(stream: str, name: str | None) -> dict:
    if name is None:
        return {}
    variant = VARIANTS[stream][name]
    return settings_of(stream, variant.base) | variant.changes


def trials_of(stream: str, name: str, options: argparse.Namespace) -> list[Trial]:
    folder = "comem/test-2MB" if name == "default" else f"comem/{name}"
    settings = settings_of(stream, name) | options.overrides
    seeds = SEEDS if VARIANTS[stream][name].is_random else SEEDS[:1]
    return [trial(options.data, stream, folder, seed, settings) for seed in seeds]


def row_of(name: str, own: list[SavedRun], base: list[SavedRun]) -> list[str]:
    scores = [scores_of(own, key) for key in ("last", "forgetting", "general")]
    megabytes = fmean(run.results["memory_bytes"] for run in own) / 1e6
    return [name, str(len(own)), *scores, f"{megabytes:.2f}", against(own, base)]


def print_table(stream: str, options: argparse.Namespace) -> None:
    found = {
        name: [run for t in trials_of(stream, name, options) if (run := finished(t, options.out))]
        for name in VARIANTS[stream]
    }
    rows = [
        [*row_of(name, found[name], found.get(variant.base, [])), variant.base or ""]
        for name, variant in VARIANTS[stream].items()
        if found[name]
    ]
    table([stream, "Seeds", "Last", "Forgetting", "Everyday", "MB", "Verdict", "Against"], rows)


def main() -> int:
    options = command_line(__doc__)

    def everything() -> None:
        for stream, variants in VARIANTS.items():
            trials = [run for name in variants for run in trials_of(stream, name, options)]
            chosen = [run for run in trials if re.search(options.only, run.folder)]
            run_trials(chosen, str(options.out), lambda _: False)
            print_table(stream, options)

    return run_command(everything, options.overrides)


if __name__ == "__main__":
    sys.exit(main())
