"""Each rival's terms against naive oracles."""

from dataclasses import replace

import jax
import numpy as np
import pytest
from scipy.special import log_softmax, rel_entr, softmax

from comem_jax import UserError
from comem_jax.common.randomness import Seeds
from comem_jax.common.trees import named_arrays
from comem_jax.methods.base import StageEnd
from comem_jax.methods.rivals.answers import sgp, vqacl
from comem_jax.methods.rivals.classes import clap4clip, lada, mg_clip
from comem_jax.methods.rivals.classes.engine import read_descriptions
from comem_jax.methods.rivals.retrieval import incclip
from comem_jax.methods.rivals.shared import replay_models
from comem_jax.methods.rivals.shared.vectors import Labelled
from comem_jax.model import Model
from comem_jax.model.classifiers.base import Views
from comem_jax.model.classifiers.class_vectors import ClassVectors
from comem_jax.model.mlp import Mlp
from tests.methods.rival_runs import (
    REAL,
    SCALE,
    config_of,
    shaken,
)
from tests.support import (
    quick_config,
    unit_vectors,
)
from tests.training.trainers import make_trainer


def embed(model, pairs, count=REAL):
    heads = model.heads
    sides = heads.embed_images(pairs.images[:count]), heads.embed_texts(pairs.texts[:count])
    return [np.asarray(side, float) for side in sides]


def cosines(model, pairs, count=REAL):
    images, texts = embed(model, pairs, count)
    return images @ texts.T


def outputs(model, kind, pairs, count=REAL):
    embeddings = embed(model, pairs, count)
    glimpses = [rows[:count] for rows in (getattr(pairs, "extras", None) or {}).values()]
    return np.asarray(model.task_heads[kind](*embeddings, *glimpses), float)


def kl(old, new):
    """For each row."""
    return np.array(
        [softmax(p) @ (log_softmax(p) - log_softmax(q)) for p, q in zip(old, new, strict=True)]
    )


def both_ways(old, new):
    return (kl(old, new).mean() + kl(old.T, new.T).mean()) / 2


def picks_own(logits, own_ids, ids):
    """Cross-entropy of row i for column i, among the columns that have another id."""
    losses = []
    for i, row in enumerate(logits):
        losses.append(-log_softmax([row[i], *row[ids != own_ids[i]]])[0])
    return np.mean(losses)


def nce(logits, ids):
    return (picks_own(logits, ids, ids) + picks_own(logits.T, ids, ids)) / 2


def assert_terms(method, step, **expected):
    found = jax.tree.map(float, jax.jit(lambda: method.terms(step)[0])())
    assert all(value > 1e-7 for value in expected.values())
    assert found == pytest.approx(expected, rel=2e-3)


def assert_weights(found, wanted):
    for name, weights in named_arrays(found).items():
        np.testing.assert_allclose(weights, wanted(name), atol=1e-6, err_msg=name)


def test_lwf(second_step):
    method, step = second_step("lwf")
    old, new = cosines(step.teacher, step.teacher_pairs), cosines(step.student, step.pairs)
    assert_terms(method, step, distillation=4 * both_ways(SCALE * old / 2, SCALE * new / 2))


def test_lwf_leaves_new_answers_out(second_step):
    method, step = second_step("lwf", "vqa")
    known = int(step.teacher.task_heads["vqa"].in_use.sum())
    old, new = (
        outputs(step.teacher, "vqa", step.teacher_pairs),
        outputs(step.student, "vqa", step.pairs),
    )
    assert known < step.student.task_heads["vqa"].in_use.sum()
    assert_terms(method, step, distillation=4 * kl(old[:, :known] / 2, new[:, :known] / 2).mean())


def test_ewc(second_step):
    method, step = second_step("ewc")
    now, then = named_arrays(step.params), named_arrays(step.teacher.params)
    costs = [(f * (now[name] - then[name]) ** 2).sum() for name, f in method.importance.items()]
    assert_terms(method, step, penalty=sum(costs) / 2)

    earlier, gradients = dict(method.importance), [shaken(step.params, seed) for seed in (1, 2)]
    method.consolidate(StageEnd(None, None, step.carried, lambda: iter(gradients)))
    first, second = map(named_arrays, gradients)
    assert_weights(method.importance, lambda n: earlier[n] + (first[n] ** 2 + second[n] ** 2) / 2)


def test_ewc_measures_the_task_loss_at_the_end_of_the_task(tiny, streams):
    [task, _] = streams["retrieval"]
    run = make_trainer(tiny, config_of("ewc", train__batch_size=48))
    stage = run.stage(task)
    list(stage.train())
    run.finish(stage)
    pairs = stage.sets[0].batch(next(stage._feeder.epoch(stage.seeds.rng("importance")))[1], 48)

    def loss(bias):
        heads = jax.tree.map(lambda x: x, run.model.heads)
        heads.text.bias.set_value(bias)
        return nce(SCALE * cosines(Model(heads), pairs, 48), pairs.text_ids)

    importance, bias = (
        run.method.importance["student.text.bias"],
        run.model.heads.text.bias[...],
    )
    nudge = np.float32(0.02) * (np.arange(len(bias)) == importance.argmax())
    slope = (loss(bias + nudge) - loss(bias - nudge)) / 0.04
    assert importance.max() == pytest.approx(slope**2, rel=0.02)


@pytest.mark.parametrize("name", ["wise_ft", "cclip"])
def test_a_share_of_the_change_is_kept(tiny, name):
    method = make_trainer(tiny, config_of(name, **{f"rivals__{name}__share": 0.3})).method
    start, end = {"student": tiny.model.heads}, {"student": shaken(tiny.model.heads, 0)}
    old, new = named_arrays(start), named_arrays(end)
    kept = method.consolidate(StageEnd(start, end, None, None))
    assert_weights(kept, lambda name: 0.7 * old[name] + 0.3 * new[name])


def test_modx(second_step):
    method, step = second_step("modx")
    old, new = cosines(step.teacher, step.teacher_pairs), cosines(step.student, step.pairs)
    total, kept = 0, 0
    for teacher, student in ((old, new), (old.T, new.T)):
        right = teacher.argmax(axis=1) == np.arange(REAL)
        total += kl(np.where(right[:, None], teacher, student), student).sum() / 2
        kept += right.sum()
    assert 0 < kept < 2 * REAL
    assert_terms(method, step, alignment=total)


def test_cclip(second_step):
    method, step = second_step("cclip")
    old, new = (
        np.vstack(embed(step.teacher, step.teacher_pairs)),
        np.vstack(embed(step.student, step.pairs)),
    )
    new = new + np.asarray(step.params["projector"](new))
    new /= np.linalg.norm(new, axis=1, keepdims=True)
    ids = np.concatenate([-1 - np.arange(REAL), step.pairs.text_ids[:REAL]])
    assert_terms(method, step, consolidation=2 * nce(SCALE * new @ old.T, ids))


def test_ctp(second_step):
    method, step = second_step("ctp")
    first = step._replace(pairs=jax.tree.map(lambda x: x[::-1], step.teacher_pairs))
    step = step._replace(carried=method.advance(first))
    student, teacher = named_arrays(step.student.heads), named_arrays(step.teacher.heads)
    assert_weights(step.carried["heads"], lambda name: 0.95 * teacher[name] + 0.05 * student[name])

    slow, queued = (
        embed(Model(step.carried["heads"]), step.pairs),
        embed(step.teacher, step.teacher_pairs),
    )
    keys, own = (
        [np.vstack(side) for side in zip(slow, queued, strict=True)],
        step.pairs.text_ids[:REAL],
    )
    new, ids = embed(step.student, step.pairs), np.tile(own, 2)
    momentum = np.mean([picks_own(SCALE * new[i] @ keys[1 - i].T, own, ids) for i in (0, 1)])

    def others(rows):
        return SCALE * (rows @ rows.T)[~np.eye(REAL, dtype=bool)].reshape(REAL, -1)

    within = np.mean([kl(others(queued[i]), others(new[i])).mean() for i in (0, 1)])
    across = both_ways(SCALE * queued[0] @ queued[1].T, SCALE * new[0] @ new[1].T)
    assert_terms(method, step, momentum=momentum, topology=within + across)


def test_zscl(second_step, tiny):
    method, step = second_step("zscl")
    pairs = step.drawn[0]
    images, texts = embed(Model(tiny.model.heads), pairs, 16)
    old, new = (SCALE * rows @ texts.T / 2 for rows in (images, embed(step.student, pairs, 16)[0]))
    now, start = named_arrays(step.params), named_arrays(step.teacher.params)
    penalty = sum(((now[name] - start[name]) ** 2).sum() for name in now)
    assert_terms(method, step, distillation=8 * both_ways(old, new), penalty=penalty)

    for ends_epoch in (False, True, False, True):
        step = step._replace(carried=method.advance(step._replace(ends_epoch=ends_epoch)))
    mean = method.consolidate(StageEnd(None, None, step.carried, None))
    assert_weights(mean, lambda name: (start[name] + 2 * now[name]) / 3)


def test_zaf(second_step):
    method, step = second_step("zaf")
    pairs = step.drawn[0]
    slow, fast = (
        softmax(outputs(m, "matching", pairs, 16), 1) for m in (step.teacher, step.student)
    )
    assert_terms(method, step, stability=np.abs(fast - slow)[:, 1].mean())

    old, new = named_arrays(step.carried), named_arrays(step.params)
    assert_weights(method.advance(step), old.get)
    moved = method.advance(step._replace(ends_epoch=True))
    assert_weights(moved, lambda name: 0.85 * old[name] + 0.15 * new[name])


def test_zafs_slow_copy_runs_its_own_trunks(second_step):
    method, step = second_step("zaf")
    pairs = step.drawn[0]

    def encode(model, pairs):
        images, texts = shaken((pairs.images, pairs.texts), model.trunks, 1)
        return pairs._replace(images=images, texts=texts)

    params, carried = step.params | {"trunks": 1}, step.carried | {"trunks": 2}
    step = step._replace(params=params, carried=carried, encode=encode)

    def chance(params):
        model = Model.of(params)
        return softmax(outputs(model, "matching", encode(model, pairs), 16), 1)[:, 1]

    assert_terms(method, step, stability=np.abs(chance(step.params) - chance(step.carried)).mean())


def replay_loss(model, pairs):
    count = pairs.mask.sum()
    return nce(SCALE * cosines(model, pairs, count), pairs.text_ids[:count])


def test_er(second_step):
    method, step = second_step("er")
    assert_terms(method, step, replay=replay_loss(step.student, step.drawn["retrieval"]))


def test_er_keeps_the_labels(second_step, streams):
    method, step = second_step("er", "matching")
    truth = {e.image.read_bytes(): e for e in streams["matching"][0].train}
    assert method.items
    for stored in (item.example for item in method.items):
        real = truth[stored.image.read_bytes()]
        assert [(s, t.true) for s, t in stored.pairs] == [(s, t.true) for s, t in real.pairs]
    pairs = step.drawn["matching"]
    log_p = log_softmax(outputs(step.student, "matching", pairs, 16), axis=1)
    assert_terms(
        method, step, replay=-log_p[np.arange(16), pairs.targets[0][:, 0]][pairs.mask].mean()
    )


def test_derpp(second_step):
    method, step = second_step("derpp")
    first, second = step.drawn[0]["retrieval"], step.drawn[1]
    assert not np.array_equal(first.images, second.images)
    old, new = (cosines(m, second, second.mask.sum()) for m in (step.teacher, step.student))
    logits = np.mean((SCALE * (new - old)) ** 2)
    assert_terms(method, step, replay=replay_loss(step.student, first), logits=logits)


def test_quad(second_step, streams):
    method, step = second_step("quad")
    asked = [text for example in streams["vqa"][0].train for text in example.texts]
    assert {row.tobytes() for row in step.drawn} <= {
        r.tobytes() for r in method.pretrained.encoder.texts(asked)
    }
    old = outputs(step.teacher, "vqa", step.teacher_pairs._replace(texts=step.drawn))
    new = outputs(step.student, "vqa", step.pairs._replace(texts=step.drawn))
    assert_terms(method, step, questions=kl(old, new).mean())


@pytest.mark.parametrize("name", ["pair_distill", "gaussian"])
def test_distillation_on_feature_pairs(second_step, name):
    method, step = second_step(name, "matching")
    pairs, models = step.drawn, (step.teacher, step.student)
    old, new = (embed(model, pairs, pairs.mask.sum()) for model in models)
    features = sum(((a - b) ** 2).sum(axis=1).mean() for a, b in zip(old, new, strict=True))
    logits = both_ways(SCALE * old[0] @ old[1].T, SCALE * new[0] @ new[1].T)
    heads = kl(*(outputs(model, "matching", pairs, pairs.mask.sum()) for model in models)).mean()
    assert_terms(method, step, distillation=logits + 0.5 * features, outputs=heads)


def test_the_gaussian_has_the_moments_of_its_task(second_step, streams):
    method, _ = second_step("gaussian")
    real = method.pretrained.encoder.images(
        [example.image for example in streams["retrieval"][0].train]
    )
    drawn = np.concatenate([method.draw(Seeds(0, 1), step)[0].images for step in range(300)])
    wanted = np.cov(real.T, bias=True)
    assert np.linalg.norm(np.cov(drawn.T) - wanted) < 0.06 * np.linalg.norm(wanted)
    assert np.abs(drawn.mean(0) - real.mean(0)).max() < 0.1 * real.std(0).max()


def unit(x):
    return x / np.linalg.norm(x, axis=-1, keepdims=True)


def cross_entropy(logits, labels):
    return -np.mean([log_softmax(row)[label] for row, label in zip(logits, labels, strict=True)])


def test_dkr(second_step):
    method, step = second_step("dkr")
    old, new = (
        SCALE * cosines(step.teacher, step.teacher_pairs),
        SCALE * cosines(step.student, step.pairs),
    )
    ids, losses, sources = step.pairs.text_ids[:REAL], [], set()
    for teacher, student in ((old, new), (old.T, new.T)):
        for own, before, now in zip(ids, teacher, student, strict=True):
            right = [row for row in (before, now) if ids[row.argmax()] == own]
            target = softmax(right[0]) if right else (ids == own) / (ids == own).sum()
            losses.append(rel_entr(target, softmax(now)).sum())
            sources.add(bool(right))
    assert sources == {False, True}
    assert_terms(method, step, rectified=np.mean(losses))


def test_incclip(second_step):
    method, step = second_step("incclip")
    stored, heads = step.drawn["retrieval"], step.teacher.heads
    count = stored.mask.sum()
    old_images, old_texts = embed(step.teacher, stored, 16)
    hard = incclip.hard_negatives(heads, old_images, stored.texts, 0.7)
    own, other = ((old_images * t).sum(axis=1) for t in (old_texts, np.roll(old_texts, 1, axis=0)))
    reached = (old_images * heads.embed_texts(hard)).sum(axis=1)
    np.testing.assert_allclose(reached, 0.7 * own + 0.3 * other, atol=1e-3)

    (images, texts), ids = embed(step.student, stored, count), stored.text_ids[:count]
    every = np.vstack([texts, step.student.heads.embed_texts(hard[:count])])
    to_text = picks_own(
        SCALE * images @ every.T, ids, np.r_[ids, np.roll(stored.text_ids, 1)[:count]]
    )
    replay = (to_text + picks_own(SCALE * texts @ images.T, ids, ids)) / 2
    old = SCALE * cosines(step.teacher, stored, count)
    assert_terms(method, step, replay=replay, distillation=both_ways(old, SCALE * images @ texts.T))


def test_gift(second_step):
    method, step = second_step("gift")
    pairs = step.drawn
    old, new = (SCALE * cosines(model, pairs, 16) for model in (step.teacher, step.student))

    def synthetic(params):
        terms = method.terms(step._replace(params=params))[0]
        return terms["distillation"] + 0.25 * terms["alignment"]

    slopes, now, start = map(
        named_arrays, (jax.jit(jax.grad(synthetic))(step.params), step.params, step.carried)
    )
    penalty = sum(
        (g**2 / np.mean(g**2) * (now[n] - start[n]) ** 2).sum() for n, g in slopes.items()
    )
    expected = {
        "distillation": 8 * both_ways(old / 2, new / 2),
        "alignment": 2 * nce(new, pairs.text_ids),
    }
    assert_terms(method, step, penalty=penalty, **expected)


def test_mg_clip_keeps_the_last_epoch_whose_wrong_pairs_held_still(second_step):
    method, step = second_step("mg_clip")
    assert method.epochs(9) == method.safe_epochs == 1
    ids = step.pairs.text_ids[:REAL]
    moved = cosines(step.student, step.pairs) - cosines(step.teacher, step.teacher_pairs)
    shift, carried, history = abs(moved[ids[:, None] != ids].mean()), step.carried, []
    for factor in (1.01, 1.01, 0.99, 1.01):
        drawn = step.drawn[0], factor * shift
        carried = method.advance(step._replace(drawn=drawn, carried=carried, ends_epoch=np.True_))
        history.append(int(carried["epochs"]))
    assert history == [1, 2, 2, 2]
    assert_weights(carried["kept"], named_arrays(step.params).get)


def class_logits(model, images):
    prompts = model.prompts
    texts = np.asarray(model.heads.embed_texts(prompts.vectors[prompts.in_use]), float)
    return prompts.scale * images @ texts.T


def test_mg_clip_tells_only_the_tasks_own_classes_apart(second_step):
    method, step = second_step("mg_clip", "classification")
    own, labels = np.flatnonzero(step.drawn[0]), step.pairs.targets[:REAL, 0]
    logits = class_logits(step.student, embed(step.student, step.pairs)[0])
    assert len(own) == 10 < logits.shape[1]
    expected = cross_entropy(logits[:, own], np.searchsorted(own, labels))
    assert float(method.task_loss(step)) == pytest.approx(expected, rel=2e-3)


def test_mg_clips_classifier_is_of_cosines_among_the_tasks_own_classes():
    rng = np.random.default_rng(0)
    rows, images, labels = rng.normal(size=(4, 8)), unit_vectors(rng, 5, 8), np.r_[1, 3, 3, 1, 1]
    found = mg_clip.cosine_loss(rows, (np.arange(4) % 2 == 1, 9), (images, labels, np.r_[:5] < 4))
    expected = cross_entropy(9 * images[:4] @ unit(rows[1::2]).T, labels[:4] // 2)
    assert found == pytest.approx(expected, rel=1e-4)


def test_class_vectors_leave_an_unlearned_class_to_the_prompts():
    served = replace(ClassVectors.of("ab", np.eye(2), 3), share=0.5)
    images, by_prompts = np.eye(2), np.array([[0.5, 0.1, 0.2], [0.1, 0.2, 0.9]])
    logs, unfamiliar = served.predict(Views(images, None, by_prompts), "abc", 2)
    blend = (softmax(2 * by_prompts[0]) + np.r_[softmax([3, 0]), 0]) / 2
    np.testing.assert_allclose(np.exp(logs), [blend, softmax(2 * by_prompts[1])], atol=1e-6)
    assert unfamiliar.tolist() == [False, True]


def test_proxy_fda(second_step, tiny):
    method, step = second_step("proxy_fda")
    old, new = embed(Model(tiny.model.heads), step.pairs)[0], embed(step.student, step.pairs)[0]
    query, key = (np.asarray(getattr(step.params["proxies"], n)[...]) for n in ("query", "key"))
    misses, astray = [], []
    for i, likeness in enumerate(old @ old.T):
        others = [j for j in np.argsort(-likeness) if j != i]
        edge = likeness[others[7]]
        for sign, side in ((1, others[:8]), (-1, others[8:])):
            logits = [64 * (new[side] @ k) @ (new[i] @ q) for q, k in zip(query, key, strict=True)]
            shares = softmax(logits, axis=1)
            proxies = unit(shares @ new[side])
            weights, points = (
                np.r_[likeness[side], shares @ likeness[side]],
                np.r_[new[side], proxies],
            )
            misses += [*np.logaddexp(0, sign * weights * (edge - points @ new[i]) / 0.1)]
            inside = softmax(proxies @ new[others].T / 0.1, axis=1)[:, np.isin(others, side)].sum(1)
            astray.append(-np.log(inside).mean() + 1 - np.sqrt(proxies.var(axis=0).sum() + 1e-6))
    assert_terms(method, step, alignment=np.mean(misses), proxies=2 * np.mean(astray))


def test_engine(second_step):
    method, step = second_step("engine", "classification")
    drawn, heads, labels = step.drawn, step.student.heads, step.pairs.targets[:REAL, 0]
    images, texts = embed(step.student, step.pairs)
    frozen = unit(np.asarray(heads.image.frozen(step.pairs.images[:REAL])))
    np.testing.assert_allclose(
        images, unit(frozen + frozen @ heads.image.injection[...]), atol=1e-5
    )
    means = drawn.means[drawn.means.any(axis=1)]
    logits = class_logits(step.student, unit(means + means @ heads.image.injection[...]))
    assert len(means) == 10
    assert_terms(
        method,
        step,
        text=nce(texts @ drawn.descriptions[labels].T, step.pairs.text_ids[:REAL]),
        image=nce(images @ unit(frozen + drawn.noise[:REAL]).T, np.arange(REAL)),
        replay=cross_entropy(logits, range(10)),
    )


def test_engines_classifier_is_the_discriminant_of_all_its_images(after_first, streams):
    run, task = after_first("engine", "classification"), streams["classification"][0]
    seen = Labelled.of(task, run.pretrained, run.model.classes)
    means = np.stack([seen.of_class(label).mean(axis=0) for label in range(10)]).astype(float)
    scatter = (seen.embeddings - means[seen.labels]).T @ (seen.embeddings - means[seen.labels])
    precision = 64 * np.linalg.inv(scatter + (np.trace(scatter) / 31 + 1e-3) * np.eye(64))
    gaps = seen.embeddings[:, None] - means
    expected = softmax(-np.einsum("nci,ij,ncj->nc", gaps, precision, gaps) / 2, axis=1)
    views = Views(seen.embeddings, None, None, (None, np.zeros((32, 10))))
    found = np.exp(run.model.classes.classifier.predict(views, seen.names, 1)[0])
    np.testing.assert_allclose(found, 0.8 * expected + 0.02, atol=0.02)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_engine_reads_descriptions_and_refuses_other_json(tmp_path, encoding):
    (path := tmp_path / "said.json").write_text('{"red_fox": "é", "owl": ["a", "b"]}', encoding)
    assert read_descriptions(path) == {"red fox": ["é"], "owl": ["a", "b"]}
    for text in ("", "[]", '{"owl": []}', '{"owl": [1]}', '{"owl": {"a": "b"}}'):
        path.write_text(text, encoding)
        with pytest.raises(UserError, match=r"said\.json"):
            read_descriptions(path)


def test_lada():
    rng = np.random.default_rng(0)
    texts, old, new, images = (unit_vectors(rng, *s, 8) for s in ((4,), (4, 3), (4, 3), (2, 5)))
    own, in_use = np.array([0, 1, 1, 0], bool), np.array([1, 1, 1, 0], bool)
    weights, labels = {"memories": new, "text": Mlp(8, 2, 8, rng)}, rng.integers(3, size=(2, 5))
    tuned = [unit(t + weights["text"](t)) if o else t for t, o in zip(texts, own, strict=True)]

    def on(xs, ys):
        rows = [(tuned[c], (new if own[c] else old)[c]) for c in range(3)]
        logits = [[9 * x @ t + 16 * np.exp(m @ x - 1).mean() for t, m in rows] for x in xs[:4]]
        return cross_entropy(logits, ys[:4])

    batch = [(xs, ys, np.arange(5) < 4) for xs, ys in zip(images, labels, strict=True)]
    found = lada.loss(weights, lada.Fixed(texts, old, own, in_use, 9, 0.5), batch)
    assert found == pytest.approx(on(images[0], labels[0]) + 0.5 * on(images[1], labels[1]), 1e-4)

    served = replace(ClassVectors.of("abc", texts[:3], 9), memories=old[:3], memory_weight=16)
    views = Views(images[0], None, np.zeros((5, 3)))
    logits = 9 * images[0] @ texts[:3].T + 16 * np.exp(old[:3] @ images[0].T - 1).mean(axis=1).T
    np.testing.assert_allclose(
        served.predict(views, "abc", 1)[0], log_softmax(logits, 1), atol=0.02
    )


@pytest.mark.parametrize("count", [1, 2, 5])
def test_ladas_mixture_keeps_the_weighted_mean_and_variance(count):
    rng = np.random.default_rng(0)
    points, weights = rng.normal(size=(4, 8)), np.array([12, 1, 3, 0]) / 16
    means, shares, variance = lada.mixture(points, weights, count, rng)
    np.testing.assert_allclose(shares @ means, weights @ points, atol=1e-6)
    squares = [np.square(rows).mean(axis=1) for rows in (means, points)]
    assert shares @ squares[0] + variance == pytest.approx(weights @ squares[1])


def test_clap4clips_exemplars_are_balanced(after_first):
    labels = after_first("clap4clip", "classification").method.kept.arrays["labels"]
    for count in range(1, len(labels)):
        kept, every = np.bincount(labels[:count], minlength=10), np.bincount(labels)
        assert (kept >= np.minimum(every, kept.max() - 1)).all()


def test_clap4clip():
    rng = np.random.default_rng(0)
    features, prompts, images, noise = (
        unit_vectors(rng, *s, 8) for s in ((4,), (4,), (5,), (2, 4))
    )
    adapter = jax.tree.map(
        lambda x: x + 0.3 * rng.normal(size=x.shape), clap4clip.Adapter(4, 8, rng)
    )
    w, labels = named_arrays(adapter), rng.integers(3, size=5)
    attention = softmax((features @ w["query"]) @ (images[:4] @ w["key"]).T * 8 / 32**0.5, axis=1)
    means = (features + attention @ images[:4] @ w["value"] @ w["output"] + w["shift"])[:3]
    deviations = 0.001 + 0.999 * np.logaddexp(0, w["deviation"][:3] - 3)
    losses = [
        cross_entropy(9 * images[:4] @ drawn.T, labels[:4])
        + 2 * cross_entropy(9 * drawn[1:] @ prompts[:3].T, [1, 2])
        for drawn in unit(means + deviations * noise[:, :3])
    ]
    prior = ((means**2).sum(1, keepdims=True) + deviations**2 - 1) / 2 - np.log(deviations)
    fixed = clap4clip.Fixed(features, prompts, np.arange(4) < 3, 9, 2, 0.1)
    batch = clap4clip.Batch(images, labels, np.arange(5) < 4, np.array([0, 1, 1, 0], bool), noise)
    expected = np.mean(losses) + 0.1 * prior[1:].mean()
    assert clap4clip.loss(adapter, fixed, batch) == pytest.approx(expected, rel=1e-4)


def test_vqacl_adds_the_nearest_prototype_and_keeps_running_means(second_step):
    method, step = second_step("vqacl")
    adapter = step.student.task_heads["vqa"].adapter
    stored, gains = adapter.centres[...], adapter.scale[...]
    assert stored.any(axis=2).sum(axis=1).tolist() == [8, 2] and gains.any()
    inputs = unit_vectors(np.random.default_rng(0), 2, 5, 64)
    for found, own, all_of, gain in zip(adapter(*inputs), inputs, stored, gains, strict=True):
        used = all_of[all_of.any(axis=1)]
        np.testing.assert_allclose(
            found, own + gain * used[(own @ unit(used).T).argmax(1)], atol=1e-6
        )
    np.testing.assert_allclose(
        vqacl.absorbed(np.eye(2), np.array([3, 1]), 0.3), [[2.4, 0.7], [0, 1]]
    )
    assert method.memory_summary()["bytes"] == stored.nbytes + sum(i.size for i in method.items)


def test_cl_moe(second_step):
    method, step = second_step("cl_moe")
    experts, inputs = (
        step.student.task_heads["vqa"].adapter,
        unit_vectors(np.random.default_rng(0), 3, 128),
    )
    w = named_arrays(experts)
    for x, found in zip(inputs, np.hstack(experts(*np.hsplit(inputs, 2))), strict=True):
        parts = zip(softmax(x @ w["router"] * 128**0.5), w["down"], w["up"], strict=True)
        np.testing.assert_allclose(found, x + sum(s * x @ a @ b for s, a, b in parts), atol=1e-5)

    slopes = named_arrays(
        jax.jit(jax.grad(lambda p: method.task_loss(step._replace(params=p))))(step.params)
    )
    moving = {name.split(".")[2] for name in slopes if "fusion" in name and slopes[name].any()}
    assert moving == {"adapter", "output"}

    images, texts = step.student.task_heads["vqa"].centred(*embed(step.student, step.pairs))
    used = softmax(np.hstack([images, texts]) @ w["router"] * 128**0.5, axis=1).sum(axis=0)
    np.testing.assert_allclose(method.advance(step), step.carried + used, atol=1e-3)

    method.favoured, start = np.isin(np.arange(8), [1, 2]), step.teacher.params
    kept = method.consolidate(StageEnd(start, step.params, np.array([9, 8, *[0] * 6]), None))
    old, new = (named_arrays(p)["fusion.vqa.adapter.down"] for p in (start, step.params))
    shares = np.array([0.7, 0.5, 0.3, *[0.5] * 5])[:, None, None]
    found = named_arrays(kept)["fusion.vqa.adapter.down"]
    np.testing.assert_allclose(found, shares * new + (1 - shares) * old, atol=1e-6)


def test_sgp(second_step, streams):
    method, step = second_step("sgp")
    real = {line for example in streams["vqa"][0].train for line in sgp.lines_of(example)}
    written = set(method.writer.write(0, 50, np.random.default_rng(0)))
    assert len(written) > 5 and written <= real
    head, expected = step.student.task_heads["vqa"], {}
    for term, lines in step.drawn.items():
        questions = step.student.heads.embed_texts(lines.questions)
        scenes = 0.02 * lines.scenes
        images, glimpses = step.student.embed(step.pairs)[0], step.pairs.extras["glimpse"]
        logits = (
            head(images + scenes, questions, glimpses + scenes)
            if term == "replay"
            else head(head.centres[0] + scenes, questions)
        )
        expected[term] = cross_entropy(np.asarray(logits, float), lines.answers[:, 0])
    assert step.drawn["replay"].answers.max() < step.teacher.task_heads["vqa"].in_use.sum()
    assert_terms(method, step, replay=expected["replay"], scenes=expected["scenes"])


@pytest.mark.slow
def test_sgps_language_model_learns_lines_and_counts_against_the_budget(
    tmp_path, monkeypatch, tiny
):
    pytest.importorskip("torch")
    import transformers

    sizes = {"vocab_size": 384, "n_embd": 32, "n_layer": 1, "n_head": 2, "n_positions": 128}
    transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes)).save_pretrained(tmp_path)
    transformers.ByT5Tokenizer().save_pretrained(tmp_path)
    monkeypatch.setattr(replay_models, "_RATE", 1e-2)
    writer, other = (replay_models.FineTuned(str(tmp_path)) for _ in "12")
    writer.learn(["what? | b | b"] * 64, [["why? | a | a"] * 64], np.random.default_rng(0))
    other.restore(writer.snapshot())
    first, again = (each.write(0, 20, np.random.default_rng(0)) for each in (writer, other))
    assert first == again and first.count("why? | a | a") > 10
    assert writer.least_bytes() == sum(w.nbytes for w in writer.snapshot().arrays.values())
    with pytest.raises(UserError, match="for its language model"):
        make_trainer(tiny, quick_config(method="sgp", rivals__sgp__model=tmp_path)).method.check()
