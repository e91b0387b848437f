"""A uniform sample of a stream, in a budget of bytes."""

import json
import logging
from collections.abc import Callable, Iterable
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
from ml_collections import ConfigDict

from comem_jax.common.randomness import Seeds
from comem_jax.common.records import StoredVectors
from comem_jax.common.snapshots import Snapshot
from comem_jax.data.examples import Answers, Example, Label, Truth
from comem_jax.data.in_memory import EncodedImage
from comem_jax.devices import hosts
from comem_jax.methods.rivals.shared.base import Rival
from comem_jax.model import Predictor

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
        pairs: list[Any] = [
            [pair, None] if isinstance(pair, str) else pair for pair in json.loads(self.texts)
        ]
        targets = tuple(_target(stored) for _, stored in pairs if stored is not None)
        return Example(EncodedImage(self.image), tuple(text for text, _ in pairs), targets)

    def matrix(self, width: int) -> np.ndarray:
        return np.frombuffer(self.vectors, STORED).reshape(-1, width).astype(np.float32)


def packed_vectors(*vectors: np.ndarray) -> bytes:
    return b"".join(part.astype(STORED).tobytes() for part in vectors)


def packed_texts(pairs: Iterable[tuple[str, Any]]) -> bytes:
    """Texts as JSON, each with as much of its target as training needs."""

    def stored(target: Any) -> Any:
        if isinstance(target, Truth):
            return bool(target.true)
        if isinstance(target, Label):
            return target.name
        return target.given if isinstance(target, Answers) else {"target": target}

    packed = [text if target is None else [text, stored(target)] for text, target in pairs]
    return json.dumps(packed, separators=(",", ":")).encode()


def _target(stored: Any) -> Any:
    if isinstance(stored, dict):
        return stored["target"]
    if isinstance(stored, str):
        return Label(stored)
    return Truth(stored) if isinstance(stored, bool) else Answers(tuple(stored))


class ReservoirRival(Rival):
    """Every example of the stream gets a random priority, and the first that fit the budget stay.

    That is reservoir sampling, for items of any size.

    Attributes:
        items: in order of priority.
    """

    stores_data = True
    reserved_bytes = 0  # of the budget, for whatever else it keeps

    def __init__(self, config: ConfigDict, pretrained: Predictor) -> None:
        super().__init__(config, pretrained)
        self.items: list[Item] = []
        self._priorities: list[float] = []

    @hosts.from_lead
    def _merged(
        self, priorities: list[float], item: Callable[[int], Item]
    ) -> tuple[list[Item], list[float]]:
        old, priorities = len(self.items), self._priorities + priorities
        kept, room, misses = {}, self.budget_bytes - self.reserved_bytes, 0
        for index in sorted(range(len(priorities)), key=priorities.__getitem__):
            candidate = self.items[index] if index < old else item(index - old)
            if candidate.size <= room:
                kept[index], room = candidate, room - candidate.size
            elif (misses := misses + 1) == _MOST_MISSES:
                break
        return list(kept.values()), [priorities[index] for index in kept]

    def offer(self, count: int, item: Callable[[int], Item], seeds: Seeds) -> None:
        """Offers a task's examples. `item` is asked only for those that may win a place."""
        self.items, self._priorities = self._merged(seeds.rng("lots").random(count).tolist(), item)
        if len(self.items) < 10:
            logger.warning(
                "Only %d examples fit in memory.budget_mb, so little is replayed.", len(self.items)
            )

    def stored_vectors(self) -> list[StoredVectors] | None:
        if not (images := [EncodedImage(item.image) for item in self.items if item.image]):
            return None if self.items else []
        return [StoredVectors(None, "images", self.pretrained.encoder.images(images), "originals")]

    def snapshot(self) -> Snapshot:
        parts = [part for item in self.items for part in item[1:]]
        arrays: dict[str, np.ndarray] = {
            "content": np.frombuffer(b"".join(parts), np.uint8),
            "ends": np.array(list(accumulate(map(len, parts))), np.int64),
            "lots": np.array(self._priorities),
        }
        return Snapshot(arrays, {"kinds": [item.kind for item in self.items]})

    def restore(self, snapshot: Snapshot) -> None:
        arrays = snapshot.arrays
        parts = [part.tobytes() for part in np.split(arrays["content"], arrays["ends"])]
        kinds, self._priorities = snapshot.facts["kinds"], arrays["lots"].tolist()
        self.items = [Item(kind, *parts[3 * i : 3 * i + 3]) for i, kind in enumerate(kinds)]

    def memory_summary(self) -> dict[str, int]:
        size = self.reserved_bytes + sum(item.size for item in self.items)
        return {"bytes": size, "examples": len(self.items)}
