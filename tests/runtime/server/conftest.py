import socket
import threading
from contextlib import ExitStack

import httpx
import pytest
import uvicorn
from support import WAIT


@pytest.fixture
def listen():
    """Serves an ASGI app, and gives a client for it."""
    with ExitStack() as stack:

        def listen(app, **client):
            listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
            listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # Or each reply waits 40 ms.
            server = uvicorn.Server(uvicorn.Config(app, log_config=None, ws="none", timeout_graceful_shutdown=5))
            thread = threading.Thread(target=server.run, args=([listener],))
            thread.start()
            stack.callback(thread.join, WAIT)
            stack.callback(setattr, server, "should_exit", True)
            url = f"http://127.0.0.1:{listener.getsockname()[1]}"
            return stack.enter_context(
                httpx.Client(base_url=url, timeout=WAIT, trust_env=False, verify=False, **client)
            )

        yield listen
