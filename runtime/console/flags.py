"""The options that several commands share, and what turns them into values."""

import functools
from collections.abc import Callable
from contextlib import suppress
from datetime import datetime
from typing import Any, TypeVar, get_args

import click
import msgspec
from msgspec.structs import asdict

from ...actors.errors import Refused
from ...actors.secrets.secrets import NO_SECRETS, Secrets
from ...topology.durations import seconds_of
from ..batches.input_file import InputFile
from ..batches.wrapping import DEFAULT_CONCURRENCY, BatchInput
from ..files.inputs import Form, read_input
from ..files.outputs import STANDARD_OUTPUT, is_same_file, require_writable
from ..files.tables import Layout
from ..secrets import checked_secrets
from .options import RunOptions, secret_in
from .report import note
from .sending import Outgoing

F = TypeVar("F", bound=Callable[..., Any])
_SECRETS = "tellask.secrets"

store = click.option(
    "--store",
    help="A SQLite file, a postgresql:// URL, or 'memory'. [default: $TELLASK_STORE, or .tellask/sessions.db]",
)
deps = click.option("--deps", metavar="MODULE:FACTORY", help="A function whose result agents get as ctx.deps.")
with_default = functools.partial(click.option, show_default=True)
as_json = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


def _options(*options: Callable[[Any], Any]) -> Callable[[F], F]:
    return lambda command: functools.reduce(lambda inner, option: option(inner), reversed(options), command)


def _secret_names(ctx: click.Context, param: click.Parameter, names: tuple[str, ...]) -> tuple[str, ...]:
    ctx.meta[_SECRETS] = checked_secrets([secret_in(name) for name in names])
    return names


def secrets_of(ctx: click.Context) -> Secrets:
    """Those of the command that is running."""
    secrets: Secrets = ctx.meta.get(_SECRETS, NO_SECRETS)
    return secrets


secret = click.option(
    "--secret",
    metavar="NAME",
    multiple=True,
    callback=_secret_names,
    is_eager=True,
    help="Mask the value of this environment variable. May be repeated.",
)


def with_checked_output(output: str | None, **given: Any) -> RunOptions:
    options = RunOptions(output=None if output in STANDARD_OUTPUT else output, **given)
    if options.output is not None:
        require_writable(options.output, options.where)
        if is_same_file(options.output, options.file):
            raise Refused(f"cannot write {options.output}: it is the topology's file")
    return options


run_options = _options(
    store,
    click.option("--model", metavar="PROVIDER/NAME", help="Replaces every model: openai/, anthropic/ or ollama/."),
    click.option("--base-url", metavar="URL", help="Where the models are served."),
    deps,
    secret,
)
cluster = click.option("--cluster", metavar="ADDRESS", help="The Ray cluster for agents with `placement: ray`.")
reuse = click.option("--reuse", metavar="SESSION", help="Answer the model requests that it has had from its log.")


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


file_flags = _options(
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
    file_flags,
)
input_options = _options(click.argument("input", required=False), _input_flags)
concurrency = click.option(
    "--concurrency",
    metavar="N",
    type=click.IntRange(1, 10**6),
    help=f"How many records, or cases, run at a time. [default: {DEFAULT_CONCURRENCY}]",
)
tenant = click.option("--tenant", metavar="NAME", help="The tenant whose entities are meant.")
message_options = _options(
    *map(click.argument, ("file", "entity", "key")),
    click.argument("input", metavar="[MESSAGE]", required=False),
    _input_flags,
    click.option("--no-deliver", is_flag=True, help="Only send it, for another process to handle."),
    click.option("--request-id", metavar="ID", help="Repeating an id sends nothing, and reports on the first message."),
    tenant,
    run_options,
    cluster,
    as_json,
)
result_options = _options(
    click.option("--output", metavar="PATH", help="Write the output there: .json, .jsonl or .csv."),
    click.option("--quiet", "-q", is_flag=True, help="Show no progress."),
    as_json,
)


def take_input(options: dict[str, Any], argument: str = "INPUT") -> object:
    """Remove the input's options, and give the value that they name."""
    words, value, file = (options.pop(name) for name in ("input", "input_json", "input_file"))
    if [words, value, file].count(None) < 2:
        raise click.UsageError(f"give only one of {argument}, --input-json and --input-file")
    each, concurrency = options.pop("each", None), options.pop("concurrency", None)
    if each is not None and [words, value, file].count(None) < 3:
        raise click.UsageError(f"--each takes the place of {argument}, --input-json and --input-file")
    if concurrency and each is None:
        raise click.UsageError("--concurrency goes with --each")
    if each is not None:
        return BatchInput(take_records(options, each), concurrency or DEFAULT_CONCURRENCY)
    form, encoding, layout = _take_file_flags(options)
    if file is not None:
        return read_input(file, form, note, encoding=encoding, layout=layout, quiet=options.get("quiet", False))
    for name, given in {"input_format": form, "encoding": encoding, **asdict(layout)}.items():
        if given:
            raise click.UsageError(f"--{name.replace('_', '-')} goes with --input-file")
    try:
        return words if value is None else msgspec.json.decode(value)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise click.BadParameter(str(error), param_hint="--input-json") from None


def take_records(options: dict[str, Any], path: str) -> InputFile:
    """Remove the options of `file_flags`, and examine a batch's file by them."""
    return InputFile.examine(path, *_take_file_flags(options), note)


def _take_file_flags(options: dict[str, Any]) -> tuple[Form | None, str | None, Layout]:
    layout = Layout(**{name: options.pop(name) for name in Layout.__struct_fields__})
    if layout.no_header and layout.header_line:
        raise click.UsageError("give --header-line or --no-header, not both")
    return options.pop("input_format"), options.pop("encoding"), layout


def take_message(options: dict[str, Any]) -> Outgoing:
    if options["no_deliver"] and any(options[name] for name in ("deps", "model", "base_url", "cluster")):
        raise click.UsageError("--no-deliver runs no agent, so it takes no --deps, --model, --base-url or --cluster")
    where = {name: options.pop(name) for name in ("entity", "key", "tenant", "request_id", "no_deliver")}
    return Outgoing(data=take_input(options, "MESSAGE"), **where)


def duration(ctx: click.Context, param: click.Parameter, value: str | None) -> float | None:
    if value is None:
        return None
    with suppress(ValueError):
        return float(value)
    try:
        return seconds_of(value)
    except ValueError as error:
        raise click.BadParameter(str(error)) from None


def moment(ctx: click.Context, param: click.Parameter, value: str | None) -> datetime | None:
    if value is None:
        return None
    with suppress(ValueError):
        if (moment := datetime.fromisoformat(value)).tzinfo:
            return moment
    raise click.BadParameter("expected a time with its offset, such as 2030-01-31T09:00+01:00 or 2030-01-31T08:00Z")
