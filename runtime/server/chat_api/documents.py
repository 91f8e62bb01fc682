"""The JSON of the chat API, as far as it is read or written here. Clients send many more fields."""

from typing import Annotated, Any, Literal, Self, TypeAlias

from msgspec import Meta, Struct

from ....actors.ports.model import Usage

Finish: TypeAlias = Literal["stop", "length", "tool_calls"]


class ChatText(Struct, frozen=True, tag="text"):
    text: str


class ChatRefusal(Struct, frozen=True, tag="refusal"):
    refusal: str


class ChatImageUrl(Struct, frozen=True):
    url: str


class ChatImage(Struct, frozen=True, tag="image_url"):
    image_url: ChatImageUrl | str


class ChatFileData(Struct, frozen=True):
    file_data: str | None = None
    filename: str | None = None


class ChatFile(Struct, frozen=True, tag="file"):
    file: ChatFileData


class ChatFunctionCall(Struct, frozen=True):
    name: str
    arguments: str


class ChatToolCall(Struct, frozen=True):
    id: str
    function: ChatFunctionCall
    type: Literal["function"] = "function"


class ChatMessage(Struct, frozen=True):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[ChatText | ChatRefusal | ChatImage | ChatFile] | None = None
    tool_calls: list[ChatToolCall] | None = None
    tool_call_id: str | None = None


class ChatFunction(Struct, frozen=True):
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None


class ChatTool(Struct, frozen=True):
    function: ChatFunction
    type: Literal["function"] = "function"


class ChatStreamOptions(Struct, frozen=True):
    include_usage: bool | None = None


class ChatRequest(Struct, frozen=True):
    """`model` is a topology's name. The header Tellask-Ignored lists the other fields that were sent."""

    model: str
    messages: Annotated[list[ChatMessage], Meta(min_length=1)]
    stream: bool | None = None
    stream_options: ChatStreamOptions | None = None
    tools: list[ChatTool] | None = None
    tool_choice: str | dict[str, Any] | None = None


class ChatPromptDetails(Struct, frozen=True):
    cached_tokens: int


class ChatCompletionDetails(Struct, frozen=True):
    reasoning_tokens: int


class ChatUsage(Struct, frozen=True):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: ChatPromptDetails
    completion_tokens_details: ChatCompletionDetails

    @classmethod
    def of(cls, usage: Usage) -> Self:
        details = ChatPromptDetails(usage.cached_tokens), ChatCompletionDetails(usage.reasoning_tokens)
        return cls(usage.input_tokens, usage.output_tokens, usage.total_tokens, *details)


class ChatReply(Struct, frozen=True, omit_defaults=True):
    role: Literal["assistant"]
    content: str | None
    refusal: None
    tool_calls: list[ChatToolCall] | None = None


class ChatChoice(Struct, frozen=True):
    message: ChatReply
    finish_reason: Finish
    index: int = 0
    logprobs: None = None


class ChatCompletion(Struct, frozen=True):
    id: str
    created: int
    model: str
    choices: list[ChatChoice]
    usage: ChatUsage
    object: Literal["chat.completion"] = "chat.completion"


class ChatError(Struct, frozen=True):
    """`code` is what the other routes call `type`."""

    message: str
    type: Literal["invalid_request_error", "rate_limit_error", "server_error"]
    param: None
    code: str


class ChatFailure(Struct, frozen=True):
    error: ChatError


class ChatModel(Struct, frozen=True):
    id: str
    created: int = 0
    owned_by: str = "tellask"
    object: Literal["model"] = "model"


class ChatModelList(Struct, frozen=True):
    data: list[ChatModel]
    object: Literal["list"] = "list"
