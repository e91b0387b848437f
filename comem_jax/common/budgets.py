"""Shares a budget out among those who want part of it."""

from collections.abc import Sequence


def fair_share(sizes: Sequence[int], budget: int) -> int:
    """Finds the largest cap on each of `sizes` under which they all fit in `budget`."""
    for index, size in enumerate(sorted(sizes)):
        share = budget // (len(sizes) - index)
        if size > share:
            return share
        budget -= size
    return max(sizes, default=0)
