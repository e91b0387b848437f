"""What a run writes as it goes: JSON documents, JSON-lines metrics and TensorBoard events."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tensorboardX


def write_json(path: Path, content: Any) -> None:
    """Replaces `path` in one move, so that a reader never sees half of it."""
    partial = path.with_suffix(".partial")
    partial.write_text(json.dumps(content, indent=2, allow_nan=False) + "\n")
    partial.replace(path)


class MetricLog:
    """Writes each measurement to `metrics.jsonl` and to `tensorboard/`."""

    def __init__(self, workdir: Path) -> None:
        self._lines = (workdir / "metrics.jsonl").open("a")
        self._events = tensorboardX.SummaryWriter(str(workdir / "tensorboard"))

    def write(self, step: int, metrics: Mapping[str, float], **labels: str) -> None:
        print(json.dumps({"step": step, **labels, **metrics}), file=self._lines, flush=True)
        for name, value in metrics.items():
            self._events.add_scalar(name, value, step)

    def close(self) -> None:
        self._lines.close()
        self._events.close()
