import asyncio
import itertools
import socket
import threading

import pytest
import uvicorn
from front_end import FrontEnd, Node
from support import WAIT

import tellask

_numbers = itertools.count()


@pytest.fixture(scope="session")
def node_process():
    holder = []
    yield holder
    for node in holder:
        node.close()


@pytest.fixture
def node(request, node_process):
    if not node_process:
        node_process.append(Node())
    failures = request.session.testsfailed
    yield node_process[0]
    if request.session.testsfailed > failures:  # It may be in the middle of a run.
        node_process.pop().close()


@pytest.fixture(scope="module")
def host():
    """One server on loopback, which has an app under each prefix in `apps`."""
    apps, loop = {}, asyncio.new_event_loop()

    async def dispatch(scope, receive, send):
        prefix = "/" + scope["path"].split("/")[1]
        await apps[prefix]({**scope, "root_path": prefix}, receive, send)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        server = uvicorn.Server(uvicorn.Config(dispatch, log_config=None, ws="none", lifespan="off"))
        thread = threading.Thread(target=loop.run_until_complete, args=(server.serve([listener]),))
        thread.start()
        yield apps, loop, f"http://127.0.0.1:{listener.getsockname()[1]}"
        server.should_exit = True
        thread.join(WAIT)
    loop.close()


@pytest.fixture
def serve(host, node):
    """Serves a topology, and gives a front end for it that also has the `app` and its `system`."""
    apps, loop, url = host

    def serve(topology, model=None, store="memory", hooks=(), clock=None, **options):
        system = tellask.System(store, {"default": model} if model else None, hooks=hooks, clock=clock)
        app = apps[prefix := f"/{next(_numbers)}"] = tellask.App(topology, system=system, a2a=False, grace=0, **options)
        asyncio.run_coroutine_threadsafe(app.__aenter__(), loop).result(WAIT)
        front_end = FrontEnd(node, f"{url}{prefix}/ag-ui")
        front_end.app, front_end.system = app, system
        return front_end

    yield serve
    while apps:
        asyncio.run_coroutine_threadsafe(apps.popitem()[1].__aexit__(), loop).result(WAIT)
