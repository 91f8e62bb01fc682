"""The Model protocol, and the conversations that pass through it."""

import base64
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, Protocol, TypeAlias, TypeVar, runtime_checkable

from msgspec import DecodeError, MsgspecError, field, json
from msgspec.structs import replace

from ..topology.values import EMPTY_OBJECT, NULL, Json, decode, encode
from .errors import Refused
from .message import Frozen, Readable

T = TypeVar("T")

_JSON_STRING = re.compile(r'"(?:[^"\\]|\\.)*"(\s*:)?')
"""With the colon, it is a key."""
_IMAGE_SIGNATURES = {
    "image/png": rb"\x89PNG",
    "image/jpeg": rb"\xff\xd8\xff",
    "image/gif": rb"GIF8",
    "image/webp": rb"RIFF....WEBP",
}


class Text(Frozen, frozen=True, tag="text"):
    """Plain text."""

    text: str


class Image(Frozen, frozen=True, tag="image", omit_defaults=True):
    """A picture: base64 `data` of a `media_type`, or a `url` that the provider fetches.

    It is JSON like any other value, so it can be anywhere in an agent's input or in a tool's result.
    """

    media_type: str | None = None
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
        for media_type, signature in _IMAGE_SIGNATURES.items():
            if re.match(signature, content, re.DOTALL):
                return cls(media_type, base64.b64encode(content).decode())
        raise ValueError("these bytes are not a PNG, JPEG, GIF or WebP image")


class Opaque(Readable, frozen=True, tag="opaque"):
    """A part that only its own wire protocol understands, such as signed reasoning. It goes back unchanged."""

    protocol: str
    data_json: Json = field(name="data")

    @property
    def data(self) -> Any:
        return decode(self.data_json)


class ToolCall(Frozen, frozen=True, tag="tool_call", omit_defaults=True):
    """A model's wish to run a tool.

    In a reply, `arguments` is the text as the model wrote it, and `id` is ignored. In a request, `arguments` is
    always a JSON object, and `id` is the runtime's own.
    """

    name: str
    arguments: str
    id: str = ""
    opaque: Opaque | None = None


class ToolResult(Frozen, frozen=True, tag="tool_result"):
    """The one answer to the tool call that has this `id`."""

    id: str
    name: str
    content: tuple[Text | Image, ...]
    is_error: bool = False

    @property
    def text(self) -> str:
        return "".join(part.text for part in self.content if isinstance(part, Text))


Part: TypeAlias = Text | Image | Opaque | ToolCall | ToolResult


class Message(Frozen, frozen=True):
    """One message. A `tool` message holds all the results for the `assistant` message before it, in call order."""

    role: Literal["user", "assistant", "tool"]
    content: tuple[Part, ...]

    @property
    def text(self) -> str:
        """The message's text, or that of its tool results, one to a line."""
        gap = "\n" if self.role == "tool" else ""
        return gap.join(part.text for part in self.content if isinstance(part, Text | ToolResult))

    @property
    def calls(self) -> tuple[ToolCall, ...]:
        return tuple(part for part in self.content if isinstance(part, ToolCall))


class ToolDefinition(Readable, frozen=True):
    """A tool as a model sees it. `parameters` is a JSON Schema."""

    name: str
    description: str
    parameters_json: Json = field(name="parameters")

    @property
    def parameters(self) -> dict[str, Any]:
        return dict(decode(self.parameters_json))


class Usage(Frozen, frozen=True):
    """Tokens spent. `input_tokens` includes cached ones. The runtime fills in `cost` from the model's price."""

    input_tokens: int = 0
    output_tokens: int = 0
    cost: float = 0

    @property
    def total_tokens(self) -> int:
        return self.input_tokens + self.output_tokens

    def __add__(self, other: "Usage") -> "Usage":
        return Usage(
            self.input_tokens + other.input_tokens, self.output_tokens + other.output_tokens, self.cost + other.cost
        )


class Request(Readable, frozen=True, kw_only=True):
    """All that a model needs for one turn. The instruction already describes `output_schema` in words."""

    agent: str
    branch: str
    instruction: str
    messages: tuple[Message, ...]
    tools: tuple[ToolDefinition, ...] = ()
    params_json: Json = field(name="params", default=EMPTY_OBJECT)
    output_schema_json: Json = field(name="output_schema", default=NULL)
    purpose: Literal["turn", "summary"] = "turn"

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
    """A struct's constructor checks no types, so users' own pass through JSON, which also makes tuples of lists."""
    fault = f"a request's `{name}` must be a list of {kind.__name__}s"
    if not isinstance(items, list | tuple) or not all(isinstance(item, kind) for item in items):
        raise Refused(f"{fault}, not {items!r:.80}")
    try:
        return json.decode(json.encode(items), type=tuple[kind, ...])  # type: ignore[valid-type]
    except (TypeError, ValueError, MsgspecError) as error:
        raise Refused(f"{fault}: {error}") from None


Finish: TypeAlias = Literal["stop", "length", "refusal"]


class Reply(Frozen, frozen=True):
    """A model's whole turn. `finish` is `length` if a token limit cut it off; tool calls end with `stop`."""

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


Report: TypeAlias = Callable[[str | Usage], None]


@runtime_checkable
class Model(Protocol):
    """Anything that can answer a request. Concurrency, rates and retries are the runtime's job, not the model's."""

    async def respond(self, request: Request, report: Report) -> Reply:
        """Make one attempt, and return the whole reply or raise `ModelError`.

        Meanwhile, `report` takes each piece of streamed text, and the usage so far whenever it is known, so that
        it is counted even if the attempt then fails or is cancelled.
        """
        ...
