"""What a memory stores, the noise on that, and forgetting."""

import json
import re
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from comem_jax import Learner, UserError, cli, load_config
from comem_jax.features import PairBatch
from comem_jax.memory import ConceptMemory
from comem_jax.memory.noise import Noise
from comem_jax.methods.comem.secrecy import blurred
from comem_jax.runs.inspecting import saved_memory
from comem_jax.runs.storage.workdir import Workdir
from tests.support import (
    QUICK,
    REPOSITORY,
    cached_rows,
    interrupt_at,
    last_checkpoint,
    memory_settings,
    quick_config,
    random_evidence,
    read_stream,
    unrelated_prompts,
)

pytestmark = pytest.mark.usefixtures("quick_runs")


RNG = np.random.default_rng
ROOMY = {"gate__confidence": 0.1, "memory__budget_mb": 1}
VECTORS = ("anchors", "prototypes", "edge_embeddings")


@pytest.fixture(scope="module")
def trained(stream, tmp_path_factory):
    folder = tmp_path_factory.mktemp("privacy") / "run"
    Learner(quick_config(stream, data__tasks="a,b", **ROOMY), folder).learn_stream()
    assert cli.main(["report", str(folder)]) == 0
    return folder


@pytest.fixture
def run(trained, tmp_path):
    return shutil.copytree(trained, tmp_path / "run")


def comem(capsys, *arguments, code=0):
    assert cli.main(list(map(str, arguments))) == code
    return capsys.readouterr()[code]


def episodes(run, after=None):
    return saved_memory(Workdir(run), after).atlas.memory.episodes


def files_with(word, folder):
    pattern = re.compile(rb"\b" + word.encode(), re.IGNORECASE)
    return [
        path for path in folder.rglob("*") if path.is_file() and pattern.search(path.read_bytes())
    ]


@pytest.mark.parametrize("name", ["retrieval", "svlc", "vqacl", "clove", "long_stream"])
def test_every_config_has_the_private_preset(name):
    assert load_config(f"{name}:private").memory.secret_noise


def written(evidence, seed=0, **settings):
    memory = ConceptMemory(memory_settings(**settings))
    memory.write(0, "d", evidence, unrelated_prompts, RNG(seed))
    return memory.episodes[0]


@given(st.integers(0, 999), st.integers(2, 12))
def test_nothing_stored_stands_for_fewer_images_than_a_pool(seed, pool_size):
    """Each image has an axis of its own, so a vector shows which images it is made of."""
    evidence = random_evidence(RNG(seed), images=60, density=0.2, width=60)
    own = np.eye(60, dtype="f")
    evidence = evidence._replace(image_features=own, grounded=own[evidence.mentions[:, 0]])
    episode = written(evidence, pool_size=pool_size)
    seen = dict(
        zip(evidence.concepts, np.bincount(evidence.mentions[:, 1], minlength=12), strict=True)
    )
    assert set(episode.concepts) == {concept for concept, n in seen.items() if n >= pool_size}
    for name in VECTORS:
        assert getattr(episode, name)[:, :60].max(initial=0) <= 1.001 / pool_size, name


def test_a_rare_name_is_in_no_file(stream, tmp_path):
    rows = [(Path(e.image), list(e.texts)) for e in read_stream(stream)[0].train]
    for name, some in (("zebulon", rows[:4]), ("quentin", rows[4:24])):
        for _, texts in some:
            texts += [f"{name} near a star"] * 3
    Learner(quick_config(**ROOMY), tmp_path).learn(rows)
    assert files_with("quentin", tmp_path) and not files_with("zebulon", tmp_path)


def test_noise_is_on_every_stored_vector():
    evidence = random_evidence(RNG(0), images=300, width=64)
    clean, noisy = written(evidence), written(evidence, noise=0.5)
    for name in VECTORS:
        added = getattr(noisy, name).astype("f") - getattr(clean, name)
        assert len(added) and added.std(axis=1) == pytest.approx(0.5, abs=0.2), name


@pytest.mark.parametrize("is_secret", [False, True])
def test_secret_noise_does_not_follow_from_the_seed(stream, tmp_path, is_secret):
    config = quick_config(stream, data__tasks="a", memory__noise=1, memory__secret_noise=is_secret)
    for name in "12":
        Learner(config, tmp_path / name).learn_stream()
    [first], [second] = episodes(tmp_path / "1"), episodes(tmp_path / "2")
    assert len(first.anchors) and np.array_equal(first.anchors, second.anchors) != is_secret


def test_the_noise_follows_from_the_images_and_not_from_the_seed(stream, tmp_path):
    """A new chunk in a file changes its hash and not its pixels, so the pools stay the same."""
    data = shutil.copytree(stream / "a", tmp_path / "a")

    def anchors(name, **settings):
        Learner(quick_config(**{"memory__noise": 1} | settings), tmp_path / name).learn(data)
        return episodes(tmp_path / name)[0].anchors.astype("f")

    clean, before = anchors("clean", memory__noise=0), anchors("before")
    with (data / "images/train-47.png").open("ab") as file:
        file.write(b"\0")
    noises = [(noisy - clean).ravel() for noisy in (before, anchors("after"))]
    assert noises[0].std() == pytest.approx(noises[1].std(), rel=0.2)
    assert abs(np.corrcoef(*noises)[0, 1]) < 0.2


def test_a_pool_has_the_same_noise_wherever_it_stands_and_no_other_has():
    def drawn(*pools):
        zeros, parts = np.zeros((len(pools), 8)), np.eye(8)
        return Noise(1, 0, RNG(0)).added_to(zeros, list(map(np.array, pools)), parts)

    first, second = drawn([1, 2], [3, 4], [1, 2]), drawn([4, 3], [1, 5])
    assert np.array_equal(first[1], second[0])
    assert len({row.tobytes() for row in (*first, *second)}) == 4


def test_a_short_pool_is_topped_up_so_that_each_image_has_the_same_share():
    parts, pools = np.eye(400), [np.arange(5), np.arange(5, 25), np.arange(25, 65)]
    means = np.stack([parts[pool].mean(axis=0) for pool in pools])
    stored = Noise(1e-6, 20, RNG(0)).added_to(means, pools, parts)
    assert stored.max(axis=1) == pytest.approx([1 / 20 + 0.75 / 400, 1 / 20, 1 / 40], abs=1e-5)
    assert stored.sum(axis=1) == pytest.approx(1, abs=1e-4)


def test_blurring_adds_noise_of_each_features_own_deviation():
    rows = (RNG(0).normal(size=(4000, 3)) * [1, 10, 0]).astype("f")
    pairs = PairBatch(images=rows, texts=2 * rows, mask=None, text_ids=None)
    noisy = blurred(pairs, 0.5, jax.random.key(0))
    added = np.hstack([noisy.images - rows, noisy.texts - 2 * rows])
    assert added.std(axis=0) == pytest.approx([0.5, 5, 0, 1, 10, 0], rel=0.06)
    assert abs(np.corrcoef(added[:, 0], added[:, 3])[0, 1]) < 0.06


def test_a_task_of_thirty_images_is_remembered_by_default(stream, tmp_path):
    own = {f"memory__{key}": load_config().memory[key] for key in ("noise", "full_pool")}
    rows = [(Path(e.image), list(e.texts)) for e in read_stream(stream)[0].train[:30]]
    learner = Learner(quick_config(**ROOMY, **own), tmp_path)
    learner.learn(rows)
    [episode] = episodes(tmp_path)
    assert len(episode.anchors) and episode.anchor_images.sum() >= 20
    learner.learn(stream / "b")
    statistics = json.loads((tmp_path / "results.json").read_text())["statistics"]
    assert statistics[1]["loss/distillation"] > 0


def test_a_run_with_secret_noise_keeps_no_exact_classifier(tmp_path):
    """Runs of `:private` from before there was `classes.noise` are like this."""
    settings = QUICK | {"data.tasks": "studio", "memory.secret_noise": True, "memory.noise": 1}
    Learner(load_config("classification:smoke", settings), tmp_path).learn_stream()
    assert not [name for name in last_checkpoint(tmp_path).arrays if ".classes." in name]


@given(st.integers(0, 999), st.sets(st.integers(0, 11), max_size=4))
def test_an_episode_without_some_concepts_keeps_all_else(seed, numbers):
    def contents(e):
        """Each vector and count, with the concepts that it stands for."""
        names, embeddings = e.concepts, [row.tobytes() for row in e.edge_embeddings]
        for i, concept in enumerate(names):
            yield frozenset([concept]), e.counts[i], e.prototypes[i].tobytes()
        for i, anchor in enumerate(e.anchors):
            yield frozenset(names[n] for n in e.nodes_of(i)), e.anchor_images[i], anchor.tobytes()
        for i, (head, relation, tail, count) in enumerate(e.edges):
            yield (
                frozenset([names[head], names[tail]]),
                names[head],
                relation,
                count,
                embeddings[i : i + 1],
            )
        for first, second, count in e.cooccurrences:
            yield frozenset([names[first], names[second]]), count

    evidence = random_evidence(RNG(seed))
    episode, gone = written(evidence), {evidence.concepts[number] for number in numbers}
    assert list(contents(episode.without(gone))) == [
        c for c in contents(episode) if not c[0] & gone
    ]


def test_a_forgotten_concept_is_in_no_file_and_training_goes_on(
    run, stream, tmp_path, monkeypatch, capsys
):
    data = shutil.copytree(stream / "c", tmp_path / "c")
    (data / "train.jsonl").write_text(
        (data / "train.jsonl").read_text().replace("hexagon", "thing")
    )
    stale = Learner.load(run, overrides={"checkpoint.every_steps": 2})
    interrupt_at(monkeypatch, 15, lambda: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        stale.learn(data)
    before, weights = episodes(run), last_checkpoint(run).part("stage").arrays
    assert len(files_with("hexagon", run)) >= 4

    assert "Removed from every checkpoint: hexagon" in comem(
        capsys, "forget", run, "--concept=Hexagon"
    )
    assert not files_with("hexagon", run) and (run / "report.html").exists()
    np.testing.assert_equal(last_checkpoint(run).part("stage").arrays, weights)
    assert all(
        0 < len(new.anchors) < len(old.anchors)
        for old, new in zip(before, episodes(run), strict=True)
    )
    stored = json.loads((run / "results.json").read_text())
    assert stored["memory_bytes"] == sum(episode.vector_bytes for episode in episodes(run))
    for use in (lambda: stale.learn(data), lambda: stale.save(tmp_path / "copy")):
        with pytest.raises(UserError, match="Open it again"):
            use()

    assert Learner.load(run).learn(data)["statistics"][2]["loss/distillation"] > 0
    assert not files_with("hexagon", run)


@pytest.mark.parametrize("renames", [0, 1, 2, 3])
def test_a_forget_that_is_killed_loses_nothing(run, monkeypatch, capsys, renames):
    kind, left = type(Workdir(run).path), [renames]
    rename, marks = kind.rename, Workdir(run).checkpoints.marks()

    def dying(path, target):
        if re.fullmatch(r"(new-)?task-\d+", path.name):
            left[0] -= 1
            assert left[0] >= 0, "killed"
        return rename(path, target)

    with monkeypatch.context() as patch, pytest.raises(AssertionError, match="killed"):
        patch.setattr(kind, "rename", dying)
        cli.main(["forget", str(run), "--concept=hexagon"])
    comem(capsys, "forget", run, "--concept=hexagon")
    assert Workdir(run).checkpoints.marks() == marks and not files_with("hexagon", run)


def test_a_forgotten_answer_leaves_the_vocabulary(tmp_path, capsys):
    stored = shutil.copytree(REPOSITORY / "tests/fixtures/format-2", tmp_path / "stored")
    run = stored / "run"
    answer = last_checkpoint(run).facts["trainer"]["params"]["labels"]["vqa"][0]
    assert "will start again" in comem(capsys, "forget", run, "--concept", answer)
    assert last_checkpoint(run).facts["trainer"]["params"]["labels"]["vqa"][0] == "(forgotten 0)"
    assert Learner.load(run).learn(stored / "second")["stages"] == ["first", "second"]


def test_a_concept_takes_its_anchors_along_even_once_its_name_is_evicted(stream, tmp_path, capsys):
    settings = {"gate__confidence": 0.1, "memory__budget_mb": 0.006}
    Learner(quick_config(stream, data__tasks="a,b", **settings), tmp_path).learn_stream()
    [then], [now, _] = episodes(tmp_path, after=1), episodes(tmp_path)
    evicted = range(len(now.concepts), len(then.concepts))
    node = next(node for node in evicted if (then.reservoir(node) < len(now.anchors)).any())
    comem(capsys, "forget", tmp_path, "--concept", then.concepts[node].name)
    left = set(map(bytes, episodes(tmp_path)[0].anchors))
    assert left == set(map(bytes, now.anchors)) - set(
        map(bytes, then.anchors[then.reservoir(node)])
    )


def test_a_word_of_the_users_vocabulary_can_be_forgotten(stream, tmp_path, capsys):
    (tmp_path / "words.toml").write_text('entities = ["star", "zebulon_smith"]')
    learner = Learner(quick_config(concepts__vocabulary=tmp_path / "words.toml"), tmp_path / "run")
    learner.learn(stream / "a")
    assert files_with("zebulon", tmp_path / "run")
    assert "still stands" not in comem(capsys, "forget", tmp_path / "run", "--concept=zebulon")
    assert not files_with("zebulon", tmp_path / "run")


def test_forget_refuses_before_it_changes_anything(run, capsys):
    assert "Did you mean: hexagon" in comem(
        capsys, "forget", run, "--concept=star", "--concept=hexgon", code=1
    )
    assert "one of: a, b" in comem(capsys, "forget", run, "--concept=star", "--task=3", code=1)
    (run / "checkpoints/damaged-task-0003-1").mkdir()
    assert "damaged-task-0003-1" in comem(capsys, "forget", run, "--concept=star", code=1)
    assert not Workdir(run).checkpoints.revision()


def test_a_task_leaves_the_memory_and_the_cache(stream, tmp_path, monkeypatch, capsys):
    def cached(kind):
        return cached_rows(tmp_path / "cache")[f"cut.{kind}"]

    monkeypatch.setenv("COMEM_CACHE", str(tmp_path / "cache"))
    data, run = shutil.copytree(stream, tmp_path / "data"), tmp_path / "run"
    Learner(quick_config(data, data__tasks="a,b"), run).learn_stream()
    assert (cached("image"), cached("regions")) == (2 * 76, 2 * 48)
    shutil.rmtree(data / "a")
    comem(capsys, "forget", run, "--task=a")
    assert (cached("image"), cached("regions")) == (76, 48)
    assert [e.domain for e in episodes(run)] == ["b"] and not episodes(run, after=1)

    Learner.load(run, overrides={"keep_features": False}).learn(data / "c")
    assert [e.domain for e in episodes(run)] == ["b", "c"]
    assert not [path for path in (tmp_path / "cache").rglob("*") if path.is_file()]
