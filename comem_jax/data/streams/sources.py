"""Finds tasks from a config, and finds them again in a later process."""

import copy
import hashlib
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

import numpy as np

from comem_jax.common.errors import UserError
from comem_jax.data.examples import Example, Task
from comem_jax.data.files.discovery import contents, recognise
from comem_jax.data.files.folders import entries
from comem_jax.data.images import read_image_bytes
from comem_jax.data.reading import LEGACY, ReadOptions
from comem_jax.data.scenes import streams as builtin
from comem_jax.data.screening import admitted, screened
from comem_jax.data.splits.making import SPLITS, split_of
from comem_jax.data.streams import benchmarks
from comem_jax.data.streams.finding import Entry, find_task, find_tasks, outside_tasks
from comem_jax.data.task_reader import read_task
from comem_jax.devices import hosts

HELD_OUT = ("val", "test")


class Stream:
    """The tasks that a config's `data` names, each read only when it is asked for.

    A benchmark is parsed at once, as its files decide which tasks it has.

    Args:
        learned: the `Task.source` of each finished task, by name. Its files may have gone.

    Attributes:
        names: in order.
        notes: on the files under the root that belong to no task.
    """

    def __init__(self, data: Any, learned: Mapping[str, Mapping[str, Any]] | None = None) -> None:
        self._data, self._options, self.names = data, read_options(data), listed(data.tasks)
        self._entries: dict[str, Entry | None] = {}
        self._benchmark: benchmarks.Benchmark | None = None
        self.notes: tuple[str, ...] = ()
        self._legacy = {name for name, source in (learned or {}).items() if is_legacy(source)}
        if not data.root:
            self.names = self.names or builtin.names(data)
            return
        root = Path(data.root).expanduser().absolute()
        below = contents(root) if root.is_dir() else []
        if not self._options.one_task:
            self._benchmark = benchmarks.find_benchmark(root, below, self._options, data)
        if self._benchmark:
            self._choose_among(list(self._benchmark.tasks), root, learned or {})
            return
        paths = {name: Path(source.get("path", "")) for name, source in (learned or {}).items()}
        gone = {name for name, path in paths.items() if path.parent == root and not path.exists()}
        groups = {n for n, s in (learned or {}).items() if "group" in s and paths[n] == root}
        found, gone = find_tasks(root, self._options, below, bool(groups)), gone | groups
        if self._legacy:  # the run keeps the tasks that it began with
            before = find_tasks(root, replace(self._options, split_column=LEGACY), below)
            found = found if before.items() <= found.items() else before
        for name, source in (learned or {}).items():  # it keeps the test folders that it had
            beside = tuple(source.get("beside", ()))
            found = {other: entry for other, entry in found.items() if other not in beside}
            found |= {name: found[name]._replace(beside=beside)} if name in found else {}
        self.names = self.names or sorted({*found, *gone})
        if not self.names:
            raise UserError(f"{root} is empty. Put each task in a subfolder of its own.")
        self._entries = {name: find_task(root, name, found) for name in self.names}
        if missing := [n for n, entry in self._entries.items() if not entry and n not in gone]:
            raise _no_such_task(root, missing, found)
        chosen = set(filter(None, self._entries.values()))
        others = {n: e for n, e in found.items() if e not in chosen and e != Entry(root)}
        self.notes = outside_tasks(root, chosen | {*others.values()})
        if others:
            self.notes += (f"Tasks that data.tasks leaves out: {', '.join(others)}.",)

    def _choose_among(
        self, found: list[str], root: Path, learned: Mapping[str, Mapping[str, Any]]
    ) -> None:
        """Names a benchmark's tasks. A finished one keeps its place when its files have gone."""
        finished = [name for name, source in learned.items() if source.get("path") == str(root)]
        known = found if set(finished) <= set(found) else list(dict.fromkeys(finished + found))
        self.names = self.names or known
        if missing := [name for name in self.names if name not in known]:
            raise _no_such_task(root, missing, found)

    def read(self, name: str, held_out_only: bool = False) -> Task:
        """The task as its files describe it. No image is opened."""
        if not self._data.root:
            return builtin.task(builtin.source(self._data, name))
        if self._benchmark and (task := self._benchmark.tasks.get(name)):
            shared = self._benchmark.notes if name == self.names[0] else ()  # said once
            return replace(task, origin=task.origin._replace(notes=shared + task.origin.notes))
        if not (entry := self._entries.get(name)):
            raise UserError(f"The files of {name} are gone. Restore them, or edit data.tasks.")
        path, years, group, beside = entry
        options = (
            replace(self._options, split_column=LEGACY) if name in self._legacy else self._options
        )
        task = read_task(
            path, options, years=years, group=group, beside=beside, held_out_only=held_out_only
        )
        if len(self.names) > 1 and split_of(Path(name)) in HELD_OUT:
            note = (
                f"{name!r} is a task of its own, and is trained on. If it is held-out data, move "
                "it into its task, or leave it out of data.tasks."
            )
            task = replace(task, origin=task.origin._replace(notes=(*task.origin.notes, note)))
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


def read_one_task(path: Path, data: Any, options: ReadOptions) -> Task:
    """The task at `path`, which is refused if `comem check` would find several there.

    Args:
        data: the config's settings, which decide what tasks a benchmark has.
    """
    if (
        (path := path.expanduser().absolute()).is_dir()
        and any(entries(path))
        and not options.is_legacy
    ):
        data = copy.deepcopy(data)
        data.root, data.tasks = str(path), ""
        stream = Stream(data)
        if len(names := stream.names) > 1:
            raise UserError(
                f"{path} holds {len(names)} tasks ({', '.join(names[:10])}), not one. Give one of "
                "them, or give it as data.root. To read it as one, set data.one_task=true."
            )
        entry = stream._entries.get(names[0])
        if stream.notes and (folder := path / names[0]).is_dir():
            found = recognise(path, contents(path), options)
            folders = [folder, *(path / name for name in (entry.beside if entry else ()))]
            if beside := [s.path for s in found if not any(map(s.path.is_relative_to, folders))]:
                raise UserError(
                    f"{path} holds the task {names[0]}, and also {beside[0].name}. Give one of "
                    "them. To read both as one, set data.one_task=true."
                )
    return read_task(path, options)


def is_legacy(source: Mapping[str, Any]) -> bool:
    """Whether the task with this `Task.source` was read as `data.split_column=legacy` reads."""
    return "options" in source and ReadOptions.stored_in(source).is_legacy


def listed(text: str) -> list[str]:
    """The items of a comma-separated setting."""
    return [item.strip() for item in text.split(",") if item.strip()]


def read_options(data: Any) -> ReadOptions:
    return ReadOptions(**{field.name: data[field.name] for field in fields(ReadOptions)})


def reopen(source: Mapping[str, Any], with_training: bool = False) -> Task | None:
    """The held-out splits of the task with this `Task.source`; None if it is no longer there."""
    if "path" not in source:
        return builtin.task(source) if source else None
    try:
        found = (
            benchmarks.reopen(source, with_training)
            if "protocol" in source
            else _read_again(source, with_training)
        )
        return found and screened(found, SPLITS if with_training else HELD_OUT)
    except UserError:
        return None


def fingerprint(examples: Iterable[Example]) -> str:
    """A hash of the images, texts, targets and triplets, in order, wherever their files are."""

    def described(examples: Iterable[Example]) -> Iterator[bytes]:
        for image, texts, targets, triplets in examples:
            said = json.dumps([*texts, *targets, *filter(None, triplets)]).encode()
            yield hashlib.sha256(read_image_bytes(image)).digest() + said

    digest = hashlib.sha256()
    for description in hosts.mapped(described, examples):
        digest.update(description)
    return digest.hexdigest()[:24]


def some_examples(examples: Sequence[Example], images: int = 2048) -> list[Example]:
    """Returns at most `images` evenly spaced examples, to judge a large task by."""
    chosen = np.linspace(0, len(examples), min(images, len(examples)), endpoint=False, dtype=int)
    return [examples[index] for index in chosen]


def some_texts(examples: Sequence[Example], images: int = 2048) -> list[str]:
    """Returns the texts of `some_examples`."""
    return [text for example in some_examples(examples, images) for text in example.texts]


def _read_again(source: Mapping[str, Any], with_training: bool) -> Task:
    path, options = Path(source["path"]), ReadOptions.stored_in(source)
    part = {"years": source["years"], "group": source.get("group", ""), "whole": source["whole"]}
    beside = source.get("beside", ())
    return read_task(path, options, beside=beside, held_out_only=not with_training, **part)


def _no_such_task(root: Path, missing: list[str], found: Iterable[str]) -> UserError:
    return UserError(
        f"{root} has no task named {', '.join(missing)}. Choose from: {', '.join(found)}."
    )
