"""What a forked child inherits from a system gives `SystemClosed` there, and goes on working in the parent."""

import os
import subprocess
import sys

import pytest

PROGRAM = """
import asyncio, os, signal, tellask

gate = tellask.Future()

async def held(ctx, input):
    await gate
    return "done"

async def awaited(future):
    return await future

agents = tellask.Topology(root="a", agents={"a": tellask.Function(run=held), "box": tellask.Entity(agent="a")})
with tellask.System("s.db") as system:
    run, box = system.start(agents, session="s"), system.entity(agents, "box", 1)
    queued, result, answer = system.start(agents, session="s"), run.result(), box.ask()
    subscription, events = system.subscribe("other"), run.events()
    accepted = run.accepted().get(30)
    waits = {
        "result()": lambda: run.result().get(),
        "its earlier future": result.get,
        "awaited": lambda: asyncio.run(awaited(result)),
        "accepted()": lambda: queued.accepted().get(),
        "cancel()": lambda: run.cancel().get(),
        "an ask": answer.get,
        "a tell": lambda: box.tell().get(),
        "state()": lambda: box.state().get(),
        "a subscription": lambda: next(subscription),
        "a run's events": lambda: list(events),
    }
    for name, wait in waits.items():
        if not (child := os.fork()):
            signal.alarm(30)
            assert run.accepted().get() == accepted
            try:
                wait()
            except tellask.SystemClosed:
                os._exit(0)
            os._exit(1)
        if os.waitpid(child, 0)[1]:
            print(name)
    gate.resolve()
    print(result.get(30).output, answer.get(30), list(events)[-1].kind)
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_inherited_futures_handles_and_subscriptions_give_system_closed(tmp_path):
    command = [sys.executable, "-W", "ignore", "-c", PROGRAM]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=120)
    assert (done.stdout, done.stderr) == ("done done run_finished\n", "")
