"""Two nodes behind a gateway, with a quota of 8 sandboxes and the template `base`."""

import contextlib
import os
import pathlib
import tempfile
import time

import httpx
from e2b import (
    NotFoundException,
    PtySize,
    RateLimitException,
    SandboxException,
    SandboxQuery,
    Template,
)
from keiki import Client, KeikiError, Sandbox, Upload
from sdk import KEY, PATIENT, URL, Case

ours = Client()


def node_of(box):
    return box.sandbox_id[20:]


class Fleet(Case):
    def sandbox(self, *args, **options):
        """A place that is freed on one node takes a moment to show on the other."""
        for _ in range(600):
            with contextlib.suppress(RateLimitException):
                return super().sandbox(*args, **options)
            time.sleep(0.1)
        return super().sandbox(*args, **options)

    def pair(self, **options):
        """A sandbox on each node."""
        found = {}
        while len(found) < 2:
            box = self.sandbox("base", **options)
            if found.setdefault(node_of(box), box) is not box:
                box.kill()
        return list(found.values())

    def test_calls_and_streams_reach_their_sandbox(self):
        data = os.urandom(1_500_000)
        for box in self.pair():
            box.files.write("page", data)
            self.assertEqual(httpx.get(box.download_url("page"), timeout=None).content, data)
            form = {"file": box.sandbox_id.encode()}
            httpx.post(box.upload_url("id"), files=form, timeout=None).raise_for_status()
            self.assertEqual(box.commands.run("cat id").stdout, box.sandbox_id)
            self.assertIn("expired", httpx.get(box.download_url("page", None, -9)).text)
            shell, seen = box.pty.create(PtySize(rows=24, cols=80), timeout=0), []
            box.pty.send_stdin(shell.pid, b"stty size; exit\n")
            shell.wait(on_pty=seen.append)
            self.assertIn(b"24 80", b"".join(seen))
        wrong = box.download_url("page").replace("path=page", "path=id")
        self.assertEqual(httpx.get(wrong).status_code, 401)
        theirs = {"api_key": os.environ["OTHER_KEY"]}
        self.assertRaises(NotFoundException, Sandbox.connect, box.sandbox_id, **theirs)

    def test_a_guests_port_takes_an_upgrade(self):
        box = self.sandbox("base")
        box.run_code(
            "import socket, threading\n"
            "def echo(listener):\n"
            "  it = listener.accept()[0]; it.recv(9999)\n"
            "  it.send(b'HTTP/1.1 101 \\r\\nConnection: upgrade\\r\\nUpgrade: echo\\r\\n\\r\\n')\n"
            "  it.send(it.recv(99).upper())\n"
            "threading.Thread(target=echo, args=[socket.create_server(('', 8000))]).start()"
        )
        headers = {"Host": box.get_host(8000), "Connection": "upgrade", "Upgrade": "echo"}
        with httpx.stream("GET", URL, headers=headers, timeout=None) as answer:
            stream = answer.extensions["network_stream"]
            stream.write(b"hello")
            self.assertEqual(stream.read(99), b"HELLO")

    def test_lists_and_records_are_of_both_nodes(self):
        boxes = self.pair(metadata={"in": "list"})
        pages, listed = Sandbox.list(SandboxQuery(metadata={"in": "list"}), limit=1), []
        while pages.has_next:
            listed += pages.next_items()
        times = [it.started_at for it in listed]
        self.assertEqual(times, sorted(times, reverse=True))
        self.assertLessEqual({it.sandbox_id for it in boxes}, {it.sandbox_id for it in listed})
        whole = list(ours.audit(kind="sandbox"))
        self.assertLessEqual({it.sandbox_id for it in boxes}, {it["sandbox"] for it in whole})
        first = ours.call("GET", "/audit", params={"kind": "sandbox", "limit": 1})
        rest = ours.call("GET", "/audit", params={"kind": "sandbox", "after": first["next"]})
        self.assertEqual(first["records"] + rest["records"], whole)

    def test_what_one_node_stores_is_found_there(self):
        for box in self.pair():
            box.run_code(f"mine = {node_of(box)!r}")
            box.create_snapshot(name="mine")
            copy = self.sandbox("mine")
            self.assertEqual(copy.run_code("mine").text, repr(node_of(box)))
            copy.kill()
        self.assertEqual([Sandbox.delete_snapshot("mine") for _ in "123"], [True, True, False])
        self.assertRaisesRegex(SandboxException, "operator's", box.create_snapshot, name="base")

        files = self.enterContext(tempfile.TemporaryDirectory())
        pathlib.Path(files, "a").write_text("uploaded")
        for _ in range(2):
            ran = ours.run(command=["cat", "a"], workspace=Upload(files), files=["a"])
            self.assertEqual(ran["stdout"], "uploaded")
        (kept,) = ours.artifacts()
        self.assertEqual(b"".join(ours.download(kept["sha256"])), b"uploaded")
        ours.remove_artifact(kept["sha256"])
        self.assertEqual(list(ours.artifacts()), [])

        template = Template(file_context_path=files).from_template("base").copy("a", "/opt/a")
        Template.build(template, "built", cpu_count=1, memory_mb=512)
        self.assertEqual(self.sandbox("built").files.read("/opt/a"), "uploaded")
        # Only one node has the template. An upload goes to the other, which has fewer sandboxes.
        for _ in range(2):
            self.sandbox("built")
        ran = ours.run(command=["cat", "a", "/opt/a"], template="built", workspace=Upload(files))
        self.assertEqual((ran["stdout"], list(ours.artifacts())), ("uploaded" * 2, []))
        self.assertTrue(Template.exists("built") and Sandbox.delete_snapshot("built"))
        self.assertFalse(Template.exists("built"))

    def test_a_secret_is_on_every_node(self):
        ours.set_secret("TOKEN", "a-long-enough-value", ["a.test"])
        self.assertEqual(ours.secrets(), {"TOKEN": ["a.test"]})
        nodes = set()
        while len(nodes) < 2:
            box = Sandbox.open(secrets=["TOKEN"], timeout=3600)
            self.addCleanup(box.kill)
            nodes.add(node_of(box))
        ours.remove_secret("TOKEN")
        self.assertRaisesRegex(KeikiError, "404", ours.run, "1", secrets=["TOKEN"])

    def test_the_quota_on_sandboxes_is_the_whole_fleets(self):
        own = {"api_key": os.environ["OTHER_KEY"]}
        for _ in range(8):
            self.sandbox("base", **own)
        # One may slip through until each node has heard of the other's.
        with self.assertRaisesRegex(RateLimitException, "the quota is 8"):
            for _ in range(600):
                Sandbox.create("base", **PATIENT, **own).kill()
                time.sleep(0.1)

    def test_a_bad_request_gets_the_nodes_own_answer(self):
        for path, body, status, words in [
            ("/sandboxes", {}, 400, "templateID"),
            ("/v2/sandboxes", {"templateID": "nothing"}, 404, "nothing"),
            ("/volumes", {}, 501, "POST /volumes"),
        ]:
            answer = httpx.post(URL + path, json=body, headers=KEY, timeout=None)
            self.assertEqual(answer.status_code, status, answer.text)
            self.assertIn(words, answer.json()["message"])
        self.assertIn("paths", httpx.get(f"{URL}/keiki/v1/openapi.json").json())
