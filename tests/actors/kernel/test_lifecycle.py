"""Actors on the loop follow Pykka's rules for `on_start`, `on_stop` and `on_failure`."""

import asyncio
import queue

import pykka
import pytest
from support import WAIT, Gate, completed, finish, topology

import tellask
from tellask.actors.kernel.actor import LoopActor, Terminated, ask, tell
from tellask.actors.kernel.dispatcher import Kernel, Scheduler


class Parent(LoopActor):
    def __init__(self, kernel, ended):
        super().__init__(kernel, None)
        self.ended = ended

    def on_receive(self, message):
        if isinstance(message, Terminated):
            self.ended.set(message.child)


class Child(LoopActor):
    def __init__(self, kernel, parent, calls, fails_in):
        super().__init__(kernel, parent)
        self.calls, self.fails_in = calls, fails_in

    def note(self, hook):
        self.calls.append(hook)
        if hook in self.fails_in:
            raise ValueError(hook)

    def on_start(self):
        self.note("start")

    def on_receive(self, message):
        self.note(message)

    def on_stop(self):
        self.note("stop")

    def on_failure(self, *exc_info):
        self.note("failure")

    def clean_up(self):
        self.note("clean_up")


@pytest.mark.logs_errors
@pytest.mark.parametrize(
    ("fails_in", "expected"),
    [
        ((), ["start", "told", "asked", "stop", "clean_up"]),
        (("asked",), ["start", "told", "asked", "stop", "clean_up"]),
        (("stop",), ["start", "told", "asked", "stop", "clean_up"]),
        (("start",), ["start", "clean_up"]),
        (("told",), ["start", "told", "clean_up", "failure"]),
        (("told", "failure", "clean_up"), ["start", "told", "clean_up", "failure"]),
    ],
)
def test_an_actor_ends_once_and_its_parent_hears_of_it(fails_in, expected):
    calls, ended, kernel = [], tellask.Future(), Kernel(Scheduler(), 1, tellask.SystemClosed)

    async def main():
        kernel.run_here()
        child = Child.start(kernel, Parent.start(kernel, ended), calls, fails_in)
        tell(child, "told")
        reply = ask(child, "asked")
        child.stop(block=False)
        assert not child.actor_stopped.wait(0) or fails_in == ("start",)
        assert await ended is child
        assert child.actor_stopped.wait()
        kernel.close()
        return child.is_alive(), reply.done, reply.error is None

    assert asyncio.run(asyncio.wait_for(main(), WAIT)) == (False, True, fails_in in ((), ("stop",)))
    assert calls == expected


def test_a_future_refuses_a_second_answer():
    future = tellask.Future()
    future.set(1)
    with pytest.raises(queue.Full):
        future.set(2)
    assert future.get() == 1


def test_a_host_that_stops_all_of_its_actors_leaves_ours_at_work(system):
    gate, own = Gate(), pykka.ThreadingActor.start()
    run = system.start(topology(main=gate.wait))
    gate.reached()
    assert pykka.ActorRegistry.stop_all(timeout=WAIT) == [True]
    assert not own.is_alive()
    gate.open()
    completed(run.result().get(WAIT))
    assert completed(finish(system, topology(main=lambda ctx, input: input), 1)) == 1
