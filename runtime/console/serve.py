"""`tellask serve`: the app under uvicorn."""

import asyncio
import logging
import socket
from collections.abc import Sequence
from functools import partial
from typing import Any

import click

from ...actors.errors import Refused
from ...topology.load.files import load
from ..extras import extra
from ..server.app import App
from ..system import System
from .options import RunOptions

LINGER_SECONDS = 5
"""After the grace period, how long a client that has stopped reading may delay the exit."""


def serve_topologies(
    options: RunOptions, files: Sequence[str], host: str, port: int, reload: bool, **app_options: Any
) -> None:
    with extra("server", "tellask serve"):
        from ..server.guard import is_loopback
        from .reloading import serve_reloading

    if not (is_loopback(host) or app_options["token"] or app_options["public"]):
        raise Refused(
            f"other machines could reach {host or 'every address'}: set $TELLASK_TOKEN or --token, "
            "or give --public to let anyone start and read runs"
        )
    serve = partial(_serve, options, files, host, app_options)
    with _listen(host, port) as listener:
        if reload:
            serve_reloading(serve, listener, files, app_options["grace"] + LINGER_SECONDS)
        else:
            serve(listener)


def _serve(
    options: RunOptions, files: Sequence[str], host: str, app_options: dict[str, Any], listener: socket.socket
) -> None:
    import uvicorn

    topologies = [options.redirected(load(file)) for file in files]
    logging.basicConfig(format="%(levelname)s: %(message)s")

    async def main() -> None:
        deps = await options.make_deps()

        async def same_deps(tenant: None, session: str) -> object:
            return deps

        app = App(
            *topologies,
            system=lambda: System(options.where, cluster=options.cluster, secrets=options.secrets),
            deps=same_deps,
            **app_options,
        )
        config = uvicorn.Config(
            app, lifespan="off", ws="none", log_level="warning", timeout_graceful_shutdown=LINGER_SECONDS
        )
        loop = asyncio.get_running_loop()

        class Server(uvicorn.Server):
            def handle_exit(self, sig: int, frame: object) -> None:
                loop.call_soon_threadsafe(self.drain)

            def drain(self) -> None:
                """Keep listening until the system has closed, so that each stream gets its run's last events."""
                self.force_exit = again = app.system.closed
                app.system.close(0 if again else app_options["grace"]).on_done(
                    lambda: setattr(self, "should_exit", True)
                )

        async with app:
            shown = f"[{host}]" if ":" in host else host
            url, names = f"http://{shown}:{listener.getsockname()[1]}", ", ".join(each.name for each in topologies)
            click.echo(f"serving {names} at {url} (a browser shows its sessions)", err=True)
            await Server(config).serve([listener])

    asyncio.run(main())


def _listen(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family, backlog=2048)
    except OSError as error:
        raise Refused(f"cannot listen on {host} port {port}: {error.strerror}") from None
    # Connections inherit this. asyncio sets it only on sockets that it made, and without it each reply waits 40 ms.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
