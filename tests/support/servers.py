"""Real server processes on loopback, and a reader of server-sent events."""

import json
import os
import queue
import re
import signal
import subprocess
import sys
import threading
from pathlib import Path

import httpx

from support import WAIT

PROGRAM = Path(sys.executable).with_name("tellask")


class Server:
    """`tellask serve` with these arguments, on a free port. `http` is a client for it, and `log` what it has said."""

    def __init__(self, *arguments, cwd, env=None, command=(PROGRAM, "serve"), port=0):
        self.process = subprocess.Popen(
            [*command, *map(str, arguments), "--port", str(port)],
            cwd=cwd,
            env=os.environ | (env or {}),
            stderr=subprocess.PIPE,
            text=True,
        )
        self._lines = []
        for line in self.process.stderr:
            self._lines.append(line)
            if found := re.search(r"http://[\w.]+:(\d+)", line):
                break
        else:
            self.process.wait(WAIT)
            raise AssertionError(f"the server did not start:\n{self.log}")
        self.port = int(found[1])
        self.url = f"http://127.0.0.1:{self.port}"
        self.http = self.new_client()
        self._unseen = queue.SimpleQueue()
        self._reader = threading.Thread(target=self._read)
        self._reader.start()

    def new_client(self):
        return httpx.Client(base_url=self.url, timeout=WAIT, trust_env=False, verify=False)

    def _read(self):
        for line in self.process.stderr:
            self._lines.append(line)
            self._unseen.put(line)

    def until(self, text):
        """Wait for the next line of its log that has this text."""
        while text not in self._unseen.get(timeout=WAIT):
            pass

    @property
    def log(self):
        return "".join(self._lines)

    def stop(self, number=signal.SIGKILL):
        """Signal it, and give its exit status."""
        self.process.send_signal(number)
        return self.ended()

    def ended(self):
        status = self.process.wait(WAIT)
        self._reader.join(WAIT)
        return status

    def __enter__(self):
        return self

    def __exit__(self, *exc_info):
        self.stop()
        self.process.stderr.close()
        self.http.close()


def sse(response):
    """Each event of a streamed response, as its id (or None) and its JSON."""
    id = None
    for line in response.iter_lines():
        if line.startswith("id: "):
            id = int(line[4:])
        elif line.startswith("data: "):
            yield id, json.loads(line[6:])
            id = None
