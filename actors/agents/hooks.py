"""Calls a system's hooks around one branch's model requests and tool calls. Replay calls no hook."""

import inspect
from collections.abc import Sequence
from functools import partial
from typing import Any, Generic

from msgspec import Struct
from msgspec.structs import replace

from ...topology.functions.signatures import is_async
from ...topology.values import Json, decode, encode
from ...topology.wording import suggest
from ..errors import AgentError, Refused
from ..kernel.exits import catching_exits
from ..message import Deps
from ..ports.model import Reply, Request, Text, ToolResult
from .branch import BranchActor

POINTS = ("before_model", "after_model", "before_tool", "after_tool")


class Site(Struct, Generic[Deps], frozen=True):
    """Tells a hook where the call is being made. `Site[Deps]` gives `deps` a type."""

    session: str
    run: str
    branch: str
    agent: str
    deps: Deps


def checked_hooks(hooks: Sequence[object]) -> tuple[object, ...]:
    """Refuse a hook that would never be called, since it may be a guardrail."""
    if not isinstance(hooks, list | tuple):
        raise Refused(f"hooks must be a list, not {hooks!r:.80}")
    for hook in hooks:
        if isinstance(hook, type):
            raise Refused(f"the hook {hook.__name__} is a class; give an instance of it")
        for name in dir(hook):
            if name.startswith(("before_", "after_")) and name not in POINTS:
                raise Refused(f"a hook has no point called {name!r}{suggest(name, POINTS)}")
        if not any(hasattr(hook, point) for point in POINTS):
            raise Refused(f"the hook {hook!r:.80} has none of the methods {', '.join(POINTS)}")
    return tuple(hooks)


class Hooks:
    """Each hook gets the result of the hook before it. Returning None changes nothing."""

    def __init__(self, actor: BranchActor, agent: str) -> None:
        self._actor = actor
        self._agent = agent

    def has(self, point: str) -> bool:
        return bool(self._at(point))

    async def before_model(self, request: Request) -> Request | Reply:
        for hook in self._at("before_model"):
            answer: Request | Reply = await self._call(hook, (Request, Reply), request) or request
            if isinstance(answer, Reply):
                return answer
            request = answer
        return request

    async def after_model(self, request: Request, reply: Reply) -> Reply:
        for hook in self._at("after_model"):
            reply = await self._call(hook, (Reply,), request, reply) or reply
        return reply

    async def before_tool(self, tool: str, args: Json) -> Json:
        for hook in self._at("before_tool"):
            given = decode(args)
            changed = await self._call(hook, (dict,), tool, given)
            args = encode(given if changed is None else changed, "the arguments that a hook gave")
        return self._actor.secrets.mask(args)

    async def after_tool(self, args: Json, result: ToolResult) -> ToolResult:
        result = self._actor.secrets.mask(result)  # A hook that cuts the result could leave part of a secret.
        for hook in self._at("after_tool"):
            changed = await self._call(hook, (str, ToolResult), result.name, decode(args), result)
            result = replace(result, content=(Text(changed),)) if isinstance(changed, str) else changed or result
        return result

    def _at(self, point: str) -> list[Any]:
        hooks = self._actor.run.config.hooks
        return [getattr(hook, point) for hook in hooks if hasattr(hook, point)] if hooks else []

    async def _call(self, hook: Any, allowed: tuple[type, ...], *arguments: object) -> Any:
        run = self._actor.run
        call = partial(hook, Site(run.session_id, run.id, self._actor.path, self._agent, run.config.deps), *arguments)
        with catching_exits():
            answer = call() if is_async(hook) else await self._actor.kernel.pool.run(call)
            if inspect.isawaitable(answer):
                answer = await answer
        if answer is not None and not isinstance(answer, allowed):
            wanted = " or ".join(kind.__name__ for kind in allowed)
            raise AgentError(f"a hook gave a {type(answer).__name__}, where it may give None or a {wanted}")
        return answer
