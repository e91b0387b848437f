"""What a step is told, and how it reports. This imports nothing that would claim a device."""

import json
import sys
import threading
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

REPOSITORY = Path(__file__).resolve().parents[2]

_STARTED, _WRITING = time.monotonic(), threading.Lock()


class Failed(Exception):
    """The step ran, and its result is wrong."""


class Skipped(Exception):
    """The step cannot run on this machine, for the reason given."""


@dataclass(frozen=True)
class Job:
    """One step's orders. `setup` fills in what the user left open.

    Attributes:
        out: the folder that the user keeps.
        scratch: a folder that all steps share, and that is removed at the end.
        size: "full" for B/16, or "tiny".
        batch: pairs in the timed step.
        side_by_side: whether several processes may use the device at once.
    """

    step: str
    out: Path
    scratch: Path
    size: str = ""
    batch: int = 0
    side_by_side: bool | None = None
    platform: str = ""

    @property
    def log(self) -> Path:
        return self.out / f"{self.step}.log"

    @property
    def model(self) -> Path:
        return self.scratch / "model"

    @property
    def photos(self) -> Path:
        return self.scratch / "photos"

    def note(self, **figures: Any) -> None:
        """Records figures at once, so that they outlast a crash or a time limit."""
        log(json.dumps(figures))
        with _WRITING:
            write_json(self._record(self.step), {"figures": self.figures_of(self.step) | figures})

    def finish(self, outcome: str, summary: str) -> None:
        log(f"{outcome}: {summary}")
        write_json(self._record(self.step), {"outcome": outcome, "summary": summary} | self.read())

    def read(self, step: str = "") -> dict[str, Any]:
        """What a step has recorded; by default this one. A NaN or an infinity becomes None."""
        path = self._record(step or self.step)
        return json.loads(path.read_text(), parse_constant=lambda _: None) if path.exists() else {}

    def figures_of(self, step: str) -> dict[str, Any]:
        return self.read(step).get("figures", {})

    def _record(self, step: str) -> Path:
        return self.scratch / f"{step}.json"


def log(text: str) -> None:
    """A line for the step's log, in one write, since threads share it."""
    sys.stdout.write(f"[{time.monotonic() - _STARTED:5.1f} s] {text}\n")


def write_json(path: Path, content: Any) -> None:
    """Whole or not at all, since another process may be reading."""
    partial = path.with_suffix(".partial")
    partial.write_text(json.dumps(content, indent=2) + "\n")
    partial.replace(path)
