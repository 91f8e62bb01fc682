"""What a map does with its items and their results, whether or not it streams."""

from collections.abc import Sequence

import msgspec

from ....topology import specs, templates
from ....topology.values import NULL, Json, encode, record
from ...errors import AgentError
from ...log.cells import split_array
from ...log.failure import TOO_MANY_FAILURES, Failed, Failure
from ..agent import AgentActor

_COMPLETED, _FAILED = encode("completed"), encode("failed")


def listed(actor: AgentActor[specs.Map]) -> tuple[Json, Sequence[Json]]:
    """The value of `over`, and its items."""
    over = actor.spec.over
    whole = actor.me.input if over == "input" else actor.evaluate("over", over)
    try:
        return whole, split_array(whole)
    except msgspec.ValidationError:
        shown = bytes(whole)[:60].decode(errors="ignore")
        raise AgentError(f"a map needs a list, but `over: {templates.describe(over)}` gave {shown}") from None


def settled(input: Json, output: Json, error: Failure | None) -> Json:
    status, cause = (_FAILED, encode(error.cause)) if error else (_COMPLETED, NULL)
    return record({"status": status, "input": input, "output": output, "error": cause})


def too_many(branch: str, why: str, last: Failure) -> Failed:
    return Failed(Failure(TOO_MANY_FAILURES, f"{why}; the last was {last}", branch, last.traceback))
