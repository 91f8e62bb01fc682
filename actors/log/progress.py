"""Tells a run that gets further from one that crashes at the same place each time."""

from .events import (
    AgentStarted,
    ApprovalRequested,
    EntityAnswered,
    EntityAsked,
    Event,
    MessageAwaited,
    MessageReceived,
    ModelCalled,
    ModelFailed,
    StepStarted,
    TimerFired,
    TimerStarted,
    TimerStopped,
    ToolCalled,
    Woken,
)

_NO_PROGRESS = {AgentStarted, StepStarted, ModelCalled, ModelFailed, ToolCalled, Woken}
_NO_PROGRESS |= {TimerStarted, TimerFired, TimerStopped, MessageAwaited, ApprovalRequested, EntityAsked}


def is_progress(event: Event) -> bool:
    """Whether a run has got further. A crash at one place logs only the other events, again after each resume.

    Starting a wait or timing out is no progress, since a function may poll a step that kills its process each time.
    """
    if isinstance(event, MessageReceived):
        return event.sent is not None
    if isinstance(event, EntityAnswered):
        return event.outcome != "timeout"
    return bool(event.branch) and type(event) not in _NO_PROGRESS
