"""An assignment's end on the worker. To the agents below it, it is the parent, the session and the limiter."""

from collections import deque
from itertools import count
from types import MappingProxyType
from typing import Any

from msgspec.structs import replace

from ....actors.agents.activation import AcquireSlot, Idle, RunConfig, RunContext
from ....actors.agents.kinds import start_here
from ....actors.errors import Cancelled
from ....actors.kernel.actor import LoopActor, Ref, Stop, Terminated, tell
from ....actors.kernel.dispatcher import Kernel
from ....actors.kernel.future import Future
from ....actors.log.events import Streamed
from ....actors.log.folds.branch import Outcome
from ....actors.message import Frozen
from ....actors.ports.reuse import Reserve, ReserveItems
from ....actors.services.limiter import AcquirePermit, Holder, ReleasePermit, ReplyStarted, RequestFailed
from ....topology.views import SharedJson
from .. import messages as wire
from ..relayed_model import ReadModelOutput, RelayedModel


class WorkerEndpoint(LoopActor):
    parent: Ref

    def __init__(
        self, kernel: Kernel, host: Ref, start: wire.StartActivation, task: SharedJson, config: RunConfig
    ) -> None:
        super().__init__(kernel, host)
        self._assignment = start.assignment
        self._request_ids = count()
        self._replies: dict[int | str | None, Future[Any]] = {}
        """The asks that wait for the driver, by request id."""
        self._unread: dict[str, deque[object]] = {}
        """For each model call, the output that its agent has not asked for yet."""
        ref, bindings = self.actor_ref, {}
        for name, binding in config.bindings.items():
            models = (replace(each, model=RelayedModel(name, n, ref)) for n, each in enumerate(binding.models))
            bindings[name] = replace(binding, models=tuple(models))
        config = replace(config, bindings=MappingProxyType(bindings))
        run = RunContext(
            config, start.session, start.run, start.number, task, ref, ref, start_here, None, start.message, start.chat
        )
        run = replace(run, answers=ref) if start.reuses else run
        self._root = config.secrets.context().run(start_here, kernel, ref, run, start.me)

    def on_receive(self, message: Frozen) -> None:
        match message:
            case wire.Packet(_, wire.Response(_, (raised, failure)), request):
                self._replies.pop(request).fail(raised.rebuild(failure))
            case wire.Packet(_, wire.Response(value), request) if request in self._replies:
                self._replies.pop(request).resolve(value)
            case wire.Packet(_, wire.Response(value), str(call)):
                if call in self._unread:  # Otherwise the agent has ended the call.
                    self._unread[call].append(value)
            case wire.Packet(_, Stop()):
                tell(self._root, Stop())
            case Terminated(outcome=outcome):
                self.outcome = outcome
                self.terminate()
            case Idle():
                self._tell_proxy(replace(message, child=None))
            case AcquireSlot():
                self._ask_proxy(replace(message, child=None))
            case AcquirePermit(holder) | RequestFailed(holder):
                self._ask_proxy(replace(message, holder=self._name_of(holder)))
            case ReplyStarted(holder) | ReleasePermit(holder):
                self._tell_proxy(replace(message, holder=self._name_of(holder)))
            case wire.CallModel(call):
                self._unread[call] = deque()
                self._tell_proxy(message)
            case ReadModelOutput(call) if self._unread[call]:
                self.defer().resolve(self._unread[call].popleft())
            case ReadModelOutput(call):
                self._replies[call] = self.defer()
            case wire.EndModelCall(call):
                del self._unread[call]
                self._replies.pop(call, None)  # Its reader was cancelled.
                self._tell_proxy(message)
            case Streamed() | Reserve() | ReserveItems():
                self._tell_proxy(message)
            case _:
                self._ask_proxy(message)

    def clean_up(self) -> None:
        self._tell_proxy(wire.Finished(self.outcome if isinstance(self.outcome, Outcome) else None))
        tell(self._root, Stop())  # It is still alive only if this actor has failed.
        for reply in self._replies.values():  # The thread of a stopped agent may still be waiting.
            reply.fail(Cancelled("the run has stopped"))

    def _name_of(self, holder: Holder) -> str:
        return holder if isinstance(holder, str) else f"{self._assignment}/{holder.actor_urn}"

    def _tell_proxy(self, message: Frozen) -> None:
        tell(self.parent, wire.Packet(self._assignment, message))

    def _ask_proxy(self, message: Frozen) -> None:
        request = next(self._request_ids)
        self._replies[request] = self.defer()
        tell(self.parent, wire.Packet(self._assignment, message, request))
