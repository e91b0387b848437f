"""Finds the folder that a manifest's image names start from."""

import os
import re
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from comem_jax.data.files.file_names import is_address, spellings, tails
from comem_jax.data.files.folders import subfolders
from comem_jax.data.images import SUFFIXES, ImageFile
from comem_jax.data.reading import WARNING, Reading, refusal
from comem_jax.data.splits.making import SPLIT_WORDS, split_of

_SAMPLE = 32  # names tried in each place
_MOST_PLACES = 4  # for one list of names
_ABSOLUTE = re.compile(r"/|[A-Za-z]:/")


class Place(NamedTuple):
    """A name, less `prefix` and plus `suffix`, is a path from `folder`."""

    folder: Path
    prefix: str = ""
    suffix: str = ""

    def image(self, name: str) -> ImageFile:
        name = name.removeprefix(self.prefix)
        file, *others = spellings(name + self.suffix)
        if others and not self._has(file) and (found := next(filter(self._has, others), None)):
            name, file = name.partition("?")[0], found
        return ImageFile(name, self.folder, file)

    def holds(self, name: str) -> bool:
        return self._has(self.image(name).file)

    def _has(self, file: str) -> bool:
        # Unlike a Path, this takes any text, however long.
        return os.path.isfile(os.path.join(self.folder, file))  # noqa: PTH113, PTH118


class ImageLocator:
    """Looks in `data.images`, then beside the manifest, then in the task's folder and below it.

    It never looks in the folders beside the task's, where other images may have the same names.
    """

    def __init__(self, home: Path, reading: Reading, folder_is_a_hint: bool = False) -> None:
        self.home, self.reading, self._folder_is_a_hint = home, reading, folder_is_a_hint
        self._given = [Path(folder) for folder in [reading.options.images] if folder]

    def locate(self, manifest: Path, split: str, names: Sequence[str]) -> dict[str, ImageFile]:
        """The file for each of `names`, which use "/". Empty if none of them is anywhere."""
        files = self._located(manifest, split, names)
        first: dict[tuple[Path, str], str] = {}
        for name in (name for name in files if "?" in name):
            if (other := first.setdefault((files[name].folder, files[name].file), name)) != name:
                self.reading.note(
                    f"{WARNING}Names that differ only in the query, such as {other[:200]!r} and "
                    f"{name[:200]!r}, are read as one file. If they are different images, save "
                    "each under its whole name."
                )
                break
        return files

    def _located(self, manifest: Path, split: str, names: Sequence[str]) -> dict[str, ImageFile]:
        addresses = list(filter(is_address, names))
        if not addresses:
            return self._files(manifest, split, names)
        files = self._files(manifest, split, [name for name in names if not is_address(name)])
        for paths in tails(addresses):
            if found := self._files(manifest, split, list(paths.values())):
                self.reading.note("Addresses are matched to files by name. None is downloaded.")
                files |= {address: found[path] for address, path in paths.items()}
                break
        missing = Place(manifest.parent).image
        return files and {name: files.get(name) or missing(name) for name in names}

    def _files(self, manifest: Path, split: str, names: Sequence[str]) -> dict[str, ImageFile]:
        if not (names and (place := self._place(manifest, split, _sample(names)))):
            return {}
        files = {name: place.image(name) for name in names}
        found, rest = list(filter(place.holds, _sample(names))), names
        # COCO's training list spans two folders. But a folder that repeats names is another set.
        for _ in range(_MOST_PLACES - 1):
            if all(map(place.holds, _sample(rest))):
                break
            rest = [name for name in rest if not place.holds(name)]
            other = self._place(manifest, split, _sample(rest), without=found)
            if not other:
                break
            place = other
            files |= {name: place.image(name) for name in rest if place.holds(name)}
        return files

    def _place(
        self, manifest: Path, split: str, sample: Sequence[str], without: Sequence[str] = ()
    ) -> Place | None:
        for places in self._alternatives(manifest.parent, split, sample[0]):
            hits = {place: sum(map(place.holds, sample)) for place in places}
            if found := {p: n for p, n in hits.items() if n and not any(map(p.holds, without))}:
                place = self._best(found, manifest, split, sample)
                if place.folder != manifest.parent:
                    self.reading.note(f"Images are in {place.folder}.")
                return place
        return None

    def _alternatives(self, beside: Path, split: str, name: str) -> Iterator[list[Place]]:
        """Groups of places, the likeliest first."""
        *folders, _ = name.split("/")
        # The names may be from another machine, or from the folder that their author worked in.
        prefixes = ["/".join(folders[:end]) + "/" for end in range(1, len(folders) + 1)]
        if self._folder_is_a_hint or _ABSOLUTE.match(name):
            safe = prefixes
        else:
            safe = [prefix for prefix in prefixes if self.home.name in prefix.split("/")]
        suffixes = ("",) if name.lower().endswith(SUFFIXES) else ("", *SUFFIXES[:4])

        def within(*groups: list[Path]) -> Iterator[list[Place]]:
            for roots in groups:
                for prefix in ("", *safe):
                    yield [Place(root, prefix, suffix) for root in roots for suffix in suffixes]

        if self._given:
            yield from within(self._given, self._below_given)
        if not name.startswith("/"):  # or it would be found from any folder at all
            yield [Place(beside / word) for word in SPLIT_WORDS if SPLIT_WORDS[word] == split]
        yield [Place(beside)]
        yield from within([self.home], self._below_home)
        yield from ([Place(self.home, prefix)] for prefix in prefixes[:-1])

    @cached_property
    def _below_home(self) -> list[Path]:
        return subfolders(self.home)

    @cached_property
    def _below_given(self) -> list[Path]:
        return subfolders(self._given[0])

    def _best(
        self, hits: dict[Place, int], manifest: Path, split: str, sample: Sequence[str]
    ) -> Place:
        """The split's own folder; then the fullest; then one named like the manifest."""

        def merit(place: Place) -> tuple[bool, int, int, bool]:
            top = next(t for t in (*self._given, self.home) if place.folder.is_relative_to(t))
            folder = place.folder.relative_to(top)  # the folders above the data say nothing of it
            own = bool(split) and split_of(folder) == split
            shared = _words(manifest.stem) & _words(place.folder.name)
            return own, hits[place], len(shared), "thumbnails" not in folder.parts

        first, *others = (place for place in hits if merit(place) == max(map(merit, hits)))
        others = [p for p in others if any(map(p.holds, filter(first.holds, sample)))]
        # One inside the other is the same archive, unpacked twice.
        if rivals := [
            p for p in others if not p.folder.resolve().is_relative_to(first.folder.resolve())
        ]:
            both = f"{first.folder} and {rivals[0].folder}"
            raise refusal(manifest, "", f"both {both} have its images. Choose with data.images.")
        return first


def _sample(names: Sequence[str]) -> Sequence[str]:
    return names[:: max(len(names) // _SAMPLE, 1)]


def _words(name: str) -> set[str]:
    return set(re.findall(r"[^\W\d_]+|\d+", name.lower()))
