"""How well the verifier tells mentioned from unmentioned concepts, on each task's test images.

    python benchmarks/verifier.py WORKDIR

WORKDIR is a finished CoMem run whose data is still there. Each task is judged as the run judged
it: with the frozen projection, and the model from before that task.
"""

import sys
from dataclasses import replace

import numpy as np

from comem_jax import Learner, concepts
from comem_jax.concepts.calibration import mean_auroc
from comem_jax.data.streams import sources
from comem_jax.methods.comem.observing import observe


def main(workdir: str) -> None:
    run = Learner.load(workdir)._run
    method, aurocs = run.method, []
    for position, column in enumerate(run.learned):
        task, teacher = sources.reopen(column.source), run.ranker(position)
        every_image = {"images": len(task.test), "held_out_share": 1}
        settings = concepts.VerifierSettings(**run.config.verifier.to_dict() | every_image)
        tested, rng = replace(task, train=task.test), np.random.default_rng(0)
        sample = observe(tested, teacher.encoder, method.extractor, settings, rng)
        scores, _ = method.verifier.look(
            sample, teacher.model.heads, np.arange(len(sample.regions))
        )
        words = sample.claims.types != "relation"
        aurocs.append(mean_auroc(scores[:, words], sample.claims.mentioned[:, words]))
        print(f"{column.name}: AUROC {aurocs[-1]:.3f} over {words.sum()} concepts")
    print(f"mean: {np.mean(aurocs):.3f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
