"""Runs one step, which `accelerator_check.py` describes in JSON, and records its outcome."""

import faulthandler
import importlib
import json
import signal
import sys
import traceback
from pathlib import Path

from .job import Failed, Job, Skipped


def main() -> None:
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR1)
    fields = json.loads(sys.argv[1])
    job = Job(**fields | {name: Path(fields[name]) for name in ("out", "scratch")})
    try:
        outcome, summary = "passed", importlib.import_module(f".{job.step}", __package__).run(job)
    except Skipped as reason:
        outcome, summary = "skipped", str(reason)
    except Failed as reason:
        outcome, summary = "failed", str(reason)
    except Exception as error:  # a device can fail in any way, and the log has the rest
        traceback.print_exc()
        message = " ".join(str(error).split())[:300]
        outcome, summary = "failed", f"{type(error).__name__}: {message}"
    job.finish(outcome, summary)


if __name__ == "__main__":
    main()
