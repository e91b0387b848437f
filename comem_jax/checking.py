"""Looks a dataset over as a run would, and reports what it finds. Nothing is trained."""

import copy
import hashlib
import logging
import os
from array import array
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from ml_collections import ConfigDict

from comem_jax import backbones, concepts
from comem_jax import config as configs
from comem_jax.data import sources
from comem_jax.data.images import read_image_bytes
from comem_jax.data.screening import screened, too_many_skipped, unfit_to_learn
from comem_jax.data.splits import SPLITS
from comem_jax.display import printable
from comem_jax.training.cache import feature_cache
from comem_jax.types import Example, Task, UserError

logger = logging.getLogger(__name__)


def check_data(path: str | os.PathLike, config: ConfigDict | None = None) -> list[dict[str, Any]]:
    """A report on each task at `path`, which is one task or a folder of them.

    A report's `error` says why a run would stop at that task, and is None if it would not.
    docs/data.md lists the other keys.
    """
    config = copy.deepcopy(config or configs.load_config())
    config.data.root = str(path)
    configs.check_config(config)
    config = configs.with_absolute_paths(config)
    stream = sources.Stream(config.data)
    settings, cache = concepts.ConceptSettings(**config.concepts), feature_cache(config.cache_gb)
    parser = concepts.Extractor(settings, cache, config.memory.pool_size)
    parser.check()
    try:
        tokenizer = backbones.load_tokenizer(config.backbone)
    except UserError as error:
        logger.warning("%s Captions are not checked for length.", error)
        tokenizer = None

    reports: list[dict[str, Any]] = []
    for name in stream.names:
        try:
            task = screened(stream.read(name))
        except UserError as error:
            reports.append({"name": name, "error": str(error)})
            continue
        captions = sources.some_captions(task.train or task.test)
        coverage = backbones.text_coverage(*tokenizer, captions) if tokenizer else None
        share = concepts.triplet_share(parser.parse(captions))
        stops = too_many_skipped(task, config.data.max_skipped_share)
        warnings = [concepts.parser_warning(share), coverage.warning if coverage else ""]
        reports.append(
            {
                "name": name,
                "format": task.origin.format,
                **_counts(task),
                "skipped": list(task.origin.skipped),
                "truncated_share": coverage.truncated if coverage else None,
                "triplet_share": share,
                "notes": [*task.origin.notes, *filter(None, warnings)],
                "error": stops or unfit_to_learn(task, config.evaluate.split) or None,
            }
        )
    return reports


def report_text(report: Mapping[str, Any]) -> str:
    rows = []
    if "format" in report:
        truncated, overlap = report["truncated_share"], report["overlap"]
        splits = (
            (split, "{images:,} images, {captions:,} captions".format(**counts))
            for split, counts in report["splits"].items()
        )
        rows = [
            ("format", report["format"]),
            *splits,
            (
                "duplicates",
                "{images:,} images, {captions:,} captions".format(**report["duplicates"]),
            ),
            ("also in train", f"{overlap['val']:,} val images, {overlap['test']:,} test images"),
            ("truncated", "n/a" if truncated is None else f"{truncated:.1%} of captions"),
            ("triplets", f"from {report['triplet_share']:.1%} of captions"),
            ("skipped", f"{len(report['skipped']):,}"),
            *(("", line) for line in report["skipped"]),
            *(("note", note) for note in report["notes"]),
        ]
    rows += [("error", report["error"])] if report["error"] else []
    return "\n".join(map(printable, [report["name"], *(f"  {k:<15}{text}" for k, text in rows)]))


def _counts(task: Task) -> dict[str, Any]:
    """Images are compared by content, so a copy under another name is found."""
    hashes = {split: _hashes(getattr(task, split)) for split in SPLITS}
    distinct = [hashes[s] for s in SPLITS if s != "val" or task.val is not task.test]
    return {
        "splits": {s: {"images": len(i), "captions": len(c)} for s, (i, c) in hashes.items()},
        "duplicates": {
            kind: sum(len(pair[index]) - len(np.unique(pair[index])) for pair in distinct)
            for index, kind in enumerate(("images", "captions"))
        },
        "overlap": {s: int(np.isin(hashes[s][0], hashes["train"][0]).sum()) for s in SPLITS[1:]},
    }


def _hashes(examples: Sequence[Example]) -> tuple[np.ndarray, np.ndarray]:
    images, captions = array("Q"), array("Q")
    for image, texts in examples:
        images.extend(_short([read_image_bytes(image)]))
        captions.extend(_short(text.encode() for text in texts))
    return np.array(images), np.array(captions)


def _short(contents: Iterable[bytes]) -> list[int]:
    return [int.from_bytes(hashlib.sha256(content).digest()[:8]) for content in contents]
