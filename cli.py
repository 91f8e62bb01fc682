"""The `tellask` command. It parses arguments, and leaves the work to the runtime."""

import asyncio
import gc
import json
import math
import shlex
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any, get_args

import click
from click.core import ParameterSource

from .actors.ports.store import Status
from .runtime.batches.wrapping import DEFAULT_CONCURRENCY
from .runtime.bench import measure
from .runtime.console import flags, text
from .runtime.console.answers import Answers, edited_arguments
from .runtime.console.chat.command import run_chat
from .runtime.console.entities import DEFAULT_LIMIT, change_entity, list_entities, show_entity
from .runtime.console.options import GC_THRESHOLD, RunOptions
from .runtime.console.replay import replay_runs
from .runtime.console.report import FAILED, WRONG_CALL
from .runtime.console.run.command import resume_run, start_evaluation, start_run
from .runtime.console.sending import ask_entity, tell_entity
from .runtime.console.serving.command import serve_topologies
from .runtime.console.simulate import simulate_topology
from .runtime.console.store.check import check_store
from .runtime.console.store.copy import copy_and_report
from .runtime.console.store.diff import BRANCHES_SHOWN, print_diff
from .runtime.console.store.log import Selection, print_log
from .runtime.console.store.migrate import migrate_store
from .runtime.console.store.sessions import open_existing, prune_sessions, save_timeline
from .runtime.evaluation.plan import KEYS, Plan
from .runtime.files.outputs import STANDARD_OUTPUT
from .runtime.simulation.search import DEFAULT_SEEDS, seeds_of
from .runtime.starter import write_project
from .topology.check.warnings import warnings_of
from .topology.errors import TellaskError
from .topology.export import drawing
from .topology.export.file_schema import file_schema
from .topology.export.summary import summary_of
from .topology.load.files import load
from .topology.timing import Timing
from .topology.values import NULL


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            raise  # The reader has closed the pipe, and click exits quietly.
        except (TellaskError, OSError) as error:  # An OSError may be a full disk behind standard output.
            click.echo(text.inert(f"error: {flags.secrets_of(ctx).mask(str(error))}"), err=True)
            ctx.exit(WRONG_CALL if isinstance(error, TellaskError) else FAILED)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(package_name="tellask", message="tellask %(version)s")
def main() -> None:
    """Run systems of LLM agents as actors.

    Exit status: 0 completed, 1 failed or cancelled, 2 a wrong call or file, 3 waiting, asleep or paused.
    """
    # A wide run makes many objects and few cycles, so the default thresholds waste time on collections.
    gc.freeze()
    gc.set_threshold(GC_THRESHOLD, 20, 100)
    for stream in (sys.stdout, sys.stderr):
        if reconfigure := getattr(stream, "reconfigure", None):
            # Files and pipes get UTF-8 under any locale, since JSON with Python's escapes in it would not parse.
            reconfigure(encoding=stream.encoding if stream.isatty() else "utf-8", errors="backslashreplace")


@main.command()
@click.argument("file")
@flags.input_options
@click.option("--each", metavar="PATH", help="Run once for each record of a file, and write each result as it comes.")
@flags.concurrency
@click.option("--session", metavar="ID", help="Continue this session, or name a new one.")
@click.option("--request-id", metavar="ID", help="Repeating an id gives the run that it first made.")
@flags.reuse
@flags.run_options
@flags.cluster
@flags.result_options
def run(session: str | None, request_id: str | None, **options: Any) -> None:
    """Run the topology in FILE on INPUT."""
    input = flags.take_input(options)
    sys.exit(start_run(flags.with_checked_output(**options), input, session, request_id))


@main.command()
@click.argument("file")
@click.option("--session", metavar="ID", required=True, help="The session whose last run goes on.")
@click.option("--approve", metavar="ID", multiple=True, help="Let a tool call run. May be repeated.")
@click.option("--args", metavar="JSON", help="The arguments with which the call of --approve runs, as an object.")
@click.option("--deny", metavar="ID", multiple=True, help="Refuse a tool call. May be repeated.")
@click.option("--reason", metavar="TEXT", help="What the model is told about --deny.")
@click.option("--send", metavar="TEXT", multiple=True, help="Send a message. May be repeated.")
@click.option("--to", metavar="AGENT", help="Who gets --send, if several agents could.")
@click.option("--retry-failed", is_flag=True, help="Also rerun failures that a join tolerated, and the steps after.")
@click.option("--each", metavar="PATH", help="Where a batch's records are now, if not where they were.")
@flags.concurrency
@flags.reuse
@click.option("--no-reuse", is_flag=True, help="Stop reusing the session that the run has been reusing.")
@flags.run_options
@flags.cluster
@flags.result_options
def resume(
    session: str,
    approve: tuple[str, ...],
    args: str | None,
    deny: tuple[str, ...],
    reason: str | None,
    send: tuple[str, ...],
    to: str | None,
    retry_failed: bool,
    each: str | None,
    concurrency: int | None,
    no_reuse: bool,
    **options: Any,
) -> None:
    """Go on with a run that is waiting, paused, interrupted or failed, or answer one that is live elsewhere."""
    if (reason and not deny) or (to and not send):
        raise click.UsageError("--reason goes with --deny, and --to with --send")
    if no_reuse and options["reuse"] is not None:
        raise click.UsageError("give --reuse or --no-reuse, not both")
    if args is not None and len(approve) != 1:
        raise click.UsageError("--args goes with one --approve")
    edited = NULL if args is None else edited_arguments(args)
    answers = Answers(
        approve=tuple((id, edited) for id in approve), deny=tuple((id, reason) for id in deny), send=send, to=to
    )
    sys.exit(
        resume_run(
            flags.with_checked_output(**options), session, answers, retry_failed, each, concurrency, no_reuse=no_reuse
        )
    )


@main.command("eval")
@click.argument("file")
@click.argument("each", metavar="CASES")
@click.option("--score", "scorer", metavar="SCORER", help="A MODULE:FUNCTION, or an agent of FILE. [default: equality]")
@click.option("--min-score", metavar="X", type=float, help="Exit with 1 if the mean is below this.")
@click.option("--failed-score", metavar="X", type=float, help="What a case that fails gets. [default: exit with 1]")
@click.option("--baseline", metavar="SESSION", help="An earlier evaluation, to compare with case by case.")
@click.option("--repeat", metavar="N", type=click.IntRange(1, 10**6), default=1, help="Run each case this many times.")
@click.option("--parse-json", type=click.Choice(KEYS), multiple=True, help="Read that text as JSON. May be repeated.")
@flags.file_flags
@flags.concurrency
@click.option("--session", metavar="ID", help="A name for its session, which must be new.")
@flags.reuse
@flags.run_options
@flags.cluster
@click.option("--output", metavar="PATH", help="Where to write the HTML report. [default: eval-SESSION.html]")
@click.option("--quiet", "-q", is_flag=True, help="Show no progress.")
@flags.as_json
def evaluate(each: str, concurrency: int | None, session: str | None, **options: Any) -> None:
    """Run the topology in FILE on the `input` of each of CASES, and score its output against `expected`."""
    if options["output"] in STANDARD_OUTPUT:
        raise click.UsageError("the summary goes to standard output, so --output must name a file")
    asked = {name: options.pop(name) for name in Plan.__struct_fields__ if name in options}
    plan = Plan(cases=flags.take_records(options, each), concurrency=concurrency or DEFAULT_CONCURRENCY, **asked)
    sys.exit(start_evaluation(flags.with_checked_output(**options), plan, session))


@main.command()
@click.argument("file")
@click.option("--session", metavar="ID", help="Continue this session, or name a new one.")
@flags.run_options
@flags.cluster
def chat(session: str | None, **options: Any) -> None:
    """Talk with the topology in FILE. Ctrl-C cancels a turn, and Ctrl-D leaves."""
    sys.exit(run_chat(RunOptions(**options), session))


@main.command()
@flags.message_options
@click.option(
    "--after", metavar="DELAY", callback=flags.duration, help="Deliver it after seconds, or a time such as 3d."
)
@click.option(
    "--at", metavar="TIME", callback=flags.moment, help="Deliver it at a time such as 2030-01-31T09:00+01:00."
)
@click.option("--cron", metavar="LINE", help="Deliver it at each tick of a cron line.")
@click.option("--timezone", metavar="ZONE", help="The time zone of --cron. [default: UTC]")
@click.option("--name", help="Replaces the entity's pending message of this name.")
def tell(**options: Any) -> None:
    """Send MESSAGE to an entity of FILE, and handle the messages that are due."""
    timing = {name: options.pop(name) for name in Timing._fields}
    message = flags.take_message(options)
    sys.exit(tell_entity(RunOptions(**options), message, timing))


@main.command()
@flags.message_options
@click.option("--timeout", metavar="DELAY", callback=flags.duration, help="Stop waiting after seconds, or such as 5m.")
def ask(timeout: float | None, **options: Any) -> None:
    """Send MESSAGE to an entity of FILE, and print its answer."""
    message = flags.take_message(options)
    sys.exit(ask_entity(RunOptions(**options), message, timeout))


@main.command()
@click.argument("file", required=False)
@click.argument("entity", required=False)
@click.argument("key", required=False)
@flags.store
@flags.tenant
@click.option("--after", metavar="SESSION", help="List those that follow this one.")
@click.option("--limit", type=click.IntRange(1, 10**6), help=f"How many to list. [default: {DEFAULT_LIMIT}]")
@click.option("--resend", metavar="ID", help="Queue a failed message again.")
@click.option("--discard", metavar="ID", help="Drop a failed message.")
@click.option("--unschedule", metavar="NAME", help="Remove the pending message of this name.")
@flags.as_json
def entities(
    file: str | None,
    entity: str | None,
    key: str | None,
    store: str | None,
    tenant: str | None,
    after: str | None,
    limit: int | None,
    as_json: bool,
    **changes: str | None,
) -> None:
    """List entities, or with a KEY, show or change one's state and messages. It runs no agent."""
    asked = [(verb, value) for verb, value in changes.items() if value is not None]
    if asked and (key is None or len(asked) > 1 or limit):
        raise click.UsageError("give FILE ENTITY KEY with one of --resend, --discard and --unschedule, and no --limit")
    if key is not None and after is not None:
        raise click.UsageError("--after is for a list, so it takes no KEY")
    with redirect_stdout(sys.stderr):  # Its modules may print.
        topology = None if file is None else load(file)
    with open_existing(store) as system:
        if topology is None or entity is None or key is None:
            list_entities(system, topology, entity, tenant, after or "", limit or DEFAULT_LIMIT, as_json=as_json)
        elif asked:
            change_entity(system._entity(topology, entity, key, tenant), *asked[0], as_json=as_json)
        else:
            show_entity(system, system._entity(topology, entity, key, tenant), limit or DEFAULT_LIMIT, as_json=as_json)


@main.command()
@click.argument("file")
@flags.input_options
@click.option("--seeds", type=click.IntRange(1), help=f"How many schedules to try. [default: {DEFAULT_SEEDS}]")
@click.option("--seed", type=click.IntRange(0), help="Replay only this schedule.")
@click.option("--session", metavar="ID", help="Take the answers of this session's last run, and run nothing for real.")
@click.option(
    "--no-faults", is_flag=True, help="Vary only the schedule: no crashes, failed commits or failed requests."
)
@flags.run_options
@flags.as_json
def simulate(seeds: int | None, seed: int | None, session: str | None, no_faults: bool, **options: Any) -> None:
    """Search for races: run FILE once, then replay its answers under many schedules."""
    if seeds is not None and seed is not None:
        raise click.UsageError("give --seeds to search, or --seed to replay one schedule, not both")
    input = flags.take_input(options)
    if session and (input is not None or options["model"] or options["base_url"]):
        raise click.UsageError("the run that --session names has its input and its answers already")
    sys.exit(simulate_topology(RunOptions(**options), input, session, seeds_of(seeds, seed), faults=not no_faults))


@main.command()
@click.argument("file")
@click.option("--session", metavar="ID", help="Replay this session's runs. With --log, the id that ctx.session gives.")
@click.option("--unfinished", is_flag=True, help="Replay every run of this topology that could still go on.")
@click.option("--log", metavar="PATH", help="Replay what `tellask log --json` wrote. - is standard input.")
@flags.store
@flags.deps
@flags.secret
@flags.as_json
def replay(session: str | None, unfinished: bool, log: str | None, **options: Any) -> None:
    """Run the code of FILE on recorded runs, with no model, tool or step, and exit with 1 if it departs from one."""
    if unfinished == (session is not None or log is not None):
        raise click.UsageError("give one of --session, --unfinished and --log")
    if log is not None and options["store"] is not None:
        raise click.UsageError("--log reads no store, so it takes no --store")
    sys.exit(replay_runs(RunOptions(model=None, base_url=None, **options), session, log))


@main.command()
@click.argument("files", metavar="FILE...", nargs=-1, required=True)
@flags.with_default("--host", default="127.0.0.1", help="Any but loopback needs a token, or --public.")
@flags.with_default("--port", type=click.IntRange(0, 65535), default=8000, help="0 picks a free one.")
@click.option("--token", envvar="TELLASK_TOKEN", help="The bearer token that clients need. [default: $TELLASK_TOKEN]")
@click.option("--public", is_flag=True, help="Let anyone who reaches the address start and read runs.")
@click.option("--a2a/--no-a2a", default=None, help="Serve A2A too. [default: if that extra is installed]")
@click.option("--url", help="The server's address as clients see it, for the agent card.")
@click.option("--accept", metavar="TYPE", multiple=True, help="A media type of files that A2A clients may send.")
@flags.with_default("--max-body-bytes", type=click.IntRange(1), default=16 << 20, help="Or else 413.")
@flags.with_default("--max-live-runs", type=click.IntRange(1), default=1000, help="Or else 429.")
@flags.with_default("--max-resuming", type=click.IntRange(0), default=100, help="Interrupted runs, at a time.")
@flags.with_default("--grace", type=click.FloatRange(0, 86400), default=20, help="Seconds to drain on SIGTERM.")
@flags.with_default("--workers", type=click.IntRange(1, 1024), default=1, help="Processes behind the one port.")
@click.option("--reload", is_flag=True, help="Restart after an edit to a topology or a module, for development.")
@flags.run_options
@flags.cluster
def serve(files: tuple[str, ...], **options: Any) -> None:
    """Serve the topologies in these files over HTTP, and resume their interrupted runs."""
    if options["public"] and options["token"] is not None:
        inherited = click.get_current_context().get_parameter_source("token") is ParameterSource.ENVIRONMENT
        token, remedy = ("$TELLASK_TOKEN", "unset it") if inherited else ("--token", "drop it")
        raise click.UsageError(f"--public lets anyone call, and {token} only some; {remedy}, or drop --public")
    if options["reload"] and options["workers"] > 1:
        raise click.UsageError("give --reload or --workers, not both")
    shared = {key: options.pop(key) for key in ("store", "model", "base_url", "deps", "cluster", "secret")}
    serve_topologies(RunOptions(file=files[0], **shared), files, **options)


@main.command()
@click.argument("session", required=False)
@flags.store
@click.option("--branch", metavar="PATH", multiple=True, help="Only this branch and all under it. May be repeated.")
@click.option("--kind", metavar="KIND", multiple=True, help="Only events of this kind. May be repeated.")
@click.option("--follow", "-f", is_flag=True, help="Then wait for new events, until Ctrl-C.")
@click.option(
    "--check", is_flag=True, help="Verify SESSION, or else the whole store, and exit with 1 if it is damaged."
)
@flags.as_json
def log(
    session: str | None,
    store: str | None,
    branch: tuple[str, ...],
    kind: tuple[str, ...],
    follow: bool,
    check: bool,
    as_json: bool,
) -> None:
    """Print a session's events, one a line. SESSION defaults to the latest.

    In --branch and --kind, * stands for any text.
    """
    if check:
        if follow:
            raise click.UsageError("give --check or --follow, not both")
        if branch or kind:
            raise click.UsageError("--check reads the whole log, so it takes no --branch or --kind")
        sys.exit(0 if check_store(store, session, as_json=as_json) else FAILED)
    print_log(store, session, Selection(branch, kind), follow=follow, as_json=as_json)


@main.command()
@click.argument("a")
@click.argument("b")
@flags.store
@click.option("--branch", metavar="PATH", multiple=True, help="Only this branch and all under it. May be repeated.")
@click.option("--limit", type=click.IntRange(1), help=f"How many items of a map to show. [default: {BRANCHES_SHOWN}]")
@flags.as_json
def diff(a: str, b: str, store: str | None, branch: tuple[str, ...], limit: int | None, as_json: bool) -> None:
    """Show where the prompts, outputs, state and cost of the sessions A and B differ, and exit with 1 if they do."""
    if limit and as_json:
        raise click.UsageError("--json gives every difference, so it takes no --limit")
    sys.exit(FAILED if print_diff(store, a, b, Selection(branch), limit or BRANCHES_SHOWN, as_json=as_json) else 0)


@main.command()
@flags.store
@click.option("--status", type=click.Choice(get_args(Status)), help="Only those whose last run has this status.")
@click.option("--prefix", default="", help="Only those whose id starts with this.")
@click.option("--prune", metavar="AGE", help="Delete those that are finished and older than an age such as 30d.")
@click.option("--limit", type=click.IntRange(1), help="Only this many, which is quick in a store of any size.")
@flags.as_json
def sessions(
    store: str | None, status: Status | None, prefix: str, prune: str | None, limit: int | None, as_json: bool
) -> None:
    """List the store's sessions, latest first."""
    if limit and prune is not None:
        raise click.UsageError("--limit is for listing, and cannot go with --prune")
    with open_existing(store) as system:
        if prune is not None:
            deleted = prune_sessions(system, prune, status, prefix)
            click.echo(text.json_line({"deleted": deleted}) if as_json else f"sessions deleted: {len(deleted):,}")
        else:
            found = system.sessions(status, prefix, limit=limit).get()
            click.echo(text.json_line(found) if as_json else text.session_table(found))


@main.command()
@click.argument("session")
@flags.store
def cancel(session: str, store: str | None) -> None:
    """Cancel a session's last run, also if another process is running it."""
    with open_existing(store) as system:
        system.cancel(session).get()
        click.echo(f"the last run of {session} is {system.status(session).get().status}")


@main.command()
@flags.store
def migrate(store: str | None) -> None:
    """Bring the store to the current format. Stop the processes of older releases first."""
    click.echo(text.inert(migrate_store(store)))


@main.command()
@click.option("--from", "source", metavar="STORE", required=True, help="A SQLite file or a postgresql:// URL.")
@click.option("--to", "target", metavar="STORE", required=True, help="Another, which is empty or does not exist yet.")
@flags.as_json
def copy(source: str, target: str, as_json: bool) -> None:
    """Copy all sessions and mailboxes to another store. Stop every process that uses either one first."""
    copy_and_report(source, target, as_json=as_json)


@main.command()
@click.argument("files", metavar="FILE...", nargs=-1, required=True)
def check(files: tuple[str, ...]) -> None:
    """Report every mistake in topology files that can be known before a run."""
    faults = []
    for file in files:
        try:
            topology = load(file)
            for warning in warnings_of(topology):
                click.echo(text.inert(f"{file}: warning: {warning}"), err=True)
            click.echo(text.inert(f"{file}: ok, {summary_of(topology)}"))
        except TellaskError as error:
            faults.append(str(error))
    if faults:
        click.echo(text.inert("\n".join(faults)), err=True)
        sys.exit(WRONG_CALL)


@main.command()
@click.argument("file")
@flags.with_default("--format", "form", type=click.Choice(["mermaid", "dot"]), default="mermaid")
def graph(file: str, form: str) -> None:
    """Draw the topology in FILE."""
    with redirect_stdout(sys.stderr):  # Its modules may print.
        topology = load(file)
    click.echo(drawing.mermaid(topology) if form == "mermaid" else drawing.dot(topology))


@main.command()
@click.argument("session", required=False)
@flags.store
@click.option("--output", "-o", metavar="PATH", help="Where to write it, or - to print it. [default: SESSION.html]")
def show(session: str | None, store: str | None, output: str | None) -> None:
    """Write a session's timeline as one HTML file. SESSION defaults to the latest."""
    save_timeline(store, session, output)


@main.command()
@click.argument("folder", type=click.Path(file_okay=False, path_type=Path), default=".")
def init(folder: Path) -> None:
    """Write a small project that runs at once, with its tests, into FOLDER."""
    lines = [f"wrote {', '.join(write_project(folder))}", "", "Try:"]
    lines += [] if folder == Path() else [f"  cd {shlex.quote(str(folder))}"]
    lines += ["  tellask run topology.yaml --input-file tickets.csv", "  tellask show"]
    lines += ["  tellask eval topology.yaml cases.jsonl", "  pytest"]
    click.echo(text.inert("\n".join(lines)))


@main.command()
def schema() -> None:
    """Print the JSON Schema of topology files, for an editor."""
    click.echo(json.dumps(file_schema(), indent=2))


@main.command()
@flags.with_default("--width", type=click.IntRange(1), default=1000, help="Agents that run at once.")
@flags.with_default("--steps", type=click.IntRange(1), default=10, help="Appends for each agent.")
@click.option("--latency", type=click.FloatRange(0, 3600), default=0.0, help="Seconds that each step first sleeps.")
@flags.with_default("--store", type=click.Choice(["memory", "sqlite"]), default="sqlite")
@flags.as_json
def bench(as_json: bool, **work: Any) -> None:
    """Measure a fan-out in which every append is acknowledged."""
    if math.isnan(work["latency"]):  # NaN passes any range check.
        raise click.BadParameter("it must be a number of seconds", param_hint="--latency")
    measurement = asyncio.run(measure(**work))
    click.echo(text.json_line(measurement) if as_json else str(measurement))
