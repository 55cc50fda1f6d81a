"""Set-up and the hooks in real agent hosts, against a mock model. See ../shared/real-hosts for how to install them.

HOSTS_ROOT=DIR python3 -B .ci/hosts.py [HOST ...]
"""

import json
import os
import re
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


def think():
    """The seconds that a model takes before its first edit."""
    until(lambda: False, 5)


def save(host, text, name="app.js"):
    return lambda: (host.project / name).write_text(text) and None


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


def gets_a_screenshot(name):
    host = set_up(name, "image")
    call = host.tool("request", name="web", url="/", screenshot=True)
    if name == "codex":  # its model calls tools from JavaScript, and passes on the parts of a result that it wants
        call = call[0], call[1].replace("text(await", "image((await") + ".content[1])"
    play(host, [start(host), call])
    return bool(re.search(r'"type": "(input_)?image".*image/jpeg|image/jpeg.*"type": "image"', heard(host)))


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


def open_chat(name, label):
    """An interactive chat whose first turn has started the server."""
    host = set_up(name, label)
    if name == "codex":
        with (host.project / ".codex/config.toml").open("a") as config:
            print('tools.daemonize_start.approval_mode = "approve"', file=config)
        host.open("--no-daemon")
    else:
        host.open("--permission-mode", "manual", "--allowedTools", "mcp__daemonize__daemonize_start")
    answer_dialogs(host)
    host.say("one", [start(host)])
    until(lambda: False, 3)
    return host


def blocks(host):
    """How often the model has been sent back, by the latest request that it got."""
    requests = (host.folder / "requests.jsonl").read_text().splitlines()
    return max(request.count("Something fails") for request in requests)


def sees_a_crash_made_again(name):
    """The agent leaves a crash, the person reverts it between turns, and the agent makes it again."""
    host = open_chat(name, "again")
    host.say("two", [save(host, CRASH)])
    is_blocked = until(lambda: blocks(host) == 1, 30)
    until(lambda: False, 8)
    save(host, GOOD)()
    host.say("three", [think, save(host, CRASH)])
    is_blocked_again = until(lambda: blocks(host) == 2, 30)
    host.tmux("kill-session")
    return is_blocked and is_blocked_again


def spares_a_later_turn(name):
    """The person breaks the page, a turn only answers a question, and the next edits a style."""
    host = open_chat(name, "later")
    save(host, CRASH)()
    host.say("two", [])
    until(lambda: False, 8)
    has_edited = host.say("three", [save(host, "p { color: red }", "app.css")])
    is_spared = not until(lambda: blocks(host), 12)
    host.tmux("kill-session")
    return has_edited and is_spared


def spares_the_person(name):
    """Three turns of one chat: a start; a wait, unasked, after the person has broken the page; a crash of its own."""
    host = open_chat(name, "person")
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
        with_hooks = (gets_a_screenshot, is_sent_back, spares_the_person, sees_a_crash_made_again, spares_a_later_turn)
        for trial in (is_served, *with_hooks * (name in ("claude-code", "codex"))):
            holds = trial(name)
            failed |= not holds
            print("ok  " if holds else "FAIL", name, trial.__name__, flush=True)
    sys.exit(failed)
