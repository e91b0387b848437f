"""The error that users see."""

import tempfile


class UserError(Exception):
    """A mistake in the input. Its message names the cause and the fix, and needs no traceback."""


def no_temporary_space(error: OSError) -> UserError:
    return UserError(
        f"Cannot write to the temporary folder {tempfile.gettempdir()} ({error.strerror}). "
        "Free some space there, or set TMPDIR to another folder."
    )
