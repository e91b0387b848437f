"""Fits a step that trains the trunks into each device's memory, by XLA's own count of its needs."""

import logging
import math
import os
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple, Self

import jax
from jax.sharding import Mesh

from comem_jax.backbones import Tuning
from comem_jax.common.errors import UserError
from comem_jax.devices import hosts
from comem_jax.devices.compiling import run_prepared

logger = logging.getLogger(__name__)

_STEP_SHARE = 0.85  # the rest is for the batches ahead, the encoder's weights and fragments
_HOST_SHARE = 0.75  # as JAX takes of a GPU
_ADVICE = (
    "Set trunk.remat=true and a small trunk.micro_batch, or share the weights among N devices "
    "with mesh.fsdp=N. Or start a new workdir that trains less, with trunk.blocks=4 or tune=lora."
)


class Need(NamedTuple):
    """The bytes that a compiled step takes on each device."""

    kept: float  # the weights, the optimizer's state and the batch
    passing: float  # activations and gradients

    @classmethod
    def of(cls, traced: Any) -> Self:
        """Compiles a traced step, and reads XLA's count."""
        try:
            sizes = traced.lower().compile().memory_analysis()
        except jax.errors.JaxRuntimeError as error:
            if not _is_out_of_memory(error):
                raise
            return cls(0, math.inf)  # a TPU's compiler refuses what does not fit
        if sizes is None:  # the back end does not say
            return cls(0, 0)
        results = sizes.output_size_in_bytes - sizes.alias_size_in_bytes
        return cls(sizes.argument_size_in_bytes, sizes.temp_size_in_bytes + results)


class Fitted:
    """A compiled function of the trunks, which saves as much memory as it must and no more.

    The choice follows from the shapes and the kind of device, so a resumed run makes it again.

    Args:
        build: compiles it for a `Tuning`. Its arguments are weights, what is frozen, a `Batch`
            and that batch's kind.
    """

    def __init__(self, build: Callable[[Tuning], Any], tuning: Tuning, mesh: Mesh) -> None:
        self._build, self._asked, self._mesh = cache(build), tuning, mesh
        self._chosen: dict[Hashable, Any] = {}
        self._announced = tuning, True

    def __call__(self, *arguments: Any) -> Any:
        return run_prepared(self._chosen, self._choose, *arguments)

    def _choose(self, *arguments: Any) -> Any:
        tuning, need = self.fit(*arguments, room=(room := step_room(self._mesh)))
        if (outcome := (tuning, sum(need) <= room)) != self._announced:
            self._announced = outcome
            _announce(tuning, need, room)
        return self._build(tuning)

    def fit(self, *arguments: Any, room: float) -> tuple[Tuning, Need]:
        """Finds the fastest way to run within `room` bytes or, failing that, the smallest."""
        tuning, pairs = self._asked, len(arguments[2].pairs.inputs.tokens)
        while True:
            # Every host must choose alike, and none may start before all have compiled.
            measured = partial(Need.of, self._build(tuning).trace(*arguments))
            need = max(hosts.from_each(measured), key=sum)
            if sum(need) <= room or not (smaller := self._smaller(tuning, pairs, need, room)):
                return tuning, need
            tuning = smaller

    def trace(self, *arguments: Any) -> Any:
        """Traces the function with the settings as they were asked for."""
        return self._build(self._asked).trace(*arguments)

    def _smaller(self, tuning: Tuning, pairs: int, need: Need, room: float) -> Tuning | None:
        if not tuning.compute.remat:
            return replace(tuning, compute=replace(tuning.compute, remat=True))
        now, least = tuning.pairs_at_once(pairs), self._mesh.size
        if now <= least:
            return None
        # Each attempt is a compilation, so aim straight at a size that should fit.
        share = (room - need.kept) / need.passing if need.kept else 1
        aimed = replace(tuning, micro_batch=max(int(now * min(share, 0.5)), least))
        return replace(tuning, micro_batch=aimed.pairs_at_once(pairs))


def step_room(mesh: Mesh) -> float:
    """Returns the bytes that a step may take on each device."""
    device = mesh.local_devices[0]
    if limit := (device.memory_stats() or {}).get("bytes_limit"):
        return room_within(min(hosts.from_each(lambda: limit)))
    if device.platform != "cpu" or not hasattr(os, "sysconf"):
        return math.inf
    return room_within(_HOST_SHARE * min(hosts.from_each(_host_memory)) / len(mesh.local_devices))


def room_within(limit: float) -> float:
    """Returns what a step may take of the `limit` bytes that JAX has on a device."""
    return _STEP_SHARE * limit


@contextmanager
def advising_on_memory(trunks_train: bool) -> Iterator[None]:
    """Turns a device's out-of-memory error into advice on what to set."""
    try:
        yield
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        if not _is_out_of_memory(error):
            raise
        cause = str(error).partition("\n")[0][:200]
        advice = _ADVICE if trunks_train else "Lower train.batch_size, in a new workdir."
        raise UserError(f"The device is out of memory ({cause}). {advice}") from error


def _host_memory() -> int:
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    with suppress(OSError, ValueError):  # it is there only in a container, and may read "max"
        memory = min(memory, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return memory


def _is_out_of_memory(error: Exception) -> bool:
    return "RESOURCE_EXHAUSTED" in str(error)


def _announce(tuning: Tuning, need: Need, room: float) -> None:
    chosen = "trunk.remat=true" if tuning.compute.remat else "trunk.remat=false"
    chosen += f" and trunk.micro_batch={tuning.micro_batch}" if tuning.micro_batch else ""
    if sum(need) <= room:
        logger.info("To fit in %.1f GB on each device, the step runs with %s.", room / 1e9, chosen)
    else:
        logger.warning("Even with %s, the step is over %.1f GB. %s", chosen, room / 1e9, _ADVICE)
