"""Cancels the remote tasks that agents leave behind.

The session does it, since only the log tells a cancellation from a pause, and a waiting run has no agents.
"""

from ..agents.activation import RunConfig
from ..kernel.actor import tell
from ..log.events import AgentFinished, Event
from ..log.folds.run import RunRecord
from ..ports.remote import CancelTask
from .journal import Journal


def cancel_abandoned_task(journal: Journal, run: RunRecord, config: RunConfig | None, ending: Event) -> None:
    """Once a branch's end is committed, cancel the task that it has given up, if that may still be open."""
    if (
        config
        and (clients := config.clients)
        and isinstance(ending, AgentFinished)
        and (remote := config.remotes.get(ending.agent))
    ):
        left = run.branches[ending.branch].abandoned_task
        if left and left.state not in ("completed", "failed"):
            committed = journal.settled()
            committed.on_done(lambda: None if committed.error else tell(clients, CancelTask(remote.id, left.task)))
