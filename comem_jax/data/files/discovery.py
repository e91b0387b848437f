"""Decides which format a task is in, and which of its files hold which split."""

import re
from collections import defaultdict
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from comem_jax.common.errors import UserError
from comem_jax.data.files.folders import has_images, other_files, subfolders
from comem_jax.data.formats import BENCHMARKS, CONTAINERS, FORMATS, LAYOUTS, TABLES
from comem_jax.data.formats.sidecar import texts_of
from comem_jax.data.formats.webdataset import is_gzipped
from comem_jax.data.reading import PICKLES, NotCaptions, Reading, ReadOptions
from comem_jax.data.splits.making import SPLIT_WORDS, WORD, split_of
from comem_jax.data.splits.names import SHARD_OF, bare_name, splits_among
from comem_jax.data.streams.years import in_years
from comem_jax.data.tables.records import INFERRED

# A folder with such a name, and no images, holds a task's captions and has the images beside it.
ANNOTATIONS = re.compile(
    r"(annotation|caption)s?(_.*)?|meta(data)?|labels|splits|.*_(text|precomp)", re.IGNORECASE
)
BOOKKEEPING = re.compile(r"(sizes|state|config|dataset_infos?|dataset_dict|.*_stats)\.json")
_SHARD_NUMBER = re.compile(rf"{SHARD_OF}|(part|shard)[-_]?\d+|(?<!\d)0\d*|^\d+$")
_GLANCE = 20  # rows
_ADVICE = {
    (".zip", ".gz", ".tgz", ".bz2", ".xz", ".zst", ".rar", ".7z"): "Unpack {} first.",
    (".xls", ".xlsb", ".ods", ".numbers"): "Save {} as CSV or as .xlsx.",
    PICKLES: "{} is never opened, as a pickle can run code. Use the dataset's JSON release, such "
    "as CLOVE-json.zip; or, if you trust the file, load it yourself and save it as JSON Lines.",
    (".arrow",): "Convert {} with Dataset.to_parquet.",
}


class Source(NamedTuple):
    """A file, or a folder of small ones, with its format and the split that its path names.

    Attributes:
        second_choice: it is a workbook, is gzipped, or has no plain columns. Such a table is often
            what the files beside it were made from.
    """

    path: Path
    format: str
    split: str = ""
    second_choice: bool = False


class Layout(NamedTuple):
    """A task's sources, and the folder that its images are somewhere below.

    Attributes:
        passed_over: the files and folders that have captions too, and are not read.
    """

    sources: list[Source]
    home: Path
    passed_over: frozenset[Path] = frozenset()


def discover(path: Path, reading: Reading, years: str = "", group: str = "") -> Layout:
    """The layout of the task in the folder or file `path`, or of those `years` or that `group`."""
    if not path.exists():
        raise UserError(f"{path} does not exist. Give a task's folder or file.")
    folder, named = path if path.is_dir() else path.parent, reading.options.format
    if not path.is_dir():
        source = Source(path, _format_of_file(path, named))
        return Layout([source], home_of(folder, source.format))

    candidates = contents(path)
    if years:
        candidates = [file for file in candidates if in_years(file.relative_to(path), years)]
    if group:
        candidates = [f for f in candidates if f.parent == path and group_of(f) == group]
    # A table without the right columns is read last of all, for the sake of its reader's message.
    found = recognise(path, candidates, reading.options) or tables(candidates, named)[:1]
    if not found:
        raise _nothing_to_read(path, candidates, named)
    if len(tasks := tasks_among(found)) > 1:
        raise UserError(
            f"{path} holds {len(tasks)} tasks ({', '.join(tasks[:10])}), not one. Give it as "
            f"data.root, or give one file, such as {found[0].path.relative_to(path)}."
        )
    sources = _with_splits(of_one_kind(found, path, reading.options), path, reading)
    sources = sources if years else _chosen(sources, path)
    others = [*found, *(tables(candidates, "") if years or group else ())]
    passed_over = frozenset(s.path for s in others) - {source.path for source in sources}
    return Layout(sources, home_of(folder, sources[0].format), passed_over)


def home_of(folder: Path, format: str) -> Path:
    """The folder that the images are below, for files of this `format` in `folder`."""
    if ANNOTATIONS.fullmatch(folder.name) and not has_images(folder):
        return folder.parent
    while folder.name in FORMATS[format].inner_folders and not has_images(folder):
        folder = folder.parent
    return folder


def tasks_among(sources: list[Source]) -> list[str]:
    """The tasks of a benchmark that the files are for. Other files are all for one task."""
    return list(dict.fromkeys(FORMATS[source.format].task_of(source.path) for source in sources))


def contents(folder: Path) -> list[Path]:
    """All that a format might claim: `folder`, the folders below it, and their files."""
    found = [path for each in (folder, *subfolders(folder)) for path in (each, *other_files(each))]
    return [path for path in found if not BOOKKEEPING.fullmatch(path.name)]


def recognise(folder: Path, candidates: list[Path], options: ReadOptions) -> list[Source]:
    """A dataset's own layout; or else tables that have captions; or else shards or text files.

    A table such as `train.csv` comes before them all. Beside captions, tables of statements or
    questions count only if data.kind is set. A second choice counts only for a split that nothing
    else gives.
    """
    if options.is_legacy:
        candidates = list(filter(_is_legacy_format, candidates))
    named, every = options.format, tables(candidates, options.format)
    plain = [source for source in every if is_plain(source.path, folder) and not _is_packed(source)]
    plain = [s for s in plain if not _first_to_claim(BENCHMARKS, [s.path], named)]
    if not any(split_of(Path(source.path.name)) == "train" for source in plain):
        plain = []
        if found := _first_to_claim(LAYOUTS, candidates, named):
            return found
    kinds, plainly = dict(_glanced(s, options) for s in every), {s.path for s in plain}
    if options.is_legacy:
        kinds = {s: k for s, k in kinds.items() if s.path in plainly or not s.second_choice}
    sure = {s for s in kinds if s.path in plainly or (kinds[s] and not s.second_choice)}
    if sure or not _first_to_claim(CONTAINERS, candidates, named):
        given = {_use_of(source, folder) for source in sure}
        kinds = {s: k for s, k in kinds.items() if s in sure or _use_of(s, folder) not in given}
    else:
        kinds = {}
    has_captions = not options.kind and "retrieval" in kinds.values()
    wanted = {"retrieval"} if has_captions else set(kinds.values()) - {""}
    usable = [s for s in kinds if kinds[s] in wanted or s.path in plainly]
    if usable:
        return usable
    found = _first_to_claim(CONTAINERS, candidates, named)
    if found and may_be_a_download(found):
        return _first_to_claim(("sidecar",), candidates, named) or found
    return found


def may_be_a_download(sources: list[Source]) -> bool:
    """Whether they are all gzipped tar files, as is the archive that other files came from."""
    return all(is_gzipped(source.path) for source in sources)


def group_of(table: Path) -> str:
    """`maps_train.csv`, `mapsTest.csv` and `maps-val-0-of-2.csv` are all "maps"."""
    name = WORD.sub(lambda w: "" if w[0].lower() in SPLIT_WORDS else w[0], bare_name(table.name))
    return "_".join(re.findall(r"[^\W_]+", _SHARD_NUMBER.sub("", name)))


def tables(candidates: list[Path], named: str) -> list[Source]:
    names = [name for name in TABLES if named in ("", name)]
    claimed = ((path, [n for n in names if FORMATS[n].claims(path)]) for path in candidates)
    return [Source(path, formats[0]) for path, formats in claimed if formats and path.is_file()]


def is_plain(path: Path, folder: Path) -> bool:
    """Whether `path` is named after a split and nothing else, at the top of the task's `folder`."""
    return path.parent == folder and bare_name(path.name).lower() in SPLIT_WORDS


def advice_on(files: list[Path]) -> str:
    """What to do about the first file that may hold data in a form that is not read."""
    for file in files:
        for suffixes, advice in _ADVICE.items():
            if file.suffix.lower() in suffixes:
                return " " + advice.format(file.name)
    return ""


def _first_to_claim(names: tuple[str, ...], candidates: list[Path], named: str) -> list[Source]:
    for name in (name for name in names if named in ("", name)):
        if claimed := [Source(path, name) for path in candidates if FORMATS[name].claims(path)]:
            return claimed
    return []


def _glanced(source: Source, options: ReadOptions) -> tuple[Source, str]:
    """A table, marked if it is a second choice, and the kind of task that it starts as.

    The kind is empty if it has no texts for images.
    """
    reading = Reading(options)
    try:
        rows = islice(FORMATS[source.format].read(source.path, reading), _GLANCE)
        kind = next((row.kind for row in rows if row.texts), "retrieval")
    except UserError as error:  # any other fault is for the real reading to report
        kind = "" if isinstance(error, NotCaptions) else "retrieval"
    return source._replace(second_choice=_is_packed(source) or INFERRED in reading.shared), kind


def _is_legacy_format(path: Path) -> bool:
    if path.is_dir():
        return texts_of(path) in (None, path)
    return path.suffix.lower() not in (".gz", ".tgz") and not FORMATS["xlsx"].claims(path)


def _is_packed(table: Source) -> bool:
    return table.format == "xlsx" or table.path.suffix.lower() == ".gz"


def _use_of(table: Source, folder: Path) -> str:
    return split_of(table.path.relative_to(folder)) or "train"


def of_one_kind(sources: list[Source], folder: Path, options: ReadOptions) -> list[Source]:
    """Where `captions.csv` lies beside `questions.csv`, data.kind chooses."""
    if len(sources) == 1 or any(
        s.format not in TABLES or is_plain(s.path, folder) for s in sources
    ):
        return sources
    kinds = {source: _glanced(source, options)[1] for source in sources}
    if len({split_of(source.path.relative_to(folder)) for source in sources}) == len(sources):
        return sources  # each is a split, so that a mix of kinds is a mistake to report
    preferred = options.kind if options.kind in kinds.values() else "retrieval"
    return [source for source in sources if kinds[source] == preferred] or sources


def _with_splits(sources: list[Source], folder: Path, reading: Reading) -> list[Source]:
    if not FORMATS[sources[0].format].splits_by_path:
        return sources
    paths = [source.path.relative_to(folder) for source in sources]
    found = splits_among(paths, sources[0].path.is_file(), reading.options.is_legacy)
    named = [s._replace(split=split) for s, (split, _) in zip(sources, found, strict=True)]
    splits = {source.split for source in named}
    if splits == {"train", ""} and not any(
        is_plain(s.path, folder) and s.path.is_file() for s in named
    ):
        return sources  # among "bus" and "car", "train" is no split
    for split, name in list(dict.fromkeys(each for each in found if each.doubtful))[:_GLANCE]:
        if split in ("val", "test"):
            reading.note(f"{name!r} is taken for the {split} split. If it is not, rename it.")
        elif not split and (word := split_of(Path(name))) != "train":
            reading.note_unused_split(
                f"{name!r} is not taken for a split. If it is one, call it {word!r}."
            )
    return [source for source in named if source.split or "train" not in splits]


def _chosen(sources: list[Source], folder: Path) -> list[Source]:
    """`part-001.csv` and `part-002.csv` belong together; `new.csv` and `old.csv` may not."""
    several = FORMATS[sources[0].format].several
    if several == "parts":
        return sources
    by_split, chosen = defaultdict(list), []
    for source in sources:
        by_split[source.split].append(source)
    for split, found in by_split.items():
        found = [source for source in found if is_plain(source.path, folder)] or found
        kinds = {
            _SHARD_NUMBER.sub("", bare_name(source.path.name).lower()): source for source in found
        }
        if len(kinds) > 1 and several == "rivals":
            first, second, *_ = (source.path.relative_to(folder) for source in kinds.values())
            raise UserError(
                f"{folder} has both {first} and {second}, and either could be the "
                f"{split + ' split' if split else 'data'}. Give one file as the task, or call "
                "the right ones train, val and test."
            )
        alike = [source for source in found if source.path.suffix == found[0].path.suffix]
        chosen += found[:1] if several == "copies" else alike
    return chosen


def _format_of_file(path: Path, named: str) -> str:
    if not path.is_file():
        raise UserError(f"{path} is not a regular file. Save the data to one.")
    if path.suffix.lower() in PICKLES:  # whatever data.format says
        raise UserError(f"{path} is in no format that can be read.{advice_on([path])}")
    if name := named or next((name for name in FORMATS if FORMATS[name].claims(path)), ""):
        return name
    if advice := advice_on([path]):
        raise UserError(f"{path} is in no format that can be read.{advice}")
    if path.suffix.lower() == ".txt":
        return "csv"  # whose reader says what the file lacks
    raise UserError(
        f"{path} is in no format that can be read. Name one with data.format: {', '.join(FORMATS)}."
    )


def _nothing_to_read(folder: Path, candidates: list[Path], named: str) -> UserError:
    files = [path for path in candidates if path.is_file()]
    seen = ", ".join(file.name for file in files[:5]) or "no file other than images"
    advice = advice_on(files) or " Add a train.csv with the columns image and caption."
    kind = f"{named} data" if named else "captions in a known format"
    return UserError(f"{folder} has no {kind}. It has: {seen}.{advice}")
