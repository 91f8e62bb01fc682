"""Commands and streams reach a run that is live in another system, through the store alone."""

import json
from contextlib import ExitStack, closing

import pytest
from support import WAIT, Gate, check_log, completed, events, forever, topology, wait_for_event

import tellask
from tellask.actors.session.phases import relaying
from tellask.testing import ScriptedModel, call


class Tampered:
    """A real store whose outgoing mail passes through `on_post`, which says whether it goes."""

    def __init__(self, inner):
        self.inner = inner
        self.on_post = lambda address, data: True
        for name in dir(tellask.SharedStore):
            if not name.startswith("_") and name != "post":
                setattr(self, name, getattr(inner, name))

    def post(self, address, data):
        if self.on_post(address, data):
            self.inner.post(address, data)


class Replica:
    def __init__(self, stack, where):
        self.store = Tampered(stack.enter_context(closing(tellask.open_store(where))))
        self.system = stack.enter_context(tellask.System(self.store))


@pytest.fixture
def replicas(shared):
    with ExitStack() as stack:
        yield Replica(stack, shared), Replica(stack, shared)


@pytest.fixture
def systems(replicas):
    return [replica.system for replica in replicas]


@pytest.fixture
def short_rounds(monkeypatch):
    monkeypatch.setattr(relaying, "ROUND_SECONDS", 0.05)


async def listener(ctx, input):
    """The timeout keeps its run live while it waits."""
    heard = []
    while (data := (await ctx.receive(timeout=WAIT * 2)).data) != "end":
        heard.append(data)
    return heard


LISTENER = topology(main=listener)


def live(owner, other, team=LISTENER, **options):
    run = owner.start(team, session="s", **options)
    run.accepted().get(WAIT)
    return run, other.attach(team, "s", **options)


def sent(system):
    return [event.data for event in events(system, "s", "message_sent")]


def test_messages_arrive_in_order_and_the_sender_sees_the_run_end(systems):
    run, remote = live(*systems)
    acks = [remote.send(data) for data in ("one", {"two": 2}, "end")]
    assert completed(remote.result().get(WAIT)) == completed(run.result().get(WAIT)) == ["one", {"two": 2}]
    assert [ack.get(WAIT).seq for ack in acks] == [event.seq for event in events(systems[1], "s", "message_sent")]
    check_log(events(systems[1], "s"))


def test_approvals_and_denials_arrive_and_so_do_their_refusals(systems):
    @tellask.tool(needs_approval=True)
    def pay(amount: int) -> str:
        """Pay."""
        return f"paid {amount}"

    model = ScriptedModel(
        lambda r: "done" if r.messages[-1].role == "tool" else [call("pay", amount=n) for n in (1, 2)]
    )
    team = topology(main=tellask.Parallel(branches=["clerk", "idle"]), clerk=tellask.LLM(tools=[pay]), idle=forever)
    _, remote = live(*systems, team, models={"default": model})
    wait_for_event(systems[1], "s", "approval_requested", 2)
    first, second = (event.id for event in events(systems[1], "s", "approval_requested"))
    remote.approve(first, by="ann").get(WAIT)
    remote.deny(second, "too much", by="bob").get(WAIT)
    with pytest.raises(tellask.Refused, match="already approved"):
        remote.deny(first).get(WAIT)
    with pytest.raises(tellask.Refused, match="'nobody' cannot take a message"):
        remote.send("hello", to="nobody").get(WAIT)
    wait_for_event(systems[1], "s", "agent_finished", branch="main/clerk")
    decisions = [(e.approved, e.by, e.reason) for e in events(systems[1], "s", "approval_decided")]
    assert decisions == [(True, "ann", None), (False, "bob", "too much")]


def test_a_pause_arrives_with_its_reason_and_the_other_system_can_then_go_on(systems):
    run, remote = live(*systems)
    remote.pause("for the night").get(WAIT)
    assert (run.result().get(WAIT).status, remote.result().get(WAIT).error.message) == ("paused", "for the night")
    resumed = systems[1].resume(LISTENER, "s")
    resumed.send("end")
    assert completed(resumed.result().get(WAIT)) == []


def test_a_cancel_needs_no_topology(systems):
    run, _ = live(*systems)
    systems[1].cancel("s").get(WAIT)
    assert run.result().get(WAIT).status == systems[1].status("s").get(WAIT).status == "cancelled"


@pytest.mark.usefixtures("short_rounds")
@pytest.mark.parametrize("loser", [0, 1], ids=["answer", "order"])
def test_a_message_arrives_once_when_mail_is_lost(replicas, systems, loser):
    run, remote = live(*systems)
    fates = iter([False, False])
    replicas[loser].store.on_post = lambda address, data: next(fates, True)
    ack = remote.send("once").get(WAIT)
    run.send("end")
    assert completed(run.result().get(WAIT)) == ["once"]
    assert ack.seq == events(systems[0], "s", "message_sent")[0].seq


@pytest.mark.usefixtures("short_rounds")
@pytest.mark.parametrize("loser", [0, 1], ids=["after taking it", "before taking it"])
def test_a_message_arrives_once_when_the_owner_ends_midway(replicas, systems, loser):
    _, remote = live(*systems)
    lost = tellask.Future()
    replicas[loser].store.on_post = lambda address, data: lost.resolve() and False
    ack = remote.send("once")
    lost.get(WAIT)
    systems[0].close().get(WAIT)
    ack.get(WAIT)
    resumed = systems[1].resume(LISTENER, "s")
    resumed.send("end")
    assert (completed(resumed.result().get(WAIT)), sent(systems[1])) == (["once"], ["once", "end"])
    check_log(events(systems[1], "s"))


@pytest.mark.usefixtures("short_rounds")
def test_a_cancel_that_is_repeated_spares_the_next_run(replicas, systems):
    first, _ = live(*systems)
    second = systems[0].start(LISTENER, session="s")
    replicas[0].store.on_post = lambda address, data: second.accepted().done and next(fates, True)
    fates = iter([False])
    systems[1].cancel("s").get(WAIT)
    second.send("end").get(WAIT)
    assert (first.result().get(WAIT).status, completed(second.result().get(WAIT))) == ("cancelled", [])


@pytest.mark.usefixtures("short_rounds")
def test_an_owner_that_never_answers_is_reported(replicas, systems, monkeypatch):
    monkeypatch.setattr(relaying, "PATIENCE_SECONDS", 0.1)
    _, remote = live(*systems)
    replicas[1].store.on_post = lambda address, data: False
    with pytest.raises(tellask.SessionBusy, match="does not answer"):
        remote.pause().get(WAIT)


@pytest.mark.usefixtures("short_rounds")
def test_closing_does_not_wait_for_an_owner_that_never_answers(replicas, systems):
    _, remote = live(*systems)
    lost = tellask.Future()
    replicas[1].store.on_post = lambda address, data: lost.resolve() and False
    answer = remote.send("never")
    lost.get(WAIT)
    systems[1].close().get(relaying.PATIENCE_SECONDS / 2)
    with pytest.raises(tellask.SystemClosed):
        answer.get(WAIT)


@pytest.mark.usefixtures("short_rounds")
def test_reads_pass_commands_that_wait_for_the_owner_and_those_keep_their_order(replicas, systems):
    run, remote = live(*systems)
    replicas[1].store.on_post = lambda address, data: False
    acks = [remote.send(data) for data in (1, 2, "end")]
    assert systems[1].status("s").get(WAIT).status == "running"
    assert systems[1].attach(LISTENER, "s").accepted().get(WAIT) == run.accepted().get(WAIT)
    assert not any(ack.done for ack in acks)
    replicas[1].store.on_post = lambda address, data: True
    assert completed(remote.result().get(WAIT)) == [1, 2]


@pytest.mark.usefixtures("short_rounds")
def test_the_patience_of_queued_commands_does_not_add_up(replicas, systems, monkeypatch):
    monkeypatch.setattr(relaying, "PATIENCE_SECONDS", 0.2)
    _, remote = live(*systems)
    posted = set()
    replicas[1].store.on_post = lambda address, data: posted.add(data)
    for ack in [remote.send(n) for n in range(20)]:
        with pytest.raises(tellask.SessionBusy, match="does not answer"):
            ack.get(WAIT)
    assert len(posted) < 10


@pytest.mark.usefixtures("short_rounds")
def test_a_message_whose_answer_is_lost_is_acknowledged_after_the_next_run_has_begun(replicas, systems):
    _, remote = live(*systems)
    second = systems[0].start(LISTENER, session="s")
    fates = iter([False])
    replicas[0].store.on_post = lambda address, data: second.accepted().done and next(fates, True)
    assert remote.send("end").get(WAIT).seq == events(systems[0], "s", "message_sent")[0].seq
    assert sent(systems[0]) == ["end"]


@pytest.mark.usefixtures("short_rounds")
def test_a_relayed_cancel_is_not_answered_by_an_owner_whose_commit_failed(replicas, systems):
    def commit(batches):
        raise tellask.StoreError("the disk is full")

    live(*systems)
    wait_for_event(systems[0], "s", "agent_started")
    replicas[0].store.commit = commit
    systems[1].cancel("s").get(WAIT)
    assert systems[1].status("s").get(WAIT).status == "cancelled"


@pytest.mark.usefixtures("short_rounds")
def test_a_cancel_at_a_replaced_owner_reaches_the_new_one(replicas, systems):
    team = topology(main=forever)
    systems[0].start(team, session="s")
    wait_for_event(systems[0], "s", "agent_started")
    replicas[0].store.release("s")
    resumed = systems[1].resume(team, "s")
    resumed.accepted().get(WAIT)
    systems[0].cancel("s").get(WAIT)
    assert systems[0].status("s").get(WAIT).status == resumed.result().get(WAIT).status == "cancelled"
    check_log(events(systems[0], "s"))


def test_mail_that_cannot_be_read_is_passed_over(replicas, systems):
    run, remote = live(*systems)
    replicas[1].system.info("s").get(WAIT)
    replicas[1].store.on_post = lambda address, data: [
        replicas[1].store.inner.post(address, junk) for junk in (b"\xff", json.dumps({"verb": "new"}).encode())
    ]
    remote.send("end").get(WAIT)
    assert completed(run.result().get(WAIT)) == []


def test_a_stream_follows_a_run_in_another_system_with_no_gap_or_repeat(systems):
    gate = Gate()

    async def main(ctx, input):
        await ctx.emit("before")
        await gate.wait()
        for n in range(50):
            await ctx.emit(n)

    _, remote = live(*systems, topology(main=main))
    seen = []
    for event in remote.events():
        seen.append(event)
        if event.kind == "emitted":
            gate.open()
    assert seen == events(systems[0], "s")
    assert seen[-1].kind == "run_finished"
