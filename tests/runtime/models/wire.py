"""Short ways to make a request, send it, and decode a body."""

import asyncio

from tellask.actors.ports.model import Message, Request, Text, ToolDefinition
from tellask.runtime.models.protocols.anthropic import MessagesDecoder
from tellask.runtime.models.protocols.openai import ChatDecoder
from tellask.runtime.models.protocols.responses import ResponsesDecoder
from tellask.runtime.models.providers import connect, endpoint
from tellask.topology.values import encode

ADD = ToolDefinition("add", "Add two numbers.", encode({"type": "object", "properties": {"a": {"type": "integer"}}}))


def user(text):
    return Message("user", (Text(text),))


def request(*messages, instruction="", tools=(), params=None, schema=None):
    return Request(
        agent="main",
        branch="main",
        instruction=instruction,
        messages=messages or (user("Hello."),),
        tools=tuple(tools),
        params_json=encode(params or {}),
        output_schema_json=encode(schema),
    )


def using(spec, work):
    """Run `work(model)` on a loop of its own, and close the model."""

    async def main():
        try:
            return await work(model)
        finally:
            await model.close()

    model = connect(endpoint(spec))
    return asyncio.run(main())


def ask(spec, asked=None, reports=None):
    return using(spec, lambda model: model.respond(asked or request(), ([] if reports is None else reports).append))


def read(protocol, chunks, reports=None):
    kind = {"anthropic": MessagesDecoder, "responses": ResponsesDecoder, "openai": ChatDecoder}[protocol]
    decoder = kind(([] if reports is None else reports).append)
    for chunk in chunks:
        decoder.feed(chunk)
    return decoder.finish()
