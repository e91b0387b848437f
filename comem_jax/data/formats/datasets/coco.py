"""JSON files with lists of images or annotations: COCO captions, Karpathy's splits and RedCaps."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from comem_jax.data.files.text_files import peek, read_json
from comem_jax.data.formats.json_records import each_record, read_json_file
from comem_jax.data.reading import Format, Reading, Row
from comem_jax.data.splits.columns import split_in
from comem_jax.data.tables.cells import split_named, texts_in


def read_coco(path: Path, reading: Reading) -> Iterator[Row]:
    document = read_json(path, reading)
    if not isinstance(document, dict) or not {"images", "annotations"} <= document.keys():
        return read_json_file(path, reading)  # plain records with COCO's column names

    def described(image: Any, _: str) -> tuple[str, tuple[Any, str]]:
        return str(image["id"]), (image["file_name"], split_in(image, reading))

    files = dict(each_record(document, "images", path, described))

    def row(annotation: Any, place: str) -> Row:
        name, split = files.get(str(annotation["image_id"]), (None, ""))
        return Row(name and str(name), tuple(texts_in(annotation["caption"])), place, split)

    return each_record(document, "annotations", path, row)


def read_karpathy(path: Path, reading: Reading) -> Iterator[Row]:
    def row(image: Any, place: str) -> Row:
        name = "/".join(filter(None, (image.get("filepath"), image["filename"])))
        captions = tuple(texts_in(image["sentences"]))
        return Row(name or None, captions, place, split_named(image.get("split")))

    return each_record(read_json(path, reading), "images", path, row)


def read_redcaps(path: Path, reading: Reading) -> Iterator[Row]:
    def row(post: Any, place: str) -> Row:
        name = f"images/{post['subreddit']}/{post['image_id']}.jpg"
        return Row(name, tuple(texts_in(post["caption"])), place)

    return each_record(read_json(path, reading), "annotations", path, row)


def _has_keys(*keys: str) -> Callable[[Path], bool]:
    """Looks at both ends of a file only, since COCO's other annotations run to hundreds of MB."""

    def claims(path: Path) -> bool:
        if path.suffix.lower() != ".json" or not (start := peek(path)).startswith("{"):
            return False
        ends = start + peek(path, at_end=True)
        return all(f'"{key}"' in ends for key in keys)

    return claims


COCO = Format(_has_keys("images", "file_name", "image_id", "caption"), read_coco)
KARPATHY = Format(_has_keys("images", "filename", "sentences"), read_karpathy)
REDCAPS = Format(
    _has_keys("annotations", "subreddit"), read_redcaps, several="parts", splits_by_path=False
)
