"""The main job, the Python API and the `comem` command, as a user meets them."""

import json
import shutil

import numpy as np
import pytest
from PIL import Image

from comem_jax import Learner, UserError, cli
from comem_jax.data.task_reader import read_task
from comem_jax.main import main
from comem_jax.model.calibration import MATCH_PRIOR
from comem_jax.model.hubs import QUERIES_PER_TASK
from comem_jax.tasks.retrieval import retrieval_scores
from tests.backbones.checkpoints import pytorch_outputs, write_clip
from tests.support import (
    WITHOUT_OTHER_FRAMEWORKS,
    assert_same_state,
    last_checkpoint,
    python,
    quick_config,
    quick_flags,
    slow,
)

pytestmark = pytest.mark.usefixtures("quick_runs")


MAIN_JOB = f"""{WITHOUT_OTHER_FRAMEWORKS}
import runpy
runpy.run_module("comem_jax.main", run_name="__main__")
"""


@pytest.mark.slow  # CI runs this job in a fresh install
def test_the_smoke_preset_learns_with_no_pytorch_or_tensorflow(tmp_path):
    process = python("-c", MAIN_JOB, "--config=configs/retrieval.py:smoke", "--workdir", tmp_path)
    assert process.returncode == 0, process.stderr
    results = json.loads((tmp_path / "results.json").read_text())
    assert results["tasks"] == ["studio", "sketch", "neon", "mosaic"]
    assert results["metrics"] == ["mR"] * 4 and np.shape(results["scores"]) == (4, 4)
    assert results["last"] > np.mean(results["zero_shot"]) + 5
    assert all(
        isinstance(results[name], float)
        for name in ("average", "transfer", "forgetting", "bwt", "fwt")
    )
    assert 19_000 < results["memory_bytes"] <= 20_000 and results["trainable_parameters"] == 20_864
    assert "PyTorch" not in process.stderr
    assert "zero-shot" in process.stdout and "Verdict on mosaic" in process.stderr
    assert json.loads((tmp_path / "config.json").read_text())["backbone"] == "tiny"
    first = json.loads((tmp_path / "metrics.jsonl").read_text().splitlines()[0])
    assert {
        "loss/task",
        "loss/distillation",
        "gradient/student",
        "pairs_per_second",
    } <= first.keys()
    assert b"score/4-mosaic" in next(tmp_path.glob("tensorboard/events.*")).read_bytes()


@pytest.fixture(scope="module")
def saved(stream, tmp_path_factory):
    """Tasks a and b, with c watched."""
    workdir = tmp_path_factory.mktemp("saved")
    assert (
        main(
            quick_flags(
                stream, workdir, data__tasks="a,b", evaluate__watch=stream / "c", train__epochs=8
            )
        )
        == 0
    )
    return workdir


@pytest.fixture(scope="module")
def learner(saved):
    return Learner.load(saved)


@pytest.fixture
def comem(capsys):
    def run(*arguments, code=0):
        assert cli.main([*map(str, arguments)]) == code
        captured = capsys.readouterr()
        return captured.err if code else captured.out

    return run


def rows_of(path):
    return [(Image.open(e.image), list(e.texts)) for e in read_task(path, whole=True).test]


def test_joint_has_one_row_and_cannot_go_on(stream):
    learner = Learner(quick_config(stream, method="joint"))
    results = learner.learn_stream()
    assert np.shape(results["scores"]) == (1, 3) and results["forgetting"] is None
    assert results["memory_bytes"] == 0 and learner.learn_stream() == results
    with pytest.raises(UserError, match="cannot add a task"):
        learner.learn(stream / "a")


def test_the_seed_changes_the_result(stream):
    learners = [Learner(quick_config(method="finetune", seed=seed)) for seed in (1, 1, 2)]
    for learner in learners:
        learner.learn(stream / "a")
    assert learners[0].fingerprint == learners[1].fingerprint != learners[2].fingerprint


def test_comem_forgets_less_than_finetune():
    """On seeds 1, 2 and 42, it forgets at most 0.4 times as much, and ends 1.7 points higher."""
    settings = {"train__epochs": 6, "train__learning_rate": 1e-2, "data__scenes__test": 48}
    roomy = {"memory__budget_mb": 1, "gate__confidence": 0.1}
    plain, ours = (
        Learner(quick_config(method=method, **settings, **roomy)).learn_stream()
        for method in ("finetune", "comem")
    )
    assert ours["forgetting"] < 0.6 * plain["forgetting"] and plain["forgetting"] > 3
    assert ours["last"] > plain["last"] + 1


@pytest.mark.slow
def test_the_papers_settings_train_a_clip_model(stream, tmp_path):
    flags = quick_flags(
        stream,
        tmp_path / "run",
        data__tasks="a,b",
        backbone=write_clip(tmp_path),
    )
    assert (
        main(["--config=configs/retrieval.py:paper", *flags[1:], "--config.gate.confidence", "0.4"])
        == 0
    )
    statistics = json.loads((tmp_path / "run/results.json").read_text())["statistics"][1]
    assert 0 < statistics["gate/confidence_pass"] < 1 and 0 < statistics["gate/replay_pass"] < 1
    assert statistics["gradient/trunks"] > 0
    assert all(
        statistics[f"loss/{name}"] > 0
        for name in ("distillation", "replay_contrast", "poe", "relation")
    )


def test_rows_in_memory_teach_what_their_files_do(stream, tmp_path):
    from_files, from_rows = Learner(quick_config()), Learner(quick_config())
    expected = from_files.learn(stream / "a")
    found = from_rows.learn(
        rows_of(stream / "a/train.jsonl"), name="a", test=rows_of(stream / "a/test.jsonl")
    )
    # The files have a val split to judge on, and the rows have none.
    splits = [each.pop("verdicts")[0]["sets"][0]["split"] for each in (expected, found)]
    assert splits == ["val", "test"]
    assert found == expected and from_rows.fingerprint == from_files.fingerprint

    from_rows.save(tmp_path)
    assert Learner.load(tmp_path).results == from_rows.results
    assert from_rows.learn(rows_of(stream / "b/train.jsonl"))["scores"][1][1] is None
    assert Learner.load(tmp_path).fingerprint == from_rows.fingerprint != from_files.fingerprint


def test_a_watched_set_is_scored_by_every_model_and_never_trained_on(stream, learner, saved):
    [watched] = learner.results["watched"]
    models = [Learner.load(saved, after=1), learner]
    assert watched["scores"] == [model.evaluate(stream / "c")["mR"] for model in models]
    plain = Learner(quick_config(stream, data__tasks="a,b", train__epochs=8))
    assert watched["zero_shot"] == plain.evaluate(stream / "c/test.jsonl")["mR"]
    plain.learn_stream()
    assert plain.fingerprint == learner.fingerprint


def test_a_set_to_watch_is_kept_even_when_there_is_nothing_to_train(stream, tmp_path):
    learner, rows = (
        Learner(quick_config(method="finetune"), tmp_path),
        rows_of(stream / "a/val.jsonl"),
    )
    learner.learn(rows)
    assert learner.learn(rows, watch=stream / "c")["tasks"] == ["task 1"]
    [watched] = Learner.load(tmp_path).learn(stream / "b")["watched"]
    assert len(watched["scores"]) == 2 and None not in watched["scores"]


def test_a_name_that_comes_again_is_a_new_step_but_the_same_command_is_not(stream, tmp_path, comem):
    shop, flags = tmp_path / "shop", [f for f in quick_flags("", "") if f.startswith("--config")]
    for week in "aab":
        shutil.copytree(stream / week, shop, dirs_exist_ok=True)
        table = comem("learn", tmp_path / "run", "--data", shop, *flags)
    results = Learner.load(tmp_path / "run").results
    assert results["tasks"] == ["shop", "shop"] and "shop #2" in table
    assert results["scores"][1][0] is None  # last week's files were overwritten


def test_going_back_starts_a_new_run_and_leaves_the_old_one(stream, saved, tmp_path, comem):
    with pytest.raises(UserError, match="has gone on past task 1"):
        Learner.load(saved, after=1).learn(stream / "c")
    comem("learn", tmp_path / "same", "--start-from", saved, "--after", 1, "--data", stream / "b")
    assert_same_state(last_checkpoint(tmp_path / "same"), last_checkpoint(saved))

    branch = ["--start-from", saved, "--data", stream / "c", "--config.train.epochs=1"]
    for _ in range(2):
        assert "after c" in comem("learn", tmp_path / "short", *branch)
    assert (
        Learner.load(tmp_path / "short", after=1).fingerprint
        == Learner.load(saved, after=1).fingerprint
    )
    Learner(quick_config(), tmp_path / "other").learn(stream / "b")
    assert "already holds a run" in comem("learn", tmp_path / "other", *branch, code=1)


def test_evaluate_prints_the_runs_own_score(stream, saved, learner, comem):
    scores = json.loads(comem("evaluate", saved, "--data", stream / "a", "--after", 1, "--json"))
    assert scores == learner.results["details"][0][1]
    assert "image_to_text/R@10" in comem("evaluate", saved, "--data", stream / "a/val.jsonl")


def test_search_finds_the_nearest_both_ways_and_notices_a_stale_index(
    stream, saved, learner, tmp_path, comem
):
    folder, index = stream / "a/images", tmp_path / "index.npz"
    paths, texts = sorted(folder.iterdir()), ["a red circle", "=1+1", "a blue star"]
    cosines = learner.embed_images(paths) @ learner.embed_texts(texts).T

    found = comem("search", saved, "--images", folder, "--text", texts[0], "--top", 3)
    assert [line.split("\t")[1] for line in found.splitlines()] == [
        str(paths[i]) for i in np.argsort(-cosines[:, 0])[:3]
    ]
    (tmp_path / "texts.txt").write_text("\r\n".join(texts), "utf-8-sig")
    best = comem(
        "search", saved, "--texts", tmp_path / "texts.txt", "--image", paths[0], "--top", 1
    )
    assert best == f"{cosines[0].max():.4f}\t{texts[cosines[0].argmax()]}\n"

    comem("embed", saved, "--images", folder, "--out", index)
    assert np.load(index)["fingerprint"] == learner.fingerprint
    assert comem("search", saved, "--index", index, "--text", texts[0], "--top", 3) == found
    assert "is stale" in comem(
        "search", saved, "--index", index, "--text", "x", "--after", 1, code=1
    )


def test_a_saved_run_can_rank_with_its_hubs_discounted(stream, saved, learner, tmp_path, comem):
    flag, images = "--config.hub_discount=1", stream / "a/images"
    (labels := tmp_path / "texts.txt").write_text("a red circle\na blue star")
    discounting = Learner.load(saved, overrides={"hub_discount": 1})
    hubs, picture = discounting._run.newest_ranker.hubs, images / "test-0.png"
    assert len(hubs.images) == learner.results["memory"]["anchors"]
    assert discounting.evaluate(stream / "a")["mAP"] != learner.evaluate(stream / "a")["mAP"]

    def lost(name, *arguments):
        both = (comem("search", saved, "--top=99", *arguments, *flags) for flags in ([], [flag]))
        plain, less = (
            {n: float(s) for s, n in (r.split("\t") for r in o.splitlines())} for o in both
        )
        assert list(less.values()) == sorted(less.values(), reverse=True)
        return pytest.approx(plain[name] - less[name], abs=2e-4)

    [image] = hubs.image_discounts(learner.embed_images([picture]))
    [text] = hubs.text_discounts(learner.embed_texts(["a blue star"]))
    assert lost(str(picture), "--images", images, "--text=a star") == image > 0.01
    assert lost("a blue star", "--texts", labels, "--image", picture) == text > 0.01
    assert lost("a blue star", "--texts", labels, "--text=a star") == 0


@pytest.mark.parametrize("method", ["comem", slow("pair_distill"), slow("gaussian")])
def test_each_model_is_discounted_by_the_memory_that_it_had(stream, tmp_path, method):
    """Task c arrives late, so the first model's score on it comes from a checkpoint."""
    learner = Learner(quick_config(method=method, hub_discount=1), tmp_path)
    learner.learn(stream / "a")
    then = learner.evaluate(stream / "c")
    learner.learn(stream / "b")
    assert learner.learn(stream / "c")["details"][2][1] == then
    assert learner._run.newest_ranker.hubs.counts.sum() == pytest.approx(3 * QUERIES_PER_TASK)
    plain = Learner.load(tmp_path, after=1, overrides={"hub_discount": 0})
    assert plain.evaluate(stream / "c") != then


def test_only_what_is_still_remembered_counts_as_queries(saved, tmp_path, comem, caplog):
    def hubs_without(task):
        comem("forget", copy, "--task", task)
        return Learner.load(copy, overrides={"hub_discount": 1})._run.newest_ranker.hubs

    copy = shutil.copytree(saved, tmp_path / "run")
    assert hubs_without("a").counts.sum() == pytest.approx(QUERIES_PER_TASK)
    assert hubs_without("b") is None
    assert "hub_discount does nothing" in caplog.text


@pytest.mark.parametrize("settings", [{"method": "finetune"}, {"memory__paired": False}])
def test_a_discount_needs_feature_pairs(settings):
    with pytest.raises(UserError, match="needs a memory of feature pairs"):
        quick_config(hub_discount=0.5, **settings)


def test_the_export_gives_the_same_embeddings_and_recall_in_pytorch(
    stream, saved, learner, tmp_path, comem
):
    comem("export", saved, tmp_path / "out")
    assert len({file.stat().st_mode for file in (tmp_path / "out").iterdir()}) == 1
    images, captions = zip(*rows_of(stream / "a/test.jsonl"), strict=True)
    texts, owners = [text for pair in captions for text in pair], np.repeat(np.arange(16), 2)
    outputs = pytorch_outputs(tmp_path / "out", list(images), texts)
    np.testing.assert_allclose(outputs["image_embeds"], learner.embed_images(images), atol=1e-4)
    np.testing.assert_allclose(outputs["text_embeds"], learner.embed_texts(texts), atol=1e-4)
    recall = retrieval_scores(outputs["image_embeds"], outputs["text_embeds"], owners)[0]
    assert recall == pytest.approx(learner.evaluate(stream / "a"))
    # This model is barely better than chance, and a calibrated one says so.
    probabilities = 1 / (1 + np.exp(-outputs["logits_per_image"]))
    assert probabilities.mean() == pytest.approx(MATCH_PRIOR, rel=0.5)


def test_mistakes_are_one_message(stream, saved, tmp_path, comem):
    (tmp_path / "note.txt").write_text("mine")
    for arguments, message in [
        (("evaluate", tmp_path, "--data", stream / "a"), "holds no saved run"),
        (("evaluate", saved, "--data", stream / "a", "--after", 5), "It has: [0, 1, 2]"),
        (("evaluate", saved, "--data", tmp_path), "has no captions in a known format"),
        (("export", saved, tmp_path), "not an empty folder"),
        (("embed", saved, "--images", tmp_path, "--out", tmp_path / "x.npz"), "Found no images"),
        (
            ("search", saved, "--index", tmp_path / "note.txt", "--text", "x"),
            "not a readable index",
        ),
        (
            ("search", saved, "--texts", stream / "a", "--image", tmp_path / "note.txt"),
            "not an image",
        ),
        (("learn", saved, "--data", tmp_path / "gone"), "does not exist"),
        (("learn", saved, "--data", stream / "c", "--after", 1), "--after needs --start-from"),
        (("learn", saved, "--data", stream / "c", "--config.seed=1"), "seed (42 there, 1 here)"),
        (("learn", saved, "--data", stream / "c", "--config.method=joint"), "method cannot change"),
        (
            ("learn", tmp_path / "new", "--data", stream / "c", "--config.tune=adapter"),
            "Choose from: head",
        ),
    ]:
        assert message in comem(*arguments, code=1)
    assert [path.name for path in tmp_path.iterdir()] == ["note.txt"]
