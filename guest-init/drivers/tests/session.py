"""Plays init's part for a real driver process."""

from __future__ import annotations

import fcntl
import itertools
import json
import os
import select
import signal
import socket
import subprocess
import sys
import tempfile
import unittest
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from keiki_driver import channel

# A command that prints how many of the driver's sockets it has inherited.
COUNT_SOCKETS = "ls -l /proc/self/fd/ | grep -c ' [34] -> socket'"

_DRIVERS = Path(__file__).resolve().parent.parent
_BOOTSTRAP = (
    f"import sys; sys.path[:] = [{str(_DRIVERS)!r}, *filter(None, sys.path)];"
    "from keiki_driver.start import main; main()"
)
_NODE = os.environ.get("NODE", "node")
_PATIENCE_SECONDS = 120
_READ_BYTES = 1 << 20


@dataclass
class Answer:
    """What became of a cell."""

    code: int = 0
    results: list[Any] = field(default_factory=list)
    failure: str = ""
    # Each piece of output with its stream, in the order in which init would have sent it on.
    events: list[tuple[str, bytes]] = field(default_factory=list)
    barriers: int = 0

    def text(self, stream: str) -> str:
        """All that came on a stream."""
        return b"".join(data for name, data in self.events if name == stream).decode()

    @property
    def stdout(self) -> str:
        return self.text("stdout")

    @property
    def stderr(self) -> str:
        return self.text("stderr")

    @property
    def order(self) -> list[str]:
        """The streams, each time that output moved to another."""
        return [name for name, _ in itertools.groupby(name for name, _ in self.events)]

    def data(self, kind: str) -> list[dict[str, str]]:
        """The formats of each result of a type."""
        return [result["data"] for result in self.results if result["type"] == kind]

    @property
    def value(self) -> str | None:
        """The text of the last expression, if there was one."""
        return next((data["text/plain"] for data in self.data("value")), None)


class Session:
    """One Python driver, in a directory of its own."""

    command: tuple[str, ...] = (sys.executable, "-B", "-X", "utf8", "-u", "-c", _BOOTSTRAP)

    def __init__(
        self, test: unittest.TestCase, *preload: str, warmth: str = "warm", rehearsal: str = ""
    ) -> None:
        folder = tempfile.TemporaryDirectory()
        test.addCleanup(folder.cleanup)
        self.directory = Path(folder.name).resolve()
        self._socket, their_channel = socket.socketpair()
        self._barrier, their_barrier = socket.socketpair()
        self._stdin, writer = os.pipe()
        os.close(writer)

        def place_sockets() -> None:
            ends = [
                fcntl.fcntl(it, fcntl.F_DUPFD_CLOEXEC, 5) for it in (their_channel, their_barrier)
            ]
            for place, end in enumerate(ends, 3):
                os.dup2(end, place)

        with their_channel, their_barrier:
            self.process = subprocess.Popen(
                [*self.command, warmth, str(self.directory), rehearsal, *preload],
                stdin=self._stdin,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                close_fds=False,
                preexec_fn=place_sockets,
                start_new_session=True,
                cwd=self.directory,
            )
        test.addCleanup(self._close)
        assert self.process.stdout and self.process.stderr
        self._pipes = {"stdout": self.process.stdout, "stderr": self.process.stderr}
        for pipe in self._pipes.values():
            os.set_blocking(pipe.fileno(), False)
        self._frames = b""
        self._answer = Answer()
        self._owed = 0
        self.start = self.answer()

    def run(self, code: str | bytes, flags: int = 0, **fields: Any) -> Answer:
        """Sends a cell and waits for its answer."""
        self.send(code, flags, **fields)
        return self.answer()

    def send(
        self,
        code: str | bytes,
        flags: int = 0,
        *,
        name: bytes = b"",
        directory: bytes = b"",
        env: bytes = b"",
        args: bytes = b"",
        stdin: bytes | None = None,
    ) -> None:
        """Sends a cell."""
        if stdin is not None:
            flags |= channel.STDIN
            Path(f"/proc/self/fd/{self._stdin}").write_bytes(stdin)
        source = code.encode() if isinstance(code, str) else code
        fields = name, directory or bytes(self.directory), env, args, source
        header = channel.REQUEST_HEADER.pack(flags, *map(len, fields))
        self._socket.sendall(header + b"".join(fields))

    def interrupt(self, code: str, flags: int = 0, **fields: Any) -> Answer:
        """Sends a cell, and SIGINT once it has written to standard output."""
        self.send(code, flags, **fields)
        self.await_output()
        os.killpg(self.process.pid, signal.SIGINT)
        return self.answer()

    def await_output(self) -> None:
        """Waits until the running cell writes to standard output."""
        while self._pipes["stdout"] not in _ready(self._pipes["stdout"], self._barrier):
            self.await_barrier()
            self._lift_barriers()

    def await_barrier(self) -> None:
        """Waits until the driver waits, and leaves it so until `answer`."""
        _ready(self._barrier)
        self._owed += len(self._barrier.recv(_READ_BYTES))

    def await_result(self) -> None:
        """Waits until the driver has begun to send something."""
        _ready(self._socket)

    def answer(self) -> Answer:
        """Waits for the driver's answer, or for its death."""
        answer = self._answer
        while True:
            self._lift_barriers()
            ready = _ready(self._socket, self._barrier, *self._pipes.values())
            if self._socket in ready:
                self._collect()
                if self._receive():
                    break
            elif self._barrier in ready:
                self.await_barrier()
            else:
                self._collect()
        self._collect()
        # What the cell left unread is not for the next.
        while os.read(self._stdin, _READ_BYTES):
            pass
        answer.results = list(map(json.loads, answer.text("results").splitlines()))
        self._answer = Answer()
        return answer

    def _lift_barriers(self) -> None:
        if self._owed:
            self._collect()
            # A result that was sent before the barrier comes before its answer.
            if not _ready(self._socket, timeout=0):
                self._answer.barriers += self._owed
                self._barrier.sendall(bytes(self._owed))
                self._owed = 0

    def _collect(self) -> None:
        for name, pipe in self._pipes.items():
            with suppress(BlockingIOError):
                if data := os.read(pipe.fileno(), _READ_BYTES):
                    self._answer.events.append((name, data))

    def _receive(self) -> bool:
        """Takes in frames, and says whether the cell has ended."""
        more = self._socket.recv(_READ_BYTES)
        if not more:
            self._answer.code = self.process.wait()
            return True
        self._frames += more
        while len(self._frames) >= (start := channel.FRAME_HEADER.size):
            length, kind, _ = channel.FRAME_HEADER.unpack_from(self._frames)
            if len(self._frames) < start + length:
                break
            payload, self._frames = self._frames[start:][:length], self._frames[start + length :]
            if kind == channel.RESULTS:
                self._answer.events.append(("results", payload))
            elif kind == channel.FAILED:
                self._answer.code, self._answer.failure = 125, payload.decode(errors="replace")
                return True
            else:
                assert kind == channel.EXIT, kind
                self._answer.code = sum((b & 0x7F) << (7 * i) for i, b in enumerate(payload[1:]))
                return True
        return False

    def _close(self) -> None:
        with self.process, self._socket, self._barrier, suppress(ProcessLookupError):
            os.close(self._stdin)
            os.killpg(self.process.pid, signal.SIGKILL)


class NodeSession(Session):
    """One JavaScript driver. The variable NODE names another Node to test with."""

    command = (_NODE, str(_DRIVERS / "node/start.js"))


def _ready(*files: Any, timeout: float = _PATIENCE_SECONDS) -> list[Any]:
    ready, _, _ = select.select(files, [], [], timeout)
    assert ready or not timeout, "the driver is stuck"
    return ready
