"""What several test modules share."""

import json
import re
import subprocess
import sys
from collections import Counter
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest

from comem_jax import load_config
from comem_jax.common.records import Concept, Evidence
from comem_jax.config.loading import settings_of
from comem_jax.data.images import decode_bytes, read_image_bytes
from comem_jax.data.scenes.captioned import scene_task
from comem_jax.data.streams.sources import Stream
from comem_jax.memory import MemorySettings, SamplerSettings
from comem_jax.report.logs import MetricLog
from comem_jax.runs.storage.workdir import Workdir
from comem_jax.training.step import Trainer

REPOSITORY = Path(__file__).parents[1]
TASKS = {"a": "studio", "b": "neon", "c": "sketch"}
# Six steps a task. Tests that keep to these shapes share one compiled step.
QUICK = {"train.epochs": 2, "train.batch_size": 16, "verifier.fit_steps": 5, "report": False}
QUICK["train.keep"] = "all"  # so few steps might else be undone
if find_spec("jax_plugins") or find_spec("libtpu"):
    QUICK["trunk.float32"] = True  # the tolerances assume it
# A script that begins with this starts seconds sooner, as transformers imports what it can find.
WITHOUT_OTHER_FRAMEWORKS = """
import sys
from importlib.machinery import PathFinder

class Without(PathFinder):
    @classmethod
    def find_spec(cls, name, *rest):
        return None if name in ("torch", "tensorflow") else super().find_spec(name, *rest)

sys.meta_path[sys.meta_path.index(PathFinder)] = Without
"""


def quick_config(root="", /, **overrides):
    """The smoke config, shortened. Write `loss__poe=1` for `loss.poe`."""
    dotted = {key.replace("__", "."): value for key, value in overrides.items()}
    return load_config("retrieval:smoke", QUICK | {"data.root": str(root)} | dotted)


def quick_flags(root, workdir, **overrides):
    settings = QUICK | {"data.root": root} | {k.replace("__", "."): v for k, v in overrides.items()}
    flags = [f"--config.{key}={value}" for key, value in settings.items()]
    return ["--config=configs/retrieval.py:smoke", f"--workdir={workdir}", *flags]


def write_split(folder, split, examples):
    (folder / "images").mkdir(parents=True, exist_ok=True)
    lines = []
    for index, (image, captions, *_) in enumerate(examples):
        name = f"images/{split}-{index}.png"
        (folder / name).write_bytes(image.read_bytes())
        lines.append(json.dumps({"image": name, "captions": captions}) + "\n")
    (folder / f"{split}.jsonl").write_text("".join(lines))


def write_stream(root):
    for name, domain in TASKS.items():
        task = scene_task(domain, train=48, val=12, test=16)
        for split in ("train", "val", "test"):
            write_split(root / name, split, getattr(task, split))
    return root


def read_stream(root):
    stream = Stream(quick_config(root).data)
    return [stream.read(name) for name in stream.names]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (REPOSITORY / page).read_text(), re.DOTALL)


def python(*arguments, **options):
    """Runs Python in a process of its own, from the repository's root."""
    options = {"cwd": REPOSITORY, "capture_output": True, "text": True, "timeout": 900} | options
    return subprocess.run([sys.executable, *map(str, arguments)], **options)


class SharedSteps:
    """Makes trainers that reuse an earlier one's compiled step, where the settings allow.

    Tracing CoMem's step takes longer than all the rest of a small run.
    """

    # The host alone reads these, and whatever it makes of them reaches the step as data.
    _ON_THE_HOST = tuple(
        """seed report cache_gb keep_features hub_discount profile_steps data. evaluate. checkpoint.
        gate. verifier. train.epochs train.keep
        concepts.vocabulary concepts.model concepts.dynamic_schema
        memory.budget_mb memory.noise memory.secret_noise
        memory.full_pool memory.head_share""".split()  # noqa: SIM905
    )

    def __init__(self):
        self._steps = {}

    def __call__(self, method, mesh):
        trainer, settings = Trainer(method, mesh), settings_of(method.config)
        key = frozenset(s for s in settings.items() if not s[0].startswith(self._ON_THE_HOST))
        trainer.step = self._steps.setdefault((key, mesh), trainer.step)
        return trainer


def with_own_step(learner):
    """Has `learner` trace its step anew, as it would after a restart."""
    run = learner._run
    run.trainer = Trainer(run.method, run.mesh)
    return learner


def interrupt_at(monkeypatch, step, action, lead=0):
    """Acts once that step is logged. The device is `lead` steps further on by then."""
    write = MetricLog.write
    monkeypatch.setattr("comem_jax.training.stage._LEAD", lead)

    def interrupting(log, now, *arguments):
        write(log, now, *arguments)
        if now == step:
            monkeypatch.setattr(MetricLog, "write", write)
            action()

    monkeypatch.setattr(MetricLog, "write", interrupting)


def cached_rows(folder):
    """How many rows the cache in `folder` has, by column."""
    counts = Counter()
    for index in Path(folder).rglob("*.index.npy"):
        counts[index.parent.name.partition(".")[2]] += len(np.load(index))
    return counts


def last_checkpoint(workdir):
    checkpoints = Workdir(workdir).checkpoints
    return checkpoints.load(checkpoints.marks()[-1])


def assert_same_state(first, second):
    """Two checkpoints have the same weights, memory and verifier, bit for bit."""
    first, second = first.part("trainer"), second.part("trainer")
    assert first.facts == second.facts
    assert first.arrays.keys() == second.arrays.keys()
    for name, array in first.arrays.items():
        assert array.tobytes() == second.arrays[name].tobytes(), name


def unit_vectors(rng, *shape):
    vectors = rng.normal(size=shape).astype(np.float32)
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)


def memory_settings(**changes):
    return MemorySettings(
        **load_config().memory.to_dict() | {"full_pool": 0, "noise": 0.0} | changes
    )


def sampler_settings(**changes):
    return SamplerSettings(**load_config().sampler.to_dict() | changes)


def random_evidence(rng, images=80, concepts=12, width=8, density=0.25, first_word=0):
    """Even concepts are attributes and odd ones entities; triplets join some in one image."""
    kinds = ("attribute", "entity")
    words = [Concept(f"word{first_word + c}", kinds[c % 2]) for c in range(concepts)]
    shown = rng.random((images, concepts)) < density
    mentions = np.argwhere(shown)
    triplets = [
        (image, head, 5 * (head % 2), tail)
        for image, head in mentions
        for tail in np.flatnonzero(shown[image])
        if tail % 2 and tail != head and (head + tail) % 3
    ]
    return Evidence(
        concepts=tuple(words),
        image_features=rng.normal(size=(images, width)).astype(np.float32),
        text_features=rng.normal(size=(images, width)).astype(np.float32),
        mentions=mentions,
        confidence=rng.uniform(0.6, 1, len(mentions)),
        grounded=rng.normal(size=(len(mentions), width)).astype(np.float32),
        triplets=np.array(triplets, dtype=int).reshape(-1, 4),
    )


def unrelated_prompts(concepts):
    """Text embeddings under which no two concepts are synonyms."""
    return np.eye(len(concepts))


def slow(*values):
    """A case of a parametrised test that only the slow tier runs."""
    return pytest.param(*values, marks=pytest.mark.slow)


def decode_image(source):
    return decode_bytes(read_image_bytes(source), source)
