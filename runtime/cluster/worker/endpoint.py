"""A seat's end on the worker. To the agents below it, it is the parent, the session and the limiter."""

from itertools import count
from types import MappingProxyType
from typing import Any

from msgspec.structs import replace

from ....actors.agents.activation import AcquireSlot, Activation, Idle, RunConfig, RunContext
from ....actors.agents.kinds import start_here
from ....actors.errors import Cancelled
from ....actors.kernel.actor import LoopActor, Ref, Stop, Terminated, tell
from ....actors.kernel.dispatcher import Kernel
from ....actors.kernel.future import Future
from ....actors.log.branch import Outcome
from ....actors.log.events import Token
from ....actors.log.failure import Failure
from ....actors.message import Frozen
from ....actors.ports.model import Report
from ....actors.services.limiter import AcquirePermit, Holder, ReleasePermit, ReplyStarted, RequestFailed
from ....topology.values import Json
from ..messages import Abandon, Answer, Finished, Idled, Letter, Open, Roused, Stranded, Streamed
from ..relayed_model import Consult, RelayedModel, Withdraw


class _Loaded(Frozen, frozen=True):
    pass


class WorkerEndpoint(LoopActor):
    parent: Ref

    def __init__(
        self,
        kernel: Kernel,
        host: Ref,
        order: Open,
        config: Future[RunConfig],
        task: Json,
        me: Activation,
    ) -> None:
        super().__init__(kernel, host)
        self._order = order
        self._launch = config
        self._task = task
        self._me = me
        self._root: Ref | None = None
        self._numbers = count()
        self._calls: dict[int, Future[Any]] = {}
        self._reports: dict[int, Report] = {}
        config.on_done(lambda: self.tell_self(_Loaded()))

    def on_receive(self, message: Frozen) -> None:
        match message:
            case Letter(message=Answer(value, error), call=int(call)):
                if reply := self._calls.pop(call, None):
                    reply.resolve(value) if error is None else reply.fail(error)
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
            case Terminated(outcome=outcome):
                self._finish(Finished(outcome if isinstance(outcome, Outcome) else None))
            case Idle(waits=waits):
                self._tell(Idled(waits))
            case AcquireSlot():
                self._ask(Roused())
            case AcquirePermit(holder) | RequestFailed(holder):
                self._ask(replace(message, holder=self._name(holder)))
            case ReplyStarted(holder) | ReleasePermit(holder):
                self._tell(replace(message, holder=self._name(holder)))
            case Consult(question, report):
                self._reports[self._ask(question)] = report
            case Withdraw(report):
                self._withdraw(report)
            case Token():
                self._tell(message)
            case _:
                self._ask(message)

    def clean_up(self) -> None:
        for reply in self._calls.values():  # An abandoned thread may still wait.
            reply.fail(Cancelled("the run has stopped"))

    def _begin(self, config: RunConfig) -> None:
        me, order = self.actor_ref, self._order
        bindings = {}
        for name, binding in config.bindings.items():
            models = (replace(each, model=RelayedModel(name, n, me)) for n, each in enumerate(binding.models))
            bindings[name] = replace(binding, models=tuple(models))
        config = replace(config, bindings=MappingProxyType(bindings))
        run = RunContext(config, order.session, order.run, order.number, self._task, me, me, start_here)
        self._root = start_here(self.kernel, me, run, self._me)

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
        self.terminate()
