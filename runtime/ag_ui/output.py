"""The AG-UI events that are ready to be sent."""

from typing import Any

import msgspec

from ...actors.secrets.secrets import Secrets

MAX_WARNINGS = 20


def present(**fields: object) -> dict[str, Any]:
    """The protocol forbids null in place of an optional field."""
    return {name: value for name, value in fields.items() if value is not None}


class Output:
    def __init__(self, secrets: Secrets) -> None:
        self.is_muted = True
        """It is set until the stream opens, while the events that the client has had or missed are read again."""
        self._secrets = secrets
        self._frames: list[bytes] = []
        self._warnings: dict[str, None] = {}

    def add(self, type: str, **fields: object) -> None:
        if not self.is_muted:
            self._frames.append(b"data: %b\n\n" % msgspec.json.encode({"type": type, **present(**fields)}))

    def warn(self, text: str) -> None:
        """Say that a part of the request is not used. The protocol has such a request go on."""
        if len(self._warnings) < MAX_WARNINGS:
            self._warnings[self._secrets.mask(text)] = None

    def open(self, thread: str, run: str) -> None:
        self.is_muted = False
        self.add("RUN_STARTED", threadId=thread, runId=run, protocolVersion="1.0")
        for text in self._warnings:
            self.add("CUSTOM", name="tellask.warning", value=text)

    def take(self) -> bytes:
        frames, self._frames = self._frames, []
        return b"".join(frames)
