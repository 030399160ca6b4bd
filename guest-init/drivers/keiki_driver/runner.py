"""Runs cells in one namespace, and answers each."""

from __future__ import annotations

import os
import signal
import sys
import threading
from typing import Any, Callable

from . import awaiting, compiler, errors, figures, leaving, reseed, rich
from .awaiting import COROUTINE
from .channel import COPIED, LAST, RESEED, SCRIPT, STALE_INTERRUPT, Channel, Request
from .surroundings import Surroundings


class Runner:
    """Serves one channel."""

    def __init__(
        self,
        channel: Channel,
        namespace: dict[str, Any],
        surroundings: Surroundings,
        first_reseed: Callable[[], None],
    ) -> None:
        self._channel = channel
        self._namespace = namespace
        self._surroundings = surroundings
        self._first_reseed = first_reseed
        self._pid = os.getpid()
        self._cells = 0
        self._is_in_user_code = False
        self._is_interrupted = False
        signal.signal(signal.SIGINT, self._interrupt)

    def serve_one(self) -> None:
        """Waits for a cell, runs it and answers."""
        request = self._receive()
        if request.flags & RESEED:
            self._first_reseed()
        if request.flags & (STALE_INTERRUPT | COPIED):
            self._catch_up(request.flags)
        try:
            self._surroundings.enter(request)
        except OSError as error:
            self._surroundings.leave(request)
            self._channel.refuse(f"cannot enter {os.fsdecode(request.directory)}: {error.strerror}")
            return
        code, results = self._run(request)
        if os.getpid() != self._pid:
            # A forked child has come to the end of the cell. Only its parent may answer.
            os._exit(code)
        self._surroundings.leave(request)
        self._channel.answer(code, results)

    def _catch_up(self, flags: int) -> None:
        if flags & STALE_INTERRUPT:
            self._is_interrupted = False
        if flags & COPIED:
            reseed.unless_signalled()

    def _receive(self) -> Request:
        while True:
            try:
                return self._channel.receive()
            except BaseException as error:
                # Anything else came from a signal handler that an earlier cell left behind.
                if isinstance(error, (EOFError, MemoryError)) or getattr(error, "errno", None):
                    raise

    def _run(self, request: Request) -> tuple[int, bytes]:
        older_threads = threading.enumerate() if request.flags & SCRIPT else None
        code, results = self._guard(self._evaluate, request)
        if figures.left_open:
            is_wanted = not request.flags & SCRIPT and code != errors.INTERRUPTED
            drawing_code, failure = self._guard(figures.show if is_wanted else figures.close)
            code, results = code or drawing_code, results + failure
        late_code = 0
        if request.flags & LAST:
            late_code, _ = self._guard(leaving.finish_interpreter)
        elif older_threads is not None:
            late_code, _ = self._guard(leaving.finish_script, older_threads)
        for stream in sys.stdout, sys.stderr:
            try:
                stream.flush()
            except Exception:  # User code may have closed or replaced it.
                continue
        return code or late_code, results

    def _guard(self, action: Callable[..., bytes | None], *args: object) -> tuple[int, bytes]:
        """Runs code that may be interrupted, and turns its outcome into a code and results."""
        try:
            try:
                self._is_in_user_code = True
                if self._is_interrupted:
                    self._is_interrupted = False
                    raise KeyboardInterrupt
                return 0, action(*args) or b""
            finally:
                self._is_in_user_code = False
        except BaseException as error:
            return errors.report(error)

    def _evaluate(self, request: Request) -> bytes | None:
        self._cells += 1
        name = os.fsdecode(request.file_name) if request.file_name else f"<cell {self._cells}>"
        if request.flags & SCRIPT:
            self._surroundings.pose_as_script(name, request.args, self._namespace)
            body, last_value = compiler.compile_script(request.code, name)
        else:
            self._surroundings.pose_as_notebook(self._namespace)
            body, last_value = compiler.compile_notebook(request.code, name)
        if (body and body.co_flags & COROUTINE) or (last_value and last_value.co_flags & COROUTINE):
            value = awaiting.run(body, last_value, self._namespace)
        else:
            if body is not None:
                exec(body, self._namespace)
            value = None if last_value is None else eval(last_value, self._namespace)
        return None if value is None else rich.value_result(value)

    def _interrupt(self, _number: int, _frame: object) -> None:
        if self._is_in_user_code:
            raise KeyboardInterrupt
        # The cell that it is meant for has been sent, and has not yet begun.
        self._is_interrupted = True
