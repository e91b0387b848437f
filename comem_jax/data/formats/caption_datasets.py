"""Reads the files of public caption datasets, each of which has a layout of its own."""

import base64
import html
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from comem_jax.data.files.folders import entries, other_files
from comem_jax.data.files.spans import read_span
from comem_jax.data.files.text_files import filled_lines, peek, read_json, read_lines
from comem_jax.data.formats.json_records import each_record, read_json_file
from comem_jax.data.reading import Reading, Row, refusal
from comem_jax.data.splits.making import SPLIT_WORDS, split_of
from comem_jax.data.tables.cells import split_named, texts_in
from comem_jax.data.tables.split_column import split_in

_TOKEN = re.compile(r"([^\s#]+)#\d+(?:\s+(.*))?", re.DOTALL)
_KAGGLE_HEADER = re.compile(r"image_name\| ?comment_number\| ?comment *([\r\n]|$)")
_KAGGLE = re.compile(r"([^|]+)\| ?\d+(?:[| ](.*))?", re.DOTALL)  # one row has a space for a pipe
_CLIP_BENCHMARK = re.compile(r"([^,]+),(.*)", re.DOTALL)
_CLIP_BENCHMARK_NAME = re.compile(r"flickr\d+k_\w+_karpathy\.txt")
_SPLIT_LIST = re.compile(r"(?:Flickr_8k\.)?(train|dev|val|test)(?:Images)?\.txt")


_IAPR_COMPLETE = "annotations_complete_eng"

MAX_IMAGE_LINE = 64_000_000  # bytes
_ECOMMERCE_TEXTS = re.compile(r"\.(text|txt)\.tsv$")


def read_coco(path: Path, reading: Reading) -> Iterator[Row]:
    document = read_json(path, reading)
    if not isinstance(document, dict) or not {"images", "annotations"} <= document.keys():
        return read_json_file(path, reading)  # plain records with COCO's column names

    def described(image: Any, _: str) -> tuple[str, tuple[Any, str]]:
        return str(image["id"]), (image["file_name"], split_in(image, reading))

    files = dict(each_record(document, "images", path, described))

    def row(annotation: Any, place: str) -> Row:
        name, split = files.get(str(annotation["image_id"]), (None, ""))
        return Row(name and str(name), texts_in(annotation["caption"]), place, split)

    return each_record(document, "annotations", path, row)


def read_karpathy(path: Path, reading: Reading) -> Iterator[Row]:
    """Reads Karpathy's splits of COCO and Flickr, whose format RSICD's own JSON has too."""

    def row(image: Any, place: str) -> Row:
        name = "/".join(filter(None, (image.get("filepath"), image["filename"])))
        return Row(
            name or None, texts_in(image["sentences"]), place, split_named(image.get("split"))
        )

    return each_record(read_json(path, reading), "images", path, row)


def read_redcaps(path: Path, reading: Reading) -> Iterator[Row]:
    def row(post: Any, place: str) -> Row:
        name = f"images/{post['subreddit']}/{post['image_id']}.jpg"
        return Row(name, texts_in(post["caption"]), place)

    return each_record(read_json(path, reading), "annotations", path, row)


def _has_keys(keys: Sequence[str], path: Path) -> bool:
    """Whether a JSON object has `keys` near its ends. COCO's other files are too large to parse."""
    if path.suffix.lower() != ".json" or not (start := peek(path)).startswith("{"):
        return False
    ends = start + peek(path, at_end=True)
    return all(f'"{key}"' in ends for key in keys)


is_coco = partial(_has_keys, ["images", "file_name", "image_id", "caption"])
is_karpathy = partial(_has_keys, ["images", "filename", "sentences"])
is_redcaps = partial(_has_keys, ["annotations", "subreddit"])


def read_flickr(path: Path, reading: Reading) -> Iterator[Row]:
    """Reads Flickr8k or Flickr30K. No layout of theirs quotes captions, so none is read as CSV."""
    encoding, splits = reading.options.encoding, dict[str, str]()
    for file in other_files(path.parent):
        if listed := _SPLIT_LIST.fullmatch(file.name):
            reading.use(file)
            splits |= {name: SPLIT_WORDS[listed[1]] for _, name in filled_lines(file, encoding)}

    lines = filled_lines(path, reading)
    layout, example = _TOKEN, "x.jpg#0, a tab and a caption"
    if _KAGGLE_HEADER.match(peek(path)):
        layout, example = _KAGGLE, "x.jpg| 0| a caption"
    elif _CLIP_BENCHMARK_NAME.fullmatch(path.name):
        layout, example = _CLIP_BENCHMARK, "x.jpg,a caption"
    if layout is not _TOKEN:
        next(lines, None)
    for place, line in lines:
        if not (row := layout.fullmatch(line)):
            raise refusal(path, place, f"not a Flickr row. Write it as: {example}")
        name, caption = row[1].strip(), row[2] or ""
        if layout is _KAGGLE and re.fullmatch(r'"([^"]|"")*+"', caption):  # pandas saved it again
            caption = caption[1:-1].replace('""', '"')
        split = splits.get(name) or splits.get(name.removesuffix(".jpg"), "")
        yield Row(name, texts_in(caption), place, split)


def is_flickr(path: Path) -> bool:
    # Flickr8k also has the captions as lemmas, and as pairs for its raters.
    if path.suffix not in (".txt", ".token", ".csv") or "lemma" in path.name:
        return False
    start = peek(path)
    known = _KAGGLE_HEADER.match(start) or re.match(r"[^\s#,;|]+#\d+\t", start)
    return bool(known or _CLIP_BENCHMARK_NAME.fullmatch(path.name))


def read_rsicd(path: Path, reading: Reading) -> Iterator[Row]:
    """Reads RSICD as retrieval papers have it: `SPLIT_caps.txt` beside `SPLIT_filename.txt`."""
    names_file, encoding = _names_file(path), reading.options.encoding
    reading.use(names_file)
    names = [name for _, name in filled_lines(names_file, encoding)]
    captions = list(read_lines(path, reading))
    counts = (len(names), 5 * len(names))  # test has a name for each caption, train for each five
    # Position is all that ties a caption to its image, so only the last lines may be dropped.
    while captions and not captions[-1].strip() and len(captions) not in counts:
        captions.pop()
    if len(captions) not in counts:
        cause = f"has {len(captions)} lines for the {len(names)} names in {names_file.name}."
        raise refusal(path, "", f"{cause} There must be one or five for each.")
    for index, caption in enumerate(captions):
        name = names[index * len(names) // len(captions)]
        yield Row(name, texts_in(caption), f"line {index + 1}")


def is_rsicd(path: Path) -> bool:
    return path.name.endswith("_caps.txt") and _names_file(path).is_file()


def _names_file(path: Path) -> Path:
    return path.with_name(path.name.removesuffix("_caps.txt") + "_filename.txt")


def read_iapr(folder: Path, reading: Reading) -> Iterator[Row]:
    """Reads IAPR TC-12's `.eng` file for each image. They look like XML, but not all parse."""
    files = [folder] if folder.is_file() else sorted(map(Path, entries(folder)))
    for file in (file for file in files if file.suffix == ".eng"):
        reading.use(file)
        text = "".join(read_lines(file, reading))
        image = _field(text, "IMAGE") or f"images/{file.parent.name}/{file.stem}.jpg"
        yield Row(image, texts_in(_field(text, "DESCRIPTION").rstrip("; ")), file.name)


def _field(text: str, tag: str) -> str:
    content, closed, _ = text.partition(f"<{tag}>")[2].partition(f"</{tag}>")
    # Only whole entities: html.unescape would also read the "&not" in "ink&notes".
    content = re.sub(r"&#?\w+;", lambda entity: html.unescape(entity[0]), content)
    return " ".join(content.split()) if closed else ""


def is_iapr(folder: Path) -> bool:
    if not folder.is_dir():
        return False
    # The download has an earlier, partial set of the same files beside the complete one.
    outdone = (
        folder.parent.name != _IAPR_COMPLETE and (folder.parent.parent / _IAPR_COMPLETE).is_dir()
    )
    return not outdone and any(entry.name.endswith(".eng") for entry in entries(folder))


@dataclass(frozen=True, slots=True)
class _Base64Image:
    name: str
    table: Path
    span: tuple[int, int] | None  # offset and size; None if the table lacks this id

    def read_bytes(self) -> bytes:
        if not self.span:
            raise FileNotFoundError(self.name)
        # This takes both alphabets, as both are in use, and the padding may be missing.
        return base64.urlsafe_b64decode(read_span(self.table, *self.span).strip() + b"==")

    def __str__(self) -> str:
        return f"{self.table}, {self.name}"


def read_ecommerce(path: Path, reading: Reading) -> Iterator[Row]:
    """Reads ECommerce-T2I, which joins a table of texts and one of base64 images on an id."""
    table = path.with_name(_ECOMMERCE_TEXTS.sub("", path.name) + ".img.tsv")
    if not table.is_file():
        if split_of(path.name) == "test":  # its images were never released
            reading.drop("Texts not read, as they have no table of images", example=path.name)
            return
        raise refusal(path, "", f"its images are missing. Put {table.name} beside it.")
    reading.use(table)
    spans = dict(_spans(table))
    for place, line in filled_lines(path, reading):
        name, _, text = line.partition("\t")
        yield Row(_Base64Image(name, table, spans.get(name)), texts_in(text), place)


def is_ecommerce(path: Path) -> bool:
    return bool(_ECOMMERCE_TEXTS.search(path.name))


def _spans(table: Path) -> Iterator[tuple[str, tuple[int, int]]]:
    with table.open("rb") as file:
        for number, line in enumerate(iter(partial(file.readline, MAX_IMAGE_LINE + 1), b""), 1):
            if len(line) > MAX_IMAGE_LINE:
                cause = f"longer than the limit of {MAX_IMAGE_LINE:,} bytes. Shrink its image."
                raise refusal(table, f"line {number}", cause)
            name, _, image = line.partition(b"\t")
            yield name.decode("utf-8-sig", "replace"), (file.tell() - len(image), len(image))
