"""Embeddings with names, tied to the model that made them."""

import zipfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self

import numpy as np

from comem_jax.common.errors import UserError
from comem_jax.data.examples import Example, Origin, Task
from comem_jax.data.files.accounting import HIDDEN
from comem_jax.data.files.folders import is_hidden, walk
from comem_jax.data.files.text_files import filled_lines
from comem_jax.data.images import SUFFIXES
from comem_jax.data.reading import Reading, ReadOptions
from comem_jax.data.screening import admitted, tell
from comem_jax.data.task_reader import read_task
from comem_jax.model import Predictor
from comem_jax.model.hubs import Hubs

Content = Literal["images", "texts"]


class Index(NamedTuple):
    """What `comem embed` writes: an `.npz` file with these four arrays, and no pickle."""

    kind: Content
    names: Sequence[str]  # image paths, or the texts themselves
    embeddings: np.ndarray  # [N, J] unit vectors
    fingerprint: str

    @classmethod
    def of_images(cls, predictor: Predictor, folder: Path, options: ReadOptions) -> Self:
        images = usable_images(folder, options)
        names = list(map(str, images))
        return cls("images", names, predictor.embed_images(images), predictor.fingerprint)

    @classmethod
    def of_texts(cls, predictor: Predictor, path: Path, options: ReadOptions) -> Self:
        texts = find_texts(path, options)
        return cls("texts", texts, predictor.embed_texts(texts), predictor.fingerprint)

    @classmethod
    def read(cls, path: Path, predictor: Predictor) -> Self:
        """Opens an index, and refuses one that another model made."""
        try:
            with np.load(path, allow_pickle=False) as file:
                index = cls(
                    file["kind"].item(),
                    file["names"].tolist(),
                    file["embeddings"],
                    file["fingerprint"].item(),
                )
        except Exception as error:  # damage shows in zipfile, zlib or NumPy, each in its own way
            raise UserError(
                f"{path} is not a readable index. Make one with `comem embed`."
            ) from error
        # A stored index may name the weights alone. Each of the two hashes all that trains.
        current = predictor.fingerprint
        if index.fingerprint != current and index.fingerprint != predictor.weights_fingerprint:
            raise UserError(
                f"{path} is stale: model {index.fingerprint} made it, and this is "
                f"{current}. Run `comem embed` again, or pick that model with --after."
            )
        return index

    @classmethod
    def is_at(cls, path: Path) -> bool:
        """Whether the file there is an index, of any model."""
        with suppress(OSError, zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
            return set(archive.namelist()) == {f"{name}.npy" for name in cls._fields}
        return False

    def write(self, path: Path) -> None:
        partial = path.with_name(f".{path.name}.partial")
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with partial.open("wb") as file:
                np.savez_compressed(file, allow_pickle=False, **self._asdict())
            partial.replace(path)
        except OSError as error:
            with suppress(OSError):
                partial.unlink()
            raise UserError(
                f"Cannot write {path} ({error.strerror}). Choose another --out."
            ) from error

    def nearest(
        self, query: np.ndarray, count: int, hubs: Hubs | None = None
    ) -> list[tuple[float, str]]:
        """The `count` best (score, name) for a unit vector [J]: the cosine, less any discount."""
        scores = self.embeddings @ query
        if hubs:
            discounts = hubs.image_discounts if self.kind == "images" else hubs.text_discounts
            scores -= discounts(self.embeddings)
        return [
            (float(scores[i]), self.names[i]) for i in np.argsort(-scores, kind="stable")[:count]
        ]


def usable_images(folder: Path, options: ReadOptions) -> list[Any]:
    """The pictures in `folder` and below it that can be opened. The user is told of the rest."""
    reading = Reading(options)
    examples = [Example(path, ()) for path in find_images(folder, reading)]
    origin = Origin(notes=reading.all_notes(), ignored=tuple(reading.dropped.items()))
    found = Task(folder.name, [], [], examples, origin=origin)
    return [e.image for e in admitted(found, options.max_skipped_share).test]


def find_images(folder: Path, reading: Reading) -> list[Path]:
    """Every picture in `folder` and below it. `reading` is told of all else that is there."""
    paths = []
    for path in sorted(below / name for below, names in walk(folder) for name in names):
        if is_hidden(path.name):
            reading.drop(HIDDEN, example=str(path.relative_to(folder)))
        elif path.suffix.lower() in SUFFIXES and path.is_file():
            paths.append(path)
        else:
            cause = "Files not embedded, as they are not images in a known format"
            reading.drop(cause, example=str(path.relative_to(folder)))
    if not paths:
        raise UserError(
            f"Found no images under {folder}. Give a folder of JPEG, PNG or WebP files."
        )
    return paths


def find_texts(path: Path, options: ReadOptions) -> list[str]:
    """The distinct lines of a `.txt` file, or the captions of a task."""
    if path.suffix.lower() in (".txt", "") and not path.is_dir():
        texts = [line for _, line in filled_lines(path, options.encoding)]
    else:
        tell(task := read_task(path, options, whole=True))
        texts = [t for split in (task.train, task.val, task.test) for e in split for t in e.texts]
    if not texts:
        raise UserError(f"Found no texts in {path}. Give a file with one text a line.")
    return list(dict.fromkeys(texts))
