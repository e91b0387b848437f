"""One reader for each way in which datasets are saved. docs/data.md describes them."""

from comem_jax.data.formats.datasets.clove import CLOVE
from comem_jax.data.formats.datasets.coco import COCO, KARPATHY, REDCAPS
from comem_jax.data.formats.datasets.ecommerce import ECOMMERCE
from comem_jax.data.formats.datasets.flickr import FLICKR
from comem_jax.data.formats.datasets.iapr import IAPR
from comem_jax.data.formats.datasets.rsicd import RSICD
from comem_jax.data.formats.datasets.vl_checklist import VL_CHECKLIST
from comem_jax.data.formats.datasets.vqa import VQA, VQACL
from comem_jax.data.formats.delimited import CSV
from comem_jax.data.formats.imagefolder import IMAGEFOLDER
from comem_jax.data.formats.json_records import JSON, JSON_LINES
from comem_jax.data.formats.parquet import PARQUET
from comem_jax.data.formats.sidecar import SIDECAR
from comem_jax.data.formats.webdataset import WEBDATASET
from comem_jax.data.formats.workbook import WORKBOOK
from comem_jax.data.reading import Format

# A dataset's own layouts, of which the first to claim a file reads the task.
_LAYOUTS = {
    "karpathy": KARPATHY,
    "redcaps": REDCAPS,
    "coco": COCO,
    "flickr": FLICKR,
    "rsicd": RSICD,
    "iapr": IAPR,
    "ecommerce": ECOMMERCE,
}
# Files of statements and questions. `protocols` makes streams of them.
_BENCHMARKS = {"vl_checklist": VL_CHECKLIST, "vqa": VQA, "vqacl": VQACL, "clove": CLOVE}
_LAYOUTS |= _BENCHMARKS
# Records with columns. One task may mix these.
_TABLES = {
    "imagefolder": IMAGEFOLDER,
    "jsonl": JSON_LINES,
    "parquet": PARQUET,
    "csv": CSV,
    "json": JSON,
    "xlsx": WORKBOOK,
}
# These count only where no table has captions, as archives and label files look the same.
_CONTAINERS = {"webdataset": WEBDATASET, "sidecar": SIDECAR}

FORMATS: dict[str, Format] = _LAYOUTS | _TABLES | _CONTAINERS
LAYOUTS, TABLES, CONTAINERS = tuple(_LAYOUTS), tuple(_TABLES), tuple(_CONTAINERS)
BENCHMARKS = tuple(_BENCHMARKS)
