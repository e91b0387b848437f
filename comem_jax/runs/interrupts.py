"""Holds back SIGTERM and Ctrl-C until the work in hand can be saved."""

import signal
import threading
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

import jax
import numpy as np
from jax.sharding import Mesh

from comem_jax.devices import hosts
from comem_jax.devices.compiling import Jitted
from comem_jax.devices.mesh import shard_own_rows

_any = Jitted(lambda votes: votes.any())


class Interrupted(KeyboardInterrupt):
    """The run was asked to stop, and has saved its place."""

    def __init__(self, number: int) -> None:
        super().__init__(f"Stopped by {signal.Signals(number).name}. Run it again to go on.")
        self.exit_code = 128 + number


class Signals:
    """Collects the signals that were held back."""

    def __init__(self) -> None:
        self.received: list[int] = []
        self._stops_at_once = False
        self._votes = deque[jax.Array]()

    def anywhere(self) -> list[int]:
        """Lists the signals that any host has had. All hosts must call this together."""
        return [number for numbers in hosts.from_each(self.received.copy) for number in numbers]

    def lately(self, mesh: Mesh, lag: int) -> bool:
        """Whether any host has had one, as far as is known without waiting for the devices.

        Several hosts vote on the devices, and count the vote `lag` calls later, all at one step.
        """
        if hosts.count() == 1:
            return bool(self.received)
        votes = np.full(len(mesh.local_devices), bool(self.received))
        self._votes.append(_any(shard_own_rows(votes, mesh)))
        return len(self._votes) > lag and bool(self._votes.popleft())

    @contextmanager
    def let_through(self) -> Iterator[None]:
        """Lets a signal cut the block short. It is for slow work that has nothing to save.

        Several hosts finish it, since one that left would keep the others waiting.
        """
        self._stops_at_once = hosts.count() == 1
        try:
            if signals := self.anywhere():
                raise Interrupted(signals[0])
            yield
        finally:
            self._stops_at_once = False

    def note(self, number: int, _: FrameType | None) -> None:
        """Notes a signal. Only Ctrl-C stops at once if repeated: schedulers repeat SIGTERM."""
        if number == signal.SIGINT and number in self.received:
            raise KeyboardInterrupt
        self.received.append(number)
        if self._stops_at_once:
            self._stops_at_once = False
            raise Interrupted(number)


@contextmanager
def deferred_signals() -> Iterator[Signals]:
    """Holds signals back until the block ends, then raises `Interrupted` if any host had one."""
    signals, in_main_thread = Signals(), threading.current_thread() is threading.main_thread()
    numbers = (signal.SIGTERM, signal.SIGINT) if in_main_thread else ()
    before = {number: signal.signal(number, signals.note) for number in numbers}
    try:
        yield signals
        found = signals.anywhere()
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
    if found := found or signals.received:
        raise Interrupted(found[0])
