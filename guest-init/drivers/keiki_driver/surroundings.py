"""A cell's directory, environment, input and arguments.

Each is touched only if it differs from the previous request's. That is quicker, and it lets a
cell's own `os.chdir` or `os.environ` changes last, as they do in a notebook.
"""

from __future__ import annotations

import os
import sys
import time
from contextlib import suppress
from typing import Any, Callable

from . import imports
from .channel import STDIN, Request


class Surroundings:
    """What the last request asked for, and what that replaced."""

    def __init__(self, directory: bytes) -> None:
        self._directory = directory
        self._env = b""
        self._replaced: dict[bytes, bytes | None] = {}
        self._input_pipe = os.dup(0)
        self._stdin = sys.stdin
        self._forget_c_input: Callable[[], None] | None = None
        self._script_folder: list[str] | None = None
        self._python_path: list[str] = []

    def enter(self, request: Request) -> None:
        """Prepares for a cell. Raises OSError if its directory cannot be entered."""
        if request.flags & STDIN:
            os.dup2(self._input_pipe, 0)
            os.set_blocking(0, True)
            self._forget_input()
        if request.directory != self._directory:
            os.chdir(request.directory)
            self._directory = request.directory
        if request.env != self._env:
            self._lay_env(request.env)

    def leave(self, request: Request) -> None:
        """Drops whatever was read ahead from a cell's input, and reopens what the cell closed."""
        try:
            os.get_inheritable(0)
        except OSError:
            os.dup2(self._input_pipe, 0)
        # The exit() builtin closes sys.stdin.
        try:
            if not request.flags & STDIN and not self._stdin.closed:
                return
        except ValueError:  # It has been detached from its buffer.
            pass
        self._forget_input()

    def pose_as_script(self, name: str, args: bytes, namespace: dict[str, Any]) -> None:
        """Sets what `python name args` would."""
        self.pose_as_notebook(namespace)
        namespace["__file__"] = name if name.startswith("<") else os.path.abspath(name)
        sys.argv = [name, *map(os.fsdecode, args.split(b"\0")[:-1])]
        self._script_folder = [os.path.dirname(os.path.realpath(name))]
        sys.path[:0] = self._script_folder

    def pose_as_notebook(self, namespace: dict[str, Any]) -> None:
        """Undoes `pose_as_script`."""
        if self._script_folder is None:
            return
        namespace.pop("__file__", None)
        sys.argv = [""]
        _remove_from_path(self._script_folder)
        self._script_folder = None

    def _forget_input(self) -> None:
        encoding, errors = self._stdin.encoding, self._stdin.errors
        self._stdin = open(0, encoding=encoding, errors=errors, newline="\n", closefd=False)  # noqa: SIM115
        sys.stdin = sys.__stdin__ = self._stdin  # type: ignore[misc]
        if self._forget_c_input is None:
            self._forget_c_input = _find_c_input()
        self._forget_c_input()

    def _lay_env(self, env: bytes) -> None:
        environ = os.environb
        earlier = self._replaced
        for name, old in earlier.items():
            if old is None:
                environ.pop(name, None)
            else:
                environ[name] = old
        self._replaced = {}
        for entry in env.split(b"\0")[:-1]:
            name, _, value = entry.partition(b"=")
            self._replaced.setdefault(name, environ.get(name))
            environ[name] = value
        self._env = env
        # Python and the C library read these two only when they start.
        if b"TZ" in earlier or b"TZ" in self._replaced:
            time.tzset()
        if b"PYTHONPATH" in earlier or b"PYTHONPATH" in self._replaced:
            self._lay_python_path()

    def _lay_python_path(self) -> None:
        _remove_from_path(self._python_path)
        folders = os.environ["PYTHONPATH"] if b"PYTHONPATH" in self._replaced else ""
        self._python_path = [os.path.abspath(it) for it in folders.split(":") if it]
        sys.path[1:1] = self._python_path


def _find_c_input() -> Callable[[], None]:
    """What empties the C library's `stdin`, which also remembers an end of file."""
    with suppress(AttributeError, ImportError, OSError, ValueError):
        ctypes = imports.standard("ctypes")
        library = ctypes.CDLL(None)
        stream = ctypes.c_void_p.in_dll(library, "stdin")
        purge, clear = library["__fpurge"], library["clearerr_unlocked"]

        def forget() -> None:
            purge(stream)
            clear(stream)

        return forget
    return lambda: None


def _remove_from_path(folders: list[str]) -> None:
    for folder in folders:
        if folder in sys.path:
            sys.path.remove(folder)
