"""Reads a task's folder or file into examples. No image is opened."""

import posixpath
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict
from functools import partial
from pathlib import Path

from comem_jax.data.discovery import ANNOTATIONS, Layout, Source, advice_on, discover
from comem_jax.data.folders import other_files
from comem_jax.data.formats import FORMATS
from comem_jax.data.images import ImageFile
from comem_jax.data.locating import ImageLocator, Place
from comem_jax.data.reading import Reading, ReadOptions
from comem_jax.data.splits import SPLIT_WORDS, SPLITS, make_splits
from comem_jax.data.streamed import Shard, StreamedExamples
from comem_jax.types import Example, ImageSource, Origin, Task, UserError

_Captions = dict[ImageSource, list[str]]
_Rows = dict[str, dict[str | ImageSource, list[str]]]  # captions by split and image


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
    collector, formats = _Collector(layout, reading), [s.format for s in layout.sources]
    found = collector.streamed() if FORMATS[formats[0]].streamed else collector.merged()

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
    origin = Origin(
        ", ".join(dict.fromkeys(formats)), tuple(reading.notes), tuple(collector.skipped)
    )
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
        self.skipped: list[str] = []

    def merged(self) -> dict[str, Sequence[Example]]:
        """Rows that share an image are its captions."""
        splits: dict[str, _Captions] = defaultdict(dict)
        locator, lost, any_found = ImageLocator(self.layout.home, self.reading), None, False
        for source in self.layout.sources:
            for split, rows in self._rows(source).items():
                names = [image for image in rows if isinstance(image, str)]
                files = locator.locate(source.path, split, names) if names else {}
                any_found |= bool(files) or len(names) < len(rows)
                if names and not files:
                    lost = lost or (source.path, names[0])
                    files = {name: Place(source.path.parent).image(name) for name in names}
                for image, captions in rows.items():
                    located = files[image] if isinstance(image, str) else image
                    splits[split].setdefault(located, []).extend(captions)
        if lost and not any_found:
            raise self._no_images(*lost)
        self._keep_held_out_apart(splits)
        return {
            split: [Example(image, tuple(captions)) for image, captions in images.items()]
            for split, images in splits.items()
        }

    def streamed(self) -> dict[str, Sequence[Example]]:
        shards = defaultdict(list)
        for source in self.layout.sources:
            count = len(self._rows(source)[source.split])
            shards[source.split].append(Shard.of(partial(self._read_again, source), [True] * count))
        return {split: StreamedExamples(parts) for split, parts in shards.items()}

    def _read_again(self, source: Source) -> list[Example]:
        rows = _Collector(self.layout, self.reading)._rows(source)[source.split].items()
        return [Example(image, tuple(texts)) for image, texts in rows if not isinstance(image, str)]

    def _rows(self, source: Source) -> _Rows:
        rows: _Rows = defaultdict(dict)
        for image, captions, place, split in FORMATS[source.format].read(source.path, self.reading):
            if image is None or not captions:
                self.skipped.append(f"{source.path}, {place}: no {'caption' if image else 'image'}")
                continue
            if isinstance(image, str) and "://" not in image:
                image = posixpath.normpath(image.replace("\\", "/"))
            rows[split or source.split].setdefault(image, []).extend(captions)
        return rows

    def _keep_held_out_apart(self, splits: dict[str, _Captions]) -> None:
        """Rows split at random, or an `all.csv` beside `test.csv`, put one file on both sides."""

        def identity(image: ImageSource) -> object:
            return f"{image.folder}/{image.file}" if isinstance(image, ImageFile) else image

        held_out = {identity(image) for split in ("val", "test") for image in splits.get(split, ())}
        for train in (splits[name] for name in ("train", "") if held_out and name in splits):
            if both := [image for image in train if identity(image) in held_out]:
                self.reading.note(
                    f"Images that are also held out are not trained on: {len(both):,}."
                )
            for image in both:
                del train[image]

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
