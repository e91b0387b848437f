"""Reads a task's folder or file into examples. No image is opened."""

import posixpath
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict
from functools import partial
from pathlib import Path

from comem_jax.data.discovery import ANNOTATIONS, Layout, advice_on, discover
from comem_jax.data.folders import other_files
from comem_jax.data.formats import FORMATS
from comem_jax.data.locating import ImageLocator, Place
from comem_jax.data.reading import Reading, ReadOptions
from comem_jax.data.splits import SPLIT_WORDS, SPLITS, make_splits
from comem_jax.data.streamed import Shard, StreamedExamples
from comem_jax.types import Example, ImageSource, Origin, Task, UserError

_Captions = dict[ImageSource, list[str]]
_Rows = dict[tuple[str, str | ImageSource], list[str]]  # captions by split and image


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
    if held_out_only and set(layout.files.values()) & {"val", "test"}:
        layout = layout._replace(files={f: s for f, s in layout.files.items() if s != "train"})
    collector = _Collector(layout, reading)
    found = collector.streamed() if FORMATS[layout.format].streamed else collector.merged()

    train, val, test = (found.get(split, []) for split in SPLITS)
    if train and "" in found:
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
    origin = Origin(layout.format, tuple(reading.notes), tuple(collector.skipped))
    return Task(years or task_name(path), train, val, test, source, origin)


def task_name(path: Path) -> str:
    """`shoes`, `shoes.csv`, `shoes/train.csv` and `shoes/annotations` are all "shoes"."""
    path = path.resolve() if path.name in ("", "..") else path
    name = path.name if path.is_dir() else path.stem
    says_nothing = path.is_file() and (name.lower() in SPLIT_WORDS or ANNOTATIONS.fullmatch(name))
    if (says_nothing or name == "annotations") and path.parent.name:
        return task_name(path.parent)
    return name


class _Collector:
    """Gathers a layout's rows into examples, by split."""

    def __init__(self, layout: Layout, reading: Reading) -> None:
        self.layout, self.reading = layout, reading
        self.read = FORMATS[layout.format].read
        self.skipped: list[str] = []

    def merged(self) -> dict[str, Sequence[Example]]:
        """Rows that share an image are its captions."""
        splits: dict[str, _Captions] = defaultdict(dict)
        locator, lost, any_found = ImageLocator(self.layout.home, self.reading), None, False
        for file, file_split in self.layout.files.items():
            rows = self._rows(file, file_split)
            names = [image for _, image in rows if isinstance(image, str)]
            place = locator.locate(file, names) if names else None
            any_found |= bool(place) or len(names) < len(rows)
            if names and not place:
                lost = lost or (file, names[0])
            place = place or Place(file.parent)
            for (split, image), captions in rows.items():
                source = place.image(image) if isinstance(image, str) else image
                splits[split].setdefault(source, []).extend(captions)
        if lost and not any_found:
            raise self._no_images(*lost)
        return {
            split: [Example(image, tuple(captions)) for image, captions in images.items()]
            for split, images in splits.items()
        }

    def streamed(self) -> dict[str, Sequence[Example]]:
        shards = defaultdict(list)
        for file, split in self.layout.files.items():
            count = len(self._rows(file, split))
            shards[split].append(Shard.of(partial(self._read_again, file), [True] * count))
        return {split: StreamedExamples(parts) for split, parts in shards.items()}

    def _read_again(self, file: Path) -> list[Example]:
        rows = _Collector(self.layout, self.reading)._rows(file, "").items()
        return [Example(i, tuple(texts)) for (_, i), texts in rows if not isinstance(i, str)]

    def _rows(self, file: Path, file_split: str) -> _Rows:
        rows: _Rows = defaultdict(list)
        for image, captions, place, split in self.read(file, self.reading):
            if image is None or not captions:
                self.skipped.append(f"{file}, {place}: no {'caption' if image else 'image'}")
                continue
            if isinstance(image, str) and "://" not in image:
                image = posixpath.normpath(image.replace("\\", "/"))
            rows[split or file_split, image].extend(captions)
        return dict(rows)

    def _no_images(self, file: Path, name: str) -> UserError:
        home = self.layout.home
        if "://" in name:
            advice = " It lists addresses: download them first, with img2dataset for example."
        else:
            advice = advice_on(other_files(home)) or (
                " Give their folder with data.images, or the right column with data.image_column."
            )
        return UserError(
            f"{file} names images such as {name[:200]!r}, but {home} has none.{advice}"
        )
