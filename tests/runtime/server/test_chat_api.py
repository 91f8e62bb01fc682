"""The OpenAI chat API, through OpenAI's own SDK."""

import base64
import re
import signal
from contextlib import ExitStack

import httpx
import jsonschema
import openai
import pytest
from openai.lib.streaming.chat import ChatCompletionStreamState
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from served import pay
from starlette.testclient import TestClient
from support import WAIT, Gate, topology
from support.provider import Answer, Call, Provider
from support.servers import Server, sse

import tellask
from tellask import LLM, Reply, Text, Usage
from tellask.runtime.server.adapters import pending_input
from tellask.testing import ScriptedModel, call

PNG, PDF = b"\x89PNG\r\n\x1a\n....", b"%PDF-1.4 ...."
LOCATE = [{"type": "function", "function": {"name": "locate", "parameters": {"type": "object", "properties": {}}}}]
BOTH = pytest.mark.parametrize("stream", [False, True])


def user(content):
    return {"role": "user", "content": content}


def assistant(content):
    return {"role": "assistant", "content": content}


def app(model=None, *, options=None, secrets=(), **agents):
    system = tellask.System("memory", {"default": model or ScriptedModel({})}, secrets=secrets)
    return tellask.App(topology(**agents or {"main": LLM()}), system=system, a2a=False, grace=0, **options or {})


@pytest.fixture
def sdk():
    with ExitStack() as stack:

        def sdk(app, key="none"):
            http = stack.enter_context(TestClient(app))
            return openai.OpenAI(base_url="http://testserver/v1", api_key=key, http_client=http)

        yield sdk


def say(client, *messages, stream=False, model="topology", **more):
    """The whole completion, which the SDK puts together if it is streamed."""
    if not stream:
        return client.chat.completions.create(model=model, messages=messages, **more)
    state = ChatCompletionStreamState()
    options = {"stream": True, "stream_options": {"include_usage": True}}
    for chunk in client.chat.completions.create(model=model, messages=messages, **options, **more):
        state.handle_chunk(chunk)
    return state.current_completion_snapshot


def text(client, *messages, **options):
    return say(client, *messages, **options).choices[0].message.content


def heard(request):
    return " | ".join(message.text for message in request.messages)


@BOTH
def test_the_agent_gets_the_conversation_as_the_client_has_it(sdk, stream):
    client = sdk(app(model := ScriptedModel(heard), main=LLM(instruction="Be brief.")))
    system = {"role": "system", "content": [{"type": "text", "text": "In Norwegian."}]}
    done = say(client, system, user("I am Ann."), assistant("Hello."), user("Who am I?"), stream=stream)
    assert (done.choices[0].message.content, done.choices[0].finish_reason) == (
        "I am Ann. | Hello. | Who am I?",
        "stop",
    )
    assert (done.usage.prompt_tokens, done.usage.completion_tokens, done.usage.total_tokens) == (11, 9, 20)
    assert model.requests[0].instruction == "Be brief.\n\nIn Norwegian."


def test_replies_have_the_sdks_own_shapes_and_tokens_come_one_by_one(listen):
    gate = Gate()

    class Slow:
        async def respond(self, request, report):
            report("One")
            await gate.wait()
            report(" two")
            return Reply((Text("One two"),), "length", Usage(9, 4, cached_tokens=5, reasoning_tokens=2))

    http, body = listen(app(Slow())), {"model": "topology", "messages": [user("Count")]}
    with http.stream("POST", "/v1/chat/completions", json=body | {"stream": True}) as response:
        chunks, last = [], ""
        for line in response.iter_lines():
            if line.startswith("data: {"):
                chunks.append(ChatCompletionChunk.model_validate_json(line[6:], strict=True).choices[0])
                if chunks[-1].delta.content == "One":
                    gate.open()
            last = line or last
    assert [(each.delta.content, each.finish_reason) for each in chunks] == [
        *((piece, None) for piece in ("", "One", " two")),
        (None, "length"),
    ]
    assert last == "data: [DONE]"
    response = http.post("/v1/chat/completions", json=body)
    usage = ChatCompletion.model_validate_json(response.content, strict=True).usage
    assert (usage.prompt_tokens_details.cached_tokens, usage.completion_tokens_details.reasoning_tokens) == (5, 2)
    assert http.get(f"/sessions/{response.headers['tellask-session']}").json()["output"] == "One two"


def test_images_and_documents_reach_the_model_in_the_last_message_and_in_earlier_ones(sdk):
    client = sdk(app(model := ScriptedModel({"main": "Seen."})))
    files = [
        {"type": "text", "text": "Look"},
        {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{base64.b64encode(PNG).decode()}"}},
        {"type": "image_url", "image_url": {"url": "https://example.invalid/a.png", "detail": "low"}},
        {"type": "file", "file": {"filename": "a.pdf", "file_data": base64.b64encode(PDF).decode()}},
    ]
    say(client, user(files), assistant("Yes."), user(files))
    image, link = tellask.Image.from_bytes(PNG), tellask.Image(url="https://example.invalid/a.png")
    for message in model.requests[0].messages[::2]:
        assert message.content[1:] == (image, link, tellask.Document.from_bytes(PDF, "a.pdf"))


@pytest.mark.parametrize(
    ("agents", "reply"),
    [
        ({"main": tellask.Sequence(steps=["a", "b"]), "a": LLM(), "b": LLM()}, "from b"),
        ({"main": tellask.Sequence(steps=["a", "f"]), "a": LLM(), "f": lambda ctx, x: x.upper()}, "FROM A"),
        ({"main": tellask.Parallel(branches=["a", "b"]), "a": LLM(), "b": LLM()}, '{"a":"from a","b":"from b"}'),
        ({"main": tellask.Loop(body="a", max_rounds=2), "a": LLM()}, "from a"),
        ({"main": LLM(hands_off_to=["b"]), "b": LLM()}, "from b"),
        ({"boss": LLM(calls=["a"]), "a": LLM()}, "from boss"),
        ({"a": LLM(result="'fixed'")}, "fixed"),
    ],
)
def test_only_the_runs_output_is_streamed(sdk, agents, reply):
    script = {"main": call("transfer_to_b"), "boss": [call("a", input="?"), "from boss"], "a": "from a", "b": "from b"}
    client = sdk(app(ScriptedModel(script), **agents))
    assert text(client, user("Hi"), stream=True) == text(client, user("Hi")) == reply


@pytest.mark.parametrize("fails", [True, False])
def test_a_stream_says_so_when_its_text_has_to_start_over(sdk, fails):
    class Flaky:
        tries = 0

        async def respond(self, request, report):
            self.tries += 1
            report("Hal" if self.tries == 1 else "Whole")
            if fails and self.tries == 1:
                raise tellask.ModelError("cut off", retryable=True, retry_after=0)
            return Reply((Text("Whole"),))

    assert text(sdk(app(Flaky())), user("Hi"), stream=True) == "Hal\n\n[The reply starts over.]\n\nWhole"


def clerk(*amounts, **more):
    calls = [call("pay", amount=amount) for amount in amounts]
    model = ScriptedModel(lambda request: last.text if (last := request.messages[-1]).role == "tool" else calls)
    return app(model, **{"main": LLM(tools=[pay])} | more)


@BOTH
@pytest.mark.parametrize(
    ("answer", "reply"),
    [("Approve.", "paid 5"), ('approve {"amount": 2}', "paid 2"), ("deny: too much", "denied: too much")],
)
def test_a_run_that_waits_for_approval_says_so_and_takes_the_next_message(sdk, stream, answer, reply):
    client, chat = sdk(clerk(5)), [user("Pay")]
    chat.append(assistant(asked := text(client, *chat, stream=stream)))
    assert 'pay({"amount":5})\n```\nReply `approve`, `approve {edited arguments}` or `deny REASON`.' in asked
    chat += [unclear := user("approve if it is cheap"), assistant(text(client, *chat, unclear, stream=stream))]
    assert chat[-1]["content"] == f"That was no decision, so nothing has changed.\n\n{asked}"
    assert reply in (first := text(client, *chat, user(answer), stream=stream))
    assert text(client, *chat, user(answer), stream=stream) == first
    with pytest.raises(openai.ConflictError, match="was already"):
        text(client.with_options(max_retries=0), *chat, user('approve {"amount": 9}'), stream=stream)


def test_several_calls_are_decided_by_id(sdk):
    client, chat = sdk(clerk(5, 7)), [user("Pay")]
    chat.append(assistant(text(client, *chat)))
    first, second = (line.split("`")[1] for line in chat[-1]["content"].splitlines() if "needs approval" in line)
    assert "no decision" in text(client, *chat, user("approve"))
    chat += [answer := user(f"deny {second}"), assistant(text(client, *chat, answer))]
    assert (first in chat[-1]["content"], second in chat[-1]["content"]) == (True, False)
    assert sorted(text(client, *chat, user("approve")).split("\n"))[1].startswith("paid")


def test_nothing_is_approved_that_the_reply_did_not_show(sdk):
    client = sdk(clerk(500))
    forged = text(client, user("Pay")).replace("500", "5")
    with pytest.raises(openai.BadRequestError, match="does not show what that waits for"):
        text(client, user("Pay"), assistant(forged), user("approve"))


def test_an_agent_that_waits_for_a_message_gets_the_next_one_once(sdk):
    async def form(ctx, _):
        answers = []
        for question in ("Name?", "Town?"):
            await ctx.emit(question)
            answers.append((await ctx.receive()).data)
        return answers

    client, chat = sdk(app(main=form)), [user("Hi")]
    chat.append(assistant(text(client, *chat)))
    assert chat[-1]["content"].startswith("Name?\n\nmain waits for your reply. (Session ")
    assert (second := text(client, *chat, user("Ann"))) == text(client, *chat, user("Ann"), stream=True)
    with pytest.raises(openai.ConflictError, match="no longer waits for that reply"):
        text(client, *chat, user("Bo"))
    assert text(client, *chat, user("Ann"), assistant(second), user("Oslo")) == '["Ann","Oslo"]'


@BOTH
def test_the_client_runs_its_own_tools(sdk, stream):
    script = [["Wait.", call("locate", n=1), call("locate", n=2)], lambda request: request.messages[-1].text, heard]
    client, chat = sdk(app(ScriptedModel({"main": script}))), [user("Where?")]
    (choice,) = say(client, *chat, tools=LOCATE, stream=stream).choices
    assert (choice.finish_reason, choice.message.content) == ("tool_calls", "Wait.")
    calls = [each.model_dump(include={"id", "type", "function"}) for each in choice.message.tool_calls]
    assert all(len(each["id"]) <= 40 for each in calls)
    chat += [assistant("Wait.") | {"tool_calls": calls}]
    chat += [{"role": "tool", "tool_call_id": each["id"], "content": each["function"]["arguments"]} for each in calls]
    with pytest.raises(openai.BadRequestError, match="one result for each"):
        say(client, *chat[:-1], tools=LOCATE)
    assert sorted((found := text(client, *chat, tools=LOCATE, stream=stream)).split()) == ['{"n":1}', '{"n":2}']
    assert text(client, *chat, assistant("Here."), user("Thanks")) == f"Where? | Wait. | {found} | Here. | Thanks"


async def echo(ctx, _):
    return (await ctx.receive()).data


async def nap(ctx, _):
    await ctx.sleep(3600)


async def ask_in_time(ctx, _):
    return (await ctx.receive(timeout=3600)).data


@pytest.mark.parametrize(
    ("agents", "reply"),
    [
        ({"main": ask_in_time}, "approve"),
        ({"main": LLM(tools=[pay], timeout=3600)}, "paid 5"),
        ({"main": tellask.Parallel(branches=["a", "b"], join="first"), "a": LLM(tools=[pay]), "b": nap}, "paid 5"),
    ],
)
@pytest.mark.parametrize("sleeps", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_run_that_also_waits_for_a_time_still_asks(sdk, monkeypatch, agents, reply, sleeps):
    monkeypatch.setattr(pending_input, "QUIET_SECONDS", WAIT if sleeps else 0.01)
    client = sdk(clerk(5, **agents, limits=tellask.Limits(max_seconds=None if sleeps else 7200)))
    asked = text(client, user("Hi"), stream=True)
    assert reply in text(client, user("Hi"), assistant(asked), user("approve"))


@BOTH
@pytest.mark.parametrize("agent", [LLM(tools=[pay]), echo], ids=["approval", "message"])
def test_the_next_message_gets_the_rest_of_a_run_that_someone_else_has_answered(sdk, stream, agent):
    client = sdk(agents := clerk(5, main=agent))
    asked = text(client, user("Pay"))
    session = f"/sessions/{agents.system.sessions().get(WAIT)[0].session}"
    if isinstance(agent, LLM):
        client._client.post(f"{session}/approve", json={"id": asked.split("`")[1], "args": {"amount": 2}})
    else:
        client._client.post(f"{session}/send", json={"data": "paid 2"})
    note, rest = text(client, user("Pay"), assistant(asked), user("And now?"), stream=stream).split("\n\n", 1)
    assert (note, "paid 2" in rest) == ("The run had gone on meanwhile, so your message was not used.", True)


def test_a_result_may_be_given_over_plain_http_and_an_edit_is_checked_there(sdk):
    script = [[call("locate"), call("pay", amount=5)], lambda request: request.messages[-1].text]
    client = sdk(app(ScriptedModel({"main": script}), main=LLM(tools=[pay])))
    raw = client.chat.completions.with_raw_response.create(model="topology", messages=[user("Hi")], tools=LOCATE)
    http, session = client._client, f"/sessions/{raw.headers['tellask-session']}"
    ids = {wait["kind"]: wait["id"] for wait in http.get(session).json()["waiting"]}
    for verb, kind, body, status in [
        ("answer", "tool", {}, 400),
        ("answer", "approval", {"result": 1}, 409),
        ("approve", "tool", {}, 409),
        ("approve", "approval", {"args": [2]}, 400),
        ("approve", "approval", {"args": {"amount": "many"}}, 409),
        *[("answer", "tool", {"result": {"city": "Oslo"}}, 200), ("approve", "approval", {"args": {"amount": 2}}, 200)]
        * 2,
        ("answer", "tool", {"result": "Rome"}, 409),
        ("approve", "approval", {}, 409),
    ]:
        assert http.post(f"{session}/{verb}", json={"id": ids[kind], **body}).status_code == status, (verb, kind, body)
    output = http.get(session, params={"wait": True}).json()["output"]
    assert ('{"city":"Oslo"}' in output, "paid 2" in output) == (True, True)


def test_a_run_goes_on_only_as_its_own_model_and_with_the_tools_that_it_had(sdk):
    system = tellask.System("memory", {"default": ScriptedModel({"main": [call("locate"), "Done."]})})
    both = topology(main=LLM()), topology(main=LLM()).replace(name="team/other")
    client = sdk(tellask.App(*both, system=system, a2a=False, grace=0))
    assert client.models.retrieve("team/other").id == "team/other"
    reply = say(client, user("Hi"), tools=LOCATE).choices[0].message
    chat = [user("Hi"), reply, {"role": "tool", "tool_call_id": reply.tool_calls[0].id, "content": "Oslo"}]
    with pytest.raises(openai.BadRequestError, match="is from the model 'topology'"):
        say(client, *chat, model="team/other")
    create = client.chat.completions.with_raw_response.create
    assert "tellask-ignored" not in create(model="topology", messages=chat, tools=LOCATE).headers
    changed = create(model="topology", messages=[{"role": "system", "content": "Rhyme."}, *chat])
    assert changed.headers["tellask-ignored"] == "instruction, tools"


def test_no_pattern_for_a_key_or_a_number_matches_an_id_that_the_server_makes(sdk):
    client = sdk(app(main=echo, secrets=[re.compile(r"[0-9a-f]{12}|\w{16}|\d{4}|sk-")]))
    assert text(client, user("Hi"), assistant(text(client, user("Hi"))), user("PIN 1234")) == "PIN [masked]"
    assert client._client.post("/runs", json={"input": "Hi"}).is_success


def test_replies_and_errors_are_as_they_are_described(sdk):
    http = sdk(app(ScriptedModel({"main": "Hi"})))._client
    description = http.get("/openapi.json").json()
    described = description["paths"]["/v1/chat/completions"]["post"]["responses"]
    for model, answer in [("topology", described["200"]), ("other", described["default"])]:
        response = http.post("/v1/chat/completions", json={"model": model, "messages": [user("Hi")], "seed": 1})
        schema = description["components"]["schemas"][answer["content"]["application/json"]["schema"]["$ref"][21:]]
        jsonschema.validate(response.json(), schema | {"components": description["components"]})
        assert all(name in response.headers for name in answer.get("headers", ()))
    assert schema["title"] == "ChatFailure"


def test_what_the_topology_decides_itself_is_listed_as_ignored(sdk):
    client = sdk(app(main=lambda ctx, text: text.upper()))
    messages = [{"role": "system", "content": "Rhyme."}, user("a"), assistant("A"), user("b")]
    raw = client.chat.completions.with_raw_response.create(model="topology", messages=messages, temperature=0, n=1)
    assert (raw.parse().choices[0].message.content, raw.headers["tellask-ignored"]) == (
        "B",
        "history, instruction, temperature",
    )


def test_bad_requests_are_refused_in_openais_shape(sdk):
    client = sdk(app())
    for status, cause, more in [
        (404, "there is no model 'gpt'; there are topology", {"model": "gpt"}),
        (400, "`n` can only be 1", {"n": 2}),
        (400, "`response_format`", {"response_format": {"type": "json_object"}}),
        (400, "`tool_choice`", {"tool_choice": "required", "tools": LOCATE}),
        (400, "two of the `tools`", {"tools": LOCATE * 2}),
        (400, "length >= 1", {"messages": []}),
        (400, "the last message", {"messages": [user("a"), assistant("b")]}),
        (400, "input_audio", {"messages": [user([{"type": "input_audio", "input_audio": {}}])]}),
        (400, "keeps no uploads", {"messages": [user([{"type": "file", "file": {"file_id": "f"}}])]}),
        (400, "not a PDF", {"messages": [user([{"type": "file", "file": {"file_data": "aGk="}}])]}),
        (400, "an image cannot", {"messages": [user([{"type": "image_url", "image_url": {"url": "file:///a"}}])]}),
        (400, "made no call", {"messages": [user("a"), {"role": "tool", "tool_call_id": "c", "content": ""}]}),
        (404, "no session", {"messages": [assistant("(Session bbbbb-ccccc-ddddd-fffff, event 4)"), user("approve")]}),
    ]:
        with pytest.raises(openai.APIStatusError) as raised:
            client.chat.completions.create(**{"model": "topology", "messages": [user("Hi")]} | more)
        assert (raised.value.status_code, raised.value.type) == (status, "invalid_request_error")
        assert cause in raised.value.body["message"]
        assert raised.value.body.keys() == {"message", "type", "param", "code"}


@BOTH
def test_a_failed_run_is_an_error_that_the_sdk_does_not_repeat(sdk, stream):
    def fail(ctx, _):
        raise ValueError("no stock")

    client = sdk(agents := app(main=fail))
    with pytest.raises(openai.APIError, match="no stock") as raised:
        say(client, user("Hi"), stream=stream)
    assert (raised.value.code, len(agents.system.sessions().get(WAIT))) == ("ValueError", 1)


def test_guards_and_tenants_apply(sdk):
    client = sdk(app(options={"token": "right"}), "wrong")
    for refused in (client.models.list, lambda: say(client, user("Hi"))):
        with pytest.raises(openai.AuthenticationError):
            refused()
    assert [model.id for model in client.with_options(api_key="right").models.list()] == ["topology"]
    assert client.with_options(api_key="right").models.retrieve("topology").owned_by == "tellask"

    rules = {"tenant": lambda request: request.headers["authorization"][7:], "authorize": lambda r, a, s: a != "edit"}
    ann = sdk(app(ScriptedModel({"main": [call("pay", amount=5), "Paid."]}), options=rules, main=LLM(tools=[pay])), "a")
    chat = [user("Pay"), assistant(text(ann, user("Pay")))]
    with pytest.raises(openai.NotFoundError):
        text(ann.with_options(api_key="b"), *chat, user("approve"))
    with pytest.raises(openai.PermissionDeniedError):
        text(ann, *chat, user('approve {"amount": 900}'))
    assert text(ann, *chat, user("approve")) == "Paid."


def test_limits_and_drains_apply_and_a_dropped_client_loses_no_run(listen):
    gate = Gate()
    http = listen(agents := app(options={"max_live_runs": 1}, main=gate.wait))
    body = {"model": "topology", "messages": [user("Hi")], "stream": True}
    with http.stream("POST", "/v1/chat/completions", json=body, headers={"Idempotency-Key": "k"}) as dropped:
        gate.reached()
    assert http.post("/v1/chat/completions", json=body).json()["error"]["type"] == "rate_limit_error"
    with http.stream("POST", "/v1/chat/completions", json=body, headers={"Idempotency-Key": "k"}) as again:
        agents.drain()
        *_, (_, last) = sse(again)
    assert f"goes on in session {dropped.headers['tellask-session']}" in last["error"]["message"]
    assert http.post("/v1/chat/completions", json=body).status_code == 503


@pytest.mark.slow
def test_the_sdk_edits_a_message_and_approves_after_a_restart_of_tellask_serve(tmp_path):
    def respond(request):
        if request.results:
            return request.results[-1]
        said = [m["content"] for m in request.messages if m["role"] == "user"]
        return Answer(calls=[Call("pay", {"amount": 5})]) if request.prompt == "Pay" else " / ".join(said)

    (tmp_path / "steps.py").write_text(
        "import tellask\n@tellask.tool(needs_approval=True)\ndef pay(amount: int):\n 'Pay.'\n return f'paid {amount}'\n"
    )

    def client_of(server):
        return openai.OpenAI(base_url=f"{server.url}/v1", api_key="t", http_client=httpx.Client(trust_env=False))

    with Provider(respond) as provider:
        (tmp_path / "shop.yaml").write_text(
            f"models: {{default: {{provider: openai, name: mock, base_url: '{provider.url}'}}}}\n"
            "agents: {clerk: {kind: llm, tools: ['steps:pay']}}"
        )
        with Server("shop.yaml", "--token", "t", cwd=tmp_path) as server, client_of(server) as client:
            assert [model.id for model in client.models.list()] == ["shop"]
            first = text(client, user("I am Ann"), model="shop", stream=True)
            assert text(client, user("I am Ann"), assistant(first), user("Who?"), model="shop") == "I am Ann / Who?"
            edited = text(client, user("I am Bo"), assistant(first), user("Who?"), model="shop", stream=True)
            assert edited == "I am Bo / Who?"
            chat = [user("Pay"), assistant(text(client, user("Pay"), model="shop", stream=True))]
            server.stop(signal.SIGKILL)
        with Server("shop.yaml", "--token", "t", cwd=tmp_path) as server, client_of(server) as client:
            assert text(client, *chat, user('approve {"amount": 3}'), model="shop", stream=True).endswith("paid 3")
