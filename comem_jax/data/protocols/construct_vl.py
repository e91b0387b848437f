"""ConStruct-VL (Smith et al., 2023): seven matching tasks on attributes and relations."""

from collections.abc import Iterator, Mapping
from pathlib import Path, PurePosixPath
from typing import Any

from comem_jax.data.examples import Task
from comem_jax.data.files.discovery import Source
from comem_jax.data.files.text_files import read_json
from comem_jax.data.formats.datasets.vl_checklist import TASK_FILES
from comem_jax.data.protocols.assembly import Download, Protocol, complete_ones, split_alike
from comem_jax.data.protocols.novel_pairs import with_novel_pairs
from comem_jax.data.reading import PICKLES, refusal
from comem_jax.data.splits.making import SPLITS

_FORMAT = "vl_checklist"
_CONVERT = (
    'If you trust it, convert it with python -c "import json, pickle, sys; json.dump(pickle.load('
    "open(sys.argv[1], 'rb')), open('splits.json', 'w'))\" {} and set data.svlc.splits=splits.json."
)
_SPLIT_OF = {key: split for number, split in enumerate(SPLITS) for key in (str(number), split)}


def _find(download: Download) -> list[Source]:
    for folder in download.named("Relation|Attribute"):
        files = (folder.parent / file for files in TASK_FILES.values() for file in files)
        if found := [Source(path, _FORMAT) for path in files if path.is_file()]:
            return found if folder != download.root else []
    return []


def _read(download: Download, sources: list[Source], settings: Mapping[str, Any]) -> list[Task]:
    top, files = sources[0].path.parents[2], {}
    for name, wanted in TASK_FILES.items():
        if found := [s for s in sources if s.path.relative_to(top).as_posix() in wanted]:
            files[name] = found
        for file in (file for file in wanted if not (top / file).is_file()):
            outcome = "is read without it" if found else "is left out"
            download.note(f"{file} is missing, so {name} {outcome}.")

    if settings["splits"]:
        tasks = _split_as_listed(download, files, Path(settings["splits"]))
    else:
        for pickled in download.named(r"split_file\.pickle")[:1]:
            download.note(
                "The authors' split is not used, as a pickle can run code and is never opened. "
                + _CONVERT.format(f'"{pickled}"')
            )
        tasks = split_alike(download, files, "matching")
    return with_novel_pairs(complete_ones(download, tasks))


def _split_as_listed(download: Download, files: dict[str, list[Source]], path: Path) -> list[Task]:
    download.use(path)
    splits, asked = dict(_listed_splits(path)), set()

    def listed(name: str) -> str:
        asked.add(name := PurePosixPath(name).name)
        return splits.get(name, "")

    tasks = split_alike(download, files, "matching", listed=listed)
    if (unlisted := asked - splits.keys()) == asked:
        raise refusal(path, "", f"lists no image of {download.root}. Check data.svlc.splits.")
    others = f" Images that it lacks are split by a hash of their names: {len(unlisted):,}."
    download.note(f"The splits are from {path}.{others if unlisted else ''}")
    return tasks


def _listed_splits(path: Path) -> Iterator[tuple[str, str]]:
    """By file name, which is unique in Visual Genome, so that the folders may be spelled anyhow."""
    if path.suffix.lower() in PICKLES:
        cause = "is never opened, as a pickle can run code. "
        raise refusal(path, "", cause + _CONVERT.format(f'"{path}"'))
    document = read_json(path)
    listed = document.get("image_splits", document) if isinstance(document, dict) else None
    if not isinstance(listed, dict):
        example = '{"image_splits": {"VG_100K/1.jpg": 0}}'
        raise refusal(path, "", f"does not map images to splits. Write it as {example}.")
    for name, split in listed.items():
        if str(split) not in _SPLIT_OF:
            raise refusal(path, ascii(name), "not a split. Write 0 (train), 1 (val) or 2 (test).")
        yield PurePosixPath(name.replace("\\", "/")).name, _SPLIT_OF[str(split)]


CONSTRUCT_VL = Protocol("ConStruct-VL", (_FORMAT,), _find, _read)
