"""A table in memory gives the task that the same table in a file would."""

import io
from types import SimpleNamespace

import numpy as np
import pyarrow
import pytest
from PIL import Image

from comem_jax import Learner, UserError
from comem_jax.data.in_memory import table_task
from comem_jax.data.reading import ReadOptions
from comem_jax.data.screening import screened
from tests.data.writers import picture, put_images
from tests.support import decode_image, quick_config


class NAType:
    """Stands in for pandas' missing value, which has no truth value."""

    def __bool__(self):
        raise TypeError


class DataFrame:
    """The part of pandas' interface that is used."""

    index, columns = SimpleNamespace(names=[None]), ()

    def __init__(self, records):
        self.columns, self._records = list(records[0]), records

    def itertuples(self, index, name):
        return (tuple(NAType() if v is None else v for v in r.values()) for r in self._records)


class Dataset:
    """The part of a Hugging Face dataset's interface that is used."""

    column_names, features = (), None

    def __init__(self, records):
        self.format, self._table = {"type": None}, pyarrow.Table.from_pylist(records)

    def with_format(self, kind):
        return SimpleNamespace(iter=self._table.to_batches)


def opened(number):
    return Image.open(io.BytesIO(picture(number, "PNG")))


def contents(examples):
    return [(decode_image(e.image).getpixel((0, 0)), *e.texts) for e in examples]


def expected(number, *captions):
    return (opened(number).getpixel((0, 0)), *captions)


@pytest.mark.parametrize(
    "frame",
    [
        list,
        DataFrame,
        Dataset,
        pyarrow.Table.from_pylist,
        lambda records: {name: [record[name] for record in records] for name in records[0]},
    ],
)
def test_every_kind_of_table(frame):
    rows = [
        (0, "a", "train"),
        (1, None, "train"),
        (0, "b", "train"),
        (2, "c", "train"),
        (2, "d", "test"),
    ]
    records = [
        {"Photo": {"bytes": picture(n, "PNG"), "path": None}, "Title": text, "Set": split}
        for n, text, split in rows
    ]
    task = table_task(frame(records))
    assert contents(task.train) == [expected(0, "a", "b")]
    assert contents(task.test) == [expected(2, "d")]
    assert task.origin.skipped == ("The table, row 1: no caption",)


def test_every_kind_of_image_in_a_column_of_any_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for number in (0, 1):
        opened(number).save(f"{number}.png")
    images = ["0.png", tmp_path / "1.png", picture(2, "PNG"), opened(3), np.asarray(opened(4))]
    records = [{"shot": image, "text": np.array(["a", "b"])} for image in [*images, b"junk"]]
    task = screened(table_task(records))
    assert contents(task.train) == [expected(number, "a", "b") for number in range(5)]
    assert task.origin.skipped == ("The table, row 5: not an image",) and not task.test


def test_the_settings_for_files_apply(tmp_path):
    put_images(tmp_path / "below", [7])
    options = ReadOptions(
        images=str(tmp_path), image_column="id", caption_column="says", label_column="ok"
    )
    [example] = table_task([{"id": np.int64(7), "says": "A", "ok": np.False_}], options).train
    assert example.image.read_bytes() == picture(7) and example.targets[0].true is False


def test_a_datasets_classes_are_read_by_name():
    dataset = Dataset([{"image": "x.jpg", "question": "Which?", "answer": n} for n in (1, -1)])
    dataset.features = {"answer": SimpleNamespace(names=["red", "blue"], int2str=None)}
    task = table_task(dataset)
    assert [answers.given for answers in task.train[0].targets] == [("blue",)]
    assert len(task.origin.skipped) == 1


def test_a_dict_of_tables_gives_the_splits():
    parts = {
        "train": [{"image": opened(0), "text": "a"}],
        "validation": Dataset([{"image": picture(1, "PNG"), "text": "b"}]),
    }
    task = table_task(parts)
    assert contents(task.train + task.test) == [expected(0, "a"), expected(1, "b")]


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ([{"image": "x.jpg", "price": 3}], "row 0: no caption column. Found: 'image', 'price'"),
        ({"image": "x.jpg", "text": "a"}, "a list for each column"),
        ({"shoes": DataFrame([{"image": "x.jpg", "text": "a"}])}, "'shoes' is not a split"),
        (
            [{"image": "x.jpg", "text": "a"}, {"image": "x.jpg", "pos": "a", "neg": "b"}],
            "two tasks",
        ),
        ([{"image": None, "text": "a"}], "no image with a caption.*row 0: no image"),
    ],
)
def test_mistakes_are_named(table, message):
    with pytest.raises(UserError, match=message):
        table_task(table)


def test_a_learner_takes_tables_as_it_takes_rows():
    rows = [(opened(number * 3), f"a wall, number {number}") for number in range(12)]
    records = [{"image": image, "caption": caption} for image, caption in rows]
    learner = Learner(quick_config(method="finetune", train__epochs=1))
    results = learner.learn(DataFrame(records[:6]), test=iter(records[6:]))
    scores = learner.evaluate(rows[6:])
    assert learner.evaluate(DataFrame(records[6:])) == scores
    assert results["scores"][-1] == pytest.approx([scores["mR"]])
