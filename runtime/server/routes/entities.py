"""The routes for entities."""

from functools import partial
from urllib.parse import unquote_to_bytes

from msgspec.structs import asdict, replace
from starlette.requests import Request

from ....actors.log.mail import EntityMessage
from ....topology.topology import Topology
from ....topology.values import encode
from ....topology.wording import suggest
from ...entity import EntityInfo, EntityRef
from .. import documents
from ..caller import Caller, EntityAction
from ..documents import EntityQuery, MessageList, MessagesQuery, Queued, Removed, public_json
from ..operation import Operation, route, while_connected
from ..problems import Problem, bad_request

OPERATIONS: list[Operation] = []
_route = partial(route, OPERATIONS)
_ONE = "/entities/{entity}/{key}"


async def _find(caller: Caller, request: Request, query: EntityQuery, action: EntityAction) -> EntityRef:
    """Raises unless the action is allowed. The entity is always one of the caller's own tenant."""
    try:
        unquote_to_bytes((request.scope.get("raw_path") or b"").partition(b"?")[0]).decode()
    except UnicodeDecodeError:  # The server has replaced those bytes, so two keys would reach one entity.
        raise Problem(400, "an entity's key must be percent-encoded UTF-8") from None
    name, key = (unquote_to_bytes(request.path_params[each]).decode() for each in ("entity", "key"))
    with bad_request():
        topology = _topology_with(caller, name, query.topology)
        ref = caller.service.system.entity(topology, name, key, tenant=caller.tenant)
    await caller.allow(action, caller.name_of(ref))
    return ref


async def _readable(caller: Caller, query: documents.EntitiesQuery, limit: int) -> list[EntityInfo]:
    """A page of those that the caller may read."""
    system, served, within = caller.service.system, caller.service.topologies, None
    if query.entity is not None:
        within = _topology_with(caller, query.entity, query.topology)
    elif query.topology is not None or len(served) == 1:
        within = caller.topology(query.topology)
    found, after = list[EntityInfo](), caller.prefix + query.after
    while True:
        with bad_request():
            listing = system.entities(within, query.entity, tenant=caller.tenant, after=after, limit=limit)
        for info in (page := await listing):
            if info.topology in served and await caller.may_list(caller.name_of(info)):
                found.append(info)
        if len(found) >= limit or len(page) < limit:
            return found[:limit]
        after = page[-1].session


def _topology_with(caller: Caller, entity: str, name: str | None) -> Topology:
    served = caller.service.topologies.values() if name is None else [caller.topology(name)]
    if not (found := [each for each in served if entity in each.entities]):
        hint = suggest(entity, {name: None for each in served for name in each.entities}, "entities")
        raise Problem(404, f"no entity {entity!r:.80} is served{hint}")
    if len(found) > 1:
        names = ", ".join(each.name for each in found)
        raise Problem(400, f"several topologies have an entity {entity!r}; give ?topology= one of {names}")
    return found[0]


def _message_list(caller: Caller, found: list[EntityMessage], limit: int) -> MessageList:
    shown = [documents.MailboxMessage.of(each, each.sender and caller.name_of(each.sender)) for each in found[:limit]]
    return MessageList(shown, len(found) > limit)


def _summary(caller: Caller, info: EntityInfo) -> documents.EntitySummary:
    fields = asdict(replace(info, session=caller.name_of(info)))
    del fields["tenant"]
    return documents.EntitySummary(**fields)


@_route("GET", "/entities")
async def entities(caller: Caller, query: documents.EntitiesQuery) -> documents.EntityPage:
    """List entities."""
    found = await _readable(caller, query, query.limit + 1)
    page = [_summary(caller, info) for info in found[: query.limit]]
    return documents.EntityPage(page, page[-1].session if len(found) > query.limit else None)


@_route("GET", _ONE)
async def entity_state(caller: Caller, request: Request, query: EntityQuery) -> documents.EntityState:
    """Read an entity's state. This waits for no message."""
    ref = await _find(caller, request, query, "read")
    return documents.EntityState(caller.name_of(ref), public_json(encode(await ref.state())))


@_route("POST", f"{_ONE}/tell")
async def tell(caller: Caller, request: Request, query: EntityQuery, body: documents.Tell) -> Queued:
    """Put a message in the mailbox, for now, for later or for each tick. An entity takes each Idempotency-Key once."""
    ref = await _find(caller, request, query, "tell")
    with bad_request():
        ack = ref.tell(**asdict(body), request_id=request.headers.get("idempotency-key"))
    await ack
    return Queued(caller.name_of(ref))


@_route("POST", f"{_ONE}/ask")
async def ask(caller: Caller, request: Request, query: EntityQuery, body: documents.Ask) -> documents.Answered:
    """Give the handler's output, or 422 with its error. A repeated Idempotency-Key gives the first answer."""
    ref = await _find(caller, request, query, "ask")
    with bad_request():
        answer = ref.ask(body.message, request_id=request.headers.get("idempotency-key"), timeout=body.timeout)
    try:
        output = await while_connected(request, answer)
    except TimeoutError as error:
        raise Problem(504, str(error), type="TimeoutError") from None
    return documents.Answered(caller.name_of(ref), public_json(encode(output)))


@_route("GET", f"{_ONE}/pending")
async def pending(caller: Caller, request: Request, query: MessagesQuery) -> MessageList:
    """List the messages in the mailbox: first those that were sent for at once, and then the others by `due`."""
    ref = await _find(caller, request, query, "read")
    return _message_list(caller, await ref.pending(query.limit + 1), query.limit)


@_route("GET", f"{_ONE}/failed")
async def failed(caller: Caller, request: Request, query: MessagesQuery) -> MessageList:
    """List the tells whose runs failed or were cancelled, oldest first."""
    ref = await _find(caller, request, query, "read")
    return _message_list(caller, await ref.failed(query.limit + 1), query.limit)


@_route("POST", f"{_ONE}/resend")
async def resend(caller: Caller, request: Request, query: EntityQuery, body: documents.FailedMessage) -> Queued:
    """Put a failed message back at the end of the mailbox."""
    ref = await _find(caller, request, query, "resend")
    await ref.resend(body.id)
    return Queued(caller.name_of(ref))


@_route("POST", f"{_ONE}/discard")
async def discard(caller: Caller, request: Request, query: EntityQuery, body: documents.FailedMessage) -> Removed:
    """Drop a failed message."""
    return Removed(await (await _find(caller, request, query, "discard")).discard(body.id))


@_route("POST", f"{_ONE}/unschedule")
async def unschedule(caller: Caller, request: Request, query: EntityQuery, body: documents.Unschedule) -> Removed:
    """Remove the pending message of that name."""
    return Removed(await (await _find(caller, request, query, "unschedule")).unschedule(body.name))


@_route("DELETE", _ONE, 204)
async def delete_entity(caller: Caller, request: Request, query: EntityQuery) -> None:
    """Erase the log, the state and the mailbox of an entity that has no live run."""
    await caller.service.system.delete((await _find(caller, request, query, "delete")).session)
