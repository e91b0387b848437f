"""Ranks the memory's estimates against what was measured, over finished runs of any methods.

    python benchmarks/forgetting_estimate.py COMEM_RUN OTHER_RUN ... [--general DATA]

All the runs must have learned the same retrieval tasks, with frozen trunks. Most rivals keep no
anchors, so every run's models are measured on those that the first run had after each task.
"""

import argparse
import math
from pathlib import Path

import numpy as np
from scipy import stats

from comem_jax import Learner
from comem_jax.data.task_reader import read_task
from comem_jax.model import Predictor
from comem_jax.model.drift import moved, stand_ins
from comem_jax.runs.storage.checkpoints import Mark
from comem_jax.runs.storage.workdir import Workdir
from comem_jax.tasks import KINDS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("runs", nargs="+")
    parser.add_argument("--general", type=Path, required=True, help="a set that none has learned")
    options = parser.parse_args()
    first = Learner.load(options.runs[0])._run
    width, stages = first.backbone.shape.image.width, range(1, len(first.stages) + 1)

    def stored(workdir: str) -> list:
        return [Workdir(workdir).checkpoints.load(Mark(n)).part("trainer") for n in stages]

    anchors = [first._method_in(each).retrieval_anchors() for each in stored(options.runs[0])]
    probes = stand_ins(np.concatenate([*anchors[-1].values()]))
    kind = KINDS[(general := read_task(options.general, whole=True)).kind]
    features = kind.encode(general.test, first.encoder)
    pretrained = kind.assess(first.pretrained, features)[0][kind.metric]
    rows = []
    print("| Run | Forgetting | Estimated move, % | Lost on the general set | Estimated move, % |")
    for workdir in options.runs:
        models = [first._model_in(each) for each in stored(workdir)]
        by_task = [
            math.hypot(
                *(
                    moved(models[n - 1].heads, models[n].heads, anchors[n][task], width)
                    for n in stages[task:-1]
                )
            )
            for task in range(len(stages) - 1)
        ]
        now = kind.assess(Predictor(models[-1], first.encoder), features)[0][kind.metric]
        away = moved(first.pretrained.model.heads, models[-1].heads, probes, width)
        measured = Workdir(workdir).last_results()["forgetting"]
        rows.append([measured, np.mean(by_task), pretrained - now, away])
        print(f"| {Path(workdir).name} |", *(f"{value:.2f} |" for value in rows[-1]), flush=True)
    correlations = stats.spearmanr(rows).statistic
    print(f"Spearman: forgetting {correlations[0, 1]:.2f}, pretrained {correlations[2, 3]:.2f}")


if __name__ == "__main__":
    main()
