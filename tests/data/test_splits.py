"""A split is taken from a column, a folder or a name only where that is what it means."""

import json

import pyarrow
import pyarrow.parquet
import pytest

from comem_jax import UserError
from comem_jax.data.reading import ReadOptions
from comem_jax.data.streams.sources import Stream, read_one_task, reopen
from comem_jax.data.task_reader import read_task
from tests.data.test_layouts import captions, manifest, stream_of
from tests.data.writers import picture, put, put_images, put_tar, table
from tests.support import quick_config


def sides(path, **options):
    """The captions of train and of test, and the notes. Nothing is held out by a hash."""
    task = read_task(path, ReadOptions(held_out_share=0, **options))
    train, test = ("".join(sorted(captions(part))) for part in (task.train, task.test))
    return train, test, " ".join(task.origin.notes)


def with_columns(path, **columns):
    count = len(next(iter(columns.values())))
    put_images(path.parent, range(count))
    columns = {"image": [f"{n}.jpg" for n in range(count)], **columns}
    columns["caption"] = list(map(str, range(count)))
    rows = list(zip(*columns.values(), strict=True))
    if path.suffix == ".parquet":
        pyarrow.parquet.write_table(pyarrow.table(columns), path)
    elif path.suffix == ".csv":
        put(path, table([columns, *rows]))
    else:
        put(path, "\n".join(json.dumps(dict(zip(columns, row, strict=True))) for row in rows))
    return path


@pytest.mark.parametrize("suffix", [".csv", ".jsonl", ".parquet"])
@pytest.mark.parametrize(
    ("values", "train", "test", "note"),
    [
        (["Train", "train", "TEST"], "01", "2", "in the column 'fold'"),
        ([None, None, "test"], "01", "2", "in the column 'fold'"),
        (["train", "test", "spare"], "012", "", "but also 'spare'"),
        (["train", "bus", "train"], "012", "", ""),
        (["val", "val", "val"], "012", "", ""),
        (["dev", "test", "dev"], "012", "", "nothing to train on"),
        (["training", None, "test"], "01", "2", "in the column 'fold'"),
        (["trainval", "trainval", "holdout"], "01", "2", "in the column 'fold'"),
    ],
)
def test_a_column_of_split_names_is_the_split(tmp_path, suffix, values, train, test, note):
    found = sides(with_columns(tmp_path / f"all{suffix}", fold=values))
    assert found[:2] == (train, test) and note in found[2] and bool(note) == bool(found[2])


def test_the_split_column_can_be_chosen_or_turned_off(tmp_path):
    path = with_columns(tmp_path / "all.csv", old=["train", "test"], new=["test", "train"])
    with pytest.raises(UserError, match=r"Both 'old' and 'new'.*data\.split_column"):
        read_task(path)
    assert sides(path, split_column="New")[:2] == ("1", "0")
    assert sides(path, split_column="none")[:2] == ("01", "")
    with pytest.raises(UserError, match="no column 'nwe'"):
        sides(path, split_column="nwe")


def test_files_that_are_splits_win_over_a_column_with_a_note(tmp_path):
    with_columns(tmp_path / "train.csv", origin=["train", "val"])
    put_images(tmp_path, [2])
    manifest(tmp_path / "test.csv", [2])
    train, test, notes = sides(tmp_path)
    assert (train, test) == ("01", "2") and "'origin' has the names of splits" in notes


def test_absolute_paths_go_with_a_split_column(tmp_path):
    put_images(tmp_path / "pictures", range(2))
    rows = [(tmp_path / f"pictures/{n}.jpg", n, split) for n, split in enumerate(("train", "test"))]
    path = put(tmp_path / "task/all.csv", table([("image", "caption", "split"), *rows]))
    assert sides(path)[:2] == ("0", "1")


@pytest.mark.parametrize("in_a_shard", [False, True])
@pytest.mark.parametrize(
    ("folders", "test"),
    [
        (["train", "test"], "1"),
        (["x/train/cups", "x/Test/cups"], "1"),
        (["train/a/b", "test/a/b"], "1"),
        (["dev", "test"], ""),
        (["beakers", "test tubes"], ""),
        (["test/cups", "test/hats"], ""),
        (["train2014", "val2014"], ""),
    ],
)
def test_the_folders_that_images_are_in_are_splits_by_their_whole_name(
    tmp_path, folders, test, in_a_shard
):
    files = [(f"{folder}/{n}.jpg", picture(n)) for n, folder in enumerate(folders)]
    if in_a_shard:
        texts = [(f"{folder}/{n}.txt", str(n)) for n, folder in enumerate(folders)]
        put_tar(tmp_path / "0.tar", files + texts)
    else:
        rows = [(put(tmp_path / name, content), n) for n, (name, content) in enumerate(files)]
        put(tmp_path / "metadata.csv", table([("file_name", "text"), *rows]))
    found = sides(tmp_path)
    assert found[1] == test and ("the folders that the images are in" in found[2]) == bool(test)
    assert sides(tmp_path, split_column="none")[:2] == ("01", "")


@pytest.mark.parametrize(
    ("folders", "test", "note"),
    [
        (["10_beakers", "10_test tubes"], "", "'10_test tubes' is not taken for a split"),
        (["train stations", "test tubes"], "", "'test tubes' is not taken"),
        (["x_ray", "blood_test"], "", "'blood_test' is not taken"),
        (["train_images", "test_images"], "1", ""),
        (["train/test_tubes", "test/test_tubes"], "1", ""),
        (["train", "test hard"], "1", "'test hard' is taken for the test split"),
        (["maps train", "maps test"], "1", ""),
        (["photos", "test_new"], "1", "'test_new' is taken for the test split"),
        (["train2017", "val2017"], "1", "val serves"),
        (["maps", "maps_test"], "1", "'maps_test' is taken for the test split"),
        (["train_clean", "test_final"], "1", "'test_final' is taken for the test split"),
    ],
)
def test_a_split_word_inside_a_longer_name_needs_a_counterpart(tmp_path, folders, test, note):
    for number, folder in enumerate(folders):
        put_images(tmp_path / folder, [number])
        put(tmp_path / folder / f"{number}.txt", str(number))
    found = sides(tmp_path)
    assert found[:2] == ("0" if test else "01", test)
    assert note in found[2] and bool(note) == bool(found[2])


def row(number, **more):
    return {"image": f"{number}.jpg", "caption": str(number), **more}


@pytest.mark.parametrize(
    "records",
    [
        [row(0), row(1, set="test")],
        [row(1, set="test"), row(0)],
        [row(0, source="web"), row(1, set="test")],
        [row(0, meta={"split": "train"}), row(1, meta={"split": "test"})],
        [row(0, meta={"size": 1}), row(1, meta={"set": "test"})],
        [row(1, meta={"set": "test"}), row(0)],
        [
            {"image": f"{n}.jpg", "ann": {"caption": str(n), "subset": split}}
            for n, split in enumerate(("train", "test"))
        ],
    ],
)
def test_the_split_may_be_nested_or_only_in_some_records(tmp_path, records):
    put_images(tmp_path, range(2))
    put(tmp_path / "all.jsonl", "\n".join(map(json.dumps, records)))
    assert sides(tmp_path)[:2] == ("0", "1")


@pytest.mark.parametrize("kind", ["coco", "shard", "shard with texts", "parquet", "train.csv"])
def test_the_split_may_be_among_the_facts_on_an_image(tmp_path, kind):
    splits = list(enumerate(("train", "test")))
    if kind == "coco":
        put_images(tmp_path, range(2))
        images = [{"id": n, "file_name": f"{n}.jpg", "split": split} for n, split in splits]
        texts = [{"image_id": n, "caption": str(n)} for n, _ in splits]
        put(tmp_path / "all.json", json.dumps({"images": images, "annotations": texts}))
    elif kind == "parquet":
        rows = [row(n, image={"bytes": picture(n), "path": f"{s}/{n}.jpg"}) for n, s in splits]
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "all.parquet")
    elif kind == "train.csv":
        rows = [(put(tmp_path / f"{split}/{n}.jpg", picture(n)), n) for n, split in splits]
        put(tmp_path / kind, table([("image", "caption"), *rows]))
    else:
        members = [(f"{n}.jpg", picture(n)) for n, _ in splits]
        members += [(f"{n}.json", json.dumps({"caption": str(n), "split": s})) for n, s in splits]
        members += [(f"{n}.txt", str(n)) for n, _ in splits if "texts" in kind]
        put_tar(tmp_path / "0.tar", members)
    assert sides(tmp_path)[:2] == ("0", "1")
    assert sides(tmp_path, split_column="none")[:2] == ("01", "")


def test_a_folder_that_may_be_a_split_is_noted_and_not_denied(tmp_path):
    names = [f"{folder}/{n}.jpg" for folder in ("train2017", "val2017") for n in range(5)]
    rows = [(put(tmp_path / name, picture(n)), n) for n, name in enumerate(names)]
    notes = " ".join(
        read_task(put(tmp_path / "all.csv", table([("image", "caption"), *rows]))).origin.notes
    )
    assert "'val2017'" in notes and "hash" in notes and "has no held-out split" not in notes


def put_parts(root, names):
    """A table, a shard or a folder of text files for each name. Its caption is its position."""
    for n, name in enumerate(names):
        if name.endswith(".tar"):
            put_tar(root / name, [(f"{n}.jpg", picture(n)), (f"{n}.txt", str(n))])
        elif name.endswith(".csv"):
            put_images(root, [n])
            manifest(root / name, [n])
        else:
            put_images(root / name, [n])
            put(root / name / f"{n}.txt", str(n))


@pytest.mark.parametrize(
    "names",
    [
        ["my train.csv", "final test.csv"],
        ["products.csv", "products test.csv"],
        ["captions.csv", "held out test.csv"],
        ["train.csv", "test copy.csv", "all.csv"],
        ["cc3m-000.tar", "val-coco-000.tar"],
        ["photos", "test_new"],
        ["train", "test_hard"],
        [".", "test_hard"],
    ],
)
def test_a_name_that_is_likely_held_out_is_not_trained_on(tmp_path, names):
    put_parts(tmp_path, names)
    learned = read_one_task(tmp_path, quick_config().data, ReadOptions())
    [checked] = stream_of(tmp_path)
    for task in (learned, checked):
        assert (captions(task.train), captions(task.test)) == ({"0"}, {"1"})
        assert "is taken for the" in " ".join(task.origin.notes)


@pytest.mark.parametrize("suffix", ["", ".csv"])
def test_a_streams_test_sets_go_with_their_tasks(tmp_path, suffix):
    names = ["maps", "maps_test", "shoes", "shoes_test", "test tubes"]
    put_parts(tmp_path, [name + suffix for name in names])
    maps, shoes, tubes = stream_of(tmp_path)
    found = [(captions(t.train), captions(reopen(t.source).test)) for t in (maps, shoes)]
    assert found == [({"0"}, {"1"}), ({"2"}, {"3"})]
    assert "'test tubes' is a task of its own" in " ".join(tubes.origin.notes)

    (tmp_path / f"maps{suffix}").rename(tmp_path / ".deleted")
    stream = Stream(quick_config(tmp_path).data, {"maps": maps.source})
    assert stream.names == ["maps", "shoes", "test tubes"]


def test_a_test_folders_stray_files_are_counted(tmp_path):
    put_parts(tmp_path, ["maps", "maps_test", "shoes"])
    put(tmp_path / "maps_test/notes.md", "x")
    stream = Stream(quick_config(tmp_path).data)
    assert "maps_test/notes.md" in " ".join(stream.read("maps").origin.notes) and not stream.notes


def test_a_split_by_question_says_what_it_costs_and_can_be_kept(tmp_path):
    put_images(tmp_path, range(2))
    for split, asked in {"train": ["0a", "0b", "0c", "1d"], "test": ["0e"]}.items():
        rows = [(f"{image}.jpg", question, "yes") for image, question in asked]
        put(tmp_path / f"{split}.csv", table([("image", "question", "answer"), *rows]))
    train, test, notes = sides(tmp_path)
    assert (train, test) == ("d", "e") and "75.0% of the" in notes and "keep_splits=true" in notes
    train, test, notes = sides(tmp_path, keep_splits=True)
    assert (train, test) == ("abcd", "e") and "both trained on and held out: 1" in notes


def test_a_table_for_each_task_and_split_outlives_the_deletion_of_a_finished_task(tmp_path):
    put_images(tmp_path / "images", range(4))
    for number, name in enumerate(("maps_train", "maps_test", "trainShoes", "testShoes")):
        manifest(tmp_path / f"{name}.csv", [number])
    tasks = {task.name: task for task in stream_of(tmp_path, "maps,Shoes")}
    found = [(captions(t.train), captions(reopen(t.source).test)) for t in tasks.values()]
    assert found == [({"0"}, {"1"}), ({"2"}, {"3"})]

    for file in tmp_path.glob("maps_*"):
        file.unlink()
    stream = Stream(quick_config(tmp_path).data, {"maps": tasks["maps"].source})
    assert stream.names == ["Shoes", "maps"] and stream.to_score("maps") is None
    assert captions(stream.read("Shoes").train) == {"2"}


@pytest.mark.parametrize(
    ("names", "count"),
    [
        (["captions", "captions_test"], 1),
        (["all", "test_set"], 1),
        (["00000", "00001"], 1),
        (["task01", "task02"], 2),
        (["test tubes", "train stations"], 2),
    ],
)
def test_tables_side_by_side_are_splits_shards_or_tasks(tmp_path, names, count):
    put_images(tmp_path, range(2))
    for number, name in enumerate(names):
        manifest(tmp_path / f"{name}.csv", [number])
    tasks = stream_of(tmp_path)
    assert len(tasks) == count and sum(len(t.train) + len(t.test) for t in tasks) == 2
