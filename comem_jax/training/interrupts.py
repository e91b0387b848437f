"""Holds back SIGTERM and Ctrl-C until the work in hand can be saved."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType

from comem_jax import hosts


class Interrupted(KeyboardInterrupt):
    """The run was asked to stop, and has saved its place."""

    def __init__(self, number: int) -> None:
        super().__init__(f"Stopped by {signal.Signals(number).name}. Run it again to go on.")
        self.exit_code = 128 + number


@contextmanager
def deferred_signals() -> Iterator[Callable[[], list[int]]]:
    """Yields a way to ask what signals any host has had. With one, the block ends in `Interrupted`.

    A second Ctrl-C stops at once. A second SIGTERM does not: schedulers often send several.
    """
    received: list[int] = []

    def note(number: int, _: FrameType | None) -> None:
        if number == signal.SIGINT and number in received:
            raise KeyboardInterrupt
        received.append(number)

    def anywhere() -> list[int]:
        return [number for numbers in hosts.from_each(received.copy) for number in numbers]

    in_main_thread = threading.current_thread() is threading.main_thread()
    numbers = (signal.SIGTERM, signal.SIGINT) if in_main_thread else ()
    before = {number: signal.signal(number, note) for number in numbers}
    try:
        yield anywhere
        signals = anywhere()
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
    if signals := signals or received:
        raise Interrupted(signals[0])
