"""An A2A agent made of the SDK's own parts, on loopback. What it does depends on the text that it is sent."""

import json
import queue
import socket
import threading

import uvicorn
from a2a.server.agent_execution import AgentExecutor
from a2a.server.request_handlers import DefaultRequestHandler
from a2a.server.routes import create_agent_card_routes, create_jsonrpc_routes, create_rest_routes
from a2a.server.tasks import InMemoryTaskStore, TaskUpdater
from a2a.types import AgentCapabilities, AgentCard, AgentInterface, Message, Part, Role, Task, TaskState, TaskStatus
from starlette.applications import Starlette
from starlette.responses import JSONResponse, Response
from starlette.routing import Route
from support import WAIT, Gate


class RemoteAgent(AgentExecutor):
    """Under `url`: 1.0 at the root, and `/old` (0.3), `/polled`, `/rest`, `/elsewhere` and `/broken`."""

    def __init__(self):
        self.reset()
        self._sockets = [socket.create_server(("127.0.0.1", 0), backlog=1024) for _ in range(2)]
        for each in self._sockets:
            each.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.url, self.other_url = (f"http://127.0.0.1:{each.getsockname()[1]}" for each in self._sockets)
        card = _card(f"{self.url}/rpc")
        handler = DefaultRequestHandler(agent_executor=self, task_store=InMemoryTaskStore(), agent_card=card)
        old = {"name": "old", "url": f"{self.url}/rpc", "protocolVersion": "0.3.0", "capabilities": {"streaming": True}}
        well_known = "/.well-known/agent-card.json"
        cards = {
            "": card,
            "/polled": _card(f"{self.url}/rpc", streaming=False),
            "/rest": _card(f"{self.url}/http", "HTTP+JSON"),
            "/elsewhere": _card(f"{self.other_url}/rpc"),
        }
        self._app = Starlette(
            routes=[
                *(
                    r
                    for path, each in cards.items()
                    for r in create_agent_card_routes(each, card_url=path + well_known)
                ),
                Route(f"/old{well_known}", lambda request: JSONResponse(old)),
                Route(f"/broken{well_known}", lambda request: Response("<html>")),
                *create_jsonrpc_routes(handler, "/rpc", enable_v0_3_compat=True),
                *create_rest_routes(handler, path_prefix="/http"),
            ]
        )
        config = uvicorn.Config(self._serve, interface="asgi3", lifespan="off", log_config=None, ws="none")
        self._server = uvicorn.Server(config)
        self._thread = threading.Thread(target=self._server.run, args=(self._sockets,), daemon=True)
        self._thread.start()

    def reset(self):
        self.gate = Gate()
        self.messages, self.requests = [], []
        self.cancelled = queue.Queue()
        self.token = self.refuses = None

    def close(self):
        self._server.should_exit = self._server.force_exit = True
        self._thread.join(WAIT)

    @property
    def tasks(self):
        return list(dict.fromkeys(message.task_id for message in self.messages))

    async def _serve(self, scope, receive, send):
        token = dict(scope["headers"]).get(b"authorization", b"").decode()
        self.requests.append((f"http://127.0.0.1:{scope['server'][1]}", scope["path"], token))
        if self.token not in (None, token):
            await Response(f"{token} is wrong", 401)(scope, receive, send)
        elif self.refuses:
            await Response(json.dumps({}), self.refuses)(scope, receive, send)
        else:
            await self._app(scope, receive, send)

    async def execute(self, context, event_queue):
        self.messages.append(context.message)
        text, parts = context.get_user_input(), list(context.message.parts)
        if text == "direct":
            await event_queue.enqueue_event(Message(message_id="m", role=Role.ROLE_AGENT, parts=[Part(text="at once")]))
            return
        if context.current_task is None:
            status = TaskStatus(state=TaskState.TASK_STATE_SUBMITTED)
            task = Task(id=context.task_id, context_id=context.context_id, status=status, history=[context.message])
            await event_queue.enqueue_event(task)
        updater = TaskUpdater(event_queue, context.task_id, context.context_id)
        await updater.start_work()
        first = len(self.messages) == 1
        if text == "hold" or (text == "hold once" and first):
            await self.gate.wait()
        if text == "ask":
            await updater.requires_input(updater.new_agent_message([Part(text="Which colour?")]))
        elif text in ("failed", "reject", "cancel", "requires_auth") or (text == "fail once" and first):
            await getattr(updater, text, updater.failed)(updater.new_agent_message([Part(text="out of ink")]))
        elif text == "chunks":
            await updater.add_artifact([Part(text="Hel")], artifact_id="a")
            await updater.add_artifact([Part(text="lo")], artifact_id="a", append=True)
            await updater.add_artifact([Part(text="Bye")])
            await updater.complete()
        else:
            await updater.add_artifact(parts)
            await updater.complete()

    async def cancel(self, context, event_queue):
        await TaskUpdater(event_queue, context.task_id, context.context_id).cancel()
        self.cancelled.put(context.task_id)


def _card(url, binding="JSONRPC", streaming=True):
    interface = AgentInterface(url=url, protocol_binding=binding, protocol_version="1.0")
    return AgentCard(name="echo", supported_interfaces=[interface], capabilities=AgentCapabilities(streaming=streaming))
