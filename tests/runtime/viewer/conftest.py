import socket
import threading
from contextlib import ExitStack

import pytest
import uvicorn
from fastapi import FastAPI
from support import WAIT, events
from support.chromium import browser as browser
from support.chromium import page as page

from tellask.runtime.viewer.page import saved_page


@pytest.fixture
def show(page, system, tmp_path):
    """Opens a session's file, or one with the given log."""

    def show(session="s", log=None):
        path = tmp_path / "page.html"
        path.write_bytes(saved_page(session, log or events(system, session)))
        page.goto(path.as_uri())

    return show


@pytest.fixture
def serve():
    """Mounts an app under a prefix, and gives its address with no slash at the end."""
    with ExitStack() as stack:

        def serve(agents, host=None):
            if host is None:
                host = FastAPI(lifespan=agents.lifespan)
                host.mount("/agents", agents)
            started = threading.Event()

            class Announcing(uvicorn.Server):
                async def startup(self, sockets=None):
                    await super().startup(sockets)
                    started.set()

            listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
            listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # Or each reply waits 40 ms.
            server = Announcing(uvicorn.Config(host, log_config=None, ws="none"))
            thread = threading.Thread(target=server.run, args=([listener],))
            thread.start()
            stack.callback(thread.join, WAIT)
            stack.callback(setattr, server, "should_exit", True)
            assert started.wait(WAIT)
            stack.callback(agents.drain)
            return f"http://127.0.0.1:{listener.getsockname()[1]}/agents"

        yield serve
