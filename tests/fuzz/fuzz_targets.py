"""A fuzz target for each parser. It takes any bytes, and raises only if the parser is at fault.

A target returns True if the parser accepted the input. Parsers share a target only if they are given the same input.
"""

import base64
import csv
import functools
import gzip
import io
import json
import math
import re
import tempfile
import zlib
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from types import SimpleNamespace
from typing import Literal
from unittest import mock
from urllib.parse import quote, unquote

import msgspec
import tomli
from support.provider import PROTOCOLS, Answer, Call, chat_chunk, event
from support.workbooks import workbook_of

from tellask import LLM, Topology, TopologyError, load
from tellask.actors.agents.llm.answers import output_of, without_thinking
from tellask.actors.errors import ModelError, Refused, StoreError
from tellask.actors.log.addresses import Address
from tellask.actors.log.content import parts_of
from tellask.actors.log.events import decode_event, encode_event
from tellask.actors.log.result import Wait
from tellask.actors.masking import masked_json
from tellask.actors.ports.model import Text, ToolCall
from tellask.actors.ports.store import Batch
from tellask.runtime.ag_ui.conversation import Conversation, instruction_of
from tellask.runtime.ag_ui.documents import RunAgentInput
from tellask.runtime.ag_ui.parts import masked
from tellask.runtime.batches.input_file import InputFile
from tellask.runtime.chat_arguments import checked_chat
from tellask.runtime.files import workbooks  # noqa: F401 (only what is imported at the start is instrumented)
from tellask.runtime.files.inputs import read_input
from tellask.runtime.files.tables import Layout
from tellask.runtime.models.failures import status_error
from tellask.runtime.models.protocols.anthropic import MessagesDecoder
from tellask.runtime.models.protocols.openai import ChatDecoder
from tellask.runtime.models.protocols.responses import ResponsesDecoder
from tellask.runtime.models.protocols.sse import EventReader
from tellask.runtime.models.providers import parse_model
from tellask.runtime.replay.saved_log import read_log
from tellask.runtime.secrets import checked_secrets
from tellask.runtime.server.body import _outside_strings
from tellask.runtime.server.chat_api import waiting
from tellask.runtime.server.chat_api.documents import ChatRequest
from tellask.runtime.server.chat_api.requests import new_run
from tellask.runtime.server.documents import public_json
from tellask.runtime.server.ids import id_of
from tellask.runtime.server.problems import Problem
from tellask.runtime.server.web import _with_ids_escaped
from tellask.runtime.stores.blobs.packing import references, rows_of, unpacked_mark
from tellask.runtime.stores.blobs.splitting import Splitter
from tellask.runtime.stores.checksums import of_chunk
from tellask.runtime.stores.chunks import chunks, events_of, rest_of
from tellask.runtime.stores.postgres.address import Address as StoreUrl
from tellask.runtime.stores.refusals import Unusable
from tellask.runtime.tools.mcp.files import File
from tellask.topology.cron import find_zone, next_tick
from tellask.topology.durations import seconds_of
from tellask.topology.entity_keys import entity_key
from tellask.topology.errors import BadReference, NotJSON, ShapeError, UnreadableFile
from tellask.topology.functions.docstrings import split_docstring
from tellask.topology.functions.repair import repaired
from tellask.topology.functions.shapes import Shape
from tellask.topology.functions.tool_names import NAME, McpReference, safe_name
from tellask.topology.load import reader
from tellask.topology.load.nodes import Report
from tellask.topology.load.text import logger
from tellask.topology.load.toml_json_syntax import parse_json, parse_toml
from tellask.topology.load.yaml_syntax import parse_yaml
from tellask.topology.values import Json, decode, encode, nested_deeper, same

TARGETS = {}
"""Each target and its seeds, by name."""

LOG = (Path(__file__).parents[1] / "contract/golden/waits-0.1.0.jsonl").read_bytes().splitlines(keepends=True)


def target(*seeds):
    def register(function):
        TARGETS[function.__name__] = (function, [seed.encode() if isinstance(seed, str) else seed for seed in seeds])
        return function

    return register


@functools.cache
def scratch():
    return tempfile.TemporaryDirectory(prefix="tellask-fuzz-")


def saved(name, data):
    path = Path(scratch().name, name)
    path.unlink(missing_ok=True)  # Some file systems flush a file that is truncated and written again.
    path.write_bytes(data)
    return str(path)


def pieces_of(data, whole=None):
    """`data` decides where it, or else `whole`, is cut."""
    size, whole = zlib.crc32(data) % 97 + len(data) // 16 + 1, whole or data
    return [whole[start : start + size] for start in range(0, len(whole), size)]


def reply_of(kind, pieces):
    reports = []
    decoder = kind(reports.append)
    try:
        for piece in pieces:
            decoder.feed(piece)
        reply = decoder.finish()
    except ModelError:
        return None
    return msgspec.json.encode([reply, reports])  # The log must be able to hold both.


ANSWER = Answer("Hi 🌍", thinking="Hm.", calls=[Call("f", {"a": "ü"}), Call("g")], cached_tokens=2)
REASONING = [
    chat_chunk(reasoning="a", reasoning_details=[{"type": "reasoning.text", "text": "a", "index": 0, "signature": ""}]),
    chat_chunk(content=[{"thinking": [{"text": "b"}], "signature": "s"}, {"text": "\ud83d"}], refusal="no"),
    chat_chunk("stop", tool_calls=[{"id": 1, "function": {"name": "f", "arguments": {}}, "extra_content": {"a": 1}}]),
]


@target(
    *(b"".join(ANSWER.chunks(protocol)) for protocol in PROTOCOLS),
    "".join(f"data: {json.dumps(chunk)}\r\n\r\n" for chunk in REASONING),
    '{"choices": [{"message": {"content": "a", "tool_calls": [{"function": {"name": "f"}}]}}]}',
    '{"content": [{"type": "text", "text": "a"}], "stop_reason": "refusal", "stop_details": {"category": "c"}}',
    '{"output": [{"type": "message", "phase": "commentary", "content": [{"text": "a"}]}], "status": "incomplete"}',
    b": hi\n\nevent: error\n" + event({"error": {"code": 429, "message": "retry in 1m2.5s", "metadata": {"raw": "x"}}}),
)
def model_reply(data):
    """The SSE reader, the three decoders and the reader of errors. Where the network splits a body must not matter."""
    whole, split = EventReader(), EventReader()
    events = [each for piece in pieces_of(data) for each in split.feed(piece)]
    assert whole.feed(data) + whole.flush() == events + split.flush()
    text = data[:40].decode("latin-1")
    wait = status_error(429, {"retry-after": text, "retry-after-ms": text}, data, 0).retry_after
    assert wait is None or 0 <= wait < math.inf
    replies = {kind: reply_of(kind, [data]) for kind in (ChatDecoder, MessagesDecoder, ResponsesDecoder)}
    for kind, reply in replies.items():
        assert reply is None or reply == reply_of(kind, pieces_of(data))
    return any(replies.values())


@dataclass
class Verdict:
    label: Literal["spam", "ham"]
    tags: list[str] = field(default_factory=list)
    limit: int = 10
    span: tuple[int, float] | None = None
    parts: "dict[str, Verdict] | None" = None


SHAPES = [Shape(Verdict), Shape(list[int]), Shape(Literal["spam", "ham"]), Shape(dict[str, list[float]], lenient=True)]
PNG = base64.b64encode(b"\x89PNG" + bytes(60)).decode()


@target(
    '<think>\n```json\n{"label": "ham"}\n```\n</think>\nAs rule [2] says: {"label": "spam", "limit": null}.',
    '{"label": "ham", "tags": "[\\"a\\"]", "span": [1, 2.5], "parts": {"a": "{\\"label\\": \\"spam\\"}"}}',
    "They are:\n```\n[1, 2]\n```",
    " spam ",
    f'[{{"type": "image", "media_type": "image/png", "data": "{PNG}"}}, {{"type": "file", "url": "a;base64,{PNG}"}}]',
    f'{{"type": "file", "media_type": "application/pdf", "data": "{PNG}", "filename": "a"}}',
    f"data:image/png;base64,{PNG}",
)
def model_text(data):
    """What a model or a tool wrote: finding and repairing its JSON, and finding the files in it."""
    text, accepted = data.decode(errors="replace"), False
    cut_off = len(data) % 5 == 0
    without_thinking(text, cut_off=cut_off)
    for shape in SHAPES:
        try:
            output = output_of(text, shape, encode, cut_off=cut_off)
        except ShapeError:
            continue
        shape.decode(output)
        accepted = True
    if file := File.in_string(text):
        file.part()
    parts_of(encode(text))
    try:
        value = encode(decode(Json(text)))
    except (msgspec.DecodeError, NotJSON, RecursionError):
        return accepted
    parts_of(value)
    once = repaired(value, SHAPES[0].schema)
    assert same(once, repaired(once, SHAPES[0].schema))
    return True


@target(
    "Looks.\n\n    Args:\n        path (str): Where,\n            and how.\n        n: Many.\n\n    Returns: It.",
    "Keyword Arguments:\n\t*args: x\r\n\ta (dict(a: b)) : y\nParameters:\n  b:",
)
def docstring(data):
    """No word is made up, and only a parameter's section can lose any."""
    text = data.decode(errors="replace")
    description, parameters = split_docstring(text)
    assert all(word in text for part in (description, *parameters, *parameters.values()) for word in part.split())
    if not any(heading in text for heading in ("Args:", "Arguments:", "Parameters:")):
        assert (description.split(), parameters) == (text.split(), {})
    return bool(parameters)


@target("30d", "1.5 h", "*/5 1-3,7 L JAN-MAR *", "30 2 * * SUN#2", "0 0 LW 2 5L", "0 0 30 2 *", "Europe/Berlin")
def schedule(data):
    """The text of a schedule's field: a duration, a cron line or a time zone."""
    text, accepted = data.decode(errors="replace"), False
    with suppress(ValueError):
        assert 0 <= seconds_of(text) < math.inf
        accepted = True
    if "/" in text and " " not in text and len(data) % 13 == 0:  # The advice for an unknown zone reads every zone.
        with suppress(ValueError):
            accepted = bool(find_zone(text))
    before_the_clocks_change = 1_774_744_200
    try:
        tick = next_tick(text, "Europe/Berlin", before_the_clocks_change)
    except ValueError as error:
        assert str(error).startswith("the cron line")  # noqa: PT017
        return accepted
    assert tick > before_the_clocks_change
    assert tick % 60 == 0
    return True


@target(
    "acme%20inc:@entity:shop:stock:A:1",
    "@entity:a%3Ab:c:@entity:",
    "postgresql://me:p%40ss@host:5432/db?schema=s&lease=5&sslpassword=x",
    "mcp:time/now",
    "openai/a/b",
)
def address(data):
    """One name, as an entity's address or key, a store's URL, a tool or a model."""
    text = data.decode(errors="replace")
    if found := Address.of(text):
        assert Address.of(found.session) == found
    tenant, topology, entity, key = (*text.split(":", 3), "", "", "")[:4]
    made = Address(tenant or None, topology, entity, key)
    assert Address.of(made.session) == made
    with suppress(ValueError):
        assert entity_key(text) == text
    with suppress(StoreError):
        url = StoreUrl(text)
        assert not StoreUrl(url.shown).secrets
        assert not StoreUrl(url.for_driver).secrets
    if reference := McpReference.parse(text):
        assert str(reference) == text
    assert NAME.fullmatch(safe_name(text))
    with suppress(Refused):
        assert parse_model(text).name in text
    return found is not None


@target(*(bytes([1, 3, 0, 3]) + b"".join(LOG[n : n + 3]).rstrip() for n in range(0, len(LOG) - 3, 6)))
def stored_chunk(data):
    """A row of events. The first four bytes are its range of seqs, and the range to read."""
    (first, last, after, end), lines = data[:4].ljust(4, b"\0"), data[4:]
    events = lines.split(b"\n")
    rows = [(*row, of_chunk("s", *row)) for row in chunks(events, 1)]
    assert events_of("s", [row for row in rows if row[1] > after], after, *[len(events)] * 2) == events[after:]
    if rows[0][1] > 1:
        assert events_of("s", [rest_of("s", rows[0], 1), *rows[1:]], 1, len(events), len(events)) == events[1:]
    with suppress(Unusable):
        damaged = events_of("s", [(first, last, lines, of_chunk("s", 1, len(events), lines))], 0, 1, 255)
        assert (first, last, damaged) == (1, len(events), events[:1])
    try:
        read = events_of("s", [(first, last, lines, None)] * (last > after), after, end, 255)
        assert read == [events[seq - first] for seq in range(after + 1, end + 1)]
        decoded = [decode_event(line) for line in read]
    except (Unusable, StoreError):
        return False
    assert decoded == [decode_event(encode_event(each)) for each in decoded]
    return bool(decoded)


@target(*LOG[:3], json.dumps([json.dumps(['é\n"\\'])])[2:-2], b"\\u00e9\\/")
def large_value(data):
    """A large mark that repeats these bytes, within a string and outside it."""
    value = b'"%b"%b' % ((data * (40_000 // (len(data) or 1) + 1),) * 2)
    batch = Batch(session="s", epoch=1, first_seq=1, events=(b"1",), time=0, marks=(("k", value),))
    _, (mark,), uses = rows_of(batch, Splitter())
    key, packed, checksum, size = mark
    blobs = [blob for _, blob in uses.values()]
    assert unpacked_mark("s", key, packed, checksum, size or None, lambda _: blobs) == value
    with suppress(Unusable):
        references(data)
    return bool(blobs)


FIRST_RUN = b"".join(LOG[: next(n for n, line in enumerate(LOG, 1) if b'"run_suspended"' in line)])
SHORT_RUN = LOG[0] + b'{"kind":"run_finished","seq":2,"time":1,"run":"r","branch":"","status":"failed","seconds":1}'


@target(FIRST_RUN, SHORT_RUN, SHORT_RUN.decode().encode("utf-16"), b"".join(LOG[-8:]))
def saved_log(data):
    try:
        events = read_log(saved("log.jsonl", data))
    except UnreadableFile:
        return False
    assert [each.seq for each in events] == list(range(1, len(events) + 1))
    return True


def step(ctx, input):
    """Stands for every function that a topology names."""


def resolve(reference, folder):
    """Nothing that the fuzzer spells is imported."""
    if reference != "steps:step":
        raise BadReference("no such function")
    return step


def loads(name, data):
    try:
        with mock.patch.object(reader, "resolve", resolve), mock.patch.object(logger, "disabled", True):
            load(saved(name, data))
    except TopologyError as error:
        lines = data.count(b"\n") + data.count(b"\r") + 1
        assert all(1 <= (problem.line or 1) <= lines for problem in error.problems)  # noqa: PT017
        return False
    return True


def plain(node):
    if isinstance(node.value, dict):
        return {key: plain(item) for key, item in node.value.items()}
    return [plain(item) for item in node.value] if isinstance(node.value, list) else node.value


def agrees(parse, reference, data):
    """Our scanner builds what the library does, and refuses what the library takes only for a limit or a repeat."""
    text, report = data.decode(errors="replace").replace("\r", "\n"), Report()
    try:
        ours = plain(parse(text, report))
    except TopologyError as error:
        if "not valid" in str(error):
            with suppress(ValueError, RecursionError):
                raise AssertionError(f"it is valid: {reference(text)}") from error
    else:
        assert report.problems or repr(ours) == repr(reference(text))


@target(
    "x-a: &a {kind: llm, retry: {attempts: 2}}\nagents:\n  main:\n    kind: sequence  # why\n"
    "    steps:\n    - a\n    - b\n"
    "  a:\n    <<: [*a]\n    prompt: |\n      Hi\n      {{ input }}\n    tools: ['steps:step']\n  b: *a\n",
    "state: {n: {reduce: sum, default: 0x1F}}\n"
    "agents: {a: {kind: llm, prompt: Spam?, params: {t: 1e-1, s: [!!str no]}}}",
    '---\nagents:\n  e: {kind: entity, agent: f, keep: 3d}\n  f: {kind: function, run: "steps:step"}\n'
    'schedules:\n  s: {entity: e, key: 007, cron: "0 9 * * *", message: "\\ud83d\\ude00"}\n...\n',
    "agents:\n  g:\n    kind: graph\n    edges: [a -> b, {from: a, to: c, when: output}]\n"
    "  a: {kind: map, agent: b, join: 2}\n"
    "  b:\n    kind: llm\n  c:\n    kind: loop\n    body: b\nmcp:\n  t: {command: [x]}\nlimits: {max_cost: .5}\n",
)
def yaml_topology(data):
    with suppress(TopologyError):
        plain(parse_yaml(data.decode(errors="replace").replace("\r", "\n"), Report()))
    return loads("t.yaml", data)


@target(
    "[agents.a]\nkind = 'router'  # why\nretry = {\n  attempts = 2,\n}\n"
    "[[agents.a.routes]]\nwhen = '''input'''\nto = 'b'\n"
    '[agents."b"]\nkind = "llm"\nprompt = """\nSay "hi"\\\n  \\e\\x41"""\n'
    'params.stop = [1_0, 0.5, true, [], "\\u00e9"]\n',
    "a.b = 1979-05-27 07:32Z\nc = -inf\n[[d]]\n[d.e.f]\n[d.e]\n[[d]]\n'' = 0b1\n",
)
def toml_topology(data):
    agrees(parse_toml, tomli.loads, data)
    return loads("t.toml", data)


def input_of(name, data, **options):
    """The input, which a log can hold, or None if the file is refused."""
    try:
        return encode(read_input(saved(name, data), None, str.encode, **options))
    except UnreadableFile:
        return None


@target(
    '{"agents": {\n"a": {"kind": "sequence", "steps": ["b"]},\n"b": {"kind": "llm", "params": {"n": [1.5e3, null]}}}}',
    '{"a": "\\ud83d\\ude00\\n", "b": {"a": -0}}\r\n\r\n[true]\n"x"',
    '["é"]'.encode("utf-16"),
)
def json_file(data):
    """As a topology, as an input, and as JSON Lines."""
    agrees(parse_json, json.loads, data)
    value, lines = input_of("a.json", data), input_of("a.jsonl", data)
    if value is not None and data.isascii() and b"\0" not in data:
        assert decode(value) == json.loads(data)
        assert len(data.splitlines()) > 1 or decode(lines) == [decode(value)]
    return loads("t.json", data)


TABLES = (
    'id,text,text,\r\n007,"a, ""b""\r\nc",,x\r\n008,d\r\n',
    "# made today\nSales;;\n;;\nregion;2023;mail\nNorth;1,5;a@b\n".encode("utf-16"),
    'sep=|\n|a\n0|"Caf\xe9"\n'.encode("cp1252"),
    'Title\n\nid\ttext\n1\t"a\n2\tb"\n',
    'name, city\nAnn, "Oslo"\n\n| a |\n|---|\n',
    gzip.compress(b"a,b\n1,2\n", mtime=0),
)


@target(*TABLES)
def table(data):
    """With no guess left to make, the cells are those that the standard library reads."""
    name = "a.csv.gz" if data.startswith(b"\x1f\x8b") else "a.tsv" if len(data) % 3 == 0 else "a.csv"
    records = input_of(name, data)
    assert records is None or len({tuple(record) for record in decode(records)}) <= 1
    input_of(name, data, layout=Layout(header_line=len(data) % 4 + 1))
    told = input_of("a.csv", data, encoding="latin-1", layout=Layout(no_header=True, delimiter=","))
    if told is not None and b", " not in data and b"sep=" not in data:
        rows = csv.reader(io.StringIO(data.decode("latin-1"), newline=""))
        expected = [filled for row in rows if (filled := [cell for cell in row if cell.strip()])]
        assert [[cell for cell in record.values() if cell.strip()] for record in decode(told)] == expected
    return records is not None


@target(*TABLES, 'a,b\n1,"open\n2,3\nrest\n4,"x"\n5,6,7\n', '{"a": 1}\r\n\n[2\n"b"\n')
def streamed_records(data):
    """A file that can be read whole gives the same records, and from each cursor it gives the rest."""
    suffix = ".csv.gz" if data.startswith(b"\x1f\x8b") else ".jsonl" if data.startswith(b"{") else ".csv"
    name = "a.tsv" if suffix == ".csv" and len(data) % 3 == 0 else f"a{suffix}"
    whole = input_of(name, data)
    try:
        file = InputFile.examine(saved(name, data), None, None, Layout(), str.encode)
    except UnreadableFile:
        assert whole is None
        return False
    items = list(file.items(SimpleNamespace(cursor=None), str.encode))
    values = encode([item.value for item in items])
    assert whole is None or (same(values, whole) and not any(item.error for item in items))
    for done, item in list(enumerate(items, 1))[:: len(items) // 2 + 1]:
        assert item.cursor is None or list(file.items(item, str.encode)) == items[done:]
    return True


@target(
    '<row r="1"><c r="A1" t="s"><v>0</v></c></row><row r="2"><c r="A2" t="s"><v>1</v></c>'
    '<c r="C2" t="inlineStr"><is><t>b</t></is></c></row><row><c t="b"><v>1</v></c><c s="1"><v>45000.5</v></c>'
    '<c s="2"><v>7</v></c><c s="3"><v>1.5</v></c><c t="str"><f>A1</f><v></v></c><c s="1"/>'
    '<c t="e"><v>#N/A</v></c></row>',
    '<row><c><v>1</v></c><c t="d"><v>2024-01-02</v></c></row><row><c><f>1+B1</f></c></row>',
)
def workbook(data):
    """The rows of a sheet, as XML. Changing the bytes of a whole workbook would only break its checksums."""
    return input_of("a.xlsx", workbook_of(data, ["Title", "a"])) is not None


WAITS = [Wait(id, "approval", "main/pay", "main", "pay", encode({"sum": 5})) for id in ("aB3dE6gH9", "Zz0000001")]
STOP = waiting.Reference(id_of(b""), 12)


@target(
    "approve",
    '`Approve aB3dE6gH9 {"sum": 4, "to": ["a"]}`',
    "deny: `Zz0000001` it is too much.\n",
    f"Done. {STOP}\n",
    STOP.call_id(WAITS[0]),
)
def chat_answer(data):
    """A reply, the id of a call or a decision, from a chat client. No text but the word itself approves anything."""
    text = data.decode(errors="replace")
    if reference := waiting.Reference.in_reply(text):
        assert text.rstrip().endswith(str(reference))
    assert text.startswith(waiting.without_reference(text))
    if call := waiting.Reference.in_call_id(text):
        assert call[0].call_id(msgspec.structs.replace(WAITS[0], id=call[1])) == text
    waits = [msgspec.structs.replace(WAITS[0], args_json=encode(text))]
    reply = f"{text}\n{waiting.notice(STOP, waits)}"
    assert waiting.Reference.in_reply(reply) == STOP
    assert waiting.ends_with_notice(reply, STOP, waits)
    assert not waiting.ends_with_notice(reply, STOP, WAITS[:1])
    one, of_two = waiting.decision_in(text, WAITS[:1]), waiting.decision_in(text, WAITS)
    assert of_two is None or of_two.id in text
    head, brace, rest = text.partition("{")
    for decision in filter(None, (one, of_two)):
        assert decision.approved == (re.findall(r"\w+", head.replace(decision.id, "").lower()) == ["approve"])
        if decision.approved:
            assert decision.args == (json.loads(brace + rest.strip().rstrip("`")) if brace else None)
    return bool(reference or call or one)


SECRET = 'pä"s/wörd'
SECRETS = [
    checked_secrets(given)
    for given in ([SECRET, "abababab"], [SECRET, re.compile(r"\bsk-\w{4,}"), re.compile(r"(?<=key=)\w+")])
]


def leaves(value):
    return [leaf for each in value for leaf in leaves(each)] if isinstance(value, list | tuple) else [value]


def leaves_of(text):
    """The keys and scalars of JSON text, also those under a key that comes again."""
    return leaves(json.loads(text, object_pairs_hook=list))


@target(
    json.dumps({SECRET: [1, "x abababab", None], "a": {"sk-1234": "key=v", "[masked]": json.dumps(SECRET)}}),
    f'{{"a": "{quote(SECRET)}", "a": "\\u0073k-12345\\nsk-abcde", "b": "[masked 2]"',
    json.dumps([{"type": "image", "media_type": "image/png", "data": PNG}, f"data:image/png;base64,{PNG}"]),
    '[{"key": 1, "status": "failed","error":"at postgresql://me:word@host/db"}]',
    f"{'word ' * 60}{SECRET} ababababab key=sk-1234 [masked] {'a' * 300}",
)
def secret(data):
    """As text, as a stream, as a call's arguments and as a value, it loses its secrets and nothing else."""
    text, secrets = data.decode(errors="replace"), SECRETS[len(data) % 2]
    whole, stream = secrets.mask(text), secrets.stream()
    assert SECRET not in whole
    assert not secrets.are_in(whole)
    pieces = pieces_of(data, text)
    assert "".join([*map(stream.add, pieces), stream.end()]) == whole
    assert "".join(each.text for each in secrets.mask(tuple(map(Text, pieces)))) == whole
    call = secrets.mask(ToolCall("f", text))
    assert not secrets.are_in(call)
    try:
        before = leaves_of(bytes(value := encode(decode(Json(text)))))
    except (msgspec.DecodeError, NotJSON, RecursionError):
        return whole != text
    assert not any(SECRET in each for each in leaves_of(call.arguments) if isinstance(each, str))
    result = secrets.mask(value)
    assert not secrets.are_in(result)
    for old, new in zip(before, leaves_of(bytes(result)), strict=True):
        assert new == old or secrets.are_in(old)
        assert not (isinstance(new, str) and SECRET in new)
    assert len(leaves_of(bytes(masked_json(value)))) == len(leaves_of(bytes(public_json(value)))) == len(before)
    return result is not value


CHAT = Topology(agents={"main": LLM()})
CALL = {"id": "c1", "type": "function", "function": {"name": "f", "arguments": '{"a": 1}'}}
PDF = base64.b64encode(b"%PDF-1").decode()


def chat_options(data):
    _, options, _ = new_run(msgspec.json.decode(data, type=ChatRequest), CHAT)
    return options.get("history"), options.get("instruction"), options.get("tools", ())


def ag_ui_options(data):
    body, warn = msgspec.json.decode(data, type=RunAgentInput), len
    conversation = Conversation([masked(each, SECRETS[1]) for each in body.messages])
    assert conversation.is_turn_of(conversation.request_id(body.run_id))
    return conversation.history(warn), instruction_of(body, warn), ()


def depth_of(value):
    return 1 + max(map(depth_of, value), default=0) if isinstance(value, list) else 0


def chat_body(*messages, **more):
    return json.dumps({"model": "m", "messages": messages, **more})


def ag_ui_body(*messages):
    return json.dumps({"threadId": "t", "runId": "r", "messages": [{"id": "1", **each} for each in messages]})


@target(
    chat_body(
        {"role": "system", "content": "Be brief."},
        {"role": "assistant", "content": f"Hi. {STOP}", "tool_calls": [CALL]},
        {"role": "tool", "content": [{"type": "text", "text": '\\"['}], "tool_call_id": "c1"},
        {"role": "user", "content": [{"type": "image_url", "image_url": {"url": f"data:image/png;base64,{PNG}"}}]},
        {"role": "user", "content": [{"type": "file", "file": {"file_data": PDF, "filename": "a"}}]},
        tools=[{"function": {"name": "f", "parameters": {"type": "object"}}}],
    ),
    ag_ui_body(
        {"role": "user", "content": [{"type": "image", "source": {"type": "url", "value": "https://a.example/a"}}]},
        {"role": "assistant", "content": "sk-12345", "toolCalls": [CALL], "metadata": {"a": 1}},
        {"role": "tool", "content": "1", "toolCallId": "c1", "error": "no"},
        {"role": "developer", "content": [{"type": "document", "source": {"type": "data", "value": PDF}}]},
        {"role": "assistant", "subagentRunId": "s", "toolCalls": [CALL]},
        {"role": "user", "content": "Go on."},
    ),
    "/sessions/a%2Fb%25/runs/%C3%A9",
)
def http_request(data):
    """A path, or a body: its measure against the limits, and the conversation that a chat client sends."""
    raw, accepted = data.partition(b"?")[0], False
    if raw.startswith((b"/sessions/", b"/entities/")) and raw.isascii():
        escaped = _with_ids_escaped({"path": unquote(raw.decode()), "raw_path": raw})
        assert list(map(unquote, escaped.split("/"))) == list(map(unquote, raw.decode().split("/")))
    structure = b"".join(_outside_strings(data))
    try:
        value = json.loads(data.decode(), object_pairs_hook=lambda pairs: [each for _, each in pairs])
    except (ValueError, RecursionError):
        return False
    if nested_deeper(structure, 100):
        return False
    assert not nested_deeper(structure, depth := depth_of(value))
    assert not depth or nested_deeper(structure, depth - 1)
    for options in (chat_options, ag_ui_options):
        with suppress(msgspec.DecodeError, Problem, Refused, NotJSON):
            chat = checked_chat(CHAT, *options(data))
            accepted = bool(msgspec.json.encode(chat))
    return accepted
