"""CoMem in JAX: continual adaptation of CLIP and SigLIP with a concept-graph memory.

The names in `__all__` are the public API, and everything in the subpackages may change. Each is
imported at its first use, so that `comem --help` need not wait for JAX.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from comem_jax.common.errors import UserError
    from comem_jax.config.loading import load_config
    from comem_jax.learner import Learner
    from comem_jax.runs.checking import check_data

__all__ = ["Learner", "UserError", "check_data", "load_config"]
_HOMES = ["learner", "common.errors", "runs.checking", "config.loading"]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    try:
        return getattr(import_module(f"{__name__}.{_HOMES[__all__.index(name)]}"), name)
    except AttributeError as error:  # Python would drop it, and say that there is no such name
        raise ImportError(f"{name} cannot be imported: {error}") from error


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
