"""Server-sent events: bytes in, however they were cut, and whole events out."""

from typing import TypeAlias

Event: TypeAlias = tuple[bytes, bytes]
"""A name, which may be empty, and the data. Both stay bytes, so a cut inside a character does no harm."""


class EventReader:
    """Frames one stream."""

    def __init__(self) -> None:
        self._partial_line = bytearray()
        self._after_cr = False
        self._name = b""
        self._data: list[bytes] = []
        self._data_bytes = 0

    @property
    def unfinished_bytes(self) -> int:
        """How much is held for an event that has not ended."""
        return len(self._partial_line) + self._data_bytes

    def feed(self, chunk: bytes) -> list[Event]:
        """The events that this chunk completes."""
        if not chunk:
            return []
        if self._after_cr:
            chunk = chunk.removeprefix(b"\n")
        self._after_cr = chunk.endswith(b"\r")
        lines = chunk.splitlines()
        rest = lines.pop() if lines and not chunk.endswith((b"\n", b"\r")) else b""
        if lines and self._partial_line:
            lines[0] = bytes(self._partial_line) + lines[0]
            self._partial_line.clear()
        if rest:
            self._partial_line += rest

        events = []
        for line in lines:
            if not line:
                if data := b"\n".join(self._data):
                    events.append((self._name, data))
                self._name, self._data_bytes = b"", 0
                self._data.clear()
                continue
            field, _, value = line.partition(b":")
            if field == b"data":
                self._data.append(value.removeprefix(b" "))
                self._data_bytes += len(line)
            elif field == b"event":
                self._name = value.strip()
        return events

    def flush(self) -> list[Event]:
        """The last event, if the server left out the blank line after it."""
        return self.feed(b"\r\n\n")
