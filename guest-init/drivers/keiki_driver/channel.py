"""The socket to keiki-init. `src/driver.rs` describes what travels on it."""

from __future__ import annotations

import socket
import struct
from json.encoder import encode_basestring_ascii

SCRIPT = 1
LAST = 2
RESEED = 4
STALE_INTERRUPT = 8

REQUEST_HEADER = struct.Struct("<6I")
FRAME_HEADER = struct.Struct("<3I")

EXIT = 0x90
FAILED = 0x91
RESULTS = 0xA3

_MAX_DATA_BYTES = 256 << 10
# Holds most cells whole, and still comes from Python's small-object allocator.
_FIRST_READ_BYTES = 448
_DESCRIPTOR = struct.Struct("i")
_ANCILLARY_BYTES = socket.CMSG_LEN(_DESCRIPTOR.size)


class Request:
    """One cell. Each entry of `env` and `args` ends in NUL."""

    __slots__ = ("args", "code", "directory", "env", "file_name", "flags", "stdin")

    def __init__(self, data: bytes, stdin: int | None) -> None:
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
        self.stdin = stdin


class Channel:
    """Receives cells, and sends one answer to each."""

    def __init__(self, connection: socket.socket) -> None:
        self._socket = connection

    def receive(self) -> Request:
        """Waits for the next cell. Raises EOFError if init has closed the socket."""
        data, ancillary, _, _ = self._socket.recvmsg(_FIRST_READ_BYTES, _ANCILLARY_BYTES)
        if len(data) < REQUEST_HEADER.size:
            data = self._complete(data, REQUEST_HEADER.size)
        size = REQUEST_HEADER.size + sum(REQUEST_HEADER.unpack_from(data)[1:])
        if len(data) < size:
            data = self._complete(data, size)
        return Request(data, _DESCRIPTOR.unpack(ancillary[0][2])[0] if ancillary else None)

    def _complete(self, data: bytes, size: int) -> bytes:
        while len(data) < size:
            more = self._socket.recv(size - len(data), socket.MSG_WAITALL)
            if not more:
                raise EOFError
            data += more
        return data

    def answer(self, code: int, results: bytes = b"") -> None:
        """Sends a cell's JSON lines and exit code, in one write unless they are long."""
        if len(results) > _MAX_DATA_BYTES:
            for start in range(0, len(results), _MAX_DATA_BYTES):
                self._socket.sendall(_frame(RESULTS, results[start : start + _MAX_DATA_BYTES]))
            results = b""
        end = _frame(EXIT, b"\x10" + _varint(code) if code else b"")
        self._socket.sendall(_frame(RESULTS, results) + end if results else end)

    def refuse(self, message: str) -> None:
        """Says why a cell could not start."""
        text = message[:4096].encode("utf-8", "backslashreplace")
        self._socket.sendall(_frame(FAILED, b"\x12" + _varint(len(text)) + text))


def value_line(text: str) -> bytes:
    """The result that shows a last expression."""
    return b'{"type":"value","data":{"text/plain":%b}}\n' % _quote(text)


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
