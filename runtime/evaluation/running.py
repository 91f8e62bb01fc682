"""What the command and `evaluate` share: an evaluation's topology, and the checks before it begins. These block."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from ...actors.agents.flow.streaming.contexts import Item, SourceContext
from ...actors.errors import Refused
from ...topology.topology import Topology
from ..batches.wrapping import for_each_case
from ..files.inputs import Note
from ..files.outputs import is_special, require_writable
from ..system import System
from .cases import items_of
from .plan import Plan
from .scorers import Scorer

Records = Callable[[SourceContext[Any]], Iterable[Item]]


def evaluation_topology(
    topology: Topology, plan: Plan, scorer: Scorer | None, records: Records, note: Note
) -> Topology:
    def source(ctx: SourceContext[Any], input: object) -> Iterator[Item]:
        return items_of(records(ctx), plan, note, needs_expected=scorer.needs_expected if scorer else not plan.judge)

    return for_each_case(topology, plan, scorer, source)


def require_report_path(path: str, store: str) -> None:
    if not path.lower().endswith((".html", ".htm")) and not is_special(path):
        raise Refused(f"cannot write {path}: an evaluation's report is HTML, so its name must end in .html")
    require_writable(path, store)


def new_session(system: System, session: str | None) -> str:
    """An earlier run's state and conversations would reach every case."""
    if session is not None and system.info(session).get() is not None:
        raise Refused(f"an evaluation needs a new session, and {session!r} exists; name another, or resume that one")
    return system._new_id() if session is None else session
