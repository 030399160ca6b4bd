"""The service through E2B's Python SDKs."""

import asyncio
import base64
import http.server
import io
import json
import os
import subprocess
import sys
import threading
import time
import unittest

import httpx
import pages
from e2b import (
    AsyncSandbox,
    AuthenticationException,
    CommandExitException,
    FileNotFoundException,
    PtySize,
    RateLimitException,
    SandboxException,
    SandboxNotFoundException,
    SandboxQuery,
    SandboxState,
    TimeoutException,
)
from e2b_code_interpreter import Sandbox

URL = os.environ["E2B_API_URL"]
KEY = {"X-API-Key": os.environ["E2B_API_KEY"]}
# An emulated host on a busy machine.
PATIENT = {"timeout": 3600, "request_timeout": 600}


def keiki(*args):
    return subprocess.check_output([os.environ["KEIKI"], *args], text=True)


class Case(unittest.TestCase):
    def sandbox(self, *args, **options):
        sandbox = Sandbox.create(*args, **(PATIENT | options))
        self.addCleanup(sandbox.kill)
        return sandbox


class Work(Case):
    def test_the_manuals_example_prints_its_answer(self):
        # An emulated host takes longer to warm the template than the example would wait.
        self.sandbox()
        example = pages.block("e2b.md", "run_code")
        self.assertEqual(subprocess.check_output([sys.executable, "-c", example]), b"42\n")

    def test_commands_stream_take_input_and_can_be_found_again(self):
        box = self.sandbox(envs={"A": "sandbox"})
        result = box.commands.run("echo $A $B $PWD; id -un >&2", envs={"B": "own"}, user="root")
        self.assertEqual((result.stdout, result.stderr), ("sandbox own /root\n", "root\n"))
        with self.assertRaises(CommandExitException) as failure:
            box.commands.run("exit 3")
        self.assertEqual(failure.exception.exit_code, 3)

        cat = box.commands.run("cat", background=True, stdin=True, timeout=0)
        cat.disconnect()
        self.assertEqual([it.pid for it in box.commands.list()], [cat.pid])
        again = box.commands.connect(cat.pid, timeout=0)
        again.send_stdin("é" * 100_000)
        again.close_stdin()
        self.assertEqual(again.wait().stdout, "é" * 100_000)
        with self.assertRaises(TimeoutException):
            box.commands.run("sleep 1000", timeout=1)

        shell, seen = box.pty.create(PtySize(rows=24, cols=80), timeout=0), []
        box.pty.resize(shell.pid, PtySize(rows=30, cols=99))
        box.pty.send_stdin(shell.pid, b"stty size; exit\n")
        shell.wait(on_pty=seen.append)
        self.assertIn(b"30 99", b"".join(seen))

    def test_a_client_that_does_not_read_holds_up_only_its_own_job(self):
        box = self.sandbox()
        with box.files.read("/dev/zero", format="stream") as endless:
            next(endless)
            self.assertEqual(box.commands.run("echo still").stdout, "still\n")
        box.commands.run("while pgrep -x exe >/dev/null; do sleep 0.1; done", timeout=600)

    def test_files_go_in_and_out_in_every_form(self):
        box, data = self.sandbox(), os.urandom(1_500_000)
        watch = box.files.watch_dir("~", recursive=True)
        box.files.write("a/plain", data, metadata={"by": "me"})
        box.files.write("a/stream", io.BytesIO(data), gzip=True)
        moved = box.files.rename("a/plain", "b")
        self.assertEqual((moved.path, moved.owner), ("/home/user/b", "user"))
        self.assertEqual(moved.metadata, {"by": "me"})
        self.assertTrue(box.files.read("b", "bytes") == box.files.read("a/stream", "bytes") == data)
        self.assertEqual([it.name for it in box.files.list("a")], ["stream"])
        self.assertIn("a/stream", {it.name for it in watch.get_new_events()})
        self.assertEqual([box.files.make_dir("c"), box.files.make_dir("c")], [True, False])
        box.files.remove("a")
        self.assertRaises(FileNotFoundException, box.files.read, "a/stream")
        self.assertRaises(SandboxException, box.files.write, "/etc/passwd", "no")

        signed = box.download_url("b")
        self.assertEqual(httpx.get(signed, timeout=None).content, data)
        for wrong in signed.replace("path=b", "path=c"), box.download_url("b", None, -9):
            self.assertEqual(httpx.get(wrong).status_code, 401)
        self.assertEqual(httpx.post(signed, content=b"no").status_code, 401)

    def test_code_keeps_its_state_in_contexts_and_has_rich_results(self):
        box = self.sandbox()
        box.run_code("x = 6")
        done = box.run_code("import pandas; print('é'); pandas.DataFrame({'x': [x * 7]})")
        self.assertEqual(("".join(done.logs.stdout), done.execution_count), ("é\n", 2))
        self.assertIn("<td>42</td>", done.results[0].html)
        image = "class Image:\n  def _repr_png_(self): return b'PNG'\ndisplay(Image())"
        self.assertEqual(base64.b64decode(box.run_code(image).results[0].png), b"PNG")

        other = box.create_code_context(cwd="/tmp")
        self.assertEqual(box.run_code("x", context=other).error.name, "NameError")
        self.assertEqual(box.run_code("import os; os.getcwd()", context=other).text, "'/tmp'")
        box.remove_code_context(other)
        self.assertEqual([it.id for it in box.list_code_contexts()], ["python"])
        self.assertRaises(TimeoutException, box.run_code, "while True: pass", timeout=2)
        self.assertEqual(box.run_code("x").text, "6")

    def test_a_port_is_reached_by_its_name_and_wakes_its_sandbox(self):
        waking = {"on_timeout": "pause", "auto_resume": True}
        box = self.sandbox(network={"allow_public_traffic": False}, lifecycle=waking)
        box.files.write("page", "hello")
        server = "import http.server as it, threading\n"
        server += "server = it.HTTPServer(('', 8000), it.SimpleHTTPRequestHandler)\n"
        box.run_code(server + "threading.Thread(target=server.serve_forever).start()")
        headers = {"Host": box.get_host(8000)}
        self.assertEqual(httpx.get(f"{URL}/page", headers=headers).status_code, 403)
        headers["E2B-Traffic-Access-Token"] = box.traffic_access_token
        box.pause()
        self.assertEqual(httpx.get(f"{URL}/page", headers=headers, timeout=None).text, "hello")
        headers["Host"] = box.get_host(49983)
        self.assertEqual(httpx.get(f"{URL}/files?path=page", headers=headers).status_code, 401)

    def test_the_operators_policy_is_the_ceiling_and_all_is_on_record(self):
        server = http.server.HTTPServer(("127.0.0.1", 0), http.server.BaseHTTPRequestHandler)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        box = self.sandbox(network={"allow_out": ["a.test", "b.test"], "deny_out": ["0.0.0.0/0"]})
        probe = f"for it in a b; do : </dev/tcp/$it.test/{server.server_port} && echo $it; done; :"
        result = box.commands.run(probe)
        self.assertEqual(result.stdout, "a\n")
        self.assertIn("the operator's --allow b.test would admit it", result.stderr)
        box.update_network({"deny_out": ["0.0.0.0/0"]})
        self.assertEqual(box.commands.run(probe).stdout, "")
        self.assertGreater(box.get_metrics()[0].mem_used, 0)
        box.pause()

        lines = keiki("audit", "export", "--sandbox", box.sandbox_id).splitlines()
        records = [json.loads(it) for it in lines]
        command, end = [it for it in records if it["kind"] in ("command", "exit")][:2]
        self.assertEqual((command["tenant"], command["run"]), ("ours", end["run"]))
        self.assertIn(probe, command["details"]["argv"]["text"])
        self.assertEqual(end["details"]["stdout"]["bytes"], 2)
        self.assertIn("b.test", [it["details"].get("rule") for it in records])

    def test_the_asynchronous_sdk_streams_a_watch(self):
        async def watch():
            box, events = await AsyncSandbox.create(**PATIENT), asyncio.Queue()
            await box.files.watch_dir("/tmp", events.put_nowait, timeout=0)
            await box.files.write("/tmp/new", "")
            name = (await events.get()).name
            await box.kill()
            return name

        self.assertEqual(asyncio.run(watch()), "new")


class Life(Case):
    def test_pauses_forks_and_snapshots_keep_variables_and_processes(self):
        box = self.sandbox()
        box.run_code("x = 1")
        cat = box.commands.run("cat", background=True, stdin=True, timeout=0)
        watch = box.files.watch_dir("/tmp")
        self.assertEqual([box.pause(), box.pause(), box.is_running()], [True, False, False])
        box.connect(timeout=3600)
        self.assertRaisesRegex(SandboxException, "has ended", watch.get_new_events)
        snapshot, (fork,) = box.create_snapshot(name="mine"), box.fork(timeout=3600)
        self.addCleanup(fork.kill)
        for copy in fork, self.sandbox("mine"), box:
            self.assertEqual(copy.run_code("x += 1; x").text, "2")
            again = copy.commands.connect(cat.pid, timeout=0)
            again.send_stdin(copy.sandbox_id)
            again.close_stdin()
            self.assertEqual(again.wait().stdout, copy.sandbox_id)
        self.assertTrue(Sandbox.delete_snapshot(snapshot.snapshot_id))

    def test_lists_are_filtered_and_paged_and_timeouts_end_or_pause(self):
        mark = {"a b": "c&d=%"}
        first = self.sandbox(metadata=mark, lifecycle={"on_timeout": "pause"})
        second, _ = self.sandbox(metadata=mark), self.sandbox()
        pages = Sandbox.list(SandboxQuery(metadata=mark), limit=1)
        listed = [pages.next_items()[0].sandbox_id for _ in range(2)]
        self.assertEqual((listed, pages.has_next), ([second.sandbox_id, first.sandbox_id], False))
        for box in first, second:
            box.set_timeout(1)
            while box.is_running():
                time.sleep(0.1)
        self.assertEqual(first.get_info().state, SandboxState.PAUSED)
        self.assertRaises(SandboxNotFoundException, second.get_info)

    def test_a_tenant_sees_nothing_of_anothers_and_has_its_own_quota(self):
        theirs = {"api_key": os.environ["OTHER_KEY"]}
        box, *_ = [self.sandbox() for _ in range(6)]
        self.assertRaises(RateLimitException, self.sandbox)
        self.assertEqual(Sandbox.list(**theirs).next_items(), [])
        self.assertFalse(Sandbox.kill(box.sandbox_id, **theirs))
        self.assertRaises(SandboxNotFoundException, Sandbox.connect, box.sandbox_id, **theirs)
        Sandbox.create(**theirs, **PATIENT).kill()

        metrics = httpx.get(f"{URL}/metrics", headers={"X-API-Key": theirs["api_key"]})
        self.assertEqual(metrics.status_code, 403)

        keiki("key", "revoke", keiki("key", "list").splitlines()[-1].split()[0])
        with self.assertRaises(AuthenticationException):
            while True:
                Sandbox.list(**theirs).next_items()

    def test_a_bad_request_names_its_field(self):
        for path, body, status, words in [
            ("/sandboxes", {}, 400, "templateID"),
            ("/sandboxes", {"templateID": "base", "timeout": "soon"}, 400, "timeout"),
            ("/v2/sandboxes", {"templateID": "base", "timeout": 10**9}, 400, "timeout"),
            ("/v2/sandboxes", {"templateID": "nothing"}, 404, "nothing"),
            ("/v2/sandboxes", {"templateID": "base", "volumeMounts": [{}]}, 501, "volumeMounts"),
            ("/volumes", {}, 501, "POST /volumes"),
        ]:
            answer = httpx.post(URL + path, json=body, headers=KEY, timeout=None)
            self.assertEqual(answer.status_code, status, answer.text)
            self.assertIn(words, answer.json()["message"])
        statuses = [httpx.get(URL + it).status_code for it in ("/sandboxes", "/metrics", "/ready")]
        self.assertEqual(statuses, [401, 401, 204])
        self.assertIn("keiki_sandboxes{", httpx.get(f"{URL}/metrics", headers=KEY).text)
