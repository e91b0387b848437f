"""Segmentation as a user meets it: learning masks in turn, resuming, scoring and `segment`."""

import json
import shutil
import signal

import numpy as np
import pytest
from PIL import Image

from comem_jax import Learner, UserError, cli, load_config
from comem_jax.common.trees import named_arrays
from tests.support import QUICK, assert_same_state, interrupt_at, last_checkpoint, with_own_step

pytestmark = pytest.mark.usefixtures("quick_runs")

COLOURS = {
    "grass": (30, 160, 40),
    "road": (90, 90, 90),
    "water": (20, 60, 220),
    "sand": (230, 210, 120),
    "lava": (220, 30, 20),
}
SIZE = (96, 48)  # not the backbone's, and not square


def picture(rng, things, size=SIZE):
    """Upright stripes of those things, and each pixel's position among them."""
    order, cuts = rng.permutation(len(things)), np.arange(1, len(things)) / len(things)
    columns = order[np.searchsorted(cuts + rng.uniform(-0.1, 0.1), np.linspace(0, 1, size[0]))]
    values = np.tile(columns, (size[1], 1))
    pixels = np.array([COLOURS[thing] for thing in things])[values] + rng.normal(
        0, 8, (*values.shape, 3)
    )
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8)), values


def write_task(folder, things, classes=None):
    """Whatever of the `things` is not among the `classes` is background."""
    rng, classes = np.random.default_rng(len(folder.name)), classes or things
    numbers = np.array([classes.index(thing) if thing in classes else 0 for thing in things])
    for split, count in (("train", 24), ("test", 8)):
        for kind in ("images", "masks"):
            (folder / split / kind).mkdir(parents=True)
        for index in range(count):
            image, values = picture(rng, things)
            mask = numbers[values].astype(np.uint8)
            mask[:3] = 255
            image.save(folder / split / f"images/{index}.png")
            Image.fromarray(mask).save(folder / split / f"masks/{index}.png")
    (folder / "classes.txt").write_text("\n".join(classes))
    return folder


def config(root="", **changes):
    settings = QUICK | {"data.root": str(root), "train.epochs": 10, "memory.budget_mb": 0.1}
    return load_config("segmentation:smoke", settings | {"loss.generator": 0} | changes)


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("masks")
    write_task(root / "a", ["grass", "road"])
    write_task(root / "bb", ["water", "road", "sand"])
    return root


@pytest.fixture(scope="module")
def workdir(root, tmp_path_factory):
    Learner(config(root), workdir := tmp_path_factory.mktemp("run")).learn_stream()
    return workdir


def test_replay_keeps_the_classes_that_fine_tuning_loses(root, workdir):
    kept = Learner.load(workdir).results
    lost = Learner(config(root, method="finetune")).learn_stream()
    assert kept["metrics"] == ["mIoU"] * 2 and min(kept["scores"][-1]) > 80
    assert lost["scores"][0][0] > 80 and lost["scores"][1][0] < 50
    assert 0 < kept["memory_bytes"] <= 100_000


def test_a_name_that_comes_again_is_one_class_and_one_node(workdir):
    learner = Learner.load(workdir)
    assert learner.mask_classes == ["grass", "road", "water", "sand"]
    assert learner.results["memory"]["concepts"] == 4
    assert learner.fingerprint == Learner.load(workdir, after=0).fingerprint
    for episode in learner._run.method.memory.episodes:
        assert set(episode.anchor_images) == {5}


def test_the_scores_are_scikit_learns_on_the_masks_that_a_user_gets(root, workdir):
    metrics, learner = pytest.importorskip("sklearn.metrics"), Learner.load(workdir)
    names, paths = np.array(["water", "road", "sand"]), sorted(root.glob("bb/test/images/*"))
    taken = np.array(learner.mask_classes)[np.stack(learner.segment(paths))]
    true = np.stack([Image.open(path.parents[1] / "masks" / path.name) for path in paths])
    true, taken = names[true[true != 255]], taken[true != 255]
    each = 100 * metrics.jaccard_score(true, taken, labels=names, average=None)
    expected = {"mIoU": each.mean(), "pixel accuracy": 100 * metrics.accuracy_score(true, taken)}
    expected |= {f"IoU/{name}": score for name, score in zip(names, each, strict=True)}
    assert learner.evaluate(root / "bb") == pytest.approx(expected, abs=0.02)
    assert learner.results["details"][1][-1] == pytest.approx(expected, abs=0.02)


@pytest.mark.parametrize("step", [pytest.param(7, marks=pytest.mark.slow), 41])
def test_stopped_in_a_task_it_ends_the_same(root, workdir, tmp_path, monkeypatch, step):
    interrupt_at(monkeypatch, step, lambda: signal.raise_signal(signal.SIGTERM))
    with pytest.raises(KeyboardInterrupt):
        Learner(config(root), tmp_path).learn_stream()
    assert with_own_step(Learner.load(tmp_path)).learn_stream() == Learner.load(workdir).results
    assert_same_state(last_checkpoint(tmp_path), last_checkpoint(workdir))


def test_new_classes_come_out_of_the_background_and_old_ones_stay_out_of_it(tmp_path):
    things, learner = ["grass", "road", "water"], Learner(config())
    learner.learn(write_task(tmp_path / "one", things, ["background", "road"]))
    results = learner.learn(write_task(tmp_path / "next", things, ["background", "water"]))
    scores = learner.evaluate(
        write_task(tmp_path / "whole", things, ["background", "road", "water"])
    )
    assert min(scores.values()) > 70, scores
    assert results["forgetting"] < 10  # water is background to the first task, as its masks say


def test_another_domains_background_is_not_given_to_old_classes(workdir, tmp_path):
    learner = Learner.load(workdir, after=1)
    learner.save(tmp_path / "run")
    learner.learn(write_task(tmp_path / "fire", ["sand", "lava"], ["background", "lava"]))
    image, values = picture(np.random.default_rng(0), ["sand", "lava"])
    names = np.array(learner.mask_classes)[learner.segment([image])[0]]
    assert (names == np.array(["background", "lava"])[values]).mean() > 0.9
    old, _ = picture(np.random.default_rng(0), ["grass", "road"])
    assert learner.segment([old], ["background", "lava"])[0].mean() < 0.05


def test_masks_are_upright_and_of_each_images_own_size(workdir, tmp_path):
    learner, (image, values) = (
        Learner.load(workdir),
        picture(np.random.default_rng(0), ["grass", "road"], (150, 70)),
    )
    exif = Image.Exif()
    exif[274] = 6
    image.transpose(Image.Transpose.ROTATE_90).save(tmp_path / "turned.png", exif=exif)
    plain, turned, dot = learner.segment([image, tmp_path / "turned.png", image.resize((1, 1))])
    assert (plain == values).mean() > 0.9 and (plain == turned).all() and dot.shape == (1, 1)
    [chosen] = learner.segment([image], labels=["Road", "grass"])
    assert (chosen == 1 - values).mean() > 0.9


def test_a_backbone_that_crops_still_gives_every_pixel_a_class(tiny, workdir, monkeypatch):
    rules = tiny.image_rules
    monkeypatch.setattr(type(rules), "resizing", rules.resizing._replace(resize=rules.size))
    learner = Learner.load(workdir)
    image, values = picture(np.random.default_rng(1), ["grass", "road"], (200, 64))
    assert (learner.segment([image])[0] == values).mean() > 0.9


def test_the_command_writes_masks_overlays_and_names(root, workdir, tmp_path, capsys):
    images = shutil.copytree(root / "a/test/images", tmp_path / "in/deep").parent
    Image.open(images / "deep/0.png").save(images / "deep/0.jpg")
    command = ["segment", str(workdir), "--images", str(images), "--out", str(tmp_path / "out")]
    assert cli.main(command) == 0
    out, learner = tmp_path / "out", Learner.load(workdir)
    assert (out / "classes.txt").read_text().split() == learner.mask_classes
    np.testing.assert_array_equal(
        Image.open(out / "deep/1.png"), *learner.segment([images / "deep/1.png"])
    )
    assert {"0.jpg.png", "0.png.png"} < {path.name for path in out.glob("deep/*")}
    assert Image.open(out / "overlays/deep/1.jpg").width == SIZE[0]
    assert cli.main(command) == 1 and "not an empty folder" in capsys.readouterr().err


@pytest.mark.slow
def test_other_kinds_and_the_decoder_leave_each_other_as_they_are(root, workdir, stream, tmp_path):
    learner = Learner.load(workdir, overrides={"data.kind": "", "train.epochs": 1})
    learner.save(tmp_path)
    before = named_arrays(learner._run.model.task_heads)
    scores = learner.learn(stream / "a", name="captions")["scores"]
    np.testing.assert_equal(named_arrays(learner._run.model.task_heads), before)
    fingerprint = learner.fingerprint
    assert scores[2][:2] == scores[1][:2]
    learner.learn(root / "a")
    assert learner.fingerprint == fingerprint != Learner.load(workdir).fingerprint
    assert cli.main(["memory", str(tmp_path), "--sample", "20"]) == 0
    assert cli.main(["audit", str(tmp_path)]) == cli.main(["report", str(tmp_path)]) == 0


def test_a_forgotten_class_leaves_no_name_and_no_anchor(workdir, tmp_path):
    copy = shutil.copytree(workdir, tmp_path / "run")
    assert cli.main(["forget", str(copy), "--concept", "sand"]) == 0
    before, after = Learner.load(workdir), Learner.load(copy)
    assert (
        "sand" not in json.dumps(last_checkpoint(copy).facts) + (copy / "results.json").read_text()
    )
    assert after.results["memory"]["anchors"] < before.results["memory"]["anchors"]


def test_mistakes_are_named(root, workdir):
    learner, image = Learner.load(workdir), root / "a/test/images/0.png"
    for call, message in (
        (lambda: learner.segment(image), "a list of images"),
        (lambda: learner.segment([image], ["road", "Road"]), "one class"),
        (lambda: Learner.load(workdir, after=0).segment([image]), "no segmentation task"),
        (lambda: Learner(config(method="er")).learn(root / "a"), "cannot protect its head"),
        (lambda: Learner(config(tune="lora")).learn(root / "a"), "tune=head"),
    ):
        with pytest.raises(UserError, match=message):
            call()
