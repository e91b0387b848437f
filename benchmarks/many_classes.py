"""Times the classifier as classes and images grow, on synthetic features of SigLIP B/16's size.

python benchmarks/many_classes.py

Tasks of 50 classes arrive one after another, within the classifier's part of a 2 MB budget. The
accuracy says only how much the cut to that budget costs on such features.
"""

import time

import numpy as np

from comem_jax.model.classifiers.base import Views
from comem_jax.model.classifiers.prototypes import Prototypes

WIDTH, PER_TASK, BUDGET, TESTED = 768, 50, 1_700_000, 2


def views(rng: np.random.Generator, task: int, images: int, classes: int) -> Views:
    """That many images of each of a task's classes, which vary most in 30 directions."""
    own = np.random.default_rng(task)
    means = own.normal(size=4 * WIDTH) + 0.12 * own.normal(size=(PER_TASK, 4 * WIDTH))
    spread, count = 0.1 * own.normal(size=(30, 4 * WIDTH)), PER_TASK * images
    points = np.repeat(means, images, axis=0) + rng.normal(size=(count, 30)) @ spread
    parts = (points + 0.6 * rng.normal(size=points.shape)).astype(np.float32).reshape(count, 4, -1)
    embeddings = parts[:, 3] / np.linalg.norm(parts[:, 3], axis=1, keepdims=True)
    return Views(embeddings, parts, np.zeros((count, classes), np.float32))


def measure(classes: int, images: int, budget: int = BUDGET) -> None:
    rng, names = np.random.default_rng(0), [f"class {n}" for n in range(classes)]
    classifier, seconds = Prototypes(), []
    for task in range(classes // PER_TASK):
        known = names[: (task + 1) * PER_TASK]
        batch, labels = views(rng, task, images, len(known)), np.repeat(known[-PER_TASK:], images)
        start = time.perf_counter()
        classifier = classifier.with_task(task, str(task), batch, labels.tolist(), known, 100)
        classifier = classifier.within(budget)
        seconds.append(time.perf_counter() - start)
    tests = [views(rng, task, TESTED, classes) for task in range(len(seconds))]
    start = time.perf_counter()
    given = np.concatenate(
        [classifier.predict(test, names, 100)[0].argmax(axis=1) for test in tests]
    )
    each = (time.perf_counter() - start) / len(given)
    accuracy = np.mean(given == np.repeat(np.arange(classes), TESTED))
    print(
        f"{classes:5} classes of {images:3} images: {sum(seconds):5.1f} s in all, the last task "
        f"{seconds[-1]:.1f} s, {1e3 * each:.2f} ms to classify an image, "
        f"{classifier.nbytes / 1e6:.2f} MB, accuracy {100 * accuracy:.1f}",
        flush=True,
    )


if __name__ == "__main__":
    for size in ((100, 16), (100, 64), (100, 256), (250, 16), (500, 16), (1000, 16)):
        measure(*size)
    measure(1000, 16, budget=10**9)
