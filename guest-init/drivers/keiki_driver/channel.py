"""The socket to keiki-init. `src/driver.rs` describes what travels on it."""

from __future__ import annotations

import socket
import struct
import threading
from json.encoder import encode_basestring_ascii

SCRIPT = 1
LAST = 2
RESEED = 4
STALE_INTERRUPT = 8
STDIN = 16
COPIED = 32

REQUEST_HEADER = struct.Struct("<6I")
FRAME_HEADER = struct.Struct("<3I")

EXIT = 0x90
FAILED = 0x91
RESULTS = 0xA3

# Linux takes a write of this size on a Unix socket whole or not at all, whatever signal comes.
_MAX_DATA_BYTES = 16 << 10
# Holds most cells whole, and still comes from Python's small-object allocator.
_FIRST_READ_BYTES = 448


class Request:
    """One cell. Each entry of `env` and `args` ends in NUL."""

    __slots__ = ("args", "code", "directory", "env", "file_name", "flags")

    def __init__(self, data: bytes) -> None:
        flags, name, directory, env, args, _ = REQUEST_HEADER.unpack_from(data)
        name_end = REQUEST_HEADER.size + name
        directory_end = name_end + directory
        env_end = directory_end + env
        args_end = env_end + args
        self.flags: int = flags
        self.file_name = data[REQUEST_HEADER.size : name_end]
        self.directory = data[name_end:directory_end]
        self.env = data[directory_end:env_end]
        self.args = data[env_end:args_end]
        self.code = data[args_end:]


class Channel:
    """Receives cells, and sends one answer to each."""

    def __init__(self, connection: socket.socket) -> None:
        self._socket = connection
        # Whether a cell is running, and this is the process that answers it.
        self.is_open = False
        self._lock = threading.RLock()
        self._is_sending = False
        # The frames that are due, and an entry for each of them that has gone.
        self._queue: tuple[list[bytes], list[int]] = [], []

    def receive(self) -> Request:
        """Waits for the next cell. Raises EOFError if init has closed the socket."""
        data = self._socket.recv(_FIRST_READ_BYTES)
        if len(data) < REQUEST_HEADER.size:
            data = self._complete(data, REQUEST_HEADER.size)
        size = REQUEST_HEADER.size + sum(REQUEST_HEADER.unpack_from(data)[1:])
        if len(data) < size:
            data = self._complete(data, size)
        self.is_open = True
        return Request(data)

    def _complete(self, data: bytes, size: int) -> bytes:
        while len(data) < size:
            more = self._socket.recv(size - len(data), socket.MSG_WAITALL)
            if not more:
                raise EOFError
            data += more
        return data

    def send_result(self, line: bytes) -> None:
        """Sends a JSON line in mid-cell, from any thread. Between cells it is dropped."""
        with self._lock:
            if self.is_open:
                self._send(line)

    def _send(self, results: bytes) -> None:
        """If a signal handler raises in here, the next call finishes the line."""
        starts = range(0, len(results), _MAX_DATA_BYTES)
        self._queue[0].extend([_frame(RESULTS, results[i : i + _MAX_DATA_BYTES]) for i in starts])
        if self._is_sending:
            return
        try:
            self._is_sending = True
            frames, sent = self._queue
            while len(sent) < len(frames):
                # No bytecode, and so no handler, runs between a send and its record.
                sent.extend(map(self._socket.send, frames[len(sent) :]))
            self._queue = [], []
        finally:
            self._is_sending = False

    def answer(self, code: int, results: bytes = b"") -> None:
        """Sends a cell's JSON lines and exit code, in one write unless they are long."""
        with self._lock:
            self.is_open = False
        if self._queue[0] or len(results) > _MAX_DATA_BYTES:
            self._send(results)
            results = b""
        end = _frame(EXIT, b"\x10" + _varint(code) if code else b"")
        self._socket.sendall(_frame(RESULTS, results) + end if results else end)

    def refuse(self, message: str) -> None:
        """Says why a cell could not start."""
        self.is_open = False
        text = message[:4096].encode("utf-8", "backslashreplace")
        self._socket.sendall(_frame(FAILED, b"\x12" + _varint(len(text)) + text))


def value_line(text: str) -> bytes:
    """The result that shows a last expression which has only text."""
    return b'{"type":"value","data":{"text/plain":%b}}\n' % _quote(text)


def data_line(kind: bytes, data: dict[str, str]) -> bytes:
    """A result of the type `value` or `display`, in several formats."""
    fields = b",".join(b"%b:%b" % (_quote(mime), _quote(text)) for mime, text in data.items())
    return b'{"type":"%b","data":{%b}}\n' % (kind, fields)


def error_line(name: str, value: str, traceback: str) -> bytes:
    """The result that describes an uncaught exception."""
    fields = _quote(name), _quote(value), _quote(traceback)
    return b'{"type":"error","name":%b,"value":%b,"traceback":%b}\n' % fields


def _quote(text: str) -> bytes:
    if not text.isascii():
        # Strict JSON parsers refuse a lone surrogate, even as an escape.
        text = text.encode("utf-8", "backslashreplace").decode()
    return encode_basestring_ascii(text).encode()


def _frame(kind: int, payload: bytes) -> bytes:
    return FRAME_HEADER.pack(len(payload), kind, 0) + payload


def _varint(number: int) -> bytes:
    if number < 0x80:
        return bytes([number])
    return bytes([number & 0x7F | 0x80]) + _varint(number >> 7)
