"""The loop over a stream: learn a task, score every task, write the results."""

import logging
from collections.abc import Sequence
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

import jax
from ml_collections import ConfigDict

from comem_jax.backbones import load_backbone
from comem_jax.data.pairs import Pairs
from comem_jax.data.scenes import DOMAINS, scene_task
from comem_jax.data.stream import read_stream
from comem_jax.report.continual import continual_metrics
from comem_jax.report.logs import MetricLog, write_json
from comem_jax.tasks import retrieval
from comem_jax.training.cache import ArrayCache, cache_root
from comem_jax.training.features import FeatureExtractor
from comem_jax.training.mesh import data_mesh
from comem_jax.training.trainer import Trainer
from comem_jax.types import Task, UserError

logger = logging.getLogger(__name__)


def load_tasks(data: ConfigDict) -> list[Task]:
    """The tasks under `data.root`, or the built-in scenes."""
    names = [name.strip() for name in data.tasks.split(",") if name.strip()]
    if data.root:
        return read_stream(data.root, names)
    return [scene_task(domain, **data.scenes) for domain in names or DOMAINS]


def run_stream(config: ConfigDict, tasks: Sequence[Task], workdir: Path) -> dict[str, Any]:
    """Learns `tasks` in order, and returns what it writes to `results.json`."""
    split = config.evaluate.split
    if empty := [task.name for task in tasks if not getattr(task, split)]:
        raise UserError(
            f"No {split} split in {', '.join(empty)}. Add one, or change evaluate.split."
        )
    backbone = load_backbone(config.backbone)
    cache = ArrayCache(cache_root() / "features", int(config.cache_gb * 1e9))
    encoder = FeatureExtractor(backbone, cache)
    trainer = Trainer(config, backbone, encoder, data_mesh())
    workdir.mkdir(parents=True, exist_ok=True)
    write_json(workdir / "config.json", config.to_dict())

    held_out = [Pairs.encode(getattr(task, split), encoder) for task in tasks]
    stages = [tasks] if trainer.method.all_at_once else [[task] for task in tasks]
    rows = [[retrieval.evaluate(trainer.student, pairs) for pairs in held_out]]
    names, statistics = [], []
    with closing(MetricLog(workdir)) as log:
        for stage in stages:
            name = stage[0].name if len(stage) == 1 else "all"
            statistics.append(trainer.learn(stage, partial(log.write, task=name)))
            names.append(name)
            rows.append([retrieval.evaluate(trainer.student, pairs) for pairs in held_out])
            scores = [[s["mR"] for s in row] for row in rows]
            results = {
                "tasks": [t.name for t in tasks],
                "metrics": ["mR"] * len(tasks),
                "stages": names,
                "zero_shot": scores[0],
                "scores": scores[1:],
                **continual_metrics(scores[1:], scores[0]),
                "memory_bytes": trainer.method.memory_summary()["bytes"],
                "memory": trainer.method.memory_summary(),
                "trainable_parameters": sum(x.size for x in jax.tree.leaves(trainer.student)),
                "statistics": statistics,
                "details": rows,
            }
            write_json(workdir / "results.json", results)
    return results
