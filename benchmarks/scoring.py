"""Times the scoring of retrieval, from embeddings to scores, at COCO's size and on small sets.

    python -m benchmarks.scoring [--against CHECKOUT]

`--against` names another checkout, whose `Retrieval.assess` takes turns with this one's on the same
vectors. The bare product of the two sets of vectors shows the least that exact scoring can take.
"""

import argparse
import multiprocessing
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from functools import cache, partial
from pathlib import Path
from statistics import median
from types import SimpleNamespace

import numpy as np

from benchmarks.timing import in_turns

CAPTIONS, WIDTH = 5, 768
SMALL_SETS = tuple(np.geomspace(16, 1000, 24).astype(int).tolist())  # images, with a caption each


@cache
def vectors(count: int, captions: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Images, texts and each text's image, with about the recall of a real model at COCO's size."""
    rng, owners = np.random.default_rng(count), np.arange(count * captions) // captions
    images, texts = (rng.standard_normal((n, WIDTH), np.float32) for n in (count, len(owners)))
    texts += 0.13 * images[owners]
    images, texts = (v / np.linalg.norm(v, axis=1, keepdims=True) for v in (images, texts))
    return images, texts, owners


def assess(counts: tuple[int, ...], captions: int) -> dict[str, float]:
    """Scores a set of each size, and returns the last one's scores."""
    from comem_jax.tasks.retrieval import Retrieval  # from the checkout that `use` has chosen

    for count in counts:
        images, texts, owners = vectors(count, captions)
        rows = np.arange(len(texts))
        features = SimpleNamespace(pair_images=owners, pair_texts=rows, texts=list(map(str, rows)))
        predictor = SimpleNamespace(embeddings=lambda _, both=(images, texts): both, hubs=None)
        # The same under the names that earlier versions use.
        features.caption_images, features.caption_texts = owners, rows
        predictor.embedded = predictor.embeddings
        scores, _ = Retrieval().assess(predictor, features)
    return scores


def product(count: int) -> None:
    images, texts, _ = vectors(count, CAPTIONS)
    for start in range(0, len(texts), 1024):
        texts[start : start + 1024] @ images.T


def use(checkout: Path) -> None:
    sys.path.insert(0, str(checkout))
    import comem_jax.tasks.retrieval

    if not Path(comem_jax.tasks.retrieval.__file__).is_relative_to(checkout):
        raise SystemExit(f"{checkout} is not a checkout of comem-jax.")


def waited_for(pool: ProcessPoolExecutor, job: Callable[..., object], *arguments: object) -> object:
    return pool.submit(job, *arguments).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--against", type=Path)
    parser.add_argument("--images", type=int, default=5000)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    checkouts = {"this checkout": Path(__file__).parents[1], "the other": options.against}
    with ExitStack() as stack:
        runners = {}
        for name, checkout in checkouts.items():
            if checkout:
                pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
                runners[name] = partial(waited_for, stack.enter_context(pool))
                runners[name](use, checkout.resolve())
        for title, counts, captions in (
            (f"{len(SMALL_SETS)} sets of 16 to 1,000 pairs", SMALL_SETS, 1),
            (f"{options.images:,} by {CAPTIONS * options.images:,}", (options.images,), CAPTIONS),
        ):
            print(title)
            jobs = {name: partial(run, assess, counts, captions) for name, run in runners.items()}
            for name, job in jobs.items():
                started, scores = time.perf_counter(), job()
                first = f"{time.perf_counter() - started:.2f} s with compiling and making vectors"
                print(f"  {name}: mR {scores['mR']:.4f}, mAP {scores['mAP']:.4f}; {first}")
            if captions == CAPTIONS:
                vectors(options.images, CAPTIONS)
                jobs["NumPy's bare product"] = partial(product, options.images)
            seconds = {n: median(s) for n, s in in_turns(jobs, options.rounds, warm_up=0).items()}
            for name, taken in seconds.items():
                share = (
                    f", {taken / seconds['the other']:.2f} of the other" if options.against else ""
                )
                print(f"  {name}: {taken:.2f} s{share}")


if __name__ == "__main__":
    main()
