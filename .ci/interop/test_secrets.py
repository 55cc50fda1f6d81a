"""Real libraries print made-up secrets as they fail, and no reply holds one. Recorded logs are left as they are."""

import json
import re
import sys
import unittest

from official import NODE_MODULES, SHARED, OfficialClientTest, needs_shared

from mcp_daemonize import Secrets, clean_lines
from test_mcp_daemonize import free_port

TOKEN = "sk_test_4eC39HqLyjWDarjtT1zdp7dcQm8Zr2Xb6Nv5Kf0Ls3Ga9Ue1Yh7Io"
PASSWORD = "Vq7r2Lx9mT4zK8wB5nC1"
SETTINGS = """from pydantic_settings import BaseSettings, SettingsConfigDict
class Settings(BaseSettings):
    model_config = SettingsConfigDict(env_file=".env")
    port: int
Settings()
"""
FLASK = """import flask, os, requests
app = flask.Flask(__name__)
@app.get("/")
def home():
    return requests.get("http://127.0.0.1:%d/rates", params={"key": os.environ["RATES_API_KEY"]}).text
"""
EXPRESS = """const headers = { Authorization: `Bearer ${process.env.RATES_API_KEY}` }
const ask = () => require("axios").get("http://127.0.0.1:%d/", { headers, proxy: false })
require("express")().get("/", (_, answer) => ask().catch((error) => { console.error(error); answer.sendStatus(500) }))
  .listen(%d, "127.0.0.1")
"""


class RealLibrariesTest(OfficialClientTest):
    def fail_with(self, *command, **arguments):
        reply = self.call("start", command=list(map(str, command)), workdir=str(self.folder), **arguments)
        self.assertTrue(reply.is_error, reply)
        text = "\n".join([reply, self.call("logs", tail=999), self.call("logs", errors=True), self.call("wait", None)])
        self.assertIn("[secret:", text)
        for secret in (TOKEN, PASSWORD):
            self.assertEqual([secret[n : n + 12] for n in range(len(secret) - 11) if secret[n : n + 12] in text], [])
        self.call("stop")

    def test_pydantic_settings_with_an_extra_key(self):
        self.write(".env", f"API_TOKEN={TOKEN}\nDATABASE_URL=postgresql://shop:{PASSWORD}@localhost:5432/shop_dev\n")
        self.write("settings.py", SETTINGS)
        self.fail_with(sys.executable, "settings.py")

    def test_flask_with_a_request_that_fails(self):
        self.write(".env", f"RATES_API_KEY={TOKEN}\n")
        self.write("app.py", FLASK % free_port())
        self.fail_with(sys.executable, "-m", "flask", "run", "-p", free_port(), url="/")

    def test_express_logging_an_axios_error(self):
        self.write("app.js", EXPRESS % (free_port(), free_port()))
        self.client = self.connect(RATES_API_KEY=TOKEN, NODE_PATH=str(NODE_MODULES))
        self.fail_with("node", "app.js", url="/")

    def test_nodes_url_parser_on_a_bad_database_url(self):
        bad = f"DATABASE_URL=postgres://shop:{PASSWORD[:9]}#/{PASSWORD[9:]}@localhost/shop"
        self.fail_with("node", "-e", "new URL(process.env.DATABASE_URL)", env=[bad])


@needs_shared
class RecordedLogsTest(unittest.TestCase):
    def test_nothing_is_masked_but_the_passwords_of_urls(self):
        logs = [path.read_bytes() for path in (SHARED / "captures").glob("*.log")]
        for path in (SHARED / "public-logs").glob("*.jsonl"):
            logs += [json.loads(line)["text"].encode() for line in path.read_bytes().splitlines()]
        lines = [text for log in logs for _, text in clean_lines(log.split(b"\n"), 1)]
        masked = [text for text in map(Secrets().mask, lines) if "[secret:" in text]
        print(f"{len(masked)} of {len(lines)} lines masked ... ", end="", flush=True)
        self.assertGreater(len(lines), 5000)
        self.assertEqual([text for text in masked if not re.search(r"://[^\s/]*:\[secret:password\]@", text)], [])
