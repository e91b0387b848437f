import io
import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from comem_jax import UserError
from comem_jax.data.images import decode_image
from comem_jax.data.in_memory import as_examples
from comem_jax.data.jsonl import read_jsonl
from comem_jax.data.pairs import Pairs
from comem_jax.data.stream import read_stream, read_task

GOOD = b'{"image": "x.png", "captions": ["a cat"]}\n'


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("manifests")
    for name in "xyz":
        Image.new("RGB", (4, 4)).save(folder / f"{name}.png")
    return folder


CAPTIONS = st.lists(st.text(min_size=1).map(str.strip).filter(bool), min_size=1, max_size=3)


@given(
    rows=st.dictionaries(st.sampled_from("xyz"), CAPTIONS),
    ending=st.sampled_from(["\n", "\r\n", "\n \n"]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig"]),
    escaped=st.booleans(),
)
def test_what_is_written_is_read_back(folder, rows, ending, encoding, escaped):
    lines = [
        json.dumps({"image": f"{k}.png", "captions": v}, ensure_ascii=escaped)
        for k, v in rows.items()
    ]
    (folder / "m.jsonl").write_bytes(ending.join(lines).encode(encoding))
    assert {e.image.stem: list(e.captions) for e in read_jsonl(folder / "m.jsonl")} == rows


@given(
    st.binary(max_size=40) | st.text(alphabet='{}[]":,\\imagecptons.x', max_size=40).map(str.encode)
)
def test_any_line_is_read_or_refused_by_number(folder, line):
    (folder / "m.jsonl").write_bytes(GOOD + line)
    try:
        assert read_jsonl(folder / "m.jsonl")[0].captions[0] == "a cat"
    except UserError as error:
        assert "m.jsonl, line " in str(error)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b"{", "not JSON"),
        (b"[1]", "not a JSON object"),
        (b'{"filepath": "x.png"}', r"has \['filepath'\]"),
        (b'{"image": 3, "captions": "a"}', "not a path"),
        (b'{"image": "x.png", "captions": [1]}', "not a list of strings"),
        (b'{"image": "x.png", "captions": [" "]}', "no caption"),
        (b'{"image": "x.png", "captions": ["\\ud800"]}', "surrogate"),
        (b'{"image": "gone.png", "captions": "a"}', "gone.png does not exist"),
        (b'{"image": "x.png", "captions": "caf\xe9"}', "not UTF-8"),
        pytest.param(b"[" * 100_000, "recursion", id="nested"),
    ],
)
def test_a_bad_line_is_named_with_its_cause(folder, line, cause):
    (folder / "m.jsonl").write_bytes(GOOD + line)
    with pytest.raises(UserError, match=f"m.jsonl, line 2: .*{cause}"):
        read_jsonl(folder / "m.jsonl")


def test_rows_that_share_an_image_are_its_captions(folder):
    (folder / "m.jsonl").write_bytes(GOOD + b'{"image": ".\\\\x.png", "captions": "a pet"}')
    assert read_jsonl(folder / "m.jsonl") == [(folder / "x.png", ("a cat", "a pet"))]


def test_a_stream_is_sorted_unless_named(stream):
    assert [task.name for task in read_stream(stream)] == ["a", "b", "c"]
    assert [task.name for task in read_stream(stream, ["c", "a"])] == ["c", "a"]
    assert read_task(stream / "b/val.jsonl").name == "b"


def test_a_wrong_root_says_what_would_work(stream, tmp_path):
    (tmp_path / "half").mkdir()
    (tmp_path / "half/train.jsonl").write_text(
        json.dumps({"image": str(stream / "a/images/val-0.png"), "captions": "x"})
    )
    for arguments, message in [
        ((stream, ["a", "d"]), "no task named d. Choose from: a, b, c"),
        ((stream / "a",), "single task. Set data.root=.* and data.tasks=a"),
        ((stream / "nowhere",), "not a folder"),
        ((tmp_path,), "half has no test examples"),
    ]:
        with pytest.raises(UserError, match=message):
            read_stream(*arguments)


def test_images_come_upright_and_over_white(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6  # turned a quarter
    Image.new("RGBA", (4, 2), (0, 0, 0, 0)).save(tmp_path / "x.png", exif=exif)
    image = decode_image(tmp_path / "x.png")
    assert (image.size, image.getpixel((0, 0))) == ((2, 4), (255, 255, 255))


@pytest.mark.parametrize("kept", [0, 30, 200])
def test_a_truncated_image_is_named(tmp_path, kept):
    buffer = io.BytesIO()
    Image.effect_noise((64, 64), 50).save(buffer, "PNG")
    (tmp_path / "x.png").write_bytes(buffer.getvalue()[:kept])
    with pytest.raises(UserError, match=r"x\.png is damaged"):
        decode_image(tmp_path / "x.png")


def test_rows_in_memory_take_arrays_and_pillow_images_alike():
    pixels = np.random.default_rng(0).integers(256, size=(5, 6, 3), dtype=np.uint8)
    [example] = as_examples([(pixels, "one"), (Image.fromarray(pixels), ["two", "three"])])
    assert example.captions == ("one", "two", "three")
    np.testing.assert_array_equal(decode_image(example.image), pixels)
    for row, message in [
        ((pixels / 255, "x"), "uint8"),
        ((pixels, []), "needs a caption"),
        (pixels, "not a pair"),
        ((3, "x"), "not int"),
    ]:
        with pytest.raises(UserError, match=message):
            as_examples([row])


@given(counts=st.lists(st.integers(1, 3), min_size=1, max_size=40), size=st.integers(1, 50))
def test_an_epoch_has_every_image_once_with_a_caption_of_its_own(counts, size):
    owners = np.repeat(np.arange(len(counts)), counts)
    pairs = Pairs(
        np.arange(len(counts))[:, None], owners[:, None], np.arange(len(owners)), np.array(counts)
    )
    batches = [pairs.batch(rows, size) for rows in pairs.epoch(size, np.random.default_rng(0))]
    assert len(batches) == pairs.batch_count(size)
    assert all(len(b.mask) == size and (b.images == b.texts).all() for b in batches)
    assert sorted(i for b in batches for i in b.images[b.mask, 0]) == list(range(len(counts)))
