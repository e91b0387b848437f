"""Runs whose trunks train, as a user meets them."""

import gc
import os
import shutil
import signal
from dataclasses import replace
from functools import partial

import jax
import numpy as np
import pytest

from comem_jax import Learner, UserError
from comem_jax.common.randomness import Seeds
from comem_jax.data.scenes.questions import question_task
from comem_jax.features import Encoder, Feature
from comem_jax.methods.rivals.shared.base import blend
from comem_jax.training.stage import Stage
from tests.support import (
    assert_same_state,
    interrupt_at,
    last_checkpoint,
    python,
    quick_config,
    read_stream,
    with_own_step,
)
from tests.training.trainers import make_trainer, resumed, train

pytestmark = pytest.mark.usefixtures("quick_runs")


LIGHT = {"loss__generator": 0, "loss__hull": 0, "loss__edge": 0, "trunk__learning_rate": 1e-3}
FULL = {"tune": "full", **LIGHT}
LORA = {"tune": "lora", "trunk__blocks": 1, "trunk__lora_rank": 2, "method": "finetune"}


@pytest.fixture(scope="module", params=[FULL, LORA], ids=["full", "lora"])
def run(request, stream, tmp_path_factory):
    config = quick_config(stream, data__tasks="a,b", **request.param)
    (learner := Learner(config, workdir := tmp_path_factory.mktemp("run"))).learn_stream()
    return config, workdir, learner


def test_stopped_in_mid_task_it_ends_the_same(run, tmp_path, monkeypatch):
    config, workdir, learner = run
    interrupt_at(monkeypatch, 8, lambda: signal.raise_signal(signal.SIGTERM))
    with pytest.raises(KeyboardInterrupt):
        Learner(config, tmp_path).learn_stream()
    assert with_own_step(Learner.load(tmp_path)).learn_stream() == learner.results
    assert_same_state(last_checkpoint(tmp_path), last_checkpoint(workdir))


def test_the_export_has_the_trained_trunks(run, stream, tiny, tmp_path):
    _, workdir, learner = run
    Learner.load(workdir).export(tmp_path / "model")
    exported = Learner(quick_config(backbone=str(tmp_path / "model")))
    assert exported._run.backbone.fingerprints["trunks"] != tiny.fingerprints["trunks"]
    for embed, items in (
        ("embed_images", [stream / "a/images/test-0.png"]),
        ("embed_texts", ["a red star"]),
    ):
        found, expected = (getattr(model, embed)(items) for model in (exported, learner))
        np.testing.assert_allclose(found, expected, atol=1e-5)
    assert exported.evaluate(stream / "a")["mR"] == pytest.approx(learner.results["scores"][1][0])


def test_an_earlier_model_is_scored_with_its_own_trunks(run, stream, tmp_path):
    (learner := Learner.load(run[1])).save(tmp_path / "run")
    data = shutil.copytree(stream / "c", tmp_path / "c")
    results = learner.learn(data)
    assert results["scores"][0][2] == Learner.load(run[1], after=1).evaluate(data)["mR"]

    shutil.rmtree(data)
    scores = learner.learn(stream / "a", name="again")["scores"][-1]
    is_cached = bool(run[0].trunk.blocks)  # the lower blocks' output then stands in for the files
    assert [score is None for score in scores] == [False, False, not is_cached, False]


def test_the_trunks_count_as_trainable(run):
    config, _, learner = run
    trunks = learner.results["trainable_parameters"] - 20_864
    assert trunks == 2 * 4 * 2 * 64 * 2 if config.tune == "lora" else trunks > 100_000


def test_the_trunk_term_is_the_drift_since_the_task_began_and_holds_it_down(tiny, stream):
    first, second, _ = read_stream(stream)
    trainer = train(make_trainer(tiny, quick_config(**FULL)), [first])
    drift = {}
    for weight in (1e-20, 100):  # exactly 0 would take the term out of the log
        history = train(
            resumed(trainer, quick_config(**FULL, loss__trunk=weight)), [second]
        ).history
        assert history[0]["loss/trunk"] < 1e-9
        drift[weight] = history[-1]["loss/trunk"]
    assert 0 < drift[100] < drift[1e-20] / 2


def test_the_trunks_see_an_image_once_before_a_task_and_once_after(tiny, stream, monkeypatch):
    task, trainer, seen = read_stream(stream)[0], make_trainer(tiny, quick_config(**FULL)), []
    expected, encode = trainer.pretrained.encode(task.train).read(Feature.IMAGE), Encoder._run

    def counting(encoder, tower, items, batches, *rest):
        seen.extend(np.concatenate(batches) if tower == "image" else ())
        return encode(encoder, tower, items, batches, *rest)

    monkeypatch.setattr(Encoder, "_run", counting)
    stage = trainer.stage(task)
    assert len(seen) == len(task.train)
    np.testing.assert_allclose(stage.sets[0].features.read(Feature.IMAGE), expected, atol=1e-5)
    list(stage.train())
    trainer.finish(stage)
    assert len(seen) == 2 * len(task.train)
    assert np.abs(stage.split_for(trainer.predictor, 0).read(Feature.IMAGE) - expected).max() > 1e-3


def test_no_encoder_keeps_tuned_trunks_on_the_device_while_they_train(
    run, stream, tmp_path, monkeypatch
):
    def holders():
        encoders = (x for x in gc.get_objects() if type(x) is Encoder)
        return sum(e.tunable is tunable and e._is_tuned and bool(e._on_devices) for e in encoders)

    (learner := Learner.load(run[1])).save(tmp_path)
    tunable, counts = learner._run.encoder.tunable, []
    learner.embed_texts(["a red star"])
    assert holders() == 1
    interrupt_at(monkeypatch, 13, lambda: counts.append(holders()))
    learner.learn(stream / "c")
    assert counts == [0]


def test_a_fusion_head_trains_through_the_trunks(tiny):
    task = question_task("color", "studio", ["color"], train=16, val=0, test=0)
    config = quick_config(method="finetune", fusion__hidden=8, **FULL)
    stage = make_trainer(tiny, config).stage(task)
    assert next(stage.train())["gradient/trunks"] > 0


@pytest.mark.parametrize("kind", ["initial", "ema"])
def test_a_teacher_sees_the_pairs_through_its_own_trunks(tiny, stream, kind):
    config = quick_config(**FULL, method="modx", teacher__kind=kind, teacher__decay=0.75)
    first, second, _ = read_stream(stream)
    trainer = make_trainer(tiny, config)
    trainer.method.terms = lambda step: ({}, {"seen": step.teacher_pairs.images.std(axis=0).sum()})
    stage = train(trainer, [first]).stage(replace(second, train=second.train[:16]))

    def seen_by(trunks):
        images = [example.image for example in second.train[:16]]
        return trainer.encoder.with_trunks(trunks).images(images).std(axis=0).sum()

    teacher = trainer.encoder.tunable.initial if kind == "initial" else trainer.model.trunks
    for metrics in stage.train():
        assert metrics["seen"] == pytest.approx(seen_by(teacher), rel=1e-5)
        if kind == "ema":
            teacher = blend(teacher, stage.state.params["trunks"], 0.25)
    assert metrics["seen"] != pytest.approx(seen_by(trainer.model.trunks), rel=1e-4)


def test_the_initial_teacher_verifies_and_reads_prompts_with_the_pretrained_trunks(tiny, stream):
    task, samples, replays = read_stream(stream)[0], [], []
    for weights in (1, 2):
        trainer = make_trainer(tiny, quick_config(**FULL, teacher__kind="initial"))
        moved = jax.tree.map(partial(np.multiply, weights), trainer.model.trunks)
        Stage(trainer.trainer, trainer.model._replace(trunks=moved), trainer.networks, [task], 1)
        samples.append(trainer.method._looks.sample)
        replays.append(trainer.method.draw(Seeds(0, 1), 0)[0])
    np.testing.assert_array_equal(replays[0].for_teacher, replays[1].for_teacher)
    assert (replays[0].prompts != replays[1].prompts).any()
    np.testing.assert_array_equal(samples[0].regions, samples[1].regions)
    np.testing.assert_array_equal(samples[0].prompt_features, samples[1].prompt_features)


def test_a_profile_is_written_when_asked_for(stream, tmp_path):
    config = quick_config(stream, data__tasks="a", profile_steps=2, **LORA)
    assert Learner(config, tmp_path).learn_stream()["stages"] == ["a"]
    [profile] = tmp_path.glob("tensorboard/plugins/profile/*/*.xplane.pb")
    assert b"jit_recycling_step" in profile.read_bytes()
    assert Learner.load(tmp_path)._run.config.profile_steps == 0


def test_impossible_settings_are_named():
    with pytest.raises(UserError, match=r"mesh\.fsdp=7 does not divide"):
        Learner(quick_config(mesh__fsdp=7))
    with pytest.raises(UserError, match="over the budget"):
        Learner(quick_config(tune="lora", trunk__lora_millions=1e-4))


ON_EIGHT_DEVICES = """
import sys
import jax, numpy as np
from comem_jax.backbones import load_backbone
from comem_jax.common.trees import named_arrays
from tests.support import quick_config, read_stream
from tests.training.trainers import make_trainer

tiny, task, moments, held = load_backbone("tiny"), read_stream(sys.argv[1])[0], [], []
for devices, micro_batch in ((1, 0), (8, 8)):
    config = quick_config(
        method="finetune", tune="full", mesh__fsdp=devices, trunk__micro_batch=micro_batch
    )
    stage = make_trainer(tiny, config, devices).stage(task)
    next(stage.train())
    moments.append(named_arrays(stage.state.optimizer))
    leaves = jax.tree.leaves((stage.state.params, stage.state.optimizer))
    held.append(sum(leaf.addressable_shards[0].data.nbytes for leaf in leaves))

print(held[0] / held[1])
for name, expected in moments[0].items():
    tolerance = 1e-7 + 1e-3 * np.abs(expected).max()
    np.testing.assert_allclose(moments[1][name], expected, atol=tolerance, err_msg=name)
"""


@pytest.mark.slow
def test_sharded_and_in_micro_batches_it_takes_the_same_step_and_holds_a_sixth(stream):
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": "8", "JAX_PLATFORMS": "cpu"}
    process = python("-c", ON_EIGHT_DEVICES, stream, env=environment)
    assert process.returncode == 0, process.stderr[-2000:]
    assert float(process.stdout) > 6
