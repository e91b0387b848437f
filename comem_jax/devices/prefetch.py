"""Lets the host prepare the next batches while the device works."""

from collections import deque
from collections.abc import Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")


def ahead(items: Iterator[T], depth: int = 2) -> Generator[T]:
    """Yields `items` in their order, making up to `depth` of them early in a thread.

    An error is raised when its item's turn comes. No item may be None.
    """
    thread = ThreadPoolExecutor(1, thread_name_prefix="comem-batches")
    try:
        pending = deque(thread.submit(next, items, None) for _ in range(depth))
        while (item := pending.popleft().result()) is not None:
            pending.append(thread.submit(next, items, None))
            yield item
    finally:
        thread.shutdown(cancel_futures=True)
