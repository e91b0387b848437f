"""`comem check`, and runs on data as people have it."""

import json
import os
import shutil

import pytest

from comem_jax import Learner, UserError, check_data, cli
from comem_jax.data.scenes.captioned import scene_task
from comem_jax.data.streams.sources import Stream
from comem_jax.runs.checking import report_text
from tests.data.writers import picture, put, put_images, put_tar, table
from tests.support import python, quick_config

pytestmark = pytest.mark.usefixtures("quick_runs")


CHINESE = {"red": "红色", "blue": "蓝色", "green": "绿色", "circle": "圆形", "square": "方形"}


@pytest.fixture
def root(tmp_path):
    put_images(tmp_path / "shop", range(20))
    put(tmp_path / "shop/copy.jpg", picture(0))
    train = [(f"{n}.jpg", f"a red cup {n}") for n in range(16)]
    train += [
        ("copy.jpg", "a red cup 0"),
        ("1.jpg", "cups " * 99),
        ("2.jpg", "cup"),
        ("gone.jpg", "x"),
    ]
    put(tmp_path / "shop/train.csv", table([("image", "caption"), *train]))
    put(tmp_path / "shop/test.csv", "image;text\n17.jpg;a\n18.jpg;b\nleak.jpg;c")
    put(tmp_path / "shop/leak.jpg", picture(3))
    put(tmp_path / "wrong/train.csv", "photo,words\n")
    return tmp_path


def test_check_counts_what_is_there_and_goes_on_past_a_bad_task(root):
    shop, wrong = check_data(root, quick_config())
    assert shop == {
        "name": "shop",
        "format": "csv",
        "kind": "retrieval",
        "unseen": {"images": 0, "captions": 0},
        "splits": {
            "train": {"images": 17, "captions": 19},
            "val": {"images": 0, "captions": 0},
            "test": {"images": 3, "captions": 3},
        },
        "duplicates": {"images": 1, "captions": 1},
        "overlap": {"val": 0, "test": 1},
        "skipped": [f"{root}/shop/gone.jpg: missing"],
        "ignored": {"Images not read, as no caption was found for them": 2},
        "truncated_share": 1 / 19,
        "triplet_share": 17 / 19,
        "notes": [
            "Images not read, as no caption was found for them: 2 (16.jpg, 19.jpg).",
            "Test images with a copy in train, which flatters the scores: 1.",
        ],
        "error": None,
    }
    assert "Found: 'photo', 'words'" in wrong["error"]


def test_check_reports_on_labels_and_on_answers(tmp_path):
    for name in "abc":
        put_images(tmp_path / name, range(4))
    said = "image,statement,label\n0.jpg,Red,1\n0.jpg,red,0\n1.jpg,red,0\n1.jpg,big,0"
    put(tmp_path / "a/train.csv", said)
    put(tmp_path / "a/test.csv", "image,positive,negative\n2.jpg,red,blue")
    for name, answers in (("b", ("Two", "2")), ("c", ("red", "blue"))):
        rows = [(f"{n}.jpg", "What?", answer) for n, answer in enumerate((*answers, "2", "red"))]
        for split, some in (("train", rows[:2]), ("test", rows[2:])):
            put(tmp_path / f"{name}/{split}.csv", table([("image", "question", "answer"), *some]))
    a, b, c = check_data(tmp_path, quick_config())
    assert (a["true_share"], a["contradictions"]) == ({"train": 0.25, "test": 0.5}, 1)
    assert [(r["answers"], r["unanswerable_share"]) for r in (b, c)] == [(1, 0.5), (2, 0)]
    assert "25.0% of train" in report_text(a) and "2 images, 2 questions" in report_text(b)
    json.dumps([a, b, c])


@pytest.mark.slow
def test_the_command_fails_with_one_message_where_a_run_would_stop(root, capsys):
    put(root / "wrong/train.csv", "photo,légende\n")
    in_ascii = os.environ | {"PYTHONIOENCODING": "ascii"}
    process = python("-m", "comem_jax", "check", root, "--config=retrieval:smoke", env=in_ascii)
    assert process.returncode == 1 and "Traceback" not in process.stderr
    assert "would stop at: wrong" in process.stderr and "gone.jpg: missing" in process.stdout

    shutil.move(root / "shop", odd := root / "a\x1b[2Jb")
    assert cli.main(["check", str(odd), "--config=retrieval:smoke"]) == 0
    assert "\x1b" not in "".join(capsys.readouterr())
    strict = ["--config=retrieval:smoke", "--config.data.max_skipped_share=0", "--json"]
    assert cli.main(["check", str(odd), *strict]) == 1
    assert "1 of 21" in json.loads(capsys.readouterr().out)[0]["error"]


def test_check_stops_where_a_run_does(root):
    [report] = check_data(root / "shop", quick_config(evaluate__split="val"))
    with pytest.raises(UserError) as stop:
        Learner(quick_config(evaluate__split="val")).learn(root / "shop")
    assert report["error"] == str(stop.value)


def test_learn_refuses_a_folder_in_which_check_finds_several_tasks(tmp_path):
    for name in ("hats", "mugs"):
        put_images(tmp_path / name, [0])
        put(tmp_path / name / "0.txt", name)
    put(tmp_path / "socks.zip", "")
    hats, _ = check_data(tmp_path, quick_config())
    assert "Files in no task" in hats["notes"][0] and "(socks.zip)" in report_text(hats)
    with pytest.raises(UserError, match=r"holds 2 tasks \(hats, mugs\).*data\.one_task=true"):
        Learner(quick_config()).learn(tmp_path)


def test_check_takes_a_table_in_memory_and_finds_its_split():
    rows = [{"image": picture(n), "text": "a cup", "set": "train"} for n in range(3)]
    rows += [{"image": picture(3), "text": "a hat", "set": "test"}, rows[0] | {"image": b"x"}]
    [report] = check_data(rows, quick_config())
    assert [counts["images"] for counts in report["splits"].values()] == [3, 0, 1]
    assert report["skipped"] == ["The table, row 4: not an image"] and "1 of 5" in report["error"]


def test_a_bad_later_task_stops_the_run_before_any_training(root):
    learner = Learner(quick_config(root))
    with pytest.raises(UserError, match="no caption column"):
        learner.learn_stream()
    assert learner.results["stages"] == []


def test_chinese_shards_without_a_split_are_learned_scored_and_remembered(tmp_path, stream, caplog):
    for n, (image, [caption, _], *_) in enumerate(
        scene_task("studio", train=60, val=0, test=0).train
    ):
        text = "".join(CHINESE.get(word, "") for word in caption.split()) + "图" * n
        put_tar(tmp_path / f"zh/{n:05}.tar", [(f"{n}.png", image.read_bytes()), (f"{n}.txt", text)])
    learner = Learner(quick_config())
    learner.learn(tmp_path / "zh")
    assert "0% of the captions give a triplet" in caplog.text and "cannot read 100%" in caplog.text
    results = learner.learn(stream / "b")
    assert results["statistics"][1]["loss/distillation"] > 0
    assert learner.evaluate(tmp_path / "zh")["mR"] == results["scores"][1][0]


def test_supplied_triplets_and_a_growing_schema_reach_the_memory_and_outlive_a_restart(
    stream, tmp_path
):
    for name, relation in (("a", "orbits"), ("b", "shades")):
        task = Stream(quick_config(stream).data).read(name)
        rows = [
            {
                "image": str(image),
                "caption": captions,
                "triplets": [[f"p{n % 2}", relation, f"q{n % 2}"]],
            }
            for n, (image, captions, *_) in enumerate(task.train)
        ]
        put(tmp_path / f"{name}.json", rows)
    config = quick_config(concepts__dynamic_schema=True, gate__confidence=0.1, memory__budget_mb=1)
    Learner(config, tmp_path / "run").learn(tmp_path / "a.json")
    learner = Learner.load(tmp_path / "run")
    learner.learn(tmp_path / "b.json")
    method = learner._run.method
    names = [relation.name for relation in method.extractor.relations]
    assert [{names[r] for r in e.edges[:, 1]} for e in method.memory.episodes] == [
        {"orbits"},
        {"shades"},
    ]
