"""Reads images that each have a text file, beside them or in a folder such as `captions`."""

from collections.abc import Iterator
from pathlib import Path

from comem_jax.data.files.folders import entries
from comem_jax.data.files.text_files import read_lines
from comem_jax.data.images import HEIF, ImageFile, is_image
from comem_jax.data.reading import Reading, Row, refusal
from comem_jax.data.tables.cells import texts_in

_TEXTS = (".txt", ".caption")
# Not `labels`, whose files are as a rule boxes or classes.
_TEXT_FOLDERS = ("captions", "caption", "texts", "text", "txt", "descriptions", "prompts")
_TWIN = "HEIC images not read, as each is there in another format too"
_LEGACY_HEIF = "HEIC images not read, as data.split_column is legacy"


def read_sidecars(folder: Path, reading: Reading) -> Iterator[Row]:
    if not folder.is_dir():
        raise refusal(folder, "", "is not a folder. Give the one that has the images and texts.")
    options, home = reading.options, texts_of(folder) or folder
    if home != folder:
        reading.note(f"The captions of {folder} are in {home}.")
    suffix = ".caption" if options.caption_column == "caption" else ".txt"
    pairs, others = (_pairs(folder, home, first) for first in (suffix, ".caption"))
    if pairs != others:
        reading.note(
            "Where an image has a .txt and a .caption, the .txt is read. "
            "data.caption_column=caption changes that."
        )
    stems = {n.rpartition(".")[0] for n in pairs if pairs[n] and not n.lower().endswith(HEIF)}
    for image, text in sorted(pairs.items()):
        is_twin = image.rpartition(".")[0] in stems
        if image.lower().endswith(HEIF) and (is_twin or options.is_legacy):
            reading.drop(_LEGACY_HEIF if options.is_legacy else _TWIN, example=image)
            reading.use(f"{folder}/{image}")
            continue
        lines = [line.strip() for line in read_lines(home / text, reading)] if text else []
        captions = list(filter(None, lines))
        if options.whole_texts:
            captions = texts_in(" ".join(captions))
        elif "\n\n" in "\n".join(lines).strip():
            reading.note(
                "Some text files have paragraphs, and each line is read as a caption. "
                "data.whole_texts=true makes one caption of each file."
            )
        if text:
            reading.use(f"{home}/{text}")
        yield Row(ImageFile(image, folder, image), captions, image)


def texts_of(folder: Path) -> Path | None:
    """Finds the folder that has the captions of the images in `folder`.

    That is itself; or else `texts` for `images`, and `texts/train` for `images/train`.
    """
    if not any(_images(folder)):
        return None
    if any(_pairs(folder, folder).values()):
        return folder
    for top, rest in ((folder, ""), (folder.parent, ""), (folder.parent.parent, folder.name)):
        for home in filter(Path.is_dir, (top / name / rest for name in _TEXT_FOLDERS)):
            if not any(_images(home)) and any(_pairs(folder, home).values()):
                return home
    return None


def _pairs(folder: Path, home: Path, preferred: str = ".txt") -> dict[str, str]:
    """Maps each image to its text file in `home`, `x.txt` or `x.jpg.txt`, or to ""."""
    names = sorted(entry.name for entry in entries(home) if entry.name.lower().endswith(_TEXTS))
    names.sort(key=lambda name: name.lower().endswith(preferred))
    texts = {name.rpartition(".")[0]: name for name in names}
    return {n: texts.get(n) or texts.get(n.rpartition(".")[0], "") for n in _images(folder)}


def _images(folder: Path) -> Iterator[str]:
    return (entry.name for entry in entries(folder) if is_image(entry.name))
