"""The `tellask` command. It parses arguments, and leaves the work to the runtime."""

import asyncio
import functools
import gc
import json
import math
import shlex
import sys
from collections.abc import Callable
from contextlib import redirect_stdout, suppress
from datetime import datetime
from pathlib import Path
from typing import Any, TypeVar, get_args

import click
import msgspec
from click.core import ParameterSource

from .actors.ports.store import Status
from .runtime.batches.input_file import InputFile
from .runtime.batches.wrapping import DEFAULT_CONCURRENCY, BatchInput
from .runtime.bench import measure
from .runtime.console import text
from .runtime.console.answers import Answers
from .runtime.console.chat.command import run_chat
from .runtime.console.check_store import check_store
from .runtime.console.copy import copy_and_report
from .runtime.console.entities import DEFAULT_LIMIT, change_entity, list_entities, show_entity
from .runtime.console.foreground import resume_run, start_evaluation, start_run
from .runtime.console.log import Selection, print_log
from .runtime.console.migrate import migrate_store
from .runtime.console.options import RunOptions
from .runtime.console.replay import replay_runs
from .runtime.console.report import FAILED, WRONG_CALL
from .runtime.console.sending import Outgoing, ask_entity, tell_entity
from .runtime.console.serve import serve_topologies
from .runtime.console.sessions import open_existing, prune_sessions, save_timeline
from .runtime.console.simulate import simulate_topology
from .runtime.diff.command import BRANCHES_SHOWN, print_diff
from .runtime.evaluation.plan import KEYS, Plan
from .runtime.files.inputs import Form, read_input
from .runtime.files.outputs import STANDARD_OUTPUT, require_writable
from .runtime.files.tables import Layout
from .runtime.simulation.search import DEFAULT_SEEDS, seeds_of
from .runtime.starter import write_project
from .topology.check.warnings import warnings_of
from .topology.durations import seconds_of
from .topology.errors import TellaskError
from .topology.export import drawing
from .topology.export.file_schema import file_schema
from .topology.export.summary import summary_of
from .topology.load.files import load
from .topology.timing import Timing

F = TypeVar("F", bound=Callable[..., Any])

_store = click.option(
    "--store",
    help="A SQLite file, a postgresql:// URL, or 'memory'. [default: $TELLASK_STORE, or .tellask/sessions.db]",
)
_deps = click.option("--deps", metavar="MODULE:FACTORY", help="A function whose result agents get as ctx.deps.")
_option_with_default = functools.partial(click.option, show_default=True)
_json = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


def _options(*options: Callable[[Any], Any]) -> Callable[[F], F]:
    return lambda command: functools.reduce(lambda inner, option: option(inner), reversed(options), command)


def _with_checked_output(output: str | None, **given: Any) -> RunOptions:
    options = RunOptions(output=None if output in STANDARD_OUTPUT else output, **given)
    if options.output is not None:
        require_writable(options.output, options.where)
    return options


_run_options = _options(
    _store,
    click.option("--model", metavar="PROVIDER/NAME", help="Replaces every model: openai/, anthropic/ or ollama/."),
    click.option("--base-url", metavar="URL", help="Where the models are served."),
    _deps,
)
_cluster = click.option("--cluster", metavar="ADDRESS", help="The Ray cluster for agents with `placement: ray`.")
_reuse = click.option("--reuse", metavar="SESSION", help="Answer the model requests that it has had from its log.")


def _encoding(ctx: click.Context, param: click.Parameter, value: str | None) -> str | None:
    try:
        if value is not None:
            b"\xff".decode(value, "replace")
    except (LookupError, ValueError):
        raise click.BadParameter("expected a name such as utf-8, cp1251, iso-8859-2, shift-jis or gbk") from None
    return value


def _delimiter(ctx: click.Context, param: click.Parameter, value: str | None) -> str | None:
    if value in ("tab", "\\t"):
        return "\t"
    if value is not None and (len(value) != 1 or value in '"\r\n'):
        raise click.BadParameter("expected tab, or one character that is no quote or line end")
    return value


_file_flags = _options(
    click.option("--input-format", type=click.Choice(get_args(Form)), help="The file's form, whatever its ending."),
    click.option("--encoding", metavar="NAME", callback=_encoding, help="Its encoding, such as cp1251."),
    click.option("--delimiter", metavar="CHAR", callback=_delimiter, help="What separates a table's cells, or 'tab'."),
    click.option("--header-line", metavar="N", type=click.IntRange(1), help="The line that names a table's columns."),
    click.option("--no-header", is_flag=True, help="A table's first row is a record too."),
    click.option("--sheet", metavar="NAME", help="The sheet of a workbook. [default: the first]"),
)
_input_flags = _options(
    click.option("--input-json", metavar="JSON", help="The input as a JSON value, in place of the text argument."),
    click.option("--input-file", metavar="PATH", help="The input from a file, by its ending. - is standard input."),
    _file_flags,
)
_input_options = _options(click.argument("input", required=False), _input_flags)
_concurrency = click.option(
    "--concurrency",
    metavar="N",
    type=click.IntRange(1, 10**6),
    help=f"How many records, or cases, run at a time. [default: {DEFAULT_CONCURRENCY}]",
)
_tenant = click.option("--tenant", metavar="NAME", help="The tenant whose entities are meant.")
_message_options = _options(
    *map(click.argument, ("file", "entity", "key")),
    click.argument("input", metavar="[MESSAGE]", required=False),
    _input_flags,
    click.option("--no-deliver", is_flag=True, help="Only send it, for another process to handle."),
    click.option("--request-id", metavar="ID", help="Repeating an id sends nothing, and reports on the first message."),
    _tenant,
    _run_options,
    _cluster,
    _json,
)
_result_options = _options(
    click.option("--output", metavar="PATH", help="Write the output there: .json, .jsonl or .csv."),
    click.option("--quiet", "-q", is_flag=True, help="Show no progress."),
    _json,
)


def _note(note: str) -> None:
    click.echo(text.inert(note), err=True)


def _take_input(options: dict[str, Any], argument: str = "INPUT") -> object:
    """Remove the input's options, and give the value that they name."""
    words, as_json, file, form = (options.pop(f"input{end}", None) for end in ("", "_json", "_file", "_format"))
    if [words, as_json, file].count(None) < 2:
        raise click.UsageError(f"give only one of {argument}, --input-json and --input-file")
    each, concurrency = options.pop("each", None), options.pop("concurrency", None)
    if each is not None and [words, as_json, file].count(None) < 3:
        raise click.UsageError(f"--each takes the place of {argument}, --input-json and --input-file")
    if concurrency and each is None:
        raise click.UsageError("--concurrency goes with --each")
    encoding, layout = options.pop("encoding"), {name: options.pop(name) for name in Layout.__struct_fields__}
    if layout["no_header"] and layout["header_line"]:
        raise click.UsageError("give --header-line or --no-header, not both")
    if each is not None:
        records = InputFile.examine(each, form, encoding, Layout(**layout), _note)
        return BatchInput(records, concurrency or DEFAULT_CONCURRENCY)
    if file is not None:
        quiet = options.get("quiet", False)
        return read_input(file, form, _note, encoding=encoding, layout=Layout(**layout), quiet=quiet)
    for name, value in {"input_format": form, "encoding": encoding, **layout}.items():
        if value:
            raise click.UsageError(f"--{name.replace('_', '-')} goes with --input-file")
    try:
        return words if as_json is None else msgspec.json.decode(as_json)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise click.BadParameter(str(error), param_hint="--input-json") from None


def _take_message(options: dict[str, Any]) -> Outgoing:
    if options["no_deliver"] and any(options[name] for name in ("deps", "model", "base_url", "cluster")):
        raise click.UsageError("--no-deliver runs no agent, so it takes no --deps, --model, --base-url or --cluster")
    where = {name: options.pop(name) for name in ("entity", "key", "tenant", "request_id", "no_deliver")}
    return Outgoing(data=_take_input(options, "MESSAGE"), **where)


def _duration(ctx: click.Context, param: click.Parameter, value: str | None) -> float | None:
    if value is None:
        return None
    with suppress(ValueError):
        return float(value)
    try:
        return seconds_of(value)
    except ValueError as error:
        raise click.BadParameter(str(error)) from None


def _moment(ctx: click.Context, param: click.Parameter, value: str | None) -> datetime | None:
    if value is None:
        return None
    with suppress(ValueError):
        if (moment := datetime.fromisoformat(value)).tzinfo:
            return moment
    raise click.BadParameter("expected a time with its offset, such as 2030-01-31T09:00+01:00 or 2030-01-31T08:00Z")


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            raise  # The reader has closed the pipe, and click exits quietly.
        except (TellaskError, OSError) as error:  # An OSError may be a full disk behind standard output.
            click.echo(text.inert(f"error: {error}"), err=True)
            ctx.exit(WRONG_CALL if isinstance(error, TellaskError) else FAILED)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(package_name="tellask", message="tellask %(version)s")
def main() -> None:
    """Run systems of LLM agents as actors.

    Exit status: 0 completed, 1 failed or cancelled, 2 a wrong call or file, 3 waiting, asleep or paused.
    """
    # A wide run makes many objects and few cycles, so the default thresholds waste time on collections.
    gc.freeze()
    gc.set_threshold(100_000, 20, 100)
    for stream in (sys.stdout, sys.stderr):
        if reconfigure := getattr(stream, "reconfigure", None):
            # Files and pipes get UTF-8 under any locale, since JSON with Python's escapes in it would not parse.
            reconfigure(encoding=stream.encoding if stream.isatty() else "utf-8", errors="backslashreplace")


@main.command()
@click.argument("file")
@_input_options
@click.option("--each", metavar="PATH", help="Run once for each record of a file, and write each result as it comes.")
@_concurrency
@click.option("--session", metavar="ID", help="Continue this session, or name a new one.")
@click.option("--request-id", metavar="ID", help="Repeating an id gives the run that it first made.")
@_reuse
@_run_options
@_cluster
@_result_options
def run(session: str | None, request_id: str | None, **options: Any) -> None:
    """Run the topology in FILE on INPUT."""
    input = _take_input(options)
    sys.exit(start_run(_with_checked_output(**options), input, session, request_id))


@main.command()
@click.argument("file")
@click.option("--session", metavar="ID", required=True, help="The session whose last run goes on.")
@click.option("--approve", metavar="ID", multiple=True, help="Let a tool call run. May be repeated.")
@click.option("--deny", metavar="ID", multiple=True, help="Refuse a tool call. May be repeated.")
@click.option("--reason", metavar="TEXT", help="What the model is told about --deny.")
@click.option("--send", metavar="TEXT", multiple=True, help="Send a message. May be repeated.")
@click.option("--to", metavar="AGENT", help="Who gets --send, if several agents could.")
@click.option("--retry-failed", is_flag=True, help="Also rerun failures that a join tolerated, and the steps after.")
@click.option("--each", metavar="PATH", help="Where a batch's records are now, if not where they were.")
@_concurrency
@_reuse
@click.option("--no-reuse", is_flag=True, help="Stop reusing the session that the run has been reusing.")
@_run_options
@_cluster
@_result_options
def resume(
    session: str,
    approve: tuple[str, ...],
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
    answers = Answers(approve=approve, deny=tuple((id, reason) for id in deny), send=send, to=to)
    sys.exit(
        resume_run(
            _with_checked_output(**options), session, answers, retry_failed, each, concurrency, no_reuse=no_reuse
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
@_file_flags
@_concurrency
@click.option("--session", metavar="ID", help="A name for its session, which must be new.")
@_reuse
@_run_options
@_cluster
@click.option("--output", metavar="PATH", help="Where to write the HTML report. [default: eval-SESSION.html]")
@click.option("--quiet", "-q", is_flag=True, help="Show no progress.")
@_json
def evaluate(session: str | None, **options: Any) -> None:
    """Run the topology in FILE on the `input` of each of CASES, and score its output against `expected`."""
    if options["output"] in STANDARD_OUTPUT:
        raise click.UsageError("the summary goes to standard output, so --output must name a file")
    batch = _take_input(options)
    assert isinstance(batch, BatchInput)
    asked = {name: options.pop(name) for name in Plan.__struct_fields__ if name in options}
    plan = Plan(cases=batch.file, concurrency=batch.concurrency, **asked)
    sys.exit(start_evaluation(_with_checked_output(**options), plan, session))


@main.command()
@click.argument("file")
@click.option("--session", metavar="ID", help="Continue this session, or name a new one.")
@_run_options
@_cluster
def chat(session: str | None, **options: Any) -> None:
    """Talk with the topology in FILE. Ctrl-C cancels a turn, and Ctrl-D leaves."""
    sys.exit(run_chat(RunOptions(**options), session))


@main.command()
@_message_options
@click.option("--after", metavar="DELAY", callback=_duration, help="Deliver it after seconds, or a time such as 3d.")
@click.option("--at", metavar="TIME", callback=_moment, help="Deliver it at a time such as 2030-01-31T09:00+01:00.")
@click.option("--cron", metavar="LINE", help="Deliver it at each tick of a cron line.")
@click.option("--timezone", metavar="ZONE", help="The time zone of --cron. [default: UTC]")
@click.option("--name", help="Replaces the entity's pending message of this name.")
def tell(**options: Any) -> None:
    """Send MESSAGE to an entity of FILE, and handle the messages that are due."""
    timing = {name: options.pop(name) for name in Timing._fields}
    message = _take_message(options)
    sys.exit(tell_entity(RunOptions(**options), message, timing))


@main.command()
@_message_options
@click.option("--timeout", metavar="DELAY", callback=_duration, help="Stop waiting after seconds, or such as 5m.")
def ask(timeout: float | None, **options: Any) -> None:
    """Send MESSAGE to an entity of FILE, and print its answer."""
    message = _take_message(options)
    sys.exit(ask_entity(RunOptions(**options), message, timeout))


@main.command()
@click.argument("file", required=False)
@click.argument("entity", required=False)
@click.argument("key", required=False)
@_store
@_tenant
@click.option("--after", metavar="SESSION", help="List those that follow this one.")
@click.option("--limit", type=click.IntRange(1, 10**6), help=f"How many to list. [default: {DEFAULT_LIMIT}]")
@click.option("--resend", metavar="ID", help="Queue a failed message again.")
@click.option("--discard", metavar="ID", help="Drop a failed message.")
@click.option("--unschedule", metavar="NAME", help="Remove the pending message of this name.")
@_json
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
@_input_options
@click.option("--seeds", type=click.IntRange(1), help=f"How many schedules to try. [default: {DEFAULT_SEEDS}]")
@click.option("--seed", type=click.IntRange(0), help="Replay only this schedule.")
@click.option("--session", metavar="ID", help="Take the answers of this session's last run, and run nothing for real.")
@click.option(
    "--no-faults", is_flag=True, help="Vary only the schedule: no crashes, failed commits or failed requests."
)
@_run_options
@_json
def simulate(seeds: int | None, seed: int | None, session: str | None, no_faults: bool, **options: Any) -> None:
    """Search for races: run FILE once, then replay its answers under many schedules."""
    if seeds is not None and seed is not None:
        raise click.UsageError("give --seeds to search, or --seed to replay one schedule, not both")
    input = _take_input(options)
    if session and (input is not None or options["model"] or options["base_url"]):
        raise click.UsageError("the run that --session names has its input and its answers already")
    sys.exit(simulate_topology(RunOptions(**options), input, session, seeds_of(seeds, seed), faults=not no_faults))


@main.command()
@click.argument("file")
@click.option("--session", metavar="ID", help="Replay this session's runs. With --log, the id that ctx.session gives.")
@click.option("--unfinished", is_flag=True, help="Replay every run of this topology that could still go on.")
@click.option("--log", metavar="PATH", help="Replay what `tellask log --json` wrote. - is standard input.")
@_store
@_deps
@_json
def replay(session: str | None, unfinished: bool, log: str | None, **options: Any) -> None:
    """Run the code of FILE on recorded runs, with no model, tool or step, and exit with 1 if it departs from one."""
    if unfinished == (session is not None or log is not None):
        raise click.UsageError("give one of --session, --unfinished and --log")
    if log is not None and options["store"] is not None:
        raise click.UsageError("--log reads no store, so it takes no --store")
    sys.exit(replay_runs(RunOptions(model=None, base_url=None, **options), session, log))


@main.command()
@click.argument("files", metavar="FILE...", nargs=-1, required=True)
@_option_with_default("--host", default="127.0.0.1", help="Any but loopback needs a token, or --public.")
@_option_with_default("--port", type=click.IntRange(0, 65535), default=8000, help="0 picks a free one.")
@click.option("--token", envvar="TELLASK_TOKEN", help="The bearer token that clients need. [default: $TELLASK_TOKEN]")
@click.option("--public", is_flag=True, help="Let anyone who reaches the address start and read runs.")
@click.option("--a2a/--no-a2a", default=None, help="Serve A2A too. [default: if that extra is installed]")
@click.option("--url", help="The server's address as clients see it, for the agent card.")
@click.option("--accept", metavar="TYPE", multiple=True, help="A media type of files that A2A clients may send.")
@_option_with_default("--max-body-bytes", type=click.IntRange(1), default=16 << 20, help="Or else 413.")
@_option_with_default("--max-live-runs", type=click.IntRange(1), default=1000, help="Or else 429.")
@_option_with_default("--max-resuming", type=click.IntRange(0), default=100, help="Interrupted runs, at a time.")
@_option_with_default("--grace", type=click.FloatRange(0, 86400), default=20, help="Seconds to drain on SIGTERM.")
@_run_options
@_cluster
def serve(files: tuple[str, ...], **options: Any) -> None:
    """Serve the topologies in these files over HTTP, and resume their interrupted runs."""
    if options["public"] and options["token"] is not None:
        inherited = click.get_current_context().get_parameter_source("token") is ParameterSource.ENVIRONMENT
        token, remedy = ("$TELLASK_TOKEN", "unset it") if inherited else ("--token", "drop it")
        raise click.UsageError(f"--public lets anyone call, and {token} only some; {remedy}, or drop --public")
    shared = {key: options.pop(key) for key in ("store", "model", "base_url", "deps", "cluster")}
    serve_topologies(RunOptions(file=files[0], **shared), files, **options)


@main.command()
@click.argument("session", required=False)
@_store
@click.option("--branch", metavar="PATH", multiple=True, help="Only this branch and all under it. May be repeated.")
@click.option("--kind", metavar="KIND", multiple=True, help="Only events of this kind. May be repeated.")
@click.option("--follow", "-f", is_flag=True, help="Then wait for new events, until Ctrl-C.")
@click.option(
    "--check", is_flag=True, help="Verify SESSION, or else the whole store, and exit with 1 if it is damaged."
)
@_json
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
@_store
@click.option("--branch", metavar="PATH", multiple=True, help="Only this branch and all under it. May be repeated.")
@click.option("--limit", type=click.IntRange(1), help=f"How many items of a map to show. [default: {BRANCHES_SHOWN}]")
@_json
def diff(a: str, b: str, store: str | None, branch: tuple[str, ...], limit: int | None, as_json: bool) -> None:
    """Show where the prompts, outputs, state and cost of the sessions A and B differ, and exit with 1 if they do."""
    if limit and as_json:
        raise click.UsageError("--json gives every difference, so it takes no --limit")
    sys.exit(FAILED if print_diff(store, a, b, Selection(branch), limit or BRANCHES_SHOWN, as_json=as_json) else 0)


@main.command()
@_store
@click.option("--status", type=click.Choice(get_args(Status)), help="Only those whose last run has this status.")
@click.option("--prefix", default="", help="Only those whose id starts with this.")
@click.option("--prune", metavar="AGE", help="Delete those that are finished and older than an age such as 30d.")
@click.option("--limit", type=click.IntRange(1), help="Only this many, which is quick in a store of any size.")
@_json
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
@_store
def cancel(session: str, store: str | None) -> None:
    """Cancel a session's last run, also if another process is running it."""
    with open_existing(store) as system:
        system.cancel(session).get()
        click.echo(f"the last run of {session} is {system.status(session).get().status}")


@main.command()
@_store
def migrate(store: str | None) -> None:
    """Bring the store to the current format. Stop the processes of older releases first."""
    click.echo(text.inert(migrate_store(store)))


@main.command()
@click.option("--from", "source", metavar="STORE", required=True, help="A SQLite file or a postgresql:// URL.")
@click.option("--to", "target", metavar="STORE", required=True, help="Another, which is empty or does not exist yet.")
@_json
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
@_option_with_default("--format", "form", type=click.Choice(["mermaid", "dot"]), default="mermaid")
def graph(file: str, form: str) -> None:
    """Draw the topology in FILE."""
    with redirect_stdout(sys.stderr):  # Its modules may print.
        topology = load(file)
    click.echo(drawing.mermaid(topology) if form == "mermaid" else drawing.dot(topology))


@main.command()
@click.argument("session", required=False)
@_store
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
@_option_with_default("--width", type=click.IntRange(1), default=1000, help="Agents that run at once.")
@_option_with_default("--steps", type=click.IntRange(1), default=10, help="Appends for each agent.")
@click.option("--latency", type=click.FloatRange(0, 3600), default=0.0, help="Seconds that each step first sleeps.")
@_option_with_default("--store", type=click.Choice(["memory", "sqlite"]), default="sqlite")
@_json
def bench(as_json: bool, **work: Any) -> None:
    """Measure a fan-out in which every append is acknowledged."""
    if math.isnan(work["latency"]):  # NaN passes any range check.
        raise click.BadParameter("it must be a number of seconds", param_hint="--latency")
    measurement = asyncio.run(measure(**work))
    click.echo(text.json_line(measurement) if as_json else str(measurement))
