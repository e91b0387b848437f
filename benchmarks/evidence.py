"""Runs the rivals and the ablations on a stream of retrieval tasks, and prints Markdown tables.

    python benchmarks/evidence.py OUT --config.data.root=DATA --config.data.tasks=a,b,c

The same command resumes. To use several cores or machines, start one with each `--part I/N`, and
then one without, for the tables. Only the models that are scored again are kept.
"""

import argparse
import hashlib
import sys
from collections.abc import Iterator
from pathlib import Path

from hub_discount import discount_table

from comem_jax import UserError, load_config
from comem_jax.cli.terminal import parse_with_overrides, run_command
from comem_jax.config.loading import settings_of
from comem_jax.data.streams.arranging import ArrangedStream
from comem_jax.methods import METHODS
from comem_jax.presets.retrieval import DEFAULTS
from comem_jax.report import comparison, runs
from comem_jax.report.formats import as_markdown
from comem_jax.runs.sweeps import Trial, differences, part_of, read_sweep, run_trials

SWEEPS = Path(__file__).parents[1] / "configs/sweeps"
# Those that tie for first. So does `joint`, which has neither a budget nor an order.
LEADERS = ("comem", "pair_distill", "gaussian", "derpp")
RESCORED = [name for name in LEADERS if METHODS[name].keeps_pairs]
SMALL_MB = 0.25


def studies(base: str | None, flags: dict[str, str]) -> Iterator[tuple[str, list[Trial]]]:
    """Each table's title and runs. The others are tested against its first variant."""
    methods = read_sweep(SWEEPS / "table1_tuned.toml", base, flags)
    data = methods[0].config.data
    if data.length or data.interleave or data.order != "default" or data.builtin == "mixed":
        raise UserError(
            "This reverses data.tasks, so it takes a plain stream: no data.order, data.length, "
            "data.interleave or data.builtin=mixed. For those, use `comem sweep`."
        )
    yield "Every method", methods

    backwards = {"data.tasks": ",".join(reversed(ArrangedStream(data, {}).names))}
    small = {"memory.budget_mb": SMALL_MB}
    for title, changes in {
        f"At {SMALL_MB} MB": small,
        "Reversed": backwards,
        f"Reversed, at {SMALL_MB} MB": backwards | small,
    }.items():
        trials = read_sweep(SWEEPS / "table1_tuned.toml", base, flags | changes)
        yield title, [trial for trial in trials if trial.variant in LEADERS]

    yield "Ablations", read_sweep(SWEEPS / "table3.toml", base, flags)


def by_settings(trial: Trial) -> Trial:
    """Names its folder by its settings, so that a run which is in two tables is made once."""
    settings = "\n".join(differences(DEFAULTS, trial.config))
    digest = hashlib.sha256(settings.encode()).hexdigest()[:8]
    return trial._replace(folder=f"{trial.config.method}-{digest}")


def table(trials: list[Trial], out: Path) -> str:
    groups: runs.Groups = {}
    for trial in trials:
        found = runs.find_runs([str(out / trial.folder)], settings_of(load_config()))
        groups.setdefault(trial.variant, []).extend(found)
    return as_markdown(comparison.comparison(comparison.ranked(groups), trials[0].variant))


def leaders(trials: list[Trial], out: Path) -> dict[str, list[Path]]:
    found = {name: [out / t.folder for t in trials if t.variant == name] for name in RESCORED}
    return {name: workdirs for name, workdirs in found.items() if workdirs}


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("out", type=Path)
    parser.add_argument("--config")
    parser.add_argument("--part", default="1/1")
    options = parse_with_overrides(parser, arguments)

    tables = {
        title: list(map(by_settings, trials))
        for title, trials in studies(options.config, options.overrides)
    }
    different = list({t.folder: t for trials in tables.values() for t in trials}.values())
    kept = {t.folder for trials in tables.values() for t in trials if t.variant in RESCORED}
    mine = part_of(different, options.part)
    run_trials(mine, str(options.out), lambda trial: trial.folder in kept)
    if len(mine) == len(different):
        for title, trials in tables.items():
            print(f"### {title}\n\n{table(trials, options.out)}\n")
            if workdirs := leaders(trials, options.out):
                try:
                    print(f"With hubs discounted:\n\n{as_markdown(discount_table(workdirs))}\n")
                except UserError as error:
                    print(f"Hubs were not discounted. {error}\n")


if __name__ == "__main__":
    sys.exit(run_command(main, {}))
