"""What the encoders of both protocols share: a conversation that every provider accepts, and the use of `params`."""

import re
from collections.abc import Iterable
from typing import Any

from ...actors.model import Message, Text

BLANK = "(empty)"
"""Stands in where a provider demands text and there is none."""

_BLANK_PROMPT = Message("user", (Text(BLANK),))
_NOT_IN_A_NAME = re.compile(r"[^A-Za-z0-9_-]")


def tidy(messages: Iterable[Message]) -> list[Message]:
    """The conversation with no empty message and no role twice in a row. The model neither opens nor closes it."""
    kept: list[Message] = []
    for message in messages:
        last = kept[-1].role if kept else None
        if message.role == "assistant":
            # Reasoning that led to nothing goes too: providers refuse a message that holds nothing else.
            if message.calls or message.text.strip():
                kept += (_BLANK_PROMPT, message) if last in (None, "assistant") else (message,)
        elif message.role == "tool":
            kept.append(message)
        elif message.text.strip():
            if last == "user":
                message = Message("user", (Text(f"{kept.pop().text}\n\n{message.text}"),))
            kept.append(message)
    if not kept or kept[-1].role == "assistant":
        kept.append(_BLANK_PROMPT)
    return kept


def call_name(name: str) -> str:
    """A model may make up a tool name that its provider then refuses to see in the history."""
    return _NOT_IN_A_NAME.sub("_", name)[:64] or "_"


def overlay(body: dict[str, Any], params: dict[str, Any]) -> dict[str, Any]:
    """Lay `params` over a body. A null removes a key, and `tools` (a provider's own) adds to the agent's."""
    for key, value in params.items():
        if value is None:
            body.pop(key, None)
        elif key == "tools" and isinstance(value, list):
            body[key] = [*body.get(key, ()), *value]
        else:
            body[key] = value
    if not body.get("tools"):
        # A model's params reach all of its agents, and these are errors in a request that has no tools.
        for key in ("tools", "tool_choice", "parallel_tool_calls"):
            body.pop(key, None)
    return body
