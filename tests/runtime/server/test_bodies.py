"""No body is read before the guard, reads time out, and memory is bounded, on every route."""

import asyncio
import json
import socket
import threading
from contextlib import ExitStack, contextmanager, suppress
from http.client import HTTPResponse

import pytest
import uvicorn
from starlette.testclient import TestClient
from support import WAIT
from support.capped import capped
from support.virtual import in_virtual_time

import tellask

MB = 1 << 20
TAKE_BODIES = ["/runs", "/sessions/s/send", "/entities/box/k/tell", "/entities/box/k/ask", "/a2a/t", "/"]


async def size(ctx, input):
    return len(input)


AGENTS = tellask.Topology(
    name="t", root="main", agents={"main": tellask.Function(run=size), "box": tellask.Entity(agent="main")}
)


def app(**options):
    return tellask.App(AGENTS, system=tellask.System("memory"), grace=0, **options)


async def exchange(served, path, chunks, method="POST"):
    """All that passes in one request, whose client stalls after these chunks. A number is a pause."""
    passed, chunks = [], iter(chunks)

    async def receive():
        passed.append("read")
        while not isinstance(chunk := next(chunks, 1e6), bytes):
            await asyncio.sleep(chunk)
        return {"type": "http.request", "body": chunk, "more_body": bool(chunk)}

    async def send(message):
        passed.append(message.get("status"))

    headers = [(b"host", b"localhost"), (b"transfer-encoding", b"chunked")]
    scope = {"type": "http", "http_version": "1.1", "method": method, "path": path, "query_string": b""}
    await served(scope | {"headers": headers, "server": ("127.0.0.1", 80)}, receive, send)
    return [each for each in passed if each]


def served(options, *requests):
    async def main():
        async with app(**options) as it:
            return [await exchange(it, *request) for request in requests]

    return in_virtual_time(main())


async def nobody(request):
    return None


@pytest.mark.parametrize("guard", [{"token": "t"}, {"tenant": nobody}], ids=["token", "tenant"])
def test_a_stranger_is_answered_before_any_of_the_body_is_read(guard):
    opened = [(path, [b"x"], "GET") for path in ("/health", "/", "/.well-known/agent-card.json")]
    passed = served(guard, *((path, [b"x"]) for path in TAKE_BODIES), *opened)
    assert [each[0] for each in passed] == [401] * len(TAKE_BODIES) + [200] * len(opened)


@pytest.mark.parametrize("chunks", [[], [b"x" * MB], [b" ", 20] * 10], ids=["silent", "stalled", "trickling"])
def test_a_body_that_stops_coming_times_out(chunks):
    for passed in served({}, *((path, chunks) for path in TAKE_BODIES)):
        assert [each for each in passed if each != "read"] == [408]


def test_a_slow_body_that_keeps_coming_is_taken():
    (passed,) = served({}, ("/runs", [*[b" " * 70_000, 20] * 10, b'{"input": []}', b""]))
    assert passed[-1] == 200


def test_the_hosts_guard_may_read_the_body_under_the_same_limits():
    async def signed(request):
        return "a" if b"signed" in await request.body() else None

    with TestClient(app(tenant=signed, max_body_bytes=100, a2a=False)) as http:
        answers = [http.post("/runs?wait=true", json={"input": each}) for each in ("signed", "forged", "signed" * 50)]
    assert ([each.status_code for each in answers], answers[0].json()["output"]) == ([200, 401, 413], 6)


@contextmanager
def listening(**options):
    """Gives a function that sends the start of a request on a new connection, and gives that."""
    with socket.create_server(("127.0.0.1", 0)) as listener, ExitStack() as stack:
        server = uvicorn.Server(uvicorn.Config(app(**options), log_config=None, ws="none"))
        (thread := threading.Thread(target=server.run, args=([listener],))).start()
        stack.callback(thread.join, WAIT)
        stack.callback(setattr, server, "should_exit", True)

        def send(line, body, missing=0):
            client = stack.enter_context(socket.create_connection(listener.getsockname(), WAIT))
            client.sendall(
                f"{line} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body) + missing}\r\n\r\n".encode()
            )
            with suppress(ConnectionError):
                client.sendall(body)
            return client

        yield send


def answer(client):
    with HTTPResponse(client) as response:
        response.begin()
        return response.status, json.loads(response.read())


def strangers_stall():
    with listening(token="t", a2a=False) as send:
        clients = [send("GET /health", b"x" * 15 * MB, missing=1) for _ in range(40)]
        return [answer(each) for each in clients], {each.recv(1) for each in clients}


def users_stall():
    with listening(a2a=False) as send:
        clients = [send("POST /runs", b" " * 15 * MB, missing=1) for _ in range(40)]
        return answer(clients[-1]), answer(send("POST /runs?wait=true", b'{"input": "small"}'))[1]["output"]


def send_dense_bodies():
    with listening() as send:
        bodies = [b'{"input":[%b0]}' % (item * (16_000_000 // len(item))) for item in (b"{},", b'"",', b"1,")]
        paths = ("/a2a/t", "/runs", "/entities/box/k/tell")
        refusals = [answer(send(f"POST {path}", body)) for path, body in zip(paths, bodies, strict=True)]
        table = json.dumps({"input": [{"id": n, "text": '"[{,' * 20, "tags": []} for n in range(100_000)]})
        return refusals, answer(send("POST /runs?wait=true", table.encode()))[1]["output"]


@pytest.mark.slow
def test_strangers_who_send_large_bodies_and_stall_take_no_memory_and_are_disconnected():
    assert capped(strangers_stall) == ([(200, {"ok": True})] * 40, {b""})


@pytest.mark.slow
def test_bodies_that_are_still_arriving_share_a_limit_which_spares_small_ones():
    (status, refusal), output = capped(users_stall)
    assert (status, output) == (429, 5)
    assert "134,217,728 bytes" in refusal["error"]["message"]


@pytest.mark.slow
def test_a_body_of_millions_of_tiny_values_is_refused_and_a_table_of_that_size_is_not():
    refusals, output = capped(send_dense_bodies)
    assert [(status, body["error"]["message"]) for status, body in refusals] == [
        (413, f"a request's JSON may have {limit:,} values at most") for limit in (100_000, 1_000_000, 1_000_000)
    ]
    assert output == 100_000


def test_a2a_does_not_take_an_encoding_that_would_hide_the_structure():
    with TestClient(app()) as http:
        refusal = http.post("/", content=json.dumps(['"', [[]]]).encode("utf-16"))
    assert (refusal.status_code, refusal.json()["error"]["message"]) == (400, "a request's body must be JSON in UTF-8")
