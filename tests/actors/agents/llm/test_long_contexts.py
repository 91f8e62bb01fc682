"""Results that are cut, requests that are too long, and the ends of an agent's turns."""

import re

import pytest
from msgspec.structs import replace
from support import WAIT, check_conversation, check_log, completed, events, finish, survivor, topology
from support.provider import PROTOCOLS, Answer, Call, Provider, Status
from support.vendors import windowed

import tellask
from tellask import LLM, Document, Memory, ModelError, tool
from tellask.testing import ScriptedModel, call, simulate

NEEDLE = "the code is 7391"


def lines(count):
    return "".join(f"{n:07} {NEEDLE if n == count // 2 else 'nothing to see'}".ljust(49) + "\n" for n in range(count))


async def dump(count: int) -> str:
    """Give so many lines of 50 characters."""
    return lines(count)


def id_in(text):
    return re.search(r'with the id "(\w+)"', text)[1]


def size_of(request):
    parts = [inner for m in request.messages for part in m.content for inner in getattr(part, "content", [part])]
    texts = (getattr(part, name, None) or "" for part in parts for name in ("text", "data", "arguments"))
    return len(request.instruction) + sum(map(len, texts))


def limited(characters, reply):
    """A model of one's own that takes so many characters."""

    def respond(request):
        check_conversation(request.messages)
        if size_of(request) > characters:
            return ModelError("too long for me", overflow=True)
        return "A summary." if request.purpose == "summary" else reply(request)

    return ScriptedModel(respond)


def searcher(request):
    """Dumps as many lines as the prompt says, and looks for the needle in what is cut."""
    last = request.messages[-1]
    if last.role == "user":
        return call("dump", count=int(last.text))
    if last.content[0].name == "dump" and "not shown" in last.text:
        return call("read_result", id=id_in(last.text), search="THE CODE")
    return re.search(NEEDLE, last.text)[0]


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_a_result_that_the_provider_refuses_is_cut_and_can_be_searched_and_the_log_has_it_whole(system, protocol):
    def respond(request):
        if not request.results:
            return Answer(calls=[Call("dump", {"count": 32_000})])
        search = Call("read_result", {"id": id_in(request.results[0]), "search": "code"})
        return request.results[1] if request.results[1:] else Answer(calls=[search])

    with Provider(windowed(125_000, respond)) as provider:
        result = finish(system, topology(main=LLM(tools=[dump])), model=provider.spec(protocol, max_retries=0))
    assert completed(result).split() == ["[At", "800000]", "0016000", *NEEDLE.split()]
    shown = provider.requests[-1].results[0]
    assert (shown[:8000], shown[-8000:], len(shown) < 16_200) == (lines(32_000)[:8000], lines(32_000)[-8000:], True)
    assert events(system, result.session, "tool_returned")[0].content[0].text == lines(32_000)
    assert [(event.overflow, event.retrying) for event in events(system, result.session, "model_failed")] == [
        (True, False)
    ]
    assert (len(provider.requests), provider.rejections) == (4, [])
    check_log(events(system, result.session))


@pytest.mark.slow
@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_three_hundred_turns_with_a_five_megabyte_result_fit_a_hundred_thousand_tokens(system, protocol):
    seen = {"turns": 0}

    def respond(request):
        if not request.tools:
            return "We have dumped many things."
        turn = seen["turns"] = seen["turns"] + 1
        if turn == 11:
            seen["id"] = id_in(request.results[-1])
        if turn == 299:
            assert not any(seen["id"] in text for text in request.results), "it has been summarised by now"
            return Answer(calls=[Call("read_result", {"id": seen["id"], "search": "code is"})])
        count = 100_000 if turn == 10 else 60 + turn % 7
        return request.results[-1] if turn == 300 else Answer(calls=[Call("dump", {"count": count})])

    with Provider(windowed(100_000, respond)) as provider:
        result = finish(system, topology(main=LLM(tools=[dump], max_turns=300)), model=provider.spec(protocol))
    assert completed(result).split() == ["[At", "2500000]", "0050000", *NEEDLE.split()]
    assert (len(provider.requests) < 310, provider.rejections) == (True, [])
    check_log(events(system, result.session))


@pytest.mark.parametrize(
    ("agent", "limit"),
    [
        (LLM(tools=[tool(max_output=1000)(dump)]), 1000),
        (LLM(tools=[dump], max_output=2000), 2000),
        (LLM(tools=[tool(max_output=3000)(dump)], max_output=100), 3000),
        (LLM(tools=[dump], memory=Memory(summarize_after_tokens=4000)), 4000),
    ],
)
def test_a_limit_cuts_a_result_before_it_is_sent_and_leaves_a_shorter_one(system, agent, limit):
    model = ScriptedModel(searcher)
    assert [
        completed(finish(system, topology(main=agent), count, session=str(count), model=model)) for count in (20, 999)
    ] == [NEEDLE] * 2
    assert [[each.name for each in request.tools] for request in model.requests] == [["dump"]] * 3 + [
        ["dump", "read_result"]
    ] * 2
    (cut,) = events(system, "999", "truncated")
    assert (cut.limits, events(system, "20", "truncated")) == (
        ((id_in(model.requests[3].messages[-1].text), limit),),
        [],
    )


def reading(system, *arguments, text=None):
    async def big() -> str:
        """Give a long text."""
        return text or lines(100)

    def read(request):
        id = id_in(request.messages[-1].text)
        return [call("read_result", **{"id": id, **each}) for each in arguments]

    model = ScriptedModel({"main": [call("big"), read, "Done."]})
    completed(finish(system, topology(main=LLM(tools=[big], max_output=1000)), model=model))
    return [part.text for part in model.requests[-1].messages[-1].content]


def test_the_pages_of_a_result_make_up_all_of_it(system):
    pages = [text.partition("\n") for text in reading(system, *({"offset": n} for n in range(0, 5000, 1000)))]
    assert "".join(page for _, _, page in pages) == lines(100)
    assert pages[-1][0] == "[Characters 4000 to 5000 of 5000]"


def test_a_search_is_plain_text_and_says_where_to_go_on(system):
    many, none = reading(system, {"search": "NOTHING", "offset": None}, {"search": ".*"})
    offset = int(re.search(r"more matches from the offset (\d+)", many)[1])
    assert (len(many) < 1100, offset // 50, none) == (True, many.count("[At "), "[No match.]")
    (in_one_line,) = reading(system, {"search": "pin"}, text="é" * 9000 + "pin" + "é" * 9000)
    assert in_one_line == f"[At 8850] {'é' * 150}pin{'é' * 150}"


def test_matches_that_lie_close_in_one_long_line_are_each_shown(system):
    (found,) = reading(system, {"search": "error"}, text=f"ERROR 1{'.' * 142}ERROR 2 disk full{'.' * 2000}")
    assert (found.count("[At "), "disk full" in found) == (2, True)


def test_a_wrong_call_to_the_reader_is_told_what_to_mend(system):
    unknown, late, negative = reading(system, {"id": "x"}, {"offset": 5000}, {"offset": -1})
    assert re.search(r"no cut result has the id 'x'; the ids are \w+ \(from big\)", unknown)
    assert ("5000 characters" in late, ">= 0" in negative) == (True, True)


def test_the_reader_gives_way_to_a_tool_of_its_name(system):
    model = ScriptedModel({"main": [call("read_result", count=100), "Done."]})
    finish(system, topology(main=LLM(tools=[tool(name="read_result")(dump)], max_output=500)), model=model)
    assert "call read_result_ with" in model.requests[1].messages[-1].text


def test_a_cut_lasts_through_a_handoff_a_restart_and_later_runs(store):
    def reply(request):
        if request.agent == "main":
            return call("transfer_to_heir") if request.messages[1:] else call("dump", count=9999)
        if request.messages[-1].role == "tool" and request.messages[-1].content[0].name == "read_result":
            return request.messages[-1].text.split(maxsplit=3)[3].strip()
        return call("read_result", id=id_in(request.messages[2].text), search="code")

    agents = topology(main=LLM(tools=[dump], hands_off_to=["heir"]), heir=LLM())
    for _ in range(3):
        with tellask.System(store) as system:
            assert completed(finish(system, agents, session="s", model=limited(50_000, reply))) == NEEDLE
            assert len(events(system, "s", "model_failed")) == 1


def test_many_results_of_one_turn_are_cut_until_they_fit(system):
    model = limited(30_000, lambda r: "Done." if r.messages[1:] else [call("dump", count=200 + n) for n in range(20)])
    assert completed(finish(system, topology(main=LLM(tools=[dump])), model=model)) == "Done."
    assert [part.text[:50] for part in model.requests[-1].messages[-1].content] == [lines(9)[:50]] * 20


def test_a_call_whose_own_arguments_do_not_fit_is_summarised(system):
    async def write(text: str) -> str:
        """Write a text."""
        return "Written."

    model = limited(20_000, lambda r: "Done." if "summary" in r.messages[0].text else call("write", text="x" * 19_000))
    assert completed(finish(system, topology(main=LLM(tools=[write])), "y" * 2000, model=model)) == "Done."


def test_a_file_that_does_not_fit_is_named(system):
    async def scan() -> Document:
        """Scan a book."""
        return Document.from_bytes(b"%PDF-1.7" + bytes(100_000))

    model = limited(30_000, lambda request: request.messages[-1].text if request.messages[1:] else call("scan"))
    assert "1 images or documents do not fit" in completed(
        finish(system, topology(main=LLM(tools=[scan])), model=model)
    )


@pytest.mark.parametrize("sizes", [[3000] * 60, [10, 10, 200_000, 10], [200_000]])
def test_a_conversation_that_a_larger_model_left_goes_on_under_a_small_one(system, sizes):
    agents = topology(main=LLM())
    for size in sizes:
        finish(system, agents, "x" * size, session="s", model=ScriptedModel({"main": "Noted."}))
    model = limited(20_000, lambda request: request.messages[-1].text)
    assert completed(finish(system, agents, "And now?", session="s", model=model)) == "And now?"
    model.requests.clear()
    assert completed(finish(system, agents, "Next.", session="s", model=model)) == "Next."
    assert (len(model.requests), model.requests[0].messages[0].text.endswith("A summary.")) == (1, True)
    check_log(events(system, "s"))


@pytest.mark.parametrize("agent", [LLM(prompt="x" * 30_000), LLM(instruction="x" * 30_000)])
def test_a_prompt_that_can_never_fit_fails_with_the_cause_and_goes_on_under_a_larger_model(system, agent):
    model = limited(20_000, None)
    error = finish(system, topology(main=agent), session="s", model=model).error
    assert (error.type, len(model.requests)) == ("ModelError", 1)
    assert error.message.startswith("too long for me (no result or earlier turn is left to shorten")
    resumed = system.resume(topology(main=agent), "s", models={"default": limited(99_000, lambda request: "Fits.")})
    assert completed(resumed.result().get(WAIT)) == "Fits."
    check_log(events(system, "s"))


def test_a_model_that_refuses_everything_as_too_long_is_not_asked_for_ever(system):
    replies = iter([call("dump", count=count) for count in (900, 901, 902)])
    model = ScriptedModel(lambda request: next(replies, ModelError("no", overflow=True)))
    assert finish(system, topology(main=LLM(tools=[dump])), session="s", model=model).error.type == "ModelError"
    assert len(model.requests) < 20


@pytest.mark.parametrize(
    "refused",
    [
        Status(413, "Request exceeds the maximum size", type="request_too_large"),
        Status(400, "The input token count (1196265) exceeds the maximum number of tokens allowed (1048575)."),
        Status(400, "request (9214 tokens) exceeds the available context size (8192 tokens), try increasing it"),
        Status(400, "input length and `max_tokens` exceed context limit: 188240 + 21333 > 200000"),
        Status(400, "Invalid 'input[2].output': string too long. Expected a string with maximum length 10485760."),
        Status(400, "This model's maximum prompt length is 131072 but the request contains 537812 tokens."),
        Status(500, "prompt too long; exceeded max context length by 9 tokens"),
        Answer("The", finish="model_context_window_exceeded"),
    ],
)
def test_each_providers_way_to_say_too_long_is_understood(system, refused):
    with Provider(Answer(calls=[Call("dump", {"count": 999})]), refused, "Done.") as provider:
        result = finish(system, topology(main=LLM(tools=[dump])), model=provider.spec())
    assert (completed(result), len(events(system, result.session, "truncated"))) == ("Done.", 1)


class Worker:
    """An agent that meets a limit, a refusal, a summary, a paused turn and the end of its turns."""

    def __init__(self):
        capped = tool(name="capped", max_output=600, idempotent=True)(dump)
        agent = LLM(tools=[tool(idempotent=True)(dump), capped], max_turns=9, on_max_turns="answer")
        self.topology, self.model = topology(main=agent), limited(20_000, self.reply)

    def reply(self, request):
        last = request.messages[-1]
        if not request.tools:
            return f"Out of turns, after {len(request.messages)} messages."
        if len(request.messages) == 1:
            return tellask.Reply((tellask.Text("One moment."),), "pause")
        if last.role == "assistant":
            return [call("capped", count=50), call("dump", count=999)]
        if last.content[0].name == "capped":
            return call("read_result", id=id_in(last.text), search="code")
        return call("dump", count=100 + len(last.text) % 7)


@pytest.mark.slow
def test_killed_after_each_append_in_turn_a_shortened_conversation_ends_as_an_unbroken_one_does():
    unbroken, store = Worker(), tellask.open_store("memory")
    with tellask.System(store, {"default": unbroken.model}) as system:
        expected = completed(finish(system, unbroken.topology, "Go.", session="s"))
        whole = events(system, "s")
    assert {"truncated", "summarized", "model_failed", "nudged"} <= {event.kind for event in whole}
    for count in range(1, len(whole)):
        worker = Worker()
        with tellask.System(survivor(store.read("s", 0, count)), {"default": worker.model}) as system:
            assert completed(system.resume(worker.topology, "s").result().get(WAIT)) == expected, count
            check_log(events(system, "s"))
        ended = sum(event.kind in ("model_replied", "model_failed", "summarized") for event in whole[:count])
        assert worker.model.requests == unbroken.model.requests[ended:], count


@pytest.mark.parametrize("kind", ["truncated", "model_failed"])
def test_the_checker_finds_a_cut_or_a_refusal_that_is_logged_twice(system, kind):
    worker = Worker()
    finish(system, worker.topology, "Go.", session="s", model=worker.model)
    log, first = events(system, "s"), events(system, "s", kind)[0]
    damaged = [replace(event, seq=seq) for seq, event in enumerate([*log[: first.seq], *log[first.seq - 1 :]], 1)]
    assert "happens twice" in str(tellask.testing.check_log(damaged)[0])


@pytest.mark.slow
def test_the_simulator_replays_a_shortened_conversation():
    worker = Worker()
    report = simulate(worker.topology, "Go.", seeds=20, models={"default": worker.model})
    assert report.compared == 20
    assert {"truncated", "summarized"} <= {event.kind for event in report.log}


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_on_max_turns_answer_asks_once_more_with_no_tools(system, protocol):
    def respond(request):
        return (
            "My best guess."
            if "no turns left" in request.prompt
            else Answer(calls=[Call("dump", {"count": request.number + 1})])
        )

    with Provider(respond) as provider:
        agent = LLM(tools=[dump], max_turns=2, on_max_turns="answer")
        result = finish(system, topology(main=agent), model=provider.spec(protocol, params={"tool_choice": "auto"}))
    last = provider.requests[-1].body
    assert (completed(result), len(provider.requests), provider.rejections) == ("My best guess.", 3, [])
    assert last.get("tool_choice", "tools" in last) == ({"type": "none"} if protocol == "anthropic" else False)
    assert [event.status for event in events(system, result.session, "tool_returned")] == ["ok", "denied"]


def test_a_model_that_calls_a_tool_even_then_fails(system):
    model = ScriptedModel(lambda request: call("dump", count=len(request.messages)))
    result = finish(system, topology(main=LLM(tools=[dump], max_turns=1, on_max_turns="answer")), model=model)
    assert (result.error.type, len(model.requests), events(system, result.session, "tool_called")) == (
        "MaxTurns",
        2,
        [],
    )


@pytest.mark.parametrize(("polls", "outcome"), [(True, "Ready."), (False, "RepeatedCall")])
def test_a_tool_that_polls_may_be_called_again_and_again(system, polls, outcome):
    @tool(polls=polls)
    async def status() -> str:
        """Say how far the job is."""
        return "pending"

    model = ScriptedModel({"main": [*[call("status")] * 8, "Ready."]})
    result = finish(system, topology(main=LLM(tools=[status])), model=model)
    assert (result.output or result.error.type, bool(events(system, result.session, "nudged"))) == (outcome, not polls)


@pytest.mark.parametrize("options", [{"max_output": 0}, {"max_output": "10"}, {"polls": "yes"}])
def test_a_wrong_option_of_a_tool_is_named(options):
    with pytest.raises(tellask.TopologyError, match=f"{next(iter(options))} must be"):
        topology(main=LLM(tools=[tool(**options)(dump)]))
