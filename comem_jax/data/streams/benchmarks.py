"""Recognises a benchmark's folder, reads it as a stream, and finds its tasks again later."""

from collections.abc import Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, NamedTuple

from comem_jax.common.errors import UserError
from comem_jax.data.examples import Task
from comem_jax.data.files.accounting import account_for
from comem_jax.data.files.discovery import Source, contents, home_of, is_plain, recognise, tables
from comem_jax.data.formats import BENCHMARKS
from comem_jax.data.protocols import PROTOCOLS
from comem_jax.data.protocols.assembly import Download
from comem_jax.data.reading import Reading, ReadOptions

_LARGE = 32_000_000  # bytes. Visual Genome's own JSON is too large to parse on the off chance.


class Benchmark(NamedTuple):
    """A stream that has been parsed."""

    tasks: dict[str, Task]
    notes: tuple[str, ...]  # those that are about all of its tasks
    stamps: dict[Path, tuple[int, int] | None]  # how each file was when it was read


_reopened: list[tuple[dict[str, Any], Benchmark]] = []  # the last two, without training data


def find_benchmark(
    root: Path, below: list[Path], options: ReadOptions, data: Mapping[str, Any]
) -> Benchmark | None:
    """Reads `root` as a benchmark, if it is one. `below` is its `contents`."""
    download = Download(options, root=root, contents=below)
    for name, protocol in PROTOCOLS.items():
        if name not in data or options.format not in ("", *protocol.formats):
            continue
        if (sources := protocol.find(download)) and not _has_other_tasks(download, sources):
            benchmark = _read(name, download, sources, dict(data[name]))
            account_for(root, rest := Reading(used=download.used, uncaptioned=download.uncaptioned))
            return benchmark._replace(notes=benchmark.notes + rest.origin().notes)
    return None


def reopen(source: Mapping[str, Any], with_training: bool = False) -> Task | None:
    """Reads a benchmark's task again. Its other tasks' held-out splits then cost no parsing."""
    stream = {key: value for key, value in source.items() if key != "task"}
    for known, benchmark in () if with_training else _reopened:
        if known == stream and all(_stamp(p) == stamp for p, stamp in benchmark.stamps.items()):
            return benchmark.tasks.get(source["task"])
    if not (found := _read_again(source)):
        return None
    held_out = {name: replace(task, train=[]) for name, task in found.tasks.items()}
    _reopened[:] = [(stream, found._replace(tasks=held_out)), *_reopened[:1]]
    return (found.tasks if with_training else held_out).get(source["task"])


def training_images(source: Mapping[str, Any]) -> set[str]:
    """Returns the names of the training images of every task in the stream of `source`."""
    tasks = benchmark.tasks.values() if (benchmark := _read_again(source)) else ()
    return {example.image.name for task in tasks for example in task.train}


def _read_again(source: Mapping[str, Any]) -> Benchmark | None:
    root, name = Path(source["path"]), source["protocol"]
    download = Download(ReadOptions.stored_in(source), root=root, contents=contents(root))
    sources = PROTOCOLS[name].find(download)
    return _read(name, download, sources, dict(source["settings"])) if sources else None


def _read(name: str, download: Download, sources: list[Source], settings: dict) -> Benchmark:
    if settings.get("splits"):
        settings["splits"] = str(Path(settings["splits"]).expanduser().absolute())
    protocol, stamps = PROTOCOLS[name], {source.path: _stamp(source.path) for source in sources}
    if not (tasks := protocol.read(download, sources, settings)):
        why = " ".join(download.notes)
        raise UserError(f"{download.root} has too little of {protocol.title} for one task. {why}")
    source = {"path": str(download.root), "options": asdict(download.options)}
    stream = {**source, "protocol": name, "settings": settings}
    by_name = {task.name: replace(task, source=stream | {"task": task.name}) for task in tasks}
    note = f"The folder is read as {protocol.title}: {len(tasks)} tasks."
    return Benchmark(by_name, (note, *download.notes), stamps)


def _has_other_tasks(download: Download, sources: list[Source]) -> bool:
    """Whether the benchmark's files are only one item in a folder of the user's own tasks."""
    root, own = download.root, {source.path for source in sources}
    captions = {home_of(source.path.parent, "coco") for source in download.sources("coco")}
    if root in captions and not (download.options.kind or download.options.format):
        return True
    tops = {path for path in download.contents if path.parent == root}
    if any(is_plain(s.path, root) for s in tables(sorted(tops - own))):
        return True
    if tops & own:
        return False
    for top in sorted(filter(Path.is_dir, tops)):
        if any(path.is_relative_to(top) for path in own):
            continue
        inside = [p for p in download.contents if p.is_relative_to(top) and not _is_large_json(p)]
        if found := recognise(top, inside, download.options):
            if found[0].format not in ("coco", *BENCHMARKS):  # COCO's come with VQA's images
                return True
            download.note(f"Not read: the {found[0].format} files in {top.name}.")
    return False


def _is_large_json(path: Path) -> bool:
    return path.suffix == ".json" and path.stat().st_size > _LARGE


def _stamp(path: Path) -> tuple[int, int] | None:
    return (path.stat().st_mtime_ns, path.stat().st_size) if path.is_file() else None
