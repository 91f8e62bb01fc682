"""Restate's virtual objects: its server, a Python handler on granian, and a client, as three processes.

An ask crosses two sockets, from the client to the server and from there to the handler. The server syncs its log
before it answers, and is written in Rust, so it uses the second core. It is helped by restate.toml: it has one
partition, keeps no journal of a finished call, and gathers no statistics.
"""

import json
import subprocess
import sys
from contextlib import closing
from pathlib import Path

from asking import ask_all
from servers import Client, running
from trial import Record, Trial

HERE = Path(__file__).parent
# The namespace is the trial's own, so these ports are free.
INGRESS_PORT, ADMIN_PORT, HANDLER_PORT = 8080, 9070, "9080"
GRANIAN = ["--interface", "asginl", "--http", "2", "--loop", "uvloop", "--no-ws", "--log-level", "warning"]


async def asks(trial: Trial) -> Record:
    async def ask(key: str) -> int:
        return await http.call(f"/counter/{key}/add", 1)

    async def read(key: str) -> int:
        return await http.call(f"/counter/{key}/read")

    _require_only_loopback()
    [server] = Path(sys.prefix).glob("node_modules/@restatedev/restate-server-*/bin/restate-server")
    data = Path(trial.path).with_suffix("")
    with (
        running(sys.executable, "-m", "granian", *GRANIAN, "--port", HANDLER_PORT, "counter_restate:app", cwd=HERE),
        running(server, "--no-logo", "--config-file", HERE / "restate.toml", "--base-dir", data),
        closing(Client(ADMIN_PORT)) as admin,
        closing(Client(INGRESS_PORT)) as http,
    ):
        await admin.call_when_up("/deployments", {"uri": f"http://127.0.0.1:{HANDLER_PORT}"})
        await http.call_when_up("/counter/first/add", 1)
        return await ask_all(trial, ask, read)


def _require_only_loopback() -> None:
    links = json.loads(subprocess.check_output(["ip", "-json", "link", "show", "up"]))
    if [link["ifname"] for link in links if link] != ["lo"]:
        raise SystemExit("Restate is run only in a network namespace that has nothing but loopback; see .ci/offline")
