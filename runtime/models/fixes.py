"""Encodes a model's requests, and learns from the provider's errors which fixes they need. It does no I/O.

A request first goes out in its protocol's standard form. If the provider rejects it in words that match one of
`quirks.FIX_RULES`, that rule's fix is remembered and applied to the retry and to later requests.
"""

import hashlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import msgspec
from msgspec.structs import replace

from ...actors.errors import ModelError
from ...actors.ports.model import Document, Media, Message, Opaque, Part, Report, Request, Text, ToolCall, ToolResult
from ...topology.values import Json
from .endpoints import Endpoint
from .protocols import anthropic, openai, responses
from .protocols.decoder import Decoder
from .protocols.encoding import describe_file
from .protocols.schemas import strict_schema
from .quirks import DROP_BLOCK_BETA, FIX_RULES, PROVIDERS, Fix, Protocol

_CODECS = {
    "chat": (openai.request_body, openai.ChatDecoder),
    "responses": (responses.request_body, responses.ResponsesDecoder),
    "messages": (anthropic.request_body, anthropic.MessagesDecoder),
}
_OMISSIONS = frozenset({Fix.OMIT_REASONING, Fix.OMIT_DOCUMENTS, Fix.OMIT_IMAGES})
"""These fixes apply only to the messages of the rejected request. Other messages may be fine as they are."""
_MAX_OMISSIONS = 100_000
_SEARCHED_CHARACTERS = 4000


class Wire(NamedTuple):
    """The encoded body of a request, and what the client must know to send it and to check the reply."""

    protocol: Protocol
    data: bytes
    decoder: Callable[[Report], Decoder]
    beta: str | None
    max_output_tokens: object


class Draft(NamedTuple):
    """An encoded request. `reduced` is `request` without the omitted parts, and `fixes` are those that were applied."""

    wire: Wire
    request: Request
    reduced: Request
    fixes: frozenset[Fix]


class RequestEncoder:
    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint
        self._default_protocol = endpoint.default_protocol
        self._fixes: frozenset[Fix] = frozenset()
        self._refused_schemas: set[bytes] = set()
        self._omitted: dict[bytes, frozenset[Fix]] = {}
        """What to omit from each message, keyed by the message's digest. The oldest entry is first."""

    def draft(self, request: Request) -> Draft:
        fixes, reduced = self._fixes, request
        if self._refused_schemas and bytes(request.output_schema_json) in self._refused_schemas:
            fixes |= {Fix.NO_CONSTRAINT}
        if self._omitted:
            reduced = _omitting(request, lambda message: self._omitted.get(_digest(message), frozenset()))
        return Draft(self._write(reduced, fixes), request, reduced, fixes)

    def learn(self, draft: Draft, status: int, message: str) -> Fix | None:
        """Remember and return the first fix that matches the error and would change the request, if there is one."""
        for rule in FIX_RULES:
            if status not in rule.statuses or not rule.pattern.search(message, 0, _SEARCHED_CHARACTERS):
                continue
            fixes = frozenset(rule.fixes)
            omissions = fixes & _OMISSIONS
            trial = _omitting(draft.reduced, lambda _, omissions=omissions: omissions)  # type: ignore[misc]
            if self._write(trial, draft.fixes | fixes) == draft.wire:
                continue
            self._fixes |= fixes - _OMISSIONS - {Fix.NO_CONSTRAINT}
            if Fix.NO_CONSTRAINT in fixes:
                self._refused_schemas.add(bytes(draft.request.output_schema_json))
            changed = zip(draft.request.messages, draft.reduced.messages, trial.messages, strict=True)
            self._omit((given for given, before, after in changed if before != after), omissions)
            return rule.fixes[0]
        if status in (400, 415, 422):  # Omitting did not help, so undo it: other requests may need the omitted parts.
            for given, sent in zip(draft.request.messages, draft.reduced.messages, strict=True):
                if given != sent:
                    self._omitted.pop(_digest(given), None)
        elif status == 404:  # The server asked for Responses but lacks it. Go back to the protocol that worked.
            self._fixes -= {Fix.RESPONSES}
        return None

    def _omit(self, messages: Iterable[Message], omissions: frozenset[Fix]) -> None:
        # Evict before adding, so that none of this request's own entries is evicted.
        while len(self._omitted) > _MAX_OMISSIONS:
            del self._omitted[next(iter(self._omitted))]
        for digest in map(_digest, messages):
            self._omitted[digest] = self._omitted.pop(digest, frozenset()) | omissions

    def _write(self, request: Request, fixes: frozenset[Fix]) -> Wire:
        protocol = self._protocol(request, fixes)
        if request.cache != "none" and Fix.NO_CACHE_MARKS in fixes:
            request = replace(request, cache="none")
        schema = None if Fix.NO_CONSTRAINT in fixes else self._constraint(request)
        request_body, decoder = _CODECS[protocol]
        try:
            body = request_body(request, self._endpoint, schema, fixes)
            data = msgspec.json.encode(body)
        except UnicodeEncodeError as error:
            raise ModelError(f"the request holds text that is not valid Unicode: {error}") from None
        thinking = body.get("thinking") if protocol == "messages" else None
        beta = DROP_BLOCK_BETA if isinstance(thinking, dict) and "block_binding" in thinking else None
        return Wire(protocol, data, decoder, beta, body.get("max_output_tokens"))

    def _protocol(self, request: Request, fixes: frozenset[Fix]) -> Protocol:
        if self._endpoint.protocol:
            return self._endpoint.protocol
        redirected = Fix.RESPONSES in fixes and "responses" in PROVIDERS[self._endpoint.provider].protocols
        if Fix.CHAT in fixes:
            return "chat"
        if self._default_protocol != "responses" and not redirected:
            return self._default_protocol
        # Servers that ask for Responses reject only tools over Chat Completions. So a request with no tools stays there
        # if it has params that Responses lacks.
        return "responses" if (redirected and request.tools) or responses.supports(request.params) else "chat"

    def _constraint(self, request: Request) -> Json | None:
        """The schema for the provider to enforce, where that is known to be safe."""
        if (schema := strict_schema(bytes(request.output_schema_json))) is None:
            return None
        # Self-hosted servers enforce a schema from the first token, which leaves the model no way to call a tool.
        self_hosted = self._endpoint.provider == "ollama" or self._endpoint.local
        return schema if self._endpoint.official or (self_hosted and not request.tools) else None


def _digest(message: Message) -> bytes:
    return hashlib.blake2b(msgspec.json.encode(message), digest_size=12).digest()


def _omitting(request: Request, omissions: Callable[[Message], frozenset[Fix]]) -> Request:
    """Apply omissions to each message, except the current prompt: an answer without its files would be wrong."""
    messages = list(request.messages)
    for position, message in enumerate(messages):
        if message.role != "user" or position < request.remembered:
            messages[position] = Message(message.role, _without(message.content, omissions(message)))
    return replace(request, messages=tuple(messages))


def _without(content: Sequence[Part], omissions: frozenset[Fix]) -> tuple[Any, ...]:
    parts: list[Part] = []
    for part in content:
        if isinstance(part, ToolResult):
            part = replace(part, content=_without(part.content, omissions))
        elif isinstance(part, Media):
            if (Fix.OMIT_DOCUMENTS if isinstance(part, Document) else Fix.OMIT_IMAGES) in omissions:
                part = Text(f"[{describe_file(part)}, not shown: the model cannot take it]")
        elif Fix.OMIT_REASONING in omissions:
            if isinstance(part, Opaque):
                continue
            if isinstance(part, ToolCall):
                part = replace(part, opaque=None)
        parts.append(part)
    return tuple(parts)
