"""Puts the agents that score one case above a topology's root. A batch then runs those for each case.

    case            gets {input, expected, repeat}; its task is the input
    ├── run         gives {input, expected, output}, and saves that in the case's state
    │   ├── input
    │   └── the root
    ├── the judge, if the scorer is an agent
    └── score       gives {output, score, reason}

`expected` reaches the state only once the root has finished.
"""

from collections.abc import Mapping
from functools import partial
from typing import Any

from ...actors.agents.function.context import Context
from ...actors.errors import Refused
from ...topology.specs import LLM, Agent, Function, Sequence
from ...topology.topology import Topology
from ...topology.wording import suggest
from ..batches.nesting import nested, unused_name
from .plan import KEYS, Plan
from .scorers import Scorer, equality, verdict_of

SAVED_AS = "tellask.case"
TASK = "input['input']"


def for_one_case(topology: Topology, plan: Plan, scorer: Scorer | None) -> Topology:
    """A function's verdict is the result of a step, so a replay needs no `scorer`."""
    judges = [_checked_judge(topology, plan.judge)] if plan.judge is not None else []
    case, run, input, score = (unused_name(topology, stem) for stem in ("case", "run", "input", "score"))
    agents: dict[str, Agent] = {
        case: Sequence(steps=[run, *judges, score]),
        run: Sequence(steps=[input, topology.root], result=_with_output, save_as=SAVED_AS),
        input: Function(run=_input),
        score: Function(run=partial(_score, plan, scorer)),
    }
    return nested(topology, case, agents, 2)


def _checked_judge(topology: Topology, name: str) -> str:
    if (judge := topology.agents.get(name)) is None:
        hint = suggest(name, topology.agents, "agents")
        raise Refused(f"a scorer is a function's module:name, or an agent, and there is no agent {name!r}{hint}")
    if isinstance(judge, LLM) and judge.output is None and judge.result is None and not judge.hands_off_to:
        raise Refused(f"the agent {name!r} answers in text, which is no score; give it an `output` that has a `score`")
    return name


async def _input(ctx: Context, item: Any) -> Any:
    return ctx.task


def _with_output(input: Mapping[str, Any], output: Any) -> dict[str, Any]:
    return {**{key: input[key] for key in KEYS if key in input}, "output": output}


async def _score(plan: Plan, scorer: Scorer | None, ctx: Context, given: Any) -> dict[str, Any]:
    case = ctx.state[SAVED_AS]
    if plan.scorer is None:
        verdict = verdict_of(equality(plan, case["output"], case["expected"]))
    elif plan.judge:
        verdict = verdict_of(given)
    else:
        values = {**given, "deps": ctx.deps}
        if scorer and "state" in scorer.parameters:
            values["state"] = {key: ctx.state[key] for key in ctx.state if key != SAVED_AS}
        verdict = await ctx.step(_call_scorer, scorer, values)
    return {"output": case["output"], **verdict}


def _call_scorer(scorer: Scorer | None, values: Mapping[str, object]) -> Any:
    assert scorer, "a replay runs no step"
    return scorer.score(values)
