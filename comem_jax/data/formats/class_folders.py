"""Reads images that are in a folder for each class, and finds those folders in a task's own."""

import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from comem_jax.data.examples import CLASSIFICATION
from comem_jax.data.files.folders import entries, has_images, is_hidden, subfolders, walk
from comem_jax.data.images import ImageFile, is_image
from comem_jax.data.labels import as_spelled, readable
from comem_jax.data.reading import Reading, Row, refusal
from comem_jax.data.splits.names import splits_among, subject

# Such a name says what a folder holds, and not what its images show.
_NO_CLASS = re.compile(r"(jpeg|raw)?[-_ ]?(images?|imgs?)[-_ ]?\d*", re.I)


def read_class(folder: Path, reading: Reading) -> Iterator[Row]:
    """Reads one class's folder, with the folders below it. An image's name starts with it."""
    if not folder.is_dir():
        raise refusal(folder, "", "is not a folder. Give the one that has a folder for each class.")
    texts, top, is_empty = as_spelled(folder.name), folder.parent, True
    if not folder.name.strip() or re.search("[\ud800-\udfff]", folder.name):
        raise refusal(folder, "", "has a name that is blank or not UTF-8. Call it after its class.")
    reading.classes.add(readable(folder.name))
    for below, names in walk(folder):
        images = sorted(name for name in names if is_image(name) and not is_hidden(name))
        if images and below != folder:
            reading.note("The images in folders inside a class's folder are of that class.")
        for name in map(f"{below.relative_to(top).as_posix()}/".__add__, images):
            is_empty = False
            yield Row(ImageFile(name, top, name), texts, name, kind=CLASSIFICATION)
    if is_empty:
        reading.drop(
            "Class folders left out, as they have no image", 1, f"{top.name}/{folder.name}"
        )


def class_folders(task: Path, unwrap: bool = False, any_depth: bool = False) -> dict[Path, str]:
    """Maps each class's folder to its split. It is empty if `task` is not laid out that way.

    Folders that hold images are classes, and folders that hold such folders are splits or else
    tasks. So `train` beside `bus` is a class, and a folder of tasks has no classes of its own.

    Args:
        unwrap: look inside a sole folder, whatever its name. Otherwise that may be a task.
        any_depth: the folders are not tasks, however deep their images are.
    """
    children = subfolders(task, depth=1)
    filled = list(filter(has_images, children))
    named = splits_among([Path(folder.name) for folder in filled], are_files=False)
    splits = {folder: split for folder, (split, _) in zip(filled, named, strict=True) if split}
    deep = {folder for folder in filled if not _holds_images(folder)}
    if len({*filled} - deep - {*splits}) > len(deep):
        return _as_classes(children, "")
    is_sole = len(filled) == 1 and bool(deep) and not splits
    if is_sole and (unwrap or _NO_CLASS.fullmatch(filled[0].name)):
        return class_folders(filled[0], unwrap, any_depth)
    subjects = {subject(folder.name) for folder in splits}  # `maps_train` may be one task of many
    is_plain = subjects == {()} and {"train"} < {*splits.values()}
    if is_plain or (len(subjects) == 1 and deep <= {*splits}):
        found = (_in_split(folder, splits[folder]) for folder in splits if folder in deep)
        return {folder: split for classes in found for folder, split in classes.items()}
    return _as_classes(children, "") if any_depth and deep else {}


def _in_split(folder: Path, split: str) -> dict[Path, str]:
    """Finds a split's classes, also where an archive was unpacked to `train/train`."""
    children = subfolders(folder, depth=1)
    wraps = len(children) == 1 and not _holds_images(children[0])
    if wraps and (children[0].name == folder.name or _NO_CLASS.fullmatch(children[0].name)):
        return _in_split(children[0], split)
    return {} if [c.name for c in children] == [folder.name] else _as_classes(children, split)


def _as_classes(folders: list[Path], split: str) -> dict[Path, str]:
    """Takes the folders for classes, unless they are as `images` and `masks` are."""
    is_other = any(_NO_CLASS.fullmatch(folder.name) for folder in folders)
    return {} if is_other else dict.fromkeys(folders, split)


def _holds_images(folder: Path) -> bool:
    """Whether it has images of its own, and not just a stray one beside more folders."""
    least = max(len(subfolders(folder, depth=1)), 1)
    images = (entry for entry in entries(folder) if is_image(entry.name))
    return len(list(islice(images, least))) == least
