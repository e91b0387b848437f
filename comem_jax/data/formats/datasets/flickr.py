"""Flickr8k and Flickr30K. None of their layouts quotes its captions, so none is read as CSV."""

import re
from collections.abc import Iterator
from pathlib import Path

from comem_jax.data.files.folders import other_files
from comem_jax.data.files.text_files import filled_lines, peek
from comem_jax.data.reading import Format, Reading, Row, one_caption, refusal
from comem_jax.data.splits.making import SPLIT_WORDS

_TOKEN = re.compile(r"([^\s#]+)#\d+(?:\s+(.*))?", re.DOTALL)
_KAGGLE_HEADER = re.compile(r"image_name\| ?comment_number\| ?comment *([\r\n]|$)")
_KAGGLE = re.compile(r"([^|]+)\| ?\d+(?:[| ](.*))?", re.DOTALL)  # one row has a space for a pipe
_BENCHMARK = re.compile(r"([^,]+),(.*)", re.DOTALL)
_BENCHMARK_NAME = re.compile(r"flickr\d+k_\w+_karpathy\.txt")
_SPLIT_LIST = re.compile(r"(?:Flickr_8k\.)?(train|dev|val|test)(?:Images)?\.txt")


def read_flickr(path: Path, reading: Reading) -> Iterator[Row]:
    encoding, splits = reading.options.encoding, dict[str, str]()
    for file in other_files(path.parent):
        if listed := _SPLIT_LIST.fullmatch(file.name):
            reading.use(file)
            splits |= {name: SPLIT_WORDS[listed[1]] for _, name in filled_lines(file, encoding)}

    lines = filled_lines(path, reading)
    layout, example = _TOKEN, "x.jpg#0, a tab and a caption"
    if _KAGGLE_HEADER.match(peek(path)):
        layout, example = _KAGGLE, "x.jpg| 0| a caption"
    elif _BENCHMARK_NAME.fullmatch(path.name):
        layout, example = _BENCHMARK, "x.jpg,a caption"
    if layout is not _TOKEN:
        next(lines, None)
    for place, line in lines:
        if not (row := layout.fullmatch(line)):
            raise refusal(path, place, f"not a Flickr row. Write it as: {example}")
        name, caption = row[1].strip(), row[2] or ""
        if layout is _KAGGLE and re.fullmatch(r'"([^"]|"")*+"', caption):  # pandas saved it again
            caption = caption[1:-1].replace('""', '"')
        split = splits.get(name) or splits.get(name.removesuffix(".jpg"), "")
        yield Row(name, one_caption(caption), place, split)


def _claims(path: Path) -> bool:
    # Flickr8k also has the captions as lemmas, and as pairs for its raters.
    if path.suffix not in (".txt", ".token", ".csv") or "lemma" in path.name:
        return False
    start = peek(path)
    known = _KAGGLE_HEADER.match(start) or re.match(r"[^\s#,;|]+#\d+\t", start)
    return bool(known or _BENCHMARK_NAME.fullmatch(path.name))


FLICKR = Format(_claims, read_flickr, several="copies")  # Kaggle's download has it all twice
