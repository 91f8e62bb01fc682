"""The names by which replay compares what code does with what the log holds."""

from .events import (
    AgentCalled,
    Emitted,
    EntityAnswered,
    EntityAsked,
    EntityTold,
    Event,
    FannedOut,
    HandedOff,
    MessageAwaited,
    MessageReceived,
    MessageSent,
    ModelCalled,
    ModelFailed,
    ModelReplied,
    StateSet,
    StepFinished,
    StepStarted,
    Summarized,
    TimerFired,
    TimerStarted,
    TimerStopped,
    Unscheduled,
)


def effect_name(event: Event) -> str:
    """The kind and name of the effect that an event belongs to. Replay matches effects by this."""
    match event:
        case Emitted():
            return "emit()"
        case StateSet():
            return f"set({event.key!r})"
        case StepStarted() | StepFinished():
            return f"step({event.name})"
        case TimerStarted() | TimerFired() | TimerStopped():
            return "sleep()" if getattr(event, "sleep", False) else "wait(timeout=...)"
        case EntityTold():
            return f"tell({event.entity!r}, key={event.key!r})"
        case EntityAsked() | EntityAnswered():
            return f"ask({event.entity!r}, key={event.key!r})"
        case Unscheduled():
            return f"unschedule({event.entity!r}, {event.name!r}, key={event.key!r})"
        case MessageSent():
            return f"tell({event.to!r})"
        case MessageAwaited() | MessageReceived():
            return "receive()"
        case AgentCalled():
            return f"call({event.agent!r})"
        case HandedOff():
            return f"a handoff to {event.to}"
        case ModelCalled() | ModelReplied() | ModelFailed() | Summarized():
            return "a model turn"
        case FannedOut():
            return f"a fan-out over {event.count} items (checksum {event.digest:08x})"
        case _:
            return event.kind
