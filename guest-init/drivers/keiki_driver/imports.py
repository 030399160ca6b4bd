"""Imports for the driver's own use, and word of the imports that user code makes."""

from __future__ import annotations

import importlib
import sys
from importlib.machinery import ModuleSpec
from typing import Any, Callable

_standard_path: list[str] = []
_hooks: dict[str, Callable[[Any], None]] = {}


def install() -> None:
    """Must be called before the working directory is put on the path."""
    _standard_path[:] = sys.path
    sys.meta_path.insert(0, _Watcher())


def standard(name: str) -> Any:
    """Imports a module that few cells need, passing over a workspace's `queue.py` and the like."""
    if name in sys.modules:
        return sys.modules[name]
    path = sys.path
    try:
        sys.path = [*_standard_path, *path]
        return importlib.import_module(name)
    finally:
        sys.path = path


def after(name: str, hook: Callable[[Any], None]) -> None:
    """Has `hook` given the module whenever it is loaded, before its importer sees it."""
    _hooks[name] = hook
    if name in sys.modules:
        hook(sys.modules[name])


class _Watcher:
    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in _hooks:
            return None
        others = (it for it in sys.meta_path if it is not self and hasattr(it, "find_spec"))
        spec = next(filter(None, (it.find_spec(name, path, target) for it in others)), None)
        if spec and hasattr(spec.loader, "exec_module"):
            spec.loader = _Loader(spec.loader, _hooks[name])  # type: ignore[assignment]
        return spec


class _Loader:
    def __init__(self, loader: Any, hook: Callable[[Any], None]) -> None:
        self._loader = loader
        self._hook = hook

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        self._hook(module)
