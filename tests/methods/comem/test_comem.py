"""CoMem's objective on a real batch: which term trains what, and what each switch does."""

import copy
from functools import partial

import jax
import numpy as np
import optax
import pytest
from scipy.special import entr, rel_entr, softmax

from comem_jax import losses
from comem_jax.common.randomness import Seeds
from comem_jax.common.trees import named_arrays
from comem_jax.methods.comem.gating import _entropies
from comem_jax.methods.comem.objective import _ReplayedBatch, replay_terms
from comem_jax.methods.comem.settings import TERMS, ObjectiveSettings
from comem_jax.model import Model
from tests.support import quick_config, read_stream
from tests.training.trainers import ALL_TERMS, make_trainer, resumed, train


def second_task(tiny, stream, **overrides):
    """A replay batch from the second task, and weights shaken off their silent start."""
    run = make_trainer(tiny, quick_config(**ALL_TERMS, memory__budget_mb=1, **overrides))
    for task in read_stream(stream)[:2]:
        stage = run.stage(task)
        replay, _ = run.method.draw(stage.seeds, 0)
        run.finish(stage)
    rng = np.random.default_rng(0)
    params = jax.tree.map(lambda x: x + 0.02 * rng.normal(size=x.shape).astype("f"), run.params)
    return run.config, params, run.pretrained.model, replay


@pytest.fixture(scope="module")
def setting(tiny, stream):
    return second_task(tiny, stream)


def changed(config, key, value):
    config = copy.deepcopy(config)
    config.update_from_flattened_dict({key: value})
    return config


def terms_and_statistics(config, params, teacher, replay):
    return replay_terms(params, teacher, replay, ObjectiveSettings.of(config, image_width=64))


def term(name, config, *inputs):
    return terms_and_statistics(config, *inputs)[0][name]


def with_features(name, config):
    """Compiles a term, with the features [M, S, D] that it generates and those that it shows."""

    def both(params, teacher, replay):
        batch = _ReplayedBatch(params, teacher.heads, replay, ObjectiveSettings.of(config, 64))
        shown = batch.replayed.reshape(batch.generated.shape)
        return term(name, config, params, teacher, replay), batch.generated, shown

    compiled = jax.jit(both)
    return lambda *inputs: jax.device_get(compiled(*inputs))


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


def mean_kl(old, new):
    return rel_entr(softmax(old, axis=1), softmax(new, axis=1)).sum(axis=1).mean()


def naive_distillation(config, params, teacher, replay, shown):
    """Eq. 14 on the features that the student was shown."""
    batch, scale, old, new = (
        replay.subgraphs,
        config.train.logit_scale,
        teacher.heads,
        params["student"],
    )
    rows = shown.reshape(-1, shown.shape[-1])
    kept = np.repeat(batch.finished & batch.anchor_mask.any(axis=1), config.replay.samples)

    def embedded(heads):
        captions = rows[:, 64:] if config.memory.paired else replay.prompts
        return np.array(heads.embed_images(rows[:, :64]), float), np.array(
            heads.embed_texts(captions), float
        )

    (old_images, old_texts), (images, texts) = embedded(old), embedded(new)
    words = np.asarray(old.embed_texts(replay.prompts))[batch.vocabulary_mask]
    if config.replay.entropy_gate:
        likeliest = np.sort(scale * old_images @ words.T)[:, -8:]
        passed = entr(softmax(likeliest, axis=1)).sum(axis=1) <= replay.entropy_threshold
        assert passed[kept].any() and not passed[kept].all()
        kept &= passed
    columns = kept if config.memory.paired else batch.vocabulary_mask
    before = scale * old_images[kept] @ old_texts[columns].T
    now = scale * images[kept] @ texts[columns].T
    logits, moved = mean_kl(before, now), ((images - old_images) ** 2).sum(axis=1)
    if config.memory.paired:
        logits = (logits + mean_kl(before.T, now.T)) / 2
        moved += ((texts - old_texts) ** 2).sum(axis=1)
    return logits + config.loss.feature_weight * moved[kept].mean()


@pytest.fixture(scope="module")
def distilled(setting):
    return with_features("distillation", setting[0])(*setting[1:])


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("replay.node_anchors", False),
        ("replay.entropy_gate", False),
        ("replay.spread", 0.5),
        ("loss.feature_weight", 0.0),
    ],
)
def test_each_switch_of_distillation_gives_its_own_formula(setting, distilled, key, value):
    (plain, usual, _), (_, *inputs) = distilled, setting
    config = changed(setting[0], key, value)
    found, generated, shown = with_features("distillation", config)(*inputs)
    assert found == pytest.approx(naive_distillation(config, *inputs, shown), rel=1e-3)
    assert found != pytest.approx(plain, rel=3e-3)
    np.testing.assert_allclose(
        np.diff(shown, axis=1), config.replay.spread * np.diff(generated, axis=1), atol=1e-5
    )
    assert np.allclose(generated, usual, atol=1e-5) == config.replay.node_anchors


def test_without_node_anchors_every_subgraph_starts_from_the_same_place(setting):
    config, params, teacher, replay = setting
    settings = ObjectiveSettings.of(changed(config, "replay.node_anchors", False), 64)
    silent = params | {"generator": jax.tree.map(np.zeros_like, params["generator"])}
    centres = jax.jit(lambda p, r: _ReplayedBatch(p, teacher.heads, r, settings).centres)(
        silent, replay
    )
    batch = replay.subgraphs
    start = batch.anchors[batch.anchor_mask[:, 0], 0].mean(axis=0, keepdims=True)
    expected = params["student"].embed_images(start[:, :64])
    np.testing.assert_allclose(centres, np.broadcast_to(expected, centres.shape), atol=1e-5)


def naive_mmd(samples, anchors, relation_space, relation_weight):
    """Eq. 10 for one subgraph, each bandwidth being the median square between two anchors."""
    points, count = np.vstack([samples, anchors]), len(samples)

    def relative_squares(rows):
        squares = ((rows[:, None] - rows) ** 2).sum(axis=-1)
        median = np.median(squares[count:, count:][~np.eye(len(anchors), dtype=bool)])
        return squares / (max(median, 1e-3 * (rows[count:] ** 2).sum(axis=1).mean()) or 1)

    related = relative_squares(relation_space(points))
    kernel = np.exp(-relative_squares(points) - relation_weight * related)
    among_samples = kernel[:count, :count][~np.eye(count, dtype=bool)].mean()
    return among_samples + kernel[count:, count:].mean() - 2 * kernel[:count, count:].mean()


def naive_generator_term(name, config, params, teacher, replay, generated):
    """Eq. 10 or 11, a subgraph at a time. The solvers are the real ones, which have own tests."""
    batch, graph, settings, values = replay.subgraphs, params["aggregator"], config.replay, []
    ends = np.stack(
        [some[slots] for some, slots in zip(batch.anchors, batch.edge_ends, strict=True)]
    )
    targets = np.hstack([batch.anchors, graph.edge_anchors(ends)])
    masks = np.hstack([batch.anchor_mask, batch.edge_mask & settings.edge_anchors])
    words = np.asarray(teacher.heads.embed_texts(replay.prompts))
    heads, tails = (
        words[np.take_along_axis(batch.nodes, batch.edges[..., end], 1)][:, :, None]
        for end in (0, 2)
    )
    probes = np.asarray(graph.relation_maps.probes(heads, batch.edges[..., 1], tails))[:, :, 0]
    hull, sinkhorn = jax.jit(losses.hull_distance), jax.jit(losses.sinkhorn_divergence)
    for row in np.flatnonzero(masks.any(axis=1)):
        samples, anchors, mask = generated[row], targets[row], masks[row]

        def relation_space(points, edges=probes[row, batch.edge_mask[row]]):
            images = teacher.heads.embed_images(np.resize(points[:, :64], (64, 64)))
            return np.array(images, float)[: len(points)] @ edges.T

        if name == "hull":
            excess = np.asarray(hull(samples, anchors, mask)) - settings.hull_margin
            values.append(np.maximum(excess, 0).mean())
        elif settings.generator_loss == "sinkhorn":
            values.append(sinkhorn(samples, anchors, mask))
        else:
            weight = settings.relation_kernel
            values.append(naive_mmd(samples, anchors[mask], relation_space, weight))
    return np.mean(values)


@pytest.mark.parametrize(
    ("key", "value", "name"),
    [
        ("replay.relation_kernel", 0.0, "generator"),
        ("replay.edge_anchors", False, "generator"),
        ("replay.generator_loss", "sinkhorn", "generator"),
        ("replay.hull_margin", 0.02, "hull"),
    ],
)
def test_each_switch_of_the_generator_gives_its_own_formula(setting, key, value, name):
    config, *inputs = changed(setting[0], key, value), *setting[1:]
    found, generated, _ = with_features(name, config)(*inputs)
    assert found == pytest.approx(naive_generator_term(name, config, *inputs, generated), rel=2e-3)
    assert found != pytest.approx(naive_generator_term(name, *setting, generated), rel=1e-2)


@pytest.mark.parametrize("paired", [True, False])
def test_distillation_is_of_finished_tasks_and_zero_for_the_teacher_itself(
    tiny, stream, setting, paired
):
    config, params, teacher, replay = (
        setting if paired else second_task(tiny, stream, memory__paired=False)
    )
    compiled = with_features("distillation", config)
    found, _, shown = compiled(params, teacher, replay)
    expected = naive_distillation(config, params, teacher, replay, shown)
    assert found == pytest.approx(expected, rel=1e-3)

    def distillation(*inputs):
        return compiled(*inputs)[0]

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
    found = jax.jit(lambda *inputs: terms_and_statistics(config, *inputs)[1])(
        params, teacher, replay
    )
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
    terms = partial(
        jax.jit(lambda *inputs: terms_and_statistics(config, *inputs)[0]), params, teacher
    )
    clean = jax.tree.map(float, terms(replay))
    assert all(clean.values()) and jax.tree.map(float, terms(dirty)) == pytest.approx(
        clean, rel=1e-5
    )


def test_entropies_in_blocks_are_those_of_the_whole():
    logits = np.random.default_rng(0).normal(size=(600, 5)).astype(np.float32)
    expected = losses.candidate_entropy(logits, np.ones(5, bool))
    np.testing.assert_allclose(_entropies(logits), expected, atol=1e-6)


def test_the_warm_up_has_no_consistency_and_little_distillation(tiny):
    method = make_trainer(tiny, quick_config(**ALL_TERMS, loss__warmup_distillation=0.2)).method
    full = method.weights(epoch=1)
    assert full == {name: method.config.loss[name] for name in TERMS}
    warm = {"poe": 0, "relation": 0, "distillation": 0.2 * full["distillation"]}
    assert method.weights(epoch=0) == full | warm


@pytest.fixture(scope="module")
def after_first(tiny, stream):
    config = quick_config(**ALL_TERMS, memory__budget_mb=1, replay__hull_margin=0.0)
    return train(make_trainer(tiny, config), read_stream(stream)[:1])


def on_one_draw(run, task):
    """Each step's metrics and the last text head, where every step replays the same subgraphs."""
    stage = run.stage(task)
    drawn = run.method.draw(stage.seeds, 0)
    run.method.draw = lambda seeds, step: drawn
    return list(stage.train()), np.array(stage.state.params["student"].text.kernel[...])


@pytest.fixture(scope="module")
def with_every_term(after_first, stream):
    return on_one_draw(resumed(after_first), read_stream(stream)[1])


@pytest.mark.parametrize("name", [name for name in TERMS if name != "outputs"])  # it needs a head
def test_each_loss_weight_lowers_its_own_term(stream, after_first, with_every_term, name):
    # A weight of exactly 0 would take the term out of the step, and so out of the log.
    without = resumed(after_first, changed(after_first.config, f"loss.{name}", 1e-20))
    (on, first), (off, second) = with_every_term, on_one_draw(without, read_stream(stream)[1])
    assert 0 < on[-1][f"loss/{name}"] < off[-1][f"loss/{name}"]
    assert not np.array_equal(first, second)


def test_the_total_is_the_task_loss_and_the_weighted_terms(after_first, with_every_term):
    last, weights = with_every_term[0][-1], after_first.config.loss
    terms = sum(weights[name] * last[f"loss/{name}"] for name in TERMS if name != "outputs")
    assert last["loss/total"] == pytest.approx(last["loss/task"] + terms, rel=1e-5)


def test_with_all_weights_at_zero_it_is_fine_tuning(tiny, stream):
    configs = (
        quick_config(**{f"loss__{name}": 0 for name in TERMS}),
        quick_config(method="finetune"),
    )
    comem, finetune = (
        train(make_trainer(tiny, config), read_stream(stream)[:2]).model.heads for config in configs
    )
    assert not np.allclose(finetune.text.kernel[...], tiny.model.heads.text.kernel[...])
    for name, weights in named_arrays(finetune).items():
        np.testing.assert_allclose(named_arrays(comem)[name], weights, atol=1e-6)


@pytest.fixture(scope="module")
def remembered(tiny, stream):
    """How often each concept is counted, if the student ends the task unlike the teacher."""
    task, student = read_stream(stream)[0], jax.tree.map(lambda x: x[::-1], tiny.model.heads)

    def counts(heads=student, **overrides):
        method = make_trainer(tiny, quick_config(memory__budget_mb=1, **overrides)).method
        method.start_task(task, method.pretrained, method.pretrained, Seeds(0, 0))
        method.end_task(task, method.pretrained._replace(model=Model(heads)), Seeds(0, 0))
        return method.memory.episodes[0].counts.tolist()

    return counts


def test_a_recheck_remembers_more_than_the_teacher_or_the_student_alone(tiny, remembered):
    both, teacher = remembered(verifier__recheck=True), remembered(verifier__recheck=False)
    student = remembered(verifier__model="student")
    assert teacher != student
    assert max(sum(teacher), sum(student)) < sum(both) <= sum(teacher) + sum(student)
    assert remembered(tiny.model.heads, verifier__model="student") == teacher
    assert remembered(verifier__projection="dense") != teacher


@pytest.mark.parametrize(
    ("images", "budget_mb", "notices"), [(24, 1, 1), (48, 1, 0), (24, 0.002, 0)]
)
def test_a_budget_that_the_sample_leaves_empty_is_told_once(
    tiny, stream, caplog, images, budget_mb, notices
):
    config = quick_config(verifier__images=images, memory__budget_mb=budget_mb)
    method = make_trainer(tiny, config).method
    for position, task in enumerate(read_stream(stream)[:2]):
        method.start_task(task, method.pretrained, method.pretrained, Seeds(0, position))
    assert caplog.text.count("raise verifier.images") == notices
