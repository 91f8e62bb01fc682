"""A threaded Flask service. Each worker process has a system of its own, and they share one SQLite store.

    pip install flask gunicorn
    OPENAI_API_KEY=... gunicorn app:app --pythonpath examples/flask_service --workers 3 --threads 8

A run that waits is only a log, so any worker can take the approval. The first answer has SESSION and ID:

    curl localhost:8000/notices --json '{"request": "We are closed on Friday."}'
    curl localhost:8000/notices/SESSION
    curl localhost:8000/notices/SESSION/approve --json '{"id": "ID"}'

It asks nobody who they are, so put it behind your own login.
"""

import os
from pathlib import Path

import pykka
from flask import Flask, request

import tellask

WAIT_SECONDS = 20

app = Flask(__name__)
topology = tellask.load(Path(__file__).with_name("topology.yaml"))

# A missing key should stop the start. The system is not kept in a global: --preload forks after this line, and each
# worker needs its own.
tellask.default_system().check(topology)


@app.post("/notices")
def start():
    return outcome(tellask.default_system().start(topology, request.json["request"]))


@app.get("/notices/<session>")
def status(session):
    return describe(tellask.default_system().status(session).get())


@app.post("/notices/<session>/approve")
def approve(session):
    run = tellask.default_system().attach(topology, session)
    run.approve(request.json["id"]).get()
    return outcome(run)


@app.errorhandler(tellask.UnknownSession)
@app.errorhandler(tellask.SessionBusy)
@app.errorhandler(tellask.Refused)
def refuse(error):
    return {"error": str(error)}, 404 if isinstance(error, tellask.UnknownSession) else 409


@app.after_request
def name_the_worker(response):
    response.headers["X-Worker"] = os.getpid()
    return response


def outcome(run: tellask.Run):
    """A slow run outlives its request, and the client asks for its status later."""
    try:
        return describe(run.result().get(timeout=WAIT_SECONDS))
    except pykka.Timeout:
        return status(run.session), 202


def describe(result: tellask.Result):
    waiting = [{"id": wait.id, "tool": wait.tool, "args": wait.args} for wait in result.waiting]
    return {"session": result.session, "status": result.status, "output": result.output, "waiting": waiting}
