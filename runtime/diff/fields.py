"""The values in an event that a diff compares. Times, ids and the order of the log are not among them. Pure."""

import hashlib
from collections.abc import Iterable, Iterator

import msgspec

from ...actors.log import events
from ...actors.ports.model import Content, Message, Text, ToolCall, ToolResult
from ...topology.values import Json, decode
from ..batches.wrapping import BatchInput

_ENDING = ("status", "error", "output")


def fields_of(event: events.Event) -> dict[str, object]:
    """By name. A value is text, or JSON."""
    match event:
        case events.Prompted():
            return {"instruction": event.instruction, "prompt": _text_of(event.content)}
        case events.ModelReplied():
            return {"model": event.model or "(a hook)"}
        case events.AgentStarted() | events.RunResumed():
            return {"status": "unfinished"}
        case events.AgentFinished() | events.RunFinished():
            if event.status == "completed":
                return {"status": event.status, "output": event.output_json}
            return {"status": event.status} | ({"error": event.error.cause} if event.error else {})
        case events.ItemFinished() if event.error:
            return {"input": event.input_json, "status": "failed", "error": event.error.cause}
        case events.ItemFinished():
            return {"input": event.input_json, "status": "completed", "output": event.output_json}
        case events.RunStarted() if BatchInput.of(event):  # Its items have their inputs, wherever the file was.
            return {"status": "unfinished"}
        case events.RunStarted():
            fields: dict[str, object] = {"input": event.input_json, "status": "unfinished"}
            if event.history_for:
                fields["history"] = "\n".join(_lines_of(event.history))
            if event.tools:
                fields["tools"] = Json(msgspec.json.encode(event.tools))
            return fields
        case events.RunSuspended():
            return {"status": event.status}
        case events.StateSet():
            return {f"state.{event.key}": event.value_json}
        case events.AgentCalled():
            return {f"input for {event.agent}": event.input_json}
        case events.MessageReceived() if event.sent is not None:
            return {"message": event.data_json}
        case events.ToolCalled() | events.ApprovalRequested():
            return {"arguments": event.args_json, "status": "unfinished"}
        case events.ToolReturned():
            return {"status": "completed" if event.status == "ok" else event.status, "output": _text_of(event.content)}
    return {}


def replaced_by(fields: Iterable[str]) -> tuple[str, ...]:
    """A new status also takes back the output or the error that came with the old one."""
    return _ENDING if "status" in fields else ()


def plain(value: object) -> object:
    return decode(Json(value)) if isinstance(value, msgspec.Raw) else value


def digest_of(value: object) -> bytes:
    """The order of an object's keys does not count."""
    return hashlib.sha256(msgspec.json.encode(plain(value), order="sorted")).digest()[:16]


def _lines_of(history: Iterable[Message]) -> Iterator[str]:
    for message in history:
        for part in message.content:
            if isinstance(part, ToolCall):
                yield f"{message.role}: {part.name}({part.arguments})"
            elif isinstance(part, ToolResult):
                yield f"{'error' if part.is_error else 'result'}: {_text_of(part.content)}"
            elif isinstance(part, Content):
                yield f"{message.role}: {_text_of([part])}"


def _text_of(content: Iterable[Content]) -> str:
    def parts() -> Iterator[str]:
        for part in content:
            if isinstance(part, Text):
                yield part.text
            else:
                yield f"[{type(part).__name__.lower()} with the checksum {digest_of(part).hex()}]"

    return "\n".join(parts())
