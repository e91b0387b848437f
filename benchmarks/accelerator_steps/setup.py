"""Describes the machine, chooses sizes that suit it, and writes the model and the photographs."""

import os
import shutil
import subprocess
from dataclasses import asdict
from importlib import metadata

import jax
import numpy as np

from comem_jax.backbones import Compute
from comem_jax.runs.storage.versions import versions

from .inputs import write_model, write_photos
from .job import Failed, Job

LARGE_GB = 50  # what JAX may use of a GPU that holds a batch of 256, or several steps at once
MANY_CORES = 8  # enough for several steps to compile at once
_LIBRARIES = ("jax", "libtpu", "nvidia-cudnn", "nvidia-nccl", "torch", "triton")
_VARIABLES = ("XLA_FLAGS", "JAX_PLATFORMS", "JAX_DEFAULT_MATMUL_PRECISION", "CUDA_VISIBLE_DEVICES")


def run(job: Job) -> str:
    gpus, cores = _nvidia_gpus(), _usable_cores()
    variables = {name: os.environ[name] for name in _VARIABLES if name in os.environ}
    job.note(nvidia_smi=gpus, variables=variables, cores=cores, libraries=_libraries())
    device = jax.local_devices()[0]
    gigabytes = (device.memory_stats() or {}).get("bytes_limit", 0) / 1e9
    job.note(versions=versions(), usable_gb=gigabytes, compute=asdict(Compute.for_device()))
    if gpus and device.platform == "cpu" and os.environ.get("JAX_PLATFORMS") != "cpu":
        raise Failed(
            "nvidia-smi lists a GPU, but JAX sees only the CPU. Install JAX's CUDA plugin, or set "
            "JAX_PLATFORMS=cpu to check the CPU."
        )
    for each in jax.local_devices():
        ones = jax.device_put(np.ones((8, 8), np.float32), each)
        if not (np.asarray(ones @ ones) == 8).all():
            raise Failed(f"{each} gets a matrix product wrong.")

    on_cpu, is_large = device.platform == "cpu", gigabytes >= LARGE_GB
    size = job.size or ("tiny" if on_cpu else "full")
    batch = job.batch or (8 if on_cpu else 256 if is_large else 32)
    # A TPU takes one process at a time, and so does a GPU in an exclusive mode.
    is_shared = device.platform == "gpu" and not any("Exclusive" in gpu for gpu in gpus)
    has_room = cores >= MANY_CORES and (on_cpu or (is_shared and is_large))
    side_by_side = has_room if job.side_by_side is None else job.side_by_side
    job.note(
        plan={
            "platform": device.platform,
            "size": size,
            "batch": batch,
            "side_by_side": side_by_side,
        }
    )
    write_model(job.model, "siglip", size)
    write_photos(job.photos, batch)
    model = "SigLIP B/16" if size == "full" else "a tiny SigLIP, whose speeds mean nothing"
    return f"{versions()['devices']}, JAX {jax.__version__}; {model}"


def _nvidia_gpus() -> list[str]:
    """Asked apart from JAX, which falls back to the CPU with no more than a warning."""
    if not shutil.which("nvidia-smi"):
        return []
    query = "--query-gpu=name,memory.total,driver_version,compute_mode"
    answer = subprocess.run(["nvidia-smi", query, "--format=csv,noheader"], capture_output=True)
    return [] if answer.returncode else answer.stdout.decode().splitlines()


def _usable_cores() -> int:
    """A scheduler may grant fewer than the machine has."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _libraries() -> dict[str, str]:
    names = {(package.name or "").lower() for package in metadata.distributions()}
    return {name: metadata.version(name) for name in sorted(names) if name.startswith(_LIBRARIES)}
