"""Lists what is in a dataset's folder, without making an object of each of a million images."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from comem_jax.common.errors import UserError
from comem_jax.data.images import is_image
from comem_jax.data.splits.making import SPLIT_WORDS

DEPTH = 4
_HIDDEN = (".", "__MACOSX", "~$")  # the last two are litter from archives and from Office


def entries(folder: Path) -> Iterator[os.DirEntry]:
    """Lists what a file manager would show in a folder."""
    try:
        with os.scandir(folder) as listing:
            yield from (entry for entry in listing if not entry.name.startswith(_HIDDEN))
    except OSError as error:
        raise UserError(f"Cannot list {folder} ({error.strerror}). Check its rights.") from error


def is_hidden(name: str) -> bool:
    return name.startswith(_HIDDEN)


def walk(root: Path, but: Iterable[Path] = ()) -> Iterator[tuple[Path, list[str]]]:
    """Yields each folder at any depth, `but` those given, with the names of all else in it.

    A folder that is hidden or cannot be listed is not entered, and is among the names.
    """
    seen, above = {folder.resolve() for folder in but}, root.resolve()
    for top, folders, names in os.walk(root, followlinks=True):
        closed = [f for f in folders if is_hidden(f) or not os.access(f"{top}/{f}", os.R_OK)]
        real = Path(top).resolve()
        if real in seen or (real != above and above.is_relative_to(real)):
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted({*folders} - {*closed}, key=lambda f: (Path(top, f).is_symlink(), f))
        yield Path(top), names + closed


def subfolders(folder: Path, depth: int = DEPTH) -> list[Path]:
    """Lists the folders below `folder`, sorted. Links are followed, but never back up."""
    if not depth or not folder.is_dir():
        return []
    children = sorted(Path(entry) for entry in entries(folder) if entry.is_dir())
    children = [c for c in children if not folder.resolve().is_relative_to(c.resolve())]
    return [path for child in children for path in (child, *subfolders(child, depth - 1))]


def has_images(folder: Path) -> bool:
    folders = (folder, *subfolders(folder))
    return any(is_image(entry.name) for each in folders for entry in entries(each))


def other_files(folder: Path) -> list[Path]:
    """Lists the files in `folder` that are neither an image nor a note on one."""
    names = [entry.name for entry in entries(folder) if entry.is_file()]
    images = {name for name in names if is_image(name)}
    stems = images | {name.rpartition(".")[0] for name in images} - SPLIT_WORDS.keys()
    notes = (".txt", ".caption", ".json", ".xml", ".npz")
    others = (n for n in names if not (n.endswith(notes) and n.rpartition(".")[0] in stems))
    return [folder / name for name in sorted(others) if name not in images]
