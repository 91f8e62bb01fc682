"""Decisions about a run's messages and approvals. They are the same whether or not the run is live."""

from ...topology.specs import Traits, traits_of
from ...topology.topology import Topology
from ..errors import Refused
from ..log.events import ApprovalDecided, Event, MessageReceived, MessageSent
from ..log.result import Ack
from ..log.run import RunRecord
from .journal import Journal
from .messages import Decide, Send


def check_input(run: RunRecord, topology: Topology, command: Send | Decide) -> MessageSent | ApprovalDecided | Ack:
    """The event to log for a caller's message or decision, or the first `Ack` if the command is a repeat."""
    if isinstance(command, Decide):
        return decision(run, command) or Ack(run.decisions[command.id].seq)
    if command.request_id is not None and command.request_id in run.requests:
        return Ack(run.requests[command.request_id])
    if run.finished:
        raise Refused(f"the run has {run.status}, so it takes no more input")
    to = addressee(run, topology, command.to)
    return MessageSent(run=run.id, branch="", to=to, data_json=command.data, request_id=command.request_id)


def log_input(journal: Journal, run: RunRecord, event: MessageSent | ApprovalDecided) -> tuple[Ack, list[Event]]:
    """Append a checked input. Gives its `Ack`, and the events that end waits because of it."""
    logged = journal.append(event)
    return Ack(logged.seq), deliver(journal, run, event.to) if isinstance(event, MessageSent) else [logged]


def take(journal: Journal, run: RunRecord, branch: str, ordinal: int) -> Event | None:
    """Give a branch its oldest message, if there is one."""
    sent = run.next_message(branch)
    return sent and journal.append(
        MessageReceived(
            run=run.id, branch=branch, ordinal=ordinal, sent=sent.seq, sender=sent.sender, data_json=sent.data_json
        )
    )


def deliver(journal: Journal, run: RunRecord, agent: str) -> list[Event]:
    """Give an agent's queued messages to those of its activations that have waited longest."""
    received = []
    while (receivers := run.waits.receivers.get(agent)) and run.queues.get(agent):
        awaited = next(iter(receivers.values()))
        received.append(take(journal, run, awaited.branch, awaited.ordinal))
    return [event for event in received if event]


def addressee(run: RunRecord, topology: Topology, to: str | None) -> str:
    """Check whom a message from outside is for, or find the only agent that it can be for."""
    readers = [name for name, spec in topology.agents.items() if _takes_messages(traits_of(spec.kind))]
    if to is not None:
        if to not in readers:
            raise Refused(f"{to!r} cannot take a message; the agents that can are {', '.join(readers)}")
        return to
    candidates = (
        [agent for agent, receivers in run.waits.receivers.items() if receivers]
        or list(
            {
                b.name: None
                for b in run.branches.values()
                if b.status == "open" and _takes_messages(b.traits) and not b.handoff_target
            }
        )
        or readers
    )
    if len(candidates) > 1:
        raise Refused(f"say which agent the message is for: {', '.join(sorted(candidates))}")
    return candidates[0]


def _takes_messages(traits: Traits) -> bool:
    return traits.leaf and not traits.entity


def decision(run: RunRecord, command: Decide) -> ApprovalDecided | None:
    """The event for a caller's answer, or None if that answer has been given already."""
    if earlier := run.decisions.get(command.id):
        if earlier.approved != command.approved:
            raise Refused(f"the call {command.id} was already {'approved' if earlier.approved else 'denied'}")
        return None
    wait = run.waits.get(command.id)
    if wait is None or wait.kind != "approval":
        pending = ", ".join(id for id, wait in run.waits.items() if wait.kind == "approval") or "none"
        raise Refused(f"no call {command.id!r} waits for approval; those that do: {pending}")
    return ApprovalDecided(
        run=run.id, branch=wait.branch, id=wait.id, approved=command.approved, by=command.by, reason=command.reason
    )
