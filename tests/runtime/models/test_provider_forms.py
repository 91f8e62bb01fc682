"""What today's providers send and refuse, end to end: pauses, waits, broken text, endless replies and true causes."""

import asyncio
import json
import re
import shutil
import ssl
import subprocess
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer
from itertools import pairwise, repeat
from pathlib import Path

import openai
import pytest
from support import WAIT, check_log, completed, events, finish, topology
from support.provider import PROTOCOLS, Answer, Call, Held, Provider, Raw, Status, chat_chunk, event, model_spec
from support.vendors import refusal
from support.virtual import in_virtual_time, virtual_time
from wire import ask, read, request

import tellask
from tellask import LLM, ModelError, Reasoning, ToolDefinition
from tellask.runtime.models import client
from tellask.runtime.models.failures import status_error
from tellask.runtime.models.protocols.openai import ChatDecoder
from tellask.topology.values import encode

each_protocol = pytest.mark.parametrize("protocol", PROTOCOLS)
ROOT = Path(__file__).parents[3]


def run_on(system, protocol, *script, agent=None, **options):
    with Provider(*script) as provider:
        result = finish(system, topology(main=agent or LLM()), "Go.", model=provider.spec(protocol, **options))
    assert provider.rejections == []
    check_log(events(system, result.session))
    return result, provider.requests


def test_no_model_that_users_are_shown_has_a_shutdown_date():
    notes = Path(openai.types.shared.chat_model.__file__).read_text().rpartition('\n]\n"""')[2]
    ending = set(re.findall(r'"(gpt-[\w.-]+)"', notes))
    files = [
        ROOT / "README.md",
        *(ROOT / "docs").glob("*.md"),
        *ROOT.glob("examples/*/*.*"),
        *ROOT.glob("runtime/starter/*.txt"),
    ]
    named = {name for file in files if file.is_file() for name in re.findall(r"gpt-[\w.-]*\w", file.read_text())}
    assert "gpt-5-mini" in ending
    assert named == {"gpt-5.4-mini"}
    assert named.isdisjoint(ending)


def paused(text="I will search. "):
    search = {"type": "server_tool_use", "id": "srvtoolu_1", "name": "web_search", "input": {"query": "q"}}
    *opening, ending, stop = Answer(text, finish="pause_turn").chunks("anthropic")
    return Raw([*opening, {"type": "content_block_start", "index": 1, "content_block": search}, ending, stop])


def test_a_paused_turn_goes_on_from_the_reply_as_it_came(system):
    result, requests = run_on(system, "anthropic", paused(), paused(""), "It is 42.")
    assert completed(result) == "It is 42."
    assert [message["role"] for message in requests[2].messages] == ["user", "assistant"]
    assert [block["type"] for block in requests[2].messages[1]["content"]] == ["text", *["server_tool_use"] * 2]


def test_a_turn_that_pauses_for_ever_ends_at_max_turns(system):
    result, requests = run_on(system, "anthropic", paused(), agent=LLM(max_turns=3))
    assert (result.error.type, len(requests)) == ("MaxTurns", 3)


def test_a_paused_turn_that_was_cancelled_leaves_no_call_without_its_result(system):
    with Provider(paused(), Held(Answer("Never.")), "Fine.") as provider:
        run = system.start(topology(main=LLM()), "Go.", session="s", models={"default": provider.spec("anthropic")})
        provider.wait_until(lambda: len(provider.requests) == 2)
        run.cancel().get(WAIT)
        completed(finish(system, topology(main=LLM()), "Stop.", session="s", model=provider.spec("anthropic")))
    assert [[block["type"] for block in m["content"]] for m in provider.requests[2].messages] == [["text"]] * 3


@pytest.mark.parametrize(
    ("error", "seconds"),
    [
        ([{"error": {"message": "Quota.", "details": [{"@type": "RetryInfo", "retryDelay": "35s"}]}}], 35),
        ({"error": {"message": "Rate limit reached. Please try again in 1m43.25s. Visit us."}}, 103.25),
        ({"error": {"message": "Please try again in 950ms."}}, 0.95),
        ({"error": {"message": "Please retry after 8 seconds. Or pay more."}}, 8),
        ({"error": {"message": "Please try again in a while."}}, None),
    ],
)
def test_a_wait_that_only_the_body_gives_is_read(error, seconds):
    with Provider(Status(429, body=json.dumps(error).encode())) as provider, pytest.raises(ModelError) as caught:
        ask(provider.spec())
    assert (caught.value.throttled, caught.value.retry_after) == (True, pytest.approx(seconds))


@pytest.mark.parametrize(("status", "body"), [(429, b'{"error": {"retryDelay": "35s"}}'), (529, b"")])
def test_a_provider_that_is_busy_for_half_a_minute_is_waited_for(status, body):
    times = []

    class Busy:
        async def respond(self, request, report):
            times.append(asyncio.get_running_loop().time())
            if times[-1] < 35:
                raise status_error(status, {}, body, 0)
            return tellask.Reply((tellask.Text("At last."),))

    async def main(system):
        return await system.start(topology(main=LLM()), models={"default": Busy()}).result()

    assert completed(virtual_time(main)) == "At last."
    assert all(later - earlier >= 0.75 for earlier, later in pairwise(times))


@each_protocol
def test_parameters_that_are_bare_lists_or_tuples_are_sent_in_a_form_that_providers_take(system, protocol):
    async def tag(items: list, pair: tuple[int, str], rows: list[list] | None = None) -> list:
        """Tag some items."""
        return [items, pair]

    calls = Answer(calls=[Call("tag", {"items": [1, "a"], "pair": [1, "b"]})])
    result, requests = run_on(system, protocol, calls, "Done.", agent=LLM(tools=[tag]))
    assert (completed(result), requests[1].results) == ("Done.", ['[[1,"a"],[1,"b"]]'])


def closed(**fields):
    return {"type": "object", "properties": fields, "required": list(fields)}


TEXT, NUMBER = {"type": "string"}, {"type": "integer"}


@each_protocol
@pytest.mark.parametrize(
    ("schema", "sent"),
    [
        (
            {
                "anyOf": [closed(kind=TEXT, id=NUMBER), {"$ref": "#/$defs/a"}],
                "$defs": {"a": closed(kind=TEXT, id=TEXT, at=TEXT)},
            },
            {
                "properties": {"kind": TEXT, "id": {"anyOf": [NUMBER, TEXT]}, "at": TEXT},
                "required": ["kind", "id"],
                "description": "Give one of these sets of arguments: (kind, id) or (kind, id, at).",
            },
        ),
        ({"allOf": [closed(a=TEXT), closed(b=TEXT)]}, closed(a=TEXT, b=TEXT)),
        (closed(a=TEXT) | {"oneOf": [{"required": ["a"]}], "not": {}}, closed(a=TEXT)),
        (closed(name=TEXT | {"pattern": r"\p{L}+"}, pattern=TEXT), closed(name=TEXT, pattern=TEXT)),
        (
            {"allOf": [closed(repo=TEXT), {"oneOf": [closed(id=NUMBER), {"allOf": [closed(name=TEXT)]}]}]},
            {"properties": {"repo": TEXT, "id": NUMBER, "name": TEXT}, "required": ["repo"]},
        ),
        (
            {"anyOf": [closed(a=TEXT, b={"$ref": "#/anyOf/0/properties/a"})]},
            closed(a=TEXT, b={"$ref": "#/$defs/root/anyOf/0/properties/a"}),
        ),
        ({}, {"type": "object", "properties": {}}),
    ],
)
def test_a_foreign_schema_is_sent_as_one_plain_object(protocol, schema, sent):
    with Provider("Done.") as provider:
        ask(provider.spec(protocol), request(tools=[ToolDefinition("find", "Find.", encode(schema))]))
    (tool,) = provider.requests[0].body["tools"]
    given = tool.get("input_schema") or tool.get("function", tool)["parameters"]
    assert {key: given[key] for key in sent} == sent


def test_a_gateway_that_wants_the_new_name_of_max_tokens_gets_it(system):
    wanted = refusal("Unsupported parameter: 'max_tokens' is not supported. Use 'max_completion_tokens' instead.")
    result, requests = run_on(system, "openai", wanted, "Done.", params={"max_tokens": 50})
    assert (completed(result), requests[1].body["max_completion_tokens"]) == ("Done.", 50)


@each_protocol
def test_halves_of_an_emoji_are_joined_and_a_lone_one_is_replaced(protocol):
    text = "a\ud83d\ude00b\ud83dc\ude00\ud83d"
    answer = Answer(text, thinking=text, calls=[Call("f", f'{{"x": "{text}"}}')], piece=1)
    reports, whole = [], "a😀b\ufffdc\ufffd\ufffd"
    reply = read(protocol, answer.chunks(protocol), reports)
    assert reply.text == "".join(item for item in reports if isinstance(item, str)) == whole
    assert "".join(item.text for item in reports if isinstance(item, Reasoning)) == whole[:-1]
    assert whole in bytes(reply.content[0].data_json).decode()
    assert json.loads(reply.content[-1].arguments) == {"x": whole}


MEGABYTE = "x" * (1 << 20)
ENDLESS = {
    "text": lambda protocol: Answer(MEGABYTE * 33, piece=1 << 20).chunks(protocol),
    "reasoning": lambda protocol: Answer(thinking=MEGABYTE * 33, piece=1 << 20).chunks(protocol),
    "arguments": lambda protocol: Answer(calls=[Call("f", MEGABYTE * 33)], piece=1 << 20).chunks(protocol),
    "one line": lambda protocol: [b"data: ", *repeat(MEGABYTE.encode(), 33)],
    "one event": lambda protocol: repeat(f"data: {MEGABYTE}\n".encode(), 33),
    "one body": lambda protocol: [b"{", *repeat(MEGABYTE.encode(), 33)],
}


@pytest.mark.parametrize(
    ("protocol", "how"),
    [
        pytest.param(protocol, how, marks=[] if protocol == "openai" else pytest.mark.slow)
        for protocol in PROTOCOLS
        for how in ENDLESS
    ],
)
def test_a_reply_that_never_ends_is_given_up_at_its_limit_of_size(protocol, how):
    with pytest.raises(ModelError, match="limit of 32 MiB") as caught:
        read(protocol, ENDLESS[how](protocol))
    assert not caught.value.retryable


@pytest.mark.parametrize(
    ("chunk", "timeout", "seconds", "words"),
    [
        (b": keep-alive\n\n", 100, 610, "only keep-alives for 600 s"),
        (event(chat_chunk()), 600, 3610, "only keep-alives for 3600 s"),
        (event(chat_chunk(content="and ")), 100, 3610, "limit of 3600 s"),
    ],
)
def test_a_reply_that_never_ends_is_given_up_at_its_limit_of_time(chunk, timeout, seconds, words):
    class Trickle:
        async def readany(self):
            await asyncio.sleep(10)
            return chunk

    async def main():
        with pytest.raises(ModelError, match=words):
            async with asyncio.timeout(timeout) as silence:
                await client._read_reply(Trickle(), ChatDecoder(lambda _: None), silence, timeout)
        return asyncio.get_running_loop().time()

    assert in_virtual_time(main()) == seconds


def stopped(reason, **delta):
    *opening, _, stop = Answer().chunks("anthropic")
    return Raw([*opening, {"type": "message_delta", "delta": {"stop_reason": reason, **delta}}, stop])


AZURE = {"error": {"message": "The response was filtered by a policy.", "param": "prompt", "code": "content_filter"}}
DETAILS = {"type": "refusal", "category": "cyber", "explanation": "It could do harm."}


@pytest.mark.parametrize(
    ("protocol", "response", "kind", "words"),
    [
        ("anthropic", stopped("model_context_window_exceeded"), "ModelError", "context window filled up"),
        ("openai", Answer("Half", finish="model_length"), "ModelError", "context window filled up"),
        ("anthropic", stopped("refusal", stop_details=DETAILS), "ModelRefusal", "answer: cyber: It could do harm."),
        ("openai", Status(400, body=json.dumps(AZURE).encode()), "ModelRefusal", "was filtered by a policy."),
        ("responses", Status(400, body=json.dumps(AZURE).encode()), "ModelRefusal", "was filtered by a policy."),
        ("openai", Answer("Half", finish="RECITATION"), "ModelRefusal", "Half"),
    ],
)
def test_a_failure_has_its_true_cause_and_is_not_tried_again(system, protocol, response, kind, words):
    result, requests = run_on(system, protocol, response)
    assert (result.error.type, len(requests)) == (kind, 1)
    assert words in result.error.message
    assert "max_tokens" not in result.error.message


@contextmanager
def self_signed(folder):
    pem = folder / "server.pem"
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=localhost -days 1"
    subprocess.run([*command.split(), "-keyout", pem, "-out", pem], check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(pem)
    with HTTPServer(("127.0.0.1", 0), BaseHTTPRequestHandler) as server:
        server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"https://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.mark.skipif(not shutil.which("openssl"), reason="it makes a certificate with openssl")
def test_a_bad_certificate_is_named_and_not_tried_again(system, tmp_path):
    with self_signed(tmp_path) as url:
        result = finish(system, topology(main=LLM()), model=model_spec("openai", base_url=url))
    assert re.search("its certificate is not trusted: self.signed certificate", result.error.message)
    assert len(events(system, result.session, "model_called")) == 1


def test_the_manual_warns_that_ollama_cuts_prompts():
    page = (ROOT / "docs" / "providers.md").read_text(encoding="utf-8")
    assert all(words in page for words in ("4,096", "OLLAMA_CONTEXT_LENGTH"))
