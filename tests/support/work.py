"""Counts the work of a run, so that a test of growth needs no clock."""

import asyncio
import sys
import tracemalloc

import tellask
from support import HookedStore, completed


def work_of(shape, size, *, allocations=False):
    """`shape(system, size)` gives a result. Counting `allocations` is slow, but sees what C code copies or decodes."""
    store, lines, allocated, held = HookedStore(), 0, 0, 0
    for name in dir(tellask.MailboxStore):
        if not hasattr(store, name) and not name.startswith("_"):
            setattr(store, name, getattr(store.inner, name))

    def count(frame, event, argument):
        nonlocal lines, allocated, held
        lines += 1
        if allocations and event == "return":
            now, peak = tracemalloc.get_traced_memory()
            allocated, held = allocated + peak - held, now
            tracemalloc.reset_peak()
        return count

    async def main():
        async with tellask.System(store) as system:
            before = sys.gettrace()
            if allocations:
                tracemalloc.start()
            sys.settrace(count)
            try:
                completed(await shape(system, size))
            finally:
                sys.settrace(before)
                tracemalloc.stop()

    asyncio.run(main())
    return {
        "bytes allocated": allocated,
        "bytes stored": store.bytes_written,
        "commits": len(store.commits),
        "events": sum(len(batch.events) for commit in store.commits for batch in commit),
        "events read": store.events_read,
        "lines run": lines,
    }


def faster_than_linear(shape, size, *, factor=12, **options):
    """The counts that grow by more than `factor` from `size` to ten times that."""
    # Fixed costs would hide growth, so the first run fills the caches, and the second's work is taken off the others'.
    _, fixed, small, large = (work_of(shape, each, **options) for each in (1, 1, size + 1, 10 * size + 1))
    del fixed["commits"]  # How appends are grouped depends on the store's thread.
    grown = {what: (small[what] - base, large[what] - base) for what, base in fixed.items()}
    return {what: pair for what, pair in grown.items() if pair[1] > factor * pair[0] + 20}
