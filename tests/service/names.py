"""The SDKs with no URL but a domain, against a service that has a wildcard certificate."""

import os
import unittest

import httpx
import mocks
from e2b_code_interpreter import Sandbox

PORT = int(os.environ.pop("E2B_API_URL").rsplit(":", 1)[1])
del os.environ["E2B_SANDBOX_URL"]


class Names(unittest.TestCase):
    def test_every_call_finds_its_sandbox_by_name(self):
        seen = set()
        proxy = mocks.wildcard(PORT, seen)
        box = Sandbox.create("python", domain="keiki.test", proxy=proxy, request_timeout=600)
        self.addCleanup(box.kill)
        box.files.write("page", "hello")
        self.assertEqual(box.commands.run("cat page").stdout, "hello")
        server = "import http.server as it, threading\n"
        server += "server = it.HTTPServer(('', 8000), it.SimpleHTTPRequestHandler)\n"
        box.run_code(server + "threading.Thread(target=server.serve_forever).start()")
        for url in f"https://{box.get_host(8000)}/page", box.download_url("page"):
            self.assertEqual(httpx.get(url, proxy=proxy, timeout=None).text, "hello")
        hosts = ["api", *(f"{it}-{box.sandbox_id}" for it in (49983, 49999, 8000))]
        self.assertEqual(seen, {f"{it}.keiki.test:443" for it in hosts})
