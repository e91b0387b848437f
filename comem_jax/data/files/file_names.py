"""What a file may be called on disk, given the name or the address that a table has for it."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterator, Sequence
from urllib.parse import unquote

from comem_jax.data.images import SUFFIXES

_DEPTH = 8  # parts of an address that may be folders on disk


def spellings(name: str) -> Sequence[str]:
    """The name itself; then without a query, percent-decoded, and in both Unicode forms.

    macOS writes an accent as a second character, and most programs write the pair as one.
    """
    if name.isascii() and "%" not in name and "?" not in name:
        return (name,)
    bare = name.partition("?")[0]
    names = [name, bare, unquote(bare)]
    names += [unicodedata.normalize(form, each) for each in names for form in ("NFC", "NFD")]
    return list(dict.fromkeys(names))


def is_address(name: str) -> bool:
    return "://" in name or "/?" in name


def tails(addresses: Sequence[str]) -> Iterator[dict[str, str]]:
    """Each address's last few parts as a path, for ever fewer parts, down to the file's name.

    Addresses that would share a path keep their whole one, so that neither takes the other's file.
    """
    parts = {address: _parts(address) for address in addresses}
    distinct = {_without_query(each) for each in parts.values()}
    for depth in range(min(max(map(len, distinct)), _DEPTH), 0, -1):
        uses = Counter(each[-depth:] for each in distinct)
        yield {
            address: "/".join(each[-depth:] if uses[_without_query(each)[-depth:]] == 1 else each)
            for address, each in parts.items()
        }


def _parts(address: str) -> tuple[str, ...]:
    """The host, the folders and the file. The query stays on the last, as wget leaves it."""
    path, mark, query = address.partition("#")[0].split("://", 1)[-1].partition("?")
    values = (unquote(item.partition("=")[2]) for item in query.split("&"))
    file = next((value for value in values if value.lower().endswith(SUFFIXES)), None)
    if file and not path.lower().endswith(SUFFIXES):  # a script serves it, as in /files/?d=a/b.jpg
        path, mark, query = file, "", ""
    *folders, last = [part for part in re.split(r"[/\\]", path) if part.strip(".")] or [""]
    return (*folders, last + mark + query)


def _without_query(parts: tuple[str, ...]) -> tuple[str, ...]:
    return (*parts[:-1], parts[-1].partition("?")[0])
