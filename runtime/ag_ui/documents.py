"""What an AG-UI client sends. The protocol grows by adding, so unknown fields, roles and parts are no error."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from ..server.documents import Id

MAX_RUN_ID_LENGTH = 256


class Document(Struct, frozen=True, kw_only=True, omit_defaults=True, rename="camel"):
    pass


class PartSource(Document, frozen=True, kw_only=True):
    """`value` is base64 for the type `data`, and an address for `url`."""

    type: str
    value: str
    mime_type: str | None = None
    provider: str | None = None


class MessagePart(Document, frozen=True, kw_only=True):
    type: str
    id: str | None = None
    text: str | None = None
    source: PartSource | None = None
    metadata: Any = None


class CalledFunction(Document, frozen=True, kw_only=True):
    name: str
    arguments: str


class MessageCall(Document, frozen=True, kw_only=True):
    id: str
    type: Literal["function"]
    function: CalledFunction
    encrypted_value: str | None = None
    metadata: dict[str, Any] | None = None


class ThreadMessage(Document, frozen=True, kw_only=True):
    id: str
    role: str
    content: str | list[MessagePart] | dict[str, Any] | None = None
    name: str | None = None
    tool_calls: list[MessageCall] | None = None
    tool_call_id: str | None = None
    error: str | None = None
    subagent_run_id: str | None = None
    encrypted_value: str | None = None
    metadata: dict[str, Any] | None = None


class FrontEndTool(Document, frozen=True, kw_only=True):
    name: str
    description: str = ""
    parameters: Any = None


class ContextEntry(Document, frozen=True, kw_only=True):
    description: str
    value: str


class ResumeEntry(Document, frozen=True, kw_only=True):
    """An approval's `payload` is `{approved, editedArgs, reason}`. That of an awaited message is the message."""

    interrupt_id: str
    status: Literal["resolved", "cancelled"]
    payload: Any = None


class RunAgentInput(Document, frozen=True, kw_only=True):
    """`threadId` is the session, and `messages` the whole conversation."""

    thread_id: Id
    run_id: Annotated[str, Meta(min_length=1, max_length=MAX_RUN_ID_LENGTH)]
    messages: list[ThreadMessage]
    protocol_version: str | None = None
    state: Any = None
    tools: list[FrontEndTool] | None = None
    context: list[ContextEntry] | None = None
    forwarded_props: Any = None
    resume: list[ResumeEntry] | None = None


class Approval(Document, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """It is strict, since a misspelt `editedArgs` would approve the model's arguments."""

    approved: bool
    edited_args: dict[str, Any] | None = None
    reason: str | None = None
