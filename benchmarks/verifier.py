"""How well the verifier tells mentioned from unmentioned concepts, on each task's test images.

    python benchmarks/verifier.py WORKDIR

WORKDIR is a finished CoMem run whose data is still there. Each task is judged as the run judged
it: with the frozen projection, and the model from before that task.
"""

import sys

import numpy as np

from comem_jax import Learner, concepts
from comem_jax.concepts.calibration import mean_auroc
from comem_jax.data.streams import sources


def main(workdir: str) -> None:
    run = Learner.load(workdir)._run
    method, aurocs = run.trainer.method, []
    for position, column in enumerate(run.learned):
        examples = sources.reopen(column.source).test
        sample = concepts.observe(
            examples,
            run.encoder,
            method.extractor,
            np.random.default_rng(0),
            max_images=len(examples),
            held_out_share=1,
            min_images=run.config.memory.pool_size,
            max_concepts=run.config.verifier.max_concepts,
        )
        scores, _, _ = method.verifier.look(sample, run.heads_after(position))
        words = sample.claims.types != "relation"
        aurocs.append(mean_auroc(scores[:, words], sample.claims.mentioned[:, words]))
        print(f"{column.name}: AUROC {aurocs[-1]:.3f} over {words.sum()} concepts")
    print(f"mean: {np.mean(aurocs):.3f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
