"""The key of a request: a digest of all that decides a model's answer. Reuse finds recorded answers by it. Pure.

The ids of tool calls derive from the branch's path, so a key numbers them in order instead. A reply that quotes one of
those ids would be wrong anywhere else, so it is recorded under a key that holds the ids too.
"""

import hashlib
import re
from binascii import b2a_base64
from collections.abc import Sequence

import msgspec

from ...ports.model import Message, Reply, Request, Text, ToolCall, ToolResult
from ..activation import BoundModel

KEY_CHARACTERS = 16

_encode = msgspec.json.Encoder().encode
_RUNTIME_ID = re.compile(r"[A-Za-z0-9]{9}")
"""The form of `call_id`. Any other id is a hook's, and does not depend on the path."""


class RequestKeys:
    """For one conversation. A request mostly extends the one before, and only what it adds is hashed."""

    __slots__ = ("_conversation", "_ids", "_messages", "_models", "_request")

    def __init__(self, models: Sequence[BoundModel]) -> None:
        self._models = models
        self._request = b""
        self._messages: tuple[Message, ...] = ()
        self._ids: dict[str, int] = {}
        self._conversation = hashlib.sha256()

    def update(self, request: Request) -> bool:
        """Move on to this request. False if it has no key, as when a hook has put something in it that is not JSON."""
        if self._models[0].identity is None:
            return False
        try:
            messages, known = request.messages, len(self._messages)
            if known and messages[:known] != self._messages:
                self._restart()
            for message in messages[len(self._messages) :]:
                self._conversation.update(_encode((message.role, self._parts(message))))
            self._messages = tuple(messages)
            rest = (request.instruction, request.tools, request.params_json, request.output_schema_json)
            hasher = self._conversation.copy()
            hasher.update(_encode((*rest, request.purpose, request.remembered)))
        except (TypeError, ValueError, AttributeError):
            self._restart()
            return False
        self._request = hasher.digest()
        return True

    def candidates(self) -> tuple[str, ...]:
        """Each key under which an answer to the request may have been recorded."""
        forms = (True, False) if self._ids else (False,)
        keys = (self._key(position, with_ids=form) for position in range(len(self._models)) for form in forms)
        return tuple(filter(None, keys))

    def of_answer(self, position: int, reply: Reply | None) -> str:
        """The key under which to record what the model at this position of the fallback chain has answered."""
        return self._key(position, with_ids=bool(self._ids and reply and self._quotes_an_id(reply)))

    def _key(self, position: int, *, with_ids: bool) -> str:
        """A fallback's key holds the models before it, so that its answer never stands for another first model's."""
        hasher = hashlib.sha256(self._request)
        for model in self._models[: position + 1]:
            if model.identity is None:
                return ""
            hasher.update(model.identity)
        if with_ids:
            hasher.update(_encode(list(self._ids)))
        return b2a_base64(hasher.digest()[: KEY_CHARACTERS * 3 // 4], newline=False).decode()

    def _parts(self, message: Message) -> list[object]:
        ids = self._ids
        return [
            msgspec.structs.replace(part, id=ids.setdefault(part.id, len(ids)))
            if type(part) is ToolCall or type(part) is ToolResult
            else part
            for part in message.content
        ]

    def _quotes_an_id(self, reply: Reply) -> bool:
        texts = (p.text if type(p) is Text else p.arguments if type(p) is ToolCall else "" for p in reply.content)
        text = " ".join(texts)
        return any(id in text and _RUNTIME_ID.fullmatch(id) for id in map(str, self._ids))

    def _restart(self) -> None:
        self._messages, self._ids, self._conversation = (), {}, hashlib.sha256()
