"""Runs the main job for several methods and seeds, one at a time, and prints a Markdown table.

    python benchmarks/stream.py OUT --config.data.root=DATA --config.memory.budget_mb=2

Each run has a workdir in OUT. One that is finished is read, not run again.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

COLUMNS = ("last", "forgetting", "average", "transfer", "seconds", "peak_gb")


def measure(workdir: Path, flags: list[str]) -> dict:
    cost = workdir / "cost.json"
    if not cost.exists():
        start = time.perf_counter()
        command = [sys.executable, "-m", "comem_jax.main", f"--workdir={workdir}", *flags]
        _, status, usage = os.wait4(subprocess.Popen(command, stdout=sys.stderr).pid, 0)
        if status:
            sys.exit(f"The run in {workdir} failed.")
        seconds, peak_gb = time.perf_counter() - start, usage.ru_maxrss * 1024 / 1e9
        cost.write_text(json.dumps({"seconds": seconds, "peak_gb": peak_gb}))
    return json.loads((workdir / "results.json").read_text()) | json.loads(cost.read_text())


def spread(values: list[float | None]) -> str:
    """The mean, and the sample standard deviation."""
    if None in values:
        return "n/a"
    return f"{np.mean(values):.2f}" + (f" ± {np.std(values, ddof=1):.2f}" if values[1:] else "")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("out", type=Path)
    parser.add_argument("--config", default="configs/retrieval.py")
    parser.add_argument("--methods", default="comem,finetune,joint")
    parser.add_argument("--seeds", default="42,43,44")
    options, flags = parser.parse_known_args()

    rows = []
    for method in options.methods.split(","):
        shared = [f"--config={options.config}", f"--config.method={method}", *flags]
        runs = [
            measure(options.out / f"{method}-{seed}", [*shared, f"--config.seed={seed}"])
            for seed in options.seeds.split(",")
        ]
        finals = np.mean([run["scores"][-1] for run in runs], axis=0)
        summary = [spread([run[column] for run in runs]) for column in COLUMNS]
        rows.append([method, *(f"{score:.2f}" for score in finals), *summary])

    zero_shot = [f"{score:.2f}" for score in (*runs[0]["zero_shot"], np.mean(runs[0]["zero_shot"]))]
    header = ["", *runs[0]["tasks"], *COLUMNS]
    for row in (header, ["---"] * len(header), ["zero-shot", *zero_shot], *rows):
        print("| " + " | ".join(row) + " |")


if __name__ == "__main__":
    main()
