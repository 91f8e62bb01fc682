"""Prompt caching: what is marked, who writes it, and what it costs."""

import asyncio
import json
import threading

import pytest
from support import WAIT, completed, events, finish, topology, wait_for_event
from support.provider import PROTOCOLS, Answer, Call, Held, Provider
from support.vendors import Cache, refusal
from support.virtual import virtual_time

import tellask
from tellask import LLM, Map, Memory, ModelError, ModelSpec, Price, Reply, Text

LONG = "Follow the house style. " * 834
"""5,000 tokens."""


async def look(n: int) -> str:
    """Look something up."""
    return f"page {n} " * 100


def caching(provider, protocol="anthropic", **options):
    return provider.spec(protocol, cache=True, price=Price(**Cache.PRICE), **options)


def marks(request):
    return json.dumps(request.body).count("cache_control")


@pytest.mark.parametrize("tools", [[], [look]])
def test_two_hundred_agents_write_their_instruction_once_and_pay_what_the_provider_bills(system, tools):
    cache, first = Cache(), Held("", after=None)
    writing = threading.Event()

    def respond(request):
        answer = cache.charge(request, "Done.")
        if answer.written_tokens and not first.answer:
            first.answer = answer
            writing.set()
            return first
        return answer

    agents = topology(main=Map(agent="ask"), ask=LLM(instruction=LONG, tools=tools))
    with Provider(respond) as provider:
        run = system.start(agents, list(range(200)), models={"default": caching(provider)})
        wait_for_event(system, run.session, "prompted", 200)
        assert writing.wait(WAIT)
        cache.begin()
        first.gate.open()
        result = run.result().get(WAIT)
    assert completed(result) == ["Done."] * 200
    assert sum(answer.written_tokens >= 5000 for answer in cache.answers) == 1
    # One request may have left before a second was known to share its instruction.
    assert sum(answer.cached_tokens >= 5000 for answer in cache.answers) >= 198
    assert result.usage.cost == pytest.approx(cache.bill)
    assert result.usage.cached_tokens == sum(answer.cached_tokens for answer in cache.answers)


def test_each_turn_reads_all_that_the_last_one_sent_even_after_many_calls(system):
    cache = Cache()

    def respond(request):
        cache.begin()
        calls = [Call("look", {"n": len(request.results) + n}) for n in range(30)]
        return cache.charge(request, Answer(calls=calls) if len(request.results) < 90 else "Done.")

    with Provider(respond) as provider:
        result = finish(system, topology(main=LLM(instruction=LONG, tools=[look])), model=caching(provider))
    assert [answer.cached_tokens for answer in cache.answers] == [0, *(a.input_tokens for a in cache.answers[:-1])]
    assert (len(cache.answers), result.usage.cost) == (4, pytest.approx(cache.bill))


@pytest.mark.parametrize(
    ("agents", "input"),
    [
        ({"main": LLM(instruction=LONG)}, "Once."),
        ({"main": Map(agent="ask"), "ask": LLM(instruction="{{ input }}" + LONG)}, [1, 2, 3]),
        ({"main": Map(agent="ask"), "ask": LLM(instruction="Short.", prompt=LONG + "{{ input }}")}, [1, 2, 3]),
    ],
)
def test_what_nobody_will_read_again_is_not_marked(system, agents, input):
    with Provider("Done.") as provider:
        completed(finish(system, topology(**agents), input, model=caching(provider)))
    assert set(map(marks, provider.requests)) == {0}


@pytest.mark.parametrize(("memory", "expected"), [(True, [0, 3, 3]), (Memory(last_turns=1), [0, 1, 1])])
def test_a_chat_is_marked_once_it_goes_on_unless_its_window_moves(system, memory, expected):
    with Provider("Done.") as provider:
        for _ in range(3):
            finish(system, topology(main=LLM(instruction=LONG, memory=memory)), session="s", model=caching(provider))
    assert list(map(marks, provider.requests)) == expected


def test_nothing_is_marked_unasked_at_another_address_or_beside_the_users_own_marks(system):
    agents = topology(main=LLM(instruction=LONG, tools=[look]))
    with Provider("Done.") as provider:
        finish(system, agents, model=provider.spec("anthropic"))
        finish(system, agents, model=caching(provider, params={"cache_control": {"type": "ephemeral", "ttl": "1h"}}))
    assert list(map(marks, provider.requests)) == [0, 1]


@pytest.mark.parametrize(
    ("provider", "cache", "expected"), [("anthropic", None, True), ("anthropic", False, False), ("openai", None, False)]
)
def test_the_cache_is_on_by_default_at_anthropics_own_address(system, monkeypatch, provider, cache, expected):
    monkeypatch.setenv(f"{provider.upper()}_API_KEY", "unused")
    agents = topology(main=LLM(), models={"default": ModelSpec(provider=provider, name="m", cache=cache)})
    assert system._resources.bind(agents, {})["main"].models[0].cache is expected  # Binding opens no connection.


@pytest.mark.parametrize(
    ("protocol", "name", "mark"),
    [("responses", "gpt", "prompt_cache_breakpoint"), ("openai", "claude", "cache_control")],
)
def test_openais_protocols_get_a_mark_until_the_server_refuses_it(system, protocol, name, mark):
    def respond(request):
        return refusal(f"Unknown parameter: '{mark}'.") if request.number and mark in str(request.body) else "Done."

    with Provider(respond) as provider:
        for _ in range(3):
            agents = topology(main=LLM(instruction=LONG, tools=[look]))
            completed(finish(system, agents, model=caching(provider, protocol, name=name)))
    assert [mark in str(request.body) for request in provider.requests] == [True, True, False, False]
    assert {request.instruction for request in provider.requests} == {LONG}


@pytest.mark.parametrize("protocol", PROTOCOLS)
@pytest.mark.parametrize(("price", "cost"), [(Price(input=10, cached_input=1), 0.1009), (Price(input=10), 1.0)])
def test_tokens_from_the_cache_cost_the_cached_price(system, protocol, price, cost):
    with Provider(Answer("Hi", input_tokens=100_000, cached_tokens=99_900, reasoning_tokens=3)) as provider:
        result = finish(system, topology(main=LLM()), model=provider.spec(protocol, price=price))
    assert (result.usage.cost, result.usage.cached_tokens, result.usage.reasoning_tokens) == (
        pytest.approx(cost),
        99_900,
        3,
    )
    assert events(system, result.session, "model_replied")[0].usage == result.usage


class Slow:
    """Begins its replies after so many seconds, and ends them 100 later. The first few requests fail instead."""

    def __init__(self, seconds, failures=0):
        self.times, self.scopes = [], []
        self._seconds, self._failures = seconds, failures

    async def respond(self, request, report):
        self.times.append(round(asyncio.get_running_loop().time(), 1))
        self.scopes.append(request.cache)
        fails = len(self.times) <= self._failures
        await asyncio.sleep(self._seconds)
        if fails:
            raise ModelError("no good")
        report("Done.")
        await asyncio.sleep(100)
        return Reply((Text("Done."),))


def fan_out(model, *pauses):
    spec = ModelSpec(provider="anthropic", name="any", cache=True)
    agents = topology(main=Map(agent="ask", join="settled"), ask=LLM(instruction=LONG), models={"default": spec})

    async def main(system):
        for pause in pauses or (0,):
            await asyncio.sleep(pause)
            completed(await system.start(agents, [1, 2, 3, 4], models={"default": model}).result())

    virtual_time(main)
    return model.times


def test_the_rest_are_held_until_the_first_reply_begins_and_again_only_when_the_cache_is_cold():
    model = Slow(3)
    assert fan_out(model, 0, 4, 1000) == [0, 3, 3, 3, *[110] * 4, 1213, 1216, 1216, 1216]
    assert set(model.scopes) == {"instruction"}


def test_when_the_writer_fails_the_next_request_takes_its_place():
    assert fan_out(Slow(3, failures=1)) == [0, 3, 6, 6]


@pytest.mark.parametrize(("model", "times"), [(Slow(500), [0, 20, 20, 20]), (Slow(15, failures=9), [0, 15, 20, 20])])
def test_the_hold_is_bounded(model, times):
    assert fan_out(model) == times


def test_cancelling_the_writers_run_frees_the_requests_of_another():
    spec, model = ModelSpec(provider="anthropic", name="any", cache=True), Slow(10)
    agents = topology(main=LLM(instruction=LONG, tools=[look]), models={"default": spec})

    async def main(system: tellask.System):
        runs = []
        for _ in range(3):
            runs.append(system.start(agents, models={"default": model}))
            await asyncio.sleep(1)
        await runs[1].cancel()
        await runs[0].cancel()
        return completed(await runs[2].result())

    assert (virtual_time(main), model.times) == ("Done.", [0, 3])


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_the_hold_ends_when_a_reply_of_only_tool_calls_begins(system, monkeypatch, protocol):
    monkeypatch.setattr("tellask.actors.services.prefixes.HOLD_SECONDS", 3600)
    first = Held(Answer(calls=[Call("look", {"n": 1})], piece=1), after=4)
    agents = topology(main=Map(agent="ask"), ask=LLM(instruction=LONG, tools=[look]))
    with Provider(first, "Done.") as provider:
        run = system.start(agents, [1, 2], models={"default": caching(provider, protocol)})
        provider.wait_until(lambda: len(provider.requests) == 2)
        first.gate.open()
        assert completed(run.result().get(WAIT)) == ["Done."] * 2
