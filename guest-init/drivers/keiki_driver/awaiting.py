"""Runs cells that have a top-level `await`, all on one event loop.

The loop runs only during those cells, so the others can call `asyncio.run`.
"""

from __future__ import annotations

import contextvars
from types import CodeType
from typing import Any

from . import imports

# `inspect.CO_COROUTINE`, without the import.
COROUTINE = 0x80

_loop: Any = None


def run(body: CodeType | None, last_value: CodeType | None, namespace: dict[str, Any]) -> object:
    """Returns the cell's value, or raises its exception with none of asyncio's frames."""
    global _loop
    asyncio = imports.standard("asyncio")
    if _loop is None or _loop.is_closed():
        _loop = asyncio.new_event_loop()
    # `asyncio.run` unsets it.
    asyncio.set_event_loop(_loop)
    cell = _Cell()
    task = _loop.create_task(cell.evaluate(body, last_value, namespace))
    stop = _drive(task)
    if stop is not None:
        # It came from outside the cell's own code, which is unwound from where it waits.
        task.cancel()
        while not task.done():
            _drive(task)
            task.cancel()
        cell.error = stop.with_traceback(getattr(cell.error, "__traceback__", None))
    # A task has its own copy of settings such as decimal's precision.
    for variable, setting in cell.context.items():
        variable.set(setting)
    if cell.error is not None:
        raise cell.error
    return cell.value


def _drive(task: Any) -> BaseException | None:
    """Runs the loop until the task ends, or an exception escapes from the loop."""
    try:
        _loop.run_until_complete(task)
    except BaseException as error:
        if _loop.is_closed() or _loop.is_running():
            raise
        return error
    return None


class _Cell:
    def __init__(self) -> None:
        self.value: object = None
        self.error: BaseException | None = None
        self.context = contextvars.Context()

    async def evaluate(
        self, body: CodeType | None, last_value: CodeType | None, namespace: dict[str, Any]
    ) -> None:
        try:
            for code in filter(None, (body, last_value)):
                outcome = eval(code, namespace)
                self.value = await outcome if code.co_flags & COROUTINE else outcome
        except BaseException as error:
            self.error = error
        self.context = contextvars.copy_context()
