"""Shows matplotlib's figures as PNG.

`pyplot.show` is replaced, and no backend is set. A backend would be lost to `use("Agg")`,
which much code begins with, and naming it in the environment would break subprocesses.
"""

from __future__ import annotations

import functools
import io
import sys
import weakref
from typing import Any, Callable

from . import imports

# Becomes pyplot's own table of figure managers, so that a cell with none pays for one look.
left_open: dict[int, Any] = {}

_shown: weakref.WeakSet[Any] = weakref.WeakSet()
_display: Callable[[object], object] = print


def install(display: Callable[[object], object]) -> None:
    """Takes effect when matplotlib is imported."""
    global _display
    _display = display
    imports.after("matplotlib.figure", _adopt_figure)
    imports.after("matplotlib.pyplot", _adopt_pyplot)


def is_figure(value: object) -> bool:
    """Loads nothing to find out."""
    return issubclass(type(value), getattr(sys.modules.get("matplotlib.figure"), "Figure", ()))


def render(figure: Any) -> bytes:
    """Draws a figure, which then counts as shown until it changes."""
    image = io.BytesIO()
    try:
        figure.savefig(image, format="png", bbox_inches="tight")
    finally:
        _shown.add(figure)
        figure.stale = False
    return image.getvalue()


def show() -> None:
    """Displays the open figures that are neither blank nor shown already, and closes them all."""
    try:
        for _, manager in sorted(left_open.items()):
            figure = manager.canvas.figure
            # The first child is the background.
            if len(figure.get_children()) > 1 and (figure.stale or figure not in _shown):
                _display(figure)
    finally:
        close()


def close() -> None:
    """Has pyplot forget its figures. One that has a name can still be drawn on and displayed."""
    sys.modules["matplotlib._pylab_helpers"].Gcf.destroy_all()


def _adopt_figure(module: Any) -> None:
    @functools.wraps(module.Figure.show)
    def show_one(figure: Any, warn: bool = True) -> None:
        _display(figure)

    module.Figure.show = show_one


def _adopt_pyplot(pyplot: Any) -> None:
    global left_open
    left_open = sys.modules["matplotlib._pylab_helpers"].Gcf.figs
    pyplot.show = functools.wraps(pyplot.show)(lambda *_, **__: show())
