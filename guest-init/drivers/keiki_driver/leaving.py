"""What Python does on its way out, without the cost of tearing the interpreter down."""

from __future__ import annotations

import atexit
import gc
import io
import sys
import threading
from contextlib import suppress
from typing import Any

# A file of one of these classes is not valid until it is closed.
_ARCHIVES = (("gzip", "GzipFile"), ("bz2", "BZ2File"), ("lzma", "LZMAFile"), ("zipfile", "ZipFile"))

# Where executors list their workers, which wait for work for as long as the interpreter lives.
_WORKERS = (
    ("concurrent.futures.thread", "_threads_queues"),
    ("concurrent.futures.process", "_threads_wakeups"),
)


def finish_interpreter() -> None:
    """Joins threads, runs exit handlers and completes files. No cell can follow this."""
    if threading.active_count() > 1:
        threading._shutdown()  # type: ignore[attr-defined]
    atexit._run_exitfuncs()
    flush_files(tuple(_loaded(_ARCHIVES)))


def finish_script(older_threads: list[threading.Thread]) -> None:
    """Joins the threads that a script started and flushes files, leaving the rest usable."""
    while True:
        spared = {*older_threads, *(worker for pool in _loaded(_WORKERS) for worker in pool)}
        running = [t for t in threading.enumerate() if not t.daemon and t not in spared]
        if not running:
            break
        running[0].join()
    flush_files()


def flush_files(archives: tuple[type, ...] = ()) -> None:
    """Flushes files from the outermost layer in, closing those of the `archives` classes.

    What was preloaded is frozen out of the collector's sight, so only cells' objects are visited.
    """
    buffers = (io.BufferedWriter, io.BufferedRandom)
    kinds = (io.TextIOWrapper, *buffers, *archives)
    # isinstance would ask each object for its __class__, which a proxy answers by running code.
    files = [thing for thing in gc.get_objects() if issubclass(type(thing), kinds)]
    for layer, action in ((io.TextIOWrapper, "flush"), (archives, "close"), (buffers, "flush")):
        for file in files:
            if isinstance(file, layer):
                with suppress(OSError, ValueError):
                    # Flushing a reader would wait for any thread that is blocked in it.
                    if action == "close" or file.writable():  # type: ignore[attr-defined]
                        getattr(file, action)()


def _loaded(names: tuple[tuple[str, str], ...]) -> list[Any]:
    found = [getattr(sys.modules.get(module), name, None) for module, name in names]
    return [thing for thing in found if thing is not None]
