"""Shards and folders of text files, as tools and people make them."""

import gzip
import json
import tarfile
import tracemalloc

import pyarrow
import pyarrow.parquet
import pytest

from comem_jax import UserError
from comem_jax.data.formats import tar_files
from comem_jax.data.reading import ReadOptions
from comem_jax.data.task_reader import read_task
from tests.data.test_formats import content
from tests.data.test_layouts import captions, manifest, stream_of
from tests.data.writers import picture, put, put_images, put_tar

BOTH = {picture(0): ["0"], picture(1): ["1"]}


def read(path, **options):
    return read_task(path, ReadOptions(**options), whole=True)


def shard(path, names):
    """Each member holds the picture, or the caption, of the last digit in its name."""

    def member(name):
        number = int([letter for letter in name if letter.isdigit()][-1])
        text = json.dumps({"width": 8}) if name.endswith("json") else str(number)
        return name, picture(number) if name.endswith(("jpg", "png")) else text

    put_tar(path, map(member, names.split()))
    return put(path, gzip.compress(path.read_bytes())) if path.suffix != ".tar" else path


@pytest.mark.parametrize("file", ["0.tar", "0.tar.gz", "0.tgz"])
@pytest.mark.parametrize(
    "names",
    [
        "1.jpg 0.jpg 0.txt 1.txt",
        "at.10.0.jpg at.10.0.txt at.10.1.jpg at.10.1.txt",
        "at.0.jpg at.1.jpg at.1.jpg.txt at.0.jpg.txt",
        "0.input.jpg 0.output.txt 0.json 1.input.jpg 1.output.txt",
        "0.jpg 0.txt 0.depth9.png 0.depth9.json 1.jpg 1.txt",
    ],
)
def test_members_find_their_sample_whatever_their_order_and_dots(tmp_path, file, names):
    shard(tmp_path / file, names)
    task = read(tmp_path)
    assert content(task.test) == content(task.test[::-1]) == BOTH and not task.origin.skipped


def test_a_name_that_comes_again_is_another_sample(tmp_path):
    members = [(key, picture(n), str(n)) for n, key in enumerate("aba")]
    put_tar(
        tmp_path / "0.tar", [m for k, i, t in members for m in ((f"{k}.jpg", i), (f"{k}.txt", t))]
    )
    assert [example.texts for example in read(tmp_path).test] == [("0",), ("1",), ("2",)]


def test_several_texts_in_a_sample_need_a_choice(tmp_path):
    shard(tmp_path / "0.tar", "s.0.jpg s.long1.txt s.short2.txt")
    with pytest.raises(UserError, match=r"caption_column to long1\.txt or short2\.txt"):
        read(tmp_path)
    task = read(tmp_path, caption_column="short2.txt")
    assert captions(task.test) == {"2"} and "1 (s.long1.txt)" in task.origin.notes[-1]


def test_plain_and_gzipped_shards_mix_and_a_kept_copy_is_read_once(tmp_path):
    for file, number in (("0.tar", 0), ("0.tar.gz", 0), ("1.tar.gz", 1)):
        shard(tmp_path / file, f"{number}.jpg {number}.txt")
    [task] = stream_of(tmp_path)
    assert len(task.train) + len(task.test) == 2 and "1 (0.tar.gz)" in task.origin.notes[-1]


def test_the_archive_that_folders_came_from_does_not_replace_them(tmp_path):
    for name in "ab":
        put_images(tmp_path / name, [0])
        put(tmp_path / name / "0.txt", name)
    for file in ("all.tar.gz", "a/a.tar.gz"):
        shard(tmp_path / file, "1.jpg 1.txt")
    assert [captions(task.train) for task in stream_of(tmp_path)] == [{"a"}, {"b"}]


@pytest.mark.parametrize(
    "spoil",
    [
        lambda tar: tar[:1536],
        lambda tar: tar[:700],
        lambda tar: gzip.compress(tar)[:-20],
        lambda tar: gzip.compress(tar)[:-8] + bytes(8),
    ],
)
def test_a_shard_that_is_cut_or_damaged_is_refused(tmp_path, spoil):
    path = shard(tmp_path / "0.tar", "0.jpg 0.txt")
    with pytest.raises(UserError, match=r"0\.tar: is not a whole tar file"):
        read(put(path, spoil(path.read_bytes())))


def test_a_second_archive_joined_to_the_first_is_not_lost(tmp_path):
    path = shard(tmp_path / "0.tar", "0.jpg 0.txt")
    with pytest.raises(UserError, match="goes on past its end"):
        read(put(path, path.read_bytes() * 2))


@pytest.mark.parametrize("kind", [tarfile.REGTYPE, tarfile.GNUTYPE_LONGNAME, tarfile.XHDTYPE])
def test_a_shard_that_unpacks_to_gigabytes_is_refused_by_its_header(tmp_path, kind):
    header = tarfile.TarInfo("0.jpg")
    header.size, header.type = 2**31, kind
    zeros = gzip.compress(bytes(2**20)) * 2**11
    path = put(tmp_path / "0.tar.gz", gzip.compress(header.tobuf(tarfile.GNU_FORMAT)) + zeros)
    tracemalloc.start()
    try:
        with pytest.raises(UserError, match="unpacks to more than the limit"):
            read(path)
        assert tracemalloc.get_traced_memory()[1] < 5_000_000
    finally:
        tracemalloc.stop()


def test_the_text_of_a_gzipped_shard_is_limited_too(tmp_path, monkeypatch):
    monkeypatch.setattr(tar_files, "MAX_TEXT", 1)
    with pytest.raises(UserError, match="limit of 1 bytes of text"):
        read(shard(tmp_path / "0.tgz", "0.jpg 0.txt 1.jpg 1.txt"))


@pytest.mark.parametrize("output", ["parquet", "webdataset", "files"])
def test_img2dataset_makes_one_task_whose_failed_downloads_stop_nothing(tmp_path, output):
    for n in range(2):
        rows = {
            "url": [f"https://example.invalid/{n}.jpg", "https://example.invalid/gone.jpg"],
            "key": [f"0000{n}0000", f"0000{n}0001"],
            "caption": [str(n), "gone"],
            "status": ["success", "failed_to_download"],
        }
        files = [(f"0000{n}0000.webp", picture(n)), (f"0000{n}0000.txt", str(n))]
        if output == "parquet":
            rows["webp"] = [picture(n), None]
        elif output == "webdataset":
            put_tar(tmp_path / f"0000{n}.tar", files)
        for name, held in files if output == "files" else ():
            put(tmp_path / f"0000{n}" / name, held)
        pyarrow.parquet.write_table(pyarrow.table(rows), tmp_path / f"0000{n}.parquet")
        put(tmp_path / f"0000{n}_stats.json", {})
    [task] = stream_of(tmp_path)
    assert content([*task.train, *task.test]) == BOTH and not task.origin.skipped
    if output == "parquet":
        assert "Rows left out because their download failed: 2." in task.origin.notes
    else:
        assert task.origin.format == {"files": "sidecar"}.get(output, output)


def test_tic_redcaps_is_a_stream_by_year_once_its_images_are_in_shards(tmp_path):
    for number, name in enumerate(
        f"{s}_batch_{y}" for y in (2017, 2018) for s in ("train", "test")
    ):
        shard(tmp_path / f"{name}__00000000.tar", f"{number}.jpg {number}.txt")
        manifest(tmp_path / f"{name}.csv", [number])
    found = {t.name: (captions(t.train), captions(t.test)) for t in stream_of(tmp_path)}
    assert found == {"2017": ({"0"}, {"1"}), "2018": ({"2"}, {"3"})}


@pytest.mark.parametrize(
    ("images", "texts"), [("images", "texts"), (".", "captions"), ("images/x", "captions/x")]
)
def test_captions_may_have_a_folder_of_their_own(tmp_path, images, texts):
    put_images(tmp_path / images, range(2))
    for number in range(2):
        put(tmp_path / texts / f"{number}.txt", str(number))
    [task] = stream_of(tmp_path)
    assert content([*task.train, *task.test]) == BOTH and not task.origin.ignored


def test_a_second_text_and_paragraphs_are_noted_and_can_be_read(tmp_path):
    put_images(tmp_path, [0])
    put(tmp_path / "0.txt", "Subject:\nA cup.\n\nLight:\n")
    put(tmp_path / "0.caption", "a cup")
    task = read(tmp_path)
    assert task.test[0].texts == ("Subject:", "A cup.", "Light:")
    for said in ("data.caption_column=caption", "data.whole_texts=true", "1 (0.caption)"):
        assert said in " ".join(task.origin.notes)
    assert read(tmp_path, whole_texts=True).test[0].texts == ("Subject: A cup. Light:",)
    assert read(tmp_path, caption_column="caption").test[0].texts == ("a cup",)
