"""Ranks the right items of each query on the devices, by counting the wrong ones above them.

The table of cosines is never whole. It is made a tile at a time, and each tile is counted while it
is still in the processor's cache, along its rows and along its columns. So one product serves both
directions, and memory grows only with the number of items. Hosts share out the tiles' columns, and
each host's devices their rows.
"""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from comem_jax.common.records import Array
from comem_jax.devices import hosts
from comem_jax.devices.compiling import Jitted
from comem_jax.devices.mesh import LocalDevices

TIE = 1e-6  # equal embeddings can differ by rounding after a matrix product
# Each shape is compiled, so there are few. Thousands of items fill the large tile with little left.
_SMALL_TILE, _LARGE_TILE = 144, 1008
_MOST_FOR_SMALL_TILES = 2**21  # cells of the table
_SLOTS = (5, 16, 64)  # right items in a row of a tile; a query with more takes several rows
_SLOTS_A_PRODUCT = 150  # counting for this many takes about as long as a row's product
_FOLDS = 9  # divides both tiles
_PAIRS_AT_ONCE, _PAIRS_A_PRODUCT = 256, 32


class Side(NamedTuple):
    """The queries, or the items."""

    vectors: np.ndarray  # [N, J]
    discounts: np.ndarray  # [N] float32, taken off a cosine when the other side is asking
    copies: np.ndarray  # [N] int32, how many each stands for; 0 if another stands for it


class Counts(NamedTuple):
    """How many wrong answers rank above right ones."""

    by_pair: np.ndarray  # the wrong items above each right pair's item, for its query
    by_item: np.ndarray  # with the items asking: the queries above each one's own


class _Rows(NamedTuple):
    """A tile's queries. A bar is the least that a rival must score to rank above a right one."""

    vectors: Array  # [R, J]
    discounts: Array  # [R]
    copies: Array  # [R]
    bars: Array  # [R, slots]
    right: Array  # [R, slots] the item in each slot


class _Columns(NamedTuple):
    """A tile's items."""

    vectors: Array  # [C, J]
    discounts: Array  # [C]
    copies: Array  # [C]
    bars: Array  # [C]
    first: Array  # the first one's position among all the items


def wrong_above(
    queries: Side, items: Side, pairs: np.ndarray, own_pairs: np.ndarray | None = None
) -> Counts:
    """Counts the wrong answers that are not clearly below the right ones: ties and NaNs too.

    Every host gets the same counts.

    Args:
        pairs: [2, P] each query with each of its right items, once, in the order of the queries.
            Every query has one.
        own_pairs: [items] the position in `pairs` of each item's cosine with its one right query.
            Without it, `Counts.by_item` means nothing.
    """
    cosines = _cosines_of(pairs, queries.vectors, items.vectors)
    counts, in_tiles = _counted(queries, items, pairs, own_pairs, cosines)
    # A device may add up a tile's products in another order, which must not break a tie.
    if not np.allclose(cosines, in_tiles, rtol=0, atol=TIE / 4, equal_nan=True):
        counts, _ = _counted(queries, items, pairs, own_pairs, in_tiles)
    return counts


def _cosines_of(pairs: np.ndarray, queries: np.ndarray, items: np.ndarray) -> np.ndarray:
    """[P] each pair's cosine, which the tiles need before they have come to it."""

    def of_chunks(starts: Sequence[int]) -> list[np.ndarray]:
        chunks = (_padded(pairs.T[at : at + _PAIRS_AT_ONCE], _PAIRS_AT_ONCE).T for at in starts)
        return jax.device_get([_paired(queries[asking], items[own]) for asking, own in chunks])

    shares = hosts.in_shares(of_chunks, range(0, pairs.shape[1], _PAIRS_AT_ONCE))
    return np.concatenate([chunk for share in shares for chunk in share])[: pairs.shape[1]]


def _diagonals(queries: jax.Array, items: jax.Array) -> jax.Array:
    """Row-by-row products. On a CPU, small matrix products round them just as a tile does."""
    groups = (-1, _PAIRS_A_PRODUCT, queries.shape[1])
    tables = queries.reshape(groups) @ items.reshape(groups).mT
    return jnp.diagonal(tables, axis1=1, axis2=2).ravel()


def _counted(
    queries: Side, items: Side, pairs: np.ndarray, own_pairs: np.ndarray | None, cosines: np.ndarray
) -> tuple[Counts, np.ndarray]:
    """One pass with the bars that the pairs' `cosines` set. It also gives them as the tiles do."""
    asking, right = pairs
    is_small = len(queries.vectors) * len(items.vectors) <= _MOST_FOR_SMALL_TILES
    tile, sizes = _SMALL_TILE if is_small else _LARGE_TILE, np.bincount(asking)
    slots = _SLOTS[0] if is_small else min(_SLOTS, key=partial(_cost, sizes))
    query_of_row, places = _laid_out(sizes, slots)
    is_first_row = np.diff(query_of_row, prepend=-1) > 0

    def in_slots(values: np.ndarray) -> np.ndarray:
        table = np.zeros((len(query_of_row), slots), values.dtype)
        table[places] = values
        return table

    bars = cosines - items.discounts[right] - np.float32(TIE)
    rows = _Rows(
        queries.vectors[query_of_row],
        queries.discounts[query_of_row],
        queries.copies[query_of_row] * is_first_row,
        in_slots(bars),
        in_slots(right.astype(np.int32)),
    )
    item_bars = np.zeros(len(items.vectors), np.float32)
    if own_pairs is not None:
        item_bars = (cosines - queries.discounts[asking] - np.float32(TIE))[own_pairs]

    count_share = partial(_count_columns, rows, (*items, item_bars), tile)
    shares = hosts.in_shares(count_share, range(0, len(items.vectors), tile))
    by_slot, found, by_item = zip(*shares, strict=True)
    in_tiles = np.sum(found, axis=0)[places]
    scores = in_tiles - items.discounts[right]
    by_pair = np.sum(by_slot, axis=0)[places] - _right_above(
        asking, scores, items.copies[right], bars
    )
    others = np.concatenate(by_item)[: len(items.vectors)] - 1
    return Counts(np.maximum(by_pair, 0), np.maximum(others, 0)), in_tiles


def _cost(sizes: np.ndarray, slots: int) -> int:
    """The work for queries with these numbers of right items."""
    return int((-(-sizes // slots)).sum()) * (_SLOTS_A_PRODUCT + slots)


def _laid_out(sizes: np.ndarray, slots: int) -> tuple[np.ndarray, tuple[np.ndarray, np.ndarray]]:
    """The query of each row, and the row and slot of each pair, from each query's count of them."""
    rows = -(-sizes // slots)
    gaps = rows * slots - sizes
    cells = np.arange(sizes.sum()) + np.repeat(np.cumsum(gaps) - gaps, sizes)
    return np.repeat(np.arange(len(sizes)), rows), np.divmod(cells, slots)


def _count_columns(
    rows: _Rows, columns: Sequence[np.ndarray], tile: int, starts: Sequence[int]
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Adds up what `_count_tile` gives for all the rows and the columns from each of `starts`."""
    devices, count = LocalDevices(), jax.local_device_count()
    height = count * tile

    def block_at(start: int) -> _Rows:
        parts = (_padded(part[start : start + height], height) for part in rows)
        return devices.split(_Rows(*(p.reshape(count, tile, *p.shape[1:]) for p in parts)))

    blocks = [block_at(start) for start in range(0, len(rows.vectors), height)]
    shape = (len(blocks) * height, rows.bars.shape[1])
    by_slot, cosines = np.zeros(shape, int), np.zeros(shape, np.float32)
    by_item = [np.zeros(0, int)]

    def add(tiles: list[Any]) -> None:
        counts, found, down = map(np.concatenate, zip(*jax.device_get(tiles), strict=True))
        by_slot[:] += counts.reshape(shape)
        cosines[:] += found.reshape(shape)
        by_item.append(down.sum(axis=0))

    running: list[list[Any]] = []
    for start in starts:
        vectors, discounts, copies, bars = (_padded(c[start : start + tile], tile) for c in columns)
        own = devices.copies(_Columns(vectors, discounts, copies, bars, np.array(start, np.int32)))
        running.append([_count_tiles(block, own) for block in blocks])
        if len(running) > 1:  # the devices have the next tiles to work on meanwhile
            add(running.pop(0))
    for tiles in running:
        add(tiles)
    return by_slot, cosines, np.concatenate(by_item)


def _count_tile(rows: _Rows, columns: _Columns) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Counts what is not below each bar, so a NaN is above any bar, and all is above a NaN.

    Returns:
        The count for each slot, each slot's cosine if its item is in this tile or else 0, and the
        count for each column.
    """
    table = rows.vectors @ columns.vectors.T

    def along(part: slice) -> jax.Array:
        scores = table[:, None, part] - columns.discounts[part]
        return jnp.where(scores < rows.bars[:, :, None], 0, columns.copies[part])

    def down(part: slice) -> jax.Array:
        scores = table[part] - rows.discounts[part, None]
        return jnp.where(scores < columns.bars, 0, rows.copies[part, None])

    at = rows.right - columns.first
    cosines = jnp.take_along_axis(table, at, axis=1, mode="clip")
    is_here = (at >= 0) & (at < len(table))
    by_slot, by_column = _folded(along, len(table)).sum(2), _folded(down, len(table)).sum(0)
    return by_slot, jnp.where(is_here, cosines, 0), by_column


def _folded(counts_in: Callable[[slice], jax.Array], length: int) -> jax.Array:
    """Adds the counts of equal parts elementwise, which a CPU does faster than one long sum."""
    step = length // _FOLDS
    return reduce(jnp.add, (counts_in(slice(at, at + step)) for at in range(0, length, step)))


def _right_above(
    asking: np.ndarray, scores: np.ndarray, copies: np.ndarray, bars: np.ndarray
) -> np.ndarray:
    """For each pair, how many of its query's right items `_count_tile` has counted."""

    def by_query(values: np.ndarray, for_nan: float) -> np.ndarray:
        keys = asking.astype(complex)  # these sort by their real part first
        keys.imag = np.where(np.isnan(values), for_nan, values)
        return keys

    order = np.argsort(keys := by_query(scores, np.inf))
    before = np.concatenate([[0], np.cumsum(copies[order])])
    ends = np.cumsum(np.bincount(asking))[asking]
    return before[ends] - before[np.searchsorted(keys[order], by_query(bars, -np.inf))]


def _padded(array: Any, length: int) -> np.ndarray:
    if len(array) == length:
        return array
    return np.concatenate([array, np.zeros((length - len(array), *array.shape[1:]), array.dtype)])


_count_tiles = Jitted(jax.vmap(_count_tile, in_axes=(0, None)))  # one on each device
_paired = Jitted(_diagonals)
