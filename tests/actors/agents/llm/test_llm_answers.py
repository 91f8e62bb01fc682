"""What an llm agent makes of its model's answer: typed output, refusals, tokens and usage."""

import asyncio
import dataclasses
from typing import Literal, TypedDict

import msgspec
import pydantic
import pytest
from support import completed, events, finish, topology

import tellask
from tellask import LLM, Reply, Text, Usage
from tellask.testing import ScriptedModel, call


class AsStruct(msgspec.Struct):
    line: int
    note: str = "none"


@dataclasses.dataclass
class AsDataclass:
    line: int
    note: str = "none"


class AsTypedDict(TypedDict):
    line: int
    note: str


class AsPydantic(pydantic.BaseModel):
    line: int
    note: str = "none"


FINDING = {"line": 3, "note": "unused"}
each_type = pytest.mark.parametrize("output", [AsStruct, AsDataclass, AsTypedDict, AsPydantic])


def answer(system, script, **keys):
    model = ScriptedModel({"main": script})
    return finish(system, topology(main=LLM(**keys)), "Go.", model=model), model.requests


def ping() -> str:
    """Ping."""
    return "pong"


@each_type
def test_a_typed_answer_is_described_to_the_model_and_comes_out_as_plain_data(system, output):
    result, [request] = answer(system, {**FINDING, "extra": 1}, instruction="Review.", output=output, save_as="found")
    assert (completed(result), result.state) == (FINDING, {"found": FINDING})
    assert list(request.output_schema["properties"]) == ["line", "note"]
    assert request.instruction.startswith("Review.\n\n")
    assert request.instruction.endswith(msgspec.json.encode(request.output_schema).decode())


@each_type
def test_an_invalid_answer_is_sent_back_with_the_reason(system, output):
    result, requests = answer(system, ["Line 3.", {"line": "three", "note": ""}, FINDING], output=output)
    assert completed(result) == FINDING
    said = requests[-1].messages
    assert [message.role for message in said] == ["user", "assistant", "user", "assistant", "user"]
    assert said[2].text.startswith("That answer cannot be used: not valid JSON")
    assert "line" in said[4].text
    assert len(events(system, result.session, "answer_rejected")) == 2


@pytest.mark.parametrize(
    ("output", "text", "value"),
    [
        (AsStruct, '{"line": 3}', {"line": 3, "note": "none"}),
        (AsStruct, 'Here:\n```json\n{"line": 3}\n```\nDone.', {"line": 3, "note": "none"}),
        (AsStruct, '```\n{"line": 3, "note": "```x```"}\n```', {"line": 3, "note": "```x```"}),
        (AsStruct, 'In\n```python\nx = 1\n```\nI found\n```json\n{"line": 3}\n```', {"line": 3, "note": "none"}),
        (Literal["yes", "no"], " yes\n", "yes"),
        (Literal["yes", "no"], '"no"', "no"),
        (list[int], "[1, 2]", [1, 2]),
        (int | None, "null", None),
        (dict[str, set[str]], '{"tags": ["b", "a"]}', {"tags": ["b", "a"]}),
    ],
)
def test_an_answer_that_fits_is_taken_at_the_first_try(system, output, text, value):
    result, requests = answer(system, text, output=output)
    assert (completed(result), len(requests)) == (value, 1)


@pytest.mark.parametrize(("max_turns", "asked"), [(20, 3), (2, 2)])
def test_an_answer_that_never_fits_fails_with_the_reason(system, max_turns, asked):
    result, requests = answer(system, {"note": "x"}, output=AsStruct, max_turns=max_turns)
    assert str(result.error) == (
        "main: InvalidOutput: its answer does not fit `output`: Object missing required field `line`"
    )
    assert (result.error.traceback, len(requests)) == (None, asked)


def test_a_validator_of_the_users_rejects_an_answer_in_its_own_words(system):
    @dataclasses.dataclass
    class Even:
        n: int

        def __post_init__(self):
            if self.n % 2:
                raise ValueError("n must be even")

    result, requests = answer(system, [{"n": 1}, {"n": 2}], output=Even)
    assert completed(result) == {"n": 2}
    assert "n must be even" in requests[1].messages[-1].text


def test_a_typed_answer_that_is_cut_off_is_said_to_be(system):
    result, _ = answer(system, Reply((Text('{"line": 3, "no'),), "length"), output=AsStruct)
    assert "it was cut off by the token limit" in result.error.message


def test_text_that_is_cut_off_is_an_answer_unless_there_is_none(system):
    assert completed(answer(system, Reply((Text("It was a dark and"),), "length"))[0]) == "It was a dark and"
    for keys in ({}, {"output": AsStruct}):
        result, requests = answer(system, Reply((), "length"), **keys)
        assert (result.status, len(requests)) == ("failed", 1)
        assert (
            result.error.cause == "TokenLimit: the model reached its token limit before it answered; raise max_tokens"
        )


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ((Text("I cannot."), call("ping")), "the model refused to answer: I cannot."),
        ((), "the model refused to answer"),
    ],
)
def test_a_refusal_fails_the_agent_and_none_of_its_calls_runs(system, content, message):
    result, requests = answer(system, Reply(content, "refusal"), tools=[ping])
    assert (result.error.type, result.error.message, len(requests)) == ("ModelRefusal", message, 1)
    assert events(system, result.session, "tool_called") == []


@pytest.mark.parametrize("bad", [["no", "no", "no"], [Reply((), "refusal")], [tellask.ModelError("down")]])
def test_a_retry_asks_again_for_the_failed_turn_and_repeats_nothing_before_it(system, bad):
    replies = iter([call("ping"), *bad, FINDING])
    retry = tellask.Retry(attempts=2, backoff=0)
    result, requests = answer(system, lambda request: next(replies), output=AsStruct, tools=[ping], retry=retry)
    assert completed(result) == FINDING
    assert (len(requests), requests[-1].messages) == (len(bad) + 2, requests[-2].messages)
    assert len(events(system, result.session, "tool_called")) == 1


def streamed(script, *, tokens):
    async def main():
        async with tellask.System("memory", {"default": ScriptedModel({"main": script})}) as system:
            run = system.start(topology(main=LLM(tools=[ping])), "Go.")
            return [event async for event in run.events(tokens=tokens)], await system.events(run.session)

    return asyncio.run(main())


def test_tokens_come_between_a_call_and_its_reply_and_never_reach_the_log():
    heard, log = streamed([["Let me", call("ping")], "It said pong."], tokens=True)
    assert [event.text if event.kind == "token" else event.kind for event in heard] == [
        *("run_started", "agent_started", "prompted"),
        *("model_called", "Let", " me", "model_replied", "tool_called", "tool_returned"),
        *("model_called", "It", " said", " pong.", "model_replied"),
        *("agent_finished", "run_finished"),
    ]
    assert [event for event in heard if event.kind != "token"] == log
    calls = [event.seq for event in log if event.kind == "model_called"]
    tokens = [(event.seq, event.agent, event.branch) for event in heard if event.kind == "token"]
    assert tokens == [(calls[0], "main", "main")] * 2 + [(calls[1], "main", "main")] * 3


def test_a_reader_that_did_not_ask_for_tokens_gets_none():
    heard, log = streamed("Some words.", tokens=False)
    assert heard == log


def test_usage_adds_up_over_turns_and_agents_at_each_models_price_and_starts_afresh_with_each_run(system):
    def priced(input, output):
        return tellask.ModelSpec(provider="openai", name="any", price=tellask.Price(input=input, output=output))

    def replying(*content):
        return Reply(content, usage=Usage(1000, 100))

    model = ScriptedModel({"a": [replying(call("ping")), replying(Text("A"))], "b": replying(Text("B"))})
    pair = topology(
        main=tellask.Sequence(steps=["a", "b"]),
        a=LLM(tools=[ping], memory=False),
        b=LLM(model="large"),
        models={"default": priced(1, 10), "large": priced(20, 100)},
    )
    for _ in range(2):
        result = system.start(pair, session="s", models={"default": model, "large": model}).result().get()
        assert (result.usage.input_tokens, result.usage.output_tokens) == (3000, 300)
        assert result.usage.cost == pytest.approx(0.034)
    costs = [event.usage.cost for event in events(system, "s", "model_replied")]
    assert costs == pytest.approx([0.002, 0.002, 0.03] * 2)


def test_a_failed_run_still_counts_what_it_spent(system):
    result, _ = answer(system, Reply((Text("no"),), usage=Usage(7, 2)), output=AsStruct)
    assert (result.status, result.usage) == ("failed", Usage(21, 6))
