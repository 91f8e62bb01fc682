"""One tool call, as a branch of its own. It ends with exactly one result, whatever happens."""

import asyncio
import re
import sys
from contextlib import nullcontext
from typing import TypeVar

from msgspec import DecodeError
from msgspec.structs import replace

from ...topology.errors import ShapeError
from ...topology.values import EMPTY_OBJECT, Json, as_text, decode, encode
from ..events import ApprovalDecided, ApprovalRequested, ToolCalled, ToolReturned, ToolStatus
from ..failure import Failed, Failure
from ..kernel.actor import Ref
from ..kernel.core import Kernel
from ..kernel.future import Future
from ..kernel.pool import Place
from ..message import Frozen
from ..model import Text, ToolCall
from ..scene import Outcome, Scene
from ..session.messages import Append, Await, Conclude, Held, Past, Recall
from ..state import Snapshot, Workspace
from ..tool import BoundCall, Tool
from .branch import BranchActor, is_teardown, outcome_of
from .script import Script

Intent = TypeVar("Intent", ToolCalled, ApprovalRequested)

_UNKNOWN = "Its outcome is unknown: it may or may not have taken effect."
_QUOTED_CHARACTERS = 500


class Assignment(Frozen, frozen=True):
    """The `index`th call that an llm agent's model has made. `cut_off` if a token limit may have shortened it."""

    agent: str
    branch: str
    index: int
    call: ToolCall
    cut_off: bool
    state: Snapshot


class ToolCallActor(BranchActor):
    def __init__(self, kernel: Kernel, parent: Ref, scene: Scene, job: Assignment) -> None:
        # The name is the model's, so it can be anything.
        label = re.sub(r"[^A-Za-z0-9_-]", "_", job.call.name[:64])
        super().__init__(kernel, parent, scene, f"{job.branch}/{label}#{job.index}")
        self._job = job
        self._tools = scene.launch.bindings[job.agent].tools

    async def live(self) -> Outcome:
        call = self._job.call
        tool = self._tools.get(call.name)
        past: Past = await self.log(Recall(self.path))
        may_run = not past.called or (tool is not None and tool.idempotent)
        if past.outcome and not (past.status == "cancelled" and may_run):
            return past.outcome
        if not may_run:
            return await self._conclude("unknown", f"The run was interrupted during this call. {_UNKNOWN}")
        if tool is None:
            known = ", ".join(self._tools) or "none"
            return await self._conclude("invalid", f"There is no tool named {call.name!r}. The tools are: {known}.")
        try:
            bound, args = self._bind(tool)
            asks = past.asked or (not past.called and bound.needs_approval())
        except ShapeError as error:
            return await self._conclude("invalid", f"The tool did not run: {error}")
        except Exception as error:
            failure = Failure.of(error, self.path)
            return await self._conclude("error", f"The tool did not run: {failure.cause}", error=failure)
        if asks and not (decision := await self._approval(args)).approved:
            return await self._conclude("denied", f"The call was denied: {decision.reason or 'no reason was given'}")
        # The thread comes first, so that a call which only queues for one has not begun: its timeout does not run,
        # a pause does not wait for it, and after a crash its outcome is not in doubt.
        async with nullcontext() if bound.is_async else self.kernel.pool.place() as place:
            if not isinstance(await self.log(Append(self._intent(ToolCalled, args))), Held):
                return await self._run(tool, bound, past, place)
        return await Future[Outcome]()  # Held: the run is halting, and will stop this call.

    def _bind(self, tool: Tool) -> tuple[BoundCall, Json]:
        text = self._job.call.arguments
        try:
            args = encode(decode(Json(text.encode()))) if text.strip() or self._job.cut_off else EMPTY_OBJECT
        except (ValueError, TypeError, RecursionError, DecodeError) as error:
            cause = "were cut off by the token limit" if self._job.cut_off else f"are not valid JSON ({error})"
            raise ShapeError(f"its arguments {cause}: {text[:_QUOTED_CHARACTERS]}") from None
        return tool.bind(text), args

    async def _approval(self, args: Json) -> ApprovalDecided:
        answer = self.log(Await(self._intent(ApprovalRequested, args)))
        self.report_idle((self._job.call.id,))
        decision: ApprovalDecided = await answer
        await self.rouse()
        return decision

    async def _run(self, tool: Tool, bound: BoundCall, past: Past, place: Place | None) -> Outcome:
        clock = asyncio.timeout(tool.timeout)
        try:
            async with clock:
                value, effects = await Script(self).run(
                    bound.run,
                    place=place,
                    state=Workspace(self._job.state, self.scene.launch.topology.state),
                    # A tool that runs again is idempotent, so it is free to take another path this time.
                    past=replace(past, inherited=sys.maxsize),
                    agent=self._job.agent,
                    tells=None,
                )
            text = as_text(encode(value, "what the tool returned"))
        except BaseException as error:
            if self.stopping or is_teardown(error):
                raise
            if clock.expired():
                failure = Failure("TimeoutError", f"it took longer than its timeout of {tool.timeout:g} s", self.path)
                return await self._conclude("unknown", f"The call timed out. {_UNKNOWN}", error=failure)
            failure = error.failure if isinstance(error, Failed) else Failure.of(error, self.path)
            return await self._conclude("error", failure.cause, error=failure)
        return await self._conclude("ok", text, effects=effects)

    def _intent(self, kind: type[Intent], args: Json) -> Intent:
        job = self._job
        return kind(
            run=self.scene.run, branch=self.path, id=job.call.id, tool=job.call.name, index=job.index, args_json=args
        )

    async def _conclude(
        self, status: ToolStatus, text: str, *, error: Failure | None = None, effects: int = 0
    ) -> Outcome:
        job = self._job
        event = ToolReturned(
            run=self.scene.run,
            branch=self.path,
            id=job.call.id,
            tool=job.call.name,
            index=job.index,
            status=status,
            content=(Text(text),),
            error=error,
            effects=effects,
        )
        return outcome_of(await self.log(Conclude(event)))
