"""An approval may replace a call's arguments."""

import pytest
from support import WAIT, Gate, check_log, completed, events, survivor, topology

import tellask
from tellask.actors.log.events import encode_event
from tellask.testing import ScriptedModel, call, replay


def clerk(paid, default="EUR", gate=None):
    @tellask.tool(needs_approval=True)
    def refund(amount: int, to: str, currency: str = default) -> str:
        """Refund."""
        paid.append((amount, to, currency))
        if gate:
            gate.block()
        return f"refunded {amount}"

    return topology(main=tellask.LLM(tools=[refund]))


def echo():
    def reply(request):
        last = request.messages[-1]
        return last.text if last.role == "tool" else call("refund", amount=500, to="ann")

    return {"default": ScriptedModel(reply)}


def waiting(system, shop):
    run = system.start(shop, session="s", models=echo())
    (wait,) = run.result().get(WAIT).waiting
    return run, wait.id


TOLD = 'A person edited this call before approving it. Its arguments were: {"amount":50,"to":"ann"}\n'


def test_the_call_runs_with_the_edit_and_the_model_is_told_within_its_result(system):
    run, id = waiting(system, clerk(paid := []))
    ack = run.approve(id, "bo", args={"amount": 50, "to": "ann"}).get(WAIT)
    assert completed(run.result().get(WAIT)) == TOLD + "refunded 50"
    assert paid == [(50, "ann", "EUR")]
    (decided,), (called,) = events(system, "s", "approval_decided"), events(system, "s", "tool_called")
    assert (decided.by, decided.args, called.edited) == ("bo", {"amount": 50, "to": "ann"}, True)
    assert called.bound == {"amount": 50, "to": "ann", "currency": "EUR"}
    assert run.approve(id, args={"to": "ann", "amount": 50}).get(WAIT) == ack
    for other in (None, {"amount": 51, "to": "ann"}):
        with pytest.raises(tellask.Refused, match="already approved with other arguments"):
            run.approve(id, args=other).get(WAIT)
    check_log(events(system, "s"))


def test_an_edit_that_changes_nothing_is_a_plain_approval(system):
    run, id = waiting(system, clerk([]))
    run.approve(id, args={"to": "ann", "amount": 500})
    assert completed(run.result().get(WAIT)) == "refunded 500"


@pytest.mark.parametrize(
    ("args", "cause"),
    [({"amount": "all", "to": "ann"}, "amount"), ({"amount": 5}, "to"), ({"amount": 5, "to": "a", "x": 1}, "x")],
)
def test_an_edit_that_does_not_fit_is_refused_and_the_call_still_waits(system, args, cause):
    run, id = waiting(system, clerk(paid := []))
    with pytest.raises(tellask.Refused, match=f"do not fit refund: .*{cause}"):
        run.approve(id, args=args).get(WAIT)
    with pytest.raises(tellask.Refused, match="must be a mapping"):
        run.approve(id, args=[5])
    run.approve(id)
    assert (completed(run.result().get(WAIT)), paid) == ("refunded 500", [(500, "ann", "EUR")])


def test_a_default_that_the_edit_left_alone_stays_as_it_was_shown_across_a_deploy(system):
    _, id = waiting(system, clerk([]))
    run = system.attach(clerk(paid := [], "USD"), "s", models=echo())
    run.approve(id, args={"amount": 50, "to": "ann"})
    completed(run.result().get(WAIT))
    assert paid == [(50, "ann", "EUR")]


class Policy:
    def before_tool(self, site, name, args):
        if args["to"] == "me":
            raise tellask.Blocked("not to yourself")
        return args | {"amount": min(args["amount"], 1000)}


@pytest.mark.parametrize(
    ("args", "told", "ran"),
    [
        ({"amount": 5, "to": "me"}, "did not run: not to yourself", []),
        ({"amount": 5000, "to": "ann"}, "a hook would change them", []),
        ({"amount": 5, "to": "ann"}, "refunded 5", [(5, "ann", "EUR")]),
    ],
)
def test_hooks_check_an_edit_and_nothing_runs_that_was_not_approved(args, told, ran):
    with tellask.System("memory", hooks=[Policy()]) as system:
        run, id = waiting(system, clerk(paid := []))
        run.approve(id, args=args)
        assert told in (output := completed(run.result().get(WAIT)))
        assert (output.startswith("A person edited"), paid) == (True, ran)


def test_a_call_that_is_cancelled_midway_still_says_what_it_ran_with(system):
    run, id = waiting(system, clerk([], gate=(gate := Gate())))
    run.approve(id, args={"amount": 50, "to": "ann"})
    gate.reached()
    run.cancel().get(WAIT)
    gate.open()
    assert system.conversation("s").get(WAIT)[-1].text.startswith(TOLD)


def test_after_a_crash_at_any_event_the_call_never_runs_as_the_model_made_it(system):
    run, id = waiting(system, clerk([]))
    decided = run.approve(id, args={"amount": 50, "to": "ann"}).get(WAIT).seq
    completed(run.result().get(WAIT))
    log = events(system, "s")
    for count in range(decided, len(log)):
        with tellask.System(survivor([encode_event(event) for event in log[:count]])) as after:
            output = completed(after.resume(clerk(paid := []), "s", models=echo()).result().get(WAIT))
            has_run = any(event.kind == "tool_called" for event in log[:count])
            assert (output.startswith(TOLD), paid) == (True, [] if has_run else [(50, "ann", "EUR")])
            check_log(events(after, "s"))
    replay(clerk(paid := []), log)
    assert paid == []


def test_an_edit_reaches_a_run_that_is_live_in_another_system(tmp_path):
    gate, paid = Gate(), []
    shop = topology(both=tellask.Parallel(branches=["main", "hold"]), main=clerk(paid).agents["main"], hold=gate.wait)
    with tellask.System(tmp_path / "db") as owner, tellask.System(tmp_path / "db") as other:
        run = owner.start(shop, session="s", models=echo())
        id = next(event.id for event in run.events() if event.kind == "approval_requested")
        handle = other.attach(shop, "s", models=echo())
        with pytest.raises(tellask.Refused, match="do not fit"):
            handle.approve(id, args={}).get(WAIT)
        handle.approve(id, args={"amount": 50, "to": "ann"}).get(WAIT)
        gate.open()
        completed(run.result().get(WAIT))
    assert paid == [(50, "ann", "EUR")]
