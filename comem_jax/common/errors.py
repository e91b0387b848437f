"""The error that users see."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager


class UserError(Exception):
    """A mistake in the input. Its message names the cause and the fix, and needs no traceback."""


@contextmanager
def temporary_space() -> Iterator[None]:
    """Turns a failure to write a temporary file into advice."""
    try:
        yield
    except OSError as error:
        raise UserError(
            f"Cannot write to the temporary folder {tempfile.gettempdir()} ({error.strerror}). "
            "Free some space there, or set TMPDIR to another folder."
        ) from error
