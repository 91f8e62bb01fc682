"""`tellask entities`: lists entities, and shows or changes one's mailbox. It delivers nothing."""

import asyncio
import shlex
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import click
from msgspec.structs import asdict

from ...actors.errors import Refused, UnknownSession
from ...actors.log.events import EntityTold, RunStarted
from ...actors.log.mail import EntityMessage
from ...actors.log.result import Result
from ...topology.topology import Topology
from ...topology.values import encode
from ...topology.wording import suggest
from ..entity import EntityInfo, EntityRef
from ..reading import events_between
from ..system import System
from .report import wait_lines
from .text import inert, json_line, local_time, one_line, output_text, table, wait_json

DEFAULT_LIMIT = 100


def list_entities(
    system: System,
    topology: Topology | None,
    name: str | None,
    tenant: str | None,
    after: str,
    limit: int,
    *,
    as_json: bool,
) -> None:
    if topology and name is not None and name not in topology.entities:
        hint = suggest(name, topology.entities, "entities")
        raise Refused(f"the topology {topology.name!r} has no entity {name!r:.80}{hint}")
    found = system.entities(topology, name, tenant=tenant, after=after, limit=limit + 1).get()
    page, next = found[:limit], found[limit - 1].session if len(found) > limit else None
    if as_json:
        click.echo(json_line({"entities": page, "next": next}))
        return
    click.echo(table([("TOPOLOGY", "ENTITY", "KEY", "PENDING", "FAILED", "NEXT"), *map(_entity_row, page)]))
    if next is not None:
        click.echo(f"For more, add: --after {shlex.quote(next)}", err=True)


def show_entity(system: System, ref: EntityRef, limit: int, *, as_json: bool) -> None:
    last = Result(session=ref.session, run=None, status="idle")
    with suppress(UnknownSession):
        last = system.status(ref.session).get()
    state, lists = ref.state().get(), {"pending": ref.pending(limit + 1).get(), "failed": ref.failed(limit + 1).get()}
    if as_json:
        waiting = [wait_json(wait) for wait in last.waits]
        messages = {title: [_message_json(each) for each in found[:limit]] for title, found in lists.items()}
        click.echo(
            json_line({"session": ref.session, "status": last.status, "waiting": waiting, "state": state} | messages)
        )
    else:
        status = f"its last run is {last.status}" if last.run else "it has had no run"
        lines = [f"session {ref.session}; {status}", *wait_lines(last), f"state: {output_text(encode(state))}"]
        for title, found in lists.items():
            lines += _message_lines(title, found[:limit])
        click.echo(inert("\n".join(lines)))
    for title in (title for title, found in lists.items() if len(found) > limit):
        click.echo(f"there are more {title} messages than --limit {limit}", err=True)


def change_entity(ref: EntityRef, verb: str, which: str, *, as_json: bool) -> None:
    """`which` is a failed message's id, or for `unschedule` a pending one's name."""
    where = f"{ref.entity}/{ref.key}"
    if verb == "resend":
        ref.resend(which).get()
        done = "queued again, for the next process that delivers to the topology"
    elif (ref.discard(which) if verb == "discard" else ref.unschedule(which)).get():
        done = "removed"
    else:
        raise Refused(f"{where} has no {'failed message' if verb == 'discard' else 'pending message named'} {which!r}")
    click.echo(json_line({"session": ref.session, verb: which}) if as_json else f"the message {which!r} is {done}")


async def failed_tells(system: System, topology: Topology, result: Result, after_seq: int) -> list[EntityMessage]:
    """Of the messages that a run has told after a seq, those that have failed."""
    tenant, sent = None, defaultdict[tuple[str, str], set[str]](set)
    async for event in events_between(system, result.session, max(0, result.first_seq - 1), result.seq):
        if isinstance(event, RunStarted):
            tenant = event.tenant
        elif isinstance(event, EntityTold) and event.seq > after_seq and event.entity in topology.entities:
            sent[event.entity, event.key].add(event.id)
    lists = await asyncio.gather(*(system._entity(topology, *to, tenant).failed() for to in sent))
    return [each for found, ids in zip(lists, sent.values(), strict=True) for each in found if each.id in ids]


def _entity_row(info: EntityInfo) -> tuple[str, ...]:
    due = "busy" if info.busy else "-" if info.due is None else local_time(info.due) if info.due else "now"
    return one_line(info.topology), info.entity, one_line(info.key, None), str(info.pending), str(info.failed), due


def _message_lines(title: str, messages: Sequence[EntityMessage]) -> Iterator[str]:
    yield f"{title}:" if messages else f"{title}: none"
    for each in messages:
        name = f"  as {each.name!r}" if each.name else ""
        cron = f"  on {each.cron!r} in {each.timezone or 'UTC'}" if each.cron else ""
        yield f"  {each.id}  {local_time(each.due)}{name}{cron}  {one_line(bytes(each.data_json).decode())}"
        if each.error:
            yield f"    {one_line(str(each.error), None)}"


def _message_json(message: EntityMessage) -> dict[str, Any]:
    shown = {name: getattr(message, name) for name in ("id", "due", "sender", "name", "cron", "timezone", "failures")}
    return shown | {"data": message.data_json, "error": message.error and asdict(message.error)}
