"""Measures classification on a stream of class folders, beside its rivals.

python benchmarks/classification.py ROOT --tasks A,B,C --general FOLDER [--split val] [PART ...]

ROOT has a folder `<task>/<split>/<class>/` for each class. FOLDER has everyday classes, which are
never trained on. The parts are `memory`, `halves`, `shots` and `heads`; by default all run.
"""

import argparse
import statistics
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from comem_jax import Learner, load_config
from comem_jax.data.labels import readable
from comem_jax.data.task_reader import read_task
from comem_jax.model import Model, Predictor
from comem_jax.model.classifying import Ranking
from comem_jax.report.continual import continual_metrics
from comem_jax.tasks import KINDS
from comem_jax.tasks.classification import classification_scores

SEEDS = (42, 43, 44)
# It has room for all its features, and the ridge that was best on val.
RAIL = {"method": "rail", "memory.budget_mb": 100, "rivals.rail.ridge": 3e-4}


def learned(options: argparse.Namespace, settings: dict[str, Any]) -> Learner:
    given = dict(setting.split("=") for setting in options.set)
    data = {"data.root": options.root, "data.tasks": options.tasks, "evaluate.split": options.split}
    learner = Learner(load_config("classification", data | {"report": False} | given | settings))
    learner.learn_stream()
    return learner


def show(name: str, runs: Sequence[dict[str, float]]) -> None:
    """Prints each figure's mean over the runs, and its deviation if there are several."""

    def figure(key: str) -> str:
        values = [run[key] for run in runs]
        spread = f" ± {statistics.stdev(values):.2f}" if values[1:] else ""
        return f"{key} {statistics.fmean(values):.2f}{spread}"

    print(f"{name}: {', '.join(map(figure, runs[0]))}", flush=True)


def figures(learner: Learner, general: Path | None = None) -> dict[str, float]:
    results = learner.results
    found = {
        key: results[key] for key in ("last", "forgetting", "transfer") if results[key] is not None
    }
    found["MB"] = results["memory_bytes"] / 1e6
    return found | ({"general": learner.evaluate(general)["accuracy"]} if general else {})


def zero_shot_transfer(learner: Learner, options: argparse.Namespace) -> dict[str, float]:
    """The pretrained model's Transfer and Last, among the candidates that the run had each time."""
    pretrained, kind = learner._run.pretrained, KINDS["classification"]
    tasks = [read_task(options.root / name) for name in options.tasks.split(",")]
    features = [kind.encode(getattr(task, options.split), pretrained.encoder) for task in tasks]
    model, rows = pretrained.model, []
    for task in tasks:
        model = Model(model.heads, classes=model.classes.with_classes_of(task.train))
        predictor = Predictor(model, pretrained.encoder)
        rows.append([kind.assess(predictor, some)[0]["accuracy"] for some in features])
    metrics = continual_metrics(rows, rows[0])
    general = kind.encode(read_task(options.general).test, pretrained.encoder)
    scores = {"general": kind.assess(pretrained, general)[0]["accuracy"]}
    return {key: metrics[key] for key in ("last", "transfer")} | scores


def pooled_scores(learner: Learner, options: argparse.Namespace) -> dict[str, float]:
    """The scores of all tasks' held-out images as one set, which is large enough to fill bins."""
    files = sorted(options.root.glob(f"*/{options.split}/*/*"))
    records = learner.classify(files, top=10**6)
    names = sorted(entry["label"] for entry in records[0]["top"])
    chances = [{entry["label"]: entry["probability"] for entry in r["top"]} for r in records]
    table = np.array([[chance[name] for name in names] for chance in chances])
    ranking = Ranking(names, table, np.array([record["unfamiliar"] for record in records]))
    truth = np.array([names.index(readable(file.parent.name)) for file in files])
    return classification_scores(ranking, truth)


def from_the_memory(options: argparse.Namespace) -> None:
    """Nothing here is random, so one run stands for every seed."""
    learner, tasks = learned(options, {}), options.tasks.split(",")
    show("zero-shot", [zero_shot_transfer(learner, options)])
    show("comem", [figures(learner, options.general)])
    show("comem, by task", [dict(zip(tasks, learner.results["scores"][-1], strict=True))])
    show("comem, pooled", [pooled_scores(learner, options)])
    show("comem, mean over tasks", [learner.results["summary"]["classification"]])
    for name, settings in {
        "comem, reversed": {"data.tasks": ",".join(reversed(tasks))},
        "comem, 0.5 MB": {"memory.budget_mb": 0.5},
        "comem, 0.2 MB": {"memory.budget_mb": 0.2},
        "rail": RAIL,
        "rail, its published ridge": RAIL | {"rivals.rail.ridge": 0.001},
    }.items():
        show(name, [figures(learned(options, settings), options.general)])


def in_halves(options: argparse.Namespace) -> None:
    """Cuts each domain's classes into two tasks. The first gets harder when the second arrives."""
    count = 2 * len(options.tasks.split(","))
    learner = learned(options, {"data.length": count})
    scores = np.array(learner.results["scores"])
    drops = (scores.diagonal()[::2] - scores.diagonal(-1)[::2]).sum() / (count - 1)
    found = figures(learner, options.general) | {"lost as the other half arrives": drops}
    show("comem, each domain in two", [found])


def with_few_images(options: argparse.Namespace) -> None:
    """The seed draws the images. `worst` is any domain's least gain over its zero-shot score."""
    for shots in (1, 2, 4, 8):
        for name, settings in (("comem", {}), ("rail", RAIL)):
            runs = []
            for root in few_shot_copies(options.root, shots):
                results = learned(options, settings | {"data.root": root}).results
                gains = np.subtract(results["scores"][-1], results["zero_shot"])
                runs.append({"last": results["last"], "worst": gains.min()})
            show(f"{name}, {shots} a class", runs)
            print(f"  the worst of any seed: {min(run['worst'] for run in runs):.2f}")


def few_shot_copies(root: Path, shots: int) -> Iterator[Path]:
    """For each seed, the stream with only that many training images of each class."""
    for seed in SEEDS:
        rng = np.random.default_rng(seed)
        with tempfile.TemporaryDirectory() as copy:
            for folder in sorted(root.glob("*/*/*/")):
                files = sorted(folder.iterdir())
                chosen = (
                    rng.permutation(len(files))[:shots]
                    if folder.parent.name == "train"
                    else range(len(files))
                )
                (target := copy / folder.relative_to(root)).mkdir(parents=True)
                for index in chosen:
                    (target / files[index].name).write_bytes(files[index].read_bytes())
            yield Path(copy)


def through_the_heads(options: argparse.Namespace) -> None:
    for method in ("comem", "finetune", "joint"):
        settings = {"method": method, "classes.classifier": "heads"}
        runs = (learned(options, settings | {"seed": seed}) for seed in SEEDS)
        show(f"{method}, heads", [figures(learner, options.general) for learner in runs])


PARTS = {
    "memory": from_the_memory,
    "halves": in_halves,
    "shots": with_few_images,
    "heads": through_the_heads,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("root", type=Path)
    parser.add_argument("parts", nargs="*", default=list(PARTS))
    parser.add_argument("--tasks", required=True)
    parser.add_argument("--general", type=Path, required=True)
    parser.add_argument("--split", default="test")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    arguments = parser.parse_intermixed_args()
    for part in arguments.parts:
        PARTS[part](arguments)
