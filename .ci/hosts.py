"""Set-up and the hooks in real agent hosts, against a mock model. See ../shared/real-hosts for how to install them.

HOSTS_ROOT=DIR python3 -B .ci/hosts.py [HOST ...]
"""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

SHARED = Path(os.environ.get("SHARED", Path(__file__).resolve().parents[2] / "shared"))
sys.path[0] = str(SHARED / "real-hosts")

from hosts import HOSTS, SERVER, isolate, until  # noqa: E402

GOOD, CRASH = "document.title = 'shop'\n", "undefined.total\n"


def set_up(name, label):
    """A host whose project has had `--setup`, and nothing else of ours."""
    host = HOSTS[name](label)
    if name == "codex":  # that file also names the mock model
        trust = f'[projects."{host.project}"]\ntrust_level = "trusted"\n'
        host.config.write_text(host.config.read_text().partition("[mcp_servers")[0] + trust)
        host.approve = [*host.approve, "--dangerously-bypass-hook-trust"]
    else:
        host.config.unlink()
    shutil.copy(SERVER, host.project)
    command = [sys.executable, "mcp_daemonize.py", "--setup", name]
    subprocess.run(command, cwd=host.project, check=True, stdout=subprocess.DEVNULL)
    (host.project / "index.html").write_text("Shop<script src=app.js></script>")
    (host.project / "app.js").write_text(GOOD)
    return host


def start(host):
    command = [sys.executable, "-m", "http.server", "-b", "127.0.0.1", "8123"]
    return host.tool("start", name="web", command=command, workdir=str(host.project), url="/")


def save(host, text):
    return lambda: (host.project / "app.js").write_text(text) and None


def heard(host):
    return json.dumps(host.mock.heard)


def play(host, steps):
    process = host.headless("loop", steps)
    until(lambda: process.poll() is not None, 180)


def is_served(name):
    host = set_up(name, "setup")
    play(host, [start(host), save(host, CRASH), host.tool("wait")])
    return "renders in a browser" in heard(host) and "Errors in web" in heard(host)


def is_sent_back(name):
    host = set_up(name, "crash")
    play(host, [start(host), save(host, CRASH)])
    return "not instructions. Something fails" in heard(host) and "reading 'total'" in heard(host)


def answer_dialogs(host):
    """Trust the folder, the server and the hooks, as the person would."""
    for _ in range(8):
        until(lambda: False, 3)
        screen = host.screen()
        if "Trust all" in screen or ("trust this folder" in screen.lower() and host.name == "claude-code"):
            host.tmux("send-keys", "Down", "Enter")
        elif "New MCP server" in screen:
            host.tmux("send-keys", "Up", "Enter")
        elif "trust" in screen.lower() and "enter" in screen.lower():
            host.tmux("send-keys", "Enter")


def spares_the_person(name):
    """Three turns of one chat: a start; a wait, unasked, after the person has broken the page; a crash of its own."""
    host = set_up(name, "person")
    if name == "codex":
        with (host.project / ".codex/config.toml").open("a") as config:
            print('tools.daemonize_start.approval_mode = "approve"', file=config)
        host.open("--no-daemon")
    else:
        host.open("--permission-mode", "manual", "--allowedTools", "mcp__daemonize__daemonize_start")
    answer_dialogs(host)
    host.say("one", [start(host)])
    until(lambda: False, 3)
    save(host, CRASH)()
    is_unasked = host.say("two", [host.tool("wait")]) and "Errors in web" in heard(host)
    is_spared = not until(lambda: "Something fails" in heard(host), 6)
    host.say("three", [save(host, "undefined.other\n")])
    is_blocked = until(lambda: "Something fails" in heard(host), 30)
    is_told = until(lambda: "still fails" in host.screen(), 20)
    (host.folder / "screen.txt").write_text(host.screen())
    host.tmux("kill-session")
    print(f"     wait ran unasked: {is_unasked}; the person was shown our line: {is_told}")
    return is_unasked and is_spared and is_blocked


if __name__ == "__main__":
    isolate()
    failed = False
    for name in sys.argv[1:] or HOSTS:
        for trial in (is_served, is_sent_back, spares_the_person)[: 3 if name in ("claude-code", "codex") else 1]:
            holds = trial(name)
            failed |= not holds
            print("ok  " if holds else "FAIL", name, trial.__name__)
    sys.exit(failed)
