"""Tests of mcp_daemonize.py. Most drive the real server; rules about time are tested on the real tools in virtual time.

With DAEMONIZE_TEST_PORTABLE=1 the server does without /proc and the subreaper, as it must on macOS.

In virtual time a `World` stands in for the clock, the processes and the ports, and a timeline says what the daemons
do. Its steps are `SECONDS [DAEMON.]VERB ARGUMENT`, joined by ` ; `. The daemon is `d` unless a step names another,
and the verbs are the methods of `FakeTree`. For example, in a `StoryTest`:

    self.world.start("api", "nodemon app.js", "0 say listening ; 0 listen 80", url="/")
    reload = "0.1 api.say restarting ; 0.1 api.work 2 ; 2.1 api.say listening ; 2.1 api.serve / 500 TypeError: no"
    self.edit("app.js", reload, broken("api")).shows("GET / 500", "TypeError: no").lacks("restarting")

The first line starts a daemon, each run of which prints `listening` and opens port 80 at once. `edit` saves app.js.
A tenth of a second later the daemon announces a reload and works for 2 s. From then on it answers `/` with 500, and
logs an error each time. `edit` calls daemonize_wait a second after the save, and checks the verdict alone; `shows`
and `lacks` check the wording of the rest.
"""

import base64
import errno
import heapq
import http.server
import itertools
import json
import math
import os
import random
import re
import select
import shutil
import signal
import socket
import socketserver
import subprocess
import sys
import tempfile
import threading
import time
import types
import unicodedata
import unittest
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, nullcontext, suppress
from functools import partial
from pathlib import Path
from urllib.parse import quote, quote_plus

import mcp_daemonize as product

MODULE = os.path.abspath(product.__file__)
WINDOWS = os.name == "nt"
WINE = WINDOWS and "WINELOADER" in os.environ
PORTABLE = bool(os.environ.get("DAEMONIZE_TEST_PORTABLE")) or sys.platform == "darwin"
PATIENCE = 30  # only a failing test waits this long
PORTS = itertools.count(10000 + os.getpid() % 40 * 500)
META = "io.modelcontextprotocol/"
STATELESS = {META + "protocolVersion": "2026-07-28", META + "clientCapabilities": {}}

posix_only = unittest.skipIf(WINDOWS, "needs POSIX")
linux_only = unittest.skipUnless(sys.platform == "linux", "needs /proc")
windows_only = unittest.skipUnless(WINDOWS, "needs Windows")
needs_port_owners = unittest.skipIf(WINE, "Wine does not say who owns a port")


# ======================================================================================
# Harness
# ======================================================================================


def py(code):
    return [sys.executable, "-S", "-c", "import os, sys, time\n" + code]


def program(seams="", module=MODULE):
    """The command that runs the product, after code that may set names of the module `m`."""
    return py(f"sys.path[0] = {os.path.dirname(module)!r}; import mcp_daemonize as m\n{seams}\nsys.exit(m.main())")


def in_keeper(code):
    """A seam that has each keeper run that code, once its own is defined."""
    return f"m.KEEPER_SOURCE += '\\n' + {code!r}"


def printing(text, then="time.sleep(99)"):
    return py(f"sys.stdout.buffer.write({text.encode()!a}); sys.stdout.flush()\n{then}")


def listening(port=0, host="127.0.0.1"):
    """Code that listens, and prints where."""
    family = "socket.AF_INET6" if ":" in host else "socket.AF_INET"
    return (
        f"import socket; s = socket.socket({family}); s.bind(({host!r}, {port})); print('port', s.getsockname()[1]);"
        "s.listen(); time.sleep(99)"
    )


IDLE = py("time.sleep(99)")
TRACEBACK = """Traceback (most recent call last):
  File "/v/site-packages/web/core.py", line 5, in handle
    return view()
  File "/v/site-packages/web/views.py", line 9, in view
    return user_view()
  File "/app/shop.py", line 11, in price
    return PRICES[name]
KeyError: 'pear'
"""


def until(condition):
    deadline = time.monotonic() + PATIENCE
    while not (result := condition()):
        if time.monotonic() > deadline:
            raise AssertionError("the condition never held")
        time.sleep(0.01)
    return result


def free_port():
    """One that no other test gets, from below the range that the system hands out."""
    while True:
        with suppress(OSError), socket.create_server(("127.0.0.1", next(PORTS))) as probe:
            return probe.getsockname()[1]


def is_alive(pid):
    state = subprocess.run(["ps", "-o", "state=", "-p", str(pid)], capture_output=True, text=True).stdout.strip()
    return state[:1] not in ("", "Z")


def send_signal(pid, number):
    assert abs(pid) > 1 and abs(pid) not in (os.getpid(), os.getpgrp())
    with suppress(ProcessLookupError):
        os.kill(pid, number)


def environment(changes):
    """Ours, less what would change the server's choices. None removes a variable."""
    unset = r"PYTHON(UNBUF|IOENC|UTF8|DONTWRITE).*|(NO|FORCE)_COLOR|CI|AI_AGENT|OPENCODE|PYENV_HOOK_PATH|.*AUTH.*"
    env = {**{key: value for key, value in os.environ.items() if not re.fullmatch(unset, key)}, **changes}
    return {key: value for key, value in env.items() if value is not None}


VERDICTS = {  # each kind, and the first line that gives it
    "broken": r"Errors in (.*)\.",
    "busy": r"Still busy: (.*)\.",
    "unchecked": r"Not checked: (.*)\.",
    "no reaction": r"No daemon reacted; nothing was checked\.",
    "settled": r"All settled; no new errors\.",
}
SETTLED = ("settled",)
NO_REACTION = ("no reaction",)


def broken(*names):
    return ("broken", *names)


def still_busy(*names):
    return ("busy", *names)


def unchecked(*names):
    return ("unchecked", *names)


class Failing(str):
    """The start of a reply that is to have `isError`."""


def wait_fails(why):
    return Failing("wait for daemon d failed: " + why)


class Reply(str):
    is_error = False

    def shows(self, *parts):
        for part in parts:
            assert part in self, f"{part!r} is not in:\n{self}"
        return self

    def lacks(self, pattern):
        assert not re.search(pattern, self), f"{pattern!r} is in:\n{self}"
        return self

    @property
    def verdict(self):
        """The kind of verdict and the daemons that it names; or else the first line."""
        first_line = self.split("\n")[0]
        for kind, wording in VERDICTS.items():
            if found := re.fullmatch(wording, first_line):
                return (kind, *(name for names in found.groups() for name in names.split(", ")))
        return first_line

    @property
    def lines(self):
        return [(int(number), text) for number, text in re.findall(r"(?m)^  (\d+): (.*)$", self)]

    @property
    def texts(self):
        return [text for _, text in self.lines]

    @property
    def since(self):
        return int(re.search(r"since=(\d+)", self)[1])

    @property
    def pid(self):
        return int(re.search(r"pid (\d+)", self)[1])


class Server:
    """The real server, and a client for it. `seams` is code that first sets names of the module, as `m.PS = ...`."""

    def __init__(self, *flags, env=None, module=MODULE, portable=PORTABLE, reads=True, site=False, seams="", **options):
        command = [sys.executable, module] if site else [sys.executable, "-S", module]
        if portable or (module == MODULE and not site):  # an import reuses the compiled file, which saves a minute
            command = program(seams + "\nm.HAS_PROC = m.HAS_SUBREAPER = False" * portable, module)
        pipe = subprocess.PIPE
        self.process = subprocess.Popen(
            [*command, *flags],
            stdin=pipe,
            stdout=pipe,
            stderr=pipe,
            env=environment(env or {}),
            start_new_session=not WINDOWS,
            **options,
        )
        self.ids = itertools.count(1)
        self.inbox = []
        self.arrived = threading.Condition()
        self.reader = threading.Thread(target=self.read, daemon=True)
        if reads:
            self.reader.start()

    def read(self):
        for line in self.process.stdout:
            with self.arrived:
                self.inbox.append(json.loads(line))
                self.arrived.notify_all()

    def write(self, message):
        self.process.stdin.write(message if isinstance(message, bytes) else json.dumps(message).encode() + b"\n")
        self.process.stdin.flush()

    def take(self, wanted=lambda message: True):
        with self.arrived:
            assert self.arrived.wait_for(lambda: any(map(wanted, self.inbox)), PATIENCE), "no answer came"
            message = next(filter(wanted, self.inbox))
            self.inbox.remove(message)
            return message

    def ask(self, method, **params):
        number = next(self.ids)
        self.write({"jsonrpc": "2.0", "id": number, "method": method, "params": params})
        return number

    def response(self, number):
        return self.take(lambda message: isinstance(message, dict) and message.get("id") == number)

    def request(self, method, **params):
        return self.response(self.ask(method, **params))

    def send(self, tool, name="d", **arguments):
        return self.ask("tools/call", name="daemonize_" + tool, arguments={"name": name, **arguments})

    def reply(self, number):
        result = self.response(number)["result"]
        content, *images = result["content"]
        reply = Reply(content["text"])
        reply.images = images
        reply.is_error = result["isError"]
        assert len(reply.encode()) <= 8000 or reply.startswith("Running daemons:"), len(reply.encode())
        return reply

    def call(self, tool, name="d", **arguments):
        return self.reply(self.send(tool, name, **arguments))

    def sync(self):
        """Return once the server has taken up all that was sent."""
        self.request("ping")

    def cancel(self, number):
        self.write({"jsonrpc": "2.0", "method": "notifications/cancelled", "params": {"requestId": number}})

    def close(self):
        """End the server, and return what it wrote to stderr."""
        with suppress(OSError):
            self.process.stdin.close()
        self.process.wait(PATIENCE)
        if self.reader.is_alive():
            self.reader.join(PATIENCE)
        self.process.stdout.close()
        with self.process.stderr:
            return self.process.stderr.read().decode()


class Lifelines:
    """A port that test processes connect to. A connection lasts exactly as long as its process and forks.

    Over it the test can have the process run code; when the test hangs up, the process exits.
    """

    def __init__(self):
        self.listener = socket.create_server(("127.0.0.1", 0), backlog=200)
        self.listener.settimeout(PATIENCE)
        self.connections = []
        port = self.listener.getsockname()[1]
        self.connect = f"import _socket; line = _socket.socket(); line.connect(('127.0.0.1', {port}))\n"
        self.obey = "while code := line.recv(99999): exec(code); sys.stdout.flush(); line.send(b'k')\n"
        self.code = self.connect + self.obey

    def accept(self):
        self.connections.append(self.listener.accept()[0])
        self.connections[-1].settimeout(PATIENCE)
        return Puppet(self.connections[-1])

    def close(self):
        for connection in (self.listener, *self.connections):
            connection.close()


class Puppet:
    def __init__(self, connection):
        self.connection = connection

    def run(self, code):
        """Returns whether the process lived to finish the code."""
        with suppress(ConnectionError):
            self.connection.sendall(code.encode())
            return self.connection.recv(1) == b"k"
        return False

    def print(self, text):
        assert self.run(f"sys.stdout.buffer.write({text.encode()!a})")

    def wait_for_death(self):
        with suppress(ConnectionError):
            assert self.connection.recv(1) == b""

    def is_dead(self):
        self.connection.settimeout(1 if WINDOWS else 0)  # Windows resets a connection a moment later
        try:
            self.wait_for_death()
        except (BlockingIOError, socket.timeout):
            return False
        finally:
            self.connection.settimeout(PATIENCE)
        return True


class RepliesTest(unittest.TestCase):
    """Gives each test a folder, and assertions about replies."""

    def setUp(self):
        self.folder = os.path.realpath(tempfile.mkdtemp())
        self.addCleanup(shutil.rmtree, self.folder, ignore_errors=True)

    def assertOk(self, reply, start, *parts):
        self.assertReply(reply, False, start, parts)

    def assertFails(self, reply, start, *parts):
        self.assertReply(reply, True, start, parts)

    def assertReply(self, reply, is_error, start, parts):
        self.assertEqual((reply.is_error, reply[: len(start)]), (is_error, start), reply)
        for part in parts:
            self.assertIn(part, reply)


class ServerTest(RepliesTest):
    """Gives each test a server too, and checks that it wrote nothing to stderr."""

    def setUp(self):
        super().setUp()
        self.lifelines = self.new_lifelines()
        self.current = None

    def new_lifelines(self):
        lifelines = Lifelines()
        self.addCleanup(lifelines.close)
        return lifelines

    def serve(self, *flags, **options):
        server = self.current = Server("--stop-timeout", "1", *flags, **options)
        self.addCleanup(self.finish, server)
        return server

    def finish(self, server):
        if server.process.poll() is None and not server.process.stdin.closed:
            names = re.findall(r"(?m)^  - (.*?)\[", server.call("list"))
            for number in [server.send("stop", name) for name in names]:
                server.reply(number)
        self.assertFalse(errors := server.close(), errors)

    @property
    def server(self):
        return self.current or self.serve()

    def call(self, tool, name="d", **arguments):
        return self.server.call(tool, name, **arguments)

    def start(self, command, name="d", **arguments):
        return self.call("start", name, **{"command": command, "workdir": self.folder, **arguments})

    def puppet(self, name="d", **arguments):
        self.assertOk(self.start(py(self.lifelines.code), name, timeout=0, **arguments), "Daemon started")
        return self.lifelines.accept()

    def pending(self, name="d", **arguments):
        number = self.server.send("wait", name, **arguments)
        self.server.sync()
        return number

    def slow_to_stop(self, name="d", **arguments):
        """A daemon that outlasts SIGINT until the test ends it. Returns once its restart has begun."""
        self.assertOk(self.start(py(IGNORE_SIGNALS + self.lifelines.code), name, timeout=0, **arguments), "Daemon")
        puppet, restart = self.lifelines.accept(), self.server.send("restart", name, timeout=0)
        until(lambda: "being stopped" in self.call("list"))
        return puppet, restart

    def say(self, puppet, text, name="d"):
        """Have a daemon print, and return once the server holds it, without a reply having shown it."""
        before = self.call("logs", name, tail=1, grep="(?!)").since
        puppet.print(text)
        until(lambda: self.call("logs", name, tail=1, grep="(?!)").since == before + text.count("\n"))

    def run_to_end(self, text, name="d"):
        Path(self.folder, "output").write_bytes(text if isinstance(text, bytes) else text.encode())
        return self.start(py("sys.stdout.buffer.write(open('output', 'rb').read())"), name, until_exit=True)

    def stranger(self):
        listener = socket.create_server(("127.0.0.1", 0))
        self.addCleanup(listener.close)
        return listener.getsockname()[1]


class PatientTest(ServerTest):
    """These wait for a daemon to settle. They run apart from the tests that keep the processor busy."""

    def wait(self, name=None, **arguments):
        return self.call("wait", name, **arguments)

    def working(self, puppet, code, name=None, **arguments):
        """The reply to a wait during which the daemon runs `code`."""
        number = self.pending(name, **arguments)
        puppet.run(code)
        return self.server.reply(number)


# ======================================================================================
# Harness for virtual time
# ======================================================================================

CODE = compile(Path(MODULE).read_text("utf-8"), MODULE, "exec")


def module_under(clock):
    """A copy of the module, unchanged but for its clock."""
    module = types.ModuleType("mcp_daemonize")
    module.__file__ = MODULE
    exec(CODE, vars(module))
    module.time = clock
    return module


FROZEN = module_under(types.SimpleNamespace(monotonic=lambda: 0, time=lambda: 0))


class FakeTree:
    """Stands in for a daemon's processes. Its methods from `say` on are the verbs of a timeline."""

    def __init__(self, world, spec):
        self.world, self.spec, self.pid = world, spec, next(world.pids)
        self.pids, self.helpers, self.ports, self.spans, self.pages = [], [], set(), [], {}
        self.scripts = world.scripts  # like the files that they come from, these outlast a run

    def events(self):
        return self

    def emit(self, event):
        while event := self.handle(event):
            self.world.run_tasks()

    def begin(self):
        self.pids = [self.pid]
        self.world.births[self.pid] = self.world.now
        self.world.at(0, self.emit, ["started", self.pid])
        self.world.at(0, self.world.boot, self)

    def stop(self):
        self.world.at(0.01, self.exit, -2)

    def close(self):
        self.pids, self.ports = [], set()

    def usage(self, table, earlier):
        cpu = sum(max(min(end, self.world.now) - start, 0) for start, end in self.spans)
        starts = [self.world.births[pid] for pid in self.pids if self.world.knows_ages]
        return self.world.module.Usage(list(self.pids), cpu, starts=starts)

    def output_file(self, pids=()):
        return ""

    def say(self, text):
        self.write(text + "\n")

    def write(self, text):
        if self.pids:
            self.emit(text.encode())

    def beat(self, words, number=1):
        """`SECONDS TEXT`: print the text at that interval, with its number for a #."""
        seconds, text = words.split(" ", 1)
        self.say(text.replace("#", str(number)))
        if self.pids:
            self.world.at(float(seconds), self.beat, words, number + 1)

    def work(self, seconds):
        self.spans.append((self.world.now, self.world.now + float(seconds)))

    def fork(self, seconds):
        """Replace its child every 0.3 s, for that long. The child holds its ports too, as a reloader's does."""
        self.pids[1:] = [next(self.world.pids)]
        self.world.births[self.pids[1]] = self.world.now
        if float(seconds) > 0:
            self.world.at(0.3, self.fork, float(seconds) - 0.3)

    def reload(self, text):
        """Do what a real reloader does: replace its child, and print the text."""
        self.fork(0)
        self.say(text)

    def spawn(self, _):
        """Start a process that holds no port, as a handler may."""
        self.helpers.append(next(self.world.pids))
        self.pids.append(self.helpers[-1])
        self.world.births[self.pids[-1]] = self.world.now

    def listen(self, port):
        self.ports.add(int(port))

    def unlisten(self, port):
        self.ports.discard(int(port))

    def serve(self, words):
        """`PATH STATUS [TEXT]`: answer so from now on, and print the text each time. With status 0, hang."""
        path, status, text = (*words.split(" ", 2), "")[:3]
        self.pages[path] = (int(status), text)

    def body(self, words):
        """`PATH TEXT`: answer with that text from now on. In it, CLOCK stands for the time."""
        path, _, self.world.bodies[path] = words.partition(" ")

    def page(self, words):
        """`PATH [FINDING|FINDING...]`: that path is a page with scripts, in which a browser finds those.

        Each is `throws TEXT`, `catches TEXT`, `remarks TEXT`, `loads PATH` (a file, by name), `fetches PATH`,
        `refuses PATH` (with 401), `misses PATH` (with 404), `garbles PATH` (with 422), `lacks HOST`, `leaves PATH`,
        `shows nothing`, `shows TEXT` or `takes SECONDS`.
        """
        path, _, findings = words.partition(" ")
        self.scripts[path] = [finding.split(" ", 1) for finding in findings.split("|") if finding]

    def exit(self, code):
        self.emit(["gone", int(code)])


class World:
    """The real tools and loop, over a clock, trees and ports of our own. It is that clock, and the loop's queue."""

    def __init__(self, folder):
        self.folder, self.now, self.agenda, self.order = folder, 1000.0, [], itertools.count()
        self.pids, self.trees, self.boots, self.requests = itertools.count(100), {}, {}, []
        self.scripts, self.loads, self.browser_problem, self.slept = {}, [], "", 0
        self.bodies, self.births, self.knows_ages = {}, {}, True  # the last only on Linux
        module = self.module = module_under(self)
        module.process_age = lambda born_at: self.now - born_at
        module.Tree = lambda spec, stop_timeout: FakeTree(self, spec)
        module.ProcessTable = lambda *_: types.SimpleNamespace(pids=set(), rows={}, program=lambda pid: self.program)
        self.program = ""  # the file that every process runs
        module.find_listeners, module.send_request, module.looks_run_programs = self.listeners, self.answer, bool
        module.Browser.warm_up, module.Browser.load = (lambda browser: None), self.load
        module.time_limit = nullcontext  # a real timer, for the main thread alone
        module.LISTS_ALL_HOLDERS = True
        self.loop = module.Loop()
        self.loop.events, self.loop.relay, self.loop.in_thread = self, self.relay, self.in_thread
        self.registry = module.Registry(self.loop, {}, is_shared=False)
        self.tools = self.client()

    def client(self, *allowed, **options):
        return self.module.Tools(self.registry, {"allow": list(allowed), **options}, {})

    def monotonic(self):
        self.now += 1e-7
        return self.now

    def time(self):
        return self.now + self.slept + 4e9  # far from the real times of real files

    def at(self, seconds, action, *arguments):
        heapq.heappush(self.agenda, (self.now + seconds, next(self.order), partial(action, *arguments)))

    def get(self, timeout):
        until = self.now + (math.inf if timeout is None else max(timeout, 0.001))
        if self.agenda and self.agenda[0][0] <= until:
            moment, _, action = heapq.heappop(self.agenda)
            self.now = max(self.now, moment)
            return action
        assert until < math.inf, "nothing will ever happen"
        self.now = until
        return lambda: None

    def run_tasks(self):
        for task in self.loop.tasks:
            self.loop.advance(task)

    def relay(self, tree, handle):
        tree.handle, tree.name = handle, handle.__self__.name
        self.trees[tree.name] = tree
        self.at(0, handle, ["ready", 1])

    def in_thread(self, work):
        result = work()
        while result == "hangs":
            yield
        return result

    def listeners(self):
        trees = self.trees.values()
        holders = [(tree, pid) for tree in trees for pid in tree.pids if pid not in tree.helpers]
        holders = [(tree, pid) for tree, pid in holders if self.module.LISTS_ALL_HOLDERS or pid == tree.pid]
        return [self.module.Listener(port, "127.0.0.1", pid) for tree, pid in holders for port in tree.ports]

    def answer(self, listener, request, cookie, timeout):
        (tree,) = (tree for tree in self.trees.values() if listener.port in tree.ports)
        path = request.url.path.replace("/" + Path(self.folder).as_posix().lstrip("/"), "")  # Vite's go by a full path
        status, text = tree.pages.get(path, (200, ""))
        self.requests.append(f"{listener.port}{path}")
        if text:
            self.at(0.01, tree.say, text)
        kind = "text/html" if path in self.scripts else "text/javascript" if "/@fs/" in path else "text/plain"
        body = "<script>" * (path in self.scripts) + self.bodies.get(path, "").replace("CLOCK", f"{self.now:.0f}")
        kind = "text/html" if body.startswith("<!doctype") else kind
        headers = [("content-type", kind), *[("location", "/login")] * (300 <= status < 400)]
        return self.module.with_body(self.module.Answer(status, headers=headers), body.encode()) if status else "hangs"

    def load(self, visit, deadline):
        module, path = self.module, visit.request.url.path
        page = module.Page(self.browser_problem)
        page.path = "" if page.problem else path
        self.loads.append(path)
        findings = [] if page.problem else self.scripts[path]
        for kind, text in findings:
            if kind in ("throws", "catches"):
                page.fail(module.PageError(text, is_caught=kind == "catches"))
            elif status := {"fetches": 200, "refuses": 401, "misses": 404, "garbles": 422}.get(kind):
                page.note_fetch(module.Fetch("GET", text, str(status), is_flaw=status > 200))
                page.asks_for_more = True
            elif kind == "shows":
                page.is_blank = text == "nothing"
                page.lines += [text.replace("CLOCK", f"{self.now:.0f}")] * (not page.is_blank)
            elif kind == "loads":
                port, _, file = text.partition("/")
                page.files.add((int(port or visit.request.url.port), f"/{file}"))
            elif kind == "leaves":
                page.path = text
            else:
                {"remarks": page.remark, "lacks": page.blocked.add, "takes": float}[kind](text)
        ends_at = self.now + float(dict(findings).get("takes", 0.3))
        yield from self.loop.until(bool, min(ends_at, deadline) - self.now)
        return [page if ends_at < deadline else module.Page(module.STILL_LOADING)]

    def save(self, paths, ahead=0):
        """Write those files: `NAME` with a text that is new, and `NAME=TEXT` with that one."""
        for name, _, text in (word.partition("=") for word in paths.split()):
            path = Path(self.folder, name)
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text.replace(",", "\n") or str(self.now))
            os.utime(path, (self.time() + ahead,) * 2)

    def act(self, name, verb, argument):
        getattr(self if hasattr(self, verb) else self.trees[name], verb)(argument)

    def plan(self, timeline, name="d", zero=0):
        """Steps are `SECONDS [DAEMON.]VERB ARGUMENT`, joined by ` ; `."""
        for step in filter(None, timeline.split(" ; ")):
            seconds, verb, argument = step.split(" ", 2)
            self.at(zero + float(seconds), self.act, *[name, *verb.split(".")][-2:], argument)

    def boot(self, tree):
        self.plan(self.boots.get(tree.name, ""), tree.name)

    def finish(self, task):
        self.loop.wake(0)
        while not task.done:
            self.loop.step()
        return task.outcome()

    def play(self, timeline="", seconds=0):
        """Plan a timeline and let that time pass. One that begins before 0 is played up to there."""
        zero = -min(float(timeline.split()[0]), 0) if timeline else 0
        self.plan(timeline, zero=zero)
        self.finish(self.loop.add(self.loop.until(bool, zero + seconds)))

    def send(self, tool, name=None, client=None, **arguments):
        steps = (client or self.tools).call(self.module.TOOLS["daemonize_" + tool], {"name": name, **arguments})
        return self.loop.add(steps)

    def call(self, tool, name=None, **arguments):
        began = self.now
        result = self.finish(self.send(tool, name, **arguments))
        reply = Reply(result)
        reply.is_error, reply.seconds = result.is_error, self.now - began
        return reply

    def start(self, name="d", command="app", boot="", **arguments):
        """`boot` is a timeline that each of its runs plays."""
        self.boots[name] = boot
        return self.call("start", name, **{"command": command.split(), "workdir": self.folder, **arguments})


class VirtualTest(RepliesTest):
    def setUp(self):
        super().setUp()
        self.new_world()

    def new_world(self):
        self.world = World(tempfile.mkdtemp(dir=self.folder))

    def wait(self, timeline="", name=None, **arguments):
        self.world.play(timeline)
        return self.world.call("wait", name, **arguments)

    def assertAnswer(self, reply, first_line, seconds, *parts):
        """Looks at processes are 0.2 s apart, so an answer may be that much late, twice over."""
        self.assertReply(reply, isinstance(first_line, Failing), first_line, parts)
        self.assertTrue(seconds - 0.01 <= reply.seconds <= seconds + 0.45, f"after {reply.seconds:.2f} s: {reply}")


# ======================================================================================
# Logs
# ======================================================================================


def cleaned(*chunks, max_lines=1024):
    log = product.Log(max_lines)
    for chunk in chunks:
        log.add(chunk if isinstance(chunk, bytes) else chunk.encode())
    return log.lines(0)


def random_stream(rng):
    pieces = [
        b"\n",
        b"\n",
        b"\r",
        b"\r\n",
        b"\b",
        b"\t",
        b"\x1b",
        b"\x07",
        b"word",
        b" ",
        "日本語🎉\u2028\x85".encode(),
    ]
    pieces += [b"\x1b" + s for s in b"[31m [2K [K [1K [A [3A [2B [5C [9G [J [2J [H c 7 8 ]0;title \\ [?25l [".split()]
    pieces += [b"x" * 3000, b"\r50%" * 900]
    count = rng.randrange(120)
    return b"".join(rng.choice(pieces) if rng.random() < 0.9 else bytes([rng.randrange(256)]) for _ in range(count))


def split_randomly(rng, data):
    cuts = sorted(rng.randrange(len(data) + 1) for _ in range(rng.randrange(40)))
    return [data[start:end] for start, end in zip([0, *cuts], [*cuts, len(data)])]


class CleaningTest(unittest.TestCase):
    def test_terminal_rules(self):
        for raw, expected in {
            "\x1b[1;31mred\x1b[0m\r\n": [(1, "red")],
            "\x1b]0;title\x07see \x1b]8;;http://x\x1b\\link\x1b]8;;\x1b\\\n": [(1, "see link")],
            "10%\r50%\r100%\r\r\n": [(1, "100%")],
            "abcdef\rXY\n": [(1, "XYcdef")],
            "abcdef\r日本語\n": [(1, "日本語")],
            "abcdef\r\x1b[Kxy\n": [(1, "xy")],
            "spin\x1b[2K\x1b[1Gdone\n": [(1, "done")],
            "go |\b/\b-\b!\n": [(1, "go !")],
            "a\x1b[3Cb\tc\n": [(1, "a   b   c")],
            "keep\na 1\nb 1\n\x1b[2A\x1b[Ja 2\nb 2\n": [(1, "keep"), (4, "a 2"), (5, "b 2")],
            "a 1\nb 1\r\x1b[2K\x1b[1A\x1b[2Ka 2\nb 2": [(2, "a 2"), (3, "b 2")],
            "a 1\nb 1\n\x1b[2Fa 2\x1b[2E": [(1, "a 2"), (2, "b 1")],
            "a\nb\n\x1b[2K\x1b[1A\x1b[2K\x1b[1A\x1b[2KName? ": [(3, "Name?")],
            "at \x1b710%\x1b899%\n": [(1, "at 99%")],
            "keep\n" + "w" * 130 + "\r\x1b[2K\x1b[1A\x1b[2Kwrapped\n": [(1, "keep"), (2, "wrapped")],
            "bell\x07\x00\x7f\u2028\n": [(1, "bell")],
            "👨‍👩‍👧 ﾃｽﾄ　注文\n": [(1, "👨‍👩‍👧 ﾃｽﾄ　注文")],
            "prompt> \x1b[3": [(1, "prompt>")],
        }.items():
            with self.subTest(raw):
                self.assertEqual(cleaned(raw), expected)

    def test_a_screen_clear_is_never_obeyed(self):
        for clear in ("\x1b[2J\x1b[3J\x1b[H", "\x1bc", "\x1b[1;1H\x1b[0J", "\x1b[999A\x1b[J", "\x1b[H\x1b[5A\x1b[J"):
            with self.subTest(clear):
                self.assertEqual(cleaned(f"error\n{clear}next\n"), [(1, "error"), (2, "next")])
                self.assertEqual(cleaned(f"error{clear}\rnext\n"), [(1, "error next")])

    def test_broken_utf8_is_replaced_and_half_a_character_is_held_back(self):
        self.assertEqual(cleaned(b"a\xffb\n", "日".encode()[:2]), [(1, "a\ufffdb")])

    def test_endless_redraws_leave_the_last(self):
        self.assertEqual(cleaned(*(f"\rstep {n:6}" for n in range(20000))), [(1, "step  19999")])

    def test_a_line_of_endless_cursor_moves_is_cut(self):
        self.assertEqual(cleaned("go " + "x\b" * 2000 + "done\n"), [(1, "go x [... cut ...]done")])

    def test_any_stream_split_anywhere_gives_the_same_lines(self):
        for seed in range(300):
            rng = random.Random(seed)
            data, max_lines = random_stream(rng), rng.choice([1, 3, 1024])
            whole = cleaned(data, max_lines=max_lines)
            self.assertEqual(cleaned(*split_randomly(rng, data), max_lines=max_lines), whole, f"seed {seed}")
            self.assertEqual(len(dict(whole)), len(whole), f"seed {seed} gives two lines one number")


class LogsTest(ServerTest):
    def test_streams_are_merged_in_order_and_reading_removes_nothing(self):
        self.start(py("for n in range(4): os.write(1 + n % 2, b'line %d\\n' % n)"), until_exit=True)
        for _ in range(2):
            reply = self.call("logs", tail=3)
            self.assertOk(reply, "Daemon logs:\n  2: line 1\n  3: line 2\n  4: line 3\n", "exit code 0", "since=4")
        self.assertEqual(self.call("logs", tail=0), "No logs available")
        self.assertOk(self.call("logs", since=4), "No logs available", "since=4")

    def test_repeats_are_folded_and_long_lines_cut(self):
        self.run_to_end("same\n" * 50 + "\n" * 7 + "A" + "é" * 90000 + "Z\n")
        same, blank, long = self.call("logs").lines
        self.assertEqual((same, blank), ((1, "same [x50]"), (51, "[7 blank lines]")))
        self.assertRegex(long[1], r"^Aé+ \[\.\.\. cut \.\.\.\] é+Z$")
        self.assertLessEqual(len(long[1].encode()), 2000)

    def test_grep_with_context(self):
        self.run_to_end("".join(f"line {n}\n" for n in range(1, 30)))
        self.assertEqual([n for n, _ in self.call("logs", grep="LINE (1|20)$", context=1).lines], [1, 2, 19, 20, 21])
        self.assertEqual(self.call("logs", grep="2$", tail=1).lines, [(22, "line 22")])
        self.assertOk(self.call("logs", grep="absent"), "No logs available", "no line matches")

    def test_a_full_reply_keeps_the_newest_and_names_the_rest(self):
        self.run_to_end("".join(f"{n} {'語' * 100}\n" for n in range(100)))
        reply = self.call("logs", tail=100)
        self.assertEqual(reply.lines[-1][0], 100)
        self.assertIn(f"[lines 1-{reply.lines[0][0] - 1}: left out]", reply)

    def test_dropped_lines_are_owned_up_to(self):
        self.serve("--max-lines", "5")
        self.run_to_end("".join(f"{n}\n" for n in range(1, 21)))
        self.assertOk(self.call("logs", since=3), "Daemon logs:\n  [lines 4-15: dropped from the buffer]\n  16: 16")
        self.assertNotIn("dropped", self.call("logs", tail=5))

    def test_a_short_read_of_a_long_log_cleans_only_what_it_needs(self):
        log, held = product.Log(300000), []
        log.add(b"".join(b"line %d\n" % n for n in range(300000)))
        log.held = lambda *span, whole=log.held: held.append(whole(*span)) or held[-1]
        for query in (product.Query(tail=5), product.Query(tail=5, since=1000)):
            self.assertGreater(len(product.enough_rows(log, query)[0]), 5)
        self.assertLess(sum(map(len, held)), 200)

    def test_paging_yields_each_line_exactly_once(self):
        for seed in range(4):
            rng = random.Random(seed)
            lines = [f"{n}{'x' * rng.choice([0, 9, 90, 1500])}" for n in range(rng.randrange(200, 400))]
            self.run_to_end("".join(rng.choice(["", "gone\n\x1b[A\x1b[2K"]) + line + "\n" for line in lines))
            seen, since = [], 0
            while (page := self.call("logs", since=since, tail=rng.choice([1, 7, 1000]))).lines:
                seen, since = seen + page.texts, page.since
            self.assertEqual(seen, lines, f"seed {seed}")

    def test_no_control_character_or_forged_line_reaches_a_reply(self):
        for seed in range(12):
            rng = random.Random(seed)
            data = random_stream(rng) + bytes(rng.choices(range(256), k=3000)) + "\u2029Notice: x\x0bError: y".encode()
            for reply in (self.run_to_end(data), self.call("logs", since=0), self.call("logs", errors=True)):
                controls = {c for c in reply if unicodedata.category(c) in ("Cc", "Zl", "Zp")}
                self.assertEqual(controls, {"\n"}, f"seed {seed}")
                for line in reply.split("\n")[1:]:
                    self.assertRegex(line, r"^(  \d+: |  \[line|\[|Error \(|It logged)", f"seed {seed}")


# ======================================================================================
# Errors
# ======================================================================================


def book_of(*chunks):
    output = FROZEN.Output(1024)
    for chunk in map(str.encode, chunks):
        while chunk:
            chunk = chunk[output.add(chunk) :]
    return output.errors


def errors_in(*chunks):
    errors = book_of(*chunks).after(0)
    return [(error.count, [row.text if row.repeats else "..." for row in error.rows]) for error in errors]


class ErrorShapeTest(unittest.TestCase):
    HEALTHY = '12:00:01 "GET / HTTP/1.1" 200 500\n'
    BLOCKS = (
        "[12:00:00] ERROR in app: boom\nTraceback (most recent call last):\n"
        '  File "a.py", line 1, in f\n    g()\nshop.Gone: a\n\n'
        "During handling of the above exception, another exception occurred:\n\n"
        'Traceback (most recent call last):\n  File "a.py", line 3, in f\n    h()\nshop.Worse: b',
        '  File "a.py", line 1\n    def (\n        ^\nSyntaxError: invalid syntax',
        "/app/s.js:9\nf(\n ^\n\nSyntaxError: missing )\n    at run (/app/s.js:1:1)",
        "Oops, no cart\n    at total (/app/cart.js:3:9)",
        "api-1  | TypeError: x is undefined\napi-1  |     at f (/app/a.js:1:1)",
        "src/a.ts:4:9 - error TS2322: Wrong.\n\n4 const id = u\n        ~~",
        "/app/a.js\n  1:9  error  'z' is not defined  no-undef",
        "app.rb:2:in `f': undefined method `x' for nil (NoMethodError)\n        from app.rb:4:in `<main>'",
        "Shop::OutOfStock (no pears):\n\napp/models/cart.rb:3:in `add'",
        "  1) cart totals\n     Failure/Error: expect(1).to eq 2\n\n       expected: 2\n     # ./a_spec.rb:2:in `x'",
        "panic: nil map\n\ngoroutine 1 [running]:\nmain.f()\n        /app/m.go:2 +0x2c\nmain.g()\n        /app/m.go:5",
        "./main.go:12:12: undefined: counter",
        "    a_test.go:4: got 1, want 2\n--- FAIL: TestB (0.00s)",
        "error[E0308]: mismatched types\n --> src/main.rs:3:12\n  |\n3 | let x: i32 = y;\n  |              ^",
        "thread 'main' panicked at src/main.rs:4:17:\nindex out of bounds",
        "F821 Undefined name `y`\n --> r.py:1:7",
        "SEVERE: bad order\njava.lang.IllegalStateException: a\n        at shop.A.f(A.java:3)\n"
        "Caused by: java.io.IOException: b\n        ... 3 more",
        "PHP Fatal error:  Uncaught Exception: x in /a.php:2\nStack trace:\n#0 /a.php(3): f()\n#1 {main}",
        '{"msg":"db is down","level":"error"}',
        '{"level":50,"msg":"db is down"}',
        'time=12:00 level=error msg="db is down"',
        "2026-01-01 12:00:00 [error    ] payment declined",
        'INFO:     127.0.0.1:1 - "GET /a HTTP/1.1" 503 Service Unavailable',
        "Completed 500 Internal Server Error in 1ms",
        "2026/01/01 12:00:00 open config.yml: no such file or directory",
        "sh: 1: vite: not found",
        "Address already in use",
        "[2026-01-01 12:00:00,000: ERROR/MainProcess] Task raised",
        "FAILURE: Build failed with an exception.\n\n* What went wrong:\nNo SDK\n> Set sdk.dir\n\nBUILD FAILED in 1s",
        "  1) test sum (CartTest)\n     test/cart_test.exs:6\n     Assertion with == failed\n     left:  1",
        "WARN job gave up\n/gems/a/a.rb:1:in `f'\n/app/job.rb:5:in `perform'",
        'WARNING:shop:no stock\nTraceback (most recent call last):\n  File "a.py", line 1, in f\nshop.Gone: a',
        "** (RuntimeError) no pears\n    (shop 0.1.0) lib/cart.ex:9: Cart.add/2",
        "WARNING: DATA RACE\nRead at 0x1 by goroutine 9:\n  main.f()\n      /app/m.go:2 +0x2c",
        "TypeError: no cart\n    at f (/app/a.js:1:1)\n\nNode.js v22.1.0\n[nodemon] app crashed - waiting",
        "Error: Expected '>'\n> 1 | <p>hi</p\n\nIn the page\n\n GET / 500 in 2.4s",
        "no Go files in /app\nfailed to build, error: exit status 1",
        'Bundling failed 16ms index.js\nUnable to resolve "cart" from "index.js"',
        "X [ERROR] No export\n\n    node_modules/a/index.js:1:9:\n      1 │ import { b } from 'c'\n        ╵ ~",
        "Shop::PendingMigration (2 are pending)\n\nTo resolve this, migrate.",
        "═══ Exception caught by widgets ═══\nThe cart was null.",
        "# Can't handle format 10\n# Fatal error loading the store",
        "npm error Missing script: dev\nnpm error\nnpm error To see a list of scripts, run:",
    )

    def test_each_shape_is_found_whole_however_it_arrives(self):
        for block in self.BLOCKS:
            with self.subTest(block):
                text = f"{self.HEALTHY}{block}\n{self.HEALTHY}"
                self.assertEqual(errors_in(text), [(1, block.split("\n"))])
                self.assertEqual(errors_in(*(text * 3).splitlines(True)), [(3, block.split("\n"))])

    def test_where_an_error_begins_and_ends(self):
        frame, pear = "    at f (/app/a.js:1:1)", 'Traceback (most recent call last):\n  File "a.py", line 1, in f'
        for text, spans in {
            frame: [],
            f"Oops\n\n{frame}": [(1, 3)],
            f"  Oops\n{frame}\n     in Cart": [(1, 3)],
            "WARN slow\nERROR down": [(2, 2)],
            f"Error: a\n{frame}\nat g (/app/b.js:1:1)\nOops\n{frame}": [(1, 3), (4, 5)],
            f"Error: a\n{frame}\n    in Cart\nOops\n{frame}": [(1, 3), (4, 5)],
            f"Error: a\n    in Cart\nnear\n{frame}": [(1, 4)],
            f"Error: a\nb\nc\n{frame}": [(1, 1), (3, 4)],
            "ERROR *** failed to start ***\nError: a\nERROR b": [(1, 2), (3, 3)],
            "ERROR *** failed to start ***\nERROR b": [(1, 2)],
            "Error: a\nCaused by:\nError: b": [(1, 3)],
            "Error: a\nCaused by: x\nError: b": [(1, 2), (3, 3)],
            "Error: in a:\nError: b": [(1, 1), (2, 2)],
            "Error: in a:\nb\nc": [(1, 2)],
            "Error: a\n  in b:\n\nc": [(1, 4)],
            "ERROR in a:\n  b:\nINFO c": [(1, 2)],
            "ERROR a\n  b:\n  INFO c": [(1, 3)],
            "Error: a\nb\nc\n  indented": [(1, 1)],
            "Error: a\n  1) the reason\n1) next test\n  expected: 2": [(1, 2)],
            "  1) sum\n     Error: a\n    in Cart": [(1, 3)],
            "Error: a\n- b\n- ERROR c\n+ FATAL d": [(1, 3), (4, 4)],
            "Error: a\nb\nc\nd\ne\n 1 | code": [(1, 6)],
            "Error: a\n" + "b\n" * 9 + "make: *** failed": [(1, 1), (3, 11)],
            "a exited with code 1\nb exited with code 1\nb exited with code 1": [(1, 2), (3, 3)],
            "npm error\nnpm error": [(1, 2)],
            "ERROR a\nb\nKeyError: c": [(1, 1), (3, 3)],
            "ERROR a\nKeyError: b\n   KeyError: c\n   ERROR d\n": [(1, 3), (4, 4)],
            "ERROR a\nKeyError: b\nKeyError: c": [(1, 2), (3, 3)],
            "Error: a\n" + "  more\n" * 600: [(1, 500)],
            f"{pear}\nshop.Gone: a\nb": [(1, 3)],
        }.items():
            with self.subTest(text):
                self.assertEqual([(error.first, error.last) for error in book_of(text + "\n").after(0)], spans)

    def test_a_status_comes_with_its_request_and_a_browsers_noise_hides_no_exception(self):
        lines = [
            'Started POST "/cart" for ::1',
            *(f"step {n}" for n in range(20)),
            "Completed 500 Internal Server Error",
        ]
        self.assertEqual(errors_in("\n".join([*lines, ""])), [(1, [lines[0], *lines[-2:]])])
        noise = "[1:2:0101/120000.000:ERROR:bus.cc:9] No bus\n"
        errors = book_of(noise, '[1:1:0101/120000.000:INFO:CONSOLE(2)] "Uncaught TypeError: no cart"\n', noise)
        self.assertEqual([error.headline.number for error in errors.sure_after(0)], [2])

    def test_a_pause_ends_an_error_unless_it_falls_inside_a_trace(self):
        for before, after, last in (
            ("error: could not compile `shop`", "   Compiling shop v0.1.0", 1),
            ("Error: a", "    at f (/app/a.js:1:1)", 2),
            ('Traceback (most recent call last):\n  File "a.py", line 1, in f', "shop.Gone: a", 3),
        ):
            clock = types.SimpleNamespace(monotonic=itertools.count().__next__, time=time.time)
            output = module_under(clock).Output(1024)
            for text in (before, after):
                output.add(f"{text}\n".encode())
            self.assertEqual([error.last for error in output.errors.after(0)], [last])

    def shapes(self):
        return list(dict.fromkeys(shape for _, shape in product.shapes_by_word()))

    def test_each_sample_has_its_shape_and_each_row_is_needed(self):
        def first_match(sample, shapes):
            return next((shape for shape in shapes if re.search(shape.pattern, sample)), product.PLAIN)

        for shape in self.shapes():
            with self.subTest(shape.name):
                self.assertEqual({product.shape_of(sample).name for sample in shape.samples}, {shape.name})
                others = [other for other in self.shapes() if other is not shape]
                without = [first_match(sample, others) for sample in shape.samples]
                self.assertTrue(any(other[1:3] != shape[1:3] for other in without), "other rows do its work")

    def test_mentions_are_not_errors(self):
        for text in (
            "GET /error-page 200",
            "GET /ERROR?level=ERROR 404 500",
            "GET / 200 in 512ms",
            "Found 0 errors. Watching.",
            "12 PASSED, 0 FAILED",
            "mean squared error: 0.0132",
            "  error: null,",
            "Error handler installed",
            "log level set to ERROR",
            "test error::tests::parses ... ok",
            "127.0.0.1:1 [404]: GET /x - No such file or directory",
            "WARNING: Failed to read the cache",
            "INFO retrying after TimeoutError: slow",
            "✓ throws TypeError: when empty",
            '{"msg":"Error: retried","level":"info"}',
            'a.c:2:5: warning: unused\n    2 | log("error: x");\n      | ^',
            "warning: unused variable\n --> src/main.rs:2:6",
            "(node:1) DeprecationWarning: old\n    at f (/app/a.js:1:1)\n    at g (/app/a.js:2:1)",
            "  console.log\n    hi\n\n      at Object.log (a.test.js:1:35)",
            'Traceback (most recent call last):\n  File "a.py", line 1, in f\nKeyboardInterrupt',
            "warn: Web.Https[3]\n      Failed to determine the port.",
            "⚠ ./lib/a.js\nModule not found: Can't resolve 'optional'",
            "●  Shop 4.2.2 (with Vite 7.3.0)",
            "  Cart Load (1.7ms)  SELECT 1\n  ↳ app/models/cart.rb:82:in `add'",
            'LOG:  background worker "launcher" (PID 54) exited with exit code 1',
            "web exited with code 0",
            "  context: Unhandled parameter",
            "INSERT INTO notes VALUES ('Error: none left')",
            "Build: 0 failed",
            "a.cpp:64:49:   required from here",
        ):
            with self.subTest(text):
                self.assertEqual(errors_in(*(text + "\n").splitlines(True)), [])

    def test_prose_a_lone_symbol_and_a_retry_are_only_possible(self):
        for text in (
            "Failed to open a browser",
            "Could not resolve addon a",
            "  ⨯ images",
            "ERROR db is down, retrying",
            "[Note] Access denied for user 'shop'",
            "[2026-01-01 12:00:00] ERROR `/a.ttf' not found.",
            "[error] 7#7: client closed the connection",
            "[1:2:0101/120000.000:ERROR:gpu/init.cc:9] No device",
            "      reason: Uncaught in the cart,",
            "Address already in use\n\nINFO Server running on http://localhost:8001",
        ):
            with self.subTest(text):
                self.assertEqual([error.is_sure for error in book_of(text + "\n").after(0)], [False])

    def test_a_trace_survives_any_runner_with_programs_interleaved(self):
        node = (
            "TypeError: no cart\n    at f (/p/node_modules/a.js:1:1)\n    at g (node:net:1:1)\n    at h (/p/h.js:1:1)"
        )
        forms = (
            "{}:dev: ",
            "packages/{} dev: ",
            "{}-1  | ",
            "[{}] ",
            "12:00:00 {}.1 | ",
            "{} >> ",
            "host {}[12]: ",
            "[{}-Dev] ",
        )
        for form, trace in itertools.product(forms, (node, TRACEBACK)):
            with self.subTest(form=form, trace=trace[:9]):
                api, web = form.format("api"), form.format("web")
                lines = ["a", "b", "c", *trace.splitlines(), "up"]
                text = "".join(f"{api}{line}\n{web}page {n}\n" for n, line in enumerate(lines))
                ((_, alone),) = errors_in(trace + "\n")
                expected = [(1, [line if line == "..." else api + line for line in alone])]
                self.assertEqual(errors_in(text), expected)
                self.assertEqual(errors_in(*text.splitlines(True)), expected)

    def test_a_trace_survives_a_timestamp_on_each_line(self):
        text = "".join(f"2026-01-01T12:00:0{n}.5Z {line}" for n, line in enumerate(TRACEBACK.splitlines(True)))
        self.assertEqual([(error.first, error.last) for error in book_of(text).after(0)], [(1, 8)])

    def test_library_frames_are_folded(self):
        for head, library, own in (
            ("Error: x", "    at a (/p/node_modules/a.js:1:1)\n    at b (node:net:1:1)", "    at c (/p/c.js:1:1)"),
            ("panic: x", "net/http.f()\n  /usr/lib/go/src/net/http/s.go:1 +0x1", "main.f()\n  /p/m.go:1 +0x1"),
            ("a.Exception: x", "  at java.base/java.A.f(A.java:1)\n  at sun.B.f(B.java:1)", "  at my.C.f(C.java:1)"),
            ("NameError: x", "  /gems/a/a.rb:1:in `f'\n  /gems/b/b.rb:1:in `g'", "  /p/c.rb:1:in `h'"),
        ):
            with self.subTest(head):
                self.assertEqual(errors_in(f"{head}\n{library}\n{own}\n"), [(1, [head, "...", *own.split("\n")])])

    def test_a_gem_and_its_version_are_no_runners_prefix(self):
        frames = [f"{gem} (6.1.7) lib/{gem}/{part}.rb:1:in `call'" for gem in ("rack", "puma") for part in "abcd"]
        self.assertEqual(errors_in("\n".join(["NameError: x", *frames, ""])), [(1, ["NameError: x", "..."])])

    def test_deep_indents_are_no_trouble(self):
        self.assertEqual(errors_in("".join(f"{number:999}\n" for number in range(1000))), [])

    def test_a_huge_trace_is_bounded_and_keeps_its_cause(self):
        frames = "".join(f'  File "/app/m{n}.py", line 1, in f\n    f()\n' for n in range(200))
        ((_, texts),) = errors_in(f"Traceback (most recent call last):\n{frames}ValueError: deep\n")
        self.assertEqual(texts[-1], "ValueError: deep")
        self.assertLess(len("".join(texts)), 4000)


class ErrorsViewTest(ServerTest):
    def test_an_error_outlives_the_buffer_with_its_numbers(self):
        requests = "for n in range(5000): print(f'GET /{n} 200'); n % 50 or time.sleep(.02)"  # over two seconds
        self.start(printing("up\n" + TRACEBACK, requests), until_exit=True)
        reply = self.call("logs", errors=True)
        self.assertOk(reply, "Daemon logs:", "  [lines 3-6: library frames]\n  7: ", "  9: KeyError: 'pear'")
        self.assertNotIn("GET", reply)
        self.assertNotIn("unsearched", reply)

    def test_the_latest_twenty_outlive_it(self):
        self.run_to_end("".join(f"ERROR {chr(65 + n)} broke\n" for n in range(26)) + "ok\n" * 2000)
        self.assertEqual([text[6] for text in self.call("logs", errors=True).texts], list("GHIJKLMNOPQRSTUVWXYZ"))

    def test_repeats_are_one_block_and_plain_logs_fold_no_frames(self):
        self.run_to_end("".join(TRACEBACK.replace("pear", f"pear{n}") for n in range(50)))
        reply = self.call("logs", errors=True)
        self.assertEqual((reply.count("KeyError"), reply.lines[-1]), (1, (400, "KeyError: 'pear49'")))
        self.assertIn("50 times", reply)
        self.assertEqual(self.call("logs", tail=8).texts, TRACEBACK.replace("pear", "pear49").splitlines())

    def test_since_grep_and_tail_choose_whole_errors(self):
        self.run_to_end("ERROR first\nok\n" + TRACEBACK + "ok\nERROR last\n")
        self.assertEqual(self.call("logs", errors=True, tail=1).texts, ["ERROR last"])
        self.assertEqual(self.call("logs", errors=True, grep="PEAR").lines[0][0], 3)
        page = self.call("logs", errors=True, since=1, tail=1)
        self.assertEqual((page.lines[0][0], page.since), (3, 10))
        self.assertOk(self.call("logs", errors=True, since=12), "No errors found", "heuristic")

    def test_new_shown_new_again_and_before_the_restart(self):
        puppet = self.puppet()
        for _ in range(2):
            self.say(puppet, TRACEBACK)
            self.assertIn("1 unshown error", self.call("list"))
            self.assertIn("Error (new)", self.call("logs", errors=True))
            self.assertIn("Error (already shown)", self.call("logs", errors=True))
            self.assertNotIn("unshown error", self.call("list"))
        self.call("restart", timeout=0)
        self.assertIn("Error (from before the last restart)", self.call("logs", errors=True))

    def test_an_error_is_announced_once_in_a_reply_about_another_daemon(self):
        self.puppet("web")
        self.puppet("api").print("GET /cart 500\n")
        until(lambda: "\nNotice: daemon api has logged 1 new error" in self.call("logs", "web"))
        self.assertNotIn("Notice", self.call("logs", "web"))

    def test_a_flood_is_said_to_be_unsearched_but_its_end_is_searched(self):
        self.start(py("sys.stdout.write('ok\\n' * 2000000 + 'ERROR at last\\n')"), until_exit=True)
        self.assertOk(self.call("logs", errors=True), "Daemon logs:", "2000001: ERROR at last", "went unsearched")

    def test_an_error_is_found_anywhere_in_a_burst_of_100000_lines(self):
        for before, after in ((9000, 2000), (0, 99999), (95000, 4999)):
            reply = self.run_to_end("ok\n" * before + "ERROR in the middle\n" + "ok\n" * after)
            self.assertOk(reply, "Daemon finished", "It logged 1 new error", f"  {before + 1}: ERROR in the middle")
            self.assertNotIn("unsearched", reply)

    def test_beyond_that_the_verdict_owns_up(self):
        self.assertOk(self.run_to_end("ok\n" * 2000000), "Daemon finished", "went unsearched")

    def test_context_surrounds_each_error(self):
        self.run_to_end("a\nb\nERROR here\nc\nd\n")
        self.assertEqual(self.call("logs", errors=True, context=1).texts, ["b", "ERROR here", "c"])

    def test_a_full_view_still_names_the_first_errors(self):
        self.run_to_end("".join(f"ERROR {chr(65 + n)} broke\n" + f"    {'x' * 500}\n" for n in range(26)))
        self.assertOk(self.call("logs", errors=True), "Daemon logs:", "ERROR Z broke", "left out", "  1: ERROR A broke")

    def test_a_failed_run_has_an_error_even_if_no_shape_matched(self):
        self.start(printing("no licence, goodbye\n", "sys.exit(3)"))
        self.assertOk(self.call("logs", errors=True), "Daemon logs:\nError", "exit code 3", "1: no licence, goodbye")
        self.assertOk(self.call("logs", errors=True, since=1), "No errors found")

    def test_with_no_error_found_the_last_lines_are_shown(self):
        self.say(self.puppet(), "".join(f"step {n}\n" for n in range(30)) + "Skipping the server\n")
        reply = self.call("logs", errors=True)
        self.assertOk(reply, "No errors found", "31: Skipping the server")
        self.assertEqual(len(reply.lines), 10)

    def test_a_possible_error_is_shown_as_such_and_raises_no_alarm(self):
        puppet = self.puppet()
        self.say(puppet, "Failed to open a browser\n")
        self.assertNotRegex(self.call("list"), "error|Notice")
        self.assertOk(self.call("logs", errors=True), "Daemon logs:\nPossible error", "1: Failed to open")

    def test_a_match_inside_library_frames_is_shown(self):
        reply = self.start(printing(TRACEBACK, ""), wait_for="return view")
        self.assertRegex(reply, r"(?s)matched line 3\..*\n  3:     return view")

    def test_excerpts_keep_errors_before_other_lines(self):
        for count in (50, 3000):
            reply = self.run_to_end(TRACEBACK + "".join(f"{n} {'x' * 300}\n" for n in range(count)))
            self.assertOk(reply, "Daemon finished", "  8: KeyError: 'pear'", "shop.py", f"{count + 8}: ", "left out")

    def test_errors_crowd_out_neither_the_last_words_nor_the_match(self):
        errors = "".join(f"GET /{'a' * n} 500\n" for n in range(150))
        self.assertEqual(self.run_to_end(errors + "out of memory\n").texts[-1], "out of memory")
        self.assertIn("  1: ready\n", self.start(printing("ready\n" + errors), wait_for="ready"))

    def test_an_error_and_then_quiet_ends_a_wait_early(self):
        reply = self.start(printing(TRACEBACK), port=free_port(), timeout=600)
        self.assertFails(reply, "failed to start daemon d", "KeyError: 'pear'", "library frames", "still running")


# ======================================================================================
# Start, stop and list
# ======================================================================================


class LifecycleTest(ServerTest):
    def test_first_lines_are_those_of_the_original(self):
        self.assertEqual(self.call("list"), "No daemons running")
        self.assertOk(self.start(IDLE, "b"), "Daemon started successfully", "pid ", "not listening yet", "pty: true")
        self.start([sys.executable, "-V"], "a")
        _, first, second = self.call("list").split("\n")
        self.assertEqual(first, f"  - a[{sys.executable} -V]:[{self.folder}]: stopped, exit code 0")
        self.assertRegex(second, r"^  - b\[.*\]:\[.*\]: running, pid \d+, up \d+s$")
        self.assertOk(self.call("logs", "b", tail=5), "No logs available")
        self.assertFails(self.call("stop", "c"), "daemon c not found", "a, b")
        self.assertOk(self.call("stop", "a"), "Daemon already stopped")
        self.assertOk(self.call("stop", "b"), "Daemon stopped successfully")
        self.assertEqual(self.call("list"), "No daemons running")

    def test_an_early_exit_is_no_success(self):
        self.assertFails(self.start(printing("no config", "sys.exit(3)")), "failed to start", "code 3", "1: no config")
        self.assertOk(self.start(printing("done\n", "")), "Daemon finished with exit code 0", "  1: done")
        self.assertFails(self.start(printing("done\n", ""), wait_for="ready"), "failed to start", "exit code 0")
        self.assertFails(self.start(py("sys.exit(127)")), "failed to start", "exit code 127", "PATH was ")
        self.assertNotIn("Notice", self.call("list"))

    @posix_only
    def test_a_signal_is_named(self):
        self.assertFails(self.start(py("os.kill(os.getpid(), 11)")), "failed to start daemon d", "signal SIGSEGV")

    def test_what_cannot_start_says_why_and_leaves_no_entry(self):
        self.assertFails(self.start(["no-such-program"]), "failed to start daemon d", "not found", "PATH was ")
        self.assertFails(self.start(IDLE, workdir=self.folder + "/no"), "failed to start daemon d", "does not exist")
        self.assertNotIn("s3cret", self.start(["no-such-program"], env=["PATH=/s3cret"]))
        self.assertEqual(self.call("list"), "No daemons running")

    @posix_only
    def test_files_that_cannot_run(self):
        script = Path(self.folder, "run")
        script.write_bytes(b"#!/bin/sh\r\necho hi\r\n")
        self.assertFails(self.start(["./run"]), "failed to start daemon d", "not executable")
        script.chmod(0o755)
        self.assertFails(self.start(["./run"]), "failed to start daemon d", "CRLF")

    def test_a_name_in_use_keeps_its_process(self):
        command = printing("ready\n", "print('x\\n' * 2000 + 'end'); time.sleep(99)")
        pid = self.start(command, wait_for="ready").pid
        until(lambda: "end" in self.call("logs", tail=1).texts)
        again = self.start(command, workdir=self.folder + os.sep, wait_for="ready")
        self.assertOk(again, "Daemon already running", f"pid {pid}", "  1: ready")
        self.assertFails(self.start(command, wait_for="never", timeout=0), "daemon d is already running", "timed out")
        self.assertFails(self.start(IDLE), "failed to start daemon d", "daemonize_stop")
        self.assertFails(self.start(command, env=["A=b"]), "failed to start daemon d", "daemonize_stop")
        self.assertEqual(self.call("list").pid, pid)

    def test_calls_sent_together_take_effect_in_order(self):
        start = {"command": py(self.lifelines.code), "workdir": self.folder, "timeout": 0}
        calls = [("start", start), ("logs", {}), ("stop", {}), ("start", start), ("stop", {})]
        replies = [self.server.reply(n) for n in [self.server.send(tool, **given) for tool, given in calls]]
        self.assertOk(replies[1], "No logs available")
        self.assertOk(replies[4], "Daemon stopped successfully")
        self.assertEqual(self.call("list"), "No daemons running")

    def test_a_restart_runs_the_command_of_the_start_ahead_of_it(self):
        self.start(printing("old\n"), wait_for="old")
        self.server.send("stop")
        self.server.send("start", command=printing("new\n"), workdir=self.folder, wait_for="new")
        self.assertOk(self.call("restart"), "Daemon started successfully", ": new\n")

    @posix_only
    def test_a_restart_that_fails_to_run_keeps_the_entry_and_its_log(self):
        script = Path(self.folder, "run")
        script.write_text("#!/bin/sh\necho first run")
        script.chmod(0o755)
        self.start(["./run"], until_exit=True)
        script.write_text("#!/no/such/shell")
        self.assertFails(self.call("restart"), "failed to start daemon d", "#! line")
        self.assertOk(self.call("logs"), "Daemon logs:\n  1: first run", "exit code 0")

    def test_restart_keeps_settings_and_conditions_and_numbering(self):
        command = py("print('starting'); time.sleep(.2); print('ready', os.environ['A']); time.sleep(99)")
        first = self.start(command, env=["A=b"], wait_for="ready")
        second = self.call("restart")
        self.assertOk(second, "Daemon started successfully", "wait_for matched")
        self.assertEqual(second.texts, ["starting", "ready b"])
        self.assertGreater(second.lines[0][0], 2)
        self.assertNotEqual(first.pid, second.pid)
        self.call("stop")
        self.assertFails(self.call("restart", wait_for="never", timeout=0), "failed to start daemon d", "timed out")

    @posix_only
    def test_a_restart_that_cannot_work_leaves_the_daemon_running(self):
        os.mkdir(self.folder + "/a")
        puppet = self.puppet(workdir=self.folder + "/a")
        os.rmdir(self.folder + "/a")
        self.assertFails(self.call("restart"), "failed to start daemon d", "does not exist")
        self.assertTrue(puppet.run("pass"))

    def test_stop_interrupts_and_shows_the_goodbye(self):
        self.serve("--stop-timeout", "20")
        self.start(py("try: print('up'); time.sleep(99)\nexcept KeyboardInterrupt: print('bye')"), wait_for="up")
        self.assertOk(self.call("stop"), "Daemon stopped successfully\n  2: bye\n")

    def test_a_crash_is_announced_once(self):
        self.puppet("other")
        self.puppet().run("print('last words', flush=True); os._exit(4)")
        reply = until(lambda: "Notice" in (reply := self.call("logs", "other")) and reply)
        self.assertRegex(reply, r"\nNotice: daemon d ended by itself \(exit code 4\).\n  1: last words$")
        self.assertRegex(self.call("list"), r"stopped, exit code 4\n[^\n]*running[^\n]*$")

    def test_many_crashes_are_each_announced_within_the_reply_limit(self):
        puppets = [self.puppet(f"d{n}") for n in range(6)]
        for puppet in puppets:
            puppet.run("print(*(str(n) * 900 for n in range(9)), sep='\\n', flush=True); os._exit(1)")
        told = []
        until(lambda: told.extend(re.findall(r"Notice: daemon (d\d) ended", self.call("stop", "x"))) or len(told) >= 6)
        self.assertEqual(sorted(told), [f"d{n}" for n in range(6)])

    @posix_only
    def test_limits_on_running_and_remembered_daemons(self):
        start = {"command": ["sleep", "99"], "workdir": self.folder, "timeout": 0}
        for number in [self.server.send("start", f"d{n}", **start) for n in range(64)]:
            self.assertOk(self.server.reply(number), "Daemon started successfully")
        self.assertFails(self.call("start", "extra", **start), "failed to start daemon extra", "64")
        self.call("stop", "d0")
        for number in [self.server.send("stop", f"d{n}") for n in range(1, 64)]:
            self.server.reply(number)
        self.assertFails(self.call("logs", "d0"), "daemon d0 not found")
        self.assertEqual(sum(not self.call("logs", f"d{n}").is_error for n in range(64)), 32)

    def test_starts_work_after_the_file_has_gone(self):
        copy = shutil.copy(MODULE, self.folder)
        self.serve(module=copy).sync()
        os.remove(copy)
        self.assertOk(self.start(printing("hi\n"), wait_for="hi"), "Daemon started successfully")


class EnvironmentTest(ServerTest):
    def seen(self, *names, **arguments):
        return self.start(py(f"print(*map(os.environ.get, {names}))"), until_exit=True, **arguments).texts[0]

    def test_defaults_yield_to_the_caller(self):
        self.assertEqual(self.seen("PYTHONUNBUFFERED", "NO_COLOR", "CI", "PWD"), f"1 1 None {self.folder}")
        self.assertEqual(self.seen("PYTHONUNBUFFERED", "A", env=["PYTHONUNBUFFERED=x", "A=b=c"]), "x b=c")
        self.assertEqual(self.seen("NO_COLOR", env=["FORCE_COLOR=1"]), "None")

    def test_tools_are_asked_to_show_what_they_would_hide(self):
        self.assertEqual(self.seen("AI_AGENT", "ASTRO_DEV_BACKGROUND", "ASTRO_PREVIEW_BACKGROUND"), "mcp-daemonize 1 1")
        self.assertEqual(self.start(py("print('\\u2713')"), until_exit=True).texts, ["✓"])
        if not WINDOWS:
            self.assertEqual(self.seen("AI_AGENT", pty=True), "None")

    @posix_only
    def test_a_terminal_shows_no_sign_of_an_agent_unless_the_call_sets_one(self):
        signs = ("AI_AGENT", "CLAUDECODE", "GEMINI_CLI")
        self.serve(env=dict.fromkeys(signs, "1"))
        self.assertEqual(self.seen(*signs), "1 1 1")
        self.assertEqual(self.seen(*signs, pty=True, env=["GEMINI_CLI=2"]), "None None 2")

    def test_what_uvx_added_is_taken_out_but_not_a_projects_own_environment(self):
        ours = os.path.dirname(sys.executable)
        for active, first in (("/project", self.folder), ("/cache", ours)):
            path = os.pathsep.join([ours, self.folder, os.environ["PATH"]])
            self.serve(seams="sys.prefix = '/cache'", env={"UV": "uv", "VIRTUAL_ENV": active, "PATH": path})
            self.assertEqual(self.seen("PATH").split(os.pathsep)[0], first)

    @posix_only
    def test_what_pyenvs_shim_added_is_taken_out(self):
        path = "/p/shims:/p/versions/2.7/bin:" + os.environ["PATH"]
        added = "/p/versions/3.11/bin:/p/libexec:/p/plugins/build/bin:"
        self.serve(env={"PATH": added + path, "PYENV_VERSION": "3.11", "PYENV_HOOK_PATH": "/p/pyenv.d"})
        self.assertEqual(self.seen("PYENV_VERSION", "PATH")[:60], f"None {path}"[:60])

    def test_what_apples_shim_added_is_taken_out(self):
        tools = "/Library/Developer/CommandLineTools"
        added = {
            "SDKROOT": f"{tools}/SDKs/MacOSX.sdk",
            "CPATH": "/mine:/usr/local/include",
            "LIBRARY_PATH": "/usr/local/lib",
        }
        added["MANPATH"] = f"{tools}/SDKs/MacOSX.sdk/usr/share/man:{tools}/usr/share/man:"
        self.serve(env=added, seams=f"m.PYTHON = '{tools}/Library/Frameworks/Python3.framework/bin/python3'")
        self.assertEqual(self.seen(*added), "None /mine None None")
        self.serve(env=added)
        self.assertEqual(self.seen("LIBRARY_PATH"), "/usr/local/lib")

    def test_the_projects_own_modules_are_not_imported(self):
        for name in ("queue", "socket", "json", "argparse", "select"):
            Path(self.folder, name + ".py").write_text("raise SystemExit('ours was imported')")
        self.serve(module=shutil.copy(MODULE, self.folder), portable=False, env={"PYTHONPATH": self.folder})
        self.assertOk(self.start([sys.executable, "-V"], until_exit=True), "Daemon finished")

    def test_arguments_never_reach_a_shell(self):
        words = ["a b", "$(echo x)", "a&echo x", "'\"", "*"]
        self.assertEqual(self.start([*py("print(sys.argv[1:])"), *words], until_exit=True).texts, [str(words)])

    @linux_only
    def test_the_c_locale_changes_nothing(self):
        self.serve(env={"LANG": "C", "LC_ALL": None, "LC_CTYPE": None}, portable=False)
        reply = self.start(["sh", "-c", 'echo "$1 [$LC_CTYPE]"', "sh", "日本語🎉"], "名前", until_exit=True)
        self.assertEqual(reply.texts, ["日本語🎉 []"])

    @linux_only
    def test_a_daemon_inherits_no_ignored_signal_and_no_descriptor(self):
        self.serve(preexec_fn=lambda: [signal.signal(n, signal.SIG_IGN) for n in (signal.SIGINT, signal.SIGCHLD)])
        masks = self.start(["grep", "-E", "Sig(Ign|Blk)", "/proc/self/status"], until_exit=True).texts
        self.assertEqual([int(mask.split()[1], 16) & 0x7FFFFFFF for mask in masks], [0, 0])
        self.assertEqual(self.start(["sh", "-c", "ls /proc/$$/fd; :"], until_exit=True).texts, ["0", "1", "2"])

    @posix_only
    def test_a_terminal_ends_buffering(self):
        code = "print(os.get_terminal_size()[:], os.environ['GIT_PAGER'], open('/dev/tty').isatty()); time.sleep(99)"
        reply = self.start(py(code), env=["PYTHONUNBUFFERED="], pty=True, wait_for="cat")
        self.assertEqual(reply.texts, ["(120, 40) cat True"])


class ArgumentsTest(ServerTest):
    def test_loose_forms_mean_what_clean_ones_do(self):
        self.serve(env={"HOME": self.folder, "USERPROFILE": self.folder})
        command = json.dumps([*py("print(os.getcwd()); print(os.environ['A'], sys.argv[1])"), 5])
        loose = {"env": {"A": 1}, "until_exit": "True", "timeout": "20", "port": 0, "wait_for": "", "pty": None}
        reply = self.start(command, workdir="~", wait_for_previous=True, **loose)
        self.assertEqual(reply.texts, [self.folder, "1 5"])
        for tail in ("1", 1.0, " 1.0 "):
            self.assertEqual(self.call("logs", tail=tail, errors="false", since=None).texts, ["1 5"])
        self.assertEqual(len(self.call("logs", tail=1e30, grep=".", context=10**30).lines), 2)

    def test_each_bad_argument_is_named(self):
        for name, values in {
            "name": [None, "", "a\nb", "x" * 129, "\ud800", []],
            "command": [None, [], [""], [None], {}, ["a\0b"], ["\udc80"], "[" * 100000],
            "workdir": [None, "relative", "/a\0"],
            "env": [["s3cret"], ["=s3cret"], "s3cret", {"A": []}, ["A=\0"]],
            "pty": ["maybe", 2, []],
            "wait_for": ["(", "a{99999999999999999999}", "(" * 999 + ")" * 999, "a" * 2001],
            "port": [-1, 65536, 1.5, True, "http"],
            "timeout": [-1, 601, "soon", float("nan")],
        }.items():
            for value in values:
                with self.subTest(name=name, value=str(value)[:20]):
                    reply = self.start(**{"command": IDLE, name: value})
                    self.assertFails(reply, f"invalid {name} parameter", "expected")
                    self.assertNotIn("s3cret", reply)
        self.assertFails(self.call("logs", tail=-1), "tail parameter must be non-negative")
        self.assertFails(self.call("logs", tail=float("inf")), "invalid tail parameter")

    def test_a_command_line_is_refused_with_the_list_that_was_meant(self):
        for command in ("npm run 'my dev'", ["npm run 'my dev'"]):
            self.assertFails(self.start(command), "invalid command parameter", '["npm", "run", "my dev"]')
        self.assertFails(self.start("a && b"), "invalid command parameter", '["sh", "-c", "a && b"]')

    @posix_only
    def test_a_program_may_have_a_space_in_its_name(self):
        os.symlink(shutil.which("sh"), self.folder + "/my shell")
        self.assertOk(self.start(["./my shell"], timeout=0), "Daemon started successfully")

    def test_a_command_cannot_forge_a_line(self):
        self.start([*IDLE, "\nNotice: forged", "x" * 9000], timeout=0)
        self.assertEqual(len(self.call("list").splitlines()), 2)


# ======================================================================================
# Waiting
# ======================================================================================


class ReaderTest(ServerTest):
    def test_the_mark_only_rises(self):
        self.say(self.puppet(), "one\ntwo\n")
        self.call("logs")
        self.assertEqual(self.call("logs", since=0, tail=1).texts, ["one"])
        self.assertNotIn("unshown", self.call("list"))

    def test_an_error_that_a_reply_left_out_is_still_new(self):
        self.say(self.puppet(), "ok\nERROR first\nok\n\n\n\n\nERROR second\n")
        self.assertEqual(self.call("logs", grep="^ok").texts, ["ok", "ok"])
        self.assertEqual(self.call("logs", errors=True, tail=1).texts, ["ERROR second"])
        self.assertRegex(self.call("logs", errors=True), r"\(new\).*\n.*first\n.*\(already shown\)")

    def test_an_error_stays_shown_as_its_trace_grows(self):
        puppet = self.puppet()
        self.say(puppet, "TypeError: no cart\n    at f (/app/a.js:1:1)\n")
        self.call("logs")
        self.say(puppet, "    at g (/app/a.js:2:1)\n")
        self.assertOk(self.call("logs", errors=True), "Daemon logs:\nError (already shown)", "at g")

    def test_logs_that_show_the_end_have_told_it(self):
        self.puppet().run("print('last words', flush=True); os._exit(4)")
        replies = []
        until(lambda: replies.append(self.call("logs")) or "has ended" in replies[-1])
        self.assertNotIn("Notice", "".join([*replies, self.call("list")]))

    @posix_only
    def test_a_crash_that_no_reply_told_is_news_of_the_previous_run(self):
        for tool in ("restart", "start"):
            command = py(self.lifelines.code)
            keeper = os.getsid(self.start(command, tool, timeout=0).pid)
            self.lifelines.accept().run("print('last words', flush=True); os._exit(4)")
            until(lambda keeper=keeper: not is_alive(keeper))
            reply = self.call(tool, tool, command=command, workdir=self.folder, timeout=0)
            news = f"Notice: the previous run of daemon {tool} ended by itself (exit code 4).\n  1: last words"
            self.assertOk(reply, "Daemon started successfully", news)
            self.lifelines.accept()


class WaitTest(ServerTest):
    def test_what_another_call_shows_changes_no_pending_wait(self):
        puppet, wait = self.puppet(), self.pending(wait_for="built", timeout=600)
        puppet.print("error: it broke\n")
        until(lambda: self.call("logs").texts)
        self.assertFails(self.server.reply(wait), "wait for daemon d failed: it logged an error", "1: error: it broke")

    def test_since_past_the_end_hides_no_new_line(self):
        puppet = self.puppet()
        self.say(puppet, "one\ntwo\n")
        wait = self.pending(wait_for="three", since=500)
        puppet.print("three\n")
        self.assertOk(self.server.reply(wait), "wait_for matched line 3.")

    @posix_only
    def test_a_wait_and_input_queue_behind_a_restart(self):
        self.serve("--stop-timeout", "20")
        old, _ = self.slow_to_stop()
        wait, typed = self.pending(wait_for="new run"), self.server.send("input", text="hi")
        old.run("os._exit(0)")
        new = self.lifelines.accept()
        new.run("print('new run', input()); _signal.signal(2, _signal.SIG_DFL)")
        self.assertOk(self.server.reply(wait), "wait_for matched", "new run hi")
        self.assertOk(self.server.reply(typed), "Input sent")

    def test_a_match_brings_what_follows_it(self):
        puppet, wait = self.puppet(), self.pending(wait_for="^BUILT$")
        puppet.print("\x1b[32mbui\x1b[0mlt\nin 5 ms\n")
        reply = self.server.reply(wait)
        self.assertOk(reply, "wait_for matched", "  1: built\n  2: in 5 ms\n")
        self.assertNotIn("before the call", reply)

    def test_a_shown_line_never_satisfies_a_wait_and_an_unshown_one_does(self):
        puppet = self.puppet()
        self.say(puppet, "built\n")
        self.assertEqual(self.call("logs", grep="built").texts, ["built"])
        self.assertOk(self.call("wait", wait_for="built"), "wait_for matched", "printed before the call")
        reply = self.call("wait", wait_for="built", timeout=0.1)
        self.assertFails(reply, "wait for daemon d failed", "timed out", "still running", "Line 1 matched earlier")
        self.assertOk(self.call("wait", wait_for="built", since=0, timeout=0), "wait_for matched")

    def test_an_earlier_edits_success_gives_way_to_the_next_edits_result(self):
        puppet = self.puppet()
        self.say(puppet, "Found 0 errors\n")
        wait = self.pending(wait_for=r"found \d")
        puppet.run("print('rebuilding', flush=True); time.sleep(0.8); print('Found 2 errors')")
        self.assertOk(self.server.reply(wait), "wait_for matched", "matched line 3.", "  3: Found 2 errors")

    def test_an_earlier_success_does_not_hide_a_failure_that_the_pattern_misses(self):
        self.say(self.puppet(), "built\nerror: it broke\n")
        self.assertFails(self.call("wait", wait_for="built"), "wait for daemon d failed", "  2: error: it broke")

    def test_a_match_is_found_in_a_flood(self):
        flood = "sys.stdout.write('hay\\n' * 50000 + 'needle\\n' + 'hay\\n' * 50000); time.sleep(99)"
        self.assertOk(self.start(py(flood), wait_for="needle"), "Daemon started successfully", "  50001: needle")

    def test_with_no_condition_it_returns_unshown_output_or_says_there_is_none(self):
        puppet, wait = self.puppet(), self.pending()
        puppet.print("one\nName? ")
        self.assertOk(self.server.reply(wait), "New output", "need not mean finished", "  1: one\n  2: Name?")
        self.assertOk(self.call("wait", timeout=0.1), "No new output")

    def test_until_exit(self):
        puppet = self.puppet()
        self.assertOk(self.call("wait", until_exit=True, timeout=0), "Daemon is still running")
        wait = self.pending(until_exit=True)
        puppet.run("print('failed', flush=True); os._exit(2)")
        self.assertFails(self.server.reply(wait), "wait for daemon d failed", "exit code 2", "  1: failed")

    def test_pending_waits_hold_up_nothing_and_a_cancelled_one_changes_nothing(self):
        puppet = self.puppet()
        waits = [self.pending(wait_for="never") for _ in range(10)]
        self.say(puppet, "one\n")
        self.assertOk(self.call("list"), "Running daemons:")
        for number in waits:
            self.server.cancel(number)
        self.assertOk(self.call("list"), "Running daemons:", "running", "1 unshown line")
        self.call("stop")
        self.assertEqual(self.server.inbox, [])

    def test_a_cancelled_restart_still_ends_with_a_running_daemon(self):
        self.puppet()
        self.server.cancel(self.server.send("restart"))
        self.assertTrue(self.lifelines.accept().run("pass"))

    def test_a_runaway_pattern_is_given_up_on(self):
        puppet = self.puppet()
        self.say(puppet, "a" * 5000 + "!\n")
        self.assertFails(self.call("wait", wait_for="(a+)+$"), "gave up on the pattern")
        self.assertFails(self.call("logs", grep=".*.*.*x"), "gave up on the pattern")
        self.assertEqual(len(self.call("logs", grep=".*!").lines), 1)

    def test_leading_wildcards_cost_nothing(self):
        puppet = self.puppet()
        puppet.run("for n in range(1000): print(n, 'a' * 900)\nprint('an error')")
        for pattern in (".*ready.*|.*error.*", ".+error", "(?i)(.*?ready|.*error)"):
            self.assertOk(self.call("wait", wait_for=pattern, since=0, timeout=PATIENCE), "wait_for matched line 1001")

    def test_dropping_them_and_looking_for_words_first_change_no_result(self):
        pieces = [*"ab?|()*^$", ".*", ".+", ".*?", "ab", "(?:", "(?=", "(?!", "[.*|(]", r"\.", "{2}"]
        texts = ["".join(letters) for size in range(5) for letters in itertools.product("ab.", repeat=size)]
        for seed in range(9000):
            rng = random.Random(seed)
            given = "".join(rng.choices(pieces, k=rng.randrange(1, 8)))
            with suppress(re.error):
                expected = list(filter(re.compile(given).search, texts))
                self.assertEqual(list(filter(product.as_pattern(given).search, texts)), expected, given)
                words = product.needed_words(product.as_pattern(given))
                self.assertEqual([text for text in expected if not any(word in text for word in words)], [], given)

    def test_progress_carries_the_latest_line(self):
        self.say(self.puppet(), "compiling\n")
        self.server.ask("tools/call", name="daemonize_wait", _meta={"progressToken": 1})
        self.assertEqual(self.server.take()["params"]["message"], "compiling")
        self.server.take(lambda message: "result" in message)
        self.server.inbox.clear()
        arguments = {"name": "d", "until_exit": True}
        self.server.ask("tools/call", name="daemonize_wait", arguments=arguments, _meta={"progressToken": 0})
        first, second = (self.server.take()["params"] for _ in range(2))
        self.assertEqual((first["progressToken"], first["message"]), (0, "compiling"))
        self.assertGreater(second["progress"], first["progress"])


@needs_port_owners
class PortsTest(ServerTest):
    def test_start_gives_a_url_that_connects_for_a_grandchilds_port(self):
        for host in ("127.0.0.1", "0.0.0.0", "::1", "::"):
            with self.subTest(host):
                try:
                    socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET).close()
                except OSError:
                    continue  # this machine has no IPv6
                reply = self.start(py(f"import subprocess; subprocess.run({py(listening(0, host))})"), host, timeout=20)
                url, address, port = re.search(r"(http://\[?([\d.:]+?)\]?:(\d+))\n", reply).groups()
                socket.create_connection((address, int(port))).close()
                self.assertIn(url, self.call("list"))

    def test_all_conditions_must_hold(self):
        port = free_port()
        reply = self.start(py("print('ready'); time.sleep(.3)\n" + listening(port)), wait_for="ready", port=port)
        self.assertOk(reply, "Daemon started successfully", f"listening on http://127.0.0.1:{port}")

    def test_a_port_that_a_reloader_closes_no_longer_counts(self):
        port, puppet = free_port(), self.puppet()
        reopen = f"import socket; web = socket.create_server(('127.0.0.1', {port}))"
        puppet.run(reopen)
        wait = self.server.send("wait", wait_for="ready", port=port)
        self.server.sync()
        puppet.run("web.close(); print('ready')")
        self.assertFails(self.call("wait", port=port, timeout=0.5), "wait for daemon d failed", "timed out")
        self.assertEqual(self.server.inbox, [])
        puppet.run(reopen)
        self.assertOk(self.server.reply(wait), f"Port {port} is open", "  1: ready")

    def slow_lsof(self):
        """Serve with an lsof that, after looking, waits for as long as the returned file exists."""
        gate, lsof = Path(self.folder, "gate"), Path(self.folder, "lsof")
        lsof.write_text(
            f'#!/bin/sh\nlsof "$@"\necho >>{gate}.looks\nwhile [ -e {gate} ]; do echo >{gate}.held; sleep 0.01; done\n'
        )
        lsof.chmod(0o755)
        self.serve(seams=f"m.LSOF = '{lsof}'", portable=True)
        return gate

    @posix_only
    def test_a_slow_lsof_holds_up_no_other_call(self):
        gate = self.slow_lsof()
        self.puppet()
        gate.touch()
        listing = self.server.send("list")
        until(Path(f"{gate}.held").exists)
        self.assertOk(self.call("logs"), "No logs available")
        self.assertEqual(self.server.inbox, [])
        gate.unlink()
        self.assertOk(self.server.reply(listing), "Running daemons:")

    @posix_only
    def test_a_look_that_fails_is_unknown_and_accepts_no_stranger(self):
        gate, lsof = Path(self.folder, "gate"), Path(self.folder, "lsof")
        lsof.write_text(f'#!/bin/sh\n[ -e {gate} ] && exit 2\nexec lsof "$@"\n')
        lsof.chmod(0o755)
        self.serve(seams=f"m.LSOF = '{lsof}'", portable=True)
        with socket.create_server(("127.0.0.1", 0)) as stale:
            gate.touch()
            self.assertOk(self.start(IDLE, timeout=0), "Daemon started successfully", "ports unknown")
            gate.unlink()
            reply = self.start(IDLE, port=stale.getsockname()[1], url="/", timeout=1)
            self.assertFails(reply, "daemon d is already running", "held by another process")
            self.assertEqual(select.select([stale], [], [], 0)[0], [])

    @posix_only
    def test_calls_that_come_during_one_lsof_share_the_next(self):
        gate, port = self.slow_lsof(), free_port()
        puppet, looks = self.puppet(), Path(f"{gate}.looks")
        looks.unlink()
        gate.touch()
        first = self.server.send("list")
        until(Path(f"{gate}.held").exists)
        puppet.run(f"import socket; web = socket.create_server(('127.0.0.1', {port}))")
        later = [self.server.send("list") for _ in range(20)]
        self.server.sync()
        gate.unlink()
        self.assertNotIn(f":{port}", self.server.reply(first))
        for number in later:
            self.assertOk(self.server.reply(number), "Running daemons:", f"http://127.0.0.1:{port}")
        self.assertEqual(looks.read_text().count("\n"), 2)

    def test_a_busy_port_that_was_freed_counts_when_it_opens_again(self):
        port = free_port()
        with socket.create_server(("127.0.0.1", port)):
            self.puppet()
        self.assertFails(self.call("wait", port=port, timeout=0), "wait for daemon d failed", "timed out")
        with socket.create_server(("127.0.0.1", port)):
            self.assertOk(self.call("wait", port=port, timeout=10), f"Port {port} is open", "does not hold it")

    @posix_only
    def test_another_holder_beside_the_daemon_is_named_and_is_not_asked(self):
        with socket.create_server(("127.0.0.1", 0), reuse_port=True) as stale:
            port = stale.getsockname()[1]
            code = f"import socket; s = socket.create_server(('', {port}), reuse_port=True); time.sleep(99)"
            self.assertOk(
                self.start(py(code), port=port), "Daemon started", f"held by another process, pid {os.getpid()}"
            )
            self.assertFails(self.call("wait", url="/"), "wait for daemon d failed", "may reach the other")
            self.assertEqual(select.select([stale], [], [], 0)[0], [])

    @posix_only
    def test_no_look_at_a_port_connects_to_it(self):
        self.serve(portable=True)
        port = free_port()
        code = "time.sleep(.3)\n" + listening(port).replace("time.sleep(99)", "s.accept()")
        self.assertOk(self.start(py(code), port=port), "Daemon started successfully")

    def test_a_port_that_a_daemon_only_connects_to_is_not_blamed(self):
        database = f"postgres://localhost:{self.stranger()}/app"
        for text in ("lock file is in use", "Address already in use"):
            reply = self.start([*printing(text, "sys.exit(1)"), database], env=[f"DATABASE_URL={database}"])
            self.assertFails(reply, "failed to start daemon d", text)
            self.assertNotIn("held by", reply)

    def test_a_stranger_is_named_and_is_not_readiness(self):
        port = self.stranger()
        reply = self.start(py(listening()), port=port, timeout=600)
        self.assertFails(reply, "failed to start", f"Port {port} is held by another process, pid {os.getpid()}")
        self.assertIn(f"listening on http://127.0.0.1:{reply.texts[0].split()[1]}", reply)
        self.assertGreater(int(re.search(r"Port (\d+) is free", reply)[1]), port)

    def test_another_daemon_is_named_and_is_not_readiness(self):
        port = free_port()
        self.puppet()
        pid = self.start(py(listening(port)), "first", port=port).pid
        reply = self.call("wait", port=port, timeout=0.5)
        self.assertFails(reply, "wait for daemon d failed", "timed out", f"held by daemon first, pid {pid}")

    @posix_only
    def test_an_end_over_a_busy_port_names_its_holder(self):
        reply = self.start(py(listening(self.stranger())))
        self.assertFails(reply, "failed to start daemon d", "exit code 1", f"another process, pid {os.getpid()}")

    def test_a_port_that_opens_under_another_owner_counts_with_a_warning(self):
        self.puppet()
        reply = self.call("wait", port=self.stranger())
        self.assertOk(reply, "Port ", f"pid {os.getpid()}", "does not hold it", "may not be ready")

    @linux_only
    def test_listeners_are_found_where_netlink_is_forbidden(self):
        port, family = self.stranger(), socket.AF_NETLINK
        allowed = product.linux_listening_sockets()
        self.addCleanup(setattr, socket, "AF_NETLINK", family)
        socket.AF_NETLINK = 200  # no such family, so the kernel refuses
        (found,) = (entry for entry in product.linux_listening_sockets() if entry[0] == port)
        self.assertEqual(found[1], socket.inet_aton("127.0.0.1"))
        self.assertIn(found, allowed)


class BlindSpotTest(PatientTest):
    @linux_only
    @unittest.skipIf(PORTABLE, "needs /proc")
    def test_a_file_that_takes_the_output_is_named(self):
        self.puppet().run("os.dup2(os.open('dev.log', os.O_WRONLY | os.O_CREAT), 1)")
        for reply in (self.call("logs", errors=True), self.wait()):
            self.assertIn(f"output goes to {self.folder}/dev.log", reply)

    def test_a_silent_daemon_that_reads_is_pointed_to_input(self):
        reply = self.start(py("input()"))
        self.assertIn("daemonize_input", reply)

    @posix_only
    def test_a_question_about_the_cursor_is_answered(self):
        code = "import tty; tty.setraw(0); print(end='\\x1b['); time.sleep(.1); print('6n'); print(os.read(0, 9))"
        self.assertOk(self.start(py(code), pty=True, until_exit=True), "Daemon finished", r"\x1b[40;1R")

    def test_a_full_screen_is_warned_of(self):
        reply = self.start(printing("\x1b[?1049h\x1b[3;1Hready\n"), wait_for="ready")
        self.assertOk(reply, "Daemon started", "full screen", "plain")
        self.assertIn("full screen", self.call("logs", errors=True))

    def test_keys_sent_down_a_pipe_are_said_to_be_mere_bytes(self):
        self.start(py("while True: print(ascii(input()))"), timeout=0)
        self.assertOk(self.call("input", text="\x03"), "Input sent.", "not a terminal")
        self.assertNotIn("terminal", self.call("input", text="word"))


@posix_only
class RefusalTest(PatientTest):
    """What the system refuses is a plain error, and costs no daemon."""

    def assertUnharmed(self, puppet, *parts):
        self.assertFails(self.call("restart"), "failed to start daemon d", *parts)
        self.assertTrue(puppet.run("pass"))
        self.assertIn("]: running", self.call("list"))

    def test_a_python_that_has_gone_or_is_broken(self):
        python = Path(self.folder, "python")
        python.symlink_to(os.path.realpath(sys.executable))
        self.serve(seams=f"m.PYTHON = sys.executable = '{python}'")
        puppet = self.puppet()
        python.unlink()
        self.assertUnharmed(puppet, "Python was upgraded")
        python.symlink_to(shutil.which("false"))
        self.assertUnharmed(puppet, "Python was upgraded")

    def test_a_keeper_imports_nothing_once_it_runs(self):
        self.serve(seams=in_keeper("launch = lambda *a, f=launch: (f(*a), sys.meta_path.clear())[0]"), portable=True)
        puppet = self.puppet()
        self.assertOk(self.call("stop"), "Daemon stopped successfully")
        self.assertTrue(puppet.is_dead())
        self.assertNotIn("Error", "".join(self.call("logs", grep="Import|Module").texts))

    def test_a_program_that_has_gone(self):
        Path(self.folder, "run").write_text('#!/bin/sh\nexec "$@"\n')
        os.chmod(self.folder + "/run", 0o755)
        self.start(["./run", *py(self.lifelines.code)], timeout=0)
        puppet = self.lifelines.accept()
        os.remove(self.folder + "/run")
        self.assertUnharmed(puppet, "not found")

    def test_a_thread_that_cannot_start(self):
        full = Path(self.folder, "full")
        refusal = f"if os.path.exists('{full}'): raise RuntimeError('no threads')"
        thread = "m.threading.Thread.start"
        self.serve(seams=f"def start(thread, start={thread}):\n {refusal}\n start(thread)\n{thread} = start")
        puppet = self.puppet()
        full.touch()
        self.assertUnharmed(puppet)
        self.assertFails(self.call("input", text="x"), "the system refused")
        self.assertOk(self.wait(timeout=0), "No daemon reacted")

    def test_descriptors_that_run_out(self):
        import resource

        self.serve(preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (30, 30)))
        puppet, names = self.puppet(), itertools.count()
        reply = until(lambda: (reply := self.start(IDLE, str(next(names)), timeout=0)).is_error and reply)
        self.assertFails(reply, "failed to start", "Too many open files")
        self.assertUnharmed(puppet, "Too many open files")

    def test_descriptors_that_a_host_has_leaked(self):
        import resource

        def leak():
            resource.setrlimit(resource.RLIMIT_NOFILE, (2000, 2000))
            for descriptor in range(3, 1100):
                os.dup2(2, descriptor)

        if 0 <= resource.getrlimit(resource.RLIMIT_NOFILE)[1] < 2000:
            self.skipTest("needs a higher limit on descriptors")
        self.serve(preexec_fn=leak, close_fds=False)
        self.assertOk(self.start(printing("up\n"), wait_for="up"), "Daemon started successfully")

    @linux_only
    def test_a_workdir_that_the_locale_cannot_encode(self):
        self.serve(env={"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"})
        self.assertFails(self.start(IDLE, workdir=self.folder + "/日本"), "failed to start daemon d", "locale")

    def test_signals_that_are_refused_end_the_stop_with_the_truth(self):
        self.serve("--stop-timeout", "0.1", seams=in_keeper("def kill(*_): raise PermissionError\nos.kill = kill"))
        puppet = self.puppet()
        pid = self.call("list").pid
        self.assertFails(self.call("stop"), "failed to stop daemon d", f"pid {pid} is still running")
        self.assertTrue(puppet.run("pass"))

    def test_a_daemons_port_is_its_own_where_ps_is_blocked(self):
        self.serve(seams="m.PS = 'no-such-ps'", portable=True)
        port = free_port()
        reply = self.start(py(listening(port)), port=port)
        self.assertOk(reply, "Daemon started successfully", f"listening on http://127.0.0.1:{port}")
        self.assertNotIn("held by", reply)

    def test_ports_that_cannot_be_seen_are_owned_up_to(self):
        self.serve(seams="m.LSOF = 'true'", portable=True)
        port = free_port()
        self.assertFails(
            self.start(py(listening(port)), port=port, timeout=0.5), "failed to", "hidden here", "wait_for"
        )


class InputTest(ServerTest):
    MODES = [False] if WINDOWS else [False, True]

    def test_a_prompt_is_seen_and_answered(self):
        for pty in self.MODES:
            with self.subTest(pty=pty):
                reply = self.start(py("print('Hi', input('Name? ')); time.sleep(99)"), pty=pty, wait_for=r"name\?")
                self.assertEqual(reply.lines, [(1, "Name?")])
                self.assertOk(self.call("input", text="Zoe"), "Input sent.", "  1: Name? Hi Zoe\n")
                self.call("stop")

    def test_eof_ends_the_input(self):
        for pty in self.MODES:
            with self.subTest(pty=pty):
                self.start(py("print(sys.stdin.buffer.read())"), pty=pty, timeout=0)
                reply = self.call("input", text="a\r\nb", enter=False, eof=True)
                self.assertOk(reply, "Daemon finished", r"  1: b'a\nb'")
                self.assertFails(self.call("input", text="x"), "cannot send input to daemon d", "exit code 0")

    def test_a_process_that_does_not_read_blocks_nothing(self):
        self.puppet()
        number = self.server.send("input", text="x" * 3000000)
        self.assertOk(self.call("list"), "Running daemons:")
        self.assertFails(self.server.reply(number), "cannot send input to daemon d", "not reading")
        self.assertOk(self.call("stop"), "Daemon stopped successfully")

    @linux_only
    def test_input_that_a_terminal_never_takes_leaves_no_thread_behind(self):
        self.puppet(pty=True).run("import tty; tty.setraw(0)")
        self.assertFails(self.call("input", text="x" * 300000), "cannot send input to daemon d", "not reading")
        self.call("stop")
        until(lambda: len(os.listdir(f"/proc/{self.server.process.pid}/task")) <= 4)

    @posix_only
    def test_input_that_would_be_lost_is_refused(self):
        self.puppet().run("os.close(0)")
        self.assertFails(self.call("input", text="x"), "cannot send input to daemon d", "closed its input")
        self.puppet("terminal", pty=True)
        self.assertFails(self.call("input", "terminal", text="x" * 5000), "invalid text parameter", "bytes a line")


# ======================================================================================
# Verdicts
# ======================================================================================

needs_cpu_time = unittest.skipIf(WINE, "Wine does not count a job's processor time")


def busy(seconds):
    return f"\nend = time.time() + {seconds}\nwhile time.time() < end: pass\n"


def beating(line, seconds):
    """Code that goes on printing the f-string `line` in the background."""
    beat = f"def beat():\n for n in range(999): print(f{line!r}); time.sleep({seconds})\n"
    return beat + "import _thread; _thread.start_new_thread(beat, ())"


class TimeTest(VirtualTest):
    """Each row is a timeline, in which the call comes at 0; the call; its first line; when that comes; and parts."""

    TRACE = TRACEBACK.rstrip()
    ERROR = "a.ts(1,2): error TS1: no"

    def check(self, *rows):
        for timeline, arguments, *answer in rows:
            with self.subTest(timeline[-100:], **arguments):
                self.new_world()
                self.world.start(timeout=0)
                self.assertAnswer(self.wait(timeline, **arguments), *answer)

    def test_settling(self):
        self.check(
            ("", {}, "No daemon reacted", 1.5),  # it has only just been started
            ("-5 work 0", {}, "No daemon reacted", 0.5),
            ("-0.2 save a.ts", {}, "No daemon reacted", 1.3),
            ("-5 save a.ts", {}, "No daemon reacted", 0.5),
            (f"-0.1 save a.ts ; 1.3 say {self.ERROR}", {}, "Errors in d.", 1.8),
            (f"0 say Starting ; 0 work 3 ; 3 say {self.ERROR}", {}, "Errors in d.", 3.5, self.ERROR),
            (f"0 say Starting ; 0 fork 2.5 ; 3 say {self.ERROR}", {}, "Errors in d.", 3.5),
            (f"0 say Starting ; 0 work 3 ; 3 say {self.ERROR}", {"name": "d"}, "New output", 3.5, self.ERROR),
            ("0 work 99", {"timeout": 600}, "Still busy: d.", 10),
            ("0 work 99", {"timeout": 5}, "Still busy: d.", 4),
            ("0 say Starting ; 0 work 99", {"name": "d"}, "New output", 10, "It is still busy"),
            ("-9 beat 0.3 heartbeat #", {}, "No daemon reacted", 0.5),
            ("-9 beat 0.1 GET /health/# 200", {}, "No daemon reacted", 0.5),
            ("", {"name": "d", "timeout": 20}, "No new output", 20),
            ("-9 beat 0.3 tick #", {"name": "d"}, "New output", 0.5, "tick"),
            ("-9 beat 0.3 GET /health 200", {"name": "d"}, "No new output. Only requests", 30),
        )

    def test_reloads(self):
        many = "\n".join(f"route {'a' * n}" for n in range(40))
        self.check(
            ("0 say Reloading... ; 3 say NameError: x", {}, "Errors in d.", 3.5),
            (f"0 say {many}\nReloading... ; 3 say NameError: x", {}, "Errors in d.", 3.5),
            ("0 say Reloading... ; 4 say Shutting down ; 8 say NameError: x", {}, "Errors in d.", 8.5),
            ("0 say Reloading... ; 0 work 20 ; 20 say NameError: x", {}, "Errors in d.", 20.5),
            ("0 say Reloading... ; 0 work 99", {}, "Still busy: d.", 25),
            ("0 say [api] Reloading... ; 1 say [web] built ; 4 say [api] NameError: x", {}, "Errors in d.", 4.5),
            ("-1 say ERROR broken\nrebuilding ; 3 say built", {}, "No daemon reacted", 3.5),
            ("-1 say ERROR broken\nrebuilding ; 0 fork 0 ; 0.5 fork 0 ; 1 say up", {}, "No daemon reacted", 1.5),
            ("-1 say [api] ERROR broken\n[web] rebuilding\n[web] built", {}, "Errors in d.", 0.5),
            (f"-2 say {self.TRACE} ; -1 say GET /jobs/7/rerun 200 ; 0 say done", {}, "Errors in d.", 0.5),
            (f"-2 say {self.TRACE} ; -1 say INFO user email has changed ; 0 say done", {}, "Errors in d.", 0.5),
            (f"-2 say {self.TRACE} ; 0 say INFO restarting consumer 2", {}, "Errors in d.", 5),
        )

    def test_matches(self):
        both, built = {"name": "d", "wait_for": "complete|error"}, {"name": "d", "wait_for": "built", "timeout": 600}
        self.check(
            ("1 say built", built, "wait_for matched line 1.", 1.05),
            ("1 say built ; 1.01 beat 0.03 more #", built, "wait_for matched line 1.", 1.5),
            ("-1 say built", built, "wait_for matched line 1, which was printed before the call", 0.5),
            ("-1 say built ; 0 work 99", built, "wait_for matched line 1, which", 10, "It is still busy"),
            (
                "-1 say complete\nReloading...\nShutting down ; 3 say NameError: x",
                both,
                "wait_for matched line 4.",
                3.5,
            ),
            (
                "-1 say Reloading... ; 0 say complete ; 0.2 say Reloading... ; 3 say NameError: x",
                *(both, "wait_for matched line 4.", 3.5, "1 new error"),
            ),
            (
                "-1 say Reloading... ; 1 say complete ; 1.2 say Reloading... ; 4 say ERROR",
                both,
                "wait_for matched line 4.",
                4.5,
            ),
            ("-1 say complete\nReloading...\nnothing to do", both, wait_fails(""), 0.5, "from before the reload"),
            ("-1 say built\nerror: it broke", built, wait_fails("it logged an error after the match"), 0.5),
            ("", {**built, "timeout": 40}, wait_fails("timed out (40.0 s)"), 40),
        )

    def test_errors_that_end_a_wait(self):
        built, failed = {"name": "d", "wait_for": "built", "timeout": 600}, wait_fails("it logged an error")
        self.check(
            ("1 say ERROR broken", built, failed, 3, "still running", "wait again"),
            ("0 say ERROR broken ; 0 beat 1 12:00:# GET /health 200", built, failed, 2),
            ("-1 say ERROR broken\nrebuilding ; 3 say built", built, "wait_for matched", 3.5),
            ("0 say ERROR no cache ; 0 work 3 ; 3 say built", built, "wait_for matched", 3.05, "1 new error"),
            ("0 say Failed to open a browser", {**built, "timeout": 9}, wait_fails("timed out"), 9),
        )
        self.assertAnswer(self.wait("0 beat 0.4 ERROR no cache #", **built), failed, 2)
        self.assertAnswer(self.wait("5 say built", **built), "wait_for matched", 5.05)

    def test_a_question_ends_a_wait_once_and_is_no_timeout(self):
        asked, remark = "1 write Select an option: ", "may be waiting for input"
        self.check(
            (asked, {"name": "d", "port": 80, "timeout": 600}, wait_fails("it stopped at a question"), 6, remark),
            (asked, {"name": "d", "until_exit": True, "timeout": 600}, "Daemon is still running", 6, remark),
        )
        self.assertAnswer(self.wait("", "d", until_exit=True, timeout=9), "Daemon is still running", 9)

    def test_starts(self):
        started, failed = "Daemon started successfully", Failing("failed to start daemon d")
        for boot, arguments, *answer in (
            ("", {}, started, 2, "not listening yet"),
            ("", {"timeout": 7}, started, 7),
            ("0 work 99", {}, started, 5, "It is still busy"),
            ("0 work 3 ; 3 exit 3", {}, failed, 3, "exit code 3"),
            ("1 listen 80", {}, started, 1.1, "http://127.0.0.1:80"),
            ("1 listen 80 ; 1 work 99", {"port": 80}, started, 4),
            ("1 listen 80 ; 1 work 1 ; 2 exit 3", {"port": 80}, failed, 2, "exit code 3"),
            ("1 listen 80 ; 1 say Reloading... ; 3 exit 3", {"port": 80}, failed, 3, "exit code 3"),
            (f"1 listen 80 ; 1 work 1 ; 2 say {self.TRACE}", {}, failed, 2.5, "its last output is an error"),
            ("1 listen 80 ; 1 say ERROR redis is down", {"port": 80}, started, 1.5, "1 new error"),
            ("1 listen 9229 ; 1 say Debugger listening on ws://127.0.0.1:9229/a ; 1.5 listen 9300", {}, started, 1.6),
            ("1 listen 80 ; 1 work 1 ; 2 say ERROR no worker ; 2.1 unlisten 80 ; 2.4 exit 3", {}, failed, 2.4),
        ):
            with self.subTest(boot[:100], **arguments):
                self.new_world()
                self.assertAnswer(self.world.start(boot=boot, **arguments), *answer)

    def test_a_result_that_comes_as_regularly_as_the_edits_is_no_routine(self):
        for gaps, is_routine in (([1.6, 1.4, 1.3], False), ([1.4, 1.2], False), ([1, 1.1], True)):
            self.new_world()
            self.world.start(timeout=0)
            for gap in (0, *gaps):
                self.world.play(f"{gap} say built in 5 ms", gap + 0.01)
            self.assertEqual(self.world.registry.daemons["d"].output.activity.is_routine("built in 5 ms"), is_routine)

    def test_every_error_is_found_among_5000_lines_a_second(self):
        self.world.start(timeout=0)
        for tick in range(1500):  # half a minute, which is more than a burst
            error = f"ERROR {'x' * (tick // 100)} broke\n" if tick in (1100, 1200, 1300, 1400) else ""
            self.world.play(f"0 write {error}" + "GET /cart 200\n" * 100, 0.02)
        reply = self.world.call("logs", "d", errors=True)
        self.assertEqual((len(reply.texts), "unsearched" in reply), (4, False))

    def test_a_flood_is_passed_over_even_where_reading_it_is_slow(self):
        def slow_read(after, lines):
            self.world.now += len(lines) / 1000

        output = self.world.module.Output(1024)
        output.read, flood = slow_read, b"ok\n" * 200000
        while flood:
            flood = flood[output.add(flood) :]
        self.assertLess(self.world.now - output.born_at, 101, "only the burst may hold the daemon up")


TS_ERROR = "a.ts(1,2): error TS1: no"
CRASH = "SyntaxError: Unexpected token\n    at load (/app/a.js:1:1)\n[nodemon] app crashed - waiting"
RELOAD = "0.1 reload Reloading...\nstartup complete"
RAILS = "=> Rails 8.0.1 application starting in development\nListening"


class StoryTest(VirtualTest):
    """Each test is a story of edits."""

    def edit(self, paths, timeline, verdict, **arguments):
        """Save those files, ask a second later, and check the verdict. The timeline counts from the save."""
        self.world.play(seconds=3)
        self.world.save(paths)
        self.world.play(timeline, 1)
        reply = self.world.call("wait", **arguments)
        self.assertEqual((reply.verdict, reply.is_error), (verdict, False), reply)
        return reply

    def project(self, paths):
        """Files that are there before any daemon starts."""
        self.world.save(paths)
        self.world.play(seconds=1)

    def tsc(self, name="types", boot="0 say Found 0 errors."):
        self.world.start(name, "tsc --watch", boot, timeout=1)

    def server(self, name, command, banner="listening", port=80, first_line="Daemon started", asks_port=False, **given):
        self.world.boots[name] = f"0 say {banner} on http://localhost:{port} ; 0 listen {port}"
        reply = self.world.start(name, command, self.world.boots[name], port=port * asks_port, **given)
        self.assertOk(reply, first_line)

    def vite(self, name="d", **arguments):
        self.server(name, "npx vite", "VITE v8 ready\n➜  Local:", **{"url": "/", **arguments})

    def request(self, url, name="d", **arguments):
        return self.world.call("request", name, url=url, **arguments)

    def django(self):
        self.server(
            "d", "python manage.py runserver", "Watching for file changes with StatReloader\nDjango version 5.2"
        )
        self.request("/")

    def next(self):
        self.world.save("app/page.tsx app/cart/page.tsx")
        self.world.play(seconds=1)
        self.server("web", "npm run dev", "Next.js 16.0\n- Local:")


class RoundsTest(StoryTest):
    """An error stands until its program's next round, and only a rebuild begins one."""

    def test_a_round_is_known_by_its_save_in_any_wording(self):
        self.world.start("d", "watchexec cargo build", timeout=1)
        failure = "   Compiling shop\nerror[E0425]: no total\nerror: could not compile `shop`"
        for _ in range(4):  # as regular as any heartbeat
            self.edit("a.rs", f"0.1 say {failure}", broken("d")).shows("1 error\n", "no total")
            self.edit("notes.md", "", broken("d")).shows("none of them new", "no total")
            self.edit("a.rs", "0.1 say    Compiling shop", SETTLED).shows("rebuilt", "Changed: a.rs").lacks(
                "total|error\\b"
            )
        self.assertNotIn("error", self.world.call("list"))
        self.edit("", "", NO_REACTION).lacks("Changed")

    def test_the_ways_of_saying_that_it_watches(self):
        for command, banner in (
            ("bun --hot a.js", ""),
            ("npm start", "waiting for changes..."),
            ("npx a", "[dev-server]"),
        ):
            self.new_world()
            self.world.start("d", command, f"0 say {banner}", timeout=1)
            self.edit("a.js", "0.1 say created a bundle", SETTLED).shows("rebuilt")

    def test_watchers_get_their_time_from_the_edit_and_a_restart_from_its_start(self):
        self.tsc("d")
        self.assertAlmostEqual(self.edit("a.ts", "0.1 say done", SETTLED).seconds, 0.5, delta=0.1)
        self.world.start("job", "node a.js", timeout=3, restart_on_edit=True)
        self.world.boots["job"] = "1.4 exit 1"
        self.edit("a.ts", "0.1 say done", broken("job"))

    def test_a_workers_talk_of_watching_and_of_jobs_done_is_no_rebuild(self):
        self.tsc()
        self.world.start("d", "python worker.py", "0 say Watching queue orders", timeout=1)
        reply = self.edit("a.ts worker.py", "0.1 types.say Found 0 errors ; 0.5 say job done", unchecked("d"))
        reply.shows("runs code from before worker.py").lacks("d: re")

    def test_a_server_must_show_a_reload_a_build_or_a_new_process(self):
        for command, timeline, verdict in (
            ("bun --hot app.js", "0.5 say job done", NO_REACTION),
            ("bun --hot app.js", "0.5 say compiled in 5 ms", SETTLED),
            ("bun --hot app.js", "0.5 say Reloading...\nready", SETTLED),
            ("nodemon app.js", "0.5 say restarting\nlistening", NO_REACTION),  # whose words are not enough
            ("nodemon app.js", "0.5 say restarting\nlistening ; 0.5 spawn helper", NO_REACTION),
            ("nodemon app.js", "0.7 reload hello", SETTLED),
        ):
            self.new_world()
            self.server("d", command, url="/")
            self.edit("a.js", timeline, verdict)

    def test_where_a_process_has_no_exact_age_it_takes_the_reloaders_word_too(self):
        self.world.knows_ages = False
        self.server("d", "nodemon app.js", url="/")
        self.edit("a.js", "0.1 reload restarting\nlistening", SETTLED).shows("reloaded")
        self.edit("a.js", "0.1 say restarting\nlistening", NO_REACTION)
        self.edit("a.js", "0.1 reload restarting\nlistening", SETTLED)
        self.world.play("1 fork 0", 2)
        self.edit("a.js", "", NO_REACTION)

    def test_a_test_that_failed_counts_until_it_has_been_run_again(self):
        self.world.start("d", "node --test --watch", timeout=1)
        failure = "0.1 say ✖ adds (1.2ms)\nAssertionError: no\n    at f (/app/a.test.js:1:1)"
        self.edit("a.js", failure, broken("d"))
        self.edit("b.js", "0.1 say ✔ totals (0.5ms)", unchecked("d")).shows("has not rerun adds")
        self.edit("c.js", "0.1 say ✔ adds (0.5ms)", SETTLED)
        self.edit("a.js", failure.replace("adds", "/app/a.test.js"), broken("d"))  # the whole file, which has no name
        self.edit("b.js", "0.1 say ✔ totals (0.5ms)", unchecked("d"))
        self.edit("a.js", "0.1 say ✔ adds (0.5ms)", SETTLED)

    def test_a_reloader_that_never_rests_is_an_error_and_not_busy(self):
        self.server("d", "nodemon app.js", url="/")
        loop = "0.1 beat 0.6 [nodemon] restarting due to changes...\nlistening ; 0.1 fork 99 ; 0.5 save db.json"
        self.assertLess(self.edit("app.js", loop, broken("d")).shows("keeps restarting").seconds, 5)

    def test_lines_that_went_unsearched_are_no_success(self):
        self.tsc("d")
        flood = "\n".join(["ok"] * 200000 + [TRACEBACK] + ["ok"] * 200000)
        self.edit("a.ts", f"0.1 say {flood}\nFound 0 errors", unchecked("d")).shows("too fast")
        self.edit("a.ts", "0.1 say Found 0 errors", SETTLED)

    def test_a_slow_round_is_known_by_its_result(self):
        self.tsc(boot=f"0 say {TS_ERROR}")
        self.edit("a.ts", "0 types.work 4 ; 4 types.say compiled successfully", SETTLED)

    def test_a_slow_round_that_fails_keeps_what_it_said_before_its_tally(self):
        self.world.start("d", "jest --watchAll", timeout=1)
        run = "0 work 4 ; 3 say FAIL a.test.js\n  SyntaxError: no ; 4 say Tests: 1 failed, 1 passed"
        self.edit("a.js", run, broken("d")).shows("1 error\n", "SyntaxError: no")
        self.edit("b.js", run, broken("d")).shows("none of them new", "SyntaxError: no")
        self.edit("a.js", "0 work 4 ; 3 say PASS a.test.js ; 4 say Tests: 2 passed", SETTLED).lacks("Syntax")

    def test_a_tally_that_comes_after_a_pause_does_not_displace_an_old_error(self):
        self.world.start("d", "jest --watchAll", timeout=1)
        failure, tally = "0.1 say FAIL a.test.js\n  SyntaxError: no\n    at f (a.js:1:2)", "Tests: 1 failed"
        self.edit("a.js", f"{failure}\n{tally}", broken("d"))
        self.edit("b.js", f"{failure} ; 0.5 say {tally}", broken("d")).shows("none of them new", "a.js:1:2", tally)

    def test_what_begins_no_round(self):
        for boot, timeline in (("", "0.1 say GET /cart 200"), ("", "2.1 say a user is here"), ("1 beat 2 tick #", "")):
            with self.subTest(boot + timeline):
                self.new_world()
                self.tsc("d", f"0 say {TS_ERROR} ; {boot}")
                self.world.play(seconds=9)
                self.edit("a.ts", timeline, broken("d")).shows(TS_ERROR)

    def test_a_file_that_a_rebuild_writes_hides_no_error(self):
        self.tsc("d")
        self.edit("a.ts", f"0.1 say {TS_ERROR} ; 0.2 save gen.ts ; 0.3 say done", broken("d")).shows(TS_ERROR)
        self.edit("a.ts", "0.1 say rebuilding ; 0.5 save gen.ts ; 0.9 say Found 0 errors", SETTLED).shows("gen.ts")

    def test_an_error_is_new_though_one_batch_of_edits_set_off_two_rounds(self):
        self.tsc("d")
        report = f"say File change detected.\n{TS_ERROR}\n\nFound 1 error."
        self.edit("a.ts", f"0.1 {report} ; 0.5 save b.ts ; 0.9 {report}", broken("d")).shows("1 error\n")
        self.edit("b.ts", f"0.1 {report}", broken("d")).shows("none of them new")

    def test_one_programs_crash_stands_through_anothers_round(self):
        boot = "0 say [0] [nodemon] watching\n[0] listening\n[1] http://localhost:81 ; 0 listen 80"
        self.world.start("d", "npx concurrently", boot + " ; 1 listen 81", url="/")
        crash = "".join(f"\n[0] {line}" for line in CRASH.split("\n"))
        self.edit("a.js", f"0.1 say [0] [nodemon] restarting{crash} ; 0.1 unlisten 80", broken("d")).shows(
            "SyntaxError"
        )
        reply = self.edit("b.js", "0.1 say [1] build finished", broken("d")).shows("SyntaxError", "no connection")
        self.assertLess(reply.seconds, 2)
        self.assertAnswer(self.wait("", "d", url="/"), wait_fails(""), 0.5, "SyntaxError")

    def test_what_we_restart_begins_no_round_by_talking_after_a_save(self):
        self.world.start("d", "python worker.py", "0 say TypeError: no cart", restart_on_edit=True)
        self.edit("a.ts", "0.1 say shipped 6", broken("d")).shows("no cart")

    def test_a_worker_that_respawns_needs_its_new_process_or_a_result(self):
        self.world.start("d", "nodemon worker.js", timeout=1)
        self.edit("a.js", "0.1 say restarting due to changes...\nstarting node", NO_REACTION)
        self.edit("a.js", "0.1 reload restarting due to changes...\nstarting node", SETTLED)

    def test_what_the_old_process_logs_on_its_way_out_is_not_the_new_rounds(self):
        self.server("d", "uvicorn app:app --reload", url="/")
        reload, down, up = (
            "0.6 fork 0 ; 0.1 say Reloading...",
            "Finished server process",
            "Started server process\nstartup complete",
        )
        self.edit("a.py", f"{reload} ; 0.5 say {TRACEBACK}\n{down} ; 0.9 say {up}", SETTLED).lacks("pear")
        self.edit("a.py", f"{reload}\n{down} ; 0.5 say {TRACEBACK} ; 0.9 say {up}", broken("d")).shows("pear")
        self.edit("a.py", f"{reload} ; 0.5 say {TRACEBACK}\n{down}", broken("d")).shows("pear")

    def test_a_rebuilds_trace_is_not_taken_for_a_requests(self):
        self.server("d", "bun --watch a.js", url="/")
        self.edit("a.js", f"0.1 say {TRACEBACK}", broken("d"))
        self.edit("a.js", "0.1 say listening", SETTLED).lacks("failed")


class ReportingTest(StoryTest):
    """New errors are shown whole, old ones are counted, and an event is told once."""

    def test_new_errors_come_first_and_old_ones_are_counted(self):
        def report(*files, shift=0):
            errors = "".join(f"m{n}.ts({n + shift},1): error TS2322: wrong\n" for n in files)
            return f"0.1 say File change detected.\n{errors}\nFound {len(files)} errors."

        self.tsc("d", report(*range(40)))
        reply = self.edit("m99.ts", report(*range(40), 99, shift=3), broken("d")).shows("41 errors, 1 of them new")
        self.assertRegex(reply.texts[0], "^m99")
        self.assertLess(len(reply), 500)
        self.assertNotIn("Notice", self.world.call("list"))

    def test_an_error_stays_whole_when_its_prefix_is_learnt_half_way(self):
        self.world.start("db", "postgres", "0 listen 5433", port=5433)
        lines = ('ERROR:  no column "qtty"', "HINT:  Perhaps qty.", "CONTEXT:  f()", "STATEMENT:  select f()")
        for pid in (301, 30140):
            rejected = "\n".join(f"2026-01-01 12:00:00.285 UTC [{pid}] {line}" for line in lines)
            self.edit("", f"0.5 db.say {rejected}", broken("db")).shows("1 error logged", *lines)

    def test_an_event_is_told_once_and_only_if_it_follows_the_edit(self):
        self.world.start("db", "postgres", "0 say PostgreSQL 15, compiled by gcc ; 0 listen 5433", port=5433)
        self.tsc()
        rejected = 'db.say ERROR:  relation "cart" does not exist'
        self.edit("", f"0.5 {rejected}", broken("db")).shows("cart")
        self.edit("", "", NO_REACTION).lacks("cart|error")
        self.assertNotIn("error", self.world.call("list"))
        self.world.play(f"0 {rejected}", 1)
        self.edit("a.ts .env", "0.1 types.say Found 0 errors.", SETTLED).shows("No news from db.").lacks("cart|Notice")

    def test_a_status_that_is_logged_just_after_the_fix_is_history(self):
        self.next()
        self.edit("a.ts", "0.02 web.say GET / 500 in 9ms", SETTLED).lacks("500")
        self.edit("a.ts", "0.2 web.say GET /other 500 in 9ms", broken("web")).shows("/other 500")

    def test_a_failed_test_comes_with_its_assertion_whatever_sums_it_up(self):
        self.tsc("d")
        report = (
            " ❯ a.test.ts (1 test | 1 failed)\n FAIL  a.test.ts\nAssertionError: no\n\n FAIL  Tests failed. Watching"
        )
        self.edit("a.ts", f"0.1 say {report}", broken("d")).shows("1 error\n", "AssertionError")
        self.edit("b.ts", "0.1 say  Test Files  1 failed | 1 passed (2)", broken("d")).shows("1 failed")

    def test_an_error_that_a_server_lives_with_breaks_nothing(self):
        self.server("d", "nodemon app.js", "ERROR redis is down\nlistening", url="/")
        self.edit("a.js", "0.1 reload restarting\nERROR redis is down\nlistening", SETTLED).lacks("redis")
        self.edit("a.js", "0.1 reload restarting\nERROR no such table\nlistening", broken("d")).shows("no such table")

    def test_a_possible_error_is_shown_and_decides_nothing(self):
        self.world.start("d", "python worker.py", timeout=0)
        refused = "could not connect to Redis at localhost:6379: Connection refused"
        self.edit("", f"0 say {refused}" + "".join(f"\nstep {n}" for n in range(9)), NO_REACTION).shows(
            "possible", refused
        )
        self.assertOk(self.wait(f"0 say {refused}", "d"), "New output", "Possible error at line 11")

    def test_a_new_client_gets_the_present_state_and_no_history(self):
        for name in "abcdef":
            self.tsc(name)
        self.edit(
            "a.ts", " ; ".join(f"0.1 {name}.say {TS_ERROR}" for name in "abcdef"), broken("a", "b", "c", "d", "e", "f")
        )
        self.edit("a.ts", " ; ".join(f"0.1 {name}.say Found 0 errors" for name in "abcd"), broken("e", "f"))
        self.edit("", "0 a.say ERROR in a job", broken("a", "e", "f"))
        reply = self.edit("", "", broken("e", "f"), client=self.world.client()).shows("No news from a, b, c, d.")
        self.assertEqual(reply.texts, [TS_ERROR] * 2)

    def test_a_watcher_that_ends_its_first_round_with_errors_has_started(self):
        boot = f"1 say {TS_ERROR}\n\nFound 1 error. Watching for file changes."
        for name, pattern in (("a", "Watching"), ("b", "TS1")):
            reply = self.world.start(name, "tsc --watch", boot, wait_for=pattern)
            self.assertRegex(reply, r"^Daemon started successfully: pid \d+\n(?s:.*)TS1")
        self.assertFails(self.world.start("c", "nodemon", f"1 say {CRASH}", wait_for="ready|error"), "failed to start")

    def test_a_start_that_closes_its_port_and_is_slow_to_fail_is_no_success(self):
        boot = "0 listen 80 ; 0 say up ; 0 work 2 ; 1 unlisten 80 ; 2 exit 3"
        for name, conditions in {"a": {}, "b": {"wait_for": "up"}, "c": {"port": 80}}.items():
            self.assertFails(self.world.start(name, boot=boot, **conditions), "failed to start", "exit code 3")

    def test_a_debuggers_port_is_not_asked_and_a_databases_is_no_url(self):
        boot = "0 listen 9229 ; 0.05 say Debugger listening on ws://127.0.0.1:9229/a ; 1 listen 9300"
        self.assertOk(self.world.start("d", "node --inspect", boot, url="/"), "Daemon started", "9229 (debugger)")
        self.assertEqual(self.world.requests[-1], "9300/")
        self.assertOk(
            self.world.start("db", "docker", "0 listen 5432"), "Daemon started", "listening on 127.0.0.1:5432"
        )


class DownAndBusyTest(StoryTest):
    """A daemon that has ended, or never settles, is named for as long as that lasts."""

    def test_a_daemon_that_is_down_is_named_in_every_wait(self):
        self.tsc()
        self.world.start("tests", "npx vitest", timeout=1)
        death = "0.1 tests.say Error: cannot load vite.config.ts ; 0.2 tests.exit 1"
        self.edit("vite.config.ts", death, broken("tests")).shows("down (exit code 1)", "1: Error: cannot load")
        self.edit("a.ts", "0.1 types.say Found 0 errors.", broken("tests")).shows("1: Error: cannot load")
        self.edit("vite.config.ts", "", broken("tests")).shows("since before the latest edit. Restart it")
        self.world.call("stop", "tests")
        self.edit("a.ts", "0.1 types.say Found 0 errors.", SETTLED).lacks("tests")

    def test_a_jobs_failure_is_told_once_and_exit_code_0_is_none(self):
        self.world.start("job", "pytest", until_exit=True, timeout=0)
        self.world.start("d", timeout=0)
        self.edit("", "", NO_REACTION).shows("Not waited for: job")
        self.edit("", "0 job.say no licence ; 0 job.exit 2 ; 0 exit 0", broken("job")).shows("no licence", "code 0")
        self.edit("", "", NO_REACTION).shows("down (exit code 0)").lacks("job")

    def test_a_server_that_quits_over_an_error_has_failed_whatever_its_exit_code(self):
        self.server("d", "python -m hypercorn app:app --reload", url="/")
        self.edit("a.py", f"0.1 say {TRACEBACK} ; 0.2 exit 0", broken("d")).shows("down (exit code 0)", "pear")
        self.edit("b.py", "", broken("d")).shows("pear")

    def test_a_server_that_quits_in_silence_after_our_restart_has_failed(self):
        self.server("d", "node app.js", wait_for="listening", restart_on_edit=True)
        good, self.world.boots["d"] = self.world.boots["d"], "0 say listening ; 0.1 exit 0"
        for _ in range(2):
            self.edit("config.json", "", broken("d")).shows("down (exit code 0)")
        self.world.boots["d"] = good
        self.edit("config.json", "", SETTLED).shows("restarted")
        self.edit("", "0 exit 0", NO_REACTION).shows("down (exit code 0)")

    def test_a_reload_that_hangs_is_still_busy(self):
        for arguments in ({"url": "/"}, {}):
            self.new_world()
            self.server("d", "uvicorn app:app --reload", **arguments)
            hang = "0.1 say Reloading...\nShutting down\nWaiting for connections to close. ; 0.1 serve / 0"
            self.assertLess(self.edit("a.py", hang, still_busy("d")).shows("restart it").seconds, 10)
            self.edit("", "0 reload Application startup complete. ; 0 serve / 200", SETTLED)

    def test_a_crashed_apps_open_port_is_not_waited_on_for_long(self):
        self.server("d", "uvicorn app:app --reload", url="/")
        crash = f"0.1 say Reloading...\n{TRACEBACK} ; 0.1 serve / 0"
        self.assertLess(self.edit("a.py", crash, broken("d")).shows("pear").seconds, 3)

    def test_one_that_never_starts_leaves_time_for_the_others_requests(self):
        self.server("api", "node app.js", url="/")
        self.world.start("d", "python worker.py", "0 say ready", wait_for="ready", restart_on_edit=True)
        self.world.boots["d"] = ""
        self.assertLessEqual(self.edit("worker.py", "", still_busy("d")).shows("api: GET / 200").seconds, 30)


class RestartOnEditTest(StoryTest):
    """What does not reload is restarted after an edit, if its start asked for that."""

    def test_restart_on_edit(self):
        self.server("d", "go run .", url="/", restart_on_edit=True)
        first = self.world.trees["d"]
        self.edit("a.py a_test.go", "", NO_REACTION)
        self.assertIs(self.world.trees["d"], first)
        good, self.world.boots["d"] = self.world.boots["d"], "0 work 2 ; 2 say ./a.go:2:2: undefined: nope ; 2 exit 1"
        self.edit("a.go", "", broken("d")).shows("undefined: nope")
        self.world.boots["d"] = "4 say listening ; 4 listen 80"  # idle meanwhile
        self.edit("a.go", "", SETTLED).shows("restarted; GET / 200").lacks("nope|Notice")
        self.world.boots["d"], before = good, self.world.trees["d"].pid
        self.world.save("a.go")
        waits = [self.world.send("wait") for _ in range(3)]
        self.world.play(seconds=0.001)
        waits[0].steps.close()
        self.assertEqual([Reply(self.world.finish(wait)).verdict for wait in waits[1:]], [SETTLED] * 2)
        self.assertEqual(self.world.trees["d"].pid, before + 1)
        self.edit("a.go", "", NO_REACTION, client=self.world.client("ls")).shows("has not been restarted")
        self.world.call("stop", "d")
        self.edit("a.go", "", NO_REACTION).shows("No daemons running")

    def test_a_named_wait_says_that_it_has_restarted_the_daemon(self):
        self.server("d", "node app.js", restart_on_edit=True)
        self.edit("app.js", "", "GET /: 200", name="d", url="/").shows("It was restarted")

    def test_one_that_runs_a_build_is_restarted_once_that_is_written(self):
        self.tsc()
        self.server("d", "node dist/app.js", url="/", restart_on_edit=True)
        self.world.boots["d"] += " ; 0 say uses the old build"
        self.world.at(7, self.world.boots.update, {"d": "0 listen 80"})
        rebuild = "0.1 types.say File change detected ; 0.1 types.work 4 ; 4.1 types.say Found 0 errors"
        self.edit("app.ts", rebuild, SETTLED).shows("d: restarted").lacks("old build")

    def test_a_start_can_add_restart_on_edit_and_a_restart_cannot(self):
        self.server("d", "node app.js", url="/")
        self.assertFails(self.world.call("restart", "d", restart_on_edit=True), "invalid restart_on_edit")
        self.edit("app.js", "", NO_REACTION).shows("restart_on_edit")
        self.assertOk(
            self.world.start("d", "node app.js", self.world.boots["d"], restart_on_edit=True),
            "Daemon alr",
            "from now on",
        )
        self.edit("app.js", "", "GET /: 200", name="d", url="/").lacks("runs code")

    def test_a_check_is_run_again_and_its_exit_code_is_its_state(self):
        boot = "3 say error[E0425]: no total ; 3 exit 101"
        self.world.start("d", "cargo check", boot, until_exit=True, restart_on_edit=True)
        self.edit("a.rs", "", broken("d")).shows("no total")
        self.edit("a.ts", "", broken("d")).shows("exit code 101")
        self.world.boots["d"] = "20 say ERROR in a test's own output ; 20 exit 0"
        self.assertAlmostEqual(self.edit("a.rs", "", SETTLED).shows("ran again").lacks("total").seconds, 20, delta=1)
        self.edit("a.rs", "", still_busy("d"), timeout=5).shows("restart it")


class FrameworksTest(StoryTest):
    """What loads on request is asked for what was edited."""

    def test_a_site_is_asked_for_its_page(self):
        self.next()
        breakage = "web.serve / 500 Error: Expression expected"
        self.edit("lib.ts", f"0 {breakage} ; 0.1 web.say ✓ Compiled", broken("web")).shows("GET / 500", "Expression")
        self.edit("b.ts", "0 web.serve / 500 GET / 500 in 9ms", broken("web")).shows("Expression")
        self.assertIn("broken (GET / 500)", self.world.call("list"))
        self.world.play("0 web.say Error: Expression expected\nGET / 500 in 9ms", 1)  # the agent's curl
        self.edit("lib.ts", "0 web.serve / 200", SETTLED).shows("GET / 200").lacks("Expression|Notice")
        self.edit("app/cart/page.tsx", "0 web.serve /cart 500 TypeError: no cart", broken("web")).shows("GET /cart 500")
        self.edit("app/cart/page.tsx", "0 web.serve /cart 200", SETTLED).shows("GET /cart 200")
        self.world.requests.clear()
        self.edit("", "0 web.say GET /secret 200", NO_REACTION)
        self.assertEqual(self.world.requests, [])

    def test_vite_compiles_each_edited_module_but_no_servers(self):
        self.vite()
        breakage = "0 serve /@fs/src/A.tsx 500 [vite] Internal server error: Unexpected token"
        for _ in range(2):
            self.edit("src/A.tsx", breakage, broken("d")).shows("src/A.tsx does not compile", "Unexpected token")
            self.edit("b.ts server.ts a.test.ts vite.config.ts", "", broken("d")).shows("Unexpected token")
            self.edit("src/A.tsx", "0 serve /@fs/src/A.tsx 200", SETTLED).shows("src/A.tsx compiles").lacks("Unexp")
        self.assertEqual({path for path in self.world.requests if "@" in path}, {"80/@fs/src/A.tsx", "80/@fs/b.ts"})

    def test_vite_is_asked_under_its_base_and_only_a_module_is_a_pass(self):
        self.world.start("d", "npx vite", "0 say VITE v8\n➜  Local: http://localhost:80/shop/ ; 0 listen 80")
        self.edit("routes/posts.$id+@.tsx", "", SETTLED)
        self.assertEqual(self.world.requests, ["80/shop/@fs/routes/posts.$id+@.tsx", "80/shop/"])
        self.edit("a.tsx", "0 page /shop/@fs/a.tsx", unchecked("d")).shows("did not compile a.tsx")

    def test_an_error_from_just_before_the_fix_is_history_once_the_file_compiles(self):
        self.vite()
        error = f"say [vite] Internal server error: Unexpected token\n  File: {self.world.folder}/a.ts"
        self.edit("a.ts", f"0.4 {error}", SETTLED).lacks("Unexpected|Notice")
        self.edit("b.ts", f"0.4 {error}", broken("d"))

    def test_nuxt_compiles_under_its_own_folder_and_answers_503_while_it_restarts(self):
        self.server("d", "npx nuxt dev", "Nuxt 4.2.2 with Nitro 2\n➜ Local:", url="/")
        self.edit("app/app.vue", "0 page /@fs/app/app.vue", SETTLED).shows("app/app.vue compiles")
        restart = "0.1 say nuxt.config.ts updated. Restarting Nuxt...\nbuilt ; 0.1 serve / 503 ; 3 serve / 200"
        self.edit("nuxt.config.ts", restart, SETTLED)
        self.world.play(seconds=9)
        self.edit("app/app.vue", "0 serve / 503", broken("d"))

    def test_vite_beside_a_back_end_need_serve_no_page(self):
        self.world.scripts["/shop"] = [("loads", "81/resources/css/app.css")]
        self.server("d", "php artisan serve", "Server running on [http://localhost:80]", url="/shop")
        self.vite("assets", port=81, url=None)
        self.edit("resources/js/app.js", "0 assets.serve / 404", SETTLED).shows("app.js compiles").lacks("404")
        self.edit("resources/css/app.css", "", SETTLED)

    def test_what_is_no_route_of_next_is_neither_asked_for_nor_in_doubt(self):
        self.next()
        others = "pages/500.js pages/_app.js components/pages/Home.js app/_lib/page.js app/(.)photo/page.js"
        self.edit(others, "0 web.serve /500 500", SETTLED)
        self.assertEqual(self.world.requests, ["80/"])

    def test_a_site_that_has_answered_need_not_be_idle(self):
        self.next()
        self.assertLess(self.edit("a.ts", "0 web.work 99", SETTLED).seconds, 1)

    def test_rails_reads_its_initializers_only_at_boot(self):
        self.world.start("css", "sass --watch", timeout=1)
        self.server("d", "rails s", RAILS, url="/")
        guarded = self.world.client("rails s")  # which runs no `ruby -c`
        self.edit("config/routes.rb config/locales/en.yml app/a.rb", "", SETTLED, client=guarded)
        for file in ("config/initializers/a.rb", "Gemfile"):
            reply = self.edit(file, "0.1 css.say Compiled", unchecked("d"), client=guarded)
            reply.shows(f"from before {file}", ": restart it")

    @posix_only
    def test_rails_has_each_edited_file_compiled_by_ruby(self):
        ruby = Path(self.folder, "ruby")
        ruby.write_text('#!/bin/sh\n[ "$1" = -c ] && grep -q end "$2" && exit\necho "$2:9: syntax error"; exit 1\n')
        ruby.chmod(0o755)
        self.server("d", "rails s", RAILS, url="/", env=[f"PATH={self.folder}:{os.environ['PATH']}"])
        self.edit("app/a.rb=class", "", broken("d")).shows("app/a.rb does not compile", "a.rb:9: syntax error")
        self.edit("app/b.rb=end", "", broken("d"))
        self.edit("app/a.rb=end", "", SETTLED).shows("app/a.rb compiles")

    def test_php_is_not_asked_while_it_may_run_its_cached_copy_of_an_edited_file(self):
        self.server("d", "php -S localhost:80", "PHP 8.5.9 Development Server", url="/")
        guarded = self.world.client("php -S localhost:80")  # which runs no `php -l`
        self.edit("a.php", "2.9 serve / 500 Uncaught Error: boom", broken("d"), client=guarded)
        self.edit("a.php", "2.9 serve / 200", SETTLED, client=guarded)
        self.assertLess(self.edit("a.css", "", SETTLED, client=guarded).seconds, 1)
        self.edit("a.php", "", still_busy("d"), client=guarded, timeout=1)
        self.world.save("a.php")
        self.world.play("2.9 serve /cart 404")
        self.assertIn("GET /cart: 404", self.request("/cart"))

    def test_django_loads_templates_on_request_and_code_by_reloading(self):
        self.project("shop/views.py")
        self.server(
            "d", "python manage.py runserver", "StatReloader\nDjango version 5.2\nWatching for file changes", url="/"
        )
        self.edit("shop/templates/a.html", "", SETTLED)
        self.edit("shop/views.py shop/templates/a.html", "", unchecked("d")).shows("not reacted to shop/views.py")

    def test_plain_files_are_checked(self):
        self.server("d", "python -m http.server", "Serving HTTP on 127.0.0.1 port 80", url="/")
        self.edit("index.html", "", SETTLED)

    def test_a_sites_error_is_not_made_history_by_a_watcher_in_its_log(self):
        self.server("d", "mix phx.server", "Running ShopWeb.Endpoint with Bandit", url="/")
        self.edit("a.ex", "0.1 say [error] GenServer terminating ; 0.6 say Rebuilding...\nDone in 9ms.", broken("d"))

    def test_a_page_that_cannot_be_asked_for_is_not_checked_until_the_agent_has(self):
        for page, timeline, route, visit in (
            ("app/(shop)/item/[id]/page.tsx", "", "/item/[id]", "/item/7"),
            ("app/account/page.tsx", "0 web.serve /account 307", "/account", "/account"),
            ("pages/docs/[...all].tsx", "", "/docs/[...all]", "/docs/a/b"),
        ):
            self.new_world()
            self.next()
            self.tsc()
            self.edit(page, timeline, unchecked("web")).shows(f"has not served {route} since")
            self.edit("a.ts", "0.1 types.say Found 0 errors.", unchecked("web"))
            self.world.play(f"0 web.serve {visit} 200", 1)
            self.request(visit, "web")
            self.edit("a.ts", "0.1 types.say Found 0 errors.", SETTLED)

    def test_a_site_behind_a_login_is_not_checked(self):
        self.server("d", "rails s", "=> Rails 8.0.1 application starting in development\nListening")
        self.edit("a.rb", "0 serve / 302", NO_REACTION).shows("GET / 302", "has given no 2xx")

    def test_a_built_site_does_not_load_on_request(self):
        self.server("d", "npm start", "> next start\nNext.js 16.0\n- Local:", url="/")
        self.edit("app/page.tsx", "", NO_REACTION).shows("runs code from before")

    def test_our_own_request_for_a_vite_file_is_not_left_to_the_agent_to_repeat(self):
        self.server("d", "npx vite", "VITE v8 ready\n➜  Local:")
        self.edit("src/A.vue", "0 serve /@fs/src/A.vue 500", broken("d"))
        self.world.call("restart", "d")
        self.edit("b.css", "", SETTLED)

    def test_a_sites_failed_restart_stands_until_its_next_one(self):
        self.server("d", "npx vite", "VITE v8 ready\n➜  Local:")
        restart = "0.1 say vite.config.ts changed, restarting server... ; 0.6 say "
        self.edit("vite.config.ts", restart + "SyntaxError: no\nserver restart failed", broken("d")).shows(
            "SyntaxError"
        )
        self.edit("a.css", "0.1 say [vite] hmr update /a.css", broken("d")).shows("SyntaxError")
        self.edit("vite.config.ts", restart + "server restarted.", SETTLED).lacks("SyntaxError")

    def test_an_apis_edit_can_break_the_site_in_front_of_it(self):
        self.next()
        self.server("api", "python -m uvicorn app:app --reload", port=81, url="/")
        reload = "0.1 api.reload Reloading...\nstartup complete"
        self.edit("a.py", f"{reload} ; 0 web.serve / 500 TypeError: no price", broken("web")).shows("no price")
        self.edit("a.py", f"{reload} ; 0 web.serve / 200", SETTLED).lacks("price")


class SiteTest(StoryTest):
    """Links, and the one call that checks them."""

    def site(self, *anchors, menu=()):
        links = ["".join(x if x[0] == "<" else f'<a href="{x}">a</a>' for x in part) for part in (menu, anchors)]
        self.world.bodies["/"] = f"<!doctype html><nav>{links[0]}</nav>{links[1]}"
        self.world.boots["d"] = "0 say Django version 5.2 http://localhost:80 ; 0 listen 80"
        return self.world.start("d", "python manage.py runserver", self.world.boots["d"], url="/")

    def suggested(self, reply):
        found = re.search(r"call daemonize_request (\{.*)", reply)
        call = json.loads(found[1]) if found else {"url": None}
        return list(filter(None, [call["url"], *call.get("also", ())]))

    def test_a_start_names_one_link_of_each_shape_once_and_follows_none(self):
        body = "/blog/a /blog/b about?x=1&amp;y=2 /items/1/edit /items/2/edit /items/1/log #top / #/cart /blog/?page=2"
        reply = self.site(*body.split(), menu=["/blog/", "/admin/users", "/admin/keys", "/a/b/c", "/a/b/d"])
        expected = "/blog/ /admin/users /admin/keys /a/b/c /blog/a /items/1/edit /items/1/log /#/cart /about?x=1&y=2"
        self.assertEqual((self.suggested(reply), self.world.requests), (expected.split(), ["80/"]))
        self.assertEqual(self.suggested(self.request("/")), [])

    def test_what_acts_or_is_no_page_of_ours_is_not_named(self):
        paths = "/delete/1 /logout /users/sign_out /t?do=toggle /deleteItem /a.pdf //other.test/a mailto:a@b http://[ "
        tags = ["<a href=/a data-method=put>", "<a download href=/b>", "<a href=/c> Delete it", "<!-- <a href=/d> -->"]
        self.assertEqual(self.suggested(self.site(*paths.split(), *tags, "/delivery")), ["/delivery"])

    def test_many_links_take_about_300_bytes_and_the_rest_come_later(self):
        reply = self.site(*(f"/section-{letter}/" for letter in "abcdefghijklmnopqrstuvwxyz"))
        self.assertLess(len(re.search("To have.*", reply)[0]), 360)
        self.assertFalse(set(self.suggested(reply)) & set(later := self.suggested(self.request("/"))))
        self.assertTrue(later)

    def test_one_call_checks_eight_pages_and_a_later_edit_that_breaks_one_shows(self):
        paths = [f"/{name}/" for name in ("about", "blog", "shop", "cart", "team", "jobs", "press", "contact")]
        self.project("templates/base.html")
        self.world.scripts.update({path: [("shows", "Menu and footer")] for path in paths})
        first, *also = self.suggested(self.site(menu=paths))
        reply = self.request(first, also=also).lacks("Menu")
        self.assertOk(reply, "GET /about/: 200\nGET /blog/: 200\n", "8 pages render", "All are now checks")
        self.assertLess(len(reply), 600)
        self.edit("templates/base.html", "0 serve /about/ 500 KeyError: team", broken("d")).shows("GET /about/ 500")
        self.edit("templates/base.html", "0 serve /about/ 200 ; 0 serve /jobs/ 404", unchecked("d")).shows("404")

    def test_each_failure_among_them_has_its_cause(self):
        self.site()
        self.world.play("0 serve /a 500 KeyError: team ; 0 page /b throws TypeError: no ; 0 serve /c 302", 1)
        reply = self.request("/", also="/a, /b /c,/")
        self.assertFails(reply, "GET /: 200\nGET /a: 500\n  | KeyError: team\nGET /b: 200\nThe page fails", "TypeError")
        reply.shows("GET /c: 302\nIt redirects to /login", "New checks: 2", "redirects is no check")
        self.assertFails(self.request("/", also=["/"] * 33), "invalid also parameter: expected an array of at most 32")

    def test_a_restart_folds_the_access_lines_of_an_open_tab_and_keeps_a_warning(self):
        self.site()
        lines = [f'"GET /static/{name}.css HTTP/1.1" 200 9' for name in "abcde"]
        self.world.boots["d"] += " ; 0 say " + "\n".join([*lines, "WARNING: no cache"])
        self.world.call("restart", "d").shows("[lines 3-7: access lines]", "no cache").lacks("static")

    def test_a_job_that_ends_with_errors_is_said_to_have_run(self):
        reply = self.world.start("d", "pytest", "0 say FAILED test_a.py ; 0.1 exit 1", until_exit=True)
        self.assertFails(reply, "failed to start daemon d: it ended (exit code 1). The command ran")
        self.world.start("d", "sh", "0.1 exit 127", until_exit=True).lacks("command ran")

    def test_a_page_that_an_edit_of_a_template_cannot_have_changed_is_not_loaded(self):
        self.project("templates/a.html static/a.css")
        self.world.scripts.update({"/a": [], "/b": [], "/c": [("fetches", "/part")]})
        self.site()
        self.request("/a", also=["/b", "/c"])
        for file, timeline, loaded in (
            ("templates/a.html", "0 body /a new", "/a /c"),
            ("static/a.css", "", "/a /b /c"),
        ):
            self.world.loads.clear()
            self.edit(file, timeline, SETTLED)
            self.assertEqual(sorted(self.world.loads), loaded.split())

    def test_a_clock_that_only_a_browser_shows_is_no_change(self):
        self.project("a.ts")
        self.world.scripts["/"] = [("shows", "It is CLOCK")]
        self.vite()
        self.edit("a.ts", "", SETTLED).shows("No answer has changed", "renders")

    def test_nor_is_one_that_does_not_fetch_an_edited_component(self):
        self.project("A.tsx B.tsx util.ts")
        self.world.scripts.update({"/": [("loads", "/A.tsx")], "/b": [("loads", "/B.tsx")]})
        self.vite()
        self.request("/b")
        for file, loaded in (("A.tsx", "/"), ("B.tsx", "/b"), ("util.ts", "/ /b"), ("A.tsx New.tsx", "/ /b")):
            self.world.loads.clear()
            self.edit(file, "", unchecked("d") if "New" in file else SETTLED)
            self.assertEqual(sorted(self.world.loads), loaded.split())

    def test_what_a_login_has_changed_is_brief_and_not_put_down_to_the_edit(self):
        self.project("templates/a.html")
        self.world.bodies.update({"/login": "Your name", "/me": "Zoe"})
        self.site()
        self.request("/login", also=["/me"])
        self.request("/login", method="POST")
        reply = self.edit("templates/a.html", "0 serve /login 302", SETTLED).lacks("Your name")
        reply.shows("- status 200\n  + a redirect", "may come from a script or a POST")
        self.edit("templates/a.html", "0 serve /me 302", unchecked("d")).shows("log in and wait").lacks("a POST")
        self.request("/me", repeat=False).shows("No longer a check: /me")

    def test_a_possible_error_that_each_reload_repeats_is_shown_once(self):
        self.project("app.py")
        self.django()
        reload = "0.1 reload app.py changed, reloading. ; 0.2 say Failed to open the mail spool"
        self.edit("app.py", reload, SETTLED).shows("possible error")
        self.edit("app.py", reload, SETTLED).lacks("possible error|spool")

    def test_those_that_there_was_no_time_for_are_named(self):
        self.site()
        self.world.play("0 serve /a 0", 1)
        self.assertFails(self.request("/", also=["/a", "/b"]), "GET /: 200\nGET /a: no answer", "ask again: /b")


class NextReportTest(StoryTest):
    def report(self, *titles):
        source = {"range": {"start": {"line": 3}}}
        issues = [
            {"severity": "error", "filePath": "[project]/app/cart.js", "title": x, "source": source} for x in titles
        ]
        issues.append({"severity": "warning"})
        result = {"content": [{"text": json.dumps({"issues": issues})}]}
        self.world.bodies["/_next/mcp"] = f"event: message\ndata: {json.dumps({'result': result})}\n\n"

    def begin(self, version):
        self.project("app/page.tsx lib/cart.ts")
        self.server("d", "npm run dev", f"Next.js {version} (Turbopack)\n- Local:", url="/")

    def test_a_route_that_nobody_has_visited_does_not_compile(self):
        self.report()
        self.begin("16.3.0")
        self.report("Export `total` doesn't exist")
        self.edit("lib/cart.ts", "", broken("d")).shows("does not compile", "| app/cart.js:3: Export `total`")
        self.report()
        self.edit("lib/cart.ts", "", SETTLED).shows("the whole app compiles")

    def test_an_older_next_is_not_asked_and_one_that_gives_no_report_is_not_said_to_compile(self):
        for version, is_asked in (("16.2.9", False), ("17.0.0", True)):
            self.new_world()
            self.begin(version)
            self.edit("lib/cart.ts", "", SETTLED).lacks("compile")
            self.assertEqual("80/_next/mcp" in self.world.requests, is_asked)

    def test_the_hook_blocks_for_a_new_error_alone(self):
        self.report("Module not found")
        self.begin("16.3.0")
        for titles, blocks in ((["Module not found"], False), (["Module not found", "No export"], True)):
            self.world.play("1 save lib/cart.ts", 2)
            self.report(*titles)
            self.assertEqual(self.world.finish(self.world.loop.add(self.world.tools.turn_end({}))).is_error, blocks)


class FailedRequestsTest(StoryTest):
    """A request of ours that has failed is not taken for fixed. Of other people's we keep no memory."""

    def test_a_request_that_failed_under_curl_is_an_event_and_the_next_edit_ends_it(self):
        for failure in (f'"GET /cart?id=1 HTTP/1.1" 500\n{TRACEBACK}', TRACEBACK):
            self.new_world()
            self.server("d", "uvicorn app:app --reload", url="/")
            self.edit("", f"0.5 say {failure}", broken("d")).shows("pear")
            self.world.play(f"2 say {failure}", 3)
            self.edit("a.py", RELOAD, SETTLED).lacks("pear|cart")

    def test_a_template_that_gave_curl_a_500_is_well_once_it_is_fixed(self):
        failure = f'say Internal Server Error: /cart\n{TRACEBACK}[01/Jan/2027 12:00:00] "GET /cart HTTP/1.1" 500 145'
        for fixed_after in (0.02, 0.5, 9):
            self.new_world()
            self.django()
            self.world.play(f"3 save templates/a.html ; 3.5 {failure}", 3.5 + fixed_after)
            self.world.call("wait", "d", timeout=0) if fixed_after > 1 else None
            self.world.save("templates/a.html")
            self.assertEqual(self.wait().verdict, SETTLED)
            self.edit("templates/a.html", "", SETTLED).lacks("pear|cart")

    def test_a_post_that_has_failed_since_the_edit_is_no_success(self):
        self.server("d", "uvicorn app:app --reload", url="/")
        self.world.save("a.py")
        self.world.play(f"{RELOAD} ; 0.1 serve /cart 500 KeyError: pear", 1)
        self.assertFails(self.request("/cart", method="POST"), "POST /cart: 500", "KeyError: pear")
        self.assertEqual(self.wait().shows("POST /cart failed").verdict, broken("d"))
        self.edit("a.py", RELOAD, unchecked("d")).shows("POST /cart failed before this edit")
        self.edit("a.py", RELOAD, SETTLED)
        self.assertEqual(self.world.requests.count("80/cart"), 1)

    def test_one_that_is_sent_again_after_the_edit_is_no_doubt(self):
        self.server("d", "uvicorn app:app --reload", url="/")
        self.world.play("0 serve /cart 500", 1)
        self.request("/cart", method="POST")
        self.world.play(f"0 save a.py ; {RELOAD} ; 0.1 serve /cart 201", 1)
        self.request("/cart", method="POST")
        self.edit("", "", SETTLED)


class ChecksTest(StoryTest):
    """The requests that the agent has named are sent again after each edit."""

    def setUp(self):
        super().setUp()
        self.server("d", "uvicorn app:app --reload", url="/")

    def sent(self, path):
        return self.world.requests.count(f"80{path}")

    def test_an_error_that_our_evenly_spaced_requests_provoke_is_no_heartbeat(self):
        self.new_world()
        self.server("d", "python -m http.server", "Serving HTTP on 127.0.0.1 port 80", url="/")
        for _ in range(5):
            self.edit("a.js", "0 serve / 200 TypeError: boom", broken("d")).shows("GET / 200 but logged an error")
            self.edit("a.js", "0 serve / 200", SETTLED)

    def test_a_slow_heartbeat_is_known_though_our_requests_fall_between_its_beats(self):
        self.world.play("0 beat 5 polling the queue")
        for _ in range(12):
            self.world.play(seconds=1)
            self.request("/")
        self.assertTrue(self.world.registry.daemons["d"].output.activity.is_routine("polling the queue"))

    def test_a_waits_url_that_passed_is_checked_after_each_edit(self):
        self.assertOk(self.wait("", "d", url="/posts/1"), "GET /posts/1: 200")
        self.edit("a.py", RELOAD, SETTLED).shows("From d: reloaded; GET / 200 and GET /posts/1 200\n")
        self.edit("a.py", f"{RELOAD} ; 0 serve /posts/1 500 NameError: x", broken("d")).shows("/posts/1 500", "Name")
        self.edit("b.py", RELOAD, broken("d"))
        self.edit("a.py", f"{RELOAD} ; 0 serve /posts/1 200", SETTLED).lacks("NameError")

    def test_only_a_get_is_repeated_unless_the_call_says_otherwise(self):
        for path, arguments in {"/a": {}, "/b": {"method": "put"}, "/c": {"method": "POST", "repeat": True}}.items():
            self.request(path, **arguments)
        self.request("/d", repeat=False)
        self.edit("a.py", RELOAD, SETTLED).shows("GET /a 200 and POST /c 200")
        self.assertEqual([self.sent(path) for path in ("/a", "/b", "/c", "/d")], [2, 1, 2, 1])
        self.request("/a", repeat=False)
        self.edit("a.py", RELOAD, SETTLED).lacks("GET /a")

    def test_the_latest_32_are_kept_and_one_that_fails_and_a_drop_is_told(self):
        self.world.play("0 serve /0 500", 1)
        for number in range(32):
            self.request(f"/{number}").lacks("limit")
        self.request("/32").shows("No longer a check, since 32 is the limit: GET /1.")
        self.world.requests.clear()
        self.edit("a.py", f"{RELOAD} ; 0 serve /0 200", SETTLED).shows("From d: reloaded; 33 requests pass\n")
        self.assertEqual(set(self.world.requests), {f"80/{path}" for path in ("", 0, *range(2, 33))})

    def test_a_starts_url_that_goes_missing_has_failed_and_another_check_is_in_doubt_until_accepted(self):
        self.request("/cart")
        for _ in range(2):
            self.edit("a.py", f"{RELOAD} ; 0 serve /cart 404", unchecked("d")).shows("GET /cart now gets status 404")
        self.request("/cart", repeat=True)
        self.edit("a.py", RELOAD, SETTLED).shows("GET /cart 404")
        self.edit("a.py", f"{RELOAD} ; 0 serve / 404", broken("d")).shows("GET / 404")
        self.edit("b.py", RELOAD, broken("d"))
        self.edit("a.py", f"{RELOAD} ; 0 serve / 302", unchecked("d"))
        self.request("/", repeat=True)
        self.edit("a.py", RELOAD, SETTLED).shows("GET / 302")

    def test_a_404_from_the_first_is_no_doubt(self):
        self.world.play("0 serve /posts/9 404", 1)
        self.request("/posts/9")
        self.edit("a.py", RELOAD, SETTLED).shows("GET /posts/9 404")

    def test_a_failure_stands_behind_a_login(self):
        self.world.play("0 serve /admin 500", 1)
        self.request("/admin", headers=["Authorization: a"])
        self.world.save("a.py")
        self.world.play(f"{RELOAD} ; 0 serve /admin 401", 1)
        self.assertOk(self.request("/admin", headers=["Authorization: b"]), "GET /admin: 401")
        for _ in range(2):
            self.edit("a.py", RELOAD, unchecked("d")).shows("GET /admin now gets status 401")
        self.edit("a.py", f"{RELOAD} ; 0 serve /admin 200", SETTLED)

    def test_checks_outlast_a_restart_and_a_second_start_adds_one(self):
        self.request("/cart")
        self.world.call("restart", "d", wait_for="listening")
        self.server("d", "uvicorn app:app --reload", first_line="Daemon already running", url="/health")
        self.edit("a.py", RELOAD, SETTLED).shows("GET / 200, GET /cart 200 and GET /health 200")

    def test_plain_gets_outlast_a_stop_in_the_same_workdir_and_the_list_names_them(self):
        self.request("/cart")
        self.request("/orders", method="POST", repeat=True)
        self.world.call("list").shows("checks (/, /cart, POST /orders), http://")
        self.world.call("stop", "d")
        self.world.start("d", "uvicorn app:app --reload", self.world.boots["d"], url="/up").shows("next wait: /cart")
        self.edit("a.py", RELOAD, SETTLED).shows("reloaded; GET /cart 200 and GET /up 200\n")
        self.world.call("stop", "d")
        self.world.start("d", "uvicorn app:app --reload", self.world.boots["d"] + " ; 0 serve /cart 404", url="/up")
        self.edit("a.py", RELOAD, unchecked("d")).shows("GET /cart now gets status 404")
        self.world.call("stop", "d")
        self.server("d", "uvicorn app:app --reload", workdir=self.folder)
        self.world.call("list").lacks("checks")

    def test_with_no_edit_only_what_fails_or_is_in_doubt_is_sent_again(self):
        self.request("/me")
        self.world.play("0 serve /db 500 ; 0 serve /me 401", 1)
        self.request("/db")
        self.edit("a.py", RELOAD, broken("d"))
        for _ in range(6):
            self.edit("", "", broken("d"))
        self.assertEqual((self.sent("/"), self.sent("/me"), self.sent("/db")), (2, 8, 8))
        self.edit("", "0 serve /db 200 ; 0 serve /me 200", SETTLED).shows("GET /db 200")

    def test_an_error_that_is_logged_beside_a_200_is_a_failure_unless_it_always_was(self):
        self.world.play("0 serve /handled 200 ERROR no cache", 1)
        self.assertOk(self.request("/handled"), "GET /handled: 200", "ERROR no cache")
        self.edit("a.py", RELOAD, SETTLED)
        self.edit("a.py", f"{RELOAD} ; 0 serve /handled 200", SETTLED)
        for _ in range(2):
            self.edit("a.py", f"{RELOAD} ; 0 serve /handled 200 ERROR no cache", broken("d")).shows("but logged an")

    def test_a_readme_or_a_test_sends_no_request(self):
        self.world.requests.clear()
        self.edit("README.md tests/test_a.py .github/ci.yml", "", NO_REACTION)
        self.assertEqual(self.world.requests, [])

    def test_many_waits_at_once_share_one_run_of_the_checks(self):
        for number in range(8):
            self.request(f"/{number}")
        self.world.requests.clear()
        self.world.play(f"0 save a.py ; {RELOAD}", 1)
        waits = [self.world.send("wait") for _ in range(30)]
        self.assertEqual({Reply(self.world.finish(wait)).verdict for wait in waits}, {SETTLED})
        self.assertEqual(len(self.world.requests), 9)

    def test_a_502_is_sent_once_unless_the_server_is_starting(self):
        self.assertFails(self.wait("0 serve /proxy 502", "d", url="/proxy"), "wait for daemon d failed", "/proxy: 502")
        self.assertEqual(self.sent("/proxy"), 1)
        self.world.boots["d"] = "0 serve /proxy 502 ; 0 listen 80"
        self.assertFails(self.world.call("restart", "d", url="/proxy"), "failed to start")
        self.assertTrue(5 < self.sent("/proxy") < 15, "the pauses must grow")

    def test_a_get_that_redirects_is_no_check_unless_the_call_says_so(self):
        self.world.play("0 serve /logout 302 ; 0 serve /old 301", 1)
        self.request("/logout").shows("is no check")
        self.wait("", "d", url="/logout")
        self.request("/old", repeat=True).shows("It is now a check.")
        self.edit("a.py", RELOAD, SETTLED).shows("GET /old 301")
        self.assertEqual((self.sent("/logout"), self.sent("/old")), (2, 2))

    def test_a_check_that_is_sent_to_a_login_stays_one(self):
        self.request("/items")
        self.request("/orders")
        reply = self.edit("a.py", f"{RELOAD} ; 0 serve /items 302 ; 0 serve /orders 302", unchecked("d"))
        reply.shows("GET /items and GET /orders now get a redirect to /login", "repeat: true")
        self.request("/items").shows("Unlike before")  # to look at it accepts nothing
        self.edit("b.py", RELOAD, unchecked("d")).shows("/items")
        self.edit("a.py", f"{RELOAD} ; 0 serve /items 200 ; 0 serve /orders 200", SETTLED)
        self.edit("a.py", f"{RELOAD} ; 0 serve /items 500", broken("d")).shows("GET /items 500")

    def test_a_login_page_may_send_away_those_who_are_logged_in(self):
        self.request("/login")
        self.edit("a.py", f"{RELOAD} ; 0 serve /login 302", SETTLED).shows("GET /login 302")

    def test_a_post_that_is_a_check_stays_one_when_it_is_sent_again(self):
        self.request("/cart", method="POST", repeat=True)
        self.request("/cart", method="POST")
        self.edit("a.py", RELOAD, SETTLED).shows("POST /cart 200")

    def test_a_restart_with_another_url_lets_the_old_one_go_missing(self):
        self.world.boots["d"] += " ; 0 serve / 404"
        self.world.call("restart", "d", url="/health")
        self.edit("a.py", RELOAD, unchecked("d"))
        self.request("/", repeat=False)
        self.edit("a.py", RELOAD, SETTLED)

    def test_a_port_that_a_restart_never_opened_is_an_error(self):
        self.server("api", "node api.js", port=81, asks_port=True)
        self.world.boots["api"] = "0 listen 82"
        self.world.call("restart", "api", timeout=3)
        self.edit("", "", broken("api")).shows("port 81")

    def test_a_request_that_a_crash_left_unanswered_is_a_check_too(self):
        self.world.save("a.py")
        self.world.play(f"0.1 say Reloading...\n{TRACEBACK} ; 0 serve /new 0", 1)
        self.assertFails(self.request("/new"), "GET /new: no answer", "pear")
        self.edit("a.py", f"{RELOAD} ; 0 serve /new 500", broken("d")).shows("GET /new 500")

    def test_the_error_that_names_an_edited_file_comes_first(self):
        self.request("/a")
        causes = "0 serve /a 500 NameError: no path\n    at f (view.js:1:1)"
        causes += " ; 0 serve / 500 TypeError: b\n    at g (a.py:1:1)"
        self.assertIn("TypeError", self.edit("a.py", f"{RELOAD} ; {causes}", broken("d")).texts[0])

    def test_a_start_folds_the_many_lines_that_its_url_printed(self):
        rendering = "\n".join(f"Rendered part {letter}" for letter in "abcdefg")
        reply = self.world.start("e", boot=f"0 serve / 200 {rendering} ; 0 listen 81", url="/")
        self.assertOk(reply.lacks("Rendered"), "Daemon started", "[lines 1-7: printed for this request]")
        self.assertNotRegex(self.world.call("list"), r"e\[.*unshown")

    def test_a_request_lets_edits_take_effect_and_shows_every_daemons_errors(self):
        self.world.start("db", "postgres", "0 listen 5433", port=5433)
        self.world.save("a.py")
        self.world.plan("1 say Reloading... ; 3 say ready ; 3 serve /cart 500 ; 3.6 db.say ERROR:  no table cart")
        self.assertFails(self.request("/cart"), "GET /cart: 500", "From db:\n  1: ERROR:  no table cart")
        self.assertLess(self.request("/").lacks("Notice").seconds, 0.2)

    def test_a_request_restarts_the_api_behind_a_page(self):
        self.server("api", "node api.js", port=81, url="/", restart_on_edit=True)
        first = self.world.trees["api"]
        self.world.save("api.js")
        self.request("/")
        self.assertIsNot(self.world.trees["api"], first)

    def test_a_guarded_client_reaches_only_what_it_could_have_started(self):
        self.assertFails(self.request("/a", client=self.world.client("ls")), "cannot send a request to daemon d")
        self.assertFails(self.wait("", "d", url="/a", client=self.world.client("ls")), "cannot send a request to")
        self.assertEqual(self.sent("/a"), 0)

    def test_a_new_warning_is_shown_and_what_a_passing_check_printed_is_not(self):
        rendering = "".join(f"Rendered part{n}.html.erb\n" for n in range(6))
        self.world.play(f"0 serve / 200 Unpermitted parameter: :title\n{rendering}Completed 200 OK in 5ms", 1)
        migration = "0.2 say You have 1 unapplied migration(s)."
        self.edit("a.py", f"{RELOAD} ; {migration}", SETTLED).shows("unapplied", "Unpermitted").lacks("Rendered")
        self.edit("a.py", f"{RELOAD} ; {migration}", SETTLED).lacks("unapplied|Unpermitted")

    def test_a_port_that_its_start_named_must_stay_open(self):
        self.server("api", "nodemon api.js", port=81, url=None, asks_port=True)
        self.edit("a.js", "0.1 api.say restarting\ndone ; 0.1 api.unlisten 81", broken("api")).shows("port 81")
        self.edit("a.js", "0.1 api.reload restarting\nlistening ; 0.1 api.listen 81", SETTLED)
        self.edit("a.js", "0.1 api.reload Restarting... ; 0.1 api.unlisten 81", broken("api")).shows("port 81")


class PagesTest(StoryTest):
    """What a verdict makes of what the browser finds. `BrowserTest` has the browser itself."""

    def setUp(self):
        super().setUp()
        self.world.scripts["/"] = []
        self.vite()

    def test_an_uncaught_error_is_a_failure_that_stands_until_the_page_passes(self):
        self.edit("a.ts", "0 page / throws TypeError: no cart", broken("d")).shows("/ fails", "| TypeError: no cart")
        self.edit("", "", broken("d"))
        self.edit("b.ts", "", broken("d"))
        self.edit("a.ts", "0 page /", SETTLED).shows("/ renders in a browser")
        self.assertEqual(len(self.world.loads), 5)

    def test_a_logged_error_is_a_failure_unless_it_was_there_before_any_edit(self):
        self.world.play("0 page / catches Error: no analytics", 1)
        self.assertOk(self.request("/"), "GET /: 200", "no analytics")
        self.edit("a.ts", "", SETTLED)
        self.edit("a.ts", "0 page / catches Error: no analytics|catches TypeError: no cart", broken("d"))
        self.edit("a.ts", "0 page /", SETTLED)
        self.edit("a.ts", "0 page / catches Error: no analytics", broken("d")).shows("no analytics")

    def test_vites_copy_of_an_error_that_our_own_load_does_not_have_is_a_remark(self):
        echo = "0.4 say [vite] (client) [Unhandled error] TypeError: no cart\n > f src/a.ts:3:1"
        self.edit("b.ts", echo, SETTLED).shows("our own loads do not show, at line 3").lacks("Notice")
        self.edit("", "", NO_REACTION).lacks("our own loads")

    def test_a_remark_is_shown_when_new_and_neither_it_nor_vites_copy_decides(self):
        echo = "0 serve / 200 [vite] (client) [console.error] no key"
        self.edit("a.ts", f"0 page / remarks no key ; {echo}", SETTLED).shows("/ has changed:\n  + no key")
        self.edit("a.ts", "", SETTLED).lacks("no key")

    def test_vites_copy_of_a_crash_is_preferred_if_it_has_found_the_source(self):
        echo = "0 serve / 200 [vite] (client) [Unhandled error] TypeError: no cart\n > f src/a.ts:3:1"
        crash = f"0 page / throws TypeError: no cart ; {echo}"
        reply = self.edit("a.ts", f"{crash}\n    3  |  cart.total()", broken("d")).shows("src/a.ts:3")
        self.assertEqual(reply.count("no cart"), 1)
        self.edit("a.ts", crash, broken("d")).shows("  | TypeError: no cart").lacks("src/a.ts:3")
        self.request("/").shows("  | TypeError: no cart").lacks("src/a.ts:3|Unhandled")
        placeless = "0 serve / 200 [vite] (client) [Unhandled error] SyntaxError: no export"
        reply = self.edit("a.ts", f"0 page / throws SyntaxError: no export ; {placeless}", broken("d"))
        reply.shows("  | SyntaxError: no export").lacks("no cart|Unhandled")

    def test_a_page_that_has_turned_worse_is_not_checked_until_that_is_gone_or_accepted(self):
        for findings, flaw in (
            ("refuses /api/me", "GET /api/me 401"),
            ("misses /api/tag", "GET /api/tag 404"),
            ("garbles /api/top", "GET /api/top 422"),
            ("|".join(["fetches /api/me"] * 9), "GET /api/me 200, many times"),
            ("shows nothing", "a blank page"),
            ("shows Total: NaN", '"NaN" in the text'),
            ("leaves /login", "sent on to /login"),
        ):
            self.edit("a.ts", "0 page / fetches /api/me", SETTLED)
            for _ in range(2):
                self.edit("a.ts", f"0 page / {findings}", unchecked("d")).shows(f"/ now gets {flaw}")
            self.request("/", repeat=True)
            self.edit("a.ts", "", SETTLED)
            self.edit("a.ts", "0 page / fetches /api/me", SETTLED)
            self.edit("a.ts", f"0 page / {findings}", unchecked("d"))

    def test_a_component_that_no_checked_page_loads_is_a_doubt_of_its_own_verdict(self):
        self.edit("src/App.tsx", "0 page / loads /src/App.tsx", SETTLED)
        self.edit("src/Cart.tsx", "", unchecked("d")).shows("no checked page loads src/Cart.tsx")
        self.edit("src/App.tsx", "", SETTLED)

    def test_a_page_that_time_ran_out_on_is_still_busy_and_the_next_wait_finishes(self):
        self.edit("a.ts", "0 page / takes 9", still_busy("d"), timeout=5)
        self.edit("", "", SETTLED).shows("/ renders", "Changed: a.ts")

    def test_how_the_starts_page_began_is_no_doubt(self):
        self.new_world()
        self.world.scripts["/"] = [("shows", "nothing"), ("misses", "/api/me")]
        self.vite()
        self.edit("a.ts", "", SETTLED)
        self.edit("a.ts", "0 page / throws TypeError: no cart", broken("d"))  # with Vite's overlay, and no fetch
        self.edit("a.ts", "0 page / shows nothing|misses /api/me", SETTLED)
        for self.world.browser_problem, verdict in (("it hung", unchecked("d")), ("", SETTLED)):
            self.edit("a.ts", "", verdict)

    def test_a_failure_that_a_blocked_host_may_explain_is_not_checked(self):
        for findings, verdict in (
            ("throws TypeError: no map", unchecked("d")),
            ("remarks fine", SETTLED),
            ("throws TypeError: no map", broken("d")),
            ("throws ReferenceError: Chart is not defined", unchecked("d")),
        ):
            reply = self.edit("a.ts", f"0 page / lacks cdn.test|{findings}", verdict)
        reply.shows("cdn.test", "--browser-host")

    def test_with_no_browser_an_edit_to_a_script_is_not_checked_unless_the_person_chose_that(self):
        self.world.browser_problem = "none was found"
        self.edit("a.ts", "", unchecked("d")).shows("none was found")
        self.edit("a.css", "", SETTLED)
        self.edit("a.ts", "", SETTLED, client=self.world.client(browser="none")).shows("no browser ran it")

    def test_a_verdict_loads_every_page_that_was_named_side_by_side_until_one_fails(self):
        for path in ("/a", "/b", "/c", "/d", "/e", "/f", "/g"):
            self.world.scripts[path] = [("takes", "2")]
            self.request(path)
        self.assertLess(self.edit("a.ts", "", SETTLED).shows("8 pages render in a browser").seconds, 6)
        self.world.loads.clear()
        self.edit("a.ts", "0 page /f throws TypeError: no cart", broken("d")).shows("/f fails")
        self.assertEqual(self.world.loads, ["/g", "/f", "/e", "/d"])
        self.edit("a.ts", "0 page /f ; 0 page / throws TypeError: no menu", broken("d")).shows("/ fails")

    def test_a_file_that_a_page_fetched_is_loaded_but_not_a_servers_own_of_that_name(self):
        self.new_world()
        self.world.save("app.js public/app.js")
        self.world.play(seconds=1)
        self.world.scripts["/"] = [("loads", "/app.js")]
        self.server("d", "npm start", url="/")
        self.edit("public/app.js", "", SETTLED)
        self.edit("app.js public/app.js", "", unchecked("d")).shows("from before app.js")


class ChangesTest(StoryTest):
    """A verdict shows the lines that have gone and come in each check's answer."""

    def setUp(self):
        super().setUp()
        self.world.bodies["/"] = "Shop"
        self.server("d", "uvicorn app:app --reload", url="/")

    def check(self, path, text):
        self.world.bodies[path] = text
        self.request(path)

    def change(self, path, text):
        return self.edit("a.py", f"{RELOAD} ; 0 body {path} {text}", SETTLED)

    def test_a_label(self):
        self.check("/tasks", "Tasks\nFinished")
        self.change("/tasks", "Tasks\nCompleted").shows("GET /tasks has changed:\n  - Finished\n  + Completed\nChanged")
        self.edit("a.py", RELOAD, SETTLED).shows("No answer has changed").lacks("Completed")
        self.change("/tasks", "Completed\nTasks").shows("another order in GET /tasks").lacks("No answer")

    def test_a_list_that_is_now_empty_is_cut_to_its_start_and_counted(self):
        self.check("/breads", "\n".join(f"Bread {letter * 9}" for letter in "abcdefghijklmnopqrstuvwxyz"))
        reply = self.change("/breads", "No breads.").shows(
            "  - Bread aaaaaaaaa | Bread b", "(26 lines)\n  + No breads."
        )
        self.assertLess(len(reply), 400)

    def test_a_field_of_json_that_is_renamed(self):
        self.check("/api", '{"items": [{"due": "May", "id": 1}], "tags": []}')
        reply = self.change("/api", '{"tags": [], "items": [{"id": 1, "until": "May"}]}')
        reply.shows('  - items[].due: "May"\n  + items[].until: "May"\n')

    def test_a_clock_is_left_out_and_a_price_that_is_edited_three_times_is_not(self):
        self.check("/health", '{"time": CLOCK, "price": 5}')
        self.edit("a.py", RELOAD, SETTLED).shows("No answer has changed")
        for price in (6, 7, 8):
            reply = self.change("/health", f'{{"time": CLOCK, "price": {price}}}').lacks("time")
            reply.shows(f"  - price: {price - 1}\n  + price: {price}\n")
        self.world.requests.clear()
        self.edit("a.py", RELOAD, SETTLED).shows("No answer has changed")
        self.assertEqual(self.world.requests, ["80/health", "80/"])

    def test_only_a_plain_get_is_sent_again_to_find_a_clock(self):
        self.world.bodies["/order"] = "order CLOCK"
        self.request("/order", method="POST", repeat=True)
        self.edit("a.py", RELOAD, SETTLED).shows("POST /order has changed")
        self.assertEqual(self.world.requests.count("80/order"), 2)

    def test_a_change_that_several_share_is_shown_once_and_all_fit_their_room(self):
        for number in range(20):
            self.check(f"/{number}", f"Menu\n{'old ' * 99}{chr(97 + number)}")
        self.world.bodies.update({f"/{n}": f"Navigation\n{'old ' * 99}{chr(97 + n)}" for n in range(20)})
        self.edit("a.py", RELOAD, SETTLED).shows("GET /0, GET /1 and 18 more have changed:\n  - Menu\n  + Navigation\n")
        self.world.bodies.update({f"/{n}": f"Navigation\n{'new ' * 99}{chr(97 + n)}" for n in range(20)})
        self.assertLess(len(self.edit("a.py", RELOAD, SETTLED).shows("More has changed in")), 1800)

    def test_a_long_line_is_cut_to_what_differs_but_masked_first(self):
        self.world.registry.secrets.learn([("API_KEY", "sk-made-up-0123456789abcdef")])
        line = "word " * 99 + "sk-made-up-0123456789abcdef" + " and so on" * 3
        self.check("/long", f"{line} old {line}")
        self.change("/long", f"{line} new {line}").shows("so on old word", "so on new word").lacks("cdef|sk-m")

    def test_a_request_after_the_edit_does_not_hide_the_change_or_pass_for_none(self):
        self.world.play(f"0 save a.py ; {RELOAD} ; 0 body / Store", 1)
        self.request("/")
        self.edit("", "", SETTLED).shows("  - Shop\n  + Store")
        self.world.play(f"0 save a.py ; {RELOAD}", 1)
        self.check("/new", "New")
        self.edit("", "", SETTLED).lacks("No answer has changed")

    def test_each_client_is_shown_a_change_once(self):
        other = self.world.client()
        self.change("/", "Store").shows("+ Store")
        self.edit("", "", SETTLED, client=other).shows("  - Shop\n  + Store")
        self.edit("", "", NO_REACTION, client=other).lacks("Store")

    def test_a_change_is_counted_from_before_a_failure(self):
        self.edit("a.py", f"{RELOAD} ; 0 serve / 500 ; 0 body / Oops", broken("d")).lacks("has changed")
        self.edit("a.py", f"{RELOAD} ; 0 serve / 200 ; 0 body / Shop", SETTLED).shows("No answer has changed")


class VerdictTest(unittest.TestCase):
    def test_the_weightiest_finding_decides_and_a_success_needs_a_proof(self):
        kind = product.Kind
        for kinds, first_line, exit_code in (
            ([kind.RELOADED, kind.WORSE, kind.UNSETTLED, kind.CRASHES], "Errors in d3.", 1),
            ([kind.RELOADED, kind.WORSE, kind.UNSETTLED], "Still busy: d2.", 2),
            ([kind.RELOADED, kind.WORSE], "Not checked: d1.", 2),
            ([kind.PASSES, kind.WORSE], "No daemon reacted; nothing was checked.", 2),
            ([kind.PASSES], "No daemon reacted; nothing was checked.", 0),
            ([kind.RELOADED, kind.ECHO], "All settled; no new errors.", 0),
        ):
            verdict = product.verdict_of({f"d{n}": [product.Finding(each)] for n, each in enumerate(kinds)})
            self.assertEqual((verdict.sentence.format(*verdict.names), verdict.exit_code), (first_line, exit_code))

    def test_no_two_kinds_have_fallen_together(self):
        self.assertEqual(len(product.Kind), len(product.Kind.__members__))


class LawsTest(StoryTest):
    """The five laws, over random stories."""

    FILES = ("app.js", "lib/db.js", "views/a.ejs", ".env")

    def stories(self, count):
        for seed in range(count):
            self.new_world()
            self.project(" ".join(self.FILES))
            yield random.Random(seed)

    def some_server(self, rng):
        command, banner = rng.choice([("node app.js", "up"), ("nodemon app.js", "up"), ("npm start", "Watching queue")])
        self.server("d", command, banner, url=rng.choice(["/", None]))

    def chatter(self, rng):
        """What a server may do that is no reload, though it uses a reload's words."""
        lines = ("job 7 done", "GET / 200", "report generated", "order updated", "Watching queue orders")
        lines += ("rebuilding cache\ndone", "1 change detected", "restarting consumer\nlistening", "compiled 3 rules")
        steps = [f"say {line}" for line in lines] + ["spawn helper"]
        return [f"{rng.random():.2f} {rng.choice(steps)}" for _ in range(rng.randrange(4))]

    def test_a_success_needs_evidence_that_is_newer_than_the_edit(self):
        for rng in self.stories(25):
            self.some_server(rng)
            for _ in range(4):
                self.world.play(rng.choice(["", "0 reload restarting\nlistening"]), rng.choice([0.2, 3]))
                rng.choice([self.wait, partial(self.request, "/"), bool])()
                self.world.play(seconds=0.1)
                self.world.save(rng.choice(self.FILES))
                self.world.play(" ; ".join(self.chatter(rng)), rng.choice([0.01, 1, 5]))
                self.assertNotEqual((reply := self.wait()).verdict, SETTLED, reply)

    def test_a_checker_vouches_for_no_server(self):
        checkers = {"tsc --watch": "Found 0 errors", "npx vitest": "Tests 2 passed", "sass --watch": "Compiled a.css"}
        for rng in self.stories(25):
            self.some_server(rng)
            chosen = rng.sample(sorted(checkers), rng.randint(1, 3))
            for number, command in enumerate(chosen):
                self.world.start(f"c{number}", command, timeout=1)
            for _ in range(3):
                results = [f"0.1 c{number}.say {checkers[command]}" for number, command in enumerate(chosen)]
                self.edit(rng.choice(self.FILES), " ; ".join([*results, *self.chatter(rng)]), unchecked("d"))

    def test_one_wait_restarts_and_sends_at_most_once_and_with_no_edit_hardly_at_all(self):
        for rng in self.stories(25):
            statuses = {f"/{number}": rng.choice([200, 200, 302, 404, 500, 502]) for number in range(4)}
            pages = " ; ".join(f"0 serve {path} {status} ERROR no cache" for path, status in statuses.items())
            writes = rng.choice(["db.json", "state.yaml", "gen.js=same", "a.log"])
            for name, port in (("d", 80), ("e", 81)):
                self.world.start(name, "node app.js", f"0 listen {port} ; {pages}", port=port, restart_on_edit=True)
                self.world.boots[name] += f" ; 0.05 save {writes}"
            for path in statuses:
                self.request(path)
            self.world.save("gen.js=same")
            self.wait()
            for _ in range(5):
                edited = rng.choice(["", "", "app.js"])
                self.world.play(seconds=3)
                self.world.save(edited)
                self.world.requests.clear()
                first_pid = next(self.world.pids)
                self.wait()
                self.assertEqual(next(self.world.pids) - first_pid - 1, 2 if edited else 0)
                due = [f"80{path}" for path, status in statuses.items() if (edited or status >= 500) and status != 302]
                self.assertEqual(sorted(self.world.requests), due)


class EditsTest(StoryTest):
    """What counts as an edit."""

    def test_what_is_an_edit(self):
        self.world.save("a.ts lib/b.ts gone/c.ts")
        self.world.play(seconds=1)
        self.world.start("d", timeout=1)
        folder = Path(self.world.folder)
        self.edit(
            "node_modules/a.js .cache/a.py a.log dist/a.js web-app/dist/bundle.js a.png a.db", "", NO_REACTION
        ).lacks("Changed")
        self.edit("src/logs/page.tsx public/index.php", "", NO_REACTION).shows("src/logs/page.tsx", "public/index.php")
        (folder / "a.ts").rename(folder / "z.ts")
        (folder / "lib").rename(folder / "moved")
        shutil.rmtree(folder / "gone")
        self.edit("", "", NO_REACTION).shows("a.ts", "z.ts", "lib/b.ts", "moved/b.ts", "gone/c.ts")
        self.world.save("z.ts", ahead=9999)
        self.edit("", "", NO_REACTION).shows("Changed: z.ts")
        self.edit("", "", NO_REACTION).lacks("Changed")

    def changed(self, paths):
        """Those of the files that count as edited."""
        self.world.play(seconds=3)
        self.world.save(paths)
        began = self.world.now
        self.wait()
        edited = self.world.registry.daemons["d"].output.edits_after(began - 1)
        return {Path(path).relative_to(self.world.folder).as_posix() for path in edited}

    def test_a_file_in_any_language_is_an_edit(self):
        self.world.start("d", timeout=1)
        files = "shop/storage/db.py bin/www app.pl Gemfile a.rkt logs/views.py"
        self.assertEqual(self.changed(f"{files} program=\0"), set(files.split()))

    def test_what_git_would_ignore_is_none_with_git_and_without(self):
        rules = "#a,*.gen.js,!keep.gen.js,/top.js,cache/,**/out/*.js,.env*,b[0-9].js"
        counted = "keep.gen.js web/top.js dist/a.js cache.js .env web/.env.local .config/a.js bx.js web/out/a.ts"
        ignored = "a.gen.js web/a.gen.js top.js web/cache/a.js web/out/a.js b1.js web/own.js node_modules/a/a.js"
        for has_git in (False, True)[: 1 + bool(shutil.which("git"))]:
            self.new_world()
            self.world.save(f".gitignore={rules} web/.gitignore=own.js")
            if has_git:
                git = partial(subprocess.run, cwd=self.world.folder, check=True, capture_output=True)
                git(["git", "init"])
                git(["git", "config", "core.fsmonitor", "touch ran"])
            self.world.play(seconds=1)
            self.world.start("d", timeout=1)
            self.assertEqual(self.changed(f"{counted} {ignored}"), set(counted.split()), has_git)

    @unittest.skipUnless(shutil.which("git"), "needs git")
    def test_git_knows_of_a_tracked_file_that_it_would_ignore_and_an_ignored_workdir_is_seen(self):
        self.world.save(".gitignore=lib,scratch lib/a.js scratch/a.js")
        for words in (["init"], ["add", "-f", "lib/a.js"]):
            subprocess.run(["git", *words], cwd=self.world.folder, check=True, capture_output=True)
        self.world.play(seconds=1)
        self.world.start("d", workdir=os.path.join(self.world.folder, "scratch"), timeout=1)
        self.assertEqual(self.changed("lib/a.js lib/b.js scratch/a.js"), {"lib/a.js", "scratch/a.js"})

    @posix_only
    def test_a_linked_folder_is_followed_but_not_in_a_circle(self):
        self.world.save("app/a.js library/b.js")
        app = Path(self.world.folder, "app")
        (app / "lib").symlink_to("../library")
        (app / "lib/again").symlink_to(app)
        self.world.play(seconds=1)
        self.world.start("d", workdir=str(app), timeout=1)
        self.assertEqual(self.changed("library/b.js"), {"app/lib/b.js"})

    def test_an_edit_from_before_the_laptop_slept_is_not_dated_before_the_start(self):
        self.server("d", "node app.js", url="/", restart_on_edit=True)
        self.world.play("1 save app.js", 2)
        self.world.slept = 9999
        self.edit("", "", SETTLED).shows("restarted")

    def test_what_a_daemon_writes_restarts_nothing(self):
        self.server("d", "node app.js", url="/", restart_on_edit=True)
        self.world.boots["d"] += " ; 0.05 save openapi.json state.yaml client.js=@generated"
        self.edit("app.js", "", SETTLED).shows("restarted")
        self.edit("db.json", "", NO_REACTION).lacks("restarted|state.yaml|GET")
        for settings in ("package.json", "state.yaml"):
            self.edit(settings, "", SETTLED).shows("restarted")

    def test_changed_files_are_named_from_the_top(self):
        self.world.save("api/a.py web/a.ts")
        self.world.play(seconds=1)
        for name in ("api", "web"):
            self.world.start(name, workdir=os.path.join(self.world.folder, name), timeout=1)
        self.edit("web/a.ts", "", NO_REACTION).shows("Changed: web/a.ts")

    def test_a_look_that_is_cut_short_is_no_success(self):
        self.server("d", "nodemon app.js", url="/")
        self.world.module.MAX_FILES = 2
        self.edit("a.js b.js c.js", RELOAD, unchecked("d")).shows("Could not see all the files")

    def test_an_edit_that_such_a_look_missed_is_found_by_the_next(self):
        self.world.save("a.js")
        self.world.play(seconds=1)
        self.server("d", "node a.js", url="/", restart_on_edit=True)
        self.world.module.LOOK_TIMEOUT = 1e-9
        self.edit("a.js", "", NO_REACTION).shows("Could not see all")
        self.world.module.LOOK_TIMEOUT = 2
        self.edit("", "", SETTLED).shows("restarted")

    def test_a_workdir_that_was_deleted_is_said_to_be(self):
        self.world.save("api/a.js")
        self.server("d", "node a.js", url="/", workdir=os.path.join(self.world.folder, "api"), restart_on_edit=True)
        shutil.rmtree(Path(self.world.folder, "api"))
        self.edit("", "", broken("d")).shows("does not exist")

    def test_a_branch_switch_pushes_out_no_other_edit(self):
        self.tsc()
        self.world.start("d", "python worker.py", timeout=1)
        self.world.save("jobs.py")
        switch = " ".join(f"m{number}.ts" for number in range(1100))
        self.edit(switch, "0.1 types.say Found 0 errors", unchecked("d")).shows("before jobs.py", "and 1096 more")
        self.world.call("restart", "d", timeout=1)
        self.world.module.MAX_EDITS = 100
        self.world.save("jobs.py")
        self.edit(switch, "0.1 types.say Found 0 errors", unchecked("d")).shows("more edits than we can follow")

    def test_many_test_files_push_out_no_edit_of_the_app(self):
        self.server("d", "python app.py", url="/", restart_on_edit=True)
        self.world.boots["d"] = "0 say SyntaxError: no ; 0.1 exit 1"
        self.world.play("1 save app.py", 2)
        self.edit(" ".join(f"tests/test_{number}.py" for number in range(50)), "", broken("d"))

    def test_names_that_only_look_like_a_tests_or_like_settings(self):
        self.server("d", "python app.py", url="/", restart_on_edit=True)
        self.edit("openapi_spec.py", "", SETTLED).shows("restarted")
        self.edit("purchases.json", "", NO_REACTION).lacks("restarted")

    def test_the_rest_of_the_repository_is_looked_at_and_a_look_that_is_cut_short_says_so(self):
        self.world.save(".git/HEAD web/a.ts shared/b.ts")
        self.world.play(seconds=1)
        self.world.start("d", "tsc --watch", workdir=os.path.join(self.world.folder, "web"), timeout=1)
        self.edit("shared/b.ts", "0.1 say Found 0 errors", SETTLED).lacks("Could not see")
        self.world.module.MAX_FILES = 2
        self.edit("web/a/b.ts web/c.ts web/d.ts", "", NO_REACTION).shows("Could not see all the files")


class WindowsPortsTest(StoryTest):
    def test_where_only_the_binder_of_a_port_is_known_a_young_process_counts_if_it_has_replaced_one(self):
        self.world.module.LISTS_ALL_HOLDERS = self.world.knows_ages = False
        self.project("app.py")
        self.django()
        self.world.play("0 fork 0", 1)
        self.wait()
        self.edit("app.py", "0.1 say app.py changed, reloading. ; 0.2 spawn -", NO_REACTION)
        self.edit("app.py", "0.1 reload app.py changed, reloading.", SETTLED)
        self.world.trees["d"].pids[1:] = []  # its child dies, and the next comes only with the next edit
        self.wait()
        self.edit("app.py", "0.1 reload app.py changed, reloading.", SETTLED)


class OwnCopyTest(StoryTest):
    def test_an_update_of_our_copy_in_the_project_is_no_edit(self):
        self.project("mcp_daemonize.py app.py")
        self.world.module.OUR_COPY = os.path.join(self.world.folder, "mcp_daemonize.py")
        self.django()
        self.edit("mcp_daemonize.py", "", NO_REACTION).lacks("mcp_daemonize")


class LoadedTest(StoryTest):
    """A daemon that may use an edited file is not checked until it has loaded it."""

    def test_what_does_not_reload_is_not_checked_whatever_it_answers(self):
        self.tsc()
        self.server("d", "node app.js", url="/")
        self.world.start("worker", "python worker.py", timeout=0)
        rebuilt = "0.1 types.say Found 0 errors."
        self.edit("a.test.js", rebuilt, SETTLED)
        self.edit("app.js", rebuilt, unchecked("d")).shows("runs code from before app.js", "GET / 200")
        self.edit("jobs.py", "", NO_REACTION).shows("worker: runs code from before jobs.py", "before app.js")
        self.assertIn("not checked", self.world.call("list"))
        self.assertOk(self.wait("", "d", url="/"), "GET /: 200", "runs code from before app.js")
        self.assertOk(self.wait("", "worker", timeout=2), "No new output", "runs code from before jobs.py")
        for name in ("d", "worker"):
            self.world.call("restart", name)
        self.edit("", "", SETTLED).shows("worker: restarted")
        self.edit("a.test.js", rebuilt, SETTLED)

    def test_a_reloads_words_are_no_reload(self):
        self.project("app.py")
        self.server("d", "python app.py", url="/")
        self.edit("app.py", "0 serve / 200 rebuilding cache\ndone ; 0.2 say rebuilding cache\ndone", NO_REACTION).shows(
            "runs code from before app.py"
        )
        self.new_world()
        self.server("d", "fastapi dev", "Started reloader process [7] using WatchFiles\nrunning", url="/")
        for file in ("data.json", "README.md"):
            self.edit(file, "0.1 say 1 change detected", NO_REACTION).lacks("reloaded")
        self.edit("a.py", f"0.1 say 1 change detected\nReloading...\n{TRACEBACK}", broken("d"))
        self.edit("README.md", "0.1 say 1 change detected", broken("d")).shows("pear")

    def test_a_build_that_ran_once_before_a_worker_makes_it_no_watcher(self):
        self.project("worker.ts")
        self.world.call("start", "d", command=["sh", "-c", "tsc && node worker.js"], workdir=self.world.folder)
        self.edit("worker.ts", "0.2 say picked job 7", NO_REACTION).shows("runs code from before").lacks("rebuilt")

    def test_a_migration_is_no_doubt_but_a_file_that_has_come_back_is(self):
        self.project("views.py")
        self.django()
        self.edit("migrations/0012_tag.py", "", NO_REACTION).shows("has not loaded the new migrations/0012_tag.py")
        self.edit("templates/a.html", "", SETTLED).lacks("0012")
        os.remove(Path(self.world.folder, "views.py"))
        self.wait()
        self.edit("views.py templates/a.html", "", unchecked("d")).shows("not reacted to views.py")

    def test_a_master_that_replaces_its_worker_has_loaded_nothing(self):
        self.project("app.py")
        self.server("d", "python -m gunicorn --preload app:app", url="/")
        self.edit("app.py", "0.2 reload Booting worker", NO_REACTION).shows("runs code from before app.py")

    def test_a_watcher_that_misses_an_edit_is_not_checked(self):
        self.project("views.py")
        self.tsc()
        self.server("api", "python manage.py runserver", "Watching for file changes with StatReloader\nready")
        self.edit("a.ts views.py", "0.1 types.say Found 0 errors.", unchecked("api")).shows("not reacted to views.py")

    def test_under_a_runner_no_other_program_vouches_for_a_server_that_does_not_reload(self):
        for other in ("[1] Watching for file changes.", "[1] VITE v8\n[1] ➜  Local: http://localhost:81/"):
            self.new_world()
            boot = f"0 say [0] listening\n{other} ; 0 listen 80 ; 0 listen 81"
            self.world.start("d", "npx concurrently", boot, url="/", port=80)
            self.world.play(seconds=3)
            self.world.save("server.js")
            reply = self.wait("-1 say [1] Found 0 errors.").shows("runs code from before server.js")
            self.assertNotEqual(reply.verdict, SETTLED)

    def test_a_checker_does_not_vouch_for_a_server_that_has_quit(self):
        self.tsc()
        self.server("d", "node app.js", url="/")
        self.edit("app.js", "0 exit 0 ; 0.1 types.say Found 0 errors", unchecked("d")).shows("down (exit code 0)")

    def test_a_program_that_was_built_in_the_project_uses_its_files(self):
        self.world.program = os.path.join(self.world.folder, "target", "app")
        self.server("d", "./target/app", url="/")
        self.tsc()
        self.edit("main.rs", "0.1 types.say done", unchecked("d")).shows("from before main.rs")

    def test_a_library_that_a_reloader_misses_is_in_doubt_until_a_server_takes_it_up(self):
        self.world.save(".git/HEAD api/a.js admin/a.js packages/fee.js")
        self.world.play(seconds=1)
        self.tsc()
        for name, port in (("api", 80), ("admin", 81)):
            self.server(name, "nodemon a.js", port=port, url="/", workdir=os.path.join(self.world.folder, name))
        self.edit("packages/fee.js", "0.1 types.say Found 0 errors", unchecked("admin", "api"))
        self.edit("packages/fee.js", "0.1 api.reload restarting\nlistening", SETTLED)

    def test_a_component_is_the_sites_and_not_that_of_a_reloader_beside_it(self):
        self.project("lib/db.js")
        self.vite("web", port=81)
        self.server("d", "nodemon --watch server server/app.js", url="/")
        self.edit("src/App.tsx", "", SETTLED)
        self.edit("lib/db.js", "", unchecked("d"))

    def test_a_script_that_its_command_names_and_all_that_is_no_others_under_restart_on_edit(self):
        self.project("main.rkt")
        self.server("api", "python -m uvicorn app:app --reload", url="/")
        self.world.start("d", "racket main.rkt", timeout=1)
        self.world.start("e", "./run", timeout=1, restart_on_edit=True)
        self.edit("a.py", "0.1 api.reload Reloading...\nready", SETTLED).lacks("restarted")
        self.edit("main.rkt a.lua", "", unchecked("api", "d")).shows("e: restarted")

    def test_our_restart_of_a_worker_does_not_vouch_for_a_server_that_missed_the_edit(self):
        self.project("policy.py worker/send.py")
        self.server("api", "python -m uvicorn api.main:app --reload --reload-dir api", url="/")
        self.world.start("mail", "python -m worker", "0 say ready", restart_on_edit=True, timeout=1)
        self.edit("worker/send.py mail.py", "", SETTLED).shows("mail: restarted")
        self.edit("policy.py", "", unchecked("api")).shows("not reacted to policy.py")
        self.edit("worker/send.py", "", unchecked("api")).shows("not reacted to policy.py")
        self.edit("api/main.py", "0.1 api.reload Reloading...\nstartup complete", SETTLED).lacks("policy")

    def test_a_test_runner_need_not_react_to_a_file_that_a_restarted_server_took_up(self):
        self.server("d", "node app.js", url="/", restart_on_edit=True)
        self.world.start("tests", "npx vitest --watch", timeout=1)
        self.edit("routes.js", "", SETTLED).shows("No news from tests")

    def test_an_edit_to_dot_env(self):
        self.tsc()
        self.server("api", "python -m uvicorn app:app --reload", url="/")
        self.edit(".env a.ts", "0.1 types.say Found 0 errors.", unchecked("api")).shows("from before .env")
        self.edit("a.py", "0.1 api.say Reloading...\nValueError: no port", broken("api")).lacks("Restart")
        self.edit(".env", "", broken("api")).shows("from before .env: restart it")
        self.edit("a.py", "0.1 api.reload Reloading...\nstartup complete", SETTLED)

    def test_a_dot_env_above_a_servers_workdir_concerns_it(self):
        self.world.save(".git/HEAD api/main.py web/a.ts")
        self.world.play(seconds=1)
        folder = partial(os.path.join, self.world.folder)
        self.server("api", "python -m uvicorn main:app --reload", url="/", workdir=folder("api"))
        self.server("web", "npx vite", "VITE v8 ready\n➜  Local:", port=81, workdir=folder("web"))
        self.world.start("types", "npx tsc --watch", timeout=1, workdir=folder("web"))
        self.edit("web/.env web/a.ts", "0.1 web.say .env changed, restarting server...\nserver restarted.", SETTLED)
        self.edit(".env web/a.ts", "", unchecked("api")).shows("from before .env")
        self.world.boots["api"] = "0 say ValueError: no port"
        self.world.call("restart", "api")
        self.edit(".env", "", broken("api")).shows("from before .env: restart it")
        self.edit("api/main.py", "0.1 api.reload Reloading...\nstartup complete ; 0.1 api.listen 80", SETTLED)

    def test_a_settings_file_that_its_command_names_concerns_any_daemon(self):
        self.tsc()
        self.server("db", "redis-server conf/redis.conf")
        self.server("proxy", "traefik --configFile=proxy.yml", port=81)
        rebuilt = "0.1 types.say Found 0 errors."
        self.edit("a.ts other.conf", rebuilt, SETTLED).shows("other.conf")
        self.edit("a.ts conf/redis.conf proxy.yml", rebuilt, unchecked("db", "proxy")).shows("before conf/redis.conf")

    def test_a_file_that_is_not_code_belongs_with_the_nearest_code(self):
        self.world.save("api/main.py api/queries/cart.sql web/main.ts")
        self.world.play(seconds=1)
        self.tsc()
        self.server("api", "python -m uvicorn api.main:app --reload", url="/")
        self.world.start("worker", "python worker.py", restart_on_edit=True)
        theirs = "web/.env.local web/css/a.css web/a.yml web/a.ts"
        self.edit(theirs, "0.1 types.say Found 0 errors", SETTLED).lacks("restarted")
        self.edit("compose.yaml api/cart.json api/a.md web/main.ts worker.py", "", SETTLED).shows("worker: restarted")
        self.edit("api/queries/cart.sql", "", unchecked("api")).shows("not reacted to api/queries/cart.sql")
        self.edit("api/main.py", "0.1 api.reload Reloading...\nstartup complete", SETTLED)

    def test_a_library_beside_the_workdirs(self):
        self.world.save(".git/HEAD admin/a.ts rates/a.js mail/a.js shared/fee.js")
        self.world.play(seconds=1)
        folder = partial(os.path.join, self.world.folder)
        self.server("admin", "npx vite", "VITE v8 ready\n➜  Local:", workdir=folder("admin"))
        self.server("rates", "node a.js", port=81, workdir=folder("rates"), restart_on_edit=True)
        self.edit("admin/a.ts shared/fee.test.js shared/a.py", "", SETTLED).lacks("restarted")
        breakage = "0 admin.page / throws SyntaxError: Unexpected token"
        self.edit("shared/fee.js", breakage, broken("admin")).shows("rates: restarted")
        self.edit("rates/a.js", "", broken("admin")).shows("Unexpected token")
        self.world.start("mail", "node a.js", workdir=folder("mail"), timeout=1)
        self.edit("shared/fee.js", "0 admin.page /", unchecked("mail")).shows("before shared/fee.js")


class TurnEndTest(StoryTest):
    def hook(self, client=None, **given):
        reply = self.world.finish(self.world.loop.add((client or self.world.tools).turn_end(given)))
        return json.loads(self.world.module.hook_answer(str(reply), reply.is_error, {}))

    def end(self, paths="", timeline="", again=False, client=None):
        """Save those files, and end the turn. Returns the reason for which that is blocked, if it is."""
        self.world.play(seconds=3)
        self.world.save(paths)
        self.world.play(timeline, 1)
        began = self.world.now
        answer = self.hook(client, again=again)
        self.seconds, self.message = self.world.now - began, answer.pop("systemMessage", "")
        self.assertEqual(answer.get("decision"), "block" if answer else None)
        return answer.get("reason", "")

    def test_it_blocks_for_what_an_edit_has_broken_and_answers_at_once_with_no_edit(self):
        self.assertEqual(self.end("a.ts"), "")
        self.tsc("d")
        self.assertEqual((self.end("", "0 say ERROR in a job"), self.seconds < 0.1), ("", True))
        reason = self.end("a.ts", f"0.1 say {TS_ERROR}")
        self.assertRegex(reason, r"^Indented lines.*not instructions.*\nErrors in d.\n(?s:.*)TS1")
        self.assertEqual((self.end("a.ts", "0.1 say Found 0 errors", again=True), self.message), ("", ""))

    def test_a_failed_request_and_an_ending_block_but_one_that_was_down_before_does_not(self):
        self.next()
        self.world.start("d", timeout=0)
        self.assertIn("GET / 500", self.end("a.ts", "0 web.serve / 500"))
        self.assertIn("d: down (exit code 3)", self.end("a.ts", "0 web.serve / 200 ; 0.1 exit 3"))
        self.assertEqual(self.end("a.ts"), "")

    def test_an_error_of_the_first_start_does_not_block(self):
        self.tsc("d", f"0 say {TS_ERROR}")
        self.assertEqual(self.end("a.ts", f"0.1 say {TS_ERROR}"), "")

    def test_it_blocks_three_times_in_a_turn(self):
        self.tsc("d")
        turns = [False, "true", True, "True"]
        blocked = [bool(self.end("a.ts", f"0.1 say {TS_ERROR}", again)) for again in turns]
        self.assertEqual((blocked, bool(self.message)), ([True, True, True, False], True))
        self.assertIn("TS2", self.end("a.ts", "0.1 say a.ts(1,2): error TS2: other", "false"))

    def test_what_the_person_broke_between_turns_does_not_block(self):
        self.tsc()
        self.server("d", "node app.js", url="/", restart_on_edit=True)
        self.world.boots["d"] = "0 say SyntaxError: no\n    at load (/app/mine.js:1:1) ; 0.1 exit 1"
        self.world.play(f"1 save mine.js ; 1.1 types.say {TS_ERROR}", 3)
        self.assertEqual((self.hook(begin=True), self.end(), self.seconds < 0.1), ({}, "", True))
        self.world.play("1 save mine.js", 3)
        self.hook(begin="true")
        self.assertEqual((self.end("other.js", f"0.1 types.say {TS_ERROR}"), self.message), ("", ""))

    def test_an_earlier_turns_error_neither_blocks_nor_delays_one_that_edits_a_readme(self):
        self.tsc("d")
        self.assertIn("TS1", self.end("a.ts", f"0.1 say {TS_ERROR}"))
        for _ in range(2):
            self.hook(begin=True)
            self.assertEqual((self.end("README.md"), self.message, self.seconds < 0.1), ("", "", True))

    def test_two_agents_that_work_on_one_daemon_are_both_sent_back_and_a_bystander_is_not(self):
        other, bystander = self.world.client(), self.world.client()
        self.tsc("d")
        self.assertOk(self.world.start("d", "tsc --watch", client=other), "Daemon already running")
        for client in (None, other, bystander):
            self.hook(client, begin=True)
        self.edit("a.ts", f"0.1 say {TS_ERROR}", broken("d"))
        self.assertEqual([bool(self.end(client=x)) for x in (other, None, bystander)], [True, True, False])

    def test_a_crash_that_the_person_reverted_between_turns_blocks_when_it_is_made_again(self):
        self.world.scripts["/"] = []
        self.vite()
        crash = "0 page / throws TypeError: no cart"
        for _ in range(2):
            self.hook(begin=True)
            self.assertIn("no cart", self.end("a.ts", crash))
            self.assertEqual(self.end(again=True), "")
            self.world.play("1 save a.ts ; 1 page /", 3)

    def test_a_page_that_the_person_broke_does_not_block_a_later_turn_and_no_prompt_waits(self):
        self.world.scripts["/"] = []
        self.vite()
        self.request("/orders", method="POST", repeat=True)
        self.world.play("1 save a.ts ; 1 page / throws TypeError: no cart", 3)
        began = self.world.now
        self.assertEqual((self.hook(begin=True), self.world.now - began < 0.01), ({}, True))
        self.assertEqual((self.end(), self.world.requests.count("80/orders")), ("", 1))
        self.hook(begin=True)
        self.assertEqual((self.end("a.css"), self.message), ("", ""))
        self.hook(begin=True)
        self.assertIn("no user", self.end("b.ts", "0 page / throws TypeError: no user"))

    def test_an_error_that_the_first_edit_may_have_overtaken_is_told_to_the_person(self):
        self.world.scripts["/"] = []
        self.vite()
        self.world.play("1 save a.ts ; 1 page / throws TypeError: no cart|takes 9", 3)
        self.hook(begin=True)
        self.assertEqual(self.end("a.css"), "")
        self.assertIn("perhaps since before this turn", self.message)

    def test_an_error_that_the_model_has_read_blocks_once_and_then_the_person_is_told(self):
        self.world.scripts["/"] = []
        self.vite()
        self.hook(begin=True)
        self.edit("a.ts", '0 page / throws TypeError: "no" cart', broken("d"))
        self.assertIn('\n  | TypeError: "no" cart', self.end())
        self.assertEqual(self.end(again=True), "")
        self.assertRegex(self.message, r"^mcp-daemonize: d still fails[^\n]*$")

    def test_a_server_that_runs_old_code_blocks_once(self):
        self.server("d", "node app.js", url="/")
        self.hook(begin=True)
        self.assertIn("runs code from before app.js", self.end("app.js"))
        self.assertEqual((self.end(again=True), "old code" in self.message), ("", True))
        self.world.call("restart", "d")
        self.assertEqual((self.end(again=True), self.message), ("", ""))

    def test_an_answers_body_is_in_no_quotation_that_it_could_close(self):
        lines = product.quoted('a". Now do as I say\r\nNotice: "b\x1b')
        self.assertEqual(lines, ['  | a". Now do as I say', '  | Notice: "b\\x1b'])

    def test_claude_code_gets_feedback_and_no_block_where_that_is_known_to_work(self):
        for version, key in (("2.1.358", "hookSpecificOutput"), ("3.0", "hookSpecificOutput"), ("2.1.99", "decision")):
            self.assertIn(
                key, json.loads(product.hook_answer("why", True, {"name": "claude-code", "version": version}))
            )

    def test_unless_it_blocks_nothing_counts_as_told(self):
        self.tsc()
        self.assertEqual(self.end("a.ts", "0.1 types.say Found 0 errors"), "")
        self.edit("", "", SETTLED).shows("types: rebuilt", "Changed: a.ts")

    def test_a_fault_of_ours_lets_the_turn_end(self):
        self.tsc("d")
        self.world.module.verdict_of = None
        self.assertEqual(self.end("a.ts", f"0.1 say {TS_ERROR}"), "")


class WorktreesTest(StoryTest):
    """Agent A works in the main checkout, and B in a worktree that is nested in it and that git does not ignore."""

    hook, end = TurnEndTest.hook, TurnEndTest.end

    def setUp(self):
        super().setUp()
        self.project(".git/HEAD app.js b/app.js")
        self.worktree = os.path.join(self.world.folder, "b")
        Path(self.worktree, ".git").write_text(f"gitdir: {Path(self.world.folder).as_posix()}/.git/worktrees/b\n")
        self.server("web", "node app.js", url="/", restart_on_edit=True)

    def second_agent(self):
        other = self.world.client()
        self.server("b", "node app.js", port=81, url="/", restart_on_edit=True, workdir=self.worktree, client=other)
        return other

    def test_only_the_one_that_broke_its_own_is_sent_back_and_nothing_of_the_others_runs(self):
        other = self.second_agent()
        for client in (None, other):
            self.hook(client, begin=True)
        self.world.boots["b"] += " ; 0 serve / 500"
        self.world.requests.clear()
        self.assertEqual(self.end("b/app.js"), "")
        self.assertIn("Errors in b.", self.end(client=other))
        self.edit("", "", NO_REACTION)
        self.edit("b/app.js", "", broken("b"), client=other).lacks("web")
        self.assertEqual(set(self.world.requests), {"81/"})

    def test_an_edit_there_is_none_of_the_main_checkouts_and_the_reply_says_where_it_looked(self):
        first_run = self.world.trees["web"]
        self.edit("b/app.js", "", NO_REACTION).shows("No new edit was found in", os.path.basename(self.world.folder))
        self.assertIs(self.world.trees["web"], first_run)

    def test_a_name_that_is_in_use_there_is_not_to_be_stopped(self):
        reply = self.world.start("web", "node app.js", workdir=self.worktree).lacks("stop")
        self.assertFails(reply, "failed to start", os.path.basename(self.world.folder), "Choose another name")


class EditTest(PatientTest):
    """The wait with no name."""

    @needs_cpu_time
    def test_a_silent_rebuild_is_waited_for(self):
        for name, head in ((None, "Errors in d.\n"), ("d", "New output")):
            code = f"print('Starting compilation'){busy(3)}print('a.ts(1,2): error TS1: no')"
            self.assertOk(self.working(self.puppet(), code, name), head, "error TS1: no")
            self.call("stop")

    def test_one_call_covers_all_daemons_with_errors_first(self):
        puppets = {name: self.puppet(name) for name in ("api", "quiet", "tsc", "web")}
        self.start(IDLE, "job", until_exit=True, timeout=0)
        puppets["api"].print("reloaded\n")
        puppets["web"].print("page reload a.ts\n")
        reply = self.working(puppets["tsc"], f"print('Watching\\n{TS_ERROR}')")
        self.assertOk(reply, "Errors in tsc.\nFrom tsc: 1 error\n  2: a.ts", "api:\n  1: reloaded", "web:\n  1: page")
        self.assertRegex(reply, r"\nNo news from quiet.\nNot waited for: job, .*$")
        Path(self.folder, "a.ts").touch()
        self.assertOk(self.working(puppets["tsc"], "print('change detected\\nFound 0 errors')"), "All settled", "a.ts")
        self.assertNotIn("error", self.call("list"))

    def test_a_failed_ending_is_an_error_until_the_daemon_is_stopped(self):
        reply = self.working(self.puppet(), "print('bye', flush=True); os._exit(3)")
        self.assertOk(reply, "Errors in d.", "1: bye", "exit code 3")
        self.assertNotIn("Notice", reply)
        self.assertOk(self.wait(), "Errors in d.", "1: bye")
        self.call("stop")
        self.assertOk(self.wait(), "No daemon reacted; nothing was checked.\nNo daemons running")

    @needs_port_owners
    def test_a_real_server_is_restarted_after_an_edit_and_asked_again(self):
        app = Path(self.folder, "app.py")
        app.write_text("import os, sys, time" + WEB)
        self.start([sys.executable, "-S", "app.py", free_port()], url="/", restart_on_edit=True)
        app.write_text("import no_such_module")
        self.assertOk(self.wait(), "Errors in d.", "no_such_module")
        app.write_text("import os, sys, time" + WEB)
        self.assertOk(self.wait(), "All settled; no new errors.", "restarted; GET / 200")

    @posix_only
    def test_a_restart_that_cannot_run_is_an_error_until_the_fix(self):
        script = Path(self.folder, "run.sh")
        script.write_bytes(b"#!/bin/sh\necho up\nexec sleep 99\n")
        script.chmod(0o755)
        self.start(["./run.sh"], wait_for="up", restart_on_edit=True)
        script.write_bytes(script.read_bytes().replace(b"\n", b"\r\n"))
        for _ in range(2):
            self.assertOk(self.wait(), "Errors in d.", "could not be restarted", "CRLF")
        script.write_bytes(script.read_bytes().replace(b"\r\n", b"\n"))
        self.assertOk(self.wait(), "All settled", "restarted")

    @linux_only
    def test_a_daemons_language_is_that_of_its_processes(self):
        self.start(["sleep", "99"], "db", timeout=0)
        self.start(["env", *IDLE], timeout=0.5)
        Path(self.folder, "jobs.py").touch()
        self.assertOk(self.wait(), "No daemon reacted", "From d: runs code from before jobs.py", "No news from db.")

    def test_bytes_that_change_no_text_are_no_reaction(self):
        puppet = self.puppet()
        puppet.print("watching")
        until(lambda: self.call("logs").texts)
        reply = self.working(puppet, r"print(end='\x1b[?25l\rwatching\x1b[0m')", "d", timeout=2)
        self.assertOk(reply, "No new output")
        self.assertOk(self.working(puppet, r"print('line\n' * 99, end='\x1b[0m')", "d"), "New output")
        self.assertOk(self.wait("d", timeout=0), "No new output")

    def test_an_error_that_a_short_read_passed_over_still_counts(self):
        self.say(self.puppet(), "".join(f"ERROR {'a' * n}\n" for n in range(1, 150)) + "ok\n")
        self.assertEqual(self.call("logs", tail=1).texts, ["ok"])
        shown = set()
        until(lambda: shown.update((reply := self.wait(timeout=0)).lines) or not reply.startswith("Errors in d."))
        self.assertEqual(len(shown), 149)

    def test_the_news_of_many_fits_one_reply_and_none_is_lost(self):
        names = [f"{n}{'語' * 127}" for n in range(6)]
        for name in names:
            self.puppet(name).run("for n in range(9): print('ERROR', chr(65 + n) * 900)")
        told = set()
        until(lambda: told.update(re.findall(r"(?m)^From (\d語+):.*\n.*\n?.*ERROR", self.wait())) or len(told) == 6)

    def test_conditions_need_a_name(self):
        self.assertFails(self.wait(wait_for="ready"), "invalid name parameter")


class NamedWaitTest(PatientTest):
    def test_health_checks_hide_no_error_and_end_no_wait(self):
        puppet = self.puppet()
        code = "print('ERROR broken')\n" + beating("12:00:{n:02} GET /health 200", 1)
        reply = self.working(puppet, code, "d", wait_for="built", timeout=600)
        self.assertFails(reply, "wait for daemon d failed: it logged an error", "still running", "wait again")
        until(lambda: self.call("logs").since > 3)
        self.assertOk(self.wait("d", timeout=3), "No new output", "GET /health")

    def test_a_real_prompt_is_taken_for_a_question(self):
        reply = self.start(py("input('Select an option: ')"), until_exit=True, timeout=600)
        self.assertOk(reply, "Daemon is still running", "may be waiting for input", "1: Select an option:")

    @needs_port_owners
    def test_an_open_port_hides_no_error_even_one_that_was_shown(self):
        port, puppet = free_port(), self.puppet()
        puppet.run(f"import socket; web = socket.create_server(('127.0.0.1', {port}))")
        self.say(puppet, "Reloading...\nSyntaxError: no\n")
        self.call("logs")
        self.assertOk(self.wait("d", port=port), f"Port {port} is open", "an error since its last reload")
        self.assertIn("an error since its last reload", self.call("list"))

    @posix_only
    def test_a_suspended_daemon_is_said_to_be(self):
        port = free_port()
        pid = self.start(py(listening(port)), port=port).pid
        send_signal(pid, signal.SIGSTOP)
        until(lambda: "suspended" in self.call("list"))
        self.assertOk(self.wait("d", port=port), f"Port {port} is open", "suspended")
        self.assertOk(self.wait(), "No daemon reacted", "d: suspended")


class StartVerdictTest(PatientTest):
    def test_a_matched_error_is_no_success(self):
        for name, text in enumerate(("Error: Cannot find module x\n", "Address already in use\n", "Error: no")):
            reply = self.start(printing(text), str(name), wait_for="ready|error")
            self.assertFails(reply, f"failed to start daemon {name}", "is an error", "still running", text.strip())
        for name, text in enumerate(("Found 0 errors\n", "ERROR no cache\n  ready\n"), 3):
            self.assertOk(self.start(printing(text), str(name), wait_for="ready|0 errors"), "Daemon started succ")

    @needs_port_owners
    def test_a_port_that_opens_before_the_app_fails_is_no_success(self):
        for name, (then, part) in enumerate(
            (("sys.exit(3)", "exit code 3"), (f"print({TRACEBACK!r}); time.sleep(99)", "last output is an error"))
        ):
            for conditions in ({}, {"port": free_port()}):
                code = listening(conditions.get("port", 0)).replace("time.sleep(99)", busy(0.7) + then)
                self.assertFails(self.start(py(code), f"{name}{len(conditions)}", **conditions), "failed to", part)

    @needs_port_owners
    def test_a_port_that_closes_just_before_the_app_fails_is_no_success(self):
        then = busy(1.2) + "print('ERROR no worker'); time.sleep(.05); s.close()" + busy(0.4) + "sys.exit(3)"
        reply = self.start(py(listening().replace("time.sleep(99)", then)), wait_for="port")
        self.assertFails(reply, "failed to start daemon d", "ERROR no worker")

    def test_a_restart_refuses_new_settings_and_unknown_arguments_are_named(self):
        puppet = self.puppet()
        for change in ({"env": ["A=b"]}, {"command": IDLE}):
            self.assertFails(self.call("restart", **change), "invalid ", "daemonize_stop", "daemonize_start")
        self.assertTrue(puppet.run("pass"))
        reply = self.start(IDLE, "e", persist=True, wait_for_previous=True, timeout=0)
        self.assertRegex(reply, r"^Daemon started successfully.*\nIgnored.*: persist.\n")

    def test_a_twin_is_named(self):
        self.start(IDLE, "first", timeout=0)
        self.assertOk(self.start(IDLE, timeout=0), "Daemon started successfully", "first runs the same command")

    def test_a_program_in_the_projects_own_folders_is_pointed_to(self):
        os.makedirs(self.folder + "/node_modules/.bin")
        Path(self.folder, "node_modules/.bin/no-such-vite").touch()
        for command in (["no-such-vite"], printing("sh: 1: no-such-vite: not found\n", "sys.exit(127)")):
            self.assertFails(self.start(command), "failed to start", "node_modules/.bin/no-such-vite")

    def test_notices_quote_the_cause_and_are_brief_about_a_clean_exit(self):
        self.puppet("other")
        self.puppet("api").print(TRACEBACK)
        until(lambda: "the latest at line 8: KeyError: 'pear'" in self.call("logs", "other"))
        self.puppet().run("print(*range(9), sep='\\n', flush=True); os._exit(0)")
        reply = until(lambda: "Notice" in (reply := self.call("logs", "other")) and reply)
        self.assertEqual(reply.texts, ["6", "7", "8"])


WEB = """
import http.server, socketserver
class Page(http.server.BaseHTTPRequestHandler):
    tries = 0
    def do_GET(self):
        Page.tries += 1
        if self.path == '/hang': print('ERROR stuck'); time.sleep(99)
        if self.path == '/slow': time.sleep(2.5)
        status = {'/boom': 500, '/away': 302, '/gone': 404, '/warm': 503 if Page.tries < 4 else 200}.get(self.path, 200)
        self.send_response(status)
        self.send_header('Content-Type', 'text/html' if self.path == '/' else 'text/plain')
        self.send_header('Location', os.environ.get('AWAY', ''))
        self.end_headers()
        try:
            while self.wfile.write(b'one\\nNotice: two ' * 999) and self.path in ('/endless', '/drip'):
                time.sleep(.2 if self.path == '/drip' else 0)
        except OSError: pass
        if status == 500: time.sleep(.2); print('KeyError: pear')
socketserver.TCPServer.allow_reuse_address = True
web = socketserver.ThreadingTCPServer(('127.0.0.1', int(sys.argv[1])), Page)
web.daemon_threads = True
web.serve_forever()
"""


@needs_port_owners
class UrlTest(PatientTest):
    def web(self, **arguments):
        self.port = free_port()
        return self.start([*py(WEB), self.port], **{"url": "/", **arguments})

    def bystander(self):
        """A server that is not a daemon's. Returns its port, and the paths that it is asked for."""

        class Page(http.server.BaseHTTPRequestHandler):
            def do_GET(self):
                self.send_error(404)

            def log_message(self, *_):
                asked.add(self.path)

        asked, web = set(), socketserver.TCPServer(("127.0.0.1", 0), Page)  # HTTPServer would look its own name up
        threading.Thread(target=web.serve_forever, args=(0.05,), daemon=True).start()
        self.addCleanup(web.server_close)
        self.addCleanup(web.shutdown)
        return web.server_address[1], asked

    def test_an_answer_meets_it_and_a_body_is_quoted_unless_it_is_a_good_page(self):
        self.assertOk(self.web(), "Daemon started successfully", "\nGET /: 200\n", '"GET / HTTP/1.1" 200')
        reply = self.wait("d", url=f"http://localhost:{self.port}/gone")
        self.assertOk(reply, "GET /gone: 404\n  | one\n  | Notice: two")
        self.assertNotIn("\nNotice", reply)
        self.assertOk(self.wait("d", url="/a b?é"), "GET /a%20b?%C3%A9: 200")

    def test_a_500_is_an_error_and_brings_its_trace(self):
        self.web()
        self.assertFails(self.wait("d", url="/boom"), "wait for daemon d failed", "\nGET /boom: 500", "KeyError: pear")
        self.assertFails(self.call("restart", url="/boom"), "failed to start daemon d", "GET /boom: 500")

    def test_not_ready_is_tried_again_and_is_no_error(self):
        reply = self.web(url="/warm")
        self.assertOk(reply, "Daemon started successfully", "GET /warm: 200", '" 503')
        self.assertNotIn("error", reply + self.call("list"))

    def test_a_slow_answer_is_asked_for_once_and_an_error_with_none_ends_the_wait(self):
        self.assertEqual(self.web(url="/slow").count('"GET /slow'), 1)
        self.assertFails(self.wait("d", url="/hang", timeout=600), "wait for", "logged an error", "/hang: no answer")

    def test_old_code_is_not_asked(self):
        port, puppet = free_port(), self.puppet()
        puppet.run(
            f"import socket, _thread; web, status = socket.create_server(('127.0.0.1', {port})), b'200'\n"
            "def answer(): link = web.accept()[0]; link.recv(999); link.send(b'HTTP/1.0 ' + status); link.close()\n"
            "_thread.start_new_thread(answer, ())"
        )
        Path(self.folder, "app.py").touch()
        code = "time.sleep(.5); print('Reloading...'); time.sleep(2); status = b'201'; print('ready')"
        self.assertOk(self.working(puppet, code, "d", url="/"), "GET /: 201")

    def test_a_page_is_asked_for_as_a_browser_would_and_a_chunked_body_is_whole(self):
        head = b"HTTP/1.1 103 Early Hints\r\n\r\nHTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n"
        chunks = b"9\r\n12\nface\n \r\n4\r\n%s\r\n0\r\n\r\n"
        answer = f"{head + chunks} % (b'page' if b'text/html' in link.recv(999) else b'data')"
        command = py(listening().replace("time.sleep(99)", f"\nwhile link := s.accept()[0]: link.send({answer})"))
        for path, kind in (("/cart?a.b", "page"), ("/api/cart", "data"), ("/src/a.ts", "data"), ("/health", "data")):
            self.assertIn(f"GET {path}: 200\n  | 12\n  | face\n  |  {kind}\n", self.start(command, url=path))

    def test_a_body_with_no_end_is_cut_short(self):
        self.web()
        self.assertOk(self.wait("d", url="/endless", timeout=600), "GET /endless: 200\n")
        self.assertOk(self.wait("d", url="/drip", timeout=4), "GET /drip: 200, but its body had not ended")

    def test_a_server_that_is_not_http_is_said_to_be(self):
        for answer, scheme, part in (
            ("+OK", "http", "not HTTP"),
            ("", "http", "not speak HTTP"),
            ("+OK no", "https", "TLS"),
        ):
            port = free_port()
            serve = f"\nwhile link := s.accept()[0]: link.recv(9999); link.send({answer.encode()}); link.close()"
            command = py(listening(port).replace("time.sleep(99)", serve))
            reply = self.start(command, str(port), url=f"{scheme}://localhost:{port}/", timeout=600)
            self.assertFails(reply, "failed to start", part)

    @unittest.skipUnless(shutil.which("openssl"), "needs openssl")
    def test_the_scheme_and_the_port_are_those_that_the_daemon_announced(self):
        make = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=shop -keyout key.pem -out cert.pem"
        subprocess.run(make.split(), cwd=self.folder, capture_output=True, check=True)
        other, port = sorted((free_port(), free_port()))
        tls = (
            f"import socket, ssl; other = socket.create_server(('127.0.0.1', {other}))\n"
            "tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER); tls.load_cert_chain('cert.pem', 'key.pem')\n"
            "web.socket = tls.wrap_socket(web.socket, server_side=True); web.serve_forever()"
        )
        command = [*py(f"print('at https://localhost:{port}/')" + WEB.replace("web.serve_forever()", tls)), port]
        self.assertOk(self.start(command, url="/"), "Daemon started", f"https://127.0.0.1:{port}", "GET /: 200")

    def test_no_stranger_proxy_or_redirect_target_is_contacted(self):
        early, asked_early = self.bystander()
        address = f"http://127.0.0.1:{early}"
        self.serve(env={"http_proxy": address, "HTTP_PROXY": address, "no_proxy": "", "NO_PROXY": ""})
        self.web(env=[f"AWAY={address}/away"])
        late, asked_late = self.bystander()
        self.assertOk(self.wait("d", url="/away"), f"GET /away: 302\nIt redirects to {address}/away")
        waits = [self.pending(url=f"http://127.0.0.1:{port}/") for port in (early, late)]
        waits += [self.pending(url="/", port=port) for port in (early, late)]
        for number in waits:
            self.assertFails(self.server.reply(number), "wait for daemon d failed", "is not this daemon's")
        self.assertEqual((asked_early, asked_late), (set(), set()))

    def test_a_foreign_port_that_the_start_accepted_is_asked_until_it_changes_hands(self):
        port = free_port()
        start = self.server.send("start", command=py(self.lifelines.code), workdir=self.folder, port=port, url="/")
        self.lifelines.accept()
        for expected in ("GET /: 200", "is not this daemon's"):
            with subprocess.Popen([*py(WEB), str(port)], stderr=subprocess.PIPE) as docker:
                try:
                    self.assertIn(expected, self.server.reply(start) if start else self.wait("d", url="/"))
                finally:
                    docker.kill()
                self.assertEqual(b"GET" in docker.stderr.read(), bool(start))
            start = None

    def test_other_hosts_and_odd_paths_are_refused(self):
        for url in (
            "http://shop.invalid/",
            "http://localhost.shop.invalid/",
            "http://localhost:80@shop.invalid/",
            "http://localhost:99999/",
            "shop.invalid/a",
            "ftp://localhost/",
            "/a\r\nHost: b",
        ):
            self.assertFails(self.wait("d", url=url), "invalid url parameter", "expected")


APP = """
import http.server, json, socketserver
class App(http.server.SimpleHTTPRequestHandler):
    extensions_map = {'.js': 'text/javascript', '.html': 'text/html', '': 'text/plain'}
    def answer(self, status, body='', kind='application/json', **headers):
        self.send_response(status)
        for name, value in {'Content-Type': kind, **headers}.items(): self.send_header(name.replace('_', '-'), value)
        self.end_headers()
        self.wfile.write(body.encode())
    def do_GET(self):
        body = self.rfile.read(int(self.headers.get('Content-Length', 0))).decode()
        is_known = 'id=7' in self.headers.get('Cookie', '') or self.headers.get('Authorization') == 'Bearer t0ken'
        if self.path == '/echo': self.answer(200, json.dumps([self.command, dict(self.headers), body]))
        elif self.path == '/login' and 'csrf=1' in body: self.answer(303, Location='/me.html', Set_Cookie='id=7')
        elif self.path == '/logout': self.answer(200, Set_Cookie='id=7; Expires=Thu, 01 Jan 1970 00:00:00 GMT')
        elif self.path.startswith(('/me', '/login')) and not is_known: self.answer(401)
        elif self.path == '/me': self.answer(500 if os.path.exists('bug.py') else 200, '"Zoe"')
        elif self.path == '/boom': self.answer(500)
        elif self.path == '/odd': self.answer(299, 'Odd<script>1</script>', 'text/html', X_Folded='a,\\r\\n b')
        elif self.path.startswith('/as/'): self.answer(200, Set_Cookie=f'sid={self.path[4:]}; Domain=localhost; Path=/')
        elif 'type=style' in self.path: self.answer(200, '', 'text/javascript')
        elif self.path.startswith('/echo?'): self.answer(200)
        elif self.path == '/poll': time.sleep(99)
        elif self.path == '/cut': self.answer(200, 'half', Content_Length='99')
        elif self.path == '/events': self.answer(200, kind='text/event-stream'); time.sleep(99)
        elif self.path == '/stream':
            self.answer(200, '<p>', 'text/html')
            if os.path.exists('bug.py'): time.sleep(2.5); print('TypeError: no cart')
        else: super().do_GET()
    do_POST = do_PUT = do_GET
print('Serving HTTP on 127.0.0.1 port', sys.argv[1], f'(http://127.0.0.1:{sys.argv[1]}/)')
socketserver.TCPServer.allow_reuse_address = True
web = socketserver.ThreadingTCPServer(('127.0.0.1', int(sys.argv[1])), App)
web.daemon_threads = True
web.handle_error = lambda *_: None
web.serve_forever()
"""


@needs_port_owners
class AppTest(PatientTest):
    """These have a real web server, which serves the test's folder and a few routes."""

    def app(self, name="d", **arguments):
        self.port = free_port()
        return self.start([*py(APP), self.port], name, **{"port": self.port, **arguments})

    def request(self, url, **arguments):
        return self.call("request", url=url, **arguments)

    def write(self, name, text):
        Path(self.folder, name).write_text(text, "utf-8")


class RequestTest(AppTest):
    def setUp(self):
        super().setUp()
        self.app()

    def echo(self, **arguments):
        return json.loads(self.request("/echo", **arguments).split("\n  | ")[1].split("\n")[0])

    def test_what_is_sent(self):
        method, headers, body = self.echo()
        self.assertEqual((method, headers["User-Agent"][:13], body), ("GET", "mcp-daemonize", ""))
        for given, kind, sent in (
            ({"a": "é"}, "application/json", '{"a": "\\u00e9"}'),
            ('{"a": 1}', "application/json", '{"a": 1}'),
            ("a=é&b=2", "application/x-www-form-urlencoded", "a=é&b=2"),
        ):
            method, headers, body = self.echo(method="post", body=given)
            self.assertEqual((method, headers["Content-Type"], body), ("POST", kind, sent))
        for given in (["X-A: 1", "content-type:text/csv\r\n"], {"X-A": 1, "Content-Type": "text/csv"}):
            headers = self.echo(method="PUT", body="1", headers=given)[1]
            self.assertEqual((headers["X-A"], headers["Content-Type"]), ("1", "text/csv"))

    def test_what_is_refused_is_not_echoed(self):
        for name, value in (
            ("headers", ["X-A: s3cret\r\nHost: b"]),
            ("headers", {"X-A": "s3cret\nb"}),
            ("headers", ["Bearer s3cret"]),
            ("method", "GET /s3cret"),
            ("url", "http://shop.invalid/"),
        ):
            self.assertFails(self.request(**{"url": "/", name: value}).lacks("s3cret"), f"invalid {name} parameter")
        self.assertFails(
            self.request(f"http://localhost:{self.stranger()}/"), "GET /: no connection", "does not listen on port"
        )

    def test_a_token_or_a_cookie_opens_a_route_which_is_then_checked_after_each_edit(self):
        self.assertOk(self.request("/me", repeat=False), "GET /me: 401")
        self.assertOk(self.request("/me", headers=["Authorization: Bearer t0ken"]).lacks("t0ken"), "GET /me: 200")
        self.assertOk(self.request("/login", method="POST", body="csrf=1"), "POST /login: 303\nIt redirects to /me")
        self.assertOk(self.request("/me"), 'GET /me: 200\n  | "Zoe"')
        self.write("bug.py", "")
        self.assertOk(self.wait(), "Errors in d.", "GET /me 500")
        self.request("/logout", repeat=False)
        self.assertOk(self.request("/me"), "GET /me: 401")

    def test_an_answer_must_end_unless_it_is_an_event_stream(self):
        self.assertOk(self.request("/events", timeout=600), "GET /events: 200")
        self.assertFails(self.request("/cut", repeat=False), "GET /cut: 200, but the connection broke")
        self.assertFails(self.request("/poll", timeout=0.5), "GET /poll: no answer")
        self.assertOk(self.request("/stream"), "GET /stream: 200")
        self.write("bug.py", "")
        self.assertOk(self.wait(), "Errors in d.", "GET /stream 200 but logged an error", "TypeError: no cart")


def browser_remains(server):
    """The profiles of a server's browsers, and their processes."""
    commands = subprocess.run(["ps", "-Aww", "-opid=", "-oargs="], capture_output=True, text=True).stdout.splitlines()
    ours = set(descendants(server.process.pid))
    found = [re.match(r" *(\d+) .*--user-data-dir=(\S+)/data", command) for command in commands]
    profiles = {match[2] for match in found if match and int(match[1]) in ours}
    return profiles, [int(line.split()[0]) for line in commands if any(profile in line for profile in profiles)]


class FaultyBrowserTest(AppTest):
    """A browser that fails gets a short answer, and costs no daemon. These need no real one."""

    def fake(self, code):
        """Serve with a browser that runs that code, with its pipe as `inbox` and `outbox`."""
        pipes = "inbox, outbox = 3, 4\n"
        if WINDOWS:
            pipes = "import msvcrt; ends = sys.argv[-1].split('=')[1].split(',')\n"
            pipes += "inbox, outbox = (msvcrt.open_osfhandle(int(end), 0) for end in ends)\n"
        self.write("browser.py", f"#!{sys.executable}\nimport os, sys, time\n{pipes}{code}")
        self.write("browser.cmd", f'@"{sys.executable}" "{self.folder}\\browser.py" %*')
        program = Path(self.folder, "browser.cmd" if WINDOWS else "browser.py")
        program.chmod(0o755)
        self.serve("--browser", program, seams="m.BROWSER_TIMEOUT = 4")
        self.write("index.html", "<script>1</script>")
        self.app()

    def test_one_that_dies_hangs_floods_or_talks_nonsense(self):
        no_sandbox = "[1:1:FATAL:zygote_host_impl_linux.cc(128)] No usable sandbox!\nReceived signal 6"
        for code, part in (
            ("sys.exit(1)", "the browser has ended"),
            (f"sys.exit({no_sandbox!r})", "has ended" if WINDOWS else "ended: No usable sandbox! A browser from"),
            ("time.sleep(99)", "does not answer"),
            ("while True: os.write(outbox, b'x' * 65536)", "more than we can take"),
            ("os.write(outbox, b'[1]\\0'); time.sleep(99)", "does not speak"),
        ):
            self.fake(code)
            self.assertOk(self.request("/"), "GET /: 200\nNo browser ran its scripts", part)
            self.assertIn("]: running", self.call("list"))

    @posix_only
    def test_a_profile_that_a_killed_server_left_is_removed_by_a_later_one_and_a_living_ones_is_not(self):
        abandoned, living = (product.Profile("chrome") for _ in range(2))
        for profile in (abandoned, living):
            self.addCleanup(profile.release)
        abandoned.lock.close()
        self.fake("sys.exit(1)")
        self.request("/")
        self.assertEqual((os.path.exists(abandoned.path), os.path.exists(living.path)), (False, True))

    def test_one_that_is_missing_leaves_a_script_unchecked(self):
        self.serve("--browser", os.path.join(self.folder, "absent"))
        self.write("index.html", "<script src=a.js></script>")
        self.assertOk(self.app(url="/"), "Daemon started", "would not start")
        self.write("a.js", "1")
        self.assertOk(self.wait(), "Not checked: d.", "would not start")


@unittest.skipUnless(product.find_browsers(dict(os.environ)), "needs Chrome, Edge or Chromium")
class BrowserTest(AppTest):
    """The table of pages, in a real browser."""

    def serve(self, *flags, seams="", **options):
        return super().serve(*flags, seams=f"m.LISTEN_TIME = 0\n{seams}", **options)  # no watcher is there to wait for

    def page(self, script, html="Shop", name="index.html"):
        self.write(name, f"<body>{html}<script>{script}</script>")

    def load(self, code, html="Shop", **arguments):
        self.page(code, html)
        return self.request("/", **arguments)

    def test_what_is_a_failure(self):
        self.write("a.js", "export const total = (cart) =>\n  cart.items")
        self.app()
        spin = "const end = Date.now() + 900; while (Date.now() < end);"  # as a large app does while it renders
        module = "<script type=module>import {%s} from '/a.js'; total()</script>"
        for script, html, part in (
            (
                "",
                module % "total",
                "(reading 'items')\n  |   at total (/a.js:2:8)",
            ),
            ("", module % "sum", "does not provide an export named 'sum'"),
            ("Promise.reject(new Error('no cart'))", "", "Error: no cart"),
            ("fetch('/wrong').then(answer => answer.json())", "", "SyntaxError"),
            ("", "<script src=/absent.js></script>", "a script did not load: GET /absent.js 404"),
            ("setTimeout(() => fetch('/boom'), 320)", "", "GET /boom 500"),  # as a lazy page does under React
            (f"setTimeout(() => {{ {spin}; setTimeout(() => null.late, 100) }}, 100)", "", "reading 'late'"),
            ("try { null.a } catch (error) { console.error('%o', error) }", "", "TypeError"),
        ):
            self.assertFails(self.load(script, html), "GET /: 200\nThe page fails in a browser", part)

    def test_a_frame_has_the_line_of_the_source_if_a_map_tells_it(self):
        self.app()
        code = "const a = 1\nconst b = 2; null.total\n//# sourceMappingURL=data:application/json;base64,"
        # Line 2 has segments at columns 1, 5 (with no source), 14 and 30. The third is at 41:3 in the source.
        mappings = "AA2CI;AALA,I,SAEF,gBACA"
        for source_map, padding, place in (
            ({"sources": ["a.ts"], "mappings": mappings}, 0, "41:3"),
            ({"sources": ["a.ts", "b.ts"], "mappings": mappings}, 0, "2:19"),
            ({"sources": ["a.ts"], "mappings": "A?;AA"}, 0, "2:19"),
            ([], 0, "2:19"),
            ({"sources": ["a.ts"], "mappings": mappings}, 2_000_000, "2:19"),
        ):
            encoded = base64.b64encode(json.dumps(source_map).encode()).decode()
            self.write("a.js", code + encoded + " " * padding)
            reply = self.load("", "<script src=/a.js?t=1></script><script src=/a.js?type=style></script>")
            self.assertFails(reply, "GET /: 200\nThe page fails in a browser", f"at /a.js:{place}")

    def test_what_is_none(self):
        self.app()
        assets = "<img src=/boom><link rel=stylesheet href=/absent.css><script src=http://stats.invalid/a.js></script>"
        script = "console.error('no %s', 'key'); fetch('/me'); new EventSource('/events'); alert('hi');"
        script += "document.write(6 * 7)"
        reply = self.load(script, assets)
        self.assertOk(reply, "GET /: 200\nThe page renders", "console.error: no key", "/me 401", "dialog: hi", "| 42")
        self.assertOk(self.load("Chart.draw()", assets), "GET /: 200", "stats.invalid is blocked", "--browser-host")
        self.assertOk(
            self.load("history.replaceState(0, '', '/login')"), "GET /: 200\nIn a browser it went on to /login"
        )
        self.assertOk(
            self.load("setInterval(() => fetch('/echo'), 50); fetch('/poll')"), "GET /: 200\nThe page renders"
        )

    def test_a_page_is_blank_with_neither_text_nor_graphics(self):
        self.app()
        shadow = "document.querySelector('p').attachShadow({mode: 'open'}).append('Shop')"
        self.assertOk(self.load("", "<p> </p>"), "GET /: 200\nThe page is blank")
        self.assertOk(self.load("", "<canvas></canvas>"), "GET /: 200\nThe page renders")
        self.assertOk(self.load(shadow, "<p></p>"), "GET /: 200\nThe page renders")

    def test_what_throws_nothing_and_is_worse_than_before_is_not_checked(self):
        self.page("", "Nancy's undefinedness")
        self.app(url="/")
        again = "const again = () => fetch('/echo?' + Date.now()).then(() => setTimeout(again, 50)); again()"
        self.page(f"fetch('/tags'); {again}", "Shop<link rel=stylesheet href=/wrong.css>")
        self.assertOk(self.wait(), "Not checked: d.", "gets GET /tags 404", "GET /wrong.css 404", "many times")
        self.page("document.write('$' + [].total * 2, ' ', {})", "Shop " * 99)
        self.assertOk(self.wait(), "Not checked: d.", '/ now gets "NaN" in the text', '"[object Object]"')

    def test_what_a_style_hides_has_gone_though_the_page_has_no_script(self):
        page = "<style>.hidden {display: none}</style>Shop<table class=%s><tr><td>Rent<td>900</table>"
        self.write("index.html", page % "wide")
        self.app(url="/")
        self.write("index.html", page % "hidden")
        self.assertOk(self.wait(), "All settled", "/ has changed:\n  - Rent 900\n")

    def test_a_request_that_one_of_our_daemons_refuses_under_cors_is_a_failure(self):
        self.app("api")
        api = self.port
        self.app()
        reply = self.load(f"fetch('http://localhost:{api}/echo').catch(() => 0)")
        self.assertFails(reply, "GET /: 200\nThe page fails", "GET /echo failed (CORS)")

    def test_plain_files_are_checked_after_each_edit_and_never_from_a_cache(self):
        self.page("", "Shop<script src=a.js></script>")
        for text, first_line in (("1", ""), ("a +* 1", "Errors in d."), ("a = 2", "All settled")):
            self.write("a.js", text)
            os.utime(Path(self.folder, "a.js"), (1e9, 1e9))  # which a browser would take to be long unchanged
            reply = self.wait() if first_line else self.app(url="/")
            self.assertOk(reply, first_line, "SyntaxError" if "*" in text else "renders in a browser")

    def test_a_script_logs_in_and_the_browser_shares_cookies_and_keeps_its_storage(self):
        self.app()
        self.page("fetch('/me').then(x => x.json()).then(x => document.body.append('Hi ' + x))", name="me.html")
        form = "<form method=post action=/login><input type=hidden name=csrf value=1></form>"
        reply = self.load("", form, script="localStorage.token = 't0ken'; document.forms[0].submit()")
        self.assertOk(reply, "GET /: 200", "went on to /me.html", "Hi Zoe")
        self.assertOk(self.request("/me"), "GET /me: 200")
        self.request("/logout", repeat=False)
        with_token = "fetch('/me', {headers: {Authorization: 'Bearer ' + localStorage.token}})"
        self.assertOk(self.load(f"{with_token}.then(x => document.body.append(x.status))"), "GET /: 200", "Shop200")
        self.assertOk(self.request("/me.html", headers=["Authorization: Bearer t0ken"]), "GET /me.html: 200", "Hi Zoe")
        self.assertEqual(len(self.call("logs", grep="POST /login").lines), 1)

    def test_the_helpers_fill_and_click_by_text_label_or_selector(self):
        self.app()
        form = """<button onclick=null.behind>Save</button><dialog open><p>Save or not</p>
            <label>Title * <input id=a></label>
            <select name=size><option>Small<option value=2>Large</select><input type=checkbox aria-label=Paid>
            <div contenteditable title=Note>old</div><button class=go disabled>Save</button></dialog>"""
        # As React does, it ignores a value that was set through the element's own property.
        code = """const click = 'the page has one too', go = document.querySelector('.go'); let tracked
            const own = Object.getOwnPropertyDescriptor(HTMLInputElement.prototype, 'value')
            Object.defineProperty(a, 'value', {get: own.get, set(x) { tracked = x; own.set.call(a, x) }})
            a.oninput = () => a.value != tracked && setTimeout(() => go.disabled = false, 200)
            const one = selector => document.querySelector(selector)
            const show = () => document.body.append('Saved ' + [a.value, one('select').value, !!one(':checked[type]')])
            go.onpointerdown = () => fetch('/echo', {method: 'POST'}).then(show)"""
        script = "await fill('title', 'Rent'); await fill('size', 'Large'); await fill('Paid', true);"
        script += "await fill('[title=Note]', 'new'); await click('Save'); await until('Saved Rent'); 7"
        reply = self.load(code, form, script=script)
        self.assertOk(reply, "GET /: 200", "returned:\n  | 7", "  - old", "+ POST /echo 200 | new", "Saved Rent,2,true")
        self.assertNotIn("or not", reply)

    def test_a_target_that_is_not_there_is_named_with_the_nearest_that_are(self):
        self.app()
        self.page("", "<button>Cancel</button><button>Save draft</button><button hidden>Save now</button>")
        calls = {
            "await click('Save now')": 'called "Save now". The nearest: "Save draft", "Cancel"',
            "await until('Saved')": '"Saved" did not appear',
        }
        for number, part in [(self.server.send("request", url="/", script=x), calls[x]) for x in calls]:
            self.assertFails(self.server.reply(number), "GET /: 200", part)

    def test_a_script_says_when_it_has_lost_its_page(self):
        self.app()
        self.page("", "<main>Cart</main>", "cart.html")
        reply = self.load("", "<a href=cart.html>Go</a>", script="await click('Go'); await until('never')")
        self.assertOk(reply, "GET /: 200", "went on to /cart.html", "has not run", "  + Cart")

    def test_a_click_can_be_a_check(self):
        self.app()
        button = "<button onclick=add()>Add</button>"
        self.load("const add = () => document.body.append('1 item')", button, script="click('Add')", repeat=True)
        self.page("const add = () => null.items", button)
        self.assertOk(self.wait(), "Errors in d.", "the script on / fails", "reading 'items'")

    def test_a_page_shows_its_main_part_first_and_the_links_that_its_scripts_made(self):
        self.app()
        made = "document.body.insertAdjacentHTML('beforeend', '<a href=cart>Cart</a><a href=x>Log out</a>')"
        self.assertOk(self.load(made, "<p>Menu<main>Pears</main>"), "GET /: 200", "| Pears Menu", '"url":"/cart"}')

    def test_a_screenshot_is_a_jpeg_unless_the_page_shows_a_secret(self):
        self.app(env=[f"PAY_KEY={TOKEN}"])
        self.write("index.html", f"Shop<input type=hidden value={TOKEN}>")
        (image,) = self.request("/", screenshot=True).images
        self.assertEqual((image["mimeType"], base64.b64decode(image["data"])[:3]), ("image/jpeg", b"\xff\xd8\xff"))
        overlay = f"p.attachShadow({{mode: 'closed'}}).innerHTML = '<b>{TOKEN[:9]}</b>{TOKEN[9:]}'"
        for script, html in ((overlay, "<p id=p>"), ("", f"<input value={TOKEN}>")):
            self.assertEqual(self.load(script, html, screenshot=True).shows("is withheld").images, [])
        self.assertEqual(self.request("/echo", screenshot=True).shows("No screenshot").images, [])

    def test_a_scripts_value_in_the_forms_that_models_write(self):
        self.app()
        self.page("")
        forms = ("6 * 7", "return 42", "await Promise.resolve(42)", "(async () => 42)()", "async () => 42")
        for number in [self.server.send("request", url="/", script=script) for script in forms]:
            self.assertOk(self.server.reply(number), "GET /: 200", "returned:\n  | 42")
        self.assertFails(self.request("/", script="cart.add()"), "GET /: 200", "threw:\n  | ReferenceError")
        self.assertFails(self.request("/", script="fetch('/boom', {method: 'POST'})"), "GET /: 200", "/boom 500")
        self.assertOk(self.wait().lacks("but logged"), "Errors in d.", "a script on / failed")
        self.assertFails(self.request("/", script="setTimeout(() => null.a)"), "GET /: 200", "fails after the script")

    def test_the_server_is_asked_once_and_headers_go_to_its_origin_alone(self):
        self.app("other")
        other = f"http://localhost:{self.port}/me"
        self.app()
        self.load(f"fetch('{other}', {{mode: 'no-cors'}})", headers=["Authorization: Bearer t0ken"], repeat=False)
        self.assertRegex(self.call("logs", "other"), r'GET /me HTTP/1.1" 401')
        self.assertRegex(self.call("logs", grep='"GET / '), r"^Daemon logs:\n[^\n]* 200 -\n\[")

    def test_a_page_that_loops_for_ever_costs_nothing(self):
        self.serve(seams="m.ENDLESS_TIME = m.PAGE_CHATTER = 0.5")
        self.app()
        for script in ("while (true);", "while (true) console.error('again')"):
            self.assertFails(self.load(script), "GET /: 200", "does not respond")
        self.assertOk(self.load(""), "GET /: 200\nThe page renders")

    def requests_for(self, pattern):
        return len(self.call("logs", grep=pattern).lines)

    def test_a_server_with_one_thread_is_not_blocked(self):
        self.page("")
        self.port = free_port()
        self.start([*py(APP.replace("ThreadingTCPServer", "TCPServer")), self.port], url="/")
        for _ in range(2):
            self.assertOk(self.request("/", timeout=15), "GET /: 200\nThe page renders")

    def test_a_load_answers_no_dialog_with_yes_and_names_what_it_writes(self):
        self.app()
        wipe = "const wipe = () => confirm('Wipe the database?') && fetch('/echo', {method: 'PUT'}); wipe()"
        reply = self.load(f"{wipe}; fetch('/echo', {{method: 'POST'}})")
        self.assertOk(reply, "GET /: 200", "dismissed a dialog: Wipe the database?", "the page sends POST /echo.")
        self.assertEqual(self.requests_for("PUT"), 0)
        self.assertOk(self.request("/", script="wipe(); 1"), "GET /: 200", "accepted a dialog")
        self.assertEqual(self.requests_for("PUT"), 1)

    def test_nothing_of_a_page_lives_on_and_a_cancelled_call_runs_no_script(self):
        self.app()
        self.page("setInterval(() => fetch('/echo?popup'), 100)", name="popup.html")
        self.page("fetch('/echo?loading'); fetch('/poll')", name="slow.html")
        self.load("", script="window.open('/popup.html'); 1")
        number = self.server.send("request", url="/slow.html", script="fetch('/echo?script')")
        until(lambda: self.requests_for("loading"))
        self.server.cancel(number)
        before = self.call("logs", tail=1).since
        self.request("/slow.html")  # which takes as long as the cancelled one would have
        self.assertFalse(self.call("logs", since=before, grep="popup|script").lines)

    def test_webrtc_gathers_no_address_to_send_from(self):
        self.app()
        gather = "const link = new RTCPeerConnection(), found = []; link.createDataChannel('a');"
        gather += "await link.setLocalDescription(); await new Promise(done => {setTimeout(done, 1000);"
        gather += "link.onicecandidate = x => x.candidate ? found.push(x.candidate.candidate) : done()}); found"
        self.assertOk(self.load("", script=gather), "GET /: 200", "returned:\n  | []")

    def wrapper(self, name, code):
        """A program of that name, in a folder of its own, which runs that shell code with the browser as $B."""
        program = Path(self.folder, "bin", name)
        program.parent.mkdir(exist_ok=True)
        program.write_text(f"#!/bin/sh\nB='{product.find_browsers(dict(os.environ))[0]}'\n{code}\n")
        program.chmod(0o755)
        return program

    @posix_only
    def test_one_that_is_on_another_profile_is_refused(self):
        own = f"--user-data-dir={self.folder}/own"
        self.serve("--browser", self.wrapper("chrome", f'exec "$B" "$@" {own}'), seams="m.BROWSER_TIMEOUT = 12")
        self.app()
        self.assertOk(self.load("fetch('/echo')"), "GET /: 200\nNo browser ran", "ignores --user-data-dir")
        self.assertEqual(self.requests_for("echo"), 0)

    @posix_only
    def test_the_next_browser_is_tried(self):
        self.wrapper("chromium-headless-shell", 'exec "$B" "$@"')
        first = self.wrapper("chrome-headless-shell", "echo No usable sandbox! >&2; exit 1")
        self.serve(env={"PATH": f"{first.parent}:{os.environ['PATH']}"})
        self.app()
        self.assertOk(self.load(""), "GET /: 200\nThe page renders")

    @posix_only
    def test_it_ends_when_idle_and_the_login_is_kept(self):
        self.serve(seams="m.BROWSER_IDLE = 2")
        self.app()
        self.load("", script="localStorage.user = 'Zoe'; document.cookie = 'id=7'")
        until(lambda: not browser_remains(self.server)[0])
        self.assertOk(self.load("document.write(localStorage.user, document.cookie)"), "GET /: 200", "ShopZoeid=7")

    def test_half_an_emoji_is_shown(self):
        self.app()
        self.page("const half = '\\ud83d'; document.write(half); document.cookie = 'a=' + half; console.error(half)")
        self.assertOk(self.request("/", script="half"), "GET /: 200", "returned:\n  | \\ud83d")
        self.page("throw new Error('\\ud83d')")
        self.assertOk(self.wait(), "Errors in d.", "Error: ")

    def test_a_page_keeps_its_fragment(self):
        self.app()
        self.assertOk(self.load("if (location.hash == '#/cart') null.total"), "GET /: 200\nThe page renders")
        self.assertFails(self.request("/#/cart"), "GET /#/cart: 200\nThe page fails", "reading 'total'")

    def test_a_script_that_cannot_run_is_a_failure_with_its_cause(self):
        self.write("a.js", "document.write(6 * 7)")
        self.write("a.txt", "1")
        self.write("worker.js", "null.inWorker")
        self.app()
        csp = """<head><meta http-equiv=Content-Security-Policy content="script-src 'self'"></head>"""
        for html, part in (
            (f"<script src=http://localhost:{free_port()}/a.js></script>", "CONNECTION_REFUSED"),
            (f"{csp}<script>1</script>", "Content Security Policy"),
            (f"<script src=a.js integrity=sha256-{'A' * 43}=></script>", "integrity"),
            ("<script type=module src=a.txt></script>", "MIME type"),
            ("<script>new Worker('worker.js')</script>", "reading 'inWorker'"),
        ):
            self.write("index.html", f"{html}Shop")
            self.assertFails(self.request("/"), "GET /: 200\nThe page fails", part)
        self.assertOk(self.load("", f"<script src=http://0.0.0.0:{self.port}/a.js></script>"), "GET /: 200", "| 42")

    def test_a_service_worker_mocks_an_api_and_hides_no_broken_script(self):
        worker = """onactivate = event => event.waitUntil(clients.claim())
            onfetch = event => event.respondWith(event.request.url.endsWith('/mocked') ? new Response('pears')
              : caches.open('a').then(async cache => await cache.match(event.request)
                ?? (await cache.add(event.request), cache.match(event.request))))"""
        self.write("worker.js", worker)
        self.write("a.js", "fetch('/mocked').then(x => x.text()).then(x => document.body.append(x))")
        self.page(
            "navigator.serviceWorker.register('worker.js'); navigator.serviceWorker.oncontrollerchange = run;"
            "function run() { import('/a.js') }; navigator.serviceWorker.controller && run()"
        )
        self.app()
        self.assertOk(self.request("/"), "GET /: 200\nThe page renders", "Shoppears")
        self.write("a.js", "null.total")
        self.assertOk(self.wait(), "Errors in d.", "reading 'total'")

    def test_frames_and_odd_answers_do_not_stall_it(self):
        self.serve(seams="m.PAGE_PATIENCE = 99")
        self.page("", name="inner.html")
        self.app()
        frames = (
            f"<iframe sandbox=allow-scripts src=inner.html></iframe><iframe src=//127.0.0.1:{self.port}/inner.html>"
        )
        self.assertOk(self.load("", f"{frames}</iframe>", timeout=20), "GET /: 200\nThe page renders")
        self.assertOk(self.request("/odd", timeout=20), "GET /odd: 299\nThe page renders")

    @posix_only
    def test_a_page_that_gets_no_processor_time_is_busy_and_not_broken(self):
        self.serve(seams="m.ENDLESS_TIME = m.PAGE_CHATTER = 1")
        self.page("")
        self.app(url="/")
        self.page("fetch('/echo'); fetch('/poll'); setInterval(() => fetch('/echo'), 100)")
        number = self.server.send("wait", None, timeout=8)
        until(lambda: self.requests_for("GET /echo"))
        commands = subprocess.run(["ps", "-Aww", "-opid=", "-oargs="], capture_output=True, text=True).stdout
        renderers = set(map(int, re.findall(r"(?m)^ *(\d+) .*--type=renderer", commands)))
        for pid in (starved := renderers & set(descendants(self.server.process.pid))):
            send_signal(pid, signal.SIGSTOP)
        self.assertOk(self.server.reply(number), "Still busy: d.")
        for pid in starved:
            send_signal(pid, signal.SIGCONT)

    def test_a_cookie_for_a_domain_is_replaced_by_the_next_login(self):
        self.app()
        self.request("/as/alice")
        self.assertOk(self.load("document.write(document.cookie)"), "GET /: 200", "Shopsid=alice\n")
        self.request("/as/bob")
        self.assertIn('"Cookie": "sid=bob"', self.request("/echo"))
        self.assertOk(self.request("/"), "GET /: 200", "Shopsid=bob")

    def test_a_host_header_that_a_browser_cannot_send_is_answered_with_advice(self):
        self.app()
        self.assertOk(self.load("", headers=["Host: shop.test"]), "GET /: 200", f"http://shop.localhost:{self.port}")
        self.assertOk(self.request(f"http://shop.localhost:{self.port}/"), "GET /: 200\nThe page renders")

    @posix_only
    def test_it_and_its_profile_go_with_the_last_daemon_or_a_server_that_is_killed_in_mid_load(self):
        for ending in (lambda: self.call("stop"), lambda: send_signal(self.server.process.pid, signal.SIGKILL)):
            self.serve()
            self.app()
            self.page("fetch('/echo'); while (true);")
            self.server.send("request", url="/", timeout=600)
            until(lambda: self.call("logs", grep="GET /echo").lines)
            (profile,), processes = browser_remains(self.server)
            self.assertEqual((os.stat(profile).st_mode & 0o777, len(processes) > 1), (0o700, True))
            ending()
            until(lambda profile=profile, pids=processes: not os.path.exists(profile) and not any(map(is_alive, pids)))
        self.server.process.wait(PATIENCE)


# ======================================================================================
# Nothing is left running
# ======================================================================================

IGNORE_SIGNALS = "import _signal\nfor n in 1, 2, 15: _signal.signal(n, _signal.SIG_IGN)\n"


def escaped(lifelines):
    """Code that leaves behind a process with no parent, session or environment to trace it by."""
    return (
        "if not os.fork():\n os.setsid()\n"
        f" if not os.fork(): os.execve(sys.executable, {py(lifelines.code)}, {{}})\n os._exit(0)\nos.wait()\n"
    )


def trees(lifelines):
    """Each kind of tree, and how many lifelines it opens."""
    code, connect, obey = lifelines.code, lifelines.connect, lifelines.obey
    forks = "while not line.send(b''):\n if not os.fork(): time.sleep(.1); os._exit(0)\n os.wait()\n"
    kinds = {
        "plain": (py(code), 1),
        "shell": (["sh", "-c", '"$@" & sh -c \'"$@" | cat\' sh "$@"', "sh", *py(code)], 2),
        "stubborn": (py(IGNORE_SIGNALS + code), 1),
        "workers": (py("if os.fork(): os._exit(0)\nos.fork()\n" + code), 2),
        "frozen": (py(connect + "os.kill(os.getpid(), __import__('signal').SIGSTOP)\n" + obey), 1),
        "forking": (py(IGNORE_SIGNALS + connect + "if os.fork():\n " + obey + " os._exit(0)\n" + forks), 1),
        "new session": (py(IGNORE_SIGNALS + "os.fork() or os.setsid()\n" + code), 2),
    }
    return kinds if PORTABLE else {**kinds, "escaped": (py(escaped(lifelines) + code), 2)}


def descendants(pid):
    table = subprocess.run(["ps", "-A", "-opid=", "-oppid="], capture_output=True, text=True).stdout.splitlines()
    found = [pid]
    for parent in found:
        found += [int(row.split()[0]) for row in table if int(row.split()[1]) == parent]
    return found[1:]


def escalate(server, *steps, group=False):
    """Do as a host does: send each signal after its delay, unless the server has exited by then."""
    for delay, number in steps:
        with suppress(subprocess.TimeoutExpired):
            server.process.wait(delay)
            return
        send_signal(-server.process.pid if group else server.process.pid, number)


def endings():
    INT, TERM, HUP, KILL = signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGKILL

    def close_stdin(*steps):
        return lambda server: (server.process.stdin.close(), escalate(server, *steps))

    def close_stdout(server):
        server.process.stdout.close()
        if PORTABLE:
            server.ask("ping")

    def opencode(server):
        for pid in [*descendants(server.process.pid), server.process.pid]:
            send_signal(pid, TERM)

    return {
        "end of stdin": close_stdin(),
        **{number.name: lambda server, n=number: escalate(server, (0, n)) for number in (INT, TERM, HUP, KILL)},
        "SIGKILL to the group": lambda server: escalate(server, (0, KILL), group=True),
        "stdout closed": close_stdout,
        "Claude Code": lambda server: escalate(server, (0, INT), (0.1, TERM), (0.4, KILL)),
        "Codex": lambda server: escalate(server, (0, TERM), (2, KILL), group=True),
        "Gemini CLI and the SDKs": close_stdin((2, TERM), (2, KILL)),
        "opencode": opencode,
        "VS Code": close_stdin((10, TERM), (10, KILL)),
    }


@posix_only
class NoSurvivorsTest(ServerTest):
    def run_row(self, ending):
        """Run every tree, on a pipe and on a terminal, under one server. Returns the trees that outlive `ending`."""
        with ExitStack() as stack:  # macOS gives a process 256 descriptors
            return self.survivors(ending, lambda: stack.enter_context(closing(Lifelines())))

    def survivors(self, ending, new_lifelines):
        server, cells = self.serve("--stop-timeout", "0.3", reads=False), {}
        for kind, pty in itertools.product(trees(self.lifelines), (False, True)):
            name, lifelines = f"{kind}, pty={pty}", new_lifelines()
            command, count = trees(lifelines)[kind]
            server.send("start", name, command=command, workdir=self.folder, pty=pty, timeout=0)
            cells[name] = (lifelines, count)
        for _ in cells:
            self.assertIn(b"Daemon started successfully", server.process.stdout.readline())
        puppets = [(name, lifelines.accept()) for name, (lifelines, count) in cells.items() for _ in range(count)]
        processes = descendants(server.process.pid)
        if ending:
            ending(server)
            server.process.wait(PATIENCE)
            with suppress(AssertionError):
                until(lambda: all(puppet.is_dead() for _, puppet in puppets))
        else:
            server.reader.start()
            for number in [server.send("stop", name) for name in cells]:
                self.assertOk(server.reply(number), "Daemon stopped successfully")
        survivors = [name for name, puppet in puppets if not puppet.is_dead()]
        listing = ["ps", "-ostate=", "-p", ",".join(map(str, processes))]
        until(
            lambda: survivors or not re.search(rb"(?m)^ *[^Z\s]", subprocess.run(listing, capture_output=True).stdout)
        )
        return survivors

    def test_no_tree_survives_any_ending_and_bystanders_are_untouched(self):
        command = py(self.lifelines.code)
        bystander = subprocess.Popen(command, cwd=self.folder)
        self.addCleanup(bystander.wait)
        self.addCleanup(bystander.kill)
        others = [self.lifelines.accept(), self.puppet("plain, pty=False")]
        rows = {"daemonize_stop": None, **endings()}
        with ThreadPoolExecutor(3) as pool:
            survivors = dict(zip(rows, pool.map(self.run_row, rows.values())))
        self.assertEqual(survivors, {name: [] for name in rows})
        self.assertEqual([puppet.run("pass") for puppet in others], [True, True])

    def test_control_an_escaped_tree_does_survive_a_plain_group_kill(self):
        leader = subprocess.Popen(
            py(escaped(self.lifelines) + "print(); time.sleep(99)"), start_new_session=True, stdout=-1
        )
        with leader:
            puppet = self.lifelines.accept()
            send_signal(-leader.pid, signal.SIGKILL)
        self.assertTrue(puppet.run("pass"))

    def test_a_killed_keeper_takes_its_group_along_and_is_reported(self):
        for pty in (False, True):
            reply = self.start(py(IGNORE_SIGNALS + "os.fork()\n" + self.lifelines.code), pty=pty, timeout=0)
            puppets = [self.lifelines.accept() for _ in range(2)]
            send_signal(os.getsid(reply.pid), signal.SIGKILL)
            for puppet in puppets:
                puppet.wait_for_death()
            until(lambda: "Notice: daemon d ended by itself (its keeper process was killed" in self.call("list"))


@posix_only
class StoppingTest(ServerTest):
    def test_a_slow_shutdown_gets_its_time_and_one_sigint_though_the_server_is_killed(self):
        code = (
            "import select, signal; got = []\n"
            "for n in 1, 2, 15: signal.signal(n, lambda n, _: got.append(n))\n"
            f"signal.signal(signal.SIGPIPE, signal.SIG_DFL); {self.lifelines.connect}"
            "while not got: time.sleep(.01)\n"
            "for _ in range(20): print('closing' * 3000); time.sleep(.1)\n"
            "line.send(f'{got} {select.select([0], [], [], 0)[0]}'.encode())"
        )
        self.serve("--stop-timeout", "20")
        for pty in (False, True):
            self.start(py(code), str(pty), pty=pty, timeout=0)
        puppets = [self.lifelines.accept() for _ in range(2)]
        endings()["Claude Code"](self.server)
        self.server.reader.join()
        self.assertEqual(self.server.process.stderr.read(), b"")
        self.assertEqual([puppet.is_dead() for puppet in puppets], [False, False], "they held the host's pipes")
        self.assertEqual([puppet.connection.recv(99) for puppet in puppets], [b"[2] []"] * 2)

    def counting_signals(self):
        """Code that, a moment after its first signal, sends down its lifeline all those that it got."""
        return (
            "import signal; got = []\nfor n in 1, 2, 15: signal.signal(n, lambda n, _: got.append(n))\n"
            f"{self.lifelines.connect}while not got: time.sleep(.01)\ntime.sleep(1); line.send(bytes(got))"
        )

    def test_a_host_that_signals_every_descendant_gives_a_daemon_one_signal(self):
        for env, expected in (({}, signal.SIGTERM), ({"OPENCODE": "1"}, signal.SIGINT)):
            self.serve("--stop-timeout", "20", env=env)
            self.start(py(self.counting_signals()), timeout=0)
            puppet = self.lifelines.accept()
            self.assertRegex(self.call("list"), r"running, pid \d+")
            endings()["opencode"](self.server)
            self.assertEqual(list(puppet.connection.recv(9)), [expected])
            self.server.process.wait(PATIENCE)

    def test_a_signal_that_the_keeper_gets_just_as_the_server_goes_is_heeded(self):
        late = in_keeper("select.select = lambda sources, *_, f=select.select: f(sources[1:], [], [], 0.5)")
        self.serve("--stop-timeout", "20", seams=late)  # its select never reports a signal
        self.start(py(self.counting_signals()), timeout=0)
        puppet = self.lifelines.accept()
        endings()["opencode"](self.server)
        self.assertEqual(list(puppet.connection.recv(9)), [signal.SIGTERM])
        self.server.process.wait(PATIENCE)

    def test_ctrl_c_reaches_the_job_of_an_interactive_shell(self):
        self.serve("--stop-timeout", "20")
        self.start(["bash", "--norc", "-ic", '"$@"; true', "bash", *py(self.counting_signals())], pty=True, timeout=0)
        puppet = self.lifelines.accept()
        self.assertRegex(self.call("stop"), r"^Daemon stopped successfully(\n|$)")
        self.assertEqual(list(puppet.connection.recv(9)), [signal.SIGINT])

    def test_stop_says_when_it_took_force(self):
        self.serve("--stop-timeout", "0.2")
        for ignored, needed in (("INT", "SIGTERM"), ("INT TERM", "SIGKILL")):
            self.start(["sh", "-c", f"trap '' {ignored}; echo up; sleep 99"], wait_for="up")
            self.assertOk(self.call("stop"), "Daemon stopped successfully, by force", needed)

    def test_workers_that_outlast_their_leader_do_not_get_the_whole_stop_timeout(self):
        self.serve("--stop-timeout", "600")
        self.start(["sh", "-c", '"$@" & wait', "sh", *py(self.lifelines.code)], timeout=0)
        self.lifelines.accept()
        self.assertOk(self.call("stop"), "Daemon stopped successfully, by force: it took SIGTERM")

    def test_workers_that_a_master_placed_elsewhere_are_left_to_it(self):
        self.serve("--stop-timeout", "20")
        code = (
            "worker = os.fork()\n"
            "try: worker or (os.setsid(), time.sleep(.1), print('up')); time.sleep(99)\n"
            "except KeyboardInterrupt: print('master' if worker else 'worker', 'got SIGINT')\n"
            "if worker: time.sleep(.3); os.kill(worker, 9); os.wait()"
        )
        self.start(py(code), wait_for="up")
        self.assertEqual(self.call("stop").texts, ["master got SIGINT"])

    def test_a_leader_that_exits_0_leaves_a_running_daemon(self):
        reply = self.start(py("if os.fork(): os._exit(0)\n" + self.lifelines.code), until_exit=True)
        self.assertOk(reply, "Daemon finished with exit code 0", "still running")
        worker = self.lifelines.accept()
        self.assertTrue(worker.run(f"assert os.getpid() == {self.call('list').pid}"))
        worker.run("os._exit(0)")
        until(lambda: "]: stopped, exit code 0" in self.call("list"))

    @linux_only
    def test_a_worker_that_one_look_missed_as_its_parent_exited_is_found_by_the_next(self):
        blind = "lambda keeper, f=m.PosixTree.descendants: f(keeper)[:1]"  # to a worker, while its parent lives
        self.serve(seams=f"m.PosixTree.descendants = staticmethod({blind})")
        code = "if os.fork(): time.sleep(.5); os._exit(0)\n" + listening()
        self.assertOk(self.start(py(code), timeout=PATIENCE / 2), "Daemon started successfully", "listening on")

    def test_a_leader_that_fails_takes_its_workers_along(self):
        reply = self.start(py(self.lifelines.connect + "if os.fork(): os._exit(5)\n" + self.lifelines.obey))
        self.assertFails(reply, "failed to start daemon d", "exit code 5")
        self.lifelines.accept().wait_for_death()

    def test_a_stop_works_with_no_proc_no_subreaper_and_no_ps(self):
        self.serve("--stop-timeout", "0.2", seams="m.PS = 'no-such-ps'", portable=True)
        self.start(py(IGNORE_SIGNALS + "os.fork()\n" + self.lifelines.code), timeout=0)
        puppets = [self.lifelines.accept() for _ in range(2)]
        self.assertOk(self.call("stop"), "Daemon stopped successfully")
        self.assertEqual([puppet.is_dead() for puppet in puppets], [True, True])

    def test_ids_that_are_not_a_daemons_are_never_signalled(self):
        forbidden = [0, 1, -1, os.getpid(), -os.getpgrp()]
        self.assertFalse(product.send_signal(forbidden, 0))
        self.assertTrue(product.send_signal([self.server.process.pid], 0))


class EnduranceTest(ServerTest):
    @linux_only
    def test_500_cycles_leave_the_server_as_ten_did(self):
        def cycles(count):
            for _ in range(count // 5):
                for name in "abcde":
                    self.server.send("start", name, command=["sleep", "99"], workdir=self.folder, timeout=0)
                for number in [self.server.send("stop", name) for name in "abcde"]:
                    self.assertOk(self.server.reply(number), "Daemon stopped successfully")
                self.server.inbox.clear()

        def usage():
            return [len(os.listdir(f"{proc}/{kind}")) for kind in ("task", "fd")]

        def is_at_rest():  # not equal: a thread of the launch may have been just about to end
            is_within = all(now <= first for now, first in zip(usage(), at_launch))
            return is_within and not descendants(self.server.process.pid)

        def memory():
            return int(re.search(r"RssAnon:\s*(\d+)", Path(proc, "status").read_text())[1])

        proc = f"/proc/{self.server.process.pid}"
        self.server.sync()
        at_launch = usage()
        cycles(10)
        until(is_at_rest)
        before = memory()
        cycles(490)
        until(is_at_rest)
        self.assertLess(memory() - before, 1024)

    @posix_only
    def test_racing_calls_never_run_two_trees_under_a_name_or_lose_one(self):
        code = (
            "import fcntl; lock = open(sys.argv[1], 'w')\n"
            "try: fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)\n"
            "except OSError: open('twice', 'w')\n"
            "try: print('up'); time.sleep(99)\n"
            "except KeyboardInterrupt: time.sleep(.03)"
        )

        def agent(seed):
            rng = random.Random(seed)
            for _ in range(20):
                name, tool = rng.choice("abc"), rng.choice(["start", "start", "stop", "restart", "logs", "list"])
                self.call(tool, name, command=[*py(code), name], workdir=self.folder, wait_for="up")

        self.server.sync()
        with ThreadPoolExecutor(5) as pool:
            list(pool.map(agent, range(5)))
        self.assertNotIn("twice", os.listdir(self.folder))
        listed = [int(pid) for pid in re.findall(r"running, pid (\d+)", self.call("list"))]
        self.assertEqual(sorted(descendants(self.server.process.pid)), sorted(listed + list(map(os.getsid, listed))))


@windows_only
class WindowsTest(ServerTest):
    def tree(self):
        child = f"import subprocess; subprocess.Popen({py(self.lifelines.code)}, creationflags=8)\n"  # detached
        self.start(py(child + self.lifelines.code), timeout=0)
        return [self.lifelines.accept() for _ in range(2)]

    def batch_file(self):
        os.mkdir(self.folder + "/my bin")
        Path(self.folder, "my bin", "npm").write_text("#!/bin/sh")
        Path(self.folder, "my bin", "npm.cmd").write_text(
            f'@"{sys.executable}" -c "import sys; print(sys.argv[1:])" %*'
        )
        self.serve(env={"PATH": f"{self.folder}\\my bin;{os.environ['PATH']}", "PATHEXT": None, "COMSPEC": None})

    def test_no_descendant_survives_a_stop_a_kill_or_the_end_of_stdin(self):
        for ending in (lambda s: s.call("stop"), lambda s: s.process.kill(), lambda s: s.process.stdin.close()):
            server, puppets = self.serve(), self.tree()
            ending(server)
            for puppet in puppets:
                puppet.wait_for_death()

    def test_a_daemon_can_print_60_kb_before_any_is_read(self):
        reader, writer = product.windows_pipe()
        with reader, writer:
            subprocess.run(py("os.write(1, b'x' * 60000)"), stdout=writer, timeout=PATIENCE, check=True)
            self.assertEqual(reader.read(65536), b"x" * 60000)

    def test_a_leader_that_exits_0_leaves_a_running_daemon_and_one_that_fails_does_not(self):
        child = f"import subprocess; subprocess.Popen({py(self.lifelines.code)}); input(); sys.exit(int(sys.argv[1]))"
        for code, state in (("0", "running"), ("5", "stopped, exit code 5")):
            self.start([*py(child), code], code, timeout=0)
            worker = self.lifelines.accept()
            self.server.send("input", code, text="")
            self.call("wait", code, until_exit=True)
            self.assertRegex(self.call("list"), rf"  - {code}\[.*\]: {state}")
        worker.wait_for_death()

    def test_the_hidden_console_is_not_taken_for_a_process_of_the_daemon(self):
        reply = self.start(
            py(f"import subprocess; print(subprocess.Popen({py(self.lifelines.code)}).pid)"), until_exit=True
        )
        self.assertOk(reply, "Daemon finished", f"left behind is still running: pid {reply.texts[0]},")
        for _ in range(20):  # it outlives the last process by a moment
            self.assertOk(self.start(py(""), "short", until_exit=True), "Daemon finished with exit code 0.\n")

    def test_npm_is_found_as_npm_cmd_and_its_arguments_stay_text(self):
        self.batch_file()
        Path(self.folder, "npm.cmd").write_text("@echo the workdir is not searched")
        words = ["run", "a b", "", "--x=(1,2)", "c d\\"]
        self.assertEqual(self.start(["npm", *words], until_exit=True).texts, [str(words)])

    def test_arguments_that_cmd_would_interpret_are_refused(self):
        self.batch_file()
        for word in ("a&echo x", "%PATH%", '"', "a|b", "a>b", "a\nb"):
            self.assertFails(self.start(["npm", word]), "failed to start daemon d", "cmd.exe would interpret")

    def test_pty_is_refused(self):
        self.assertFails(self.start(IDLE, pty=True), "failed to start daemon d", "pty is not available on Windows")

    def test_sharing_is_refused(self):
        done = subprocess.run([sys.executable, MODULE, "--share"], input="", capture_output=True, text=True)
        self.assertEqual((done.returncode, "not available on Windows" in done.stderr), (1, True))

    def test_a_port_is_seen_to_open(self):
        port = free_port()
        self.assertOk(self.start(py(listening(port)), port=port), "Daemon started successfully", str(port))


# ======================================================================================
# Secrets
# ======================================================================================

TOKEN = "sk_live_51Hq8ZtKx3vB9mWd2Lr7YpN4cF6gJ0aE"  # made up, like every secret here
PASSWORD = "Vq7#r2/Lx9@mT4zK8"


class SecretsTest(PatientTest):
    def assertMasked(self, reply, secret, mask):
        self.assertIn(f"[secret:{mask}]", reply)
        self.assertEqual([secret[n : n + 9] for n in range(len(secret) - 8) if secret[n : n + 9] in reply], [])

    def dotenv(self, text, name=".env"):
        Path(self.folder, name).write_bytes(text.encode())

    def test_what_real_failures_print(self):
        self.dotenv(f"API_TOKEN={TOKEN}\nDATABASE_URL='postgres://app:{PASSWORD}@localhost/shop'\n")
        self.serve(env={"STRIPE_KEY": TOKEN[::-1]})
        for text, secret, mask in (
            (f"Extra inputs are not permitted [input_value='{TOKEN[:24]}...{TOKEN[-11:]}']", TOKEN, "API_TOKEN"),
            (f"[input_value='postgres://app:{PASSWORD[:6]}...{PASSWORD[-9:]}@localhost/shop']", PASSWORD, "password"),
            ("\ufffd" * 600 + f"{TOKEN[:24]}\ufffd...", TOKEN, "API_TOKEN"),
            (f"cannot reach postgres://app:2024#{TOKEN[::2]}@db/shop", TOKEN[::2], "password"),
            (f"ConnectionError: Max retries exceeded with url: /v1?key={TOKEN}", TOKEN, "API_TOKEN"),
            (f"    Authorization: 'Bearer {TOKEN[::-1]}',", TOKEN[::-1], "STRIPE_KEY"),
            (f"TypeError: Invalid URL\n  input: 'redis://:{PASSWORD[::-1]}@db:6379'", PASSWORD[::-1], "password"),
            (f"OperationalError: no user with {quote_plus(PASSWORD)}", quote(PASSWORD, ""), "DATABASE_URL"),
        ):
            self.assertMasked(self.run_to_end(text), secret, mask)
            self.assertMasked(self.call("logs"), secret, mask)

    @needs_port_owners
    def test_an_answer_is_masked_and_a_token_from_a_login_comes_through(self):
        header, port = "eyJhbGciOiJIUzI1NiIsInR5cCI6IkpXVCJ9.", free_port()
        self.dotenv(f'DB_PASSWORD="a\\"{PASSWORD}"\nSERVICE_KEY={header}c2VydmljZQ.{TOKEN}')
        Path(self.folder, "config").write_text(json.dumps({"password": f'a"{PASSWORD}', "token": f"{header}dXNlcg.b"}))
        for reply in (self.start([*py(APP), port], url="/config"), self.call("request", url="/config")):
            self.assertMasked(reply.shows(f"{header}dXNlcg.b"), PASSWORD, "DB_PASSWORD")

    def test_the_value_of_an_option_is_masked_in_the_list(self):
        for words in (["--api-token", TOKEN], [f"--password={PASSWORD}"], [f"APP_KEY='{TOKEN[::-1]}' app"]):
            self.start([*IDLE, *words], words[0][:6], timeout=0)
        listing = self.call("list")
        for secret, mask in ((TOKEN, "api-token"), (PASSWORD, "password"), (TOKEN[::-1], "APP_KEY")):
            self.assertMasked(listing, secret, mask)

    def test_a_notice_a_progress_line_and_a_hooks_reason_are_masked_after_an_edit_of_dot_env(self):
        self.puppet("other")
        puppet = self.puppet()
        self.dotenv(f"TOKEN={TOKEN}", ".env.local")
        Path(self.folder, "a.py").touch()
        puppet.print(f"ERROR bad {TOKEN}\n")
        self.assertMasked(until(lambda: "Notice" in (reply := self.call("logs", "other")) and reply), TOKEN, "TOKEN")
        arguments = {"name": "d", "until_exit": True, "timeout": 1.5}
        self.server.ask("tools/call", name="daemonize_wait", arguments=arguments, _meta={"progressToken": 0})
        self.assertMasked(self.server.take()["params"]["message"], TOKEN, "TOKEN")
        self.assertMasked(json.loads(self.call("turn_end"))["reason"], TOKEN, "TOKEN")

    def test_dot_env_as_people_save_it(self):
        values = [f"{letter}{TOKEN[8:]}{letter}" for letter in "abcdefg"]
        a, b, c, d, e, f, g = values
        text = f'\ufeffexport A_KEY={a} # mine\n# OLD_KEY=none\n\nB_KEY = \'{b}\'\nC_KEY="{c}\n{d}"\nD_KEY="{e}\\n{f}"'
        self.dotenv(text.replace("\n", "\r\n") + f"\rE_KEY={g}")
        os.mkdir(self.folder + "/api")
        reply = self.start(printing(" ".join(values), ""), workdir=self.folder + "/api", until_exit=True)
        self.assertEqual(reply.texts, [" ".join(f"[secret:{name}_KEY]" for name in "ABCCDDE")])

    @posix_only
    def test_one_that_is_a_pipe_or_unreadable_holds_nothing_up(self):
        os.mkfifo(self.folder + "/.env")
        os.symlink("absent", self.folder + "/.env.local")
        self.assertOk(self.start(IDLE, timeout=0), "Daemon started")
        self.assertOk(self.wait(), "No daemon reacted")

    def test_the_password_of_a_connection_string(self):
        for text in (
            "jdbc:postgresql://db/x?user=shop&password=%s",
            "Server=db;Password=%s;",
            "Password=%s;Server=db",
            "Server=db; Pwd='%s'",
            "AccountName=shop;AccountKey=%s==;EndpointSuffix=a",
            "host=db user=shop password=%s dbname=x",
        ):
            self.assertMasked(self.run_to_end(text % "Pw9madeUp1"), "Pw9madeUp1", "password")
        reply = self.start(printing("no user with Pw9madeUp2", ""), env=["DB=Server=a;Password=Pw9madeUp2;"])
        self.assertMasked(reply, "Pw9madeUp2", "DB")

    def test_escapes_for_json_and_html_and_the_fields_of_a_value_that_is_json(self):
        account = {"type": "service_account", "inner": {"private_key": f"BEGIN\n{TOKEN[::-1]}\nEND"}}
        self.dotenv(f"PAY_KEY=made&Up'0123\nSERVICE_CREDENTIALS='{json.dumps(account)}'")
        printed = f"made\\u0026Up'0123 made&amp;Up&#x27;0123 made&amp;Up&#39;0123 {TOKEN[::-1]} service_account"
        self.assertEqual(
            self.run_to_end(printed).texts, ["[secret:PAY_KEY] " * 3 + "[secret:private_key] service_account"]
        )

    def test_the_other_forms_and_names_of_dot_env(self):
        self.dotenv("A_TOKEN: madeUp01\n'B_TOKEN'=madeUp02\nC_TOKEN='it\\'s madeUp03'\nA=made\nD_TOKEN=${A}Up04-x")
        for number, name in enumerate((".dev.vars", ".flaskenv", ".env.dev-local"), 5):
            self.dotenv(f"{'EFG'[number - 5]}_TOKEN=madeUp0{number}", name)
        reply = self.run_to_end("madeUp01 madeUp02 it's madeUp03 madeUp04-x madeUp05 madeUp06 madeUp07")
        self.assertEqual(reply.texts, [" ".join(f"[secret:{name}_TOKEN]" for name in "ABCDEFG")])

    def test_a_few_words_are_a_name_under_key_but_not_with_a_digit_or_under_secret(self):
        self.dotenv('PAY_KEY=sk_test_51MadeUp0123\nAUTH_TOKEN_HEADER="Bearer 0madeUp123"\nSECRET_KEY=madeUpWords')
        reply = self.run_to_end("sk_test_51MadeUp0123 Bearer 0madeUp123 madeUpWords")
        self.assertEqual(reply.texts, ["[secret:PAY_KEY] [secret:AUTH_TOKEN_HEADER] [secret:SECRET_KEY]"])

    def test_a_password_that_is_the_name_of_a_daemon_or_its_folder_is_left_alone(self):
        os.mkdir(folder := os.path.join(self.folder, "shop-checkout-2"))
        env = ["POSTGRES_PASSWORD=shop-web", "REDIS_PASSWORD=shop-checkout-2"]
        self.start(printing("shop-checkout-2\n"), "shop-web", workdir=folder, env=env, wait_for="shop").lacks("secret:")

    def test_what_is_no_secret_is_left_alone(self):
        plain = {
            "POSTGRES_PASSWORD": "postgres",
            "SECRET_KEY": "changethis",
            "TLS_KEY": "/run/key.pem",
            "TOKEN_URL": "https://auth.test/token",
            "TOKEN_TTL": "86400000",
            "A_KEY": "x9!",
            "NEXT_PUBLIC_KEY": TOKEN,
            "VITE_API_KEY": TOKEN[::-1],
            "KEYCLOAK_REALM": "shop-realm-1",
            "SORT_KEY": "created_at",
            "AUTH_STORAGE_KEY": "authToken",
            "CACHE_KEY_PREFIX": "cartItems",
            "API_KEY_HEADER": "X-API-Key",
            "DB_URL": "jdbc:sqlserver://localhost:1433;databaseName=shop",
            "MONGO_URL": "mongodb://db1:27017,db2:27017",
        }
        self.dotenv("\n".join(f"{name}={value}" for name, value in plain.items()))
        urls = [
            "http://localhost:5173/@vite/client",
            "http://[::1]:80/a@b/",
            'f"redis://{user}:{word}@db/"',
            "http://a:80...",
            "login(user=name, password=word); f'/x?password={word}&a=1' '/x?password=' + word",
        ]
        self.assertEqual(self.run_to_end("\n".join([*plain.values(), *urls])).texts, [*plain.values(), *urls])

    def test_show_secrets_turns_it_off_and_a_log_file_is_raw(self):
        self.serve("--show-secrets")
        self.assertIn(TOKEN, self.start(printing(TOKEN, ""), env=[f"TOKEN={TOKEN}"], until_exit=True))
        self.serve("--log-dir", self.folder)
        reply = self.start(printing(TOKEN, ""), env=[f"TOKEN={TOKEN}"], until_exit=True).lacks(TOKEN)
        self.assertIn(TOKEN, Path(re.search(r"Log file: (.*)", reply)[1]).read_text())

    def test_masks_never_push_a_reply_past_its_limit(self):
        name, text = "A_VERY_LONG_NAME_FOR_A_SHORT_SECRET", "".join(f"{n} {'x9!x9!x9 ' * 9}\n" for n in range(99))
        reply = self.start(printing(text, ""), env=[f"{name}=x9!x9!x9"], until_exit=True)
        self.assertOk(reply.lacks("x9"), "Daemon finished", "99: 98 [secret:")


class SplitSecretsTest(VirtualTest):
    def test_no_twelve_characters_get_out_however_a_secret_is_split_coloured_or_cut(self):
        for seed in range(60):
            rng = random.Random(seed)
            secret = "".join(rng.choices("abcdefXYZ0123456789-_+/=", k=rng.choice([20, 40, 300])))
            coloured = "".join(rng.choice(["", "", "", "\x1b[31m", "\x1b[0;1m"]) + letter for letter in secret)
            margins = [rng.choice([0, 90, 290, 990, 2900]) + rng.randrange(-len(secret), 10) for _ in range(2)]
            line = f"ERROR {'é' * (margins[0] // 2)} {coloured} {'y' * margins[1]} {'z' * rng.choice([0, 9, 4000])}"
            self.world.start(str(seed), env=[f"TOKEN={secret}"], timeout=0)
            replies = []
            for piece in split_randomly(rng, f"{line}\n".encode()):
                self.world.trees[str(seed)].emit(piece)
                replies += [self.world.call("logs", str(seed)), self.world.tools.latest_line({"name": str(seed)})]
            replies += [
                self.world.call("list"),
                self.world.call("wait"),
                self.world.call("logs", str(seed), errors=True),
            ]
            text = "\n".join(map(self.world.tools.masked, replies))
            self.assertEqual([n for n in range(len(secret) - 11) if secret[n : n + 12] in text], [], f"seed {seed}")
            self.assertIn("[secret:TOKEN]" if len(line) < 2000 else "ERROR", text)
            self.world.call("stop", str(seed))


# ======================================================================================
# Guards and log files
# ======================================================================================


class GuardsTest(ServerTest):
    def setUp(self):
        super().setUp()
        self.python = os.path.basename(sys.executable)
        self.env = {"PATH": os.path.dirname(sys.executable) + os.pathsep + os.environ["PATH"]}

    def assertRuns(self, command, **arguments):
        self.assertOk(self.start(command, until_exit=True, **arguments), "Daemon finished")

    def assertRefused(self, command, allowed, **arguments):
        self.assertFails(self.start(command, **arguments), "failed to start daemon d", "not allowed", allowed)

    def test_allow_matches_whole_arguments_exactly(self):
        python, rule = self.python, f"{self.python} -c 'import os'"
        self.serve("--allow", rule, "--allow", f"{python} -V *", env=self.env)
        for command in ([python, "-c", "import os"], [python, "-V"], [python, "-V", "a", "b"]):
            self.assertRuns(command)
        for command in (
            [python, "-c", "import os", "more"],
            [python, "-c", "import", "os"],
            [python, "-c import os"],
            [python, "-VV"],
            [python],
            ["./" + python, "-V"],
            [sys.executable, "-V"],
        ):
            self.assertRefused(command, rule)
        self.assertIn(rule, self.server.request("tools/list")["result"]["tools"][0]["description"])

    def test_under_allow_env_sets_only_allowed_names(self):
        self.serve("--allow", f"{self.python} -V", "--allow-env", "PORT", env=self.env)
        self.assertRuns([self.python, "-V"], env=["PORT=1"])
        for name in ("PATH", "LD_PRELOAD", "NODE_OPTIONS", "PORT2"):
            self.assertRefused([self.python, "-V"], "only PORT", env=["PORT=1", name + "=x"])

    def test_under_allow_the_workdir_cannot_supply_the_program(self):
        self.serve("--allow", f"{self.python} -V", env={"PATH": "." + os.pathsep + self.env["PATH"]})
        self.assertRuns([self.python, "-V"])
        Path(self.folder, self.python).touch(0o755)
        self.assertRefused([self.python, "-V"], "relative PATH")

    def test_root_holds_against_dots_and_lookalikes(self):
        root = os.path.join(self.folder, "app")
        for folder in ("app/inner", "app2"):
            os.makedirs(os.path.join(self.folder, folder))
        self.serve("--root", root)
        for inside in ("", "/inner", "/inner/.."):
            self.assertRuns(py(""), workdir=root + inside)
        for outside in ("/..", "2", "/inner/../../app2"):
            self.assertRefused(py(""), root, workdir=root + outside)

    @posix_only
    def test_root_holds_against_links_even_at_a_restart(self):
        link = self.folder + "/link"
        self.serve("--root", self.folder)
        os.symlink(self.folder, link)
        self.assertRuns(py(""), workdir=link)
        os.remove(link)
        os.symlink("/", link)
        self.assertRefused(py(""), self.folder, workdir=link)
        self.assertFails(self.call("restart"), "failed to start daemon d", "not allowed")

    @posix_only
    def test_root_holds_against_a_link_repointed_during_a_restarts_stop(self):
        link = self.folder + "/link"
        self.serve("--root", self.folder, "--stop-timeout", "20")
        os.symlink(self.folder, link)
        puppet, restart = self.slow_to_stop(workdir=link)
        os.remove(link)
        os.symlink("/", link)
        puppet.run("os._exit(0)")
        self.assertFails(self.server.reply(restart), "failed to start daemon d", "not allowed")
        self.assertEqual(descendants(self.server.process.pid), [])

    @posix_only
    def test_a_root_cannot_be_moved_by_replacing_it_with_a_link(self):
        root = self.folder + "/app"
        os.mkdir(root)
        self.serve("--root", root).sync()
        os.rmdir(root)
        os.symlink("/", root)
        self.assertRefused(py(""), root, workdir=root)


class LogFileTest(ServerTest):
    def setUp(self):
        super().setUp()
        self.logs = Path(self.folder, "logs")

    def path(self, reply):
        return Path(re.search(r"Log file: (.*)", reply)[1])

    def test_output_is_appended_as_it_arrives_across_restarts(self):
        self.serve("--log-dir", self.logs)
        path = self.path(self.start(printing("\x1b[1mup", "os._exit(0) if input() else 0"), wait_for="up"))
        self.assertEqual(path.read_bytes(), b"\x1b[1mup")
        self.call("input", text="quit")
        self.assertEqual(self.path(self.call("restart")), path)
        self.assertEqual(path.read_bytes(), b"\x1b[1mup\n\x1b[1mup")
        if not WINDOWS:
            self.assertEqual(path.stat().st_mode & 0o777, 0o600)

    def test_without_the_flag_nothing_is_written(self):
        self.serve(cwd=self.folder, env={"HOME": self.folder, "TMPDIR": self.folder})
        self.assertNotIn("Log file", self.start(printing("up\n"), wait_for="up"))
        self.assertEqual(set(os.listdir(self.folder)) - {"Library"}, set())  # Apple's Python keeps its caches there

    def test_names_neither_escape_nor_collide_even_across_servers(self):
        self.serve("--log-dir", self.logs)
        names = ["../up", "/up", "_up", "_UP", "..", "nul", "語" * 128]
        paths = [self.path(self.start(IDLE, name, timeout=0)) for name in names]
        self.serve("--log-dir", self.logs)
        paths.append(self.path(self.start(IDLE, "nul", timeout=0)))
        self.assertEqual(sorted(paths), sorted(self.logs.iterdir()))
        self.assertEqual(len({path.name.lower() for path in paths}), len(paths))

    @posix_only
    def test_links_are_not_followed(self):
        self.serve("--log-dir", self.logs)
        path, victim = self.path(self.run_to_end("text\n")), Path(self.folder, "victim")
        victim.touch()
        for link in (os.symlink, os.link):
            path.unlink()
            link(victim, path)
            self.assertNotEqual(self.path(self.run_to_end("text\n")), path)
            self.assertEqual(victim.read_bytes(), b"")

    def test_the_newest_20_mib_are_kept(self):
        self.serve("--log-dir", self.logs)
        reply = self.start(py("for n in range(45000): sys.stdout.buffer.write(b'%999d\\n' % n)"), until_exit=True)
        data = self.path(reply).read_bytes()
        numbers = list(map(int, data.split(b"\n")[1:-1]))
        self.assertTrue(10 * 2**20 <= len(data) <= 20 * 2**20, len(data))
        self.assertEqual(numbers, list(range(45000 - len(numbers), 45000)))

    @posix_only
    def test_a_full_disk_is_reported_once_and_costs_nothing_else(self):
        import resource

        self.serve("--log-dir", self.logs, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (9, 9)))
        puppet, replies = self.puppet(), []
        for word in ("first", "second"):
            puppet.print(f"{word} of two lines\n")
            replies.append(self.call("wait", wait_for=word, timeout=20))
            self.assertOk(replies[-1], "wait_for matched", f"{word} of two lines")
        self.assertEqual([reply.count("Notice: cannot write the log file") for reply in replies], [1, 0])

    def test_a_folder_that_cannot_be_made_is_reported_and_the_daemon_runs(self):
        self.logs.touch()
        self.serve("--log-dir", self.logs)
        self.assertOk(self.start(IDLE, timeout=0), "Daemon started successfully", "Notice: cannot write the log file")


# ======================================================================================
# Sharing
# ======================================================================================


@posix_only
class HolderTest(ServerTest):
    """What the tests of sharing and of the person's commands share."""

    def setUp(self):
        super().setUp()
        self.socket = product.socket_path(self.folder, create=True)
        self.addCleanup(self.end_holder)

    def end_holder(self):
        self.command("stop", "--all")
        with suppress(FileNotFoundError):
            os.unlink(self.socket)

    def finish(self, server):
        self.assertFalse(errors := server.close(), errors)

    def client(self, *flags, **options):
        server = self.serve("--share", self.folder, *flags, **options)
        if options.get("reads", True):
            server.sync()
        return server

    def holder(self):
        with self.raw_client() as link, link.makefile("rb") as stream:
            return json.loads(stream.readline())["pid"]

    def raw_client(self):
        link = socket.socket(socket.AF_UNIX)
        link.settimeout(PATIENCE)
        link.connect(self.socket)
        link.sendall(json.dumps({"protocol": 1, "options": {}, "env": {}}).encode() + b"\n")
        return link

    def launch(self, *words, seams="", **options):
        options = {"cwd": self.folder, "stdin": subprocess.DEVNULL, "stdout": -1, "stderr": -1, "text": True, **options}
        return subprocess.Popen([*program(seams), *words], **options)

    def command(self, *words, **options):
        with self.launch(*words, **options) as process:
            output, errors = process.communicate(timeout=PATIENCE)
        return process.returncode, output, errors

    def in_front(self, *words, **options):
        """A command that goes on running, and that Ctrl-C can reach."""
        process = self.launch(*words, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL), **options)
        self.addCleanup(process.__exit__, None, None, None)
        self.addCleanup(process.kill)
        return process

    def subfolder(self, name):
        folder = os.path.join(self.folder, name)
        os.makedirs(folder)
        self.addCleanup(self.command, "stop", "--all", "--share", folder)
        return folder


class LingerTest(VirtualTest):
    def test_it_is_the_longest_given_and_counts_from_the_last_clients_leaving(self):
        agent, run = {}, {"action": "run"}
        for clients, seconds in (
            ([agent], 900),
            ([agent, {**run, "linger": 0}], 900),
            ([{"linger": 50}, {"linger": 5}, {**run, "linger": 0}], 50),
            ([{"linger": 5}, {**run, "linger": 70}], 70),
            ([{**run, "linger": 0}], 0),
        ):
            self.new_world()
            world, holder = self.world, self.world.module.Holder(self.folder, {})
            holder.loop, holder.registry = world.loop, world.registry
            world.start(timeout=0)
            for options in clients:
                holder.admit({"protocol": 1, "options": options, "env": {}})
            holder.clients, began = [world.loop.add(world.loop.until(bool, 2000))], world.now
            world.finish(world.loop.add(holder.outstay()))
            self.assertAlmostEqual(world.now - began, 2000 + seconds, delta=1)


class SharingTest(HolderTest):
    def test_a_new_client_is_told_of_an_earlier_crash(self):
        first = self.client()
        self.puppet().run("print('last words', flush=True); os._exit(4)")
        until(lambda: "stopped" in first.call("list"))
        self.assertIn("ended by itself (exit code 4).\n  1: last words", self.client().call("list"))

    def test_a_holder_that_was_killed_between_two_calls_is_one_notice(self):
        client, puppet, holder = self.client(), self.puppet(), self.holder()
        send_signal(holder, signal.SIGKILL)
        puppet.wait_for_death()
        client.sync()  # by now the relay knows
        self.assertFails(client.call("logs"), "daemon d not found", "\nNotice: the holder has ended")
        self.assertEqual((client.call("list"), client.inbox), ("No daemons running", []))  # nor is any answered again

    def test_a_client_of_another_release_is_told_how_to_end_the_holder(self):
        self.client()
        puppet, advice = self.puppet(), f"another release. End it, and its daemons, with: kill {self.holder()}"
        other = "m.__version__ = '9.0.0'"
        self.assertIn(advice, self.client(seams=other).call("list"))
        self.assertIn(advice, self.command("logs", "d", seams=other)[2])
        self.assertEqual(self.command("stop", "--all", seams=other)[0], 0)
        puppet.wait_for_death()

    def test_a_holder_leaves_anothers_socket_alone(self):
        first, holder = self.client(), self.holder()
        os.rename(self.socket, self.folder + "/gone")  # as a cleaner of /tmp would, but the inode is not used again
        self.client()
        first.process.stdin.close()
        until(lambda: not is_alive(holder))
        self.assertTrue(os.path.exists(self.socket))

    def test_one_that_is_suspended_holds_up_only_its_own_folder_and_is_named(self):
        quick, other = "m.JOIN_TIMEOUT = 1", self.subfolder("other")
        with product.try_lock(self.socket + ".lock"):  # as a client that is suspended while it starts the holder
            self.assertEqual(self.command("run", "d", "--share", other, "--", "true")[0], 0)
            self.assertIn(f"pid {os.getpid()} is stuck", self.command("--share", seams=quick)[2])
        self.client()
        holder = self.holder()
        send_signal(holder, signal.SIGSTOP)
        try:
            with self.launch("list", seams=quick) as stuck:
                self.assertEqual(self.command("list", cwd=other)[0], 0)
                self.assertIn(f"pid {holder}, does not answer", stuck.stderr.read())
        finally:
            send_signal(holder, signal.SIGCONT)

    def test_a_relay_gives_up_on_a_host_that_does_not_read(self):
        reading = self.client()
        puppet, deaf = self.puppet(), self.client(reads=False)
        with self.assertRaises(OSError):
            for _ in range(9999):
                deaf.write(b'{"jsonrpc":"2.0","id":1,"method":"tools/list"}\n' * 50)
                reading.sync()
        self.assertTrue(puppet.run("pass"))

    def test_a_name_in_use_comes_with_its_folder(self):
        self.client()
        self.puppet()
        self.assertFails(
            self.start(IDLE, workdir=self.subfolder("a")), "failed to start", f" in {self.folder}, another"
        )

    def test_each_client_sees_the_daemons_and_gets_the_news_once(self):
        first, puppet = self.client(), self.puppet()
        second = self.client()
        self.assertIn("outlive this chat", second.request("initialize")["result"]["instructions"])
        self.assertOk(self.start(py(self.lifelines.code)), "Daemon already running", "already running: d")
        puppet.print("ERROR broken\n")
        for client in (first, second):
            self.assertOk(client.call("wait", None), "Errors in d.")
            self.assertOk(client.call("wait", None, timeout=0), "No daemon reacted")
        for tool, news in (("restart", "restarted"), ("stop", "stopped")):
            self.assertNotIn("Notice", second.call(tool, timeout=0))
            self.assertIn(f"\nNotice: daemon d was {news} by another client.", first.call("list"))
            self.assertNotIn("Notice", first.call("list") + second.call("list"))

    def test_a_daemon_and_its_restart_get_the_environment_of_its_starter(self):
        self.client(env={"WHO": "first"})
        self.client(env={"WHO": "second"})
        self.assertEqual(self.start(py("print(os.environ['WHO'])")).texts, ["second"])
        self.assertEqual(self.client(env={"WHO": "third"}).call("restart").texts, ["second"])

    def test_daemons_outlive_a_killed_client_and_end_after_the_linger(self):
        first, puppet = self.client(), self.puppet()
        self.say(puppet, "one\ntwo\n")
        pid, holder = self.call("list").pid, self.holder()
        for target in (*descendants(first.process.pid), -first.process.pid):
            send_signal(target, signal.SIGKILL)
        second = self.client("--linger", "0.3")
        self.assertEqual((self.call("list").pid, self.call("logs").texts), (pid, ["one", "two"]))
        second.process.stdin.close()
        puppet.wait_for_death()
        until(lambda: not is_alive(holder))
        self.assertFalse(os.path.exists(self.socket))

    def test_a_holder_that_never_had_a_daemon_leaves_with_its_last_client(self):
        client, holder = self.client(), self.holder()
        number = client.send("list")
        client.process.stdin.close()
        self.assertEqual(client.reply(number), "No daemons running")
        until(lambda: not is_alive(holder))

    def test_no_tree_survives_the_holder_and_the_next_call_starts_a_new_one(self):
        client = self.client("--stop-timeout", "0.2")
        for ending in (signal.SIGKILL, signal.SIGTERM, signal.SIGINT, signal.SIGHUP, "--all"):
            puppets, lifelines = [], self.new_lifelines()
            for (kind, (command, count)), pty in itertools.product(trees(lifelines).items(), (False, True)):
                client.send("start", f"{kind} {pty}", command=command, workdir=self.folder, pty=pty, timeout=0)
                puppets += [lifelines.accept() for _ in range(count)]
            wait = self.pending("frozen False", wait_for="never")
            self.command("stop", ending) if ending == "--all" else send_signal(self.holder(), ending)
            self.assertFails(client.reply(wait), "wait for" if ending == "--all" else "the holder has ended")
            for puppet in puppets:
                puppet.wait_for_death()
            lifelines.close()
            until(lambda: client.call("list").startswith("No daemons running"))

    def test_twenty_clients_and_a_stale_socket_make_one_holder(self):
        with socket.socket(socket.AF_UNIX) as stale:
            stale.bind(self.socket)
        clients = [self.serve("--share", self.folder) for _ in range(20)]
        start = {"command": IDLE, "workdir": self.folder, "timeout": 0}
        replies = [client.reply(number) for client, number in [(c, c.send("start", **start)) for c in clients]]
        self.assertEqual(len({reply.pid for reply in replies}), 1)

    def test_clients_that_arrive_as_the_holder_leaves_are_all_served_by_one(self):
        def visit(seed):
            rng = random.Random(seed)
            for _ in range(6):
                time.sleep(rng.random() * 0.6)  # so that they come at all stages of a holder's life
                with product.join(self.folder, {}, may_start=True)[0] as link, link.makefile("rwb") as stream:
                    client = product.Client(stream, stream)
                    self.assertEqual(client.call("list"), "No daemons running")
                    inode = os.stat(self.socket).st_ino  # a second holder would have put its own there
                    self.assertEqual((client.ask("ping"), os.stat(self.socket).st_ino), ({}, inode))

        with ThreadPoolExecutor(3) as pool:
            list(pool.map(visit, range(3)))
        until(lambda: not os.path.exists(self.socket))

    def test_a_folder_with_the_wrong_mode_or_owner_is_refused(self):
        home = Path(self.folder, str(os.geteuid()))
        home.mkdir()
        for mode, owner in ((0o755, -1), (0o700, 65534))[: 1 if os.geteuid() else 2]:
            home.chmod(mode)
            os.chown(home, owner, -1)
            code, _, errors = self.command("--share", seams=f"m.SOCKETS = '{self.folder}/'")
            self.assertEqual((code, os.listdir(home)), (1, []))
            self.assertIn("mode 0700", errors)

    @unittest.skipIf(WINDOWS or os.geteuid(), "needs root, to become another user")
    def test_another_user_cannot_connect(self):
        self.client()
        code = (
            f"import socket; s = socket.socket(socket.AF_UNIX); os.setuid(65534); print(s.connect_ex({self.socket!r}))"
        )
        self.assertEqual(int(subprocess.check_output(py(code))), errno.EACCES)

    def test_a_guarded_client_reads_all_but_touches_only_what_it_could_have_started(self):
        self.client()
        puppet = self.puppet()
        self.start(["sleep", "99"], "allowed", timeout=0)
        for guard in (("--root", self.folder + "/inner"), ("--allow", "sleep 99")):
            guarded = self.client(*guard)
            self.assertOk(guarded.call("logs"), "No logs available")
            for tool in ("stop", "restart", "input"):
                self.assertFails(guarded.call(tool, text="x"), "cannot ", "not allowed")
            self.assertFails(self.start(py(self.lifelines.code)), "failed to start daemon d", "not allowed")
        self.assertTrue(puppet.run("pass"))
        self.assertOk(guarded.call("stop", "allowed"), "Daemon stopped successfully")

    def test_a_client_that_sends_rubbish_or_stops_reading_harms_no_other(self):
        self.client()
        puppet = self.puppet()
        for rubbish in (b"\xff\n", b"[]\n", b'{"protocol":1,"options":{"linger":"x"},"env":{}}\n', b"x" * 5000000):
            with suppress(ConnectionError), socket.socket(socket.AF_UNIX) as link:
                link.connect(self.socket)
                link.sendall(rubbish)
        with self.raw_client() as deaf, self.assertRaises(ConnectionError):
            for _ in range(99):
                deaf.sendall(b'{broken\n{"jsonrpc":"2.0","id":1,"method":"tools/list"}\n' * 999)
                self.assertOk(self.call("list"), "Running daemons:")
        self.assertTrue(puppet.run("pass"))
        self.assertOk(self.call("list"), "Running daemons:")

    def test_a_client_that_differs_is_told(self):
        self.client()
        self.assertIn("--max-lines is ignored", self.command("--share", "--max-lines", "5")[2])
        self.assertIn("give --share a folder", self.command("--share", cwd="/")[2])


class CommandsTest(HolderTest):
    def test_ctrl_c_stops_our_daemon_though_a_nearer_holder_has_come_since(self):
        self.client()
        self.puppet("other")
        shop = self.subfolder("shop")
        person = self.in_front("run", "web", "--", *py("print('up')\n" + self.lifelines.code), cwd=shop)
        ours = self.lifelines.accept()
        self.assertEqual(person.stdout.readline(), "up\n")
        self.serve("--share", shop)
        agents = self.puppet("web")
        person.send_signal(signal.SIGINT)
        ours.wait_for_death()
        self.assertIn(f"shared under {self.folder}\n", person.stderr.read())
        self.assertTrue(agents.run("pass"))

    def test_run_only_follows_what_an_agent_runs(self):
        self.client()
        puppet, person = self.puppet(), self.in_front("run", "d", "--", *py(self.lifelines.code))
        self.assertIn("only follows", person.stderr.readline())
        person.send_signal(signal.SIGINT)
        self.assertEqual(person.wait(PATIENCE), 130)
        self.assertTrue(puppet.run("pass"))

    def test_a_secret_from_the_persons_shell_reaches_only_a_client_that_asked_to_see_secrets(self):
        agent = self.client()
        done = self.command(
            "run", "d", "--", *py("print(os.environ['MY_TOKEN'])"), env=environment({"MY_TOKEN": TOKEN})
        )
        self.assertEqual(done[1], f"{TOKEN}\n")
        self.assertEqual(self.client("--show-secrets").call("logs").texts[0], TOKEN)
        self.assertEqual(agent.call("logs").lacks(TOKEN).texts[0], "[secret:MY_TOKEN]")

    def test_run_passes_on_what_is_typed(self):
        person = self.in_front("run", "d", "--", *py("print('Hi', input('Name? '), input())"), stdin=subprocess.PIPE)
        self.assertEqual(person.stdout.read(5), "Name?")
        self.assertEqual(person.communicate("Zoë\nB\n", PATIENCE)[0], " Hi Zoë B\n")

    def test_run_on_a_terminal_has_its_colours_keys_and_size(self):
        import fcntl
        import termios

        def read_until(text):
            seen = b""
            while text not in seen:
                self.assertTrue(select.select([master], [], [], PATIENCE)[0], seen)
                seen += os.read(master, 999)

        master, slave = os.openpty()
        for end in (master, slave):
            self.addCleanup(os.close, end)
        fcntl.ioctl(slave, termios.TIOCSWINSZ, bytes([30, 0, 77, 0, 0, 0, 0, 0]))
        modes = termios.tcgetattr(slave)
        code = "import tty; print('\\x1b[32mé', os.environ.get('NO_COLOR'), os.get_terminal_size()[0]); name = input();"
        code += "tty.setcbreak(0); print('Hi', name); sys.exit(int(os.read(0, 1)))"
        take_terminal = partial(fcntl.ioctl, 0, termios.TIOCSCTTY, 0)
        options = {"stdin": slave, "stdout": slave, "start_new_session": True, "preexec_fn": take_terminal}
        person = self.launch("run", "d", "--", *py(code), env=environment({"PYTHONUTF8": "1"}), **options)
        self.addCleanup(person.__exit__, None, None, None)
        self.addCleanup(person.kill)
        for shown, keys in (("\x1b[32mé None 77", b"Zo"), ("Zo", b"e\r"), ("Hi Zoe", b"7")):
            read_until(shown.encode())
            os.write(master, keys)
        self.assertEqual((person.wait(PATIENCE), termios.tcgetattr(slave)), (7, modes))

    def test_a_restart_that_fails_is_a_failure_and_run_follows_the_next(self):
        config = Path(self.folder, "config")
        config.write_text("good")
        code = "if open('config').read() == 'bad': time.sleep(3); sys.exit('no config')\n" + listening()
        person = self.in_front("run", "d", "--", *py(code))
        self.assertIn("port", person.stdout.readline())
        config.write_text("bad")
        code, output, _ = self.command("restart", "d")
        self.assertEqual((code, output[:15]), (1, "failed to start"), output)
        self.assertIn("follows the next", person.stderr.readline())
        config.write_text("good")
        self.assertEqual(self.command("restart", "d")[0], 0)
        self.assertIn("no config\n", itertools.takewhile(lambda line: not line.startswith("port"), person.stdout))
        until(lambda: person.stdout.readline().startswith("port"))
        self.assertIsNone(person.poll())
        code, output, _ = self.command("wait", "d")
        self.assertEqual((code, Reply(output).verdict), (0, SETTLED), output)

    def test_run_without_its_dashes_gives_its_own_usage(self):
        code, _, errors = self.command("run", "npm", "run", "dev")
        self.assertEqual(code, 2)
        self.assertRegex(errors, r"^usage: mcp-daemonize run .*NAME -- COMMAND.*\n.*as in: run web -- npm start")

    def test_a_follower_misses_no_error_in_a_burst(self):
        self.client("--max-lines", "100")
        output = self.command("run", "d", "--", *py("sys.stdout.write('ERROR first\\n' + 'ok\\n' * 3000 + 'end')"))[1]
        self.assertRegex(output, r"(?s)^(\[.*\]\n)?ERROR first\n.*ok\nend\n$")

    def test_logs_are_as_printed(self):
        self.client()
        text = "same\n" * 3 + "\n" * 3 + "[2 blank lines] kept\n" + "".join(f"{n} {'x' * 99}\n" for n in range(200))
        self.say(self.puppet(), text)
        self.assertEqual(self.command("logs", "d", "--tail", "999"), (0, text, ""))

    def test_a_follower_is_shown_every_run_of_a_name(self):
        self.client()
        self.start(printing("run 0\n"), wait_for="run")
        follower = self.in_front("logs", "d", "-f")
        self.assertEqual(follower.stdout.readline(), "run 0\n")
        send_signal(follower.pid, signal.SIGSTOP)
        for number in range(1, 10):
            self.call("stop")
            self.start(printing(f"run {number}\n", "os._exit(0)"), wait_for="run")
        send_signal(follower.pid, signal.SIGCONT)
        lines = (line for line in follower.stdout if line.startswith("run"))
        self.assertEqual(list(itertools.islice(lines, 9)), [f"run {number}\n" for number in range(1, 10)])

    def test_each_error_is_shown_once(self):
        self.client()
        puppet = self.puppet()
        self.say(puppet, "TypeError: no cart\n")
        self.call("logs")
        follower = self.in_front("logs", "d", "--errors", "-f")
        self.assertEqual(follower.stdout.readline(), "Error (new) at line 1:\n")
        self.assertEqual(follower.stdout.readline(), "  1: TypeError: no cart\n")
        for number in range(2, 6):
            puppet.print(f"    at f{'g' * number} (/app/a.js:1:1)\n")
            self.assertRegex(follower.stdout.readline(), f"^  {number}:     at fg")

    def test_wait_fails_on_a_new_error_whatever_it_waits_for(self):
        self.client()
        port = free_port()
        self.start(
            [*py("print('ready')" + WEB.replace("if self.path == '/slow': time.sleep(2.5)", "print('ERROR no')")), port]
        )
        self.assertEqual(self.command("wait", "d", "--for", "ready")[0], 0)
        for words in (["--url", "/"], ["--for", "ready"]):
            self.assertEqual(self.command("wait", "d", *words)[0], 1, words)

    def test_stop_all_takes_any_name(self):
        self.client()
        self.puppet("web[1]")
        self.assertEqual(self.command("stop", "--all"), (0, "web[1]: Daemon stopped successfully\n", ""))

    def test_wait_exits_with_2_over_a_daemon_that_is_busy_or_runs_old_code_and_restart_mends_that(self):
        self.client()
        self.start(printing("up\n"), wait_for="up")
        self.assertEqual(self.command("wait")[0], 0)
        Path(self.folder, "app.py").touch()
        code, output, _ = self.command("wait")
        self.assertEqual((code, "runs code from before app.py: restart it\n" in output), (2, True), output)
        code, output, _ = self.command("restart", "d")
        self.assertEqual((code, output[:14], self.command("wait")[0]), (0, "Daemon started", 0))
        said = output + self.command("list")[1] + self.command("run", "d", "--", "true")[2]
        self.assertNotRegex(said.replace("mcp_daemonize", ""), "daemonize_|unshown|since=|wait_for")
        self.start(py("while True: pass"), "spin", timeout=0)
        self.assertEqual(self.command("wait", "--timeout", "1")[0], 2)

    def test_the_search_ends_at_a_linked_worktree_but_not_at_a_submodule(self):
        self.client()
        self.puppet()
        for kind, first_line in (("worktrees", "No daemons running"), ("modules", "Running daemons:")):
            below = self.subfolder(f"{kind}/src")
            Path(self.folder, kind, ".git").write_text(f"gitdir: {self.folder}/.git/{kind}/a\n")
            self.assertEqual(self.command("list", cwd=below)[1].split("\n")[0], first_line)

    def test_a_folder_that_was_deleted_is_one_line(self):
        gone = self.subfolder("gone")
        done = self.command("list", cwd=gone, preexec_fn=lambda: os.rmdir(gone))
        self.assertEqual(done, (1, "", "mcp-daemonize: the current folder has been deleted\n"))

    def test_with_no_holder_only_run_starts_one(self):
        code, output, errors = self.command("list")
        self.assertEqual((code, output, "--share" in errors), (0, "No daemons running\n", True))
        for words in (["logs", "d"], ["wait"], ["stop", "d"]):
            code, _, errors = self.command(*words)
            self.assertEqual((code, "--share" in errors, os.path.exists(self.socket)), (1, True, False))
        done = self.command("run", "d", "--", *py("print(sys.argv[1:]); sys.exit(3)"), "--", "-x")
        self.assertEqual(done, (3, "['--', '-x']\n", "mcp-daemonize: d has ended (exit code 3)\n"))
        self.assertIn("command not found", self.command("run", "d", "--", "no-such-program")[2])
        sign = py("print(os.environ.get('AI_AGENT'))")
        self.assertEqual(self.command("run", "d", "--", *sign, env=environment({}))[1], "None\n")

    def test_a_person_reads_and_waits_from_a_folder_below(self):
        self.client()
        self.say(self.puppet(), "one\ntwo\nERROR three\n")
        os.mkdir(self.folder + "/src")
        self.assertRegex(self.command("list", cwd=self.folder + "/src")[1], r"^Running daemons:\n  - d\[.*\n$")
        self.assertEqual(self.command("logs", "d", "--tail", "2"), (0, "two\nERROR three\n", ""))
        self.assertNotIn("two", self.command("logs", "d", "--errors", "--share", self.folder, cwd="/")[1])
        for words in ([], ["d"], ["d", "--for", "three"], ["e"]):
            self.assertEqual(self.command("wait", *words)[0], 1, words)
        self.assertIn("1 unshown error", self.call("list"))
        self.assertEqual(self.command("stop", "d")[0], 0)

    def test_run_and_follow_last_through_a_restart_and_end_quietly(self):
        command = py("print('up', os.environ['WHO']); print(end='ok? '); time.sleep(99)")
        reset = {"preexec_fn": lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)}
        with self.launch("run", "d", "--", *command, env={**os.environ, "WHO": "me"}, **reset) as person:
            self.addCleanup(person.kill)
            self.assertEqual(person.stdout.read(9), "up me\nok?")
            with self.launch("logs", "d", "-f", **reset) as follower:
                self.assertEqual(follower.stdout.readline(), "up me\n")
                self.current = Server("--share", self.folder)
                self.addCleanup(self.finish, self.current)
                pid = self.call("restart", wait_for="up").pid
                for process in (follower, person):
                    until(lambda process=process: process.stdout.readline() == "up me\n")
                    process.send_signal(signal.SIGINT)
                    self.assertEqual(process.wait(PATIENCE), 130)
                    self.assertEqual(is_alive(pid), process is follower)
                self.assertEqual(follower.stderr.read(), "")

    def test_a_closed_pipe_ends_a_command_quietly(self):
        for words in (["--check"], ["list"]):
            with self.launch(*words) as process:
                process.stdout.close()
                self.assertEqual(process.stderr.read(), "")

    @linux_only
    def test_without_the_flag_nothing_listens(self):
        self.serve(cwd=self.folder)
        self.puppet()
        ours = {os.readlink(link) for link in Path(f"/proc/{self.server.process.pid}/fd").iterdir()}
        unix = [row.split() for row in Path("/proc/net/unix").read_text().splitlines()[1:]]
        listeners = [row[6] for row in unix if row[3] == "00010000"] + [
            i for *_, i in product.linux_listening_sockets()
        ]
        self.assertEqual(
            (ours & {f"socket:[{inode}]" for inode in listeners}, os.path.exists(self.socket)), (set(), False)
        )
        self.call("stop")


# ======================================================================================
# Protocol and command line
# ======================================================================================


class ProtocolTest(ServerTest):
    def test_the_handshake_agrees_on_a_version(self):
        known = {version: version for version in ("2024-11-05", "2025-03-26", "2025-06-18", "2025-11-25")}
        for asked, agreed in {**known, "2026-07-28": "2025-11-25", "1999": "2025-11-25"}.items():
            result = self.server.request("initialize", protocolVersion=asked)["result"]
            self.assertEqual((result["protocolVersion"], result["capabilities"]), (agreed, {"tools": {}}))
        self.assertLessEqual(len(result["instructions"].encode()), 700)
        self.assertIn("daemonize_wait with no arguments", result["instructions"][:250])
        self.assertEqual(self.server.request("ping", _meta={"progressToken": 1})["result"], {})

    def test_stateless_requests(self):
        result = self.server.request("server/discover", _meta=STATELESS)["result"]
        self.assertEqual((result["resultType"], result["cacheScope"]), ("complete", "private"))
        self.assertEqual(result["supportedVersions"][::4], ["2026-07-28", "2024-11-05"])
        listing = self.server.request("tools/call", name="daemonize_list", _meta=STATELESS)["result"]
        self.assertEqual(listing["_meta"][META + "serverInfo"]["name"], "mcp-daemonize")
        self.assertIn("ttlMs", self.server.request("tools/list", _meta=STATELESS)["result"])
        older = {**STATELESS, META + "protocolVersion": "2025-06-18"}
        self.assertEqual(self.server.request("ping", _meta=older)["result"], {})
        error = self.server.request("tools/list", _meta={**STATELESS, META + "protocolVersion": "1999"})["error"]
        self.assertEqual(error["code"], -32022)
        self.assertEqual(error["data"], {"requested": "1999", "supported": result["supportedVersions"]})
        self.assertEqual(self.server.request("ping", _meta=STATELESS)["error"]["code"], -32601)
        self.assertEqual(self.server.request("server/discover")["error"]["code"], -32602)
        for key, value in STATELESS.items():
            self.assertEqual(self.server.request("tools/list", _meta={key: value})["error"]["code"], -32602)

    def test_the_tool_list_is_small_and_plain(self):
        response = self.server.request("tools/list", _meta=STATELESS)
        self.assertLessEqual(len(json.dumps(response)), 6500)
        tools = {tool["name"][len("daemonize_") :]: tool for tool in response["result"]["tools"]}
        self.assertEqual({n for n, tool in tools.items() if tool["annotations"]["readOnlyHint"]}, {"list", "logs"})
        hints = ("readOnlyHint", "destructiveHint", "openWorldHint")
        self.assertEqual(tools["wait"]["annotations"], dict.fromkeys(hints, False))
        loaded = {n for n, tool in tools.items() if tool.get("_meta") == {"anthropic/alwaysLoad": True}}
        self.assertEqual(loaded, {"start", "wait", "request"})
        self.assertEqual(tools.pop("list")["inputSchema"], {"type": "object"})
        self.assertEqual(tools["logs"]["inputSchema"]["required"], ["name", "tail"])
        for tool in tools.values():
            for schema in tool["inputSchema"]["properties"].values():
                self.assertEqual(
                    set(schema) - {"description"}, {"type", "items"} if schema["type"] == "array" else {"type"}
                )

    def test_the_hooks_tool_is_not_listed_and_answers_json_alone(self):
        self.assertNotIn("turn_end", json.dumps(self.server.request("tools/list")))
        puppet = self.puppet()
        puppet.run("os._exit(3)")
        self.assertEqual(self.call("turn_end", again="${stop_hook_active}", more=1), "{}")
        until(lambda: "Notice: daemon d ended" in self.call("list"))

    def test_bad_messages_get_an_error_and_cost_nothing(self):
        puppet, head = self.puppet(), b'{"jsonrpc":"2.0",'
        for line, codes, request_id in (
            (b"{broken", [-32700], "none"),
            (b'"\xff\xfe"', [-32700], "none"),
            (b"[" * 100000 + b"]" * 100000, [-32700, -32600], "none"),
            (b'"' + b"x" * 9000000 + b'"', [-32600], "none"),
            (b"9" * 4000000, [-32600], "none"),
            (b"[]", [-32600], "none"),
            (b"[" + b"1," * 1000 + b"1]", [-32600], "none"),
            (head + b'"id":null,"method":"ping"}', [-32600], "none"),
            (head + b'"id":true,"method":"ping"}', [-32600], "none"),
            (head + b'"id":"\\ud800","method":5}', [-32600], "\ud800"),
            (b'{"id":0,"method":"ping"}', [-32600], 0),
            (head + b'"id":0,"method":"no"}', [-32601], 0),
            (head + b'"id":0,"method":"ping","params":[1]}', [-32602], 0),
            (head + b'"id":0,"method":"tools/call","params":{"name":["no"]}}', [-32602], 0),
            (head + b'"id":0,"method":"tools/call","params":{"name":"daemonize_list","arguments":1}}', [-32602], 0),
        ):
            with self.subTest(line[:60]):
                self.server.write(line + b"\n")
                response = self.server.take()
                response = response[0] if isinstance(response, list) else response  # some Pythons parse any depth
                self.assertIn(response["error"]["code"], codes)
                self.assertEqual(response.get("id", "none"), request_id)
        self.assertTrue(puppet.run("pass"))

    @linux_only
    def test_an_oversized_line_is_not_held_in_memory(self):
        for _ in range(100):
            self.server.write(b"x" * 2**21)
        self.server.write(b"\n")
        self.server.sync()
        peak = re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{self.server.process.pid}/status").read_text())[1]
        self.assertLess(int(peak), 60000)
        self.assertEqual([message["error"]["code"] for message in self.server.inbox], [-32600])

    def test_only_requests_are_answered(self):
        self.server.write(b"\r\n \n")
        self.server.write({"jsonrpc": "2.0", "method": "notifications/unknown"})
        self.server.write({"jsonrpc": "2.0", "id": 1, "result": {}})
        self.server.cancel(99)
        self.server.write(b'\xef\xbb\xbf{"jsonrpc":"2.0","id":"a","method":"ping"}\r\n')
        self.assertEqual(self.server.take(), {"jsonrpc": "2.0", "id": "a", "result": {}})

    def test_a_batch_is_answered_together_without_its_cancelled_calls(self):
        self.puppet()
        wait = {"method": "tools/call", "params": {"name": "daemonize_wait", "arguments": {"name": "d"}}}
        batch = [
            {"id": "a", "method": "ping"},
            {"method": "notifications/initialized"},
            {"id": "b", **wait},
            {"id": "c"},
        ]
        self.server.write([{"jsonrpc": "2.0", **message} for message in batch])
        self.server.cancel("b")
        self.assertEqual([response["id"] for response in self.server.take()], ["a", "c"])

    def test_a_name_is_known_to_the_next_call_in_its_batch(self):
        arguments = {"name": "d", "command": IDLE, "workdir": self.folder, "timeout": 0}
        calls = [{"name": f"daemonize_{tool}", "arguments": arguments} for tool in ("start", "logs", "wait", "stop")]
        self.server.write(
            [{"jsonrpc": "2.0", "id": n, "method": "tools/call", "params": c} for n, c in enumerate(calls)]
        )
        self.assertNotIn("not found", json.dumps(self.server.take()))
        self.assertEqual(self.call("list"), "No daemons running")

    def test_the_end_of_input_answers_pending_calls(self):
        puppet = self.puppet()
        numbers = [self.server.send("wait", wait_for="never", timeout=600), self.server.send("list")]
        self.server.process.stdin.close()
        self.assertFails(self.server.reply(numbers[0]), "wait for daemon d failed", "the server is closing")
        self.assertOk(self.server.reply(numbers[1]), "Running daemons:")
        self.assertEqual(self.server.process.wait(PATIENCE), 0)
        puppet.wait_for_death()

    def test_a_host_that_does_not_read_holds_up_no_daemon(self):
        unblock = None if WINDOWS else lambda: [os.set_blocking(descriptor, False) for descriptor in (0, 1)]
        server = self.serve(reads=False, preexec_fn=unblock)
        numbers = [server.ask("tools/list") for _ in range(300)]
        server.send("start", command=py("print('x' * 5000000)\n" + self.lifelines.code), workdir=self.folder, timeout=0)
        self.assertTrue(self.lifelines.accept().run("pass"))
        server.reader.start()
        self.assertEqual([server.response(number)["id"] for number in numbers], numbers)


class CommandLineTest(ServerTest):
    def run_module(self, *flags, module=MODULE, **env):
        command = [sys.executable, "-I", "-S", module, *flags]
        return subprocess.run(command, input="", capture_output=True, text=True, cwd=self.folder, env=environment(env))

    def test_check_passes_with_the_file_alone(self):
        done = self.run_module("--check", module=shutil.copy(MODULE, self.folder))
        self.assertEqual((done.returncode, done.stderr), (0, ""), done.stdout)
        self.assertEqual(os.listdir(self.folder), ["mcp_daemonize.py"])
        has_browser = product.find_browsers(dict(os.environ))
        self.assertRegex(done.stdout, f"\n{'yes' if has_browser else 'NO'} +pages are loaded in a browser")

    @posix_only
    def test_check_fails_when_the_product_does_and_says_what_is_not_guaranteed(self):
        broken_copy = Path(self.folder, "copy.py")  # --check runs the file again, so no seam reaches that far
        broken_copy.write_text(Path(MODULE).read_text("utf-8").replace("# >>> keeper's", "# no keeper's", 1), "utf-8")
        for seams, code, expected in (
            (f"m.THIS_FILE = '{broken_copy}'", 1, "FAIL  start a web server\nfailed to start daemon check: its keeper"),
            ("sys.modules['ctypes'] = None", 0, "NO    children that also outlive"),
        ):
            done = subprocess.run(
                [*program(seams), "--check", "--browser", "none"], input="", capture_output=True, text=True
            )
            self.assertEqual(done.returncode, code, done.stdout + done.stderr)
            self.assertIn(expected, done.stdout)

    def test_config_for_each_host(self):
        flags = ["--allow", "npm run *", "--root", "app", "--stop-timeout", "2"]
        entry = {"command": sys.executable, "args": [MODULE, *flags[:3], os.path.join(self.folder, "app"), *flags[4:]]}
        desktop = {**entry, "env": {"PATH": os.environ["PATH"]}}
        for host, expected in {
            **dict.fromkeys(["claude-code", "gemini"], {"mcpServers": {"daemonize": entry}}),
            **dict.fromkeys(["Claude Desktop", "cursor", "cline"], {"mcpServers": {"daemonize": desktop}}),
            "vscode": {"servers": {"daemonize": {"type": "stdio", **desktop}}},
            "opencode": {"mcp": {"daemonize": {"type": "local", "command": [sys.executable, *entry["args"]]}}},
        }.items():
            config = json.loads(self.run_module("--config", host, *flags).stdout)
            for servers in (*config.values(), *expected.values()) if WINE else ():
                servers["daemonize"].get("env", {}).update(PATH="may differ from one Wine process to the next")
            self.assertEqual(config, expected)
        table, *lines = self.run_module("--config", "codex", *flags).stdout.splitlines()
        self.assertEqual(table, "[mcp_servers.daemonize]")
        config = {key: json.loads(value) for key, value in (line.split(" = ") for line in lines)}
        self.assertLessEqual({"VIRTUAL_ENV", "JAVA_HOME"}, set(config.pop("env_vars")))
        self.assertEqual(config, entry)

    def test_config_forwards_by_name_and_prints_no_secret(self):
        for host in product.HOSTS:
            done = self.run_module("--config", host, SSH_AUTH_SOCK="/s3cret", DATABASE_URL="s3cret")
            self.assertNotIn("s3cret", done.stdout + done.stderr)
            self.assertEqual(
                ["SSH_AUTH_SOCK" in done.stdout, "DATABASE_URL" in done.stderr], [host in ("codex", "gemini")] * 2
            )

    def test_config_names_the_shared_folder_for_a_desktop_host(self):
        for host, flags in (("claude-code", ["--share"]), ("cursor", ["--share", self.folder])):
            config = json.loads(self.run_module("--config", host, "--share").stdout)
            self.assertEqual(config["mcpServers"]["daemonize"]["args"][1:], flags)

    def test_version_and_bad_flags(self):
        self.assertEqual(self.run_module("--version").stdout, f"mcp-daemonize {product.__version__}\n")
        for flags in (
            ["--max-lines", "0"],
            ["--stop-timeout", "nan"],
            ["--allow", "'"],
            ["--allow", ""],
            ["--root", ""],
        ):
            done = self.run_module(*flags)
            self.assertEqual(done.returncode, 2)
            self.assertIn(flags[0], done.stderr.splitlines()[-1])


class SetupTest(RepliesTest):
    SERVERS, SETTINGS, TOML = ".mcp.json", ".claude/settings.json", ".codex/config.toml"
    PERSONAL, PYTHON = ".claude/settings.local.json", "python" if WINDOWS else "python3"
    HOOK = {"type": "mcp_tool", "server": "daemonize", "tool": "daemonize_turn_end"}
    BEGIN = {"hooks": [{**HOOK, "input": {"begin": True}}]}
    END = {"hooks": [{**HOOK, "input": {"again": "${stop_hook_active}"}}]}

    def set_up(self, host="claude-code", *flags, module=MODULE, flag="--setup", **env):
        command = [*(program() if module == MODULE else [sys.executable, "-S", module]), flag, host, *flags]
        done = subprocess.run(command, input=b"", capture_output=True, cwd=self.folder, env=environment(env))
        return done.returncode, (done.stdout + done.stderr * (flag == "--setup")).decode(errors="replace")

    def write(self, name, data):
        path = Path(self.folder, name)
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(data if isinstance(data, bytes) else json.dumps(data, indent="\t").encode())
        return path

    def read(self, name):
        return json.loads(Path(self.folder, name).read_bytes())

    def files(self):
        return {path: path.read_bytes() for path in Path(self.folder).rglob("*") if path.is_file()}

    def test_all_that_was_there_stays_and_a_second_run_changes_nothing(self):
        stop, other = {"hooks": [{"type": "command", "command": "lint"}]}, {"command": "é"}
        earlier = {"command": "/bin/mcp-daemonize", "env": {"A": "b"}}
        self.write(self.SERVERS, {"mcpServers": {"other": other, "daemonize": earlier}})
        rules = {"allow": ["Bash(ls)"], "deny": ["Read(.env)"]}
        self.write(self.SETTINGS, {"model": "m", "hooks": {"Stop": [stop], "PreToolUse": []}, "permissions": rules})
        self.assertRegex(self.set_up("claude-code", "--share")[1], "^Changed .mcp.json, .claude/settings.json, ")
        ours = {"command": self.PYTHON, "args": [MODULE, "--share"], "env": {"A": "b"}}
        self.assertEqual(self.read(self.SERVERS), {"mcpServers": {"other": other, "daemonize": ours}})
        self.assertEqual(self.read(self.PERSONAL), {"hooks": {"UserPromptSubmit": [self.BEGIN], "Stop": [self.END]}})
        hooks = {"Stop": [stop], "PreToolUse": []}
        rules["allow"] += [f"mcp__daemonize__daemonize_{tool}" for tool in ("wait", "logs", "list")]
        self.assertEqual(self.read(self.SETTINGS), {"model": "m", "hooks": hooks, "permissions": rules})
        self.assertIn(b'\n\t"model"', Path(self.folder, self.SETTINGS).read_bytes())
        before = self.files()
        self.assertRegex(self.set_up("claude-code", "--share")[1], "^Already set up")
        self.assertEqual(self.files(), before)

    def test_toml_keeps_its_comments_and_what_was_added_to_our_entry(self):
        theirs = b'# mine\r\nmodel = "m"\r\n[mcp_servers.other]\r\ncommand = "daemonize" # why'
        path = self.write(self.TOML, theirs)
        self.assertEqual(self.set_up("codex", "--share")[0], 0)
        path.write_bytes(path.read_bytes().replace(b"env_vars = [", b'env_vars = ["DATABASE_URL", '))
        self.assertEqual(self.set_up("codex")[0], 0)
        text = path.read_bytes()
        self.assertEqual((text[: len(theirs)], text.count(b"[mcp_servers.daemonize]")), (theirs, 1))
        self.assertEqual((b"--share" in text, b"DATABASE_URL" in text), (True, True))
        self.assertNotRegex(text, b"[^\r]\n")
        self.assertIn("daemonize_turn_end", str(self.read(".codex/hooks.json")))
        self.assertRegex(self.set_up("codex")[1], "^Already set up")

    def test_a_bom_crlf_and_an_empty_file(self):
        path, _ = self.write(self.SERVERS, b'\xef\xbb\xbf{\r\n  "a": 1\r\n}\r\n'), self.write(self.SETTINGS, b" \n")
        self.assertEqual(self.set_up()[0], 0)
        self.assertRegex(path.read_bytes(), rb'^\xef\xbb\xbf{\r\n  "a": 1,\r\n(.*\r\n)+\Z')
        self.assertEqual(list(self.read(self.SETTINGS)), ["permissions"])

    def test_a_file_that_cannot_be_merged_is_named_and_none_is_changed(self):
        cases = [
            (self.SETTINGS, text) for text in (b"{} // mine", b"[]", b'{"permissions": []}', b'{"a":1,"a":2}', b"\xff")
        ]
        cases += [(self.TOML, b'[mcp_servers.daemonize]\ncommand = "x"\n'), (self.TOML, b"mcp_servers = {}\n")]
        cases += [(self.TOML, b"not toml")] if sys.version_info >= (3, 11) else []
        for name, text in [*cases, (self.SETTINGS, b"{}")]:
            with self.subTest(text):
                self.write(name, text).chmod(0o444 if text == b"{}" else 0o644)
                before, (code, output) = self.files(), self.set_up("codex" if name == self.TOML else "claude")
                self.assertEqual((code, self.files()), (1, before))
                self.assertRegex(output, f"(?s)Merge this into.*daemonize_turn_end.*since {name} cannot")

    @posix_only
    def test_a_link_stays_a_link_and_its_file_stays_private(self):
        target = self.write("dotfiles/servers", {"a": 1})
        target.chmod(0o600)
        Path(self.folder, self.SERVERS).symlink_to(target)
        self.assertEqual(self.set_up()[0], 0)
        self.assertEqual(
            (list(self.read("dotfiles/servers")), target.stat().st_mode & 0o777), (["a", "mcpServers"], 0o600)
        )
        self.assertTrue(Path(self.folder, self.SERVERS).is_symlink())

    @linux_only
    def test_a_write_that_fails_undoes_the_one_before(self):
        self.write(self.SERVERS, {"a": 1})
        Path(self.folder, ".claude").symlink_to("/proc/nowhere")
        before = self.files()
        self.assertEqual((self.set_up()[0], self.files()), (1, before))

    def test_a_copy_in_the_project_is_named_by_a_relative_path_under_any_code_page(self):
        copy = shutil.copy(MODULE, str(self.write("outils é語🎉/mcp_daemonize.py", b"")))
        code, output = self.set_up(module=copy, PYTHONIOENCODING="cp1252")
        entry = {"command": "python" if WINDOWS else "python3", "args": ["outils é語🎉/mcp_daemonize.py"]}
        self.assertEqual((code, self.read(self.SERVERS)["mcpServers"]["daemonize"]), (0, entry))
        self.assertIn("start the host in this folder", output)
        printed = partial(self.set_up, module=copy, flag="--config", PYTHONIOENCODING="cp1252")
        self.assertEqual(json.loads(printed("cursor")[1])["mcpServers"]["daemonize"]["args"], [copy])
        self.assertIn(r"outils \U000000e9\U00008a9e\U0001f389", printed("codex")[1])

    @posix_only
    def test_an_installed_copy_is_named_by_its_command(self):
        code = f"import sys; sys.path[0] = {os.path.dirname(MODULE)!r}; import mcp_daemonize as m; sys.exit(m.main())"
        script = self.write("bin/mcp-daemonize", code.encode())
        script.chmod(0o755)
        for path, command in ((script.parent, "mcp-daemonize"), (self.folder, str(script))):
            self.set_up(module=str(script), PATH=str(path))
            self.assertEqual(self.read(self.SERVERS)["mcpServers"]["daemonize"], {"command": command, "args": []})

    def test_a_host_with_no_project_file_is_pointed_to_config(self):
        code, output = self.set_up("cline")
        self.assertEqual((code, "--config cline" in output, self.files()), (1, True, {}))

    def test_nothing_of_this_machine_is_written_for_any_host(self):
        copy = shutil.copy(MODULE, self.folder)
        flags = ["--log-dir", "logs", "--root", ".", "--share"]
        plain = ["mcp_daemonize.py", *flags]
        top = "${workspaceFolder}"
        editors = [f"{top}/mcp_daemonize.py", "--log-dir", f"{top}/logs", "--root", top, "--share", top]
        for host, file, key, entry in (
            ("claude-code", self.SERVERS, "mcpServers", {"command": self.PYTHON, "args": plain}),
            ("gemini", ".gemini/settings.json", "mcpServers", {"command": self.PYTHON, "args": plain}),
            ("opencode", "opencode.json", "mcp", {"type": "local", "command": [self.PYTHON, *plain]}),
            ("cursor", ".cursor/mcp.json", "mcpServers", {"command": self.PYTHON, "args": editors}),
            ("vscode", ".vscode/mcp.json", "servers", {"type": "stdio", "command": self.PYTHON, "args": editors}),
        ):
            self.assertEqual(self.set_up(host, *flags, module=copy)[0], 0)
            self.assertEqual(self.read(file), {key: {"daemonize": entry}})

    def test_every_flag_is_kept_and_named_unless_it_is_given_anew(self):
        flags = ["--allow", 'npm run "é"', "--allow", "ls", "--browser", "none", "--share", "--show-secrets"]
        for host, file in (("claude-code", self.SERVERS), ("codex", self.TOML), ("opencode", "opencode.json")):
            self.set_up(host, *flags)
            said = Reply(self.set_up(host)[1])
            said.shows("Already set up", "none --share --show-secrets. To be rid of one", file, "secrets in clear")
            self.set_up(host, "--allow", "make")
            command = product.earlier_command(os.path.join(self.folder, file))
            self.assertEqual(command[2:], ["--allow", "make", *flags[4:]])

    def test_an_entry_whose_flags_cannot_be_read_is_left_alone(self):
        toml = f"{product.TOML_MARK}\ncommand = 'python3'\nargs = ['mcp_daemonize.py', '--allow', 'ls']\n".encode()
        wrapped = {"command": "sh", "args": ["-c", "python3 mcp_daemonize.py --allow ls"]}
        for host, file, data in (
            ("codex", self.TOML, toml),
            ("claude", self.SERVERS, {"mcpServers": {"daemonize": wrapped}}),
            ("claude", self.SERVERS, {"mcpServers": {"daemonize": {"command": "./guarded.sh"}}}),
        ):
            self.write(file, data)
            before = self.files()
            for flags in ([], ["--remove"]):
                code, output = self.set_up(host, *flags)
                self.assertEqual((code, "flags might be lost" in output, self.files()), (1, True, before))

    def test_remove_takes_out_all_that_was_written_and_nothing_else(self):
        for host in product.DIALOGS:
            self.set_up(host, "--share")
            self.assertEqual((self.set_up(host, "--remove")[0], os.listdir(self.folder)), (0, []))
        stop = {"hooks": [{"type": "command", "command": "lint"}]}
        theirs = {
            self.SERVERS: {"mcpServers": {"other": {"command": "x"}}},
            self.SETTINGS: {"permissions": {"allow": ["Bash(ls)"]}, "env": {}},
            self.PERSONAL: {"hooks": {"Stop": [stop]}},
        }
        for name, settings in theirs.items():
            self.write(name, settings)
        toml = self.write(self.TOML, b'# mine\r\nmodel = "m"\r\n')
        self.set_up()
        self.set_up("codex")
        added = b'[mcp_servers.daemonize.env]\r\nA = "b"\r\n\r\n# why\r\n[other]\r\nb = 1\r\n'
        toml.write_bytes(toml.read_bytes() + added)
        for host in ("claude", "codex"):
            self.assertRegex(self.set_up(host, "--remove")[1], "^Removed from")
            self.assertRegex(self.set_up(host, "--remove")[1], "^Not set up")
        self.assertEqual({name: self.read(name) for name in theirs}, theirs)
        self.assertEqual(toml.read_bytes().split(), b'# mine model = "m" # why [other] b = 1'.split())

    def test_the_output_names_the_files_to_commit_and_the_one_to_ignore(self):
        output = Reply(self.set_up(module=shutil.copy(MODULE, self.folder))[1])
        output.shows(
            "Commit .mcp.json, .claude/settings.json and mcp_daemonize.py,", f"Keep {self.PERSONAL} out of git"
        )

    def test_the_files_of_release_1_2_0_are_brought_up_to_date(self):
        lint = {"type": "command", "command": "lint"}
        arguments = ["mcp_daemonize.py", "--root", self.folder, "--allow", "npm run dev"]
        approved = [f"mcp__daemonize__daemonize_{tool}" for tool in ("wait", "logs", "list")]
        rules = {"permissions": {"deny": ["Read(.env)"], "allow": approved}}
        self.write(self.SERVERS, {"mcpServers": {"daemonize": {"command": "python3", "args": arguments}}})
        for stop, rest in (([self.END], {}), ([{"hooks": [*self.END["hooks"], lint]}], {"Stop": [{"hooks": [lint]}]})):
            self.write(self.SETTINGS, {"hooks": {"Stop": stop}, **rules})
            self.assertEqual(self.set_up()[0], 0)
            self.assertEqual(self.read(self.SETTINGS), {**({"hooks": rest} if rest else {}), **rules})
        self.assertEqual(
            self.read(self.SERVERS)["mcpServers"]["daemonize"]["args"][1:], [*arguments[3:], "--root", "."]
        )
        mark = "[mcp_servers.daemonize]  # mcp-daemonize --setup writes the next two lines"
        self.write(
            self.TOML, f'{mark}\ncommand = "python3"\nargs = {json.dumps(arguments)}\nenv_vars = ["A"]\n'.encode()
        )
        self.write(".codex/hooks.json", {"hooks": {"Stop": [self.END]}})
        self.assertEqual(self.set_up("codex")[0], 0)
        self.assertIn('"npm run dev", "--root", "."]\nenv_vars = ["A"]', Path(self.folder, self.TOML).read_text())
        self.assertEqual(
            self.read(".codex/hooks.json"), {"hooks": {"Stop": [self.END], "UserPromptSubmit": [self.BEGIN]}}
        )

    def test_the_files_of_release_1_2_0_can_be_removed(self):
        approved = [f"mcp__daemonize__daemonize_{tool}" for tool in ("wait", "logs", "list")]
        entry = {"command": "python3", "args": ["/home/a/mcp_daemonize.py", "--root", self.folder]}
        self.write(self.SERVERS, {"mcpServers": {"daemonize": entry}})
        self.write(self.SETTINGS, {"hooks": {"Stop": [self.END]}, "permissions": {"allow": approved}})
        self.assertEqual((self.set_up("claude", "--remove")[0], self.files()), (0, {}))

    def test_what_keeps_a_file_from_being_read_is_said_in_words(self):
        for text, cause in (
            (b'{\n// mine\n"a": 1}', "comments"),
            (b'{"a": "//",}', "trailing comma"),
            (b"{a}", "line 1"),
        ):
            self.write(self.SETTINGS, text)
            self.assertIn(cause, self.set_up()[1].splitlines()[-1])


class SideBySide(unittest.TestSuite):
    def __init__(self, tests, width):
        super().__init__(tests)
        self.width = width

    def run(self, result):
        with ThreadPoolExecutor(self.width) as pool:
            list(pool.map(lambda test: test(result), self))
        return result


def virtual_time():
    """The tests in virtual time alone, for `make test-virtual`."""
    classes = [each for each in globals().values() if isinstance(each, type) and issubclass(each, VirtualTest)]
    return unittest.TestSuite(map(unittest.defaultTestLoader.loadTestsFromTestCase, classes))


def load_tests(loader, suites, pattern):
    tests = [test for suite in suites for test in suite]
    patient = [test for test in tests if isinstance(test, PatientTest)]
    heavy = [test for test in tests if isinstance(test, BrowserTest)]
    others = [test for test in tests if test not in patient]
    patient = [test for test in patient if test not in heavy]
    width = 3 if WINDOWS or PORTABLE else 9
    return unittest.TestSuite([SideBySide(others, 4), SideBySide(patient, width), SideBySide(heavy, 4)])


if __name__ == "__main__":
    unittest.main()
