"""Finds the tasks of a stream: the subfolders of a folder, its files, or a dataset's years."""

import re
from pathlib import Path
from typing import NamedTuple

from comem_jax.data.discovery import ANNOTATIONS, contents, recognise
from comem_jax.data.folders import entries, other_files, subfolders
from comem_jax.data.formats import FORMATS
from comem_jax.data.splits import SPLIT_WORDS, split_of
from comem_jax.data.task_reader import task_name
from comem_jax.data.years import steps_by_year
from comem_jax.types import UserError

_GENERIC = ("jsonl", "json", "csv", "parquet")


class Entry(NamedTuple):
    """Where a task is."""

    path: Path
    years: str = ""


def find_tasks(root: Path, format_name: str = "") -> dict[str, Entry]:
    """The tasks under `root` by name, sorted. A root that is itself one task gives that one."""
    if not root.exists():
        raise UserError(f"{root} does not exist. Give a folder with a subfolder for each task.")
    if not root.is_dir():
        return {task_name(root): Entry(root)}
    if not any(entries(root)):
        return {}
    below = contents(root)
    if steps := steps_by_year(path.relative_to(root) for path in below):
        return {step: Entry(root, step) for step in steps}

    folders = subfolders(root, depth=1)
    with_data = [
        folder
        for folder in folders
        if recognise(folder, [path for path in below if path.is_relative_to(folder)], format_name)
    ]
    files = [path for path in below if path.parent == root and path.is_file()]
    own = recognise(root, [root, *files], format_name)
    if (own and _belong_together(*own)) or any(_is_part_of_a_task(f) for f in with_data):
        return {task_name(root): Entry(root)}
    if with_data or not own:
        return {folder.name: Entry(folder) for folder in folders} or {task_name(root): Entry(root)}
    tables = [file for file in files if any(FORMATS[name].claims(file) for name in _GENERIC)]
    if len({file.stem for file in tables}) < max(len(tables), 2):
        return {task_name(root): Entry(root)}
    return {file.stem: Entry(file) for file in tables}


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


def _belong_together(format_name: str, files: list[Path]) -> bool:
    return format_name not in _GENERIC or any(split_of(Path(file.name)) for file in files)


def _is_part_of_a_task(folder: Path) -> bool:
    """`train2014`, `annotations`, img2dataset's `00000` and the hub's `data` are not tasks."""
    name = folder.name.lower()
    if name == "data":
        return any(folder.glob("*-of-*.parquet"))
    numbered = re.fullmatch(r"0\d{4,}", name)
    return bool(name.rstrip("0123456789") in SPLIT_WORDS or ANNOTATIONS.fullmatch(name) or numbered)
