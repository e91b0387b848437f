"""Lists what the cache holds for each set of data, since a key says nothing of whose it is."""

import re
from contextlib import suppress
from pathlib import Path

import numpy as np

from comem_jax.data.keys import KEY, KeySet, as_keys


class Owner:
    """The lists of one set of data: the keys of its rows, and the names of its single entries.

    Args:
        name: the data's fingerprint.
    """

    def __init__(self, folder: Path, name: str) -> None:
        self.files = folder / f"{name}.keys", folder / f"{name}.txt"
        self._entries: set[str] | None = None
        self._noted: KeySet | None = None

    def keys(self) -> np.ndarray:
        with suppress(OSError):
            return np.fromfile(self.files[0], KEY)
        return np.zeros(0, KEY)

    def entries(self) -> set[str]:
        if self._entries is None:
            names = []
            with suppress(OSError):
                names = self.files[1].read_text(errors="replace").split()
            # None may lead outside the cache.
            self._entries = {name for name in names if re.fullmatch(r"[\w-]+(/[\w-]+)*", name)}
        return self._entries

    def all_keys(self) -> np.ndarray:
        """`keys`, and those of the entries that may have moved into shards."""
        ends = (re.search(r"/([0-9a-f]{2})/([0-9a-f]{30})$", name) for name in self.entries())
        moved = as_keys(bytes.fromhex(end[1] + end[2]) for end in ends if end)
        return np.concatenate([self.keys(), moved])

    def note_keys(self, keys: np.ndarray) -> None:
        if self._noted is None:
            self._noted = KeySet([self.keys()])
        if len(new := keys[~self._noted.has(keys)]):
            self.files[0].parent.mkdir(parents=True, exist_ok=True)
            with self.files[0].open("ab") as file:
                # A write that was cut short must not shift every later key.
                file.write(bytes(-file.tell() % KEY.itemsize) + new.tobytes())
            self._noted.add(new)

    def note_entry(self, name: str) -> None:
        if name not in self.entries():
            self.files[1].parent.mkdir(parents=True, exist_ok=True)
            with self.files[1].open("a") as file:
                file.write(f"{name}\n")
            self.entries().add(name)
