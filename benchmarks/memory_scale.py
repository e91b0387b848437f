"""Times the host's work on a memory of the paper's size, and on one of a tenth of it.

    python benchmarks/memory_scale.py

The memories are synthetic: 16 tasks of random vectors, whose words follow Zipf's law. A step
only samples. An update, which writes 256 pairs and makes a new sampler, happens twice a task.
A sleep stands in for the device's step, to show how long a device would wait for the host.
"""

import statistics
import time
from collections.abc import Callable
from functools import partial

import numpy as np
from stand_ins import SleepingDevice
from stream import table
from timing import in_turns

from comem_jax import Learner, load_config
from comem_jax.common.records import Concept, Evidence
from comem_jax.common.snapshots import Snapshot
from comem_jax.memory import ConceptMemory, MemorySettings, Sampler, SamplerSettings
from comem_jax.memory.episode import STORED, Episode

CONFIG = load_config("retrieval:paper")
TASKS, WIDTH, PAIRS = 16, 768, 256
STEPS, DEVICE_SECONDS = 200, 0.1  # in a task; for each


def zipf(count: int) -> np.ndarray:
    weights = 1 / np.arange(10, count + 10)
    return weights / weights.sum()


def words(ids: np.ndarray) -> tuple[Concept, ...]:
    return tuple(Concept(f"word{index}", "entity") for index in ids)


def episode(task: int, concepts: int, anchors: int, edges: int) -> Episode:
    """One task's share of those totals. It has its own rare words, and some of everyone's."""
    rng = np.random.default_rng(task)
    common = rng.choice(concepts, concepts // TASKS, replace=False, p=zipf(concepts))
    ids = np.union1d(common, np.arange(task, concepts, TASKS))
    ends = np.sort(rng.choice(len(ids), (edges, 2), p=zipf(len(ids))), axis=1)
    ends = rng.permutation(np.unique(ends[ends[:, 0] < ends[:, 1]], axis=0))[: edges // TASKS]
    seen, owners = rng.integers(2, 20, len(ends)), np.arange(anchors // TASKS) % len(ids)
    return Episode(
        task=task,
        domain=str(task),
        images=16384,
        concepts=words(ids),
        counts=(20 + 50_000 * zipf(len(ids))).astype(np.int32),
        prototypes=rng.normal(size=(len(ids), WIDTH)).astype(STORED),
        cooccurrences=np.column_stack([ends, seen]),
        edges=np.column_stack([ends[:, 0], rng.integers(8, size=len(ends)), ends[:, 1], seen]),
        edge_embeddings=rng.normal(size=(len(owners) // 16, WIDTH)).astype(STORED),
        anchors=rng.normal(size=(len(owners), WIDTH)).astype(STORED),
        anchor_images=np.ones(len(owners), np.int32),
        reservoirs=np.column_stack([np.arange(len(owners)), owners]),
    )


def evidence(rng: np.random.Generator) -> Evidence:
    """Six of 400 words in each image, and two triplets. Every fourth word is new."""
    shown = np.array([rng.choice(400, 6, replace=False, p=zipf(400)) for _ in range(PAIRS)])
    images = np.arange(PAIRS)
    return Evidence(
        concepts=words(np.arange(400) * np.resize([1, 1, 1, -1], 400)),
        image_features=rng.normal(size=(PAIRS, WIDTH)).astype(np.float32),
        text_features=rng.normal(size=(PAIRS, WIDTH)).astype(np.float32),
        mentions=np.column_stack([images.repeat(6), shown.ravel()]),
        confidence=rng.uniform(0.6, 1, shown.size),
        grounded=rng.normal(size=(shown.size, WIDTH)).astype(np.float32),
        triplets=np.concatenate(
            [np.column_stack([images, shown[:, i], 0 * images, shown[:, i + 1]]) for i in (0, 2)]
        ),
    )


def updater(concepts: int, anchors: int, edges: int) -> Callable[[], Sampler]:
    rng = np.random.default_rng(0)
    episodes = {f"task{task}": episode(task, concepts, anchors, edges) for task in range(TASKS)}
    budget = {"budget_mb": sum(e.vector_bytes for e in episodes.values()) / 1e6}
    memory = ConceptMemory(MemorySettings(**CONFIG.memory.to_dict() | budget))
    memory.restore(Snapshot.of(**{name: e.snapshot() for name, e in episodes.items()}))
    print(memory.summary())
    new, prompts = evidence(rng), rng.normal(size=(concepts + 100, 512)).astype(np.float32)

    def update() -> Sampler:
        memory.write(TASKS, "new", new, lambda names: prompts[: len(names)], rng)
        return Sampler(memory, SamplerSettings(**CONFIG.sampler), TASKS, WIDTH)

    return update


def waiting_shares(update: Callable[[], Sampler], device: SleepingDevice) -> list[str]:
    """In the steps of one task, through the real loop; and with the task's two updates too."""
    settings = {"method": "finetune", "train.epochs": STEPS, "train.batch_size": PAIRS}
    settings |= {"data.tasks": "studio", "report": False, "cache_gb": 0}
    learner, start = Learner(load_config("retrieval:smoke", settings)), time.perf_counter()
    sampler = update()
    updating = 2 * (time.perf_counter() - start)
    learner._run.method.draw = lambda seeds, step: sampler.sample(seeds.rng("subgraphs", step))
    learner._run.trainer.step = device
    device.spans.clear()
    learner.learn_stream()
    busy = STEPS * DEVICE_SECONDS
    return [f"{idle / (idle + busy):.2%}" for idle in (device.waited, device.waited + updating)]


def main() -> None:
    rng = np.random.default_rng(0)
    updates = {"a tenth": updater(800, 6_400, 10_400), "whole": updater(8_000, 64_000, 104_000)}
    writing = in_turns(updates, 15)
    draws = {size: partial(update().sample, rng) for size, update in updates.items()}
    sampling = in_turns(draws, STEPS, warm_up=0)  # the first draws index each task's graph
    rows, both, device = [], {}, SleepingDevice(DEVICE_SECONDS)
    for size, update in updates.items():
        write, draw = statistics.median(writing[size]), statistics.mean(sampling[size])
        both[size] = write + draw
        times = (f"{1e3 * seconds:.0f}" for seconds in (write, draw, max(sampling[size])))
        rows.append([size, *times, *waiting_shares(update, device)])
    table(["Size", "Update, ms", "Sampling, ms", "At worst", "Device waits", "With updates"], rows)
    print(f"An update and a draw cost {both['whole'] / both['a tenth']:.2f} times as much.")


if __name__ == "__main__":
    main()
