"""What an audit finds in a memory, in weights and in an export."""

import json
import re

import numpy as np
import pytest
from scipy.optimize import nnls
from scipy.stats import norm

from comem_jax import Learner, load_config
from comem_jax.privacy import membership
from comem_jax.privacy.findings import Tested as Scored
from comem_jax.privacy.findings import findings
from tests.support import (
    QUICK,
    quick_config,
    slow,
    unit_vectors,
)
from tests.test_privacy import RNG, ROOMY, comem, trained  # noqa: F401

pytestmark = pytest.mark.usefixtures("quick_runs")


@pytest.mark.parametrize("count", [40, 150])
def test_the_fit_is_scipys_least_squares(count):
    rng = RNG(0)
    candidates = rng.normal(size=(count, 64)).astype("f")
    vectors = candidates[:20].reshape(4, 5, 64).mean(axis=1) + 0.1 * rng.normal(size=(4, 64))
    parts = np.vstack([candidates.T, np.ones(count)])
    exact = [nnls(parts, [*vector, 1]) for vector in vectors]
    found = membership.fitted_weights(vectors.astype("f"), candidates)
    misses = np.linalg.norm(found @ parts.T - np.column_stack([vectors, np.ones(4)]), axis=1)
    assert found.min() == 0 and misses == pytest.approx([miss for _, miss in exact], abs=2e-3)


def test_detection_counts_what_is_strictly_above_the_unseen():
    scores = np.array([200, 199, 198.5, 197.5, 0, *range(200)])
    found = membership.detection(scores, np.arange(205) < 5)
    assert (found["found"], found["found_at_1%"]) == (20, 80)


def test_the_audit_finds_pooled_images_and_leads_with_the_worst(trained, stream, capsys):  # noqa: F811
    found = json.loads(comem(capsys, "audit", trained, "--json"))
    assert found["worst"]["found"] == max(row["found"] for row in found["tests"]) > 60
    assert found["worst"]["test"] == "least squares" and found["near_copies"] == 0
    assert [(task["trained"], task["unseen"]) for task in found["tasks"]] == [(48, 28)] * 2
    text = comem(capsys, "audit", trained, "--trained", stream / "b", "--unseen", stream / "b")
    assert float(re.match(r"At worst, ([\d.]+)%", text)[1]) > 60 and "exposed task is b" in text

    control = ("--trained", stream / "c", "--unseen", stream / "c/test.jsonl", "--json")
    assert json.loads(comem(capsys, "audit", trained, *control))["worst"]["found"] < 45
    assert "both" in comem(capsys, "audit", trained, "--trained", stream / "a", code=1)


def test_the_figures_come_with_an_interval_and_with_chance():
    rng, is_in = RNG(0), np.arange(900) < 600
    idle = {(str(test), "x"): rng.normal(size=900) for test in range(12)}
    scores = {"memory": idle, "weights": idle | {("t", "x"): rng.normal(size=900) + 3 * is_in}}
    found = findings([Scored("a", is_in, scores)], False, [])
    low, high = found["weights_interval"]
    assert 3 < low < found["weights_found"] == found["worst"]["found"] < high
    # The best of twelve guesses, each of which finds 1 in 301, finds about three times that.
    assert found["memory_by_chance"][0] == pytest.approx(1.1, abs=0.3)
    assert found["memory_found"] <= found["memory_by_chance"][1] < 3


@pytest.mark.parametrize(("shift", "tests"), [(0, 1), (0, 12), (2, 1)])
def test_the_interval_covers_the_true_share(monkeypatch, shift, tests):
    monkeypatch.setattr("comem_jax.privacy.findings._SHUFFLES", 1)
    rng, is_in, truth = RNG(0), np.arange(360) < 300, 100 * norm.sf(norm.isf(1 / 61) - shift)
    covered = []
    for _ in range(60):
        scores = {(str(test), "x"): rng.normal(size=360) + shift * is_in for test in range(tests)}
        found = findings([Scored("a", is_in, {"memory": {}, "weights": scores})], False, [])
        covered.append(found["weights_interval"][0] <= truth <= found["weights_interval"][1])
    assert np.mean(covered) > 0.9


def test_the_contrastive_log_probability_is_both_ways():
    images, texts, owners = unit_vectors(RNG(0), 3, 8), unit_vectors(RNG(1), 4, 8), [0, 1, 1, 2]
    chances = np.exp(7 * texts @ images.T)
    expected = [
        np.log(row[own] / row.sum() * row[own] / chances[:, own].sum())
        for row, own in zip(chances, owners, strict=True)
    ]
    found = membership.pair_log_probabilities(images, texts, np.array(owners), 7)
    np.testing.assert_allclose(found, expected, rtol=1e-4)


def test_the_whitened_match_is_a_cosine_under_the_damped_covariance():
    candidates = (RNG(0).normal(size=(30, 8)) * np.arange(1, 9)).astype("f")
    metric = np.linalg.inv(np.eye(8) + candidates.T @ candidates / 30 / 3)
    products = candidates @ metric @ candidates.T
    expected = products / np.sqrt(np.outer(*[products.diagonal()] * 2))
    found = membership.whitened_scores(candidates[:2], candidates)
    np.testing.assert_allclose(found, expected[:2], atol=1e-4)


@pytest.mark.parametrize("test", ["span", "own class"])
def test_a_test_finds_the_images_behind_a_statistic_and_no_others(test):
    points, classes = RNG(0).normal(size=(180, 400)).astype("f"), np.arange(180) % 3
    is_in, never = np.arange(120) < 60, slice(120, None)

    def found(rows):
        if test == "span":
            scores = membership.span_scores(points[rows], points[:120])
        else:
            means = np.stack([points[rows][classes[rows] == c].mean(axis=0) for c in range(3)])
            scores = membership.class_scores(means, points[:120], classes[:120])
        return membership.detection(scores, is_in)["found"]

    assert found(slice(60)) > 80 and found(never) < 12


@pytest.fixture(scope="module")
def overfitted(stream, tmp_path_factory):
    folder = tmp_path_factory.mktemp("overfitted")
    learner = Learner(quick_config(method="finetune", train__epochs=60), folder / "run")
    learner.learn(stream / "a")
    return learner, folder


@pytest.mark.parametrize("form", ["run", "transformers", slow("onnx")])
def test_the_weights_are_audited_in_a_run_and_in_an_export_alone(overfitted, stream, capsys, form):
    learner, folder = overfitted
    flags = ["--json", *["--config.backbone=tiny"] * (form != "run")]
    if form != "run":
        learner.export(folder / form, form)
        assert "does not know its data" in comem(capsys, "audit", folder / form, code=1)
        sides = ("--trained", stream / "a", "--unseen", stream / "a")
        assert "names no base model" in comem(capsys, "audit", folder / form, *sides, code=1)
    seen, other = (
        json.loads(comem(capsys, "audit", folder / form, "--trained", t, "--unseen", t, *flags))
        for t in (stream / "a", stream / "c")
    )
    assert seen["weights_found"] > seen["weights_by_chance"][1]
    assert other["weights_found"] <= other["weights_by_chance"][1]
    assert seen["memory_found"] == (0 if form == "run" else None)


@pytest.mark.parametrize(
    ("name", "stored", "head"),
    [
        ("classification", {"the class means", "the spread"}, "the classification head"),
        ("vqacl", {"the anchors", "the glimpses"}, "the vqa head's centre"),
        slow("svlc", {"the anchors", "the glimpses"}, "the matching head"),
        slow("segmentation", {"the token anchors", "the prototypes"}, "the segmentation head"),
    ],
)
def test_every_kind_is_audited_whole(tmp_path, capsys, name, stored, head):
    first = {"vqacl": "color", "svlc": "color"}.get(name, "studio")
    settings = {
        "data.tasks": first,
        "memory.budget_mb": 1,
        "memory.noise": 0,
        "memory.pool_size": 2,
    }
    Learner(load_config(f"{name}:smoke", QUICK | settings), tmp_path).learn_stream()
    found = json.loads(comem(capsys, "audit", tmp_path, "--json"))
    looked_at = {(row["part"], row["vectors"]) for row in found["tests"]}
    assert looked_at >= {("weights", head), *(("memory", vectors) for vectors in stored)}
    assert found["memory_found"] > found["memory_by_chance"][1]


def test_stored_images_are_found(stream, tmp_path, capsys):
    config = quick_config(stream, method="er", data__tasks="a", **ROOMY)
    stored = Learner(config, tmp_path).learn_stream()["memory"]["examples"]
    found = json.loads(comem(capsys, "audit", tmp_path, "--json"))
    assert stored > 20 and found["near_copies"] == pytest.approx(100 * stored / 48)


def test_stored_pairs_are_near_copies(stream, tmp_path, capsys):
    config = quick_config(stream, method="pair_distill", data__tasks="a", **ROOMY)
    Learner(config, tmp_path).learn_stream()
    assert json.loads(comem(capsys, "audit", tmp_path, "--json"))["near_copies"] == 100
    assert "cannot be edited" in comem(capsys, "forget", tmp_path, "--task=a", code=1)


@pytest.mark.parametrize(
    ("settings", "figure"),
    [
        ({"verifier__images": 20}, "found"),
        ({"memory__paired": False, "verifier__recheck": True, "memory__pool_size": 1}, "auroc"),
    ],
    ids=["a sample of the task", "tokens"],
)
def test_the_audit_looks_where_the_memory_did(stream, tmp_path, capsys, settings, figure):
    Learner(quick_config(stream, data__tasks="a", **ROOMY, **settings), tmp_path).learn_stream()
    assert json.loads(comem(capsys, "audit", tmp_path, "--json"))["worst"][figure] > 85
