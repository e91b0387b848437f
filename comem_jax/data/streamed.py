"""Keeps examples in their shards, and reads them again each time that they are needed."""

from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import accumulate, compress, islice
from typing import Any, NamedTuple

import numpy as np

from comem_jax.common.errors import UserError
from comem_jax.data.examples import Example


class Shard(NamedTuple):
    read: Callable[[], list[Example]]
    chosen: np.ndarray  # a flag for each example that `read` gives

    def examples(self) -> list[Example]:
        if not self.chosen.any():
            return []
        if len(found := self.read()) != len(self.chosen):
            raise UserError("A shard changed while it was in use. Run the same command again.")
        return list(compress(found, self.chosen))


class StreamedExamples(Sequence[Example]):
    """Holds one shard's texts at a time. Reading in order is fast; jumping about is not."""

    def __init__(self, shards: Sequence[Shard]) -> None:
        self.shards = shards
        self._starts = [0, *accumulate(int(shard.chosen.sum()) for shard in shards)]
        self._open: tuple[int, list[Example]] = (-1, [])

    def __len__(self) -> int:
        return self._starts[-1]

    def __iter__(self) -> Iterator[Example]:
        return (example for shard in self.shards for example in shard.examples())

    def __getitem__(self, index: Any) -> Any:
        position = range(len(self))[index]
        if isinstance(position, range):
            return [self[each] for each in position]
        if (shard := bisect_right(self._starts, position) - 1) != self._open[0]:
            self._open = shard, self.shards[shard].examples()
        return self._open[1][position - self._starts[shard]]


def mapped(examples: Sequence[Example], change: Callable[[Example], Example]) -> Sequence[Example]:
    """Returns each example after `change`. Streamed examples stay streamed."""
    if not isinstance(examples, StreamedExamples):
        return list(map(change, examples))

    def changed(shard: Shard) -> Shard:
        return shard._replace(read=lambda: list(map(change, shard.read())))

    return StreamedExamples(list(map(changed, examples.shards)))


def select(examples: Sequence[Example], flags: Iterable[bool]) -> Sequence[Example]:
    """Returns the examples whose flag is set. Streamed examples stay streamed."""
    if not isinstance(examples, StreamedExamples):
        return list(compress(examples, flags))
    shards, flags = [], iter(flags)
    for shard in examples.shards:
        chosen = shard.chosen.copy()
        chosen[chosen.nonzero()] = list(islice(flags, int(chosen.sum())))
        shards.append(Shard(shard.read, chosen))
    return StreamedExamples(shards)
