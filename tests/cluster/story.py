"""The chart and the image on a real control plane, with real guests. The tests run in order.

`make test-cluster` runs this, and leaves every process's log in target/cluster.
"""

import contextlib
import json
import os
import pathlib
import secrets
import shutil
import subprocess
import sys
import unittest

import httpx
from e2b import RateLimitException, SandboxException, SandboxNotFoundException, ServiceBusyException
from e2b_code_interpreter import Sandbox
from keiki import Client, MissingNodes
from kubelet import Kubelet
from plane import NAMESPACE, Plane, answers, run, until

REPOSITORY = pathlib.Path(__file__).resolve().parents[2]
CHART = REPOSITORY / "deploy/helm/keiki"
DATA = pathlib.Path(os.environ.get("XDG_DATA_HOME", pathlib.Path.home() / ".local/share"))
HOME = pathlib.Path(os.environ.get("KEIKI_HOME", DATA / "keiki"))
TEMPLATE = "127.0.0.1:5000/base:v1"
KEYS = {tenant: f"e2b_{secrets.token_hex(20)}" for tenant in ("default", "ours", "theirs")}
OPTIONS = "--pool=1 --max-pool=2 --max-sandboxes=8 --allow=a.test"
VALUES = {
    "image": "registry.test/keiki",
    "templates": [f"base={TEMPLATE}"],
    "node": {"replicas": 2, "args": OPTIONS.split()},
}
PATIENT = {"timeout": 3600, "request_timeout": 600}


def setUpModule():
    global plane, kubelet
    work = REPOSITORY / "target/cluster"
    shutil.rmtree(work, ignore_errors=True)
    work.mkdir()
    os.environ["NO_PROXY"] = "*"
    plane = Plane(work)
    image = REPOSITORY / "target/image"
    (tag,) = run("umoci", "list", "--layout", image).split()
    run("umoci", "raw", "unpack", "--rootless", "--image", f"{image}:{tag}", work / "root")
    program = work / "root/usr/local/bin/keiki"

    config = {"version": "0.1", "storage": {"inmemory": {}}, "http": {"addr": "127.0.0.1:5000"}}
    (work / "registry.yml").write_text(json.dumps(config))
    plane.registry = plane.start("registry", ["docker-registry", "serve", "registry.yml"])
    until(lambda: answers("http://127.0.0.1:5000/v2/"), "the registry")
    run(program, "template", "push", "base", TEMPLATE)

    def furnish(volume):
        """A node's home has nothing but the emulated host, where one is needed."""
        (volume / "home/cache").mkdir(parents=True)
        for entry in HOME.glob("cache/emulator-*"):
            (volume / "home/cache" / entry.name).symlink_to(entry)

    shown = run(program, "run", "--json", "--template", "base", "--", "true")
    kubelet = Kubelet(plane, program, json.loads(shown)["host"], furnish)
    entries = (f"--from-literal={tenant}={key}" for tenant, key in KEYS.items())
    plane.kubectl("create", "secret", "generic", "keiki-keys", *entries)


def render(values):
    argv = "helm", "template", "keiki", CHART, "--namespace", NAMESPACE, "--values=-"
    return run(*argv, input=json.dumps(values))


def pods(part, count):
    return until(lambda: len(it := kubelet.ready(part)) == count and it, f"{count} ready {part}s")


def gateway(index=0):
    url = kubelet.ready("gateway")[index].url
    return {"api_url": url, "sandbox_url": url, "api_key": KEYS["ours"]}


def await_nodes(state, count):
    def is_known(pod):
        metrics = httpx.get(f"{pod.url}/metrics", headers={"X-API-Key": KEYS["default"]})
        return f'keiki_nodes{{state="{state}"}} {count}\n' in metrics.text

    until(lambda: all(map(is_known, kubelet.ready("gateway"))), f"{count} nodes to be {state}")


def node_of(box):
    return int(box.sandbox_id.partition("keikinode")[2])


def recall(box, **options):
    again = Sandbox.connect(box.sandbox_id, **PATIENT, **(options or gateway()))
    return again.run_code("mine").text == repr(box.sandbox_id)


class Story(unittest.TestCase):
    def sandboxes(self, count):
        boxes = [Sandbox.create("base", **PATIENT, **gateway()) for _ in range(count)]
        for box in boxes:
            box.run_code(f"mine = {box.sandbox_id!r}")
            self.addCleanup(lambda it: Sandbox.kill(it.sandbox_id, **gateway()), box)
        return boxes

    def one_on_each_node(self):
        """The last test's sandboxes still count for a moment, in placement and in the quota."""
        await_nodes("open", 3)
        found = {}

        def add_one():
            with contextlib.suppress(RateLimitException):
                (box,) = self.sandboxes(1)
                if found.setdefault(node_of(box), box) is not box:
                    box.kill()
            return len(found) == 3

        until(add_one, "a sandbox on each node")
        return [found[it] for it in range(3)]

    def test_1_the_manifests_are_valid_with_every_option(self):
        node = {
            "kvm": {"resource": "", "group": 104},
            "env": [{"name": "A", "value": "b"}],
            "storageClassName": "fast",
            "autoscaling": {"enabled": False},
        }
        others = {
            "ipv6": True,
            "registrySecret": "login",
            "node": node,
            "gateway": {"tlsSecret": "tls", "serviceType": "LoadBalancer"},
            "networkPolicy": {"from": [{"namespaceSelector": {}}]},
        }
        strictly = "apply", "-f-", "--server-side", "--validate=strict", "--warnings-as-errors"
        plane.kubectl(*strictly, "--dry-run=server", input=render(VALUES | others))
        self.assertIn("statefulset.apps/keiki-node", plane.kubectl(*strictly, input=render(VALUES)))

    def test_2_a_gateway_may_only_see_who_the_nodes_are(self):
        account = f"--as=system:serviceaccount:{NAMESPACE}:keiki-gateway"
        for kind in "secrets", "pods", "statefulsets":
            with self.assertRaises(subprocess.CalledProcessError):
                plane.kubectl("get", kind, account, stderr=subprocess.DEVNULL)
        # The autoscaler brings the second node.
        pods("node", 2), pods("gateway", 2), await_nodes("open", 2)
        for pod in kubelet.ready("gateway"):
            self.assertNotIn("cannot watch", (plane.work / f"{pod.name}.log").read_text())

    def test_3_the_sdks_work_through_a_gateway(self):
        url = gateway()["api_url"]
        env = {"E2B_API_URL": url, "E2B_SANDBOX_URL": url, "KEIKI": str(kubelet.program)}
        env |= {
            "E2B_API_KEY": KEYS["ours"],
            "KEIKI_API_KEY": KEYS["ours"],
            "KEIKI_URL": url,
            "OTHER_KEY": KEYS["theirs"],
        }
        done = subprocess.run([sys.executable, "-Bmunittest", "fleet"], env=os.environ | env)
        self.assertEqual(done.returncode, 0)

    def test_4_a_new_node_takes_the_new_sandboxes(self):
        self.assertEqual({node_of(it) for it in self.sandboxes(4)}, {0, 1})
        plane.kubectl("scale", "statefulset/keiki-node", "--replicas=3")
        pods("node", 3), await_nodes("open", 3)
        self.assertIn(2, {node_of(it) for it in self.sandboxes(2)})

    def test_5_sandboxes_outlast_their_pod_and_the_registry(self):
        box, before = self.one_on_each_node()[0], pods("node", 3)[0]
        plane.registry.kill()
        plane.kubectl("delete", "pod", before.name)
        self.assertNotEqual(pods("node", 3)[0].address, before.address)
        await_nodes("open", 3)
        self.assertEqual((before.process.returncode, recall(box)), (0, True))

    def test_6_a_dead_node_fails_only_its_own_sandboxes(self):
        first, lost, third = self.one_on_each_node()
        victim = pods("node", 3)[1]
        victim.is_held = True
        victim.process.kill()
        await_nodes("down", 1)
        for call in lost.get_info, lambda: lost.commands.run("true"), lambda: lost.run_code("1"):
            with self.assertRaises((SandboxException, ServiceBusyException)) as failure:
                call()
            self.assertIn("the node keiki-node-1 is down", str(failure.exception))
        self.assertTrue(recall(first) and recall(third))
        self.assertNotIn(1, {node_of(it) for it in self.sandboxes(2)})
        url = gateway()["api_url"]
        listed = httpx.get(f"{url}/v2/sandboxes", headers={"X-API-Key": KEYS["ours"]})
        self.assertEqual(listed.headers["Keiki-Missing-Nodes"], "keiki-node-1")
        self.assertIn(first.sandbox_id, listed.text)
        with self.assertWarnsRegex(MissingNodes, "keiki-node-1"):
            list(Client(url, KEYS["ours"]).audit())
        victim.is_held = False
        await_nodes("open", 3)
        self.assertRaises(SandboxNotFoundException, lost.get_info)

    def test_7_a_dead_gateway_loses_no_sandbox(self):
        boxes, other = self.one_on_each_node(), gateway(1)
        cat = boxes[0].commands.run("cat", background=True, stdin=True, timeout=0)
        victim = kubelet.ready("gateway")[0]
        victim.is_held = True
        victim.process.kill()
        self.assertTrue(all(recall(it, **other) for it in boxes))
        again = Sandbox.connect(boxes[0].sandbox_id, **PATIENT, **other)
        self.assertEqual([it.pid for it in again.commands.list()], [cat.pid])
        pods("gateway", 1)
        victim.is_held = False
        pods("gateway", 2)

    def test_8_routing_goes_on_without_the_api_server(self):
        boxes, log = self.one_on_each_node(), plane.work / f"{pods('gateway', 2)[0].name}.log"
        plane.server.kill()
        until(lambda: "cannot watch" in log.read_text(), "the gateway to notice")
        self.assertTrue(all(map(recall, boxes + self.sandboxes(2))))
        plane.start_server()
        # It hears of changes again.
        plane.kubectl("delete", "pod", "keiki-node-2")
        pods("node", 3), await_nodes("open", 3)
        self.assertTrue(all(map(recall, boxes)))
