"""Small runs of each rival, for the tests of their terms and of their streams."""

from functools import cache

import jax
import numpy as np
import pytest

from comem_jax.data.scenes.objects import classification_task
from comem_jax.data.scenes.questions import question_task
from comem_jax.data.scenes.statements import FAMILIES, matching_task
from comem_jax.methods import METHODS
from comem_jax.methods.base import Step
from tests.support import (
    quick_config,
    read_stream,
)
from tests.training.trainers import make_trainer, resumed, train

RIVALS = sorted(set(METHODS) - {"comem", "finetune", "joint"})
SOLVED = {"rail", "lada", "clap4clip"}  # these take no step of the shared loop
STEPPING = sorted(set(RIVALS) - SOLVED)
AFTER_THE_FIRST = {"lwf", "ewc", "er", "derpp", "modx", "pair_distill", "gaussian", "zaf", "quad"}
AFTER_THE_FIRST |= {"dkr", "incclip"}
SCALE, REAL = 10, 13  # the smoke config's; and how many rows of a batch of 16 are no padding


@pytest.fixture(scope="session")
def streams(stream):
    sizes = {"train": 32, "val": 0, "test": 4}
    return {
        "retrieval": read_stream(stream)[:2],
        "matching": [matching_task(family, **sizes) for family in list(FAMILIES)[:2]],
        "vqa": [question_task(skill, "studio", [skill], **sizes) for skill in ("color", "count")],
        "classification": [classification_task(d, **sizes) for d in ("studio", "sketch")],
    }


def config_of(name, **overrides):
    if name == "mg_clip":  # so that it stops at once
        overrides.setdefault("rivals__mg_clip__tolerance", 0)
    if name in ("lada", "clap4clip"):
        overrides[f"rivals__{name}__epochs"] = 2
    return quick_config(method=name, memory__budget_mb=0.2, **overrides)


def kind_of(name):
    return (METHODS[name].kinds or ["retrieval"])[0]


# Each rival on its first kind, and those with a classifier beside their heads on classes too.
CASES = [(name, kind_of(name)) for name in RIVALS]
CASES += [("engine", "classification"), ("mg_clip", "classification")]


@pytest.fixture(scope="session")
def after_first(tiny, streams):
    """A method's run after its first task, which is trained once. Go on with a `resumed` copy."""
    return cache(lambda name, kind: train(make_trainer(tiny, config_of(name)), streams[kind][:1]))


def shaken(tree, seed, size=0.05):
    rng = np.random.default_rng(seed)
    noise = lambda x: size * rng.normal(size=x.shape).astype("f") * (np.asarray(x) != 0)  # noqa: E731
    return jax.tree.map(lambda x: x + noise(x), tree)


@pytest.fixture
def second_step(after_first, streams):
    """A method in its second task, and a step whose student has moved and whose trunks drifted."""

    def make(name, kind=None):
        kind = kind or kind_of(name)
        run = resumed(after_first(name, kind))
        stage = run.stage(streams[kind][1])
        batch, state = jax.device_get((next(stage._batches())[0], stage.state))
        before = batch.pairs._replace(mask=np.arange(16) < REAL)
        now = before._replace(images=shaken(before.images, 1), texts=shaken(before.texts, 2))
        step = Step(shaken(state.params, 0), state.teacher, kind, now, before, batch.drawn)
        teacher = state.teacher._replace(prompts=batch.prompts[1])
        return run.method, step._replace(
            teacher=teacher, carried=state.carried, prompts=batch.prompts[0]
        )

    return make
