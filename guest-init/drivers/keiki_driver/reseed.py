"""Gives each copy of the interpreter random sequences of its own.

Init has already reseeded the kernel. Only the generators that are loaded need anything: the
others will draw from the kernel when they are.
"""

from __future__ import annotations

import os
import sys
from typing import Any

_SEED_BYTES = 32
_TWISTER_BYTES = 624 * 4

_is_signalled = False


def reseed() -> None:
    """Reseeds every known generator, whatever user code has done with it."""
    _reseed_standard_library()
    numpy_random = sys.modules.get("numpy.random")
    if hasattr(numpy_random, "seed") and numpy_random is not None:
        numpy_random.seed()


def on_signal(_number: int, _frame: object) -> None:
    """Handles init's word that the machine has been copied."""
    global _is_signalled
    reseed()
    _is_signalled = True


def unless_signalled() -> None:
    """Reseeds if user code kept the signal away. If it came, a seed set since then stands."""
    global _is_signalled
    if not _is_signalled:
        reseed()
    _is_signalled = False


class FirstReseed:
    """A cheaper `reseed` for an interpreter in which no user code has run.

    `numpy.random.seed()` runs through much code that a clone would have to fault in. Reading
    from the kernel straight into the twister's state touches only the state.
    """

    def __init__(self) -> None:
        self._source = os.open("/dev/urandom", os.O_RDONLY)
        self._twister = _find_twister()

    def __call__(self) -> None:
        """Reseeds every known generator."""
        if self._twister and os.readv(self._source, self._twister) == _TWISTER_BYTES:
            _reseed_standard_library()
        else:
            reseed()


def _reseed_standard_library() -> None:
    modules: dict[str, Any] = sys.modules
    generator = getattr(modules.get("random"), "_inst", None)
    if generator is not None:
        # Given an integer, this skips the hashing and the 2,496-byte read of other seeds.
        generator.seed(int.from_bytes(os.urandom(_SEED_BYTES), "little"))
    if getattr(modules.get("tempfile"), "_name_sequence", None) is not None:
        modules["tempfile"]._name_sequence = None
    if "_ssl" in modules:
        modules["_ssl"].RAND_add(os.urandom(_SEED_BYTES), float(_SEED_BYTES))


def _find_twister() -> list[memoryview]:
    """The state of numpy's global generator as a list for `readv`, if it is as expected."""
    try:
        numpy_random: Any = sys.modules["numpy.random"]
        import ctypes

        # This also drops a cached normal variate, and has the next draw stir the whole state.
        numpy_random.seed()
        generator = numpy_random.mtrand._rand._bit_generator
        key = generator.state["state"]["key"].tobytes()
        if type(generator).__name__ != "MT19937" or len(key) != _TWISTER_BYTES:
            return []
        address = generator.ctypes.state_address
        state = memoryview((ctypes.c_char * _TWISTER_BYTES).from_address(address)).cast("B")
    except (AttributeError, ImportError, KeyError, TypeError):
        return []
    return [state] if state == key else []
