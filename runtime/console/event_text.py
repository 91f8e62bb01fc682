"""Describes an event in one line."""

import time

from ...actors.log import events
from ...actors.log.conversation import message_of
from ...actors.log.failure import Failure
from ...actors.log.mail import EntityMessage
from ...topology.values import NULL, same
from .text import duration, json_text, local_time, one_line


def event_line(event: events.Event) -> str:
    clock = time.strftime("%H:%M:%S", time.localtime(event.time)) + f".{int(event.time % 1 * 1000):03d}"
    return f"{event.seq:>5} {clock} {event.kind:<18} {event.branch or '-'}  {one_line(event_detail(event))}".rstrip()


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
            return f"{after}{at}{_timing(event)}: {json_text(event.data_json)}"
        case events.EntityAsked():
            within = "" if event.timeout is None else f" within {duration(event.timeout)}"
            return f"{within}: {json_text(event.data_json)}"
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
            return f"{event.topology}{tenant}{to}{reusing}{history} {json_text(event.input_json)}"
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
            return f"{label} {error or ('' if event.output_json == NULL else json_text(event.output_json))}"
        case events.AgentStarted():
            return event.type + (f", attempt {event.attempt}" if event.attempt > 1 else "")
        case events.FannedOut():
            return f"{event.count:,} branch{'es' * (event.count != 1)}"
        case events.ItemsRead():
            return f"{len(event.items):,} from index {event.first:,}" + ", the last" * event.last
        case events.ItemFinished():
            return f"{event.index:,} {f'failed {event.error.cause}' if event.error else json_text(event.output_json)}"
        case events.ItemRetried():
            return f"{event.index:,}"
        case events.ItemsDelivered():
            return f"{event.count:,}"
        case events.Joined():
            return f"won by {', '.join(map(str, event.winners))}"
        case events.Skipped():
            return ", ".join(event.agents)
        case events.AgentCalled():
            return f"{event.agent} {json_text(event.input_json)}"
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
            return f"{event.entity}/{event.key} {event.outcome} {event.error or json_text(event.output_json)}"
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
            return json_text(value)
        case events.StateSet():
            return f"{event.key} <- {json_text(event.value_json)}"
        case events.Prompted() | events.ModelReplied() if said := message_of(event):
            return " ".join([said.text, *(f"{call.name}({call.arguments})" for call in said.calls)]).strip()
        case events.ModelFailed():
            return ("retrying: " if event.retrying else "too long: " if event.overflow else "") + event.error.message
        case events.ToolReturned():
            texts = (getattr(part, "text", f"[{type(part).__name__.lower()}]") for part in event.content)
            return f"{event.status} {''.join(texts)}"
        case events.ApprovalRequested():
            differs = event.bound_json != NULL and not same(event.bound_json, event.args_json)
            return f"{event.id} {json_text(event.args_json)}" + (
                f", bound to {json_text(event.bound_json)}" if differs else ""
            )
        case events.ApprovalDecided():
            verdict = "answered" if event.result else "approved" if event.approved else "denied"
            detail = (
                event.reason or "" if event.args_json == NULL else f"with the arguments {json_text(event.args_json)}"
            )
            return f"{event.id} {verdict}{f' by {event.by}' if event.by else ''} {detail}"
        case events.MessageSent():
            return f"to {event.to}: {json_text(event.data_json)}"
        case events.MessageReceived():
            return "timed out" if event.sent is None else json_text(event.data_json)
    return ""
