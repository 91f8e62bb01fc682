"""`tellask simulate`: makes one real run, stored so that replaying a seed costs nothing, and searches schedules."""

import asyncio
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext

import click
from msgspec.structs import replace

from ...topology.load.files import load
from ..simulation.reach import Reach, read_reach
from ..simulation.real_run import run_to_horizon, start_real_run
from ..simulation.search import NOTHING_COMPARED, Divergence, search
from ..virtual_clock import VirtualClock
from .options import RunOptions
from .report import COMPLETED, FAILED, stdout_for_the_result
from .text import inert, json_line


def simulate_topology(
    options: RunOptions, input: object, session: str | None, seeds: Sequence[int], *, faults: bool
) -> int:
    with stdout_for_the_result() as out, asyncio.Runner() as runner:
        topology = load(options.file)

        # Its messages must not reach the entities in the user's store.
        if session is None and topology.entities:
            options = replace(options, store="memory")

        async def record() -> tuple[Reach, object]:
            deps = await options.make_deps()
            clock = VirtualClock() if options.is_in_memory else None
            async with options.system(topology, create=session is None, clock=clock) as system:
                if session:
                    result = await system.status(session)
                else:
                    run = start_real_run(system, topology, input, deps=deps)
                    result = await (asyncio.to_thread(run_to_horizon, system, clock, run) if clock else run.result())
                return await asyncio.to_thread(read_reach, system, result, is_alone=not session), deps

        reach, deps = runner.run(record())
        result = reach.result
        cause = f" ({result.error})" if result.error else ""
        click.echo(inert(f"the recorded run is {result.status}{cause}; session {result.session}"), err=True)
        summary: dict[str, object] = {"session": result.session, "status": result.status, "divergence": None}
        try:
            with (
                kept_running(runner.get_loop()) if options.deps else nullcontext(),
                click.progressbar(length=len(seeds), file=sys.stderr, hidden=not sys.stderr.isatty()) as bar,
            ):
                report = search(
                    topology,
                    reach,
                    seeds,
                    faults=faults,
                    deps=deps,
                    secrets=options.secrets,
                    progress=lambda: bar.update(1),
                )
        except Divergence as found:
            where = {"seed": found.seed, "branch": found.branch, "event": found.event}
            where |= {"entity": found.entity} if found.entity else {}
            summary["divergence"] = {**where, "message": str(found)}
            click.echo(json_line(summary) if options.as_json else inert(str(found)), out)
            if not options.is_in_memory:
                more = ["--seed", str(found.seed), *([] if faults else ["--no-faults"])]
                command = replace(options, model=None, base_url=None).command("simulate", result.session, *more)
                click.echo(inert(f"To replay it: {command}"), err=True)
            return FAILED
        summary |= {"schedules": report.schedules, "compared": report.compared, "faults": report.faults}
        summary |= {"entities": report.entities, "undelivered": report.undelivered} if report.entities else {}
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
