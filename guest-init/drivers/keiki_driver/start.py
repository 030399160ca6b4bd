"""Warms the interpreter up, and then serves cells until init closes the socket.

Whatever is left undone here, each clone of the saved machine does for itself and pays for in page
faults. So the code that serves a cell is run often enough for Python to have specialised it, and
all that is loaded is put out of the collector's reach.
"""

from __future__ import annotations

import builtins
import gc
import linecache
import os
import signal
import socket
import sys
import types
from contextlib import suppress
from typing import Any, Callable

from . import ballast, display, errors, figures, immortal, imports, leaving, reseed, rich, shell
from .barrier import Barrier
from .channel import REQUEST_HEADER, RESEED, SCRIPT, STDIN, Channel
from .runner import Runner
from .surroundings import Surroundings

_CHANNEL_DESCRIPTOR = 3
_BARRIER_DESCRIPTOR = 4
_MADV_POPULATE_READ = 22

_REHEARSALS = 12
_REHEARSAL_ANSWER_BYTES = 96 << 10
_THROWAWAY_CELLS = (
    (RESEED, b"len([1, 'a']) + 0.5"),
    (0, b"import sys; sys.maxsize"),
    (STDIN, b"x = {}"),
    (0, b"def f(n):\n    return [i for i in range(n)]\nprint(end='')\nf(2)\n"),
    (0, b"for x in 'ab':\n    x.upper()"),
    (SCRIPT, b"pass\n"),
)


def main() -> None:
    """The arguments are `warm` or `cold`, the working directory, a rehearsal, and the preloads."""
    warmth, modules = sys.argv[1], sys.argv[4:]
    directory, rehearsal = map(os.fsencode, sys.argv[2:4])
    sys.argv = [""]
    del sys.path[0]
    for descriptor in _CHANNEL_DESCRIPTOR, _BARRIER_DESCRIPTOR:
        os.set_inheritable(descriptor, False)
    channel = Channel(socket.socket(fileno=_CHANNEL_DESCRIPTOR))
    _furnish(channel)
    namespace = _new_main()
    for module in modules:
        _preload(module, namespace)
    rich.learn_plain_types()

    signal.signal(signal.SIGPWR, reseed.on_signal)
    surroundings, first_reseed = Surroundings(directory), reseed.FirstReseed()
    if warmth == "warm":
        _map_libraries()
        gc.collect()
        immortal.make_immortal()
        gc.freeze()
        _rehearse(directory, rehearsal, surroundings, first_reseed)
        gc.collect()
    runner = Runner(channel, namespace, surroundings, first_reseed)
    sys.path.insert(0, "")
    if warmth == "warm":
        immortal.make_immortal()
        ballast.fill_holes()
    gc.freeze()

    channel.answer(0)
    with suppress(EOFError):
        while True:
            runner.serve_one()


def _furnish(channel: Channel) -> None:
    """Adds what a notebook has. It comes before the preloads, which may keep `sys.stderr`."""
    os.register_at_fork(after_in_child=lambda: setattr(channel, "is_open", False))
    barrier = Barrier(_BARRIER_DESCRIPTOR, channel)
    barrier.order_stderr()
    imports.install()
    figures.install(display.install(channel, barrier))
    shell.install(barrier)


def _new_main() -> dict[str, Any]:
    """Cells get a real `__main__`, in which pickle can find their classes."""
    module = sys.modules["__main__"] = types.ModuleType("__main__")
    vars(module).update(__builtins__=builtins, __annotations__={})
    return vars(module)


def _preload(module: str, namespace: dict[str, Any]) -> None:
    """Does what `import module` would do in a cell."""
    try:
        namespace[module.partition(".")[0]] = __import__(module)
    except Exception as error:
        errors.report(error)
        sys.exit(f"cannot preload the module {module!r}")


def _rehearse(
    directory: bytes, rehearsal: bytes, surroundings: Surroundings, first_reseed: Callable[[], None]
) -> None:
    """Serves throwaway cells to a throwaway namespace, leaving the surroundings as they were."""
    ours, theirs = socket.socketpair()
    with ours, theirs:
        runner = Runner(Channel(theirs), {}, surroundings, first_reseed)
        cells = (*_THROWAWAY_CELLS, (0, rehearsal))
        for flags, code in (*cells * _REHEARSALS, (0, b"")):
            env = b"KEIKI_REHEARSAL=1\0" if flags & RESEED else b""
            header = REQUEST_HEADER.pack(flags, 0, len(directory), len(env), 0, len(code))
            ours.sendall(header + directory + env + code)
            runner.serve_one()
            ours.recv(_REHEARSAL_ANSWER_BYTES)
            leaving.flush_files()
    linecache.clearcache()


def _map_libraries() -> None:
    """Fills in the page tables of loaded libraries, so that no clone takes a fault on their code.

    That reads nothing when the image is mapped from the host. On a disk it would copy every
    library into the guest's memory, so there it is left undone.
    """
    with suppress(ImportError, OSError):
        with open("/proc/cmdline", "rb") as command_line:
            if b"keiki.root=/dev/pmem" not in command_line.read():
                return
        import ctypes

        madvise = ctypes.CDLL(None).madvise
        madvise.argtypes = ctypes.c_size_t, ctypes.c_size_t, ctypes.c_int
        with open("/proc/self/maps", "rb") as maps:
            for addresses, access, _, _, inode, *_ in map(bytes.split, maps.readlines()):
                if access.startswith(b"r") and inode != b"0":
                    start, end = (int(address, 16) for address in addresses.split(b"-"))
                    madvise(start, end - start, _MADV_POPULATE_READ)
