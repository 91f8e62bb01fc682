"""Coroutines that read the finished items of a streaming map back from the log."""

from bisect import bisect_right
from collections.abc import Iterable, Iterator, Mapping, Sequence
from types import MappingProxyType

from ...topology.values import Json
from ..errors import StoreCorrupt
from ..kernel.actor import Ref, ask
from ..log.events import ItemFinished, ItemRetried, RunResumed, decode_event, encode_event
from ..services.store import Page, Read
from .reading import PAGE, pages


async def read_results(store: Ref, session: str, seqs: Iterable[int]) -> Mapping[int, ItemFinished]:
    wanted, found = sorted(seqs), dict[int, ItemFinished]()
    while len(found) < len(wanted):
        first = wanted[len(found)]
        last = wanted[bisect_right(wanted, first + PAGE - 1) - 1]
        page: Page = await ask(store, Read(session, first - 1, last - first + 1))
        for seq in wanted[len(found) : bisect_right(wanted, first + max(len(page.lines), 1) - 1)]:
            event = decode_event(page.lines[seq - first]) if page.lines else None
            if not isinstance(event, ItemFinished) or event.seq != seq:
                raise StoreCorrupt(f"the log of session {session!r} is damaged: event {seq} is not an item's result")
            found[seq] = event
    return MappingProxyType(found)


async def read_retries(store: Ref, session: str, seqs: Sequence[int]) -> tuple[ItemRetried, ...]:
    """A `run_resumed` that voids failures is part of the history of each item that was open, or that it led to."""
    results = await read_results(store, session, seqs)
    failed = [results[seq] for seq in seqs]
    by_child, histories = {each.child: each for each in failed}, {each.index: list[Json]() for each in failed}
    parent = failed[0].branch
    voiding = Json(encode_event(RunResumed(run=failed[0].run, branch="", retry_failed=True)))
    for first, last in _merged((each.since, each.seq) for each in failed):
        async for page in pages(store, session, first - 1, last - first + 1):
            for line in page:
                event = decode_event(line)
                if event.branch.startswith(f"{parent}/"):
                    item = by_child.get(f"{parent}/{event.branch[len(parent) + 1 :].partition('/')[0]}")
                    if item and item.since < event.seq < item.seq:
                        histories[item.index].append(Json(line))
                elif isinstance(event, RunResumed) and event.retry_failed:
                    for item in failed:
                        histories[item.index] += [voiding] * (item.since < event.seq < item.seq)
                elif isinstance(event, ItemRetried) and event.branch == parent and event.index in histories:
                    histories[event.index] = [*event.history, voiding]
    return tuple(
        ItemRetried(
            run=each.run,
            branch=parent,
            index=each.index,
            input_json=each.input_json,
            history=tuple(histories[each.index]),
        )
        for each in failed
    )


def _merged(ranges: Iterable[tuple[int, int]]) -> Iterator[tuple[int, int]]:
    (first, last), *rest = sorted(ranges)
    for start, end in rest:
        if start > last:
            yield first, last
            first = start
        last = max(last, end)
    yield first, last
