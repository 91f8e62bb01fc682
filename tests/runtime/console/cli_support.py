"""Runs the `tellask` command in a folder of its own: as a real process, or in this one where a process adds nothing."""

import fcntl
import gc
import json
import os
import re
import select
import shlex
import shutil
import struct
import subprocess
import sys
import termios
import time
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path

import pyte
import pytest
from click.testing import CliRunner
from support import WAIT

from tellask.cli import main

TELLASK = str(Path(sys.executable).with_name("tellask"))
EXAMPLES = Path(__file__).parents[3] / "examples"
STORE = ".tellask/sessions.db"


@dataclass
class Terminated:
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)

    @property
    def hint(self):
        """The arguments of the command that it said would resume the run."""
        program, *arguments = shlex.split(re.search(r"^To go on: (.*?)\r?$", self.err, re.MULTILINE)[1])
        assert Path(program).name == "tellask"
        return arguments


class Process:
    """A live command. `heard` is all that has been read so far of the stream that `until` follows."""

    def __init__(self, popen, keyboard, screen):
        self.popen, self._keyboard, self._screen = popen, keyboard, screen
        self._bytes = b""
        self._searched = 0

    @property
    def heard(self):
        return self._bytes.decode(errors="replace")

    def until(self, text, times=1):
        """Read on until the text comes, after whatever was awaited before."""
        for _ in range(times):
            while (found := self._bytes.find(text.encode(), self._searched)) < 0:
                assert self._read(), f"the command ended before {text!r}:\n{self.heard}"
            self._searched = found + len(text.encode())

    def type(self, text):
        os.write(self._keyboard, text.encode())

    def signal(self, number):
        self.popen.send_signal(number)

    def insist(self, number):
        """Python misses a signal that comes just before a blocking call, as one right after another may."""
        for _ in range(5):
            self.signal(number)
            with suppress(subprocess.TimeoutExpired):
                self.popen.wait(WAIT / 5)
                return

    def end(self):
        while self._read():
            pass
        out = self.popen.stdout.read().decode() if self.popen.stdout else ""
        return Terminated(self.popen.wait(WAIT), out, self.heard)

    def _read(self):
        assert select.select([self._screen], [], [], WAIT)[0], f"the command fell silent:\n{self.heard}"
        with suppress(OSError):  # A terminal whose other side has closed.
            data = os.read(self._screen, 65536)
            self._bytes += data
            return bool(data)
        return False


class Terminal(Process):
    """A command on a pseudo-terminal, and what an emulator of one shows of it."""

    def __init__(self, popen, device, columns, lines):
        super().__init__(popen, device, device)
        self.screen = pyte.Screen(columns, lines)
        self._emulator = pyte.ByteStream(self.screen)
        self._fed = 0

    @property
    def lines(self):
        self._emulator.feed(self._bytes[self._fed :])
        self._fed = len(self._bytes)
        return "\n".join(line.rstrip() for line in self.screen.display).strip("\n").splitlines()

    def shows(self, pattern):
        """Read on until the screen matches, between two frames, and give its lines."""
        deadline = time.monotonic() + WAIT  # A live view never falls silent.
        while not re.search(pattern, "\n".join(self.lines), re.MULTILINE) or self.screen.savepoints:
            assert time.monotonic() < deadline, "\n".join(self.lines)
            assert self._read(), f"the command ended before {pattern!r}:\n" + "\n".join(self.lines)
        return self.lines

    def resize(self, columns, lines):
        self.screen.resize(lines, columns)
        fcntl.ioctl(self._keyboard, termios.TIOCSWINSZ, struct.pack("4H", lines, columns, 0, 0))

    def colours(self):
        assert self.lines
        return {cell.fg for line in self.screen.buffer.values() for cell in line.values()} - {"default"}


class Project:
    """The current folder, which holds `cli_steps.py` as `steps.py`."""

    def __init__(self, cleanup):
        self._cleanup = cleanup
        shutil.copy(Path(__file__).with_name("cli_steps.py"), "steps.py")

    def write(self, text):
        Path("t.yaml").write_text(text)

    def function(self, name):
        """A topology whose one agent is a function of `steps.py`."""
        self.write(f"agents: {{main: {{kind: function, run: 'steps:{name}'}}}}")

    def fan_out(self, name, keys="max_concurrency: 4"):
        self.write(
            f"agents: {{main: {{kind: map, agent: item, {keys}}}, item: {{kind: function, run: 'steps:{name}'}}}}"
        )

    def payer(self, url):
        """An llm agent whose tool needs approval."""
        self.write(
            f"models: {{default: {{provider: openai, name: mock, base_url: '{url}'}}}}\n"
            "agents: {main: {kind: llm, tools: ['steps:pay']}}"
        )

    def call(self, *arguments, typed=None):
        """In this process, whose collector is left as it was."""
        thresholds = gc.get_threshold()
        try:
            result = CliRunner().invoke(main, list(map(str, arguments)), typed, catch_exceptions=False)
        finally:
            gc.unfreeze()
            gc.set_threshold(*thresholds)
        return Terminated(result.exit_code, result.stdout, result.stderr)

    def run(self, *arguments, before=(), stdout=subprocess.PIPE):
        """As a process with nothing to read, so that every gate is open. `before` is a command that wraps it."""
        command = [*before, TELLASK, *arguments]
        done = subprocess.run(
            command, stdin=subprocess.DEVNULL, stdout=stdout, stderr=subprocess.PIPE, text=True, timeout=WAIT
        )
        return Terminated(done.returncode, done.stdout, done.stderr)

    def start(self, *arguments, follow="stderr"):
        pipe = subprocess.PIPE
        popen = self._spawn([TELLASK, *arguments], stdin=pipe, stdout=pipe, stderr=pipe)
        return Process(popen, popen.stdin.fileno(), getattr(popen, follow).fileno())

    def on_terminal(self, *arguments, columns=120, lines=24, **env):
        ours, theirs = os.openpty()
        self._cleanup.callback(os.close, ours)
        fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", lines, columns, 0, 0))
        env = {"TERM": "xterm", "USER": "tester", "PATH": os.environ["PATH"], **env}
        popen = self._spawn([TELLASK, *arguments], stdin=theirs, stdout=theirs, stderr=theirs, env=env)
        os.close(theirs)
        return Terminal(popen, ours, columns, lines)

    def events(self, session, kind=None):
        log = map(json.loads, self.call("log", session, "--json").out.splitlines())
        return [event for event in log if kind in (None, event["kind"])]

    def statuses(self):
        return {info["session"]: info["status"] for info in self.call("sessions", "--json").json}

    def notes(self):
        """What the steps have really done, in any process."""
        return Path("notes").read_text().splitlines() if Path("notes").exists() else []

    def _spawn(self, command, **options):
        popen = self._cleanup.enter_context(subprocess.Popen(command, start_new_session=True, **options))
        self._cleanup.callback(popen.kill)
        return popen


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with ExitStack() as cleanup:
        yield Project(cleanup)


@pytest.fixture
def echo(project):
    Path("echo.py").write_text("def echo(ctx, input): return input")
    project.write("agents: {main: {kind: function, run: 'echo:echo'}}")
    return lambda *arguments: project.call("run", "t.yaml", "--store", "memory", *arguments)
