"""One wait with no arguments after each edit, with seven daemons over large projects running at once.

Set BUSY_LOOPS=4 to load the machine meanwhile.
"""

import json
import os
import subprocess
import sys
import time

from official import NODE_MODULES, OfficialClientTest

from test_mcp_daemonize import busy, free_port, py

TYPED = """import {{ Item as Parent }} from "./m{parent}"
export interface Item {{ id: number; parent?: Parent; {fields} }}
type Deep<T> = {{ [K in keyof T]?: T[K] extends object ? Deep<T[K]> : T[K] | null }}
export function merge(item: Item, patch: Deep<Item>): Item {{ return {{ ...item, id: patch.id ?? item.id }} }}
export const sorted = (items: Item[]) => items.map((a) => merge(a, {{ id: 1 }})).sort((a, b) => a.id - b.id)
"""
MODEL = "@dataclasses.dataclass(order=True)\nclass Model{}:\n    id: int = 0\n    name: str = ''\n"
ASGI = """import models
VALUE = {}
async def app(scope, receive, send):
    assert scope["type"] == "http"
    body = {{"/": b"ok"}}[scope["path"]]
    await send({{"type": "http.response.start", "status": 200}})
    await send({{"type": "http.response.body", "body": body}})
"""
URLS = """import models
from django.http import HttpResponse
from django.urls import path
VALUE = {}
urlpatterns = [path("", lambda request: HttpResponse("ok")), path("pear", lambda request: {{}}["pear"])]
"""
SPEC = """import {{ expect, test }} from "vitest"
import {{ total }} from "./cart"
{imports}
const orders = Array.from({{ length: 1_500_000 }}, (_, n) => `order ${{(n * 7919) % 1_000_003}}`).sort()
test("total", () => expect(orders.length && total).toBe(3))
"""
NEXT_FILES = {
    "package.json": '{"type": "module"}',
    "app/layout.js": "export default ({ children }) => <html><body>{children}</body></html>\n",
    "app/page.js": 'import { price } from "../price.js"\nexport default () => <p>{price()}</p>\n',
}
PLAIN_SERVER = """const { total } = require("./total.js")
require("http").createServer((_, answer) => answer.end(`${total}`)).listen(process.argv[2], "127.0.0.1")
"""
# For each project: the file, its text, and for a good and a bad edit the value and what the reply must hold.
EDITS = {
    "tsc": (
        "tsc/m0.ts",
        "export interface Item {{ id: number; edit{n}?: string }}\nexport const limit: number = {}\n",
        ("1", "Found 0 errors"),
        ("'one'", "error TS2322"),
    ),
    "uvicorn": ("uvicorn/app.py", ASGI + "# {n}\n", ("1", "uvicorn: reloaded"), ("no_such_name", "NameError")),
    "django": ("django/shop/urls.py", URLS + "# {n}\n", ("1", "django: reloaded"), ("no_such_name", "NameError")),
    "vite": ("web/view.ts", "export const view = {} // {n}\n", ("1", "GET / 200"), ("1 +* 2", "view.ts:1")),
    "next": ("next/price.js", "export const price = () => {} // {n}\n", ("1", "GET / 200"), ("pear", "ReferenceError")),
    "node": ("node/total.js", "exports.total = {} // {n}\n", ("1", "restarted"), ("pear", "ReferenceError")),
    "vitest": ("web/cart.ts", "export const total: number = {} // {n}\n", ("3", "1 passed"), ("4", "AssertionError")),
}


class EditLoopTest(OfficialClientTest):
    def generate(self):
        for name, (path, text, (good, _), _) in EDITS.items():
            if name == "django":
                (self.folder / name).mkdir()
                subprocess.run([sys.executable, "-m", "django", "startproject", "shop", self.folder / name], check=True)
            self.write(path, text.format(good, n=0))
        fields = " ".join(f"f{n}?: {{ a: number; b: string[] }};" for n in range(20))
        for n in range(1, 900):
            self.write(f"tsc/m{n}.ts", TYPED.format(parent=n // 8, fields=fields))
        self.write(
            "tsc/tsconfig.json", json.dumps({"compilerOptions": {"strict": True, "types": [], "target": "es2020"}})
        )
        for name in ("uvicorn", "django"):
            self.write(f"{name}/models.py", "import dataclasses\n" + "".join(map(MODEL.format, range(2000))))
        for n in range(400):
            self.write(
                f"web/part{n}.ts", f"export const part{n}: number = {n}\n" + "if (Date.now() < 0) throw 1\n" * 99
            )
        self.write("web/cart.test.ts", SPEC.format(imports="\n".join(f'import "./part{n}"' for n in range(400))))
        self.write("web/index.html", '<script type="module" src="/main.ts"></script>')
        self.write("web/main.ts", 'import { view } from "./view"\ndocument.title = `${view}`\n')
        self.write("node/server.js", PLAIN_SERVER)
        for path, text in NEXT_FILES.items():
            self.write(f"next/{path}", text)
        # Turbopack refuses a link.
        copy = 'cp -al "$0" . 2>/dev/null || cp -a "$0" .'
        subprocess.run(["sh", "-c", copy, NODE_MODULES], cwd=self.folder / "next", check=True)
        self.write("web/package.json", '{"type": "module"}')
        (self.folder / "web" / "node_modules").symlink_to(NODE_MODULES)

    def launch(self, name, folder, *command, **conditions):
        workdir = str(self.folder / folder)
        reply = self.call("start", name, command=list(map(str, command)), workdir=workdir, timeout=80, **conditions)
        self.assertRegex(reply, "^Daemon started successfully")

    def setUp(self):
        super().setUp()
        self.generate()
        programs, python = NODE_MODULES / ".bin", sys.executable
        self.launch("tsc", "tsc", programs / "tsc", "--watch", "--noEmit", wait_for="Found 0")
        self.launch(
            "uvicorn", "uvicorn", python, "-m", "uvicorn", "app:app", "--reload", "--port", free_port(), url="/"
        )
        self.launch("django", "django", python, "manage.py", "runserver", free_port(), url="/")
        self.launch("vite", "web", programs / "vite", "--port", free_port())
        quiet = ["NEXT_TELEMETRY_DISABLED=1"]
        self.launch("next", "next", "node_modules/.bin/next", "dev", "-H", "127.0.0.1", "-p", free_port(), env=quiet)
        self.launch("node", "node", "node", "server.js", free_port(), url="/", restart_on_edit=True)
        self.launch("vitest", "web", programs / "vitest", "--watch", wait_for="Waiting for file")
        self.call("wait", None, timeout=80)
        for _ in range(int(os.environ.get("BUSY_LOOPS", 0))):
            self.addCleanup(self.enterContext(subprocess.Popen(py(busy(999)))).kill)

    def test_one_wait_holds_each_edits_result(self):
        rounds = [(delay, name, is_bad) for delay in (0, 3) for name in EDITS for is_bad in (True, False)]
        seconds = {name: [] for name in EDITS}
        for number, (delay, name, is_bad) in enumerate(rounds, 1):
            with self.subTest(name, delay=delay, is_bad=is_bad):
                path, text, *edits = EDITS[name]
                value, expected = edits[is_bad]
                time.sleep(1.2)  # a model takes longer over an edit; Django misses one made before its first look
                saved_at = time.monotonic()
                self.write(path, text.format(value, n=number))
                time.sleep(delay)  # the model's own time between its edit and its call
                reply = self.call("wait", None)
                seconds[name] += [] if delay else [time.monotonic() - saved_at]
                verdict = f"Errors in {name}." if is_bad else "All settled; no new errors."
                self.assertEqual(reply.split("\n")[0], verdict, reply)
                self.assertIn(expected, reply)
        times = ", ".join(f"{name} {min(times):.1f}" for name, times in seconds.items())
        print(f"{len(rounds)} edits; least seconds from save to verdict: {times} ... ", end="", flush=True)
        for name in ("django", "uvicorn"):
            reply = self.call("wait", name, url="/pear")
            self.assertTrue(reply.is_error, reply)
            self.assertRegex(reply, r"(?s)\nGET /pear: 500.*Traceback.*KeyError: '/?pear'")
