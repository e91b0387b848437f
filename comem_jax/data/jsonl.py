"""JSON Lines manifests: `{"image": "images/x.jpg", "captions": ["...", "..."]}` on each line."""

import codecs
import json
from pathlib import Path
from typing import Any

from comem_jax.types import Example, UserError

_EXAMPLE_LINE = '{"image": "images/x.jpg", "captions": ["a caption"]}'


def read_jsonl(path: Path) -> list[Example]:
    """Reads one split. Image paths are relative to the file, and rows that share one are merged."""
    try:
        content = path.read_bytes().removeprefix(codecs.BOM_UTF8)
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from error
    captions: dict[Path, list[str]] = {}
    # Splitting bytes, not text, keeps a Unicode line separator inside its caption.
    for number, line in enumerate(content.splitlines(), start=1):
        if not line.strip():
            continue
        try:
            name, texts = _parse_row(json.loads(line.decode("utf-8")))
            image = path.parent / name.replace("\\", "/")
            if not image.is_file():
                raise ValueError(f"the image {image} does not exist")
        except UnicodeDecodeError as error:
            raise UserError(f"{path}, line {number}: not UTF-8. Save the file as UTF-8.") from error
        except (ValueError, OSError, RecursionError) as error:
            cause = f"not JSON ({error.msg})" if isinstance(error, json.JSONDecodeError) else error
            raise UserError(
                f"{path}, line {number}: {cause}. Each line must look like {_EXAMPLE_LINE}, "
                "with the path relative to this file."
            ) from error
        captions.setdefault(image, []).extend(texts)
    return [Example(image, tuple(texts)) for image, texts in captions.items()]


def _parse_row(row: Any) -> tuple[str, list[str]]:
    if not isinstance(row, dict):
        raise ValueError("not a JSON object")
    if "image" not in row or "captions" not in row:
        raise ValueError(f'needs the keys "image" and "captions", but has {list(row)}')
    if not isinstance(row["image"], str):
        raise ValueError('"image" is not a path')
    texts = [row["captions"]] if isinstance(row["captions"], str) else row["captions"]
    if not isinstance(texts, list) or not all(isinstance(text, str) for text in texts):
        raise ValueError('"captions" is not a list of strings')
    if not (texts := [text.strip() for text in texts if text.strip()]):
        raise ValueError("the image has no caption")
    "".join(texts).encode()  # half of a surrogate pair is valid JSON, but no tokenizer takes it
    return row["image"], texts
