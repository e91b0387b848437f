"""Metrics as JSON lines and as TensorBoard events."""

import json
import os
import tempfile
import time
from collections.abc import Mapping
from pathlib import Path

from etils import epath
from tensorboardX.proto.event_pb2 import Event, SessionLog
from tensorboardX.record_writer import RecordWriter
from tensorboardX.summary import scalar


class MetricLog:
    """Writes each measurement to `metrics.jsonl` and to `tensorboard/`.

    Args:
        remote: a bucket cannot append, so its files are written locally and sent on `publish`.
        lines: how many lines the checkpoint that the run resumes from had seen. Later ones, and
            events after `step`, are dropped, since those steps will be taken again.
    """

    def __init__(self, workdir: epath.Path, remote: bool, lines: int, step: int) -> None:
        self._workdir = workdir
        self._staging = tempfile.TemporaryDirectory() if remote else None
        self._folder = Path(self._staging.name if self._staging else workdir)
        stored = workdir / "metrics.jsonl"
        history = stored.read_bytes() if stored.exists() else b""
        kept = [line for line in history.splitlines(keepends=True)[:lines] if line.endswith(b"\n")]
        self.lines = len(kept)
        if remote:
            (self._folder / "metrics.jsonl").write_bytes(history)
        self._file = (self._folder / "metrics.jsonl").open("ab", buffering=0)
        self._file.truncate(sum(map(len, kept)))

        # tensorboardX's own writer has a thread, in which a full disk would go unnoticed.
        (self._folder / "tensorboard").mkdir(exist_ok=True)
        self._events_name = f"tensorboard/events.out.tfevents.{time.time_ns()}.{os.getpid()}"
        self._events = RecordWriter(str(self._folder / self._events_name))
        self._event(file_version="brain.Event:2")
        self._event(step=step + 1, session_log=SessionLog(status=SessionLog.START))

    def write(self, step: int, task: str, metrics: Mapping[str, float]) -> None:
        self._file.write(json.dumps({"step": step, "task": task, **metrics}).encode() + b"\n")
        self.lines += 1
        for name, value in metrics.items():
            self._event(step=step, summary=scalar(name, value))
        self._events.flush()

    def publish(self) -> None:
        """Copies the files to the workdir, if that is in a bucket."""
        if self._staging:
            (self._workdir / "tensorboard").mkdir(exist_ok=True)
            for name in ("metrics.jsonl", self._events_name):
                (self._workdir / name).write_bytes((self._folder / name).read_bytes())

    def close(self) -> None:
        self._file.close()
        self._events.close()
        self.publish()
        if self._staging:
            self._staging.cleanup()

    def _event(self, **fields: object) -> None:
        self._events.write(Event(wall_time=time.time(), **fields).SerializeToString())


class SilentLog(MetricLog):
    """A log that only counts its lines, for the hosts that do not write."""

    def __init__(self, workdir: epath.Path, remote: bool, lines: int, step: int) -> None:
        self.lines, self._staging = lines, None

    def write(self, step: int, task: str, metrics: Mapping[str, float]) -> None:
        self.lines += 1

    def close(self) -> None:
        pass
