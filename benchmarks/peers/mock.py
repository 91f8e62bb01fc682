"""A Chat Completions server on loopback that streams at once, and costs as little as it can. It prints its URL."""

import asyncio
import json
import re
from functools import cache
from itertools import count

from work import ANSWER, MODEL, WORKS

_LENGTH = re.compile(rb"content-length: *(\d+)", re.IGNORECASE)
_TOOL_RESULT = re.compile(rb'"role": ?"tool"')
_ID = "########"
_ids = count()


@cache
def response(page: int) -> bytes:
    if page < WORKS["http"].steps - 1:
        opening = {"id": f"call_{_ID}", "type": "function", "function": {"name": "look_up", "arguments": ""}}
        pieces = [{"function": {"arguments": piece}} for piece in ('{"', "page", '":', str(page), "}")]
        deltas, finish = [{"tool_calls": [{"index": 0, **piece}]} for piece in (opening, *pieces)], "tool_calls"
    else:
        deltas, finish = [{"content": word} for word in re.findall(r" ?\S+", ANSWER)], "stop"
    deltas[0]["role"] = "assistant"
    chunks = [{"choices": [{"index": 0, "delta": delta, "finish_reason": None}]} for delta in deltas]
    chunks.append({"choices": [{"index": 0, "delta": {}, "finish_reason": finish}]})
    chunks.append({"choices": [], "usage": {"prompt_tokens": 50, "completion_tokens": 10, "total_tokens": 60}})
    common = {"id": f"chatcmpl-{_ID}", "object": "chat.completion.chunk", "created": 1, "model": MODEL}
    lines = [f"data: {data}\n\n" for data in (*(json.dumps(common | chunk) for chunk in chunks), "[DONE]")]
    body = "".join(f"{len(line):x}\r\n{line}\r\n" for line in (*lines, ""))
    return f"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n{body}".encode()


async def serve(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    try:
        while length := _LENGTH.search(await reader.readuntil(b"\r\n\r\n")):
            page = len(_TOOL_RESULT.findall(await reader.readexactly(int(length[1]))))
            # Some peers take two messages with one id for the same message.
            writer.write(response(page).replace(_ID.encode(), b"%08x" % next(_ids)))
    except (asyncio.IncompleteReadError, ConnectionError):
        pass
    finally:
        writer.close()


async def main() -> None:
    server = await asyncio.start_server(serve, "127.0.0.1", 0, backlog=4096)
    print(f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}/v1", flush=True)
    await server.serve_forever()


if __name__ == "__main__":
    asyncio.run(main())
