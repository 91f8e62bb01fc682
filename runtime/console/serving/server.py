"""The app that the command's options describe, and serving it in this process."""

import asyncio
import logging
import multiprocessing
import signal
import socket
import threading
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import click
import uvicorn

from ....topology.load.files import load
from ....topology.topology import Topology
from ...server.app import App
from ...system import System
from ..options import GC_THRESHOLD, RunOptions

LINGER_SECONDS = 5
"""After the grace period, how long a client that has stopped reading may delay the exit."""

config_of = partial(uvicorn.Config, ws="none", log_level="warning", timeout_graceful_shutdown=LINGER_SECONDS)


class Settings(NamedTuple):
    """It can be pickled, for a child process."""

    options: RunOptions
    files: Sequence[str]
    url: str
    app_options: dict[str, Any]

    def load(self) -> list[Topology]:
        return [self.options.redirected(load(file)) for file in self.files]

    def system(self) -> System:
        options = self.options
        return System(options.where, cluster=options.cluster, secrets=options.secrets, gc_threshold=GC_THRESHOLD)

    async def app(self, topologies: Sequence[Topology]) -> App:
        logging.basicConfig(format="%(levelname)s: %(message)s")
        deps = await self.options.make_deps()

        async def same_deps(tenant: None, session: str) -> object:
            return deps

        return App(*topologies, system=self.system, deps=same_deps, **self.app_options)

    def announce(self, topologies: Sequence[Topology]) -> None:
        names = ", ".join(each.name for each in topologies)
        click.echo(f"serving {names} at {self.url} (a browser shows its sessions)", err=True)


def serve_here(settings: Settings, listener: socket.socket) -> None:
    asyncio.run(_serve(settings, settings.load(), listener))


async def _serve(settings: Settings, topologies: Sequence[Topology], listener: socket.socket) -> None:
    app, loop = await settings.app(topologies), asyncio.get_running_loop()

    class Server(uvicorn.Server):
        def handle_exit(self, sig: int, frame: object) -> None:
            loop.call_soon_threadsafe(self.drain)

        def drain(self) -> None:
            """Keep listening until the system has closed, so that each stream gets its run's last events."""
            self.force_exit = again = app.system.closed
            closed = app.system.close(0 if again else settings.app_options["grace"])
            closed.on_done(lambda: setattr(self, "should_exit", True))

    async with app:
        settings.announce(topologies)
        await Server(config_of(app, lifespan="off")).serve([listener])


def end_with_parent() -> None:
    """A child of a killed parent would keep the port."""

    def wait() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            signal.raise_signal(signal.SIGTERM)

    threading.Thread(target=wait, daemon=True).start()
