"""A run's state, as its client holds it.

A branch's writes count only once it has completed, but a front end wants them as they happen. So each is sent as a
delta, and the snapshot at the end of the run corrects those that did not count.
"""

from collections.abc import Callable
from typing import Any

from ...actors.errors import StateError
from ...actors.log import events
from ...actors.log.cells import split_object
from ...actors.log.result import Result
from ...actors.log.state import changed, first_state
from ...topology.topology import Topology
from ...topology.values import Json, decode, encode, record
from ...topology.wording import listing
from ..server.documents import public_json
from ..server.problems import Problem
from .output import Output

UNFINISHED = "tellask:unfinished"
"""A key of the client's state that holds the run's id until the client has had the end of its stream.

A client that dropped before any message sends the same conversation as one that wants the answer regenerated. This key
comes back in its request, and tells the two apart.
"""

_NAMES_SHOWN = 10


def given_state(topology: Topology, given: object, kept: dict[str, Any], warn: Callable[[str], None]) -> dict[str, Any]:
    """The keys that a client may set. It sends back all that it was shown, so only a changed key is worth a warning."""
    if not isinstance(given, dict):
        if given is not None:
            warn("the state was not used, since it is not an object")
        return {}
    allowed = {key for key, spec in topology.state.items() if spec.from_client}
    if refused := [key for key in _differing(given, kept) if key not in allowed]:
        warn(f"a client may set only the state keys that have `from_client: true`, and not {_listed(refused)}")
    state = {key: value for key, value in given.items() if key in allowed}
    try:
        first_state({}, topology.state, {key: encode(value) for key, value in state.items()})
    except StateError as error:
        raise Problem(400, str(error)) from None
    return state


class SharedState:
    def __init__(self, output: Output, topology: Topology, result: Result) -> None:
        self._output = output
        self._keys = topology.state
        self._run = result.run
        self._first = result.state_json
        self._is_final = result.status == "completed"
        """If so, the result has the run's last state in place of its first."""
        self._values: dict[str, Any] = decode(public_json(self._first))

    def check_unchanged(self, given: object) -> None:
        """For a request that starts no run."""
        if isinstance(given, dict) and UNFINISHED not in given and (keys := _differing(given, self._values)):
            self._output.warn(f"a client can set state only with a new message, so {_listed(keys)} did not change")

    def send(self, *, is_unfinished: bool) -> None:
        self._output.add("STATE_SNAPSHOT", snapshot=self._values | ({UNFINISHED: self._run} if is_unfinished else {}))

    def write(self, key: str, data: Json, subagent: str | None) -> None:
        """A user's reducer is run only by its agents, so its key changes at the end."""
        if self._is_final:
            return
        value, old, path = decode(public_json(data)), self._values.get(key), _pointer(key)
        match spec.reduce if (spec := self._keys.get(key)) else None, old, value:
            case None | "last", _, _:
                self._values[key], added = value, {path: value}
            case "sum", int() | float(), int() | float():
                self._values[key], added = old + value, {path: old + value}
            case "append", list(), _:
                old.append(value)
                added = {f"{path}/-": value}
            case "merge", dict(), dict():
                old.update(value)
                added = {path + _pointer(name): member for name, member in value.items()}
            case _:
                return
        delta = [{"op": "add", "path": place, "value": each} for place, each in added.items()]
        self._output.add("STATE_DELTA", delta=delta, subagentRunId=subagent)

    def finish(self, event: events.RunFinished) -> None:
        if not self._is_final:
            self._values = decode(public_json(record(changed(split_object(self._first), event.changes))))


def _differing(given: dict[str, Any], kept: dict[str, Any]) -> list[str]:
    return [key for key, value in given.items() if key != UNFINISHED and (key not in kept or kept[key] != value)]


def _listed(keys: list[str]) -> str:
    more = [f"{len(keys) - _NAMES_SHOWN:,} more"] if len(keys) > _NAMES_SHOWN else []
    return listing([*(f"{key!r:.80}" for key in keys[:_NAMES_SHOWN]), *more])


def _pointer(name: str) -> str:
    return "/" + name.replace("~", "~0").replace("/", "~1")
