"""Results, waits and sessions as text for people. What a user or a model wrote cannot control the terminal."""

import re
import time
from collections.abc import Sequence
from typing import Any

import msgspec

from ...actors.log.result import Result, Wait
from ...actors.ports.model import Usage
from ...actors.ports.store import SessionInfo
from ...topology.values import Json, as_text

DETAIL_CHARACTERS = 160

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069]")


def inert(text: str) -> str:
    """Show control characters rather than let a terminal obey them."""
    if text.isprintable():
        return text
    return _CONTROLS.sub(lambda match: ascii(match[0])[1:-1], text.replace("\r\n", "\n"))


def one_line(text: str, width: int | None = DETAIL_CHARACTERS) -> str:
    cut = text if width is None or len(text) <= width else text[: width - 3] + "..."
    return inert(cut.replace("\n", "\\n").replace("\t", "\\t"))


def duration(seconds: float) -> str:
    if seconds < 0.9995:
        return f"{max(0, seconds) * 1000:.0f}ms"
    if seconds < 59.95:
        return f"{seconds:.1f}s"
    minutes, rest = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    if hours >= 48:
        return f"{hours // 24}d{hours % 24:02d}h"
    return f"{hours}h{minutes:02d}m" if hours else f"{minutes}m{rest:02d}s"


def usage_line(usage: Usage) -> str:
    cost = f", cost {usage.cost:{',.2f' if usage.cost >= 10 else '.4g'}}" if usage.cost else ""
    cached = f" ({usage.cached_tokens:,} cached)" if usage.cached_tokens else ""
    return f"{usage.input_tokens:,} tokens in{cached}, {usage.output_tokens:,} out{cost}"


def reused_line(count: int) -> str:
    return f"{count:,} answer{'s' * (count != 1)} reused"


def local_time(moment: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(moment))


def table(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def wait_line(wait: Wait) -> str:
    if wait.kind != "approval":
        what = {"message": " for a message", "answer": f" for an answer from {wait.entity}/{wait.key}"}
        what["tool"] = f" for its client to answer the call {wait.id}"
        until = "" if wait.until is None else f" until {local_time(wait.until)}"
        return one_line(f"{wait.branch} waits{what.get(wait.kind, '')}{until}", None)
    # Never shortened: a person approves what they can see.
    return f"{wait.branch} waits for approval {wait.id}: {one_line(f'{wait.tool}({json_text(wait.args_json)})', None)}"


def output_text(output: Json) -> str:
    """Text as it is, and any other value as indented JSON."""
    data = bytes(output)
    return as_text(output) if data.startswith(b'"') else msgspec.json.format(data, indent=2).decode()


def result_json(result: Result) -> str:
    summary = {
        "session": result.session,
        "status": result.status,
        "output": result.output_json,
        "state": result.state_json,
        "error": result.error and msgspec.structs.asdict(result.error),
        "usage": {**msgspec.structs.asdict(result.usage), "total_tokens": result.usage.total_tokens},
        "reused": result.reused,
        "waiting": [wait_json(wait) for wait in result.waits],
    }
    return json_line(summary)


def json_line(value: object) -> str:
    """JSON in which every control character is escaped, also those that JSON allows, such as bidi overrides."""
    return _CONTROLS.sub(lambda match: f"\\u{ord(match[0]):04x}", msgspec.json.encode(value).decode())


def session_table(sessions: Sequence[SessionInfo]) -> str:
    rows = [("SESSION", "STATUS", "TOPOLOGY", "EVENTS", "UPDATED")]
    for info in sessions:
        status, updated = "asleep" if info.asleep else info.status, local_time(info.updated)
        rows.append((info.session, status, one_line(info.topology or "-"), str(info.events - info.trimmed), updated))
    return table(rows)


def wait_json(wait: Wait) -> dict[str, Any]:
    shown: dict[str, Any] = {"id": wait.id, "kind": wait.kind, "branch": wait.branch, "agent": wait.agent}
    shown |= {name: value for name in ("until", "entity", "key") if (value := getattr(wait, name)) is not None}
    return shown | ({"tool": wait.tool, "args": wait.args_json} if wait.tool is not None else {})


def json_text(value: Json) -> str:
    return bytes(value).decode()
