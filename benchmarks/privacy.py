"""Runs and audits each privacy mode, and prints score against leak as Markdown tables.

    python -m benchmarks.privacy OUT DATA

DATA has the folders of `real_data.py`. The same command resumes. To run a part, give `--only` a
regular expression for the runs' folders, such as `classes/epsilon`. All the runs take 20 GB.
"""

import json
import re
import sys
from collections.abc import Iterator
from pathlib import Path

from benchmarks.real_data import NO_NOISE, SEEDS, STREAMS, command_line, trial
from benchmarks.stream import spread, table
from comem_jax.cli.terminal import run_command
from comem_jax.privacy.auditing import audit
from comem_jax.runs.opening import OpenRun
from comem_jax.runs.sweeps import Trial, run_trials

SCENES = {"data.tasks": "sketch", "data.scenes.train": 2000, "data.scenes.test": 200}


def modes() -> Iterator[tuple[str, str, str, dict]]:
    """Yields each row's stream, name, preset and settings."""
    for stream in STREAMS:
        yield stream, "comem", "", {}
        yield stream, "private", "private", {}
    yield "stream", "no-noise", "", NO_NOISE
    for epochs, noise in ((10, 0), (10, 1), (4, 0), (2, 1)):
        settings = {"train.epochs": epochs, "train.noise": noise}
        yield "stream", f"private-epochs-{epochs}-noise-{noise}", "private", settings
    for noise in (0.05, 0.2, 0.4):
        yield "classes", f"noise-{noise}", "", {"classes.noise": noise}
    for epsilon in (1, 2, 4, 8, 16):
        yield "classes", f"epsilon-{epsilon}", "", {"privacy.epsilon": epsilon}
    yield "classification", "comem", "", SCENES
    for epsilon in (0.25, 0.5, 1, 8):
        yield "classification", f"epsilon-{epsilon}", "", SCENES | {"privacy.epsilon": epsilon}


def measure(run: Trial, out: Path) -> None:
    if not (found := out / run.folder / "audit.json").exists():
        run_trials([run], str(out), lambda _: True)
        found.write_text(json.dumps(audit(OpenRun.load(found.parent, None, None).run)))


def row_of(folder: Path) -> list[str] | None:
    audits = sorted(folder.glob("seed-*/audit.json"))
    runs = [
        json.loads((a.parent / "results.json").read_text()) | json.loads(a.read_text())
        for a in audits
    ]
    if not runs:
        return None
    cells = [
        spread([run[key] for run in runs]) for key in ("last", "memory_found", "weights_found")
    ]
    chance = max(run[f"{part}_by_chance"][1] for run in runs for part in ("memory", "weights"))
    zero_shot = sum(runs[0]["zero_shot"]) / len(runs[0]["zero_shot"])
    return [
        f"{folder.parent.name}, {folder.name}",
        str(len(runs)),
        f"{zero_shot:.2f}",
        *cells,
        f"{chance:.1f}",
    ]


def main() -> int:
    options = command_line(__doc__)

    def everything() -> None:
        for seed in SEEDS:
            for stream, name, preset, settings in modes():
                run = trial(options.data, stream, name, seed, settings | options.overrides, preset)
                if re.search(options.only, run.folder):
                    measure(run, options.out)
        header = ["", "Seeds", "Zero-shot", "Score", "Memory", "Weights", "Chance, at most"]
        rows = (row_of(options.out / stream / name) for stream, name, *_ in modes())
        table(header, list(filter(None, rows)))

    return run_command(everything, options.overrides)


if __name__ == "__main__":
    sys.exit(main())
