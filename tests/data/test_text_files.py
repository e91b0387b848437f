"""Encodings, gzipped tables and workbooks, with the limits on what they unpack to."""

import gzip
import json
import re
import sys
import zipfile

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from comem_jax import UserError
from comem_jax.data.files.text_files import read_lines
from comem_jax.data.formats import workbook
from comem_jax.data.reading import Reading, ReadOptions
from comem_jax.data.task_reader import read_task
from tests.data.benchmark_writers import tasks_at
from tests.data.writers import put, put_images, put_workbook
from tests.support import python

HEADER = ("image", "caption")


def captions(path, **options):
    return [list(e.texts) for e in read_task(path, ReadOptions(**options), whole=True).train]


@settings(max_examples=200)
@given(
    text=st.text(st.characters(exclude_categories=["Cs"], exclude_characters="\0\r\ufeff")),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-32"]),
)
@example('<meta charset="windows-1252">Größe', "utf-8")
@example('<?xml version="1.0" encoding="ISO-8859-1"?>café', "utf-8")
@example("GIF89a is a format", "utf-8")
def test_unicode_is_read_as_it_is_and_without_a_warning(folder, text, encoding):
    path, reading = put(folder / "t.txt", text.encode(encoding)), Reading()
    assert "".join(read_lines(path, reading)) == text and not reading.notes


@settings(max_examples=100)
@given(
    words=st.lists(
        st.sampled_from(["café", "à", "Größe", "€5", "“so”", "año", "it\u2019s"]), min_size=1
    )
)
@example(['<meta charset="utf-8">', "café noir"])
def test_western_text_is_read_as_windows_1252(folder, words):
    path = put(folder / "t.txt", " ".join(words).encode("cp1252"))
    assert list(read_lines(path)) == [" ".join(words)]


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
@pytest.mark.parametrize("start", [65534, 65535, 65536, 400_000])
def test_the_first_accent_may_come_anywhere(folder, encoding, start):
    text = ("a cup\n" * 70_000)[:start] + "été\nend"
    assert "".join(read_lines(put(folder / "t.txt", text.encode(encoding)))) == text


def test_another_code_page_gets_one_warning_that_shows_a_caption(folder):
    path = put(folder / "t.csv", "image,caption\n0.jpg,červené boty\n1.jpg,řeka".encode("cp1250"))
    [warning] = (note for note in read_task(path).origin.notes if "data.encoding" in note)
    assert "t.csv" in warning and "'èervené boty'" in warning
    named = read_task(path, ReadOptions(encoding="cp1250"), whole=True)
    assert named.train[0].texts == ("červené boty",)
    assert "data.encoding" not in " ".join(named.origin.notes)


def test_a_file_for_each_image_does_not_give_a_warning_for_each(tmp_path):
    reading = Reading()
    for number in range(9):
        list(read_lines(put(tmp_path / f"{number}.txt", b"caf\xe9 noir"), reading))
    assert len(reading.notes) == 4 and reading.notes[-1] == "More files are not Unicode."


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("t.csv.gz", "image,caption\n0.jpg,café"),
        ("t.TSV.GZ", "0.jpg\tcafé"),
        ("t.jsonl.gz", json.dumps({"image": "0.jpg", "caption": "café"})),
        ("t.json.gz", json.dumps({"0.jpg": "café"})),
    ],
)
def test_a_gzipped_table_is_read_and_a_cut_one_is_refused(folder, name, text):
    content = gzip.compress(text.encode("cp1252"))
    assert captions(put(folder / name, content)) == [["café"]]
    with pytest.raises(UserError, match="not a whole gzip file"):
        captions(put(folder / name, content[:-6]))


def test_a_sheet_is_read_as_people_fill_it_in(folder):
    rows = [
        ("Our photos",),
        (),
        (None, *HEADER),
        (None, 0, 'a "cup",\nwide', "ask Jo"),
        (),
        (None, 1.0, 7),
    ]
    path = put_workbook(folder / "t.xlsx", Notes=[("Ask first",)], Photos=[*rows, (None, "2.jpg")])
    task = read_task(path, whole=True)
    assert [example.texts for example in task.train] == [('a "cup",\nwide',), ("7",)]
    assert task.origin.skipped == (f"{path}, sheet 'Photos', row 7: no caption",)
    assert re.search("not read: Notes.*without a name.*row 4", " ".join(task.origin.notes))


def test_a_sheet_that_declares_too_few_rows_loses_none(folder):
    whole = put_workbook(folder / "whole.xlsx", a=[HEADER, ("0.jpg", "a"), ("1.jpg", "b")])
    with zipfile.ZipFile(whole) as old, zipfile.ZipFile(folder / "t.xlsx", "w") as new:
        assert b'"A1:B3"' in old.read("xl/worksheets/sheet1.xml")
        for name in old.namelist():
            new.writestr(name, old.read(name).replace(b'"A1:B3"', b'"A1:B2"'))
    assert captions(folder / "t.xlsx") == [["a"], ["b"]]


def test_a_sheet_has_a_last_row(folder, monkeypatch):
    monkeypatch.setattr(workbook, "_LAST_ROW", 3)
    with pytest.raises(UserError, match="more than 3 rows"):
        captions(put_workbook(folder / "t.xlsx", a=[HEADER, (), (), ("0.jpg", "a")]))


def test_a_workbook_that_is_ambiguous_or_damaged_is_refused(folder):
    rows = [HEADER, ("0.jpg", "a")]
    with pytest.raises(UserError, match=r"several tables \('new', 'old'\)"):
        captions(put_workbook(folder / "t.xlsx", new=rows, old=rows))
    with pytest.raises(UserError, match="sheet 'a', row 1: no caption column"):
        captions(put_workbook(folder / "t.xlsx", a=[("image", "price"), ("0.jpg", 3)]))
    with pytest.raises(UserError, match="not a whole workbook"):
        captions(put(folder / "t.xlsx", b"PK"))


def put_second_choices(folder):
    put_workbook(folder / "products.xlsx", a=[HEADER, ("2.jpg", "old")])
    put(folder / "captions.csv.gz", gzip.compress(b"image,caption\n2.jpg,old"))
    put(folder / "urls.csv", "url,caption\nhttps://a.invalid/2.jpg,old")


@pytest.mark.parametrize("files", [{"captions.csv": "image,caption\n0.jpg,a"}, {"0.txt": "a"}])
def test_what_the_data_was_made_from_does_not_take_its_place(tmp_path, files):
    put_images(tmp_path, [0])
    for name, text in files.items():
        put(tmp_path / name, text)
    put_second_choices(tmp_path)
    [task] = tasks_at(tmp_path).values()
    assert [example.texts for example in task.train] == [("a",)]
    assert all(name in " ".join(task.origin.notes) for name in ("products.xlsx", "urls.csv"))


def test_a_list_of_addresses_above_the_tasks_leaves_them_a_stream(tmp_path):
    for name in ("maps", "shoes"):
        put_images(tmp_path / name, [0])
        put(tmp_path / name / "0.txt", "a")
    put_second_choices(tmp_path)
    assert list(tasks_at(tmp_path)) == ["maps", "shoes"]


def test_packed_tables_are_splits_and_tasks_by_their_names(tmp_path):
    one, stream = tmp_path / "one", tmp_path / "stream"
    put_images(one, range(3))
    put(one / "train.csv", "image,caption\n0.jpg,a")
    put(one / "val.csv.gz", gzip.compress(b"image,caption\n1.jpg,b"))
    put_workbook(one / "test.xlsx", a=[HEADER, ("2.jpg", "c")])
    task = read_task(one)
    assert [e.texts[0] for e in (*task.train, *task.val, *task.test)] == ["a", "b", "c"]
    put_images(stream, [0])
    put(stream / "maps.csv.gz", gzip.compress(b"image,caption\n0.jpg,a"))
    put_workbook(stream / "shoes.xlsx", a=[HEADER, ("0.jpg", "b")])
    assert list(tasks_at(stream)) == ["maps", "shoes"]


UNDER_A_CAP = """
import resource, sys, time
from pathlib import Path
import openpyxl
from comem_jax.data.task_reader import read_task
from comem_jax.common.errors import UserError

in_use = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (in_use + 40_000_000,) * 2)
start = time.process_time()
for name in sys.argv[1:]:
    try:
        read_task(Path(name))
    except UserError as error:
        print(error)
assert time.process_time() - start < 5
"""


@pytest.mark.skipif(sys.platform != "linux", reason="it caps memory as Linux does")
def test_a_file_that_unpacks_past_the_limit_is_refused_quickly_in_little_memory(tmp_path):
    block = b" " * 1_000_000
    files = [tmp_path / name for name in ("t.json.gz", "t.csv.gz", "t.xlsx")]
    for file in files[:2]:
        put(file, gzip.compress(block) * 1000)
    whole = put_workbook(tmp_path / "whole.xlsx", a=[HEADER])
    with zipfile.ZipFile(whole) as old, zipfile.ZipFile(files[2], "w", zipfile.ZIP_DEFLATED) as new:
        for name in old.namelist():
            with new.open(name, "w") as member:
                member.write(old.read(name))
                member.writelines([block] * 60 * name.endswith("workbook.xml"))
    process = python("-c", UNDER_A_CAP, *files)
    assert process.returncode == 0, process.stderr
    assert process.stdout.count("unpacks past the limit") == 3


def test_a_stray_byte_in_utf_8_is_refused_with_its_line(folder):
    path = put(folder / "t.txt", "café\n".encode() * 10 + b"it\x92s")
    with pytest.raises(UserError, match="line 11: is not utf-8"):
        list(read_lines(path))


def test_an_image_that_is_a_key_twice_keeps_both_captions(folder):
    path = put(folder / "t.json", '{"0.jpg": "a", "1.jpg": ["b"], "0.jpg": ["c", "d"]}')
    assert captions(path) == [["a", "c", "d"], ["b"]]
