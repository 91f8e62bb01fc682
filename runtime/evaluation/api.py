"""`tellask.testing.evaluate`."""

import hashlib
import logging
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

from msgspec.structs import replace

from ...actors.agents.flow.streaming.contexts import Item
from ...actors.errors import Refused
from ...actors.log.result import Result
from ...topology.functions.callables import innermost
from ...topology.load.imports import folder_of
from ...topology.topology import Topology
from ...topology.values import decode
from ..arguments import checked_topology
from ..batches.input_file import InputFile
from ..batches.wrapping import DEFAULT_CONCURRENCY
from ..console.text import wait_line
from ..files.outputs import write_atomically
from ..files.tables import Layout
from ..resources import ModelChoice
from ..system import System
from .page import page_of
from .plan import Key, Plan
from .reading import last_run, read_evaluation
from .results import Evaluation
from .running import Records, evaluation_topology, new_session, require_report_path
from .scorers import Scorer
from .summary import summary_of
from .summing import summed_up

_note = partial(logging.getLogger("tellask").warning, "%s")


class EvaluationFailed(AssertionError):
    """The mean is too low, a case has no score, or the run stopped early, in which case `evaluation` is None."""

    def __init__(self, message: str, result: Result, evaluation: Evaluation | None) -> None:
        super().__init__(message)
        self.result, self.evaluation = result, evaluation


def evaluate(
    topology: Topology,
    cases: str | os.PathLike[str] | Iterable[Mapping[str, object]],
    *,
    score: Callable[..., Any] | str | None = None,
    min_score: float | None = None,
    failed_score: float | None = None,
    baseline: str | None = None,
    repeat: int = 1,
    parse_json: Sequence[Key] = (),
    concurrency: int = DEFAULT_CONCURRENCY,
    report: str | os.PathLike[str] | None = None,
    system: System | None = None,
    session: str | None = None,
    resume: bool = False,
    retry_failed: bool = False,
    reuse: str | None = None,
    deps: object = None,
    models: Mapping[str, ModelChoice] | None = None,
) -> Evaluation:
    """Run the topology on each case's `input`, and score its output. It blocks, and raises `EvaluationFailed`.

    Args:
        cases: A file's path, or mappings with `input` and `expected`.
        score: A function whose parameters are `output` and any of `expected`, `input`, `state` and `deps`, or the
            name of one of the topology's agents. The default is equality.
        failed_score: What a case gets if the topology fails on it. Without it, such a case fails the evaluation.
        baseline: The session of an earlier evaluation to compare with.
        parse_json: The keys whose text is to be read as JSON.
        report: Where to write the HTML report, also if the evaluation fails.
        system: The one to run in, whose store has the sessions that are named. The default is a new one in memory.
        resume: Go on with the evaluation in `session`. With `retry_failed`, also redo the cases that failed.
    """
    if not checked_topology(topology).root:
        raise Refused(f"the topology {topology.name!r} has only entities, so it has no root to evaluate")
    if system is None and (baseline is not None or reuse is not None or resume):
        raise Refused("`baseline`, `reuse` and `resume` need the `system` whose store has that session")
    if retry_failed and not resume:
        raise Refused("`retry_failed` goes with `resume`")
    if isinstance(score, str) and ":" in score:
        raise Refused(f"give the scorer's function itself, or an agent's name, not {score!r}")
    if report is not None:
        require_report_path(os.fspath(report), "memory")
    scorer = None if score is None or isinstance(score, str) else Scorer.of(score)
    known, records = _records_of(topology, cases)
    plan = Plan(
        cases=known,
        concurrency=concurrency,
        scorer=score if score is None or isinstance(score, str) else _name_of(score),
        repeat=repeat,
        parse_json=(parse_json,) if isinstance(parse_json, str) else tuple(parse_json),  # type: ignore[arg-type]
        failed_score=failed_score,
        min_score=min_score,
        baseline=baseline,
        from_python=True,
    )
    whole = evaluation_topology(topology, plan, scorer, records, _note)
    is_own = system is None
    with System("memory", models) if system is None else nullcontext(system) as system:
        if is_own:  # Entities get the deps and the models of their system.
            system._hosting.deliver(whole, deps)
        before = None if baseline is None else read_evaluation(system, baseline)
        if resume:
            session = _same_evaluation(system, session, plan)
            run = system.resume(whole, session, deps=deps, models=models, reuse=reuse, retry_failed=retry_failed)
        else:
            session = new_session(system, session)
            run = system.start(whole, plan, session=session, deps=deps, models=models, reuse=reuse)
        if (result := run.result().get()).status != "completed":
            why = result.error or "; ".join(map(wait_line, result.waits[:3]))
            raise EvaluationFailed(f"the evaluation {session!r} is {result.status}: {why}".rstrip(": "), result, None)
        evaluation = summed_up(read_evaluation(system, session), plan, before)
    if report is not None:
        write_atomically(os.fspath(report), page_of(evaluation))
    if not evaluation.passed:
        raise EvaluationFailed(f"{evaluation.problems[0]}\n\n{summary_of(evaluation)}", result, evaluation)
    for warning in evaluation.warnings:
        _note(warning)
    return evaluation


def _records_of(topology: Topology, cases: object) -> tuple[InputFile | str, Records]:
    if isinstance(cases, str | os.PathLike):
        file = InputFile.examine(os.fspath(cases), None, None, Layout(), _note)
        return file, partial(file.items, note=_note)
    if not isinstance(cases, Iterable) or isinstance(cases, Mapping | bytes):
        raise Refused(f"the cases must be a file's path or a list, not {cases!r:.80}")
    given = [topology.readers.encode_input(topology.root, case, f"case {n}") for n, case in enumerate(cases, 1)]
    digest = hashlib.blake2b(b"\n".join(given), digest_size=16).hexdigest()
    return digest, lambda ctx: (Item(decode(case), total=len(given)) for case in given)


def _name_of(function: Callable[..., Any]) -> str:
    """As the command line would name it."""
    inner = innermost(function)
    module = getattr(inner, "__module__", None) or ""
    name = getattr(inner, "__qualname__", type(inner).__qualname__)
    return f"{module.partition('.')[2] if folder_of(module) else module}:{name}"


def _same_evaluation(system: System, session: str | None, plan: Plan) -> str:
    if session is None:
        raise Refused("`resume` needs the `session` of the evaluation")
    logged = last_run(system, session)[2]
    if isinstance(logged.cases, InputFile) and isinstance(plan.cases, InputFile):
        logged = replace(logged, cases=replace(logged.cases, path=plan.cases.path))
    for name in "cases", "scorer", "repeat", "parse_json":
        if getattr(logged, name) != getattr(plan, name):
            raise Refused(f"the evaluation {session!r} cannot go on with a change to its {name}; start a new one")
    return session
