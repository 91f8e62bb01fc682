"""Makes the page from the files beside this one. It loads nothing, and its policy lets only its own code run."""

import base64
import hashlib
from collections.abc import Iterable
from functools import cache
from importlib import resources
from string import Template

import msgspec

from ...actors.errors import Refused
from ...actors.log.events import Event, encode_event
from ...actors.log.folds.projection import Projection, Update
from ...topology.specs import KINDS, traits_of
from .bundle import bundle

MAX_SAVED_EVENTS, MAX_SAVED_BYTES = 1_000_000, 256 << 20
"""A browser holds the whole log, first as one string and then as objects."""


def with_update(event: Event, event_json: bytes, update: Update) -> bytes:
    """An event's JSON with its `update`, for layout.js. What repeats the event is left out, to keep pages small."""

    def other(branch: str) -> str | None:
        return None if branch == event.branch else branch

    fields: dict[str, object] = {}
    if update.time != event.time:
        fields["time"] = update.time
    if update.run_status:
        fields["run_status"] = update.run_status
    if update.outcome:
        fields["outcome"] = update.outcome
    if update.transitions:
        fields["transitions"] = [(other(each.branch), each.kind, each.after) for each in update.transitions]
    if update.ended:
        fields["ended"] = [(other(a.branch), a.id.removeprefix(a.branch)) for a in update.ended]
    if update.began:
        fields["began"] = [(other(a.branch), a.id.removeprefix(a.branch), a.kind, a.label) for a in update.began]
    return b'%b,"update":%b}' % (event_json[:-1], msgspec.json.encode(fields))


def saved_page(session: str, events: Iterable[Event]) -> bytes:
    """The page with a log in it, as JSON Lines: the session's id, and then its events."""
    projection, entries, size = Projection(), [], 0
    for event in events:
        entries.append(with_update(event, encode_event(event), projection.apply(event)))
        size += len(entries[-1])
        require_room(session, len(entries), size)
    lines = b"\n".join([msgspec.json.encode(session), *entries])
    # In JSON a `<` can only be inside a string. Without one, no text can end the element or open a comment.
    log = lines.replace(b"<", rb"\u003c").decode()
    return _page("saved", ("page", "session"), "'none'", log)[0]


def require_room(session: str, events: int, size: int = 0) -> None:
    if events > MAX_SAVED_EVENTS:
        excess = f"{events:,} events, and a page holds at most {MAX_SAVED_EVENTS:,}"
    elif size > MAX_SAVED_BYTES:
        excess = f"more than the {MAX_SAVED_BYTES >> 20} MiB of events that a page holds"
    else:
        return
    raise Refused(f"the session {session!r} has {excess}; read a part of it with `tellask log --branch` or `--kind`")


@cache
def served_page() -> tuple[bytes, str]:
    """The page that gets its data from the API, and its content security policy."""
    return _page("served", ("page", "session", "views"), "'self'", "")


def _page(entry: str, styles: Iterable[str], connect: str, log: str) -> tuple[bytes, str]:
    script = bundle(entry, lambda name: _read(f"scripts/{name}.js"))
    style = "\n".join(_read(f"{name}.css") for name in styles)
    traits = msgspec.json.encode({kind: traits_of(kind) for kind in KINDS}).decode()
    policy = (
        f"default-src 'none'; script-src {_hash(script)}; style-src {_hash(style)}; img-src data:; "
        f"connect-src {connect}; base-uri 'none'; form-action 'none'; require-trusted-types-for 'script'"
    )
    parts = {"policy": policy, "style": style, "script": script, "traits": traits, "log": log}
    return Template(_read("page.html")).substitute(parts).encode(), policy


def _read(name: str) -> str:
    return resources.files(__package__).joinpath(name).read_text(encoding="utf-8")


def _hash(source: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()}'"
