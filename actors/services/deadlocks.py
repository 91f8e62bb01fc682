"""Finds cycles of entities that wait for each other's answers, in any process, and fails the ask that closed one.

An entity lists its open asks in a mark when it falls asleep, and the same commit leaves it a signal to search. So the
last of a cycle to fall asleep sees all of it, whatever crashes.

An ask is open from that mark until its answer is in the asker's mailbox, and never again. So if each ask of a cycle is
still open when it is read a second time, all were open at once between the two readings.
"""

from collections import deque

import msgspec

from ..kernel.actor import Ref, ask
from ..log import mail
from ..log.addresses import Address
from ..log.failure import Failure
from ..ports.mailbox import Applied, Edit, Request, Row
from ..session.mailbox.outbox import deadlock
from ..session.sleeping import ASKS, OpenAsk
from .mailbox_calls import EditAll, FindRow
from .store import ReadMark

Edge = tuple[str, OpenAsk]
"""A session, and an ask that it waits on."""


async def end_deadlock(store: Ref, session: str, now: float) -> Row | None:
    """Gives the answer that it has put in a mailbox, if this entity is in a deadlock."""
    while cycle := await _find_cycle(store, session):
        if not all([await _is_open(store, *edge) for edge in cycle]):
            continue
        for first in sorted(range(len(cycle)), key=lambda n: (cycle[n][1].time, cycle[n][0]), reverse=True):
            asker, asked = cycle[first]
            if queued := await ask(store, FindRow(asked.to, mail.ask_name(asker, asked.token))):
                return await _fail(store, cycle[first:] + cycle[:first], queued, now)
            if not await _is_open(store, asker, asked):  # Another process has failed it.
                break
        return None
    return None


async def _find_cycle(store: Ref, start: str) -> list[Edge]:
    reached_by: dict[str, Edge] = {}
    sessions = deque([start])
    while sessions and start not in reached_by:
        session = sessions.popleft()
        for asked in await _asks_of(store, session):
            if asked.to not in reached_by and not await ask(store, FindRow(session, mail.answer_name(asked.token))):
                reached_by[asked.to] = session, asked
                sessions.append(asked.to)
    cycle = [reached_by[start]] if start in reached_by else []
    while cycle and cycle[-1][0] != start:
        cycle.append(reached_by[cycle[-1][0]])
    return cycle[::-1]


async def _asks_of(store: Ref, session: str) -> list[OpenAsk]:
    return msgspec.json.decode(await ask(store, ReadMark(session, ASKS)) or b"[]", type=list[OpenAsk])


async def _is_open(store: Ref, session: str, asked: OpenAsk) -> bool:
    """In this order, since the commit that takes an answer also clears the mark."""
    answered = await ask(store, FindRow(session, mail.answer_name(asked.token)))
    return not answered and asked in await _asks_of(store, session)


async def _fail(store: Ref, cycle: list[Edge], queued: Row, now: float) -> Row | None:
    """Withdraw the first ask's message and answer it. Of two processes that try this, one finds the message gone."""
    asker, asked = cycle[0]
    addresses = [address for session in (*(each for each, _ in cycle), asker) if (address := Address.of(session))]
    error = Failure("Deadlock", deadlock(addresses))
    answer = mail.Answer(id=asked.id, token=asked.token, time=now, outcome="deadlock", error=error)
    row = mail.answer_row(mail.ReplyTo(asker, queued.topology, asked.token), answer)
    edit = Edit(take=((queued.address, queued.position),), put=(row,))
    applied: tuple[Applied] = await ask(store, EditAll((Request(edit=edit),)))
    return row if applied[0].outcome == "done" else None
