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
    """A sequence whose items are made as they are asked for."""

    def __init__(self, count: int, fetch: Callable[[int], T]) -> None:
        self._rows, self._fetch = range(count), fetch

    def __len__(self) -> int:
        return len(self._rows)

    def __iter__(self) -> Iterator[T]:
        return map(self._fetch, self._rows)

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
        self._prefixes, self._groups = np.unique(_prefixes(wanted), return_inverse=True)

    def locate(self, lists: Iterable[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
        """For each wanted key, the last of `lists` that has it, or -1, and its row in that."""
        count = len(self._prefixes)
        homes, rows, found = (
            np.full(count, -1, np.int32),
            np.zeros(count, int),
            np.zeros(count, KEY),
        )
        for home, keys in enumerate(lists if count else ()):
            prefixes = _prefixes(keys)
            places = np.searchsorted(self._prefixes, prefixes).clip(max=count - 1)
            hits = np.flatnonzero(self._prefixes[places] == prefixes)
            homes[places[hits]], rows[places[hits]], found[places[hits]] = home, hits, keys[hits]
        is_same = found[self._groups] == self._wanted
        return np.where(is_same, homes[self._groups], -1), rows[self._groups]


def among(keys: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Whether each of `keys` is one of `others`."""
    return KeyIndex(keys).locate([others])[0] >= 0


def _prefixes(keys: np.ndarray) -> np.ndarray:
    """Numbers sort ten times as fast as bytes."""
    return np.ascontiguousarray(keys).view("<u8")[::2]
