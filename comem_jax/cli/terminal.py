"""What both entry points share: `--config` flags, logging, and errors without a traceback."""

import argparse
import io
import logging
import sys
import traceback
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import redirect_stdout

from PIL.Image import DecompressionBombWarning
from tqdm.contrib.logging import logging_redirect_tqdm

from comem_jax.common.display import printable
from comem_jax.common.errors import UserError
from comem_jax.config.keys import converted
from comem_jax.devices.allocator import keep_freed_memory

CONFIG_HELP = "Any setting can be changed with --config.KEY=VALUE; see docs/configuration.md."


def parse_with_overrides(
    parser: argparse.ArgumentParser, arguments: Sequence[str] | None
) -> argparse.Namespace:
    """Parses `arguments`, and gathers each `--config.KEY=VALUE` in the result's `overrides`."""
    overrides, others = {}, []
    remaining = iter(sys.argv[1:] if arguments is None else arguments)
    for argument in remaining:
        if not argument.startswith("--config."):
            others.append(argument)
            continue
        key, equals, value = argument.removeprefix("--config.").partition("=")
        if not equals and (value := next(remaining, "--")).startswith("--"):
            parser.error(f"{argument} needs a value, as in {argument}=VALUE")
        overrides[key] = value
    return parser.parse_args(others, argparse.Namespace(overrides=overrides))


def run_command(command: Callable[[], None], overrides: Mapping[str, str]) -> int:
    """Runs `command` with messages on standard error, and returns the exit code.

    A mistake in the `overrides` is reported first, without waiting for JAX to load.
    """
    logger, handler = logging.getLogger("comem_jax"), logging.StreamHandler()
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    logger.propagate = False
    # Orbax logs a traceback for each failure that it also raises, and we report those ourselves.
    logging.getLogger("absl").setLevel(logging.CRITICAL)
    logging.getLogger("asyncio").addFilter(_is_not_from_orbax)
    # Our own limit is lower, so this would only come before a refusal.
    warnings.filterwarnings("ignore", category=DecompressionBombWarning)
    if isinstance(sys.stdout, io.TextIOWrapper):  # a terminal may not have every character
        sys.stdout.reconfigure(errors="backslashreplace")
    sys.unraisablehook = _unless_abandoned_write
    keep_freed_memory()
    try:
        for key, value in overrides.items():
            converted(key, value)
        from comem_jax.devices import hosts

        hosts.join()
        if not hosts.is_lead():  # it would only repeat the lead
            logger.setLevel(logging.ERROR)
        output = sys.stdout if hosts.is_lead() else io.StringIO()
        with logging_redirect_tqdm([logger]), redirect_stdout(output):
            command()
    except UserError as error:
        print(f"error: {printable(str(error))}", file=sys.stderr)
        return getattr(error, "exit_code", 1)
    except MemoryError as error:
        advice = "Lower train.batch_size, or whichever size you have raised."
        print(f"error: Out of memory ({str(error) or 'on the host'}). {advice}", file=sys.stderr)
        return 1
    except KeyboardInterrupt as stop:
        print(str(stop) or "Stopped.", file=sys.stderr)
        return getattr(stop, "exit_code", 130)
    finally:
        logger.removeHandler(handler)
        logger.propagate = True
    return 0


def _is_not_from_orbax(record: logging.LogRecord) -> bool:
    """Drops what asyncio logs of a checkpoint's failed arrays, as Orbax raises one of them."""
    frames = traceback.walk_tb(record.exc_info[2] if record.exc_info else None)
    return not any(frame.f_globals.get("__name__", "").startswith("orbax.") for frame, _ in frames)


def _unless_abandoned_write(unraisable: "sys.UnraisableHookArgs") -> None:
    """Reports the error, unless it is of a late write to a checkpoint that has failed."""
    if str(unraisable.exc_value) != "Event loop is closed":
        sys.__unraisablehook__(unraisable)
