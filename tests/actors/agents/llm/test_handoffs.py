import pytest
from support import WAIT, Gate, check_conversation, check_log, completed, events, finish, topology

import tellask
from tellask import LLM, Function, Memory, Retry, tool
from tellask.testing import ScriptedModel, call


def look() -> str:
    """Look."""
    return "looked"


def texts(request):
    check_conversation(request.messages)
    return [message.text for message in request.messages]


def desk(**triage):
    return topology(
        triage=LLM(instruction="Sort.", tools=[look], hands_off_to=["billing", "human"], **triage),
        billing=LLM(instruction="Bill.", description="Knows invoices.", hands_off_to=["triage"], save_as="billed"),
        human=lambda ctx, input: f"ticket for {input}",
    )


def by_word(request):
    """Hands off to the agent that the user last named, and otherwise answers."""
    wanted = [message.text for message in request.messages if message.role == "user"][-1].split()[0]
    offered = [tool.name for tool in request.tools]
    return call(f"transfer_to_{wanted}") if f"transfer_to_{wanted}" in offered else f"{request.agent} here"


def test_a_handoff_moves_the_conversation_and_the_next_run_starts_there(store):
    model, outputs = ScriptedModel(by_word), []
    for said in ("billing please", "and then?", "triage again", "thanks"):
        with tellask.System(store, {"default": model}) as system:
            result = finish(system, desk(), said, session="s")
            outputs.append(completed(result))
            check_log(events(system, "s"))
    assert outputs == ["billing here", "billing here", "triage here", "triage here"]
    assert [request.branch for request in model.requests] == [
        "triage",
        *["triage/billing"] * 3,
        "triage/billing/triage",
        "triage",
    ]
    assert (model.requests[1].instruction, result.state) == ("Bill.", {"billed": "triage here"})
    assert model.requests[0].tools[1].description == "Hand the conversation over to billing. Knows invoices."
    assert texts(model.requests[-1]) == [
        *["billing please", "", "Transferred to billing.", "billing here", "and then?", "billing here"],
        *["triage again", "", "Transferred to triage.", "triage here", "thanks"],
    ]


def test_without_memory_each_run_starts_at_the_first_agent(system):
    model = ScriptedModel(by_word)
    outputs = [
        completed(finish(system, desk(memory=False), said, model=model, session="s")) for said in ("billing", "hello")
    ]
    assert (outputs, texts(model.requests[-1])) == (["billing here", "triage here"], ["hello"])


def test_a_window_keeps_the_holder_and_counts_a_handed_off_turn_as_one(system):
    model = ScriptedModel(by_word)
    for said in ("billing", "two", "three", "four"):
        finish(system, desk(memory=Memory(last_turns=1)), said, model=model, session="s")
    assert (model.requests[-1].agent, texts(model.requests[-1])) == ("billing", ["three", "billing here", "four"])


def test_another_kind_of_agent_takes_a_handoff_for_one_run(system):
    model = ScriptedModel(by_word)
    outputs = [completed(finish(system, desk(), said, model=model, session="s")) for said in ("human now", "hello")]
    assert outputs == ["ticket for human now", "triage here"]
    assert texts(model.requests[-1])[-2:] == ["ticket for human now", "hello"]


def test_each_call_of_a_turn_is_answered_and_the_first_handoff_happens(system):
    turn = [call("transfer_to_billing"), call("look"), call("transfer_to_human"), call("transfer_to_nobody")]
    model = ScriptedModel({"triage": [turn], "billing": "billed"})
    result = finish(system, desk(max_turns=1), model=model)
    assert (completed(result), [event.to for event in events(system, result.session, "handed_off")]) == (
        "billed",
        ["billing"],
    )
    assert texts(model.requests[-1])[-1].split("\n") == [
        "Transferred to billing.",
        "looked",
        "Not transferred: only the first transfer counts, which was to billing.",
        "There is no tool named 'transfer_to_nobody'. The tools are: look, transfer_to_billing, transfer_to_human.",
    ]


@pytest.mark.parametrize("to", [None, "triage", "billing"])
def test_a_message_follows_the_conversation(system, to):
    gate = Gate()

    async def billing(request):
        await gate.wait()
        return f"heard {request.messages[-1].text}"

    run = system.start(
        desk(), models={"default": ScriptedModel({"triage": call("transfer_to_billing"), "billing": billing})}
    )
    gate.reached()
    run.send("one more thing", to).get(WAIT)
    gate.open()
    assert (completed(run.result().get(WAIT)), run.result().get().unread) == ("heard one more thing", [])


def test_cancelling_after_a_handoff_keeps_the_conversation_and_its_holder(system):
    @tool(needs_approval=True)
    def pay() -> None:
        """Pay."""

    agents = topology(triage=LLM(hands_off_to=["billing"]), billing=LLM(tools=[pay]))
    model = ScriptedModel({"triage": call("transfer_to_billing"), "billing": ["", call("pay"), "fine"]})
    assert finish(system, agents, "refund", model=model, session="s").waiting[0].branch == "triage/billing/pay#1"
    system.cancel("s")
    assert completed(finish(system, agents, "never mind", model=model, session="s")) == "fine"
    assert texts(model.requests[-1])[-3:] == ["", "The call was cancelled before it ran.", "never mind"]


def test_the_heirs_failure_is_retried_without_asking_the_first_agent_again(system):
    failures = [tellask.ModelError("down")]
    model = ScriptedModel(
        {"triage": call("transfer_to_billing"), "billing": lambda request: failures.pop() if failures else "billed"}
    )
    assert completed(finish(system, desk(retry=Retry(backoff=0)), model=model)) == "billed"
    assert [request.agent for request in model.requests] == ["triage", "billing", "billing"]


@pytest.mark.parametrize(
    ("script", "reason", "requests", "nudge"),
    [
        ({"triage": " "}, "EmptyAnswer", 2, "Your reply was empty."),
        ({"triage": call("look")}, "RepeatedCall", 4, "You have made the same call 3 times"),
        (
            {"triage": call("transfer_to_billing"), "billing": call("transfer_to_triage")},
            "EndlessHandoffs",
            5,
            "Not transferred",
        ),
    ],
)
def test_a_stuck_model_gets_one_nudge_and_then_the_run_ends_with_the_reason(system, script, reason, requests, nudge):
    model = ScriptedModel(script)
    result = finish(system, desk(), model=model)
    assert (result.status, result.error.type, len(model.requests)) == ("failed", reason, requests)
    assert [text.startswith(nudge) for text in texts(model.requests[-1])].count(True) == 1

    def heeds(request):
        said = script[request.agent]
        return "unstuck" if request.messages[-1].text.startswith(nudge) else said

    assert completed(finish(system, desk(), model=ScriptedModel(heeds))) == "unstuck"
    assert (
        completed(system.resume(desk(), result.session, models={"default": ScriptedModel(heeds)}).result().get(WAIT))
        == "unstuck"
    )


def test_repeating_a_call_whose_result_changes_is_not_being_stuck(system):
    progress = iter(range(10))

    def poll() -> int:
        """Say how far the job is."""
        return next(progress)

    model = ScriptedModel(lambda request: "done" if request.messages[-1].text == "7" else call("poll"))
    result = finish(system, topology(main=LLM(tools=[poll]), unused=Function(run=lambda ctx, _: 0)), model=model)
    assert (completed(result), events(system, result.session, "nudged")) == ("done", [])


def test_a_holder_that_handoffs_no_longer_lead_to_loses_the_conversation(system):
    model = ScriptedModel(by_word)
    assert completed(finish(system, desk(), "billing", model=model, session="s")) == "billing here"
    narrowed = topology(triage=LLM(hands_off_to=["human"]), billing=LLM(), human=lambda ctx, _: 0)
    assert completed(finish(system, narrowed, "hello", model=model, session="s")) == "triage here"


def test_attempts_do_not_multiply_along_a_chain_of_handoffs(system):
    ring = {"a": "b", "b": "c", "c": "a"}
    model = ScriptedModel({name: call(f"transfer_to_{heir}") for name, heir in ring.items()})
    agents = topology(**{name: LLM(hands_off_to=[heir], retry=Retry(backoff=0)) for name, heir in ring.items()})
    assert (finish(system, agents, model=model).error.type, len(model.requests)) == ("EndlessHandoffs", 6 + 3 * 3)


def test_of_two_activations_the_one_that_does_not_get_the_message_keeps_its_answer(system):
    gate = Gate()

    async def answer(request):
        await gate.wait()
        return f"heard {request.messages[-1].text}"

    run = system.start(
        topology(main=tellask.Map(agent="a"), a=LLM()), ["x", "x"], models={"default": ScriptedModel(answer)}
    )
    gate.reached(2)
    run.send("more").get(WAIT)
    gate.open()
    assert sorted(completed(run.result().get(WAIT))) == ["heard more", "heard x"]
