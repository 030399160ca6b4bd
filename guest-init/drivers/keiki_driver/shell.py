"""What `!command` and the magics do. `magics` turns their lines into calls of these methods."""

from __future__ import annotations

import ast
import builtins
import importlib
import os
import re
import site
import sys
import time
from contextlib import suppress
from types import FrameType
from typing import Any

from . import imports
from .barrier import Barrier
from .magics import SHELL_NAME

_PLACEHOLDER = re.compile(
    r"\$\$|\$\{[^{}]*\}|\$(?P<name>[A-Za-z_]\w*)|\{(?P<escaped>\{[^{}]*\})\}|(?P<field>\{[^{}]+\})"
)


def install(barrier: Barrier) -> None:
    """Puts the methods where translated cells look for them."""
    vars(builtins)[SHELL_NAME] = Shell(barrier)


class Lines(list[str]):
    """A command's output, with IPython's short ways to join it."""

    n = property("\n".join)
    s = property(" ".join)


class Shell:
    """Each public method is called straight from the cell, whose variables it may read."""

    def __init__(self, barrier: Barrier) -> None:
        self._barrier = barrier

    def system(self, command: str) -> None:
        """`!command`, which leaves its status in `_exit_code` and does not fail the cell."""
        cell = sys._getframe(1)
        cell.f_globals["_exit_code"] = self._run(_expand(command, cell)).returncode

    def capture(self, command: str) -> Lines:
        """`lines = !command`"""
        cell, subprocess = sys._getframe(1), imports.standard("subprocess")
        done = self._run(_expand(command, cell), stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
        cell.f_globals["_exit_code"] = done.returncode
        return Lines(done.stdout.decode(errors="replace").splitlines())

    def pip(self, arguments: str) -> None:
        """`%pip`, for this very interpreter."""
        python = imports.standard("shlex").quote(sys.executable)
        done = self._run(f"{python} -m pip {_expand(arguments, sys._getframe(1))}")
        _check(done.returncode, "%pip")

    def script(self, shell: str, script: str) -> None:
        """`%%bash`. The script goes in a file, so that the cell's input stays the script's own."""
        with open(os.memfd_create("cell"), "w", encoding="utf-8") as file:
            file.write(script)
            file.flush()
            command = f"exec {shell} /dev/fd/{file.fileno()}"
            _check(self._run(command, pass_fds=[file.fileno()]).returncode, f"%%{shell}")

    def cd(self, folder: str) -> None:
        """`%cd`"""
        os.chdir(os.path.expanduser(_unquote(_expand(folder, sys._getframe(1))) or "~"))
        print(os.getcwd())

    def env(self, setting: str) -> dict[str, str] | str | None:
        """`%env`, `%env NAME`, and `%env NAME=VALUE` or `%env NAME VALUE`."""
        name, *value = re.split(r"\s*=\s*|\s+", _expand(setting, sys._getframe(1)), maxsplit=1)
        if not value:
            return os.environ[name] if name else dict(os.environ)
        os.environ[name] = value[0]
        print(f"env: {name}={value[0]}")
        return None

    def matplotlib(self, _backend: str) -> None:
        """`%matplotlib`. Figures are always inline."""

    def time(self, statement: str) -> object:
        """`%time`, which gives an expression's value."""
        cell = sys._getframe(1)
        mode = "exec"
        with suppress(SyntaxError):
            ast.parse(statement, mode="eval")
            mode = "eval"
        code = compile(statement, "<timed>", mode, dont_inherit=True)
        cpu, wall = time.process_time(), time.perf_counter()
        value = eval(code, cell.f_globals, cell.f_locals)
        cpu, wall = time.process_time() - cpu, time.perf_counter() - wall
        print(f"CPU time: {_duration(cpu)}\nWall time: {_duration(wall)}")
        return value

    def _run(self, command: str, **options: object) -> Any:
        shell = "/bin/bash" if os.path.exists("/bin/bash") else "/bin/sh"
        self._barrier.wait()
        try:
            done = imports.standard("subprocess").run([shell, "-c", command], **options)
        except KeyboardInterrupt:
            # Where subprocess was waiting is of no interest.
            raise KeyboardInterrupt from None
        self._barrier.wait()
        _notice_packages()
        return done


def _notice_packages() -> None:
    """Python looks for the user's packages only if their folder was there when it started."""
    folder = site.getusersitepackages()
    if site.ENABLE_USER_SITE and folder not in sys.path and os.path.isdir(folder):
        system = site.getsitepackages()
        place = next((i for i, it in enumerate(sys.path) if it in system), len(sys.path))
        sys.path.insert(place, folder)
        site.addsitedir(folder)
    importlib.invalidate_caches()


def _check(status: int, what: str) -> None:
    if status:
        raise imports.standard("subprocess").CalledProcessError(status, what)


def _expand(command: str, cell: FrameType) -> str:
    """Fills in `{expression}` and `$name`, leaving to the shell what Python has no value for."""
    variables = {**cell.f_globals, **cell.f_locals}

    def fill(match: re.Match[str]) -> str:
        if match[0] == "$$":
            return "$"
        # Within single quotes, `$name` belongs to a program such as awk.
        if match["name"] in variables and not command.count("'", 0, match.start()) % 2:
            return str(variables[match["name"]])
        if match["field"]:
            with suppress(Exception):
                return _fill_field(match["field"], variables)
        return match["escaped"] or match[0]

    return _PLACEHOLDER.sub(fill, command)


def _fill_field(field: str, variables: dict[str, Any]) -> str:
    tree: Any = ast.parse(f"f'''{field}'''", mode="eval")
    inner = tree.body.values[0].value
    # These are the shell's `{a,b}`, a pattern's `{3}`, JSON's `{"a":1}` and awk's `{print}`.
    is_foreign = isinstance(inner, (ast.Tuple, ast.Constant))
    if is_foreign or (isinstance(inner, ast.Name) and inner.id not in variables):
        return field
    return str(eval(compile(tree, "<command>", "eval"), variables))


def _unquote(text: str) -> str:
    return text[1:-1] if len(text) > 1 and text[0] == text[-1] and text[0] in "'\"" else text


def _duration(seconds: float) -> str:
    return f"{seconds:.2f} s" if seconds >= 1 else f"{seconds * 1000:.3g} ms"
