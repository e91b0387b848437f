"""A folder of images with a `.txt` beside each, which has a caption on each line."""

from collections.abc import Iterator
from pathlib import Path

from comem_jax.data.folders import entries
from comem_jax.data.images import SUFFIXES, ImageFile
from comem_jax.data.reading import Format, Reading, Row, refusal
from comem_jax.data.text_files import filled_lines


def read_sidecars(folder: Path, reading: Reading) -> Iterator[Row]:
    if not folder.is_dir():
        raise refusal(folder, "", "is not a folder. Give the one that has the images and texts.")
    for image, text in sorted(_pairs(folder).items()):
        lines = filled_lines(folder / text, reading.options.encoding) if text else ()
        yield Row(ImageFile(image, folder, image), tuple(line for _, line in lines), image)


def _pairs(folder: Path) -> dict[str, str]:
    """Each image's text file, `x.txt` or `x.jpg.txt`; empty where it has none."""
    names = [entry.name for entry in entries(folder)]
    texts = {
        n.rpartition(".")[0]: n for n in sorted(names) if n.lower().endswith((".txt", ".caption"))
    }
    images = (name for name in names if name.lower().endswith(SUFFIXES))
    return {name: texts.get(name) or texts.get(name.rpartition(".")[0], "") for name in images}


SIDECAR = Format(lambda p: p.is_dir() and any(_pairs(p).values()), read_sidecars, several="parts")
