"""Compiles a cell so that its last expression can be shown, and its lines quoted.

Finding that expression in a syntax tree costs more than running a short cell does. So the text is
first cut where the last statement seems to begin. If both pieces compile alone, the cut was
outside every string, bracket and block, and the pieces mean what the whole does.
"""

from __future__ import annotations

import ast
import importlib.util
import keyword
import linecache
import tokenize  # noqa: F401  (decode_source needs it, and a workspace could shadow it later)
from types import CodeType
from typing import Optional

from . import magics

# What to execute, and then what to evaluate and show.
Compiled = tuple[Optional[CodeType], Optional[CodeType]]

_AWAIT = ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
_EXPRESSION_KEYWORDS = {"False", "None", "True", "lambda", "not"}
_STATEMENT_KEYWORDS = frozenset(keyword.kwlist) - _EXPRESSION_KEYWORDS


def compile_script(code: bytes, name: str) -> Compiled:
    """Compiles a file's bytes, honouring a byte order mark or a coding line."""
    body = compile(code, name, "exec", dont_inherit=True)
    # Python lets a comment hold bytes that its own decoder refuses.
    try:
        text = importlib.util.decode_source(code)
    except (SyntaxError, UnicodeError):
        text = code.decode("utf-8", "replace")
    _remember(text, name)
    return body, None


def compile_notebook(code: bytes, name: str) -> Compiled:
    """Compiles UTF-8 text, keeping apart a last expression that no semicolon follows.

    Plain Python is tried first, so it pays nothing for `await` and magics.
    """
    text = code.decode().removeprefix("\ufeff")
    if "\r" in text:
        text = text.replace("\r\n", "\n").replace("\r", "\n")
    _remember(text, name)
    try:
        compiled = _compile_by_cutting(text, name)
    except SyntaxError:
        compiled = None
    return compiled or compile_by_tree(text, name)


def _compile_by_cutting(text: str, name: str) -> Compiled | None:
    head, newline, tail = text.rstrip(" \t\n").rpartition("\n")
    if not tail or tail[0] in " \t\f#)]}" or head.endswith("\\"):
        return None
    # The tail is padded so that its lines and columns stay as they are in the whole.
    if ";" not in tail:
        padding = "\n" * (head.count("\n") + 1) if newline else ""
    elif newline or "#" in tail or ":" in tail:
        return None
    else:
        head, _, last = tail.rpartition(";")
        if not head or head.rstrip().endswith((";", "\\")):
            return None
        padding = "\f" * len(tail.removesuffix(last.lstrip(" ")).encode())
        tail = last.lstrip(" ")
    if not tail or _is_statement(tail):
        return None if head else (compile(text, name, "exec", dont_inherit=True), None)
    last_value = compile(padding + tail, name, "eval", dont_inherit=True)
    return compile(head, name, "exec", dont_inherit=True) if head else None, last_value


def _is_statement(line: str) -> bool:
    """Whether `line` plainly starts with something other than an expression."""
    word, _, rest = line.partition(" ")
    return word in _STATEMENT_KEYWORDS or (rest.startswith("= ") and word.isidentifier())


def compile_by_tree(text: str, name: str) -> Compiled:
    """The general way, which also gives the right error for text that does not compile."""
    try:
        tree = compile(text, name, "exec", _AWAIT | ast.PyCF_ONLY_AST, dont_inherit=True)
    except SyntaxError:
        if not magics.might_be_in(text):
            raise
        tree = None
    # Outside the handler, so that an error in it does not cite the first one.
    tree = tree or magics.parse(text, name)
    assert isinstance(tree, ast.Module)
    last = tree.body[-1] if tree.body else None
    if not isinstance(last, ast.Expr) or _is_silenced(last, text):
        return compile(tree, name, "exec", _AWAIT, dont_inherit=True), None
    tree.body.pop()
    body = compile(tree, name, "exec", _AWAIT, dont_inherit=True)
    return body, compile(ast.Expression(last.value), name, "eval", _AWAIT, dont_inherit=True)


def _is_silenced(last: ast.Expr, text: str) -> bool:
    from_its_last_line = text.split("\n", (last.end_lineno or 1) - 1)[-1]
    return from_its_last_line.encode()[last.end_col_offset :].lstrip(b" \t\f\\\n").startswith(b";")


def _remember(text: str, name: str) -> None:
    """Gives the source to tracebacks and `inspect`. With no time, it is never found stale."""
    lines = [line + "\n" for line in text.removesuffix("\n").split("\n")]
    linecache.cache[name] = (len(text), None, lines, name)
