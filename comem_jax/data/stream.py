"""Finds the tasks of a stream: the subfolders of a folder, its files, or a dataset's years."""

import logging
import re
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from comem_jax.data.discovery import ANNOTATIONS, Source, contents, is_plain, recognise, tasks_among
from comem_jax.data.folders import entries, has_images, other_files, subfolders
from comem_jax.data.formats import CONTAINERS, FORMATS, TABLES
from comem_jax.data.reading import ReadOptions
from comem_jax.data.splits import SPLIT_WORDS, split_of
from comem_jax.data.task_reader import task_name
from comem_jax.data.years import steps_by_year
from comem_jax.types import UserError

logger = logging.getLogger(__name__)


class Entry(NamedTuple):
    """Where a task is."""

    path: Path
    years: str = ""


def find_tasks(
    root: Path, options: ReadOptions, below: list[Path] | None = None
) -> dict[str, Entry]:
    """The tasks under `root` by name, sorted. A root that is itself one task gives that one.

    Args:
        below: the root's `contents`, if they are already listed.
    """
    if not root.exists():
        raise UserError(f"{root} does not exist. Give a folder with a subfolder for each task.")
    if not root.is_dir():
        return {task_name(root): Entry(root)}
    if not any(entries(root)):
        return {}
    below = below or contents(root)
    dated = (p for p in below if p.suffix != ".json" or FORMATS["redcaps"].claims(p))
    if steps := steps_by_year(path.relative_to(root) for path in dated):
        return {step: Entry(root, step) for step in steps}

    inside = {f: [p for p in below if p.is_relative_to(f)] for f in subfolders(root, depth=1)}
    own = recognise(root, [root, *(p for p in below if p.parent == root and p.is_file())], options)
    found = {folder: recognise(folder, inside[folder], options) for folder in inside}
    # Beside a table of captions, text files among the images are more likely labels.
    with_data = [f for f in inside if found[f] and not (own and found[f][0].format in CONTAINERS)]
    bare = [folder for folder in inside if not any(path.is_file() for path in inside[folder])]
    bare = [folder for folder in bare if folder not in with_data]
    whole = {task_name(root): Entry(root)}
    if _belong_together(own, root) or _are_parts(with_data, has_image_folder=bool(bare)):
        return whole
    if own and not with_data:
        stems = {source.path.stem: Entry(source.path) for source in own}
        if len(stems) > 1 and (unread := _other_kinds(root, own, options)):
            logger.warning("Not read: %s. Name them in data.tasks, or set data.kind.", unread)
        return stems if len(stems) > 1 else whole
    for folder in bare if with_data else ():
        logger.warning("%r has no captions, so it is not one of the tasks.", folder.name)
    return {folder.name: Entry(folder) for folder in inside if folder not in bare} or whole


def find_task(root: Path, name: str, found: dict[str, Entry]) -> Entry | None:
    """One of `found`, or whatever else in `root` the user may mean by `name`."""
    if name in found:
        return found[name]
    if any(entry.years for entry in found.values()):
        return Entry(root, name) if re.fullmatch(r"\d{4}(-\d{4})?", name) else None
    if (root / name).exists():
        return Entry(root / name)
    files = [file for file in other_files(root) if file.stem == name] if root.is_dir() else []
    return Entry(files[0]) if len(files) == 1 else None


def _other_kinds(root: Path, chosen: list[Source], options: ReadOptions) -> str:
    """The tables of statements or questions that were passed over for those of captions."""
    every = recognise(root, [root, *other_files(root)], replace(options, kind="retrieval"))
    return ", ".join(source.path.name for source in every if source not in chosen)


def _belong_together(sources: list[Source], root: Path) -> bool:
    """Whether the files at the top are one task's, rather than a task each."""
    if len(tasks_among(sources)) > 1:
        return False
    splits = {split_of(Path(source.path.name)) for source in sources}
    plain = any(is_plain(source.path, root) for source in sources)
    particular = any(s.format not in TABLES or s.format == "imagefolder" for s in sources)
    return plain or particular or len(splits - {""}) > 1 or bool(splits and "" not in splits)


def _are_parts(folders: list[Path], has_image_folder: bool) -> bool:
    """Whether the folders that have data are one task's: its splits, shards or annotations."""
    splits = {SPLIT_WORDS.get(folder.name.lower().rstrip("0123456789")) for folder in folders}
    if "train" in splits and splits & {"val", "test"}:
        return True
    if len(folders) == 1 and has_image_folder and not has_images(folders[0]):
        return True
    return bool(folders) and all(map(_is_part, folders))


def _is_part(folder: Path) -> bool:
    name = folder.name.lower()
    if name == "data":  # as on the Hugging Face hub
        return any(folder.glob("*-of-*.parquet"))
    if ANNOTATIONS.fullmatch(name):
        return not has_images(folder)
    return name.rstrip("0123456789") in SPLIT_WORDS or bool(re.fullmatch(r"0\d{4,}", name))
