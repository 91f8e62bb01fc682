import re

import pytest
from support import WAIT, HookedStore, check_conversation, completed, events, finish, topology

import tellask
from tellask import LLM, Map, Memory, Sequence, tool
from tellask.testing import ScriptedModel, call

PADDING = " ".join(["word"] * 40)


def look(n: int) -> str:
    """Look a number up."""
    return f"result {n} {PADDING}"


class Talker(ScriptedModel):
    """Numbers its summaries, and answers each prompt after a turn of three calls."""

    def __init__(self):
        super().__init__(self.answer)

    def answer(self, request):
        check_conversation(request.messages)
        assert request.messages[0].role == "user"
        if request.purpose == "summary":
            return f"summary {len(self.summaries)}"
        return "answer" if request.messages[-1].role == "tool" else [call("look", n=n) for n in range(3)]

    @property
    def summaries(self):
        return [request for request in self.requests if request.purpose == "summary"]


@pytest.mark.parametrize("size", range(1, 6))
def test_a_window_of_any_size_keeps_or_drops_a_call_and_its_results_together(system, size):
    model = Talker()
    for n in range(5):
        completed(
            finish(
                system, topology(main=LLM(tools=[look], memory=Memory(last_turns=size))), n, model=model, session="s"
            )
        )
    prompts = [message.text for message in model.requests[-1].messages if message.role == "user"]
    assert prompts == [str(n) for n in range(max(0, 4 - size), 5)]
    assert len(model.requests[-1].messages) == 4 * len(prompts) - 1


@pytest.mark.parametrize("threshold", [50, 300, 600, 1000])
def test_older_turns_are_summarised_past_a_threshold_and_the_log_keeps_everything(threshold):
    store, model = HookedStore(), Talker()
    agents = topology(main=LLM(tools=[look], memory=Memory(summarize_after_tokens=threshold)))
    for n in range(12):
        with tellask.System(store, {"default": model}) as system:
            result = finish(system, agents, f"prompt {n}", session="s")
            log = events(system, "s")
        assert completed(result) == "answer"
    last = model.requests[-1].messages
    assert last[0].text == f"A summary of the conversation so far:\nsummary {len(model.summaries)}"
    assert len(last) <= 3 + threshold // 50
    assert "summary 1" in model.summaries[1].messages[0].text
    seen = " ".join(message.text for request in (*model.summaries, model.requests[-1]) for message in request.messages)
    assert re.findall(r"prompt (\d+)", seen) == [str(n) for n in range(12)]
    kinds = [event.kind for event in log]
    assert (kinds.count("summarized"), kinds.count("tool_returned")) == (len(model.summaries), 36)
    assert len(store.mark("s", "checkpoint")) < 4000 + threshold * 12


def test_a_summary_is_counted_and_is_not_made_again_on_replay(system):
    @tool(needs_approval=lambda n: n == 5)
    def dig(n: int) -> str:
        """Dig."""
        return f"{n} {PADDING}"

    def answer(request):
        if request.purpose == "summary":
            return "dug a lot"
        last = request.messages[-1]
        n = int(last.text.split()[0]) + 1 if last.role == "tool" else 0
        return call("dig", n=n) if n < 8 else "done"

    def conversation(agents):
        model = ScriptedModel(answer)
        run = system.start(agents, "dig", models={"default": model})
        for wait in run.result().get(WAIT).waiting:
            run.approve(wait.id)
        spent = sum(event.usage.total_tokens for event in run.events() if event.kind in ("summarized", "model_replied"))
        assert (completed(run.result().get(WAIT)), run.result().get().usage.total_tokens) == ("done", spent)
        return model.requests

    memory = Memory(summarize_after_tokens=150)
    replayed = conversation(topology(main=LLM(tools=[dig], memory=memory)))
    assert replayed == conversation(topology(main=LLM(tools=[tool(dig)], memory=memory)))
    assert sum(request.purpose == "summary" for request in replayed) >= 2


def test_a_summary_in_one_branch_does_not_hide_its_siblings_turns(system):
    model = Talker()
    talker = LLM(tools=[look], memory=Memory(summarize_after_tokens=100))
    completed(
        finish(
            system,
            topology(main=Sequence(steps=["each"]), each=Map(agent="a"), a=talker),
            ["x", "y"],
            model=model,
            session="s",
        )
    )
    completed(finish(system, topology(main=Map(agent="a"), a=talker), ["z"], model=model, session="s"))
    completed(finish(system, topology(a=LLM(tools=[look])), "last", model=model, session="s"))
    assert model.summaries
    seen = " ".join(message.text for request in model.summaries[-2:] for message in request.messages)
    assert {"y", "z"} <= set(
        re.findall(r"\b[xyz]\b", seen + " " + " ".join(m.text for m in model.requests[-1].messages))
    )


def test_an_empty_summary_fails_the_agent_and_loses_no_turn(system):
    model = ScriptedModel(lambda request: "" if request.purpose == "summary" else PADDING)
    agents = topology(main=LLM(memory=Memory(summarize_after_tokens=20)))
    completed(finish(system, agents, "one", model=model, session="s"))
    assert finish(system, agents, "two", model=model, session="s").error.type == "NoSummary"
    completed(system.resume(topology(main=LLM()), "s", models={"default": model}).result().get(WAIT))
    assert [message.text for message in model.requests[-1].messages] == ["one", PADDING, "two"]


@pytest.mark.parametrize("threshold", range(100, 700, 100))
def test_summaries_in_sibling_nodes_of_a_graph_leave_a_valid_conversation(system, threshold):
    model = Talker()
    agents = topology(
        main=tellask.Graph(edges=["left -> end", "right -> end"]),
        left=Sequence(steps=["a"]),
        right=Sequence(steps=["a", "a"]),
        end=lambda ctx, _: None,
        a=LLM(tools=[look], memory=Memory(summarize_after_tokens=threshold)),
    )
    for n in range(4):
        completed(finish(system, agents, n, model=model, session="s"))
    assert model.summaries
