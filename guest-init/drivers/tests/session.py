"""Plays init's part for a real driver process."""

from __future__ import annotations

import json
import os
import socket
import subprocess
import sys
import tempfile
import unittest
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from keiki_driver import channel

_LAUNCH = f"""
import os, sys
os.dup2(int(sys.argv.pop(1)), 3)
sys.path[:] = [{str(Path(__file__).resolve().parent.parent)!r}, *filter(None, sys.path)]
from keiki_driver.start import main
main()
"""
_PATIENCE_SECONDS = 120


@dataclass
class Answer:
    """What became of a cell."""

    code: int
    stdout: str
    stderr: str
    results: list[Any]
    failure: str = ""

    @property
    def value(self) -> str | None:
        """The text of the last expression, if there was one."""
        values = [r["data"]["text/plain"] for r in self.results if r["type"] == "value"]
        return values[0] if values else None


class Session:
    """One driver, in a directory of its own."""

    def __init__(self, test: unittest.TestCase, *preload: str) -> None:
        folder = tempfile.TemporaryDirectory()
        test.addCleanup(folder.cleanup)
        self.directory = Path(folder.name).resolve()
        self._socket, theirs = socket.socketpair()
        self._socket.settimeout(_PATIENCE_SECONDS)
        self._frames = self._socket.makefile("rb")
        with theirs:
            arguments = [str(theirs.fileno()), "warm", str(self.directory), "", *preload]
            self.process = subprocess.Popen(
                [sys.executable, "-B", "-X", "utf8", "-u", "-c", _LAUNCH, *arguments],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                pass_fds=[theirs.fileno()],
                cwd=self.directory,
            )
        test.addCleanup(self._close)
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
        source = code.encode() if isinstance(code, str) else code
        fields = name, directory or bytes(self.directory), env, args, source
        header = channel.REQUEST_HEADER.pack(flags, *map(len, fields))
        if stdin is None:
            self._socket.sendall(header)
        else:
            reader, writer = os.pipe()
            os.write(writer, stdin)
            socket.send_fds(self._socket, [header], [reader])
            os.close(reader)
            os.close(writer)
        self._socket.sendall(b"".join(fields))

    def await_output(self) -> bytes:
        """Waits until the running cell writes to standard output."""
        assert self.process.stdout
        os.set_blocking(self.process.stdout.fileno(), True)
        return os.read(self.process.stdout.fileno(), 4096)

    def answer(self) -> Answer:
        """Waits for the driver's answer, or for its death."""
        results, failure = b"", ""
        while header := self._frames.read(channel.FRAME_HEADER.size):
            length, kind, _ = channel.FRAME_HEADER.unpack(header)
            payload = self._frames.read(length)
            if kind == channel.RESULTS:
                results += payload
                continue
            if kind == channel.FAILED:
                code, failure = 125, payload.decode(errors="replace")
            else:
                code = sum((byte & 0x7F) << (7 * place) for place, byte in enumerate(payload[1:]))
            break
        else:
            code = self.process.wait()
        stdout, stderr = map(_written, (self.process.stdout, self.process.stderr))
        return Answer(code, stdout, stderr, list(map(json.loads, results.splitlines())), failure)

    def _close(self) -> None:
        with self.process, self._socket, self._frames:
            self.process.kill()


def _written(pipe: Any) -> str:
    os.set_blocking(pipe.fileno(), False)
    return bytes(pipe.read() or b"").decode()
