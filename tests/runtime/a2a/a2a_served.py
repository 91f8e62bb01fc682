"""The official A2A client behind plain calls, and the topologies and model that it talks to."""

import asyncio
import shutil
import uuid
from collections import defaultdict
from pathlib import Path

import httpx
from a2a import types
from a2a.client import A2ACardResolver, ClientConfig, ClientFactory
from google.protobuf.json_format import MessageToDict, ParseDict
from support import WAIT
from support.provider import Answer, Call, Gate, Held

STEPS = Path(__file__).with_name("a2a_served_steps.py")
STORY = "Once upon a time there was a mailbox."
GATES = defaultdict(Gate)


def respond(request):
    """`hold NAME` stops in mid-reply at that gate. `refund N` and `refunds N` make N calls, in turn or at once."""
    verb, _, rest = request.prompt.partition(" ")
    if verb == "hold":
        return Held(Answer(STORY), GATES[rest], after=3)
    if verb in ("refund", "refunds"):
        left = range(len(request.results), int(rest))
        calls = [Call("refund", {"amount": n}) for n in (left[:1] if verb == "refund" else left)]
        return Answer("One moment.", calls=calls) if calls else "; ".join(request.results)
    return STORY


def write_topologies(folder, provider):
    shutil.copy(STEPS, folder)
    model = f"models: {{default: {{provider: openai, name: mock, base_url: '{provider.url}'}}}}"
    agents = {
        "desk": "main: {kind: function, run: 'a2a_served_steps:desk', description: Answers at the desk.}",
        "chat": "main: {kind: llm, tools: ['a2a_served_steps:refund']}",
        "piped": "main: {kind: sequence, steps: [write, pass]}, write: {kind: llm}, "
        "pass: {kind: function, run: 'a2a_served_steps:desk'}",
    }
    for name, text in agents.items():
        (folder / f"{name}.yaml").write_text(f"name: {name}\nroot: main\n{model}\nagents: {{{text}}}\n")
    return [f"{name}.yaml" for name in agents]


def message(*parts, task=None, **fields):
    parts = [{"text": part} if isinstance(part, str) else part for part in parts]
    fields = {"messageId": uuid.uuid4().hex, "role": "ROLE_USER", "parts": parts, **fields}
    return ParseDict(fields | ({"taskId": task.id} if task else {}), types.Message())


def state(task):
    return types.TaskState.Name(task.status.state).removeprefix("TASK_STATE_").lower()


def parts(holder):
    return [MessageToDict(part) for part in holder.parts]


def output(task):
    [artifact] = task.artifacts
    return artifact.parts[0].text


def waits(task):
    return parts(task.status.message)[1]["data"]["waiting"]


class Peer:
    def __init__(self, url, headers=None, version=None):
        self._runner = asyncio.Runner()
        self._http = httpx.AsyncClient(headers=headers, timeout=WAIT, trust_env=False, verify=False)
        self.card = self._run(A2ACardResolver(self._http, url).get_agent_card())
        card = types.AgentCard()
        card.CopyFrom(self.card)
        if version:
            del card.supported_interfaces[:]
            card.supported_interfaces.extend(i for i in self.card.supported_interfaces if i.protocol_version == version)
        self._plain, self._streaming = (
            ClientFactory(ClientConfig(streaming=streaming, httpx_client=self._http)).create(card)
            for streaming in (False, True)
        )

    def __enter__(self):
        return self

    def __exit__(self, *exc_info):
        self._run(self._http.aclose())
        self._runner.close()

    def answer(self, message, **configuration):
        request = types.SendMessageRequest(message=message, configuration=configuration)
        [response] = self._each(self._plain.send_message(request))
        return response

    def send(self, *parts, now=False, **fields):
        return self.answer(message(*parts, **fields), return_immediately=now).task

    def stream(self, *parts, **fields):
        return self._each(self._streaming.send_message(types.SendMessageRequest(message=message(*parts, **fields))))

    def subscribe(self, task):
        return self._each(self._streaming.subscribe(types.SubscribeToTaskRequest(id=task.id)))

    def get(self, task, **fields):
        return self.call("get_task", types.GetTaskRequest(id=task.id, **fields))

    def cancel(self, task):
        return self.call("cancel_task", types.CancelTaskRequest(id=task.id))

    def list(self, **fields):
        return self.call("list_tasks", types.ListTasksRequest(**fields))

    def call(self, method, request):
        return self._run(getattr(self._plain, method)(request))

    def _each(self, stream):
        while (item := self._run(anext(stream, None))) is not None:
            yield item

    def _run(self, work):
        async def wait():
            return await work

        return self._runner.run(wait())
