"""Fills the holes that importing has left in Python's heap.

A new object goes into the first hole of its size, and holes lie all over the heap. So a cell would
write to hundreds of pages, each of which its clone must copy. With the holes filled, new objects
lie side by side.
"""

from __future__ import annotations

import sys
from typing import Callable

_POOL_BYTES = 16 << 10
_SIZE_STEP = 16
_LARGEST_SMALL_OBJECT = 512
# Ends the search under an allocator that never hands out neighbours.
_MAX_ROUNDS = 32

_ballast: list[list[object]] = []


def fill_holes() -> None:
    """Takes blocks of every size that the small-object allocator has, until they come in a row."""
    _fill(16, lambda _: object())
    _fill(32, lambda number: number + 1000)
    for size in range(48, _LARGEST_SMALL_OBJECT + 1, _SIZE_STEP):
        _fill(size, _bytes_of(size))


def _bytes_of(size: int) -> Callable[[int], object]:
    length = size - sys.getsizeof(b"")
    return lambda _: bytes(length)


def _fill(size: int, make: Callable[[int], object]) -> None:
    count = 2 * _POOL_BYTES // size
    for _ in range(_MAX_ROUNDS):
        blocks = list(map(make, range(count)))
        _ballast.append(blocks)
        # Two pools' worth of blocks lie in at most three, unless they were holes.
        if len({id(block) // _POOL_BYTES for block in blocks}) <= 3:
            return
