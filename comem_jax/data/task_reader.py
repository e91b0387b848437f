"""Reads a task's folder or file into examples. No image is opened."""

from dataclasses import asdict
from pathlib import Path

from comem_jax.data.collecting import Collector
from comem_jax.data.discovery import ANNOTATIONS, discover
from comem_jax.data.formats import FORMATS
from comem_jax.data.reading import Reading, ReadOptions
from comem_jax.data.splits import SPLIT_WORDS, SPLITS, make_splits
from comem_jax.types import Task, UserError


def read_task(
    path: Path,
    options: ReadOptions | None = None,
    *,
    years: str = "",
    held_out_only: bool = False,
    whole: bool = False,
) -> Task:
    """The task at `path`. If it has no held-out data, splits are made by image.

    Args:
        years: which part of a dataset that is a stream by year.
        held_out_only: leave the training files unread, where there are others.
        whole: make no splits. Data without held-out splits is then all of each split.
    """
    path, reading = path.expanduser().absolute(), Reading(options or ReadOptions())
    layout = discover(path, reading, years)
    if held_out_only and any(source.split in ("val", "test") for source in layout.sources):
        layout = layout._replace(sources=[s for s in layout.sources if s.split != "train"])
    collector, streamed = Collector(layout, reading), FORMATS[layout.sources[0].format].streamed
    found = collector.streamed() if streamed else collector.merged()

    train, val, test = (found.get(split, []) for split in SPLITS)
    if train and found.get(""):
        reading.note(f"Images that are in no split are left out: {len(found['']):,}.")
    train, share = train or found.get("", []), reading.options.held_out_share
    if not (train or val or test):
        first = f" {collector.skipped[0]}." if collector.skipped else ""
        raise UserError(f"{path} has no image with a caption.{first} Is it the right data?")
    if not (val or test) and whole:
        val = test = train
        reading.note(f"It has no held-out split, so all {len(train):,} images are scored.")
    elif not (val or test):
        train, val, test = make_splits(train, share)
        if test:
            reading.note(
                "It has no held-out split, so images are held out by a hash of their names: "
                f"{len(val):,} for val and {len(test):,} for test (data.held_out_share)."
            )
    elif not test:
        reading.note("It has no test split, so val serves as both.")
        test = val

    source = {"path": str(path), "options": asdict(reading.options), "years": years, "whole": whole}
    return Task(years or task_name(path), train, val, test, source, collector.origin())


def task_name(path: Path) -> str:
    """`shoes`, `shoes.csv`, `shoes/train.csv` and `shoes/annotations` are all "shoes"."""
    path = path.resolve() if path.name in ("", "..") else path
    name = path.name if path.is_dir() else path.stem
    says_nothing = path.is_file() and (name.lower() in SPLIT_WORDS or ANNOTATIONS.fullmatch(name))
    if (says_nothing or name == "annotations") and path.parent.name:
        return task_name(path.parent)
    return name
