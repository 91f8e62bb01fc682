"""Which events `tellask log --branch` and `--kind` mean."""

import re
from collections.abc import Iterable, Sequence
from typing import get_args

from ...actors.errors import Refused
from ...actors.log.events import Event, Logged
from ...topology.wording import closest, excerpt

_KINDS: dict[str, type[Event]] = {kind.__struct_config__.tag: kind for kind in get_args(Logged)}


class Selection:
    """An event must be in or under one of the branches, and of one of the kinds. With none given, any will do."""

    def __init__(self, branches: Sequence[str] = (), kinds: Sequence[str] = ()) -> None:
        paths = "|".join(_pattern(branch.strip("/")) for branch in branches)
        self._branches = re.compile(f"(?:{paths})(?:/|$)") if branches else None
        self.has_branches = bool(branches)
        self._kinds = {found for kind in kinds for found in _kinds_named(kind)}

    def __contains__(self, event: Event) -> bool:
        if self._kinds and type(event) not in self._kinds:
            return False
        return self._branches is None or self._branches.match(event.branch) is not None


def _pattern(text: str) -> str:
    """Only `*` is special: brackets are part of a branch's name."""
    return ".*".join(map(re.escape, re.split(r"\*+", text)))


def _kinds_named(word: str) -> Iterable[type[Event]]:
    name = word.lower().replace("-", "_")
    if found := [kind for tag, kind in _KINDS.items() if re.fullmatch(_pattern(name), tag)]:
        return found
    if name in ("token", "reasoning_token"):
        raise Refused("tokens are never logged; the whole text is in the kind 'model_replied'")
    guess = f"{name}_*" if any(tag.startswith(f"{name}_") for tag in _KINDS) else closest(name, _KINDS)
    hint = f"did you mean {guess!r}?" if guess else f"the kinds are {', '.join(sorted(_KINDS))}"
    raise Refused(f"there is no kind of event {excerpt(word)}; {hint}")
