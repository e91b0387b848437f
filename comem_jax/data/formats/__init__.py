"""Lists the formats in which datasets are saved, each with its reader. See docs/data.md."""

from comem_jax.data.files.text_files import inner_suffix
from comem_jax.data.formats import benchmark_files as bench
from comem_jax.data.formats import caption_datasets as captions
from comem_jax.data.formats.class_folders import read_class
from comem_jax.data.formats.delimited import is_delimited, read_delimited
from comem_jax.data.formats.json_records import read_json_file, read_json_lines
from comem_jax.data.formats.parquet import read_parquet
from comem_jax.data.formats.sidecar import read_sidecars, texts_of
from comem_jax.data.formats.webdataset import is_shard, read_shard
from comem_jax.data.formats.workbook import read_workbook
from comem_jax.data.reading import Format
from comem_jax.data.splits.making import without_split

_METADATA = {".jsonl": read_json_lines, ".csv": read_delimited, ".parquet": read_parquet}

BENCHMARKS = {
    "vl_checklist": Format(
        bench.is_vl_checklist,
        bench.read_vl_checklist,
        "parts",
        task_of=bench.vl_checklist_task,
        inner_folders=("data", "Relation", "Attribute", "vg", "vaw"),
    ),
    "vqa": Format(bench.is_vqa, bench.read_vqa),
    "vqacl": Format(
        bench.is_partition,
        bench.read_partition,
        "parts",
        task_of=bench.skill_of_partition,
        inner_folders=("vqa", "Partition_Q"),
    ),
    "clove": Format(
        bench.is_clove,
        bench.read_clove,
        "parts",
        task_of=lambda path: bench.stage_of(path) or without_split(path.stem),
        folder_is_a_hint=True,
    ),
}
# A dataset's own layouts, of which the first to claim a file reads the task.
LAYOUTS = {
    "karpathy": Format(captions.is_karpathy, captions.read_karpathy),
    "redcaps": Format(captions.is_redcaps, captions.read_redcaps, "parts", splits_by_path=False),
    "coco": Format(captions.is_coco, captions.read_coco),
    "flickr": Format(captions.is_flickr, captions.read_flickr, "copies"),  # Kaggle has it all twice
    "rsicd": Format(captions.is_rsicd, captions.read_rsicd),
    "iapr": Format(captions.is_iapr, captions.read_iapr, "parts"),
    "ecommerce": Format(captions.is_ecommerce, captions.read_ecommerce),
    **BENCHMARKS,
}
# Records with columns. One task may mix these.
TABLES = {
    "imagefolder": Format(  # Hugging Face's `metadata` table beside the images
        lambda path: path.stem == "metadata" and path.suffix in _METADATA,
        lambda path, reading: _METADATA.get(path.suffix, read_delimited)(path, reading),
    ),
    "jsonl": Format(lambda path: inner_suffix(path) in (".jsonl", ".ndjson"), read_json_lines),
    "parquet": Format(lambda path: path.suffix.lower() == ".parquet", read_parquet),
    "csv": Format(is_delimited, read_delimited),
    "json": Format(lambda path: inner_suffix(path) == ".json", read_json_file),
    "xlsx": Format(lambda path: path.suffix.lower() in (".xlsx", ".xlsm"), read_workbook),
}
# These count only where no table has captions, as archives and label files look the same.
CONTAINERS = {
    "webdataset": Format(is_shard, read_shard, "parts", streamed=True),
    "sidecar": Format(lambda path: path.is_dir() and bool(texts_of(path)), read_sidecars, "parts"),
}
# No folder is a class by itself, so this claims none. `class_folders` judges them all together.
CLASSES = "classes"
FORMATS = LAYOUTS | TABLES | CONTAINERS | {CLASSES: Format(lambda _: False, read_class, "parts")}
