"""A model for tests, which gives scripted replies."""

import inspect
import re
from collections.abc import Callable, Mapping
from typing import Any

from ...actors.errors import ModelError
from ...actors.ports.model import Opaque, Reply, Report, Request, Text, ToolCall, Usage
from ...topology.values import as_text, encode

_WORD = re.compile(r"\s*\S+|\s+")


def call(tool: str, /, **arguments: Any) -> ToolCall:
    """A scripted reply that calls a tool."""
    return ToolCall(tool, as_text(encode(arguments, "the arguments")))


class ScriptedModel:
    """Replies by agent name, or from a plain or async function of the request. It keeps every request.

    An agent's script is one reply, or a list with a reply for each turn of its conversation, of which the last
    repeats. The turn is counted in the request, so each item of a map starts at the first reply, whatever the
    schedule, and so does a new model after a restart.

    A reply is text, a `call(...)`, a list or tuple with several, an exception to raise, a function of the request,
    a `Reply`, or any other JSON value, which is sent as its text. A word counts as a token.
    """

    def __init__(self, replies: Mapping[str, Any] | Callable[[Request], Any]) -> None:
        self._replies = replies
        self.requests: list[Request] = []

    async def respond(self, request: Request, report: Report) -> Reply:
        self.requests.append(request)
        said = self._replies if callable(self._replies) else self._scripted(self._replies, request)
        if callable(said):
            said = said(request)
        if inspect.isawaitable(said):
            said = await said
        if isinstance(said, BaseException):
            raise said
        reply = said if isinstance(said, Reply) else _reply(said, request)
        for part in reply.content:
            for word in _WORD.findall(part.text) if isinstance(part, Text) else ():
                report(word)
        return reply

    def _scripted(self, replies: Mapping[str, Any], request: Request) -> Any:
        script = replies.get(request.agent, [])
        if not isinstance(script, list):
            return script
        if not script:
            raise ModelError(f"the script has no reply for the agent {request.agent!r}")
        turn = sum(message.role == "assistant" for message in request.messages)
        return script[min(turn, len(script) - 1)]


def _reply(said: Any, request: Request) -> Reply:
    several = isinstance(said, list | tuple) and any(isinstance(part, ToolCall) for part in said)
    parts = tuple(
        part if isinstance(part, Text | Opaque | ToolCall) else Text(as_text(encode(part, "a scripted reply")))
        for part in (said if several else [said])
    )
    heard = len(request.instruction.split()) + sum(len(message.text.split()) for message in request.messages)
    return Reply(parts, usage=Usage(heard, sum(len(p.text.split()) if isinstance(p, Text) else 1 for p in parts)))
