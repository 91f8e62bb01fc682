"""One of a model's calls, as a branch of its own. It ends with exactly one result, whatever happens."""

import asyncio
import re
import sys
from contextlib import nullcontext
from typing import TypeAlias

from msgspec import DecodeError, Struct
from msgspec.structs import replace

from ....topology.errors import ShapeError
from ....topology.functions.repair import repaired
from ....topology.values import EMPTY_OBJECT, NULL, TOO_DEEP, Json, as_text, decode, encode, same
from ....topology.views import SharedJson
from ...errors import AgentError, Blocked, OutcomeUnknown, ToolError
from ...kernel.actor import Ref
from ...kernel.dispatcher import Kernel
from ...kernel.exits import catching_exits
from ...kernel.future import Future
from ...kernel.pool import Slot
from ...log.content import parts_of, parts_of_result
from ...log.conversation import OUTCOME_UNKNOWN, Truncation, with_edit_noted
from ...log.events import ApprovalDecided, ApprovalRequested, ToolCalled, ToolReturned, ToolStatus
from ...log.failure import Failed, Failure
from ...log.folds.branch import FRESH, BranchHistory, CallHistory, Notes, Outcome
from ...log.state import Snapshot, Workspace
from ...masking import masked
from ...message import Frozen
from ...ports.model import Content, Text, ToolCall, ToolResult
from ...ports.tool import BoundCall, Tool
from ...session.messages import Append, AwaitInput, FinishBranch, GetCallHistory, Held
from ..activation import IN_TOOL, Activation, IdleWaits, RunContext
from ..branch import BranchActor, is_teardown, outcome_of
from ..function.context import Context
from ..function.execution import Execution
from ..hooks import Hooks
from . import truncation
from .approval import Arguments, bind_approved, to_approve, with_approved_defaults
from .entity_tools import EntityTool

_QUOTED_CHARACTERS = 500
_NO_HISTORY = CallHistory()
_NOT_IN_A_PATH = re.compile(r"[^A-Za-z0-9_-]")


class CallResult(Frozen, frozen=True):
    """The fields of a `tool_returned` event that depend on how the call went."""

    status: ToolStatus
    content: tuple[Content, ...]
    error: Failure | None = None
    effects: int = 0

    @classmethod
    def of(cls, status: ToolStatus, text: str, error: Failure | None = None) -> "CallResult":
        return cls(status, (Text(text if status == "ok" else masked(text)),), error)


class ReadResult(Frozen, frozen=True):
    """A call to the tool that reads these cut results."""

    truncations: tuple[Truncation, ...]


class ClientTool(Frozen, frozen=True):
    """A tool that the run's client runs."""


Target: TypeAlias = Tool | ClientTool | Activation | ReadResult | CallResult
"""A tool, an agent to run once it is given its input, results to read, or an answer that needs none of them."""


class CallSpec(Struct, frozen=True):
    """The `index`th call that an llm agent's model has made. `cut_off` if a token limit may have shortened it."""

    agent: str
    branch: str
    index: int
    call: ToolCall
    cut_off: bool
    state: Snapshot
    target: Target
    parameters_json: Json
    """The schema that the model was given for its arguments."""
    is_new: bool
    """Whether the agent began with nothing in the log, so that there is no need to ask about this call."""
    key_scope: str
    input: SharedJson
    """The agent's, over which an entity's `key` is evaluated."""


def branch_of(parent: str, call: ToolCall, index: int) -> str:
    # The name is the model's, so it can be anything.
    return f"{parent}/{_NOT_IN_A_PATH.sub('_', call.name[:64])}#{index}"


class ToolCallActor(BranchActor):
    def __init__(self, kernel: Kernel, parent: Ref, run: RunContext, spec: CallSpec) -> None:
        super().__init__(kernel, parent, run, spec.branch)
        self._spec = spec
        self._called: ToolCalled | None = None

    async def work(self) -> Outcome:
        spec, target = self._spec, self._spec.target
        history: CallHistory = _NO_HISTORY if spec.is_new else await self.ask_session(GetCallHistory(self.path))
        may_run = not isinstance(history.intent, ToolCalled) or getattr(target, "idempotent", False)
        returned = history.outcome and history.outcome.returned
        if returned and not (returned.status == "cancelled" and may_run):
            return outcome_of(history)
        if not may_run:
            result = CallResult.of("unknown", f"The run was interrupted during this call. {OUTCOME_UNKNOWN}")
        elif isinstance(target, ClientTool) or getattr(history.intent, "client", False):
            result = await self._call_client(history.intent)  # Even if the agent now has a tool of that name.
        elif isinstance(target, CallResult):
            result = target
        elif isinstance(target, Activation):
            result = await self._call_agent(target)
        elif isinstance(target, ReadResult):
            result = self._read_result(target)
        else:
            result = await self._call_tool(target, history)
        event = ToolReturned(
            run=self.run.id,
            branch=self.path,
            id=spec.call.id,
            tool=spec.call.name,
            index=spec.index,
            status=result.status,
            content=with_edit_noted(self._called or history.intent, result.content),
            error=result.error,
            effects=result.effects,
        )
        self.span.record(event)
        history = await self.ask_session(FinishBranch(event))
        return replace(outcome_of(history), no_messages=history.no_messages)

    def report_idle(self, waits: IdleWaits) -> None:
        is_users = self.execution is not None and not isinstance(self._spec.target, EntityTool)
        super().report_idle((*waits, IN_TOOL) if is_users else waits)

    async def _call_agent(self, child: Activation) -> CallResult:
        try:
            arguments = decode(self._arguments())
            if not isinstance(arguments, dict) or list(arguments) != ["input"]:
                raise ShapeError("it takes one argument, `input`")
        except ShapeError as error:
            return CallResult.of("invalid", f"The agent did not run: {error}")
        outcome = await self.run_child(replace(child, input=encode(arguments["input"])))
        return (
            CallResult.of("error", outcome.error.cause) if outcome.error else CallResult("ok", parts_of(outcome.output))
        )

    def _read_result(self, target: ReadResult) -> CallResult:
        try:
            return CallResult.of("ok", truncation.read(target.truncations, self._arguments()))
        except ShapeError as error:
            return CallResult.of("invalid", f"The tool did not run: {error}")

    async def _call_client(self, intent: ToolCalled | ApprovalRequested | None) -> CallResult:
        hooks = Hooks(self, self._spec.agent)
        try:
            if not isinstance(decode(args := intent.args_json if intent else self._arguments()), dict):
                raise ShapeError("its arguments must be an object")
            args = args if intent else await hooks.before_tool(self._spec.call.name, args)
        except Exception as error:
            return self._not_run(error)
        if not (decision := await self._decision(Arguments(args), client=True)).approved:
            return _denied(decision)
        return await self._after_tool(hooks, args, CallResult("ok", decision.result))

    async def _call_tool(self, tool: Tool, history: CallHistory) -> CallResult:
        hooks = Hooks(self, self._spec.agent) if self.run.config.hooks else None
        if isinstance(prepared := await self._prepare(tool, history.intent, hooks), CallResult):
            return prepared
        (args, bound_json, digests), bound, edited = prepared
        spec = self._spec
        called = ToolCalled(
            run=self.run.id,
            branch=self.path,
            id=spec.call.id,
            tool=spec.call.name,
            index=spec.index,
            args_json=args,
            bound_json=bound_json,
            digests=digests,
            edited=edited,
        )
        if bound.is_async:
            result = await self._run(tool, bound, called, history, None)
        else:
            # Get a thread before logging `tool_called`. While the call only queues for one, its timeout does not run,
            # a pause does not wait for it, and a crash does not leave its outcome unknown.
            async with self.kernel.pool.slot() as slot:
                result = await self._run(tool, bound, called, history, slot)
        if result is None:
            return await Future[CallResult]()  # The run is halting, and will stop this call.
        return await self._after_tool(hooks, args, result) if hooks and hooks.has("after_tool") else result

    async def _after_tool(self, hooks: Hooks, args: Json, result: CallResult) -> CallResult:
        shown = ToolResult(self._spec.call.id, self._spec.call.name, result.content, result.status != "ok")
        try:
            changed = await hooks.after_tool(args, shown)
            status = result.status if changed.is_error == shown.is_error else "error" if changed.is_error else "ok"
            # The error and its traceback are not kept, since they may hold what the hook is there to remove.
            return CallResult(status, parts_of_result(changed.content), None, result.effects)
        except Exception as error:
            return self._refusal("The tool ran, but its result was withheld", error)

    async def _prepare(
        self, tool: Tool, intent: ToolCalled | ApprovalRequested | None, hooks: Hooks | None
    ) -> tuple[Arguments, BoundCall, bool] | CallResult:
        """Bind the call, wait for any approval, and say whether that edited it. Gives a result if it may not run."""
        if intent:
            arguments = Arguments(intent.args_json, intent.bound_json, intent.digests)
        else:
            try:
                args = self._arguments()
                args = await hooks.before_tool(self._spec.call.name, args) if hooks else self.secrets.mask(args)
                with catching_exits():
                    bound = tool.bind(bytes(args).decode())
                    if not bound.needs_approval():
                        return Arguments(args), bound, False
                    arguments = self._to_approve(tool, args, bound)
            except Exception as error:
                return self._not_run(error)
        if not isinstance(intent, ToolCalled):
            if not (decision := await self._decision(arguments)).approved:
                return _denied(decision)
            if decision.args_json != NULL and not same(decision.args_json, arguments.args_json):
                return await self._prepare_edited(tool, arguments, decision.args_json)
        try:
            if not self.secrets.are_in((arguments.args_json, arguments.bound_json)):
                with catching_exits():
                    return arguments, bind_approved(tool, arguments), isinstance(intent, ToolCalled) and intent.edited
            cause = "its arguments hold what has become a secret since they were logged"
        except Exception as error:
            if not isinstance(error, ShapeError) or arguments.digests is None:
                return self._not_run(error)
            cause = f"the tool has changed since approval was asked for: {error}"
        if isinstance(intent, ToolCalled):
            return CallResult.of(
                "unknown", f"The call was interrupted, and cannot run again: {cause}. {OUTCOME_UNKNOWN}"
            )
        return CallResult.of("invalid", f"The call did not run, because {cause}. A new call needs a new approval.")

    async def _prepare_edited(
        self, tool: Tool, requested: Arguments, edited: Json
    ) -> tuple[Arguments, BoundCall, bool] | CallResult:
        """The hooks may refuse an edit. They may not change it, since nobody would have approved what then ran."""
        try:
            args = repaired(edited, self._spec.parameters_json)
            if not same(await Hooks(self, self._spec.agent).before_tool(self._spec.call.name, args), args):
                raise ShapeError("a hook would change them, and then they would not be those that were approved")
            with catching_exits():
                args = with_approved_defaults(tool, requested, args)
                bound = tool.bind(bytes(args).decode())
                return self._to_approve(tool, args, bound), bound, True
        except Exception as error:
            what = f"A person edited this call's arguments to {as_text(edited)}, and the tool did not run"
            return self._not_run(error, what)

    def _to_approve(self, tool: Tool, args: Json, bound: BoundCall) -> Arguments:
        arguments = to_approve(tool, args, bound)
        if self.secrets.are_in((arguments.args_json, arguments.bound_json)):
            raise AgentError(
                "one of its values, such as a default, holds a secret, and so cannot be shown for approval; "
                "credentials belong in `deps`"
            )
        return arguments

    def _not_run(self, error: Exception, what: str = "The tool did not run") -> CallResult:
        if isinstance(error, ShapeError):
            return CallResult.of("invalid", f"{what}: {error}")
        return self._refusal(what, error)

    def _refusal(self, what: str, error: Exception) -> CallResult:
        if isinstance(error, Blocked):
            return CallResult.of("denied", f"{what}: {Failure.of(error).message}")
        failure = Failure.of(error, self.path)
        return CallResult.of("error", f"{what}: {failure.cause}", failure)

    def _arguments(self) -> Json:
        """The arguments are repaired here, so that hooks, approvals and the log all see what the tool will get."""
        text = self._spec.call.arguments
        if text.strip() in ("", "null") and not self._spec.cut_off:
            return EMPTY_OBJECT
        try:
            return repaired(encode(decode(Json(text.encode()))), self._spec.parameters_json)
        except (ValueError, TypeError, RecursionError, DecodeError) as error:
            fault = TOO_DEEP if isinstance(error, RecursionError) else f"not valid JSON ({error})"
            cause = "were cut off by the token limit" if self._spec.cut_off else f"are {fault}"
            raise ShapeError(f"its arguments {cause}: {text[:_QUOTED_CHARACTERS]}") from None

    async def _decision(self, arguments: Arguments, *, client: bool = False) -> ApprovalDecided:
        call = self._spec.call
        request = ApprovalRequested(
            run=self.run.id,
            branch=self.path,
            id=call.id,
            tool=call.name,
            index=self._spec.index,
            client=client,
            **arguments._asdict(),
        )
        answer = self.ask_session(AwaitInput(request))
        self.report_idle((call.id,))
        decision: ApprovalDecided = await answer
        await self.acquire_slot()
        return decision

    async def _run(
        self, tool: Tool, bound: BoundCall, called: ToolCalled, history: CallHistory, slot: Slot | None
    ) -> CallResult | None:
        """Log the call and then run it. Gives None if the session holds it back."""
        spec, self._called = self._spec, called
        if type(await self.ask_session(Append(called))) is Held:
            return None
        recorded = FRESH
        if history.effects or spec.key_scope:
            recorded = BranchHistory(
                effects=history.effects, inherited=sys.maxsize, notes=Notes(key_scope=spec.key_scope)
            )
        execution = Execution(self, Workspace(spec.state, self.run.config.topology.state), recorded)
        ctx = Context(execution, spec.agent, None, spec.input)
        clock = None if tool.timeout is None else asyncio.timeout(tool.timeout)
        try:
            if clock is None and self.run.trace is None:
                return await execution.execute(bound.run, (ctx,), slot, _returned)
            if self.run.trace is not None:
                self.span = self.run.trace.tool(spec.agent, tool.definition, called)
            with self.span:
                async with clock or nullcontext():
                    return await execution.execute(bound.run, (ctx,), slot, _returned)
        except BaseException as error:
            if self.stopping or is_teardown(error):
                raise
            if clock and clock.expired():
                failure = Failure("TimeoutError", f"it took longer than its timeout of {tool.timeout:g} s", self.path)
                return CallResult.of("unknown", f"The call timed out. {OUTCOME_UNKNOWN}", failure)
            failure = error.failure if isinstance(error, Failed) else Failure.of(error, self.path)
        if failure.type == OutcomeUnknown.__name__:
            return CallResult.of("unknown", f"{failure.message.rstrip('.')}. {OUTCOME_UNKNOWN}", failure)
        return CallResult.of("error", failure.message if failure.type == ToolError.__name__ else failure.cause, failure)


def _denied(decision: ApprovalDecided) -> CallResult:
    return CallResult.of("denied", f"The call was denied: {decision.reason or 'no reason was given'}")


async def _returned(actor: object, value: object, effects: int, merged: object) -> CallResult:
    return CallResult("ok", parts_of_result(value), effects=effects)
