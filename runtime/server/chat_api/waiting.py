"""Describes what a stopped run waits for, and reads the answer in the next message. Pure.

The API has no sessions, and a client sends back only the conversation. So a reply that waits ends with a reference to
the event at which its run stopped, and the id of a call to a client's tool holds the same.
"""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import msgspec

from ....actors.log.result import Wait
from ...console.text import json_line
from ..ids import ID_PATTERN

MAX_WAITS_SHOWN = 20

_REFERENCE = re.compile(rf"\(Session ({ID_PATTERN}), event ([1-9]\d{{0,17}})\)\Z")
_LONGEST_REFERENCE = 80
_CALL_ID = re.compile(rf"([A-Za-z0-9]{{9}})_({ID_PATTERN})([1-9]\d{{0,17}})")
_DECISION = re.compile(r"(approve|deny)\b[\s.!:,]*(.*)", re.IGNORECASE | re.DOTALL)


class Reference(NamedTuple):
    session: str
    seq: int

    @classmethod
    def in_reply(cls, text: str) -> Self | None:
        found = _REFERENCE.search(text.rstrip()[-_LONGEST_REFERENCE:])
        return cls(found[1], int(found[2])) if found else None

    @classmethod
    def in_call_id(cls, id: str) -> tuple[Self, str] | None:
        """With the id of the wait."""
        found = _CALL_ID.fullmatch(id)
        return (cls(found[2], int(found[3])), found[1]) if found else None

    def call_id(self, wait: Wait) -> str:
        """OpenAI takes 40 characters, and so some clients cut an id there. This leaves seven for the seq."""
        return f"{wait.id}_{self.session}{self.seq}"

    def __str__(self) -> str:
        return f"(Session {self.session}, event {self.seq})"


class Decision(NamedTuple):
    id: str
    approved: bool
    args: dict[str, Any] | None = None
    reason: str | None = None


def without_reference(reply: str) -> str:
    """A model that saw one would imitate it."""
    return reply.rstrip().removesuffix(str(found)).rstrip() if (found := Reference.in_reply(reply)) else reply


def asked(waits: Sequence[Wait]) -> list[Wait]:
    """Those that one reply asks about: the client's tools, or else the approvals, or else one wait for a message."""
    tools, approvals, messages = ([w for w in waits if w.kind == kind] for kind in ("tool", "approval", "message"))
    return tools or approvals[:MAX_WAITS_SHOWN] or messages[:1]


def notice(reference: Reference, waits: Sequence[Wait]) -> str:
    """Arguments are in a block of code, so that a client that renders Markdown shows them as they are."""
    if waits[0].kind == "message":
        return f"{waits[0].agent} waits for your reply. {reference}"
    calls = [
        f"{wait.agent} needs approval for the call `{wait.id}`:\n```\n{wait.tool}({json_line(wait.args_json)})\n```"
        for wait in waits
    ]
    id = " ID" * (len(waits) > 1)
    how = f"Reply `approve{id}`, `approve{id} {{edited arguments}}` or `deny{id} REASON`."
    return "\n".join([*calls, f"{how} {reference}"])


def ends_with_notice(reply: str, reference: Reference, waits: Sequence[Wait]) -> bool:
    """Whether the user saw what really waits. A model can write a reference too."""
    return bool(waits) and "".join(reply.split()).endswith("".join(notice(reference, waits).split()))


def decision_in(text: str, waits: Sequence[Wait]) -> Decision | None:
    """None unless the whole text is one. So "approve only if it is cheap" approves nothing."""
    if not (found := _DECISION.fullmatch(text.strip().strip("`"))):
        return None
    first, rest = (*found[2].split(None, 1), "", "")[:2]
    if (id := first.strip("`")) not in [wait.id for wait in waits]:
        if len(waits) > 1:
            return None
        id, rest = waits[0].id, found[2]
    if found[1].lower() == "deny":
        return Decision(id, False, reason=rest or None)
    try:
        return Decision(id, True, msgspec.json.decode(rest, type=dict) if rest else None)
    except (msgspec.DecodeError, RecursionError):
        return None
