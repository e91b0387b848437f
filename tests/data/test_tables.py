"""The same rows give the same examples, however the table was saved."""

import csv

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from comem_jax import UserError
from comem_jax.data.reading import ReadOptions
from comem_jax.data.task_reader import read_task
from tests.data.writers import put, put_images, table

ROWS = [(0, "NA"), (1, "null"), (0, 'a "café", open;\nlate | €5'), (2, "007"), (2, "[sic]")]
EXPECTED = {0: ("NA", ROWS[2][1]), 1: ("null",), 2: ("007", "[sic]")}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tables")
    put_images(folder / "img", range(3))
    return folder


def read(folder, text, name="t.csv", **options):
    task = read_task(put(folder / name, text), ReadOptions(**options), whole=True)
    return {int(image.name[4:-4]): captions for image, captions, *_ in task.train}


@settings(max_examples=300)
@given(
    delimiter=st.sampled_from(",\t;|"),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "cp1252"]),
    ending=st.sampled_from(["\n", "\r\n", "\r"]),
    header=st.sampled_from([("image", "caption"), (" File Name ", "TEXT"), ("filePath", "Title")]),
    title=st.sampled_from(["", "sep=;\n", "Our photos, May\n\n", '"Title",,\n,,\n']),
    blank=st.sampled_from([[], [()], [("", "", "")]]),
    slash=st.sampled_from("/\\"),
    order=st.permutations(range(3)),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    name=st.sampled_from(["t.csv", "t.TSV", "t.txt"]),
)
def test_every_way_to_save_a_table(
    folder, delimiter, encoding, ending, header, title, blank, slash, order, quoting, name
):
    rows = [(*header, "id"), *((f"img{slash}{n}.jpg", text, n) for n, text in ROWS)]
    rows = [[row[column] for column in order] for row in rows]
    rows = [*rows[:2], *blank, *rows[2:], *blank]
    text = title + table(rows, delimiter=delimiter, quoting=quoting, lineterminator="\n")
    assert read(folder, text.replace("\n", ending).encode(encoding), name) == EXPECTED


@pytest.mark.parametrize(
    ("text", "captions"),
    [
        ("img/0.jpg\ta cat, asleep", ["a cat, asleep"]),
        ("image,caption\nimg/0.jpg,a cat, asleep", ["a cat, asleep"]),
        ('image,caption\nimg/0.jpg,"Stop" on a sign', ['"Stop" on a sign']),
        ('image , caption\n"img/0.jpg" , "a, b" ', ["a, b"]),
        ("image,caption\nimg/0.jpg,a\nimage,caption\n./img/0.jpg,b,,", ["a", "b"]),
        ("""image,raw\nimg/0.jpg,"['a', ""it's""]" """, ["a", "it's"]),
        ("image,caption\nimg/0.jpg,['a dog' 'a cat']", ["a dog", "a cat"]),
        ("image;caption\nimg/0.jpg;('a', 'b')", ["a", "b"]),
        ('image_name|comment_number|comment\nimg/0.jpg|0|"a ""big"" dog"', ['a "big" dog']),
        ("image_name|comment_number|comment|n\nimg/0.jpg|0|a dog|7", ["a dog"]),
        ("image,caption_1,caption 2,caption_3\nimg/0.jpg,a,,c", ["a", "c"]),
        ("id,image,caption,year\n7,img/0.jpg,a mug, with a lid,2012", ["a mug, with a lid"]),
        ("image,caption,,\nimg/0.jpg,a mug, with a lid,", ["a mug, with a lid"]),
        ('image,caption\nimg/0.jpg,"{""text"": [""a"", ""b""]}"', ["a", "b"]),
        ("image,caption\nimg/0.jpg,{1: 2} on a board", ["{1: 2} on a board"]),
        ("Our shop\nTitle;Main Shot\na mug;img/0.jpg", ["a mug"]),
    ],
)
def test_what_has_one_sensible_reading_is_read(folder, text, captions):
    assert read(folder, text) == {0: tuple(captions)}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("Photos\npic_id;words\n1;a", "line 2: no image column. Found: 'pic_id', 'words'"),
        ("image,price\nimg/0.jpg,a,b,c", "line 1: no caption column. Found: 'image', 'price'"),
        ("image,caption,Caption\nimg/0.jpg,a,b", "line 1: 'caption' and 'Caption' are one name"),
        ("image,caption,id\n\nimg/0.jpg,a,b,1", "line 3: has 4 cells, and the header 3"),
        ('image,caption\nimg/0.jpg,"a\nimg/1.jpg,b', "line 2: a quote opens"),
        ('image,caption\nimg/0.jpg,"a\nimg/1.jpg,b"', "line 2: a quote opens"),
        ("image,caption,id\nimg/0.jpg,a, b, 1", "line 2: has 4 cells, and the header 3"),
        (",".join(f"c{n}" for n in range(130)), "no image column.*'c99' and 30 more"),
        ("Price,Shot\n3,img/0.jpg", "line 1: no caption column. Found: 'Price', 'Shot'"),
        ("\n\n", "is empty"),
        ("image,caption\n", "has no image with a caption"),
        ("image,caption\nhttps://example.invalid/9.jpg,a", "download them first"),
    ],
)
def test_what_is_ambiguous_is_refused_with_its_line_and_cause(folder, text, message):
    with pytest.raises(UserError, match=f"t.csv.*{message}"):
        read(folder, text)


def test_columns_and_the_encoding_can_be_named(folder):
    text = "图片,标题,描述,text\nimg/0.jpg,红色,裙子,x".encode("gb18030")
    named = {"image_column": "图片", "encoding": "gb18030"}
    assert read(folder, text, **named, caption_column="标题,描述") == {0: ("红色", "裙子")}
    with pytest.raises(UserError, match=r"no column 'tittle'\. Found: '图片'"):
        read(folder, text, **named, caption_column="tittle")


def test_a_remark_in_a_column_without_a_name_is_not_read_and_that_is_said(folder):
    task = read_task(put(folder / "t.csv", "image,caption,\nimg/0.jpg,a mug,checked"), whole=True)
    assert task.train[0].texts == ("a mug",)
    assert "without a name are not read, first in t.csv, line 2." in task.origin.notes[0]


def test_a_choice_between_columns_is_said_and_an_empty_cell_is_counted(folder):
    path = put(folder / "t.csv", "image,title,caption\nimg/0.jpg,a,b\nimg/1.jpg,a\n,a,b")
    task = read_task(path, whole=True)
    assert "captions are in 'caption', not 'title'" in task.origin.notes[0]
    assert task.origin.skipped == (f"{path}, line 3: no caption", f"{path}, line 4: no image")
