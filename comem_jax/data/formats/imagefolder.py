"""Hugging Face's imagefolder: a `metadata` table beside the images, or one for each split."""

from comem_jax.data.formats.delimited import read_delimited
from comem_jax.data.formats.json_records import read_json_lines
from comem_jax.data.formats.parquet import read_parquet
from comem_jax.data.reading import Format

_READERS = {".jsonl": read_json_lines, ".csv": read_delimited, ".parquet": read_parquet}

IMAGEFOLDER = Format(
    claims=lambda path: path.stem == "metadata" and path.suffix in _READERS,
    read=lambda path, reading: _READERS.get(path.suffix, read_delimited)(path, reading),
)
