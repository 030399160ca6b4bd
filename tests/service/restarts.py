"""Each class runs against a new service on the same home."""

import unittest

from e2b import SandboxQuery, SandboxState
from keiki import Client, Sandbox, Upload
from sdk import PATIENT


def listed(name):
    return Sandbox.list(SandboxQuery(metadata={"name": name})).next_items()


class Before(unittest.TestCase):
    def test_two_are_left_running(self):
        for name in "resumed", "left":
            box = Sandbox.open(Upload("../network/project"), metadata={"name": name}, timeout=3600)
            self.assertIsNone(box.run_code(f"name = {name!r}").error)


class AfterStop(unittest.TestCase):
    def test_both_were_paused(self):
        (found,) = listed("resumed")
        self.assertEqual(found.state, SandboxState.PAUSED)
        box = Sandbox.connect(found.sandbox_id, **PATIENT)
        self.assertEqual(box.run_code("name").text, "'resumed'")
        # This has an emulated host write out its records, which a real one's crash would keep.
        box.create_snapshot()


class AfterCrash(unittest.TestCase):
    def test_only_the_live_one_is_lost(self):
        self.assertEqual(listed("resumed"), [])
        (left,) = listed("left")
        # Any request wakes what only the service's stop has paused.
        self.assertEqual(Client().call("POST", f"/sandboxes/{left.sandbox_id}/patch")["text"], "")
        box = Sandbox.connect(left.sandbox_id, **PATIENT)
        self.assertEqual(box.run_code("name").text, "'left'")
        self.assertIn("scripts", box.files.read("package.json"))
        self.assertIn("lost", [it["details"]["action"] for it in Client().audit(kind="sandbox")])
