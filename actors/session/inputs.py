"""Decisions about a run's messages and approvals. They are the same whether or not the run is live."""

from typing import TypeVar

from ...topology.functions.repair import repaired
from ...topology.specs import Traits, traits_of
from ...topology.topology import Topology
from ...topology.values import NULL, Json
from ..agents.activation import RunConfig
from ..errors import Refused
from ..kernel.exits import catching_exits
from ..log.events import ApprovalDecided, Event, MessageReceived, MessageSent
from ..log.failure import Failure
from ..log.folds.run import RunRecord
from ..log.result import Ack, Wait
from ..secrets.secrets import Secrets
from .journal import Journal
from .messages import Decide, Send

T = TypeVar("T")


def masked_command(command: T, secrets: Secrets) -> T:
    if isinstance(command, Decide) and secrets.are_in(command.args):
        raise Refused("the edited arguments hold a secret, so the call would not run with those that were approved")
    return secrets.checked(command)


def check_input(run: RunRecord, config: RunConfig, command: Send | Decide) -> MessageSent | ApprovalDecided | Ack:
    """The event to log for a caller's message or decision, or the first `Ack` if the command is a repeat."""
    topology = config.topology
    if isinstance(command, Decide):
        command = masked_command(command, config.secrets)  # It may be from a process that has other secrets.
        return decision(run, topology, command) or Ack(run.decisions[command.id].seq)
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


def decision(run: RunRecord, topology: Topology, command: Decide) -> ApprovalDecided | None:
    """The event for a caller's answer, or None if that answer has been given already."""
    if earlier := run.decisions.get(command.id):
        if not command.repeats(earlier):
            raise Refused(f"the call {command.id} was already {_verdict(earlier, command)}")
        return None
    wait, kind = run.waits.get(command.id), "tool" if command.result else "approval"
    if wait is not None and wait.kind == "tool" and command.approved and not command.result:
        raise Refused(f"the call {wait.id} is to a client's tool, so it waits for a result and not for approval")
    if wait is None or wait.kind not in ((kind,) if command.approved else ("approval", "tool")):
        pending = ", ".join(id for id, wait in run.waits.items() if wait.kind == kind) or "none"
        awaited = "a client's result" if command.result else "approval"
        raise Refused(f"no call {command.id!r} waits for {awaited}; those that do: {pending}")
    if command.args != NULL:
        check_edit(topology, wait, command.args)
    return ApprovalDecided(
        run=run.id,
        branch=wait.branch,
        id=wait.id,
        approved=command.approved,
        by=command.by,
        reason=command.reason,
        args_json=command.args,
        result=command.result,
    )


def check_edit(topology: Topology, wait: Wait, args: Json) -> None:
    """Refuse a slip while the call still waits. The call checks again, also for an MCP server's tool and the hooks."""
    try:
        with catching_exits():
            for tool in topology.tools.get(wait.agent, ()):
                if tool.name == wait.tool:
                    tool.bind(bytes(repaired(args, tool.parameters)).decode())
    except Exception as error:  # A `ShapeError`, or whatever a user's validator raises.
        raise Refused(f"the edited arguments do not fit {wait.tool}: {Failure.of(error).message}") from None


def _verdict(earlier: ApprovalDecided, command: Decide) -> str:
    if earlier.result:
        return "answered" + (" with another result" if command.result else "")
    return "denied" if not earlier.approved else "approved" + (" with other arguments" if command.approved else "")
