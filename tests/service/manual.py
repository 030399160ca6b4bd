"""The manual's commands that name a registry or a site, with servers on loopback in their place."""

import base64
import json
import os
import pathlib
import shutil
import subprocess
import threading
import unittest
import zipfile

import mocks
import pages

SITE = pathlib.Path(os.environ["KEIKI_HOME"])
# One of the commands prunes, so they have a home that shares no directory with the other tests'.
HOME = SITE / "reader"
PROGRAMS = pathlib.Path(os.environ["KEIKI"]).parent
GIT = "git -c user.name=test -c user.email=test@example.test"


def setUpModule():
    # What a first run makes goes to the usual cache, so that this home has nothing to fetch.
    subprocess.run([os.environ["KEIKI"], "run", "--", "true"], stdin=subprocess.DEVNULL, check=True)
    image = json.loads((SITE / "templates/python.json").read_text())["root"]["image"]
    digest = "?" * 16
    stored = [f"images/{it}" for it in (f"images/{image}", "layers", "memos")]
    patterns = f"kernel-{digest}", f"emulator-{digest}", *stored
    for directory in (it for pattern in patterns for it in SITE.glob(f"cache/{pattern}")):
        shutil.copytree(directory, HOME / directory.relative_to(SITE), copy_function=os.link)
    (HOME / "templates").mkdir()
    shutil.copy(SITE / "templates/python.json", HOME / "templates")


class Manual(unittest.TestCase):
    def setUp(self):
        self.work = SITE / self.id()
        self.work.mkdir()

    def sh(self, script, **variables):
        variables |= {"KEIKI_HOME": HOME, "DOCKER_CONFIG": HOME, "KEIKI_PROXY_CA": SITE / "ca.pem"}
        variables |= {"PATH": f"{PROGRAMS}:{os.environ['PATH']}"}
        done = subprocess.run(
            ["bash", "-ec", script],
            cwd=self.work,
            env=os.environ | variables,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
        )
        self.assertEqual(done.returncode, 0, f"{script}\n{done.stdout}{done.stderr}")
        return done.stdout

    def replaced(self, script, replacements):
        for theirs, ours in replacements.items():
            self.assertIn(theirs, script)
            script = script.replace(theirs, ours)
        return script

    def registry(self):
        """The address of Debian's `docker-registry`."""
        config = {"version": "0.1", "http": {"addr": "127.0.0.1:0"}}
        config["log"] = {"accesslog": {"disabled": True}}
        config["storage"] = {"filesystem": {"rootdirectory": str(self.work / "registry")}}
        (self.work / "registry.yml").write_text(json.dumps(config))
        command = ["docker-registry", "serve", self.work / "registry.yml"]
        process = subprocess.Popen(command, stderr=subprocess.PIPE, text=True)
        self.addCleanup(process.wait)
        self.addCleanup(process.kill)
        line = next(it for it in process.stderr if "listening on " in it)
        threading.Thread(target=process.stderr.read, daemon=True).start()
        return line.split("listening on ")[1].split('"')[0]

    def index(self, *packages):
        """The URL of an index of empty packages."""
        for name in packages:
            directory = self.work / "simple" / name
            directory.mkdir(parents=True)
            with zipfile.ZipFile(directory / f"{name}-1-py3-none-any.whl", "w") as wheel:
                wheel.writestr(f"{name}.py", "")
                about = f"{name}-1.dist-info"
                wheel.writestr(
                    f"{about}/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: 1"
                )
                wheel.writestr(f"{about}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true")
                wheel.writestr(f"{about}/RECORD", "")
        return f"https://a.test:{mocks.file_server(self.work)}/simple"

    def test_templates_are_built_run_moved_and_removed(self):
        registry = self.registry()
        task = f"{registry}/tasks/1234"
        self.sh(f"""mkdir testbed; printf '#!/bin/sh\\necho mended >note' >testbed/agent
            chmod +x testbed/agent
            keiki template build task --base python --copy testbed:/testbed --language none
            keiki template push task {task}
            printf 'FROM {task}\\nRUN echo built >/tmp/built\\n' >Dockerfile""")

        stand_ins = {"registry.example": registry}
        self.sh(self.replaced(pages.block("templates.md", "--workspace-from"), stand_ins))
        self.assertIn("+mended", (self.work / "fix.patch").read_text())

        stand_ins["alpine:3"] = task
        said = self.sh(self.replaced(pages.block("templates.md", "template prune"), stand_ins))
        self.assertIn("PRETTY_NAME", said)
        self.assertEqual([it.suffix for it in (self.work / "out").iterdir()], [".png"])
        self.assertNotIn("plots", self.sh("keiki template list"))

    def test_packages_and_a_private_repository_come_from_the_sites_that_are_admitted(self):
        self.sh(f"git init -q you/private; {GIT} -C you/private commit -qm first --allow-empty")
        seen, pin = [], "--add-host a.test:127.0.0.1"
        site = f"a.test:{mocks.git_server(self.work, seen, is_private=True)}"
        stand_ins = {
            "--allow pip": f"--allow a.test {pin}",
            "pip install": f"pip install --index-url {self.index('requests', 'seaborn')}",
            "--secret": f"{pin} --secret",
            "github.com": site,
        }
        script = self.replaced(pages.block("network.md", "--secret"), stand_ins)
        said = self.sh(script, GITHUB_TOKEN="a-real-token")
        self.assertIn("Successfully installed requests", said)
        self.assertIn(f"Basic {base64.b64encode(b'x:a-real-token').decode()}", seen)
        self.sh("keiki run --template plots --code 'import seaborn'; keiki template rm plots")
