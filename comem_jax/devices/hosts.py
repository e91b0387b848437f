"""Several hosts as one run. With a single host, all of this is a plain call.

Every host runs the same program, and so makes these calls in the same order. The first host is the
*lead*: it alone touches the workdir, and what it decides holds for all.
"""

import os
import pickle
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from functools import partial, wraps
from typing import Any, ParamSpec, TypeVar

import jax
import numpy as np
from jax.experimental import multihost_utils

from comem_jax.common.errors import UserError
from comem_jax.devices.compiling import run_prepared

P = ParamSpec("P")
T = TypeVar("T")

_CHUNKS = (2**8, 2**16, 2**20, 2**24)  # bytes sent at once; few sizes, since each is compiled
_is_alone = ContextVar("is_alone", default=False)


def join() -> None:
    """Connects to any hosts that the environment names. Call it before JAX runs."""
    address = os.environ.get("COMEM_COORDINATOR", "")
    if not address or jax.distributed.is_initialized():
        return
    options: dict[str, Any] = {} if address == "auto" else _given_cluster(address)
    # That service would take over SIGTERM, on which a run saves its place.
    jax.config.update("jax_enable_preemption_service", False)
    try:
        jax.distributed.initialize(shutdown_timeout_seconds=60, **options)
    except (ValueError, RuntimeError) as error:
        raise UserError(
            f"Cannot join the other hosts ({error}). Check or unset COMEM_COORDINATOR={address}."
        ) from error
    _wait_for_all()  # now, as one host may take minutes longer than another to load the model


def count() -> int:
    """Returns how many hosts share the work in hand."""
    return jax.process_count() if jax.distributed.is_initialized() and not _is_alone.get() else 1


def index() -> int:
    """This host's place among those that `count` counts."""
    return jax.process_index() if count() > 1 else 0


def is_lead() -> bool:
    return not jax.distributed.is_initialized() or jax.process_index() == 0


def from_lead(function: Callable[P, T]) -> Callable[P, T]:
    """Runs `function` on the lead only. Every host gets its result, or its error."""

    @wraps(function)
    def shared(*arguments: P.args, **options: P.kwargs) -> T:
        if count() == 1:
            return function(*arguments, **options)
        outcome = _attempted(lambda: function(*arguments, **options)) if is_lead() else None
        [received] = _exchanged(outcome, multihost_utils.broadcast_one_to_all)
        return _unwrapped(outcome or received)

    return shared


def from_each(function: Callable[[], T]) -> list[T]:
    """Returns every host's result, in their order. An error on one host is raised on all."""
    if count() == 1:
        return [function()]
    outcome = _attempted(function)
    outcomes = _exchanged(outcome, multihost_utils.process_allgather)
    outcomes[jax.process_index()] = outcome  # with its traceback
    return [_unwrapped(outcome) for outcome in outcomes]


def share_bounds(items: int) -> np.ndarray:
    """[hosts + 1] where each host's consecutive share of so many items begins."""
    return -(-np.arange(count() + 1) * items // count())


def own_share(items: int) -> range:
    """This host's share of so many items, which may be empty."""
    return range(*share_bounds(items)[index() : index() + 2])


def in_shares(function: Callable[[Sequence[T]], Any], items: Sequence[T]) -> list[Any]:
    """Runs `function` on each host's `own_share` of `items`, and gives every host's result."""
    share = own_share(len(items))
    return from_each(lambda: function(items[share.start : share.stop]))


def started_together(jitted: Any) -> Callable[..., Any]:
    """Wraps `jitted` so that no host starts a new program before all have compiled it.

    A program's first run connects its devices, and gives up on one that is 30 s late. A host that
    has the code in its cache can be minutes ahead.
    """
    if count() == 1:
        return jitted

    def prepare(*arguments: Any) -> Any:
        jitted.trace(*arguments).lower().compile()
        _wait_for_all()
        return jitted

    return partial(run_prepared, {}, prepare)


def _wait_for_all() -> None:
    from_each(lambda: None)


def _given_cluster(address: str) -> dict[str, Any]:
    total, place = (os.environ.get(name, "") for name in ("COMEM_HOSTS", "COMEM_HOST"))
    name, _, port = address.rpartition(":")
    if not (name and port.isdecimal() and 0 < int(port) < 2**16):
        raise UserError(f"COMEM_COORDINATOR={address} must be the first host's NAME:PORT, or auto.")
    if not (total.isdecimal() and place.isdecimal() and int(place) < int(total)):
        raise UserError(
            f"COMEM_HOSTS={total} must be the number of hosts, and COMEM_HOST={place} this one's "
            "place among them, from 0."
        )
    return {
        "coordinator_address": address,
        "num_processes": int(total),
        "process_id": int(place),
        "cluster_detection_method": "deactivate",
        "coordinator_bind_address": address if name in ("127.0.0.1", "localhost") else None,
    }


def _attempted(function: Callable[[], T]) -> tuple[T | None, Exception | None]:
    """Runs `function` as if there were no other host, and returns its result or its error."""
    token = _is_alone.set(True)
    try:
        return function(), None
    except Exception as error:  # the others are waiting, and must hear of it
        return None, error
    finally:
        _is_alone.reset(token)


def _unwrapped(outcome: tuple[Any, Exception | None]) -> Any:
    if outcome[1] is not None:
        raise outcome[1]
    return outcome[0]


def _exchanged(value: Any, move: Callable[[np.ndarray], np.ndarray]) -> list[Any]:
    """Returns the value of each host that `move` hears from. Only the run's hosts send pickles."""
    content = pickle.dumps(value, pickle.HIGHEST_PROTOCOL)

    def moved(piece: bytes, size: int) -> np.ndarray:
        words = np.frombuffer(piece.ljust(size, b"\0"), np.uint32)
        return np.reshape(move(words), (-1, size // 4))

    # A small value takes this one round.
    first = _CHUNKS[0]
    rounds = [moved(len(content).to_bytes(8, "little") + content[: first - 8], first)]
    lengths = [int.from_bytes(row[:2].tobytes(), "little") for row in rounds[0]]
    size = next((size for size in _CHUNKS if size >= max(lengths)), _CHUNKS[-1])
    rounds += [moved(content[at : at + size], size) for at in range(first - 8, max(lengths), size)]
    rows = np.concatenate(rounds, axis=1)[:, 2:]
    return [pickle.loads(row.tobytes()[:length]) for row, length in zip(rows, lengths, strict=True)]
