"""Keeps standard error and displays in order with standard output.

They travel apart, and init cannot tell which was written first. So standard output is left alone,
and the rarer writes wait until init has taken in what came before them, and then themselves.
"""

from __future__ import annotations

import fcntl
import io
import os
import sys
import termios
import threading
from contextlib import suppress
from typing import Any

from .channel import Channel

_NO_BYTES = bytes(4)


class Barrier:
    """The socket on which init answers a byte once it has read all earlier output."""

    def __init__(self, descriptor: int, channel: Channel) -> None:
        self._descriptor = descriptor
        self._channel = channel
        self._lock = threading.RLock()
        self._is_waiting = False
        # An entry for each byte written, and for each read. An interrupt leaves answers owed.
        self._tally: tuple[list[int], list[bytes]] = [], []

    def wait(self) -> None:
        """Returns once init has all that was written. Between cells nobody is listening."""
        if not self._channel.is_open:
            return
        with self._lock, suppress(OSError):
            # A signal handler that writes must not take the answer of the wait that it broke into.
            if self._is_waiting:
                return
            try:
                self._is_waiting = True
                asked, answered = self._tally
                # No bytecode, and so no handler, runs between a call and its record.
                asked.extend(map(os.write, [self._descriptor], [b"."]))
                while len(answered) < len(asked):
                    answered.extend(map(os.read, [self._descriptor], [1]))
                self._tally = [], []
            finally:
                self._is_waiting = False

    def order_stderr(self) -> None:
        """Replaces `sys.stderr` with a stream that waits on both sides of each write."""
        raw, old = _OrderedFile(self), sys.stderr
        stream = io.TextIOWrapper(raw, old.encoding, old.errors, "\n", write_through=True)
        stream.mode = "w"  # type: ignore[misc]
        sys.stderr = sys.__stderr__ = stream  # type: ignore[misc]


class _OrderedFile(io.FileIO):
    def __init__(self, barrier: Barrier) -> None:
        super().__init__(2, "w", closefd=False)
        self.name = "<stderr>"
        self._barrier = barrier

    def write(self, data: Any, /) -> int:
        if _is_stdout_unread():
            self._barrier.wait()
        written = super().write(data)
        self._barrier.wait()
        return written


def _is_stdout_unread() -> bool:
    try:
        return fcntl.ioctl(1, termios.FIONREAD, _NO_BYTES) != _NO_BYTES
    except OSError:
        return True
