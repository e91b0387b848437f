import logging
from itertools import product

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from scipy import special

from comem_jax import concepts, load_config
from comem_jax.backbones import Heads
from comem_jax.common.randomness import Seeds
from comem_jax.common.trees import filled_like, named_arrays
from comem_jax.concepts.calibration import calibrate, mean_auroc
from comem_jax.concepts.claims import read_claims
from comem_jax.concepts.gates import triplet_confidence
from comem_jax.concepts.projection import LowRankProjection, alignment
from tests.support import unit_vectors

COLOURS, THINGS, WIDTH = ["red", "blue", "green", "pink"], ["cup", "hat", "car", "box"], 16
HEADS = Heads(nnx.identity, nnx.identity)


def verifier(gate=(), **changes):
    config = load_config()
    settings = concepts.VerifierSettings(**config.verifier.to_dict() | changes)
    gates = concepts.GateSettings(**config.gate.to_dict() | dict(gate))
    return concepts.Verifier(settings, gates, WIDTH, 10.0, np.random.default_rng(0))


def parsed(captions):
    return [concepts.RuleParser().parse(texts) for texts in captions]


def planted(wrong=0, turned=False, count=200):
    """Images whose first two regions are their colour and thing. The last `wrong` captions lie."""
    rng = np.random.default_rng(0)
    looks = dict(zip([*COLOURS, *THINGS], np.eye(WIDTH), strict=False))
    seen = rng.integers(4, size=(count, 2))
    said = np.where(np.arange(count)[:, None] < count - wrong, seen, (seen + 1) % 4)
    captions = [[f"a {COLOURS[colour]} {THINGS[thing]}"] for colour, thing in said]
    claims = read_claims(parsed(captions), min_images=5, max_concepts=20)
    regions = 0.1 * rng.normal(size=(count, 4, WIDTH))
    regions[:, 2:, 8:] += 1
    regions[:, :2] += [[looks[COLOURS[colour]], looks[THINGS[thing]]] for colour, thing in seen]
    prompts = unit_vectors(rng, len(claims.prompts), WIDTH)
    prompts[:8] = [np.roll(looks[concept.name], 8 * turned) for concept in claims.concepts]
    pooled = regions.mean(axis=1).astype("f")
    return concepts.Sample(claims, pooled, pooled, regions, prompts, np.arange(count) < 50)


def test_alignment_is_equation_2_with_the_temperature_inside():
    rng = np.random.default_rng(0)
    projection = jax.tree.map(lambda x: rng.normal(size=x.shape), LowRankProjection(6, 2, rng))
    regions, prompts = unit_vectors(rng, 3, 5, 6), unit_vectors(rng, 4, 6)
    matrix = np.eye(6) + projection.a[...] @ projection.b[...].T
    scores, shares = alignment(regions, projection(prompts), 0.1)
    for image, concept in product(range(3), range(4)):
        logits = np.array([(matrix @ z) @ prompts[concept] / 0.1 for z in regions[image]])
        assert scores[image, concept] == pytest.approx(0.1 * special.logsumexp(logits), abs=1e-5)
        np.testing.assert_allclose(shares[image, :, concept], special.softmax(logits), atol=1e-4)


def test_triplet_confidence_is_equation_3():
    gates = verifier({"head_weight": 2.0, "relation_weight": 1.0, "tail_weight": 3.0}).gates
    found = triplet_confidence(np.array([0.9, 0.5, 0.7]), gates)
    assert found == pytest.approx((0.9**2 * 0.5 * 0.7**3) ** (1 / 6))


def test_calibration_finds_the_even_odds_boundary_of_unequal_classes():
    labels = np.arange(100_000) < 5000
    scale, bias = calibrate(np.random.default_rng(0).normal(0.1 + 0.02 * labels, 0.02), labels)
    assert scale == pytest.approx(50, rel=0.05) and -bias / scale == pytest.approx(0.11, abs=1e-3)


def test_auroc_counts_ordered_pairs_and_halves_ties():
    rng = np.random.default_rng(0)
    scores, labels = rng.integers(5, size=(30, 3)), rng.random((30, 3)) < (0.3, 0.6, 0)
    pairs = [s[y][:, None] - s[~y] for s, y in zip(scores.T[:2], labels.T[:2], strict=True)]
    assert mean_auroc(scores, labels) == pytest.approx(
        np.mean([np.mean(np.sign(p) / 2 + 0.5) for p in pairs])
    )
    assert mean_auroc(scores, labels & False) is None


def test_rare_concepts_go_with_their_triplets_and_the_other_end_stays():
    captions = [["a red cup", "a cup"], ["a blue cup"], ["a red hat"]]
    claims = read_claims(parsed(captions), min_images=2, max_concepts=9)
    assert [concept.name for concept in claims.concepts] == ["cup", "red"]
    assert claims.mentioned[:, :2].tolist() == [[True, True], [True, False], [False, True]]
    assert claims.triplets.tolist() == [[0, 1, 0, 0]]


def test_false_captions_are_queued_and_true_ones_grounded():
    sample = planted(wrong=20)
    verdict = verifier({"entropy_nats": 9.0}).verify(sample, HEADS)
    evidence = verdict.evidence(sample)
    assert set(evidence.mentions[:, 0]) == set(evidence.triplets[:, 0]) == set(range(180))
    assert verdict.statistics == {
        "gate/confidence_pass": 0.9,
        "gate/entropy_pass": 1,
        "verifier/auroc": 1,
    }
    looks = sample.prompt_features[evidence.mentions[:, 1]]
    assert ((evidence.grounded * looks).sum(axis=1) > 0.6).all()


def test_the_entropy_gate_turns_away_what_the_teacher_cannot_place():
    sample = planted()
    sample.image_features[-10:] = 1
    verdict = verifier().verify(sample, HEADS)
    assert verdict.evidence(sample).mentions[:, 0].max() < 190
    assert 0.75 < verdict.statistics["gate/entropy_pass"] < 0.95


def test_a_recheck_adds_to_the_accepted_and_takes_nothing_back():
    sample = planted(wrong=20)
    first = verifier({"entropy_quantile": 0.5}).verify(sample, HEADS)
    second = first._replace(mention_accepted=np.arange(400) >= 380, confidence=np.full(400, 0.7))
    merged = first.rechecked(second)
    assert merged.mention_accepted.sum() == first.mention_accepted.sum() + 20
    kept = first.mention_accepted
    assert (merged.confidence[kept] == first.confidence[kept]).all() and merged.confidence[
        -1
    ] == 0.7


@pytest.mark.parametrize("projection", ["low_rank", "dense"])
def test_fitting_learns_what_the_backbone_does_not_know_and_only_the_shared_one_freezes(projection):
    sample, judge = (
        planted(turned=True),
        verifier(projection=projection, temperature=0.3, fit_rate=0.02, fit_steps=60),
    )
    assert judge.verify(sample, HEADS).statistics["verifier/auroc"] < 0.7
    judge.fit(sample, HEADS, Seeds(0, 0))
    assert judge.verify(sample, HEADS).statistics["verifier/auroc"] > 0.9
    fitted = judge.projection
    judge.fit(planted(), HEADS, Seeds(0, 1))
    assert (judge.projection is fitted) == (projection == "low_rank")


def test_a_gate_that_passes_all_or_nothing_is_warned_of(caplog):
    with caplog.at_level(logging.WARNING):
        concepts.warn_of_idle_gates(
            {"gate/a": 0.0, "gate/b": 0.7, "gate/c": 1.0, "loss/d": 0}, "shop"
        )
    assert [record.args[0] for record in caplog.records] == ["gate/a", "gate/c"]


@pytest.mark.parametrize("width", [64, 512, 768])
def test_a_restored_projection_rounds_as_the_fitted_one_does(width):
    """A checkpoint gives NumPy arrays, whose products differ from XLA's in the last bit."""
    rng = np.random.default_rng(0)
    fitted = LowRankProjection(width, 16, rng)
    fitted.b[...] = jnp.asarray(rng.normal(size=(width, 16)), jnp.float32)
    restored = filled_like(fitted, named_arrays(fitted))
    prompts = rng.normal(size=(128, width)).astype(np.float32)
    np.testing.assert_array_equal(restored(prompts), fitted(prompts))


def test_a_look_at_some_images_with_the_fits_embeddings_is_equation_2():
    sample, judge = planted(), verifier(fit_steps=1)
    heads = Heads(lambda x: x + 0.3 * jnp.roll(x, 1, axis=-1), nnx.identity)
    embedded, rows = judge.fit(sample, heads, Seeds(0, 0)), np.arange(0, 200, 3)
    assert 0 < np.isin(rows, list(embedded)).sum() < len(rows)
    scores, grounded = judge.look(sample, heads, rows, embedded)

    queries = judge.projection(sample.prompt_features)
    expected, shares = alignment(heads.embed_images(sample.regions), queries, 0.01)
    np.testing.assert_allclose(scores[rows], expected[rows], atol=1e-5)
    images, columns = sample.claims.mentions.T
    shown = np.asarray(shares.mT @ sample.regions)[images, columns]
    np.testing.assert_allclose(grounded, shown * np.isin(images, rows)[:, None], atol=1e-4)


def test_skipping_the_images_without_claims_changes_no_verdict(monkeypatch):
    sample, judge = planted(wrong=20), verifier()
    tables = {name: getattr(sample.claims, name) for name in ("mentions", "triplets")}
    halved = {name: table[table[:, 0] % 2 == 0] for name, table in tables.items()}
    sample = sample._replace(claims=sample.claims._replace(**halved))
    found, look = judge.verify(sample, HEADS), judge.look
    monkeypatch.setattr(judge, "look", lambda *_: look(sample, HEADS, np.arange(200)))
    np.testing.assert_equal(tuple(found), tuple(judge.verify(sample, HEADS)))
