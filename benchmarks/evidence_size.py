"""Shows how many of a task's images the memory needs to see, as two Markdown tables.

    python benchmarks/evidence_size.py OUT --config.data.root=DATA --config.data.tasks=a,b,c

`scores` learns the stream with each of `--images` as `verifier.images`. Each run has a workdir in
OUT, so the same command resumes. `coverage` joins all the tasks into one larger task, remembers
samples of it with no training, and sets each memory against the held-out data.
"""

import argparse
import sys
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from scipy.spatial.distance import cdist
from stream import spread, table

from comem_jax import Learner, load_config
from comem_jax.backbones import load_backbone
from comem_jax.cli.terminal import parse_with_overrides, run_command
from comem_jax.common.randomness import Seeds
from comem_jax.common.records import Concept
from comem_jax.data.examples import Task
from comem_jax.data.streams.arranging import ArrangedStream
from comem_jax.features import Feature
from comem_jax.losses.coverage import hull_distances
from comem_jax.memory.episode import Episode
from comem_jax.runs.run import Run
from comem_jax.tasks import KINDS
from comem_jax.tasks.base import claims_of

Flags = Mapping[str, Any]
MEASURES = ("anchors", "concepts", "nearest anchor, %", "hull, %", "mentions, %")


def print_scores(
    out: Path, spec: str, flags: Flags, sizes: Sequence[int], seeds: Sequence[int]
) -> None:
    """The last score, the forgetting and the anchors that are left, for each size of sample."""
    rows = []
    for images in sizes:
        runs = []
        for seed in seeds:
            config = load_config(spec, {**flags, "verifier.images": images, "seed": seed})
            runs.append(Learner(config, out / f"images-{images}-seed-{seed}").learn_stream())
        figures = [(run["last"], run["forgetting"], run["memory"]["anchors"]) for run in runs]
        rows.append([str(images), *(spread(list(c)) for c in zip(*figures, strict=True))])
    table(["images a task", "last", "forgetting", "anchors"], rows)


def print_coverage(spec: str, flags: Flags, sizes: Sequence[int], seeds: Sequence[int]) -> None:
    """How well one large task is covered: with the whole budget, and with one task's share."""
    config = load_config(spec, flags)
    backbone, stream = load_backbone(config.backbone), ArrangedStream(config.data, {})
    tasks = [stream.to_learn(name) for name in stream.names]
    joined = Task("all", [x for t in tasks for x in t.train], [], [x for t in tasks for x in t.val])
    features, mentions = held_out(Run(config, backbone, workdir=None), joined)
    memory, rows = config.memory, []
    budgets, shares = (memory.budget_mb, memory.budget_mb / len(tasks)), ("prototype", "edge")
    for images in sizes:
        configs = [
            load_config(spec, {**flags, "verifier.images": images, "seed": s}) for s in seeds
        ]
        episodes = [remembered(Run(one, backbone, workdir=None), joined) for one in configs]
        for budget in budgets:
            limits = int(budget * 1e6), *(memory[f"{name}_share"] for name in shares)
            figures = [coverage(e.within(*limits), features, mentions) for e in episodes]
            columns = (spread(list(column)) for column in zip(*figures, strict=True))
            rows.append([f"{budget:g}", str(min(images, len(joined.train))), *columns])
    table(["MB", "images", *MEASURES], sorted(rows, key=lambda row: -float(row[0])))


def held_out(run: Run, task: Task) -> tuple[np.ndarray, Counter[Concept]]:
    """The test images' paired features, and how often their texts mention each concept."""
    kind, method = KINDS[task.kind], run.method
    encoded = kind.encode(task.test, run.encoder)
    features = np.hstack([encoded.read(Feature.IMAGE), encoded.mean_texts()])
    parses = method.extractor.parse(*claims_of(task.test, kind))
    mentions = Counter(concept for parse in parses for concept in parse.concepts)
    return features[:, : method.anchor_width].astype(np.float32), mentions


def remembered(run: Run, task: Task) -> Episode:
    """What the pretrained model writes to an empty memory."""
    method = run.method
    method.start_task(task, method.pretrained, method.pretrained, Seeds(run.config.seed, 0))
    return method.memory.episodes[0]


def coverage(episode: Episode, features: np.ndarray, mentions: Counter[Concept]) -> list[float]:
    """The `MEASURES`. The distances are means, as percentages of the features' typical norm."""
    anchors = episode.anchors.astype(np.float32)
    if not len(anchors):
        return [0, len(episode.concepts), np.nan, np.nan, np.nan]
    feature_norm, anchor_norm = (np.sqrt(np.square(x).sum(1).mean()) for x in (features, anchors))
    nearest = cdist(features, anchors).min(axis=1).mean() / feature_norm
    hull = hull_distances(features, anchors).mean() * anchor_norm / feature_norm
    named = sum(mentions[concept] for concept in episode.concepts) / max(mentions.total(), 1)
    return [len(anchors), len(episode.concepts), 100 * nearest, 100 * hull, 100 * named]


def numbers(text: str) -> list[int]:
    return [int(number) for number in text.split(",")]


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("out", type=Path)
    parser.add_argument("--config", default="retrieval")
    parser.add_argument("--only", choices=("scores", "coverage"))
    parser.add_argument("--seeds", type=numbers, default="42,43,44")
    parser.add_argument("--images", type=numbers, default="75,150,300,2048")
    parser.add_argument("--joined-images", type=numbers, default="256,512,1024,2048,4096")
    options = parse_with_overrides(parser, arguments)
    flags = {"report": False, **options.overrides}
    if options.only != "coverage":
        print_scores(options.out, options.config, flags, options.images, options.seeds)
    if options.only != "scores":
        print_coverage(options.config, flags, options.joined_images, options.seeds)


if __name__ == "__main__":
    sys.exit(run_command(main, {}))
