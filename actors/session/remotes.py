"""Cancels the remote tasks that a2a agents leave behind.

The session does it, since only the log tells a cancellation from a pause, and a waiting run has no agents.
"""

from ..events import AgentFinished, Event
from ..kernel.future import Future
from ..scene import Launch
from .journal import Journal
from .record import RunRecord


def release(journal: Journal, run: RunRecord, launch: Launch | None, ending: Event) -> None:
    """Once a branch's end is committed, cancel the task that it has given up, if that may still be open."""
    if launch and isinstance(ending, AgentFinished) and (remote := launch.remotes.get(ending.agent)):
        left = run.branches[ending.branch].given_up
        if left and left.state not in ("completed", "failed"):
            committed: Future[None] = Future()
            committed.on_done(lambda: None if committed.error else remote.cancel(left.task))
            journal.answer(committed, None)
