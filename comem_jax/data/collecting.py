"""Gathers the rows of a task's files into examples, and finds their images."""

import posixpath
from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from comem_jax.common.errors import UserError
from comem_jax.data.examples import Example, ImageSource, Origin, Text, example_of
from comem_jax.data.files.discovery import Layout, Source, advice_on
from comem_jax.data.files.folders import other_files
from comem_jax.data.files.locating import ImageLocator, Place
from comem_jax.data.formats import FORMATS
from comem_jax.data.images import ImageFile
from comem_jax.data.reading import Reading, Row
from comem_jax.data.streamed import Shard, StreamedExamples

KEEP_SPLITS = " If the data is split by text and not by image, set data.keep_splits=true."

_Captions = dict[ImageSource, list[Text]]
_Rows = dict[str, dict[str | ImageSource, list[Text]]]  # captions by split and image


class NoImages(UserError):
    """None of the images that a task's files name is there."""


class Collector:
    """Gathers a layout's rows into examples, by split."""

    def __init__(self, layout: Layout, reading: Reading) -> None:
        self.layout, self.reading = layout, reading
        self.skipped: list[str] = []
        self.folders: set[str] = set()  # those that the images are in
        self.kind = ""  # that of the rows so far
        self._kinds: dict[str, str] = {}  # where each was first seen

    def origin(self) -> Origin:
        formats = dict.fromkeys(source.format for source in self.layout.sources)
        notes, ignored = self.reading.all_notes(), tuple((+self.reading.dropped).items())
        return Origin(", ".join(formats), notes, tuple(self.skipped), ignored=ignored)

    def merged(self) -> dict[str, Sequence[Example]]:
        """Rows that share an image are its captions."""
        splits: dict[str, _Captions] = defaultdict(dict)
        hinted = FORMATS[self.layout.sources[0].format].folder_is_a_hint
        locator, lost, any_found = ImageLocator(self.layout.home, self.reading, hinted), None, False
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
        for image in (image for images in splits.values() for image in images):
            self.folders.add((path := path_of(image)).rpartition("/")[0])
            if isinstance(image, ImageFile):
                self.reading.used.add(path)
        keep_held_out_apart(splits, self.reading)
        return {
            split: [example_of(image, captions) for image, captions in images.items()]
            for split, images in splits.items()
        }

    def streamed(self) -> dict[str, Sequence[Example]]:
        shards = defaultdict(list)
        for source in self.layout.sources:
            for split, images in (self._rows(source) or {source.split: {}}).items():
                self.folders |= {folder_of(i) for i in images if not isinstance(i, str)}
                read = partial(self._read_again, source, split)
                shards[split].append(Shard.of(read, [True] * len(images)))
        return {split: StreamedExamples(parts) for split, parts in shards.items()}

    def _read_again(self, source: Source, split: str) -> list[Example]:
        again = Reading(self.reading.options, split_column=self.reading.split_column)
        rows = Collector(self.layout, again)._rows(source)[split].items()  # nothing counts twice
        return [example_of(image, texts) for image, texts in rows if not isinstance(image, str)]

    def _rows(self, source: Source) -> _Rows:
        rows: _Rows = defaultdict(dict)
        self.reading.use(source.path)
        last_name, normal = "", ""  # a row is mostly like the one before it
        for row in FORMATS[source.format].read(source.path, self.reading):
            image, captions, place, split, lacks, kind = row
            if image is None or not captions:
                self.skipped.append(f"{source.path}, {place}: no {lacks if image else 'image'}")
                if isinstance(image, str):
                    self.reading.uncaptioned[image.replace("\\", "/").rpartition("/")[2]] += 1
                elif isinstance(image, ImageFile):
                    self.reading.use(path_of(image))
                continue
            if kind != self.kind:
                self.kind = kind
                self._check_kind(row, source.path)
            if isinstance(image, str) and "://" not in image:
                if image != last_name:
                    last_name, normal = image, posixpath.normpath(image.replace("\\", "/"))
                image = normal
            rows[split or source.split].setdefault(image, []).extend(captions)
        return rows

    def _check_kind(self, row: Row, path: Path) -> None:
        if row.kind not in self._kinds:
            self._kinds[row.kind] = f"{path}, {row.place} is {row.kind} data"
        if len(self._kinds) > 1:
            raise UserError(
                f"{', but '.join(self._kinds.values())}. A task is of one kind: give all of its "
                "rows the same columns, or make two tasks."
            )

    def _no_images(self, file: Path, name: str) -> UserError:
        home = self.layout.home
        if "://" in name:
            advice = " It lists addresses: download them first, with img2dataset for example."
        else:
            advice = advice_on(other_files(home)) or (
                " Give their folder with data.images, or the right column with data.image_column."
            )
        return NoImages(f"{file} names images such as {name[:200]!r}, but {home} has none.{advice}")


def keep_held_out_apart(splits: dict[str, _Captions], reading: Reading) -> None:
    """Rows split at random, or an `all.csv` beside `test.csv`, put one file on both sides."""

    def identity(image: ImageSource) -> object:
        return f"{image.folder}/{image.file}" if isinstance(image, ImageFile) else image

    held_out = {identity(image) for split in ("val", "test") for image in splits.get(split, ())}
    for name in (name for name in ("train", "") if held_out and name in splits):
        train = splits[name]
        if not (both := [image for image in train if identity(image) in held_out]):
            continue
        if name and reading.options.keep_splits:
            reading.note(
                f"Images that are both trained on and held out: {len(both):,} (data.keep_splits)."
            )
            continue
        texts = sum(map(len, train.values()))
        share = sum(len(train.pop(image)) for image in both) / texts
        reading.note(
            f"Images that are also held out are not trained on: {len(both):,}, with "
            f"{share:.1%} of the training texts.{KEEP_SPLITS if name else ''}"
        )


def path_of(image: ImageSource) -> str:
    """Where a file is. For an image inside a table or a shard, its name there."""
    if not isinstance(image, ImageFile):
        return getattr(image, "saved_as", "") or image.name
    return image.file if image.file.startswith("/") else f"{image.folder}/{image.file}"


def folder_of(image: ImageSource) -> str:
    return path_of(image).rpartition("/")[0]
