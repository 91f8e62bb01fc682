"""Which earlier turns an llm agent's model gets to see."""

import pytest
from support import check_conversation, completed, finish, shuffled, topology

import tellask
from tellask import LLM, Loop, Map, Memory, Parallel, Sequence
from tellask.testing import ScriptedModel, call


def echo(request):
    prompt = request.messages[-1].text
    return tellask.ModelError("down") if prompt == "fail" else f"re {prompt}"


def seen(request):
    return [message.text for message in request.messages]


def chat(system, topology, *inputs, reply=echo):
    """The requests of one run for each input, all in one session."""
    model = ScriptedModel(reply)
    for input in inputs:
        finish(system, topology, input, session="s", model=model)
    return model.requests


def test_a_conversation_continues_over_the_rounds_of_a_loop_and_then_over_runs(system):
    requests = chat(system, topology(main=Loop(body="talk", max_rounds=2), talk=LLM()), "a", "b")
    assert seen(requests[1]) == ["a", "re a", "re a"]
    assert seen(requests[2]) == ["a", "re a", "re a", "re re a", "b"]


def test_a_conversation_survives_a_restart_and_belongs_to_its_session(store):
    agent = topology(main=LLM(instruction="Now: {{ input }}"))
    for input in ("a", "b", "c"):
        with tellask.System(store) as system:
            [request] = chat(system, agent, input)
            other = ScriptedModel(echo)
            completed(finish(system, agent, input, model=other))
    assert (request.instruction, seen(request)) == ("Now: c", ["a", "re a", "b", "re b", "c"])
    assert seen(other.requests[0]) == ["c"]


def test_each_agent_remembers_only_its_own_turns(system):
    requests = chat(system, topology(main=Sequence(steps=["one", "two"]), one=LLM(), two=LLM()), "a", "b")
    assert [seen(request) for request in requests[2:]] == [["a", "re a", "b"], ["re a", "re re a", "re b"]]


def test_with_memory_off_nothing_is_recalled_and_nothing_is_kept(system):
    on, off = topology(main=LLM()), topology(main=LLM(memory=False))
    chat(system, on, "a")
    assert seen(chat(system, off, "b")[0]) == ["b"]
    assert seen(chat(system, on, "c")[0]) == ["a", "re a", "c"]


@pytest.mark.parametrize("fan", [Parallel(branches=["twice"]), Map(agent="twice", over="[input]")], ids=type)
def test_memory_is_off_by_default_anywhere_inside_a_parallel_or_a_map(system, fan):
    requests = chat(system, topology(main=fan, twice=Loop(body="talk", max_rounds=2), talk=LLM()), "a", "b")
    assert [seen(request) for request in requests] == [["a"], ["re a"], ["b"], ["re b"]]


@pytest.mark.parametrize("seed", range(8))
def test_items_of_a_map_that_remember_see_no_sibling_and_are_recalled_in_input_order(seed):
    fan = topology(main=Map(agent="talk", max_concurrency=1 + seed % 3), talk=LLM(memory=True))
    with tellask.System("memory", _scheduler=shuffled(seed)) as system:
        requests = chat(system, fan, ["a", "b", "c"], ["d", "e"])
    earlier = ["a", "re a", "b", "re b", "c", "re c"]
    assert sorted(map(seen, requests[:3])) == [["a"], ["b"], ["c"]]
    assert sorted(map(seen, requests[3:])) == [[*earlier, "d"], [*earlier, "e"]]


@pytest.mark.parametrize("last_turns", [1, 2, 3, 4])
def test_last_turns_keeps_or_drops_a_prompt_with_all_its_calls_and_results(system, last_turns):
    def look(n: int) -> int:
        """Look."""
        return n

    def reply(request):
        return "ok" if request.messages[-1].role == "tool" else [call("look", n=n) for n in range(3)]

    agent = topology(main=LLM(tools=[look], memory=Memory(last_turns=last_turns)))
    requests = chat(system, agent, "a", "b", "c", "d", reply=reply)
    for request in requests:
        check_conversation(request.messages)
    kept = [text for prompt in "abc"[-last_turns:] for text in (prompt, "", "0\n1\n2", "ok")]
    assert seen(requests[-1]) == [*kept, "d", "", "0\n1\n2"]


def test_a_failed_run_leaves_no_trace_even_of_the_agents_that_finished(system):
    pair = topology(main=Sequence(steps=["talk", "check"]), talk=LLM(), check=LLM(prompt="{{ task }}"))
    requests = chat(system, pair, "a", "fail", "b")
    assert [seen(request) for request in requests[-2:]] == [["a", "re a", "b"]] * 2


def test_an_item_whose_failure_was_tolerated_leaves_no_trace(system):
    fan = topology(main=Map(agent="talk", join="settled"), talk=LLM(memory=True))
    assert seen(chat(system, fan, ["fail", "a"], ["b"])[-1]) == ["a", "re a", "b"]


def test_an_attempt_that_was_retried_is_remembered_once(system):
    replies = iter([tellask.Reply((tellask.Text("No."),), "refusal"), "Yes.", "Again."])
    agent = topology(main=LLM(retry=tellask.Retry(backoff=0)))
    assert seen(chat(system, agent, "a", "b", reply=lambda request: next(replies))[-1]) == ["a", "Yes.", "b"]
