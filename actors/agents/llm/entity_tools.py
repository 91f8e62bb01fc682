"""The tools `ask_NAME` and `tell_NAME`, with which a model reaches the entities that its agent names."""

from collections.abc import Awaitable, Callable
from datetime import datetime
from functools import partial
from typing import NamedTuple

from msgspec import UNSET, UnsetType

from ....topology import timing
from ....topology.entity_keys import entity_key
from ....topology.errors import ShapeError
from ....topology.functions.tool_names import ASK_PREFIX, TELL_PREFIX
from ....topology.topology import Topology
from ....topology.values import Json, decode, encode
from ...errors import CallError, Deadlock, MailboxFull, ToolError
from ...ports.model import ToolDefinition
from ..function.context import Context
from .input_schema import input_schema

_KEY = {"type": "string", "description": "Which one is meant."}
_TIMING = {
    "after_seconds": {"type": "number", "description": "Deliver it after this many seconds. Leave out for now."},
    "at": {"type": "string", "description": "Deliver it at this time, such as 2030-01-31T09:00:00+01:00."},
    "cron": {"type": "string", "description": "Deliver it again and again, by a cron line such as '0 9 * * *'."},
    "timezone": {"type": "string", "description": "The time zone of `cron`, such as Europe/Oslo. The default is UTC."},
    "name": {"type": "string", "description": "It replaces the pending message that has this name."},
}


class _Call(NamedTuple):
    run: Callable[[Context], Awaitable[object]]
    is_async: bool = True

    def needs_approval(self) -> bool:
        return False


class EntityTool:
    """Its one effect is logged, so it may run again, and the run may sleep while it waits."""

    idempotent, timeout, max_output, polls = True, None, None, False

    def __init__(self, topology: Topology, name: str, own_entity: str | None, *, asks: bool) -> None:
        """The model may name a key only under `any_key`. It has to, unless it runs in an entity of that name."""
        entity = topology.entities[name]
        self._name, self._asks, self._shape = name, asks, topology.inputs.get(entity.agent)
        message, definitions = input_schema(topology, entity.agent, "The message.")
        self._properties = {
            "message": message,
            **({"key": _KEY} if entity.any_key else {}),
            **({} if asks else _TIMING),
        }
        self._required = ["message", *(["key"] if entity.any_key and own_entity != name else [])]
        schema = {"type": "object", "properties": self._properties, "required": self._required, **definitions}
        about = f"Ask {name}, and wait for its answer." if asks else f"Send {name} a message, now or later."
        described = f"{about} {entity.description or topology.agents[entity.agent].description or ''}".strip()
        self.definition = ToolDefinition((ASK_PREFIX if asks else TELL_PREFIX) + name, described, encode(schema))

    def bind(self, arguments: str) -> _Call:
        given = decode(Json(arguments.encode()))
        if not isinstance(given, dict):
            raise ShapeError("its arguments must be an object")
        given = {key: value for key, value in given.items() if value is not None or key == "message"}
        if unknown := [key for key in given if key not in self._properties]:
            raise ShapeError(f"it takes no {unknown[0]!r}; it takes {', '.join(self._properties)}")
        if missing := [key for key in self._required if key not in given]:
            raise ShapeError(f"{missing[0]!r} is missing")
        if self._shape:
            self._shape.decode(encode(given["message"]))
        try:
            key = entity_key(given["key"]) if "key" in given else UNSET
            at = datetime.fromisoformat(str(given["at"])) if "at" in given else None
            when = timing.checked(given.get("after_seconds"), at, *map(given.get, ("cron", "timezone", "name")))
        except ValueError as error:
            raise ShapeError(str(error)) from None
        return _Call(partial(self._run, given["message"], key, when))

    async def _run(self, message: object, key: str | UnsetType, when: timing.Timing, ctx: Context) -> object:
        try:
            if self._asks:
                return await ctx.ask(self._name, message, key=key)
            await ctx.tell(self._name, message, key=key, **when._asdict())
        except CallError as error:
            raise ToolError(error.failure.cause) from None
        except (Deadlock, MailboxFull) as error:
            raise ToolError(f"The message was not delivered: {error}") from None
        return "Sent." if when == timing.Timing(name=when.name) else "Scheduled."
