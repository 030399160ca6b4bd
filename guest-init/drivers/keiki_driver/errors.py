"""Reports an exception that ended a cell, as Python does for one that ends a program."""

from __future__ import annotations

import os
import sys
import traceback
from contextlib import suppress

from .channel import error_line

INTERRUPTED = 130

_DRIVER_FOLDER = os.path.dirname(__file__) + os.sep


def report(error: BaseException) -> tuple[int, bytes]:
    """Writes to standard error, and returns the exit code and the results."""
    if isinstance(error, SystemExit):
        return _exit_code(error.code), b""
    while error.__traceback__ and _is_ours(error.__traceback__.tb_frame.f_code.co_filename):
        error.__traceback__ = error.__traceback__.tb_next
    summary = traceback.TracebackException.from_exception(error)
    _hide_driver(summary)
    text = "".join(summary.format())
    if not _give_to_hook(error):
        _write(text)
    code = INTERRUPTED if isinstance(error, KeyboardInterrupt) else 1
    return code, error_line(type(error).__name__, describe(error), text)


def _exit_code(code: object) -> int:
    if code is None:
        return 0
    if isinstance(code, int):
        return code & 0xFF
    _write(describe(code) + "\n")
    return 1


def _is_ours(file_name: str) -> bool:
    return file_name.startswith(_DRIVER_FOLDER)


def _hide_driver(summary: traceback.TracebackException) -> None:
    """Drops frames such as that of the SIGINT handler, which ends the stack of an interrupt."""
    pending = [summary]
    while pending:
        summary = pending.pop()
        summary.stack[:] = [frame for frame in summary.stack if not _is_ours(frame.filename)]
        pending.extend(filter(None, (summary.__cause__, summary.__context__)))


def _give_to_hook(error: BaseException) -> bool:
    """Whether user code has installed a `sys.excepthook`, and it worked."""
    with suppress(BaseException):
        if sys.excepthook is not sys.__excepthook__:
            sys.excepthook(type(error), error, error.__traceback__)
            return True
    return False


def describe(thing: object) -> str:
    """`str`, for things whose `__str__` may raise."""
    with suppress(BaseException):
        return str(thing)
    return f"<unprintable {type(thing).__name__}>"


def _write(text: str) -> None:
    # User code may have closed or replaced the stream.
    with suppress(Exception):
        sys.stderr.write(text)
