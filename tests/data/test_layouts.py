"""Finding the tasks, their files, their images and their splits."""

import shutil

import pytest

from comem_jax import UserError
from comem_jax.data.reading import ReadOptions
from comem_jax.data.streams.sources import Stream, reopen
from comem_jax.data.task_reader import read_task
from tests.data import writers
from tests.data.test_formats import WRITERS
from tests.data.writers import picture, put, put_images, put_tar, table
from tests.support import quick_config

DATA = {"train": {0: ["a"], 3: ["d"]}, "val": {1: ["b"]}, "test": {2: ["c"]}}


def manifest(path, numbers, pattern="{}.jpg"):
    return put(path, table([("image", "caption"), *((pattern.format(n), n) for n in numbers)]))


def stream_of(root, tasks=""):
    stream = Stream(quick_config(root, data__tasks=tasks).data)
    return [stream.read(name) for name in stream.names]


def captions(examples):
    return {caption for example in examples for caption in example.texts}


@pytest.mark.parametrize("writer", WRITERS)
def test_a_dataset_is_one_task_alone_and_one_of_several_in_a_folder(tmp_path, writer):
    for name in ("b", "a"):
        (tmp_path / name).mkdir()
        getattr(writers, writer)(tmp_path / name, DATA)
    put(tmp_path / "summary.csv", "x,y")
    assert [task.name for task in stream_of(tmp_path)] == ["a", "b"]
    assert [task.name for task in stream_of(tmp_path, "b,a,b")] == ["b", "a", "b"]
    [task] = stream_of(tmp_path / "a")
    assert task.name == ("2017" if writer == "redcaps" else "a")
    assert captions([*task.train, *task.val, *task.test]) == set("abcd")
    assert captions(reopen(task.source).test) == captions(task.test)


def test_files_are_tasks_and_each_finds_its_own_images(tmp_path):
    for offset, name in enumerate(("hats", "shoes")):
        manifest(tmp_path / f"{name}.csv", [0])
        put(tmp_path / f"{name}_images/0.jpg", picture(offset))
    found = {task.name: task.train[0].image.read_bytes() for task in stream_of(tmp_path)}
    assert found == {"hats": picture(0), "shoes": picture(1)}
    with pytest.raises(UserError, match=r"no task named socks\. Choose from: hats, shoes"):
        stream_of(tmp_path, "hats,socks")
    with pytest.raises(UserError, match=r"both hats\.csv and shoes\.csv"):
        read_task(tmp_path)


@pytest.mark.parametrize(
    "pattern",
    [
        "{}.jpg",
        "{}",
        "jpg/{}.jpg",
        "C:\\Users\\me\\set\\jpg\\{}.jpg",
        "/old/{}.jpg",
        "d/shop/jpg/{}.jpg",
    ],
)
def test_images_are_found_below_the_task_but_never_beside_it(tmp_path, pattern):
    put_images(tmp_path / "shop/jpg", [0, 1])
    path = manifest(tmp_path / "shop/annotations/all.csv", [0, 1], pattern)
    for given in (path, tmp_path / "shop"):
        assert [e.image.read_bytes() for e in read_task(given, whole=True).test] == [
            picture(0),
            picture(1),
        ]

    (tmp_path / "other").mkdir()
    shutil.move(tmp_path / "shop/jpg", tmp_path / "other")
    with pytest.raises(UserError, match=r"has none\. Give their folder with data\.images"):
        read_task(path)
    assert read_task(path, ReadOptions(images=str(tmp_path / "other"))).train[0].image.read_bytes()


def test_two_folders_with_the_same_names_go_by_split_or_are_refused(tmp_path):
    for offset, split in enumerate(("train", "test")):
        manifest(tmp_path / f"{split}.csv", [0])
        put(tmp_path / f"{split}/0.jpg", picture(offset))
    task = read_task(tmp_path)
    assert [task.train[0].image.read_bytes(), task.test[0].image.read_bytes()] == [
        picture(0),
        picture(1),
    ]
    path = manifest(tmp_path / "all.csv", [0])
    with pytest.raises(UserError, match=r"Choose with data\.images"):
        read_task(path)
    assert read_task(path, ReadOptions(images=str(tmp_path / "test"))).train[
        0
    ].image.read_bytes() == picture(1)


@pytest.mark.parametrize("missing", [[], [1]])
@pytest.mark.parametrize("one_file", [False, True])
def test_no_split_is_given_the_images_of_another(tmp_path, one_file, missing):
    rows = {"train": [0, 1, 2, 3], "test": [0, 1, 2]}
    put_images(tmp_path / "pics/train", rows["train"])
    for number in set(rows["test"]) - set(missing):
        put(tmp_path / f"pics/test/{number}.jpg", picture(9))
    listed = [(f"{n}.jpg", "x", split) for split in rows for n in rows[split]]
    for name in ["all"] if one_file else rows:
        own = [row for row in listed if name in ("all", row[2])]
        put(tmp_path / f"{name}.csv", table([("image", "text", "split"), *own]))
    task = read_task(tmp_path)
    assert [{e.image.folder.name for e in part} for part in (task.train, task.test)] == [
        {"train"},
        {"test"},
    ]


def test_one_list_may_span_folders_and_suffixes(tmp_path):
    put_images(tmp_path / "train2014", [0, 1])
    put_images(tmp_path / "val2014", [2])
    put(tmp_path / "train2014/3.png", picture(3))
    task = read_task(manifest(tmp_path / "all.csv", range(4), "{}"), whole=True)
    assert [e.image.read_bytes() for e in task.test] == [picture(n) for n in range(4)]


LOOSE = {  # manifests, then the captions of train and test, and a note
    "test inside all": ({"all.csv": "0123", "test.csv": "3"}, "012", "3", "not trained on: 1"),
    "test in a folder": ({"train.csv": "01", "test/l.csv": "3"}, "01", "3", "Images are in"),
    "a second train": (
        {"train.csv": "0", "train_2.csv": "1", "test.csv": "3"},
        "0",
        "3",
        "train_2",
    ),
    "camel case": ({"trainSet.csv": "01", "testSet.csv": "3"}, "01", "3", ""),
    "labels beside": ({"captions.csv": "01"}, "1", "0", ""),
    "shards": (
        {"train-0-of-2-a1.csv": "0", "train-1-of-2-f3.csv": "1", "test.csv": "3"},
        "01",
        "3",
        "",
    ),
}


@pytest.mark.parametrize("case", LOOSE)
def test_manifests_win_over_litter_and_nothing_is_dropped_in_silence(tmp_path, case):
    files, train, test, note = LOOSE[case]
    put_images(tmp_path, range(4))
    for name, content in {
        "yolo/0.txt": "0 0.5",
        "yolo/0.png": "",
        "test.jpg": "",
        "meta.csv": "a,b\n1,2",
    }.items():
        put(tmp_path / name, content)
    put_tar(tmp_path / "images.tar", [("0.jpg", picture(0))])
    for name, numbers in files.items():
        manifest(tmp_path / name, numbers)
    [task] = stream_of(tmp_path)
    assert (captions(task.train), captions(task.test)) == (set(train), set(test))
    assert note in " ".join(task.origin.notes) and "meta.csv" in " ".join(task.origin.notes)


def test_two_years_of_coco_are_not_shards_of_one(tmp_path):
    writers.coco(tmp_path, DATA)
    folder = tmp_path / "annotations"
    shutil.copy(folder / "captions_train2017.json", folder / "captions_train2014.json")
    with pytest.raises(UserError, match="either could be the train split"):
        read_task(tmp_path)


@pytest.mark.parametrize("name", ["scene_text", "labels", "eval", "train", "train_stations"])
def test_a_task_may_have_any_name(tmp_path, name):
    for each in ("bus", name):
        writers.jsonl(tmp_path / "folders" / each, DATA)
        put_images(tmp_path / "files", [0])
        manifest(tmp_path / f"files/{each} photos.csv", [0])
    assert [task.name for task in stream_of(tmp_path / "folders")] == ["bus", name]
    assert len(stream_of(tmp_path / "files")) == 2


def test_a_made_split_survives_moving_reordering_and_growth(tmp_path):
    def splits(folder, numbers):
        put_images(folder, numbers)
        task = read_task(manifest(folder / "all.csv", numbers))
        assert "by a hash of their names" in task.origin.notes[0]
        return [captions(part) for part in (task.train, task.val, task.test)]

    first, second = splits(tmp_path / "a", range(300)), splits(tmp_path / "b", range(400, -1, -1))
    assert all(before <= after for before, after in zip(first, second, strict=True))
    assert sum(map(len, first)) == 300 and all(20 <= len(part) <= 40 for part in first[1:])


@pytest.mark.parametrize("count", range(1, 9))
def test_a_tiny_task_keeps_something_to_train_on(tmp_path, count):
    put_images(tmp_path, range(count))
    task = read_task(manifest(tmp_path / "all.csv", range(count)))
    assert task.train and bool(task.test) == (count > 1)


def test_redcaps_and_tic_are_streams_by_year(tmp_path):
    for year in (2018, 2017):
        writers.redcaps(tmp_path / "redcaps", {"train": {year: [str(year)]}}, year)
        put_images(tmp_path / "tic/images", [year, year + 9])
        for split, number in (("train", year), ("test", year + 9)):
            rows = [("path", "caption"), (f"images/{number}.jpg", f"{split} {year}")]
            put(tmp_path / f"tic/{split}_batch_{year}.csv", table(rows, delimiter="\t"))
    for folder in (
        "train/2014",
        "train/201602/0",
        "train/2017",
        "eval/retrieval/2017",
        "eval/other/2017",
    ):
        put_tar(
            tmp_path / "datacomp" / folder / "00000000.tar",
            [("x.jpg", picture(0)), ("x.txt", folder)],
        )

    def found(name, tasks=""):
        return {
            t.name: (captions(t.train), captions(t.test)) for t in stream_of(tmp_path / name, tasks)
        }

    assert found("redcaps") == {year: ({year}, set()) for year in ("2017", "2018")}
    assert found("tic", "2017-2018") == {
        "2017-2018": ({"train 2017", "train 2018"}, {"test 2017", "test 2018"})
    }
    years = found("datacomp")
    assert set.union(*years.pop("2014-2016")) == {"train/2014", "train/201602/0"}
    assert years == {"2017": ({"train/2017"}, {"eval/retrieval/2017"})}


@pytest.mark.parametrize(
    ("name", "message"),
    [("all.zip", "Unpack all.zip"), ("all.ods", "Save all.ods as CSV"), ("x.md", "It has: x.md")],
)
def test_a_folder_with_nothing_to_read_says_what_it_has(tmp_path, name, message):
    put(tmp_path / name, "x")
    (tmp_path / "loop").symlink_to(tmp_path)
    with pytest.raises(UserError, match=message):
        stream_of(tmp_path)
