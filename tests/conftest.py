import os

import jax
import pytest
from hypothesis import settings

from comem_jax.backbones import load_backbone
from tests.support import write_stream

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")
jax.config.update("jax_default_matmul_precision", "highest")  # the tolerances assume float32


@pytest.fixture(scope="session", autouse=True)
def private_caches(tmp_path_factory):
    """Keeps the user's feature cache out of it, and shares compiled code with subprocesses."""
    base = tmp_path_factory.getbasetemp()
    compiled = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "compiled"
    options = {
        "jax_compilation_cache_dir": str(compiled),
        "jax_persistent_cache_min_compile_time_secs": 0.0,
    }
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("COMEM_CACHE", str(base / "cache"))
        for name, value in options.items():
            jax.config.update(name, value)
            patch.setenv(name.upper(), str(value))
        yield


@pytest.fixture(scope="session")
def tiny():
    return load_backbone("tiny")


@pytest.fixture(scope="session")
def stream(tmp_path_factory):
    """Three small tasks on disk. Copy it before changing it."""
    return write_stream(tmp_path_factory.mktemp("stream"))
