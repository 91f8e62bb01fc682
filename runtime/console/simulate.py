"""`tellask simulate`: makes one real run, stored so that replaying a seed costs nothing, and searches schedules."""

import asyncio
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext

import click
from msgspec.structs import replace

from ...actors.log.events import Event
from ...actors.log.result import Result
from ...topology.load.files import load
from ..simulation.search import NOTHING_COMPARED, Divergence, search
from .options import RunOptions
from .report import COMPLETED, FAILED, stdout_for_the_result
from .text import inert, json_line


def simulate_topology(
    options: RunOptions, input: object, session: str | None, seeds: Sequence[int], *, faults: bool
) -> int:
    with stdout_for_the_result() as out, asyncio.Runner() as runner:
        topology = load(options.file)

        async def record() -> tuple[Result, list[Event], object]:
            deps = await options.make_deps()
            async with options.system(topology, create=session is None) as system:
                stop = system.status(session) if session else system.start(topology, input, deps=deps).result()
                result = await stop
                return result, await system.events(result.session), deps

        result, log, deps = runner.run(record())
        cause = f" ({result.error})" if result.error else ""
        click.echo(inert(f"the recorded run is {result.status}{cause}; session {result.session}"), err=True)
        summary: dict[str, object] = {"session": result.session, "status": result.status, "divergence": None}
        try:
            with (
                kept_running(runner.get_loop()) if options.deps else nullcontext(),
                click.progressbar(length=len(seeds), file=sys.stderr, hidden=not sys.stderr.isatty()) as bar,
            ):
                report = search(topology, result, log, seeds, faults=faults, deps=deps, progress=lambda: bar.update(1))
        except Divergence as found:
            where = {"seed": found.seed, "branch": found.branch, "event": found.event}
            summary["divergence"] = {**where, "message": str(found)}
            click.echo(json_line(summary) if options.as_json else inert(str(found)), out)
            if not options.is_in_memory:
                more = ["--seed", str(found.seed), *([] if faults else ["--no-faults"])]
                command = replace(options, model=None, base_url=None).command("simulate", result.session, *more)
                click.echo(inert(f"To replay it: {command}"), err=True)
            return FAILED
        summary |= {"schedules": report.schedules, "compared": report.compared, "faults": report.faults}
        click.echo(json_line(summary) if options.as_json else str(report), out)
        if options.as_json and not report.compared:
            click.echo(NOTHING_COMPARED, err=True)
        # A recorded run that failed covers little of the topology, so finding no race in it is not a success.
        return FAILED if result.status == "failed" else COMPLETED


@contextmanager
def kept_running(loop: asyncio.AbstractEventLoop) -> Iterator[None]:
    """The deps were made on this loop, and may have work on it. The search keeps the main thread, for Ctrl-C."""
    thread = threading.Thread(target=loop.run_forever, name="deps-loop", daemon=True)
    thread.start()
    try:
        yield
    finally:
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
