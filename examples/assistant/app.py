"""Serves the assistant to the users of several companies. See README.md."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

from starlette.requests import Request

import tellask

ASSISTANT = tellask.load(Path(__file__).with_name("topology.yaml"))


class Account(NamedTuple):
    company: str
    user: str


# This table stands in for a real login.
ACCOUNTS = {
    "Bearer ann-at-acme": Account("acme", "ann"),
    "Bearer bob-at-acme": Account("acme", "bob"),
    "Bearer ann-at-globex": Account("globex", "ann"),
}


def company_of(request: Request) -> str | None:
    account = ACCOUNTS.get(request.headers.get("authorization", ""))
    return account.company if account else None


def is_own(request: Request, action: str, session: str) -> bool:
    """The tenant keeps companies apart, and this keeps a company's users apart, on every route."""
    return session == f"@entity:assistant:user:{ACCOUNTS[request.headers['authorization']].user}"


def print_notification(company: str, user: str, text: str, key: str) -> None:
    """Stands in for a push service, which would send each `key` once."""
    print(f"to {user} at {company}: {text!r}", flush=True)


def make_app(
    system: tellask.System | Callable[[], tellask.System] = tellask.System,
    push: Callable[[str, str, str, str], None] = print_notification,
) -> tellask.App:
    return tellask.App(
        ASSISTANT,
        system=system,
        tenant=company_of,
        authorize=is_own,
        deps=lambda company, session: partial(push, company),
    )


app = make_app()
