"""What Python cells have beyond plain Python: results, order, `await` and magics."""

from __future__ import annotations

import base64
import os
import signal
import unittest

from keiki_driver.channel import SCRIPT

from .session import COUNT_SOCKETS, Answer, Session


class PythonTest(unittest.TestCase):
    def setUp(self) -> None:
        self.python = Session(self, warmth="cold")


class ResultTest(PythonTest):
    def test_each_convention_gives_text(self) -> None:
        answer = self.python.run(
            "class A:\n"
            "    def __repr__(self): return 'a'\n"
            "    def _repr_mimebundle_(self, include, exclude): return {'text/html': '<b>'}, {}\n"
            "    def _repr_html_(self): return 'second best'\n"
            "    def _repr_png_(self): return b'\\xff', {'width': 1}\n"
            "    def _repr_json_(self): return [float('nan')]\n"
            "    def _repr_svg_(self): return b'<svg/>'\n"
            "    def _repr_latex_(self): return None\n"
            "    def _repr_markdown_(self): raise KeyError(1)\n"
            "    def _repr_pdf_(self): return 5\n"
            "A()"
        )
        expected = {
            "text/plain": "a",
            "text/html": "<b>",
            "image/png": "/w==",
            "application/json": "[null]",
            "image/svg+xml": "<svg/>",
        }
        self.assertEqual((answer.code, answer.data("value")), (0, [expected]))
        self.assertIn("A._repr_markdown_ is left out: KeyError", answer.stderr)

    def test_a_class_or_a_catch_all_has_only_text(self) -> None:
        answer = self.python.run(
            "class A:\n    def _repr_html_(self): return 'a'\n"
            "class B:\n    def __getattr__(self, name): return lambda **_: 'b'\n"
            "display(A, B())"
        )
        self.assertEqual(list(map(list, answer.data("display"))), [["text/plain"]] * 2)
        self.assertEqual(answer.stderr, "")

    def test_ipython_displays_through_the_driver(self) -> None:
        answer = self.python.run(
            "from IPython.display import display, clear_output, HTML, Image, Markdown\n"
            "clear_output()\n"
            "display(HTML('<b>'), Markdown('*'), Image(b'\\x89PNG\\r\\n\\x1a\\n'))"
        )
        html, markdown, image = answer.data("display")
        found = html["text/html"], markdown["text/markdown"], image["image/png"], answer.stdout
        self.assertEqual(found, ("<b>", "*", "iVBORw0KGgo=", ""))

    def test_tables_are_html_and_each_figure_is_shown_once(self) -> None:
        def pictures(answer: Answer) -> list[str]:
            self.assertEqual(answer.stderr, "")
            found = [it for it in answer.results if "image/png" in it["data"]]
            for result in found:
                self.assertEqual(base64.b64decode(result["data"]["image/png"])[:4], b"\x89PNG")
            return [result["type"] for result in found]

        table = self.python.run("import pandas\npandas.DataFrame({'a': [7]})").data("value")[0]
        self.assertIn("<td>7</td>", table["text/html"])
        self.python.run("import matplotlib.pyplot as plt; plt.switch_backend('Agg')")
        draw = "f = plt.figure(figsize=(1, 1)); f.text(0, 0, 'a')\n"
        for ending, flags, expected in (
            ("plt.show()", 0, ["display"]),
            ("f", 0, ["value"]),
            ("display(f)", 0, ["display"]),
            ("f.show()", 0, ["display"]),
            ("plt.figure();", 0, ["display"]),
            ("pass", SCRIPT, []),
            ("plt.close(f)", 0, []),
            ("plt.show()", SCRIPT, ["display"]),
        ):
            self.assertEqual(pictures(self.python.run(draw + ending, flags)), expected, ending)


class OrderTest(PythonTest):
    def test_output_errors_and_displays_keep_their_order(self) -> None:
        cell = "import sys\nfor i in range(50): print(i); print(i, file=sys.stderr); display(i)"
        self.assertEqual(self.python.run(cell).order, ["stdout", "stderr", "results"] * 50)

    def test_a_plain_cell_waits_for_nothing_and_loads_nothing(self) -> None:
        answer = self.python.run("import sys; print(1); {'asyncio', 'subprocess'} & {*sys.modules}")
        self.assertEqual((answer.value, answer.barriers), ("set()", 0))

    def test_c_and_children_write_in_order_and_inherit_no_socket(self) -> None:
        cell = f"import ctypes, os\nctypes.CDLL(None).printf(b'c')\nos.system({COUNT_SOCKETS!r})"
        self.assertEqual(self.python.run(cell).stdout, "c0\n")

    def test_an_interrupt_in_a_wait_or_a_long_result_loses_nothing(self) -> None:
        for cell, pause in (
            ("import sys; sys.stderr.write('a')", self.python.await_barrier),
            ("display('a' * 3_000_000)", self.python.await_result),
        ):
            self.python.send(cell + "\nwhile True: pass")
            pause()
            os.killpg(self.python.process.pid, signal.SIGINT)
            answer = self.python.answer()
            self.assertEqual((answer.code, answer.results[-1]["name"]), (130, "KeyboardInterrupt"))
        self.assertEqual(len(answer.data("display")[0]["text/plain"]), 3_000_002)
        answer = self.python.run("for _ in range(20): sys.stderr.write('a'); print()")
        self.assertEqual(answer.order, ["stderr", "stdout"] * 20)

    def test_threads_display_and_a_forked_child_prints(self) -> None:
        answer = self.python.run(
            "import os, sys, concurrent.futures as futures\n"
            "if not os.fork(): display('child'); sys.stderr.write('e'); os._exit(0)\n"
            "os.wait()\n"
            "list(futures.ThreadPoolExecutor(4).map(display, ['a' * 50_000] * 20));"
        )
        found = answer.stdout, answer.stderr, len(answer.results), answer.barriers
        self.assertEqual(found, ("'child'\n", "e", 20, 20))

    def test_input_comes_back_after_a_cell_has_closed_or_exhausted_it(self) -> None:
        self.assertEqual(self.python.run("open(0).read()", stdin=b"a").value, "'a'")
        get = "import ctypes; ctypes.CDLL(None).getchar()"
        seen = [self.python.run(get, stdin=data).value for data in (None, b"ab", None, b"c")]
        self.assertEqual(seen, ["-1", "97", "-1", "99"])


class AwaitTest(PythonTest):
    def test_one_loop_lasts_beside_asyncio_run(self) -> None:
        (self.python.directory / "selectors.py").write_text("raise SystemExit")
        (self.python.directory / "subprocess.py").write_text("raise SystemExit")
        self.python.run(
            "import asyncio, decimal\nqueue = asyncio.Queue()\n"
            "task = asyncio.create_task(queue.get())\ndecimal.getcontext().prec = 3\n"
            "await asyncio.sleep(0)"
        )
        self.assertEqual(self.python.run("asyncio.run(asyncio.sleep(0, 1))").value, "1")
        answer = self.python.run(
            "async def items(): yield 5\nasync with asyncio.Lock():\n"
            "    async for item in items(): queue.put_nowait(item)\n"
            "await task, decimal.getcontext().prec"
        )
        self.assertEqual(answer.value, "(5, 3)")

    def test_an_interrupt_unwinds_the_cell(self) -> None:
        for wait in (
            "await asyncio.Future()",
            "await asyncio.sleep(0); any(0 for _ in iter(int, 1))",
        ):
            cell = (
                f"import asyncio\ntry: print(); {wait}\nfinally: done = await asyncio.sleep(0, 4)"
            )
            answer = self.python.interrupt(cell)
            self.assertEqual(
                (answer.code, self.python.run("globals().pop('done')").value), (130, "4")
            )
            self.assertRegex(answer.stderr, r'^Traceback.*\n  File "<cell \d>", line 2')


class MagicTest(PythonTest):
    def test_commands_run_where_statements_begin(self) -> None:
        answer = self.python.run(
            "text = '''\n!no\n'''\nodd = (3\n%2\n!= 0)\n"
            "for n in 1, 2:\n    !echo {n + 1} $n {a,b} \"it's\" | awk '{print}'\n"
            "lines = !echo a; \\\n echo b; exit 3\n"
            "print(text, odd, lines, _exit_code)\n1 / 0"
        )
        self.assertEqual(answer.stdout, "2 1 a b it's\n3 2 a b it's\n\n!no\n True ['a', 'b'] 3\n")
        self.assertIn("line 12", answer.stderr)

    def test_the_magics_work(self) -> None:
        answer = self.python.run(
            "%matplotlib inline\n!mkdir 'a b'\n%cd 'a b'\n%env A=1\n%time 6 * 7"
        )
        self.assertEqual((answer.value, "Wall time" in answer.stdout), ("42", True))
        answer = self.python.run("%%bash\necho ${PWD##*/} $A $(cat)\nexit 2", stdin=b"in")
        self.assertEqual((answer.stdout, answer.code), ("a b 1 in\n", 1))
        self.assertRegex(self.python.run("%pip --version").stdout, r"^pip \d")

    def test_an_unknown_magic_stops_the_whole_cell_and_scripts_have_none(self) -> None:
        answer = self.python.run("print(1)\n%timeit 1")
        self.assertEqual((answer.code, answer.stdout), (1, ""))
        self.assertIn("there is no magic %timeit", answer.stderr)
        for cell in "!true", "await x":
            self.assertEqual(self.python.run(cell, SCRIPT).results[0]["name"], "SyntaxError")

    def test_a_command_can_be_interrupted(self) -> None:
        self.assertEqual(self.python.interrupt("!echo; exec sleep 1000").code, 130)
