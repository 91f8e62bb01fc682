"""One session under any order of commands and crashes, against a model of what its runs must do.

Each run waits for a message, asks to pay, and pays, which takes until the test opens the till. Time is virtual, so a
sleep ends exactly when nothing else can happen.
"""

import asyncio
from collections import Counter
from dataclasses import dataclass, field

import pytest
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)
from support import HookedStore, check_conversation, shuffled, topology
from support.virtual import VirtualLoop

import tellask
from tellask import testing

UNFINISHED = ("waiting", "paused", "interrupted")


@dataclass
class Expected:
    """The model of one run. Its stage goes from `listening` through `asking` and `paying` to `answering`."""

    request: str
    status: str = "queued"
    stage: str = "listening"
    mail: list = field(default_factory=list)
    approved: bool | None = None
    pausing: bool = False
    told: str | None = None
    handles: list = field(default_factory=list)

    def go_on(self):
        if self.stage == "listening" and self.mail:
            self.stage = "asking"
        if self.stage == "asking" and self.approved is not None:
            self.stage, self.told = ("paying", None) if self.approved else ("answering", "denied")
        self.status = {"paying": "running", "answering": "completed"}.get(self.stage, "waiting")
        self.pausing = False

    def cut_off(self):
        self.status = "interrupted"
        if self.stage == "paying":
            self.stage, self.told = "answering", "unknown"


def when(test):
    return precondition(lambda machine: test(machine.last))


class Session(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.runner = asyncio.Runner(loop_factory=VirtualLoop)
        self.disk = tellask.open_store("memory")
        self.system = None
        self.runs, self.queue = [], []
        self.requests = 0
        self.log = []
        self.payments = Counter()
        self.model = testing.ScriptedModel(self.answer)

        async def listen(ctx, input):
            return (await ctx.receive()).data

        @tellask.tool(needs_approval=True)
        async def pay(ctx) -> str:
            """Pay."""
            self.payments[ctx.task] += 1
            self.till = asyncio.Event()
            await self.till.wait()
            return "paid"

        self.topology = topology(
            main=tellask.Sequence(steps=["listen", "clerk"]),
            listen=tellask.Function(run=listen, save_as="heard"),
            clerk=tellask.LLM(tools=[pay], memory=True),
            state={"heard": tellask.StateKey(reduce="append")},
        )

    @staticmethod
    def answer(request):
        last = request.messages[-1]
        if last.role == "user":
            return testing.call("pay")
        return next(word for word in ("paid", "denied", "unknown") if word in last.text)

    @property
    def last(self):
        return self.runs[-1]

    def settle(self):
        self.runner.get_loop().run_until_complete(asyncio.sleep(0.01))

    def outcome(self, future):
        """The future's value or error, once all is quiet."""
        self.settle()
        assert future.done, "the call was never answered"
        return future.error or future.get()

    def begin(self, request):
        return self.system.start(self.topology, request, session="s", request_id=request)

    @initialize(seed=st.integers(0, 999), approved=st.sampled_from([True, None]))
    def open_the_session(self, seed, approved):
        self.boot(seed)
        self.start()
        self.hurry_to_the_till(approved, pause=False, queue=False)

    def boot(self, seed):
        self.seed = seed
        self.commits_left, self.reply_is_lost = None, False
        store = HookedStore(self.disk, before=self.before_commit, after=self.after_commit)
        scheduler = shuffled(seed)
        scheduler.now = self.runner.get_loop().time
        self.system = tellask.System(store, {"default": self.model}, _scheduler=scheduler)
        self.runner.run(self.system.__aenter__())

    def before_commit(self, batches):
        if self.commits_left == 0:
            raise tellask.StoreError("the process is dead")

    def after_commit(self, batches):
        if self.commits_left:
            self.commits_left -= 1
            if not self.commits_left and self.reply_is_lost:
                raise tellask.StoreError("the process died before it heard")

    def close(self):
        """With no timer set, since the virtual clock cannot consult a store that is stopping."""
        self.runner.run(self.system.__aexit__())

    def teardown(self):
        if self.system:
            self.close()
        self.runner.close()

    def take_turns(self):
        while self.queue and not (self.runs and self.last.status == "running"):
            run = self.queue.pop(0)
            if self.runs and self.last.status in UNFINISHED:
                for handle in run.handles:
                    assert isinstance(self.outcome(handle.result()), tellask.Refused)
            else:
                self.runs.append(run)
                run.go_on()

    @rule()
    def start(self):
        self.requests += 1
        request = f"request {self.requests}"
        self.queue.append(Expected(request, handles=[self.begin(request)]))
        self.take_turns()
        self.settle()

    @rule(back=st.integers(0, 3))
    def repeat_a_request(self, back):
        known = self.runs + self.queue
        run = known[-1 - back % len(known)]
        run.handles = [self.begin(run.request), *run.handles[:1]]

    @precondition(lambda self: self.queue)
    @rule()
    def cancel_a_queued_run(self):
        run = self.queue.pop()
        assert self.outcome(run.handles[0].cancel()) is None
        assert {self.outcome(handle.result()).status for handle in run.handles} == {"cancelled"}

    def acknowledged(self, answer, kind):
        assert isinstance(answer, tellask.Ack), answer
        return next(e for e in self.outcome(self.system.events("s")) if e.seq == answer.seq and e.kind == kind)

    @rule()
    def send(self):
        run, text = self.last, f"letter {len(self.log)}"
        answer = self.outcome(run.handles[0].send(text, to="listen"))
        if run.status in ("completed", "cancelled"):
            assert isinstance(answer, tellask.Refused)
            return
        assert self.acknowledged(answer, "message_sent").data == text
        run.mail.append(text)
        if run.status == "waiting":
            run.go_on()

    def approval(self):
        log = self.outcome(self.system.events("s"))
        return next(event.id for event in reversed(log) if event.kind == "approval_requested")

    @when(lambda run: run.stage != "listening" and run.status not in ("completed", "cancelled"))
    @rule(approved=st.sampled_from([True, True, False]))
    def approve_or_deny(self, approved):
        run, handle = self.last, self.last.handles[0]
        answer = self.outcome(handle.approve(self.approval()) if approved else handle.deny(self.approval(), "no"))
        if run.approved not in (None, approved):
            assert isinstance(answer, tellask.Refused)
            return
        assert self.acknowledged(answer, "approval_decided").approved == approved
        run.approved = approved
        if run.status == "waiting":
            run.go_on()

    @when(lambda run: run.status in ("waiting", "completed", "cancelled"))
    @rule(approved=st.sampled_from([True, None, False]), pause=st.booleans(), queue=st.booleans())
    def hurry_to_the_till(self, approved, pause, queue):
        """Most can go wrong during a payment, and single steps taken at random seldom get that far."""
        if self.last.status != "waiting":
            self.start()
        if self.last.stage == "listening":
            self.send()
        if approved is not None:
            self.approve_or_deny(approved)
        if queue:
            self.start()
        if pause:
            self.pause()

    @when(lambda run: run.status == "running")
    @rule()
    def finish_the_payment(self):
        self.till.set()
        self.last.stage, self.last.told = "answering", "paid"
        self.last.status = "paused" if self.last.pausing else "completed"
        self.take_turns()

    @when(lambda run: run.status in ("running", *UNFINISHED))
    @rule()
    def pause(self):
        assert self.outcome(self.last.handles[0].pause()) is None
        self.last.pausing = self.last.status == "running"
        if self.last.status == "interrupted":
            self.last.status = "paused"

    @when(lambda run: run.status in ("running", *UNFINISHED))
    @rule(by_handle=st.booleans())
    def cancel(self, by_handle):
        assert self.outcome(self.last.handles[0].cancel() if by_handle else self.system.cancel("s")) is None
        self.last.status = "cancelled"
        self.take_turns()

    @when(lambda run: run.status != "cancelled" and not (run.status == "running" and run.pausing))
    @rule()
    def resume(self):
        self.last.handles = [self.system.resume(self.topology, "s"), *self.last.handles[:1]]
        self.last.go_on()

    @rule()
    def crash(self):
        """Nothing more commits, and a new system finds what had."""
        self.commits_left = 0
        self.close()
        self.boot(self.seed + 1)
        self.queue.clear()
        for run in self.runs:
            run.handles = []
        self.last.handles = [self.begin(self.last.request)]
        if self.last.status == "running":
            self.last.cut_off()

    @when(lambda run: run.status == "waiting" and run.stage == "asking")
    @rule(commits=st.integers(0, 4), reply_is_lost=st.booleans())
    def crash_while_approving(self, commits, reply_is_lost):
        """How far the run came is read from the log, but it must have come as far as was acknowledged."""
        run = self.last
        self.commits_left, self.reply_is_lost = commits, reply_is_lost
        answer = self.outcome(run.handles[0].approve(self.approval()))
        self.crash()
        kinds = {event.kind for event in self.outcome(self.system.events("s", after=len(self.log)))}
        if isinstance(answer, tellask.Ack):
            self.acknowledged(answer, "approval_decided")
        run.approved = True if "approval_decided" in kinds else None
        if "tool_called" in kinds:
            run.stage = "paying"
        if "run_resumed" in kinds:
            run.cut_off()

    @invariant()
    def the_log_is_sound_and_only_grows(self):
        self.settle()
        log = self.outcome(self.system.events("s"))
        assert testing.check_log(log) == []
        assert log[: len(self.log)] == self.log
        assert [event.input for event in log if event.kind == "run_started"] == [run.request for run in self.runs]
        self.log = log

    @invariant()
    def the_last_run_is_as_the_model_says(self):
        run, result = self.last, self.outcome(self.system.status("s"))
        assert result.status == run.status
        assert result.output == (run.told if run.status == "completed" else None)
        assert result.state["heard"] == [each.mail[0] for each in self.runs if each.status == "completed"]
        assert [letter.data for letter in result.unread] == run.mail[run.stage != "listening" :]
        if run.status == "waiting":
            assert [wait.kind for wait in result.waiting] == ["message" if run.stage == "listening" else "approval"]

    @invariant()
    def each_handle_answers_once_its_run_has_stopped(self):
        stops = [(run, handle.result()) for run in self.runs[-2:] + self.queue for handle in run.handles]
        self.settle()
        for run, stop in stops:
            assert stop.done == (run.status not in ("queued", "running"))
            assert not stop.done or stop.get().status == run.status

    @invariant()
    def nothing_is_paid_twice_or_without_approval(self):
        self.settle()
        for run in self.runs:
            assert self.payments[run.request] <= bool(run.approved)
            assert self.payments[run.request] or not (run.stage == "paying" or run.told == "paid")

    @invariant()
    def each_conversation_is_one_that_a_provider_accepts(self):
        while self.model.requests:
            check_conversation(self.model.requests.pop().messages)


def explore(examples, steps, machine=Session, **options):
    options |= {"deadline": None, "database": None, "suppress_health_check": list(HealthCheck)}
    run_state_machine_as_test(machine, settings=settings(max_examples=examples, stateful_step_count=steps, **options))


@pytest.mark.slow
def test_a_session_does_what_its_model_says_under_any_commands_and_crashes():
    explore(examples=40, steps=20, derandomize=True)
