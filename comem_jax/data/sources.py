"""Finds tasks from a config, and finds them again in a later process."""

import hashlib
import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

import numpy as np

from comem_jax.data.images import read_image_bytes
from comem_jax.data.reading import ReadOptions
from comem_jax.data.scenes import DOMAINS, scene_task
from comem_jax.data.screening import admitted, screened
from comem_jax.data.stream import Entry, find_task, find_tasks
from comem_jax.data.task_reader import read_task
from comem_jax.types import AnnotatedCaption, Example, Task, UserError

HELD_OUT = ("val", "test")


class Stream:
    """The tasks that a config's `data` names, each read only when it is asked for.

    Args:
        learned: the `Task.source` of each finished task, by name. Its files may have gone.

    Attributes:
        names: in order.
    """

    def __init__(self, data: Any, learned: Mapping[str, Mapping[str, Any]] | None = None) -> None:
        self._data, self._options, root = data, read_options(data), Path(data.root).expanduser()
        self.names = listed(data.tasks)
        self._entries: dict[str, Entry | None] = {}
        if not data.root:
            self.names = self.names or list(DOMAINS)
            return
        paths = {name: Path(source.get("path", "")) for name, source in (learned or {}).items()}
        gone = {name for name, path in paths.items() if path.parent == root and not path.exists()}
        found = find_tasks(root, self._options)
        self.names = self.names or sorted({*found, *gone})
        if not self.names:
            raise UserError(f"{root} is empty. Put each task in a subfolder of its own.")
        self._entries = {name: find_task(root, name, found) for name in self.names}
        if missing := [n for n, entry in self._entries.items() if not entry and n not in gone]:
            raise UserError(
                f"{root} has no task named {', '.join(missing)}. Choose from: {', '.join(found)}."
            )

    def read(self, name: str, held_out_only: bool = False) -> Task:
        """The task as its files describe it. No image is opened."""
        if not self._data.root:
            return _scenes({"scenes": name, "sizes": self._data.scenes.to_dict()})
        if not (entry := self._entries[name]):
            raise UserError(f"The files of {name} are gone. Restore them, or edit data.tasks.")
        task = read_task(entry.path, self._options, years=entry.years, held_out_only=held_out_only)
        return replace(task, name=name)

    def to_learn(self, name: str) -> Task:
        task = self.read(name)
        return admitted(task, self._options.max_skipped_share) if self._data.root else task

    def to_score(self, name: str) -> Task | None:
        """A finished task, whose training images stay unopened. None if its files are gone."""
        if not self._data.root:
            return self.read(name)
        try:
            return screened(self.read(name, held_out_only=True), HELD_OUT)
        except UserError:
            return None


def listed(text: str) -> list[str]:
    """The items of a comma-separated setting."""
    return [item.strip() for item in text.split(",") if item.strip()]


def read_options(data: Any) -> ReadOptions:
    return ReadOptions(**{field.name: data[field.name] for field in fields(ReadOptions)})


def reopen(source: Mapping[str, Any]) -> Task | None:
    """The held-out splits of the task with this `Task.source`; None if it is no longer there."""
    if "path" not in source:
        return _scenes(source) if source else None
    path, options = Path(source["path"]), ReadOptions(**source["options"])
    try:
        found = read_task(
            path, options, years=source["years"], whole=source["whole"], held_out_only=True
        )
        return screened(found, HELD_OUT)
    except UserError:
        return None


def fingerprint(examples: Iterable[Example]) -> str:
    """A hash of the images and captions, in order, wherever their files are."""
    digest = hashlib.sha256()
    for image, captions in examples:
        digest.update(hashlib.sha256(read_image_bytes(image)).digest())
        supplied = [c.triplets for c in captions if isinstance(c, AnnotatedCaption)]
        digest.update(json.dumps([*captions, *supplied]).encode())
    return digest.hexdigest()[:24]


def some_captions(examples: Sequence[Example], images: int = 2048) -> list[str]:
    """The captions of evenly spaced examples, to judge a large task by."""
    chosen = np.linspace(0, len(examples), min(images, len(examples)), endpoint=False, dtype=int)
    return [caption for index in chosen for caption in examples[index].captions]


def _scenes(source: Mapping[str, Any]) -> Task:
    return replace(scene_task(source["scenes"], **source["sizes"]), source=source)
