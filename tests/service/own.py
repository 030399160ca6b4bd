"""What is under /keiki/v1, through keiki's Python package and its command line."""

import base64
import hashlib
import http.client
import io
import json
import os
import pathlib
import pty
import subprocess
import sys
import tarfile
import tempfile
import time
import unittest

import httpx
import mocks
import pages
from e2b import SandboxException
from keiki import Archive, Client, Git, HostDirectory, KeikiError, Sandbox, Upload
from openapi_spec_validator import validate
from sdk import KEY, URL

ROOT = pathlib.Path(os.environ["WORKSPACE_ROOT"])
TOKEN = "a-token-that-no-guest-sees"
spans = mocks.collector()
ours, theirs = Client(), Client(api_key=os.environ["OTHER_KEY"])


def git(directory, *args, **options):
    who = ["-c", "user.name=test", "-c", "user.email=test@example.test"]
    return subprocess.check_output(["git", "-C", directory, *who, *args], text=True, **options)


def setUpModule():
    global FIRST
    project = ROOT / "project"
    project.mkdir()
    git(project, "init", "-q")
    for text in "first\n", "second\n":
        (project / "a.txt").write_text(text)
        git(project, "add", ".")
        git(project, "commit", "-qm", text)
    git(project, "config", "uploadpack.allowAnySHA1InWant", "true")
    FIRST = git(project, "rev-parse", "HEAD~").strip()
    (project / ".env").write_text("KEY=hidden-value\n")
    (ROOT / "out").symlink_to("/etc")


def fetch(artifact):
    return b"".join(ours.download(artifact["sha256"]))


class Case(unittest.TestCase):
    def sandbox(self, *args, **options):
        sandbox = Sandbox.open(*args, timeout=3600, **options)
        self.addCleanup(sandbox.kill)
        return sandbox

    def refused(self, status, words, call, *args, **options):
        with self.assertRaisesRegex(KeikiError, words) as failure:
            call(*args, **options)
        self.assertEqual(failure.exception.status, status)


class Runs(Case):
    def test_one_call_gives_output_a_patch_and_artifacts_and_leaves_no_sandbox(self):
        code = "open('a.txt', 'a').write(input()); print(open('.env').read())\n"
        code += "class Image:\n  def _repr_png_(self): return b'PNG'\ndisplay(Image()); 1 / 0"
        keep = {"patch": True, "artifacts": True, "files": ["a.txt", "missing"]}
        ran = ours.run(code, stdin="more\n", workspace=Upload(ROOT / "project"), **keep)
        self.assertEqual((ran["exit_code"], ran["error"]["name"]), (1, "ZeroDivisionError"))
        self.assertRegex(ran["stdout"], "^KEY=(?!hidden)")
        git(ROOT / "project", "apply", "--check", input=ran["patch"]["text"])
        self.assertEqual([fetch(it) for it in ran["artifacts"]], [b"second\nmore", b"PNG"])
        self.assertRegex(ran["problems"][0], "^files: .*missing")
        self.assertEqual(httpx.get(f"{URL}/sandboxes", headers=KEY).json(), [])

        records = list(ours.audit(run=ran["run_id"]))
        self.assertEqual(
            [it["kind"] for it in records], ["cell", "exit", "patch", "artifact", "artifact"]
        )
        self.assertEqual(records[2]["details"]["digest"], ran["patch"]["artifact"])
        self.assertEqual(list(theirs.audit(run=ran["run_id"])), [])
        query = {"run": ran["run_id"], "limit": 2}
        query["after"] = ours.call("GET", "/audit", params=query)["next"]
        self.assertEqual(ours.call("GET", "/audit", params=query)["records"], records[2:4])

    def test_a_run_is_a_span_of_its_callers_trace(self):
        trace, parent = os.urandom(16), os.urandom(8)
        header = f"00-{trace.hex()}-{parent.hex()}-01"
        ran = ours.run(command=["sleep", "1000"], timeout=1, traceparent=header)
        self.assertEqual((ran["exit_code"], ran["reason"]), (124, "timeout"))
        span = next(it for it in iter(lambda: spans.get(timeout=600), 0) if it.trace_id == trace)
        fields = {it.key: it.value.string_value for it in span.attributes}
        self.assertEqual((span.parent_span_id, fields["keiki.run.id"]), (parent, ran["run_id"]))

    def test_a_client_that_hangs_up_ends_its_run(self):
        def count():
            return len(httpx.get(f"{URL}/sandboxes", headers=KEY).json())

        body = json.dumps({"command": ["sleep", "3000"], "timeout": 3000})
        client = http.client.HTTPConnection(URL.removeprefix("http://"))
        client.request("POST", "/keiki/v1/run", body, KEY)
        for wanted in 1, 0:
            deadline = time.monotonic() + 600
            while count() != wanted:
                self.assertLess(time.monotonic(), deadline)
                time.sleep(0.1)
            client.close()

    def test_the_routes_are_described_and_a_bad_request_names_its_field(self):
        text = httpx.get(f"{URL}/keiki/v1/openapi.json").json()
        validate(text)
        described = text["components"]["schemas"]["Ran"]["properties"]
        self.assertEqual(set(ours.run("1")), set(described))
        for body, words in [
            ({}, "either `code`"),
            ({"code": "1", "timeuot": 1}, "timeuot"),
            ({"code": "1", "timeout": 10**9}, "timeout"),
            ({"code": "1", "language": "cobol"}, "language"),
            ({"code": "1", "env": {"A=": ""}}, "env"),
            ({"code": "1", "workspace": {"git": {}}}, "workspace.git"),
        ]:
            self.refused(400, words, ours.call, "POST", "/run", json=body)


class Workspaces(Case):
    def test_a_sandbox_is_rolled_back_and_keeps_its_workspace_through_a_pause(self):
        box = self.sandbox(Upload(ROOT / "project"))
        box.run_code("x = 1")
        box.files.write("kept", "1\n")
        snapshot = box.create_snapshot().snapshot_id
        self.addCleanup(Sandbox.delete_snapshot, snapshot)
        box.run_code("x = 2; open('undone', 'w').close()")
        box.pause()
        box.connect()
        self.assertEqual(box.patch()["written"], ["kept", "undone"])
        box.rollback(snapshot)
        self.assertEqual((box.run_code("x").text, box.patch()["written"]), ("1", ["kept"]))
        self.assertEqual(box.files.read("a.txt"), "second\n")
        self.refused(404, "snapshot", self.sandbox().rollback, snapshot)
        self.refused(404, "not found", theirs.call, "POST", f"/sandboxes/{box.sandbox_id}/patch")

    def test_a_directory_of_the_host_must_be_beneath_the_tenants_roots(self):
        project = HostDirectory(f"{ROOT}/project")
        script = ["sh", "-c", "cat a.txt; : >a.txt"]
        ran = ours.run(command=script, workspace=project, workspace_mode="read-only")
        self.assertEqual((ran["stdout"], "Read-only" in ran["stderr"]), ("second\n", True))
        self.refused(403, "--workspace-root", theirs.run, "1", workspace=project)
        for path in "/etc", f"{ROOT}/out", f"{ROOT}/..", f"{ROOT}/nothing":
            self.refused(403, "--workspace-root", ours.run, "1", workspace=HostDirectory(path))

    def test_a_directory_that_has_become_a_link_is_not_followed_on_resuming(self):
        (directory := ROOT / "swapped").mkdir()
        box = self.sandbox(HostDirectory(str(directory)))
        box.pause()
        directory.rmdir()
        directory.symlink_to("/etc")
        # An emulated host may have the directory cached, and find the link only on opening it.
        self.assertRaisesRegex(SandboxException, "--workspace-root|symbolic links", box.connect)

    def test_an_archive_cannot_write_beyond_its_workspace(self):
        with tarfile.open(None, "w", file := io.BytesIO()) as archive:
            link = tarfile.TarInfo("link")
            link.type, link.linkname = tarfile.SYMTYPE, str(ROOT)
            archive.addfile(link)
            archive.addfile(tarfile.TarInfo("link/planted"))
        ours.run("1", workspace=Archive(ours.upload(file.getvalue())["sha256"]))
        self.assertFalse((ROOT / "planted").exists())
        self.refused(400, "archive", ours.run, "1", workspace=Archive(ours.upload(b"no")["sha256"]))

    def test_a_commit_comes_from_the_host_or_from_a_server_with_a_brokered_token(self):
        seen, show = [], ["sh", "-c", "cat a.txt; git status --short; git rev-parse HEAD"]
        site = f"a.test:{mocks.git_server(ROOT, seen)}"
        ours.set_secret("TOKEN", TOKEN, [site])
        self.addCleanup(ours.remove_secret, "TOKEN")
        remote = Git(f"https://{site}/project", FIRST, "TOKEN")
        for source in Git(f"{ROOT}/project", FIRST), remote:
            ran = ours.run(command=show, workspace=source)
            self.assertEqual(ran["stdout"], f"first\n{FIRST}\n", ran["stderr"])
        login = base64.b64encode(f"x-access-token:{TOKEN}".encode()).decode()
        self.assertEqual(set(seen), {f"Basic {login}"})
        unlisted = Git("https://b.test/project")
        self.refused(400, "operator's --allow b.test", ours.run, "1", workspace=unlisted)

    def test_the_manuals_example_prints_a_patch(self):
        git(ROOT, "init", "-qb", "main", "app")
        (ROOT / "app/fix.py").write_text("open('note', 'w').write('mended')")
        git(ROOT / "app", "add", ".")
        git(ROOT / "app", "commit", "-qm", "first")
        site = f"a.test:{mocks.git_server(ROOT, [])}"
        example = pages.block("api.md", "Git(").replace("github.com/team", site)
        self.assertIn(b"+mended", subprocess.check_output([sys.executable, "-c", example]))


class Stores(Case):
    def test_a_secret_is_its_tenants_and_its_use_is_on_record(self):
        seen = []
        site = f"a.test:{mocks.git_server(ROOT, seen)}"
        self.refused(400, "--allow b.test", ours.set_secret, "KEY", TOKEN, ["b.test"])
        ours.set_secret("KEY", TOKEN, [site])
        self.assertEqual((ours.secrets(), theirs.secrets()), ({"KEY": [site]}, {}))
        self.refused(404, "KEY", theirs.run, "1", secrets=["KEY"])
        box = self.sandbox(secrets=["KEY"])
        stand_in = box.commands.run("printf $KEY").stdout
        send = f"curl -s -H 'Authorization: {stand_in}' https://{site}/project/HEAD"
        box.commands.run(send, timeout=0)
        ours.remove_secret("KEY")
        box.commands.run(send + " -k", timeout=0)
        self.assertEqual(seen, [TOKEN, "keiki-KEY-stand-in"])
        self.assertIn(["KEY"], [it["details"]["secrets"] for it in box.audit("network")])
        self.assertNotIn(TOKEN, json.dumps(list(ours.audit())))

    def test_an_archive_that_would_pass_the_quota_is_refused(self):
        with tarfile.open(None, "w:gz", file := io.BytesIO(), compresslevel=1) as archive:
            large = tarfile.TarInfo("large")
            large.size = 301 << 20
            with open("/dev/zero", "rb") as zeros:
                archive.addfile(large, zeros)
        sha256 = ours.upload(file.getvalue())["sha256"]
        self.refused(400, "limit", ours.run, "1", workspace=Archive(sha256))

    def test_an_artifact_outlives_its_sandbox_and_no_browser_runs_it(self):
        box, page = self.sandbox(), b"<script>alert(1)</script>"
        box.files.write("page.html", page)
        sha256 = box.keep("page.html")["sha256"]
        box.kill()
        self.assertEqual(sha256, hashlib.sha256(page).hexdigest())
        answer = httpx.get(f"{URL}/keiki/v1/artifacts/{sha256}", headers=KEY)
        names = "content-type", "content-disposition", "x-content-type-options"
        self.assertEqual(
            [answer.content, *(answer.headers[it] for it in names)],
            [page, "application/octet-stream", "attachment", "nosniff"],
        )
        self.assertIn({"sha256": sha256, "bytes": len(page)}, ours.artifacts())
        self.refused(404, sha256, list, theirs.download(sha256))
        ours.remove_artifact(sha256)
        self.refused(404, sha256, list, ours.download(sha256))


class CommandLine(Case):
    def line(self, *args):
        return [os.environ["KEIKI"], "sandbox", "--url", URL, *args]

    def keiki(self, *args, status=0, stdin=""):
        done = subprocess.run(self.line(*args), input=stdin, text=True, capture_output=True)
        self.assertEqual(done.returncode, status, done.stderr)
        return done.stderr if status else done.stdout

    def test_a_sandboxs_whole_life(self):
        before = list(ours.artifacts())
        box = self.keiki("create", "--workspace", ROOT / "project", "-e", "A=é").strip()
        self.assertEqual(list(ours.artifacts()), before)
        echo = "cat a.txt -; echo $A"
        self.assertEqual(self.keiki("exec", box, "sh", "-c", echo, stdin="in\n"), "second\nin\né\n")
        said = self.keiki(
            "exec", "-u", "root", box, "--", "sh", "-c", "id -u >&2; exit 3", status=3
        )
        self.assertEqual(said, "0\n")
        with tempfile.TemporaryDirectory() as local:
            self.keiki("cp", "-", f"{box}:b c&d", stdin="copied\n")
            self.keiki("cp", f"{box}:b c&d", local)
            self.keiki("cp", f"{local}/b c&d", f"{box}:/tmp")
            self.keiki("cp", f"{box}:nothing", f"{local}/b c&d", status=125)
            self.assertEqual(pathlib.Path(local, "b c&d").read_text(), "copied\n")
        fork = self.keiki("fork", box).strip()
        self.keiki("pause", box)
        self.assertIn("keiki sandbox resume", self.keiki("patch", box, status=125))
        self.assertRegex(self.keiki("list"), f"\n{fork} +running .*\n{box} +paused ")
        self.keiki("resume", box)
        self.assertIn("+copied", self.keiki("patch", box))
        self.assertEqual(self.keiki("cp", f"{fork}:/tmp/b c&d", "-"), "copied\n")

        terminal, far = pty.openpty()
        shell = subprocess.Popen(self.line("shell", box), stdin=far, stdout=far)
        os.write(terminal, b"[ -t 0 ] && exit 7\n")
        self.assertEqual(shell.wait(), 7)
        self.assertIn("not found", self.keiki("rm", "nothing", box, fork, status=125))
        self.assertEqual(self.keiki("list", "--json"), "")
