"""What a run says of each update, how much of it stays, and the gate for a pipeline."""

import json
import shutil
import signal

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from comem_jax import Learner, UserError, cli, load_config
from comem_jax.data.scenes.captioned import scene_task
from comem_jax.data.streams.sources import Stream
from comem_jax.runs.interrupts import Interrupted
from comem_jax.runs.judging.changes import Change, overall
from comem_jax.runs.judging.held_out import HeldOut
from comem_jax.tasks import KINDS
from tests.support import (
    assert_same_state,
    interrupt_at,
    last_checkpoint,
    quick_config,
    write_split,
)

pytestmark = pytest.mark.usefixtures("quick_runs")

SETTINGS = {"train__keep": "auto", "train__epochs": 20}


@given(seed=st.integers(0, 99), count=st.integers(10, 60), shift=st.floats(-20, 20))
def test_the_interval_is_that_of_a_paired_t_test(seed, count, shift):
    before, noise = np.random.default_rng(seed).uniform(0, 100, (2, count))
    change = Change.between(before, after := before + shift + noise - 50)
    expected = stats.ttest_rel(after, before).confidence_interval()
    assert change.interval == pytest.approx(expected)
    assert change.word == ("better" if expected[0] > 0 else "worse" if expected[1] < 0 else "same")


@pytest.mark.parametrize(
    ("change", "word", "is_vague"),
    [
        (Change(50, 1, 9), "same", True),
        (Change(3, 4, 20), "same", True),
        (Change(0.5, 0.5, 200), "same", False),
        (Change(-0.3, 0.05, 5000), "same", False),
        (Change(-1.2, 0.05, 5000), "worse", False),
        (Change(30, 9, 12), "better", False),
    ],
)
def test_words(change, word, is_vague):
    assert (change.word, change.is_too_vague) == (word, is_vague)


def test_only_the_new_task_makes_an_update_better_and_any_set_makes_it_worse():
    def of(new, other):
        return overall([{"role": "new", "verdict": new}, {"role": "watched", "verdict": other}])

    found = of("better", None), of("same", "better"), of("better", "worse")
    assert found == ("better", "same", "worse")


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """Two sound tasks, and one whose training captions belong to other images."""
    root = tmp_path_factory.mktemp("verdicts")
    for name, domain in (("a", "studio"), ("b", "neon"), ("shuffled", "studio")):
        task = scene_task(domain, train=96, val=48, test=32)
        train = list(task.train)
        if name == "shuffled":
            others = np.random.default_rng(0).permutation(len(train))
            train = [e._replace(texts=train[i].texts) for i, e in zip(others, train, strict=True)]
        for split, examples in (("train", train), ("val", task.val), ("test", task.test)):
            write_split(root / name, split, examples)
    return root


@pytest.fixture(scope="module")
def first(data, tmp_path_factory):
    """A run that has learned `a`. Copy it before going on."""
    workdir = tmp_path_factory.mktemp("first") / "run"
    Learner(quick_config(**SETTINGS), workdir).learn(data / "a")
    return workdir


def files_in(folder):
    return {p: p.read_bytes() for p in folder.rglob("*") if p.is_file() and p.name != ".lock"}


def test_a_verdict_compares_with_the_previous_model_on_val(first, data, tmp_path, caplog):
    learner, events = Learner.load(run := shutil.copytree(first, tmp_path / "run")), []
    with caplog.at_level("INFO"):
        results = learner.learn(
            data / "b", watch=data / "shuffled/test.jsonl", callback=events.append
        )
    assert [verdict["stage"] for verdict in results["verdicts"]] == ["a", "b"]
    assert results["verdicts"] == json.loads((run / "results.json").read_text())["verdicts"]
    verdict = results["verdicts"][1]
    places = [(data / "b", "val"), (data / "a", "val"), (data / "shuffled/test.jsonl", "test")]
    assert [each["role"] for each in verdict["sets"]] == ["new", "earlier", "watched"]
    for each, (path, split) in zip(verdict["sets"], places, strict=True):
        expected = [Learner.load(run, after=n).evaluate(path, split=split)["mR"] for n in (1, 2)]
        assert [each["before"], each["after"], each["split"]] == [
            *map(pytest.approx, expected),
            split,
        ]
        assert f"{each['low']:+.2f} to {each['high']:+.2f}" in caplog.text
    assert f"Verdict on b: {verdict['verdict']}." in str(learner)
    [event] = events
    assert (event["verdict"], event["scores"]["b"]) == (verdict, results["scores"][1][1])


def test_a_sound_update_is_better_and_a_harmful_one_is_undone(first, data, tmp_path):
    (learner := Learner.load(first, overrides={"loss.distillation": 0})).save(tmp_path)
    before, [sound] = learner.fingerprint, learner.results["verdicts"]
    harmful = learner.learn(data / "shuffled")["verdicts"][1]
    assert (sound["verdict"], harmful["verdict"], harmful["kept"]) == ("better", "same", 0)
    assert (
        learner.fingerprint == before
        and harmful["tried"][-1]["score"] < harmful["tried"][0]["score"]
    )


def test_kept_whole_it_is_worse(first, data, tmp_path):
    learner = Learner.load(first, overrides={"train.keep": "all", "loss.distillation": 0})
    learner.save(tmp_path)
    verdict = learner.learn(data / "shuffled")["verdicts"][1]
    assert (verdict["verdict"], verdict["kept"], verdict["tried"]) == ("worse", 1, [])


def test_the_test_split_has_no_say(first, data, tmp_path):
    other = shutil.copytree(data / "a", tmp_path / "a")
    rows = list(map(json.loads, (other / "test.jsonl").read_text().splitlines()))
    moved = [row | {"captions": rows[i - 1]["captions"]} for i, row in enumerate(rows)]
    (other / "test.jsonl").write_text("\n".join(map(json.dumps, moved)))
    learner, expected = Learner(quick_config(**SETTINGS)), Learner.load(first)
    assert learner.learn(other)["verdicts"] == expected.results["verdicts"]
    assert learner.fingerprint == expected.fingerprint
    assert learner.results["scores"] != expected.results["scores"]


def test_a_share_is_a_blend_of_the_weights(data, monkeypatch):
    heads = {}
    for share in (1.0, 0.25):
        monkeypatch.setattr(
            "comem_jax.runs.judging.judge.Judge.choose_share", lambda *_, s=share: s
        )
        (learner := Learner(quick_config())).learn(data / "a")
        heads[share] = learner._run.model.heads.text.kernel[...]
    start = learner._run.pretrained.model.heads.text.kernel[...]
    np.testing.assert_allclose(heads[0.25] - start, (heads[1.0] - start) / 4, atol=1e-7)


def test_it_says_when_there_is_too_little_to_tell(data, tmp_path):
    folder = shutil.copytree(data / "a", tmp_path / "a")
    (folder / "val.jsonl").write_text(
        "\n".join((folder / "val.jsonl").read_text().splitlines()[:4])
    )
    learner = Learner(quick_config(**SETTINGS))
    [verdict] = learner.learn(folder)["verdicts"]
    assert (verdict["verdict"], verdict["too_little_data"], verdict["kept"]) == ("same", True, 0.5)
    assert verdict["sets"][0]["low"] is None and "too little held-out data" in str(learner)


def test_a_rejected_update_leaves_the_run_as_it_was(first, data, tmp_path, capsys):
    run = shutil.copytree(first, tmp_path / "run")
    before, command = files_in(run), ["learn", str(run), "--require-better", "--data"]
    watch = ["--watch", str(data / "b"), "--config.checkpoint.every_steps=50"]
    assert cli.main([*command, str(data / "shuffled"), *watch]) == 3
    assert "The run is as it was" in capsys.readouterr().err and files_in(run) == before
    assert cli.main([*command, str(data / "a")]) == 0


@pytest.mark.slow
def test_after_a_rejection_the_learner_goes_on_as_if_there_had_been_none(
    first, data, tmp_path, monkeypatch
):
    clean, tried = (Learner.load(shutil.copytree(first, tmp_path / n)) for n in ("clean", "tried"))
    interrupt_at(monkeypatch, 150, lambda: signal.raise_signal(signal.SIGTERM))
    with pytest.raises(Interrupted):
        tried.learn(data / "shuffled", require_better=True)
    for _ in range(2):  # resumed, and then from its start
        with pytest.raises(UserError, match="a better model was required") as rejection:
            tried.learn(data / "shuffled", require_better=True)
        assert rejection.value.verdict["stage"] == "shuffled" and tried.results == clean.results
    assert tried.learn(data / "b") == clean.learn(data / "b")
    assert_same_state(*(last_checkpoint(tmp_path / name) for name in ("clean", "tried")))
    steps = [(tmp_path / n / "metrics.jsonl").read_text().count("\n") for n in ("clean", "tried")]
    assert steps[0] == steps[1]


def test_a_first_task_may_be_rejected_too(data, tmp_path):
    learner = Learner(quick_config(**SETTINGS, train__learning_rate=0), tmp_path)
    with pytest.raises(UserError, match="'same'"):
        learner.learn(data / "a", require_better=True)
    assert [path.name for path in files_in(tmp_path)] == ["comem-run"]


def test_after_0_is_the_pretrained_model(first, data, tmp_path, capsys):
    pretrained, fresh = Learner.load(first, after=0), Learner(quick_config(**SETTINGS))
    assert pretrained.fingerprint == fresh.fingerprint and not pretrained.results["stages"]
    assert cli.main(["evaluate", str(first), "--after=0", "--data", str(data / "a"), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["mR"] == Learner.load(first).results["zero_shot"][0]
    with pytest.raises(UserError, match="gone on past task 0"):
        pretrained.learn(data / "b")
    branch = [
        "learn",
        str(tmp_path),
        "--start-from",
        str(first),
        "--after=0",
        "--data",
        str(data / "a"),
    ]
    assert (
        cli.main(branch) == 0
        and Learner.load(tmp_path).fingerprint == Learner.load(first).fingerprint
    )


def test_kept_features_give_the_exact_scores_once_the_files_are_gone(data, tmp_path, capsys):
    copy, results = shutil.copytree(data / "a", tmp_path / "a"), {}
    Learner(quick_config(evaluate__keep_held_out=True), tmp_path / "there").learn(copy)
    shutil.copytree(
        tmp_path / "there", tmp_path / "lost", ignore=shutil.ignore_patterns("held_out")
    )
    Learner.load(tmp_path / "there").save(tmp_path / "kept")
    for name in ("there", "kept", "lost"):
        results[name] = Learner.load(tmp_path / name).learn(data / "b")
        shutil.rmtree(copy, ignore_errors=True)
    assert results["kept"] == results["there"] and results["lost"]["forgetting"] is None
    assert results["lost"]["verdicts"][1]["sets"][1]["verdict"] is None

    kept = sorted((tmp_path / "kept/held_out").iterdir())
    assert len(kept) == 4 and not any(b" star" in file.read_bytes() for file in kept)
    assert cli.main(["forget", str(tmp_path / "kept"), "--task=a"]) == 0
    assert len(list((tmp_path / "kept/held_out").iterdir())) == 2


@pytest.mark.parametrize("config", ["classification", "svlc", "vqacl"])
def test_every_kinds_features_can_be_kept(config, tmp_path):
    run = Learner(load_config(f"{config}:smoke", {"evaluate.keep_held_out": True}), tmp_path)._run
    stream = Stream(run.config.data)
    run.board.watch(stream.read(stream.names[0]))
    run.keep_held_out()
    [column], gone = run.board.watched, HeldOut(run.encoder, run.screener, tmp_path / "held_out")
    sets = [
        held.features(column.scored._replace(source={}), run.predictor)
        for held in (run.board.held_out, gone)
    ]
    assert sets[0] is not sets[1]
    np.testing.assert_equal(*(KINDS[column.kind].assess(run.predictor, each) for each in sets))
