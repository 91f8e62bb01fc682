"""`tellask run`, `eval` and `resume`: starts or resumes a plain run, a batch or an evaluation."""

import asyncio
from functools import partial
from typing import Literal, TextIO

from ....actors.errors import Refused
from ....actors.log.folds.run import RunRecord
from ....topology.load.files import load
from ....topology.topology import Topology
from ...arguments import run_id
from ...batches.output_file import OutputFile
from ...batches.wrapping import BatchInput
from ...evaluation.plan import Plan
from ...evaluation.running import new_session
from ...reading import record_of, saved_history, start_of
from ...system import System
from ..answers import Answers
from ..options import RunOptions
from .batch import batch_topology, resumed
from .evaluation import EvaluationOutput, prepare_evaluation, resumed_plan
from .foreground import StartedRun, run_in_foreground


def start_run(options: RunOptions, input: object, session: str | None, request_id: str | None) -> int:
    """Run until it stops, report, and give the exit status. A `BatchInput` runs the root for each of its records."""

    async def begin(system: System, topology: Topology, deps: object, out: TextIO) -> StartedRun:
        output = None
        if isinstance(input, BatchInput):
            topology, output = batch_topology(options, system, topology, input, out, is_new=True)
        system.check(topology, deps=deps)
        system._hosting.deliver(topology, deps)
        if request_id is not None and await _is_asleep(system, where := session or run_id(request_id)):
            last = await system.status(where)
            if last.run == run_id(request_id):  # Only a system that has resumed it will wake it.
                return StartedRun(system.resume(topology, where, deps=deps), topology, output, after=last.seq)
        run = system.start(topology, input, session=session, deps=deps, request_id=request_id, reuse=options.reuse)
        return StartedRun(run, topology, output)

    return run_in_foreground(options, options.load_with_root, begin, create=options.reuse is None)


def start_evaluation(options: RunOptions, plan: Plan, session: str | None) -> int:
    async def begin(system: System, topology: Topology, deps: object, out: TextIO) -> StartedRun:
        name = await asyncio.to_thread(new_session, system, session)
        topology, output = await prepare_evaluation(options, system, topology, name, plan, is_new=True)
        system.check(topology, deps=deps)
        system._hosting.deliver(topology, deps)
        return StartedRun(system.start(topology, plan, session=name, deps=deps, reuse=options.reuse), topology, output)

    is_first = options.reuse is None and plan.baseline is None
    return run_in_foreground(options, options.load_with_root, begin, create=is_first)


def resume_run(
    options: RunOptions,
    session: str,
    answers: Answers,
    retry_failed: bool,
    each: str | None,
    concurrency: int | None,
    *,
    no_reuse: bool = False,
) -> int:
    """As `start_run`. If an answer is wrong, the run stays as it was.

    A run that is live in another process gets the answers there, and is followed from here.
    """

    async def begin(system: System, topology: Topology, deps: object, out: TextIO) -> StartedRun:
        last, output, checked = await system.status(session), None, answers
        first = await start_of(system, last) if last.run else None
        batch = first and (BatchInput.of(first) or Plan.of(first))
        saved = await saved_history(system, last)
        record, after = await record_of(system, last, saved) if last.run and (batch or saved or answers) else (None, 0)
        if batch and record:
            topology, output = await _resume_batch(
                options, system, topology, session, batch, record, each, concurrency, out
            )
        elif each or concurrency:
            raise Refused("--each and --concurrency go only with an evaluation, or a run that was started with --each")
        if answers and record:
            checked = answers.checked(topology, session, record)
        system._hosting.deliver(topology, deps)
        reuse: str | Literal[False] | None = False if no_reuse else options.reuse
        only_answers = checked and not retry_failed and reuse is None
        if only_answers and last.status == "running" and not await _is_asleep(system, session):
            run = system.attach(topology, session, run=last.run, deps=deps)
        else:
            run = system.resume(topology, session, deps=deps, retry_failed=retry_failed, reuse=reuse)
        return StartedRun(run, topology, output, checked, after or last.seq, record if saved else None)

    return run_in_foreground(options, partial(load, options.file), begin, create=False)


async def _resume_batch(
    options: RunOptions,
    system: System,
    topology: Topology,
    session: str,
    batch: BatchInput | Plan,
    record: RunRecord,
    each: str | None,
    concurrency: int | None,
    out: TextIO,
) -> tuple[Topology, OutputFile | EvaluationOutput]:
    """The topology that a batch or an evaluation was started with, and where its results go."""
    stream = record.branches.root and record.branches.root.stream
    is_read = record.status == "cancelled" or bool(stream and stream.exhausted)
    if isinstance(batch, Plan):
        plan = resumed_plan(batch, each, concurrency, is_read=is_read)
        return await prepare_evaluation(options, system, topology, session, plan, is_new=False)
    batch = resumed(batch, each, concurrency, is_read=is_read)
    return batch_topology(options, system, topology, batch, out, is_new=False)


async def _is_asleep(system: System, session: str) -> bool:
    return (info := await system.info(session)) is not None and info.asleep
