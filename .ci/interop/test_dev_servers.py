"""The edit-and-verify loop against real dev servers. Nothing here sleeps or retries a request."""

import json
import os
import re
import socket
import subprocess
import sys
import tempfile
from pathlib import Path
from urllib.error import HTTPError
from urllib.request import ProxyHandler, build_opener

from official import NODE_MODULES, OfficialClientTest

from test_mcp_daemonize import MODULE, descendants, free_port, is_alive


class DevServerTest(OfficialClientTest):
    def setUp(self):
        super().setUp()
        self.port = free_port()

    def get(self, path="/"):
        try:
            with build_opener(ProxyHandler({})).open(self.url + path, timeout=30) as response:
                return response.status, response.read().decode()
        except HTTPError as error:
            return error.code, ""

    def serve(self, *command, **conditions):
        reply = self.start(*command, **{"port": self.port, **conditions})
        self.url = re.search(r"listening on (\S+)", reply)[1]
        return reply

    def edit_and_wait(self, path, text, **conditions):
        async def save_again(seconds, total, latest_line):
            # A reloader that polls misses an edit made before its first look at the file.
            if seconds > 2 and latest_line == before:
                self.write(path, text)

        before = self.call("logs", tail=1, grep=".").texts[-1]
        self.write(path, text)
        return self.call("wait", on_progress=save_again, **conditions)

    def stop_whole(self):
        """Stop the daemon, and see that its processes are gone and its port is free."""
        servers = [pid for pid in descendants(os.getpid()) if Path(f"/proc/{pid}/cwd").resolve() == self.folder]
        tree = {*servers, *(pid for server in servers for pid in descendants(server))}
        self.assertTrue(tree)
        self.assertRegex(self.call("stop"), r"^Daemon stopped successfully(\n|$)")
        self.assertEqual(list(filter(is_alive, tree)), [])
        with self.assertRaises(OSError):
            socket.create_connection(("localhost", self.port)).close()
        return tree

    def node_project(self, **scripts):
        self.write("package.json", json.dumps({"type": "module", "scripts": scripts}))
        (self.folder / "node_modules").symlink_to(NODE_MODULES)


class ViteProjectTest(DevServerTest):
    def setUp(self):
        super().setUp()
        self.node_project(dev=f"vite --port {self.port}")
        self.write("index.html", '<h1>Shop</h1><script type="module" src="/src/main.ts"></script>')
        self.write("src/main.ts", "export const total: number = 1 + 2\n")


class SharedViteTest(ViteProjectTest):
    is_shared = True

    def person(self, *words):
        done = subprocess.run([sys.executable, MODULE, *words], cwd=self.folder / "src", capture_output=True, text=True)
        return done.returncode, done.stdout

    def test_two_clients_and_a_person_share_it(self):
        pid, first = self.serve("npm", "run", "dev").pid, self.client
        self.client = second = self.connect()
        self.assertRegex(self.serve("npm", "run", "dev"), f"^Daemon already running: pid {pid},")
        self.assertIn(f"running, pid {pid}", self.person("list")[1])
        self.write("src/main.ts", "export const total: number = 1 +* 2\n")
        self.assertEqual(self.person("wait", "app", "--url", "/src/main.ts")[0], 1)
        self.assertIn("Unexpected token", self.person("logs", "app", "--errors")[1])
        for self.client in (first, second):
            self.assertRegex(self.call("wait", None), r"(?s)^Errors in app.*Unexpected token")
        self.write("src/main.ts", "export const total: number = 4\n")
        for self.client in (first, second):
            self.assertRegex(self.call("wait", None), "^All settled(?!(?s:.*)Unexpected)")
        self.assertEqual(self.person("stop", "app")[0], 0)
        for self.client in (first, second):
            self.assertEqual([self.call("list").count("stopped by another client") for _ in range(2)], [1, 0])


class ViteTest(ViteProjectTest):
    def test_the_loop(self):
        self.serve("npm", "run", "dev", wait_for="ready in|error")
        self.assertIn("Shop", self.get()[1])
        self.assertEqual(self.get("/src/main.ts")[0], 200)
        self.write("src/main.ts", "export const total: number = 1 +* 2\n")
        self.assertEqual(self.get("/src/main.ts?broken")[0], 500)  # the query gets past Vite's cache
        self.assertRegex(self.call("wait", wait_for="error"), r"(?s)Unexpected token.*src/main.ts\S*:1:33")
        self.assertIn("Unexpected token", self.call("logs", tail=100))
        self.assertIn("1 +* 2", self.call("logs", tail=100, errors=True))
        reply = self.edit_and_wait("src/main.ts", "export const total: number = 4\n", wait_for="reload|hmr|error")
        self.assertRegex(reply, r"^wait_for matched(?!(?s:.*)rror)")
        self.assertIn("total = 4", self.get("/src/main.ts?fixed")[1])
        self.assertGreaterEqual(len(self.stop_whole()), 2)

    def test_an_exception_in_the_browser_is_an_error(self):
        self.write("src/main.ts", "const cart: any = undefined\ncart.total()\n")
        self.serve("npm", "run", "dev", url="/src/main.ts")
        quiet = (
            "disable-gpu disable-quic no-first-run disable-background-networking disable-component-update disable-sync"
        )
        flags = ["headless", *quiet.split(), f"user-data-dir={self.enterContext(tempfile.TemporaryDirectory())}"]
        flags += ["no-sandbox"] if os.geteuid() == 0 else []
        command = ["chromium", *(f"--{flag}" for flag in flags), "--remote-debugging-port=0", self.url]
        self.start(*command, name="browser", until_exit=True, timeout=0)
        self.assertRegex(self.call("wait", timeout=60), r"(?s)1 new error.*TypeError: Cannot read.*cart\.total")
        self.assertRegex(self.call("logs", errors=True), r"(?s)\nError \(.*TypeError.*src/main.ts:2")
        self.call("stop", "browser")
        self.stop_whole()

    def test_a_stranger_on_its_port(self):
        with socket.create_server(("127.0.0.1", self.port)):
            self.serve("npm", "run", "dev", "--", "--host", "127.0.0.1", port=0, timeout=30)
            self.assertNotIn(str(self.port), self.url)
            self.assertIn("Shop", self.get()[1])
            reply = self.call("restart", port=self.port)
            self.assertTrue(reply.is_error)
            self.assertIn(f"Port {self.port} is held by another process, pid {os.getpid()}", reply)
        self.stop_whole()

    def test_on_ipv6_alone_and_on_a_terminal(self):
        self.serve("npm", "run", "dev", "--", "--host", "::1", pty=True, wait_for="to show help")
        self.assertEqual(self.url, f"http://[::1]:{self.port}")
        self.assertIn("Shop", self.get()[1])
        self.assertIn("Shortcuts", self.call("input", text="h"))
        self.stop_whole()


class PythonServersTest(DevServerTest):
    URLS = (
        "from django.http import HttpResponse\nfrom django.urls import path\nurlpatterns = [path('', lambda r: {})]\n"
    )
    ASGI = (
        "async def app(scope, receive, send):\n    assert scope['type'] == 'http'\n"
        "    await send({{'type': 'http.response.start', 'status': 200}})\n"
        "    await send({{'type': 'http.response.body', 'body': {}}})\n"
    )

    def django(self, view):
        subprocess.run([sys.executable, "-m", "django", "startproject", "shop", self.folder], check=True)
        self.write("shop/urls.py", self.URLS.format(view))
        return [sys.executable, "manage.py", "runserver", str(self.port)]

    def test_django(self):
        self.serve(*self.django("HttpResponse('one')"))
        self.assertEqual(self.get(), (200, "one"))
        ready = "Quit the server|error"
        self.call("logs", tail=100)
        reply = self.edit_and_wait("shop/urls.py", self.URLS.format("HttpResponse('one' +)"), wait_for=ready)
        self.assertRegex(reply, r'(?s)library frames.*urls.py", line 3.*SyntaxError')
        self.assertIn("SyntaxError", self.call("logs", tail=100))
        # The port comes second: asked for at once, it would end the wait on the old error before a second save.
        reply = self.edit_and_wait("shop/urls.py", self.URLS.format("HttpResponse('fixed')"), wait_for=ready)
        self.assertRegex(reply, r"^wait_for matched(?!(?s:.*)SyntaxError)")
        self.assertFalse(self.call("wait", port=self.port).is_error)
        self.assertEqual(self.get(), (200, "fixed"))
        self.assertEqual(len(self.stop_whole()), 2)

    def test_django_crashed_under_its_reloader(self):
        reply = self.call("start", command=self.django("+"), workdir=str(self.folder), port=self.port, timeout=600)
        self.assertTrue(reply.is_error)
        self.assertRegex(reply, r"(?s)logged an error.*still running.*SyntaxError")
        self.stop_whole()

    def test_a_500_in_django_is_announced_in_a_reply_about_another_daemon(self):
        self.start("sleep", "99", name="web", timeout=0)
        self.serve(*self.django("{}['pear']"))
        self.assertEqual(self.get()[0], 500)
        self.assertIn("Notice: daemon app has logged", self.call("wait", "web", timeout=0.2))
        self.call("stop", "web")
        self.stop_whole()

    def test_gunicorn_opens_its_port_and_then_fails(self):
        self.write("app.py", "import django.test, no_such_module\n")
        command = [sys.executable, "-m", "gunicorn", "app:app", "-b", f"127.0.0.1:{self.port}"]
        for conditions in ({}, {"port": self.port}, {"wait_for": "Listening at"}, {"url": "/"}):
            reply = self.call("start", command=command, workdir=str(self.folder), **conditions)
            self.assertRegex(reply, r"(?s)^failed to start daemon app.*no_such_module")
            self.call("stop")

    def test_uvicorn(self):
        self.write("app.py", self.ASGI.format("b'one'"))
        self.serve(sys.executable, "-m", "uvicorn", "app:app", "--reload", "--port", self.port)
        self.assertEqual(self.get(), (200, "one"))
        ready = "startup complete|error"
        self.call("logs", tail=100)
        self.assertRegex(self.edit_and_wait("app.py", self.ASGI.format("b'one' +"), wait_for=ready), "SyntaxError")
        self.assertIn("startup complete", self.edit_and_wait("app.py", self.ASGI.format("b'fixed'"), wait_for=ready))
        self.assertEqual(self.get(), (200, "fixed"))
        self.stop_whole()


class OtherServersTest(DevServerTest):
    def test_tsc_watch(self):
        self.node_project(watch="tsc --watch --noEmit")
        self.write("tsconfig.json", '{"compilerOptions": {"types": [], "lib": ["es5"]}, "files": ["a.ts"]}')
        self.write("a.ts", "const id: number = 1\n")
        done = r"Found \d+ error"
        self.assertIn("Found 0 errors", self.start("npm", "run", "watch", wait_for=done))
        self.assertIn("error TS2322", self.edit_and_wait("a.ts", "const id: number = 'a'\n", wait_for=done))
        self.assertIn("Found 0 errors", self.edit_and_wait("a.ts", "const id: number = 2\n", wait_for=done))
        self.stop_whole()

    def test_vitest_watches_on_a_terminal_under_an_agent(self):
        self.node_project()
        self.write("a.test.js", 'import { test } from "vitest"\ntest("a", () => {})\n')
        self.assertRegex(self.start(NODE_MODULES / ".bin/vitest", pty=True, wait_for="Waiting for"), "^Daemon started")

    def test_a_debuggers_port_does_not_answer_for_the_app(self):
        debugger, app = sorted((free_port(), self.port))
        serve = f"setTimeout(() => require('http').createServer((_, r) => r.end('app')).listen({app}), 1000)"
        reply = self.start("node", f"--inspect={debugger}", "-e", serve, url="/")
        self.assertRegex(reply, rf":{debugger} \(debugger\).*\nGET /: 200\n  \| app")

    def test_puma_which_does_not_reload(self):
        app = "run ->(env) {{ [200, {{}}, [{}]] }}\n"
        self.write("config.ru", app.format("'one'"))
        self.serve("puma", "-b", f"tcp://127.0.0.1:{self.port}")
        self.assertEqual(self.get(), (200, "one"))
        self.write("config.ru", app.format("nil.upcase"))
        self.call("restart")
        self.assertEqual(self.get()[0], 500)
        self.assertIn("NoMethodError", self.call("wait", wait_for="error"))
        self.write("config.ru", app.format("'fixed'"))
        self.assertFalse(self.call("restart").is_error)
        self.assertEqual(self.get(), (200, "fixed"))
        self.stop_whole()

    def test_nginx_in_the_background(self):
        temporary = " ".join(f"{kind}_temp_path tmp;" for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi"))
        site = f"server {{ listen 127.0.0.1:{self.port}; return 200 hi; }}"
        self.write(
            "n.conf",
            f"daemon on; worker_processes 2; pid n.pid; events {{}} http {{ access_log off; {temporary} {site} }}",
        )
        self.serve("nginx", "-p", self.folder, "-c", "n.conf", "-e", "n.log", until_exit=True)
        self.assertEqual(self.get(), (200, "hi"))
        self.assertIn("running, pid", self.call("list"))
        self.assertEqual(len(self.stop_whole()), 3)

    def test_redis_saves_as_it_stops(self):
        for background in ("no", "yes"):
            with self.subTest(daemonize=background):
                self.serve("redis-server", "--port", self.port, "--bind", "127.0.0.1", "--daemonize", background)
                self.assertEqual(self.url, f"127.0.0.1:{self.port}")
                with socket.create_connection(("127.0.0.1", self.port)) as redis:
                    redis.sendall(b"INCR runs\r\n")
                    self.assertEqual(redis.recv(99), b":1\r\n" if background == "no" else b":2\r\n")
                self.stop_whole()
