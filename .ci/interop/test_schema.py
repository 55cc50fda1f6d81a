"""Every kind of message that the server sends is valid in every revision."""

import json

import jsonschema
from official import SHARED, needs_shared

from test_mcp_daemonize import META, STATELESS, ServerTest, py

RESULTS = {
    "initialize": "InitializeResult",
    "ping": "EmptyResult",
    "server/discover": "DiscoverResult",
    "tools/list": "ListToolsResult",
    "tools/call": "CallToolResult",
}


@needs_shared
class SchemaTest(ServerTest):
    def validate(self, message, kind):
        section = "$defs" if "$defs" in self.schema else "definitions"
        jsonschema.validators.validator_for(self.schema)({**self.schema, "$ref": f"#/{section}/{kind}"}).validate(
            message
        )

    def exchange(self, method, **params):
        response = self.server.request(method, **{**params, "_meta": {**self.meta, **params.get("_meta", {})}})
        self.validate(response, "JSONRPCMessage")
        if "result" in response:
            self.validate(response["result"], RESULTS[method])
        return response

    def check_revision(self, revision):
        self.schema = json.loads((SHARED / "mcp-schema" / f"{revision}.json").read_text())
        self.meta = STATELESS if revision == "2026-07-28" else {}
        if self.meta:
            self.assertIn("result", self.exchange("server/discover"))
            unsupported = self.exchange("tools/list", _meta={META + "protocolVersion": "1999"})
            self.validate(unsupported, "UnsupportedProtocolVersionError")
        else:
            self.assertEqual(
                self.exchange("initialize", protocolVersion=revision)["result"]["protocolVersion"], revision
            )
            self.assertIn("result", self.exchange("ping"))
        arguments = {"name": "d", "command": py("print(input()); input()"), "workdir": self.folder, "text": "hi"}
        for tool in self.exchange("tools/list")["result"]["tools"]:
            jsonschema.Draft202012Validator.check_schema(tool["inputSchema"])
            self.assertIn("result", self.exchange("tools/call", name=tool["name"], arguments={}))
            given = {**arguments, "timeout": 1.2}
            self.assertIn(
                "result", self.exchange("tools/call", name=tool["name"], arguments=given, _meta={"progressToken": 7})
            )
        self.assertTrue(self.server.inbox)
        while self.server.inbox:
            progress = self.server.take()
            self.validate(progress, "JSONRPCMessage")
            self.validate(progress, "ProgressNotification")
        self.assertIn("error", self.exchange("no/method"))
        self.assertIn("error", self.exchange("tools/call", name="no_tool"))
        if revision == "2025-03-26":
            self.server.write(
                [{"jsonrpc": "2.0", "id": n, "method": method} for n, method in enumerate(["ping", "no"])]
            )
            self.validate(self.server.take(), "JSONRPCBatchResponse")
        if revision >= "2025-11-25":  # earlier ones have no valid way to answer a request with no readable id
            self.server.write(b"{broken\n")
            self.validate(self.server.take(), "JSONRPCMessage")
        with self.assertRaises(jsonschema.ValidationError):
            self.validate({"content": "not a list"}, "CallToolResult")

    def test_each_revision(self):
        for revision in ("2024-11-05", "2025-03-26", "2025-06-18", "2025-11-25", "2026-07-28"):
            with self.subTest(revision):
                self.serve()
                self.check_revision(revision)
