"""What the decoders of all protocols share: framing, bodies that are not streams, limits, and how a reply may end."""

import json
import re
from abc import ABC, abstractmethod
from codecs import BOM_UTF8
from typing import TypeVar, cast

import msgspec

from ....actors.errors import ModelError
from ....actors.ports.model import Finish, Opaque, Reasoning, Reply, Report, Text, ToolCall, Usage
from ....topology.errors import NotJSON
from .. import quirks
from ..failures import stream_error
from .sse import Event, EventReader
from .surrogates import arguments_text, joined

T = TypeVar("T")
Decoded = tuple[tuple[Text | Opaque | ToolCall, ...], Finish]

MAX_REPLY_BYTES = 32 << 20
"""The size limit for a reply's content, and for any one event. Real replies have a few hundred kilobytes at most."""
_MIN_PIECE_BYTES = 16
"""Each streamed piece counts as at least this size, since even a tiny piece takes memory."""

_STREAM_OPENINGS = (b"data:", b"event:", b"id:", b"retry:", b":")
_LONGEST_OPENING = max(map(len, _STREAM_OPENINGS))
_UNREADABLE = (msgspec.DecodeError, UnicodeDecodeError, RecursionError, NotJSON)
_ESCAPED_SURROGATE = re.compile(rb"\\u[dD][89a-fA-F]")


def require_size(size: int) -> None:
    if size > MAX_REPLY_BYTES:
        raise ModelError(f"the reply passed the limit of {MAX_REPLY_BYTES >> 20} MiB without ending")


def finish_of(reason: str) -> Finish:
    """What a provider's reason for stopping means. Raises `ModelError` for one that leaves no reply to use."""
    if reason in quirks.STOP_REASONS:
        return "stop"
    if reason in quirks.FULL_CONTEXT_REASONS:
        raise ModelError("the model's context window filled up before its reply ended", overflow=True)
    if quirks.FAILURE_REASONS.search(reason):
        raise ModelError(f"the reply broke off with the finish reason {reason!r}", retryable=True)
    if quirks.REFUSAL_REASONS.search(reason):
        return "refusal"
    return "length" if reason in quirks.CUT_OFF_REASONS else "pause" if reason in quirks.PAUSE_REASONS else "stop"


def tool_call(name: object, arguments: object, id: object, opaque: Opaque | None = None) -> ToolCall:
    if not name:
        raise ModelError("the reply holds a tool call that has no name", retryable=True)
    return ToolCall(joined([str(name)]), joined([arguments_text(arguments or "")]), joined([str(id or "")]), opaque)


class TokenDetails(msgspec.Struct, gc=False):
    """The breakdown of a token count in both of OpenAI's protocols."""

    cached_tokens: int | None = None
    cache_write_tokens: int | None = None
    reasoning_tokens: int | None = None


class Decoder(ABC):
    """Decodes the body of one response. It returns a reply only if the provider marked the reply as complete.

    The body's first bytes tell whether it is a stream, since servers mislabel streams and some ignore `stream`.
    """

    def __init__(self, report: Report) -> None:
        self.done = False
        """Whether the stream's closing event has come. Whatever follows it is ignored."""
        self.size = 0
        """The size of the reply so far, roughly in characters. Keep-alives do not count."""
        self._report = report
        self._surrogates: dict[bool, str] | None = None
        """The pending high surrogate of the reasoning (True) and the answer (False). None until one is possible."""
        self._usage = Usage()
        self._reason = ""
        self._events: EventReader | None = None
        self._buffer = bytearray()

    def feed(self, chunk: bytes) -> None:
        """Decode the next bytes of the body. Raises `ModelError` if they hold an error or cannot be decoded."""
        if self._events is None:
            self._buffer += chunk
            opening = self._buffer[:1024].removeprefix(BOM_UTF8).lstrip()
            if not opening.startswith(_STREAM_OPENINGS):
                require_size(len(self._buffer))
                return
            self._events = EventReader()
            chunk = bytes(self._buffer).removeprefix(BOM_UTF8).lstrip()
        try:
            self._take(self._events.feed(chunk))
            require_size(max(self.size, self._events.unfinished_bytes))
        except _UNREADABLE as error:
            raise ModelError(f"the stream holds an event that cannot be read: {error}", retryable=True) from None

    def finish(self) -> Reply:
        """Return the reply, once the body has ended. Raises `ModelError` if the reply is incomplete."""
        try:
            if self._events is not None:
                self._take(self._events.flush())
            else:
                self._take_body(bytes(self._buffer).removeprefix(BOM_UTF8).strip())
            decoded = self._reply()
        except _UNREADABLE:
            decoded = None
        if decoded is None:
            raise ModelError("the stream ended before the reply was complete", retryable=True)
        if self._surrogates and self._surrogates[False]:
            self._report("\ufffd")
        return Reply(*decoded, self._usage)

    def _take(self, events: list[Event]) -> None:
        for name, data in events:
            if self.done:
                return
            if name == b"error":
                raise stream_error(data)
            if name != b"ping":
                self._read_event(data)

    def _take_body(self, body: bytes) -> None:
        if len(body) < _LONGEST_OPENING and any(opening.startswith(body) for opening in _STREAM_OPENINGS):
            return
        try:
            if body.startswith(b"{") and self._read_body(body):
                return
        except msgspec.ValidationError:
            pass
        raise ModelError(f"the answer is not a model's reply, so check the base URL: {body.decode(errors='replace')}")

    def _decode(self, decoder: "msgspec.json.Decoder[T]", data: bytes) -> T:
        try:
            return decoder.decode(data)
        except msgspec.DecodeError as error:
            self._surrogates = self._surrogates or {False: "", True: ""}
            if not _ESCAPED_SURROGATE.search(data):
                raise
            try:  # Unlike msgspec, the standard library accepts lone surrogates. They stay in the result's strings.
                return cast("T", msgspec.convert(json.loads(data), decoder.type))
            except ValueError:
                raise error from None

    def _grow(self, size: int) -> None:
        """Add a piece's size to `size`. `feed` checks the limit after each chunk."""
        self.size += size if size > _MIN_PIECE_BYTES else _MIN_PIECE_BYTES

    def _show(self, piece: str, *, reasoning: bool = False) -> None:
        """Report a piece of the answer or of the reasoning. A trailing high surrogate waits for the next piece."""
        if not piece:
            return
        self._grow(len(piece))
        if (pending := self._surrogates) is not None:
            text = pending[reasoning] + piece
            text, pending[reasoning] = (text[:-1], text[-1]) if "\ud800" <= text[-1] <= "\udbff" else (text, "")
            piece = joined([text])
        if piece:
            self._report(Reasoning(piece) if reasoning else piece)

    def _count(self, input: int, output: int, cached: int | None, reasoning: int | None, written: int | None) -> None:
        """Report the token counts so far, if they have changed. `written` counts tokens written to the cache."""
        usage = Usage(input, output, 0, cached or 0, reasoning or 0, written or 0)
        if usage != self._usage:
            self._usage = usage
            self._report(usage)

    @abstractmethod
    def _read_event(self, data: bytes) -> None:
        """Decode the data of one server-sent event."""

    @abstractmethod
    def _read_body(self, body: bytes) -> bool:
        """Decode a reply that came as one JSON object, not as a stream. Returns False if the object is no reply."""

    @abstractmethod
    def _reply(self) -> Decoded | None:
        """The reply's content and finish reason, or None if the provider has not marked it as complete."""
