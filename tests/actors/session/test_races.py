"""The races that other runtimes have had, each forced."""

import asyncio
import itertools
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import WAIT, Gate, HookedStore, check_conversation, check_log, completed, events, finish, topology

import tellask
from tellask import LLM, Function, Map, StateKey
from tellask.testing import ScriptedModel, call


def together(count, work):
    barrier = threading.Barrier(count)

    def released(n):
        barrier.wait(WAIT)
        return work(n)

    with ThreadPoolExecutor(count) as threads:
        return list(threads.map(released, range(count)))


@pytest.fixture
def eager_threads():
    before = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(before)


def test_each_request_holds_its_agents_earlier_results_and_the_log_has_them_first():
    turned = threading.Event()

    def delay(batches):
        """Hold each commit until the loop has turned many times, so that an agent which did not wait would be past."""
        turned.clear()
        assert turned.wait(WAIT)

    async def spin():
        while True:
            for _ in range(20):
                await asyncio.sleep(0)
            turned.set()

    def look(tag: str) -> str:
        """Look something up."""
        return f"result of {tag}"

    def answer(request):
        results = [part.text for message in request.messages if message.role == "tool" for part in message.content]
        assert results == [f"result of {request.branch}/{n}" for n in range(len(results))]
        log = b"".join(store.inner.read("s", 0, 10_000))
        assert all(result.encode() in log for result in results)
        return (
            "done" if len(results) == 6 else [call("look", tag=f"{request.branch}/{len(results) + n}") for n in (0, 1)]
        )

    async def main():
        spinner = asyncio.create_task(spin())
        async with tellask.System(store, {"default": model}) as system:
            result = await system.start(
                topology(main=Map(agent="a"), a=LLM(tools=[look])), [0] * 8, session="s"
            ).result()
        spinner.cancel()
        return result

    store, model = HookedStore(before=delay), ScriptedModel(answer)
    assert completed(asyncio.run(main())) == ["done"] * 8
    assert len(model.requests) == 32


def test_threads_that_ask_at_once_get_one_default_system(tmp_path, monkeypatch, eager_threads):
    monkeypatch.setenv("TELLASK_STORE", str(tmp_path / "db"))
    built, build = [], tellask.System.__init__
    monkeypatch.setattr(tellask.System, "__init__", lambda self: built.append(self) or build(self))
    systems = together(64, lambda _: tellask.default_system())
    assert systems == built * 64
    systems[0].close().get(WAIT)
    with tellask.default_system() as after_closing:
        assert after_closing.publish("s", 1).get(WAIT).seq == 1


def test_threads_that_use_one_session_at_once_share_one_writer(store, eager_threads):
    agents = topology(
        main=Function(run=lambda ctx, _: ctx.state["n"] + 1, save_as="n"), state={"n": StateKey(default=0)}
    )
    with tellask.System(store) as system:
        outputs = together(64, lambda _: completed(finish(system, agents, session="s")))
        check_log(events(system, "s"))
    assert sorted(outputs) == list(range(1, 65))


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.slow
def test_a_forked_child_gets_a_default_system_of_its_own(tmp_path):
    program = """
import os, tellask
parent = tellask.default_system()
parent.publish("s", "parent").get(30)
if not (pid := os.fork()):
    try:
        parent.publish("s", "never")
    except tellask.SystemClosed:
        parent.close().get(30)
        print(tellask.default_system().publish("s", "child").get(30).seq, flush=True)
    raise SystemExit
os.waitpid(pid, 0)
print(tellask.default_system() is parent, [event.data for event in parent.events("s").get(30)])
"""
    done = subprocess.run(
        [sys.executable, "-W", "ignore", "-c", program], cwd=tmp_path, capture_output=True, text=True, timeout=60
    )
    assert (done.stdout, done.stderr) == ("2\nTrue ['parent', 'child']\n", "")


@pytest.mark.parametrize("during", ["model call", "tool"])
def test_coroutines_and_threads_send_during_a_call_without_waiting_for_it(during):
    gate = Gate()

    async def slow() -> str:
        """Take a while."""
        await gate.wait()
        return "slow"

    async def answer(request):
        if len(request.messages) > 1:
            return "done"
        return call("slow") if during == "tool" else await slow()

    async def main():
        async with tellask.System("memory", {"default": model}) as system:
            run = system.start(topology(main=LLM(tools=[slow])), "go")
            await asyncio.to_thread(gate.reached)

            async def from_coroutine(n):
                return [((await run.send(f"c{n}.{m}")).seq, f"c{n}.{m}") for m in range(3)]

            def from_thread(n):
                sends = [(run.send(f"t{n}.{m}"), f"t{n}.{m}") for m in range(3)]
                return [(ack.get(WAIT).seq, text) for ack, text in sends]

            threads, *coroutines = await asyncio.gather(
                asyncio.to_thread(together, 8, from_thread), *map(from_coroutine, range(8))
            )
            gate.open()
            return await run.result(), threads + coroutines

    model = ScriptedModel(answer)
    result, senders = asyncio.run(main())
    assert (completed(result), result.unread, len(model.requests)) == ("done", [], 2)
    assert all(sent == sorted(sent) for sent in senders)
    messages = model.requests[-1].messages
    assert [message.text for message in messages[-48:]] == [
        text for _, text in sorted(s for sent in senders for s in sent)
    ]
    check_conversation(messages)


@pytest.mark.parametrize("round", range(2))
def test_publish_subscribe_unsubscribe_read_and_close_may_all_race(store, eager_threads, round):
    system = tellask.System(store)
    acked, streams, errors = {}, [], []

    def publish(data):
        acked[data] = system.publish("s", data).get(WAIT).seq

    def read():
        streams.append([(event.seq, event.data) for event in system.events("s").get(WAIT)])

    def sample():
        with system.subscribe("s") as subscription:
            streams.append([(event.seq, event.data) for _, event in zip(range(5), subscription, strict=False)])

    def callback(event):
        whole.append((event.seq, event.data))
        try:
            if event.seq % 40 == 0:
                publish(f"callback {event.seq}")
                read()
                sample()
            if event.seq == 100:
                system.close()
        except tellask.SystemClosed:
            pass
        except Exception as error:
            errors.append(error)

    def work(n):
        try:
            for step in itertools.count():
                match n % 4:
                    case 0:
                        publish(f"{n}.{step}")
                    case 1:
                        read()
                    case 2:
                        sample()
                    case 3:
                        with system.subscribe("s", callback=id):
                            read()
        except tellask.SystemClosed:
            system.close().get(WAIT)

    whole = []
    system.subscribe("s", callback=callback)
    together(12, work)
    with tellask.System(store) as reopened:
        log = [(event.seq, event.data) for event in events(reopened, "s")]
    assert errors == []
    assert log == sorted((seq, data) for data, seq in acked.items())
    assert whole == log
    assert all(stream == log[: len(stream)] for stream in streams)
