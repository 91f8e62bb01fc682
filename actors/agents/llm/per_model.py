"""What differs in a request and its reply with the model that takes it: params, reasoning, cache and cost. Pure."""

import hashlib

import msgspec
from msgspec.structs import replace

from ....topology.specs import Price
from ....topology.values import decode, encode
from ...log.conversation import BYTES_PER_TOKEN, estimate_tokens
from ...ports.model import Message, Opaque, Part, Reply, Request, Text, ToolCall, Usage
from ..activation import BoundModel

SMALLEST_CACHED_TOKENS = 512
"""No provider caches a shorter prefix."""


def request_for(request: Request, model: BoundModel, first: BoundModel) -> Request:
    """A request that was made for the `first` model, with this model's params and no other model's reasoning."""
    if model is not first:
        # Whatever a hook changed in the first model's params is changed in these too.
        given, before = request.params, decode(first.params_json)
        params = {key: value for key, value in decode(model.params_json).items() if key in given or key not in before}
        params |= {key: value for key, value in given.items() if key not in before or before[key] != value}
        request = replace(request, params_json=encode(params))
    for message in request.messages:
        if message.role != "assistant":
            continue
        for part in message.content:
            if (type(part) is Opaque or getattr(part, "opaque", None)) and _is_foreign(part, model.label):
                return replace(
                    request, messages=tuple(_without_foreign(each, model.label) for each in request.messages)
                )
    return request


def _is_foreign(part: Part, label: str) -> bool:
    opaque = part.opaque if type(part) is ToolCall else part
    return type(opaque) is Opaque and opaque.model not in ("", label)


def _without_foreign(message: Message, label: str) -> Message:
    kept: list[Part] = []
    for part in message.content:
        if not _is_foreign(part, label):
            kept.append(part)
        elif isinstance(part, ToolCall):
            kept.append(replace(part, opaque=None))
    return Message(message.role, tuple(kept))


def signed(reply: Reply, model: BoundModel, usage: Usage) -> Reply:
    """The reply, with its model named in each opaque part, and with this usage at that model's price."""
    content: list[Text | Opaque | ToolCall] = []
    for part in reply.content:
        if type(part) is Opaque:
            content.append(replace(part, model=model.label))
        elif type(part) is ToolCall and part.opaque:
            content.append(replace(part, opaque=replace(part.opaque, model=model.label)))
        else:
            content.append(part)
    return Reply(tuple(content), reply.finish, priced(usage, model.price))


def cacheable_prefixes(request: Request) -> tuple[bytes, ...]:
    """The digests of the tools, and of the tools and the instruction, if they are long enough to be cached."""
    tools = msgspec.json.encode(request.tools)
    openings = (tools, tools + request.instruction.encode(errors="replace")) if request.instruction else (tools,)
    smallest = SMALLEST_CACHED_TOKENS * BYTES_PER_TOKEN
    return tuple(hashlib.blake2b(each, digest_size=16).digest() for each in openings if len(each) >= smallest)


def estimate(request: Request) -> int:
    """For pacing under `tpm`, until the reply says what the request really took."""
    rest = len(msgspec.json.encode(replace(request, messages=()))) // BYTES_PER_TOKEN
    return rest + estimate_tokens(request.messages)


def priced(usage: Usage, price: Price) -> Usage:
    """With no price, the cost that the model reported stands."""
    if not (price.input or price.output or price.cached_input or price.cache_write):
        return usage
    read, written = usage.cached_tokens, usage.cache_write_tokens
    cost = (
        max(0, usage.input_tokens - read - written) * price.input
        + read * (price.input if price.cached_input is None else price.cached_input)
        + written * (price.input if price.cache_write is None else price.cache_write)
        + usage.output_tokens * price.output
    )
    return replace(usage, cost=cost / 1_000_000 or usage.cost)
