"""Stops Python from counting references to the objects that are loaded.

Merely using an object changes its count, and so makes a clone copy its page. From Python 3.12 an
object can be immortal, as `None` is, and then its count is left alone. It is never freed.
"""

from __future__ import annotations

import gc
import sys
from contextlib import suppress
from types import CodeType
from typing import Any

# In these, the low half of an object's first word says whether it is immortal.
_KNOWN_VERSIONS = ((3, 12), (3, 13), (3, 14))
_LEAST_IMMORTAL_COUNT = 1 << 31
_ADDRESS_SPACE_BYTES = 1 << 47
_BATCH = 1000


def make_immortal() -> None:
    """Reaches all that the collector has not frozen, and all that those objects refer to."""
    if sys.version_info[:2] not in _KNOWN_VERSIONS or sys.abiflags:
        return
    with suppress(ImportError):
        import ctypes

        # A view of memory from address 8, since one from 0 is refused.
        words = memoryview((ctypes.c_char * _ADDRESS_SPACE_BYTES).from_address(8))
        _walk(words.cast("B").cast("I"))


def _walk(words: memoryview) -> None:
    count, immortal = sys.getrefcount, words[(id(None) >> 2) - 2]
    pending: list[Any] = gc.get_objects()
    while pending:
        batch = pending[-_BATCH:]
        del pending[-_BATCH:]
        # A file, say, must still close when the last name for it goes.
        mortals = {
            id(it): it
            for it in batch
            if count(it) < _LEAST_IMMORTAL_COUNT and not hasattr(type(it), "__del__")
        }
        for address, it in mortals.items():
            words[(address >> 2) - 2] = immortal
            # The collector passes over what cannot be part of a cycle.
            if type(it) is dict:
                pending += it
            elif type(it) is CodeType:
                pending += it.co_consts, it.co_names
        pending += gc.get_referents(*mortals.values())
