"""Finds the folder that a manifest's image names start from."""

import re
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from comem_jax.data.folders import subfolders
from comem_jax.data.images import SUFFIXES, ImageFile
from comem_jax.data.reading import Reading, refusal
from comem_jax.data.splits import split_of

_SAMPLE = 32  # names tried in each place
_ABSOLUTE = re.compile(r"/|[A-Za-z]:/")


class Place(NamedTuple):
    """A name, less `prefix` and plus `suffix`, is a path from `folder`."""

    folder: Path
    prefix: str = ""
    suffix: str = ""

    def image(self, name: str) -> ImageFile:
        name = name.removeprefix(self.prefix)
        return ImageFile(name, self.folder, name + self.suffix)

    def holds(self, name: str) -> bool:
        try:
            return Path(self.image(name)).is_file()
        except OSError:  # too long to be a path
            return False


class ImageLocator:
    """Looks beside the manifest, then in the task's folder and below it, then in `data.images`.

    It never looks in the folders beside the task's, where other images may have the same names.
    """

    def __init__(self, home: Path, reading: Reading) -> None:
        self.home, self.reading = home, reading

    def locate(self, manifest: Path, names: Sequence[str]) -> Place | None:
        """The one place for all `names`, which use "/". None if no image is anywhere."""
        sample = names[:: max(len(names) // _SAMPLE, 1)]
        if any(map(Place(manifest.parent).holds, sample)):
            return Place(manifest.parent)
        for places in self._alternatives(sample):
            hits = {place: sum(map(place.holds, sample)) for place in places}
            if most := max(hits.values(), default=0):
                place = self._best([place for place in hits if hits[place] == most], manifest)
                self.reading.note(f"Images are in {place.folder}.")
                return place
        return None

    def _alternatives(self, sample: Sequence[str]) -> Iterator[list[Place]]:
        """Groups of places, the likeliest first."""
        *folders, _ = sample[0].split("/")
        prefixes = [""]
        # A path from another machine, or from the folder that its author worked in.
        for end, folder in enumerate(folders, start=1):
            if _ABSOLUTE.match(sample[0]) or folder == self.home.name or len(prefixes) > 1:
                prefixes.append("/".join(folders[:end]) + "/")
        suffixes = ("",) if sample[0].lower().endswith(SUFFIXES) else ("", *SUFFIXES[:4])
        for roots in self._roots:
            for prefix in prefixes:
                yield [Place(root, prefix, suffix) for root in roots for suffix in suffixes]

    @cached_property
    def _roots(self) -> list[list[Path]]:
        tops = [self.home, *map(Path, filter(None, [self.reading.options.images]))]
        return [roots for top in tops for roots in ([top], subfolders(top))]

    def _below_the_top(self, path: Path) -> Path:
        """The folders above the data say nothing about it, whatever they are called."""
        top = self.home if path.is_relative_to(self.home) else Path(self.reading.options.images)
        return path.relative_to(top)

    def _best(self, places: list[Place], manifest: Path) -> Place:
        """Of equally good places, the one that is named like the manifest, or like a picture."""

        def likeness(place: Place) -> tuple[bool, int, bool]:
            own, folder = self._below_the_top(manifest), self._below_the_top(place.folder)
            shared = _words(manifest.stem) & _words(place.folder.name)
            return split_of(own) == split_of(folder), len(shared), "thumbnails" not in folder.parts

        best = [place for place in places if likeness(place) == max(map(likeness, places))]
        chosen = Path(self.reading.options.images)
        best = [place for place in best if place.folder == chosen] or best
        if len({place.folder.resolve() for place in best}) > 1:
            both = " and ".join(str(place.folder) for place in best[:2])
            raise refusal(manifest, "", f"both {both} have its images. Choose with data.images.")
        return best[0]


def _words(name: str) -> set[str]:
    return set(re.findall(r"[^\W\d_]+|\d+", name.lower()))
