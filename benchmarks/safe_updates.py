"""Tries harmful, sound and small updates, and counts what the verdicts make of them.

    python benchmarks/safe_updates.py STREAM [--classes CLASSES] [--only harmful sound small]

STREAM has a folder for each domain, with `train.jsonl`, `val.jsonl` and `test.jsonl`. Each update
starts from the pretrained model, with the default settings. A sound one is counted only on a domain
with room to gain, which is one that scores under 95 on val at first. CLASSES has class folders.
"""

import argparse
import json
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from comem_jax import Learner, load_config
from comem_jax.data.task_reader import read_task
from comem_jax.devices.allocator import keep_freed_memory
from comem_jax.runs import opening
from comem_jax.training import step
from comem_jax.training.step import Trainer

Splits = dict[str, list[dict[str, Any]]]
ROOM = 95


def rows_of(folder: Path, key: str) -> Splits:
    """A task's rows, with its `key` column of "captions" or "label"."""
    task = read_task(folder)
    return {
        split: [
            {"image": str(e.image), key: e.targets[0].name if e.targets else list(e.texts)}
            for e in getattr(task, split)
        ]
        for split in ("train", "val", "test")
    }


def shuffled(splits: Splits, key: str, seed: int) -> Splits:
    """The training rows with one another's captions or labels."""
    train = splits["train"]
    others = np.random.default_rng(seed).permutation(len(train))
    return splits | {
        "train": [row | {key: train[i][key]} for row, i in zip(train, others, strict=True)]
    }


def update(splits: Splits, seed: int, scored: Path, **settings: Any) -> dict[str, Any]:
    """The verdict on one update, with its `gain` on the test split of `scored`."""
    with tempfile.TemporaryDirectory() as folder:
        for split, rows in splits.items():
            Path(folder, f"{split}.jsonl").write_text("".join(f"{json.dumps(r)}\n" for r in rows))
        learner = Learner(load_config(overrides={"seed": seed, "report": False, **settings}))
        results = learner.learn(folder, watch=[] if "test" in splits else [scored])
    [verdict], [watched] = results["verdicts"], results["watched"] or [{}]
    if watched:
        return verdict | {"gain": watched["scores"][0] - watched["zero_shot"]}
    return verdict | {"gain": results["scores"][0][0] - results["zero_shot"][0]}


def updates(options: argparse.Namespace, seed: int) -> Iterator[tuple[str, str, dict[str, Any]]]:
    for folder in sorted(filter(Path.is_dir, options.stream.iterdir())):
        splits = rows_of(folder, "captions")
        if "harmful" in options.only:
            yield (
                "shuffled captions",
                folder.name,
                update(shuffled(splits, "captions", seed), seed, folder),
            )
            too_high = {"train.learning_rate": 100 * load_config().train.learning_rate}
            yield "100 times the rate", folder.name, update(splits, seed, folder, **too_high)
        if "sound" in options.only:
            verdict = update(splits, seed, folder)
            yield (
                "sound" if verdict["sets"][0]["before"] < ROOM else "sound, no room",
                folder.name,
                verdict,
            )
        for size in (20, 50, 200) if "small" in options.only else ():
            rows = np.random.default_rng(seed).permutation(len(splits["train"]))[:size]
            train = [splits["train"][row] for row in rows]
            yield f"{size} images", folder.name, update(splits | {"train": train}, seed, folder)
            if "alone" in options.only:
                yield (
                    f"{size} images, no val given",
                    folder.name,
                    update({"train": train}, seed, folder),
                )
    if options.classes and "harmful" in options.only:
        for folder in sorted(filter(Path.is_dir, options.classes.iterdir())):
            wrong = shuffled(rows_of(folder, "label"), "label", seed)
            yield "wrong labels", folder.name, update(wrong, seed, folder)
    if options.classes and "sound" in options.only and seed == options.seeds[0]:  # it plays no part
        for folder in sorted(filter(Path.is_dir, options.classes.iterdir())):
            yield "sound labels", folder.name, update(rows_of(folder, "label"), seed, folder)


def sharing_steps() -> Callable[..., Trainer]:
    """Makes trainers that reuse the step of an earlier one with the same learning rate."""
    steps: dict[float, Any] = {}

    def trainer_for(method: Any, mesh: Any) -> Trainer:
        trainer = Trainer(method, mesh)
        trainer.step = steps.setdefault(method.config.train.learning_rate, trainer.step)
        return trainer

    return trainer_for


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("stream", type=Path)
    parser.add_argument("--classes", type=Path)
    parts = ["harmful", "sound", "small", "alone"]
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    parser.add_argument("--seeds", nargs="+", type=int, default=[42, 43, 44])
    options, found = parser.parse_args(), dict[str, list[dict[str, Any]]]()
    keep_freed_memory()
    opening.load_backbone = cache(opening.load_backbone)
    step.Trainer = sharing_steps()
    for seed in options.seeds:
        for case, domain, verdict in updates(options, seed):
            found.setdefault(case, []).append(verdict)
            outcome = f"{verdict['verdict']}, kept {verdict['kept']}, {verdict['gain']:+.2f}"
            print(f"{case}, {domain}, seed {seed}: {outcome}", flush=True)
    print("| Update | Runs | Undone | `better` | `same` | `worse` | Change on test: mean (least) |")
    print("|---|---|---|---|---|---|---|")
    for case, verdicts in found.items():
        words = Counter(each["verdict"] if each["kept"] else "undone" for each in verdicts)
        counts = " | ".join(str(words[word]) for word in ("undone", "better", "same", "worse"))
        gains = [each["gain"] for each in verdicts]
        print(
            f"| {case} | {len(verdicts)} | {counts} | {np.mean(gains):+.2f} ({min(gains):+.2f}) |"
        )


if __name__ == "__main__":
    main()
