"""How one model's requests are written, given what its provider has refused so far. Pure: it opens no socket."""

import hashlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import msgspec
from msgspec.structs import replace

from ...actors.errors import ModelError
from ...actors.ports.model import Document, Media, Message, Opaque, Part, Request, Text, ToolCall, ToolResult
from ...topology.values import Json
from .endpoints import Endpoint
from .protocols import anthropic, openai, responses
from .protocols.encoding import named
from .protocols.schemas import portable
from .quirks import DROP_BLOCK_BETA, MENDS, PROVIDERS, Mend, Protocol

_Encoder = Callable[[Request, Endpoint, Json | None, frozenset[Mend]], dict[str, Any]]
_ENCODERS: dict[Protocol, _Encoder] = {
    "chat": openai.request_body,
    "responses": responses.request_body,
    "messages": anthropic.request_body,
}
_OMISSIONS = frozenset({Mend.OMIT_REASONING, Mend.OMIT_DOCUMENTS, Mend.OMIT_IMAGES})
"""These hold for the messages of the refused request alone. Later messages, and others', may be sound."""
_MOST_OMISSIONS = 100_000
_SEARCHED_CHARACTERS = 4000


class Wire(NamedTuple):
    """A request as it is sent."""

    protocol: Protocol
    data: bytes
    beta: str | None
    max_output_tokens: object


class Draft(NamedTuple):
    """A request, with the mends that were known when it was written."""

    wire: Wire
    request: Request
    mended: Request
    mends: frozenset[Mend]


class Mender:
    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint
        self._usual = endpoint.usual_protocol
        self._mends: frozenset[Mend] = frozenset()
        self._refused_schemas: set[bytes] = set()
        self._omitted: dict[bytes, frozenset[Mend]] = {}
        """By the digest of a message, oldest first."""

    def draft(self, request: Request) -> Draft:
        mends, mended = self._mends, request
        if self._refused_schemas and bytes(request.output_schema_json) in self._refused_schemas:
            mends |= {Mend.NO_CONSTRAINT}
        if self._omitted:
            mended = _omitting(request, lambda message: self._omitted.get(_digest(message), frozenset()))
        return Draft(self._write(mended, mends), request, mended, mends)

    def learn(self, draft: Draft, status: int, refusal: str) -> Mend | None:
        """Remember the mend that a refusal asks for, if there is one that the request did not have."""
        for rule in MENDS:
            if status not in rule.statuses or not rule.refusal.search(refusal, 0, _SEARCHED_CHARACTERS):
                continue
            mends = frozenset(rule.mends)
            omissions = mends & _OMISSIONS
            trial = _omitting(draft.mended, lambda _, omissions=omissions: omissions)  # type: ignore[misc]
            if self._write(trial, draft.mends | mends) == draft.wire:
                continue
            self._mends |= mends - _OMISSIONS - {Mend.NO_CONSTRAINT}
            if Mend.NO_CONSTRAINT in mends:
                self._refused_schemas.add(bytes(draft.request.output_schema_json))
            changed = zip(draft.request.messages, draft.mended.messages, trial.messages, strict=True)
            self._omit((given for given, before, after in changed if before != after), omissions)
            return rule.mends[0]
        if status in (400, 415, 422):  # What was left out was not the cause, and other requests may need it.
            for given, sent in zip(draft.request.messages, draft.mended.messages, strict=True):
                if given != sent:
                    self._omitted.pop(_digest(given), None)
        elif status == 404:  # If it named Responses and has none, the requests that it did take must go on.
            self._mends -= {Mend.RESPONSES}
        return None

    def _omit(self, messages: Iterable[Message], omissions: frozenset[Mend]) -> None:
        # Room is made first, so that the mended request has all of its own.
        while len(self._omitted) > _MOST_OMISSIONS:
            del self._omitted[next(iter(self._omitted))]
        for digest in map(_digest, messages):
            self._omitted[digest] = self._omitted.pop(digest, frozenset()) | omissions

    def _write(self, request: Request, mends: frozenset[Mend]) -> Wire:
        protocol = self._protocol(request, mends)
        if request.cache != "none" and Mend.NO_CACHE_MARKS in mends:
            request = replace(request, cache="none")
        schema = None if Mend.NO_CONSTRAINT in mends else self._constraint(request)
        try:
            body = _ENCODERS[protocol](request, self._endpoint, schema, mends)
            data = msgspec.json.encode(body)
        except UnicodeEncodeError as error:
            raise ModelError(f"the request holds text that is not valid Unicode: {error}") from None
        binds = (
            protocol == "messages" and isinstance(body.get("thinking"), dict) and "block_binding" in body["thinking"]
        )
        return Wire(protocol, data, DROP_BLOCK_BETA if binds else None, body.get("max_output_tokens"))

    def _protocol(self, request: Request, mends: frozenset[Mend]) -> Protocol:
        if self._endpoint.protocol:
            return self._endpoint.protocol
        told = Mend.RESPONSES in mends and "responses" in PROVIDERS[self._endpoint.provider].protocols
        if Mend.CHAT in mends:
            return "chat"
        if self._usual != "responses" and not told:
            return self._usual
        # It is tools that such servers refuse, so an agent without any can keep the params that Responses lacks.
        return "responses" if (told and request.tools) or responses.takes(request.params) else "chat"

    def _constraint(self, request: Request) -> Json | None:
        """The schema for the provider to enforce, where that is known to be safe."""
        if (schema := portable(bytes(request.output_schema_json))) is None:
            return None
        # Self-hosted servers enforce a schema from the first token, which leaves the model no way to call a tool.
        self_hosted = self._endpoint.provider == "ollama" or self._endpoint.local
        return schema if self._endpoint.official or (self_hosted and not request.tools) else None


def _digest(message: Message) -> bytes:
    return hashlib.blake2b(msgspec.json.encode(message), digest_size=12).digest()


def _omitting(request: Request, omissions: Callable[[Message], frozenset[Mend]]) -> Request:
    """The files of the prompt that is being answered always stay: an answer without them would be a wrong one."""
    messages = list(request.messages)
    for position, message in enumerate(messages):
        if message.role != "user" or position < request.remembered:
            messages[position] = Message(message.role, _without(message.content, omissions(message)))
    return replace(request, messages=tuple(messages))


def _without(content: Sequence[Part], omissions: frozenset[Mend]) -> tuple[Any, ...]:
    parts: list[Part] = []
    for part in content:
        if isinstance(part, ToolResult):
            part = replace(part, content=_without(part.content, omissions))
        elif isinstance(part, Media):
            if (Mend.OMIT_DOCUMENTS if isinstance(part, Document) else Mend.OMIT_IMAGES) in omissions:
                part = Text(f"[{named(part)}, not shown: the model cannot take it]")
        elif Mend.OMIT_REASONING in omissions:
            if isinstance(part, Opaque):
                continue
            if isinstance(part, ToolCall):
                part = replace(part, opaque=None)
        parts.append(part)
    return tuple(parts)
