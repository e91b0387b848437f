"""Measures the classifier's calibration, and how it does with few images, beside `rail`.

    python -m benchmarks.classification DATA [PART ...]

DATA has the folders of `real_data.py`. The parts are `scores` and `shots`; by default both run.
"""

import argparse
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.real_data import SEEDS, STREAMS
from benchmarks.stream import spread
from comem_jax import Learner, load_config
from comem_jax.data.labels import readable
from comem_jax.data.task_reader import read_task
from comem_jax.model import Model, Predictor
from comem_jax.model.classifying import Ranking
from comem_jax.report.continual import continual_metrics
from comem_jax.tasks import KINDS
from comem_jax.tasks.classification import classification_scores

TASKS = STREAMS["classes"][1].split(",")
RAIL = {"method": "rail", "rivals.rail.ridge": 0.01, "rivals.rail.gamma": 0.3}  # best on val


def learned(root: Path, settings: dict[str, Any]) -> Learner:
    data = {"data.root": root, "data.tasks": ",".join(TASKS), "report": False}
    learner = Learner(load_config("classification", data | settings))
    learner.learn_stream()
    return learner


def show(name: str, runs: Sequence[dict[str, float]]) -> None:
    figures = (f"{key} {spread([run[key] for run in runs])}" for key in runs[0])
    print(f"{name}: {', '.join(figures)}", flush=True)


def zero_shot_transfer(learner: Learner, data: Path) -> dict[str, float]:
    """The pretrained model's Transfer and Last, among the candidates that the run had each time."""
    pretrained, kind = learner._run.pretrained, KINDS["classification"]
    tasks = [read_task(data / "classes" / name) for name in TASKS]
    features = [kind.encode(task.test, pretrained.encoder) for task in tasks]
    model, rows = pretrained.model, []
    for task in tasks:
        model = Model(model.heads, classes=model.classes.with_classes_of(task.train))
        predictor = Predictor(model, pretrained.encoder)
        rows.append([kind.assess(predictor, some)[0]["accuracy"] for some in features])
    metrics = continual_metrics(rows, rows[0])
    general = kind.encode(read_task(data / "general").test, pretrained.encoder)
    scores = {"general": kind.assess(pretrained, general)[0]["accuracy"]}
    return {key: metrics[key] for key in ("last", "transfer")} | scores


def pooled_scores(learner: Learner, data: Path) -> dict[str, float]:
    """The scores of all tasks' held-out images as one set, which is large enough to fill bins."""
    files = sorted(data.glob("classes/*/test/*/*"))
    records = learner.classify(files, top=10**6)
    names = sorted(entry["label"] for entry in records[0]["top"])
    chances = [{entry["label"]: entry["probability"] for entry in r["top"]} for r in records]
    table = np.array([[chance[name] for name in names] for chance in chances])
    ranking = Ranking(names, table, np.array([record["unfamiliar"] for record in records]))
    truth = np.array([names.index(readable(file.parent.name)) for file in files])
    return classification_scores(ranking, truth)


def all_scores(data: Path) -> None:
    """Nothing here is random, so one run stands for every seed."""
    learner = learned(data / "classes", {})
    results = learner.results
    show("zero-shot", [zero_shot_transfer(learner, data)])
    show("comem", [{key: results[key] for key in ("last", "transfer")}])
    show("comem, by task", [dict(zip(TASKS, results["scores"][-1], strict=True))])
    show("comem, pooled", [pooled_scores(learner, data)])
    show("comem, mean over tasks", [results["summary"]["classification"]])


def with_few_images(data: Path) -> None:
    """The seed draws the images. `worst` is any domain's least gain over its zero-shot score."""
    for shots in (1, 2, 4, 8):
        for name, settings in (("comem", {}), ("rail", RAIL)):
            runs = []
            for root in few_shot_copies(data / "classes", shots):
                results = learned(root, settings).results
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


PARTS = {"scores": all_scores, "shots": with_few_images}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("parts", nargs="*", default=list(PARTS))
    arguments = parser.parse_args()
    for part in arguments.parts:
        PARTS[part](arguments.data)
