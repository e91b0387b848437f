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
VARIANTS = {
    "blind": ["method=joint", "fusion.blind=true"],  # the control that sees no image
    "consistent": ["method=comem", "loss.poe=0.5", "loss.relation=0.5"],
    "embeddings": ["method=comem", "fusion.trains_embeddings=true"],  # as "consistent" implies
    "no_edges": ["method=comem", "replay.edge_anchors=false", "loss.edge=0"],
}


def measure(workdir: Path, flags: list[str]) -> dict:
    cost = workdir / "cost.json"
    if not cost.exists():
        start = time.perf_counter()
        command = [sys.executable, "-m", "comem_jax.main", f"--workdir={workdir}", *flags]
        _, status, usage = os.wait4(subprocess.Popen(command, stdout=sys.stderr).pid, 0)
        if status:
            sys.exit(f"The run in {workdir} failed.")
        seconds, peak_gb = time.perf_counter() - start, usage.ru_maxrss * 1024 / 1e9
        cost.write_text(json.dumps({"seconds": seconds, "peak_gb": peak_gb, "flags": flags}))
    if json.loads(cost.read_text()).get("flags", flags) != flags:
        sys.exit(f"{workdir} was run with other flags. Give another OUT.")
    return json.loads((workdir / "results.json").read_text()) | json.loads(cost.read_text())


def spread(values: list[float | None]) -> str:
    """The mean, and the sample standard deviation."""
    if None in values:
        return "n/a"
    return f"{np.mean(values):.2f}" + (f" ± {np.std(values, ddof=1):.2f}" if values[1:] else "")


def table(header: list[str], rows: list[list[str]]) -> None:
    for row in (header, ["---"] * len(header), *rows):
        print("| " + " | ".join(row) + " |")
    print()


def print_scores(runs: dict[str, list[dict]]) -> None:
    first = next(iter(runs.values()))[0]
    rows = [
        ["zero-shot", *map("{:.2f}".format, [*first["zero_shot"], np.mean(first["zero_shot"])])]
    ]
    for method, seeds in runs.items():
        finals = np.mean([run["scores"][-1] for run in seeds], axis=0)
        summary = [spread([run[column] for run in seeds]) for column in COLUMNS]
        rows.append([method, *map("{:.2f}".format, finals), *summary])
    table(["", *first["tasks"], *COLUMNS], rows)


def other_scores(run: dict) -> dict[str, float | None]:
    """What the score matrix does not show: AUROC, unseen combinations, each kind apart."""
    found = {}
    for prefix, summaries in (("", run["summary"]), ("unseen ", run["unseen"]["summary"])):
        for kind in summaries.keys() - {"retrieval"}:
            found |= {prefix + name: score for name, score in summaries[kind].items()}
    views = run["by_kind"] if len(run["by_kind"]) > 1 else {"skill": run["by_skill"]}
    for name, metrics in views.items():
        found |= {f"{name} {key}": metrics[key] for key in COLUMNS[:2] if metrics}
    return {name: score for name, score in found.items() if "question" not in name}


def print_other_scores(runs: dict[str, list[dict]]) -> None:
    scores = {method: list(map(other_scores, seeds)) for method, seeds in runs.items()}
    if names := list(next(iter(scores.values()))[0]):
        rows = [[m, *(spread([s[name] for s in scores[m]]) for name in names)] for m in scores]
        table(["", *names], rows)


def print_costs(workdir: Path) -> None:
    """Each task's time, from its induction to its scores, and the memory after it."""
    lines = map(json.loads, (workdir / "metrics.jsonl").read_text().splitlines())
    ends, rows = [line for line in lines if "task/seconds" in line], []
    for end, steps in zip(ends, np.diff([0, *(end["step"] for end in ends)]), strict=True):
        figures = (end["task/seconds"], end["task/seconds"] / steps, end["memory/bytes"] / 1e6)
        rows.append([end["task"], str(steps), *map("{:.2f}".format, figures)])
    table([workdir.name, "steps", "seconds", "for each step", "memory, MB"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("out", type=Path)
    parser.add_argument("--config", default="configs/retrieval.py")
    parser.add_argument(
        "--methods", default="comem,finetune,joint", help=f"or {', '.join(VARIANTS)}"
    )
    parser.add_argument("--seeds", default="42,43,44")
    parser.add_argument("--costs", action="store_true", help="list the first run's tasks' costs")
    options, flags = parser.parse_known_args()

    runs, seeds = {}, options.seeds.split(",")
    for method in options.methods.split(","):
        chosen = (f"--config.{setting}" for setting in VARIANTS.get(method, [f"method={method}"]))
        shared = [f"--config={options.config}", *chosen, *flags]
        runs[method] = [
            measure(options.out / f"{method}-{seed}", [*shared, f"--config.seed={seed}"])
            for seed in seeds
        ]
    print_scores(runs)
    print_other_scores(runs)
    if options.costs:
        print_costs(options.out / f"{next(iter(runs))}-{seeds[0]}")


if __name__ == "__main__":
    main()
