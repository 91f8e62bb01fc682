"""The limiter, on a loop whose clock jumps over idle time."""

import asyncio
import gc
from itertools import pairwise

import pytest
from support import completed, topology
from support.virtual import in_virtual_time

import tellask
from tellask import LLM, Map, ModelError, Reply, Text, Usage
from tellask.testing import ScriptedModel, call

SLACK = 0.011
"""Seconds by which pacing may make up for a late timer."""


class Timed:
    """Takes `seconds` over each reply, and notes when each request came and how many were open."""

    def __init__(self, reply=lambda request: "Fine.", seconds=0):
        self.times, self.open, self.peak = [], 0, 0
        self._script, self._seconds = ScriptedModel(reply), seconds

    async def respond(self, request, report):
        self.times.append(asyncio.get_running_loop().time())
        self.open += 1
        self.peak = max(self.peak, self.open)
        try:
            reply = await self._script.respond(request, report)
            await asyncio.sleep(self._seconds)
            return reply
        finally:
            self.open -= 1

    @property
    def gaps(self):
        return [later - earlier for earlier, later in pairwise(self.times)]


def limited(agent=None, **limits):
    """A map over one agent, whose model has these limits."""
    spec = tellask.ModelSpec(provider="openai", name="any", **limits)
    return topology(main=Map(agent="ask"), ask=agent or LLM(), models={"default": spec})


def simulate(model, *jobs, in_turn=False):
    """The results of runs, each a topology and its number of items, in sessions of their own."""

    async def main():
        async with tellask.System("memory", {"default": model}) as system:
            results = (system.start(topology, list(range(items))).result() for topology, items in jobs)
            return [await result for result in (results if in_turn else list(results))]

    return in_virtual_time(main())


def failing(*errors):
    """Raises each error in turn, and then answers."""
    left = iter(errors)
    return Timed(lambda request: next(left, "Fine."))


def test_one_cap_holds_for_a_model_across_sessions_and_topologies():
    model, first, second = Timed(seconds=10), limited(max_concurrency=3), limited(LLM(prompt="Hi"), max_concurrency=3)
    results = simulate(model, (first, 4), (first, 4), (second, 4))
    assert [completed(result) for result in results] == [["Fine."] * 4] * 3
    assert (model.peak, model.times) == (3, [0] * 3 + [10] * 3 + [20] * 3 + [30] * 3)


def test_a_model_that_is_full_holds_back_no_other():
    slow, quick = Timed(seconds=100), Timed()

    async def main():
        async with tellask.System("memory") as system:
            runs = [system.start(limited(max_concurrency=1), [1, 2], models={"default": m}) for m in (slow, quick)]
            for run in runs:
                completed(await run.result())

    in_virtual_time(main())
    assert (slow.times, quick.times) == ([0, 100], [0, 0])


def test_a_permit_covers_a_request_and_never_a_tool():
    barrier = asyncio.Barrier(3)

    async def meet() -> None:
        """Wait for the other agents."""
        await barrier.wait()

    model = Timed({"ask": [call("meet"), "Met."]}, seconds=1)
    [result] = simulate(model, (limited(LLM(tools=[meet]), max_concurrency=1), 3))
    assert (completed(result), model.peak) == (["Met."] * 3, 1)


def test_an_agent_that_times_out_gives_its_permit_back():
    model = Timed(seconds=100)
    results = simulate(
        model, (limited(LLM(timeout=5), max_concurrency=1), 3), (limited(max_concurrency=1), 1), in_turn=True
    )
    assert [result.status for result in results] == ["failed", "completed"]
    assert model.times[-1] == 5


@pytest.mark.parametrize("in_turn", [False, True])
def test_rpm_spreads_requests_evenly_across_runs(in_turn):
    model = Timed()
    simulate(model, *[(limited(rpm=30), 4)] * 3, in_turn=in_turn)
    assert model.gaps == pytest.approx([2] * 11, abs=SLACK)


def test_a_retry_counts_against_rpm():
    model = failing(ModelError("down", retryable=True))
    simulate(model, (limited(rpm=6), 1))
    assert model.gaps == pytest.approx([10], abs=SLACK)


def test_tpm_paces_by_what_replies_really_took():
    model = Timed(lambda request: Reply((Text("Fine."),), usage=Usage(400, 600)))
    simulate(model, (limited(tpm=6000), 6))
    assert model.gaps == pytest.approx([10] * 5, abs=SLACK)


def test_tpm_paces_by_the_size_of_requests_until_their_replies_come():
    model = Timed(seconds=1000)
    simulate(model, (limited(LLM(prompt="word " * 800), tpm=6000), 3))
    assert all(10 <= gap <= 11 for gap in model.gaps)
    assert model.peak == 3


def test_a_request_larger_than_a_minutes_tokens_still_goes():
    model = Timed(lambda request: Reply((Text("Fine."),), usage=Usage(1000, 0)))
    [result] = simulate(model, (limited(LLM(prompt="word " * 800), tpm=100), 2))
    assert completed(result) == ["Fine."] * 2
    assert model.gaps == pytest.approx([600], abs=SLACK)


def test_retries_back_off_and_then_give_up_with_the_last_error():
    model = failing(*(ModelError(f"down {n}", retryable=True) for n in range(1, 20)))
    [result] = simulate(model, (limited(max_retries=7), 1))
    assert str(result.error) == "main/ask[0]: ModelError: down 8 (gave up after 8 tries)"
    for gap, longest in zip(model.gaps, [0.25, 0.5, 1, 2, 4, 8, 8], strict=True):
        assert 0.75 * longest <= gap <= longest


@pytest.mark.parametrize(("error", "retries"), [(ModelError("no"), 4), (ModelError("no", retryable=True), 0)])
def test_what_may_not_be_retried_is_sent_once(error, retries):
    model = failing(error)
    [result] = simulate(model, (limited(max_retries=retries), 1))
    assert (result.error.message, len(model.times)) == ("no", 1)


def test_retry_after_holds_back_every_request_to_the_model():
    model = failing(ModelError("slow down", throttled=True, retry_after=30))
    results = simulate(model, (limited(max_concurrency=1), 2), (limited(max_concurrency=1), 2))
    assert [completed(result) for result in results] == [["Fine."] * 2] * 2
    assert model.times == [0, 30, 30, 30, 30]


def test_a_failure_that_is_not_throttling_holds_back_only_its_own_request():
    model = failing(ModelError("down", retryable=True, retry_after=30))
    simulate(model, (limited(max_concurrency=1), 3))
    assert model.times == [0, 0, 0, 30]


def test_a_provider_that_throttles_for_ever_is_given_up_on():
    model = Timed(lambda request: ModelError("slow down", throttled=True, retry_after=1))
    [result] = simulate(model, (limited(max_retries=2), 1))
    assert (result.error.message, model.times) == ("slow down (gave up after 3 tries)", [0, 1, 2])


def test_a_huge_retry_after_is_reported_and_not_waited_for():
    model = failing(ModelError("out of quota", throttled=True, retry_after=3600))
    refused, later = simulate(model, (limited(), 1), (limited(), 1), in_turn=True)
    assert refused.error.message == "out of quota (it asks for a wait of 3,600 s, and tellask waits 120 s at most)"
    assert (completed(later), model.times) == (["Fine."], [0, 0])


def test_a_wide_map_settles_on_what_the_provider_takes_and_loses_no_item():
    def reply(request):
        return ModelError("slow down", throttled=True, retry_after=2) if model.open > 5 else "Fine."

    model = Timed(reply, seconds=1)
    [result] = simulate(model, (limited(), 500))
    assert completed(result) == ["Fine."] * 500
    # The first wave has 64 requests, of which 59 are refused. After it there are only a few probes.
    assert len(model.times) <= 500 + 59 + 12
    assert model.times[-1] <= 1.4 * 500 / 5


def test_concurrency_recovers_once_the_throttling_is_over():
    errors = iter([ModelError("slow down", throttled=True, retry_after=1)] * 8)
    model = Timed(lambda request: next(errors, "Fine."), seconds=1)
    simulate(model, (limited(max_concurrency=8), 100))
    starts = [model.times.count(time) for time in sorted(set(model.times))]
    assert starts[:2] == [8, 1]
    assert starts[-2] == 8


def test_a_new_model_inherits_no_wait_from_one_that_is_gone():
    async def main():
        async with tellask.System("memory") as system:
            for _ in range(20):
                completed(await system.start(limited(rpm=1), [1], models={"default": Timed()}).result())
                gc.collect(1)
            return asyncio.get_running_loop().time()

    assert in_virtual_time(main()) == 0


@pytest.mark.slow
def test_the_long_waits_of_requests_that_are_always_throttled_do_not_add_up():
    model = Timed(lambda request: ModelError("slow down", throttled=True))
    results = simulate(model, *[(limited(), 1)] * 100)
    assert ({result.status for result in results}, len(model.times)) == ({"failed"}, 500)
    assert 60 < model.times[-1] < 900
