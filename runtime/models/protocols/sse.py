"""An incremental parser of server-sent events. The input may be split at any byte."""

from typing import TypeAlias

Event: TypeAlias = tuple[bytes, bytes]
"""An event's name, which may be empty, and its data. Both stay bytes, so a split inside a character is harmless."""


class EventReader:
    """Splits one stream into events."""

    def __init__(self) -> None:
        self._partial_line = bytearray()
        self._after_cr = False
        self._name = b""
        self._data: list[bytes] = []
        self._data_lines = self._data_bytes = 0

    @property
    def unfinished_bytes(self) -> int:
        """The number of bytes buffered for the event that has not ended yet."""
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

        events, data, size = [], self._data, self._data_bytes
        for line in lines:
            if not line:
                if data and (whole := b"\n".join(data)):
                    events.append((self._name, whole))
                self._name, data, size = b"", [], 0
            elif line[:6] == b"data: ":
                data.append(line[6:])
            elif line[:5] == b"data:" or line == b"data":
                data.append(line[5:])
            elif line[:6] == b"event:":
                self._name = line[6:].strip()
        # Only what this chunk has added is measured, so that a long event takes linear time.
        known = self._data_lines if data is self._data else 0
        self._data, self._data_lines = data, len(data)
        self._data_bytes = size + sum(len(line) + 1 for line in data[known:]) if data else 0
        return events

    def flush(self) -> list[Event]:
        """The last event, if the server left out the blank line after it."""
        return self.feed(b"\r\n\n")
