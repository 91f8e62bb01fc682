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

    reuse_key = "scripted"
    """For reuse, every script stands for the same model, unless it is given another key."""

    def __init__(self, replies: Mapping[str, Any] | Callable[[Request], Any]) -> None:
        self._replies = replies
        self.requests: list[Request] = []

    async def respond(self, request: Request, report: Report) -> Reply:
        self.requests.append(request)
        scripted = self._replies if callable(self._replies) else self._lookup(self._replies, request)
        if callable(scripted):
            scripted = scripted(request)
        if inspect.isawaitable(scripted):
            scripted = await scripted
        if isinstance(scripted, BaseException):
            raise scripted
        reply = scripted if isinstance(scripted, Reply) else _reply(scripted, request)
        for part in reply.content:
            for word in _WORD.findall(part.text) if isinstance(part, Text) else ():
                report(word)
        return reply

    def _lookup(self, replies: Mapping[str, Any], request: Request) -> Any:
        script = replies.get(request.agent, [])
        if not isinstance(script, list):
            return script
        if not script:
            raise ModelError(f"the script has no reply for the agent {request.agent!r}")
        turn = sum(message.role == "assistant" for message in request.messages)
        return script[min(turn, len(script) - 1)]


def _reply(scripted: Any, request: Request) -> Reply:
    several = isinstance(scripted, list | tuple) and any(isinstance(part, ToolCall) for part in scripted)
    parts = tuple(
        part if isinstance(part, Text | Opaque | ToolCall) else Text(as_text(encode(part, "a scripted reply")))
        for part in (scripted if several else [scripted])
    )
    input_words = len(request.instruction.split()) + sum(len(message.text.split()) for message in request.messages)
    output_words = sum(len(part.text.split()) if isinstance(part, Text) else 1 for part in parts)
    return Reply(parts, usage=Usage(input_words, output_words))
