"""The Model protocol, and the conversations that pass through it."""

import base64
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, Protocol, TypeAlias, TypeVar, runtime_checkable

from msgspec import DecodeError, MsgspecError, field, json
from msgspec.structs import force_setattr, replace

from ...topology.values import EMPTY_OBJECT, NULL, Json, decode, encode
from ..errors import Refused
from ..message import Frozen, Name, Readable, ToolName, decoded

T = TypeVar("T")

_JSON_STRING = re.compile(r'"(?:[^"\\]|\\.)*"(\s*:)?')
"""A string literal in JSON. If the colon matches too, the string is a key."""
IMAGE_SIGNATURES = {
    "image/png": rb"\x89PNG",
    "image/jpeg": rb"\xff\xd8\xff",
    "image/gif": rb"GIF8",
    "image/webp": rb"RIFF....WEBP",
}
PDF = "application/pdf"


class Text(Frozen, frozen=True, tag="text"):
    """Plain text."""

    text: str


class Image(Frozen, frozen=True, tag="image", omit_defaults=True):
    """A picture: base64 `data` of a `media_type`, or a `url` that the provider fetches.

    It is JSON like any other value, so it can be anywhere in an agent's input or in a tool's result.
    """

    media_type: Name | None = None
    data: str | None = None
    url: str | None = None

    def __post_init__(self) -> None:
        if bool(self.url) == bool(self.data) or bool(self.data) != (self.media_type or "").startswith("image/"):
            raise ValueError("an image has a `url`, or else base64 `data` and a `media_type` such as image/png")

    @classmethod
    def from_bytes(cls, content: bytes) -> "Image":
        """From the content of a PNG, JPEG, GIF or WebP file."""
        if not isinstance(content, bytes):
            raise TypeError(f"an image is made from a file's content as bytes, not from a {type(content).__name__}")
        for media_type, signature in IMAGE_SIGNATURES.items():
            if re.match(signature, content, re.DOTALL):
                return cls(media_type, base64.b64encode(content).decode())
        raise ValueError("these bytes are not a PNG, JPEG, GIF or WebP image")


class Document(Frozen, frozen=True, tag="document", omit_defaults=True):
    """A PDF: base64 `data`, or a `url` that the provider fetches. The model sees its `name`, if it has one.

    Like an `Image`, it can be anywhere in an agent's input or in a tool's result.
    """

    media_type: Name | None = None
    data: str | None = None
    url: str | None = None
    name: str | None = None

    def __post_init__(self) -> None:
        if bool(self.url) == bool(self.data) or self.media_type not in (None, PDF):
            raise ValueError(f"a document has a `url` or base64 `data`, and its `media_type` is {PDF}")
        # Its JSON always has the type, which tells it from users' own records of kind "document".
        force_setattr(self, "media_type", PDF)

    @classmethod
    def from_bytes(cls, content: bytes, name: str | None = None) -> "Document":
        """From the content of a PDF file."""
        if not isinstance(content, bytes):
            raise TypeError(f"a document is made from a file's content as bytes, not from a {type(content).__name__}")
        if b"%PDF-" not in content[:1024]:
            raise ValueError("these bytes are not a PDF; give any other document as its text")
        return cls(PDF, base64.b64encode(content).decode(), name=name)


Media: TypeAlias = Image | Document
Content: TypeAlias = Text | Image | Document
"""What a prompt or a tool's result is made of."""


class Opaque(Readable, frozen=True, tag="opaque", omit_defaults=True):
    """A part that only its author understands, such as signed reasoning. It goes back unchanged, to that `model` alone.

    The runtime fills in `model`. Where it is empty, as in an older log, the author is unknown.
    """

    protocol: Name
    data_json: Json = field(name="data")
    model: Name = ""
    data = decoded("data_json")


class ToolCall(Frozen, frozen=True, tag="tool_call", omit_defaults=True):
    """A model's request to run a tool.

    In a reply, `arguments` is the text as the model wrote it, and `id` is ignored. In a request, `arguments` is
    always a JSON object, and `id` is the runtime's own.
    """

    name: ToolName
    arguments: str
    id: Name = ""
    opaque: Opaque | None = None


class ToolResult(Frozen, frozen=True, tag="tool_result"):
    """The one answer to the tool call that has this `id`."""

    id: Name
    name: ToolName
    content: tuple[Content, ...]
    is_error: bool = False

    @property
    def text(self) -> str:
        return "".join([part.text for part in self.content if isinstance(part, Text)])


Part: TypeAlias = Content | Opaque | ToolCall | ToolResult
_WITH_TEXT = (Text, ToolResult)


class Message(Frozen, frozen=True):
    """One message. A `tool` message holds all the results for the `assistant` message before it, in call order."""

    role: Literal["user", "assistant", "tool"]
    content: tuple[Part, ...]

    @property
    def text(self) -> str:
        """The message's text, or that of its tool results, one to a line."""
        gap = "\n" if self.role == "tool" else ""
        return gap.join([part.text for part in self.content if isinstance(part, _WITH_TEXT)])

    @property
    def calls(self) -> tuple[ToolCall, ...]:
        return tuple(part for part in self.content if isinstance(part, ToolCall))


class ToolDefinition(Readable, frozen=True):
    """A tool as a model sees it. `parameters` is a JSON Schema."""

    name: ToolName
    description: str
    parameters_json: Json = field(name="parameters")

    @property
    def parameters(self) -> dict[str, Any]:
        return dict(decode(self.parameters_json))


class Usage(Frozen, frozen=True):
    """Tokens spent. The runtime fills in `cost` from the model's price.

    `cached_tokens` (read from the cache) and `cache_write_tokens` are part of `input_tokens`, and `reasoning_tokens`
    are part of `output_tokens`.
    """

    input_tokens: int = 0
    output_tokens: int = 0
    cost: float = 0
    cached_tokens: int = 0
    reasoning_tokens: int = 0
    cache_write_tokens: int = 0

    @property
    def total_tokens(self) -> int:
        return self.input_tokens + self.output_tokens

    def __add__(self, other: "Usage") -> "Usage":
        return Usage(
            self.input_tokens + other.input_tokens,
            self.output_tokens + other.output_tokens,
            self.cost + other.cost,
            self.cached_tokens + other.cached_tokens,
            self.reasoning_tokens + other.reasoning_tokens,
            self.cache_write_tokens + other.cache_write_tokens,
        )


CacheScope: TypeAlias = Literal["none", "instruction", "conversation"]


class Request(Readable, frozen=True, kw_only=True):
    """All that a model needs for one turn. The instruction already describes `output_schema` in words."""

    agent: Name
    branch: Name
    instruction: str
    messages: tuple[Message, ...]
    tools: tuple[ToolDefinition, ...] = ()
    params_json: Json = field(name="params", default=EMPTY_OBJECT)
    output_schema_json: Json = field(name="output_schema", default=NULL)
    purpose: Literal["turn", "summary"] = "turn"
    cache: CacheScope = "none"
    """How much of it a later request is likely to repeat. `instruction` includes the tools."""
    remembered: int = 0
    """How many of the messages are from earlier runs and rounds, before the prompt that is being answered."""

    def replace(
        self,
        *,
        instruction: str | None = None,
        messages: Sequence[Message] | None = None,
        tools: Sequence[ToolDefinition] | None = None,
        params: Mapping[str, Any] | None = None,
    ) -> "Request":
        """This request, with each part that is given in place of its own, whole."""
        if not isinstance(instruction, str | None):
            raise Refused(f"a request's `instruction` must be text, not {instruction!r:.80}")
        if not isinstance(params, Mapping | None):
            raise Refused(f"a request's `params` must be a mapping, not {params!r:.80}")
        return replace(
            self,
            instruction=self.instruction if instruction is None else instruction,
            messages=self.messages if messages is None else _checked(messages, Message, "messages"),
            remembered=self.remembered if messages is None else 0,
            tools=self.tools if tools is None else _checked(tools, ToolDefinition, "tools"),
            params_json=self.params_json if params is None else encode(params, "a request's `params`"),
        )

    def map_text(self, change: Callable[[str], str]) -> "Request":
        """This request, with a change made to its instruction and to each text in its messages, calls and results."""
        messages = tuple(Message(message.role, _map_text(message.content, change)) for message in self.messages)
        return replace(self, instruction=change(self.instruction), messages=messages)

    @property
    def params(self) -> dict[str, Any]:
        """The model's `params`, overlaid with the agent's."""
        return dict(decode(self.params_json))

    @property
    def output_schema(self) -> dict[str, Any] | None:
        schema: dict[str, Any] | None = decode(self.output_schema_json)
        return schema


def _checked(items: Sequence[T], kind: type[T], name: str) -> tuple[T, ...]:
    """A struct's constructor checks no types, so a user's structs are passed through JSON. Lists become tuples."""
    fault = f"a request's `{name}` must be a list of {kind.__name__}s"
    if not isinstance(items, list | tuple) or not all(isinstance(item, kind) for item in items):
        raise Refused(f"{fault}, not {items!r:.80}")
    try:
        return json.decode(json.encode(items), type=tuple[kind, ...])  # type: ignore[valid-type]
    except (TypeError, ValueError, MsgspecError) as error:
        raise Refused(f"{fault}: {error}") from None


Finish: TypeAlias = Literal["stop", "length", "refusal", "pause"]


class Reply(Frozen, frozen=True):
    """A model's whole turn. Tool calls end with `stop`.

    `finish` is `length` if a token limit cut it off, and `pause` if the model is to be asked again so that it goes on.
    """

    content: tuple[Text | Opaque | ToolCall, ...]
    finish: Finish = "stop"
    usage: Usage = Usage()

    @property
    def text(self) -> str:
        return "".join(part.text for part in self.content if isinstance(part, Text))

    def map_text(self, change: Callable[[str], str]) -> "Reply":
        """This reply, with a change made to each of its texts, and each text in its calls' arguments."""
        return replace(self, content=_map_text(self.content, change))


def _map_text(parts: tuple[Any, ...], change: Callable[[str], str]) -> tuple[Any, ...]:
    def in_literal(match: re.Match[str]) -> str:
        try:
            return match[0] if match[1] else bytes(encode(change(decode(Json(match[0].encode()))))).decode()
        except DecodeError:
            return change(match[0])

    def changed(part: Part) -> Part:
        match part:
            case Text():
                return Text(change(part.text))
            case ToolResult():
                return replace(part, content=_map_text(part.content, change))
            case ToolCall():
                return replace(part, arguments=_JSON_STRING.sub(in_literal, part.arguments))
        return part

    return tuple(map(changed, parts))


class Reasoning(Frozen, frozen=True):
    """A piece of readable reasoning, for a model to report while it works."""

    text: str


Report: TypeAlias = Callable[[str | Reasoning | Usage], None]


@runtime_checkable
class Model(Protocol):
    """Anything that can answer a request. Concurrency, rates and retries are the runtime's job, not the model's.

    Its answers can be reused only if it has the attribute `reuse_key`, a text that names the model and its settings.
    """

    async def respond(self, request: Request, report: Report) -> Reply:
        """Make one attempt, and return the whole reply or raise `ModelError`.

        Meanwhile, `report` takes each piece of streamed text or `Reasoning`, and the usage so far whenever it is
        known, so that it is counted even if the attempt then fails or is cancelled.
        """
        ...
