"""What agents ask of the index of recorded answers, in a run that reuses another session's."""

from ...topology.values import Json
from ..message import Frozen


class Reserve(Frozen, frozen=True):
    """This run has a branch of that lineage, so the answers that were recorded inside it are for it alone."""

    lineage: str


class ReserveItems(Frozen, frozen=True):
    """As `Reserve`, for all the items of a map, before any of them starts."""

    lineage: str
    agent: str
    items: tuple[Json, ...]


class TakeAnswer(Frozen, frozen=True):
    """Gives the event with which the source answered a request that had one of these keys, or None. Each comes once."""

    keys: tuple[str, ...]
    lineage: str
    branch: str
    ordinal: int
