"""`tellask eval`: what the foreground adds to a run that is an evaluation, when it starts and when it is resumed."""

import asyncio
from functools import partial
from pathlib import Path
from typing import TextIO

import click
from msgspec.structs import asdict, replace

from ....actors.errors import Refused, UnknownSession
from ....actors.log.result import Result
from ....topology.load.imports import resolve
from ....topology.topology import Topology
from ...batches.input_file import InputFile
from ...batches.wrapping import BatchInput
from ...evaluation.page import page_of
from ...evaluation.plan import Plan
from ...evaluation.reading import Recorded, read_evaluation
from ...evaluation.results import Evaluation
from ...evaluation.running import evaluation_topology, require_report_path
from ...evaluation.scorers import Scorer
from ...evaluation.summary import summary_of
from ...evaluation.summing import summed_up
from ...files.outputs import write_atomically
from ...system import System
from ..options import RunOptions
from ..report import COMPLETED, FAILED, note
from ..store.sessions import page_name
from ..text import inert, json_line
from .batch import resumed


class EvaluationOutput:
    """The summary and the report."""

    def __init__(self, options: RunOptions, system: System, session: str, plan: Plan) -> None:
        self._options, self._system, self._plan = options, system, plan
        self._path = options.output or f"eval-{page_name(session)}"
        self._baseline: Recorded | None = None
        self._warnings: list[str] = []
        self.evaluation: Evaluation | None = None
        require_report_path(self._path, options.where)

    async def read_baseline(self, *, is_new: bool) -> None:
        """Called before any work, so a wrong name costs nothing. On a resume, a missing baseline is only a warning."""
        try:
            if self._plan.baseline is not None:
                self._baseline = await asyncio.to_thread(read_evaluation, self._system, self._plan.baseline)
        except (Refused, UnknownSession) as error:
            if is_new:
                raise Refused(f"--baseline: {error}") from None
            self._warnings.append(f"nothing is compared with the baseline: {error}")

    def finish(self, run: Result) -> None:
        """The run has stopped. This blocks."""
        if run.status == "completed":
            recorded = read_evaluation(self._system, run.session)
            self.evaluation = summed_up(recorded, self._plan, self._baseline, self._warnings)

    def report(self, evaluation: Evaluation, seconds: float, out: TextIO, err: TextIO) -> int:
        """Gives the exit status."""
        options, session = self._options, evaluation.session
        try:
            write_atomically(self._path, page_of(evaluation))
        finally:
            as_json = {"status": "completed", "report": self._path, **asdict(evaluation)}
            click.echo(json_line(as_json) if options.as_json else summary_of(evaluation), out)
        lines = [f"error: {problem}" for problem in evaluation.problems if options.as_json]
        if not (options.quiet and evaluation.passed):
            lines.append(f"evaluated after {seconds:.1f} s; session {session}; report {self._path}")
        has_failures = any(each.branch and each.error for case in evaluation.cases for each in case.trials)
        if has_failures and not evaluation.passed and not options.is_in_memory:
            lines.append(f"To redo those that failed: {options.command('resume', session, '--retry-failed')}")
        for line in lines:
            click.echo(inert(line), err)
        return COMPLETED if evaluation.passed else FAILED


async def prepare_evaluation(
    options: RunOptions, system: System, topology: Topology, session: str, plan: Plan, *, is_new: bool
) -> tuple[Topology, EvaluationOutput]:
    assert isinstance(plan.cases, InputFile)
    scorer = None
    if plan.scorer is not None and not plan.judge:
        scorer = Scorer.of(resolve(plan.scorer, Path(options.file).resolve().parent))
    whole = evaluation_topology(topology, plan, scorer, partial(plan.cases.items, note=note), note)
    output = EvaluationOutput(options, system, session, plan)
    await output.read_baseline(is_new=is_new)
    return whole, output


def resumed_plan(plan: Plan, path: str | None, concurrency: int | None, *, is_read: bool) -> Plan:
    if plan.from_python or not isinstance(plan.cases, InputFile):
        raise Refused(
            "a program began this evaluation; repeat its call of `evaluate`, with its session and resume=True"
        )
    batch = resumed(BatchInput(plan.cases, plan.concurrency), path, concurrency, is_read=is_read)
    return replace(plan, cases=batch.file, concurrency=batch.concurrency)
