"""Looks a dataset over as a run would, and reports what it finds. Nothing is saved."""

import copy
import hashlib
import logging
import os
from array import array
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, cast

import numpy as np
from ml_collections import ConfigDict
from tqdm import tqdm

from comem_jax import backbones, concepts
from comem_jax.common.display import printable
from comem_jax.common.errors import UserError
from comem_jax.config import loading as configs
from comem_jax.data.examples import CLASSIFICATION, SEGMENTATION, Example, Task
from comem_jax.data.images import image_digest
from comem_jax.data.labels import class_sizes, listing
from comem_jax.data.masks import parts
from comem_jax.data.screening import screened, too_many_skipped, unfit_to_learn
from comem_jax.data.splits.making import SPLITS
from comem_jax.data.streams import sources
from comem_jax.features.cache import feature_cache
from comem_jax.runs.estimating import Stopwatch, cache_warning
from comem_jax.runs.guarantee.public import public_prompts
from comem_jax.runs.intake import InMemory, in_memory
from comem_jax.runs.run import Run
from comem_jax.tasks.answers import normalised
from comem_jax.tasks.vqa import Vqa

logger = logging.getLogger(__name__)

_NOUNS = {"matching": "statements", "vqa": "questions", CLASSIFICATION: "prompts"}
_WITHOUT_TEXTS = (CLASSIFICATION, SEGMENTATION)  # their texts are ours, and not the data's
_LISTED = 20  # classes; of more, only the largest and the smallest are shown


def check_data(
    path: str | os.PathLike | InMemory, config: ConfigDict | None = None, *, estimate: bool = False
) -> list[dict[str, Any]]:
    """A report on each task at `path`, which is one task or a folder of them.

    In place of a path, it takes any table or rows that `Learner.learn` does, as one task.
    A report's `error` says why a run would stop at that task, and is None if it would not.
    docs/data.md lists the other keys.

    Args:
        estimate: also load the model and time a few batches, to foretell each task's time and disk.
    """
    config = copy.deepcopy(config or configs.load_config())
    is_path = isinstance(path, str | os.PathLike)
    config.data.root = str(path) if is_path else ""
    configs.check_config(config)
    config = configs.with_absolute_paths(config)
    stream = sources.Stream(config.data) if is_path else None
    settings, cache = concepts.ConceptSettings(**config.concepts), feature_cache(config.cache_gb)
    parser = concepts.Extractor(settings, cache, config.memory.pool_size)
    parser.check()
    try:
        tokenizer = backbones.load_tokenizer(config.backbone)
    except UserError as error:
        logger.warning("%s Captions are not checked for length.", error)
        tokenizer = None

    run = _run_to_time(config) if estimate and tokenizer else None
    stopwatch = run and Stopwatch(run)
    reports: list[dict[str, Any]] = []
    vocabulary: tuple[str, ...] = ()  # it grows along the stream
    options, rows = sources.read_options(config.data), cast(InMemory, path)
    for name in stream.names if stream else ["the table"]:
        try:
            task = screened(stream.read(name) if stream else in_memory(rows, options, name, False))
            if config.privacy.epsilon:
                public_prompts(task, config)
        except UserError as error:
            reports.append({"name": name, "error": str(error)})
            continue
        if task.kind == "vqa":
            vocabulary = Vqa().labels(vocabulary, _targets(task.train), config)
        some = sources.some_examples(task.train or task.test)
        captions = [text for example in some for text in example.texts]
        supplied = [given for e in some for given in e.triplets or [None] * len(e.texts)]
        coverage = None
        if tokenizer and task.kind != SEGMENTATION:
            coverage = backbones.text_coverage(*tokenizer, captions)
        share, few_triplets = None, ""
        if task.kind not in _WITHOUT_TEXTS:
            share = concepts.triplet_share(parser.parse(captions, (), supplied))
            # A question states nothing until its answer is put in.
            few_triplets = "" if task.kind == "vqa" else concepts.parser_warning(share)
        stops = too_many_skipped(task, config.data.max_skipped_share)
        warnings = [few_triplets, coverage.warning if coverage else ""]
        reports.append(
            {
                "name": name,
                "format": task.origin.format,
                "kind": task.kind,
                **_counts(task),
                **(_labels(task) if task.kind == "matching" else {}),
                **(_answers(task, vocabulary) if task.kind == "vqa" else {}),
                **(_classes(task) if task.kind == CLASSIFICATION else {}),
                **(_masks(task) if task.kind == SEGMENTATION else {}),
                "skipped": list(task.origin.skipped),
                "ignored": dict(task.origin.ignored),
                "truncated_share": coverage.truncated if coverage else None,
                "triplet_share": share,
                "notes": [*task.origin.notes, *filter(None, warnings)],
                "error": stops or unfit_to_learn(task, config.evaluate.split) or None,
            }
        )
        if run and not reports[-1]["error"]:
            reports[-1]["error"] = run.method.refusal(task) or None
        if run and stopwatch and not reports[-1]["error"]:
            reports[-1]["estimate"] = stopwatch.estimate(task)
            reports[-1]["notes"] += filter(None, [cache_warning(run, task)])
    if stream and stream.notes:  # they are about the whole folder, and are said once
        reports[0]["notes"] = [*stream.notes, *reports[0].get("notes", ())]
    return reports


def report_text(report: Mapping[str, Any]) -> str:
    rows = []
    if "format" in report:
        truncated, overlap = report["truncated_share"], report["overlap"]
        noun, share = _NOUNS.get(report["kind"], "captions"), report["triplet_share"]
        too_long = "n/a" if truncated is None else f"{truncated:.1%} of {noun}"

        def sizes(counts: Mapping[str, int]) -> str:
            texts = "" if report["kind"] in _WITHOUT_TEXTS else f", {counts['captions']:,} {noun}"
            return f"{counts['images']:,} images{texts}"

        rows = [
            ("format", report["format"]),
            ("kind", report["kind"]),
            *((split, sizes(counts)) for split, counts in report["splits"].items()),
            *([("unseen", sizes(report["unseen"]))] if report["unseen"]["images"] else []),
            *_rows_of_kind(report),
            ("duplicates", sizes(report["duplicates"])),
            ("also in train", f"{overlap['val']:,} val images, {overlap['test']:,} test images"),
            *([] if report["kind"] == SEGMENTATION else [("truncated", too_long)]),
            *([] if share is None else [("triplets", f"from {share:.1%} of {noun}")]),
            ("skipped", f"{len(report['skipped']):,}"),
            *(("", line) for line in report["skipped"]),
            *(_estimate_rows(**report["estimate"]) if "estimate" in report else []),
        ]
    rows += [("note", note) for note in report.get("notes", ())]
    rows += [("error", report["error"])] if report["error"] else []
    return "\n".join(map(printable, [report["name"], *(f"  {k:<15}{text}" for k, text in rows)]))


def _run_to_time(config: ConfigDict) -> Run | None:
    """A run with no workdir, which writes nothing to the cache."""
    try:
        run = Run(config, backbones.load_backbone(config.backbone), cast(Any, None))
    except UserError as error:
        logger.warning("%s Time and disk are not estimated.", error)
        return None
    run.cache.stop_writing()
    return run


def _estimate_rows(
    encoding_seconds: float, training_seconds: float, cache_bytes: int, checkpoint_bytes: int
) -> list[tuple[str, str]]:
    encoding, training = map(tqdm.format_interval, (encoding_seconds, training_seconds))
    cache, checkpoint = (tqdm.format_sizeof(size, "B") for size in (cache_bytes, checkpoint_bytes))
    return [
        ("time here", f"about {encoding} to encode, unless it is cached, and {training} to train"),
        ("disk", f"{cache} of cache, and {checkpoint} for its checkpoint"),
    ]


def _rows_of_kind(report: Mapping[str, Any]) -> list[tuple[str, str]]:
    if report["kind"] == "matching":
        shares = (f"{share:.1%} of {split}" for split, share in report["true_share"].items())
        both = f"{report['contradictions']:,} statements are both true and false of one image"
        return [("true", ", ".join(shares)), ("contradictions", both)]
    if report["kind"] == "vqa":
        share = report["unanswerable_share"]
        new = "n/a" if share is None else f"{share:.1%} of test questions have no trained answer"
        return [("answers", f"{report['answers']:,} distinct in train"), ("unanswerable", new)]
    if report["kind"] == CLASSIFICATION:
        return [*_class_rows(report["class_sizes"]), ("template", report["template"])]
    return _mask_rows(report) if report["kind"] == SEGMENTATION else []


def _mask_rows(report: Mapping[str, Any]) -> list[tuple[str, str]]:
    """Lists each class's share of the pixels and its images, with the largest first."""
    sizes, shares, ignored = report["class_sizes"], report["class_shares"], report["ignored_share"]
    lines = [
        " ".join(f"{shares[name][s]:>7.1%} {sizes[name][s]:>6,}" for s in ignored) + f"  {name}"
        for name in sorted(sizes, key=lambda name: [-shares[name][split] for split in ignored])
    ]
    header = " ".join(f"{split:>14}" for split in ignored)
    absent = report["absent_classes"].items()
    return [
        ("classes", f"{len(sizes):,}, each with its share of the pixels and its images"),
        *(("", line) for line in (header, *_shortened(lines))),
        ("ignored", ", ".join(f"{share:.1%} of {split}" for split, share in ignored.items())),
        *((f"not in {split}", listing(names)) for split, names in absent if names),
    ]


def _shortened(lines: list[str]) -> list[str]:
    if (hidden := len(lines) - _LISTED) <= 1:
        return lines
    more = f"{'...':>7} {hidden:,} more, which --json lists"
    return [*lines[: _LISTED // 2], more, *lines[-_LISTED // 2 :]]


def _class_rows(classes: Mapping[str, Mapping[str, int]]) -> list[tuple[str, str]]:
    """Sums up the classes' sizes, and lists them with the largest first."""
    if not classes:
        return [("classes", "0")]
    split = next(s for s in ("train", "test", "val") if any(c[s] for c in classes.values()))
    names = sorted(classes, key=lambda name: -classes[name][split])
    most, median, least = (classes[names[at]][split] for at in (0, len(names) // 2, -1))
    sizes = f"{least:,}" if least == most else f"{least:,} to {most:,} (median {median:,})"
    lines = [" ".join(f"{classes[name][s]:>7,}" for s in SPLITS) + f"  {name}" for name in names]
    return [
        ("classes", f"{len(names):,}, with {split} images in each: {sizes}"),
        *(("", line) for line in (" ".join(f"{s:>7}" for s in SPLITS), *_shortened(lines))),
    ]


def _classes(task: Task) -> dict[str, Any]:
    sizes = {split: class_sizes(getattr(task, split)) for split in SPLITS}
    names = sorted(set().union(*sizes.values()))
    return {
        "classes": len(names),
        "class_sizes": {name: {split: sizes[split][name] for split in SPLITS} for name in names},
        "template": task.origin.template,
    }


def _masks(task: Task) -> dict[str, Any]:
    names = parts.classes_of(task.train, task.val, task.test)
    found = {split: parts.coverage(getattr(task, split), len(names)) for split in SPLITS}
    filled = {split: each for split, each in found.items() if each.total}
    return {
        "classes": len(names),
        "class_sizes": {
            name: {split: int(each.images[at]) for split, each in found.items()}
            for at, name in enumerate(names)
        },
        "class_shares": {
            name: {split: int(each.pixels[at]) / (each.total or 1) for split, each in found.items()}
            for at, name in enumerate(names)
        },
        "ignored_share": {s: 1 - int(each.pixels.sum()) / each.total for s, each in filled.items()},
        "absent_classes": {
            split: [name for name, count in zip(names, each.images, strict=True) if not count]
            for split, each in filled.items()
        },
    }


def _labels(task: Task) -> dict[str, Any]:
    labels = {s: [target.true for target in _targets(getattr(task, s))] for s in SPLITS}
    said = {
        (example.image, text, target.true)
        for example in (*task.train, *task.val, *task.test)
        for text, target in example.pairs
    }
    return {
        "true_share": {split: float(np.mean(some)) for split, some in labels.items() if some},
        "contradictions": len(said) - len({(image, text) for image, text, _ in said}),
    }


def _answers(task: Task, vocabulary: Sequence[str]) -> dict[str, Any]:
    own = {normalised(answer) for target in _targets(task.train) for answer in target.given}
    new = [not credits for credits in Vqa().credits(_targets(task.test), vocabulary)]
    return {"answers": len(own), "unanswerable_share": float(np.mean(new)) if new else None}


def _targets(examples: Sequence[Example]) -> list[Any]:
    return [target for example in examples for target in example.targets]


def _counts(task: Task) -> dict[str, Any]:
    """Counts the splits, their repeats and their overlap. Images are compared by content."""
    hashes = {split: _hashes(getattr(task, split)) for split in SPLITS}
    distinct = [hashes[s] for s in SPLITS if s != "val" or task.val is not task.test]
    duplicates = {
        kind: sum(len(pair[index]) - len(np.unique(pair[index])) for pair in distinct)
        for index, kind in enumerate(("images", "captions"))
    }
    if task.kind in _WITHOUT_TEXTS:  # many images have the same prompt
        duplicates["captions"] = 0
    return {
        "splits": {s: {"images": len(i), "captions": len(c)} for s, (i, c) in hashes.items()},
        "unseen": {"images": len(task.unseen), "captions": sum(len(e.texts) for e in task.unseen)},
        "duplicates": duplicates,
        "overlap": {s: int(np.isin(hashes[s][0], hashes["train"][0]).sum()) for s in SPLITS[1:]},
    }


def _hashes(examples: Sequence[Example]) -> tuple[np.ndarray, np.ndarray]:
    images, captions = array("Q"), array("Q")
    for image, texts, *_ in examples:
        images.append(int.from_bytes(image_digest(image)[:8]))
        captions.extend(_short(text.encode() for text in texts))
    return np.array(images), np.array(captions)


def _short(contents: Iterable[bytes]) -> list[int]:
    return [int.from_bytes(hashlib.sha256(content).digest()[:8]) for content in contents]
