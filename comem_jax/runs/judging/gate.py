"""Takes back an update that was required to be better, and was not."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from comem_jax.common.errors import UserError
from comem_jax.common.files import write_files
from comem_jax.devices import hosts
from comem_jax.runs.run import Run
from comem_jax.runs.storage.checkpoints import Mark

_FILES = ("config.json", "results.json", "metrics.jsonl", "checkpoints/finished.json")


class Rejected(UserError):
    """An update was not better. `verdict` is what `results.json` would have had of it."""

    exit_code = 3

    def __init__(self, verdict: Mapping[str, Any], outcome: str = "The run is as it was.") -> None:
        self.verdict = verdict
        vague = ", as there is too little held-out data to tell" * verdict["too_little_data"]
        super().__init__(
            f"The verdict on {verdict['stage']!r} is {verdict['verdict']!r}{vague}, and a better "
            f"model was required. {outcome}"
        )


@contextmanager
def undoing_rejection(run: Run) -> Iterator[None]:
    """If the block raises `Rejected`, puts the run and its workdir back as they were."""
    workdir, was_begun = run.workdir, bool(run.unfinished)
    snapshot, files, events = run.snapshot(), _contents(run), _event_files(run)
    try:
        yield
    except Rejected:
        run.restore(snapshot)
        workdir.checkpoints.wait()
        for mark in workdir.checkpoints.marks():
            if mark > Mark(len(run.stages)):
                workdir.checkpoints.remove(mark)
        if was_begun:  # by an earlier command, whose traces go too
            lines = (files.get("metrics.jsonl") or b"").splitlines(keepends=True)
            files["metrics.jsonl"] = b"".join(lines[: run.logged_lines])
        _put_back(run, files | dict.fromkeys(_event_files(run) - events))
        if was_begun or run.ledger:  # which keeps the rejected release
            run.board.keep_first(len(run.learned))
            run.write_results()
        raise


@hosts.from_lead
def _contents(run: Run) -> dict[str, bytes | None]:
    paths = {name: run.workdir.path / name for name in _FILES}
    return {name: path.read_bytes() if path.exists() else None for name, path in paths.items()}


@hosts.from_lead
def _event_files(run: Run) -> set[str]:
    folder = run.workdir.path / "tensorboard"
    return {f"{folder.name}/{file.name}" for file in folder.glob("events.*")}


@hosts.from_lead
def _put_back(run: Run, files: Mapping[str, bytes | None]) -> None:
    write_files(run.workdir.path, {name: data for name, data in files.items() if data is not None})
    for name in (name for name, data in files.items() if data is None):
        (run.workdir.path / name).unlink(missing_ok=True)
