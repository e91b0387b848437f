"""Names images and texts by what they hold, so that moving a file loses no feature."""

import hashlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Self, TypeVar

import numpy as np

from comem_jax.data.examples import ImageSource
from comem_jax.data.images import HashedImage, image_digest
from comem_jax.devices import hosts

T = TypeVar("T")

KEY = np.dtype("V16")  # the first half of a SHA-256


class Lazy(Sequence[T]):
    """A sequence whose items are made as they are asked for. `every` makes all of them sooner."""

    def __init__(
        self, count: int, fetch: Callable[[int], T], every: Callable[[], Iterator[T]] | None = None
    ) -> None:
        self._rows, self._fetch, self._every = range(count), fetch, every

    def __len__(self) -> int:
        return len(self._rows)

    def __iter__(self) -> Iterator[T]:
        return self._every() if self._every else map(self._fetch, self._rows)

    def __getitem__(self, index: Any) -> Any:
        rows = self._rows[index]
        return list(map(self._fetch, rows)) if isinstance(rows, range) else self._fetch(rows)


class Keyed(Lazy[T]):
    """Images or texts with their `keys` [N], so that what is known of one needs no look at it."""

    def __init__(self, keys: np.ndarray, fetch: Callable[[int], T]) -> None:
        super().__init__(len(keys), fetch)
        self.keys = keys

    def take(self, rows: np.ndarray) -> Self:
        return type(self)(self.keys[rows], lambda row: self._fetch(int(rows[row])))


def keyed_images(sources: Sequence[ImageSource]) -> Keyed[ImageSource]:
    """Reads and hashes those that were not screened. Several hosts share that work."""
    if isinstance(sources, Keyed):
        return sources
    if all(isinstance(source, HashedImage) for source in sources):
        return Keyed(as_keys(map(image_digest, sources)), sources.__getitem__)
    shares = hosts.in_shares(lambda share: as_keys(map(image_digest, share)), sources)
    return Keyed(np.concatenate(shares), sources.__getitem__)


def keyed_texts(texts: Sequence[str]) -> Keyed[str]:
    if isinstance(texts, Keyed):
        return texts
    return Keyed(as_keys(map(text_key, texts)), texts.__getitem__)


def text_key(text: str) -> bytes:
    return hashlib.sha256(text.encode(errors="surrogatepass")).digest()[: KEY.itemsize]


def as_keys(digests: Iterable[bytes]) -> np.ndarray:
    return np.frombuffer(b"".join(digest[: KEY.itemsize] for digest in digests), KEY)


def distinct(keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The rows where each key first appears, in rising order, and each row's place among those."""
    _, firsts, groups = np.unique(keys, return_index=True, return_inverse=True)
    order = np.argsort(firsts)
    return firsts[order], np.argsort(order)[groups]


class KeyIndex:
    """Finds which of the `wanted` keys are among others, without sorting the others."""

    def __init__(self, wanted: np.ndarray) -> None:
        self._wanted = wanted
        self._order = np.argsort(prefixes := _prefixes(wanted))
        self._sorted = prefixes[self._order]

    def found_in(self, keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The positions of the wanted keys that are among `keys`, and the last row with each."""
        prefixes = _prefixes(keys)
        firsts, ends = (np.searchsorted(self._sorted, prefixes, side) for side in ("left", "right"))
        hits = np.flatnonzero(ends > firsts)[::-1]
        hits = hits[np.unique(firsts[hits], return_index=True)[1]]
        counts = (ends - firsts)[hits]  # a key may be wanted at several positions
        places = np.arange(counts.sum()) + np.repeat(
            firsts[hits] - np.cumsum(counts) + counts, counts
        )
        positions, rows = self._order[places], np.repeat(hits, counts)
        is_same = self._wanted[positions] == keys[rows]
        return positions[is_same], rows[is_same]


class KeySet:
    """Tells which keys it has by their first eight bytes, so that it takes little memory."""

    def __init__(self, lists: Iterable[np.ndarray] = ()) -> None:
        self._prefixes = np.sort(
            np.concatenate([np.zeros(0, "<u8"), *(_prefixes(keys).copy() for keys in lists)])
        )

    def __len__(self) -> int:
        return len(self._prefixes)

    def has(self, keys: np.ndarray) -> np.ndarray:
        order = np.argsort(prefixes := _prefixes(keys))  # sorted, they are found far sooner
        sides = (
            np.searchsorted(self._prefixes, prefixes[order], side) for side in ("left", "right")
        )
        found = np.empty(len(keys), bool)
        found[order] = np.less(*sides)
        return found

    def add(self, keys: np.ndarray) -> None:
        self._prefixes = np.sort(np.concatenate([self._prefixes, _prefixes(keys)]))


def _prefixes(keys: np.ndarray) -> np.ndarray:
    """Numbers sort ten times as fast as bytes."""
    return np.ascontiguousarray(keys).view("<u8")[::2]
