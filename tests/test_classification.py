"""Learning classes as a user does, on the tiny model."""

import json
import shutil

import numpy as np
import pytest
from PIL import Image

from comem_jax import Learner, UserError, cli, load_config
from tests.support import (
    QUICK,
    assert_same_state,
    interrupt_at,
    last_checkpoint,
    slow,
    with_own_step,
)

COLOURS = {
    "walls": ["red", "green", "blue", "yellow"],
    "flags": ["navy", "gold", "pink", "teal"],
    "tiles": ["maroon", "silver", "lime"],
}
HEADS = {"classes__classifier": "heads", "train__epochs": 8}


def picture(domain, colour, seed):
    """Each domain has a look of its own, and each image some noise."""
    pixels = np.array(Image.new("RGB", (32, 32), colour), float)
    if domain != "walls":
        pixels[:, :16] = 255 * (domain == "flags")
    noise = np.random.default_rng(seed).normal(0, 12, pixels.shape)
    return Image.fromarray((pixels + noise).clip(0, 255).astype(np.uint8))


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    root, seeds = tmp_path_factory.mktemp("classes"), iter(range(10**4))
    for domain, colours in COLOURS.items():
        for colour in colours:
            for split, count in (("train", 10), ("test", 3)):
                (folder := root / domain / split / f"{colour}_{domain[:-1]}").mkdir(parents=True)
                for number in range(count):
                    picture(domain, colour, next(seeds)).save(folder / f"{number}.png")
    return root


def config(**overrides):
    dotted = {key.replace("__", "."): value for key, value in overrides.items()}
    return load_config("classification:smoke", QUICK | {"memory.budget_mb": 0.05} | dotted)


def learner_of(data, workdir=None, tasks=("walls", "flags"), **overrides):
    learner = Learner(config(**overrides), workdir)
    for name in tasks:
        learner.learn(data / name)
    return learner


@pytest.fixture(scope="module")
def saved(data, tmp_path_factory, quick_runs):
    learner_of(data, workdir := tmp_path_factory.mktemp("saved") / "run", report=True)
    return workdir


@pytest.fixture
def workdir(saved, tmp_path):
    return shutil.copytree(saved, tmp_path / "run")


def images_of(data, domain):
    return sorted((data / domain / "test").rglob("*.png"))


def test_the_memory_learns_classes_without_moving_a_weight(saved, data):
    results = (learner := Learner.load(saved)).results
    assert (results["kinds"][0], results["metrics"][0]) == ("classification", "accuracy")
    assert results["scores"][-1] == [100, 100] and np.mean(results["zero_shot"]) < 60
    assert results["memory"]["classes"] == results["memory"]["concepts"] == 8
    assert 0 < results["memory"]["classifier_bytes"] == results["memory_bytes"] <= 50_000
    assert learner.fingerprint == Learner(config()).fingerprint
    assert learner.evaluate(data / "walls") == results["details"][0][-1]


def test_classify_gives_probabilities_and_knows_what_is_unfamiliar(saved, data):
    learner, images = Learner.load(saved), images_of(data, "flags")
    found = learner.classify(images, top=8)
    assert [record["label"] for record in found] == [
        p.parent.name.replace("_", " ") for p in images
    ]
    for record in found:
        chances = [entry["probability"] for entry in record["top"]]
        assert chances == sorted(chances, reverse=True) and sum(chances) == pytest.approx(1)
        assert record["probability"] == chances[0] > 0.9
    assert np.mean([record["unfamiliar"] for record in found]) < 0.2
    [alone] = learner.classify(images[:1], top=8)
    assert alone["probability"] == pytest.approx(found[0]["probability"], abs=1e-4)

    labels, others = ["lime tile", "a dog", "Maroon_tile"], images_of(data, "tiles")
    ours, pretrained = (model.classify(others, labels) for model in (learner, Learner(config())))
    assert all(record["unfamiliar"] for record in ours)
    for mine, theirs in zip(ours, pretrained, strict=True):
        assert mine["label"] == theirs["label"] and theirs["unfamiliar"] is None
        assert mine["probability"] == pytest.approx(theirs["probability"], abs=1e-3)
    assert learner.classify(images[:1], ["a dog", "GOLD_flag"])[0]["label"] == "GOLD_flag"
    assert learner.classify([]) == []


@pytest.mark.parametrize(
    ("arguments", "says"),
    [
        (("photo.png",), "a list of images"),
        (([], "cat"), "a list of names"),
        (([], []), "a list of names"),
        (([], ["cat", " "]), "none blank"),
        (([],), "has learned no classes"),
    ],
)
def test_classify_says_what_is_wrong(quick_runs, arguments, says):
    with pytest.raises(UserError, match=says):
        Learner(config()).classify(*arguments)


def test_the_commands(workdir, data, tmp_path, capsys):
    def run(*arguments):
        assert cli.main(list(map(str, arguments))) == 0
        return capsys.readouterr()

    folder = data / "walls/test/red_wall"
    lines = run("classify", workdir, "--images", folder).out.splitlines()
    assert [line.split("\t")[1:3] for line in lines] == [
        ["red wall", str(p)] for p in sorted(folder.iterdir())
    ]
    (labels := tmp_path / "labels.txt").write_text("blue_wall\n\nred_wall\n\x1b[2Jcat\n")
    found = json.loads(
        run("classify", workdir, "--images", folder, "--labels", labels, "--json").out
    )
    assert [(record["label"], len(record["top"])) for record in found] == [("red wall", 3)] * 3
    assert "\tunfamiliar" in run("classify", workdir, "--images", data / "tiles/test").out

    assert "classifier's domain" in run("memory", workdir).out
    assert "prototype is of 10 images" in run("memory", workdir, "--concept", "gold flag").out
    assert 'id="classifier"' in (workdir / "report.html").read_text()
    assert "has not learned your classes" in run("export", workdir, tmp_path / "model").err
    assert json.loads((tmp_path / "model/classes.json").read_text())["classifier"] == "not included"


def test_the_report_lists_confused_classes_as_text(data, tmp_path, quick_runs):
    rows = [(picture("walls", "red", n), "<b>one" if n % 2 else "two") for n in range(16)]
    learner = Learner(config(report=True), tmp_path / "run")
    [mistakes] = learner.learn(rows[:8], test=rows[8:])["confusions"]
    wrong = sum(
        record["label"] != name
        for record, (_, name) in zip(
            learner.classify([i for i, _ in rows[8:]]), rows[8:], strict=True
        )
    )
    assert sum(count for *_, count in mistakes) == wrong > 0
    page = (tmp_path / "run/report.html").read_text()
    assert 'id="confusions"' in page and "&lt;b&gt;one" in page and "<b>one" not in page
    assert cli.main(["forget", str(tmp_path / "run"), "--concept", "two"]) == 0
    assert Learner.load(tmp_path / "run").results["confusions"] == [[]]


def test_forget_takes_a_class_out_of_every_file(workdir, data):
    assert cli.main(["forget", str(workdir), "--concept", "gold flag"]) == 0
    assert not [p for p in workdir.rglob("*") if p.is_file() and b"gold flag" in p.read_bytes()]
    learner = Learner.load(workdir)
    found = learner.classify(images_of(data, "flags"), top=99)
    assert len(found[0]["top"]) == 7 and sum(r["label"] == "navy flag" for r in found) >= 3
    assert json.loads((workdir / "results.json").read_text())["memory"] == learner.results["memory"]

    assert cli.main(["forget", str(workdir), "--task", "walls"]) == 0
    learner = Learner.load(workdir)
    assert len(learner.classify(images_of(data, "walls")[:1], top=99)[0]["top"]) == 3
    assert learner.learn(data / "tiles")["scores"][-1][2] == 100


@pytest.mark.parametrize("classifier", ["memory", slow("heads")])
def test_three_kinds_share_a_stream_and_resume_bit_for_bit(
    data, stream, tmp_path, monkeypatch, quick_runs, classifier
):
    asked = [
        (p, "Which colour?", p.parent.name) for p in sorted((data / "tiles/train").rglob("*.png"))
    ]
    tasks = [data / "walls", stream / "a", asked, data / "flags"]
    whole, images = (
        Learner(config(classes__classifier=classifier), tmp_path / "whole"),
        images_of(data, "walls"),
    )
    seen = []
    for task in tasks:
        whole.learn(task)
        seen.append(whole.classify(images))
    assert whole.results["kinds"] == ["classification", "retrieval", "vqa", "classification"]
    assert whole.results["memory_bytes"] <= 50_000 and whole.results["memory"]["anchors"]
    assert whole.fingerprint != Learner(config()).fingerprint
    if classifier == "memory":
        assert seen[0] == seen[1] == seen[2]

    def stop():
        raise KeyboardInterrupt

    interrupt_at(monkeypatch, 9, stop)
    settings, stops = config(classes__classifier=classifier, checkpoint__every_steps=2), 0
    for task in tasks:
        try:
            Learner(settings, tmp_path / "cut").learn(task)
        except KeyboardInterrupt:
            stops += 1
            with_own_step(Learner(settings, tmp_path / "cut")).learn(task)
    assert stops == 1
    assert_same_state(last_checkpoint(tmp_path / "whole"), last_checkpoint(tmp_path / "cut"))


def test_the_heads_with_replay_forget_less_than_fine_tuning_and_survive_an_export(
    data, tmp_path, quick_runs
):
    ours, plain = (learner_of(data, method=method, **HEADS) for method in ("comem", "finetune"))
    assert ours.results["scores"][0][0] == plain.results["scores"][0][0] == 100
    assert ours.results["forgetting"] < 10 < 30 < plain.results["forgetting"]
    assert "classifier_bytes" in ours.results["memory"] and ours.results["memory"]["anchors"] == 16

    ours.export(tmp_path / "model")
    listed = json.loads((tmp_path / "model/classes.json").read_text())
    exported, images = Learner(config(backbone=str(tmp_path / "model"))), images_of(data, "walls")
    cosines = exported.embed_images(images) @ exported.embed_texts(listed["prompts"].values()).T
    names = np.array(list(listed["prompts"]))[cosines.argmax(axis=1)]
    assert listed["classifier"] == "heads"
    assert names.tolist() == [record["label"] for record in ours.classify(images)]


@pytest.mark.parametrize(
    "method",
    [
        "joint",
        "er",
        "lwf",
        "gaussian",
        *map(slow, ["ewc", "wise_ft", "zscl", "cclip", "pair_distill"]),
    ],
)
def test_the_general_rivals_learn_classes(data, quick_runs, method):
    settings = {"data__root": str(data), "data__tasks": "walls,flags", "memory__budget_mb": 1.0}
    results = Learner(config(method=method, **HEADS, **settings)).learn_stream()
    assert max(results["scores"][0]) > max(results["zero_shot"])
    if method in ("joint", "er", "gaussian", "pair_distill"):
        assert results["scores"][-1][0] > 70  # it has kept the first task


@pytest.mark.slow
@pytest.mark.parametrize("teacher", ["previous", "ema", "initial"])
def test_tuned_trunks_learn_classes_through_the_heads(data, tmp_path, teacher):
    learner = learner_of(
        data, tmp_path / "run", tune="lora", train__epochs=8, teacher__kind=teacher
    )
    assert (
        learner.results["scores"][0][0] == 100 and not learner.results["memory"]["classifier_bytes"]
    )
    images = images_of(data, "flags")
    assert Learner.load(tmp_path / "run").classify(images) == learner.classify(images)


def test_rail_keeps_each_embedding_within_the_budget(data, tmp_path, quick_runs, caplog):
    learner, images = learner_of(data, tmp_path / "run", method="rail"), images_of(data, "walls")
    assert learner.results["last"] == 100 and learner.results["memory_bytes"] == 80 * 64 * 2
    assert Learner.load(tmp_path / "run").classify(images) == learner.classify(images)
    small = learner_of(data, method="rail", memory__budget_mb=0.003).results
    assert small["memory_bytes"] <= 3000 and small["last"] > 90 and "Only 23 of" in caplog.text


def test_the_built_in_scenes(quick_runs):
    results = Learner(load_config("classification:smoke", {"report": False})).learn_stream()
    assert results["kinds"] == ["classification"] * 4 and results["memory_bytes"] <= 20_000
    assert results["last"] > 2 * np.mean(results["zero_shot"])


def classifier_of(learner):
    return learner._run.model.classes.classifier


def test_a_folder_that_is_learned_again_with_a_class_more_counts_no_image_twice(
    data, tmp_path, quick_runs
):
    folder = shutil.copytree(data / "walls", tmp_path / "walls")
    learner = learner_of(tmp_path, tasks=["walls"])
    shutil.copytree(data / "tiles/train/lime_tile", folder / "train/lime_tile")
    for _ in range(2):
        learner.learn(folder, name=f"walls {_}")
    assert [n for domain in classifier_of(learner).domains for n in domain.counts] == [10] * 5


def test_one_image_of_a_new_class_does_not_make_everything_familiar(workdir, data):
    learner = Learner.load(workdir)
    learner.learn([(picture("tiles", "lime", 0), "lime tile")])
    others = [path for path in images_of(data, "tiles") if "lime" not in path.parent.name]
    assert all(record["unfamiliar"] for record in learner.classify(others))


def test_ids_and_spellings_that_meet_earlier_ones_are_pointed_out(quick_runs, caplog):
    learner = Learner(config())
    for domain, names in (("walls", ["0", "red"]), ("flags", ["0", "Red"])):
        learner.learn(
            [(picture(domain, COLOURS[domain][n % 2], n), names[n % 2]) for n in range(6)]
        )
    assert "The ids '0' are taken" in caplog.text and "'Red' differ from earlier" in caplog.text


def test_forgetting_a_task_names_what_other_tasks_lose(workdir, capsys):
    Learner.load(workdir).learn(
        [(picture("walls", "red", n), "red wall") for n in (9998, 9997)], name="more"
    )
    assert cli.main(["forget", str(workdir), "--task", "more"]) == 0
    said = capsys.readouterr().out
    assert "are gone with it: red wall." in said and "The other classes of walls have lost" in said
    memory = Learner.load(workdir).results["memory"]
    assert memory["classes"] == memory["concepts"] == 7


@pytest.mark.parametrize(
    ("flags", "says"),
    [
        ("learn {run} --data {data}/tiles --config.classes.classifier=heads", "cannot change that"),
        (
            "learn {new} --start-from {run} --data {stream}/a --config.memory.budget_mb=0.01",
            "too much of",
        ),
    ],
)
def test_what_a_classifier_rules_out_is_refused(workdir, data, stream, capsys, flags, says):
    places = {"run": workdir, "new": workdir.parent / "new", "data": data, "stream": stream}
    assert cli.main([word.format(**places) for word in flags.split()]) == 1
    assert says in capsys.readouterr().err


def test_a_branch_does_not_take_another_run_with_the_same_weights_for_itself(workdir, data, capsys):
    learner_of(data, other := workdir.parent / "other", tasks=["flags", "walls"])
    flags = ["learn", other, "--start-from", workdir, "--data", data / "tiles"]
    assert cli.main(list(map(str, flags))) == 1 and "already holds a run" in capsys.readouterr().err


def test_a_task_that_the_heads_began_is_finished_by_them(data, tmp_path, monkeypatch, quick_runs):
    def stop():
        raise KeyboardInterrupt

    interrupt_at(monkeypatch, 4, stop)
    with pytest.raises(KeyboardInterrupt):
        learner_of(data, tmp_path, tasks=["walls"], checkpoint__every_steps=2, **HEADS)
    learner = Learner.load(tmp_path, overrides={"classes.classifier": "memory"})
    assert learner.learn(data / "walls")["scores"] == [[100]] and classifier_of(learner) is None
