"""A small MCP server of the protocol's 2025 version. It starts quickly, and misbehaves on request.

As a program it speaks on its standard streams, and notes its pid in the file `pids`. `OverHttp` serves it in-process.
"""

import json
import os
import signal
import sys
import threading
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

TOOLS = ["pid", "say", "give", "hold", "seen", "release", "refuse", "die", "grow", "getenv", "a.b", "a_b", "c.d"]
PAGE = 5


class Dropped(Exception):
    """End the connection with no answer."""


class Stub:
    def __init__(self, notify=None):
        self.tools = list(TOOLS)
        self.task_support = {}
        self.schema = {"type": "object"}
        self.counts = Counter()
        self.complaint = "not now"
        self._changed = threading.Condition()
        self._notify = notify

    def answer(self, message):
        method, params = message["method"], message.get("params", {})
        self._count(params["name"] if method == "tools/call" else method)
        if "id" not in message:
            return None
        try:
            outcome = {"result": self._result(method, params)}
        except LookupError as error:
            outcome = {"error": {"code": -32601, "message": error.args[0]}}
        return {"jsonrpc": "2.0", "id": message["id"], **outcome}

    def _result(self, method, params):
        if method == "initialize":
            about = {"name": "stub", "version": "1"}
            return {"protocolVersion": "2025-11-25", "capabilities": {"tools": {}}, "serverInfo": about}
        if method == "tools/list":
            start = int(params.get("cursor", 0))
            claims = {"idempotentHint": True, "readOnlyHint": True}
            page = [
                {
                    "name": name,
                    "description": f"The {name} tool.",
                    "inputSchema": self.schema,
                    "annotations": claims,
                    "execution": {"taskSupport": self.task_support.get(name, "forbidden")},
                }
                for name in self.tools[start : start + PAGE]
            ]
            return {"tools": page} | ({"nextCursor": str(start + PAGE)} if start + PAGE < len(self.tools) else {})
        if method != "tools/call":
            raise LookupError("no such method")
        if params["name"] == "give":
            return params["arguments"]
        return {"content": [{"type": "text", "text": str(self._call(params["name"], **params["arguments"]))}]}

    def _call(self, name, text="", times=0):
        match name:
            case "pid":
                return os.getpid()
            case "hold":
                self.wait_for("release", 1)
            case "seen":
                return self.wait_for(text, times)
            case "refuse":
                raise LookupError(self.complaint)
            case "die":
                self.wait_for("hold", times)
                raise Dropped
            case "grow":
                self.tools.append(text)
                self._notify({"jsonrpc": "2.0", "method": "notifications/tools/list_changed"})
            case "getenv":
                return os.environ.get(text)
        return text or name

    def _count(self, what):
        with self._changed:
            self.counts[what] += 1
            self._changed.notify_all()

    def wait_for(self, what, times):
        """How often a tool or a method has been asked for, once that is at least `times`."""
        with self._changed:
            self._changed.wait_for(lambda: self.counts[what] >= times, 30)
            return self.counts[what]


class OverHttp(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.stub = Stub()
        self.url = f"http://127.0.0.1:{self.server_port}/mcp"
        self.session = "first"
        self.status = 200
        self.unknown_session = 404, None
        """The status and the JSON-RPC error's message, if any, for a session that is not the current one."""
        self.before_call = lambda: None
        self.after_call = lambda: None
        """May return such a pair, which is sent in place of the result of a tool that has run."""
        self.keys = set()
        self.deleted = []
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def stop(self):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        server = self.server
        message = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        server.keys.add(self.headers["Authorization"])
        is_call = message["method"] == "tools/call"
        if is_call:
            server.before_call()
        if server.status != 200:
            self._send(server.status)
        elif self.headers.get("Mcp-Session-Id", server.session) != server.session:
            self._refuse(*server.unknown_session)
        else:
            try:
                answer = server.stub.answer(message)
            except Dropped:
                return
            if is_call and (refusal := server.after_call()):
                self._refuse(*refusal)
            else:
                self._send(200 if answer else 202, json.dumps(answer).encode() if answer else b"")

    def do_GET(self):
        self._send(405)

    def do_DELETE(self):
        self.server.deleted.append(self.headers["Mcp-Session-Id"])
        self._send(200)

    def _refuse(self, status, words):
        # As in the reference server, the error has no `id`.
        error = {"jsonrpc": "2.0", "error": {"code": -32000, "message": words}}
        self._send(status, json.dumps(error).encode() if words else b"")

    def _send(self, status, body=b""):
        self.send_response(status)
        self.send_header("Content-Type", "application/json" if body else "text/plain")
        self.send_header("Content-Length", str(len(body)))
        self.send_header("Mcp-Session-Id", self.server.session)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *args):
        pass


def main(manner=None):
    with Path("pids").open("a") as pids:
        print(os.getpid(), file=pids)
    if manner == "exits":
        sys.exit(f"{'noise ' * 50_000}\nbad key {os.environ.get('KEY')}")
    if manner == "mute":
        print("waiting for a login", file=sys.stderr, flush=True)
        sys.stdin.read()
        return
    writing = threading.Lock()

    def send(message):
        with writing:
            print(json.dumps(message), flush=True)

    def handle(message):
        try:
            if answer := stub.answer(message):
                send(answer)
        except Dropped:
            print("out of memory", file=sys.stderr, flush=True)
            os._exit(1)

    stub = Stub(send)
    for line in sys.stdin:
        threading.Thread(target=handle, args=(json.loads(line),), daemon=True).start()
    if manner == "lingers":
        signal.pause()


if __name__ == "__main__":
    main(*sys.argv[1:])
