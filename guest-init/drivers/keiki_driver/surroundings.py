"""A cell's directory, environment, input and arguments.

Each is touched only if it differs from the previous request's. That is quicker, and it lets a
cell's own `os.chdir` or `os.environ` changes last, as they do in a notebook.
"""

from __future__ import annotations

import os
import sys
import time
from typing import Any

from .channel import Request


class Surroundings:
    """What the last request asked for, and what that replaced."""

    def __init__(self, directory: bytes) -> None:
        self._directory = directory
        self._env = b""
        self._replaced: dict[bytes, bytes | None] = {}
        self._null = os.dup(0)
        self._no_input = sys.stdin
        self._script_folder: list[str] | None = None
        self._python_path: list[str] = []

    def enter(self, request: Request) -> None:
        """Prepares for a cell. Raises OSError if its directory cannot be entered."""
        if request.stdin is not None:
            os.dup2(request.stdin, 0)
            os.close(request.stdin)
            self._open_stdin()
        if request.directory != self._directory:
            os.chdir(request.directory)
            self._directory = request.directory
        if request.env != self._env:
            self._lay_env(request.env)

    def leave(self, request: Request) -> None:
        """Takes a cell's input away, along with whatever was read ahead from it."""
        if request.stdin is not None:
            os.dup2(self._null, 0)
            sys.stdin = sys.__stdin__ = self._no_input  # type: ignore[misc,assignment]
        # The exit() builtin closes sys.stdin.
        if self._no_input.closed:
            self._open_stdin()
            self._no_input = sys.stdin

    def pose_as_script(self, name: str, args: bytes, namespace: dict[str, Any]) -> None:
        """Sets what `python name args` would."""
        self.pose_as_notebook(namespace)
        namespace["__file__"] = name
        sys.argv = [name, *map(os.fsdecode, args.split(b"\0")[:-1])]
        folder = os.path.dirname(name)
        self._script_folder = [os.path.abspath(folder)] if folder else []
        sys.path[:0] = self._script_folder

    def pose_as_notebook(self, namespace: dict[str, Any]) -> None:
        """Undoes `pose_as_script`."""
        if self._script_folder is None:
            return
        namespace.pop("__file__", None)
        sys.argv = [""]
        _remove_from_path(self._script_folder)
        self._script_folder = None

    def _open_stdin(self) -> None:
        encoding, errors = self._no_input.encoding, self._no_input.errors
        stdin = open(0, encoding=encoding, errors=errors, newline="\n", closefd=False)  # noqa: SIM115
        sys.stdin = sys.__stdin__ = stdin  # type: ignore[misc]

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


def _remove_from_path(folders: list[str]) -> None:
    for folder in folders:
        if folder in sys.path:
            sys.path.remove(folder)
