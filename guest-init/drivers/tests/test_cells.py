"""Cells behave as in a notebook, and scripts as under `python FILE`."""

from __future__ import annotations

import gzip
import signal
import unittest

from keiki_driver.channel import COPIED, LAST, RESEED, SCRIPT, STALE_INTERRUPT

from .session import Session


class NotebookTest(unittest.TestCase):
    def setUp(self) -> None:
        self.python = Session(self)

    def test_state_lasts_in_a_clean_main(self) -> None:
        self.assertEqual(self.python.run("[n for n in dir() if n[0] != '_']").value, "[]")
        self.python.run("import pickle\nclass Point: x = 4")
        answer = self.python.run("__name__, pickle.loads(pickle.dumps(Point())).x")
        self.assertEqual(answer.value, "('__main__', 4)")

    def test_output_of_python_and_its_children_is_in_order(self) -> None:
        answer = self.python.run("import os\nprint('a', end='')\nos.system('echo b')\nprint('c')")
        self.assertEqual((answer.stdout, answer.results), ("ab\nc\n", []))

    def test_long_code_and_long_values_arrive_whole(self) -> None:
        text = repr('é"' * 500_000)
        self.assertEqual(self.python.run(text).value, text)

    def test_a_traceback_quotes_cells_and_nothing_of_the_driver(self) -> None:
        self.python.run("def f():\n    raise ValueError('\\udc80')")
        answer = self.python.run("x = 1; f()")
        lines = [line.strip() for line in answer.stderr.splitlines() if line.strip(" ^~")]
        expected = [
            "Traceback (most recent call last):",
            'File "<cell 2>", line 1, in <module>',
            "x = 1; f()",
            'File "<cell 1>", line 2, in f',
            "raise ValueError('\\udc80')",
            "ValueError: \\udc80",
        ]
        self.assertEqual((answer.code, lines), (1, expected))
        error = {"name": "ValueError", "value": "\\udc80", "traceback": answer.stderr}
        self.assertEqual(answer.results, [{"type": "error", **error}])

    def test_a_syntax_error_stops_the_whole_cell(self) -> None:
        answer = self.python.run("print('ran')\n1 +")
        self.assertEqual((answer.code, answer.stdout), (1, ""))
        self.assertRegex(answer.stderr, r'^  File "<cell 1>", line 2\n    1 \+\n +\^\nSyntaxError')

    def test_exiting_sets_the_code_and_keeps_the_interpreter(self) -> None:
        self.assertEqual(self.python.run("import sys; sys.exit(200)").code, 200)
        self.assertEqual(self.python.run("sys.exit('why')").stderr, "why\n")
        self.assertEqual(self.python.run("exit()").code, 0)
        self.assertEqual(self.python.run("sys.stdin.read()").value, "''")

    def test_an_interrupt_ends_only_the_cell(self) -> None:
        answer = self.python.interrupt("import os\nos.write(1, b'go')\nwhile True: pass")
        self.assertEqual((answer.code, answer.results[0]["name"]), (130, "KeyboardInterrupt"))
        self.assertNotIn("keiki_driver", answer.stderr)
        self.assertEqual(self.python.run("os.sep").value, "'/'")

    def test_an_interrupt_between_cells_counts_unless_it_is_stale(self) -> None:
        for flags, code in (0, 130), (STALE_INTERRUPT, 0):
            self.python.process.send_signal(signal.SIGINT)
            self.assertEqual(self.python.run("1", flags).code, code)

    def test_input_belongs_to_one_cell(self) -> None:
        self.assertEqual(self.python.run("input()", stdin=b"one\ntwo\n").value, "'one'")
        self.assertEqual(self.python.run("input()").results[0]["name"], "EOFError")
        self.assertEqual(self.python.run("input()", stdin=b"three").value, "'three'")

    def test_the_environment_of_a_request_lasts_for_that_request(self) -> None:
        self.python.run("import os; path = os.environ['PATH']")
        check = "os.environ['PATH'] == path, os.getenv('A')"
        self.assertEqual(self.python.run(check, env=b"A=1\0PATH=/\0A=2\0").value, "(False, '2')")
        self.assertEqual(self.python.run(check).value, "(True, None)")

    def test_the_time_zone_and_the_module_path_take_effect(self) -> None:
        (self.python.directory / "src").mkdir()
        (self.python.directory / "src/mine.py").write_text("x = 7")
        check = "import mine, time; mine.x, time.strftime('%z')"
        answer = self.python.run(check, env=b"TZ=XXX-9\0PYTHONPATH=src\0")
        self.assertEqual(answer.value, "(7, '+0900')")
        check = "import sys; time.strftime('%Z') == 'XXX', any(p[-4:] == '/src' for p in sys.path)"
        self.assertEqual(self.python.run(check).value, "(False, False)")

    def test_the_directory_is_entered_and_importable(self) -> None:
        folder = self.python.directory / "sub"
        self.assertIn("No such file", self.python.run("1", directory=bytes(folder)).failure)
        folder.mkdir()
        (folder / "mine.py").write_text("x = 7")
        self.assertEqual(self.python.run("import mine; mine.x", directory=bytes(folder)).value, "7")

    def test_a_forked_child_ends_with_the_cell(self) -> None:
        fork = "import os\nif not os.fork(): raise SystemExit(9)\nos.wait()[1] >> 8"
        self.assertEqual(self.python.run(fork).value, "9")
        self.assertEqual(self.python.run("2").value, "2")

    def test_a_last_cell_leaves_its_work_on_disk(self) -> None:
        answer = self.python.run(
            "import atexit, gzip, concurrent.futures as futures\n"
            "plain, packed = open('a', 'w'), gzip.open('b', 'wt')\n"
            "pool = futures.ThreadPoolExecutor()\n"
            "pool.submit(plain.write, 'thread')\n"
            "atexit.register(packed.write, 'exit');",
            LAST,
        )
        self.assertEqual((answer.code, answer.stderr), (0, ""))
        self.assertEqual((self.python.directory / "a").read_text(), "thread")
        self.assertEqual(gzip.decompress((self.python.directory / "b").read_bytes()), b"exit")


class ScriptTest(unittest.TestCase):
    def setUp(self) -> None:
        self.python = Session(self)

    def test_a_script_knows_its_name_and_shows_no_value(self) -> None:
        code = "import sys\nprint(__file__, sys.argv, sys.path[0])\n5"
        answer = self.python.run(code, SCRIPT, name=b"/x/a.py", args=b"-v\0\0")
        self.assertEqual(
            (answer.stdout, answer.value), ("/x/a.py ['/x/a.py', '-v', ''] /x\n", None)
        )
        answer = self.python.run("sys.argv, sys.path[0], '__file__' in dir()")
        self.assertEqual(answer.value, "([''], '', False)")

    def test_encodings_and_line_ends_are_those_of_a_file(self) -> None:
        for code in b"# coding: latin-1\r\nprint('\xe9')\r\n", b"\xef\xbb\xbfprint('\xc3\xa9')":
            self.assertEqual(self.python.run(code, SCRIPT).stdout, "é\n")

    def test_threads_are_joined_and_files_flushed_but_executors_live_on(self) -> None:
        self.python.run(
            "import threading, concurrent.futures as futures\n"
            "pool, file = futures.ThreadPoolExecutor(), open('a', 'w')\n"
            "pool.submit(int)\n"
            "threading.Timer(0.05, file.write, ['late']).start()",
            SCRIPT,
        )
        self.assertEqual((self.python.directory / "a").read_text(), "late")
        self.assertEqual(self.python.run("pool.submit(int, '3').result()").value, "3")


class StartTest(unittest.TestCase):
    def test_preloaded_modules_are_bound_as_by_import(self) -> None:
        python = Session(self, "xml.dom")
        self.assertEqual((python.start.code, python.start.stdout, python.start.stderr), (0, "", ""))
        self.assertEqual(python.run("xml.dom.__name__").value, "'xml.dom'")

    def test_an_absent_module_is_named(self) -> None:
        start = Session(self, "no_such_module").start
        self.assertEqual(start.code, 1)
        self.assertIn("cannot preload the module 'no_such_module'", start.stderr)

    def test_reseeding_leaves_no_sequence_as_it_was(self) -> None:
        python = Session(self, "random", "ssl", "tempfile")
        draw = "random.random(), next(tempfile._get_candidate_names())"
        rewind = "random.seed(1); tempfile._get_candidate_names().rng.seed(1)"
        seen = []
        for flags, number in (
            (0, 0),
            (0, 0),
            (RESEED, 0),
            (0, signal.SIGPWR),
            (COPIED, 0),
            (COPIED, 0),
        ):
            python.run(rewind)
            python.process.send_signal(number)
            seen.append(eval(python.run(draw, flags).value or ""))
        self.assertEqual(seen[0], seen[1])
        self.assertEqual([len(set(draws)) for draws in zip(*seen)], [4, 4])
        # The signal had come, so the first COPIED left the user's seed alone.
        self.assertEqual(seen[0], seen[4])
