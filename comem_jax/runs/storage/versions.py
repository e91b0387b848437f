"""What a run was made with."""

import platform
from importlib import metadata

import jax

_PACKAGES = ("comem-jax", "jax", "flax", "optax", "orbax-checkpoint", "transformers", "numpy")


def versions() -> dict[str, str]:
    found = {name: _version(name) for name in _PACKAGES}
    devices = f"{jax.device_count()} x {jax.devices()[0].device_kind}"
    return found | {"python": platform.python_version(), "devices": devices}


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "not installed"
