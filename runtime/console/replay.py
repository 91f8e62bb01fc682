"""`tellask replay`: runs a topology's code on recorded runs, and prints where it departs from them."""

import asyncio
from contextlib import nullcontext

import click

from ...topology.load.files import load
from ..replay.findings import Finding
from ..replay.replayer import Replayer
from .options import RunOptions
from .report import COMPLETED, FAILED, stdout_for_the_result
from .simulate import kept_running
from .store.sessions import open_existing
from .text import inert, json_line


def replay_runs(options: RunOptions, session: str | None, log: str | None) -> int:
    """With neither a session nor a log, every run that could still go on."""
    with stdout_for_the_result() as out, asyncio.Runner() as runner:

        def show(finding: Finding | None) -> None:
            if finding and not options.as_json:
                click.echo(inert(str(finding)), out)

        replayer = Replayer(load(options.file), runner.run(options.make_deps()), show, options.secrets)
        with kept_running(runner.get_loop()) if options.deps else nullcontext():
            if log is not None:
                replayer.replay_log(log, session)
            else:
                with open_existing(options.store) as system:
                    replayer.replay_unfinished(system) if session is None else replayer.replay_session(system, session)
        replayed = replayer.replayed
        click.echo(json_line(replayed) if options.as_json else inert(str(replayed)), out)
        return FAILED if replayed.findings else COMPLETED
