"""`tellask serve --workers`: replicas on one store behind one port, under uvicorn's supervisor.

They share nothing but the store, as replicas on several machines do. The supervisor replaces one that dies, and the
others resume its runs.
"""

import socket
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import click
from starlette.routing import Router
from starlette.types import Receive, Scope, Send
from uvicorn.config import STARTUP_FAILURE
from uvicorn.supervisors import Multiprocess

from ....actors.errors import Refused
from ...server.app import App
from ...server.metrics.workers import sharing_metrics
from ..report import WRONG_CALL
from .server import Settings, config_of, end_with_parent

HUNG_SECONDS = 60
"""The supervisor replaces a worker that holds the GIL for this long."""


def serve_on_workers(settings: Settings, listener: socket.socket, count: int) -> None:
    if settings.options.is_in_memory:
        raise Refused("workers share their store, so --workers needs a SQLite file or PostgreSQL")
    topologies = settings.load()
    # What is wrong is said once here, and not by each worker.
    settings.options.deps_factory()
    App(*topologies, **settings.app_options)
    with settings.system() as system:
        for topology in topologies:
            system.check(topology)
    if any(model.rpm or model.tpm for topology in topologies for model in topology.models.values()):
        click.echo(f"warning: each of the {count} workers has the whole of a model's rpm and tpm", err=True)
    with TemporaryDirectory(prefix="tellask-") as folder:
        worker = _Worker(settings, Path(folder))
        config = config_of(
            worker, lifespan="on", interface="asgi3", workers=count, timeout_worker_healthcheck=HUNG_SECONDS
        )
        supervisor = _Supervisor(config, [listener])
        settings.announce(topologies)
        supervisor.run()
    if any(process.exitcode == STARTUP_FAILURE for process in supervisor.processes):
        sys.exit(WRONG_CALL)


class _Supervisor(Multiprocess):
    def keep_subprocess_alive(self) -> None:
        for process in self.processes:
            process.child_conn.close()  # Or a worker that dies before it answers a ping is waited for as if it hung.
        super().keep_subprocess_alive()


class _Worker:
    """An ASGI app that can be pickled, since it makes the real one only when its process has started."""

    _app: App

    def __init__(self, settings: Settings, folder: Path) -> None:
        self._settings = settings
        self._folder = folder

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await (Router(lifespan=self._lifespan) if scope["type"] == "lifespan" else self._app)(scope, receive, send)

    @asynccontextmanager
    async def _lifespan(self, host: object) -> AsyncIterator[None]:
        end_with_parent()
        self._app = await self._settings.app(self._settings.load())
        async with self._app, sharing_metrics(self._app._started, self._folder):
            yield
