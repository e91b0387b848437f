"""What every rival must do to a stream: change it, resume, and keep to the budget."""

import copy
import json
from functools import cache
from itertools import islice

import numpy as np
import pytest
from scipy.special import softmax

from comem_jax import Learner, UserError
from comem_jax.common.randomness import Seeds
from comem_jax.common.trees import named_arrays
from comem_jax.config.loading import with_overrides
from comem_jax.data.examples import Answers, Example, Truth
from comem_jax.methods import METHODS
from comem_jax.methods.rivals.shared.reference import reference_examples
from comem_jax.methods.rivals.shared.reservoir import Item, packed_texts
from comem_jax.model.classifying import rank_classes
from comem_jax.tasks import KINDS
from tests.methods.rival_runs import (
    AFTER_THE_FIRST,
    CASES,
    RIVALS,
    STEPPING,
    config_of,
    kind_of,
)
from tests.support import (
    assert_same_state,
    interrupt_at,
    last_checkpoint,
    quick_config,
    slow,
)
from tests.training.trainers import make_trainer, resumed, train


def flat(run):
    return np.concatenate([weights.ravel() for weights in named_arrays(run.model.params).values()])


@pytest.fixture(scope="module")
def after_second(after_first, streams):
    return cache(lambda name, kind: train(resumed(after_first(name, kind)), streams[kind][1:]))


def answers(run, task):
    """All that the model gives for a task's examples."""
    features = KINDS[task.kind].encode(task.test or task.train, run.predictor.encoder)
    if task.kind == "classification":
        return rank_classes(run.predictor, features, run.model.classes.prompts).probabilities
    if task.kind == "retrieval":
        return np.concatenate(run.predictor.embeddings(features))
    return softmax(next(KINDS[task.kind].logits(run.predictor, features)), axis=1)


@pytest.mark.parametrize(("name", "kind"), CASES)
def test_a_rival_changes_the_result(after_first, after_second, streams, name, kind):
    first, second = (
        np.abs(answers(after(name, kind), task) - answers(after("finetune", kind), task)).max()
        for after, task in zip((after_first, after_second), streams[kind], strict=True)
    )
    assert (first < 1e-4) == (name in AFTER_THE_FIRST) and second > 1e-3


@pytest.mark.parametrize(("name", "kind"), CASES)
def test_a_rival_resumes_bit_for_bit_within_its_budget(
    after_first, after_second, streams, name, kind
):
    """It is opened again between its tasks, and in the middle of the second."""
    whole, task = after_second(name, kind), streams[kind][1]
    stage = (run := resumed(after_first(name, kind))).stage(task)
    if stage.total:
        list(islice(stage.train(), 1))
        progress, run = stage.snapshot(), resumed(after_first(name, kind))
        (stage := run.stage(task)).restore(progress)
    list(stage.train())
    run.finish(stage)
    assert_same_state(run.snapshot(), whole.snapshot())
    np.testing.assert_array_equal(answers(resumed(whole), task), answers(whole, task))
    assert whole.memory_summary()["bytes"] <= 200_000


@pytest.mark.parametrize(
    ("name", "term"),
    [
        ("zscl", "distillation"),
        ("zscl", "penalty"),
        ("ctp", "topology"),
        ("ctp", "momentum"),
        ("cclip", "consolidation"),
        ("derpp", "logits"),
    ],
)
def test_each_of_several_terms_matters(after_first, after_second, streams, name, term):
    on = after_second(name, "retrieval")
    off = resumed(after_first(name, "retrieval"), config_of(name, **{f"rivals__{name}__{term}": 0}))
    train(off, streams["retrieval"][1:])
    kernels = [run.model.heads.image.mlp.fc1.kernel[...] for run in (on, off)]
    assert np.abs(kernels[0] - kernels[1]).max() > 1e-4


@pytest.mark.slow
@pytest.mark.parametrize("name", STEPPING)
def test_a_rival_runs_with_tuned_trunks(tiny, streams, name):
    run = train(make_trainer(tiny, config_of(name, tune="lora")), streams[kind_of(name)])
    assert np.isfinite(flat(run)).all() and run.history[-1]["gradient/trunks"] > 0


@pytest.mark.parametrize("name", [slow("ctp"), "derpp", slow("engine")])
def test_a_rivals_workdir_resumes_bit_for_bit(stream, tmp_path, monkeypatch, name):
    config = quick_config(stream, method=name, memory__budget_mb=0.2, checkpoint__every_steps=2)
    Learner(config, tmp_path / "whole").learn_stream()
    interrupt_at(monkeypatch, 9, lambda: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        Learner(config, tmp_path / "cut").learn_stream()
    Learner(config, tmp_path / "cut").learn_stream()
    assert_same_state(last_checkpoint(tmp_path / "whole"), last_checkpoint(tmp_path / "cut"))


def test_raw_images_count_at_their_real_size(second_step, streams):
    method, _ = second_step("er")
    files = {example.image.read_bytes(): example.texts for example in streams["retrieval"][0].train}
    size = sum(len(item.image) + len(json.dumps(files[item.image])) for item in method.items)
    assert 1 < len(method.items) < len(files)
    assert method.memory_summary()["bytes"] == pytest.approx(size, rel=1e-3)
    assert 200_000 - max(map(len, files)) - 200 < size <= 200_200


@pytest.mark.parametrize("name", [n for n in RIVALS if METHODS[n].stores_data or n == "rail"])
@pytest.mark.parametrize("budget", [10, 22_000])
def test_a_rival_keeps_to_a_budget_that_binds(after_first, streams, caplog, name, budget):
    """With next to no room, it says that it replays nothing, or refuses."""
    kind = "classification" if name in ("engine", "mg_clip") else kind_of(name)
    run, sizes = make_trainer(*with_budget(after_first(name, kind), budget)), []
    run.trainer.step = after_first(name, kind).trainer.step
    try:
        run.method.check()
        for task in streams[kind]:
            sizes.append(train(run, [task]).memory_summary()["bytes"])
    except UserError as error:
        assert budget == 10 and "memory.budget_mb" in str(error)
    else:
        assert max(sizes) <= budget and any(sizes) == (budget > 10)
        assert min(sizes) > 0 or "memory.budget_mb" in caplog.text


def with_budget(run, budget):
    return run.backbone, with_overrides(
        copy.deepcopy(run.config), {"memory.budget_mb": budget / 1e6}
    )


def test_the_reservoir_is_a_uniform_sample_of_the_stream(tiny):
    method = make_trainer(tiny, quick_config(method="er", memory__budget_mb=0.001)).method
    for task, count in enumerate((1000, 3000)):
        method.offer(count, lambda _, task=task: Item(str(task), b"x"), Seeds(0, task))
    assert len(method.items) == 1000
    assert sum(item.kind == "0" for item in method.items) == pytest.approx(250, abs=40)


def test_a_few_huge_files_do_not_empty_the_reservoir(tiny):
    method = make_trainer(tiny, quick_config(method="er", memory__budget_mb=0.0001)).method
    method.offer(1000, lambda index: Item("", b"x" * (1 if index % 20 else 500)), Seeds(0, 0))
    assert len(method.items) == 100


def test_stored_texts_keep_their_labels():
    for targets in ((), (Truth(False), Truth(True)), (Answers(("me", "you")), Answers(("猫",)))):
        example = Example(None, ('a "cat" 猫', "who?"), targets)
        found = Item("", texts=packed_texts(example.pairs)).example
        assert found[1:] == example[1:]
        assert list(map(type, found.targets)) == list(map(type, targets))


def test_the_reference_set_is_the_users_or_scenes_that_no_task_has(stream, streams):
    known = {
        e.image.read_bytes() for task in streams["retrieval"] for e in (*task.train, *task.test)
    }
    for path, expected in (("", 0), (stream / "a", 32)):
        examples = reference_examples(quick_config(rivals__reference=path))
        assert len(examples) == 32
        assert sum(example.image.read_bytes() in known for example in examples) == expected


def test_a_rival_refuses_what_it_cannot_use(stream, tmp_path):
    with pytest.raises(
        UserError, match="'a' is a retrieval task, and method=zaf learns only matching"
    ):
        Learner(quick_config(stream, method="zaf")).learn_stream()
    with pytest.raises(UserError, match=r"rivals\.reference"):
        Learner(
            quick_config(stream, method="zscl", rivals__reference=tmp_path / "no")
        ).learn_stream()
