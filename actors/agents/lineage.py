"""A branch's lineage: a name for it that stays the same when the items around it are added, removed or reordered.

A path such as `main/review[5]/vote[1]` holds positions. A lineage has one token for each fan-out above the branch,
made from the child's agent, its item, and how many equal siblings were started before it. A parent starts its children
in a fixed order, so a lineage does not depend on the schedule.
"""

import hashlib
from binascii import b2a_base64
from collections import OrderedDict

from ...topology.values import Json

TOKEN_CHARACTERS = 8
COUNTED_SIBLINGS = 4096
"""Equal items that have more distinct ones than this between them share a lineage. That bounds a long map's memory."""


class Siblings:
    """Gives the lineages of one attempt's children, in the order in which they are started."""

    __slots__ = ("_counts", "_parent")

    def __init__(self, parent: str) -> None:
        self._parent = parent
        self._counts: OrderedDict[bytes, int] = OrderedDict()

    def next(self, agent: str, item: Json | bytes) -> str:
        hasher = hashlib.blake2b(f"{agent}\0".encode(), digest_size=TOKEN_CHARACTERS * 3 // 4)
        hasher.update(item)
        digest, counts = hasher.digest(), self._counts
        earlier = counts.pop(digest, 0)
        counts[digest] = earlier + 1
        if len(counts) > COUNTED_SIBLINGS:
            counts.popitem(last=False)
        if earlier:
            hasher.update(b"\0%d" % earlier)
            digest = hasher.digest()
        return self._parent + b2a_base64(digest, newline=False).decode()


def ancestors(lineage: str) -> list[str]:
    """The lineage itself and then each shorter one, down to the root's, which is empty."""
    return [lineage[:length] for length in range(len(lineage), -1, -TOKEN_CHARACTERS)]
