"""A uniform sample of a stream, in a budget of bytes."""

import json
import logging
from collections.abc import Callable
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np

from comem_jax.common.randomness import Seeds
from comem_jax.common.snapshots import Snapshot
from comem_jax.data.examples import Example, Question, Statement
from comem_jax.data.in_memory import EncodedImage
from comem_jax.devices import hosts
from comem_jax.methods.rivals.shared.base import Rival

logger = logging.getLogger(__name__)

STORED = np.float16
_MOST_MISSES = 16  # one huge file must not shut out the rest, nor must every file be read


class Item(NamedTuple):
    """What is kept of one example. Each part counts at its real size."""

    kind: str
    image: bytes = b""  # the file, as it was read
    vectors: bytes = b""
    texts: bytes = b""

    @property
    def size(self) -> int:
        return len(self.image) + len(self.vectors) + len(self.texts)

    @property
    def example(self) -> Example:
        return Example(EncodedImage(self.image), tuple(map(_text, json.loads(self.texts))))

    def matrix(self, width: int) -> np.ndarray:
        return np.frombuffer(self.vectors, STORED).reshape(-1, width).astype(np.float32)


def packed_vectors(*vectors: np.ndarray) -> bytes:
    return b"".join(part.astype(STORED).tobytes() for part in vectors)


def packed_texts(*texts: str) -> bytes:
    """With the label or the answers of each."""

    def facts(text: str) -> Any:
        if isinstance(text, Statement):
            return [text, bool(text.true)]
        return [text, text.answers] if isinstance(text, Question) else text

    return json.dumps(list(map(facts, texts)), separators=(",", ":")).encode()


def _text(facts: Any) -> str:
    if isinstance(facts, str):
        return facts
    text, label = facts
    return Statement(text, label) if isinstance(label, bool) else Question(text, tuple(label))


class ReservoirRival(Rival):
    """Every example of the stream draws a lot, and the lowest that fit the budget are kept.

    That is reservoir sampling, for items of any size.

    Attributes:
        items: by rising lot.
    """

    stores_data = True

    def __init__(self, *parts: Any) -> None:
        super().__init__(*parts)
        self.items: list[Item] = []
        self._lots: list[float] = []

    @hosts.from_lead
    def _merged(
        self, lots: list[float], item: Callable[[int], Item]
    ) -> tuple[list[Item], list[float]]:
        old, lots = len(self.items), self._lots + lots
        kept, room, misses = {}, int(self.config.memory.budget_mb * 1e6), 0
        for index in sorted(range(len(lots)), key=lots.__getitem__):
            candidate = self.items[index] if index < old else item(index - old)
            if candidate.size <= room:
                kept[index], room = candidate, room - candidate.size
            elif (misses := misses + 1) == _MOST_MISSES:
                break
        return list(kept.values()), [lots[index] for index in kept]

    def offer(self, count: int, item: Callable[[int], Item], seeds: Seeds) -> None:
        """Offers a task's examples. `item` is asked only for those that may win a place."""
        self.items, self._lots = self._merged(seeds.rng("lots").random(count).tolist(), item)
        if len(self.items) < 10:
            logger.warning(
                "Only %d examples fit in memory.budget_mb, so little is replayed.", len(self.items)
            )

    def snapshot(self) -> Snapshot:
        parts = [part for item in self.items for part in item[1:]]
        arrays: dict[str, np.ndarray] = {
            "content": np.frombuffer(b"".join(parts), np.uint8),
            "ends": np.array(list(accumulate(map(len, parts))), np.int64),
            "lots": np.array(self._lots),
        }
        return Snapshot(arrays, {"kinds": [item.kind for item in self.items]})

    def restore(self, snapshot: Snapshot) -> None:
        arrays = snapshot.arrays
        parts = [part.tobytes() for part in np.split(arrays["content"], arrays["ends"])]
        kinds, self._lots = snapshot.facts["kinds"], arrays["lots"].tolist()
        self.items = [Item(kind, *parts[3 * i : 3 * i + 3]) for i, kind in enumerate(kinds)]

    def memory_summary(self) -> dict[str, int]:
        return {"bytes": sum(item.size for item in self.items), "examples": len(self.items)}
