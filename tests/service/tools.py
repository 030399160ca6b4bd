"""`keiki mcp` through the official SDK of the Model Context Protocol."""

import base64
import os
import pathlib
import subprocess
import tempfile
import unittest

from mcp import Client, StdioServerParameters, stdio_client

KEIKI = os.environ["KEIKI"]


class Tools(unittest.IsolatedAsyncioTestCase):
    async def test_an_agent_works_in_a_copy_and_hands_back_a_patch(self):
        project = pathlib.Path(self.enterContext(tempfile.TemporaryDirectory()))
        (project / "a.txt").write_text("old\n")
        args = ["mcp", "--workspace", str(project)]
        server = StdioServerParameters(command=KEIKI, args=args, env=dict(os.environ))
        async with Client(stdio_client(server)) as client:

            async def call(tool, fails=False, **arguments):
                result = await client.call_tool(tool, arguments)
                self.assertEqual(result.is_error, fails, result)
                return [it.text if it.type == "text" else it for it in result.content]

            tools = {it.name: it.input_schema for it in (await client.list_tools()).tools}
            self.assertEqual((len(tools), tools["run_code"]["required"]), (6, ["code"]))
            self.assertEqual(await call("run_code", code="x = 6; print('é'); x * 7"), ["é\n", "42"])
            plot = "import matplotlib.pyplot as it; it.plot([x]); it.savefig('/tmp/a'); it.show()"
            images = await call("run_code", code=plot, timeout=900)
            for image in images + await call("read_file", path="/tmp/a.png"):
                self.assertEqual(image.mime_type, "image/png")
                self.assertEqual(base64.b64decode(image.data)[:4], b"\x89PNG")
            self.assertEqual(len(images), 1)

            await call("write_file", path="a.txt", content="new\n")
            self.assertEqual(await call("read_file", path="a.txt"), ["new\n"])
            self.assertEqual(await call("list_files"), ["a.txt\t4 bytes\n"])
            (flood,) = await call("run_command", command="seq 100000")
            self.assertRegex(flood, r"(?s)^1\n.* bytes are left out.*\n100000\n$")
            (said,) = await call("run_command", True, command=": </dev/tcp/a.test/1")
            self.assertRegex(said, "(?s)--allow a.test.*status 1")
            self.assertIn("path", (await call("read_file", True))[0])
            (patch,) = await call("patch")

        self.assertEqual((project / "a.txt").read_text(), "old\n")
        subprocess.run(["git", "apply"], input=patch, text=True, cwd=project, check=True)
        self.assertEqual((project / "a.txt").read_text(), "new\n")
        log = subprocess.check_output([KEIKI, "audit", "export", "--tenant", "local"], text=True)
        self.assertIn("seq 100000", log)
