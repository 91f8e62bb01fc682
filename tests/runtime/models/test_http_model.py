"""The client, against the mock provider."""

import asyncio
import socket
import time
from email.utils import formatdate

import pytest
from support.provider import PROTOCOLS, Answer, Broken, Call, Gate, Held, Provider, Raw, Status, provider_of
from wire import ADD, ask, request, user, using

from tellask.actors.errors import ModelError
from tellask.actors.ports.model import Message, Model, Text, ToolCall, ToolResult, Usage
from tellask.runtime.models.providers import connect, endpoint
from tellask.topology.specs import ModelSpec

each_protocol = pytest.mark.parametrize("protocol", PROTOCOLS)
KEY = "sk-not-a-real-key"
SCHEMA = {"type": "object", "properties": {"a": {"type": "integer"}}}


def failure(spec, asked=None):
    with pytest.raises(ModelError) as caught:
        ask(spec, asked)
    return caught.value


def failure_from(response, protocol="openai", **options):
    with Provider(response) as provider:
        error = failure(provider.spec(protocol, **options))
    assert len(provider.requests) == 1
    return error


def ignore(_):
    pass


@pytest.mark.parametrize(
    ("response", "retryable", "throttled", "retry_after"),
    [
        *((Status(code), False, False, None) for code in (400, 401, 402, 403, 404, 413, 422)),
        *((Status(code), True, False, None) for code in (408, 409, 500, 502, 503, 504)),
        (Status(429), True, True, None),
        (Status(529), True, True, None),
        (Status(429, headers={"Retry-After": "7"}), True, True, 7),
        (Status(429, headers={"Retry-After": "7", "retry-after-ms": "250"}), True, True, 0.25),
        (Status(429, headers={"Retry-After": "7", "retry-after-ms": "nan"}), True, True, 7),
        (Status(429, headers={"Retry-After": "Sun, 06 Nov 1994 08:49:37 GMT"}), True, True, 0),
        *((Status(429, headers={"Retry-After": text}), True, True, None) for text in ("soon", "-1", "inf", "")),
        (Status(503, headers={"Retry-After": "1.5"}), True, True, 1.5),
        (Status(429, type="insufficient_quota"), False, False, None),
        (Status(429, headers={"x-should-retry": "false"}), False, False, None),
        (Status(400, headers={"x-should-retry": "true"}), True, False, None),
        (Broken(), True, False, None),
        (Broken(Answer("Half an answer"), after=3), True, False, None),
        (Raw([]), True, False, None),
        (Raw([b"<html>"], "text/html"), False, False, None),
    ],
)
def test_a_failure_says_whether_and_when_to_try_again(response, retryable, throttled, retry_after):
    error = failure_from(response)
    assert (error.retryable, error.throttled, error.retry_after) == (retryable, throttled, retry_after)


def test_retry_after_may_be_a_date():
    error = failure_from(Status(429, headers={"Retry-After": formatdate(time.time() + 1000, usegmt=True)}))
    assert 900 < error.retry_after <= 1000


@pytest.mark.parametrize(
    ("body", "ending"),
    [
        (b'{"error": {"message": "No such\\nmodel"}}', "HTTP 404: No such model"),
        (b'{"error": "no such model"}', "HTTP 404: no such model"),
        (b'[{"error": {"message": "no such model"}}]', "HTTP 404: no such model"),
        (b'{"detail": "Not Found"}', "HTTP 404: Not Found"),
        (b'{"error": {"message": "Upstream", "metadata": {"raw": "gone"}}}', "HTTP 404: Upstream: gone"),
        (b"<h1>\n  Gone\x1b\xff</h1>", "HTTP 404: <h1> Gone\ufffd</h1>"),
        (b"", "HTTP 404"),
        pytest.param(b"x" * 500_000, f"HTTP 404: {'x' * 590}...", id="long"),
    ],
)
def test_an_error_is_one_line_with_the_model_the_address_and_the_providers_words(body, ending):
    with Provider(Status(404, body=body)) as provider:
        assert str(failure(provider.spec())) == f"openai/mock at {provider.url}/v1/chat/completions: {ending}"


@each_protocol
def test_a_key_reaches_the_provider_and_never_the_error(protocol, monkeypatch):
    monkeypatch.setenv("THE_KEY", KEY)
    with Provider(Status(401, f"Neither {KEY} nor pass-word nor query-key nor x exists.")) as provider:
        url = f"{provider.url}?key=query-key"
        if protocol == "anthropic":
            url = url.replace("//", "//me:pass-word@")
        headers = {"X-Short": "x", "X-Other": "pass-word" if protocol != "anthropic" else "unused"}
        error = failure(provider.spec(protocol, base_url=url, api_key_env="THE_KEY", headers=headers))
    sent = provider.requests[0]
    assert sent.headers.get("x-api-key", sent.headers["authorization"].removeprefix("Bearer ")) == KEY
    assert str(error) == (
        f"{provider_of(protocol)}/mock at {provider.url}{sent.path.removesuffix('?key=query-key')}: "
        "HTTP 401: Neither [hidden] nor [hidden] nor [hidden] nor [hidden] exists."
    )
    assert error.__context__ is None


def test_a_redirect_is_reported_and_not_followed():
    with Provider("Hello.") as elsewhere:
        error = failure_from(Status(307, headers={"Location": f"{elsewhere.url}/v1/chat/completions?token=t"}))
    assert f"HTTP 307: it redirects to {elsewhere.url}/v1/chat/completions; if" in str(error)
    assert (elsewhere.requests, error.retryable) == ([], False)


def test_a_server_that_is_not_listening_is_a_failure_to_retry():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{unused.getsockname()[1]}"
        error = failure(ModelSpec(provider="ollama", name="m", base_url=url))
    assert str(error) == f"ollama/m at {url}/v1/chat/completions: cannot connect: Connection refused"
    assert error.retryable


@pytest.mark.parametrize("after", [None, 2])
def test_silence_before_or_during_a_reply_is_a_failure_to_retry(after):
    with Provider(Held(Answer("Hello."), after=after)) as provider:
        error = failure(provider.spec(timeout=0.1))
    assert str(error).endswith("it sent nothing for 0.1 s")
    assert error.retryable


def test_text_that_is_not_unicode_is_a_clear_failure():
    with Provider("Hello.") as provider:
        assert "not valid Unicode" in str(failure(provider.spec(), request(user("\ud800"))))


@each_protocol
def test_text_is_reported_as_it_comes_and_cancelling_closes_the_stream(protocol):
    reports = []

    async def work(model):
        spoke = asyncio.Event()

        def report(item):
            reports.append(item)
            if isinstance(item, str):
                spoke.set()

        task = asyncio.create_task(model.respond(request(), report))
        await spoke.wait()
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task
        await asyncio.to_thread(provider.wait_until, lambda: provider.disconnects == 1)
        return await model.respond(request(), ignore)

    with Provider(Held(Answer("One two three"), after=2 if protocol == "openai" else 4), "Next.") as provider:
        assert using(provider.spec(protocol), work).content == (Text("Next."),)
    assert reports == ([Usage(10, 1), "One two "] if protocol == "anthropic" else ["One two "])


@each_protocol
@pytest.mark.parametrize("ending", [Held, Broken])
def test_a_whole_reply_stands_if_the_connection_then_hangs_or_breaks(protocol, ending):
    with Provider(ending(Answer("Done."), after=1000)) as provider:
        assert ask(provider.spec(protocol)).content == (Text("Done."),)


@each_protocol
def test_requests_in_turn_share_a_connection_even_after_an_error(protocol):
    async def work(model):
        with pytest.raises(ModelError):
            await model.respond(request(), ignore)
        for _ in range(5):
            await model.respond(request(), ignore)

    with Provider(Status(500), "Hello.") as provider:
        using(provider.spec(protocol), work)
    assert (len(provider.requests), len(provider.connections)) == (6, 1)


def test_the_client_has_no_cap_of_its_own():
    gate = Gate()

    def respond(received):
        if provider.active == 120:
            gate.open()
        return Held(Answer("Hello."), gate)

    async def work(model):
        return await asyncio.gather(*(model.respond(request(), ignore) for _ in range(120)))

    with Provider(respond) as provider:
        assert len(using(provider.spec(), work)) == provider.peak == 120


def test_a_model_is_made_without_a_loop_and_may_be_closed_unused_and_twice():
    with Provider("Hello.") as provider:
        model = connect(endpoint(provider.spec()))
    assert isinstance(model, Model)
    asyncio.run(model.close())
    asyncio.run(model.close())


@pytest.fixture
def through(monkeypatch):
    """Names the mock as the proxy, and gives a model that lies behind it, at a name that cannot exist."""

    def through(provider):
        monkeypatch.setenv("no_proxy", "")
        monkeypatch.setenv("http_proxy", provider.url.replace("//", "//me:secret@"))
        return provider.spec(base_url="http://model.invalid")

    return through


def test_requests_go_through_the_proxy_that_the_environment_names(through):
    with Provider("Hello.") as provider:
        assert ask(through(provider)).content == (Text("Hello."),)
    assert provider.requests[0].path == "http://model.invalid/v1/chat/completions"
    assert provider.requests[0].headers["proxy-authorization"] == "Basic bWU6c2VjcmV0"


def constrained(received):
    return not received.body.keys().isdisjoint(("response_format", "output_config", "text"))


@each_protocol
def test_a_self_hosted_model_is_constrained_only_when_it_has_no_tool_to_call(protocol):
    with Provider("{}") as provider:
        for asked in (request(schema=SCHEMA), request(schema=SCHEMA, tools=[ADD]), request()):
            ask(provider.spec(protocol), asked)
    assert [constrained(received) for received in provider.requests] == [True, False, False]


def test_a_service_that_is_not_known_to_take_a_constraint_gets_none(through):
    with Provider("{}") as provider:
        ask(through(provider), request(schema=SCHEMA))
        ask(through(provider), request(params={"response_format": {"type": "json_object"}}))
    assert [constrained(received) for received in provider.requests] == [False, True]


@each_protocol
def test_a_constraint_that_is_refused_is_left_out_from_then_on(protocol):
    async def work(model):
        with pytest.raises(ModelError) as caught:
            await model.respond(request(schema=SCHEMA), ignore)
        assert caught.value.retryable
        return await model.respond(request(schema=SCHEMA), ignore)

    refusal = Status(400, "json_schema is not supported with this model")
    with Provider(lambda received: refusal if constrained(received) else "{}") as provider:
        assert using(provider.spec(protocol), work).content == (Text("{}"),)


CALLED = Message("assistant", (ToolCall("add", "{}", "a1"),))
ANSWERED = Message("tool", (ToolResult("a1", "add", (Text("1"),)),))


@each_protocol
@pytest.mark.parametrize(
    ("history", "fault"),
    [
        ((CALLED, user("Well?")), "have no result"),
        ((CALLED, ANSWERED, ANSWERED), "answers no open call"),
        ((Message("assistant", (ToolCall("add", "[]", "a1"),)), ANSWERED), "not a JSON object"),
        ((Message("assistant", (ToolCall("add", '{"a', "a1"),)), ANSWERED), "JSON"),
    ],
)
def test_the_mock_refuses_what_a_provider_would(protocol, history, fault):
    with Provider(Answer(calls=[Call("add")])) as provider:
        assert fault in str(failure(provider.spec(protocol), request(user("Go."), *history)))
    assert len(provider.rejections) == 1
