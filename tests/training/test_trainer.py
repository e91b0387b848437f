import gc
import os
import weakref
from dataclasses import replace
from unittest.mock import Mock

import numpy as np
import pytest

from comem_jax import Learner, UserError
from comem_jax.backbones import Compute
from comem_jax.common.trees import named_arrays
from comem_jax.data.examples import Example
from comem_jax.data.images import image_digest
from comem_jax.data.keys import text_key
from comem_jax.features import Feature, cache
from comem_jax.training.stage import Stage
from tests.support import python, quick_config, read_stream
from tests.training.trainers import ALL_TERMS, make_trainer, train


def test_the_step_compiles_once_as_the_graph_grows(tiny, stream):
    run, concepts = make_trainer(tiny, quick_config(memory__budget_mb=1)), []
    run.method.terms = traced = Mock(wraps=run.method.terms)
    for count, task in zip((3, 48, 31), read_stream(stream), strict=True):
        train(run, [replace(task, train=task.train[:count])])
        concepts.append(len(run.method.memory.concepts))
    assert concepts[0] == 0 < concepts[1] < concepts[2]
    assert traced.call_count == 1


def recaptioned(task, caption):
    return replace(task, train=[Example(e.image, (caption(i),)) for i, e in enumerate(task.train)])


AWKWARD = {
    "an empty graph": ({"memory__budget_mb": 0}, lambda task: task),
    "no concepts": ({}, lambda task: recaptioned(task, lambda i: f"{i} {i * i} !!")),
    "one concept": ({}, lambda task: recaptioned(task, lambda i: f"{i} cats")),
    "less than a batch": ({}, lambda task: replace(task, train=task.train[:15])),
    "a gate that passes nothing": ({"gate__confidence": 1.0}, lambda task: task),
}


@pytest.fixture(scope="module")
def full_step(tiny):
    return make_trainer(tiny, quick_config(**ALL_TERMS)).trainer.step


@pytest.mark.parametrize("case", AWKWARD)
def test_awkward_tasks_train(tiny, stream, full_step, caplog, case):
    overrides, change = AWKWARD[case]
    run = make_trainer(tiny, quick_config(**ALL_TERMS, **overrides, train__epochs=6))
    run.trainer.step = full_step
    train(run, [change(task) for task in read_stream(stream)[:2]])
    assert run.history[-1]["loss/task"] < run.history[0]["loss/task"]
    assert all(np.isfinite(weights).all() for weights in named_arrays(run.params).values())
    assert (run.history[-1]["loss/distillation"] > 0) == (case != "an empty graph")
    assert ("Nothing of 'a' is in the memory" in caplog.text) == (case == "an empty graph")


def test_a_task_of_one_image_trains(tiny, stream, full_step):
    run = make_trainer(tiny, quick_config(**ALL_TERMS))
    run.trainer.step = full_step
    train(run, [replace(task, train=task.train[:1]) for task in read_stream(stream)[:2]])
    assert run.steps == 4 and run.history[-1]["loss/total"] == 0


@pytest.mark.parametrize("culprit", ["loss/task", "loss/edge"])
def test_a_non_finite_loss_stops_the_run_and_names_the_term(tiny, stream, full_step, culprit):
    run = make_trainer(tiny, quick_config(**ALL_TERMS, memory__budget_mb=1))
    run.trainer.step = full_step
    stage = run.stage(read_stream(stream)[0])
    if culprit == "loss/task":
        stage.sets[0].features.columns[Feature.IMAGE][:] = np.nan
    else:
        run.method.memory.episodes[0].edge_embeddings[:] = np.inf
    with pytest.raises(UserError, match=f"Not finite at step . of 'a': {culprit}\\. Lower"):
        list(stage.train())


@pytest.mark.parametrize("kind", ["previous", "initial", "ema"])
def test_each_kind_of_teacher(tiny, stream, kind):
    config = quick_config(method="finetune", teacher__kind=kind, teacher__decay=0.75)
    first, second, _ = read_stream(stream)
    run = train(make_trainer(tiny, config), [first])
    stage = run.stage(second)
    stage.lead = 0
    expected = (run.pretrained.model if kind == "initial" else run.model).heads.text.kernel[...]
    for _ in stage.train():
        if kind == "ema":
            expected = 0.75 * expected + 0.25 * np.array(
                stage.state.params["student"].text.kernel[...]
            )
    np.testing.assert_allclose(stage.state.teacher.heads.text.kernel[...], expected, atol=1e-6)


def test_joint_draws_each_batch_from_one_task_and_mixes_the_tasks(tiny, stream):
    stage = make_trainer(tiny, quick_config(method="joint")).stage(*read_stream(stream))
    images = [some.features.read(Feature.IMAGE) for some in stage.sets]
    task_of = {row.tobytes(): t for t, rows in enumerate(images) for row in rows}
    tasks = [
        {task_of[row.tobytes()] for row in batch.pairs.images} for batch, *_ in stage._batches()
    ]
    order = [task for [task] in tasks]
    assert np.bincount(order).tolist() == [6, 6, 6] and order[:9] != sorted(order[:9])


def test_no_training_example_is_read_after_its_task_ends(stream, tmp_path, monkeypatch):
    """Neither its file nor its cached features, and nothing per image stays in memory."""
    tasks, owner = read_stream(stream), {}
    for position, task in enumerate(tasks):
        for image, captions, *_ in task.train:
            owner[str(image)] = position
            for key in (image_digest(image)[:16], *map(text_key, captions)):
                owner[key] = position
    learner, reads, held = Learner(quick_config(stream), tmp_path), set(), []

    def spy(holder, name, identify):
        original = getattr(holder, name)

        def watched(*arguments):
            for name in identify(*arguments):
                reads.add((owner.get(name), len(learner._run.stages)))
            return original(*arguments)

        monkeypatch.setattr(holder, name, watched)

    spy(type(stream), "read_bytes", lambda path: [str(path)])
    spy(cache.FeatureCache, "find", lambda _, __, rows: rows.keys.tolist())
    finish = Stage.finish

    def finish_and_check(stage, judge):
        gc.collect()
        assert not any(array() is not None for array in held)
        sample = stage.trainer.method._looks.sample
        images = stage.sets[0].features.columns[Feature.IMAGE]
        held.extend(map(weakref.ref, (images, sample.image_features, sample.regions)))
        return finish(stage, judge)

    monkeypatch.setattr(Stage, "finish", finish_and_check)
    learner.learn_stream()
    assert not learner._run.board.held_out._examples
    learner = Learner.load(tmp_path)
    learner.learn_stream()
    # Every image is also opened once at the very start, to find the bad ones.
    assert {r for r in reads if r[0] is not None} == {(0, 0), (1, 0), (2, 0), (1, 1), (2, 2)}


ON_FOUR_DEVICES = """
import sys
import jax, numpy as np
from comem_jax.backbones import load_backbone
from comem_jax.common.trees import named_arrays
from tests.support import quick_config, read_stream
from tests.training.trainers import ALL_TERMS, make_trainer, train

tiny, (first, second, _) = load_backbone("tiny"), read_stream(sys.argv[1])
# 14 pairs do not divide by four, so the larger mesh pads them.
config = quick_config(**ALL_TERMS, loss__warmup_epochs=0, train__batch_size=14, memory__budget_mb=1)
one, four = train(make_trainer(tiny, config), [first]), make_trainer(tiny, config, devices=4)
four.restore(one.snapshot())
results = []
for run in (one, four):
    stage = run.stage(second)
    steps = stage.train()
    metrics = [next(steps), next(steps)][1]
    del metrics["pairs_per_second"], metrics["speed/host_wait"]
    results.append((metrics, named_arrays(stage.state.optimizer)))

batch = next(stage._batches())[0]
assert batch.pairs.images.addressable_shards[3].data.shape == (4, 64)
assert batch.drawn.subgraphs.anchors.addressable_shards[3].data.shape[0] == 2
assert results[0][0]["loss/distillation"] > 0
for expected, found in zip(*results):
    for name in expected:
        tolerance = 1e-6 + 2e-3 * np.abs(expected[name]).max()
        np.testing.assert_allclose(found[name], expected[name], atol=tolerance, err_msg=name)
"""


@pytest.mark.slow
def test_one_and_four_devices_take_the_same_step(stream):
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": "4", "JAX_PLATFORMS": "cpu"}
    process = python("-c", ON_FOUR_DEVICES, stream, env=environment)
    assert process.returncode == 0, process.stderr[-2000:]


def test_the_device_is_given_steps_before_their_metrics_are_fetched(tiny, stream):
    run = make_trainer(tiny, quick_config(method="finetune", train__epochs=3))
    step, given = run.trainer.step, []
    run.trainer.step = lambda *arguments: given.append(1) or step(*arguments)
    stage = run.stage(read_stream(stream)[0])
    seen = []
    for _ in stage.train(pauses=(4, 8)):
        seen.append((stage.done, len(given), stage.is_settled))
        assert stage.snapshot().facts["done"] == len(given)
        if stage.done == 5:
            stage.settle()
    ahead = [(1, 3), (2, 4), (3, 4), (4, 4), (5, 7), (6, 7), (7, 7), (8, 8), (9, 9)]
    assert seen == [(done, count, done == count) for done, count in ahead]


def test_frozen_trunks_run_as_the_device_suits_under_a_key_of_their_own(tiny, stream, monkeypatch):
    monkeypatch.setattr(Compute, "for_device", lambda: Compute("bfloat16"))
    images = [example.image for example in read_stream(stream)[0].test]
    half, whole = (
        make_trainer(tiny, quick_config(trunk__float32=exact)).encoder.images(images)
        for exact in (False, True)
    )
    assert 1e-4 < np.abs(half - whole).max() < 0.1
