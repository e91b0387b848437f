"""Checkpoints in a bucket. Orbax works in a local folder, and etils carries the files across."""

import tempfile
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import orbax.checkpoint as ocp
from etils import epath

from comem_jax.common.errors import UserError
from comem_jax.devices import hosts
from comem_jax.runs.storage.checkpoints import Checkpoints, Mark

_COMMIT = "commit_success.txt"  # Orbax's own mark, so that it can read the bucket directly too


class BucketCheckpoints(Checkpoints):
    """A bucket cannot rename a folder in one move, so a last file says that the rest is there."""

    def __init__(self, folder: epath.Path) -> None:
        super().__init__(folder)
        self._uploader = ThreadPoolExecutor(1)
        self._upload: Future | None = None

    @hosts.from_lead
    def marks(self) -> list[Mark]:
        with reaching(self.folder):
            return super().marks()

    @hosts.from_lead
    def wait(self) -> None:
        upload, self._upload = self._upload, None
        if upload:
            self._guarded(upload.result)

    def revision(self) -> str:
        """Checkpoints in a bucket are never replaced."""
        return ""

    def _is_complete(self, path: epath.Path) -> bool:
        return (path / _COMMIT).exists()

    def _write(self, path: epath.Path, items: ocp.args.Composite) -> None:
        staging = tempfile.TemporaryDirectory()
        local = Path(staging.name) / path.name
        super()._write(epath.Path(local), items)

        def upload() -> None:
            with staging:
                self._checkpointer.wait_until_finished()
                with reaching(path):
                    if path.exists():
                        self._remove(path)
                    for file in local.rglob("*"):
                        if file.is_file() and file != local / _COMMIT:
                            epath.Path(file).copy(path / file.relative_to(local).as_posix())
                    (path / _COMMIT).write_text("The checkpoint is complete.\n")

        self._upload = self._uploader.submit(upload)

    @contextmanager
    def _readable(self, path: epath.Path) -> Iterator[epath.Path]:
        with tempfile.TemporaryDirectory() as staging:
            with reaching(path):  # a failed download says nothing about the checkpoint
                _download(path, epath.Path(staging) / path.name)
            yield epath.Path(staging) / path.name

    def _remove(self, path: epath.Path) -> None:
        (path / _COMMIT).unlink(missing_ok=True)
        if path.exists():
            path.rmtree()


@contextmanager
def reaching(path: epath.Path) -> Iterator[None]:
    """Turns a failure of the bucket's client, whichever it is, into advice."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        cause = " ".join(str(error).split())[:200]
        raise UserError(
            f"Cannot reach {path} ({type(error).__name__}: {cause}). What was saved is whole: "
            "check the name, the credentials and the connection, and run the same command again."
        ) from error


def _download(source: epath.Path, target: epath.Path) -> None:
    target.mkdir()
    for path in source.iterdir():
        if path.is_dir():
            _download(path, target / path.name)
        else:
            path.copy(target / path.name)
