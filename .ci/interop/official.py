"""What the interop checks share: where things are, and a test case that uses the official Python client."""

import os
import re
import sys
import tempfile
import unittest
from pathlib import Path

from anyio.from_thread import start_blocking_portal
from mcp import Client, StdioServerParameters

from test_mcp_daemonize import MODULE, Reply

PROJECT = Path(MODULE).parent
SHARED = Path(os.environ.get("SHARED", PROJECT.parent / "shared"))
NODE_MODULES = Path(os.environ["TOOLS"], "node", "node_modules")

needs_shared = unittest.skipUnless(SHARED.is_dir(), f"needs the test data in {SHARED}")


class OfficialClientTest(unittest.TestCase):
    """Set VERBOSE=1 to read every reply."""

    mode = "auto"
    is_shared = False

    def setUp(self):
        self.folder = Path(self.enterContext(tempfile.TemporaryDirectory())).resolve()
        self.portal = self.enterContext(start_blocking_portal())
        self.client = self.connect()

    def stop_daemons(self, client):
        """Their keepers would do so too, but Next then still writes while its folder is being removed."""
        self.client = client
        for name in re.findall(r"(?m)^  - (.*?)\[", self.call("list")):
            self.call("stop", name)

    def connect(self, **variables):
        env = {"PATH": os.environ["PATH"] + ":/usr/sbin", "CLAUDECODE": "1", **variables}
        flags = ["--share", str(self.folder), "--linger", "0"]
        server = StdioServerParameters(
            command=sys.executable, args=[MODULE, *(flags if self.is_shared else [])], env=env
        )
        client = self.enterContext(self.portal.wrap_async_context_manager(Client(server, mode=self.mode)))
        self.addCleanup(self.stop_daemons, client)
        return client

    def call(self, tool, name="app", on_progress=None, **arguments):
        result = self.portal.call(
            self.client.call_tool, f"daemonize_{tool}", {"name": name, **arguments}, 90, on_progress
        )
        reply = Reply(result.content[0].text)
        reply.is_error = result.is_error
        if os.environ.get("VERBOSE"):
            print(f"\n> {tool} {arguments}{' (error)' * reply.is_error}\n{reply}")
        return reply

    def start(self, *command, **arguments):
        reply = self.call("start", command=list(map(str, command)), workdir=str(self.folder), **arguments)
        self.assertFalse(reply.is_error, reply)
        return reply

    def write(self, path, text):
        (self.folder / path).parent.mkdir(exist_ok=True)
        (self.folder / path).write_text(text)
