"""Images look to the model as they do in a viewer, and bad ones are named and counted."""

import base64
import io
import os
import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageCms

from comem_jax import UserError
from comem_jax.data import images
from comem_jax.data.in_memory import as_image_source
from comem_jax.data.screening import admitted
from comem_jax.data.task_reader import read_task
from tests.data.writers import put, put_images, table
from tests.support import decode_image

GREYS = np.kron([[0, 60, 120], [180, 240, 255]], np.ones((16, 16))).astype(np.uint8)
COLOURS = np.stack([GREYS, GREYS[::-1], 255 - GREYS], axis=-1)
RGB, DEEP = Image.fromarray(COLOURS), GREYS.astype(np.uint16) * 257
ON_WHITE = COLOURS * (GREYS[..., None] / 255) + (255 - GREYS[..., None])


def turned(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return {"exif": exif}


def with_red_and_blue_swapped():
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = profile.replace(b"rXYZ", b"????").replace(b"bXYZ", b"rXYZ").replace(b"????", b"bXYZ")
    return {"icc_profile": swapped}


CASES = {
    "grey": (Image.fromarray(GREYS), "png", {}, GREYS[..., None]),
    "palette": (RGB.quantize(), "gif", {}, COLOURS),
    "palette with a hole": (
        Image.fromarray(GREYS).convert("P"),
        "png",
        {"transparency": 0},
        np.where(GREYS, GREYS, 255)[..., None],
    ),
    "RGBA": (Image.fromarray(np.dstack([COLOURS, GREYS])), "png", {}, ON_WHITE),
    "CMYK": (RGB.convert("CMYK"), "jpg", {"quality": 100}, COLOURS),
    "16-bit": (Image.fromarray(DEEP), "png", {}, GREYS[..., None]),
    "16-bit, big-endian": (Image.fromarray(DEEP.astype(">u2")), "tif", {}, GREYS[..., None]),
    "float": (Image.fromarray(GREYS / np.float32(255)), "tif", {}, GREYS[..., None]),
    "EXIF": (
        RGB.rotate(90, expand=True),
        "jpg",
        turned(6) | {"quality": 100, "subsampling": 0},
        COLOURS,
    ),
    "WebP": (RGB.rotate(180), "webp", turned(3) | {"lossless": True}, COLOURS),
    "profile": (Image.fromarray(COLOURS[..., ::-1]), "png", with_red_and_blue_swapped(), COLOURS),
    "bad profile": (RGB, "png", {"icc_profile": b"x" * 200}, COLOURS),
}


@pytest.mark.parametrize("case", CASES)
def test_an_image_looks_as_it_does_in_a_viewer(tmp_path, case):
    image, suffix, options, expected = CASES[case]
    image.save(path := tmp_path / f"x.{suffix}", **options)
    for source in (path, as_image_source(Image.open(path))):
        assert np.abs(np.asarray(decode_image(source), float) - expected).max() <= 3


# Red on the left and blue on the right, 64 by 32, with a tag that turns it clockwise.
HEIC = base64.b64decode(
    "AAAAHGZ0eXBoZWljAAAAAG1pZjFoZWljbWlhZgAAAchtZXRhAAAAAAAAACFoZGxyAAAAAAAAAABwaWN0AAAAAAAAAAAA"
    "AAAAAAAAADRpbG9jAAAAAERAAAIAAQAAAAAB7AABAAAAAAAAAIEAAgAAAAACbQABAAAAAAAAACQAAAA4aWluZgAAAAAA"
    "AgAAABVpbmZlAgAAAAABAABodmMxAAAAABVpbmZlAgAAAQACAABFeGlmAAAAAA5waXRtAAAAAAABAAABB2lwcnAAAADm"
    "aXBjbwAAAHZodmNDAQNwAAAAkAAAAAAAHvAA/P34+AAADwNgAAEAGEABDAH//wNwAAADAJAAAAMAAAMAHroCQGEAAQAq"
    "QgEBA3AAAAMAkAAAAwAAAwAeoCCBBZbq5Ka5uAhoMCAAAAMDIAAAAwAhYgABAAZEAcFzwIkAAAATY29scm5jbHgAAQAN"
    "AAaAAAAAFGlzcGUAAAAAAAAAQAAAAEAAAAAoY2xhcAAAAEAAAAABAAAAIAAAAAEAAAAAAAAAAv///+AAAAACAAAAEHBp"
    "eGkAAAAAAwgICAAAAAlpcm90AwAAABlpcG1hAAAAAAAAAAEAAQaBAgMFhIYAAAAaaXJlZgAAAAAAAAAOY2RzYwACAAEA"
    "AQAAAK1tZGF0AAAAfSgBrwT4cWTTt/+LD///9Ujey/tVFvfIP7rWlL/cg5//8oqf2nLXnf2/1pzJcR/c6NTK9cVbw4ae"
    "77oSTHoEwOSrCukAe0pDvDPnTWXjAkMZaI5kODDwDYOCrFFYp221FR+MgM0pxVUjLibMW2RjOpYTJ/RJROD8iJfrKBdc"
    "AAAABkV4aWYAAE1NACoAAAAIAAEBEgADAAAAAQAGAAAAAAAA"
)


def test_a_phones_heic_is_found_and_turned_once(tmp_path):
    put(tmp_path / "IMG_1.HEIC", HEIC)
    put(tmp_path / "IMG_1.txt", "a flag")
    [example] = read_task(tmp_path, whole=True).train
    pixels = np.asarray(decode_image(example.image), int)
    assert pixels.shape == (64, 32, 3)
    assert np.abs(pixels[[4, 60], 16] - [(200, 30, 30), (30, 30, 200)]).max() <= 5


def test_without_the_extra_heic_is_refused_with_its_name(tmp_path, monkeypatch):
    monkeypatch.setattr(images, "_opens_heif", lambda: False)
    monkeypatch.delitem(Image.OPEN, "HEIF", raising=False)
    with pytest.raises(UserError, match=r"x\.heic: .*comem-jax\[heic\].*convert"):
        decode_image(put(tmp_path / "x.heic", HEIC))


def twelve_bit_tiff(values):
    """Pillow reads these, but does not write them."""
    pixels = np.packbits(values.reshape(-1, 1) >> np.arange(11, -1, -1) & 1).tobytes()
    height, width = values.shape
    tags = {256: width, 257: height, 258: 12, 259: 1, 262: 1, 273: 8, 278: height, 279: len(pixels)}
    fields = b"".join(struct.pack("<HHII", tag, 3, 1, value) for tag, value in tags.items())
    directory = struct.pack("<H", len(tags)) + fields + bytes(4)
    return b"II*\0" + struct.pack("<I", 8 + len(pixels)) + pixels + directory


def test_a_tiff_is_scaled_by_the_bits_that_it_declares(tmp_path):
    path = put(tmp_path / "x.tif", twelve_bit_tiff(GREYS.astype(int) * 4095 // 255))
    for source in (path, as_image_source(Image.open(path))):
        assert np.abs(np.asarray(decode_image(source), int) - GREYS[..., None]).max() <= 1


def test_deep_images_that_look_black_get_a_warning(tmp_path, caplog):
    for name, values in {"dim.tif": DEEP // 96, "full.tif": DEEP, "night.png": GREYS // 96}.items():
        Image.fromarray(values).save(tmp_path / name)
        put(tmp_path / f"{name}.txt", "a scan")
    admitted(read_task(tmp_path), limit=0)
    [warning] = (record.message for record in caplog.records if record.levelname == "WARNING")
    assert "nearly black" in warning and f"1, such as {tmp_path}/dim.tif" in warning


def png_of_size(width, height):
    """Only its header says so, which is all that a refusal may need."""
    Image.new("1", (1, 1)).save(buffer := io.BytesIO(), "PNG")
    whole = buffer.getvalue()
    header = b"IHDR" + struct.pack(">II", width, height) + whole[24:29]
    return whole[:12] + header + struct.pack(">I", zlib.crc32(header)) + whole[33:]


def half_of(kind):
    Image.effect_noise((64, 64), 50).save(buffer := io.BytesIO(), kind)
    return buffer.getvalue()[: buffer.tell() // 2]


BAD = {
    "empty": (b"", "empty"),
    "page": (b"<html>404</html>", "not an image"),
    "postscript": (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 9 9\n", "not an image"),
    **{kind: (half_of(kind), "truncated or damaged") for kind in ("JPEG", "PNG", "WEBP", "GIF")},
    "large": (png_of_size(10_000, 9_000), "more than the limit of 80,000,000 pixels"),
    "huge": (png_of_size(90_000, 90_000), "more than the limit of 80,000,000 pixels"),
    "thin": (png_of_size(1, 5_000), "more than 1000 times as long as it is wide"),
}


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
def test_bad_images_are_skipped_named_and_counted_until_there_are_too_many(tmp_path, caplog):
    put_images(tmp_path, range(12))
    for name, (content, _) in BAD.items():
        put(tmp_path / f"{name}.jpg", content)
    os.mkfifo(tmp_path / "pipe.jpg")
    causes = {name: cause for name, (_, cause) in BAD.items()} | {
        "gone": "missing",
        "pipe": "not a file",
    }
    rows = [(f"{name}.jpg", "x") for name in (*range(12), *causes)]
    task = read_task(put(tmp_path / "all.csv", table([("image", "text"), *rows])))

    kept = admitted(task, limit=0.5)
    assert set(kept.origin.skipped) == {
        f"{tmp_path}/{n}.jpg: {cause}" for n, cause in causes.items()
    }
    assert len(kept.train) + len(kept.val) + len(kept.test) == 12
    assert "skipped 12" in caplog.text and "and 2 more" in caplog.text
    with pytest.raises(UserError, match=r"12 of 24 .* data\.max_skipped_share=0\.49"):
        admitted(task, limit=0.49)
