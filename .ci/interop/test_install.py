"""Each way of installing gives a program that passes its own check, away from the checkout."""

import os
import shutil
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path

from official import PROJECT

PYTHONS = {os.environ.get(name, sys.executable) for name in ("OLDEST_PYTHON", "NEWEST_PYTHON")}


class InstallTest(unittest.TestCase):
    def setUp(self):
        self.folder = Path(self.enterContext(tempfile.TemporaryDirectory()))

    def succeed(self, *command):
        env = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}
        done = subprocess.run(command, cwd=self.folder, env=env, capture_output=True, text=True)
        self.assertEqual(done.returncode, 0, done.stdout + done.stderr)

    def check_installed(self, source):
        for number, python in enumerate(PYTHONS):
            venv = self.folder / f"venv{number}"
            self.succeed(python, "-m", "venv", venv)
            self.succeed(venv / "bin/pip", "install", source)
            self.succeed(venv / "bin/mcp-daemonize", "--check")

    def test_the_file_alone(self):
        shutil.copy(PROJECT / "mcp_daemonize.py", self.folder)
        for python in PYTHONS:
            self.succeed(python, "-I", "-S", "mcp_daemonize.py", "--check")

    def test_a_projects_linters_leave_the_copy_alone(self):
        copy = Path(shutil.copy(PROJECT / "mcp_daemonize.py", self.folder))
        (self.folder / "ruff.toml").write_text('target-version = "py313"\nlint.select = ["ALL"]\n')
        for command in ("ruff check --fix --unsafe-fixes", "ruff format", "flake8"):
            self.succeed(sys.executable, "-m", *command.split())
        self.assertEqual(copy.read_bytes(), (PROJECT / "mcp_daemonize.py").read_bytes())

    def test_a_wheel(self):
        shutil.copytree(PROJECT, self.folder / "source", ignore=shutil.ignore_patterns(".*"))
        self.succeed(sys.executable, "-m", "build", "--wheel", "--outdir", "dist", "source")
        self.check_installed(next(self.folder.glob("dist/*.whl")))

    def test_a_git_url(self):
        self.check_installed(f"git+{PROJECT.as_uri()}")
