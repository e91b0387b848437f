"""Learning classes under `privacy.epsilon`, as a user does."""

import json
import shutil
import sys

import numpy as np
import pytest

from comem_jax import Learner, UserError, cli, load_config
from comem_jax.data.spooled import fingerprint
from comem_jax.data.task_reader import read_task
from comem_jax.model.classifiers import releasing
from comem_jax.runs import stepping
from comem_jax.runs.guarantee import releasing as stage
from comem_jax.runs.judging.gate import Rejected
from tests.support import assert_same_state, last_checkpoint
from tests.test_classification import config, data, images_of, picture  # noqa: F401

pytestmark = pytest.mark.usefixtures("quick_runs")


@pytest.fixture(autouse=True)
def seeded_noise(monkeypatch):
    monkeypatch.setattr(stage, "system_normal", np.random.default_rng(0).standard_normal)


@pytest.fixture
def walls(data, tmp_path):  # noqa: F811
    return shutil.copytree(data / "walls", tmp_path / "data" / "walls")


@pytest.fixture
def draws(monkeypatch):
    """Lists the points and labels of each release."""
    seen, released = [], releasing.released

    def noting(points, labels, *rest):
        seen.append((points, labels))
        return released(points, labels, *rest)

    monkeypatch.setattr(releasing, "released", noting)
    return seen


def private(workdir=None, epsilon=50, **overrides):
    return Learner(config(privacy__epsilon=epsilon, **overrides), workdir)


def test_classes_are_learned_and_each_release_is_in_the_ledger(data, tmp_path, capsys):  # noqa: F811
    learner = private(tmp_path, report=True)
    for name in ("walls", "flags"):
        results = learner.learn(data / name)
    ledger = results["privacy"]
    assert min(results["scores"][-1]) > 90 and "epsilon 50 at delta 1e-05" in str(learner)
    assert [entry["task"] for entry in ledger["releases"]] == ["walls", "flags"]
    assert ledger["epsilon"] == pytest.approx(50) and ledger["epsilon_if_in_all"] > 70
    assert json.loads((tmp_path / "privacy.json").read_text()) == ledger
    assert cli.main(["audit", str(tmp_path), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["memory_found"] < 100
    assert cli.main(["forget", str(tmp_path), "--task=walls"]) == 0
    assert Learner.load(tmp_path).results["privacy"] == ledger


def test_all_that_is_saved_follows_from_the_release(walls, tmp_path, monkeypatch):
    """Two runs get the same release from different training images, and must not differ at all."""
    monkeypatch.setenv("COMEM_CACHE", str(tmp_path / "cache"))
    first, released = [], releasing.released
    monkeypatch.setattr(
        releasing,
        "released",
        lambda *a: first[0] if first else first.append(released(*a)) or first[0],
    )

    def saved():
        private(tmp_path / "run").learn(walls)
        state, files = last_checkpoint(tmp_path / "run"), (tmp_path / "run").rglob("*")
        plain = {f: f.read_bytes() for f in files if f.suffix in (".json", ".jsonl", ".npz")}
        shutil.rmtree(tmp_path / "run")
        return state, {f: text for f, text in plain.items() if "task-" not in str(f)}

    before, hashed = saved(), fingerprint(read_task(walls).train).encode()
    for image in [*(walls / "train/red_wall").iterdir(), walls / "train/blue_wall/0.png"]:
        image.unlink()
    after = saved()
    assert_same_state(before[0], after[0])
    assert before[0].facts == after[0].facts and before[1] == after[1]
    assert len(before[1]) > 4 and not any(hashed in text for text in before[1].values())
    assert not (tmp_path / "cache").exists()


def test_copies_of_an_image_count_once_even_under_two_labels(walls, draws):
    private().learn(walls)
    for number, name in enumerate(["red_wall"] * 3 + ["blue_wall"] * 2):
        picture("walls", "black", 0).save(walls / "train" / name / f"copy{number}.png")
    private().learn(walls)
    centre = draws[0][0].mean(axis=0)
    before, after = (releasing.round_sums(*draw, 4, centre) for draw in draws)
    assert 0.9 < np.linalg.norm(after - before) <= 1 + 1e-6


@pytest.mark.parametrize("place", ["_close", "_commit", "drop_pending_release"])
def test_a_task_that_is_stopped_is_never_released_twice(walls, tmp_path, monkeypatch, draws, place):
    def stopping(run, *rest, **options):
        if place == "_close":
            rest[0].finish()
        raise ZeroDivisionError

    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(stepping, place, stopping)
        private(tmp_path / "run").learn(walls)
    results = private(tmp_path / "run").learn(walls)
    assert len(draws) == len(results["privacy"]["releases"]) == len(results["stages"]) == 1
    assert not list((tmp_path / "run").rglob("pending*"))


def test_a_rejected_release_stays_charged_and_is_not_drawn_again(walls, tmp_path, draws):
    for _ in range(2):
        with pytest.raises(Rejected):
            private(tmp_path / "run", 0.01).learn(walls, require_better=True)
    ledger = json.loads((tmp_path / "run/privacy.json").read_text())
    assert len(draws) == len(ledger["releases"]) == 1


@pytest.mark.parametrize("other", [{"epsilon": 0}, {"epsilon": 1}, {"privacy__delta": 1e-6}])
def test_a_ledger_holds_its_terms_before_any_task_is_saved(walls, tmp_path, other):
    with pytest.raises(Rejected):
        private(tmp_path / "run", 0.01).learn(walls, require_better=True)
    with pytest.raises(UserError, match=r"has a release with privacy\.epsilon=0\.01"):
        private(tmp_path / "run", **{"epsilon": 0.01} | other).learn(walls)


def test_an_image_that_is_learned_again_is_charged_again(walls, tmp_path, caplog):
    learner = private(tmp_path / "run", 8)
    learner.learn(walls)
    assert len(learner.learn(walls)["privacy"]["releases"]) == 1 and "cannot tell" in caplog.text
    assert learner.learn(walls, name="again")["privacy"]["epsilon"] == pytest.approx(12.3, abs=0.3)
    assert "more than once" in caplog.text

    Learner.load(tmp_path / "run", after=1).save(tmp_path / "branch")
    (tmp_path / "branch/privacy.json").unlink()
    assert Learner.load(tmp_path / "branch").learn(walls, name="third")["privacy"]["epsilon"] > 15


def test_where_the_noise_drowns_all_the_prompts_decide(data, walls):  # noqa: F811
    (learner := private(epsilon=0.01)).learn(walls)
    images, names = images_of(data, "walls"), learner.results["privacy"]["releases"][0]["classes"]
    names = [*names, "never learned"]
    ours, pretrained = (model.classify(images, names) for model in (learner, Learner(config())))
    assert [record["label"] for record in ours] == [record["label"] for record in pretrained]


def test_a_name_that_only_the_training_rows_have_must_be_declared(tmp_path):
    rows = [(picture("walls", name, seed), name) for name in ("red", "blue") for seed in range(5)]
    with pytest.raises(UserError, match=r"'blue', 'red'.*privacy\.classes"):
        private().learn(rows)
    (names := tmp_path / "names.txt").write_text("red\r\nblue\r\ngreen\r\n", "utf-8-sig")
    results = private(privacy__classes=names).learn(rows)
    assert results["privacy"]["releases"][0]["classes"] == ["blue", "green", "red"]
    assert results["scores"] == [[None]]  # no image is held out, where it would not be covered


def test_what_the_guarantee_cannot_cover_is_refused(stream, walls, tmp_path, monkeypatch):
    with pytest.raises(UserError, match="retrieval task, and privacy.epsilon covers only"):  # noqa: RUF043
        Learner(load_config("retrieval:smoke", {"privacy.epsilon": 8})).learn(stream / "a")
    for key, value in {"method": "rail", "tune": "lora", "classes.classifier": "heads"}.items():
        with pytest.raises(UserError, match=f"needs {key}="):
            load_config("classification", {"privacy.epsilon": 8, key: value})
    Learner(config(), tmp_path / "run").learn(walls)
    with pytest.raises(UserError, match=r"privacy\.epsilon"):
        private(tmp_path / "run")
    monkeypatch.setitem(sys.modules, "dp_accounting", None)
    with pytest.raises(UserError, match=r"comem-jax\[privacy\]"):
        private().learn(walls)


def test_the_noise_is_the_systems(walls, monkeypatch):
    monkeypatch.setattr(stage, "system_normal", lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        private().learn(walls)


@pytest.mark.parametrize("is_secret", [False, True])
def test_noise_without_a_guarantee_keeps_no_spread_and_no_hash(walls, tmp_path, is_secret):
    states = []
    for name in "12":
        settings = config(classes__noise=0.2, memory__secret_noise=is_secret)
        assert Learner(settings, tmp_path / name).learn(walls)["last"] > 90
        states.append(last_checkpoint(tmp_path / name).part("trainer").part("classes"))
    first, second = (state.arrays["prototypes.domain0.offsets"] for state in states)
    assert np.array_equal(first, second) != is_secret
    assert not states[0].facts["digests"] and not states[0].arrays["prototypes.domain0.spread"].size
