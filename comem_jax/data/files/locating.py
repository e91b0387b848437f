"""Finds the file on disk for each name or address that a manifest gives an image."""

import os
import re
import unicodedata
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import product
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

from comem_jax.data.files.folders import subfolders
from comem_jax.data.images import SUFFIXES, ImageFile, is_image
from comem_jax.data.reading import WARNING, Reading, refusal
from comem_jax.data.splits.making import SPLIT_WORDS, split_of

_SAMPLE = 32  # names tried in each place
_MOST_PLACES = 4  # for one list of names
_ABSOLUTE = re.compile(r"/|[A-Za-z]:/")
_ADDRESS_DEPTH = 8  # parts of an address that may be folders on disk


class Place(NamedTuple):
    """Where names lead: a name, less `prefix` and plus `suffix`, is a path from `folder`."""

    folder: Path
    prefix: str = ""
    suffix: str = ""

    def image(self, name: str) -> ImageFile:
        name = name.removeprefix(self.prefix)
        file, *others = _spellings(name + self.suffix)
        if others and not self._has(file) and (found := next(filter(self._has, others), None)):
            name, file = name.partition("?")[0], found
        return ImageFile(name, self.folder, file)

    def holds(self, name: str) -> bool:
        return self._has(self.image(name).file)

    def _has(self, file: str) -> bool:
        # Unlike a Path, this takes any text, however long.
        return os.path.isfile(os.path.join(self.folder, file))  # noqa: PTH113, PTH118


@dataclass
class ImageLocator:
    """Looks in `data.images`, then beside the manifest, then in the task's folder and below it.

    It never looks in the folders beside the task's, where other images may have the same names.
    """

    manifest: Path
    split: str
    home: Path
    reading: Reading
    folder_is_a_hint: bool = False

    def locate(self, names: Sequence[str]) -> dict[str, ImageFile]:
        """Finds the file for each of `names`, which use "/". It is empty if none is anywhere."""
        files = self._files([name for name in names if not _is_address(name)])
        for paths in _tails(list(filter(_is_address, names))):
            if found := self._files(list(paths.values())):
                self.reading.note("Addresses are matched to files by name. None is downloaded.")
                files |= {address: found[path] for address, path in paths.items()}
                break
        if files and len(files) < len(names):
            beside = Place(self.manifest.parent)
            files = {name: files.get(name) or beside.image(name) for name in names}
        first: dict[tuple[Path, str], str] = {}
        for name in (name for name in names if "?" in name and files):
            if (other := first.setdefault((files[name].folder, files[name].file), name)) != name:
                self.reading.note(
                    f"{WARNING}Names that differ only in the query, such as {other[:200]!r} and "
                    f"{name[:200]!r}, are read as one file. If they are different images, save "
                    "each under its whole name."
                )
                break
        return files

    def _files(self, names: Sequence[str]) -> dict[str, ImageFile]:
        if not (names and (place := self._place(_sample(names)))):
            return {}
        files = {name: place.image(name) for name in names}
        found, rest = list(filter(place.holds, _sample(names))), names
        # COCO's training list spans two folders. But a folder that repeats names is another set.
        for _ in range(_MOST_PLACES - 1):
            if all(map(place.holds, _sample(rest))):
                break
            rest = [name for name in rest if not place.holds(name)]
            if not (place := self._place(_sample(rest), without=found)):
                break
            files |= {name: place.image(name) for name in rest if place.holds(name)}
        return files

    def _place(self, sample: Sequence[str], without: Sequence[str] = ()) -> Place | None:
        for places in self._alternatives(sample[0]):
            hits = {place: sum(map(place.holds, sample)) for place in places}
            if found := {p: n for p, n in hits.items() if n and not any(map(p.holds, without))}:
                place = self._best(found, sample)
                if place.folder != self.manifest.parent:
                    self.reading.note(f"Images are in {place.folder}.")
                return place
        return None

    def _alternatives(self, name: str) -> Iterator[list[Place]]:
        """Yields groups of places to try, the likeliest first."""
        *folders, _ = name.split("/")
        # The names may be from another machine, or from the folder that their author worked in.
        prefixes = ["/".join(folders[:end]) + "/" for end in range(1, len(folders) + 1)]
        is_foreign = self.folder_is_a_hint or _ABSOLUTE.match(name)
        safe = [prefix for prefix in prefixes if is_foreign or self.home.name in prefix.split("/")]
        suffixes = ("",) if is_image(name) else ("", *SUFFIXES[:4])
        below = self.reading.shared.setdefault("subfolders", cache(subfolders))

        def within(top: Path) -> Iterator[list[Place]]:
            for roots, prefix in product(([top], below(top)), ("", *safe)):
                yield [Place(root, prefix, suffix) for root in roots for suffix in suffixes]

        beside = self.manifest.parent
        if given := self.reading.options.images:
            yield from within(Path(given))
        if not name.startswith("/"):  # or it would be found from any folder at all
            yield [Place(beside / word) for word in SPLIT_WORDS if SPLIT_WORDS[word] == self.split]
        yield [Place(beside)]
        yield from within(self.home)
        yield from ([Place(self.home, prefix)] for prefix in prefixes[:-1])

    def _best(self, hits: dict[Place, int], sample: Sequence[str]) -> Place:
        """Chooses the split's own folder, then the fullest, then one named like the manifest."""
        tops = [Path(top) for top in (self.reading.options.images, self.home) if top]

        def merit(place: Place) -> tuple[bool, int, int, bool]:
            top = next(t for t in tops if place.folder.is_relative_to(t))
            folder = place.folder.relative_to(top)  # the folders above the data say nothing of it
            own = bool(self.split) and split_of(folder) == self.split
            shared = _words(self.manifest.stem) & _words(place.folder.name)
            return own, hits[place], len(shared), "thumbnails" not in folder.parts

        first, *others = (place for place in hits if merit(place) == max(map(merit, hits)))
        others = [p for p in others if any(map(p.holds, filter(first.holds, sample)))]
        # One inside the other is the same archive, unpacked twice.
        inside = first.folder.resolve()
        if rivals := [p for p in others if not p.folder.resolve().is_relative_to(inside)]:
            both = f"both {first.folder} and {rivals[0].folder}"
            raise refusal(self.manifest, "", f"{both} have its images. Choose with data.images.")
        return first


def _sample(names: Sequence[str]) -> Sequence[str]:
    return names[:: max(len(names) // _SAMPLE, 1)]


def _words(name: str) -> set[str]:
    return set(re.findall(r"[^\W\d_]+|\d+", name.lower()))


def _spellings(name: str) -> Sequence[str]:
    """Lists a name as it is, without a query, percent-decoded, and in both Unicode forms.

    macOS writes an accent as a second character, and most programs write the pair as one.
    """
    if name.isascii() and "%" not in name and "?" not in name:
        return (name,)
    bare = name.partition("?")[0]
    names = [name, bare, unquote(bare)]
    names += [unicodedata.normalize(form, each) for each in names for form in ("NFC", "NFD")]
    return list(dict.fromkeys(names))


def _is_address(name: str) -> bool:
    return "://" in name or "/?" in name


def _tails(addresses: Sequence[str]) -> Iterator[dict[str, str]]:
    """Yields each address's last few parts as a path, with ever fewer, down to the file's name.

    Addresses that would share a path keep their whole one, so that neither takes the other's file.
    """
    parts = {address: _parts(address) for address in addresses}
    distinct = {_without_query(each) for each in parts.values()}
    for depth in range(min(max(map(len, distinct), default=0), _ADDRESS_DEPTH), 0, -1):
        uses = Counter(each[-depth:] for each in distinct)
        yield {
            address: "/".join(each[-depth:] if uses[_without_query(each)[-depth:]] == 1 else each)
            for address, each in parts.items()
        }


def _parts(address: str) -> tuple[str, ...]:
    """Splits an address into host, folders and file, which keeps the query, as wget leaves it."""
    path, mark, query = address.partition("#")[0].split("://", 1)[-1].partition("?")
    values = (unquote(item.partition("=")[2]) for item in query.split("&"))
    file = next((value for value in values if is_image(value)), None)
    if file and not is_image(path):  # a script serves it, as in /files/?d=a/b.jpg
        path, mark, query = file, "", ""
    *folders, last = [part for part in re.split(r"[/\\]", path) if part.strip(".")] or [""]
    return (*folders, last + mark + query)


def _without_query(parts: tuple[str, ...]) -> tuple[str, ...]:
    return (*parts[:-1], parts[-1].partition("?")[0])
