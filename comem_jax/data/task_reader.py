"""Reads a task's folder or file into examples. No image is opened."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path

from comem_jax.common.errors import UserError
from comem_jax.data.collecting import Collector, NoImages, folder_of
from comem_jax.data.examples import Example, Task
from comem_jax.data.files.accounting import PASSED_OVER, account_for
from comem_jax.data.files.discovery import ANNOTATIONS, discover
from comem_jax.data.formats import FORMATS
from comem_jax.data.reading import LEGACY, Reading, ReadOptions
from comem_jax.data.splits.columns import NO_COLUMN, found_split_column
from comem_jax.data.splits.making import SPLIT_WORDS, SPLITS, make_splits, split_of
from comem_jax.data.splits.names import bare_name, held_out_folder, splits_of_folders
from comem_jax.data.streamed import select

_Found = dict[str, Sequence[Example]]  # by split; "" for those that are in none


def read_task(
    path: Path,
    options: ReadOptions | None = None,
    *,
    years: str = "",
    group: str = "",
    beside: Sequence[str] = (),
    held_out_only: bool = False,
    whole: bool = False,
) -> Task:
    """The task at `path`. If it has no held-out data, splits are made by image.

    Args:
        years: which part of a dataset that is a stream by year.
        group: which of the folder's tables, where there is one for each task and split.
        beside: the folders next to `path` that are its held-out splits, such as `maps_test`.
        held_out_only: leave the training files unread, where there are others.
        whole: make no splits. Data without held-out splits is then all of each split.
    """
    path, options = path.expanduser().absolute(), options or ReadOptions()
    collector, found = _tables_or_shards(path, options, years, group, held_out_only)
    reading = collector.reading
    for name in beside:
        _hold_out(path.parent / name, collector, found)

    train, val, test = (found.get(split, []) for split in SPLITS)
    if train and (strays := found.get("")):
        reading.drop("Images that are in no split are left out", len(strays))
    train, share = train or found.get("", []), options.held_out_share
    if not (train or val or test):
        first = f" {collector.skipped[0]}." if collector.skipped else ""
        raise UserError(f"{path} has no image with a caption.{first} Is it the right data?")
    why = "No split of its own is used" if reading.has_unused_split else "It has no held-out split"
    if not (val or test) and whole:
        val = test = train
        reading.note(f"{why}, so all {len(train):,} images are scored.")
    elif not (val or test):
        train, val, test = make_splits(train, share)
        if test:
            reading.note(
                f"{why}, so images are held out by a hash of their names: "
                f"{len(val):,} for val and {len(test):,} for test (data.held_out_share)."
            )
    elif not test:
        reading.note("It has no test split, so val serves as both.")
        test = val

    source = {"path": str(path), "options": asdict(options), "years": years, "whole": whole}
    source |= {"group": group} if group else {}
    source |= {"beside": list(beside)} if beside else {}
    name = years or group or task_name(path)
    return Task(name, train, val, test, source, collector.origin(), kind=collector.kind)


def task_name(path: Path) -> str:
    """`shoes`, `shoes.csv`, `shoes/train.csv` and `shoes/annotations` are all "shoes"."""
    path = path.resolve() if path.name in ("", "..") else path
    name = path.name if path.is_dir() else bare_name(path.name)
    says_nothing = path.is_file() and (name.lower() in SPLIT_WORDS or ANNOTATIONS.fullmatch(name))
    if (says_nothing or name == "annotations") and path.parent.name:
        return task_name(path.parent)
    return name


def _tables_or_shards(
    path: Path, options: ReadOptions, years: str = "", group: str = "", held_out_only: bool = False
) -> tuple[Collector, _Found]:
    try:
        collector, found = _collected(path, Reading(options), years, group, held_out_only)
    except NoImages:
        found = {}  # a table may be all that is left of images that were packed into shards
        with suppress(UserError):
            if path.is_dir() and not options.format:
                shards = Reading(replace(options, format="webdataset"))
                collector, found = _collected(path, shards, years, group, held_out_only)
        if not any(found.values()):
            raise
    return collector, found


def _hold_out(folder: Path, collector: Collector, found: _Found) -> None:
    """Adds all of `folder` to the split that it is named after."""
    reading, split = collector.reading, split_of(Path(folder.name))
    other, held_out = _tables_or_shards(folder, reading.options)
    parts = [part for part in (found.get(split), *held_out.values()) if part]
    found[split] = parts[0] if len(parts) == 1 else [e for part in parts for e in part]
    reading.note(f"{folder.name!r} is taken for the {split} split. If it is not, rename it.")
    for note in other.reading.notes:
        reading.note(note)
    for reason, count in other.reading.dropped.items():
        first = other.reading.examples.get(reason)
        reading.drop(reason, count, f"../{folder.name}/{first[0]}" if first else "")
    collector.skipped += other.skipped
    collector.kind = collector.kind or other.kind


def _collected(
    path: Path, reading: Reading, years: str, group: str, held_out_only: bool
) -> tuple[Collector, _Found]:
    """The examples, in the splits that the data itself gives them."""
    layout = discover(path, reading, years, group)
    is_all = path.is_dir() and not (years or group)  # or else other tasks may use the other files
    if held_out_only and any(source.split in ("val", "test") for source in layout.sources):
        wanted = [source for source in layout.sources if source.split != "train"]
        layout, is_all = layout._replace(sources=wanted), is_all and wanted == layout.sources
    collector, format = Collector(layout, reading), FORMATS[layout.sources[0].format]
    found = collector.streamed() if format.streamed else collector.merged()

    if column := found_split_column(reading, any(found.get(split) for split in ("val", "test"))):
        again = Reading(reading.options, split_column=column)
        again.note(f"The splits are in the column {column!r}; data.split_column changes that.")
        return _collected(path, again, years, group, held_out_only)
    is_all_train = all(source.split == "train" for source in layout.sources)
    whole = "train" if is_all_train else ""
    by_folder = format.splits_by_path and reading.options.split_column not in (NO_COLUMN, LEGACY)
    if by_folder and [split for split in found if found[split]] == [whole]:
        found = _by_folder(found[whole], collector) or found
    if is_all:
        account_for(path, reading, layout.passed_over)
    else:
        for file in sorted(layout.passed_over):
            reading.drop(PASSED_OVER, example=file.name)
    reading.used.clear()
    return collector, found


def _by_folder(examples: Sequence[Example], collector: Collector) -> _Found:
    """One table or shard may have its images in `train` and `test`."""
    if not (splits := splits_of_folders(collector.folders)):
        if name := held_out_folder(collector.folders):
            collector.reading.note_unused_split(
                f"The folder {name!r} of some images is not taken for a split. If it is one, say "
                "so in a column called split, or call the folders train, val and test."
            )
        return {}
    collector.reading.note(
        f"The splits are the folders that the images are in; data.split_column={NO_COLUMN} "
        "changes that."
    )
    return {
        s: select(examples, (splits[folder_of(e.image)] == s for e in examples)) for s in SPLITS
    }
