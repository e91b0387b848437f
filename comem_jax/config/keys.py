"""Which settings there are, and of what type. A mistyped flag is caught here, before JAX loads."""

import difflib
import numbers
from pathlib import Path
from typing import Any

from comem_jax.common.dotted import flattened
from comem_jax.common.errors import UserError
from comem_jax.presets.retrieval import DEFAULTS, all_defaults

_BOOLEANS = {"true": True, "1": True, "false": False, "0": False}
_ACCEPTED = {bool: bool, int: numbers.Integral, float: numbers.Real, str: Path}
_TYPE_NAMES = {bool: "true or false", int: "a whole number", float: "a number", str: "text"}


SHARED = flattened(DEFAULTS)  # every default but those that a method declares itself


def is_of_a_method(key: str) -> bool:
    """Whether only the methods' code can tell if there is such a setting."""
    return key.startswith("rivals.") and key not in SHARED


def default_of(key: str) -> Any:
    """A setting's default. An unknown key is an error, which suggests the nearest one."""
    known = flattened(all_defaults()) if is_of_a_method(key) else SHARED
    if key not in known:
        close = difflib.get_close_matches(key, known, n=1)
        hint = f"Did you mean {close[0]}?" if close else "See comem_jax/presets/retrieval.py."
        raise UserError(f"There is no setting {key}. {hint}")
    return known[key]


def converted(key: str, value: Any) -> Any:
    """`value` as the setting's type. It may be text, as on the command line."""
    kind = type(default_of(key))
    try:
        if isinstance(value, str):
            return _BOOLEANS[value.lower()] if kind is bool else kind(value)
        if isinstance(value, _ACCEPTED[kind]) and isinstance(value, bool) == (kind is bool):
            return kind(value)
    except (KeyError, ValueError, OverflowError):
        pass
    raise UserError(f"{key} takes {_TYPE_NAMES[kind]}, not {value!r}.")
