"""What the decoders of both protocols share: framing, bodies that are not streams, and the rule for an early end."""

from abc import ABC, abstractmethod
from codecs import BOM_UTF8

import msgspec

from ...actors.errors import ModelError
from ...actors.model import Reply, Report, Usage
from .failures import stream_error
from .sse import Event, EventReader

_STREAM_OPENINGS = (b"data:", b"event:", b"id:", b"retry:", b":")
_ENOUGH_TO_TELL = max(map(len, _STREAM_OPENINGS))
_UNREADABLE = (msgspec.DecodeError, UnicodeDecodeError, RecursionError)
_ENDED_EARLY = "the stream ended before the reply was complete"


class Decoder(ABC):
    """Reads the body of one response. It gives a reply only if the provider said that the reply is whole.

    The body's first bytes tell whether it is a stream, since servers mislabel streams and some ignore `stream`.
    """

    def __init__(self, report: Report) -> None:
        self.done = False
        """Whether the stream's closing event has come. Whatever follows it is ignored."""
        self._report = report
        self._usage = Usage()
        self._events: EventReader | None = None
        self._held = bytearray()

    def feed(self, chunk: bytes) -> None:
        """Take the next bytes. Raises `ModelError` if they hold an error or cannot be read."""
        if self._events is None:
            self._held += chunk
            opening = self._held[:1024].removeprefix(BOM_UTF8).lstrip()
            if not opening.startswith(_STREAM_OPENINGS):
                return
            self._events = EventReader()
            chunk = bytes(self._held).removeprefix(BOM_UTF8).lstrip()
        try:
            self._take(self._events.feed(chunk))
        except _UNREADABLE as error:
            raise ModelError(f"the stream holds an event that cannot be read: {error}", retryable=True) from None

    def finish(self) -> Reply:
        """The reply, once the body has ended."""
        try:
            if self._events is not None:
                self._take(self._events.flush())
            else:
                self._take_body(bytes(self._held).removeprefix(BOM_UTF8).strip())
            reply = self._reply()
        except _UNREADABLE:
            reply = None
        if reply is None:
            raise ModelError(_ENDED_EARLY, retryable=True)
        return reply

    def _take(self, events: list[Event]) -> None:
        for name, data in events:
            if self.done:
                return
            if name == b"error":
                raise stream_error(data)
            if name != b"ping":
                self._read_event(data)

    def _take_body(self, body: bytes) -> None:
        if len(body) < _ENOUGH_TO_TELL and any(opening.startswith(body) for opening in _STREAM_OPENINGS):
            return
        try:
            if body.startswith(b"{") and self._read_body(body):
                return
        except msgspec.ValidationError:
            pass
        raise ModelError(f"the answer is not a model's reply, so check the base URL: {body.decode(errors='replace')}")

    def _count(self, usage: Usage) -> None:
        if usage != self._usage:
            self._usage = usage
            self._report(usage)

    @abstractmethod
    def _read_event(self, data: bytes) -> None:
        """Take the data of one event."""

    @abstractmethod
    def _read_body(self, body: bytes) -> bool:
        """Take a reply that came as one JSON object, or return False if the object is something else."""

    @abstractmethod
    def _reply(self) -> Reply | None:
        """The reply, or None if its end has not come."""
