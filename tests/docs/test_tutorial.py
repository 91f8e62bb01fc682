"""The tutorial, followed as a reader would: each file is saved and each command is run, in the page's order."""

import os
import re
import signal
import socket
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path

import pytest
from docs_pages import TUTORIAL, blocks_of
from support import WAIT

VARYING = {
    r"(\d{4}-\d\d-\d\d )?\d\d:\d\d:\d\d(\.\d+)?": "TIME",
    r"\b\d+(\.\d+)?(ms| ?s)\b": "DURATION",
    r"\b[0-9a-f]{24}\b": "ID",
    r" +": " ",  # Columns are as wide as the durations in them.
    r"(?<=interrupted inbox )\d+": "EVENTS",  # The kill may come between a step's end and its agent's.
}
"""What may differ from the page."""


def steady(output):
    for pattern, name in VARYING.items():
        output = re.sub(pattern, name, output)
    return output.strip()


def transcript(block):
    """Each command of a `console` block, with the output that is shown under it."""
    return re.findall(r"^\$ ((?:.*\\\n)*.*)\n((?:(?!\$ ).*\n)*)", block.text, re.MULTILINE)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


class Reader:
    """Types commands into bash, one process for each, and keeps the last background job for `$!`."""

    def __init__(self, cleanup):
        self._cleanup = cleanup
        self._port = free_port()
        path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        self._env = os.environ | {"PATH": path, "no_proxy": "localhost"}
        # Where bytecode is not written, each process would spend most of its time compiling tellask.
        self._env |= {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": str(Path("bytecode").resolve())}
        self._job = None
        self._job_is_starting = False
        self.job_statuses = []

    def follow(self, command, shown):
        command = command.replace("8000", str(self._port))
        if command.endswith("&"):
            assert not shown
            self._start(command.removesuffix("&"))
        elif command.endswith("$!"):
            self._check(command.replace("$!", str(self._job.pid)), shown)
            self.job_statuses.append(self._job.wait(WAIT))
        else:
            self._check(command, shown)

    def _start(self, command):
        job = subprocess.Popen(["bash", "-c", f"exec {command}"], env=self._env, stdin=subprocess.DEVNULL)
        self._job = self._cleanup.enter_context(job)
        self._cleanup.callback(job.kill)
        self._job_is_starting = True

    def _check(self, command, shown):
        """The command after a background job only looks, so it is repeated until the job has come that far."""
        deadline = time.monotonic() + (WAIT if self._job_is_starting else 0)
        self._job_is_starting = False
        expected = (0, steady(shown))
        while (ended := self._run(command)) != expected and time.monotonic() < deadline:
            assert self._job.poll() is None, f"the job ended before `{command}` gave what the page shows: {ended}"
        assert ended == expected, command

    def _run(self, command):
        done = subprocess.run(
            ["bash", "-c", command],
            env=self._env,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=WAIT,
        )
        return done.returncode, steady(done.stdout)


@pytest.mark.slow
def test_a_reader_sees_what_the_tutorial_shows(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with ExitStack() as cleanup:
        reader = Reader(cleanup)
        for block in blocks_of(TUTORIAL):
            if block.file:
                Path(block.file).write_text(block.text, encoding="utf-8")
            elif block.language == "console":
                for command, shown in transcript(block):
                    reader.follow(command, shown)
    killed_run, stopped_server = reader.job_statuses
    assert killed_run == -signal.SIGKILL
    assert stopped_server in (0, -signal.SIGTERM)


def test_each_block_is_followed_but_for_the_install_and_the_real_model():
    first, *followed, last = blocks_of(TUTORIAL)
    assert "pip install" in first.text
    assert "OPENAI_API_KEY" in last.text
    assert [str(block) for block in followed if not (block.file or block.text.startswith("$ "))] == []
    assert all(block.language == "console" for block in followed if not block.file)
