"""The pages of a count add up to what the store holds, whatever their size."""

import math
from collections import Counter

from store_support import Writer, put, row

from tellask.actors.log.addresses import Address
from tellask.actors.ports.counting import Depth, merged


def test_each_resting_run_is_counted_once_though_times_are_equal(store):
    expected = Counter()
    for n in range(36):
        state, topology = ("waiting", "paused", "asleep", "completed")[n % 4], ("a", "é", None)[n % 3]
        status = "running" if state == "asleep" else state
        Writer(store, f"t{n % 2}:{n}").append(status=status, asleep=state == "asleep", topology=topology, time=n // 9)
        expected[state, topology] += state != "completed"
    for session in "live", "cut off":
        Writer(store, session).append(status="running")
    store.release("cut off")
    assert sorted(info.status for info in store.unsettled()) == ["interrupted", "running"]
    for limit in 1, 3, 9, 100:
        found = Counter()
        for state in "waiting", "paused", "asleep":
            before = math.inf
            while before is not None:
                page = store.count_runs(state, before, limit)
                assert sum(count for _, count in page.counts) < limit + 3
                found.update({(state, topology): count for topology, count in page.counts})
                before = page.next
        assert found == expected


def test_messages_are_counted_by_entity_whatever_the_tenant_and_the_key(store):
    for tenant in None, "a", "@entity:x:":
        for key, count in ("k", 3), ("@entity:t:other:é\\", 1):
            address = Address(tenant, "t: é", "bóx", key).session
            put(store, *[row(address, topology="t: é")] * count, row(address, kind="failed", topology="t: é"))
    put(store, row(Address(None, "u", "box", "k").session, topology="u", due=5), row("sleeper", kind="signal"))
    for limit in 1, 4, 100:
        depths, after, pages = [], "", 0
        while after is not None:
            page = store.count_mailboxes(after, limit)
            depths, after, pages = [*depths, *page.depths], page.next, pages + 1
        assert set(merged(depths)) == {Depth("t: é", "bóx", 12, 6, 3), Depth("u", "box", 1, 0, 1)}
        assert pages == 8 // limit + 1
