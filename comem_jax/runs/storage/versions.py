"""Lists the versions and devices that a run was made with."""

import platform
from contextlib import suppress
from importlib import metadata

import jax

_PACKAGES = ("comem-jax", "jax", "flax", "optax", "orbax-checkpoint", "transformers", "numpy")


def versions() -> dict[str, str]:
    found = dict.fromkeys(_PACKAGES, "not installed")
    for name in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            found[name] = metadata.version(name)
    devices = f"{jax.device_count()} x {jax.devices()[0].device_kind}"
    return found | {"python": platform.python_version(), "devices": devices}
