"""A seat's end on the worker. To the agents below it, it is the parent, the session and the limiter."""

from itertools import count
from types import MappingProxyType
from typing import Any

from msgspec.structs import replace

from ...actors.agents.kinds import start_here
from ...actors.errors import Cancelled
from ...actors.events import Token
from ...actors.failure import Failure
from ...actors.kernel.actor import Ended, LoopActor, Ref, tell
from ...actors.kernel.core import Kernel
from ...actors.kernel.future import Future
from ...actors.limiter import Begun, Holder, Permit, Quota, Release, Setback
from ...actors.message import Frozen
from ...actors.model import Report
from ...actors.scene import Activation, Idle, Launch, Outcome, Rouse, Scene, Stop
from ...topology.values import Json
from .messages import Abandon, Answer, Finished, Idled, Letter, Open, Roused, Stranded, Streamed, WantPermit
from .relayed_model import Consult, RelayedModel, Withdraw


class _Loaded(Frozen, frozen=True):
    pass


class Outpost(LoopActor):
    parent: Ref

    def __init__(
        self,
        kernel: Kernel,
        host: Ref,
        order: Open,
        launch: Future[Launch],
        task: Json,
        me: Activation,
    ) -> None:
        super().__init__(kernel, host)
        self._order = order
        self._launch = launch
        self._task = task
        self._me = me
        self._root: Ref | None = None
        self._numbers = count()
        self._calls: dict[int, Future[Any]] = {}
        self._reports: dict[int, Report] = {}
        launch.on_done(lambda: self.tell_self(_Loaded()))

    def on_receive(self, message: Frozen) -> None:
        match message:
            case Letter(message=Answer(value, error), call=int(call)):
                if reply := self._calls.pop(call, None):
                    reply.set(value) if error is None else reply.fail(error)
            case Letter(message=Streamed(progress), call=int(call)):
                if report := self._reports.get(call):
                    report(progress)
            case Letter(message=Stop()) if self._root:
                tell(self._root, Stop())
            case Letter(message=Stop()):
                self._finish(Finished(None))
            case _Loaded() if self._launch.error:
                self._finish(Stranded(Failure.of(self._launch.error)))
            case _Loaded():
                self._begin(self._launch.get())
            case Ended(outcome=outcome):
                self._finish(Finished(outcome if isinstance(outcome, Outcome) else None))
            case Idle(waits=waits):
                self._tell(Idled(waits))
            case Rouse():
                self._ask(Roused())
            case Permit(holder, Quota(model=RelayedModel(agent=agent, position=position))):
                self._ask(WantPermit(agent, position, replace(message, holder=self._name(holder))))
            case Setback(holder):
                self._ask(replace(message, holder=self._name(holder)))
            case Begun(holder) | Release(holder):
                self._tell(replace(message, holder=self._name(holder)))
            case Consult(question, report):
                self._reports[self._ask(question)] = report
            case Withdraw(report):
                self._withdraw(report)
            case Token():
                self._tell(message)
            case _:
                self._ask(message)

    def on_stop(self) -> None:
        for reply in self._calls.values():  # An abandoned thread may still wait.
            reply.fail(Cancelled("the run has stopped"))

    def _begin(self, launch: Launch) -> None:
        me, order = self.actor_ref, self._order
        bindings = {}
        for name, binding in launch.bindings.items():
            models = (replace(each, model=RelayedModel(name, n, me)) for n, each in enumerate(binding.models))
            bindings[name] = replace(binding, models=tuple(models))
        launch = replace(launch, bindings=MappingProxyType(bindings))
        scene = Scene(launch, order.session, order.run, order.number, self._task, me, me, start_here)
        self._root = start_here(self.kernel, me, scene, self._me)

    def _withdraw(self, report: Report) -> None:
        call = next(call for call, each in self._reports.items() if each is report)
        del self._reports[call]
        if self._calls.pop(call, None):
            self._tell(Abandon(call))

    def _name(self, holder: Holder) -> str:
        return holder if isinstance(holder, str) else f"{self._order.seat}/{holder.actor_urn}"

    def _tell(self, message: Frozen) -> None:
        tell(self.parent, Letter(self._order.seat, message))

    def _ask(self, message: Frozen) -> int:
        call = next(self._numbers)
        self._calls[call] = self.defer()
        tell(self.parent, Letter(self._order.seat, message, call))
        return call

    def _finish(self, message: Finished | Stranded) -> None:
        self._tell(message)
        self.end()
