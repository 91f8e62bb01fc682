"""An agent's `timeout` fires although its run sleeps."""

from support import WAIT, events
from support.entities import Handler, entities


def test_a_timeout_that_has_passed_on_waking_fires_before_the_run_can_sleep_again(system, clock):
    async def naps(ctx, message):
        await ctx.sleep(3600)

    agents = entities(box=Handler(naps, timeout=600))
    refs = [system.entity(agents, "box", key) for key in range(3)]
    for ref in refs * 2:
        ref.tell()
    clock.advance(1300).get(WAIT)
    for ref in refs:
        assert [message.error.type for message in ref.failed().get(WAIT)] == ["TimeoutError"] * 2
        assert len(events(system, ref.session, "run_slept")) == 2
