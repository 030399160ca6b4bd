"""The quick way to find a last expression agrees with the syntax tree."""

from __future__ import annotations

import random
import re
import unittest
import warnings
from typing import Any, Callable

from keiki_driver import compiler

_PIECES = (
    *("x", "x + 1", "x = 5", "x += 1", "x == 3", "(y := 2)", "y := 2", "*[x], 1", "'é'", "None"),
    *("if x:", "if not x:", "else:", "for x in 7, 8:", "def f():", "lambda: x", "pass", "not x"),
    *("import os", "dict(", "x = 1)", "[", "]", "'''", "'", "#", "@id", "del x", "1 / 0"),
)
_JOINTS = ("\n", "\n", "\n", "\n    ", "; ", ";", " ", "\\\n", "\n\n", "\f", "")


def _outcome(compile_text: Callable[[str], compiler.Compiled], text: str) -> object:
    namespace: dict[str, Any] = {"x": 3}
    try:
        body, last = compile_text(text)
    except SyntaxError as error:
        return error.msg, error.lineno
    try:
        if body:
            exec(body, namespace)
        value = last and eval(last, namespace)
    except Exception as error:
        assert error.__traceback__ and error.__traceback__.tb_next
        return type(error), error.__traceback__.tb_next.tb_lineno
    return re.sub("0x[0-9a-f]+", "", repr([value, namespace.get("x")]))


def _quick(text: str) -> compiler.Compiled:
    return compiler.compile_notebook(text.encode(), "<test>")


def _by_tree(text: str) -> compiler.Compiled:
    return compiler.compile_by_tree(text, "<test>")


class CompilerTest(unittest.TestCase):
    def test_only_a_top_level_expression_without_a_semicolon_is_shown(self) -> None:
        for text, shown in (
            ("x", 3),
            ("y = 1; x + y", 4),
            ("y = 2\r\n(x +\r\ny)  # sum;\r\n\r\n# end", 5),
            ("x;", None),
            ("'é' ; # quiet", None),
            ("if x: y = 1; x", None),
            ("for y in 1, 2:\n    y", None),
            ("y = '''\nx'''", None),
            ("", None),
        ):
            with self.subTest(text):
                self.assertEqual(_outcome(_quick, text), repr([shown, 3]))

    def test_random_cells_behave_as_their_trees_do(self) -> None:
        choose = random.Random(1)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            for _ in range(10_000):
                count = choose.randint(1, 4)
                text = "".join(
                    choose.choice(_PIECES) + choose.choice(_JOINTS) for _ in range(count)
                )
                self.assertEqual(_outcome(_quick, text), _outcome(_by_tree, text), repr(text))
