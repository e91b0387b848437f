"""The error that users see."""


class UserError(Exception):
    """A mistake in the input. Its message names the cause and the fix, and needs no traceback."""
