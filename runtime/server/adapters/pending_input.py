"""Tells when a chat client has to be asked for something. Only a run that has no deadline logs that it is `waiting`."""

from ....actors.log.folds.projection import Projection, Update

QUIET_SECONDS = 1.0
"""How long a run that may need its client has to be silent before the client is asked."""

_WORK = ("model", "tool", "step", "queue")
_FROM_CLIENT = ("approval", "message", "tool")


class PendingInput:
    """Takes each update of the projection, from the run's first event."""

    def __init__(self, projection: Projection) -> None:
        self.projection = projection
        self._at_work = 0

    def apply(self, update: Update) -> None:
        self._at_work += sum(each.kind in _WORK for each in update.began)
        self._at_work -= sum(each.kind in _WORK for each in update.ended)

    @property
    def is_needed(self) -> bool:
        """Whether the run has stopped, or sleeps while it also waits for something that the client can give."""
        return self._awaits_client if self.projection.asleep else self.projection.status in ("waiting", "paused")

    @property
    def may_be_needed(self) -> bool:
        """A run that waits for its client under a timeout may stay live, and then logs nothing that says so."""
        return self.projection.status == "running" and not self._at_work and self._awaits_client

    @property
    def _awaits_client(self) -> bool:
        return any(wait.kind in _FROM_CLIENT for wait in self.projection.waits.values())
