"""Events, results and sessions as text for people. What a user or a model wrote cannot control the terminal."""

import re
import time
from collections.abc import Sequence
from typing import Any

import msgspec

from ...actors.log import events
from ...actors.log.conversation import message_of
from ...actors.log.failure import Failure
from ...actors.log.mail import EntityMessage
from ...actors.log.result import Result, Wait
from ...actors.ports.model import Usage
from ...actors.ports.store import SessionInfo
from ...topology.values import NULL, Json, as_text, same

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


def event_line(event: events.Event) -> str:
    clock = time.strftime("%H:%M:%S", time.localtime(event.time)) + f".{int(event.time % 1 * 1000):03d}"
    return f"{event.seq:>5} {clock} {event.kind:<18} {event.branch or '-'}  {one_line(event_detail(event))}".rstrip()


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
    return f"{wait.branch} waits for approval {wait.id}: {one_line(f'{wait.tool}({_json(wait.args_json)})', None)}"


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


def _json(value: Json) -> str:
    return bytes(value).decode()


def _timing(message: EntityMessage | events.EntityTold) -> str:
    name = f" as {message.name!r}" if message.name else ""
    return name + (f" on {message.cron!r} in {message.timezone or 'UTC'}" if message.cron else "")


def _sent(event: events.ToEntity) -> str:
    match event:
        case events.EntityTold(error=Failure() as error):
            return f" refused: {error.cause}"
        case events.EntityTold():
            after = "" if event.after is None else f" in {duration(event.after)}"
            at = "" if event.at is None else f" at {local_time(event.at)}"
            return f"{after}{at}{_timing(event)}: {_json(event.data_json)}"
        case events.EntityAsked():
            within = "" if event.timeout is None else f" within {duration(event.timeout)}"
            return f"{within}: {_json(event.data_json)}"
        case events.Unscheduled():
            return f" {event.name!r}"
    return ""


def event_detail(event: events.Event) -> str:
    match event:
        case events.RunStarted():
            tenant = f" for {event.tenant}" if event.tenant else ""
            to = f", {message.entity}/{message.key}{_timing(message)}:" if (message := event.message) else ""
            reusing = f" reusing {event.reuse}:" if event.reuse else ""
            history = f" with a history of {len(event.history):,}:" if event.history_for else ""
            return f"{event.topology}{tenant}{to}{reusing}{history} {_json(event.input_json)}"
        case events.RunResumed() if event.reuse is not None:
            return f"reusing {event.reuse or 'no session'}"
        case events.RunSlept():
            return "it needs no process" if event.released else "it stays in its process"
        case events.Trimmed():
            return f"the events up to {event.through}"
        case events.RunSuspended():
            return f"{event.status} {event.error or ''}"
        case events.RunFinished() | events.AgentFinished() | events.StepFinished():
            label = event.name if isinstance(event, events.StepFinished) else event.status
            # An error that began here needs no second mention of the branch.
            error = event.error.cause if event.error and event.error.branch == event.branch else event.error
            return f"{label} {error or ('' if event.output_json == NULL else _json(event.output_json))}"
        case events.AgentStarted():
            return event.type + (f", attempt {event.attempt}" if event.attempt > 1 else "")
        case events.FannedOut():
            return f"{event.count:,} branch{'es' * (event.count != 1)}"
        case events.ItemsRead():
            return f"{len(event.items):,} from index {event.first:,}" + ", the last" * event.last
        case events.ItemFinished():
            return f"{event.index:,} {f'failed {event.error.cause}' if event.error else _json(event.output_json)}"
        case events.ItemRetried():
            return f"{event.index:,}"
        case events.ItemsDelivered():
            return f"{event.count:,}"
        case events.Joined():
            return f"won by {', '.join(map(str, event.winners))}"
        case events.Skipped():
            return ", ".join(event.agents)
        case events.AgentCalled():
            return f"{event.agent} {_json(event.input_json)}"
        case events.HandedOff():
            return f"to {event.to}"
        case events.Nudged(text=text) | events.Summarized(text=text) | events.AnswerRejected(reason=text):
            return text
        case events.StepStarted(name=name) | events.ModelCalled(model=name) | events.Patched(name=name):
            return name
        case events.TimerStarted():
            return f"effect {event.ordinal}, {'sleeps for' if event.sleep else 'due in'} {duration(event.seconds)}"
        case events.ToEntity():
            return f"{event.entity}/{event.key}{' (not repeated)' * event.repeat}{_sent(event)}"
        case events.EntityAnswered():
            return f"{event.entity}/{event.key} {event.outcome} {event.error or _json(event.output_json)}"
        case events.MessageAwaited() if event.timeout is not None:
            return f"for up to {duration(event.timeout)}"
        case events.TimerFired() | events.TimerStopped() | events.EffectCancelled():
            return f"effect {event.ordinal}"
        case events.Woken():
            return f"by a timer or event of its own, after {duration(event.seconds)}"
        case events.Discarded():
            count = len(event.ordinals)
            what = f"{count:,} effect{'s' * (count != 1)} from ordinal {min(event.ordinals, default=0)}"
            return f"{what}, as the code has changed"
        case events.Truncated():
            return ", ".join(f"{id} to {limit:,} characters" for id, limit in event.limits)
        case events.Emitted(data_json=value) | events.ToolCalled(args_json=value):
            return _json(value)
        case events.StateSet():
            return f"{event.key} <- {_json(event.value_json)}"
        case events.Prompted() | events.ModelReplied() if said := message_of(event):
            return " ".join([said.text, *(f"{call.name}({call.arguments})" for call in said.calls)]).strip()
        case events.ModelFailed():
            return ("retrying: " if event.retrying else "too long: " if event.overflow else "") + event.error.message
        case events.ToolReturned():
            texts = (getattr(part, "text", f"[{type(part).__name__.lower()}]") for part in event.content)
            return f"{event.status} {''.join(texts)}"
        case events.ApprovalRequested():
            differs = event.bound_json != NULL and not same(event.bound_json, event.args_json)
            return f"{event.id} {_json(event.args_json)}" + (f", bound to {_json(event.bound_json)}" if differs else "")
        case events.ApprovalDecided():
            verdict = "answered" if event.result else "approved" if event.approved else "denied"
            detail = event.reason or "" if event.args_json == NULL else f"with the arguments {_json(event.args_json)}"
            return f"{event.id} {verdict}{f' by {event.by}' if event.by else ''} {detail}"
        case events.MessageSent():
            return f"to {event.to}: {_json(event.data_json)}"
        case events.MessageReceived():
            return "timed out" if event.sent is None else _json(event.data_json)
    return ""
