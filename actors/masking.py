"""Blanks secrets in errors as they are recorded. Libraries quote keys and addresses in their exceptions."""

import html
import json
import os
import re
from collections.abc import Iterable
from contextvars import ContextVar
from functools import lru_cache
from typing import Protocol, TypeVar
from urllib.parse import quote, quote_plus

from ..topology.values import Json, decode, encode

MASK = "..."
SHORTEST_SECRET = 8

_SECRET_NAME = re.compile("KEY|TOKEN|SECRET|PASSWORD", re.IGNORECASE)
_URL_PASSWORD = re.compile(r'(://[^/\s:@"]*:)[^/\s"]+@')
_JSON_STRING = re.compile(rb'"[^"\\]*(?:\\.[^"\\]*)*"')

T = TypeVar("T")


class _Secrets(Protocol):
    def mask(self, value: T) -> T: ...


run_secrets: ContextVar[_Secrets | None] = ContextVar("tellask_secrets", default=None)
"""Those that the run's system was given. They are masked first, while an error is still whole and not cut short."""


def masked(text: str) -> str:
    """The text without passwords in URLs, and without the values of the environment's variables that are secrets."""
    return _masked(_without_run_secrets(text), _secrets())


def masked_json(value: Json) -> Json:
    """The value with each of its strings masked."""
    value, secrets = _without_run_secrets(value), _secrets()
    return Json(_JSON_STRING.sub(lambda found: bytes(encode(_masked(decode(Json(found[0])), secrets))), bytes(value)))


def quoted_forms(secret: str) -> set[str]:
    """How a text may show a secret: as it is, escaped once or twice as by `repr` or JSON, in a URL or in HTML."""
    secret = secret.strip()  # A newline after a key is the usual reason why a library quotes it.
    data = secret.encode(errors="backslashreplace")
    forms = {secret, repr(data)[2:-1], quote(data), quote(data, safe=""), quote_plus(data)}
    for _ in range(2):
        forms |= {each for form in forms for each in _escaped(form)}
    return forms | {html.escape(secret), secret.replace("/", "\\/")}


def forms_of(values: Iterable[str]) -> tuple[str, ...]:
    """Longest first, since one may contain another. Each line of a value counts too, as a parser may quote just one."""
    parts = (part for value in values for part in (value, *value.splitlines()) if len(part.strip()) >= SHORTEST_SECRET)
    return tuple(sorted({form for part in parts for form in quoted_forms(part)}, key=lambda form: (-len(form), form)))


def _escaped(text: str) -> tuple[str, ...]:
    return repr(text)[1:-1], repr(f'{text}"')[1:-2], json.dumps(text)[1:-1], json.dumps(text, ensure_ascii=False)[1:-1]


def _without_run_secrets(value: T) -> T:
    return value if (secrets := run_secrets.get()) is None else secrets.mask(value)


def _masked(text: str, secrets: tuple[str, ...]) -> str:
    for secret in secrets:
        text = text.replace(secret, MASK)
    return _URL_PASSWORD.sub(rf"\1{MASK}@", text)


def _secrets() -> tuple[str, ...]:
    """A value that its own name gives away, as in `DB_PASSWORD=password`, is no secret but a word that errors need."""
    named = ((name, os.environ.get(name, "")) for name in os.environ if _SECRET_NAME.search(name))
    return _forms_of(tuple(value for name, value in named if value.lower() not in name.lower()))


_forms_of = lru_cache(1)(forms_of)
