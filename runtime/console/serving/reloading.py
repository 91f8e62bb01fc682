"""`tellask serve --reload`: the server runs in a child process, which is replaced after each edit.

The parent keeps the port, so a request that comes in between waits. A new process is the only sure way to load modules
afresh, and runs go on in it as they do after any restart.
"""

import socket
import sys
from contextlib import suppress
from pathlib import Path

import click
import uvicorn
import watchfiles
from starlette.responses import JSONResponse

from ....actors.errors import Refused
from ....topology.errors import TellaskError
from ..text import inert
from .server import LINGER_SECONDS, Settings, config_of, end_with_parent, serve_here

_NOT_LOADED = {
    "type": "ServiceUnavailable",
    "message": "the last edit cannot be loaded; the server's log has the cause",
}


def serve_reloading(settings: Settings, listener: socket.socket) -> None:
    files = settings.files
    if missing := [file for file in files if not Path(file).is_file()]:
        raise Refused(f"{missing[0]}: there is no such file")
    topologies, is_module = {Path(file).resolve() for file in files}, watchfiles.PythonFilter()
    folders = sorted({Path.cwd().resolve(), *(file.parent for file in topologies)})
    click.echo(
        inert(f"reloading after edits to the topologies, and to .py files in {', '.join(map(str, folders))}"), err=True
    )
    watchfiles.run_process(
        *folders,
        target=_serve_until_replaced,
        args=(settings, listener),
        watch_filter=lambda change, path: Path(path) in topologies or is_module(change, path),
        sigint_timeout=int(settings.app_options["grace"]) + LINGER_SECONDS + 1,
        ignore_permission_denied=True,
    )


def _serve_until_replaced(settings: Settings, listener: socket.socket) -> None:
    # Python takes a compiled module for current if its source has the same size and the same second of change.
    sys.dont_write_bytecode = True
    end_with_parent()
    with suppress(KeyboardInterrupt):
        try:
            serve_here(settings, listener)
        except TellaskError as error:
            click.echo(inert(f"error: {error}\nwaiting for another edit"), err=True)
            refusal = JSONResponse({"error": _NOT_LOADED}, 503, {"Retry-After": "1"})
            uvicorn.Server(config_of(refusal, lifespan="off")).run([listener])
