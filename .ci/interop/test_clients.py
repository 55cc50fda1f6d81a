"""The official clients can use every tool."""

import shutil
import subprocess
import sys
import unittest
from pathlib import Path

from official import NODE_MODULES, OfficialClientTest

from test_mcp_daemonize import MODULE, py


class StatelessPythonClientTest(OfficialClientTest):
    version = "2026-07-28"

    def test_every_tool(self):
        async def on_progress(progress, total, message):
            messages.append(message)

        messages = []
        self.assertEqual(self.client.protocol_version, self.version)
        self.assertEqual(len(self.portal.call(self.client.list_tools).tools), 8)
        self.start(*py("while True: print('got', input('> '))"), wait_for=">")
        self.assertEqual(self.call("input", text="a").texts, ["> got a", ">"])
        self.assertTrue(self.call("wait", wait_for="never", timeout=1.5, on_progress=on_progress).is_error)
        self.assertEqual(messages, [">"])
        self.assertIn("Daemon started successfully", self.call("restart"))
        self.assertIn("> got a", self.call("logs", tail=50).texts)
        self.assertIn("]: running", self.call("list"))
        self.assertIn("Daemon stopped successfully", self.call("stop"))


class HandshakePythonClientTest(StatelessPythonClientTest):
    mode, version = "legacy", "2025-11-25"


class TypeScriptClientsTest(unittest.TestCase):
    def test_a_web_server_from_start_to_stop(self):
        script = shutil.copy(Path(__file__).with_name("client.mjs"), NODE_MODULES.parent)  # beside its imports
        for client in ("sdk", "client"):
            with self.subTest(client):
                subprocess.run(["node", script, client, sys.executable, MODULE], check=True, timeout=90)
