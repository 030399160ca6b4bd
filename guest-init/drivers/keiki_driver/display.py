"""The `display` builtin, which also takes the place of IPython's."""

from __future__ import annotations

import builtins
import os
from collections.abc import Collection, Mapping
from typing import Any, Callable

from . import imports, rich
from .barrier import Barrier
from .channel import Channel, data_line

# IPython 8 moved the functions from the first to the second.
_IPYTHON_MODULES = "IPython.core.display", "IPython.core.display_functions"


def install(channel: Channel, barrier: Barrier) -> Callable[[object], object]:
    """Returns the builtin."""
    pid = os.getpid()

    def publish(data: dict[str, str]) -> None:
        if os.getpid() != pid:
            # A forked child may not use the channel.
            print(data["text/plain"])
            return
        channel.send_result(data_line(b"display", data))
        barrier.wait()

    def display(
        *things: Any,
        raw: bool = False,
        include: Collection[str] | None = None,
        exclude: Collection[str] | None = None,
        display_id: object = None,
        **_ignored: object,
    ) -> Handle | None:
        """Sends each thing as a result. With `raw`, each is a dict from MIME types to content."""
        for thing in things:
            if raw and not isinstance(thing, Mapping):
                raise TypeError("display(raw=True) takes dicts from MIME types to content")
            data = rich.encode(thing) if raw else rich.formats(thing)
            text = data.get("text/plain", f"<{', '.join(data)}>")
            wanted = (it for it in data if it in (include or data) and it not in (exclude or ()))
            publish({"text/plain": text, **{mime: data[mime] for mime in wanted}})
        return Handle(display_id, display) if display_id else None

    def adopt(module: Any) -> None:
        # With no shell, IPython's would print a repr, and escape codes to clear the line.
        module.display = display
        module.publish_display_data = lambda data, *_, **__: display(data, raw=True)
        module.clear_output = lambda wait=False: None

    vars(builtins)["display"] = display
    for name in _IPYTHON_MODULES:
        imports.after(name, adopt)
    return display


class Handle:
    """What has been sent cannot be changed, so an update is one more display."""

    def __init__(self, display_id: object, display: Callable[..., object]) -> None:
        self.display_id = display_id
        self.display = self.update = display
