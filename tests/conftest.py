import os
from importlib.util import find_spec

import jax
import pytest
from hypothesis import settings

from comem_jax.backbones import load_backbone
from tests.support import SharedSteps, write_stream

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")
jax.config.update("jax_default_matmul_precision", "highest")  # the tolerances assume float32

# With these, CoMem's step compiles in a fifth of the time, and takes half as long again to run.
QUICK_COMPILING = (
    "--xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes=true "
    "--xla_cpu_use_fusion_emitters=false"
)


def pytest_configure(config):
    """On a CPU, the quick tier skips XLA's optimisations, unless XLA_FLAGS is set."""
    # The workers inherit these. Each has one core, on which more threads would only spin.
    if getattr(config.option, "numprocesses", None):
        for threads in ("OPENBLAS_NUM_THREADS", "OMP_NUM_THREADS"):
            os.environ.setdefault(threads, "1")
    has_accelerator = find_spec("jax_plugins") or find_spec("libtpu")
    if config.option.markexpr == "not slow" and not has_accelerator:
        os.environ.setdefault("XLA_FLAGS", QUICK_COMPILING)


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
def steps_so_far():
    return SharedSteps()


@pytest.fixture(scope="module")
def quick_runs(tiny, steps_so_far):
    """The module's runs share the tiny model and compiled steps. Subprocesses have their own."""

    def loaded(name):
        return tiny if name == "tiny" else load_backbone(name)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("comem_jax.runs.opening.load_backbone", loaded)
        patch.setattr("comem_jax.training.step.Trainer", steps_so_far)
        yield


@pytest.fixture(scope="session")
def stream(tmp_path_factory):
    """Three small tasks on disk. Copy it before changing it."""
    return write_stream(tmp_path_factory.mktemp("stream"))
