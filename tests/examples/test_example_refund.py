import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
from cli_support import EXAMPLES
from cli_support import project as project
from support import WAIT, HookedStore, completed, events, finish, holds
from support.provider import Answer, Call, Provider

import tellask
from tellask.testing import ScriptedModel, call

FILE = str(EXAMPLES / "refund/topology.yaml")


def refunds():
    if not Path(".tellask/refunds.db").exists():
        return []
    with closing(sqlite3.connect(".tellask/refunds.db")) as ledger:
        return ledger.execute("SELECT order_id, cents FROM refunds").fetchall()


def refunding(*calls):
    """A model that makes these refunds in turn, and then repeats what the last one gave."""
    asks = [call("refund", order=order, cents=cents) for order, cents in calls]
    return ScriptedModel({"support": [*asks, lambda request: request.messages[-1].text]})


@pytest.mark.slow
def test_a_large_refund_waits_across_a_restart_and_is_paid_once(project):
    with Provider(
        Answer(calls=[Call("look_up_order", {"order": "A-1002"})]),
        Answer(calls=[Call("refund", {"order": "A-1002", "cents": 44900})]),
        lambda request: request.results[-1],
    ) as provider:
        waiting = project.run("run", FILE, "Order A-1002 arrived broken.", "--base-url", provider.url)
        assert (waiting.status, refunds()) == (3, [])
        assert 'refund({"order":"A-1002","cents":44900})' in waiting.err
        for _ in range(2):
            ended = project.run(*waiting.hint)
            assert (ended.status, ended.out) == (0, "Refunded 449.00 for A-1002.\n")
    assert len(provider.requests) == 3
    assert refunds() == [("A-1002", 44900)]


def test_a_denied_refund_is_not_paid(project, system):
    run = system.start(tellask.load(FILE), "Refund it.", models={"default": refunding(("A-1002", 10001))})
    (wait,) = run.result().get(WAIT).waiting
    run.deny(wait.id, "no photo of the damage")
    assert "no photo of the damage" in completed(run.result().get(WAIT))
    assert refunds() == []


def test_a_small_refund_needs_no_approval_and_cannot_be_repeated(project, system):
    model = refunding(("A-1002", 10000), ("A-1002", 10000))
    assert "refunded already" in completed(finish(system, tellask.load(FILE), "Refund it.", model=model))
    assert refunds() == [("A-1002", 10000)]


def test_a_refund_whose_result_was_lost_runs_again_under_the_same_key(project):
    def lose_the_result(batches):
        if holds(batches, "tool_returned"):
            raise tellask.StoreError("the disk is gone")

    store, topology = HookedStore(before=lose_the_result), tellask.load(FILE)
    with tellask.System(store, {"default": refunding(("A-1001", 3900))}) as system:
        assert finish(system, topology, "Refund it.", session="s").status == "interrupted"
        assert refunds() == [("A-1001", 3900)]
        store.before = None
        assert completed(system.resume(topology, "s").result().get(WAIT)) == "Refunded 39.00 for A-1001."
        assert len(events(system, "s", "tool_called")) == 2
    assert refunds() == [("A-1001", 3900)]
