"""Times CoMem's step against plain fine-tuning's, with the whole model training.

    python benchmarks/replay_cost.py [--batch 8] [--backbone NAME]

The settings are the paper's, with half as many replayed features as pairs. The two take turns,
through the training loop itself, so the host's work counts. The last line is JSON.
"""

import argparse
import json
import statistics

import jax
from timing import in_turns

from comem_jax import load_config
from comem_jax.backbones import load_backbone
from comem_jax.data.scenes.captioned import scene_task
from comem_jax.runs.run import Run
from comem_jax.training.stage import Stage

WARM_UP = 2  # steps


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--backbone", default=load_config().backbone)
    parser.add_argument("--batch", type=int, default=8, help="the paper's is 256")
    parser.add_argument("--rounds", type=int, default=7, help="steps to take the median of")
    options = parser.parse_args()

    backbone, samples = load_backbone(options.backbone), min(16, options.batch // 2)
    settings = {
        "tune": "full",
        "cache_gb": 0,
        "train.batch_size": options.batch,
        "train.epochs": WARM_UP + options.rounds,
        "replay.samples": samples,
        "sampler.subgraphs": options.batch // 2 // samples,
        "loss.trunk": 1.0,  # ours, which the paper does not have
    }
    # A step has one shape whatever the memory holds, so the first task's costs what any does.
    task, steps = scene_task("studio", train=4 * options.batch, val=0, test=0), {}
    for method in ("finetune", "comem"):
        config = load_config("retrieval:paper", settings | {"method": method})
        run = Run(config, backbone, workdir=None)
        steps[method] = Stage(run.trainer, run.model, run.networks, [task], 0).train()

    jobs = {method: loop.__next__ for method, loop in steps.items()}
    seconds = in_turns(jobs, options.rounds, WARM_UP)
    medians = {method: statistics.median(taken) for method, taken in seconds.items()}
    for method, taken in seconds.items():
        print(f"{method:9}{medians[method]:8.3f} s a step ({min(taken):.3f} to {max(taken):.3f})")
    ratio = round(medians["comem"] / medians["finetune"], 3)
    print(json.dumps(vars(options) | {"device": jax.devices()[0].device_kind, "ratio": ratio}))


if __name__ == "__main__":
    main()
