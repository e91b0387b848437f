"""A split is taken from a column, a folder or a name only where that is what it means."""

import json

import pyarrow
import pyarrow.parquet
import pytest

from comem_jax import UserError
from comem_jax.data.reading import ReadOptions
from comem_jax.data.sources import Stream, reopen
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
