"""Asks an object for all the formats in which it can be shown, by IPython's conventions."""

from __future__ import annotations

import binascii
import json
import sys
from collections.abc import Mapping
from typing import Any

from . import figures
from .channel import data_line, value_line
from .errors import describe

_METHODS = {
    "text/html": "_repr_html_",
    "text/markdown": "_repr_markdown_",
    "text/latex": "_repr_latex_",
    "application/json": "_repr_json_",
    "image/png": "_repr_png_",
    "image/jpeg": "_repr_jpeg_",
    "image/svg+xml": "_repr_svg_",
    "application/pdf": "_repr_pdf_",
}

# Types that cannot be given a method. They are kept by id, since a metaclass may refuse to hash.
_plain_types = set(map(id, (bool, bytes, complex, dict, float, int, list, range, set, str, tuple)))


def learn_plain_types() -> None:
    """Adds numpy's arrays and scalars, if it is loaded."""
    if numpy := sys.modules.get("numpy"):
        _plain_types.update(map(id, (numpy.ndarray, *numpy.sctypeDict.values())))


def value_result(value: object) -> bytes:
    """The result that shows a last expression."""
    if id(type(value)) in _plain_types:
        return value_line(repr(value))
    return data_line(b"value", formats(value))


def formats(value: object) -> dict[str, str]:
    """Text for each MIME type, of which `text/plain` is always one."""
    bundle = _ask(value, "_repr_mimebundle_", include=None, exclude=None)
    data = encode(bundle) if isinstance(bundle, Mapping) else {}
    asked = {mime: _ask(value, name) for mime, name in _METHODS.items() if mime not in data}
    data.update(encode(asked))
    if "image/png" not in data and figures.is_figure(value):
        data.update(encode({"image/png": figures.render(value)}))
    return {"text/plain": data["text/plain"] if "text/plain" in data else repr(value), **data}


def encode(bundle: Mapping[Any, object]) -> dict[str, str]:
    """Turns each format into text, leaving out those that cannot be."""
    data = {}
    for mime, content in bundle.items():
        if content is not None and isinstance(mime, str):
            try:
                data[mime] = _as_text(mime, content)
            except Exception as error:
                _complain(mime, error)
    return data


def _ask(value: object, name: str, **arguments: None) -> object:
    # A class has its instances' methods, and `__getattr__` may claim to have every one.
    if issubclass(type(value), type):
        return None
    try:
        method = object.__getattribute__(value, name)
    except Exception:
        return None
    try:
        answer = _call(method, arguments) if callable(method) else None
    except NotImplementedError:
        return None
    except Exception as error:
        _complain(f"{type(value).__name__}.{name}", error)
        return None
    # The second of a pair is metadata.
    return answer[0] if type(answer) is tuple and len(answer) == 2 else answer


def _call(method: Any, arguments: dict[str, None]) -> object:
    try:
        return method(**arguments)
    except TypeError as error:
        # With no frame below this one, it was the call itself that failed.
        if not arguments or (error.__traceback__ and error.__traceback__.tb_next):
            raise
    return method()


def _as_text(mime: str, content: object) -> str:
    if mime == "application/json" or mime.endswith("+json"):
        return _as_json(content)
    is_text = mime.startswith("text/") or mime.endswith(("+xml", "/javascript"))
    if isinstance(content, str):
        # By convention, binary data that comes as text is in base64 already.
        return content if is_text else content.replace("\n", "")
    if not isinstance(content, (bytes, bytearray, memoryview)):
        raise TypeError(f"expected str or bytes, not {type(content).__name__}")
    if is_text:
        return str(content, "utf-8", "replace")
    return binascii.b2a_base64(content, newline=False).decode()


def _as_json(content: Any) -> str:
    text = content if isinstance(content, (str, bytes)) else json.dumps(content, default=_simplify)
    try:
        # JSON has no NaN or Infinity.
        content = json.loads(text, parse_constant=lambda _: None)
    except json.JSONDecodeError:
        content = text
    return json.dumps(content)


def _simplify(thing: Any) -> object:
    """Numpy's values become Python's, and dates and the like become text."""
    return thing.tolist() if hasattr(type(thing), "tolist") else str(thing)


def _complain(what: str, error: Exception) -> None:
    print(f"{what} is left out: {type(error).__name__}: {describe(error)}", file=sys.stderr)
