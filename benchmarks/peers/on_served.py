"""tellask's entities through `tellask serve`, with its defaults, in a process beside the client's.

An ask crosses one socket, where Restate's crosses two, since the handler runs in the server. The server is uvicorn as
the extra `server` installs it, which parses HTTP in Python. The store does what it does when embedded.
"""

import asyncio
import re
import shutil
import subprocess
import sys
import threading
from pathlib import Path

from asking import ask_all
from on_tellask import COUNTER
from servers import client, running
from trial import Record, Trial


async def asks(trial: Trial) -> Record:
    async def ask(key: str) -> int:
        return (await http.call(f"{url}/entities/counter/{key}/ask", {"message": 1}))["output"]

    async def read(key: str) -> int:
        return (await http.call(f"{url}/entities/counter/{key}"))["state"]["count"]

    command = [Path(sys.executable).with_name("tellask"), "serve", COUNTER, "--store", trial.path, "--port", "0"]
    with running(*command, stderr=subprocess.PIPE, text=True) as server:
        line = await asyncio.to_thread(server.stderr.readline)
        if not (found := re.search(r"http://\S+", line)):
            raise SystemExit(f"the server did not start: {line}")
        url = found[0]
        threading.Thread(target=shutil.copyfileobj, args=(server.stderr, sys.stderr), daemon=True).start()
        async with client() as http:
            return await ask_all(trial, ask, read)
