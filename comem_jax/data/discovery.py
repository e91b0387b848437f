"""Decides which format a task is in, and which of its files hold which split."""

import re
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

from comem_jax.data.folders import other_files, subfolders
from comem_jax.data.formats import FORMATS
from comem_jax.data.reading import Reading
from comem_jax.data.splits import SPLIT_WORDS, split_of
from comem_jax.data.years import in_years
from comem_jax.types import UserError

# A folder with such a name holds a task's captions, and has the images beside it.
ANNOTATIONS = re.compile(
    r"annotations?(_.*)?|captions?|meta(data)?|labels|.*_(text|precomp)", re.IGNORECASE
)
_BOOKKEEPING = re.compile(r"(sizes|state|config|dataset_infos?|dataset_dict|.*_stats)\.json")
_TABLES = (".jsonl", ".json", ".csv", ".tsv", ".parquet", ".tar")
_ADVICE = {
    (".zip", ".gz", ".tgz", ".bz2", ".xz", ".zst", ".rar", ".7z"): "Unpack {} first.",
    (".xlsx", ".xls", ".ods", ".numbers"): "Save {} as CSV.",
    (".pkl", ".pickle", ".npy", ".pt", ".pth"): "{} is never opened, as a pickle can run code.",
    (".arrow",): "Convert {} with Dataset.to_parquet.",
}


class Layout(NamedTuple):
    """A task's files, each with the split that its path names, and the folder of its images."""

    format: str
    files: dict[Path, str]
    home: Path


def discover(path: Path, reading: Reading, years: str = "") -> Layout:
    """The layout of the task in the folder or file `path`, or of those `years` of it."""
    if not path.exists():
        raise UserError(f"{path} does not exist. Give a task's folder or file.")
    folder = path if path.is_dir() else path.parent
    home = folder.parent if ANNOTATIONS.fullmatch(folder.name) else folder
    if not path.is_dir():
        return Layout(_format_of_file(path, reading.options.format), {path: ""}, home)

    candidates = contents(path)
    if years:
        candidates = [file for file in candidates if in_years(file.relative_to(path), years)]
    if not (found := recognise(path, candidates, reading.options.format)):
        raise _nothing_to_read(path, candidates, reading.options.format)
    name, claimed = found
    files = {file: split_of(file.relative_to(path)) for file in claimed}
    if "train" in files.values():
        if unused := [file.name for file, split in files.items() if not split]:
            reading.note(f"Not read, as the name gives no split: {', '.join(unused[:5])}.")
        files = {file: split for file, split in files.items() if split}
    if FORMATS[name].several == "copies" and len(set(files.values())) < len(files):
        first = {split: file for file, split in reversed(files.items())}
        files = {file: split for split, file in first.items()}
        reading.note(f"It has its captions more than once. Read: {', '.join(map(str, files))}.")
    if FORMATS[name].several == "rivals":
        _check_one_source_per_split(files, path)
    return Layout(name, files, home)


def contents(folder: Path) -> list[Path]:
    """All that a format might claim: `folder`, the folders below it, and their files."""
    found = [path for each in (folder, *subfolders(folder)) for path in (each, *other_files(each))]
    return [path for path in found if not _BOOKKEEPING.fullmatch(path.name)]


def recognise(folder: Path, candidates: list[Path], named: str) -> tuple[str, list[Path]] | None:
    """The first of `FORMATS` to claim anything. Files such as `train.csv` come before others."""
    plain = [p for p in candidates if p.parent == folder and p.suffix.lower() in _TABLES]
    plain = [path for path in plain if path.stem.lower() in SPLIT_WORDS]
    has_train = any(SPLIT_WORDS[path.stem.lower()] == "train" for path in plain)
    if has_train:  # with those, a held-out file may have a longer name
        given = {split_of(path.relative_to(folder)) for path in plain}
        near = [p for p in candidates if p.parent == folder and p.suffix == plain[0].suffix]
        plain += [p for p in near if split_of(p.relative_to(folder)) not in given]
    for paths in (plain if has_train else [], candidates):
        for name in [named] if named else FORMATS:
            if claimed := list(filter(FORMATS[name].claims, paths)):
                return name, claimed
    return None


def advice_on(files: list[Path]) -> str:
    """What to do about the first file that may hold data in a form that is not read."""
    for file in files:
        for suffixes, advice in _ADVICE.items():
            if file.suffix.lower() in suffixes:
                return " " + advice.format(file.name)
    return ""


def _format_of_file(path: Path, named: str) -> str:
    if not path.is_file():
        raise UserError(f"{path} is not a regular file. Save the data to one.")
    if name := named or next((name for name in FORMATS if FORMATS[name].claims(path)), ""):
        return name
    if advice := advice_on([path]):
        raise UserError(f"{path} is in no format that can be read.{advice}")
    if path.suffix.lower() == ".txt":
        return "csv"  # whose reader says what the file lacks
    raise UserError(
        f"{path} is in no format that can be read. Name one with data.format: {', '.join(FORMATS)}."
    )


def _check_one_source_per_split(files: dict[Path, str], folder: Path) -> None:
    """`part-001.csv` and `part-002.csv` belong together; `new.csv` and `old.csv` may not."""
    sources: dict[str, dict[str, Path]] = defaultdict(dict)
    for file, split in files.items():
        numbered = r"\d{3,}|(?<=part)[-_]?\d+|(?<=shard)[-_]?\d+|^\d+(?=\.)"
        sources[split].setdefault(re.sub(numbered, "", file.name.lower()), file)
    for split, found in sources.items():
        if len(found) > 1:
            first, second, *_ = (file.relative_to(folder) for file in found.values())
            raise UserError(
                f"{folder} has both {first} and {second}, and either could be the "
                f"{split + ' split' if split else 'data'}. Give one file as the task, or call "
                "the right ones train, val and test."
            )


def _nothing_to_read(folder: Path, candidates: list[Path], named: str) -> UserError:
    files = [path for path in candidates if path.is_file()]
    seen = ", ".join(file.name for file in files[:5]) or "no file other than images"
    advice = advice_on(files) or " Add a train.csv with the columns image and caption."
    kind = f"{named} data" if named else "captions in a known format"
    return UserError(f"{folder} has no {kind}. It has: {seen}.{advice}")
