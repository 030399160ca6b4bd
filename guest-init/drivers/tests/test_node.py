"""JavaScript cells behave as in a REPL, and scripts as under `node FILE`."""

from __future__ import annotations

import json
import os
import signal
import subprocess
import unittest
from pathlib import Path

from keiki_driver.channel import COPIED, LAST, RESEED, SCRIPT, STALE_INTERRUPT

from .session import COUNT_SOCKETS, NodeSession

_TICK = "await new Promise((go) => setTimeout(go));"


class NodeTest(unittest.TestCase):
    def setUp(self) -> None:
        self.node = NodeSession(self, warmth="cold")


class CellTest(NodeTest):
    def test_declarations_last_and_can_be_made_again(self) -> None:
        (self.node.directory / "m.mjs").write_text("export default 1; export const b = 2")
        (self.node.directory / "c.js").write_text("module.exports = 3")
        for cell, value in (
            ("const a = 1; class K {}; function f() { return a }", None),
            ("let a = 2; class K { x = 3 }\n[f(), new K().x]", "[ 2, 3 ]"),
            ("let a; a", None),
            ("const {p, q: [r = 4]} = await {p: g(), q: []}\nfunction g() { return 3 }", None),
            ("for (var i = 0; i < 2; i++) { var j = i }\nfor await (var k of [5]) k", None),
            ("[p, r, i, j, k, g()].join()", "'3,4,2,1,5,3'"),
            ("(() => { let p = 1; return ++p })()", "2"),
            ("try { p = 0 } catch (error) { a = error.name }; a", "'TypeError'"),
            ("import m, {\nb as n } from './m.mjs'; m + n + require('./c.js')", "6"),
            ("(await import('./m.mjs')).b", "2"),
            ("{a: 1, b: 2}", "{ a: 1, b: 2 }"),
            ("(async () => 7)()", "7"),
            ("const process = 1, Buffer = 2; !p", "false"),
            ("!p", "false"),
        ):
            answer = self.node.run(cell)
            self.assertEqual((answer.stderr, answer.value), ("", value), cell)

    def test_results_are_rich_and_in_order(self) -> None:
        answer = self.node.run(
            "display({toHTML: () => '<b>', toPNG: () => Buffer.from([255]), toSVG() { throw 1 }})\n"
            "const key = Symbol.for('Jupyter.display')\n"
            "await display({[key]: async () => ({'text/plain': '\\ud800'})})\n"
            "const loop = []; loop.push(loop); display(loop); ({a: ['é'.repeat(200000)]})"
        )
        first, second, third = answer.data("display")
        self.assertEqual((first["text/html"], first["image/png"]), ("<b>", "/w=="))
        self.assertEqual((second, list(third)), ({"text/plain": "\\ud800"}, ["text/plain"]))
        self.assertEqual(
            json.loads(answer.data("value")[0]["application/json"]), {"a": ["é" * 200000]}
        )
        cell = "for (let i = 0; i < 50; i++) { console.log(i); console.error(i); display(i) }"
        self.assertEqual(self.node.run(cell).order, ["stdout", "stderr", "results"] * 50)
        answer = self.node.run(f"console.log('a'.repeat(300000))\n!{COUNT_SOCKETS}\n`\n!no`")
        self.assertEqual((answer.stdout.lstrip("a"), answer.value), ("\n0\n", "'\\n!no'"))

    def test_errors_name_only_cells_and_end_nothing_else(self) -> None:
        answer = self.node.run("class Mine extends Error {}\nawait 1\nthrow new Mine('why')")
        error = {"type": "error", "name": "Mine", "value": "why", "traceback": answer.stderr}
        self.assertEqual((answer.code, answer.results), (1, [error]))
        self.assertRegex(answer.stderr, r"why\n    at <cell 1>:3:7\n$")
        self.assertIn("<cell 2>:2\n1 +\n", self.node.run("await 1\n1 +").stderr)
        answer = self.node.run(f"Promise.reject(Error('a')); setTimeout(() => b); {_TICK} 5")
        self.assertEqual((answer.code, answer.value), (0, "5"))
        self.assertRegex(answer.stderr, "(?s)Error: a.*b is not defined")
        for start in "", _TICK:
            answer = self.node.run(start + "try { process.exit(9) } finally { console.log(1) }")
            self.assertEqual((answer.code, answer.stdout), (9, ""))

    def test_an_interrupt_ends_only_the_cell(self) -> None:
        self.node.run("let n = 0")
        for cell in (
            "console.log(); for (;;);",
            "for (;;) console.log()",
            "console.log(); for (;;) console.error()",
            f"{_TICK} console.log(); for (;;);",
            "await new Promise(() => setTimeout(() => { console.log(); for (;;); }))",
            "console.log(); await new Promise(() => {})",
            "!echo; exec sleep 1000",
            f"console.log(); for (;;) {{ {_TICK} n++ }}",
        ):
            self.assertEqual(self.node.interrupt(cell).code, 130, cell)
            answer = self.node.run(f"const m = n; {_TICK} {_TICK} console.log(n - m)")
            self.assertEqual((answer.code, answer.stdout), (0, "0\n"), cell)
        self.assertEqual(self.node.run("setTimeout(() => {})", SCRIPT).code, 0)
        for flags, code in (0, 130), (STALE_INTERRUPT, 0):
            self.node.process.send_signal(signal.SIGINT)
            self.assertEqual(self.node.run(_TICK, flags).code, code)

    def test_input_environment_and_directory_belong_to_a_request(self) -> None:
        read = "let s = ''; for await (const it of process.stdin) s += it; s"
        self.node.run("require('fs').closeSync(0)")
        for data in b"one", None, b"two":
            for cell in read, "require('fs').readFileSync(0, 'utf8')":
                self.assertEqual(
                    self.node.run(cell, stdin=data).value, repr((data or b"").decode())
                )
        self.assertEqual(self.node.run("process.env.A", env=b"A=1\0A=2=\0").value, "'2='")
        self.assertEqual(self.node.run("'A' in process.env").value, "false")
        folder = self.node.directory / "sub"
        self.assertIn("no such file", self.node.run("1", directory=bytes(folder)).failure)
        folder.mkdir()
        (folder / "mine.json").write_text("7")
        self.assertEqual(self.node.run("require('./mine')", directory=bytes(folder)).value, "7")

    def test_a_last_cell_runs_exit_handlers(self) -> None:
        self.assertEqual(self.node.run("process.on('exit', console.log); 1").stdout, "")
        self.assertEqual(self.node.run("process.exit(3)", LAST).stdout, "3\n")


class ScriptTest(NodeTest):
    def test_scripts_do_what_node_does(self) -> None:
        (self.node.directory / "lib.mjs").write_text("export const x = 5")
        for name, code in (
            ("a.js", "#!/bin/node\nconsole.log(require.main === module, process.argv.slice(1))"),
            ("b.js", "setTimeout(() => { process.exitCode = 4 }); process.on('exit', console.log)"),
            ("c.js", "process.once('beforeExit', () => setTimeout(console.log, 1, 'more'))"),
            ("d.js", "setTimeout(() => { throw Error() })"),
            ("e.js", "process.on('uncaughtException', () => console.log('mine')); throw 1"),
            ("f.js", "import('./lib.mjs').then(({x}) => process.exit(x))"),
            ("g.js", "process.on('exit', () => process.exit(6))"),
            (
                "h.mjs",
                "console.log(x, import.meta.url, typeof require)\nimport {x} from './lib.mjs'",
            ),
            ("i.mjs", "export default class {}\nexport const a = await new Promise(() => {})"),
            ("j.mjs", "await Promise.reject(Error())"),
        ):
            (self.node.directory / name).write_text(code)
            command = [self.node.command[0], name, "-v"]
            real = subprocess.run(command, cwd=self.node.directory, capture_output=True, text=True)
            answer = self.node.run(code, SCRIPT, name=name.encode(), args=b"-v\0")
            self.assertEqual((answer.code, answer.stdout), (real.returncode, real.stdout), name)

    def test_older_timers_and_servers_live_on_but_hold_no_script_open(self) -> None:
        self.node.run(
            "let ticks = 0; setInterval(() => {}, 1e6);\n"
            "(function tick() { ticks++; setTimeout(tick) })()\n"
            "const server = require('net').createServer((it) => it.end('hello'));\n"
            "await new Promise((go) => server.listen(0, '127.0.0.1', go))"
        )
        script = "require('net').connect(server.address().port, '127.0.0.1').pipe(process.stdout)"
        self.assertEqual(self.node.run(script, SCRIPT).stdout, "hello")
        self.assertEqual(self.node.run(f"const t = ticks; {_TICK} {_TICK} ticks > t").value, "true")


class StartTest(unittest.TestCase):
    def test_preloads_are_bound_and_rehearsals_leave_nothing(self) -> None:
        node = NodeSession(self, "node:path", rehearsal="const path = 1, mine = 2")
        self.assertEqual((node.start.code, node.start.stdout, node.start.stderr), (0, "", ""))
        self.assertEqual(
            node.run("path.sep + typeof mine + typeof x").value, "'/undefinedundefined'"
        )

    def test_an_absent_module_is_named(self) -> None:
        start = NodeSession(self, "no-such-module").start
        self.assertEqual(start.code, 1)
        self.assertIn("cannot preload the module 'no-such-module'", start.stderr)


class _LoneSession(NodeSession):
    # V8 is to start no compiler and no collection, and so keep its mappings as they are.
    options = "--single-threaded", "--jitless", "--min-semi-space-size=32"
    command = (NodeSession.command[0], *options, *NodeSession.command[1:])


class CopyTest(unittest.TestCase):
    def test_the_same_memory_draws_other_numbers(self) -> None:
        node = _LoneSession(self, "crypto", warmth="cold")
        node.run(
            "let count = 0; const draw = () => [++count, Math.random(), crypto.randomUUID(),"
            "crypto.webcrypto.randomUUID(), crypto.randomInt(2 ** 47), crypto.randomBytes(16),"
            "crypto.getRandomValues(new Uint32Array(4)),"
            "crypto.generateKeyPairSync('ed25519').publicKey.export({type: 'spki', format: 'der'})"
            "].map((it) => it.toString(it.copy && 'hex')); draw()"
        )
        memory = _save(node.process.pid)
        draws = []
        for flags, number in (0, 0), (0, 0), (RESEED, 0), (COPIED, 0), (0, signal.SIGPWR):
            _restore(node.process.pid, memory)
            node.process.send_signal(number)
            draws.append(json.loads(node.run("draw()", flags).data("value")[0]["application/json"]))
        # The count shows that memory went back, as does Math.random when it is not told of a copy.
        self.assertEqual([len(set(it)) for it in zip(*draws)], [1, 4, 5, 5, 5, 5, 5, 5])


def _await_idle(pid: int) -> None:
    threads = list(Path(f"/proc/{pid}/task").iterdir())
    while (states := {(it / "stat").read_text().rpartition(") ")[2][0] for it in threads}) != {"S"}:
        assert "Z" not in states, "the driver has died"
        os.sched_yield()


def _save(pid: int) -> dict[int, bytes]:
    """All private, writable memory but the threads' stacks, which belong with their registers."""
    _await_idle(pid)
    calls = (it.read_text().split() for it in Path(f"/proc/{pid}/task").glob("*/syscall"))
    stacks = [int(call[-2], 16) for call in calls]
    saved = {}
    with open(f"/proc/{pid}/mem", "rb", buffering=0) as memory:
        for line in Path(f"/proc/{pid}/maps").read_text().splitlines():
            addresses, access, *_ = line.split()
            start, end = (int(it, 16) for it in addresses.split("-"))
            is_stack = any(start <= it < end for it in stacks)
            if access == "rw-p" and not is_stack:
                saved[start] = os.pread(memory.fileno(), end - start, start)
    return saved


def _restore(pid: int, saved: dict[int, bytes]) -> None:
    _await_idle(pid)
    with open(f"/proc/{pid}/mem", "wb", buffering=0) as memory:
        for start, data in saved.items():
            os.pwrite(memory.fileno(), data, start)
