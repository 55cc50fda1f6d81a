"""Measure the server against baselines taken in the same run. Linux only. Exits 1 if a target is missed."""

import os
import re
import shlex
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import closing, suppress
from functools import partial
from pathlib import Path
from statistics import median

from mcp_daemonize import Secrets, find_browsers
from test_mcp_daemonize import Lifelines, Server, busy, free_port, py, send_signal

IMPORTS = "import json, subprocess, threading"
ACCESS = (  # as a web server logs them, with no two alike
    "b''.join(b'12:%02d:%02d.%03d GET /assets/%s.js 200 %d - %d.%03d ms http://localhost:3000/cart Mozilla/5.0\\n'"
    " % (n // 60, n % 60, n * 7 % 1000, b'app cart vendor page'.split()[n % 4], n * 37 % 9000, n % 9, n)"
    " for n in range(640))"
)
SHARED = Path(os.environ.get("SHARED", Path(__file__).resolve().parents[2] / "shared"))
PUBLIC_LOGS = SHARED / "public-logs" / "cases.jsonl"
HEALTHY = (
    f"''.join(case['text'] + '\\n' for case in map(json.loads, open({str(PUBLIC_LOGS)!r}))"
    " if not case['causes']).encode()"
)
FLOODS = {  # a block to repeat, and the target
    "access lines": (ACCESS, 7),
    "coloured access lines": (f"({ACCESS}).replace(b'200', b'\\x1b[32m200\\x1b[0m')", 8),
    **({"recorded logs": (HEALTHY, 50)} if PUBLIC_LOGS.exists() else {}),
    "no newline": ("b'x' * 64000", 3),
    "\\r updates": ("(b'\\r' + b'#' * 99) * 640", 3),
}
EMPTY = tempfile.TemporaryDirectory()
missed = []


def report(figure, measured, value, target, unit):
    verdict = "ok" if value <= target else "MISSED"
    missed.extend([figure] * (value > target))
    print(f"{figure:38}{measured:30}{value:7.2f}{unit:5} target {target:g}{unit:5} {verdict}", flush=True)


def compare(figure, ours, baseline, target, runs=7, unit="x"):
    """Medians of runs that alternate, so that both sides meet the same machine. A ratio, or else the excess in ms."""
    ours, baseline = (1000 * median(times) for times in zip(*((ours(), baseline()) for _ in range(runs))))
    report(
        figure, f"{ours:.1f} ms vs {baseline:.1f} ms", ours / baseline if unit == "x" else ours - baseline, target, unit
    )


def timed(work):
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def ready_server(*flags, **options):
    server = Server(*flags, site=True, **options)
    server.request("initialize", protocolVersion="2025-11-25")
    return closing(server)


def start(server, command, name="d", **conditions):
    reply = server.call("start", name, command=command, workdir=EMPTY.name, **conditions)
    assert not reply.is_error, reply
    return reply


def mib(pid, field, file="status"):
    return int(re.search(rf"{field}:\s*(\d+)", Path(f"/proc/{pid}/{file}").read_text())[1]) / 1024


def cpu_seconds(*pids):
    files = (file for pid in pids for file in Path(f"/proc/{pid}/task").glob("*/schedstat"))
    return sum(int(file.read_text().split()[0]) for file in files) / 1e9


def writer(block, megabytes):
    flood = f"for _ in range({megabytes}_000_000 // len(block)): os.write(1, block)"
    return py(f"{'import json; ' * ('json' in block)}block = {block}\n{flood}\nprint('all finished')")


def first_answer(*flags, **options):
    began = time.perf_counter()
    with ready_server(*flags, **options):
        return time.perf_counter() - began


def launch():
    def bare():
        return timed(lambda: subprocess.run([sys.executable, "-c", IMPORTS]))

    compare("launch to first answer", first_answer, bare, 6.5, 21)
    with tempfile.NamedTemporaryFile("w", suffix=".py") as script:  # as `pip install` writes one
        print("import mcp_daemonize; mcp_daemonize.main()", file=script, flush=True)
        compare("  once installed, and so compiled", partial(first_answer, module=script.name), bare, 3.5, 21)
        with ready_server(module=script.name) as server:
            report("  and its memory at rest", "RSS", mib(server.process.pid, "VmRSS"), 25, " MiB")


def capture(unit, megabytes, growth, **conditions):
    """Seconds to take in a flood. Adds to `growth` how far memory rose above rest meanwhile."""
    with ready_server() as server:
        server.sync()
        pid = server.process.pid
        Path(f"/proc/{pid}/clear_refs").write_text("5")  # forget the peak that compiling left
        rest = mib(pid, "VmRSS")
        seconds = timed(lambda: start(server, writer(unit, megabytes), until_exit=True, timeout=300, **conditions))
        growth.append(mib(pid, "VmHWM") - rest)
        return seconds


def cat(block, megabytes):
    began = time.perf_counter()
    with subprocess.Popen(writer(block, megabytes), stdout=subprocess.PIPE) as source:
        subprocess.run(["cat"], stdin=source.stdout, stdout=subprocess.DEVNULL)
    return time.perf_counter() - began


def searched_floods():
    ours = partial(capture, ACCESS, 100, [], wait_for="finished|error")
    compare("100 MB, access lines, wait_for", ours, partial(cat, ACCESS, 100), 50, 3)


def trickle():
    """The healthy recorded logs, a line to a write, 1,000 a second. Release 1.0.0 is the baseline."""
    if not PUBLIC_LOGS.exists():
        return print(f"skipped the recorded logs: they are not at {PUBLIC_LOGS}")
    code = (
        f"import json; lines, began = ({HEALTHY}).splitlines(True), time.time()\n"
        "for n in range(6000): os.write(1, lines[n % len(lines)]); time.sleep(max(began + n / 1000 - time.time(), 0))"
    )

    def cost(pty, **options):
        with ready_server(**options) as server:
            start(server, py(code), pty=pty, timeout=0)
            time.sleep(1)  # in which each release compiles its patterns
            before = cpu_seconds(server.process.pid)
            time.sleep(4)
            return (cpu_seconds(server.process.pid) - before) / 4

    with tempfile.NamedTemporaryFile(suffix=".py") as first:
        subprocess.run(["git", "show", "b412eb4:mcp_daemonize.py"], stdout=first, check=True)
        for pty in (False, True):
            figure = f"CPU a second, 1,000 lines/s, {'pty' if pty else 'pipe'}"
            compare(figure, partial(cost, pty), partial(cost, pty, module=first.name), 1.2, 3)


def stalls():
    """The longest that a ping waits while a daemon prints what is costly to clean or search."""
    worst = []
    for unit in (
        "'{err' + ':a' * 2900",
        "'Error: x\\n{err' + ':a' * 1000",
        "'/' * 2000 + '\\nError: x'",
        "'\\x1b[Aa\\b' * 1100",
        "'\\n'.join(f'ERROR {n:x}' for n in range(99))",
    ):
        with ready_server() as server:
            command = py(f"for _ in range(200): print({unit})")
            number = server.send("start", command=command, workdir=EMPTY.name, until_exit=True)
            while not any(message["id"] == number for message in server.inbox):
                worst.append(timed(server.sync) * 1000)
    report("a ping beside costly output", "the slowest", max(worst), 250, " ms")
    with ready_server("--max-lines", "300000") as server:
        start(server, py("print(*range(300000), sep='\\n')"), until_exit=True)
        samples = [timed(lambda: server.call("logs", tail=5)) * 1000 for _ in range(11)]
        report("logs, tail 5 of 300,000 lines", "the slowest", max(samples), 10, " ms")


def masking():
    secrets = Secrets()
    secrets.learn([("TOKEN", "madeUp0123456789")])
    for name, unit in (("invalid bytes", "\ufffd"), ("spaces", " ")):
        sizes = (partial(timed, partial(secrets.mask, unit * count + "x")) for count in (30_000, 3000))
        compare(f"masking ten times the {name}", *sizes, 15)


def floods():
    growth, small, large = [], [], []
    for name, (block, target) in FLOODS.items():
        compare(f"300 MB, {name}", partial(capture, block, 300, growth), partial(cat, block, 300), target, 5)
    capture("(b'x' * 19999 + b'\\n') * 640", 500, growth)
    capture("b'y\\n' * 32000", 50, growth)
    report("peak memory in a flood", "above rest", max(growth), 20, " MiB")
    compare("ten times the bytes", lambda: capture(ACCESS, 2000, large), lambda: capture(ACCESS, 200, small), 11, 3)
    report(
        "  and their memory",
        f"{median(large):.1f} vs {median(small):.1f} MiB",
        median(large) - median(small),
        2,
        " MiB",
    )


def start_to_ready():
    def command(port):
        return [sys.executable, "-m", "http.server", "--bind", "127.0.0.1", str(port)]

    def ours():
        port = free_port()
        with ready_server() as server:
            server.sync()
            seconds = timed(lambda: start(server, command(port), port=port))
            server.call("stop")
            return seconds

    def direct():
        port, began = free_port(), time.perf_counter()
        with subprocess.Popen(command(port), stdout=subprocess.DEVNULL) as web:
            while time.perf_counter() < began + 10:
                with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
                    break
                time.sleep(0.002)
            seconds = time.perf_counter() - began
            web.kill()
            return seconds

    compare("start to ready, http.server", ours, direct, 250, 15, " ms")


def wait_latency():
    with ready_server() as server, closing(Lifelines()) as lifelines:
        start(server, py(lifelines.code), timeout=0)
        puppet, samples = lifelines.accept(), []
        for _ in range(21):
            number = server.send("wait", wait_for="built")
            server.sync()
            samples.append(timed(lambda n=number: (puppet.print("built\n"), server.reply(n))) * 1000)
        report("line printed to wait answered", "beyond the 50 ms of quiet", median(samples) - 50, 10, " ms")


def verdicts():
    with ready_server() as server, closing(Lifelines()) as lifelines:
        start(server, py(lifelines.code), timeout=0)
        puppet, samples = lifelines.accept(), []
        for round in range(9):
            number = server.send("wait", None)
            puppet.run(f"print('rebuilding'){busy(1.5 + round / 20)}print('built')")
            samples.append(timed(partial(server.reply, number)) * 1000)
        report("a rebuild's last line to the verdict", "median", median(samples), 1000, " ms")
        idle = median(timed(lambda: server.call("wait", None)) for _ in range(3))
        report("  with nothing to report", "median", idle * 1000, 2000, " ms")
    # Each is a tree like that of `npm run dev`: three processes, two of them with eleven threads.
    threads = py(
        "import _thread\nfor _ in range(10): _thread.start_new_thread(time.sleep, (99,))\nos.system(sys.argv[1])"
    )
    with ready_server() as server:
        for number in range(10):
            start(server, [*threads, shlex.join([*threads, "exec sleep 99"])], str(number), timeout=0.2)
        pids = [server.process.pid]
        before = cpu_seconds(*pids)
        edited = Path(EMPTY.name, "a.js")
        seconds = timed(lambda: [(edited.write_text(str(n)), server.call("wait", None)) for n in range(5)])
        edited.unlink()
        report(
            "watching ten daemons after an edit", "of one core", (cpu_seconds(*pids) - before) / seconds * 100, 5, " %"
        )
        time.sleep(0.3)
        before = cpu_seconds(*pids)
        time.sleep(2)
        report("  and once no call waits", "over 2 s", (cpu_seconds(*pids) - before) * 1000, 0, " ms")


PLAYWRIGHT = """
const [executablePath, ...urls] = process.argv.slice(1)
const browser = await (await import("playwright-core")).chromium.launch({executablePath})
const context = await browser.newContext()
const began = performance.now()
await Promise.all(urls.map(async url => (await context.newPage()).goto(url, {waitUntil: "networkidle"})))
console.log((performance.now() - began) / 1000)
await browser.close()
"""


def four_pages(server, folder, port):
    """The verdict on four pages of forty components, against Playwright's loading of all four at once."""

    def ours():
        with Path(folder, "a.js").open("a") as file:
            print("\n// edited", file=file)
        time.sleep(2)  # so that Vite has settled
        began = time.perf_counter()
        server.call("wait", None).shows("All settled", "4 pages render")
        return time.perf_counter() - began

    def playwright():
        urls = [f"http://localhost:{port}{path}" for path in paths]
        command = ["node", "--input-type=module", "-e", PLAYWRIGHT, find_browsers(dict(os.environ))[0], *urls]
        return float(subprocess.check_output(command, cwd=folder))

    paths = ["/", "/cart", "/orders", "/account"]
    main = 'import {createRoot} from "react-dom/client"\n'
    for number in range(40):
        part = f'import {{text}} from "./a.js"\nexport default () => <p>{number} {{location.pathname}} {{text}}</p>'
        Path(folder, f"Part{number}.jsx").write_text(part)
        main += f'import Part{number} from "./Part{number}.jsx"\n'
    parts = "".join(f"<Part{number} />" for number in range(40))
    Path(folder, "main.jsx").write_text(f'{main}createRoot(document.getElementById("root")).render(<>{parts}</>)')
    server.call("request", url=paths[0], also=paths[1:])
    server.call("wait", None)
    compare("four pages, against Playwright", ours, playwright, 2, 5)


def pages():
    """The verdict on a React page under Vite, as in the matrix's vite-react. `make interop` installs those."""
    modules = Path(os.environ["TOOLS"], "node", "node_modules")
    if not (modules.exists() and find_browsers(dict(os.environ))):
        return print("skipped the verdict with a page: it needs a browser, and the packages of make interop")
    main = 'import {createRoot} from "react-dom/client"\nimport {text} from "./a.js"\n'
    main += 'createRoot(document.getElementById("root")).render(<p>{text}</p>)\n'
    with tempfile.TemporaryDirectory() as folder, ready_server() as server:
        subprocess.run(["sh", "-c", 'cp -al "$0" . 2>/dev/null || cp -a "$0" .', modules], cwd=folder, check=True)
        Path(folder, "index.html").write_text('<div id="root"></div><script type="module" src="/main.jsx"></script>')
        Path(folder, "main.jsx").write_text(main)
        Path(folder, "a.js").write_text("export const text = 'Shop'")
        port = free_port()
        command = ["node_modules/.bin/vite", "--port", str(port)]
        server.call("start", command=command, workdir=folder, url="/")
        samples, replies = [], []
        for number in range(1, 10):
            Path(folder, "a.js").write_text(f"export const text = 'Shop{'!' * number}'")
            time.sleep(1)  # as in the matrix: a model's call does not come at once
            samples.append(timed(lambda: replies.append(server.call("wait", None))) * 1000)
            assert "All settled" in replies[-1] and "renders in a browser" in replies[-1], replies[-1]
        report("a verdict with one page", "median", median(samples), 3000, " ms")
        four_pages(server, folder, port)
        server.call("stop")


def edits():
    """What the look for edits adds to a wait, with ten daemons in one project."""

    def wait_in(folder):
        with ready_server() as server:
            for number in range(10):
                server.call("start", str(number), command=["sleep", "99"], workdir=folder, timeout=0)
            replies = []
            seconds = median(timed(lambda: replies.append(server.call("wait", None))) for _ in range(5))
            return seconds, replies[-1]

    with tempfile.TemporaryDirectory() as folder:
        baseline = wait_in(folder)[0]
        for count, target in ((20_000, 300), (200_000, 2000)):
            for number in range(count // 20):
                os.makedirs(part := f"{folder}/src/{number // 30}/{number}", exist_ok=True)
                for file in range(20):
                    Path(part, f"{file}.ts").touch()
            seconds, reply = wait_in(folder)
            assert ("Could not see all" in reply) == (count > 20_000), reply
            report(
                f"the look for edits, {count:,} files", "added to a wait", (seconds - baseline) * 1000, target, " ms"
            )
    with tempfile.TemporaryDirectory() as folder, ready_server() as server:
        for number in range(200_000):
            Path(folder, f"{number}.ts").touch()
        server.sync()
        rest = mib(server.process.pid, "VmRSS")
        server.call("start", command=["sleep", "99"], workdir=folder, timeout=3)
        seconds = median(timed(lambda: server.call("wait", None)) for _ in range(3))
        report("  as many in one folder", "added to a wait", (seconds - baseline) * 1000, 2000, " ms")
        report("  and their memory", "above rest", mib(server.process.pid, "VmHWM") - rest, 40, " MiB")


def list_under_flood():
    with ready_server() as server:
        start(server, writer(ACCESS, 100_000), timeout=0.2)
        samples = sorted(timed(lambda: server.call("list")) * 1000 for _ in range(1000))
        report("list during a flood", "99th percentile", samples[989], 50, " ms")
        server.call("stop")


def memory():
    with ready_server() as server:
        server.sync()
        report("memory at rest", "RSS", mib(server.process.pid, "VmRSS"), 52, " MiB")

        pids, sizes = [server.process.pid], []
        for number in range(11):
            pids.append(os.getsid(start(server, ["sleep", "99"], str(number), timeout=0).pid))
            sizes.append(sum(mib(pid, "Pss", "smaps_rollup") for pid in pids))
        report("each idle daemon, with its keeper", "PSS", (sizes[-1] - sizes[0]) / 10, 5, " MiB")
        time.sleep(0.2)
        before = cpu_seconds(*pids)
        time.sleep(3)
        report("  and the CPU of eleven", "over 3 s", (cpu_seconds(*pids) - before) * 1000, 0, " ms")


def many_daemons():
    def cycle(count):
        with ready_server() as server:
            began = time.perf_counter()
            for number in range(count):
                start(server, ["sleep", "99"], str(number), timeout=0)
            server.call("list")
            for number in range(count):
                server.call("stop", str(number))
            return time.perf_counter() - began

    compare("ten times the daemons (6 to 60)", lambda: cycle(60), lambda: cycle(6), 13, 11)


def sharing():
    with tempfile.TemporaryDirectory() as folder, ready_server("--share", folder) as relay, ready_server() as plain:
        calls = (partial(timed, partial(server.call, "list")) for server in (relay, plain))
        compare("a call through the relay", *calls, 2, 501, " ms")
        compare("joining a holder, against a launch", partial(first_answer, "--share", folder), first_answer, 1.2, 31)


def exits():
    def ending(end):
        with ready_server() as server:
            start(server, ["sh", "-c", "trap '' INT; echo up; sleep 1"], wait_for="up")
            server.send("wait", wait_for="never")
            server.sync()
            return timed(lambda: (end(server.process), server.reader.join(), server.process.stderr.read())) * 1000

    for name, end in {
        "end of stdin": lambda process: process.stdin.close(),
        "SIGTERM": lambda process: send_signal(process.pid, signal.SIGTERM),
    }.items():
        report(f"exit at {name}", "until both pipes close", median(ending(end) for _ in range(5)), 200, " ms")


if __name__ == "__main__":
    print(f"Python {sys.version.split()[0]}, {os.cpu_count()} cores")
    for measure in (
        launch,
        floods,
        searched_floods,
        trickle,
        stalls,
        masking,
        start_to_ready,
        wait_latency,
        verdicts,
        pages,
        edits,
        list_under_flood,
        memory,
        many_daemons,
        sharing,
        exits,
    ):
        if measure.__name__ in sys.argv or len(sys.argv) == 1:
            measure()
    sys.exit(f"missed: {', '.join(missed)}" if missed else 0)
