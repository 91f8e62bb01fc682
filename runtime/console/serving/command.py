"""`tellask serve`: checks its options, takes the port, and runs the server in one of three ways."""

import socket
from collections.abc import Sequence
from typing import Any

from ....actors.errors import Refused
from ...extras import extra
from ..options import RunOptions


def serve_topologies(
    options: RunOptions, files: Sequence[str], host: str, port: int, reload: bool, workers: int, **app_options: Any
) -> None:
    with extra("server", "tellask serve"):
        from ...server.guard import is_loopback
        from .reloading import serve_reloading
        from .server import Settings, serve_here
        from .workers import serve_on_workers

    if not (is_loopback(host) or app_options["token"] or app_options["public"]):
        raise Refused(
            f"other machines could reach {host or 'every address'}: set $TELLASK_TOKEN or --token, "
            "or give --public to let anyone start and read runs"
        )
    with _listen(host, port) as listener:
        url = f"http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}"
        settings = Settings(options, files, url, app_options)
        if workers > 1:
            serve_on_workers(settings, listener, workers)
        else:
            (serve_reloading if reload else serve_here)(settings, listener)


def _listen(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family, backlog=2048)
    except OSError as error:
        raise Refused(f"cannot listen on {host} port {port}: {error.strerror}") from None
    # Connections inherit this. asyncio sets it only on sockets that it made, and without it each reply waits 40 ms.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
