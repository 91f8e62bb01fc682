"""What providers do wrong, end to end: a system, an llm agent and the mock provider over HTTP."""

import asyncio
import socket
from collections import Counter

import pytest
from support import WAIT, Gate, check_log, completed, events, finish, topology, wait_for_event
from support.provider import (
    PROTOCOLS,
    SIGNATURE,
    Answer,
    Broken,
    Call,
    Held,
    Provider,
    Raw,
    Status,
    chat_chunk,
    model_spec,
    provider_of,
)

import tellask
from tellask import LLM
from tellask.testing import ScriptedModel

each_protocol = pytest.mark.parametrize("protocol", PROTOCOLS)
KEY = "sk-test-4f9a1c7e2b8d"


@pytest.fixture
def added():
    return []


@pytest.fixture
def adder(added):
    async def add(a: int, b: int = 0) -> int:
        """Add two numbers."""
        added.append((a, b))
        return a + b

    return topology(main=LLM(tools=[add]))


def converse(system, topology, protocol, *script, **options):
    with Provider(*script) as provider:
        result = finish(system, topology, "Go.", model=provider.spec(protocol, **options))
    assert provider.rejections == []
    check_log(events(system, result.session))
    return result, provider.requests


def fragment(name, arguments, **fields):
    return chat_chunk(tool_calls=[{**fields, "function": {"name": name, "arguments": arguments}}])


def chat_calls(**fields):
    halves = [("add", '{"a": 1, '), (None, '"b": 2}'), ("add", '{"a": 3, '), (None, '"b": 4}')]
    return [fragment(name, text, **fields) for name, text in halves]


def tool_use(index, id, input):
    block = {"type": "tool_use", "id": id, "name": "add", "input": input}
    return {"type": "content_block_start", "content_block": block, **index}


def messages_calls(id, **index):
    def delta(text):
        return {"type": "content_block_delta", "delta": {"type": "input_json_delta", "partial_json": text}, **index}

    return [tool_use(index, id, {}), delta('{"a": 1, "b": 2}'), tool_use(index, id, {}), delta('{"a": 3, "b": 4}')]


OBJECTS = [{"a": 1, "b": 2}, {"a": 3, "b": 4}]
ENDING = {
    "openai": [chat_chunk("tool_calls"), "[DONE]"],
    "anthropic": [{"type": "message_delta", "delta": {"stop_reason": "tool_use"}}, {"type": "message_stop"}],
}
ODD_CALLS = {
    "openai, all index 0": chat_calls(index=0, id="x"),
    "openai, no index": chat_calls(),
    "openai, an empty id": chat_calls(index=0, id=""),
    "openai, objects": [fragment("add", each, index=index) for index, each in enumerate(OBJECTS)],
    "anthropic, all index 0": messages_calls("x", index=0),
    "anthropic, no index": messages_calls("x"),
    "anthropic, an empty id": messages_calls("", index=0),
    "anthropic, objects": [tool_use({"index": index}, "x", each) for index, each in enumerate(OBJECTS)],
}


@pytest.mark.parametrize("case", ODD_CALLS)
def test_oddly_streamed_calls_each_run_whole_and_get_their_own_result(system, adder, added, case):
    protocol = case.partition(",")[0]
    result, requests = converse(system, adder, protocol, Raw([*ODD_CALLS[case], *ENDING[protocol]]), "3 and 7.")
    assert completed(result) == "3 and 7."
    assert sorted(added) == [(1, 2), (3, 4)]
    assert requests[1].calls == [("add", each) for each in OBJECTS]
    assert requests[1].results == ["3", "7"]


@each_protocol
@pytest.mark.parametrize(
    ("said", "cut", "told"),
    [
        (None, '{"a": 3, "b": 4', "are not valid JSON"),
        ("stop", '{"a": 3, "b": 4', "are not valid JSON"),
        ("length", '{"a": 3, "b": 4', "were cut off by the token limit"),
        ("length", "", "were cut off by the token limit"),
    ],
)
def test_a_cut_off_call_never_runs_and_the_whole_one_beside_it_does(system, adder, added, protocol, said, cut, told):
    turn = Answer(calls=[Call("add", {"a": 1, "b": 2}), Call("add", cut)], finish=said)
    result, requests = converse(system, adder, protocol, turn, "Only 3.")
    assert completed(result) == "Only 3."
    assert added == [(1, 2)]
    assert requests[1].results[0] == "3"
    assert f"The tool did not run: its arguments {told}" in requests[1].results[1]


@each_protocol
@pytest.mark.parametrize("said", ["stop", "length"])
def test_a_whole_call_runs_whatever_the_finish_reason(system, adder, added, protocol, said):
    result, requests = converse(
        system, adder, protocol, Answer("So:", calls=[Call("add", {"a": 5})], finish=said), "5."
    )
    assert (completed(result), added, requests[1].results) == ("5.", [(5, 0)], ["5"])


@each_protocol
@pytest.mark.parametrize("text", ["{'a': 1}", '{"a": 1}}', '{"a": NaN}', "[1, 2]", '"{}"', '{"a": "\\ud800"}'])
def test_malformed_arguments_go_back_as_an_error_and_later_requests_carry_valid_json(
    system, adder, added, protocol, text
):
    turns = Answer(calls=[Call("add", text)]), Answer(calls=[Call("add", {"a": 1})]), "1."
    result, requests = converse(system, adder, protocol, *turns)
    assert (completed(result), added) == ("1.", [(1, 0)])
    assert "The tool did not run" in requests[1].results[0]
    assert requests[2].calls == [("add", {}), ("add", {"a": 1})]


def spoiled(protocol, how):
    answer = Answer("Wrong.", calls=[Call("add", {"a": 9})], piece=100)
    opening = answer.chunks(protocol)[:-3]
    error = {"type": "error", "error": {"type": "api_error", "message": "it fell over"}}
    return {"ends": Raw(opening), "breaks": Broken(answer, len(opening)), "errs": Raw([*opening, error, "[DONE]"])}[how]


@each_protocol
@pytest.mark.parametrize("how", ["ends", "breaks", "errs"])
def test_a_spoiled_stream_is_retried_and_nothing_of_it_is_used(system, adder, added, protocol, how):
    result, requests = converse(system, adder, protocol, spoiled(protocol, how), "Right.")
    assert (completed(result), added) == ("Right.", [])
    assert [request.body for request in requests] == [requests[0].body] * 2
    assert [event.retrying for event in events(system, result.session, "model_failed")] == [True]


@each_protocol
def test_a_stream_that_is_always_spoiled_fails_the_run(system, adder, added, protocol):
    result, requests = converse(system, adder, protocol, spoiled(protocol, "errs"), max_retries=1)
    assert (result.status, result.output, added, len(requests)) == ("failed", None, [], 2)
    assert result.error.message.endswith("it fell over (gave up after 2 tries)")


@each_protocol
def test_signed_reasoning_goes_back_unchanged_also_after_a_restart(store, adder, protocol):
    thought = 'Hm, "é" \\ 世界\n  so add.'
    with Provider(Answer(thinking=thought, calls=[Call("add", {"a": 1})]), "1.") as provider:
        for prompt in ("Go.", "Again."):
            with tellask.System(store) as system:
                completed(finish(system, adder, prompt, session="s", model=provider.spec(protocol)))
    assert len(provider.requests) == 3
    for request in provider.requests[1:]:
        turn = request.messages[1]
        if protocol == "anthropic":
            assert turn["content"][0] == {"type": "thinking", "thinking": thought, "signature": SIGNATURE}
            assert turn["content"][1]["type"] == "tool_use"
        elif protocol == "responses":
            summary = [{"type": "summary_text", "text": thought}]
            item = {"type": "reasoning", "id": "rs_1", "summary": summary, "encrypted_content": SIGNATURE}
            assert request.body["input"][1] == item
        else:
            detail = {"type": "reasoning.text", "index": 0, "text": thought, "signature": SIGNATURE}
            assert turn["reasoning_details"] == [detail]


@each_protocol
def test_fifty_branches_finish_without_a_storm_when_the_provider_takes_five_at_once(system, protocol):
    retry_after, accepted, throttled = 0.1, [], {}

    def respond(request):
        if sum(not held.gate.is_open for held in accepted) >= 5:
            throttled.setdefault(request.prompt, []).append(request.time)
            return Status(429, "slow down", headers={"retry-after": str(retry_after)})
        accepted.append(Held(Answer(f"done {request.prompt}")))
        if len(accepted) > 5:
            # A reply takes a while, or there would never be five at once. No assertion depends on how long.
            asyncio.get_running_loop().call_later(0.01, accepted[-1].gate.open)
        return accepted[-1]

    fan = topology(main=tellask.Map(agent="ask"), ask=LLM())
    with Provider(respond) as provider:
        run = system.start(fan, list(range(50)), models={"default": provider.spec(protocol)})
        wait_for_event(system, run.session, "model_failed", 45)
        for held in accepted[:5]:
            held.gate.open()
        result = run.result().get(WAIT)

    assert completed(result) == [f"done {item}" for item in range(50)]
    # 50 answers and the first wave's 45 refusals, then at most one probe for each 5 answers.
    assert len(provider.requests) <= 50 + 45 + 10
    sent, tries, quiet_until = {}, Counter(), 0
    for request in provider.requests:
        sent.setdefault(request.prompt, []).append(request.time)
    for event in events(system, run.session):
        item = event.branch.rpartition("[")[2].rstrip("]")
        if event.kind == "model_failed":
            quiet_until = max(quiet_until, throttled[item][tries[item] - 1] + retry_after)
        elif event.kind == "model_called":
            assert sent[item][tries[item]] >= quiet_until
            tries[item] += 1
    assert tries.total() == len(provider.requests)


@each_protocol
def test_eight_hundred_calls_in_one_turn_run_under_the_cap(system, protocol):
    gate, running, peak = Gate(), set(), []

    async def square(n: int) -> int:
        """Square a number."""
        running.add(n)
        peak.append(len(running))
        await gate.wait()
        running.remove(n)
        return n * n

    with Provider(Answer(calls=[Call("square", {"n": n}) for n in range(800)], piece=99), "Done.") as provider:
        run = system.start(topology(main=LLM(tools=[square])), models={"default": provider.spec(protocol)})
        gate.reached(16)
        assert len(events(system, run.session, "tool_called")) == 16
        gate.open()
        assert completed(run.result().get(WAIT)) == "Done."
    assert (len(peak), max(peak)) == (800, 16)
    assert provider.requests[1].results == [str(n * n) for n in range(800)]


@pytest.mark.parametrize("protocol", ["openai", "anthropic"])  # Responses gives no usage before its end.
def test_after_twenty_runs_are_cancelled_mid_stream_the_next_works_and_known_usage_is_counted(system, protocol):
    usage = {
        "openai": {**chat_chunk(), "choices": [], "usage": {"prompt_tokens": 10, "completion_tokens": 1}},
        "anthropic": Answer().chunks("anthropic")[0],
    }
    text = {"openai": Answer("Hel").chunks("openai")[1:2], "anthropic": Answer("Hel").chunks("anthropic")[2:4]}
    opening = [usage[protocol], *text[protocol]]
    # Each stream begins once its run has a reader, and then stalls.
    heads = [Held(Held(Raw(opening), after=len(opening)), after=None) for _ in range(20)]

    def respond(request):
        return "Fine." if request.prompt == "next" else heads[int(request.prompt)]

    agent = topology(main=LLM())
    with Provider(respond) as provider:
        models = {"default": provider.spec(protocol, max_concurrency=2)}
        runs = [system.start(agent, str(number), models=models) for number in range(20)]
        for count in range(20):
            provider.wait_until(lambda count=count: len(provider.requests) >= min(count + 2, 20))
            number = int(provider.requests[count].prompt)
            with runs[number].events(tokens=True) as stream:
                next(stream)
                heads[number].gate.open()
                assert next(event for event in stream if event.kind == "token").text == "Hel"
            assert len(provider.requests) == min(count + 2, 20)
            runs[number].cancel()
            result = runs[number].result().get(WAIT)
            assert (result.status, result.usage) == ("cancelled", tellask.Usage(10, 1))
            check_log(events(system, result.session))
        provider.wait_until(lambda: provider.disconnects == 20)
        assert completed(system.start(agent, "next", models=models).result().get(WAIT)) == "Fine."


def test_runs_that_are_cancelled_while_they_queue_for_a_connection_send_nothing(system):
    agent = topology(main=LLM())
    with Provider(lambda request: "Fine." if request.prompt == "next" else Held(Answer("Hello."))) as provider:
        models = {"default": provider.spec(max_concurrency=2)}
        runs = [system.start(agent, str(number), models=models) for number in range(20)]
        for run in runs:
            wait_for_event(system, run.session, "prompted")
        provider.wait_until(lambda: provider.active == 2)
        streaming = {int(request.prompt) for request in provider.requests}
        for number in sorted(range(20), key=streaming.__contains__):
            runs[number].cancel()
            assert runs[number].result().get(WAIT).status == "cancelled"
        assert completed(system.start(agent, "next", models=models).result().get(WAIT)) == "Fine."
    assert len(provider.requests) == 3


@each_protocol
@pytest.mark.parametrize("finished", [0, 1, 3])
@pytest.mark.parametrize("at_once", [1, 3])
def test_a_conversation_cancelled_among_its_tool_calls_is_accepted_and_keeps_its_results(
    system, protocol, finished, at_once
):
    gate = Gate()

    async def fetch(n: int) -> str:
        """Fetch a page."""
        if n >= finished:
            await gate.wait()
        return f"page {n}"

    def respond(request):
        if request.prompt == "Stop that.":
            return "Stopped."
        return Held(Answer("Well")) if request.results else Answer(calls=[Call("fetch", {"n": n}) for n in range(3)])

    agent = topology(main=LLM(tools=[fetch], max_concurrency=at_once))
    running = min(at_once, 3 - finished)
    with Provider(respond) as provider:
        models = {"default": provider.spec(protocol)}
        run = system.start(agent, "Fetch.", models=models)
        gate.reached(running)
        if finished:
            wait_for_event(system, run.session, "tool_returned", finished)
        provider.wait_until(lambda: running or len(provider.requests) == 2)
        run.cancel()
        assert run.result().get(WAIT).status == "cancelled"
        assert (
            completed(finish(system, agent, "Stop that.", session=run.session, model=models["default"])) == "Stopped."
        )

    assert provider.rejections == []
    results = provider.requests[-1].results
    assert results[:finished] == [f"page {n}" for n in range(finished)]
    assert ["outcome is unknown" in text for text in results[finished : finished + running]] == [True] * running
    assert ["before it ran" in text for text in results[finished + running :]] == [True] * (3 - finished - running)
    check_log(events(system, run.session))


@each_protocol
def test_an_unreachable_model_gives_one_line_with_its_address(system, protocol):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{deaf.getsockname()[1]}"
        model = model_spec(protocol, base_url=url, max_retries=1)
        error = finish(system, topology(main=LLM()), model=model).error
    assert (error.type, error.branch, error.traceback) == ("ModelError", "main", None)
    assert error.message.startswith(f"{provider_of(protocol)}/mock at {url}/v1/")
    assert error.message.endswith(": cannot connect: Connection refused (gave up after 2 tries)")


@each_protocol
def test_a_missing_key_is_named_before_anything_is_sent_or_stored(system, protocol, monkeypatch):
    monkeypatch.delenv("MOCK_KEY", raising=False)
    with Provider("Hello.") as provider, pytest.raises(tellask.Refused) as caught:
        system.start(topology(main=LLM()), models={"default": provider.spec(protocol, api_key_env="MOCK_KEY")})
    assert (
        str(caught.value) == f"{provider_of(protocol)}/mock: there is no API key: set MOCK_KEY, which api_key_env names"
    )
    assert (provider.requests, system.sessions().get(WAIT)) == ([], [])


@each_protocol
def test_a_refused_key_gives_one_line_and_is_not_tried_again(system, adder, protocol):
    result, requests = converse(system, adder, protocol, Status(401, "Incorrect API key provided."))
    assert (result.error.type, result.error.traceback, len(requests)) == ("ModelError", None, 1)
    assert result.error.message.endswith(": HTTP 401: Incorrect API key provided.")


@each_protocol
def test_no_key_reaches_the_store_even_if_the_provider_repeats_it(tmp_path, monkeypatch, adder, protocol):
    monkeypatch.setenv(f"{provider_of(protocol).upper()}_API_KEY", KEY)
    script = (
        Answer(calls=[Call("add", {"a": 1})]),
        Raw([{"type": "error", "error": {"message": f"{KEY} broke it"}}]),
        "Done.",
        Status(401, f"Neither {KEY} nor gateway-{KEY[::-1]} is known."),
    )
    with Provider(*script) as provider, tellask.System(tmp_path / "store.db") as system:
        model = provider.spec(protocol, headers={"x-gateway": f"gateway-{KEY[::-1]}"})
        results = [finish(system, adder, session="s", model=model) for _ in range(2)]
    assert [result.status for result in results] == ["completed", "failed"]
    assert KEY in str(provider.requests[0].headers)
    stored = b"".join(path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
    assert b"Neither [hidden] nor [hidden] is known." in stored
    assert KEY.encode() not in stored
    assert KEY[::-1].encode() not in stored


def test_topologies_that_differ_in_their_timeout_for_a_model_still_share_its_limits(system):
    held = Held(Answer("Done."))
    with Provider(held) as provider:
        runs = []
        for timeout in (100, 200):
            agent = topology(main=LLM(), models={"default": provider.spec(max_concurrency=1, timeout=timeout)})
            runs.append(system.start(agent))
            wait_for_event(system, runs[-1].session, "prompted")
        # A run with a model of its own takes the same steps later, and more, so the second has had its chance.
        completed(finish(system, agent, model=ScriptedModel({"main": "Hello."})))
        assert [len(events(system, run.session, "model_called")) for run in runs] == [1, 0]
        held.gate.open()
        assert [completed(run.result().get(WAIT)) for run in runs] == ["Done."] * 2
