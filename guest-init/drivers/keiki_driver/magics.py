"""Turns `!command` and `%magic` lines into calls of `shell.Shell`, line for line.

Python's tokenizer cannot find them, since an apostrophe in a command would open a string. So
statements are skipped here by their strings, comments and brackets, and commands by their lines.
"""

from __future__ import annotations

import ast
import re

SHELL_NAME = "__keiki__"

_LINE_MAGICS = "cd", "env", "matplotlib", "pip", "time"
_CELL_MAGICS = "bash", "sh"
_KNOWN = ", ".join([*(f"%{it}" for it in _LINE_MAGICS), *(f"%%{it}" for it in _CELL_MAGICS)])

_MAGIC = re.compile(
    r"(?P<indent>[ \t]*)(?P<target>\w[\w.,\t ]*=[ \t]*)?"
    r"(?P<mark>!|%%?(?P<name>[A-Za-z_]\w*))(?P<rest>(?:\\\n|.)*)"
)
_TOKEN = re.compile(
    r"""(?P<triple>'''|\"\"\")(?:\\.|[^\\])*?(?:(?P=triple)|\Z)"""
    r"""|(?P<quote>['"])(?:\\.|[^\\\n])*?(?P=quote)"""
    r"|#[^\n]*|\\\n|(?P<open>[(\[{])|(?P<close>[)\]}])|(?P<newline>\n)",
    re.DOTALL,
)


def might_be_in(text: str) -> bool:
    """Whether text that is not Python deserves a closer look."""
    return "!" in text or "%" in text


def parse(text: str, name: str) -> ast.Module:
    """Raises SyntaxError for a magic that is unknown, so that none of the cell runs."""
    pieces: list[str] = []
    calls: dict[int, tuple[int, int]] = {}
    start, line = 0, 1
    while start < len(text):
        if magic := _MAGIC.match(text, start):
            first_line = magic[0].partition("\n")[0]
            end, margin = magic.end(), len(magic["indent"])
            try:
                if magic["mark"].startswith("%%"):
                    piece, end = _cell_call(magic, text), len(text)
                else:
                    piece = magic["indent"] + (magic["target"] or "") + _line_call(magic)
            except ValueError as error:
                raise SyntaxError(str(error), (name, line, margin + 1, first_line)) from None
            calls[line] = margin, len(first_line.encode())
            pieces.append(piece + "\n" * text.count("\n", start, end))
        else:
            end = _end_of_statement(text, start)
            pieces.append(text[start:end])
        line += text.count("\n", start, end)
        start = end
    tree = compile("".join(pieces), name, "exec", ast.PyCF_ONLY_AST, dont_inherit=True)
    assert isinstance(tree, ast.Module)
    # A traceback quotes the line as it was typed, so it must not point into the translation.
    for node in ast.walk(tree):
        if (span := calls.get(getattr(node, "lineno", 0))) is not None:
            vars(node).update(col_offset=span[0], end_col_offset=span[1])
    return tree


def _line_call(magic: re.Match[str]) -> str:
    name, rest = magic["name"], magic["rest"]
    if name is None:
        name = "capture" if magic["target"] else "system"
    elif name not in _LINE_MAGICS:
        raise ValueError(f"there is no magic %{name}; the magics are {_KNOWN} and !command")
    return f"{SHELL_NAME}.{name}({rest.strip()!r})"


def _cell_call(magic: re.Match[str], text: str) -> str:
    name = magic["name"]
    if name not in _CELL_MAGICS:
        raise ValueError(f"there is no magic %%{name}; the magics are {_KNOWN} and !command")
    if magic["target"] or text[: magic.start()].strip():
        raise ValueError(f"%%{name} must begin its cell")
    if magic["rest"].strip():
        raise ValueError(f"%%{name} takes no arguments")
    return f"{SHELL_NAME}.script({name!r}, {text[magic.end() + 1 :]!r})"


def _end_of_statement(text: str, start: int) -> int:
    depth = 0
    for token in _TOKEN.finditer(text, start):
        if token["newline"] and depth <= 0:
            return token.end()
        depth += bool(token["open"]) - bool(token["close"])
    return len(text)
