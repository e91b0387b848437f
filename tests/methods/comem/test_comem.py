"""CoMem's objective on a real batch: which term trains what, and what each switch does."""

import copy
from functools import partial

import jax
import numpy as np
import optax
import pytest

from comem_jax.common.randomness import Seeds
from comem_jax.common.trees import named_arrays
from comem_jax.methods.comem.objective import TERMS, replay_terms
from comem_jax.tasks import Model, Predictor
from comem_jax.training.stage import Stage
from tests.support import quick_config, read_stream
from tests.training.trainers import ALL_TERMS, make_trainer, train


def second_task(tiny, stream, **overrides):
    """A replay batch from the second task, and weights shaken off their silent start."""
    trainer = make_trainer(tiny, quick_config(**ALL_TERMS, memory__budget_mb=1, **overrides))
    for task in read_stream(stream)[:2]:
        stage = Stage(trainer, [task], task.name)
        replay, _ = trainer.method.draw(stage.seeds, 0)
        stage.finish()
    rng = np.random.default_rng(0)
    params = jax.tree.map(lambda x: x + 0.02 * rng.normal(size=x.shape).astype("f"), trainer.params)
    return trainer.config, params, Model(trainer.pretrained, {}), replay


@pytest.fixture(scope="module")
def setting(tiny, stream):
    return second_task(tiny, stream)


def changed(config, key, value):
    config = copy.deepcopy(config)
    config.update_from_flattened_dict({key: value})
    return config


def term(name, config, params, teacher, replay):
    return replay_terms(params, teacher, replay, config, image_width=64)[0][name]


def value_of(name, config, *inputs):
    return float(jax.jit(lambda *inputs: term(name, config, *inputs))(*inputs))


def trained_by(name, config, params, teacher, replay):
    gradients = jax.jit(jax.grad(lambda p, t, r: term(name, config, p, t, r)))(
        params, teacher, replay
    )
    graph = gradients.pop("aggregator")
    parts = {name: getattr(graph, name) for name in ("attention", "edge_anchors", "relation_maps")}
    return {part for part, tree in (gradients | parts).items() if optax.tree.norm(tree) != 0}


@pytest.mark.parametrize(
    ("name", "parts"),
    {
        "distillation": {"student"},
        "replay_contrast": {"student", "attention"},
        "poe": {"student"},
        "relation": {"student", "relation_maps"},
        "generator": {"generator", "attention"},
        "hull": {"generator", "attention"},
        "edge": {"edge_anchors"},
    }.items(),
)
def test_each_term_trains_exactly_its_own_parameters(setting, name, parts):
    assert trained_by(name, *setting) == parts


def test_without_the_stop_gradient_distillation_reaches_the_generator(setting):
    config = changed(setting[0], "replay.stop_gradient", False)
    assert trained_by("distillation", config, *setting[1:]) == {"student", "generator", "attention"}


@pytest.mark.parametrize(
    ("key", "value", "name"),
    [
        ("replay.relation_kernel", 0.0, "generator"),
        ("replay.edge_anchors", False, "generator"),
        ("replay.node_anchors", False, "distillation"),
        ("replay.generator_loss", "sinkhorn", "generator"),
        ("replay.hull_margin", 0.0, "hull"),
        ("replay.entropy_gate", False, "distillation"),
        ("replay.spread", 0.5, "distillation"),
        ("loss.feature_weight", 0.0, "distillation"),
    ],
)
def test_each_switch_changes_its_term(setting, key, value, name):
    config, *inputs = setting
    switched = value_of(name, changed(config, key, value), *inputs)
    assert np.isfinite(switched) and switched != pytest.approx(value_of(name, config, *inputs))


@pytest.mark.parametrize("paired", [True, False])
def test_distillation_is_of_finished_tasks_and_zero_for_the_teacher_itself(tiny, stream, paired):
    config, params, teacher, replay = second_task(tiny, stream, memory__paired=paired)
    distillation = jax.jit(lambda *inputs: term("distillation", config, *inputs))
    current = replay._replace(subgraphs=replay.subgraphs._replace(finished=np.zeros(8, bool)))
    assert distillation(params, teacher, replay) > 1e-3
    assert distillation(params, teacher, current) == 0
    assert distillation(params, teacher, replay._replace(entropy_threshold=np.float32(0))) == 0
    assert distillation(params, Model.of(params), replay) == pytest.approx(0, abs=1e-6)


def test_the_hull_statistics_leave_out_empty_subgraphs(setting, monkeypatch):
    config, params, teacher, replay = setting
    distances = np.linspace(0, 1, config.replay.samples)
    monkeypatch.setattr("comem_jax.losses.hull_distance", lambda x, z, m: distances + 9 * ~m.any())
    batch = replay.subgraphs
    only_first = np.arange(len(batch.anchors))[:, None] == 0
    masks = {name: getattr(batch, name) & only_first for name in ("anchor_mask", "edge_mask")}
    replay = replay._replace(subgraphs=batch._replace(**masks))
    found = jax.jit(lambda *inputs: replay_terms(*inputs, config, 64)[1])(params, teacher, replay)
    names = "hull_distance", "hull_distance_90", "on_manifold"
    assert [float(found[f"replay/{name}"]) for name in names] == pytest.approx(
        [0.5, 0.9, np.mean(distances <= config.replay.hull_margin)]
    )


def test_no_term_sees_what_is_in_the_padding(setting):
    config, params, teacher, replay = setting
    batch = replay.subgraphs
    batch = batch._replace(anchor_mask=batch.anchor_mask & (np.arange(16) < 12))
    batch = batch._replace(edge_ends=np.minimum(batch.edge_ends, 11))
    replay = replay._replace(subgraphs=batch)

    def rubbish(array, mask, value):
        assert not mask.all()
        return np.where(mask.reshape(mask.shape + (1,) * (array.ndim - mask.ndim)), array, value)

    dirty = replay._replace(
        prompts=rubbish(replay.prompts, batch.vocabulary_mask, 3.0),
        subgraphs=batch._replace(
            nodes=rubbish(batch.nodes, batch.node_mask, 2),
            edges=rubbish(batch.edges, batch.edge_mask, 1),
            negatives=rubbish(batch.negatives, batch.negative_mask, 3),
            anchors=rubbish(batch.anchors, batch.anchor_mask, 9.0),
            edge_embeddings=rubbish(batch.edge_embeddings, batch.embedded, 9.0),
        ),
    )
    terms = partial(jax.jit(lambda *inputs: replay_terms(*inputs, config, 64)[0]), params, teacher)
    clean = jax.tree.map(float, terms(replay))
    assert all(clean.values()) and jax.tree.map(float, terms(dirty)) == pytest.approx(
        clean, rel=1e-5
    )


def test_the_warm_up_has_no_consistency_and_little_distillation(tiny):
    method = make_trainer(tiny, quick_config(**ALL_TERMS, loss__warmup_distillation=0.2)).method
    full = method.weights(epoch=1)
    assert full == {name: method.config.loss[name] for name in TERMS}
    warm = {"poe": 0, "relation": 0, "distillation": 0.2 * full["distillation"]}
    assert method.weights(epoch=0) == full | warm


def test_each_loss_weight_changes_the_student(tiny, stream):
    tasks, base = read_stream(stream)[:2], quick_config(**ALL_TERMS, memory__budget_mb=1)
    first = train(make_trainer(tiny, base), tasks)
    for name in set(TERMS) - {"outputs"}:  # retrieval has no fusion head
        trainer = make_trainer(tiny, changed(base, f"loss.{name}", 20 * base.loss[name]))
        trainer.step = first.step  # the weights are data to the step, so it can be shared
        assert (
            train(trainer, tasks).student.text.kernel[...].tobytes()
            != first.student.text.kernel[...].tobytes()
        ), name


def test_with_all_weights_at_zero_it_is_fine_tuning(tiny, stream):
    tasks = read_stream(stream)[:2]
    comem = train(make_trainer(tiny, quick_config(**{f"loss__{name}": 0 for name in TERMS})), tasks)
    finetune = train(make_trainer(tiny, quick_config(method="finetune")), tasks)
    assert not np.allclose(finetune.student.text.kernel[...], finetune.pretrained.text.kernel[...])
    for name, weights in named_arrays(finetune.student).items():
        np.testing.assert_allclose(named_arrays(comem.student)[name], weights, atol=1e-6)


@pytest.mark.parametrize(
    "switch",
    [
        {"verifier__model": "student"},
        {"verifier__projection": "dense"},
        {"verifier__recheck": False},
    ],
    ids=str,
)
def test_each_verifier_switch_changes_what_is_remembered(tiny, stream, switch):
    counts = []
    for overrides in ({}, switch):
        method = make_trainer(tiny, quick_config(**overrides)).method
        student = jax.tree.map(lambda x: x[::-1], tiny.model.heads)
        method.start_task(read_stream(stream)[0], method.pretrained, Seeds(0, 0))
        method.end_task(Predictor(Model(student, {}), {}), Seeds(0, 0))
        counts.append(method.memory.episodes[0].counts.tolist())
    assert counts[0] != counts[1]
